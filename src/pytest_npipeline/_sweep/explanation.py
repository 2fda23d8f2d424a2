"""Tells what happened in a trial: one sentence, the calls around the fault, and the usual cure."""

from __future__ import annotations

import itertools
from collections import Counter
from typing import NamedTuple

from npipeline.extend import NO_ITEM, NodeKind, to_seconds
from pytest_npipeline._errors import SharedItemError
from pytest_npipeline._harness.outcome import FinishedRun, Job
from pytest_npipeline._harness.recording import TimelineEvent
from pytest_npipeline._harness.rendering import describe_decision
from pytest_npipeline._harness.setup import is_within
from pytest_npipeline._interception.call import CHECKPOINT, Call
from pytest_npipeline._interception.injection import Strike
from pytest_npipeline._support.text import brief

_MOST_STEPS = 10
_MOST_LATER_STEPS = 5
_NEIGHBOURS = 3
_DECISIONS = {
    "retry": "was retried",
    "restart": "was restarted",
    "split": "split the batch",
    "skip": "skipped the item",
    "dead_letter": "dead-lettered the item",
}
CURES = {
    "swallowed": "Let the error reach the policy: do not swallow it, and check every reply.",
    "skipped": "Dead-letter the item instead, or skip only errors that mean a bad item.",
    "retried": "Make the repeated call harmless, with an idempotency key that comes from the item, "
    "or an upsert. Or give each effect a node of its own.",
    "stale": "Change a buffer, a cache or a 'seen' mark only once the write has succeeded, and "
    "roll back after an error.",
    "overtaken": "Keep the calls for one key in order with order_by=, or make the write "
    "conditional on a version.",
    "early": "Save a cursor, an offset or a 'done' mark only after the work, or in one "
    "transaction with it.",
    "rerun": "Make each write harmless to repeat, with an idempotency key or an upsert, or do "
    "related writes in one transaction. If nobody reruns this job, pass rerun=False.",
    "resumed": "Yield a Position only after the items before it, give a node that keeps state "
    "snapshot() and restore(), and make each write harmless to repeat.",
    "replay": "A replay runs the whole node again. Make its calls harmless to repeat, or give each "
    "effect a node of its own.",
    "invariant": "Do writes that belong together in one transaction, or write aside and then swap.",
    "expired": "Renew a token or a lease in each attempt, and release what a failed attempt held.",
    "done already": "Take the answer to a repeat, such as 409 or a duplicate key, for success.",
    "left broken": "After an error, roll back and release what the attempt held, with `with` or finally.",
    "policy": "Let a rule's when= and backoff= accept any error: test its class before its attributes.",
    "shared": "Build a new item in the node, or use the default profile.",
    "hang": "Release a lock or a connection in a finally block, or with `with`.",
    "leak": "Cancel the task in a finally block or in __aexit__.",
    "blind": "Assert on what was saved, item by item, and give each trial new fakes.",
}


class Step(NamedTuple):
    """One line of a finding's timeline. A step with only an `action` is a heading or a gap."""

    actor: str
    action: str
    outcome: str = ""
    is_fault: bool = False


class Story:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._run = job.first
        self._strikes = job.first.strikes_of(job.faults or ())
        start = self._strikes[0].order
        self._decisions = [each for each in self._run.recording.decisions() if each.order > start]

    @property
    def struck_node(self) -> str:
        return self._strikes[0].node_id

    @property
    def deciding_node(self) -> str:
        """The node whose policy dealt with the fault, or else the one that it struck."""
        return next((each.node_id for each in self._handled()), self.struck_node)

    def sentence(self) -> str:
        groups = [
            list(group) for _, group in itertools.groupby(self._strikes, lambda s: id(s.fault))
        ]
        text = ", then ".join(_what_struck(group) for group in groups[:2])
        first = self._strikes[0]
        earlier = [
            call
            for call in self._run.calls
            if call.details.order < first.order
            and call is not first.call
            and _is_related(call, first)
            and call.took_effect
        ]
        if earlier and len(groups) == 1 and not (first.fault.crash or first.fault.only_delays):
            # An effect on another service is the one that no rollback undoes.
            struck = first.call and first.call.dependency
            elsewhere = [call for call in earlier if call.dependency != struck]
            text += f" after {(elsewhere or earlier)[-1].name} had succeeded"
        sequel = [f"{e.node_id!r} {_DECISIONS[e.kind]}" for e in self._handled()[-1:]]
        if self._run.error is not None and not self._run.crashed:
            sequel.append("the run failed")
        sequel += ["the job was run again"] if self._job.was_rerun else []
        sequel += ["the dead letter was replayed"] if self._job.last.is_replay else []
        if not sequel and self._was_swallowed():
            sequel = ["no policy heard of it"]
        return ", ".join([text, *sequel[:-1], *(f"and {last}" for last in sequel[-1:])])

    def steps(self) -> list[Step]:
        shown = self._calls_around_fault()
        fatal = self._run.error and self._run.error.__cause__
        shown += [c for c in self._run.calls if fatal and c.error is fatal and c not in shown][:1]
        low = min([self._strikes[0].order, *(call.details.order for call in shown)])
        high = max([self._strikes[-1].order, *(call.details.order for call in shown)])
        decisions = [each for each in self._run.recording.decisions() if low < each.order < high]
        later = [each for each in self._decisions if each.order > high]
        decisions += later[:1] + [each for each in later[1:] if each.kind == "fail"][-1:]
        steps = _shortened(_steps(shown, decisions, self._strikes), _MOST_STEPS)
        items = {brief(call.item) for call in shown if call.has_item}
        items |= {brief(each.item) for each in self._strikes if each.item is not NO_ITEM}
        for run in self._job.runs[1:3]:
            telling = _telling_calls(run)
            calls = [call for call in telling if brief(call.item) in items]
            calls = (calls or telling)[:_MOST_LATER_STEPS]
            title = "replay" if run.is_replay else "rerun"
            steps.append(Step("", f"-- {title}{'' if calls else ', with no watched call'} --"))
            steps += _steps(calls, run.recording.decisions("fail")[:1], [])
        return steps

    def cure(self, kind: str) -> str:
        if kind == "error":
            return CURES[self._cause_of_error()]
        if kind in ("invariant", "hang", "leak"):
            return CURES[kind]
        handled = {each.kind for each in self._handled()}
        if "skip" in handled:
            return CURES["skipped"]
        if self._was_swallowed():
            return CURES["swallowed"]
        first = self._strikes[0]
        was_only_slow = first.fault.only_delays and not (first.call and first.call.injected)
        if not handled and len(self._job.runs) == 1 and was_only_slow:
            return CURES["overtaken"]
        usual = _effects(self._job.usual) if self._job.usual else Counter()
        is_short = bool(usual - _effects(self._job))
        if self._job.was_rerun and self._run.setup.checkpointing is not None:
            return CURES["resumed"]
        if self._job.was_rerun:
            return CURES["early" if is_short else "rerun"]
        if is_short and self._job.last.error is None:
            return CURES["stale"]
        if self._job.replayed:
            return CURES["replay"]
        if _effects(self._job) - usual:
            return CURES["retried"]
        is_concurrent = (self._run.recording.nodes[self.deciding_node].spec.concurrency or 1) > 1
        return CURES["overtaken" if is_concurrent else "stale"]

    def _cause_of_error(self) -> str:
        error, fault = self._run.error, self._strikes[0].fault
        if isinstance(error, SharedItemError):
            return "shared"
        if getattr(error, "raised_by", None) == "policy":
            return "policy"
        # This is the smallest fault that shows it, so one failure alone did no harm.
        if fault.delay or (len(self._strikes) > 1 and self._run.ending.duration):
            return "expired"
        return "done already" if fault.phase == "after" else "left broken"

    def _handled(self) -> list[TimelineEvent]:
        faults = self._job.faults or ()
        return [
            each
            for each in self._decisions
            if each.kind in _DECISIONS and each.error and self._run.is_caused_by(each.error, faults)
        ]

    def _was_swallowed(self) -> bool:
        """Whether a call failed, and neither a policy nor the end of the run heard of it."""
        last = self._strikes[-1]
        if last.call is None or not last.call.injected or self._run.error is not None:
            return False
        namesakes = [call for call in self._run.calls if call.name == last.call.name]
        usual = self._job.usual.first.calls if self._job.usual else []
        # With no more calls than usual, the later ones are for the rest of a batch.
        was_repeated = len(namesakes) > sum(call.name == last.call.name for call in usual) and any(
            call.details.order > last.order and _is_related(call, last) for call in namesakes
        )
        return not self._run.armed(last.fault).led_to and not was_repeated

    def _calls_around_fault(self) -> list[Call]:
        calls, first = _telling_calls(self._run), self._strikes[0]
        if first.call is not None and first.fault.only_delays:  # with those that overtook it
            start = min(call.details.order for call in calls if _is_related(call, first))
            until = first.call.time + first.call.details.delay
            return [call for call in calls if call.details.order >= start and call.time <= until]
        related = [n for n, c in enumerate(calls) if any(_is_related(c, s) for s in self._strikes)]
        at = sum(call.details.order < first.order for call in calls)
        if len(related) > 1:
            return calls[related[0] : related[-1] + 1]
        around = calls[max(at - _NEIGHBOURS, 0) : at + _NEIGHBOURS - 1]
        # From the first call for the earliest item, since that is the one which a rerun repeats.
        origins = around[0].details.origins if around else frozenset()
        earlier = [
            each for each in calls[: max(at - _NEIGHBOURS, 0)] if each.details.origins & origins
        ]
        return [*earlier[-_NEIGHBOURS:], *around]


def _telling_calls(run: FinishedRun) -> list[Call]:
    """Of several checkpoints with no other call between them, only the last."""
    calls = run.listed_calls
    return [
        call
        for call, following in itertools.pairwise([*calls, None])
        if call is not None
        and (
            call.injected or not following or {call.name, following.name} != {f"{CHECKPOINT}.save"}
        )
    ]


def _is_related(call: Call, strike: Strike) -> bool:
    if strike.call is None:
        return bool(call.details.origins & strike.origins)
    is_same_item = (call.node_id, call.details.key) == (strike.node_id, strike.call.details.key)
    return is_same_item or bool(call.details.origins & strike.origins)


def _what_struck(strikes: list[Strike]) -> str:
    first = strikes[0]
    fault, name = first.fault, repr(first.node_id) if first.call is None else first.call.name
    times = f" {len(strikes)} times" if len(strikes) > 1 else ""
    if fault.value is not None:
        name += f" (after {fault.value} of its values)"
    if fault.crash:
        moment = {"close": "after closing"}.get(fault.phase, fault.phase)
        return f"the process died {'in' if fault.value else moment} {name}"
    if fault.reply:
        return f"{name} gave its bad reply{times}"
    if fault.status is not None:
        return (
            f"{name}{' took effect but' * (fault.phase == 'after')} answered {fault.status}{times}"
        )
    if fault.only_delays:
        return f"{name} took {to_seconds(fault.delay, 'delay'):g} s {fault.phase} its effect"
    if fault.phase == "after":
        return f"{name} took effect but then failed"
    return f"{name} failed{'' if fault.phase == 'before' else f' to {fault.phase}'}{times}"


def _steps(calls: list[Call], decisions: list[TimelineEvent], strikes: list[Strike]) -> list[Step]:
    """A decision goes on the line of the failure that it answers, if that is shown."""
    lines = {call.details.order: _step_of_call(call) for call in calls}
    failures = {
        call.details.order: (call.node_id, call.details.origins)
        for call in calls
        if call.injected or call.error is not None
    }
    for strike in strikes:
        if strike.call is None:
            lines[strike.order] = _step_of_strike(strike)
            failures[strike.order] = (strike.node_id, strike.origins)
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
            step = Step(
                _actor(event.node_id, event.item), "(in its code)", type(event.error).__name__
            )
        lines[order] = step._replace(outcome=f"{step.outcome} -> {describe_decision(event)}")
    return [lines[order] for order in sorted(lines)]


def _step_of_call(call: Call) -> Step:
    outcome = call.outcome
    if call.injected and call.took_effect:
        outcome = f"took effect, then {outcome}"
    if call.details.delay:
        outcome = f"slow by {call.details.delay:g} s, {outcome}"
    if call.injected:
        outcome += ", injected"
    is_fault = call.injected or bool(call.details.delay)
    return Step(_actor(call.node_id, call.item), str(call), outcome, is_fault)


def _step_of_strike(strike: Strike) -> Step:
    fault = strike.fault
    place = {"before": "before its code", "after": "after its code"}.get(fault.phase, fault.phase)
    what = "crash" if fault.crash else type(fault.make_error()).__name__
    return Step(_actor(strike.node_id, strike.item), f"({place})", f"{what}, injected", True)


def _actor(node_id: str, item: object) -> str:
    return node_id if item is NO_ITEM else f"{node_id} {brief(item)}"


def _shortened(steps: list[Step], most: int) -> list[Step]:
    """Keeps the first fault, what led up to it, and the end."""
    if len(steps) <= most:
        return steps
    at = next((n for n, step in enumerate(steps) if step.is_fault), 0)
    start = max(at - _NEIGHBOURS, 0)
    head = [Step("", f"... {start} earlier")] if start else []
    if len(rest := steps[start:]) > most:
        gap = Step("", f"... {len(rest) - most + 1} more")
        rest = [*rest[: most - _NEIGHBOURS - 1], gap, *rest[-_NEIGHBOURS:]]
    return head + rest


def _effects(job: Job) -> Counter[tuple[str, str]]:
    """For each item, the calls that took effect and the sinks that took it."""
    found: Counter[tuple[str, str]] = Counter()
    for run in job.runs:
        found.update(
            (call.name, brief(call.item))
            for call in run.calls
            if call.took_effect and call.details.purpose in ("item", "close")
        )
        for node_id, record in run.recording.nodes.items():
            if record.spec.kind is NodeKind.SINK and not run.calls_within(node_id):
                found.update((node_id, brief(item)) for item in record.outputs)
    return found
