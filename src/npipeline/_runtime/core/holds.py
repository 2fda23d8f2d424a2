"""Keeps the watermark of a join or aggregate from passing items that are still on their way to it.

An item gets a `Hold` when it leaves its source. Every ticket made from the item keeps that hold, until it
has arrived at the node, has been dropped, or has taken a branch that leads elsewhere. The holds of a
partition are counted in the order in which they were made. So an item's timestamp moves the watermark only
when nothing that was read before it can still arrive.

A node has one *timeline*, with its own watermark, or one for each value of `watermark_by`.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Container, Hashable, Iterable
from typing import Any, Protocol

# In a batch that mixes partitions, we cannot tell which one an output came from. After this many such
# items, we let the partition's watermark advance anyway.
_ITEMS_BEFORE_A_GUESS = 64
_numbers = itertools.count()


class Destination(Protocol):
    """The join or aggregate whose watermark a hold keeps back."""

    on_path: Container[str]
    """The ids of the nodes through which items reach the destination."""
    is_by_value: bool
    """Whether the destination has a timeline for each value of `watermark_by`."""

    def note_clear(self, partition: InputPartition) -> None:
        """This is called when the partition's oldest hold has been released."""


class InputPartition:
    """The items of one source, or of one of its partitions. They are assumed to be in time order."""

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
        """Note that `items` more items went into a mixed batch, which gave the time `position`.

        They may all have been dropped, so the time may belong to another partition. Return None until
        enough items have gone that way, and then the earliest of their times.
        """
        earliest = self._earliest_unsure
        self._earliest_unsure = position if earliest is None else min(position, earliest)
        self._unsure_items += items
        if self._unsure_items < _ITEMS_BEFORE_A_GUESS:
            return None
        earliest, self._earliest_unsure, self._unsure_items = self._earliest_unsure, None, 0
        return earliest


class Hold:
    """Keeps one item's place in its partition, for as long as any ticket is among its `holders`."""

    __slots__ = ("counts", "destination", "holders", "number", "partition", "times")

    def __init__(
        self, destination: Destination, partition: InputPartition | None, holder: object
    ) -> None:
        self.destination = destination
        self.partition = partition
        self.number = next(_numbers)
        self.holders: set[Any] = {holder}
        self.times: dict[Any, int] = {}
        """For each timeline, the latest time among the item's outputs that have arrived."""
        self.counts = True
        """This is False if the item was emitted early. Its times then count only after `count_from_now`."""

    def count_from_now(self) -> None:
        """Let this item's timestamps move the watermark, once all the items now in flight have arrived."""
        assert self.partition is not None
        echo = Hold(self.destination, self.partition, self)
        echo.times = self.times
        self.partition.holds.append(echo)
        echo.drop(self)

    def note(self, timeline: object, position: int, arrivals: int = 1) -> None:
        """Record that outputs of the item have arrived. Only a `CombinedHold` uses `arrivals`."""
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
        """Remove the holders that were sent to a node which has stopped reading."""
        for holder in tuple(self.holders):
            if isinstance(holder, Hold):
                holder.drop_stranded()
            elif getattr(holder, "channel", None) is not None and holder.channel.abandoned:
                self.drop(holder)


class CombinedHold(Hold):
    """Keeps the watermark from passing any item of a batch or a joined pair, by keeping each one's hold.

    Its partition is None if the members' partitions differ. We then cannot tell which partition an output
    came from. So a partition is given only a timeline's earliest time, and only if at least one output on
    that timeline must have come from it.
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
        """Give the timestamps to one partition's members. At most `from_others` outputs came from others."""
        last = max(share, key=lambda member: member.number)
        may_guess = not self.destination.is_by_value  # Otherwise it may get that value only later.
        for timeline, position in self.times.items():
            arrivals = self._arrivals[timeline]
            sure = max(0, arrivals - from_others) if self._is_batch else arrivals
            if sure or self.partition is not None or last.partition is None:
                last.note(timeline, position, sure)
            elif may_guess and (guess := last.partition.guess(position, len(share))) is not None:
                last.note(timeline, guess, 0)


def combined(holds: Iterable[Hold], holder: object, *, is_batch: bool) -> tuple[Hold, ...]:
    """Combine holds into one for each destination, so that a batch costs no more than one item."""
    by_destination: dict[Destination, list[Hold]] = {}
    for hold in holds:
        by_destination.setdefault(hold.destination, []).append(hold)
    return tuple(CombinedHold(each, holder, is_batch=is_batch) for each in by_destination.values())
