"""Makes one call of a user's function a job that a sweep can run, rerun and explain."""

from __future__ import annotations

import asyncio
import functools
import inspect
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import pytest

from npipeline import ConfigurationError
from npipeline.extend import NO_ITEM
from pytest_npipeline._current import CurrentTest
from pytest_npipeline._errors import PipelineHangError
from pytest_npipeline._faults import Fault
from pytest_npipeline._interception.call import Call
from pytest_npipeline._interception.dependencies import Dependency
from pytest_npipeline._plain_jobs.run import LiveRun, PlainRun, is_integer, short_line
from pytest_npipeline._reporting.journal import journal_of
from pytest_npipeline._sweep.explanation import Explanation, TimelineRow, row_of_call
from pytest_npipeline._sweep.fake_state import DataSnapshot
from pytest_npipeline._sweep.job import (
    JobOutcome,
    JobRun,
    Problem,
    Recovery,
    SweptJob,
    failing_line,
    reports_missing_rollback,
)
from pytest_npipeline._sweep.planning import Choice, Planner
from pytest_npipeline._sweep.tally import tally_run
from pytest_npipeline._sweep.writes import Write, writes_of

__tracebackhide__ = True

_MOST_RECOVERY_ROWS = 5


@dataclass(eq=False)
class PlainOutcome(JobOutcome[PlainRun]):
    recoveries: list[PlainRun] = field(default_factory=list)
    """The calls of the marker's `recover`."""

    @property
    def needs_baseline(self) -> bool:
        # An integer result may be an exit code or a count. Only the baseline run can tell which.
        return self.baseline is None and is_integer(self.last.returned) and self.last.returned != 0

    def fatal_problem(self, recovery: Recovery) -> Problem | None:
        error = next((run.error for run in self.recoveries if run.error is not None), None)
        if error is None or self.broken_invariant is not None:
            return super().fatal_problem(recovery)
        place, line = failing_line(error)
        return Problem("rerun", place, f"recover= failed.\n{line}")

    def hidden_problems(self) -> Iterator[Problem]:
        yield from super().hidden_problems()
        if not self.was_faulted or self.first.crashed:
            return
        errors = [*_real_errors(self.first), self.first.error]
        if error := next((e for e in errors if e and reports_missing_rollback(e)), None):
            place, line = failing_line(error)
            message = f"The job went on in a transaction that nobody had rolled back.\n{line}"
            yield Problem("error", place, message)
        # A rerun would hide an assertion that the test has put into a fake.
        expected = [] if self.baseline is None else _failed_checks(self.baseline.first)
        for place, line in _failed_checks(self.first):
            if all(place != known for known, _ in expected):
                yield Problem("error", place, f"An assertion in a fake failed.\n{line}")
                return

    def result(self) -> Any:
        """Return what the last run returned, or raise what it raised."""
        if self.last.raised is not None:
            raise self.last.raised
        return self.last.returned


def _real_errors(run: JobRun) -> list[BaseException]:
    return [call.error for call in run.calls if call.error is not None and not call.injected]


def _failed_checks(run: JobRun) -> list[tuple[Hashable, str]]:
    kinds = (AssertionError, pytest.fail.Exception)
    return [failing_line(error) for error in _real_errors(run) if isinstance(error, kinds)]


class PlainJob(SweptJob[PlainOutcome]):
    """One call of a function. `state` is the data to put back before each rerun."""

    def __init__(
        self,
        test: CurrentTest,
        call: functools.partial[Any],
        dependencies: Sequence[Dependency],
        state: Callable[[], DataSnapshot],
        recover: Callable[[], object] | None,
        invariant: Callable[[], object] | None,
        stall_timeout: float,
    ) -> None:
        invariants = [] if invariant is None else [invariant]
        super().__init__(dependencies, invariants, is_async=inspect.iscoroutinefunction(call))
        self._test = test
        self._job = call
        self._name: str = call.func.__name__
        self._save_state = state
        self._state: DataSnapshot | None = None
        self._recover = recover
        self._stall_timeout = stall_timeout

    def new_outcome(
        self, faults: tuple[Fault, ...] | None, baseline: PlainOutcome | None
    ) -> PlainOutcome:
        return PlainOutcome(faults, baseline)

    def planner(self, baseline: PlainOutcome, choice: Choice, number: int | None) -> _PlainPlanner:
        # With an invariant, the test checks something even if it has no assertion.
        return _PlainPlanner(
            baseline.first, choice, number, None if self.invariants else self._name
        )

    async def run(self, outcome: PlainOutcome, recovery: Recovery) -> PlainRun:
        faults = () if outcome.runs else outcome.faults or ()
        if faults and recovery.rerun:
            self._state = self._save_state()
        if outcome.runs and outcome.last.error is None:
            # This is the further run, a day later. `recover=` runs again, as a lease may have expired only
            # now.
            await self._run_recover(outcome)
        if self._state is not None:
            self._state.restore()
        if any(fault.drop for fault in faults):
            return await self._run_nothing(faults)
        run = await self._make_run(self._job, faults, outcome.baseline, outcome.faults is not None)
        if inspect.iscoroutine(run.returned) and not self.is_async:
            run.returned.close()
            raise ConfigurationError(
                f"@pytest.mark.explore: {self._name}() only returns a coroutine, so its work would "
                f"get no fault. Name the async function itself, as in job={self._name}.__wrapped__."
            )
        tally_run(run.injector.armed, run.all_calls)
        return run

    async def add_run(self, outcome: PlainOutcome, run: Any) -> None:
        await super().add_run(outcome, run)
        is_stuck = isinstance(run.error, PipelineHangError)
        is_left_out = any(fault.drop for fault in outcome.faults or ())
        if run is outcome.first and outcome.was_faulted and not (is_stuck or is_left_out):
            await self._run_recover(outcome)

    async def _run_recover(self, outcome: PlainOutcome) -> None:
        recover = self._recover
        if recover is None or outcome.broken_invariant is not None:
            return

        def call() -> object:
            result = recover()
            if inspect.iscoroutine(result) and not self.is_async:
                with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
                    return runner.run(result)
            return result

        outcome.recoveries.append(await self._make_run(call, (), None, is_in_trial=True))

    async def _run_nothing(self, faults: tuple[Fault, ...]) -> PlainRun:
        """Leave the job out, to learn whether the test notices."""
        run = await self._make_run(lambda: None, faults, None, is_in_trial=True)
        for armed in run.injector.armed:
            if armed.fault.drop:
                run.injector.fire(armed, self._name, NO_ITEM, frozenset())
        tally_run(run.injector.armed, ())
        return run

    async def _make_run(
        self,
        call: Callable[[], object],
        faults: tuple[Fault, ...],
        baseline: PlainOutcome | None,
        is_in_trial: bool,
    ) -> PlainRun:
        first = None if baseline is None else baseline.first
        live = LiveRun(
            call, faults, self.dependencies, self._stall_timeout, first, is_in_trial=is_in_trial
        )
        run = await live.run_async() if self.is_async else live.run()
        injector = run.injector
        journal_of(self._test).add_run(len(injector.injections), injector.clock.skipped, run.seed)
        return run


class _PlainPlanner(Planner[PlainRun]):
    needs_calls = True

    def __init__(
        self, baseline: PlainRun, choice: Choice, number: int | None, name: str | None
    ) -> None:
        super().__init__(baseline, choice, number)
        self._name = name

    def has_work(self) -> bool:
        return True

    def drops(self, most: int, seed: int) -> Iterable[Fault]:
        if self._name is None or not self.baseline.calls:
            return []
        return [self._fault(self._name, drop=True)]

    def describe_blindness(self, judge_name: str, drops: int) -> tuple[str, str, str]:
        return (
            f"{judge_name} passed when the job was not run at all",
            "Such a test cannot notice lost or repeated work.",
            "Assert on what the job saved or sent, and give each trial new fakes.",
        )

    def explain(self, outcome: PlainOutcome) -> _Explanation:
        return _Explanation(outcome)


class _Explanation(Explanation[PlainOutcome]):
    def steps(self) -> list[TimelineRow]:
        steps = super().steps()
        if not self._outcome.recoveries:
            return steps
        run = self._outcome.recoveries[0]
        rows = self._rows(run, run.listed_calls[:_MOST_RECOVERY_ROWS])
        at = next((n for n, s in enumerate(steps) if s.action.startswith("-- ")), len(steps))
        return [*steps[:at], TimelineRow("", "-- recover --"), *rows, *steps[at:]]

    def _errors(self) -> list[BaseException]:
        return [*super()._errors(), *filter(reports_missing_rollback, _real_errors(self._run))]

    def _writes(self, outcome: PlainOutcome, baseline: PlainOutcome) -> Iterator[Write]:
        yield from super()._writes(outcome, baseline)
        for run in outcome.recoveries:
            yield from writes_of(run, baseline.first)

    def _rows(self, run: Any, calls: list[Call]) -> list[TimelineRow]:
        return [
            row_of_call(call)._replace(actor=" ".join(map(short_line, call.details.lines[:1])))
            for call in calls
        ]
