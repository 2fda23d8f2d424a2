"""Connects the jobs that a test starts to its markers, and to the trial that it may be part of."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Hashable
from dataclasses import dataclass, field
from typing import Any, NoReturn

import pytest

from pytest_npipeline._current import current_test
from pytest_npipeline._faults import Fault
from pytest_npipeline._sweep.job import JobOutcome, Problem, Recovery, SweptJob
from pytest_npipeline._sweep.tally import tally_of
from pytest_npipeline._virtual_time.passing_time import PassingTime

__tracebackhide__ = True

STALL_TIMEOUT = 30.0
# A stall costs a sweep real time, so a test that is quick without faults gets a shorter timeout.
_LEAST_STALL_TIMEOUT_IN_A_SWEEP = 5.0


@dataclass
class Trial:
    """One execution of a test under the `explore` marker. With no `faults`, the test runs as written.

    `baseline` holds the outcomes of an execution with no fault, if one was made. Like `jobs` and
    `outcomes`, it is keyed by the run's number.
    """

    faults: tuple[Fault, ...] = ()
    recovery: Recovery = field(default_factory=Recovery)
    baseline: dict[int, JobOutcome[Any]] = field(default_factory=dict)
    baseline_seconds: float | None = None
    polling: Collection[Hashable] | None = None
    """The lines on which the baseline slept."""
    jobs: dict[int, SweptJob[Any]] = field(default_factory=dict)
    outcomes: dict[int, JobOutcome[Any]] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    was_ended: bool = False
    """Whether the plugin ended the test's body, because of a problem or because it cannot be judged."""
    unjudged: str | None = None

    def __post_init__(self) -> None:
        self.time = PassingTime(skips_sleeps=bool(self.faults), polling=self.polling)

    @property
    def faulted(self) -> JobOutcome[Any] | None:
        return next((outcome for outcome in self.outcomes.values() if outcome.was_faulted), None)

    async def run(self, job: SweptJob[Any], number: int) -> JobOutcome[Any]:
        """Run the test's job with this number, and end the test if its assertions cannot judge it."""
        faults = tuple(fault for fault in self.faults if fault.run in (None, number))
        baseline = self.baseline.get(number)
        running = job.run_trial(faults, self.recovery, baseline) if faults else job.run_once()
        outcome: JobOutcome[Any] = await running
        outcome.leave_unjudged = self._leave_unjudged
        self.jobs[number], self.outcomes[number] = job, outcome
        self.problems += outcome.hidden_problems()
        if (problem := outcome.fatal_problem(self.recovery)) is not None:
            self.problems.append(problem)
            self.was_ended = True
            if outcome.broken_invariant is not None:
                raise outcome.broken_invariant
            raise AssertionError(f"{problem.message}\n\n{job.describe(outcome)}".rstrip())
        # A fault that drops an item checks whether the test notices, so the test must see how the run
        # ended.
        if (
            not any(fault.drop for fault in faults)
            and (reason := outcome.why_unjudged()) is not None
        ):
            self._leave_unjudged(reason)
        return outcome

    def _leave_unjudged(self, reason: str) -> NoReturn:
        self.unjudged, self.was_ended = reason, True
        pytest.skip(f"This trial is not judged: {reason}.")


class _RunNumbers:
    def __init__(self) -> None:
        self.next = itertools.count().__next__


class JobStart:
    """Connects one start of a job to the running test's markers, and to its trial if it has one."""

    def __init__(self, *, uses_markers: bool = True) -> None:
        self._number = 0
        self._trial: Trial | None = None
        self._marked: tuple[Fault, ...] = ()
        if (test := current_test()) is None:
            return
        # A fixture with a wider scope runs in the first execution only, so its runs get no number.
        self._number = -1 if test.in_wide_fixture else test.state.get(_RunNumbers).next()
        if uses_markers:
            self._trial = test.state.find(Trial)
            self._marked = tally_of(test).marked if self._trial is None else ()

    def faults_with(self, own: tuple[Fault, ...]) -> tuple[Fault, ...]:
        """Return the faults of the markers and of `own` that apply to this start of the job."""
        return tuple(each for each in (*self._marked, *own) if each.run in (None, self._number))

    @property
    def stall_timeout(self) -> float:
        """The default number of real seconds without progress that count as a hang."""
        if self._trial is None or self._trial.baseline_seconds is None:
            return STALL_TIMEOUT
        scaled = max(_LEAST_STALL_TIMEOUT_IN_A_SWEEP, 3 * self._trial.baseline_seconds)
        return min(STALL_TIMEOUT, scaled)

    async def run(self, job: SweptJob[Any]) -> Any:
        """Return the job's outcome, or raise what a broken invariant raised.

        In a trial, this may also fail or skip the test.
        """
        if self._trial is not None and self._number >= 0:
            return await self._trial.run(job, self._number)
        outcome = await job.run_once()
        if outcome.broken_invariant is not None:
            raise outcome.broken_invariant
        return outcome
