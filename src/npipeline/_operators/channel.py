"""Bounded edges between the tasks of a flow."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

CAPACITY = 64


class Channel:
    """A writer puts first and waits for room after, so a cancelled write is never half done."""

    def __init__(self) -> None:
        self.entries: deque[Any] = deque()
        self.abandoned = False
        self.changed = asyncio.Event()
        self._has_room = asyncio.Event()
        self._writers = 0
        self._on_abandoned: list[Callable[[], None]] = []

    @property
    def ended(self) -> bool:
        return not self._writers and not self.entries

    def add_writer(self, on_abandoned: Callable[[], None]) -> None:
        self._writers += 1
        self._on_abandoned.append(on_abandoned)

    def end_writer(self) -> None:
        self._writers -= 1
        self.changed.set()

    def put(self, entry: Any) -> bool:
        """Returns whether the writer must now await `room()`."""
        if self.abandoned:
            return False
        entries = self.entries
        if not entries:
            self.changed.set()
        entries.append(entry)
        return len(entries) >= CAPACITY

    async def room(self) -> None:
        while len(self.entries) >= CAPACITY:
            self._has_room.clear()
            await self._has_room.wait()

    async def ready(self) -> bool:
        """Wait until there is an entry to take, or return False at the end."""
        while not self.entries:
            if not self._writers:
                return False
            self.changed.clear()
            await self.changed.wait()
        return True

    def take(self) -> Any:
        entries = self.entries
        # Waking the writers at half keeps task switches to one in many items.
        if len(entries) == CAPACITY // 2:
            self._has_room.set()
        return entries.popleft()

    def available(self) -> Iterator[Any]:
        while self.entries:
            yield self.take()

    def abandon(self) -> None:
        """The reader wants no more."""
        self.abandoned = True
        self.entries.clear()
        self._has_room.set()
        for notify in self._on_abandoned:
            notify()
