"""Folds items by key, over the whole stream or over event-time windows.

After a stop no value is passed off as complete: it is held back, or marked `partial`.
"""

from __future__ import annotations

import heapq
from collections.abc import Awaitable, Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from npipeline._errors import LateItemError, StateLimitError
from npipeline._graph.settings import AggregateSettings, GroupResult, WindowResult
from npipeline._operators.base import Host, Operator, Port, Receipt
from npipeline._operators.windows import Watermark

_WHOLE_STREAM = range(1)
_Place = tuple[Hashable, int, range]
"""An item's key, its time, and the starts of its windows."""


@dataclass(slots=True)
class _Group:
    value: Any
    receipt: Receipt
    items: int = 0
    """Those for which this is the last window, so that each counts once."""


class Aggregate(Operator):
    settings: AggregateSettings
    failure_note = (
        "Its accumulate or initial raised this, and the value may be half changed, so its policy "
        "does not apply. Check items in a node before the aggregate."
    )

    def __init__(self, settings: AggregateSettings, host: Host) -> None:
        super().__init__(settings, host)
        self._accumulate = host.bind(settings.accumulate, 2)
        self._watermark = None if settings.window is None else Watermark(settings.window)
        self._windows: dict[int, dict[Hashable, _Group]] = {}
        self._starts: list[int] = []
        self._size = 0
        self._was_cut_short = False

    def probes(self, port: Port) -> Sequence[Callable[..., Any]]:
        return [each for each in (self.settings.key, self.settings.timestamp) if each is not None]

    def place(self, port: Port, answers: Sequence[Any]) -> _Place:
        key = None if self.settings.key is None else answers[0]
        hash(key)  # an unhashable key is this item's error
        watermark = self._watermark
        if watermark is None:
            return key, 0, _WHOLE_STREAM
        position = watermark.position(answers[-1])
        starts = watermark.starts(position)
        if watermark.is_closed(starts[0]):
            start, end = watermark.bounds(starts[0])
            raise LateItemError(
                f"An item from {answers[-1]} reached {self.host.node_id!r} after its window, {start} "
                f"to {end}, had closed. Raise the window's allowed_lateness, or add a rule that "
                "dead-letters LateItemError."
            )
        return key, position, starts

    def on_item(
        self, port: Port, item: Any, receipt: Receipt, place: _Place
    ) -> Awaitable[None] | None:
        key, position, starts = place
        # Each window but the first gets a copy, since an accumulator may keep or change the item.
        todo = [(start, self.host.copy(item, again=True)) for start in starts[:0:-1]]
        todo.append((starts[0], item))
        return self._fold(todo, key, position, receipt)

    def on_end(self, port: Port, *, cut_short: bool, is_last: bool) -> None:
        host = self.host
        self._was_cut_short |= cut_short
        if not is_last or (self._was_cut_short and host.saves_state):
            return
        if self._was_cut_short and (self._watermark is None or host.can_be_given_again):
            groups = (group for window in self._windows.values() for group in window.values())
            host.count_held_back(sum(group.items for group in groups))
            return
        while self._starts:
            self._emit_earliest(partial=self._was_cut_short)

    def snapshot(self) -> dict[str, Any]:
        return {
            "groups": [
                [start, key, group.value]
                for start, groups in self._windows.items()
                for key, group in groups.items()
            ],
            "time": self._watermark and self._watermark.snapshot(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        for start, key, value in state["groups"]:
            self._add_group(start, key, value)
        if self._watermark is not None:
            self._watermark.restore(state["time"])

    def _fold(
        self, todo: list[tuple[int, Any]], key: Hashable, position: int, receipt: Receipt
    ) -> Awaitable[None] | None:
        host = self.host
        while todo:
            start, item = todo.pop()
            group = self._group(start, key)
            group.items += not todo
            host.add_to_group(group.receipt, receipt)
            group.value = self._accumulate(group.value, item)
            if host.is_awaitable(group.value):
                return self._fold_after(group, todo, key, position, receipt)
        host.release(receipt)
        if (watermark := self._watermark) is not None:
            watermark.advance(position)
            while self._starts and watermark.is_closed(self._starts[0]):
                self._emit_earliest()
        return None

    async def _fold_after(self, group: _Group, *rest: Any) -> None:
        group.value = await group.value
        if (more := self._fold(*rest)) is not None:
            await more

    def _group(self, start: int, key: Hashable) -> _Group:
        groups = self._windows.get(start)
        if groups is not None and key in groups:
            return groups[key]
        if self._size >= self.host.max_state_items:
            raise StateLimitError(
                f"The aggregate holds over {self.host.max_state_items:,} groups. Raise "
                "max_state_items=, or use a coarser key or shorter windows."
            )
        initial = self.settings.initial
        value = initial() if callable(initial) else self.host.copy_setting(initial)
        return self._add_group(start, key, value)

    def _add_group(self, start: int, key: Hashable, value: Any) -> _Group:
        if start not in self._windows:
            self._windows[start] = {}
            heapq.heappush(self._starts, start)
        self._size += 1
        group = self._windows[start][key] = _Group(value, self.host.receipt_for_group((start, key)))
        return group

    def _emit_earliest(self, *, partial: bool = False) -> None:
        start = heapq.heappop(self._starts)
        groups = self._windows.pop(start)
        self._size -= len(groups)
        bounds = None if self._watermark is None else self._watermark.bounds(start)
        for key, group in groups.items():
            result: tuple[Any, ...] = GroupResult(key, group.value)
            if bounds is not None:
                result = WindowResult(key, group.value, bounds[0], bounds[1], partial)
            self.host.emit(result, group.receipt)
