"""Tells a join or aggregate which items are still on their way to it.

An item gets a stamp where it enters the way, and every ticket made from it holds that stamp until
it has arrived, been dropped or turned off. A lane's stamps count in the order of their issue, so a
timestamp counts only once nothing that was read before it can still come.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Container, Hashable, Iterable
from typing import Any, Protocol

# If none of so many items of a lane arrives, it is taken to give the node none, and so to lose none.
_DOUBTS_BEFORE_TRUST = 64
_numbers = itertools.count()


class Destination(Protocol):
    """The node that stamps are for."""

    way: Container[str]
    """The ids of the nodes at which an item is on its way there."""

    def note_clear(self, lane: Lane) -> None:
        """Nothing holds the lane's oldest stamp."""


class Lane:
    """The items of one source or partition, which are taken to be in the order of their times."""

    __slots__ = ("_doubted", "_doubts", "active_at", "has_ended", "is_idle", "key", "stamps")

    def __init__(self, key: Hashable, now: float) -> None:
        self.key = key
        self.stamps: deque[Stamp] = deque()
        self.active_at = now
        self.has_ended = self.is_idle = False
        self._doubted: dict[Any, int] = {}
        self._doubts = 0

    def doubt(self, times: dict[Any, int], items: int) -> dict[Any, int]:
        """These times came of a batch with so many of its items, which may all have been dropped.

        Returns the times to go by: none, or the earliest of enough such batches.
        """
        for timeline, position in times.items():
            self._doubted[timeline] = min(position, self._doubted.get(timeline, position))
        self._doubts += items
        if self._doubts < _DOUBTS_BEFORE_TRUST:
            return {}
        times, self._doubted, self._doubts = self._doubted, {}, 0
        return times


class Stamp:
    __slots__ = ("arrivals", "counts", "destination", "holders", "lane", "number", "times")

    def __init__(self, destination: Destination, lane: Lane | None, holder: object) -> None:
        self.destination = destination
        self.lane = lane
        self.number = next(_numbers)
        self.arrivals = 0
        self.holders: set[Any] = {holder}
        self.times: dict[Any, int] = {}
        """The latest time that has arrived with it, for each timeline."""
        self.counts = True
        """False for an output that is ahead of its turn. Its times then wait for `count_from_now`."""

    def count_from_now(self) -> None:
        """Its times count once all that has been stamped so far has arrived."""
        assert self.lane is not None
        echo = Stamp(self.destination, self.lane, self)
        echo.times = self.times
        self.lane.stamps.append(echo)
        echo.drop(self)

    def note(self, timeline: object, position: int) -> None:
        if position >= self.times.get(timeline, position):
            self.times[timeline] = position

    def drop(self, holder: object) -> None:
        self.holders.discard(holder)
        lane = self.lane
        if not self.holders and lane is not None and lane.stamps and lane.stamps[0] is self:
            self.destination.note_clear(lane)

    def drop_stranded(self) -> None:
        """Let go of the tickets that were bound for a node which has stopped reading."""
        for holder in tuple(self.holders):
            if isinstance(holder, Stamp):
                holder.drop_stranded()
            elif getattr(holder, "channel", None) is not None and holder.channel.abandoned:
                self.drop(holder)


class Bundle(Stamp):
    """The stamp of a batch or a pair, which stands for those of its members.

    Its lane is None if theirs differ. Nobody then knows which lane an output came from, so each
    gets the earliest time, and only once an output is sure or likely to have come from it.
    """

    __slots__ = ("_is_batch", "_members")

    def __init__(self, members: list[Stamp], holder: object, *, is_batch: bool) -> None:
        lanes = {member.lane for member in members}
        super().__init__(members[0].destination, lanes.pop() if len(lanes) == 1 else None, holder)
        self.number = max(member.number for member in members)
        self._members = members
        self._is_batch = is_batch
        for member in members:
            member.holders.add(self)

    def note(self, timeline: object, position: int) -> None:
        choose = min if self.lane is None else max
        self.times[timeline] = choose(position, self.times.get(timeline, position))

    def drop(self, holder: object) -> None:
        self.holders.discard(holder)
        if self.holders:
            return
        members, self._members = self._members, []
        missing = max(0, len(members) - self.arrivals) if self._is_batch else 0
        shares: dict[object, list[Stamp]] = {}
        for member in members if self.times else ():
            shares.setdefault(member.lane or member, []).append(member)
        for share in shares.values():
            last = max(share, key=lambda member: member.number)
            sure = max(0, len(share) - missing) if self._is_batch else self.arrivals
            last.arrivals += sure
            times = self.times
            if not sure and self.lane is None and last.lane is not None:
                times = last.lane.doubt(times, len(share))
            for timeline, position in times.items():
                last.note(timeline, position)
        for member in members:
            member.drop(self)


def bundled(stamps: Iterable[Stamp], holder: object, *, is_batch: bool) -> tuple[Stamp, ...]:
    """One stamp for each destination, so that what is made of a batch costs no more than one item."""
    by_destination: dict[Destination, list[Stamp]] = {}
    for stamp in stamps:
        by_destination.setdefault(stamp.destination, []).append(stamp)
    return tuple(Bundle(each, holder, is_batch=is_batch) for each in by_destination.values())
