"""Opens and reads a source's iterator, whether it is sync, async or read in a thread.

This module also lets a stop end a read that is waiting, and refuses an iterator that was read before.
"""

from __future__ import annotations

import asyncio
import functools
import io
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Coroutine,
    Generator,
    Iterable,
    Iterator,
)
from typing import Any, TypeVar

from npipeline._context.context import PipelineContext
from npipeline._errors import ConfigurationError, ReadOnceError, ReplayDivergedError
from npipeline._graph.nodes import Position
from npipeline._plugins import NO_ITEM
from npipeline._runtime.calls.step import close_iterator, pieces_of_one_value
from npipeline._runtime.core.failure import NodeFailure, StopReading, fatal
from npipeline._runtime.core.plan import is_plain_sequence
from npipeline._runtime.core.tasks import error_of, in_thread, start_task, wait_through_cancellation
from npipeline._runtime.nodes.node import Node

# Passing an item between threads takes far longer than reading it, so a thread reads ahead.
_MOST_READ_AHEAD = 256
_READ_AHEAD_SECONDS = 0.02


class SourceStream:
    """A source's iterator. Each restart opens it again, and each opening is followed by one `close`."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self.iterable: Any = None
        self.iterator: Any = None
        self.is_async = False
        self._is_open = False
        self._was_read_before = False
        spec = node.spec
        # A stop discards what was read ahead, which is safe only if the next run reads it again.
        self._reads_ahead = (
            spec.on_restart == "replay"
            and spec.on_settled is None
            and not (node.run.job_state and spec.resume_kind == "snapshot")
        )
        self._ahead: deque[Any] = deque()
        self._error_ahead: Exception | None = None

    @property
    def is_plain_iterator(self) -> bool:
        """Whether a `for` loop on the event loop can read it."""
        return not (self.is_async or self._node.thread or self._was_read_before)

    async def open(self, context: PipelineContext, **keywords: Any) -> None:
        node, code, earlier = self._node, self._node.plan.code, self.iterator
        if is_plain_sequence(node.spec):  # it runs no user code, so watchers hear of no call
            self.iterable, self.iterator = code.instance, iter(code.instance)
            self._ahead.clear()
            return
        opening = functools.partial(code.call, context, **keywords)
        self.iterable = stream = await node.invoke("read", opening)
        is_iterable = isinstance(stream, Iterable | AsyncIterable)
        if not is_iterable or pieces_of_one_value(stream) in ("characters", "bytes", "keys"):
            error = TypeError(
                f"A source must give an iterable of items, not {type(stream).__name__}."
            )
            raise fatal(node.plan, error, "Return a list, or yield the items.")
        self.is_async = isinstance(stream, AsyncIterable)
        if self.is_async:
            self.iterator = aiter(stream)
        elif node.thread is not None:
            self.iterator = await node.invoke("read", iter, stream)
        else:
            self.iterator = iter(stream)
        self._is_open = True
        self._ahead.clear()
        self._error_ahead = None
        if self.iterator is earlier and isinstance(earlier, Generator | AsyncGenerator):
            message = (
                f"{node.id!r} was restarted, and gave the generator that had already failed, which "
                "is empty. Make a new one each time."
            )
            raise fatal(node.plan, ReplayDivergedError(message))
        if node.spec.timeout is not None and not self.is_async:
            message = (
                f"timeout= cannot interrupt a sync read, and the source gave a {type(stream).__name__}. "
                "Write it with async def and yield, or use the timeout of the client."
            )
            raise fatal(node.plan, ConfigurationError(message))
        self._was_read_before = note_reading(node, stream)

    def next(self) -> Awaitable[Any]:
        """Return the next item, or `NO_ITEM` at the end."""
        if self.is_async and not self._was_read_before:
            return anext(self.iterator, NO_ITEM)
        return self._next()

    async def read_into(self, page: list[Any], most: int) -> Any:
        """Add up to `most` items to `page`. Return the `Position` or `NO_ITEM` that ends it, or None."""
        run, iterator = self._node.run, self.iterator
        is_plain, is_overdue, stop = self.is_plain_iterator, run.pacer.is_overdue, run.stop
        for _ in range(most):
            item = next(iterator, NO_ITEM) if is_plain else await self.next()
            if item is NO_ITEM or type(item) is Position:
                return item
            page.append(item)
            if stop.cancelled or is_overdue():
                break
        return None

    async def close(self) -> None:
        node = self._node
        if not self._is_open:
            return
        self._is_open = False
        own = [self.iterable] if self.iterable is not node.plan.code.instance else []
        try:
            for each in (self.iterator, *own):
                if node.thread is not None and isinstance(each, Generator):
                    await node.invoke("close", each.close)
                else:
                    await node.calling(close_iterator(each), "close")
        except Exception as error:
            raise fatal(node.plan, error, "Its stream was being closed.", "node") from None

    async def _next(self) -> Any:
        thread = self._node.thread
        if self.is_async:
            item = await anext(self.iterator, NO_ITEM)
        elif thread is None:
            item = next(self.iterator, NO_ITEM)
        else:
            if not self._ahead and self._error_ahead is None:
                await in_thread(thread, self._read_ahead)
            if not self._ahead and self._error_ahead is not None:
                raise self._error_ahead
            item = self._ahead.popleft()
        if self._was_read_before and item is NO_ITEM:
            raise already_read(self._node, self.iterable)
        self._was_read_before = False
        return item

    def _read_ahead(self) -> None:
        until = time.monotonic() + _READ_AHEAD_SECONDS
        try:
            for _ in range(_MOST_READ_AHEAD if self._reads_ahead else 1):
                self._ahead.append(item := next(self.iterator, NO_ITEM))
                if item is NO_ITEM or time.monotonic() > until:
                    return
        except Exception as error:
            self._error_ahead = error


T = TypeVar("T")


class Reopen(BaseException):
    """This is raised when an error in `on_settled` has restarted the source, so its stream is stale."""


class InterruptibleReader:
    """Runs a source's loop, and interrupts it only while it waits in `read` or `sleep`.

    With `leaves_reads_alone`, the loop has a task of its own, and a stop leaves a waiting read behind.
    Cancelling that read would close the connection, which the acknowledgements still need.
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
        """Wait for a backoff or a rate limit. A stop ends the wait, because no read would follow it."""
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
                await wait_through_cancellation(task, lambda: run.canceller.is_forced)
            error = task.result() if task.done() and not task.cancelled() else None
            if error is None or isinstance(error, asyncio.CancelledError):
                raise
            raise error from None
        if not task.done():
            raise StopReading
        if (error := task.result()) is not None:
            raise error


_lock = threading.Lock()
_read: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()
_read_without_weak_reference: dict[int, object] = {}
_CANNOT_BE_REFILLED = frozenset({"builtins", "itertools", "_csv"})


def note_reading(node: Node, stream: object) -> bool:
    """Remember an iterator. Return True if it was read before, but may have been refilled, like a cursor.

    Raises `ReadOnceError` for one that was read before and cannot have been refilled.
    """
    if not isinstance(stream, Iterator | AsyncIterator) or node.spec.on_restart == "resume":
        return False
    with _lock:
        was_read = id(stream) in _read or id(stream) in _read_without_weak_reference
        try:
            _read[id(stream)] = stream
        except TypeError:
            _forget_unused()
            _read_without_weak_reference[id(stream)] = stream
    if not was_read:
        return False
    if isinstance(stream, io.IOBase):
        if not stream.closed and stream.seekable() and not stream.tell():
            return False
    elif type(stream).__module__ not in _CANNOT_BE_REFILLED:
        return node.plan.code.one_shot
    raise already_read(node, stream)


def already_read(node: Node, stream: object) -> NodeFailure:
    error = ReadOnceError(
        f"The source {node.id!r} is a {type(stream).__name__} that has been read before, so it "
        "would give only what is left. Pass a list, or a function that makes a new one each time; "
        'if it is meant to carry on, pass on_restart="resume".'
    )
    return fatal(node.plan, error)


def _forget_unused() -> None:
    """Forget the iterators that only this module refers to, as a weak reference would.

    Built-in iterators such as `map` allow no weak reference, and an id alone could be used again.
    """
    probe = {0: object()}
    held_only_by_a_dict = sys.getrefcount(probe[0])
    kept = _read_without_weak_reference
    for key in [key for key in kept if sys.getrefcount(kept[key]) <= held_only_by_a_dict]:
        del kept[key]
