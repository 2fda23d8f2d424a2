"""Tasks that succeed or fail together."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable

from npipeline._runtime.failure import NodeFailure, blame
from npipeline._runtime.node import Node
from npipeline._runtime.recovery import STRAY_CANCELLATION
from npipeline._runtime.run import Run


class Crew:
    """Unlike `asyncio.TaskGroup`, it raises the first error bare, and never cancels its caller."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._tasks: dict[asyncio.Task[None], None] = {}
        self._idle = asyncio.Event()
        self._error: BaseException | None = None

    def spawn(self, node: Node, work: Callable[[], Awaitable[None]]) -> asyncio.Task[None]:
        task = asyncio.create_task(self._guarded(node, work), name=f"npipeline {node.id}")
        self._tasks[task] = None
        self._idle.clear()
        task.add_done_callback(self._forget)
        return task

    async def join(self) -> None:
        """Returns, or raises, only when every task has ended."""
        cancelled: BaseException | None = None
        while self._tasks:
            try:
                await self._idle.wait()
            except asyncio.CancelledError as error:
                cancelled = error
                self._cancel_all()
        if self._error is not None and (cancelled is None or not self._may_be_absorbed()):
            raise self._error
        if cancelled is not None:
            raise cancelled
        self._run.raise_if_cancelling()

    async def _guarded(self, node: Node, work: Callable[[], Awaitable[None]]) -> None:
        try:
            await work()
        except asyncio.CancelledError as error:
            if not self._run.is_cancelling():
                self._fail(NodeFailure(node, error, STRAY_CANCELLATION, fatal=True))
        except Exception as error:
            failure = blame(node, error)
            if failure.fatal and node.parent is not None and self._may_be_absorbed():
                self._error = failure
            self._fail(failure)
        except BaseException as error:  # asyncio would stop the loop at once, with nodes open
            self._fail(error)

    def _may_be_absorbed(self) -> bool:
        """Whether a composite's policy could handle the error, so that it must hide no worse one."""
        return isinstance(self._error, NodeFailure) and not self._error.fatal

    def _fail(self, error: BaseException) -> None:
        if self._error is None:
            self._error = error
            self._cancel_all()

    def _cancel_all(self) -> None:
        current = asyncio.current_task()
        for task in self._tasks:
            if task is not current:
                self._run.cancel(task)
        self._run.interrupt()

    def _forget(self, task: asyncio.Task[None]) -> None:
        del self._tasks[task]
        if not self._tasks:
            self._idle.set()
