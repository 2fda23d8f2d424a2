"""Explains a trial with one sentence, a timeline of the calls around the fault, and the usual cure."""

from __future__ import annotations

import functools
import itertools
import re
import traceback
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

from npipeline._text import brief
from npipeline.extend import NO_ITEM, to_seconds
from pytest_npipeline._errors import PipelineHangError, chain
from pytest_npipeline._interception.adapters.sql import SQLITE_LOCKED
from pytest_npipeline._interception.call import FRAMEWORK, Call
from pytest_npipeline._interception.injection import Injection
from pytest_npipeline._interception.stack import is_users, module_of
from pytest_npipeline._sweep.job import JobOutcome, JobRun, reports_missing_rollback
from pytest_npipeline._sweep.writes import (
    Write,
    WriteDifference,
    request_of,
    took_effect,
    work_of,
    writes_of,
)

_MOST_ROWS = 10
_MOST_LATER_ROWS = 5
_NEIGHBOURS = 3
CURES = {
    "invariant": "Do writes that belong together in one transaction, or write aside and then swap.",
    "hang": "Release a lock or a connection in a finally block, or with `with`. Let the error of a "
    "worker reach the code that waits for it.",
    "leak": "Cancel the task in a finally block or in __aexit__.",
    "blind": "Assert on what was saved, item by item, and give each trial new fakes.",
    "repeated": "Make the write harmless to repeat, with an idempotency key or an upsert. Or, if "
    "the job is meant to be at least once, assert on a set.",
    "early": "Save a cursor, an offset or a 'done' mark only after the work, or in one "
    "transaction with it.",
    "stale": "Change a buffer, a cache or a 'seen' mark only once the write has succeeded, and "
    "roll back after an error.",
    "expired": "Renew a token or a lease in each attempt, and release what a failed attempt held.",
    "done already": "Take the answer to a repeat, such as 409 or a duplicate key, for success.",
    "torn": "Write to a temporary file and then os.replace it. If the job appends, cut off an "
    "unfinished last line first, and let the error of a write or a close fail the run.",
    "cut_body": "Check the body's length against Content-Length, and use it only once it is whole.",
    "ended_stream": "Use a streamed answer only once its last event has come, such as "
    "message_stop or a finish_reason. Otherwise raise.",
    "expired_credentials": "After a 401, log in again and repeat the request, or fail the run.",
    "partial_batch": "Look in the reply for the entries that failed, and send those again or raise.",
    "lost transaction": "The error undid the whole transaction, and not only its last statement. "
    "Repeat all of it, or give each row a savepoint or a commit of its own.",
    "pending": "A message that was read and never acknowledged stays pending. In each run, also "
    "read the pending ones, with the id 0 or XAUTOCLAIM.",
    "status": "Check the reply's status, as raise_for_status() does. After an error, retry or "
    "fail the run.",
    "no rollback": "Roll back after an error, or begin a transaction in each attempt.",
}
_FAILURES = {
    "cut_body": "the reply to {name} broke off half way",
    "ended_stream": "the stream of events from {name} ended half way with no error",
    "expired_credentials": "the credentials expired, so {name} answered 401{times}",
    "full_disk": "the disk filled up half way through {name}",
    "partial_batch": "{name} answered that some of its entries had failed{times}",
}
_EXPIRED = re.compile(r"permission|expire|unauthori[sz]ed|forbidden|\b40[13]\b|\blease", re.I)
_CLOSED = re.compile(r"\b(is|was|been|already) closed\b|\bclosed (database|file|client)\b", re.I)
USED_UP = "This may be no bug in the job, because a fixture is used up: {}."


class TimelineRow(NamedTuple):
    """One row of a finding's timeline. A row with only an `action` is a heading or a gap."""

    actor: str
    action: str
    outcome: str = ""
    is_fault: bool = False


_Outcome = TypeVar("_Outcome", bound=JobOutcome[Any])


class Explanation(Generic[_Outcome]):
    """Explains one trial from its calls. A kind of job adds what it knows about their handling."""

    def __init__(self, outcome: _Outcome) -> None:
        self._outcome = outcome
        self._run: JobRun = outcome.first
        self._injections: list[Injection] = self._run.injections_of(outcome.faults or ())

    @property
    def faulted_node(self) -> str:
        return self._injections[0].node_id

    @property
    def deciding_node(self) -> str:
        """The part of the job that dealt with the fault."""
        return self.faulted_node

    @property
    def faulted_line(self) -> Hashable:
        """The job's own calling line at which the last fault began, or None if there is none."""
        last = self._injections[-1].fault
        call = next(each.call for each in self._injections if each.fault is last)
        if call is None or call.details.purpose == FRAMEWORK:
            return None
        return call.node_id, call.name, call.details.lines

    @property
    def _has_hung(self) -> bool:
        return isinstance(self._run.error, PipelineHangError)

    @functools.cached_property
    def writes(self) -> WriteDifference:
        """How the writes of all the trial's runs differ from those of the baseline."""
        if (baseline := self._outcome.baseline) is None:
            return WriteDifference()
        return WriteDifference.of(
            self._writes(baseline, baseline), self._writes(self._outcome, baseline)
        )

    def used_up_fixture(self) -> str | None:
        """Return a sentence on the fixture that could not serve a retry or a rerun, if there is one."""
        for run in self._outcome.runs:
            errors = [run.error, *(call.error for call in run.calls if not call.injected)]
            for error in (link for each in errors for link in chain(each)):
                if isinstance(error, StopIteration | StopAsyncIteration):
                    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
                    if any(module_of(frame) == "unittest.mock" for frame in frames):
                        return USED_UP.format(
                            "a mock's side_effect list has run out. Give it a function"
                        )
                    # A library may use this error for its own ends, as json does.
                    if run is not self._run and any(map(is_users, frames[-1:])):
                        return USED_UP.format("a generator has run out. Make a new one in each run")
                elif run is not self._run and _CLOSED.search(str(error)):
                    return USED_UP.format(
                        "the first run closed a client. Make a new one in each run"
                    )
        return None

    def sentence(self) -> str:
        groups = [
            list(group) for _, group in itertools.groupby(self._injections, lambda s: id(s.fault))
        ]
        text = ", then ".join(_describe_fault(group) for group in groups[:2])
        first = self._injections[0]
        earlier = [
            call
            for call in self._run.calls
            if call.details.order < first.order
            and call is not first.call
            and is_related(call, first)
            and took_effect(call)
            and call.name != "file.open"
        ]
        if earlier and len(groups) == 1 and not (first.fault.crash or first.fault.only_delays):
            # An effect on another service is named first, because no rollback undoes it.
            faulted = first.call and first.call.dependency
            elsewhere = [call for call in earlier if call.dependency != faulted]
            name = (elsewhere or earlier)[-1].name
            is_same = first.call is not None and name == first.call.name
            text += f" after {'an earlier ' * is_same}{name} had succeeded"
        clauses = self._handling()
        if self._has_hung:
            clauses.append("the run got stuck")
        elif self._run.error is not None and not self._run.crashed:
            clauses.append("the run failed")
        clauses += ["the job was run again"] if self._outcome.was_rerun else []
        clauses += ["the dead letter was replayed"] if self._outcome.last.is_replay else []

        return ", ".join([text, *clauses[:-1], *(f"and {last}" for last in clauses[-1:])])

    def steps(self) -> list[TimelineRow]:
        shown = self._calls_around_fault()
        fatal = self._run.error and self._run.error.__cause__
        shown += [c for c in self._run.calls if fatal and c.error is fatal and c not in shown][:1]
        steps = _shortened(self._rows(self._run, shown), _MOST_ROWS)
        items = {brief(call.item) for call in shown if call.has_item}
        items |= {brief(each.item) for each in self._injections if each.item is not NO_ITEM}
        for run in self._outcome.runs[1:3]:
            candidates = self._calls_to_show(run)
            calls = [call for call in candidates if brief(call.item) in items]
            calls = (calls or candidates)[:_MOST_LATER_ROWS]
            title = "replay" if run.is_replay else "rerun"
            steps.append(
                TimelineRow("", f"-- {title}{'' if calls else ', with no watched call'} --")
            )
            steps += self._rows(run, calls)
        return steps

    def cure(self, kind: str) -> str:
        """Return what usually mends a finding of this kind, or "" if the calls point to no cure."""
        first, last = self._injections[0], self._injections[-1]
        later = [call for call in self._run.calls if call.details.order > last.order]
        if kind == "hang":
            # A job that goes on calling, or that was only delayed, is not waiting for a lock.
            calls = sum(call.details.order > first.order for call in self._run.calls)
            is_waiting = len(later) <= _NEIGHBOURS and calls <= _MOST_ROWS
            is_waiting &= not first.fault.only_delays
            return CURES[kind] if is_waiting else ""
        if kind == "error":
            return CURES.get(self._cause_of_error(later), "")
        if kind == "leak":
            return CURES[kind]
        if self.writes.repeated and not self.writes.missing:
            return CURES["repeated"]
        if kind == "invariant":
            baseline = (self._outcome.baseline or self._outcome).first
            is_half_done = self._run.error is not None and any(writes_of(self._run, baseline))
            return CURES[kind] if is_half_done else ""
        if self.went_on_after_lost_transaction():
            return CURES["lost transaction"]
        if not self.writes.missing or self._outcome.last.error is not None:
            return ""
        if any(name == "redis.XACK" for name, _ in self.writes.missing):
            return CURES["pending"]
        if self._outcome.was_rerun:
            return CURES["early"] if self._wrote_ahead_of_lost_work() else ""
        return CURES["stale"]

    def went_on_after_lost_transaction(self) -> bool:
        """Return whether a fault undid earlier statements, and the job went on without them."""
        failed, run = self._injections[-1].call, self._run
        if failed is None or failed.dependency != "sql" or len(self._outcome.runs) > 1:
            return False
        # SQLite keeps a transaction open after an error.
        if failed.took_effect or failed.error is None or SQLITE_LOCKED in str(failed.error):
            return False
        own = [c for c in run.calls if c.dependency == "sql" and c.node_id == failed.node_id]
        before = [each for each in own if each.details.order < failed.details.order]
        uncommitted = itertools.takewhile(lambda each: each.method != "commit", reversed(before))
        is_lost = any(
            (each.name, each.details.lines) in self.writes.missing for each in uncommitted
        )
        later = (each for each in own if each.details.order > failed.details.order)
        return is_lost and any(each.details.key == failed.details.key for each in later)

    def _wrote_ahead_of_lost_work(self) -> bool:
        """Return whether the first run made a write that may have marked the lost work as done."""
        baseline = self._outcome.baseline or self._outcome
        lacking = Counter(each[:3] for each in self._writes(baseline, baseline))
        lacking -= Counter(each[:3] for each in self._writes(self._outcome, baseline))
        lost = {work_of(NO_ITEM), *(work for *_, work in lacking)}
        return any(each.work in lost for each in writes_of(self._run, baseline.first))

    def cure_of_failure(self, kind: str) -> str:
        """Return the cure for a full disk, or for a bad reply that the job did not act on, or ""."""
        if kind == "torn":
            return self.cure("hang") if self._has_hung else CURES[kind]
        fault, is_unnoticed = self._injections[-1].fault, not self._errors()
        failure = fault.failure or (None if fault.status is None else "status")
        if failure == "expired_credentials" and self._has_hung and len(self._injections) > 1:
            return CURES[failure]
        if failure is None or not is_unnoticed or self.writes.repeated or kind in ("hang", "leak"):
            return ""
        # After an error status, the request for the next item does not count as a retry.
        refused = self._injections[-1].call if failure == "status" else None
        has_tried_again = any(
            call.details.order > self._injections[-1].order
            and call.name == self._injections[-1].fault.node_id
            and is_related(call, self._injections[-1])
            and (refused is None or request_of(call) == request_of(refused))
            for call in self._run.calls
        )
        return "" if has_tried_again else CURES[failure]

    def _cause_of_error(self, later: list[Call]) -> str:
        errors = [link for each in self._errors() for link in chain(each)]
        if any(map(reports_missing_rollback, errors)):
            return "no rollback"
        text = " ".join(f"{type(each).__name__} {each}" for each in errors)
        if self._run.injector.clock.skipped and _EXPIRED.search(text):
            return "expired"
        lost = self._injections[0].call
        is_repeat_refused = (
            lost is not None
            and lost.took_effect
            and any(
                call.name == lost.name
                and is_related(call, self._injections[0])
                and (call.error is not None or call.outcome.startswith("4"))
                for call in later
            )
        )
        return "done already" if is_repeat_refused else ""

    def _errors(self) -> list[BaseException]:
        """Return the errors that made the first run, or a piece of its work, fail."""
        return [] if self._run.error is None else [self._run.error]

    def _writes(self, outcome: _Outcome, baseline: _Outcome) -> Iterator[Write]:
        for run in outcome.runs:
            yield from writes_of(run, baseline.first)

    def _handling(self) -> list[str]:
        """Return clauses that say what the first run did about the fault."""
        return []

    def _calls_to_show(self, run: Any) -> list[Call]:
        return list(run.listed_calls)

    def _rows(self, run: Any, calls: list[Call]) -> list[TimelineRow]:
        """Return the timeline's rows for these calls of one run."""
        return list(map(row_of_call, calls))

    def _calls_around_fault(self) -> list[Call]:
        calls, first = self._calls_to_show(self._run), self._injections[0]
        if first.call is not None and first.fault.only_delays:
            # A slow call is shown with the calls that overtook it.
            start = min(call.details.order for call in calls if is_related(call, first))
            until = first.call.time + first.call.details.delay
            return [call for call in calls if call.details.order >= start and call.time <= until]
        related = [
            n for n, c in enumerate(calls) if any(is_related(c, s) for s in self._injections)
        ]
        at = sum(call.details.order < first.order for call in calls)
        if len(related) > 1:
            return calls[related[0] : related[-1] + 1]
        around = calls[max(at - _NEIGHBOURS, 0) : at + _NEIGHBOURS - 1]
        # The timeline starts at the first call for the earliest item, because a rerun repeats that call.
        origins = around[0].details.origins if around else frozenset()
        earlier = [
            each for each in calls[: max(at - _NEIGHBOURS, 0)] if each.details.origins & origins
        ]
        return [*earlier[-_NEIGHBOURS:], *around]


def is_related(call: Call, injection: Injection) -> bool:
    if injection.call is None:
        return bool(call.details.origins & injection.origins)
    is_same_item = (call.node_id, call.details.key) == (
        injection.node_id,
        injection.call.details.key,
    )
    return is_same_item or bool(call.details.origins & injection.origins)


def _describe_fault(injections: list[Injection]) -> str:
    first = injections[0]
    fault, name = first.fault, repr(first.node_id) if first.call is None else first.call.name
    times = f" {len(injections)} times" if len(injections) > 1 else ""
    if fault.value is not None:
        name += f" (after {fault.value} of its values)"
    if fault.crash:
        moment = {"close": "after closing"}.get(fault.phase, fault.phase)
        return f"the process died {'in' if fault.value else moment} {name}"
    if fault.failure is not None:
        return _FAILURES[fault.failure].format(name=name, times=times)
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


def row_of_call(call: Call) -> TimelineRow:
    outcome = call.outcome
    if call.injected and call.took_effect:
        outcome = f"took effect, then {outcome}"
    if call.details.delay:
        outcome = f"slow by {call.details.delay:g} s, {outcome}"
    if call.injected:
        outcome += ", injected"
    is_fault = call.injected or bool(call.details.delay)
    return TimelineRow(actor_of(call.node_id, call.item), str(call), outcome, is_fault)


def actor_of(node_id: str, item: object) -> str:
    return node_id if item is NO_ITEM else f"{node_id} {brief(item)}"


def _shortened(steps: list[TimelineRow], most: int) -> list[TimelineRow]:
    """Shorten a timeline. Keep the first fault, the rows just before it, and the end."""
    if len(steps) <= most:
        return steps
    at = next((n for n, step in enumerate(steps) if step.is_fault), 0)
    start = max(at - _NEIGHBOURS, 0)
    head = [TimelineRow("", f"... {start} earlier")] if start else []
    if len(rest := steps[start:]) > most:
        gap = TimelineRow("", f"... {len(rest) - most + 1} more")
        rest = [*rest[: most - _NEIGHBOURS - 1], gap, *rest[-_NEIGHBOURS:]]
    return head + rest
