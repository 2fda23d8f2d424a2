"""One opening of a source: its iterator, whether that is sync, async or read in a thread."""

from __future__ import annotations

import functools
import time
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Generator, Iterable
from typing import Any

from npipeline._context.context import PipelineContext
from npipeline._errors import ConfigurationError, ReplayDivergedError
from npipeline._graph.nodes import Position
from npipeline._runtime.core.failure import fatal
from npipeline._runtime.core.node import Node
from npipeline._runtime.core.plan import is_plain_sequence
from npipeline._runtime.core.tasks import in_thread
from npipeline._runtime.drivers import one_shots
from npipeline._runtime.steps.calls import close_iterator, pieces_of_one_value
from npipeline._watching import NO_ITEM

# A thread takes far longer to hand an item over than to read one.
_MOST_READ_AHEAD = 256
_READ_AHEAD_SECONDS = 0.02


class SourceStream:
    """It is opened again for each restart. Every opening is followed by one `close`."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self.iterable: Any = None
        self.iterator: Any = None
        self.is_async = False
        self._is_open = False
        self._was_read_before = False
        spec = node.spec
        # What is read ahead and then dropped by a stop must be there for the next run.
        self._reads_ahead = (
            spec.on_restart == "replay"
            and spec.on_settled is None
            and not (node.run.progress and spec.resume_kind == "snapshot")
        )
        self._ahead: deque[Any] = deque()
        self._error_ahead: Exception | None = None

    @property
    def is_plain_iterator(self) -> bool:
        """Whether a `for` loop on the event loop can read it."""
        return not (self.is_async or self._node.thread or self._was_read_before)

    async def open(self, context: PipelineContext, **keywords: Any) -> None:
        node, code, earlier = self._node, self._node.plan.code, self.iterator
        if is_plain_sequence(node.spec):  # it has nothing to check or to close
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
        self._was_read_before = one_shots.note_reading(node, stream)

    def next(self) -> Awaitable[Any]:
        """The next item, or `NO_ITEM` at the end."""
        if self.is_async and not self._was_read_before:
            return anext(self.iterator, NO_ITEM)
        return self._next()

    async def read_into(self, page: list[Any], most: int) -> Any:
        """A `ReadInto` for at most so many items. It returns early if other tasks need the loop."""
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
            raise one_shots.already_read(self._node, self.iterable)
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
