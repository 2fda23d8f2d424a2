"""The aggregate operator folds each key's items into a value.

It has one class for the whole stream, one for tumbling and sliding windows, and one for sessions.
After a stop, it never presents an incomplete value as complete: it holds the value back or, if the
user asked for that, marks it `partial`.
"""

from __future__ import annotations

import bisect
import functools
import heapq
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from operator import attrgetter
from typing import Any, ClassVar

from npipeline._clock import Duration, to_seconds
from npipeline._errors import LateItemError, StateLimitError, require_instance
from npipeline._graph.settings import GroupResult, Window, WindowResult
from npipeline._operators.base import Host, Operator, OperatorSettings, Port, Receipt
from npipeline._operators.event_time import NEVER, EventTime, Timeline, TimeSettings, microseconds


class AggregateSettings(OperatorSettings):
    name = "aggregate"
    combines_items = True
    option_hints: ClassVar[Mapping[str, str]] = {
        "allowed_lateness": (
            "Give it to the window, as in window=Window.tumbling(60, allowed_lateness=5)."
        )
    }

    def __init__(
        self,
        key: Any,
        initial: Any,
        accumulate: Any,
        merge: Any,
        window: Window | Duration | None,
        timestamp: Any,
        time: tuple[Any, Duration | None, Duration | None],
        partial_windows: bool,
    ) -> None:
        if window is not None and not isinstance(window, Window):
            window = Window.tumbling(to_seconds(window, "the window's size", positive=True))
        require_instance("partial_windows", partial_windows, bool)
        self.key, self.initial, self.accumulate, self.merge = key, initial, accumulate, merge
        self.window, self.timestamp, self.time_options = window, timestamp, TimeSettings(*time)
        self.partial_windows = partial_windows
        if window is not None:
            self.time = self.time_options
            self.window_form = {name: size for name, size in asdict(window).items() if size}

    def create(self, host: Host) -> Operator:
        if self.window is None:
            return _Unwindowed(self, host)
        return (_SessionWindows if self.window.is_session else _FixedWindows)(self, host)

    def callbacks(self) -> Iterator[tuple[str, Any, int]]:
        yield "accumulate", self.accumulate, 2
        optional = [
            ("key", self.key, 1),
            ("timestamp", self.timestamp, 1),
            ("merge", self.merge, 2),
        ]
        optional.append(("watermark_by", self.time_options.watermark_by, 1))
        yield from (callback for callback in optional if callback[1] is not None)

    def problems(self) -> Iterator[str]:
        if (self.window is None) != (self.timestamp is None):
            yield "window= and timestamp= go together. Give both, or neither for the whole stream."
        is_session = self.window is not None and self.window.is_session
        if is_session and self.merge is None:
            yield (
                "an item can bridge two sessions, whose values must then become one. Give "
                "merge=f(earlier, later), such as operator.add for counts, sums and lists."
            )
        elif self.merge is not None and not is_session:
            yield "merge= joins two sessions. Give window=Window.session(gap), or remove it."
        if self.window is None:
            for name in self.time_options.given() + ["partial_windows"] * self.partial_windows:
                yield f"{name}= is for windows. Give window= and timestamp=, or remove it."
        elif self.time_options.watermark_by is not None and self.key is None:
            yield (
                "watermark_by= must be the same for all items of a key, and without key= they all "
                "have one key. Give key=, such as the same function."
            )

    def carry_over_risk(self, node_id: str) -> str | None:
        if self.window is None:
            return None
        return (
            f"feeds the window {node_id!r}, so a window that spans two jobs would be emitted "
            "twice, in parts."
        )


@dataclass(slots=True, eq=False)
class _KeyGroup:
    """The value of one key, in one window if there are windows."""

    value: Any
    receipt: Receipt
    items: int = 0
    """How many items it has. An item that is in several windows counts only in the last one."""


class _Aggregate(Operator):
    settings: AggregateSettings
    failure_note = (
        "Its accumulate, merge or initial raised this, and the value may be half changed, so its "
        "policy does not apply. Check items in a node before the aggregate."
    )

    def __init__(self, settings: AggregateSettings, host: Host) -> None:
        super().__init__(settings, host)
        self._accumulate = host.bind(settings.accumulate, 2)
        self._was_cut_short = False

    def probes(self, port: Port) -> Sequence[Callable[..., Any]]:
        settings = self.settings
        later = (settings.timestamp, settings.time_options.watermark_by)
        return [settings.key or _no_key, *(each for each in later if each is not None)]

    def on_end(self, port: Port, *, cut_short: bool, is_last: bool) -> None:
        host = self.host
        self._was_cut_short |= cut_short
        if not is_last or (self._was_cut_short and host.saves_state):
            return
        if self._was_cut_short and (host.can_be_given_again or not self.settings.partial_windows):
            host.count_held_back(sum(group.items for group in self._groups()))
        else:
            self._emit_all(partial=self._was_cut_short)

    @abstractmethod
    def _groups(self) -> Iterable[_KeyGroup]: ...

    @abstractmethod
    def _emit_all(self, *, partial: bool) -> None: ...

    def _initial(self) -> Any:
        """Return the first value of a new group. Raise `StateLimitError` if there are too many groups."""
        if self.size >= self.host.max_state_items:
            raise StateLimitError(
                f"The aggregate holds over {self.host.max_state_items:,} groups. Raise "
                "max_state_items=, or use a coarser key or shorter windows."
            )
        initial = self.settings.initial
        return initial() if callable(initial) else self.host.copy_setting(initial)

    def _new_time(self, on_due: Callable[[Timeline, Any], None]) -> EventTime:
        host = self.host
        options = self.settings.time_options
        return EventTime(options, on_due, date=host.date, max_values=host.max_state_items)


async def _await_value(group: _KeyGroup, then: Callable[[], Any] = lambda: None) -> None:
    """Await the value that an async `accumulate` or `merge` returned, and then call `then`."""
    group.value = await group.value
    if (more := then()) is not None:
        await more


def _no_key(item: Any) -> Hashable:
    return None


class _Unwindowed(_Aggregate):
    def __init__(self, settings: AggregateSettings, host: Host) -> None:
        super().__init__(settings, host)
        self._by_key: dict[Hashable, _KeyGroup] = {}

    def place(self, port: Port, answers: Sequence[Any]) -> Hashable:
        key: Hashable = answers[0]
        hash(key)  # This raises for an unhashable key, while the policy still applies.
        return key

    def on_item(
        self, port: Port, item: Any, receipt: Receipt, place: Hashable
    ) -> Awaitable[None] | None:
        host = self.host
        group = self._by_key.get(place) or self._add(place, self._initial())
        group.items += 1
        if receipt is not None:
            host.add_to_group(group.receipt, receipt)
            host.release(receipt)
        group.value = self._accumulate(group.value, item)
        return _await_value(group) if host.is_awaitable(group.value) else None

    def snapshot(self) -> list[Any]:
        return [[key, group.value] for key, group in self._by_key.items()]

    def restore(self, state: list[Any]) -> None:
        for key, value in state:
            self._add(key, value)

    def _add(self, key: Hashable, value: Any) -> _KeyGroup:
        self.size += 1
        group = self._by_key[key] = _KeyGroup(value, self.host.receipt_for_group((0, key)))
        return group

    def _groups(self) -> Iterable[_KeyGroup]:
        return self._by_key.values()

    def _emit_all(self, *, partial: bool) -> None:
        groups, self._by_key, self.size = self._by_key, {}, 0
        for key, group in groups.items():
            self.host.emit(GroupResult(key, group.value), group.receipt)


_WindowPlace = tuple[Timeline, int, Hashable, int]
"""This holds an item's timeline, position and key, and the start of its first window."""


class _FixedWindows(_Aggregate):
    time: EventTime

    def __init__(self, settings: AggregateSettings, host: Host) -> None:
        super().__init__(settings, host)
        assert settings.window is not None
        self.time = self._new_time(self._emit)
        self._length = microseconds(settings.window.size)
        self._step = microseconds(settings.window.step)
        self._open_for = self._length + microseconds(settings.window.allowed_lateness)

    def place(self, port: Port, answers: Sequence[Any]) -> _WindowPlace:
        time, key, step = self.time, answers[0], self._step
        hash(key)  # This raises for an unhashable key, while the policy still applies.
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
        self, port: Port, item: Any, receipt: Receipt, place: _WindowPlace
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
        for timeline_value, start, key, value in state["groups"]:
            self._add(self.time.restored(timeline_value), start, key, value)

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
                return _await_value(
                    group, functools.partial(self._fold, todo, timeline, key, receipt)
                )
        if receipt is not None:
            host.release(receipt)
        return None

    def _add(self, timeline: Timeline, start: int, key: Hashable, value: Any) -> _KeyGroup:
        if start not in timeline.windows:
            timeline.windows[start] = {}
            self.time.schedule(timeline, start + self._open_for, start)
        self.size += 1
        self.time.claim(key, timeline)
        group = _KeyGroup(value, self.host.receipt_for_group((start, key)))
        timeline.windows[start][key] = group
        return group

    def _emit(self, timeline: Timeline, start: int, *, partial: bool = False) -> None:
        time, groups = self.time, timeline.windows.pop(start)
        self.size -= len(groups)
        begins, ends = time.moment(start), time.moment(start + self._length)
        for key, group in groups.items():
            time.unclaim(key)
            self.host.emit(WindowResult(key, group.value, begins, ends, partial), group.receipt)

    def _groups(self) -> Iterable[_KeyGroup]:
        for timeline in self.time.timelines():
            for window in timeline.windows.values():
                yield from window.values()

    def _emit_all(self, *, partial: bool) -> None:
        for timeline in self.time.timelines():
            while timeline.agenda:
                self._emit(timeline, heapq.heappop(timeline.agenda)[2], partial=partial)


_SessionPlace = tuple[Timeline, int, Hashable]
_END = attrgetter("end")


@dataclass(slots=True, eq=False, kw_only=True)
class _SessionGroup(_KeyGroup):
    start: int
    end: int
    owner: _KeySessions
    is_open: bool = True


@dataclass(slots=True, eq=False)
class _KeySessions:
    key: Hashable
    timeline: Timeline
    closed_until: float
    """The end of the key's last closed session. If that was forgotten, this is an upper bound."""
    sessions: list[_SessionGroup] = field(default_factory=list)
    """The key's open sessions, earliest first."""


class _SessionWindows(_Aggregate):
    """Folds runs of items that are less than a gap apart. A key's sessions never overlap."""

    time: EventTime

    def __init__(self, settings: AggregateSettings, host: Host) -> None:
        super().__init__(settings, host)
        assert settings.window is not None
        assert settings.merge is not None
        self.time = self._new_time(self._on_due)
        self._merge = host.bind(settings.merge, 2)
        self._gap = microseconds(settings.window.size)
        self._lateness = microseconds(settings.window.allowed_lateness)
        # After this long, any item that overlaps a closed session is too late in any case.
        self._remembered_for = 2 * self._gap + self._lateness
        self._keys: dict[Hashable, _KeySessions] = {}

    def place(self, port: Port, answers: Sequence[Any]) -> _SessionPlace:
        time, key = self.time, answers[0]
        known = self._keys.get(key)
        position = time.position(answers[1])
        timeline = time.only if len(answers) == 2 else time.timeline(key, answers[2])
        end = position + self._gap
        is_late = end + self._lateness <= timeline.time
        if known is not None:
            joins_none = is_late and not (known.sessions and end > known.sessions[0].start)
            is_late = joins_none or position < known.closed_until
        if is_late:
            raise LateItemError(
                f"An item from {answers[1]} reached {self.host.node_id!r} after the session that it "
                "would start or join had closed. Raise the window's allowed_lateness, or add a "
                "rule that dead-letters LateItemError."
            )
        return timeline, position, key

    def on_item(
        self, port: Port, item: Any, receipt: Receipt, place: _SessionPlace
    ) -> Awaitable[None] | None:
        timeline, position, key = place
        owner = self._keys.get(key) or self._add_key(key, timeline)
        sessions, end = owner.sessions, position + self._gap
        if sessions and sessions[-1].start <= position < sessions[-1].end:
            return self._fold(sessions[-1], item, receipt, end)
        index = bisect.bisect_right(sessions, position, key=_END)
        if index == len(sessions) or sessions[index].start >= end:
            session = self._add(owner, index, position, end, self._initial())
            return self._fold(session, item, receipt, end)
        session = sessions[index]
        session.start = min(session.start, position)
        if index + 1 < len(sessions) and sessions[index + 1].start < end:
            self._absorb(session, sessions.pop(index + 1))
            if self.host.is_awaitable(session.value):
                return _await_value(
                    session, functools.partial(self._fold, session, item, receipt, end)
                )
        return self._fold(session, item, receipt, end)

    def snapshot(self) -> dict[str, Any] | None:
        keys = [
            [
                owner.timeline.value,
                key,
                None if owner.closed_until == NEVER else owner.closed_until,
                [[session.start, session.end, session.value] for session in owner.sessions],
            ]
            for key, owner in self._keys.items()
        ]
        time = self.time.snapshot()
        return time and {"keys": keys, "time": time}

    def restore(self, state: dict[str, Any]) -> None:
        self.time.restore(state["time"])
        for timeline_value, key, closed_until, sessions in state["keys"]:
            owner = self._add_key(key, self.time.restored(timeline_value))
            owner.closed_until = NEVER if closed_until is None else closed_until
            for index, (start, end, value) in enumerate(sessions):
                self._add(owner, index, start, end, value)
            if not sessions:
                self.time.schedule(owner.timeline, closed_until + self._remembered_for, owner)

    def _fold(
        self, session: _SessionGroup, item: Any, receipt: Receipt, end: int
    ) -> Awaitable[None] | None:
        host = self.host
        if end > session.end:
            session.end = end
        session.items += 1
        if receipt is not None:
            host.add_to_group(session.receipt, receipt)
            host.release(receipt)
        session.value = self._accumulate(session.value, item)
        return _await_value(session) if host.is_awaitable(session.value) else None

    def _absorb(self, earlier: _SessionGroup, later: _SessionGroup) -> None:
        self.size -= 1
        later.is_open = False
        earlier.end = later.end
        earlier.items += later.items
        self.host.add_to_group(earlier.receipt, later.receipt)
        self.host.release(later.receipt)
        earlier.value = self._merge(earlier.value, later.value)

    def _add_key(self, key: Hashable, timeline: Timeline) -> _KeySessions:
        self.time.claim(key, timeline)
        owner = self._keys[key] = _KeySessions(key, timeline, timeline.forgotten)
        return owner

    def _add(
        self, owner: _KeySessions, index: int, start: int, end: int, value: Any
    ) -> _SessionGroup:
        receipt = self.host.receipt_for_group((start, owner.key))
        session = _SessionGroup(value, receipt, start=start, end=end, owner=owner)
        owner.sessions.insert(index, session)
        self.size += 1
        self.time.schedule(owner.timeline, end + self._lateness, (session, end))
        return session

    def _on_due(self, timeline: Timeline, entry: tuple[_SessionGroup, int] | _KeySessions) -> None:
        if isinstance(entry, _KeySessions):
            self._forget(entry)
            return
        session, end = entry
        if not session.is_open:
            return
        if session.end > end:  # The session has grown since it was scheduled.
            self.time.schedule(timeline, session.end + self._lateness, (session, session.end))
            return
        owner = session.owner
        self._emit(owner.sessions.pop(0))
        if not owner.sessions:
            self.time.schedule(timeline, end + self._remembered_for, owner)

    def _forget(self, owner: _KeySessions) -> None:
        timeline = owner.timeline
        is_over = not owner.sessions and owner.closed_until + self._remembered_for <= timeline.time
        if is_over and self._keys.get(owner.key) is owner:
            timeline.forgotten = max(timeline.forgotten, owner.closed_until)
            del self._keys[owner.key]
            self.time.unclaim(owner.key)

    def _emit(self, session: _SessionGroup, *, partial: bool = False) -> None:
        owner, moment = session.owner, self.time.moment
        owner.closed_until = session.end
        self.size -= 1
        bounds = moment(session.start), moment(session.end)
        self.host.emit(WindowResult(owner.key, session.value, *bounds, partial), session.receipt)

    def _groups(self) -> Iterable[_SessionGroup]:
        return (session for owner in self._keys.values() for session in owner.sessions)

    def _emit_all(self, *, partial: bool) -> None:
        for session in sorted(self._groups(), key=_END):
            session.is_open = False
            self._emit(session, partial=partial)
        self._keys.clear()
