"""Tells from a job's counts which nodes got nothing because rows were skipped or dead-lettered.

An empty source, or a filter that passes nothing, gives a real result. Dropping every row does not.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping
from graphlib import TopologicalSorter

from npipeline._graph.reach import flat_edges
from npipeline._graph.specs import NodeKind, NodeSpec, PipelineGraph
from npipeline._report import NodeReport

_MAY_GIVE_NOTHING = (NodeKind.FLAT_MAP, NodeKind.STREAM_TRANSFORM, NodeKind.COMPOSITE)


def emptied_by_drops(graph: PipelineGraph, counts: Mapping[str, NodeReport]) -> set[str]:
    """The nodes that dropped all their items, and those that had nothing else to work on."""
    specs = {spec.id: spec for spec in graph.walk()}
    emptied: set[str] = set()
    offered: Counter[str] = Counter()
    for level in (graph, *(spec.child for spec in specs.values() if spec.child)):
        for edge in level.edges:
            offered[edge.target] += counts[edge.source].emitted
    for spec in specs.values():
        if _dropped_all(spec, counts[spec.id], offered[spec.id]):
            emptied.add(spec.id)
            emptied.update(inner.id for inner in (spec.child.walk() if spec.child else ()))
    if not emptied:
        return emptied
    owners = {
        inner.id: spec.id
        for spec in specs.values()
        if spec.child is not None and not spec.whole_stream
        for inner in spec.child.walk()
    }
    feeders = defaultdict(set)
    for edge in flat_edges(graph):
        feeders[edge.target].add(edge.source)
    for node_id in TopologicalSorter(feeders).static_order():
        own, is_join = counts[node_id], specs[node_id].kind is NodeKind.JOIN
        has_nothing = not (own.emitted if is_join else own.received)
        # A stream node may emit a total of no items, which is no result. But in a composite that
        # runs per item, what it emits stands in for the dropped item.
        may_be_stand_in = node_id in owners and owners[node_id] not in emptied
        is_from_nothing = feeders[node_id] <= emptied and not may_be_stand_in
        if feeders[node_id] & emptied and (has_nothing or is_from_nothing):
            emptied.add(node_id)
    return emptied


def _dropped_all(spec: NodeSpec, own: NodeReport, offered: int) -> bool:
    drops = own.skipped + own.dead_lettered
    if not drops or own.emitted or own.filtered:
        return False
    # An item that a checkpoint saved during a backoff is received again after the resume.
    items = min(own.received, offered)
    # Each split makes two parts of one batch, and each part can be dropped.
    return spec.kind not in _MAY_GIVE_NOTHING or drops >= items + own.splits
