"""Reads a source: opening, stopping, restarting and closing its stream."""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import AsyncGenerator, AsyncIterable, Generator, Iterable
from typing import Any

from npipeline._errors import ReplayDivergedError
from npipeline._graph.code import awaited
from npipeline._runtime.attempt import Attempt, Subject, watched
from npipeline._runtime.calls import code_of, is_plain_sequence
from npipeline._runtime.closing import close_iterator
from npipeline._runtime.failure import NodeFailure, StopReading, blame
from npipeline._runtime.node import Node
from npipeline._runtime.pacing import Meter
from npipeline._runtime.recovery import resolve
from npipeline._runtime.replay import Ledger
from npipeline._runtime.settlement import Settlement
from npipeline._runtime.tickets import scope_key
from npipeline._runtime.wiring import Driver, Wiring
from npipeline._watching import NO_ITEM


def source_driver(node: Node) -> Driver:
    settlement, replay_meter = Settlement(node), Meter(node.run, stoppable=not node.per_item)

    async def drive(wiring: Wiring) -> None:
        reader = _Reader(node, wiring, settlement, replay_meter)
        if node.spec.on_settled is not None:
            node.run.finalizers.append((node, reader.close))
        attempt = Attempt(node, reader.read_to_end, wiring.context, NO_ITEM)
        attempt.subject = Subject.STREAM
        try:
            await resolve(attempt)
        finally:
            settlement.steady.set()

    return drive


class _Reader:
    def __init__(
        self, node: Node, wiring: Wiring, settlement: Settlement, replay_meter: Meter
    ) -> None:
        self._node = node
        self._wiring = wiring
        self._settlement = settlement
        self._replay_meter = replay_meter
        self._acknowledges = node.spec.on_settled is not None
        is_plain = is_plain_sequence(node)
        self._cannot_raise = is_plain and not node.watchers
        self._restarts = node.may_restart and not self._cannot_raise
        self._replays = self._restarts and node.spec.on_restart == "replay"
        # A list gives the same objects again, which later nodes may have changed.
        self._ledger = Ledger(node, checks=self._replays and not is_plain)
        self._read = watched(node, self._next_item)
        self._stream: Any = None
        self._iterator: Any = None
        self._is_async = False
        self._undelivered: Any = NO_ITEM
        self._pending_read: asyncio.Task[Any] | None = None
        self._read_context = contextvars.copy_context()
        self._interrupted = False

    async def read_to_end(self, attempt: Attempt) -> None:
        node = self._node
        closes_now = not self._acknowledges
        try:
            self._raise_if_stopped()  # a source that cannot be opened would go on restarting
            await node.life.ensure_open(attempt)
            self._settlement.steady.set()
            self._raise_if_stopped()
            await self._open()
            if self._is_async or self._restarts or not node.direct:
                await self._feed_one_by_one(attempt)
            elif node.slices is not None:
                await node.slices.feed(self._stream, self._wiring.feed)
            else:
                await self._wiring.feed(self._iterator)
        except StopReading:
            node.run.stopped_early = True
        except Exception as error:
            if isinstance(error, NodeFailure):
                raise
            if self._cannot_raise:  # so it came from a plugin, and a restart would repeat items
                raise blame(node, error) from None
            self._settlement.steady.clear()
            closes_now = True
            raise
        finally:
            if closes_now:
                await self.close()

    async def close(self) -> None:
        if self._pending_read is not None:
            self._pending_read.cancel()
            await asyncio.gather(self._pending_read, return_exceptions=True)
        try:
            await self._node.calling(close_iterator(self._iterator))
            if self._stream is not code_of(self._node).instance:
                await close_iterator(self._stream)
        except Exception as error:
            raise blame(self._node, error, "Its stream was being closed.") from None

    async def _open(self) -> None:
        node, earlier = self._node, self._iterator
        self._stream = stream = await node.calling(
            awaited(code_of(node).call(self._wiring.context))
        )
        if isinstance(stream, str | bytes) or not isinstance(stream, Iterable | AsyncIterable):
            error = TypeError(
                f"A source must give an iterable of items, not {type(stream).__name__}."
            )
            raise blame(node, error, "Return a list, or yield the items.")
        self._is_async = isinstance(stream, AsyncIterable)
        self._iterator = aiter(stream) if isinstance(stream, AsyncIterable) else iter(stream)
        if self._iterator is earlier and isinstance(earlier, Generator | AsyncGenerator):
            message = (
                f"{node.id!r} was restarted, and gave the generator that had already failed, which "
                "is empty. Make a new one each time."
            )
            raise blame(node, ReplayDivergedError(message))
        if self._replays:
            self._ledger.rewind()
            self._undelivered = NO_ITEM

    async def _feed_one_by_one(self, stream_attempt: Attempt) -> None:
        node, ledger, context = self._node, self._ledger, self._wiring.context
        scope = scope_key(context)
        while True:
            attempt = Attempt(node, self._read, context, NO_ITEM)
            attempt.key, attempt.number = (node.id, scope, ledger.position), stream_attempt.number
            await self._read(attempt)
            item, self._undelivered = self._undelivered, NO_ITEM
            if item is NO_ITEM:
                ledger.finish()
                return
            if not ledger.is_new(item):
                self._replay_meter.count += 1
                if self._replay_meter.count >= self._replay_meter.limit:
                    await self._replay_meter.checkpoint()
                continue
            stream_attempt.note_progress()
            entry = (
                self._settlement.ticket(item, ledger.position - 1, context)
                if node.run.tracked
                else item
            )
            try:
                await self._wiring.feed((entry,))
            except Exception as error:  # not the source's own: a restart would drop this item
                raise blame(node, error) from None

    async def _next_item(self, attempt: Attempt) -> None:
        # An item that was read before a watcher raised is still owed: a source that resumes is past it.
        if self._undelivered is NO_ITEM:
            self._undelivered = (
                await self._next_async() if self._is_async else next(self._iterator, NO_ITEM)
            )
        attempt.item = self._undelivered

    async def _next_async(self) -> Any:
        node, task = self._node, asyncio.current_task()
        if node.per_item or task is None:
            return await anext(self._iterator, NO_ITEM)
        self._raise_if_stopped()

        def interrupt() -> None:
            self._interrupted = True
            task.cancel()

        node.run.on_stop.add(interrupt)
        try:
            if not self._acknowledges:
                return await anext(self._iterator, NO_ITEM)
            # Cancelling a read would close the source's connection, which acknowledgements still need.
            read = asyncio.create_task(self._await_next(), context=self._read_context)
            self._pending_read = read
            await asyncio.wait([read])
            return read.result()
        except asyncio.CancelledError:
            if not self._interrupted or node.run.is_cancelling():
                raise
            if self._pending_read is not None and self._pending_read.done():
                return self._pending_read.result()
            raise StopReading from None
        finally:
            node.run.on_stop.discard(interrupt)
            if self._interrupted:
                self._interrupted = False
                task.uncancel()

    async def _await_next(self) -> Any:
        return await anext(self._iterator, NO_ITEM)

    def _raise_if_stopped(self) -> None:
        if self._node.run.stop.cancelled and not self._node.per_item:
            raise StopReading
