"""Tells from a run's counts whether every item that it read was skipped or dead-lettered.

To follow each item would slow every run. The counts say as much when they are read along the
graph: an item that was not dropped has left a count at the node where it ended.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from enum import Enum, auto

from npipeline import NodeKind, NodeReport, NodeSpec, PipelineGraph, RunReport
from npipeline.cli._display import COUNTS

_STARTS = (NodeKind.SOURCE, NodeKind.COMPOSITE_INPUT)


class _Best(Enum):
    """The best that became of any item in a node, or in a graph."""

    DROPPED = auto()
    PASSED_ON = auto()
    ENDED_WELL = auto()
    """Saved, filtered out or otherwise used up, with no error."""


def dropped_everything(graph: PipelineGraph, report: RunReport) -> bool:
    """False for a run that read nothing. An item that was filtered out was not dropped."""
    counts = dict(report.nodes)
    for node_id, earlier in report.resumed.nodes.items() if report.resumed else ():
        if node_id in counts:  # a resumed run is judged with the rest of its job
            counts[node_id] = replace(
                earlier, **{n: getattr(earlier, n) + getattr(counts[node_id], n) for n in COUNTS}
            )
    return any(map(_drops, counts.values())) and _in_graph(graph, counts) is _Best.DROPPED


def _in_graph(graph: PipelineGraph, counts: Mapping[str, NodeReport]) -> _Best:
    # Only nodes that items reached are looked at: a total of nothing is no sign of a saved item.
    nodes, following = {node.id: node for node in graph.nodes}, defaultdict(list)
    for edge in graph.edges:
        following[edge.source].append(edge.target)
    reached = {node.id for node in graph.nodes if node.kind in _STARTS}
    to_visit, best = list(reached), _Best.DROPPED
    while to_visit:
        node = nodes[to_visit.pop()]
        own = _in_node(node, counts)
        if own is _Best.ENDED_WELL:
            return own
        if own is _Best.PASSED_ON:
            best = own if node.kind is NodeKind.COMPOSITE_OUTPUT else best
            to_visit += set(following[node.id]) - reached
            reached.update(following[node.id])
    return best


def _in_node(node: NodeSpec, counts: Mapping[str, NodeReport]) -> _Best:
    own = counts[node.id]
    if node.kind is NodeKind.SOURCE:
        return _Best.PASSED_ON if own.emitted else _Best.DROPPED
    # After a split the drops count parts, and so may outnumber the batches that came in.
    if own.received <= _drops(own) and not (own.splits and own.emitted):
        return _Best.DROPPED
    if node.child is not None:
        inside = _in_graph(node.child, counts)
        # A per-item child may put out a stand-in for what it dropped, as `onError` does.
        return _Best.PASSED_ON if inside is _Best.DROPPED and _stands_in(node, own) else inside
    if own.filtered or (node.kind is NodeKind.SINK and own.emitted):
        return _Best.ENDED_WELL
    if own.emitted or node.kind is NodeKind.COMPOSITE_OUTPUT:
        return _Best.PASSED_ON
    return _Best.DROPPED if own.splits else _Best.ENDED_WELL


def _stands_in(node: NodeSpec, own: NodeReport) -> bool:
    return node.is_item_node and own.emitted > 0


def _drops(counts: NodeReport) -> int:
    return counts.skipped + counts.dead_lettered
