"""Starts tasks, calls code in threads, and cancels tasks without cutting a call in half.

A call that may have effects is *protected*: when the run fails elsewhere, the call gets a grace period in
which to finish, and its task is cancelled only afterwards.
"""

from __future__ import annotations

import asyncio
import contextvars
import weakref
from collections.abc import Awaitable, Callable, Container
from concurrent.futures import Executor
from typing import Any, TypeVar

from npipeline._cancellation import CancellationToken

T = TypeVar("T")


def start_task(work: Callable[[], Awaitable[T]], name: str) -> asyncio.Task[T]:
    """Start a task that begins only after the caller has gone on, even with an eager task factory."""
    created = False

    async def begin() -> T:
        if not created:
            await asyncio.sleep(0)
        return await work()

    task = asyncio.create_task(begin(), name=f"npipeline {name}")
    created = True
    return task


async def error_of(work: Awaitable[object]) -> BaseException | None:
    """Return what `work` raises. A task that raised `SystemExit` would stop the whole event loop."""
    try:
        await work
    except BaseException as error:
        return error
    return None


async def wait_through_cancellation(
    work: asyncio.Future[Any], may_interrupt: Callable[[], bool] = lambda: False
) -> asyncio.CancelledError | None:
    """Wait for `work`, even when cancelled. Return the cancellation, for the caller to raise."""
    cancelled = None
    while not work.done():
        try:
            await asyncio.wait([work])
        except asyncio.CancelledError as error:
            cancelled = error
            if may_interrupt():
                work.cancel()
    return cancelled


async def in_thread(threads: Executor, function: Callable[..., T], *arguments: Any) -> T:
    """Call `function` in one of `threads`. A cancellation waits for it, since nothing can stop it."""

    def work() -> tuple[Any, BaseException | None]:
        # Errors come back as values: asyncio replaces some of them, and refuses StopIteration.
        try:
            return function(*arguments), None
        except BaseException as error:
            return None, error

    job = asyncio.get_running_loop().run_in_executor(threads, contextvars.copy_context().run, work)
    if cancelled := await wait_through_cancellation(job):
        raise cancelled
    result: T
    result, error = job.result()
    if error is not None:
        raise error
    return result


GRACE_SECONDS = 10.0
PROTECTED_LINES = "__npipeline_protected_lines__"
"""Under this global name, a generated loop maps each line that awaits a protected call to its step."""


class Canceller:
    """Cancels tasks, and remembers which ones it has cancelled.

    We cannot ask asyncio: a node may swallow the `CancelledError`, and before Python 3.13
    `Task.cancelling()` stays above zero after a failed `TaskGroup`.
    """

    def __init__(self, token: CancellationToken) -> None:
        self.is_forced = False
        """Whether the caller has cancelled twice, so that even cleaning up is interrupted."""
        self.unprotected: Container[asyncio.Task[Any] | None] = ()
        """These tasks get no grace period, even though they are in a composite's protected call."""
        self._token = token
        self._loop = (
            asyncio.get_running_loop()
        )  # looking it up for each call would cost a system call
        self._gives_grace = True
        self._told: weakref.WeakSet[asyncio.Task[Any]] = weakref.WeakSet()
        self._hurried: set[asyncio.Task[Any]] = set()
        self._protected: dict[asyncio.Task[Any] | None, float] = {}
        self.stepping: dict[asyncio.Task[Any] | None, Callable[[], bool]] = {}
        """The tasks of stream nodes, each with a function that says whether it is working on an item."""
        self.finishing: dict[asyncio.Task[Any], asyncio.TimerHandle] = {}
        """The tasks that will be cancelled when their protected call ends, each with its timer."""
        self.on_grace: list[Callable[[], None]] = []
        """Each function makes one generated loop call `end_call` after its protected calls."""

    def cancel(self, task: asyncio.Task[Any], *, at_once: bool = False) -> None:
        """Cancel `task`. If it is in a protected call, let that finish first, unless `at_once`."""
        if at_once:
            self._hurried.add(task)
            task.add_done_callback(self._hurried.discard)
        seconds = None if task in self.unprotected else self._protected.get(task)
        if seconds is None and task not in self.unprotected and task not in self._told:
            seconds = _grace_in_a_loop(task)
        if seconds is None and task in self.stepping and self.stepping[task]():
            seconds = None if task in self._told else GRACE_SECONDS
        if seconds is not None and self._gives_grace and not at_once:
            if task not in self.finishing:
                timer = task.get_loop().call_later(seconds, self._end_grace, task)
                self.finishing[task] = timer
                task.add_done_callback(self._forget)
                while self.on_grace:
                    self.on_grace.pop()()
        elif task in self.finishing:
            if at_once:
                self._end_grace(task)
        # A second cancellation would interrupt its clean-up.
        elif self.is_forced or task not in self._told:
            self._told.add(task)
            task.cancel()

    def stop_giving_grace(self) -> None:
        """Make every cancellation immediate from now on, including those that are waiting."""
        self._gives_grace = False
        for task in tuple(self.finishing):
            self._end_grace(task)

    @property
    def waits_for_calls(self) -> bool:
        """Whether a protected call keeps some task from ending."""
        return bool(self.finishing)

    def is_cancelling(self) -> bool:
        """Whether the current task has been told to end."""
        return self._token.cancelled or (bool(self._told) and asyncio.current_task() in self._told)

    def is_hurried(self) -> bool:
        """Whether the current task must end at once, so that the tasks it waits for must too."""
        # A cancellation that is not the engine's is a composite's timeout.
        return not self.is_cancelling() or asyncio.current_task() in self._hurried

    def raise_if_cancelling(self) -> None:
        if self.is_cancelling():
            raise asyncio.CancelledError

    async def protecting(self, call: Awaitable[T], seconds: float, *, is_last: bool) -> T:
        """Await `call`. If the run fails meanwhile, let the call go on for up to `seconds` more.

        The task is then cancelled. With `is_last`, which a sink passes, this returns normally, so that the
        task can still count and settle the item that it has saved.
        """
        task = asyncio.current_task(self._loop)
        if task in self._protected:  # an enclosing composite is protected as a whole
            return await call
        self._protected[task] = seconds
        try:
            result = await call
        finally:
            del self._protected[task]
            if task is not None and task in self.finishing:
                self._told.add(task)
        if self.finishing and not is_last:
            self.raise_if_cancelling()
        return result

    def end_call(self, *, has_failed: bool = False) -> None:
        """Note that a generated loop's protected call has ended. Raise a cancellation that was waiting."""
        task = asyncio.current_task(self._loop)
        if task is not None and task in self.finishing and task not in self._protected:
            self._told.add(task)
            if not has_failed:  # after a failure, the error is logged first
                raise asyncio.CancelledError

    def after_end_of_call(self, function: Callable[..., T]) -> Callable[..., T]:
        """Wrap `function`, which directly follows a protected call, so that it calls `end_call` first."""

        def guarded(*arguments: Any) -> T:
            self.end_call()
            return function(*arguments)

        return guarded

    def finishing_first(self, call: Awaitable[T]) -> Awaitable[T]:
        """Protect a call that records an item's fate. It runs even if the task was already cancelled."""
        return call if self.is_cancelling() else self.protecting(call, GRACE_SECONDS, is_last=False)

    def end_step(self, task: asyncio.Task[Any] | None) -> None:
        """Note that the stream node in `task` has finished an item. Deliver a waiting cancellation."""
        if task is None or task not in self.finishing:
            return
        if task is not asyncio.current_task():
            self._end_grace(task)
            return
        self._forget(task)
        self._told.add(task)
        raise asyncio.CancelledError

    def _end_grace(self, task: asyncio.Task[Any]) -> None:
        self._forget(task)
        self._told.add(task)
        task.cancel()

    def _forget(self, task: asyncio.Task[Any]) -> None:
        if timer := self.finishing.pop(task, None):
            timer.cancel()


def _grace_in_a_loop(task: asyncio.Task[Any]) -> float | None:
    """Return the grace period, if `task` is suspended in a protected call of a generated loop.

    `protecting` costs several times as much as a cheap async step. So these loops record nothing for each
    call. Instead, when the run fails, we look at the line on which they are waiting.
    """
    awaited: Any = task.get_coro()
    while (frame := getattr(awaited, "cr_frame", None)) is not None:
        if step := frame.f_globals.get(PROTECTED_LINES, {}).get(frame.f_lineno):
            return frame.f_locals[step].node.spec.timeout or GRACE_SECONDS
        awaited = awaited.cr_await
    return None
