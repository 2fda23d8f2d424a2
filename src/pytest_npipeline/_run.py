"""One run of a harness: a new context, new mocks and new fault counters, on the real engine."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from random import Random

from npipeline import (
    CompositeContextKeys,
    ConfigurationError,
    NPipelineError,
    PipelineCancelledError,
    PipelineContext,
    PipelineExecutionError,
    PipelineGraph,
    PipelineRunner,
    RunReport,
    to_seconds,
)
from pytest_npipeline._current import current_test, session_seed
from pytest_npipeline._errors import PipelineHangError
from pytest_npipeline._mocks import Mocks
from pytest_npipeline._recording import Recording
from pytest_npipeline._setup import Setup
from pytest_npipeline._time.activity import Activity
from pytest_npipeline._time.clocks import RunClock, SkippingClock
from pytest_npipeline._time.driving import Ending, drive, drive_async
from pytest_npipeline._time.endless import ItemLimit
from pytest_npipeline._time.frozen import frozen_time
from pytest_npipeline._verdict import FaultTally

__tracebackhide__ = True


@dataclass(frozen=True)
class FinishedRun:
    recording: Recording
    ending: Ending
    graph: PipelineGraph
    report: RunReport
    error: BaseException | None
    mocked: frozenset[str]
    seed: int

    @property
    def failed_node_ids(self) -> tuple[str, ...]:
        if isinstance(self.error, PipelineExecutionError):
            return (self.error.node_id,)
        return self.error.node_ids if isinstance(self.error, PipelineHangError) else ()


def seed_of(setup: Setup) -> int:
    """The harness's own seed, or else the session's."""
    return session_seed() if setup.seed is None else setup.seed


def run(setup: Setup, stall_timeout: float) -> FinishedRun:
    if asyncio._get_running_loop() is not None:
        raise ConfigurationError(
            "An event loop is running here. Use `await harness.run_async()`. explore(), "
            "fault_plans() and check_isolation() need a test that is not async."
        )
    activity, clock = _activity(setup), RunClock()
    with _LiveRun.of(setup, clock, activity) as live:
        seconds = to_seconds(stall_timeout, "stall_timeout", positive=True)
        return live.finish(drive(live.work, clock, activity, seconds, skips=not setup.real_time))


async def run_async(setup: Setup, stall_timeout: float) -> FinishedRun:
    activity = _activity(setup)
    clock = RunClock() if setup.real_time else SkippingClock(activity)
    with _LiveRun.of(setup, clock, activity) as live:
        seconds = to_seconds(stall_timeout, "stall_timeout", positive=True)
        return live.finish(await drive_async(live.work, clock, activity, seconds))


def _activity(setup: Setup) -> Activity:
    return Activity(ItemLimit(setup.max_items, sum(map(len, setup.inputs.values()))))


class _LiveRun:
    """A run that is under way."""

    @classmethod
    @contextmanager
    def of(cls, setup: Setup, clock: RunClock, activity: Activity) -> Iterator[_LiveRun]:
        test = current_test()
        try:
            with frozen_time(setup.frozen_at, clock, ticks=setup.real_time):
                yield cls(setup, clock, activity)
        except BaseException:
            if test is not None and setup.faults:
                test.tally.withdraw(setup.faults)
            raise

    def __init__(self, setup: Setup, clock: RunClock, activity: Activity) -> None:
        self._test = test = current_test()
        self._setup = setup
        self._clock = clock
        self._seed = seed_of(setup)
        marked = (
            test.tally.marked if test is not None and setup.uses_markers and test.has_faults else ()
        )
        faults = (*marked, *setup.faults)
        parameters = {
            k: v for k, v in setup.parameters.items() if k != CompositeContextKeys.INPUT_ITEM
        }
        self._context = context = PipelineContext(
            parameters,
            dict(setup.items),
            dict(setup.properties),
            shared=setup.shared,
            **setup.context_options,
        )
        self._mocks = Mocks(setup, context, [fault.node_id for fault in faults])
        self._recording = Recording(context, faults, self._seed, clock, activity)
        self._runner = PipelineRunner(
            resolver=setup.services.__getitem__,
            fallback_to_parameterless=True,
            plugins=(self._recording, self._mocks, *setup.plugins),
            clock=clock,
            random=Random(self._seed),
        )

    async def work(self) -> None:
        await self._runner.run_async(self._setup.definition, self._context)

    def finish(self, ending: Ending) -> FinishedRun:
        recording, error = self._recording, ending.error
        if ending.hang is not None:
            error = ending.hang
            stuck = (recording.nodes[node_id].interruption for node_id in error.node_ids)
            error.__cause__ = next(stuck, None)
        elif error is not None and not isinstance(
            error, PipelineExecutionError | PipelineCancelledError
        ):
            # The engine's frames say nothing about a mistake in the graph or the test.
            raise error.with_traceback(None) if isinstance(error, NPipelineError) else error
        if recording.injector.misuse is not None:
            raise recording.injector.misuse
        report = recording.report or self._context.observability.progress()
        if recording.graph is None or report is None:
            assert error is not None
            raise error  # it hung in `define`
        self._judge_faults()
        finished = FinishedRun(
            recording,
            ending,
            recording.graph,
            report,
            error,
            frozenset(self._mocks.mocked),
            self._seed,
        )
        if self._test is not None:
            self._test.journal.add(self._setup, finished, self._clock.skipped)
        return finished

    def _judge_faults(self) -> None:
        armed = self._recording.injector.armed
        if not armed:
            return
        tally = FaultTally() if self._test is None else self._test.tally
        tally.add_run(armed)
        # Outside a test there is no later moment at which to judge.
        if self._test is None and (complaints := list(tally.complaints())):
            raise AssertionError("\n".join(complaints))
