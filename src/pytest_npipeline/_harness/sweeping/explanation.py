"""Adds the decisions of policies, and the faults around nodes, to the explanation of a trial."""

from __future__ import annotations

import itertools
from collections import Counter

from npipeline._text import brief
from npipeline.extend import NodeKind
from pytest_npipeline._errors import SharedItemError
from pytest_npipeline._harness.outcome import PipelineOutcome, PipelineRun
from pytest_npipeline._harness.recording import TimelineEvent
from pytest_npipeline._harness.rendering import describe_decision
from pytest_npipeline._harness.setup import CHECKPOINT, is_within
from pytest_npipeline._interception.call import Call
from pytest_npipeline._interception.injection import Injection
from pytest_npipeline._sweep.explanation import (
    CURES,
    Explanation,
    TimelineRow,
    actor_of,
    is_related,
    row_of_call,
)

_DECISIONS = {
    "retry": "was retried",
    "restart": "was restarted",
    "split": "split the batch",
    "skip": "skipped the item",
    "dead_letter": "dead-lettered the item",
}

_CURES = CURES | {
    "swallowed": "Let the error reach the policy: do not swallow it, and check every reply.",
    "skipped": "Dead-letter the item instead, or skip only errors that mean a bad item.",
    "overtaken": "Keep the calls for one key in order with order_by=, or make the write conditional "
    "on a version.",
    "resumed": "Yield a Position only after the items before it, give a node that keeps state "
    "snapshot() and restore(), and make each write harmless to repeat.",
    "replay": "A replay runs the whole node again. Make its calls harmless to repeat, or give "
    "each effect a node of its own.",
    "policy": "Let a rule's when= and backoff= accept any error: test its class before its "
    "attributes.",
    "shared": "Build a new item in the node, or use the default profile.",
    "retried": "Make the repeated call harmless, with an idempotency key that comes from the item,"
    " or an upsert. Or give each effect a node of its own.",
    "stale": "Change a buffer, a cache or a 'seen' mark only once the write has succeeded, and "
    "roll back after an error.",
    "expired": "Renew a token or a lease in each attempt, and release what a failed attempt held.",
    "done already": "Take the answer to a repeat, such as 409 or a duplicate key, for success.",
    "left broken": "After an error, roll back and release what the attempt held, with `with` or "
    "finally.",
    "early": "Save a cursor, an offset or a 'done' mark only after the work, or in one "
    "transaction with it.",
    "rerun": "Make each write harmless to repeat, with an idempotency key or an upsert, or do "
    "related writes in one transaction. If nobody reruns this job, pass rerun=False.",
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
        if kind == "error":
            return _CURES[self._cause_of_error()]
        if kind in ("invariant", "hang", "leak"):
            return _CURES[kind]
        handled = {each.kind for each in self._handled()}
        if "skip" in handled:
            return _CURES["skipped"]
        if self._was_swallowed():
            return _CURES["swallowed"]
        first = self._injections[0]
        was_only_slow = first.fault.only_delays and not (first.call and first.call.injected)
        if not handled and len(self._outcome.runs) == 1 and was_only_slow:
            return _CURES["overtaken"]
        baseline = _effects(self._outcome.baseline) if self._outcome.baseline else Counter()
        is_short = bool(baseline - _effects(self._outcome))
        if self._outcome.was_rerun and self._run.setup.checkpointing is not None:
            return _CURES["resumed"]
        if self._outcome.was_rerun:
            return _CURES["early" if is_short else "rerun"]
        if is_short and self._outcome.last.error is None:
            return _CURES["stale"]
        if self._outcome.replayed:
            return _CURES["replay"]
        if _effects(self._outcome) - baseline:
            return _CURES["retried"]
        is_concurrent = (self._run.recording.nodes[self.deciding_node].spec.concurrency or 1) > 1
        return _CURES["overtaken" if is_concurrent else "stale"]

    def _cause_of_error(self) -> str:
        error, fault = self._run.error, self._injections[0].fault
        if isinstance(error, SharedItemError):
            return "shared"
        if getattr(error, "raised_by", None) == "policy":
            return "policy"
        # This is the smallest fault that shows the problem, so a single failure did no harm.
        if fault.delay or (len(self._injections) > 1 and self._run.ending.duration):
            return "expired"
        return "done already" if fault.phase == "after" else "left broken"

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
        same_name = [call for call in self._run.calls if call.name == last.call.name]
        baseline = self._outcome.baseline.first.calls if self._outcome.baseline else []
        # If there are no more calls than in the baseline run, the later ones are for the rest of a batch.
        was_repeated = len(same_name) > sum(
            call.name == last.call.name for call in baseline
        ) and any(call.details.order > last.order and is_related(call, last) for call in same_name)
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


def _effects(outcome: PipelineOutcome) -> Counter[tuple[str, str]]:
    """Count, for each item, the calls that took effect and the sinks that took the item."""
    found: Counter[tuple[str, str]] = Counter()
    for run in outcome.runs:
        found.update(
            (call.name, brief(call.item))
            for call in run.calls
            if call.took_effect and call.details.purpose in ("item", "close")
        )
        for node_id, record in run.recording.nodes.items():
            if record.spec.kind is NodeKind.SINK and not run.calls_within(node_id):
                found.update((node_id, brief(item)) for item in record.outputs)
    return found
