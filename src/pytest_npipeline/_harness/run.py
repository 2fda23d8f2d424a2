"""Makes one run of a harness on the real engine, with a new context, mocks and fault counters."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, cast
from unittest.mock import NonCallableMock

from npipeline import (
    CompositeContextKeys,
    ConfigurationError,
    NPipelineError,
    PipelineCancelledError,
    PipelineContext,
    PipelineExecutionError,
    PipelineGraph,
    PipelineRunner,
    PipelineValidationError,
    RunReport,
    replay_dead_letters_async,
)
from npipeline._context.context import keep_results_in
from npipeline.extend import NodeKind, hookimpl, to_seconds
from npipeline.extend.dead_letters import MemoryLetters
from pytest_npipeline._current import current_test, session_seed
from pytest_npipeline._errors import InjectedCrash
from pytest_npipeline._harness.engine_calls import EngineCalls, NodeCallers
from pytest_npipeline._harness.mocks import Mocks
from pytest_npipeline._harness.node_faults import Dropping
from pytest_npipeline._harness.outcome import PipelineRun
from pytest_npipeline._harness.recording import Recorder, Recording
from pytest_npipeline._harness.reporting import report_run
from pytest_npipeline._harness.setup import (
    ACKNOWLEDGE,
    CHECKPOINT,
    DEAD_LETTERS,
    DEFINE,
    FEEDER_ID,
    Setup,
    is_harness_node,
)
from pytest_npipeline._harness.unnamed_fakes import NodesAndItems, unnamed_fakes
from pytest_npipeline._interception.dependencies import Dependency
from pytest_npipeline._interception.patches import all_adapters, following_tasks
from pytest_npipeline._interception.unseen import UnseenUses
from pytest_npipeline._interception.watcher import CallWatcher
from pytest_npipeline._patching import replaced, shared_patch
from pytest_npipeline._sweep.tally import tally_of, tally_run
from pytest_npipeline._sweep.trial import Trial
from pytest_npipeline._virtual_time.activity import Activity, ItemLimit
from pytest_npipeline._virtual_time.clocks import RunClock, SkippingClock, frozen_time
from pytest_npipeline._virtual_time.driving import Ending, drive, drive_async, let_tasks_finish

__tracebackhide__ = True


def seed_of(setup: Setup) -> int:
    """Return the harness's own seed, or else the session's."""
    return session_seed() if setup.seed is None else setup.seed


def run(setup: Setup, stall_timeout: float) -> PipelineRun:
    """Run on a new loop with a virtual clock. This raises only for a mistake in the graph or the test."""
    if asyncio._get_running_loop() is not None:
        raise ConfigurationError(
            "An event loop is running here. Use `await harness.run_async()`. explore(), "
            "fault_plans() and check_isolation() need a test that is not async."
        )
    activity, clock = _activity(setup), RunClock()
    with _LiveRun.of(setup, clock, activity) as live:
        seconds = to_seconds(stall_timeout, "stall_timeout", positive=True)
        ending = drive(live.work, clock, activity, seconds, skips=not setup.real_time)
        return live.finish(ending, ending.leaked_tasks)


async def run_async(setup: Setup, stall_timeout: float) -> PipelineRun:
    """Run as `run` does, but on the caller's loop."""
    activity, loop = _activity(setup), asyncio.get_running_loop()
    clock = RunClock() if setup.real_time else SkippingClock(activity)
    with (
        _LiveRun.of(setup, clock, activity) as live,
        shared_patch(loop, lambda: following_tasks(loop)),
    ):
        seconds = to_seconds(stall_timeout, "stall_timeout", positive=True)
        ending = await drive_async(live.work, clock, activity, seconds)
        return live.finish(ending, await live.tasks_left())


def _is_under_explore_marker() -> bool:
    return (test := current_test()) is not None and test.state.find(Trial) is not None


def _keeping_mocks_uncopied() -> AbstractContextManager[None]:
    """Make every mock a reference, because the test would never see the calls that a copy got."""
    return replaced(NonCallableMock, "__deepcopy__", lambda mock, memo: mock)


def _activity(setup: Setup) -> Activity:
    return Activity(ItemLimit(setup.max_items, sum(map(len, setup.inputs.values()))))


class _LiveRun:
    """A run that is under way. Leaving the context manager `of` undoes all of its patches."""

    @classmethod
    @contextmanager
    def of(cls, setup: Setup, clock: RunClock, activity: Activity) -> Iterator[_LiveRun]:
        test = current_test()
        try:
            with ExitStack() as patches:
                patches.enter_context(shared_patch("mocks", _keeping_mocks_uncopied))
                if setup.frozen_at is not None:
                    patches.enter_context(
                        frozen_time(setup.frozen_at, clock, ticks=setup.real_time)
                    )
                yield cls(setup, clock, activity, patches)
        except BaseException:
            if test is not None and setup.faults:
                tally_of(test).withdraw(setup.faults)
            raise

    def __init__(
        self, setup: Setup, clock: RunClock, activity: Activity, patches: ExitStack
    ) -> None:
        self._setup = setup
        self._clock = clock
        self._seed = seed_of(setup)
        self._context = context = _new_context(setup)
        self._mocks = Mocks(setup, context)
        self._recording = recording = Recording(
            context, setup.faults, self._seed, clock, activity, setup.references
        )
        is_explored = setup.uses_markers and _is_under_explore_marker()
        fakes = unnamed_fakes(setup, is_swept=is_explored or setup.finds_fakes)
        dependencies, callers = (*setup.dependencies, *fakes), NodeCallers(recording)
        self._watcher = CallWatcher(recording.injector, dependencies, callers)
        if (is_explored or setup.generated) and not setup.is_in_trial:
            self._watcher.unseen = UnseenUses(all_adapters(), lambda: callers.identify().name)
        calls = EngineCalls(self._watcher, recording, patches)
        # pluggy calls the last plugin first, so the user's plugins and the mocks come before these.
        self._plugins: list[object] = [Recorder(recording), calls]
        if fakes:
            self._plugins.append(NodesAndItems(self._watcher))
        if setup.faults:
            self._plugins.append(FaultTargets(setup, self._mocks, dependencies))
            if any(fault.drop for fault in setup.faults):
                self._plugins.append(Dropping(recording.injector))
        self._plugins.append(self._mocks)

    async def work(self) -> None:
        loop, injector = asyncio.get_running_loop(), self._recording.injector
        running = task = asyncio.current_task()
        # The crash may be in a user's task, which the engine does not watch, so it cancels the run.
        injector.on_crash = lambda: loop.call_soon_threadsafe(lambda: running and running.cancel())
        has_failed = True
        try:
            with self._watcher.active():
                await self._run_pipeline()
            has_failed = False
        except BaseException as error:
            if injector.crash is None or isinstance(error, KeyboardInterrupt):
                raise
        finally:
            running = None
            if injector.crash is not None and task is not None:
                task.uncancel()
            if injector.crash is not None or self._is_followed(has_failed):
                await self._watcher.abandon()

    async def tasks_left(self) -> list[asyncio.Future[Any]]:
        """Return the tasks that the run left on the caller's loop.

        After a crash or in a trial they are also cancelled, because they would end with the
        process.
        """
        tasks = self._watcher.tasks
        if tasks:
            await let_tasks_finish()
        left = list(tasks)
        if left and (self._setup.is_in_trial or self._recording.injector.crash is not None):
            for task in left:
                task.cancel()
            await let_tasks_finish()
        return left

    def finish(self, ending: Ending, tasks_left: list[Any]) -> PipelineRun:
        recording, error = self._recording, self._error_of(ending)
        if recording.injector.misuse is not None:
            raise recording.injector.misuse
        report = recording.report or self._context.observability.progress()
        graph = recording.graph
        if graph is None and error is not None and self._may_fail_in_define(error):
            graph = PipelineGraph(
                name=DEFINE, nodes=(), edges=(), definition=None, _services=cast(Any, None)
            )
            report = RunReport(DEFINE, "", {}, ending.duration)
        if graph is None or report is None:
            # The run hung in `define`.
            raise error or ConfigurationError("There was nothing to run.")
        self._mocks.refuse_undeclared_definition(recording.decisions())
        tally_run(recording.injector.armed, self._watcher.calls)
        names = sorted(getattr(task.get_coro(), "__qualname__", "") for task in tasks_left)
        finished = PipelineRun(
            injector=recording.injector,
            all_calls=self._watcher.calls,
            ending=ending,
            error=error,
            leaked_tasks=names if recording.injector.crash is None else [],
            dependency_names=[each.name for each in self._setup.dependencies],
            unseen=[] if self._watcher.unseen is None else list(self._watcher.unseen.found),
            seed=self._seed,
            is_replay=self._setup.replay is not None,
            setup=self._setup,
            recording=recording,
            graph=graph,
            report=report,
            mocked=frozenset(self._mocks.mocked),
            transactional_sinks=frozenset(self._mocks.transactional_sinks),
        )
        if (test := current_test()) is not None:
            report_run(test, finished)

        return finished

    async def _run_pipeline(self) -> None:
        setup = self._setup
        options: dict[str, Any] = {
            "resolver": setup.services.__getitem__,
            "fallback_to_parameterless": True,
            "plugins": (*self._plugins, *setup.plugins),
            "clock": self._clock,
            "random": self._seed,
        }
        if setup.replay is None:
            await PipelineRunner(**options).run_async(setup.definition, self._context)
        else:
            dead_letters, allow = MemoryLetters(setup.replay.dead_letters), setup.replay.allow
            await replay_dead_letters_async(
                setup.definition, dead_letters, self._context, allow=allow, **options
            )

    def _is_followed(self, has_failed: bool) -> bool:
        """Return whether a rerun or a replay comes next. In production, that would be another process."""
        if has_failed:
            return self._setup.is_in_trial
        recording = self._recording
        return self._setup.may_be_replayed and any(
            recording.injector.culprits(dead_letter.error) for dead_letter in recording.dead_letters
        )

    def _may_fail_in_define(self, error: BaseException) -> bool:
        """Return whether a fault can explain an error before the first node ran.

        Such an error is a failed run. Any other is a mistake in the graph or the test.
        """
        if not isinstance(error, Exception | InjectedCrash):
            return False
        is_invalid = isinstance(error, PipelineValidationError)
        return bool(self._recording.injector.injections) or (is_invalid and self._setup.is_in_trial)

    def _error_of(self, ending: Ending) -> BaseException | None:
        recording, error = self._recording, ending.error
        if recording.injector.crash is not None and error is None:
            return recording.injector.crash
        if ending.hang is not None:
            stuck = (recording.nodes[node_id].interruption for node_id in ending.hang.node_ids)
            ending.hang.__cause__ = next(stuck, None)
            return ending.hang
        if error is None:
            return None if recording.sharing is None else recording.sharing.error
        if recording.graph is None and self._may_fail_in_define(error):
            return error
        if not isinstance(error, PipelineExecutionError | PipelineCancelledError):
            # The engine's frames say nothing about a mistake in the graph or the test.
            raise error.with_traceback(None) if isinstance(error, NPipelineError) else error
        return error


def _new_context(setup: Setup) -> PipelineContext:
    parameters = {k: v for k, v in setup.parameters.items() if k != CompositeContextKeys.INPUT_ITEM}
    options = dict(setup.context_options)
    if setup.checkpointing is not None:
        options["checkpoint"] = setup.checkpointing.checkpoint()
    context = PipelineContext(
        parameters, dict(setup.items), dict(setup.properties), shared=setup.references, **options
    )
    keep_results_in(context, setup.results_in)
    return context


class FaultTargets:
    """An engine plugin that refuses a fault whose target the pipeline does not have."""

    def __init__(self, setup: Setup, mocks: Mocks, dependencies: Iterable[Dependency]) -> None:
        self._setup = setup
        self._named = [dependency.name for dependency in dependencies]
        self._mocks = mocks

    @hookimpl
    def npipeline_run_started(self, graph: PipelineGraph) -> None:
        kinds = {node.id: node.kind for node in graph.walk()}
        for fault in self._setup.faults:
            name = fault.node_id
            is_node = name in kinds and (name == FEEDER_ID or not is_harness_node(name))
            if (is_node and not fault.needs_call) or self._names_calls(name, kinds):
                continue
            if fault.needs_call or "." in name:
                known = ", ".join(map(repr, self._dependency_names()))
                raise ConfigurationError(
                    f"inject_fault({fault.arguments()}) names no dependency. Name it with "
                    f"with_dependency(), or use one of: {known}."
                )
            known_ids = [node_id for node_id in kinds if not is_harness_node(node_id)]
            raise self._mocks.unknown_node(name, [*known_ids, *self._named])

    def _dependency_names(self) -> list[str]:
        clients = [adapter.dependency for adapter in all_adapters()]
        return list(dict.fromkeys([*self._named, *clients, DEAD_LETTERS, CHECKPOINT]))

    def _names_calls(self, name: str, kinds: dict[str, NodeKind]) -> bool:
        if kinds.get(name.removesuffix(f".{ACKNOWLEDGE}")) is NodeKind.SOURCE:
            return name not in kinds or name in self._dependency_names()
        dotted = f"{name}.".casefold()
        others = (each for adapter in all_adapters() for each in adapter.other_dependencies())
        known = (*self._dependency_names(), *others)
        return any(dotted.startswith(f"{each}.".casefold()) for each in known)
