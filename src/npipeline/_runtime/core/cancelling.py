"""Tells a run's tasks to end. A call that must not be cut in half gets time to finish first."""

from __future__ import annotations

import asyncio
import weakref
from collections.abc import Awaitable, Callable, Container
from typing import Any, TypeVar

from npipeline._cancellation import CancellationToken

T = TypeVar("T")

GRACE_SECONDS = 10.0


class Canceller:
    """Knows which tasks were told to end.

    asyncio cannot be asked: a node may swallow the `CancelledError`, and before Python 3.13
    `Task.cancelling()` stays raised after a failed `TaskGroup`.
    """

    def __init__(self, token: CancellationToken) -> None:
        self.is_forced = False
        """Whether the caller has cancelled twice, so that even cleaning up is interrupted."""
        self.unprotected: Container[asyncio.Task[Any] | None] = ()
        """These get no time to finish, though they are in a composite's protected call."""
        self._token = token
        self._loop = asyncio.get_running_loop()  # to look it up each time takes a system call
        self._gives_grace = True
        self._told: weakref.WeakSet[asyncio.Task[Any]] | None = None
        self._protected: dict[asyncio.Task[Any] | None, float] = {}
        self.stepping: dict[asyncio.Task[Any] | None, Callable[[], bool]] = {}
        """The tasks of stream nodes, each with a test of whether it is at work on an item."""
        self.finishing: dict[asyncio.Task[Any], asyncio.TimerHandle] = {}
        """The tasks that will be told to end once their protected call has."""

    def cancel(self, task: asyncio.Task[Any], *, at_once: bool = False) -> None:
        """End `task`: after its protected call, if it is in one, unless `at_once`."""
        seconds = None if task in self.unprotected else self._protected.get(task)
        if seconds is None and task in self.stepping and self.stepping[task]():
            seconds = None if self._was_told(task) else GRACE_SECONDS
        if seconds is not None and self._gives_grace and not at_once:
            if task not in self.finishing:
                timer = task.get_loop().call_later(seconds, self._end_grace, task)
                self.finishing[task] = timer
                task.add_done_callback(self._forget)
        elif task in self.finishing:
            if at_once:
                self._end_grace(task)
        elif self.is_forced or not self._was_told(task):  # a second one would cut its cleanup short
            self._tell(task)
            task.cancel()

    def stop_giving_grace(self) -> None:
        """From now on every cancellation is immediate, those under way included."""
        self._gives_grace = False
        for task in tuple(self.finishing):
            self._end_grace(task)

    @property
    def waits_for_calls(self) -> bool:
        """Whether a protected call keeps some task from ending."""
        return bool(self.finishing)

    def is_cancelling(self) -> bool:
        """Whether the current task has been told to end."""
        return self._token._cancelled or (
            self._told is not None and self._was_told(asyncio.current_task())
        )

    def raise_if_cancelling(self) -> None:
        if self.is_cancelling():
            raise asyncio.CancelledError

    async def protecting(self, call: Awaitable[T], seconds: float, *, is_last: bool) -> T:
        """Await `call`, which a failure elsewhere lets run for `seconds` more.

        The task then ends. With `is_last` it first counts and settles the item, which is saved.
        """
        task = asyncio.current_task(self._loop)
        if task in self._protected:  # in a composite that is protected as a whole
            return await call
        self._protected[task] = seconds
        try:
            result = await call
        finally:
            del self._protected[task]
            if task is not None and task in self.finishing:
                self._tell(task)
        if self.finishing and not is_last:
            self.raise_if_cancelling()
        return result

    def finishing_first(self, call: Awaitable[T]) -> Awaitable[T]:
        """As `protecting`, for a call that records an item's fate. It may follow a protected one."""
        return call if self.is_cancelling() else self.protecting(call, GRACE_SECONDS, is_last=False)

    def end_step(self, task: asyncio.Task[Any] | None) -> None:
        """The stream node of `task` is done with its item, so a cancellation waits no longer."""
        if task is None or task not in self.finishing:
            return
        if task is not asyncio.current_task():
            self._end_grace(task)
            return
        self._forget(task)
        self._tell(task)
        raise asyncio.CancelledError

    def _tell(self, task: asyncio.Task[Any]) -> None:
        if self._told is None:  # most runs cancel nothing
            self._told = weakref.WeakSet()
        self._told.add(task)

    def _was_told(self, task: asyncio.Task[Any] | None) -> bool:
        return self._told is not None and task in self._told

    def _end_grace(self, task: asyncio.Task[Any]) -> None:
        self._forget(task)
        self._tell(task)
        task.cancel()

    def _forget(self, task: asyncio.Task[Any]) -> None:
        if timer := self.finishing.pop(task, None):
            timer.cancel()
