"""Drives an aggregate, over the whole stream or over event-time windows."""

from __future__ import annotations

import heapq
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any

from npipeline._errors import LateItemError, StateLimitError
from npipeline._graph.code import NodeCode, adapt, awaited
from npipeline._graph.settings import AggregateSettings, GroupResult, WindowResult
from npipeline._operators.windows import Watermark
from npipeline._runtime.attempt import Attempt, watched
from npipeline._runtime.failure import NodeFailure, blame
from npipeline._runtime.items import examine
from npipeline._runtime.node import Node
from npipeline._runtime.tickets import Ticket, scope_key, settle
from npipeline._runtime.wiring import Driver, Wiring

_WHOLE_STREAM = range(1)


@dataclass(slots=True)
class _Group:
    value: Any
    ticket: Ticket | None


@dataclass(frozen=True, slots=True)
class _Functions:
    key: NodeCode | None
    timestamp: NodeCode | None
    accumulate: NodeCode


def aggregate_driver(node: Node) -> Driver:
    settings: AggregateSettings = node.spec.target
    functions = _Functions(
        None if settings.key is None else adapt(settings.key, 1),
        None if settings.timestamp is None else adapt(settings.timestamp, 1),
        adapt(settings.accumulate, 2),
    )

    async def drive(wiring: Wiring) -> None:
        await _Aggregate(node, functions, wiring).run()

    return drive


class _Aggregate:
    def __init__(self, node: Node, functions: _Functions, wiring: Wiring) -> None:
        self._node = node
        self._functions = functions
        self._wiring = wiring
        self._settings: AggregateSettings = node.spec.target
        self._watermark = self._settings.window and Watermark(self._settings.window)
        self._windows: dict[int, dict[Hashable, _Group]] = {}
        self._starts: list[int] = []
        self._size = 0

    async def run(self) -> None:
        node, wiring, watermark = self._node, self._wiring, self._watermark
        place = watched(node, self._place)
        while await wiring.inbox.ready():
            attempt = await examine(node, place, wiring.inbox.take(), wiring.context)
            if attempt is None:
                continue
            key, position, starts = attempt.result
            await self._accumulate(attempt, key, starts)
            node.run.raise_if_cancelling()
            await settle(attempt.provenance, None, wiring.context)
            if watermark is not None:
                watermark.advance(position)
                while self._starts and watermark.is_closed(self._starts[0]):
                    await self._emit_earliest()
        while self._starts:
            await self._emit_earliest()

    async def _place(self, attempt: Attempt) -> tuple[Hashable, int, Iterable[int]]:
        """Where the item belongs. Changes no value, so a policy may drop the item if this raises."""
        functions, watermark, key = self._functions, self._watermark, None
        if functions.key is not None:
            key = await awaited(functions.key.call(attempt.context, attempt.item))
            hash(key)  # an unhashable key is this item's error
        if watermark is None or functions.timestamp is None:
            return key, 0, _WHOLE_STREAM
        timestamp = await awaited(functions.timestamp.call(attempt.context, attempt.item))
        position = watermark.position(timestamp)
        starts = watermark.starts(position)
        if watermark.is_closed(starts[0]):
            start, end = watermark.bounds(starts[0])
            raise LateItemError(
                f"An item from {timestamp} reached {self._node.id!r} after its window, {start} to "
                f"{end}, had closed. Raise the window's allowed_lateness, or add a rule that "
                "dead-letters LateItemError."
            )
        return key, position, starts

    async def _accumulate(self, attempt: Attempt, key: Hashable, starts: Iterable[int]) -> None:
        node, context = self._node, attempt.context
        # Each window but the first gets a copy, since an accumulator may keep or change the item.
        items = [node.copy(attempt.item) if n else attempt.item for n, _ in enumerate(starts)]
        for start, item in zip(starts, items, strict=True):
            try:
                group = self._group(start, key)
                value = self._functions.accumulate.call(context, group.value, item)
                group.value = await node.calling(awaited(value))
            except NodeFailure:
                raise
            except Exception as error:
                note = (
                    "Its accumulate or initial raised this, and the value may be half changed, so "
                    "its policy does not apply. Check items in a node before the aggregate."
                )
                raise NodeFailure(node, error, note) from None
            if group.ticket is not None and attempt.provenance is not None:
                group.ticket.adopt(attempt.provenance)

    def _group(self, start: int, key: Hashable) -> _Group:
        node, context, initial = self._node, self._wiring.context, self._settings.initial
        if start not in self._windows:
            self._windows[start] = {}
            heapq.heappush(self._starts, start)
        groups = self._windows[start]
        if key not in groups:
            self._size += 1
            if self._size > node.spec.max_state_items:
                error = StateLimitError(
                    f"The aggregate holds over {node.spec.max_state_items:,} groups. Raise "
                    "max_state_items=, or use a coarser key or shorter windows."
                )
                raise blame(node, error)
            ticket = (
                Ticket(None, (node.id, scope_key(context), start, key))
                if node.run.tracked
                else None
            )
            groups[key] = _Group(initial() if callable(initial) else context.copy(initial), ticket)
        return groups[key]

    async def _emit_earliest(self) -> None:
        start = heapq.heappop(self._starts)
        groups = self._windows.pop(start)
        self._size -= len(groups)
        for key, group in groups.items():
            result: tuple[Any, ...] = GroupResult(key, group.value)
            if self._watermark is not None:
                result = WindowResult(key, group.value, *self._watermark.bounds(start))
            await self._wiring.feed((self._node.emit(result, group.ticket),))
