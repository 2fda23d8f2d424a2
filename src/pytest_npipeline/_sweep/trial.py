"""Connects a test's own `run()` to its markers, and to the trial that it may be part of."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field, replace
from typing import NoReturn

import pytest

from pytest_npipeline._current import current_test
from pytest_npipeline._faults import Fault
from pytest_npipeline._harness.outcome import Job
from pytest_npipeline._harness.result import PipelineTestResult
from pytest_npipeline._harness.setup import Setup
from pytest_npipeline._harness.sweeping.job import Operator, Remedies
from pytest_npipeline._sweep.job import Symptom, fatal_symptom, side_symptoms, why_unjudged
from pytest_npipeline._sweep.tally import tally_of

__tracebackhide__ = True

STALL_TIMEOUT = 30.0
# A stall costs a sweep real time, so a test that is quick without faults gets less patience.
_LEAST_STALL_TIMEOUT_IN_A_SWEEP = 5.0


@dataclass
class Trial:
    """One execution of a test under the `explore` marker. With no `faults`, it runs as written.

    `usual` has the jobs of an execution with no fault, by run number, if one was made.
    """

    faults: tuple[Fault, ...] = ()
    remedies: Remedies = field(default_factory=Remedies)
    usual: dict[int, Job] = field(default_factory=dict)
    usual_seconds: float | None = None
    jobs: dict[int, Job] = field(default_factory=dict)
    symptoms: list[Symptom] = field(default_factory=list)
    was_ended: bool = False
    """Whether the harness ended the test's body, for a symptom or for `unjudged`."""
    unjudged: str | None = None

    @property
    def struck(self) -> Job | None:
        return next((job for job in self.jobs.values() if job.was_struck), None)

    async def run(self, setup: Setup, number: int, operator: Operator) -> Job:
        faults = tuple(fault for fault in self.faults if fault.run in (None, number))
        if not faults:
            self.jobs[number] = job = await operator.run_once(setup)
        else:
            job = await operator.run_trial(setup, faults, self.remedies, self.usual.get(number))
            job.on_unknown_output = self._leave_unjudged_for_output
            self.jobs[number] = job
        self.symptoms += side_symptoms(job)
        if (symptom := fatal_symptom(job, self.remedies)) is not None:
            self.symptoms.append(symptom)
            self.was_ended = True
            if job.broken_invariant is not None:
                raise job.broken_invariant
            raise AssertionError(f"{symptom.message}\n\n{PipelineTestResult(job).describe()}")
        # A drop asks whether the test notices, so the test must see how the run ended.
        if not any(fault.drop for fault in faults) and (reason := why_unjudged(job)) is not None:
            self._leave_unjudged(reason)
        return job

    def _leave_unjudged_for_output(self, sink_id: str) -> NoReturn:
        self._leave_unjudged(
            f"the test reads the output of {sink_id!r}, a context manager that took items in a "
            "failed run. Assert on what it saved"
        )

    def _leave_unjudged(self, reason: str) -> NoReturn:
        self.unjudged, self.was_ended = reason, True
        pytest.skip(f"This trial is not judged: {reason}.")


class _RunNumbers:
    def __init__(self) -> None:
        self.next = itertools.count().__next__


async def run_for_test(setup: Setup, stall_timeout: float | None, *, is_async: bool) -> Job:
    """Raises what a broken invariant raised. In a trial, it may also fail or skip the test."""
    test = current_test()
    marked: tuple[Fault, ...] = ()
    number, trial = 0, None
    if test is not None:
        # A wider fixture runs in the first execution only, so its runs would shift the numbers.
        number = -1 if test.in_wide_fixture else test.state.get(_RunNumbers).next()
        if setup.uses_markers:
            trial = test.state.find(Trial)
            marked = tally_of(test).marked if trial is None else ()
    faults = tuple(each for each in (*marked, *setup.faults) if each.run in (None, number))
    if faults or setup.faults:
        setup = replace(setup, faults=faults)
    if setup.checkpointing is not None and not all(fault.must_fire for fault in faults):
        setup = replace(setup, checkpointing=setup.checkpointing.anew())  # a drawn plan
    if stall_timeout is None:
        stall_timeout = STALL_TIMEOUT
        if trial is not None and trial.usual_seconds is not None:
            patience = max(_LEAST_STALL_TIMEOUT_IN_A_SWEEP, 3 * trial.usual_seconds)
            stall_timeout = min(stall_timeout, patience)
    operator = Operator(stall_timeout, is_async)
    if trial is not None and number >= 0:
        return await trial.run(setup, number, operator)
    job = await operator.run_once(setup)
    if job.broken_invariant is not None:
        raise job.broken_invariant
    return job
