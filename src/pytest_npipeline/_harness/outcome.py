"""Describes a pipeline's finished run, and the outcome of a run with its reruns and its replay."""

from __future__ import annotations

import dataclasses
import itertools
import math
import re
import time
import traceback
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from npipeline import (
    Action,
    DeadLetter,
    NodeReport,
    PipelineExecutionError,
    PipelineGraph,
    RunReport,
)
from npipeline._text import brief
from npipeline.extend import NO_ITEM, NodeKind, NodeSpec, fingerprint
from pytest_npipeline._errors import InjectedFault, PipelineHangError, SharedItemError, chain
from pytest_npipeline._harness.recording import Completion, NodeRecord, Recording, TimelineEvent
from pytest_npipeline._harness.setup import DEAD_LETTERS, Setup, is_within
from pytest_npipeline._interception.call import Call, FrameworkOperation
from pytest_npipeline._interception.patches import is_transient
from pytest_npipeline._support.comparing import Bag, missing_and_extra, same, without_repeats
from pytest_npipeline._support.objects import is_library_file
from pytest_npipeline._sweep.fresh_values import without_fresh_values
from pytest_npipeline._sweep.job import (
    SKIPPED_BY_DESIGN,
    JobOutcome,
    JobRun,
    Problem,
    failing_line,
    reports_missing_rollback,
)


@dataclass(eq=False, kw_only=True)
class PipelineRun(JobRun):
    """One run of a pipeline, which has ended.

    `transactional_sinks` holds the sinks that keep only what was committed, as the built-in file
    sinks do.
    """

    setup: Setup
    recording: Recording
    graph: PipelineGraph
    report: RunReport
    mocked: frozenset[str]
    transactional_sinks: frozenset[str]

    @property
    def failed_node_ids(self) -> tuple[str, ...]:
        if isinstance(self.error, PipelineExecutionError):
            return (self.error.node_id,)
        if self.crashed:
            injections = self.injector.injections
            return tuple(injection.node_id for injection in injections if injection.fault.crash)[:1]
        return self.error.node_ids if isinstance(self.error, PipelineHangError) else ()

    def calls_within(self, node_id: str) -> list[Call]:
        """Return the calls that can fail and were made by this node, or by the nodes inside it."""
        return [
            call
            for call in self.all_calls
            if is_within(call.node_id, node_id)
            and call.details.purpose in ("item", "read", "open", "close")
            and not call.details.operation.reliable
        ]

    def stored_dead_letters(self) -> list[DeadLetter]:
        """Return the dead letters, except those whose write failed without the run being told."""
        lost = {
            id(call.args[0])
            for call in self.all_calls
            if isinstance(operation := call.details.operation, FrameworkOperation)
            and call.dependency == DEAD_LETTERS
            and operation.was_lost
        }
        return [
            dead_letter
            for dead_letter in self.recording.dead_letters
            if id(dead_letter) not in lost
        ]


_COUNTS = [each.name for each in dataclasses.fields(NodeReport) if each.name != "status"]


class Repeat(NamedTuple):
    """Work that a node, or one of its calls, did twice for one item."""

    node_id: str
    key: Hashable
    item: Any
    call: Call | None = None
    how: str = ""

    def __str__(self) -> str:
        if self.call is None:
            return f"{self.node_id!r} did its work twice for {brief(self.item)}{self.how}."
        item = f" for {brief(self.item)}" if self.call.has_item else ""
        key = "a new" if self.call.details.operation.keyed_write else "no"
        return f"{self.call} of {self.node_id!r} reached the server twice{item}, with {key} Idempotency-Key."


@dataclass(eq=False)
class PipelineOutcome(JobOutcome[PipelineRun]):
    """The outcome of a pipeline: its runs, and what its sinks and dead letters hold after all of them."""

    replayed: list[DeadLetter] = field(default_factory=list)
    refusal: str | None = None
    """The reason why the dead letters could not be replayed."""

    def last_failure(self, error: BaseException) -> tuple[BaseException, str | None]:
        return error.__cause__ or error, next(iter(self.last.failed_node_ids), None)

    def hidden_problems(self) -> Iterator[Problem]:
        errors = (_unexpected_error(self, run) for run in self.runs if self.was_faulted)
        yield from itertools.islice(
            itertools.chain(_missing_rollbacks(self), filter(None, errors)), 1
        )
        yield from super().hidden_problems()

    def why_unjudged(self) -> str | None:
        if (reason := super().why_unjudged()) is not None or not self.was_faulted:
            return reason
        if self.refusal is not None:
            return f"the replay was refused: {self.refusal}"
        first = self.first
        for skip in first.recording.decisions("skip"):
            assert skip.error is not None
            if first.is_caused_by(skip.error, self.faults or ()) and is_by_design(first, skip):
                return SKIPPED_BY_DESIGN
        return None

    def records_of(self, node_id: str) -> list[NodeRecord]:
        return [run.recording.nodes[node_id] for run in self.runs if node_id in run.recording.nodes]

    def output_of(self, node_id: str) -> list[Any]:
        """Return what a node emitted, or what a sink took.

        In a trial, return what the sink finally holds.
        """
        records = self.records_of(node_id)
        spec = records[0].spec
        if self.faults is None or spec.kind is not NodeKind.SINK:
            return [item for record in records for item in record.outputs]
        if not self.knows_output_of(node_id):
            self.leave_unjudged(
                f"the test reads the output of {node_id!r}, a context manager that took items in a "
                "failed run. Assert on what it saved"
            )
        if not spec.idempotent:
            return self.done_by(node_id)
        items = list(self._without_fresh_repeats(node_id))
        firsts = ([each.item for each in record.first_completions()] for record in records)
        baseline = _most_of(firsts) if self.baseline is None else self.baseline.output_of(node_id)
        return without_repeats(items, baseline)

    def knows_output_of(self, sink_id: str) -> bool:
        """Return whether we can tell what this sink holds.

        We cannot if it is a user's context manager that took items in a failed run, because it may
        have saved them or thrown them away.
        """
        return not any(
            run.error is not None
            and sink_id not in run.transactional_sinks
            and (record := run.recording.nodes.get(sink_id)) is not None
            and record.spec.has_lifecycle
            and not _is_built_in(record.spec)
            and record.completions
            for run in self.runs
        )

    def dead_letters(self) -> list[DeadLetter]:
        """Return the dead letters that were not replayed.

        A bad item that each rerun meets counts once.
        """
        replayed = set(map(id, self.replayed))
        by_run = [
            [
                dead_letter
                for dead_letter in run.recording.dead_letters
                if id(dead_letter) not in replayed
            ]
            for run in self.runs
        ]
        dead_letters = [dead_letter for written in by_run for dead_letter in written]
        if len(self.runs) == 1:
            return dead_letters
        baseline = _most_of(list(map(dead_letter_contents, written)) for written in by_run)
        if self.baseline is not None:
            baseline = _most_of(
                [baseline, list(map(dead_letter_contents, self.baseline.dead_letters()))]
            )
        return without_repeats(dead_letters, baseline, dead_letter_contents)

    def reports(self) -> dict[str, NodeReport]:
        """Return each node's counts, summed over the runs. Replayed dead letters are not counted."""
        if len(self.runs) == 1:
            return dict(self.first.report.nodes)
        left = Counter(dead_letter.decision_node_id for dead_letter in self.dead_letters())
        total = {}
        for node_id, report in self.main.report.nodes.items():
            each = [run.report.nodes[node_id] for run in self.runs if node_id in run.report.nodes]
            sums: Any = {name: sum(getattr(one, name) for one in each) for name in _COUNTS}
            total[node_id] = dataclasses.replace(report, **sums | {"dead_lettered": left[node_id]})
        return total

    def could_repeat(self) -> bool:
        """Return whether the runs did any work that must not be done twice."""
        return any(
            any(r.completions and not r.spec.idempotent for r in run.recording.nodes.values())
            or any(map(_is_write_without_key, run.calls))
            for run in self.runs
        )

    def repeats(self) -> Iterator[Repeat]:
        yield from self.repeated_calls()
        yield from self.repeated_work()
        for run in self.runs:
            again = {each for r in run.recording.nodes.values() for each in self._given_again(r)}
            for record in run.recording.nodes.values() if again else ():
                for done in () if record.spec.idempotent else record.completions:
                    for source_id, _ in sorted(done.origins & again)[:1]:
                        how = f", which {source_id!r} gave again after its restart"
                        yield Repeat(record.spec.id, done.key, done.item, how=how)

    def repeated_work(self) -> Iterator[Repeat]:
        """Yield the work that a node did twice, unless the node is idempotent.

        Items of different runs are matched by their values.
        """
        for node_id, first in (self.first.recording.nodes or self.main.recording.nodes).items():
            if first.spec.idempotent:
                continue
            for record in self.records_of(node_id):
                yield from (Repeat(node_id, each.key, each.item) for each in record.repeats())
            by_run = [[each.item for each in kept] for kept in self._kept_by(node_id)]
            if len(by_run) > 1:
                baseline = (
                    _most_of(by_run) if self.baseline is None else self.baseline.done_by(node_id)
                )
                items = [item for done in by_run for item in done]
                for item in missing_and_extra(without_repeats(items, baseline), items)[1]:
                    yield Repeat(node_id, None, item, how=", in two runs")

    def repeated_calls(self) -> Iterator[Repeat]:
        """Yield the POST and PATCH requests that took effect twice, with no key that shows it is a repeat."""
        earlier_runs = Bag()
        for run in self.runs:
            yield from _resent_with_new_key(run)
            seen: set[Hashable] = set()
            writes = list(filter(_is_write_without_key, run.calls))
            for call in writes:
                request = (call.node_id, call.details.operation.repeat_key)
                if (request, call.details.key) in seen or earlier_runs.take((request, call.item)):
                    yield Repeat(call.node_id, call.details.key, call.item, call)
                seen.add((request, call.details.key))
            for call in writes:
                earlier_runs.add(((call.node_id, call.details.operation.repeat_key), call.item))

    def _given_again(self, source: NodeRecord) -> set[tuple[str, int]]:
        """Return the items that a source emitted again after a restart, beyond those of the baseline run."""
        again = source.given_again()
        if not again or self.baseline is None:
            return again
        baseline = self.baseline.first.recording.nodes[source.spec.id]
        extra = Bag(missing_and_extra(baseline.inputs, source.inputs)[1])
        return {each for each in sorted(again) if extra.take(source.inputs[each[1]])}

    def done_by(self, node_id: str) -> list[Any]:
        return [each.item for kept in self._kept_by(node_id) for each in kept]

    def _without_fresh_repeats(self, sink_id: str) -> Iterator[Any]:
        """Yield what a sink took, less the rows that came again with only a new UUID or time in them."""
        runs = [run for run in self.runs if sink_id in run.recording.nodes]
        earlier: list[Any] = []
        for run, kept in zip(runs, self._kept_by(sink_id), strict=True):
            if len(runs) == 1 or run.is_replay:
                yield from (each.item for each in kept)
                continue
            sources, repeats = _source_items(run), Bag(earlier)
            for each in kept:
                row = without_fresh_values(each.item, _now(run))
                if not same(row, without_fresh_values(each.item, math.inf, ids=False)):
                    key = [row, [sources.get(origin) for origin in sorted(each.origins)]]
                    if repeats.take(key):
                        continue
                    earlier.append(key)
                yield each.item

    def _kept_by(self, node_id: str) -> Iterator[list[Completion]]:
        """Yield the items that the node completed in each run.

        Rows that a built-in sink rolled back, or skipped as already written, are left out.
        """
        delivered: set[Hashable] = set()
        for run in self.runs:
            if (record := run.recording.nodes.get(node_id)) is None:
                continue
            is_cut = node_id in run.transactional_sinks and run.error is not None
            kept = []
            for done in record.completions[: record.checkpointed if is_cut else None]:
                if done.delivery is None or done.delivery not in delivered:
                    delivered.add(done.delivery)
                    kept.append(done)
            yield kept


def dead_letter_contents(dead_letter: DeadLetter) -> tuple[str, type, Any]:
    """Return the parts of a dead letter that are equal when two runs fail on an item in the same way."""
    item = without_fresh_values(dead_letter.item, time.time())
    return dead_letter.decision_node_id, type(dead_letter.error), item


def _now(run: PipelineRun) -> float:
    return run.recording.clock.now().timestamp()


def _source_items(run: PipelineRun) -> dict[tuple[str, int], Any]:
    """Return, by its origin, a value for each source item that is equal in every run that reads it.

    The position will not do, because a rerun may resume. A source may also stamp the time on an item.
    """
    found: dict[tuple[str, int], Any] = {}
    for node_id, record in run.recording.nodes.items():
        counts: Counter[int] = Counter()
        for index, item in enumerate(record.inputs if record.spec.kind is NodeKind.SOURCE else ()):
            value = without_fresh_values(item, _now(run), ids=False)
            counts[mark := fingerprint(value, {})] += 1
            found[node_id, index] = [node_id, value, counts[mark]]
    return found


def _most_of(lists: Any) -> list[Any]:
    """Return each value as many times as it occurs in the list that has it most often."""
    most: list[Any] = []
    for values in lists:
        most += missing_and_extra(values, most)[0]
    return most


def _is_built_in(sink: NodeSpec) -> bool:
    """Return whether the sink is built in. Unless it writes a file, it saves each item in its call."""
    return sink.code is not None and type(sink.code.instance).__module__.startswith("npipeline.")


def _resent_with_new_key(run: PipelineRun) -> Iterator[Repeat]:
    """Yield the writes that were sent again with a new idempotency key, which prevents no repeat."""
    unanswered: dict[Hashable, bool] = {}
    known: set[Hashable] = set()
    for call in filter(_reached_the_server, run.calls):
        if (write := call.details.operation.keyed_write) is None:
            continue
        request, key = (call.node_id, call.details.key, write[0]), write[1]
        if unanswered.get(request) and (request, key) not in known:
            yield Repeat(call.node_id, call.details.key, call.item, call)
        unanswered[request] = call.injected
        known.add((request, key))


def _is_write_without_key(call: Call) -> bool:
    return call.details.operation.repeat_key is not None and _reached_the_server(call)


def _reached_the_server(call: Call) -> bool:
    # These statuses say that the server did nothing.
    was_turned_away = call.outcome.startswith("4") or call.outcome == "503"
    return call.took_effect and (call.injected or not was_turned_away)


def is_by_design(run: PipelineRun, skip: TimelineEvent) -> bool:
    """Return whether a rule names the error as that of a bad item, and skips the item at once."""
    rule, error = skip.rule, skip.error
    if rule is None or error is None or rule.action not in (Action.SKIP, Action.SPLIT):
        return False
    if skip.attempt != 1 or rule.matches_everything or Exception in rule.errors:
        return False
    if isinstance(error, InjectedFault) and InjectedFault not in rule.errors:
        return False  # The rule's when= accepted an error that it knows nothing about.
    statuses = [armed.fault.status or 0 for armed in run.injector.culprits(error)]
    return not is_transient(error) and not any(each == 429 or each >= 500 for each in statuses)


def _missing_rollbacks(outcome: PipelineOutcome) -> Iterator[Problem]:
    """Yield the failures of later items in a transaction that the fault broke, and nobody rolled back."""
    run = outcome.first
    if not (injections := run.injections_of(outcome.faults or ())):
        return
    faulted = frozenset().union(*(each.origins for each in injections))
    for event in run.recording.decisions("skip", "dead_letter", "fail"):
        assert event.error is not None
        is_other_item = event.provenance is not None and event.provenance.origins().isdisjoint(
            faulted
        )
        if (
            is_other_item
            and event.order > injections[0].order
            and reports_missing_rollback(event.error)
        ):
            place, line = failing_line(event.error)
            what = f"A later item failed in {event.node_id!r}, because nobody rolled back after the fault."
            yield Problem("error", (event.node_id, place), f"{what}\n{line}", event.node_id)


def _reports_earlier_failures(run: PipelineRun, node_id: str, error: BaseException) -> bool:
    """Return whether a node raised an error of its own at the end, after one of its attempts had failed."""
    events = [each for each in run.recording.timeline if each.node_id == node_id]
    # The failure of a stream node names its last item, also if the node had finished with that.
    finished = [NO_ITEM, *[each.item for each in events if each.kind == "success"][-1:]]
    is_for_an_item = any(
        each.error is error and all(each.item is not item for item in finished) for each in events
    )
    had_failures = any(not each.fault.only_delays for each in run.injector.injections)
    is_from_a_call = any(call.error is link for link in chain(error) for call in run.calls)
    return (
        had_failures and not is_for_an_item and not is_from_a_call and _is_raised_on_purpose(error)
    )


def _is_raised_on_purpose(error: BaseException) -> bool:
    frames = traceback.extract_tb(error.__traceback__)
    return (
        bool(frames)
        and bool(re.search(r"\b(raise|assert)\b", frames[-1].line or ""))
        and not is_library_file(frames[-1].filename)
    )


def _unexpected_error(outcome: PipelineOutcome, run: PipelineRun) -> Problem | None:
    if isinstance(run.error, SharedItemError):
        return Problem("error", SharedItemError, str(run.error))
    if not isinstance(run.error, PipelineExecutionError) or run.error.__cause__ is None:
        return None
    node_id, cause = run.error.node_id, run.error.__cause__
    if run.error.raised_by == "policy":
        what = f"The policy of {node_id!r} itself raised."
    elif (
        run.error.raised_by != "node"
        or run is not outcome.first
        or is_transient(cause)
        or run.injector.culprits(cause)
        or _reports_earlier_failures(run, node_id, cause)
    ):
        return None
    else:
        what = f"{node_id!r} raised in an attempt that got no fault, and the run failed."
    place, line = failing_line(cause)
    return Problem("error", (node_id, place), f"{what}\n{line}", node_id)
