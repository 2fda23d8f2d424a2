"""Holds the state that all the nodes of one run share, and the sets of tasks in which they run."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Awaitable, Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from random import Random
from typing import Any

from npipeline._context.context import PipelineContext
from npipeline._context.members import OptimizationProfile
from npipeline._resilience.breaker import CircuitBreaker
from npipeline._runtime.core.activity import TASK_STATE, JobState, RunActivity, TaskState, resting
from npipeline._runtime.core.channel import Channel
from npipeline._runtime.core.failure import STRAY_CANCELLATION, LeftAtStop, NodeFailure, fatal
from npipeline._runtime.core.pacing import Meter, Pacer
from npipeline._runtime.core.plan import NodePlan
from npipeline._runtime.core.results import Results
from npipeline._runtime.core.tasks import Canceller, start_task
from npipeline._runtime.core.tickets import Ticket
from npipeline._runtime.watermarks.tracker import Watermarks


class Run:
    """The shared state of one run, on one event loop. Nodes refer to it, and it refers to no node."""

    def __init__(
        self,
        context: PipelineContext,
        random: Random,
        watermarks: Watermarks,
        *,
        tracked: bool,
        follows_paths: bool = False,
        only_for_watermarks: bool = False,
        activity: RunActivity | None = None,
        job_state: JobState | None = None,
        sync_thread: Executor | None = None,
    ) -> None:
        services = context._services
        self.context = context
        self.random = random
        self.clock = services.clock
        self.token = services.cancellation_token
        self.stop = services.stop
        self.plugins = services.observer
        self.shared = services.shared
        self.copies_items = services.optimization_profile is OptimizationProfile.DEFAULT
        self.tracked = tracked
        """Whether items flow between nodes inside tickets, which track each item to its fate."""
        self.settles = tracked and not only_for_watermarks
        """Whether anyone wants to know the fate of source items. If not, tickets serve only watermarks."""
        self.watermarks = watermarks
        self.follows_paths = follows_paths
        """Whether anyone wants to know which nodes a source item reached."""
        self.activity = activity
        self.job_state = job_state
        self.results: Results | None = None
        """This is set if some node has `once=`."""
        self.sync_thread = sync_thread
        """On an executor's worker, all sync code runs in this thread, so that it sees no event loop."""
        self.canceller = Canceller(self.token)
        self.raise_if_cancelling = self.canceller.raise_if_cancelling
        self.pacer = Pacer(self.clock, self.canceller, self.stop)
        self.breakers: dict[str, CircuitBreaker] = {}
        """The breakers by node id. A worker keeps them from one chunk of items to the next."""
        self.tallies: list[Callable[[], None]] = []
        """Each of these functions brings the counts of some nodes up to date."""
        self.source_meters: list[Meter] = []
        self.inboxes: dict[str, Channel] = {}
        """The channels, by the id of the node that reads them. Per-item composites are left out."""
        self.on_drop: list[Callable[[NodePlan, int], None]] = []
        self.saved_on_exit: list[Ticket] = []
        self.finalizers: list[tuple[NodePlan, Callable[[], Awaitable[None]]]] = []
        """These functions run after the last acknowledgement, even if the run failed."""
        self.on_stop: set[Callable[[], None]] = set()
        self.on_failure: Callable[[BaseException], None] | None = None
        """This function ends the root pipeline's tasks, before a child's error has reached them."""
        self.stopped_early = False
        self.has_left_items = False
        """Whether a stop has ended a backoff, and so left items unacknowledged."""
        self._threads: list[ThreadPoolExecutor] = []

    def cancel(self, task: asyncio.Task[Any], *, at_once: bool = False) -> None:
        self.canceller.cancel(task, at_once=at_once)
        self.pacer.interrupt()

    def new_threads(self, name: str, count: int = 1) -> Executor:
        """Return a pool of threads, which is shut down when the run ends."""
        self._threads.append(ThreadPoolExecutor(count, f"npipeline {name}"))
        return self._threads[-1]

    def end_threads(self) -> None:
        self.pacer.close()
        for threads in self._threads:
            threads.shutdown()

    def forget_nodes(self) -> None:
        """Break the finished run's reference cycles, so that its memory is freed at once."""
        self.tallies.clear()
        self.finalizers.clear()
        self.on_failure = None

    def tally(self) -> None:
        for tally in self.tallies:
            tally()


class TaskSet:
    """A set of tasks that succeed or fail together.

    Unlike `asyncio.TaskGroup`, it raises the first error unwrapped, and never cancels its caller. With
    `is_tracked`, each task gets a `TaskState`, so that a checkpoint can tell when all of them are waiting.
    """

    def __init__(self, run: Run, *, is_tracked: bool) -> None:
        self._run = run
        self._activity = run.activity if is_tracked else None
        self._tasks: dict[asyncio.Task[None], TaskState | None] = {}
        self._idle = asyncio.Event()
        self._error: BaseException | None = None
        self._ending: TaskState | None = None
        """After a failure this stays busy, to prevent a checkpoint: cancelled tasks lose their items."""

    def spawn(self, plan: NodePlan, work: Callable[[], Awaitable[None]]) -> asyncio.Task[None]:
        """Start `work` in a task. An error that is not yet a `NodeFailure` is blamed on `plan`."""
        task_state = None if self._activity is None else TaskState(self._activity)
        task = start_task(functools.partial(self._do, plan, work, task_state), plan.id)
        self._tasks[task] = task_state
        self._idle.clear()
        task.add_done_callback(self._forget)
        return task

    async def join(self) -> None:
        """Wait until every task has ended, and then raise the first error, if there was one."""
        cancelled: BaseException | None = None
        waiting = set() if self._run.activity is None else self._run.activity.waiting_tasks
        waiting.add(task := asyncio.current_task())
        while self._tasks:
            try:
                await (self._idle.wait() if self._activity is None else resting(self._idle.wait()))
            except asyncio.CancelledError as error:
                cancelled = error
                self._cancel_all(at_once=self._run.canceller.is_hurried())
        waiting.discard(task)
        if self._ending is not None and TASK_STATE.get() is not None:
            self._ending.finish()  # the caller is busy again; at the root, the run is over
        if self._error is not None and (cancelled is None or not self._may_be_absorbed()):
            raise self._error
        if cancelled is not None:
            raise cancelled
        self._run.raise_if_cancelling()

    def fail(self, error: BaseException) -> None:
        """Cancel every task. The first error is the one that `join` raises."""
        if self._error is not None and not isinstance(self._error, LeftAtStop):
            return
        run, self._error = self._run, error
        if not isinstance(error, Exception | LeftAtStop):
            run.canceller.stop_giving_grace()
        self._cancel_all()
        is_final = isinstance(error, NodeFailure) and error.ends_the_run
        if is_final and run.canceller.waits_for_calls and run.on_failure is not None:
            run.on_failure(error)  # Otherwise other stages would start new work during the wait.

    async def _do(
        self, plan: NodePlan, work: Callable[[], Awaitable[None]], task_state: TaskState | None
    ) -> None:
        if task_state is not None:
            TASK_STATE.set(task_state)
        try:
            await work()
        except asyncio.CancelledError as error:
            if not self._run.canceller.is_cancelling():
                self.fail(NodeFailure(plan, error, STRAY_CANCELLATION, fatal=True))
        except LeftAtStop as error:
            self.fail(error)
        except Exception as error:
            failure = fatal(plan, error)
            if failure.fatal and plan.parent is not None and self._may_be_absorbed():
                self._error = failure
            self.fail(failure)
        except BaseException as error:  # asyncio would stop the loop at once, with nodes open
            self._run.canceller.stop_giving_grace()
            if self._may_be_absorbed():
                self._error = None
            self.fail(error)

    def _may_be_absorbed(self) -> bool:
        """Whether the run could go on after the error. A worse error must then replace it."""
        error = self._error
        return isinstance(error, LeftAtStop) or (isinstance(error, NodeFailure) and not error.fatal)

    def _cancel_all(self, *, at_once: bool = False) -> None:
        if self._activity is not None and self._ending is None:
            self._ending = TaskState(self._activity)
        current = asyncio.current_task()
        for task in self._tasks:
            if task is not current:
                self._run.cancel(task, at_once=at_once)

    def _forget(self, task: asyncio.Task[None]) -> None:
        task_state = self._tasks.pop(task)
        if task_state is not None:
            task_state.finish()
        if not self._tasks:
            self._idle.set()
