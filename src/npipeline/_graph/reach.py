"""Finds the nodes that items can reach in a built graph, including those inside composites."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Iterator
from dataclasses import replace
from typing import Protocol, runtime_checkable

from npipeline._graph.specs import Edge, NodeKind, NodeSpec, PipelineGraph


@runtime_checkable
class _FileSinkMethods(Protocol):
    """The methods by which the engine recognises a file sink, since it cannot import the connectors."""

    def file_to_replace(self) -> str | None: ...

    def adds_to_earlier_rows(self) -> bool: ...

    def can_append(self) -> bool: ...

    def join_replay(self, before_rename: Callable[[], Awaitable[None]] | None) -> None: ...

    def keep_old_file(self) -> None: ...


def file_sink_of(node: NodeSpec) -> _FileSinkMethods | None:
    instance = node.code.instance if node.code is not None else None
    # The check looks at the type, since a `Mock` has every attribute.
    return instance if issubclass(type(instance), _FileSinkMethods) else None


def flat_edges(graph: PipelineGraph) -> Iterator[Edge]:
    """Yield the edges of the pipeline and of all its sub-pipelines, as if they were one graph.

    A composite gets an edge to its input node, and its outgoing edges start at its output node. A
    composite that runs per item also gets edges to its sources, since each item makes them run.
    """
    outputs = {}
    for node in graph.nodes:
        if node.child is None:
            continue
        yield from flat_edges(node.child)
        for inner in node.child.nodes:
            if inner.kind is NodeKind.COMPOSITE_OUTPUT:
                outputs[node.id] = inner.id
            elif inner.kind is NodeKind.COMPOSITE_INPUT or (
                inner.kind is NodeKind.SOURCE and not node.whole_stream
            ):
                yield Edge(node.id, inner.id)
    for edge in graph.edges:
        yield replace(edge, source=outputs.get(edge.source, edge.source))


def sinks_that_would_repeat(graph: PipelineGraph, source_id: str) -> list[str]:
    """Return the sinks that would save an item twice if the next job read it again from this source."""
    way = reach([source_id], flat_edges(graph))
    return [
        node.id
        for node in graph.walk()
        if node.kind is NodeKind.SINK and node.id in way and not node.idempotent
        if (file := file_sink_of(node)) is None or file.adds_to_earlier_rows()
    ]


def reach(starts: Iterable[str], edges: Iterable[Edge]) -> set[str]:
    """Return the ids in `starts`, and those of all the nodes that the edges lead to from them."""
    following = defaultdict(list)
    for edge in edges:
        following[edge.source].append(edge.target)
    reached: set[str] = set()
    waiting = list(starts)
    while waiting:
        node_id = waiting.pop()
        if node_id not in reached:
            reached.add(node_id)
            waiting += following[node_id]
    return reached
