"""Folds items by key over tumbling or sliding windows. A window is known by its start."""

from __future__ import annotations

import functools
import heapq
from collections.abc import Awaitable, Hashable, Iterable, Sequence
from typing import Any

from npipeline._errors import LateItemError
from npipeline._graph.settings import AggregateSettings, WindowResult
from npipeline._operators.base import Host, Port, Receipt
from npipeline._operators.event_time import EventTime, Timeline, microseconds
from npipeline._operators.folding import Folding, Group, set_value

_Place = tuple[Timeline, int, Hashable, int]
"""An item's timeline, position and key, and the start of its first window."""


class FixedWindows(Folding):
    time: EventTime

    def __init__(self, settings: AggregateSettings, host: Host) -> None:
        super().__init__(settings, host)
        assert settings.window is not None
        self.time = self._new_time(self._emit)
        self._length = microseconds(settings.window.size)
        self._step = microseconds(settings.window.step)
        self._open_for = self._length + microseconds(settings.window.allowed_lateness)

    def place(self, port: Port, answers: Sequence[Any]) -> _Place:
        time, key, step = self.time, answers[0], self._step
        hash(key)  # an unhashable key is this item's error
        position = time.position(answers[1])
        timeline = time.only if len(answers) == 2 else time.timeline(key, answers[2])
        start = ((position - self._length) // step + 1) * step
        if start + self._open_for <= timeline.time:
            raise LateItemError(
                f"An item from {answers[1]} reached {self.host.node_id!r} after its window, "
                f"{time.moment(start)} to {time.moment(start + self._length)}, had closed. Raise "
                "the window's allowed_lateness, or add a rule that dead-letters LateItemError."
            )
        return timeline, position, key, start

    def on_item(
        self, port: Port, item: Any, receipt: Receipt, place: _Place
    ) -> Awaitable[None] | None:
        timeline, position, key, first = place
        todo = []
        if first + self._step <= position:
            # Each window but the first gets a copy, since an accumulator may keep or change the item.
            later = reversed(range(first + self._step, position + 1, self._step))
            todo = [(start, self.host.copy(item, again=True)) for start in later]
        todo.append((first, item))
        return self._fold(todo, timeline, key, receipt)

    def snapshot(self) -> dict[str, Any] | None:
        groups = [
            [timeline.value, start, key, group.value]
            for timeline in self.time.timelines()
            for start, window in timeline.windows.items()
            for key, group in window.items()
        ]
        time = self.time.snapshot()
        return time and {"groups": groups, "time": time}

    def restore(self, state: dict[str, Any]) -> None:
        self.time.restore(state["time"])
        for line, start, key, value in state["groups"]:
            self._add(self.time.restored(line), start, key, value)

    def _fold(
        self, todo: list[tuple[int, Any]], timeline: Timeline, key: Hashable, receipt: Receipt
    ) -> Awaitable[None] | None:
        host = self.host
        while todo:
            start, item = todo.pop()
            window = timeline.windows.get(start)
            group = (window and window.get(key)) or self._add(timeline, start, key, self._initial())
            group.items += not todo
            if receipt is not None:
                host.add_to_group(group.receipt, receipt)
            group.value = self._accumulate(group.value, item)
            if host.is_awaitable(group.value):
                return set_value(group, functools.partial(self._fold, todo, timeline, key, receipt))
        if receipt is not None:
            host.release(receipt)
        return None

    def _add(self, timeline: Timeline, start: int, key: Hashable, value: Any) -> Group:
        if start not in timeline.windows:
            timeline.windows[start] = {}
            self.time.schedule(timeline, start + self._open_for, start)
        self.size += 1
        self.time.claim(key, timeline)
        group = Group(value, self.host.receipt_for_group((start, key)))
        timeline.windows[start][key] = group
        return group

    def _emit(self, timeline: Timeline, start: int, *, partial: bool = False) -> None:
        time, groups = self.time, timeline.windows.pop(start)
        self.size -= len(groups)
        begins, ends = time.moment(start), time.moment(start + self._length)
        for key, group in groups.items():
            time.unclaim(key)
            self.host.emit(WindowResult(key, group.value, begins, ends, partial), group.receipt)

    def _groups(self) -> Iterable[Group]:
        for timeline in self.time.timelines():
            for window in timeline.windows.values():
                yield from window.values()

    def _emit_all(self, *, partial: bool) -> None:
        for timeline in self.time.timelines():
            while timeline.agenda:
                self._emit(timeline, heapq.heappop(timeline.agenda)[2], partial=partial)
