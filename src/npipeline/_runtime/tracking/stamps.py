"""Tells a join or aggregate which items are still on their way to it.

An item gets a stamp where it enters the way, and every ticket made from it holds that stamp until
it has arrived, been dropped or turned off. A lane's stamps count in the order of their issue, so a
timestamp counts only once nothing that was read before it can still come.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Container, Hashable, Iterable
from typing import Any, Protocol


class Destination(Protocol):
    """The node that stamps are for."""

    way: Container[str]
    """The ids of the nodes at which an item is on its way there."""

    def note_clear(self, lane: Lane) -> None:
        """Nothing holds the lane's oldest stamp."""


class Lane:
    """The items of one source or partition, which are taken to be in the order of their times."""

    __slots__ = ("active_at", "has_ended", "is_idle", "key", "stamps")

    def __init__(self, key: Hashable, now: float) -> None:
        self.key = key
        self.stamps: deque[Stamp] = deque()
        self.active_at = now
        self.has_ended = self.is_idle = False


class Stamp:
    __slots__ = ("counts", "destination", "holders", "lane", "times")

    def __init__(self, destination: Destination, lane: Lane | None, holder: object) -> None:
        self.destination = destination
        self.lane = lane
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
    """A batch's stamp, which stands for those of its elements. Its lane is None if theirs differ."""

    __slots__ = ("_members",)

    def __init__(self, members: list[Stamp], holder: object) -> None:
        lanes = {member.lane for member in members}
        super().__init__(members[0].destination, lanes.pop() if len(lanes) == 1 else None, holder)
        self._members = members
        for member in members:
            member.holders.add(self)

    def note(self, timeline: object, position: int) -> None:
        # Nobody knows which lane an output of a mixed batch came from, so each gets the earliest.
        choose = min if self.lane is None else max
        self.times[timeline] = choose(position, self.times.get(timeline, position))

    def drop(self, holder: object) -> None:
        self.holders.discard(holder)
        if self.holders:
            return
        members, self._members = self._members, []
        for member in {member.lane or member: member for member in members}.values():
            for timeline, position in self.times.items():
                member.note(timeline, position)
        for member in members:
            member.drop(self)


def bundled(stamps: Iterable[Stamp], holder: object) -> tuple[Stamp, ...]:
    """One stamp for each destination, so that what is made of a batch costs no more than one item."""
    by_destination: dict[Destination, list[Stamp]] = {}
    for stamp in stamps:
        by_destination.setdefault(stamp.destination, []).append(stamp)
    return tuple(Bundle(members, holder) for members in by_destination.values())
