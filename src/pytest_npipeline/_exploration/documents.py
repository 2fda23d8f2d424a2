"""What a sweep must know of the nodes that a `DocumentPipeline` adds around its stages."""

from __future__ import annotations

from npipeline import CompositeNaming, PipelineGraph

_PLUMBING = ("$admit", "$deliver", "$collect", "$each", "$branch", "$step", "$onError")


def is_plumbing(node_id: str) -> bool:
    """Whether it only hands documents on, and stands for nothing that the user wrote."""
    return _stem(node_id) in _PLUMBING


def steps_that_pass_their_input_on(graph: PipelineGraph) -> set[str]:
    """The engine counts a skip there, but `onError` puts the skipped documents back."""
    graphs = [graph, *(node.child for node in graph.walk() if node.child is not None)]
    edges = (edge for each in graphs for edge in each.edges)
    return {edge.source for edge in edges if _stem(edge.target) == "$onError"}


def _stem(node_id: str) -> str:
    return CompositeNaming.split(node_id)[-1].partition("#")[0]
