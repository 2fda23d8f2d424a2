"""Implements `harness.explore()`, a sweep that judges each trial against a baseline run."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import pytest

from npipeline import ConfigurationError, Fate, PipelineExecutionError
from npipeline._text import brief
from npipeline.extend import NO_ITEM, Edge, NodeKind, PipelineDraft, hookimpl
from pytest_npipeline._current import current_test
from pytest_npipeline._errors import ExplorationError
from pytest_npipeline._faults import Fault
from pytest_npipeline._harness.node_faults import Gating
from pytest_npipeline._harness.outcome import PipelineOutcome, PipelineRun, is_by_design
from pytest_npipeline._harness.recording import NodeRecord, Recording, TimelineEvent
from pytest_npipeline._harness.result import PipelineTestResult
from pytest_npipeline._harness.setup import COLLECTOR_ID
from pytest_npipeline._harness.sweeping.comparison import Comparison, Origins, RepeatJudge, sinks_of
from pytest_npipeline._harness.sweeping.planning import PipelinePlanner
from pytest_npipeline._harness.sweeping.runner import RepeatableRunner
from pytest_npipeline._interception.call import NamedOperation
from pytest_npipeline._reporting.journal import journal_of
from pytest_npipeline._support.comparing import same
from pytest_npipeline._support.text import brief_error
from pytest_npipeline._sweep.fake_state import state_differences
from pytest_npipeline._sweep.findings import ExplorationReport
from pytest_npipeline._sweep.job import NEVER_FIRED, Problem, Recovery, failing_line, require_truth
from pytest_npipeline._sweep.planning import Choice
from pytest_npipeline._sweep.sweep import Sweep, Verdict

__tracebackhide__ = True


class BaselineJudge:
    """Makes and judges the trials of `explore()`.

    The constructor runs the pipeline twice with no fault, and raises `ExplorationError` if those
    runs differ.
    """

    def __init__(
        self,
        runner: RepeatableRunner,
        recovery: Recovery,
        check: Callable[[PipelineTestResult], object] | None,
        normalize: Callable[[Any], Any] | None,
        *,
        made_up_errors: bool,
    ) -> None:
        self._runner = runner
        self._recovery = recovery
        self._check = check
        self._made_up_errors = made_up_errors
        runner.reset()
        at_start = self._state()
        # The second run is the baseline, because the first may import a client library too late to watch it.
        earlier, earlier_state = self._checked_baseline().first, self._state()
        self._baseline_outcome = self._checked_baseline()
        self.baseline = baseline = self._baseline_outcome.first
        self._baseline_state = self._state()
        self._comparison = Comparison(baseline, normalize)
        self._refuse_if_nondeterministic(earlier, earlier_state)
        self._fates = {
            (record.source_id, record.index): record.fate for record in baseline.recording.settled
        }
        self._baseline_drops = set(map(_place, _drops(baseline)))
        self._baseline_outputs = {
            (node_id, key): item for node_id, key, item in baseline.recording.emissions
        }
        self._nondeterministic_nodes = set(self._changed_nodes(earlier))
        self._repeats = RepeatJudge(self._baseline_outcome, self._judged_nodes(at_start))

    def judge(self, faults: tuple[Fault, ...]) -> Verdict:
        """Make the trial, and return its problems.

        The likeliest cause is first, as it may explain the rest.
        """
        outcome = self._runner.run_trial(faults, self._recovery, self._baseline_outcome)
        if not outcome.was_faulted:
            return Verdict(None, [], NEVER_FIRED)
        self._refuse_if_policy_raised(outcome.first, faults[0])
        found = list(outcome.hidden_problems())
        if (fatal := outcome.fatal_problem(self._recovery)) is not None:
            return Verdict(outcome, [*found, fatal] if fatal.kind != "hang" else [fatal], None)
        found += self._repeats.problems(outcome)
        unjudged = outcome.why_unjudged()
        if outcome.last.error is None:
            found += self._wrong_endings(outcome, is_judged=unjudged is None)
        return Verdict(outcome, found, unjudged)

    def notices(self, drop: Fault) -> bool:
        """Return whether `check` fails when this item is dropped."""
        outcome = self._runner.run_trial((drop,), Recovery(), self._baseline_outcome)
        has_failed = outcome.last.error is not None or outcome.broken_invariant is not None
        return has_failed or self._failed_check(outcome) is not None

    def _wrong_endings(self, outcome: PipelineOutcome, *, is_judged: bool) -> list[Problem]:
        # These come first, because judging the outputs may take another run, which resets the fakes.
        failed_check = self._failed_check(outcome) if is_judged else None
        state = self._state()
        run = outcome.first
        drops = [drop for drop in _drops(run) if _place(drop) not in self._baseline_drops]
        is_whole = all(drop.kind == "dead_letter" and outcome.replayed for drop in drops)
        found = list(self._lost(run, drops)) if run.error is None else []
        if len(outcome.runs) == 1:
            found += self._diverged(run, drops)
        elif is_whole:
            found += self._diverged_over_runs(outcome)
        for place, difference in state_differences(self._baseline_state, state) if is_whole else ():
            message = f"In {place}, {difference}, and the run succeeded."
            found.append(Problem("diverged", place.partition("[")[0], message))
            break
        return [*found, failed_check] if failed_check else found

    def _state(self) -> dict[str, Any]:
        """Return the state of the fakes, or nothing if the user's `check` judges them."""
        return self._runner.fakes.public_state() if self._check is None else {}

    def _judged_nodes(self, at_start: dict[str, Any]) -> set[str]:
        """Return the nodes whose calls can be judged by `check`, or by the state of a fake."""
        stateful = {
            name
            for name, state in self._baseline_state.items()
            if any(state_differences({name: at_start[name]}, {name: state}))
        }
        return {
            node_id
            for node_id in self.baseline.recording.nodes
            for call in self.baseline.calls_within(node_id)
            if self._check is not None
            or (isinstance(call.details.operation, NamedOperation) and call.dependency in stateful)
        }

    def _checked_baseline(self) -> PipelineOutcome:
        outcome = self._runner.run_without_faults()
        if failed := self._failed_check(outcome):
            raise ExplorationError(
                f"With no fault injected, {failed.message}\nReset fakes with before_each=."
            )
        return outcome

    def _refuse_if_nondeterministic(self, earlier: PipelineRun, state: dict[str, Any]) -> None:
        for sink in sinks_of(self.baseline):
            if difference := self._comparison.difference(
                earlier.recording.nodes[sink.spec.id], sink
            ):
                raise ExplorationError(
                    f"Two runs with no fault differ: in {_name(sink)}, {difference}. Remove ids and "
                    "timestamps with normalize=, reset fakes with before_each=, and give items an "
                    "__eq__."
                )
        for place, difference in state_differences(state, self._baseline_state):
            raise ExplorationError(
                f"Two runs with no fault differ: in {place}, {difference}. Give that attribute a "
                "name that starts with an underscore, or judge the fake with check=."
            )

    def _refuse_if_policy_raised(self, run: PipelineRun, fault: Fault) -> None:
        error = run.error
        if not isinstance(error, PipelineExecutionError) or error.raised_by != "policy":
            return
        if self._made_up_errors and not fault.needs_call and error.__cause__ is not None:
            raise ExplorationError(
                f"A policy raised {brief_error(error.__cause__)} on the error of {fault!r}, which "
                "the harness made up. If it needs real attributes, pass errors=[lambda: "
                "TheError(...)]; otherwise mend the policy."
            ) from error.__cause__

    def _diverged_over_runs(self, outcome: PipelineOutcome) -> Iterator[Problem]:
        for sink in sinks_of(self.baseline):
            sink_id = sink.spec.id
            if outcome.knows_output_of(sink_id) and (
                difference := self._comparison.difference_over_runs(
                    sink_id, sink.outputs, outcome.output_of(sink_id)
                )
            ):
                message = f"In {_name(sink)} over all the runs, {difference}."
                yield Problem("diverged", sink_id, message, sink_id)
                return

    def _lost(self, run: PipelineRun, drops: list[TimelineEvent]) -> Iterator[Problem]:
        baseline = self.baseline.report.nodes
        for drop in drops:
            # The counts leave out a skip that a composite's retry undid.
            if (
                drop.kind != "skip"
                or is_by_design(run, drop)
                or drop.node_id in _nodes_whose_skips_are_undone(run)
                or run.report.nodes[drop.node_id].skipped <= baseline[drop.node_id].skipped
            ):
                continue
            fates = {self._fates.get(origin) for origin in _origins_of([drop])}
            if fates & {Fate.SAVED, Fate.DEAD_LETTERED} or self._differences(
                self.baseline, run, frozenset()
            ):
                assert drop.error is not None
                rule = f"The rule {drop.rule}" if drop.rule else "The policy"
                message = (
                    f"{rule} of {drop.node_id!r} skipped {brief(drop.item)} "
                    f"after {brief_error(drop.error)}, and "
                    "the run succeeded without it. Dead-letter it instead, or "
                    "skip only errors that mean a bad item."
                )
                cause = drop.rule.location if drop.rule else drop.node_id
                yield Problem("lost", cause, message, drop.node_id)
                return

    def _diverged(self, run: PipelineRun, drops: list[TimelineEvent]) -> Iterator[Problem]:
        differences = self._differences(self.baseline, run, _origins_of(drops))
        culprits: list[str] = []
        if drops:
            differences, culprits = self._beyond_the_drops(run, drops, differences)
        for sink_id, difference in list(differences.items())[:1]:
            changed = (
                node_id
                for node_id in culprits or self._changed_nodes(run)
                if node_id not in self._nondeterministic_nodes
            )
            node_id = next(changed, sink_id)
            start = (
                ""
                if node_id == sink_id
                else f" The first output to change was that of {node_id!r}."
            )
            message = (
                f"In {_name(run.recording.nodes[sink_id])}, {difference}, "
                f"and the run succeeded.{start} "
                "Look for state that a failed attempt leaves behind."
            )
            yield Problem("diverged", node_id, message, node_id)

    def _beyond_the_drops(
        self, run: PipelineRun, drops: list[TimelineEvent], differences: dict[str, str]
    ) -> tuple[dict[str, str], list[str]]:
        """Return the differences that the dropped items do not explain, and the nodes that caused them.

        A batch, a total or a stream mixes a dropped item with the others, so little is left to
        compare at the sink. A transform that gives a new output for the same input still shows the
        bug.
        """
        suspects = [
            place
            for place in _new_answers(run, self.baseline)
            if place[0] not in self._nondeterministic_nodes
        ]
        if not differences and not suspects:
            return {}, []
        without = self._runner.run_with_plugin(Omission(run.recording, drops)).first
        if without.error is not None:
            return differences, []
        confirmed = set(_new_answers(run, without))
        culprits = [place[0] for place in suspects if place in confirmed]
        if culprits and not differences:
            changed = self._differences(self.baseline, run, frozenset())
            unexplained = self._differences(without, run, frozenset())
            return {sink: text for sink, text in unexplained.items() if sink in changed}, culprits
        unexplained = self._differences(without, run, _origins_of(drops))
        return {sink: text for sink, text in differences.items() if sink in unexplained}, culprits

    def _differences(
        self, expected: PipelineRun, actual: PipelineRun, dropped: Origins
    ) -> dict[str, str]:
        found = {
            sink.spec.id: self._comparison.difference(
                sink, actual.recording.nodes[sink.spec.id], dropped
            )
            for sink in sinks_of(expected)
        }
        return {sink_id: text for sink_id, text in found.items() if text}

    def _changed_nodes(self, run: PipelineRun) -> Iterator[str]:
        # After a drop, batches are expected to have new keys. Otherwise a new key means a new output.
        has_drops = bool(_drops(run))
        for node_id, key, item in run.recording.emissions:
            baseline = self._baseline_outputs.get((node_id, key), item if has_drops else NO_ITEM)
            if not same(baseline, item):
                yield node_id

    def _failed_check(self, outcome: PipelineOutcome) -> Problem | None:
        if self._check is None:
            return None
        try:
            answer = self._check(PipelineTestResult(outcome))
        except (Exception, pytest.fail.Exception) as error:
            place, line = failing_line(error)
            number = f" at line {place[1]}" if isinstance(place, tuple) else ""
            return Problem("check", place, f"check failed{number}.\n{line}")
        if inspect.iscoroutine(answer):
            answer.close()
            raise ExplorationError(
                "check= is async, so it would never run. Make it a sync function."
            )
        try:
            require_truth(answer, self._check, "check")
        except ConfigurationError as error:
            raise ExplorationError(str(error)) from None
        except AssertionError as error:
            return Problem("check", None, str(error))
        return None


def _nodes_whose_skips_are_undone(run: PipelineRun) -> set[str]:
    """Return the nodes whose skipped items are put back by an internal composite, as for `onError`."""
    helpers = (node.child for node in run.graph.walk() if node.internal and node.child)
    return {step.id for graph in helpers for step in graph.nodes if step.child is not None}


def _new_answers(run: PipelineRun, other: PipelineRun) -> Iterator[tuple[str, Hashable]]:
    """Yield each transform and item for which both runs had the same input but different outputs."""
    outputs = {(node_id, key): item for node_id, key, item in other.recording.emissions}
    for node_id, key, item in run.recording.emissions:
        record = run.recording.nodes[node_id]
        if (
            record.spec.kind is NodeKind.TRANSFORM
            and not same(outputs.get((node_id, key), item), item)
            and key in record.arrived
            and same(record.arrived[key], other.recording.nodes[node_id].arrived[key])
        ):
            yield node_id, key


def _drops(run: PipelineRun) -> list[TimelineEvent]:
    return run.recording.decisions("skip", "dead_letter")


def _place(drop: TimelineEvent) -> Hashable:
    return drop.node_id, drop.kind, drop.provenance.key if drop.provenance else None


def _origins_of(drops: list[TimelineEvent]) -> Origins:
    return frozenset().union(*(drop.provenance.origins() for drop in drops if drop.provenance))


def _name(sink: NodeRecord) -> str:
    return "the output" if sink.spec.id == COLLECTOR_ID else f"what {sink.spec.id!r} took"


class Omission(Gating):
    """An engine plugin that leaves out the items that another run skipped or dead-lettered.

    A running total is expected to change when an item is dead-lettered. A run without that item,
    and without any fault, tells such a change from a corrupted total.
    """

    def __init__(self, recording: Recording, drops: Iterable[TimelineEvent]) -> None:
        super().__init__()
        self._keys = {drop.provenance.key for drop in drops if drop.provenance is not None}
        self._reached = {
            node_id
            for node_id, record in recording.nodes.items()
            if any(key in record.arrived for key in self._keys)
        }

    @hookimpl(trylast=True)
    def npipeline_rewrite(self, draft: PipelineDraft) -> None:
        """Put a gate before each node that such an item reached, so that it now reaches none of them."""
        edges = []
        for number, edge in enumerate(draft.edges):
            if edge.target not in self._reached:
                edges.append(edge)
                continue
            gate = self._add_gate(
                draft, f"{edge.target} {number}", lambda _, key: key in self._keys
            )
            edges += [
                replace(edge, target=gate, side=None),
                Edge(gate, edge.target, side=edge.side),
            ]
        draft.edges = edges


def explore(
    runner: RepeatableRunner,
    choice: Choice,
    recovery: Recovery,
    sample: int | None,
    check: Callable[[PipelineTestResult], object] | None,
    normalize: Callable[[Any], Any] | None,
) -> ExplorationReport:
    """Sweep the pipeline and return the report. The named fakes are restored afterwards."""
    if sample is not None and (type(sample) is not int or sample < 1):
        raise ConfigurationError(
            f"sample must be a whole number from 1, or None for all, not {sample!r}."
        )
    try:
        judge = BaselineJudge(
            runner, recovery, check, normalize, made_up_errors=choice.errors is None
        )
        sweep = Sweep([PipelinePlanner(judge.baseline, choice)], judge.judge, runner.seed)
        sweep.try_sample(sample)
        if check is not None:
            sweep.check_for_blindness(judge.notices, "check")
        report = sweep.report(runner.runs_without_faults)
    finally:
        runner.fakes.restore()
    if (test := current_test()) is not None:
        journal_of(test).add_findings([finding.to_json() for finding in report.findings])
    return report
