"""The join operator pairs the items of two sides by key and, with `within`, by time too.

It keeps a side's items only while the other side can still bring a match. It decides that an item
has no match only when the other side has ended without a stop, or when the watermark has passed the
item. As in SQL, an item whose key is missing matches nothing.
"""

from __future__ import annotations

import bisect
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, Literal, get_args

from npipeline._clock import Duration
from npipeline._errors import LateItemError, StateLimitError, require_choice
from npipeline._operators.base import Host, Operator, OperatorSettings, Port, Receipt
from npipeline._operators.event_time import (
    EventTime,
    Timeline,
    TimeSettings,
    finite_seconds,
    microseconds,
)

JoinKind = Literal["inner", "left", "right", "outer"]
_POSITION = attrgetter("position")


class JoinSettings(OperatorSettings):
    name = "join"
    has_sides = True

    def __init__(
        self,
        keys: dict[str, Any],
        timestamps: dict[str, Any],
        how: JoinKind,
        within: Duration | None,
        allowed_lateness: Duration | None,
        time: tuple[Any, Duration | None, Duration | None],
    ) -> None:
        """`keys` and `timestamps` hold the user's functions for the sides "left" and "right"."""
        require_choice("how", how, get_args(JoinKind))
        self.keys, self.timestamps, self.time_options = keys, timestamps, TimeSettings(*time)
        self.within = finite_seconds(within, "within")
        self.allowed_lateness = finite_seconds(allowed_lateness, "allowed_lateness")
        self.state_form = how
        self.unmatched_sides = tuple(side for side in keys if how in (side, "outer"))
        if within is not None:
            self.time, self.window_form = self.time_options, {"within": self.within}

    def create(self, host: Host) -> Operator:
        return (_Join if self.within is None else _TimeJoin)(self, host)

    def callbacks(self) -> Iterator[tuple[str, Any, int]]:
        for side, key in self.keys.items():
            yield f"{side}_key", key, 1
            if self.timestamps[side] is not None:
                yield f"{side}_timestamp", self.timestamps[side], 1
        if self.time_options.watermark_by is not None:
            yield "watermark_by", self.time_options.watermark_by, 1

    def problems(self) -> Iterator[str]:
        for side, timestamp in self.timestamps.items():
            if self.within is not None and timestamp is None:
                yield f"within= compares the times of both sides. Give {side}_timestamp= too."
            elif self.within is None and timestamp is not None:
                yield f"{side}_timestamp= is for a join in time. Give within=, or remove it."
        if self.within is not None:
            return
        if self.allowed_lateness:
            yield "allowed_lateness= is for a join in time. Give within=, or remove it."
        for name in self.time_options.given():
            yield f"{name}= is for a join in time. Give within= and both timestamps, or remove it."


def _is_missing(key: Hashable) -> bool:
    """Return whether the key is None, is unequal to itself like NaN, or is a tuple with such a value."""
    if type(key) is str or type(key) is int:
        return False
    if isinstance(key, tuple):
        return any(map(_is_missing, key))
    try:
        return key is None or bool(key != key)
    except TypeError:  # pandas.NA is neither equal nor unequal to anything
        return True


@dataclass(slots=True)
class _Row:
    item: Any
    receipt: Receipt
    position: int = 0
    matched: bool = False
    early: list[Callable[[], None]] | None = None
    """The functions that `Host.emit_early` returned for the pairs in which this row is the later one."""


_NO_MATCH = _Row(None, None)


@dataclass(slots=True)
class _Side:
    name: str
    rows: dict[Hashable, list[_Row]] = field(default_factory=dict)
    ended: bool = False


class _Join(Operator):
    settings: JoinSettings
    _limit_advice = "or filter its inputs first"

    def __init__(self, settings: JoinSettings, host: Host) -> None:
        super().__init__(settings, host)
        left, right = _Side("left"), _Side("right")
        self._sides: dict[str | None, tuple[_Side, _Side]] = {
            "left": (left, right),
            "right": (right, left),
        }
        """This maps "left" and "right" to that side and the opposite one."""

    def probes(self, port: Port) -> Sequence[Callable[..., Any]]:
        return [self.settings.keys[str(port.side)]]

    def place(self, port: Port, answers: Sequence[Any]) -> Any:
        key = answers[0]
        hash(key)  # This raises for an unhashable key, while the policy still applies.
        return None if _is_missing(key) else key

    def on_item(self, port: Port, item: Any, receipt: Receipt, place: Any) -> None:
        own, other = self._sides[port.side]
        row = _Row(item, receipt)
        if place is None:
            self._finish_row(own, row)
        elif self._pair(own, other, row, other.rows.get(place, ())):
            self._keep(own, place, row)

    def on_end(self, port: Port, *, cut_short: bool, is_last: bool) -> None:
        own, other = self._sides[port.side]
        if not cut_short:
            own.ended = True
            kept, other.rows = other.rows, {}
            for rows in kept.values():
                self.size -= len(rows)
                for row in rows:
                    self._finish_row(other, row)
            for rows in own.rows.values() if self._is_table(own) else ():
                for row in rows:
                    self.host.let_time_pass(row.receipt)
        if is_last and not self.host.saves_state:
            self.host.count_held_back(self.size)

    def snapshot(self) -> dict[str, Any] | None:
        return {
            side.name: [
                [key, row.item, row.matched] for key, rows in side.rows.items() for row in rows
            ]
            for side in self._sides["left"]
            if side.rows
        }

    def restore(self, state: dict[str, Any]) -> None:
        for side in self._sides["left"]:
            for index, (key, item, matched) in enumerate(state.get(side.name, ())):
                receipt = self.host.receipt_for_restored((side.name, index))
                self._keep(side, key, _Row(item, receipt, matched=matched))

    def _is_table(self, ended: _Side) -> bool:
        """Return whether a side that has ended is now only a lookup table for an input that may not end.

        Later nodes' watermarks must not wait for the rows of such a table, or they would never
        advance.
        """
        if ended.name in self.settings.unmatched_sides:
            return False
        right = next(port for port in self.host.ports if port.side == "right")
        return ended.name == "right" or not self.host.is_sure_to_end(right)

    def _pair(self, own: _Side, other: _Side, row: _Row, matches: Iterable[_Row]) -> bool:
        """Emit a pair for each match. Return whether the row must be kept for later matches."""
        for match in matches:
            self._emit(own, row, match)
            row.matched = match.matched = True
        if other.ended:
            self._finish_row(own, row)
            return False
        if self.size >= self.host.max_state_items:
            raise StateLimitError(
                f"The join holds over {self.host.max_state_items:,} items, waiting for matches. "
                f"Raise max_state_items=, {self._limit_advice}."
            )
        return True

    def _keep(self, side: _Side, key: Hashable, row: _Row) -> None:
        side.rows.setdefault(key, []).append(row)
        self.size += 1
        if row.receipt is not None and self.host.ports_end_together:
            # The row stays until the input ends, and later windows must close before then.
            self.host.let_time_pass(row.receipt)

    def _finish_row(self, side: _Side, row: _Row) -> None:
        is_kept = side.name in self.settings.unmatched_sides
        if is_kept and not row.matched:
            self._emit(side, row, _NO_MATCH)
        self.host.release(row.receipt, filtered=not (is_kept or row.matched))

    def _emit(self, side: _Side, row: _Row, match: _Row) -> None:
        host = self.host
        left, right = (row, match) if side.name == "left" else (match, row)
        # The items are copied, since a row can be in many pairs and a later node may change one.
        pair = host.copy(left.item, again=left.matched), host.copy(right.item, again=right.matched)
        is_later = match is _NO_MATCH or row.position >= match.position
        receipt = host.receipt_for("pair", (left.receipt, right.receipt))
        self._send(pair, receipt, row if is_later else match)

    def _send(self, pair: tuple[Any, Any], receipt: Receipt, later: _Row) -> None:
        self.host.emit(pair, receipt)


class _TimeJoin(_Join):
    """A join with `within`. It keeps each key's rows sorted by time, and drops them as they expire."""

    time: EventTime
    _limit_advice = "shorten within=, or give idle_timeout= if one side can fall silent"

    def __init__(self, settings: JoinSettings, host: Host) -> None:
        super().__init__(settings, host)
        self.time = EventTime(
            settings.time_options,
            self._expire,
            date=host.date,
            max_values=host.max_state_items,
            keys_span_partitions=True,
        )
        self._within = microseconds(settings.within or 0)
        self._lateness = microseconds(settings.allowed_lateness or 0)

    def probes(self, port: Port) -> Sequence[Callable[..., Any]]:
        later = (self.settings.timestamps[str(port.side)], self.settings.time_options.watermark_by)
        return [*super().probes(port), *(each for each in later if each is not None)]

    def place(self, port: Port, answers: Sequence[Any]) -> tuple[Timeline, int, Hashable, bool]:
        time, key = self.time, answers[0]
        hash(key)  # This raises for an unhashable key, while the policy still applies.
        if is_missing := _is_missing(key):
            # The row waits for the watermark like any other, so that outputs stay in order of time.
            # Rows with no key can have any value of `watermark_by`, so each value gets its own list.
            key = (None, *answers[2:])
        position = time.position(answers[1])
        timeline = time.only if len(answers) == 2 else time.timeline(key, answers[2])
        if position + self._lateness < timeline.time:
            raise LateItemError(
                f"An item from {answers[1]} reached {self.host.node_id!r} when its watermark was at "
                f"{time.moment(timeline.time)}, so its matches may be gone. Raise allowed_lateness=, "
                "or add a rule that dead-letters LateItemError."
            )
        return timeline, position, key, is_missing

    def on_item(self, port: Port, item: Any, receipt: Receipt, place: Any) -> None:
        timeline, position, key, is_missing = place
        own, other = self._sides[port.side]
        row = _Row(item, receipt, position)
        matches = () if is_missing else other.rows.get(key, ())
        if matches:
            low = bisect.bisect_left(matches, position - self._within, key=_POSITION)
            high = bisect.bisect_right(matches, position + self._within, low, key=_POSITION)
            matches = matches[low:high]
        if self._pair(own, other, row, matches):
            self._hold(timeline, own, key, row)
        elif row.early:
            self._schedule(timeline, own, key, row)
        else:
            self.time.keep(timeline)

    def snapshot(self) -> dict[str, Any] | None:
        rows = [
            [timeline.value, side.name, key, row.item, row.position, row.matched]
            for timeline in self.time.timelines()
            for _, _, (side, key, row) in sorted(timeline.agenda)
            if side.rows
        ]
        time = self.time.snapshot()
        return time and {"rows": rows, "time": time}

    def restore(self, state: dict[str, Any]) -> None:
        self.time.restore(state["time"])
        for index, (value, name, key, item, position, matched) in enumerate(state["rows"]):
            row = _Row(item, self.host.receipt_for_restored((name, index)), position, matched)
            self._hold(self.time.restored(value), self._sides[name][0], key, row)

    def _hold(self, timeline: Timeline, side: _Side, key: Hashable, row: _Row) -> None:
        if (rows := side.rows.get(key)) is None:
            side.rows[key] = [row]
        else:
            bisect.insort_right(rows, row, key=_POSITION)
        self.size += 1
        self._schedule(timeline, side, key, row)

    def _send(self, pair: tuple[Any, Any], receipt: Receipt, later: _Row) -> None:
        # Pairs with earlier times can still follow, until this pair's later row has expired.
        if (advance_watermarks := self.host.emit_early(pair, receipt)) is not None:
            later.early = later.early or []
            later.early.append(advance_watermarks)

    def _schedule(self, timeline: Timeline, side: _Side, key: Hashable, row: _Row) -> None:
        self.time.claim(key, timeline)
        due = row.position + self._within + self._lateness + 1
        self.time.schedule(timeline, due, (side, key, row))

    def _expire(self, timeline: Timeline, held: tuple[_Side, Hashable, _Row]) -> None:
        side, key, row = held
        self.time.unclaim(key)
        if rows := side.rows.get(key):  # The other side's end may have removed it already.
            del rows[0]
            if not rows:
                del side.rows[key]
            self.size -= 1
            self._finish_row(side, row)
        for advance_watermarks in row.early or ():
            advance_watermarks()
