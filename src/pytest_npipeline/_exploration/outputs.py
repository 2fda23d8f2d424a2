"""Compares what the sinks of two runs took, allowing for what may rightly differ."""

from __future__ import annotations

import graphlib
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from npipeline import PipelineGraph
from npipeline.extend import NodeKind, NodeSpec
from pytest_npipeline._support.comparing import (
    Bag,
    describe_difference,
    missing_and_extra,
    same,
    without_repeats,
)
from pytest_npipeline._watching.finished import FinishedRun
from pytest_npipeline._watching.recording import Completion, NodeRecord

Origins: TypeAlias = frozenset[tuple[str, int]]

_KEEPS_BATCHES = (NodeKind.TRANSFORM, NodeKind.FILTER, NodeKind.ROUTE, NodeKind.COMPOSITE_INPUT)


@dataclass(frozen=True, slots=True)
class _Arrival:
    """How items reach a node. `regrouped`: timing can change which items share a batch upstream."""

    ordered: bool = True
    in_batches: bool = False
    regrouped: bool = False


def sinks_of(run: FinishedRun) -> list[NodeRecord]:
    return [record for record in run.recording.nodes.values() if record.spec.kind is NodeKind.SINK]


class Comparison:
    """Order counts only where the engine guarantees it, and timing may regroup batches."""

    def __init__(self, baseline: FinishedRun, normalize: Callable[[Any], Any] | None) -> None:
        self._normalize = normalize
        self._arrivals: dict[str, _Arrival] = {}
        self._copy = baseline.recording.context.copy
        self._trace(baseline.graph, _Arrival())

    def difference(
        self, expected: NodeRecord, actual: NodeRecord, dropped: Origins = frozenset()
    ) -> str | None:
        """How a sink's items differ, leaving out those that the dropped source items had a part in."""
        arrival = self._arrivals[expected.spec.id]
        before, after = expected.first_completions(), actual.first_completions()
        are_lists = all(isinstance(each.item, list | tuple) for each in (*before, *after))
        flat = arrival.in_batches and are_lists
        if arrival.regrouped and not flat:
            dropped = dropped.union(*(set(map(_origins, before)) ^ set(map(_origins, after))))
        if dropped:
            touched = _spread(dropped, map(_origins, (*before, *after)))
            before, after = (
                [each for each in side if touched.isdisjoint(_origins(each))]
                for side in (before, after)
            )
        wanted, got = (
            self._normalized([each.item for each in side], flat) for side in (before, after)
        )
        if same(got, wanted):
            return None
        if actual.spec.idempotent:
            got = without_repeats(got, wanted)
        if same(got, wanted) if arrival.ordered else not any(missing_and_extra(wanted, got)):
            return None
        return describe_difference(wanted, got)

    def difference_over_runs(self, sink_id: str, before: list[Any], after: list[Any]) -> str | None:
        """For a job of several runs, in which order, batches and repeats say nothing."""
        are_lists = all(isinstance(each, list | tuple) for each in (*before, *after))
        flat = self._arrivals[sink_id].in_batches and are_lists
        wanted, got = self._normalized(before, flat), self._normalized(after, flat)
        missing, extra = missing_and_extra(wanted, got)
        known = Bag(wanted)
        new = [item for item in extra if item not in known]
        return describe_difference(missing, new) if missing or new else None

    def _normalized(self, taken: list[Any], flat: bool) -> list[Any]:
        items = [item for each in taken for item in (each if flat else [each])]
        if self._normalize is None:
            return items
        # Copies, since `normalize` may well delete a key, and the same outputs are compared again.
        return [self._normalize(self._copy(item)) for item in items]

    def _trace(self, graph: PipelineGraph, at_input: _Arrival) -> _Arrival:
        """Note how items reach each node, and return how they leave the graph's composite output."""
        feeders = defaultdict(list)
        for edge in graph.edges:
            feeders[edge.target].append(edge.source)
        nodes, result = {node.id: node for node in graph.nodes}, _Arrival()
        leaving: dict[str, _Arrival] = {}
        for node_id in graphlib.TopologicalSorter(feeders).static_order():
            node = nodes[node_id]
            inputs = (
                [at_input]
                if node.kind is NodeKind.COMPOSITE_INPUT
                else [leaving[each] for each in feeders[node_id]]
            )
            overlaps = (node.concurrency or 1) > 1 and (
                node.kind is NodeKind.SINK or not node.ordered or node.order_by is not None
            )
            self._arrivals[node_id] = arrival = _Arrival(
                ordered=len(inputs) <= 1 and not overlaps and all(each.ordered for each in inputs),
                in_batches=any(each.in_batches for each in inputs),
                regrouped=any(each.regrouped for each in inputs),
            )
            leaving[node_id] = self._leaving(node, arrival)
            if node.kind is NodeKind.COMPOSITE_OUTPUT:
                result = arrival
        return result

    def _leaving(self, node: NodeSpec, arrival: _Arrival) -> _Arrival:
        if node.child is not None:
            leaving = self._trace(node.child, arrival)
            for inner in node.child.walk() if (node.concurrency or 1) > 1 else ():
                self._arrivals[inner.id] = replace(self._arrivals[inner.id], ordered=False)
            return leaving
        if node.kind is NodeKind.BATCH:
            by_timing = node.target.max_wait is not None or not arrival.ordered
            return _Arrival(
                arrival.ordered, in_batches=True, regrouped=arrival.regrouped or by_timing
            )
        if node.kind is NodeKind.UNBATCH:
            return _Arrival(arrival.ordered)
        return replace(arrival, in_batches=arrival.in_batches and node.kind in _KEEPS_BATCHES)


def _origins(completion: Completion) -> Origins:
    return completion.origins


def _spread(dropped: Origins, groups: Iterable[Origins]) -> set[tuple[str, int]]:
    """The dropped items, and all that share an output with one: a drop shifts every later batch."""
    groups_of = defaultdict(list)
    for group in set(groups):
        for origin in group:
            groups_of[origin].append(group)
    touched, waiting, visited = set(dropped), list(dropped), set()
    while waiting:
        for group in groups_of.pop(waiting.pop(), ()):
            if group not in visited:
                visited.add(group)
                waiting += group - touched
                touched |= group
    return touched
