"""How far one partition has been read, finished and committed.

Offsets have gaps, so nothing here counts by subtracting them. The loop and the client's thread share
these objects without a lock: each attribute has one writer.
"""

from __future__ import annotations

from collections import deque
from typing import NamedTuple, TypeAlias

Key: TypeAlias = tuple[str, int]
Offsets: TypeAlias = dict[Key, int]


class Mark(NamedTuple):
    """The first `count` messages that were given have settled, and `offset` follows them."""

    count: int  # type: ignore[assignment]
    offset: int


class Partition:
    """One assignment of a partition. If it is revoked and comes back, that is a new object."""

    def __init__(self, key: Key, end: int | None, committed_offset: int = 0) -> None:
        self.key = key
        self.end = end
        """With `until_end`: the first offset not to read."""

        # The loop writes these.
        self.given = 0
        self.position = -1
        """The offset after the last message that was given, or after the gap that follows it."""
        self.unsettled: set[int] = set()
        self.has_ended = False
        self.is_caught_up = False
        self._settled = (0, -1)
        self._from_first_unsettled: deque[int] = deque()

        # The thread writes these.
        self.committed = 0
        """How many of the messages that were given."""
        self.committed_offset = committed_offset
        self.high = -1
        """The end of the log, when the client last heard of it."""
        self.is_revoked = False

    @property
    def settled(self) -> Mark:
        return Mark(*self._settled)

    @property
    def has_backlog(self) -> bool:
        return not self.is_caught_up or self.high > self.position

    def give(self, offset: int) -> None:
        self.given += 1
        self.position = offset + 1
        self.is_caught_up = False
        self.unsettled.add(offset)
        self._from_first_unsettled.append(offset)

    def pass_gap(self, offset: int) -> None:
        """Move on to `offset`, over what is no message, such as a transaction's marker.

        Otherwise, once retention has removed the marker, it would look like a lost message.
        """
        self.position = max(self.position, offset)
        if not self._from_first_unsettled:
            self._settled = (self.given, self.position)

    def settle(self, offset: int) -> None:
        unsettled, waiting = self.unsettled, self._from_first_unsettled
        unsettled.discard(offset)
        if waiting and waiting[0] == offset:
            waiting.popleft()
            while waiting and waiting[0] not in unsettled:
                waiting.popleft()
            self._settled = (self.given - len(waiting), waiting[0] if waiting else self.position)
