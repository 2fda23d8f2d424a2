"""Adds the decisions of policies, and the faults around nodes, to the explanation of a trial."""

from __future__ import annotations

import itertools
from collections.abc import AsyncIterator, Iterator

from npipeline.extend import NodeKind
from pytest_npipeline._errors import SharedItemError, chain
from pytest_npipeline._harness.outcome import PipelineOutcome, PipelineRun
from pytest_npipeline._harness.recording import TimelineEvent
from pytest_npipeline._harness.rendering import describe_decision
from pytest_npipeline._harness.setup import CHECKPOINT, is_within
from pytest_npipeline._harness.sweeping.cures import newer_by_cure, once_cure, replace_cure
from pytest_npipeline._interception.call import Call
from pytest_npipeline._interception.injection import Injection
from pytest_npipeline._sweep.explanation import (
    CURES,
    USED_UP,
    Explanation,
    TimelineRow,
    actor_of,
    is_related,
    row_of_call,
)
from pytest_npipeline._sweep.writes import Write, work_of

_DECISIONS = {
    "retry": "was retried",
    "restart": "was restarted",
    "split": "split the batch",
    "skip": "skipped the item",
    "dead_letter": "dead-lettered the item",
}

_CURES = {
    "swallowed": "Let the error reach the policy: do not swallow it, and check every reply.",
    "skipped": "Dead-letter the item instead, or skip only errors that mean a bad item.",
    "overtaken": "Keep the calls for one key in order with order_by=, or make the write conditional "
    "on a version.",
    "resumed": "Yield a Position only after the items before it, give a node that keeps state "
    "snapshot() and restore(), and make each write harmless to repeat.",
    "policy": "Let a rule's when= and backoff= accept any error: test its class before its "
    "attributes.",
    "shared": "Build a new item in the node, or use the default profile.",
}


class PipelineExplanation(Explanation[PipelineOutcome]):
    def __init__(self, outcome: PipelineOutcome) -> None:
        super().__init__(outcome)
        self._run: PipelineRun = outcome.first
        start = self._injections[0].order
        self._decisions = [each for each in self._run.recording.decisions() if each.order > start]

    @property
    def deciding_node(self) -> str:
        """The node whose policy dealt with the fault, or else the node that got the fault."""
        return next((each.node_id for each in self._handled()), self.faulted_node)

    def cure(self, kind: str) -> str:
        error, writes = self._run.error, self.writes
        if kind == "error" and isinstance(error, SharedItemError):
            return _CURES["shared"]
        if kind == "error" and getattr(error, "raised_by", None) == "policy":
            return _CURES["policy"]
        if kind == "invariant" and (cure := replace_cure(self._outcome)):
            return cure
        if kind in ("error", "invariant", "hang", "leak"):
            return super().cure(kind)
        if writes.repeated and self._second_fault_went_unnoticed():
            # The call that has failed may have been meant to undo the first of the two writes.
            return f"{_CURES['swallowed']} {CURES['repeated']}"
        if writes.repeated and not writes.missing:
            return f"{once_cure(self._outcome, writes)} {super().cure(kind)}".lstrip()
        if cure := newer_by_cure(self._outcome):
            return cure
        if any(each.kind == "skip" for each in self._handled()):
            return _CURES["skipped"]
        if self._was_swallowed() and not self.went_on_after_lost_transaction():
            return _CURES["swallowed"]
        if len(self._outcome.runs) == 1 and not writes.missing and self._was_overtaken():
            return _CURES["overtaken"]
        if self._outcome.was_rerun and self._run.setup.checkpointing is not None:
            return _CURES["resumed"] if writes.missing else ""
        # If an item is still a dead letter, that alone explains why its writes are missing.
        is_set_aside = any(each.kind == "dead_letter" for each in self._handled())
        return "" if is_set_aside and not self._outcome.replayed else super().cure(kind)

    def used_up_fixture(self) -> str | None:
        for node_id, record in self._run.recording.nodes.items():
            target, later = record.spec.target, self._outcome.records_of(node_id)[1:]
            is_spent = isinstance(target, Iterator | AsyncIterator) and record.inputs
            if is_spent and any(each.spec.target is target for each in later):
                return USED_UP.format(
                    f"the first run read the generator of {node_id!r}. Give the source a list or a function"
                )
        return super().used_up_fixture()

    def _errors(self) -> list[BaseException]:
        failures = (each for each in self._decisions if each.kind in ("skip", "dead_letter"))
        return [*super()._errors(), *(each.error for each in failures if each.error)]

    def _writes(self, outcome: PipelineOutcome, baseline: PipelineOutcome) -> Iterator[Write]:
        """Return the run's writes. Each item that a sink with no watched call took counts as one too."""
        yield from super()._writes(outcome, baseline)
        for node_id, record in baseline.first.recording.nodes.items():
            if record.spec.kind is NodeKind.SINK and not baseline.first.calls_within(node_id):
                is_harmless = bool(record.spec.idempotent) or not outcome.knows_output_of(node_id)
                for item in outcome.done_by(node_id):
                    yield Write(repr(node_id), (), work_of(item), None, is_harmless)

    def _second_fault_went_unnoticed(self) -> bool:
        first, last = self._injections[0], self._injections[-1]
        if first.fault is last.fault or last.call is None or last.call.took_effect:
            return False
        heard = [self._run.error, *(each.error for each in self._decisions)]
        return all(link is not last.call.error for error in heard for link in chain(error))

    def _was_overtaken(self) -> bool:
        """Return whether a call for another item was made while the faulted item was held up."""
        first = self._injections[0]
        if first.call is not None and first.fault.only_delays:
            until = first.call.time + first.call.details.delay
            overtaking = [call for call in self._run.calls if call.time < until]
        else:
            own = [n for n, call in enumerate(self._run.calls) if is_related(call, first)]
            overtaking = self._run.calls[: max(own, default=0)]
        return any(
            call.node_id == first.node_id
            and call.details.order > first.order
            and not is_related(call, first)
            for call in overtaking
        )

    def _handled(self) -> list[TimelineEvent]:
        faults = self._outcome.faults or ()
        return [
            each
            for each in self._decisions
            if each.kind in _DECISIONS and each.error and self._run.is_caused_by(each.error, faults)
        ]

    def _was_swallowed(self) -> bool:
        """Return whether a call failed, and its error neither reached a policy nor ended the run."""
        last = self._injections[-1]
        if last.call is None or not last.call.injected or self._run.error is not None:
            return False
        failed = last.call
        others = [c for c in self._run.calls if c.name == failed.name and not c.injected]
        later = [c for c in others if c.details.order > last.order and is_related(c, last)]
        baseline = self._outcome.baseline.first.calls if self._outcome.baseline else []
        # If fewer calls got through than in the baseline run, the later ones are for other work.
        was_repeated = bool(later) and (
            len(others) >= sum(call.name == failed.name for call in baseline)
            # A Redis client sends a command again by itself.
            or (failed.dependency == "redis" and later[0].args == failed.args)
        )
        return not self._run.armed(last.fault).led_to and not was_repeated

    def _calls_to_show(self, run: PipelineRun) -> list[Call]:
        """Return the run's calls, but keep only the last of several consecutive checkpoint saves."""
        calls = run.listed_calls
        return [
            call
            for call, following in itertools.pairwise([*calls, None])
            if call is not None
            and (
                call.injected
                or not following
                or {call.name, following.name} != {f"{CHECKPOINT}.save"}
            )
        ]

    def _handling(self) -> list[str]:
        clauses = [f"{each.node_id!r} {_DECISIONS[each.kind]}" for each in self._handled()[-1:]]
        if not clauses and len(self._outcome.runs) == 1 and self._was_swallowed():
            return ["no policy heard of it"]
        return clauses

    def _rows(self, run: PipelineRun, calls: list[Call]) -> list[TimelineRow]:
        if run is not self._run:
            return _timeline_rows(calls, run.recording.decisions("fail")[:1], [])
        low = min([self._injections[0].order, *(call.details.order for call in calls)])
        high = max([self._injections[-1].order, *(call.details.order for call in calls)])
        decisions = [each for each in run.recording.decisions() if low < each.order < high]
        later = [each for each in self._decisions if each.order > high]
        decisions += later[:1] + [each for each in later[1:] if each.kind == "fail"][-1:]
        return _timeline_rows(calls, decisions, self._injections)


def _timeline_rows(
    calls: list[Call], decisions: list[TimelineEvent], injections: list[Injection]
) -> list[TimelineRow]:
    """Return the timeline's rows. A decision joins the row of the failure that caused it, if shown."""
    lines = {call.details.order: row_of_call(call) for call in calls}
    failures = {
        call.details.order: (call.node_id, call.details.origins)
        for call in calls
        if call.injected or call.error is not None
    }
    for injection in injections:
        if injection.call is None:
            lines[injection.order] = _row_of_injection(injection)
            failures[injection.order] = (injection.node_id, injection.origins)
    for event in decisions:
        origins = frozenset() if event.provenance is None else event.provenance.origins()
        answered = [
            order
            for order, (node_id, of_failure) in failures.items()
            if order < event.order
            and is_within(node_id, event.node_id)
            and (of_failure & origins or not of_failure or not origins)
        ]
        if answered:
            step = lines[order := max(answered)]
            del failures[order]
        else:
            order = event.order
            step = TimelineRow(
                actor_of(event.node_id, event.item), "(in its code)", type(event.error).__name__
            )
        lines[order] = step._replace(outcome=f"{step.outcome} -> {describe_decision(event)}")
    return [lines[order] for order in sorted(lines)]


def _row_of_injection(injection: Injection) -> TimelineRow:
    fault = injection.fault
    place = {"before": "before its code", "after": "after its code"}.get(fault.phase, fault.phase)
    what = "crash" if fault.crash else type(fault.make_error()).__name__
    return TimelineRow(
        actor_of(injection.node_id, injection.item), f"({place})", f"{what}, injected", True
    )
