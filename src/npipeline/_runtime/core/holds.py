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

# Of so many items of a lane, either one arrived, or the lane gives the node nothing that could be late.
_ITEMS_BEFORE_A_GUESS = 64
_numbers = itertools.count()


class Destination(Protocol):
    """The node that stamps are for."""

    on_path: Container[str]
    """The ids of the nodes at which an item is on its way there."""
    is_by_value: bool
    """Whether each value of `watermark_by` has its own timeline there."""

    def note_clear(self, partition: Partition) -> None:
        """Nothing holds the lane's oldest stamp."""


class Partition:
    """The items of one source or partition, which are taken to be in the order of their times."""

    __slots__ = (
        *("_earliest_unsure", "_unsure_items"),
        *("active_at", "has_ended", "is_idle", "key", "holds"),
    )

    def __init__(self, key: Hashable, now: float) -> None:
        self.key = key
        self.holds: deque[Hold] = deque()
        self.active_at = now
        self.has_ended = self.is_idle = False
        self._earliest_unsure: int | None = None
        self._unsure_items = 0

    def guess(self, position: int, items: int) -> int | None:
        """`position` came of a mixed batch, in which all of the lane's `items` may have been dropped.

        Returns the earliest such position once enough items have gone that way, and None till then.
        """
        earliest = self._earliest_unsure
        self._earliest_unsure = position if earliest is None else min(position, earliest)
        self._unsure_items += items
        if self._unsure_items < _ITEMS_BEFORE_A_GUESS:
            return None
        earliest, self._earliest_unsure, self._unsure_items = self._earliest_unsure, None, 0
        return earliest


class Hold:
    """One item's place in its lane. It is outstanding while any ticket holds it."""

    __slots__ = ("counts", "destination", "holders", "number", "partition", "times")

    def __init__(
        self, destination: Destination, partition: Partition | None, holder: object
    ) -> None:
        self.destination = destination
        self.partition = partition
        self.number = next(_numbers)
        self.holders: set[Any] = {holder}
        self.times: dict[Any, int] = {}
        """The latest time that has arrived with it, for each timeline."""
        self.counts = True
        """False for an output that is ahead of its turn. Its times then wait for `count_from_now`."""

    def count_from_now(self) -> None:
        """Its times count once all that has been stamped so far has arrived."""
        assert self.partition is not None
        echo = Hold(self.destination, self.partition, self)
        echo.times = self.times
        self.partition.holds.append(echo)
        echo.drop(self)

    def note(self, timeline: object, position: int, arrivals: int = 1) -> None:
        """Outputs made from its item have arrived. Only a bundle needs to know how many."""
        if position >= self.times.get(timeline, position):
            self.times[timeline] = position

    def drop(self, holder: object) -> None:
        self.holders.discard(holder)
        partition = self.partition
        if (
            not self.holders
            and partition is not None
            and partition.holds
            and partition.holds[0] is self
        ):
            self.destination.note_clear(partition)

    def drop_stranded(self) -> None:
        """Let go of the tickets that were bound for a node which has stopped reading."""
        for holder in tuple(self.holders):
            if isinstance(holder, Hold):
                holder.drop_stranded()
            elif getattr(holder, "channel", None) is not None and holder.channel.abandoned:
                self.drop(holder)


class CombinedHold(Hold):
    """The stamp of a batch or a pair, which stands for those of its members.

    Its lane is None if theirs differ. Nobody then knows which lane an output came from, so a lane
    gets a timeline's earliest time, and only if an output on that timeline must have come from it.
    """

    __slots__ = ("_arrivals", "_is_batch", "_members")

    def __init__(self, members: list[Hold], holder: object, *, is_batch: bool) -> None:
        partitions = {member.partition for member in members}
        super().__init__(
            members[0].destination, partitions.pop() if len(partitions) == 1 else None, holder
        )
        self.number = max(member.number for member in members)
        self._members = members
        self._is_batch = is_batch
        self._arrivals: dict[Any, int] = {}
        """How many outputs have arrived on each timeline."""
        for member in members:
            member.holders.add(self)

    def note(self, timeline: object, position: int, arrivals: int = 1) -> None:
        choose = min if self.partition is None else max
        self.times[timeline] = choose(position, self.times.get(timeline, position))
        self._arrivals[timeline] = self._arrivals.get(timeline, 0) + arrivals

    def drop(self, holder: object) -> None:
        self.holders.discard(holder)
        if self.holders:
            return
        members, self._members = self._members, []
        shares: dict[object, list[Hold]] = {}
        for member in members if self.times else ():
            shares.setdefault(member.partition or member, []).append(member)
        outputs_and_losses = max(len(members), sum(self._arrivals.values()))
        for share in shares.values():
            self._pass_times_to(share, from_others=outputs_and_losses - len(share))
        for member in members:
            member.drop(self)

    def _pass_times_to(self, share: list[Hold], from_others: int) -> None:
        """`share` is one lane's members. The other lanes explain at most `from_others` outputs."""
        last = max(share, key=lambda member: member.number)
        may_guess = not self.destination.is_by_value  # or the lane may reach the value only later
        for timeline, position in self.times.items():
            arrivals = self._arrivals[timeline]
            sure = max(0, arrivals - from_others) if self._is_batch else arrivals
            if sure or self.partition is not None or last.partition is None:
                last.note(timeline, position, sure)
            elif may_guess and (guess := last.partition.guess(position, len(share))) is not None:
                last.note(timeline, guess, 0)


def combined(holds: Iterable[Hold], holder: object, *, is_batch: bool) -> tuple[Hold, ...]:
    """One stamp for each destination, so that what is made of a batch costs no more than one item."""
    by_destination: dict[Destination, list[Hold]] = {}
    for hold in holds:
        by_destination.setdefault(hold.destination, []).append(hold)
    return tuple(CombinedHold(each, holder, is_batch=is_batch) for each in by_destination.values())
