"""Lets a stop end a source that is waiting for its next item."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from npipeline._runtime.core.failure import StopReading
from npipeline._runtime.core.node import Node
from npipeline._runtime.core.tasks import error_of, outwait, start_task

T = TypeVar("T")


class Reopen(BaseException):
    """The source was restarted for an acknowledgement's sake, so its stream is stale."""


class Reading:
    """Runs a source's loop, and interrupts it only while it waits in `read` or `sleep`.

    With `leaves_reads_alone`, the loop has a task of its own, and a waiting read is left behind
    and not cancelled: that would close the connection, which acknowledgements still need.
    """

    def __init__(self, node: Node, *, leaves_reads_alone: bool) -> None:
        self._node = node
        self._leaves_reads_alone = leaves_reads_alone
        self._task: asyncio.Task[Any] | None = None
        self._is_waiting = self._is_sleeping = False
        self._interruption: type[BaseException] | None = None
        self._left_behind: asyncio.Future[None] | None = None
        self.on_left_behind: Callable[[], None] = lambda: None

    @property
    def is_left_behind(self) -> bool:
        return self._left_behind is not None and self._left_behind.done()

    async def run(self, loop: Callable[[], Awaitable[None]]) -> None:
        run = self._node.run
        if self._node.plan.per_item:
            return await loop()
        run.on_stop.add(self._stop)
        try:
            if self._leaves_reads_alone:
                return await self._run_apart(loop)
            self._task = asyncio.current_task()
            await loop()
        finally:
            run.on_stop.discard(self._stop)

    async def read(self, wait: Awaitable[T]) -> T:
        self._is_waiting = True
        try:
            return await wait
        except asyncio.CancelledError:
            self._raise_interruption()
            raise
        finally:
            self._is_waiting = False
            self._forget_interruption()

    async def sleep(self, wait: Awaitable[T]) -> T:
        """For a backoff or a rate limit. After a stop no read follows, so it is not waited out."""
        if self._is_waiting or self._node.plan.per_item:
            return await wait
        if self._node.run.stop.cancelled:
            if isinstance(wait, Coroutine):
                wait.close()
            raise StopReading
        self._is_sleeping = True
        try:
            return await wait
        except asyncio.CancelledError:
            self._raise_interruption()
            raise
        finally:
            self._is_sleeping = False
            self._forget_interruption()

    def interrupt(self, reason: type[BaseException]) -> None:
        may_be_ended = self._is_waiting or (self._is_sleeping and reason is StopReading)
        if may_be_ended and self._task is not None and self._interruption is None:
            self._interruption = reason
            self._task.cancel()

    def _raise_interruption(self) -> None:
        if self._interruption is not None and not self._node.run.canceller.is_cancelling():
            raise self._interruption from None

    def _forget_interruption(self) -> None:
        if self._interruption is not None and self._task is not None:
            self._interruption = None
            self._task.uncancel()

    async def end(self) -> None:
        """Cancel a read that was left behind."""
        if self._leaves_reads_alone and self._task is not None and not self._task.done():
            self._node.run.cancel(self._task, at_once=True)
            await asyncio.wait([self._task])

    def _stop(self) -> None:
        if self._is_sleeping or not self._leaves_reads_alone:
            self.interrupt(StopReading)
        elif self._is_waiting:
            self.on_left_behind()
            self._leave_behind()

    def _leave_behind(self) -> None:
        if self._left_behind is not None and not self._left_behind.done():
            self._left_behind.set_result(None)

    async def _run_apart(self, loop: Callable[[], Awaitable[None]]) -> None:
        run = self._node.run
        self._task = task = start_task(lambda: error_of(loop()), self._node.id)
        self._left_behind = asyncio.get_running_loop().create_future()
        try:
            either: list[asyncio.Future[Any]] = [task, self._left_behind]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            if self._is_waiting:
                self._leave_behind()
            elif not task.done():
                run.cancel(task, at_once=not run.canceller.is_cancelling())
                await outwait(task, lambda: run.canceller.is_forced)
            error = task.result() if task.done() and not task.cancelled() else None
            if error is None or isinstance(error, asyncio.CancelledError):
                raise
            raise error from None
        if not task.done():
            raise StopReading
        if (error := task.result()) is not None:
            raise error
