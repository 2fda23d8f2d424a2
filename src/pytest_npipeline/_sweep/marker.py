"""Implements `@pytest.mark.explore`, a sweep in which the test's own assertions judge each trial.

A *trial* is one execution of the test with a fault. A finding prints `inject_fault` markers that repeat
its trial. If the user has pasted those above the test, we call that trial the *pasted trial*.
"""

from __future__ import annotations

import inspect
import math
import sys
from collections.abc import Callable, Collection, Hashable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn

import pytest

from npipeline import ConfigurationError, NPipelineError
from npipeline._text import counted
from npipeline.extend import require_count, require_instance
from pytest_npipeline._current import EXPLORE_MARKER, CurrentTest, session_options
from pytest_npipeline._error_making import ErrorLike, is_local_name, make_error
from pytest_npipeline._errors import ExplorationError
from pytest_npipeline._faults import Fault
from pytest_npipeline._reporting.journal import journal_of
from pytest_npipeline._support.objects import listed
from pytest_npipeline._sweep.findings import ExplorationReport, checked_kinds
from pytest_npipeline._sweep.job import (
    FAILED_TEST_KINDS,
    NEVER_FIRED,
    FindingKind,
    JobOutcome,
    Problem,
    Recovery,
    failing_line,
)
from pytest_npipeline._sweep.planning import Choice
from pytest_npipeline._sweep.progress import print_now
from pytest_npipeline._sweep.repeater import (
    ExecutionErrors,
    Repeater,
    has_hidden_failure,
    replace_result,
    updates_snapshots,
)
from pytest_npipeline._sweep.sweep import Sweep, Verdict
from pytest_npipeline._sweep.tally import tally_of
from pytest_npipeline._sweep.trial import Trial
from pytest_npipeline._virtual_time.activity import real_seconds

__tracebackhide__ = True

_DAY_SECONDS = 86_400


class _TimedOut(Exception):
    """pytest-timeout has failed the test during its sweep."""


class ExploredTest:
    """A test that has the `explore` marker.

    If it also has `inject_fault` markers, as pasted from a finding, their trial is run first.
    """

    def __init__(self, test: CurrentTest) -> None:
        mark = test.item.get_closest_marker(EXPLORE_MARKER)
        assert mark is not None
        self._test = test
        self._options = MarkerOptions.of(mark)
        self._pasted = tally_of(test).marked
        self._trial = Trial(self._pasted, self._options.recovery)
        self._baseline: dict[int, JobOutcome[Any]] = {}
        self._baseline_seconds = 0.0
        self._polling: Collection[Hashable] | None = None
        self._excused = 0
        self._started: Sweep | None = None

    def begin_execution(self) -> None:
        self._test.state.get(Trial, lambda: self._trial)

    @property
    def plain_job(self) -> JobOptions | None:
        return self._options.plain_job

    def passing_time(self) -> AbstractContextManager[None]:
        """Return the context manager for the test's body, in which skipped time moves the clocks."""
        return self._trial.time.active()

    def hidden_problems_of_pasted_trial(self) -> list[str]:
        """Return the problems of the pasted trial that the test's own assertions cannot see."""
        kinds = {"error", "leak"} - self._options.allowed if self._pasted else set()
        return [
            f"{each.kind}: {each.message}" for each in self._trial.problems if each.kind in kinds
        ]

    def judge_pasted_trial(self) -> None:
        """Fail the test if the pasted trial has hidden problems.

        Call this unless it has already failed.
        """
        if problems := self.hidden_problems_of_pasted_trial():
            raise AssertionError("\n".join(problems))

    def follow_up(self, call: pytest.CallInfo[None]) -> None:
        """Sweep a test that has passed as written, and put the verdict into `call`."""
        item, error = self._test.item, call.excinfo and call.excinfo.value
        if self._test.timeout is not None and error is None:
            # The job caught pytest-timeout's failure, so no timer is left that could end a sweep.
            replace_result(call, lambda: _fail(str(self._test.timeout)))
        if has_hidden_failure(item) or self._test.timeout is not None:
            return
        if updates_snapshots(item.config):
            if error is None:
                note = "not swept, because its trials would update the snapshots"
                journal_of(self._test).add_sweep([note])
            return
        # A pasted trial that cannot be judged, or that a sweep would excuse, must not keep the sweep off.
        is_unjudged = isinstance(error, pytest.skip.Exception) and self._trial.unjudged is not None
        # The debugger needs the fixtures of the failed test to be still there.
        may_be_excused = (
            isinstance(error, Exception | pytest.fail.Exception)
            and self._trial.faulted is not None
            and not self.hidden_problems_of_pasted_trial()
            and all(each.kind not in ("hang", "invariant") for each in self._trial.problems)
            and self._options.recovery.rerun
            and not any(fault.drop for fault in self._pasted)
            and not item.config.getoption("usepdb", False)
        )
        faulted = self._trial.faulted
        is_made_again = (
            faulted is not None
            and faulted.needs_baseline
            and not item.config.getoption("usepdb", False)
        )
        if error is not None and not (is_unjudged or may_be_excused or is_made_again):
            return
        repeater = Repeater(item, call)

        def sweep_and_judge() -> None:
            if (report := self._repeating(repeater, sweep_if_due)) is not None:
                self._judge_report(report)

        def sweep_if_due() -> ExplorationReport | None:
            if is_made_again:
                self._repeat_pasted_trial()
            elif may_be_excused and not self._passes_after_a_wait(self._pasted):
                return None
            call.excinfo = None
            return self._sweep()

        replace_result(call, sweep_and_judge)

    def _repeating(
        self, repeater: Repeater, work: Callable[[], ExplorationReport | None]
    ) -> ExplorationReport | None:
        """End the test's first execution, and call `work`, which executes it again."""
        item = self._test.item
        self._repeater, self._test.is_being_swept = repeater, True
        try:
            teardown_error = repeater.end_first_execution()
            # If a pasted trial has failed, its own error is the one to report.
            if teardown_error is not None and not repeater.has_failed_first:
                raise teardown_error
            with repeater.leaving_no_trace():
                return work()
        except KeyboardInterrupt:
            # pytest makes no report for a test that was interrupted.
            print_now(item.config, f"\n{item.nodeid}: {self._findings_so_far()}\n")
            raise
        except (Exception, pytest.fail.Exception) as error:
            if self._test.timeout is not None:
                problem = f"{self._test.timeout}\n{self._findings_so_far()}"
            elif isinstance(error, NPipelineError):
                problem = str(error)
            else:
                raise
        finally:
            with repeater.leaving_no_trace():
                repeater.prepare_for_teardown()
            self._test.is_being_swept = False
        return _fail(problem)

    def _repeat_pasted_trial(self) -> None:
        """Make the pasted trial again, after a baseline, and raise its error unless it is excused."""
        self._run_without_faults()
        trial, execution = self._execute(self._pasted, self._options.recovery)
        if (error := execution.error or execution.teardown_error) is None or trial.unjudged:
            return
        if not (self._options.recovery.rerun and self._passes_after_a_wait(self._pasted)):
            raise error

    def _sweep(self) -> ExplorationReport:
        trial = self._run_without_faults()
        choice, is_only_run = self._options.choice, list(trial.jobs) == [0]
        planners = [
            job.planner(trial.outcomes[number], choice, None if is_only_run else number)
            for number, job in trial.jobs.items()
            if trial.outcomes[number].first.error is None
        ]
        if not planners and self.plain_job is not None:
            raise ExplorationError(
                "There is nothing to sweep: every call of the job failed with no fault."
            )
        if not trial.jobs:
            raise ExplorationError(
                "There is nothing to sweep: the test ran no pipeline, and the marker names no job. "
                "To sweep a function that the test calls, name it: "
                "@pytest.mark.explore(job=sync.main). For a pipeline, the marker reaches run() and "
                "run_async() of the pipeline_harness fixture, but not after without_faults(), and "
                "not in a fixture with a wider scope."
            )
        if not any(planner.has_work() for planner in planners):
            raise ExplorationError(
                "There is nothing to sweep: the test made no run that read an item and succeeded."
            )
        self._started = sweep = Sweep(planners, self._make_trial, planners[0].baseline.seed)
        if session_options().is_exhaustive:
            sweep.try_up_to(math.inf, sys.maxsize)
        else:
            sweep.try_up_to(self._options.max_trials, self._options.sample)
        if "blind" not in self._options.allowed:
            sweep.check_for_blindness(self._notices, "the test")
        return sweep.report()

    def _findings_so_far(self) -> str:
        if self._started is None:
            return "The sweep was stopped before its first trial."
        report = self._started.report_so_far()
        findings = report.findings_beyond(self._options.allowed)
        summary = f"The sweep was stopped early, with {self._summary(report, len(findings))}"
        return "\n\n".join([summary, *(finding.for_test() for finding in findings)])

    def _run_without_faults(self) -> Trial:
        started = real_seconds()
        trial, execution = self._execute((), Recovery())
        if (error := execution.error or execution.teardown_error) is not None:
            raise ExplorationError(
                "The test passed, and then failed when it was run again with no fault, so some "
                "state outlives the test. Make its fakes, files and tables in the test itself, or in "
                f"a function-scoped fixture.\n    {failing_line(error)[1]}"
            )
        self._baseline, self._baseline_seconds = trial.outcomes, real_seconds() - started
        self._polling = trial.time.slept
        return trial

    def _make_trial(self, faults: tuple[Fault, ...]) -> Verdict:
        verdict = self._verdict(faults, self._options.recovery)
        others = [each for each in verdict.problems if each.kind not in FAILED_TEST_KINDS]
        has_failed = len(others) < len(verdict.problems)
        if has_failed and self._options.recovery.rerun and self._passes_after_a_wait(faults):
            self._excused += 1
            return verdict._replace(problems=others)
        return verdict

    def _passes_after_a_wait(self, faults: tuple[Fault, ...]) -> bool:
        """Return whether one further run mends a failed trial, but only if it comes a day later.

        Such a job was waiting for a lease or a visibility timeout to expire.
        """

        def passes(seconds: float) -> bool:
            recovery = replace(self._options.recovery, further_run_after=seconds)
            _, problems, unjudged = self._verdict(faults, recovery)
            return unjudged is None and all(each.kind in ("error", "leak") for each in problems)

        return passes(_DAY_SECONDS) and not passes(0)

    def _verdict(self, faults: tuple[Fault, ...], recovery: Recovery) -> Verdict:
        trial, execution = self._execute(faults, recovery)
        outcome = trial.faulted
        if outcome is None:
            return Verdict(None, [], NEVER_FIRED)
        if trial.was_ended:
            return Verdict(outcome, trial.problems, trial.unjudged)
        if isinstance(execution.error, pytest.skip.Exception | pytest.xfail.Exception):
            return Verdict(outcome, trial.problems, "the test skipped itself")
        if (error := execution.error or execution.teardown_error) is None:
            return Verdict(outcome, trial.problems, None)
        kind: FindingKind = "replay" if outcome.last.is_replay else "assertion"
        failure = Problem("rerun" if outcome.was_rerun else kind, *failing_line(error))
        return Verdict(outcome, [*trial.problems, failure], None)

    def _notices(self, drop: Fault) -> bool:
        # There is no rerun, because that would bring the item back before the test looks.
        return any(self._execute((drop,), Recovery())[1])

    def _execute(
        self, faults: tuple[Fault, ...], recovery: Recovery
    ) -> tuple[Trial, ExecutionErrors]:
        seconds = self._baseline_seconds if self._baseline else None
        self._trial = trial = Trial(faults, recovery, self._baseline, seconds, self._polling)
        errors = self._repeater.execute()
        if self._test.timeout is not None:
            raise _TimedOut
        return trial, errors

    def _judge_report(self, report: ExplorationReport) -> None:
        findings = report.findings_beyond(self._options.allowed)
        summary = self._summary(report, len(findings))
        journal = journal_of(self._test)
        journal.add_sweep(summary.splitlines())
        journal.add_findings([finding.to_json() for finding in findings])
        if findings:
            _fail("\n\n".join([summary, *(finding.for_test() for finding in findings)]))
        if not report.judged:
            _fail(f"The sweep judged no trial, so it shows nothing.\n{summary}")

    def _summary(self, report: ExplorationReport, findings: int) -> str:
        counts = f"{report.judged} judged"
        lines = [f"{counted(findings, 'finding')} in {counted(report.trials, 'trial')} ({counts})"]
        lines += report.watched
        if report.reruns:
            lines.append(f"{counted(report.reruns, 'trial')} needed a rerun")
        if self._excused:
            lines.append(f"{counted(self._excused, 'trial')} passed only with a run a day later")
        if self._pasted:
            lines.append("the trial of its inject_fault marker no longer fails, so that can go")
        lines += [f"{count:,} not judged: {why}" for why, count in report.unjudged.items()]
        assert self._started is not None
        if self._started.reached_max_trials:
            limit = self._options.max_trials
            lines.append(f"calls were sampled by the seed, as max_trials={limit} was reached")
        elif self._started.has_stalled:
            lines.append("a line got no further faults once a run had stalled there")
        elif not report.exhaustive:
            lines.append("lines with many calls were sampled; --npipeline-exhaustive tries all")
        allowed = self._options.allowed
        found = {each.kind for kind in allowed for each in report.findings_beyond(allowed - {kind})}
        if found & allowed:
            lines.append(f"found, and allowed: {', '.join(sorted(found & allowed))}")
        return "\n".join(lines)


def _fail(text: str) -> NoReturn:
    __tracebackhide__ = False  # Otherwise pytest would say that every frame is hidden.
    pytest.fail(text, pytrace=False)


class JobOptions(NamedTuple):
    """The marker's arguments for a plain job. They are checked once the test's fixtures exist."""

    job: object
    watch: object
    recover: object
    invariant: object


@dataclass(frozen=True)
class MarkerOptions:
    recovery: Recovery
    choice: Choice
    allowed: frozenset[str]
    max_trials: int
    sample: int | None
    plain_job: JobOptions | None

    @classmethod
    def of(cls, mark: pytest.Mark) -> MarkerOptions:
        """Read the marker's arguments, and raise `ConfigurationError` if they are wrong."""
        try:
            inspect.signature(_read).bind(*mark.args, **mark.kwargs)
            return _read(*mark.args, **mark.kwargs)
        except (TypeError, ConfigurationError) as error:
            known = ", ".join(inspect.signature(_read).parameters)
            hint = f". It takes {known}." if isinstance(error, TypeError) else ""
            raise ConfigurationError(f"@pytest.mark.explore: {error}{hint}") from None


def _read(
    rerun: bool = True,
    replay: bool | Iterable[str] = True,
    crashes: bool = True,
    only: Iterable[str] | None = None,
    allow: Iterable[str] = (),
    max_trials: int = 2000,
    sample: int | None = None,
    errors: Iterable[ErrorLike] | None = None,
    *,
    job: object = None,
    watch: object = None,
    recover: object = None,
    invariant: object = None,
) -> MarkerOptions:
    plain_job = JobOptions(job, watch, recover, invariant)
    if isinstance(rerun, str) or callable(rerun):
        raise ConfigurationError("give the job by keyword, as in explore(job=sync.main).")
    if job is None and any(each is not None for each in plain_job):
        raise ConfigurationError(
            "watch=, recover= and invariant= need a job, as in explore(job=sync.main, watch=...). "
            "For a pipeline, use with_dependency() and with_invariant() of its harness."
        )
    recovery = Recovery.of(rerun, replay)
    require_instance("crashes", crashes, bool)
    require_count("max_trials", max_trials)
    if sample is not None:
        require_count("sample", sample)
    given = None if errors is None else listed(errors)
    if given == ():
        raise ConfigurationError("errors is empty, so there is nothing to inject. Leave it out.")
    for error in given or ():
        if not is_local_name(error):
            make_error(error, "")
    names = None if only is None else listed(only)
    if names is not None and not (names and all(isinstance(name, str) for name in names)):
        raise ConfigurationError(
            f"only takes the names of dependencies, methods or parts of the job, not {only!r}."
        )
    choice = Choice(given, names, crashes and rerun)
    allowed = frozenset(checked_kinds(allow))
    return MarkerOptions(
        recovery, choice, allowed, max_trials, sample, None if job is None else plain_job
    )
