"""Patches the waits of a plain job: its loops wait in virtual time, and a crash ends its threads."""

from __future__ import annotations

import asyncio
import math
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from npipeline import Clock
from pytest_npipeline._interception.call import Call
from pytest_npipeline._interception.dependencies import Dependency
from pytest_npipeline._interception.injection import Injector
from pytest_npipeline._interception.live import LiveCall
from pytest_npipeline._interception.patches import following_tasks
from pytest_npipeline._interception.watcher import Callers, CallWatcher
from pytest_npipeline._patching import is_in_a_run, outside_the_run, replaced, shared_patch
from pytest_npipeline._support.awaiting import awaited, finish_now
from pytest_npipeline._virtual_time.activity import Activity, ItemLimit, Wait, real_seconds
from pytest_npipeline._virtual_time.loop import VirtualLoop
from pytest_npipeline._virtual_time.passing_time import skipped_seconds
from pytest_npipeline.adapters import Operation

__tracebackhide__ = True

POLL_SECONDS = 0.01


class JobWatcher(CallWatcher):
    """The watcher of a plain job's run. It calls `on_hang(reason)` when a loop of the job is stuck."""

    def __init__(
        self,
        injector: Injector,
        dependencies: Sequence[Dependency],
        callers: Callers,
        on_hang: Callable[[str], None],
    ) -> None:
        super().__init__(injector, dependencies, callers)
        self.thread = threading.current_thread()
        self._on_hang = on_hang
        self._loops: dict[Call, asyncio.AbstractEventLoop] = {}

    def wait(self, wait_up_to: Callable[[float], object], timeout: float | None) -> bool:
        """Repeat a short wait until it returns true or `timeout` has passed. A crash ends this."""
        deadline = math.inf if timeout is None else real_seconds() + timeout
        while True:
            self.injector.raise_if_crashed()
            is_woken = wait_up_to(max(0, min(deadline - real_seconds(), POLL_SECONDS)))
            self.injector.raise_if_crashed()
            if is_woken or real_seconds() >= deadline:
                return bool(is_woken)

    def begin(self, operation: Operation, *, can_wait: bool) -> LiveCall:
        live = super().begin(operation, can_wait=can_wait)
        if can_wait and (loop := asyncio._get_running_loop()) is not None:
            self._loops[live.call] = loop
        return live

    async def abandon_loop(self) -> None:
        """Discard what async calls left uncommitted on the running loop, because it is about to close."""
        loop = asyncio.get_running_loop()
        with outside_the_run():
            for call in [call for call, its in reversed(list(self._loops.items())) if its is loop]:
                await awaited(call.details.operation.abandon())

    def abandon_now(self) -> None:
        """Do what `abandon` does, for a sync job. Each async call is abandoned on its own loop."""
        for loop in set(self._loops.values()):
            if not (loop.is_closed() or loop.is_running()):
                loop.run_until_complete(self.abandon_loop())
        for call in reversed(self.calls):
            if call not in self._loops:
                finish_now(awaited(call.details.operation.abandon()))

    def cancel_tasks(self) -> None:
        for task in list(self.tasks):
            with suppress(RuntimeError):  # Its loop is closed.
                task.get_loop().call_soon_threadsafe(task.cancel)

    @contextmanager
    def using(self, loop: asyncio.AbstractEventLoop) -> Iterator[None]:
        """Follow the tasks that the job starts on this loop, and skip the loop's waits."""

        def has_other_threads() -> bool:
            threads = {self.thread, *self.running_threads()}
            return bool(threads - {threading.current_thread()})

        def take_over() -> Any:
            return VirtualLoop.taking_over(loop, _Tasks(loop), self._on_hang, has_other_threads)

        with (
            shared_patch(loop, lambda: following_tasks(loop)),
            shared_patch((loop, "time"), take_over),
        ):
            yield


class _Tasks(Activity):
    """Counts each task of a loop as a call of user code, since any of them may wait for a socket."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(ItemLimit())
        self._loop = loop
        self._waits: dict[asyncio.Task[Any], Wait] = {}

    def calls(self) -> list[Wait]:
        tasks = asyncio.all_tasks(self._loop)
        self._waits = {task: self._waits.get(task) or Wait(task) for task in tasks}
        return list(self._waits.values())

    def holds_up_an_item(self, sleep: Wait) -> bool:
        return sleep.source is None


def _watcher() -> JobWatcher | None:
    watcher = CallWatcher.around()
    return watcher if isinstance(watcher, JobWatcher) else None


@contextmanager
def patched_waits() -> Iterator[None]:
    real_wait, real_run = threading.Condition.wait, asyncio.BaseEventLoop.run_forever
    real_monotonic, real_shutdown = Clock.monotonic, asyncio.BaseEventLoop.shutdown_asyncgens

    # `Queue`, `Event` and `Future` all wait here. Repeating the real method with a short timeout
    # could lose a notification between two calls.
    def wait(condition: Any, timeout: float | None = None) -> bool:
        watcher = _watcher()
        outer = sys._getframe(1).f_back
        is_starting_a_thread = outer is not None and outer.f_code.co_qualname == "Thread.start"
        if watcher is None or is_starting_a_thread or not condition._is_owned():
            return real_wait(condition, timeout)
        waiter = threading.Lock()
        waiter.acquire()
        condition._waiters.append(waiter)
        state = condition._release_save()
        try:
            return watcher.wait(lambda seconds: waiter.acquire(timeout=seconds), timeout)
        finally:
            condition._acquire_restore(state)
            with suppress(ValueError):  # `notify` has removed it.
                condition._waiters.remove(waiter)

    def run_forever(loop: asyncio.BaseEventLoop) -> None:
        watcher = _watcher()
        has_an_end = sys._getframe(1).f_code.co_name == "run_until_complete"
        with ExitStack() as stack:
            # A library may keep a loop in a thread of its own, which outlives the run.
            if watcher is not None and (has_an_end or threading.current_thread() is watcher.thread):
                for task in asyncio.all_tasks(loop):
                    watcher.follow(task)
                stack.enter_context(watcher.using(loop))
            real_run(loop)

    # This is the last moment at which `asyncio.run` lets the loop's connections be used.
    async def shutdown_asyncgens(loop: asyncio.BaseEventLoop) -> None:
        await real_shutdown(loop)
        if (watcher := _watcher()) is not None and watcher.injector.injections:
            await watcher.abandon_loop()

    # A `PipelineRunner` in the job must see the time that its breakers and rate limits have slept.
    def monotonic(clock: Clock) -> float:
        return real_monotonic(clock) + (skipped_seconds() if is_in_a_run() else 0)

    with (
        replaced(threading.Condition, "wait", wait),
        replaced(asyncio.BaseEventLoop, "run_forever", run_forever),
        replaced(asyncio.BaseEventLoop, "shutdown_asyncgens", shutdown_asyncgens),
        replaced(Clock, "monotonic", monotonic),
    ):
        yield


def pause() -> None:
    time.sleep(POLL_SECONDS / 5)
