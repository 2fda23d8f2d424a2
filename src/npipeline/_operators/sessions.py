"""Folds each key's items over sessions: runs of items that are less than a gap apart.

A key's sessions never overlap, whether they are open or have been emitted.
"""

from __future__ import annotations

import bisect
import functools
from collections.abc import Awaitable, Hashable, Iterable, Sequence
from operator import attrgetter
from typing import Any

from npipeline._errors import LateItemError
from npipeline._graph.settings import AggregateSettings, WindowResult
from npipeline._operators.base import Host, Port, Receipt
from npipeline._operators.event_time import NEVER, EventTime, Timeline, microseconds
from npipeline._operators.folding import Folding, Group, set_value

_Place = tuple[Timeline, int, Hashable]
_END = attrgetter("end")


class _Session(Group):
    __slots__ = ("end", "is_open", "owner", "start")
    start: int
    end: int
    is_open: bool
    owner: _Key


class _Key:
    __slots__ = ("closed_until", "key", "sessions", "timeline")

    def __init__(self, key: Hashable, timeline: Timeline) -> None:
        self.key = key
        self.timeline = timeline
        self.sessions: list[_Session] = []
        """The open ones, earliest first."""
        self.closed_until = timeline.forgotten
        """The end of its last closed session, or a time that this cannot be after."""


class Sessions(Folding):
    time: EventTime

    def __init__(self, settings: AggregateSettings, host: Host) -> None:
        super().__init__(settings, host)
        assert settings.window is not None
        assert settings.merge is not None
        self.time = self._new_time(self._on_due)
        self._merge = host.bind(settings.merge, 2)
        self._gap = microseconds(settings.window.size)
        self._lateness = microseconds(settings.window.allowed_lateness)
        # By then no item that overlaps a closed session can start one, or join a new one.
        self._remembered_for = 2 * self._gap + self._lateness
        self._keys: dict[Hashable, _Key] = {}

    def place(self, port: Port, answers: Sequence[Any]) -> _Place:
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
        self, port: Port, item: Any, receipt: Receipt, place: _Place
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
                return set_value(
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
        for line, key, closed_until, sessions in state["keys"]:
            owner = self._add_key(key, self.time.restored(line))
            owner.closed_until = NEVER if closed_until is None else closed_until
            for index, (start, end, value) in enumerate(sessions):
                self._add(owner, index, start, end, value)
            if not sessions:
                self.time.schedule(owner.timeline, closed_until + self._remembered_for, owner)

    def _fold(
        self, session: _Session, item: Any, receipt: Receipt, end: int
    ) -> Awaitable[None] | None:
        host = self.host
        if end > session.end:
            session.end = end
        session.items += 1
        if receipt is not None:
            host.add_to_group(session.receipt, receipt)
            host.release(receipt)
        session.value = self._accumulate(session.value, item)
        return set_value(session, lambda: None) if host.is_awaitable(session.value) else None

    def _absorb(self, earlier: _Session, later: _Session) -> None:
        self.size -= 1
        later.is_open = False
        earlier.end = later.end
        earlier.items += later.items
        self.host.add_to_group(earlier.receipt, later.receipt)
        self.host.release(later.receipt)
        earlier.value = self._merge(earlier.value, later.value)

    def _add_key(self, key: Hashable, timeline: Timeline) -> _Key:
        self.time.claim(key, timeline)
        owner = self._keys[key] = _Key(key, timeline)
        return owner

    def _add(self, owner: _Key, index: int, start: int, end: int, value: Any) -> _Session:
        session = _Session(value, self.host.receipt_for_group((start, owner.key)))
        session.start, session.end, session.is_open, session.owner = start, end, True, owner
        owner.sessions.insert(index, session)
        self.size += 1
        self.time.schedule(owner.timeline, end + self._lateness, (session, end))
        return session

    def _on_due(self, timeline: Timeline, thing: tuple[_Session, int] | _Key) -> None:
        if isinstance(thing, _Key):
            self._forget(thing)
            return
        session, end = thing
        if not session.is_open:
            return
        if session.end > end:  # it has grown since it was scheduled
            self.time.schedule(timeline, session.end + self._lateness, (session, session.end))
            return
        owner = session.owner
        self._emit(owner.sessions.pop(0))
        if not owner.sessions:
            self.time.schedule(timeline, end + self._remembered_for, owner)

    def _forget(self, owner: _Key) -> None:
        timeline = owner.timeline
        is_over = not owner.sessions and owner.closed_until + self._remembered_for <= timeline.time
        if is_over and self._keys.get(owner.key) is owner:
            timeline.forgotten = max(timeline.forgotten, owner.closed_until)
            del self._keys[owner.key]
            self.time.unclaim(owner.key)

    def _emit(self, session: _Session, *, partial: bool = False) -> None:
        owner, moment = session.owner, self.time.moment
        owner.closed_until = session.end
        self.size -= 1
        bounds = moment(session.start), moment(session.end)
        self.host.emit(WindowResult(owner.key, session.value, *bounds, partial), session.receipt)

    def _groups(self) -> Iterable[_Session]:
        return (session for owner in self._keys.values() for session in owner.sessions)

    def _emit_all(self, *, partial: bool) -> None:
        for session in sorted(self._groups(), key=_END):
            session.is_open = False
            self._emit(session, partial=partial)
        self._keys.clear()
