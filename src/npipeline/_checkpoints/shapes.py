"""What a checkpoint remembers about each node, to know it again after the code has changed."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from npipeline._checkpoints.parameters import salted
from npipeline._graph.reach import flat_edges
from npipeline._graph.specs import NodeSpec, PipelineGraph
from npipeline._graph.validation import saves_state

Shapes = Mapping[str, Mapping[str, Any]]


def job_nodes(graph: PipelineGraph) -> Iterator[NodeSpec]:
    """The nodes that run once for the whole job. A composite that runs per item is one of them."""
    for node in graph.nodes:
        yield node
        if node.child is not None and node.whole_stream:
            yield from job_nodes(node.child)


def shapes_of(graph: PipelineGraph, salt: str) -> dict[str, dict[str, Any]]:
    """By node id, as JSON data. Keys with no value are left out."""
    nodes = {node.id: node for node in job_nodes(graph)}
    for node in graph.walk():  # a file sink keeps one draft, even in a composite that runs per item
        if node.is_stream_node and node.code is not None and node.code.participant is not None:
            nodes.setdefault(node.id, node)
    namesakes = Counter(map(_stem, nodes.values()))
    inputs = _inputs(graph)
    shapes = {}
    for node in nodes.values():
        participant = node.code.participant if node.code is not None else None
        target = participant.checkpoint_target() if participant is not None else None
        shape = {
            "kind": node.kind_name,
            "state": _form_of_state(node),
            "window": node.operator and dict(node.operator.window_form),
            "target": target and salted(salt, target),
            "namesakes": namesakes[_stem(node)] - 1,
            "inputs": inputs[node.id],
        }
        shapes[node.id] = {key: value for key, value in shape.items() if value}
    return shapes


def _inputs(graph: PipelineGraph) -> defaultdict[str, list[list[Any]]]:
    """By node id, `[feeder, side of a join, number of a route's branch]` for each edge into it."""
    # A composite that runs per item stands for all the nodes in it.
    owners = {
        inner.id: node.id
        for node in job_nodes(graph)
        if node.child is not None and not node.whole_stream
        for inner in node.child.walk()
    }
    inputs: defaultdict[str, list[list[Any]]] = defaultdict(list)
    branches: Counter[str] = Counter()
    for edge in sorted(flat_edges(graph), key=lambda edge: edge.otherwise):
        feeder, branch = owners.get(edge.source, edge.source), None
        if edge.source not in owners and (edge.otherwise or edge.predicate is not None):
            branch = branches[feeder]
            branches[feeder] += 1
        inputs[edge.target].append([feeder, edge.side, branch])
    return inputs


def _stem(node: NodeSpec) -> str:
    return node.id.rpartition("_")[0] if node.named_by_order else node.id


def _form_of_state(node: NodeSpec) -> str | None:
    if node.operator is not None:
        return node.operator.state_form
    if node.code is None or not saves_state(node):
        return None
    if node.code.participant is not None and node.resume_kind in (None, "snapshot"):
        return "connector"
    return node.resume_kind or "snapshot"
