"""Compares a trial of `explore()` with the baseline run: what the sinks took, and repeated work."""

from __future__ import annotations

import graphlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from npipeline import PipelineGraph
from npipeline._text import brief
from npipeline.extend import NodeKind, NodeSpec
from pytest_npipeline._harness.outcome import PipelineOutcome, PipelineRun, Repeat
from pytest_npipeline._harness.recording import Completion, NodeRecord
from pytest_npipeline._harness.setup import is_within
from pytest_npipeline._interception.call import Call
from pytest_npipeline._support.comparing import (
    Bag,
    describe_difference,
    missing_and_extra,
    same,
    without_repeats,
)
from pytest_npipeline._sweep.job import Problem

Origins: TypeAlias = frozenset[tuple[str, int]]

_KEEPS_BATCHES = (NodeKind.TRANSFORM, NodeKind.FILTER, NodeKind.ROUTE, NodeKind.COMPOSITE_INPUT)


@dataclass(frozen=True, slots=True)
class _Arrival:
    """Describes how items reach a node. `regrouped` means that timing can change the batches upstream."""

    ordered: bool = True
    in_batches: bool = False
    regrouped: bool = False


def sinks_of(run: PipelineRun) -> list[NodeRecord]:
    return [record for record in run.recording.nodes.values() if record.spec.kind is NodeKind.SINK]


class Comparison:
    """Compares the outputs of sinks. Order counts only where the engine guarantees it."""

    def __init__(self, baseline: PipelineRun, normalize: Callable[[Any], Any] | None) -> None:
        self._normalize = normalize
        self._arrivals: dict[str, _Arrival] = {}
        self._copy = baseline.recording.context.copy
        self._trace(baseline.graph, _Arrival())

    def difference(
        self, expected: NodeRecord, actual: NodeRecord, dropped: Origins = frozenset()
    ) -> str | None:
        """Describe how a sink's items differ.

        Outputs that involve a `dropped` source item are left out.
        """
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
        """Describe how a sink's items differ after several runs.

        Order, batches and repeats are ignored.
        """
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
        # `normalize` gets copies, because it may delete a key, and the outputs are compared again.
        return [self._normalize(self._copy(item)) for item in items]

    def _trace(self, graph: PipelineGraph, at_input: _Arrival) -> _Arrival:
        """Record whether each node's input is ordered or batched. Return the same for the graph's output."""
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
        if node.operator is not None and node.operator.makes_batches:
            by_timing = node.operator.emits_on_timer or not arrival.ordered
            return _Arrival(
                arrival.ordered, in_batches=True, regrouped=arrival.regrouped or by_timing
            )
        if node.kind is NodeKind.UNBATCH:
            return _Arrival(arrival.ordered)
        return replace(arrival, in_batches=arrival.in_batches and node.kind in _KEEPS_BATCHES)


def _origins(completion: Completion) -> Origins:
    return completion.origins


def _spread(dropped: Origins, groups: Iterable[Origins]) -> set[tuple[str, int]]:
    """Return the dropped items and all that share an output with one, as a drop shifts later batches."""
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


_ADVICE = (
    "Make that harmless, for example with an idempotency key, and say so with idempotent=True; "
    "or do not retry over it."
)
_ADVICE_FOR_HTTP = "Send one that comes from the item, so that it is the same in every attempt."


class RepeatJudge:
    """Finds the work that a trial did twice, or that a replay would do twice.

    At the `judged` nodes, a check or a fake's state decides whether a repeat does harm. At the
    others, `idempotent=` decides.
    """

    def __init__(self, baseline: PipelineOutcome, judged: set[str]) -> None:
        self._baseline = baseline.first
        self._judged = judged
        self._excused = {
            (each.node_id, each.key)
            for each in (*baseline.repeated_calls(), *baseline.repeated_work())
        }

    def problems(self, outcome: PipelineOutcome) -> list[Problem]:
        """Return the repeats as problems, with at most one for each node."""
        found: dict[str, str] = {}
        for repeat in filter(self._is_new, outcome.repeated_calls()):
            found.setdefault(repeat.node_id, f"{repeat} {_ADVICE_FOR_HTTP}")
        for repeat in filter(
            self._is_new, [*outcome.repeated_work(), *self._after_lost_reply(outcome)]
        ):
            # A rerun passes through every node again, so only its visible effects count.
            is_judged = repeat.node_id in self._judged or (repeat.key is None and self._judged)
            if not is_judged:
                found.setdefault(repeat.node_id, f"{repeat} {_ADVICE}")
        for repeat in self._done_and_dead_lettered(outcome):
            found.setdefault(
                repeat.node_id,
                f"{repeat.node_id!r} did its work for {brief(repeat.item)}, which was then "
                f"dead-lettered, so a replay would do it again. {_ADVICE}",
            )
        return [Problem("repeated", node_id, text, node_id) for node_id, text in found.items()]

    def _is_new(self, repeat: Repeat) -> bool:
        return (repeat.node_id, repeat.key) not in self._excused

    def _at_risk(self, run: PipelineRun) -> Iterator[NodeRecord]:
        for node_id, record in run.recording.nodes.items():
            if not (
                record.spec.idempotent
                or node_id in self._judged
                or node_id in run.transactional_sinks
            ):
                yield record

    def _finished_by_lost_reply(self, outcome: PipelineOutcome) -> Iterator[Call]:
        """Yield the faulted calls that took effect, and were their node's last call for the item."""
        at_risk = {record.spec.id for record in self._at_risk(outcome.first)}
        for injection in outcome.first.injections_of(outcome.faults or ()):
            call = injection.call
            if (
                call is None
                or call.node_id not in at_risk
                or not (call.took_effect and call.injected)
            ):
                continue
            same_item = [
                each
                for each in self._baseline.calls_within(call.node_id)
                if each.details.key == call.details.key
            ]
            # For HTTP, the method and the idempotency key say which requests are safe to repeat.
            is_http = bool(call.details.operation.statuses)
            if same_item and same_item[-1].details.lines == call.details.lines and not is_http:
                yield from [call] if same_item[-1].name == call.name else []

    def _after_lost_reply(self, outcome: PipelineOutcome) -> Iterator[Repeat]:
        for call in self._finished_by_lost_reply(outcome):
            later = outcome.first.calls_within(call.node_id)
            if any(
                (each.name, each.details.key) == (call.name, call.details.key)
                and each.details.order > call.details.order
                and each.took_effect
                for each in later
            ):
                yield Repeat(call.node_id, call.details.key, call.item)

    def _done_and_dead_lettered(self, outcome: PipelineOutcome) -> Iterator[Repeat]:
        run = outcome.first
        done = [
            (record.spec.id, each.provenance.key, each.origins, each.item)
            for record in self._at_risk(run)
            for each in record.completions
            if each.provenance is not None
        ]
        done += [
            (call.node_id, call.details.key, call.details.origins, call.item)
            for call in self._finished_by_lost_reply(outcome)
        ]
        for dead_letter in run.recording.decisions("dead_letter"):
            if dead_letter.provenance is None or dead_letter.error is None:
                continue
            if not run.is_caused_by(dead_letter.error, outcome.faults or ()):
                continue
            for node_id, key, origins, item in done:
                is_own = node_id == dead_letter.node_id and key == dead_letter.provenance.key
                is_inner = node_id != dead_letter.node_id and is_within(
                    node_id, dead_letter.node_id
                )
                if is_own or (is_inner and origins & dead_letter.provenance.origins()):
                    yield Repeat(node_id, key, item)
