"""Reads a source to its end, and restarts it when its policy says so.

Each item is fed to the pipeline once. A source that ends in any way after a stop was requested counts as
*cut short*, because it may have had more to give.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from itertools import chain
from typing import Any

from npipeline._errors import describe_error
from npipeline._graph.nodes import Position
from npipeline._plugins import NO_ITEM
from npipeline._runtime.calls.options import Timeout, wait_for_turn
from npipeline._runtime.calls.requests import making_requests
from npipeline._runtime.calls.step import Step
from npipeline._runtime.core.activity import resting
from npipeline._runtime.core.failure import NodeFailure, StopReading, fatal
from npipeline._runtime.core.pacing import Meter, SliceMeter
from npipeline._runtime.core.plan import is_plain_sequence
from npipeline._runtime.drivers.positions import ResumePoint
from npipeline._runtime.drivers.source_stream import InterruptibleReader, Reopen, SourceStream
from npipeline._runtime.drivers.wiring import Wiring
from npipeline._runtime.nodes.invocation import Invocation, Subject, watched
from npipeline._runtime.nodes.node import Node
from npipeline._runtime.nodes.opening import ensure_open
from npipeline._runtime.nodes.recovery import attempt
from npipeline._runtime.nodes.scopes import scope_key


def meter_for(step: Step) -> Meter:
    """Return the counter that paces a source's items. An unwatched sequence is fed in slices."""
    node = step.node
    run, plan = node.run, node.plan
    if plan.per_item:
        return Meter(run.pacer)
    in_slices = (
        is_plain_sequence(node.spec)
        and not (step.is_general or _paces_reads(node) or node.thread)
        and not any(composite.may_restart for composite in plan.ancestry())
        and (run.job_state is None or type(plan.code.instance) is range)
    )
    meter = SliceMeter(run.pacer) if in_slices else Meter(run.pacer, is_source=True)
    run.source_meters.append(meter)
    return meter


async def drive_source(step: Step, meter: Meter, wiring: Wiring) -> None:
    await _Source(step, meter, wiring).run()


def _paces_reads(node: Node) -> bool:
    spec = node.spec
    return spec.timeout is not None or (spec.rate_limit is not None and not spec.paces_requests)


class _Source:
    """Reads one source for one run of its stage. The same object serves all the source's restarts."""

    def __init__(self, step: Step, meter: Meter, wiring: Wiring) -> None:
        assert step.settlement is not None
        self._step = step
        self._node = node = step.node
        self._meter = meter
        self._paces_requests = node.spec.paces_requests
        self._wiring = wiring
        self._settlement = step.settlement
        spec, run = node.spec, node.run
        self._acknowledges = spec.on_settled is not None
        self._stream = SourceStream(node)
        self._reader = InterruptibleReader(
            node, leaves_reads_alone=self._acknowledges and run.tracked
        )
        self._invocation = Invocation(node, self._read_to_end, wiring.context, NO_ITEM)
        self._invocation.subject = Subject.STREAM
        self._invocation.around_waits = self._reader.sleep
        self._timeout = None if spec.timeout is None else Timeout(node, spec.timeout)
        self._request_queue = asyncio.Lock()
        self._is_stale = False
        """Whether an error in `on_settled` has restarted the source, so the open stream is useless."""
        self._feed = run.watermarks.feeds.get(node.id)
        """This tells later joins and aggregates about the source, if their watermarks need that."""
        self._cannot_raise = is_plain_sequence(spec) and not node.is_watched
        self._restarts = node.plan.may_restart and not self._cannot_raise
        self._point = ResumePoint(node, meter, restarts=self._restarts)
        self._pages, self._replay = self._point.pages, self._point.replay
        self._reader.on_left_behind = self._point.pin

    async def run(self) -> None:
        node, settlement, point = self._node, self._settlement, self._point
        if self._acknowledges:
            node.run.finalizers.append((node.plan, self._finalize))
            settlement.before_restart = self._mark_stale
        job_state = node.run.job_state
        if job_state is not None and point.kind not in (None, "acknowledge"):
            job_state.savers[node.id] = point.state
            job_state.objections[node.id] = point.cannot_be_saved
        self._wiring.cut_short = False
        feed, has_ended = self._feed, False
        if feed is not None:
            self._wiring.emit = feed.gated(self._wiring.emit)
            node.run.on_stop.add(feed.free)
        try:
            await self._reader.run(lambda: attempt(self._invocation))
            has_ended = not self._wiring.cut_short
        except StopReading:
            self._wiring.cut_short = True
        finally:
            settlement.steady.set()
            del self._invocation.call  # this reference cycle would keep the run in memory
            if job_state is not None:  # no item will be fed any more, so nobody may wait for one
                job_state.objections.pop(node.id, None)
            if feed is not None:  # a source that no node reads must not hold a watermark back
                feed.end(cut_short=not (has_ended or self._wiring.inbox.abandoned))
        if self._wiring.cut_short:
            node.run.stopped_early = True
        elif job_state is not None and point.is_final_at_its_end:
            job_state.ended.add(node.id)

    async def _read_to_end(self, invocation: Invocation) -> None:
        node, closes_now = self._node, not self._acknowledges
        try:
            while not await self._read_once():
                await self._stream.close()
            self._raise_if_stopped()
        except StopReading:
            self._wiring.cut_short = True
        except Exception as error:
            if isinstance(error, NodeFailure):
                raise
            if self._cannot_raise:  # A plugin raised it, and a restart would repeat items.
                raise node.plugin_failure(error) from None
            if self._restarts and self._point.replays:
                self._point.is_stream_in_step = False
            if self._reader.is_left_behind or node.must_stop_reading:
                self._wiring.cut_short = True
                message = "Node %r raised %s after its reading had been stopped"
                node.services.logger.warning(message, node.id, describe_error(error))
                return
            self._settlement.steady.clear()
            closes_now = True
            raise
        finally:
            if closes_now:
                await self._stream.close()

    async def _read_once(self) -> bool:
        """Open the stream and feed its items. Return False if it must be opened again."""
        self._raise_if_stopped()  # a source that cannot be opened would go on restarting
        await ensure_open(self._invocation)
        self._settlement.steady.set()
        self._raise_if_stopped()
        await self._open()
        stream, delivered = self._stream, self._replay.delivered
        if isinstance(self._meter, SliceMeter):
            rest = stream.iterable[delivered:] if delivered else stream.iterable
            await self._meter.feed(rest, self._wiring.feed)
        elif self._needs_each_item() or not stream.is_plain_iterator:
            try:
                await self._feed_one_by_one()
            except Reopen:
                return False
        else:
            await self._wiring.feed(stream.iterator)
        return True

    def _needs_each_item(self) -> bool:
        if self._step.is_general or self._restarts or self._pages or _paces_reads(self._node):
            return True
        return self._replay.delivered > 0 or self._point.kind == "replay"

    async def _open(self) -> None:
        context, pages = self._wiring.context, self._pages
        if pages is None:
            await self._stream.open(context)
        elif not pages.is_exhausted:
            await self._stream.open(context, position=context.copy(pages.position))
        self._is_stale = False
        self._point.note_opened()

    async def _finalize(self) -> None:
        await self._reader.end()
        await self._stream.close()

    def _mark_stale(self) -> None:
        if not self._cannot_raise:
            self._is_stale = True
            self._reader.interrupt(Reopen)

    async def _feed_one_by_one(self) -> None:
        node, wiring, replay, settlement = self._node, self._wiring, self._replay, self._settlement
        run, scope, point = node.run, scope_key(wiring.context), self._point
        read = watched(node, self._next_item, None if is_plain_sequence(node.spec) else "read")
        catching_up = Meter(run.pacer, stoppable=not node.plan.per_item)
        is_each_seen = self._step.is_general or node.is_watched or self._acknowledges
        rest = None if self._pages is None or is_each_seen else self._pages.rest_of_page
        may_wait = not self._pages and (self._stream.is_async or node.thread or _paces_reads(node))
        while True:
            # Only a checkpoint makes room, so an item that prevents a checkpoint must be fed first.
            if run.tracked and settlement.is_full and not point.cannot_be_saved():
                await settlement.room()
            if self._is_stale:
                raise Reopen
            if run.stop.cancelled and not point.cannot_be_saved():
                self._raise_if_stopped()
            invocation = self._invocation
            if node.is_watched:
                invocation = Invocation(node, read, wiring.context, NO_ITEM)
                invocation.key = (node.id, scope, replay.position)
                invocation.number = self._invocation.number
            await (self._waiting(lambda: read(invocation)) if may_wait else read(invocation))  # noqa: B023
            if self._reader.is_left_behind:
                raise StopReading
            item, point.undelivered = point.undelivered, NO_ITEM
            if item is NO_ITEM:
                self._raise_if_stopped()
                replay.finish()
                return
            if not replay.is_new(item):
                catching_up.count += 1
                if catching_up.count >= catching_up.limit:
                    await catching_up.pace()
                continue
            self._invocation.note_progress()
            if run.tracked:
                item = settlement.issue(item, replay.position - 1, wiring.context)
            try:
                if run.tracked and self._feed is not None:
                    self._feed.add_hold(item, item.item)
                await wiring.feed((item,) if rest is None else chain((item,), rest()))
            except StopReading:
                # A page's bad items go to the policy first, since no checkpoint can store them.
                if not point.cannot_be_saved():
                    raise
            except (
                Exception
            ) as error:  # the source did not raise it, and a restart would lose this item
                raise fatal(node.plan, error) from None

    async def _next_item(self, invocation: Invocation) -> None:
        # If a watcher raised after a read, we still deliver that item: the source will not repeat it.
        point = self._point
        if point.undelivered is NO_ITEM:
            pages, feed = self._pages, self._feed
            read = self._stream.next() if pages is None else pages.next(self._read_into)
            point.undelivered = await (read if feed is None else feed.reading(read))
        if invocation is not self._invocation:
            invocation.item = point.undelivered

    async def _read_into(self, page: list[Any]) -> Any:
        node = self._node
        self._raise_if_stopped()
        if node.run.pacer.is_overdue():
            await node.run.pacer.share_loop()
        most = 1 if _paces_reads(node) else node.spec.max_state_items + 1 - len(page)
        item = await self._waiting(lambda: self._stream.read_into(page, most))
        if self._reader.is_left_behind:
            raise StopReading
        if type(item) is Position:
            self._invocation.note_progress()
        return item

    def _waiting(self, read: Callable[[], Awaitable[Any]]) -> Awaitable[Any]:
        """Make one read, under the rate limit and the timeout. `request_stop()` can end an async read.

        A checkpoint does not wait for the read, because the next item may be hours away.
        """
        node = self._node
        wait = self._paced(read) if _paces_reads(node) else read()
        if self._paces_requests:
            wait = making_requests(self._invocation, self._request_queue, wait)
        if node.plan.per_item:
            return wait
        if self._stream.is_async:
            wait = self._reader.read(wait)
        elif node.thread is None or self._point.kind in (None, "snapshot"):
            return wait  # snapshot() could not be called while a thread is inside the source
        return wait if node.run.activity is None else resting(wait, is_timed=True)

    async def _paced(self, read: Callable[[], Awaitable[Any]]) -> Any:
        if not self._paces_requests:
            await wait_for_turn(self._invocation)
        return await (read() if self._timeout is None else self._timeout(read()))

    def _raise_if_stopped(self) -> None:
        if self._node.must_stop_reading:
            raise StopReading
