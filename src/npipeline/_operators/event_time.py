"""Keeps the watermarks of an operator that keeps event time.

A position is a timestamp in whole microseconds, so that the bounds of windows are exact. The driver
reports which partitions are active, and how far each has come. A source without partitions counts
as one. A watermark follows the slowest active partition, and never goes back. The operator
schedules entries, such as a window to close, for when a watermark reaches them.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

from npipeline._clock import Duration, to_seconds
from npipeline._errors import CheckpointError, ConfigurationError, EarlyItemError, StateLimitError

NEVER = -math.inf
_PER_SECOND = 1_000_000
_MICROSECOND = timedelta(microseconds=1)
_EPOCH = datetime(1970, 1, 1)
_UTC_EPOCH = _EPOCH.replace(tzinfo=UTC)

PartitionKey = Any
"""A pair of a source's id and one of its partitions, or None if it has no partitions."""


def microseconds(seconds: float) -> int:
    return round(seconds * _PER_SECOND)


def finite_seconds(duration: Duration | None, name: str, *, positive: bool = False) -> float | None:
    seconds = None if duration is None else to_seconds(duration, name, positive=positive)
    if seconds == math.inf:
        raise ConfigurationError(f"{name} must be finite. For no limit, leave it out.")
    return seconds


class TimeSettings:
    """The options of every operator that keeps event time. Durations are stored as seconds."""

    def __init__(
        self, watermark_by: Any, idle_timeout: Duration | None, max_ahead: Duration | None
    ) -> None:
        self.watermark_by = watermark_by
        self.idle_timeout = finite_seconds(idle_timeout, "idle_timeout", positive=True)
        self.max_ahead = finite_seconds(max_ahead, "max_ahead")

    def given(self) -> list[str]:
        """Return the names of the options that the user set."""
        return [name for name, value in vars(self).items() if value is not None]


class Timeline:
    """A watermark and its scheduled entries. A node has one, or one for each `watermark_by` value."""

    __slots__ = ("agenda", "forgotten", "idle_from", "latest", "marks", "time", "value", "windows")

    def __init__(self, value: Hashable) -> None:
        self.value = value
        self.time: float = NEVER
        self.latest: float = NEVER
        """The latest position that has arrived. It is updated only if there is an idle timeout."""
        self.idle_from: float = NEVER
        self.marks: dict[PartitionKey, int] = {}
        """The position that each partition has reached."""
        self.agenda: list[tuple[int, int, Any]] = []
        """The scheduled entries, as a heap of `(due position, serial number, entry)`."""
        self.windows: dict[int, Any] = {}
        """The open tumbling or sliding windows of an aggregate, by their start."""
        self.forgotten: float = NEVER
        """The latest end of any closed session that an aggregate no longer remembers."""


class EventTime:
    def __init__(
        self,
        settings: TimeSettings,
        on_due: Callable[[Timeline, Any], None],
        *,
        date: Callable[[], datetime],
        max_values: int,
        keys_span_partitions: bool = False,
    ) -> None:
        """`on_due` is called with each scheduled entry when its watermark reaches it, earliest first."""
        self.idle_timeout = settings.idle_timeout
        self.only = Timeline(None)
        """The timeline of a node without `watermark_by`."""
        self.is_by_value = settings.watermark_by is not None
        self._timelines: dict[Hashable, Timeline] = {} if self.is_by_value else {None: self.only}
        self._owners: dict[Hashable, list[Any]] = {}
        """With `watermark_by`, this maps each key to its timeline and its number of open claims."""
        self._max_ahead = settings.max_ahead
        self._on_due = on_due
        self._date = date
        self._max_values = max_values
        self._ignores_unseen_partitions = self.is_by_value and not keys_span_partitions
        self._active: Sequence[PartitionKey] = ()
        self._serial = itertools.count()
        self._first_timestamp: Any = None
        """The first timestamp that arrived. The bounds in results get its type and time zone."""
        self._is_naive: bool | None = None
        self._horizon: float = math.inf if settings.max_ahead is None else NEVER
        self._next_due: list[tuple[float, int, Timeline]] = []
        """While the input is idle, a heap of how long after going idle each timeline has an entry due."""

    def position(self, timestamp: Any) -> int:
        """Convert a timestamp. Raise an error if it is unlike the earlier ones, or too far ahead."""
        is_naive = False
        if type(timestamp) is int:
            position = timestamp * _PER_SECOND
        elif isinstance(timestamp, datetime):
            is_naive = timestamp.tzinfo is None
            position = (timestamp - (_EPOCH if is_naive else _UTC_EPOCH)) // _MICROSECOND
        elif not isinstance(timestamp, float | int) or isinstance(timestamp, bool):
            raise TypeError(
                f"An item's timestamp must be a datetime or seconds, not {timestamp!r}."
            )
        elif math.isfinite(timestamp):
            position = round(timestamp * _PER_SECOND)
        else:
            raise ValueError(f"An item's timestamp must be finite, not {timestamp!r}.")
        if is_naive is not self._is_naive or position > self._horizon:
            self._check_timestamp(timestamp, position, is_naive)
        return position

    def moment(self, position: float) -> Any:
        """Convert a position back to a datetime or to seconds, whichever the timestamps are."""
        example = self._first_timestamp
        if not isinstance(example, datetime):
            return position / _PER_SECOND if position % _PER_SECOND else position // _PER_SECOND
        try:
            if example.tzinfo is None:
                return _EPOCH + position * _MICROSECOND
            return (_UTC_EPOCH + position * _MICROSECOND).astimezone(example.tzinfo)
        except OverflowError:
            return (datetime.max if position > 0 else datetime.min).replace(tzinfo=example.tzinfo)

    def timeline(self, key: Hashable, value: Hashable) -> Timeline:
        """Return the timeline of a `watermark_by` value. Raise if the key already uses another one."""
        timeline, owner = self._timelines.get(value), self._owners.get(key)
        if owner is not None and owner[0] is not timeline:
            raise ValueError(
                f"watermark_by= gave {value!r} for an item of the key {key!r}, and "
                f"{owner[0].value!r} for an earlier one. It must be the same for all items of a "
                "key: make its value part of the key."
            )
        return timeline or Timeline(value)

    def claim(self, key: Hashable, timeline: Timeline) -> None:
        """Record that the operator holds one more group or row of this key, on this timeline."""
        if not self.is_by_value:
            return
        self._owners.setdefault(key, [timeline, 0])[1] += 1
        self.keep(timeline)

    def unclaim(self, key: Hashable) -> None:
        if self.is_by_value:
            owner = self._owners[key]
            owner[1] -= 1
            if not owner[1]:
                del self._owners[key]

    def keep(self, timeline: Timeline) -> None:
        """Never forget this timeline, or a late item could open a closed window again."""
        self._timelines[timeline.value] = timeline
        if len(self._timelines) > self._max_values:
            raise StateLimitError(
                f"watermark_by= has given over {self._max_values:,} values, and each keeps its "
                "watermark for good. Raise max_state_items=, or use a coarser value."
            )

    def schedule(self, timeline: Timeline, due: int, entry: Any) -> None:
        heapq.heappush(timeline.agenda, (due, next(self._serial), entry))

    def timelines(self) -> Iterable[Timeline]:
        return self._timelines.values()

    def follow(self, active: Sequence[PartitionKey]) -> None:
        """Make the watermarks wait for these partitions, and no others, from now on."""
        if active != self._active:
            self._active = active
            for timeline in self._timelines.values():
                self._advance(timeline, self._slowest(timeline))

    def note(self, partition: PartitionKey, timeline: Timeline, position: int) -> None:
        """Record that a partition has reached `position`, and that no earlier item of it is in flight."""
        marks = timeline.marks
        before = marks.get(partition, NEVER)
        if position > before:
            marks[partition] = position
            if before <= timeline.time:  # Otherwise another partition is the slowest.
                active = self._active
                is_alone = len(active) == 1 and active[0] == partition
                self._advance(timeline, position if is_alone else self._slowest(timeline))

    def time_of(self, source: str) -> float:
        """Return the position of a source's slowest active partition, or `NEVER` if it has none."""
        marks = self.only.marks
        own = (marks.get(partition, NEVER) for partition in self._active if partition[0] == source)
        return min(own, default=NEVER)

    def begin_idleness(self) -> None:
        """Move each watermark to its latest item, because all partitions have become idle."""
        for timeline in self._timelines.values():
            self._advance(timeline, timeline.latest)
            timeline.idle_from = timeline.time
            self._schedule_while_idle(timeline)

    def seconds_until_due(self) -> float:
        """Return how long after the input went idle the next entry is due."""
        return self._next_due[0][0] / _PER_SECOND if self._next_due else math.inf

    def go_on(self, seconds: float) -> None:
        """Advance the watermarks with the clock, now that the input has been idle for `seconds`."""
        elapsed, next_due = microseconds(seconds), self._next_due
        while next_due and next_due[0][0] <= elapsed:
            timeline = heapq.heappop(next_due)[2]
            self._advance(timeline, timeline.idle_from + elapsed)
            self._schedule_while_idle(timeline)

    def end_idleness(self, seconds: float) -> None:
        self._next_due.clear()
        for timeline in self._timelines.values():
            self._advance(timeline, timeline.idle_from + microseconds(seconds))

    def snapshot(self) -> dict[str, Any] | None:
        if self._first_timestamp is None:
            return None
        timelines = [
            [
                each.value,
                [None if time == NEVER else time for time in _saved_times(each)],
                [[*partition, position] for partition, position in each.marks.items()],
            ]
            for each in self._timelines.values()
        ]
        return {
            "example": self._first_timestamp,
            "by_value": self.is_by_value,
            "timelines": timelines,
        }

    def restore(self, state: dict[str, Any]) -> None:
        if state["by_value"] != self.is_by_value:
            raise CheckpointError(
                f"Its state was saved {'with' if state['by_value'] else 'without'} watermark_by=. "
                "Change that back until the job has finished, or reset the job."
            )
        self._first_timestamp = example = state["example"]
        self._is_naive = isinstance(example, datetime) and example.tzinfo is None
        for value, times, marks in state["timelines"]:
            each = self._timelines.setdefault(value, Timeline(value))
            each.time, each.latest, each.forgotten = (NEVER if t is None else t for t in times)
            each.marks = {(source, part): position for source, part, position in marks}

    def restored(self, value: Hashable) -> Timeline:
        return self._timelines[value]

    def _check_timestamp(self, timestamp: Any, position: int, is_naive: bool) -> None:
        if self._first_timestamp is not None and is_naive is not self._is_naive:
            raise TypeError(
                f"The timestamps {self._first_timestamp!r} and {timestamp!r} cannot be compared: only one "
                "has a time zone. Give every datetime one."
            )
        if self._max_ahead is not None:
            date = self._date()
            since = (
                date.astimezone().replace(tzinfo=None) - _EPOCH if is_naive else date - _UTC_EPOCH
            )
            horizon = since // _MICROSECOND + microseconds(self._max_ahead)
            if position > horizon:
                raise EarlyItemError(
                    f"An item from {timestamp} is over max_ahead={self._max_ahead:g} s ahead of the "
                    f"clock, which says {date}. Raise max_ahead=, or add a rule that dead-letters "
                    "EarlyItemError."
                )
            self._horizon = horizon
        if self._first_timestamp is None:
            self._first_timestamp, self._is_naive = timestamp, is_naive

    def _slowest(self, timeline: Timeline) -> float:
        marks, partitions = timeline.marks, self._active
        if self._ignores_unseen_partitions:
            # A `watermark_by` value waits only for those partitions of a source that have given it.
            known = {partition[0] for partition in marks if partition[1] is not None}
            partitions = [
                partition
                for partition in partitions
                if partition in marks or partition[1] is None or partition[0] not in known
            ]
        slowest = math.inf if partitions else NEVER
        for (
            partition
        ) in partitions:  # A plain loop is faster than min(), and this can run for every item.
            if (mark := marks.get(partition, NEVER)) < slowest:
                slowest = mark
        return slowest

    def _advance(self, timeline: Timeline, time: float) -> None:
        if time > timeline.time:
            timeline.time, agenda = time, timeline.agenda
            while agenda and agenda[0][0] <= time:
                self._on_due(timeline, heapq.heappop(agenda)[2])

    def _schedule_while_idle(self, timeline: Timeline) -> None:
        if timeline.agenda and timeline.idle_from != NEVER:
            wait = timeline.agenda[0][0] - timeline.idle_from
            heapq.heappush(self._next_due, (wait, next(self._serial), timeline))


def _saved_times(timeline: Timeline) -> tuple[float, float, float]:
    latest = max(timeline.latest, max(timeline.marks.values(), default=NEVER))
    return timeline.time, latest, timeline.forgotten
