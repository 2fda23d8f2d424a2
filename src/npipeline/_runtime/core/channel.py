"""A channel is the bounded queue between two tasks. It carries items, and the end of each edge."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import Any

from npipeline._operators.base import Port
from npipeline._runtime.core.activity import TASK_STATE, resting

CAPACITY = 64


@dataclass(frozen=True, slots=True)
class End:
    """The last message on an edge. None is sent after an error, so a failure never looks like the end."""

    cut_short: bool
    """Whether a stop ended the edge, and not the end of the data."""


class Channel:
    """The queue for all the edges into one task. The entries of each edge stay in order.

    A writer puts its entry first and waits for room afterwards, so a cancelled write is never half done.
    With `by_port`, the reader gets `(port, entry)` and at last `(port, End)`, where the port names the
    edge. Otherwise it gets bare entries, and `ended` and `cut_short` sum up the ends.
    """

    def __init__(self, *, by_port: bool = False, in_child: bool = False) -> None:
        """Pass `in_child` inside a per-item composite, where a waiting task still counts as busy."""
        self.entries: deque[Any] = deque()
        self.by_port = by_port
        self.abandoned = False
        self.cut_short = False
        self.changed = asyncio.Event()
        self._in_child = in_child
        self._writers = 0
        self._waiting_writers: deque[asyncio.Future[None]] = deque()
        self._on_abandoned: list[Callable[[], None]] = []

    @property
    def ended(self) -> bool:
        return not self._writers and not self.entries

    def add_writer(self, on_abandoned: Callable[[], None]) -> None:
        self._writers += 1
        self._on_abandoned.append(on_abandoned)

    def end_writer(self, port: Port | None, end: End) -> None:
        if self.by_port:
            self.put((port, end))
        self._writers -= 1
        self.cut_short |= end.cut_short
        self.changed.set()

    def put(self, entry: Any) -> bool:
        """Add an entry, and return whether the writer must now await `room()`."""
        if self.abandoned:
            return False
        entries = self.entries
        if not entries:
            self.changed.set()
        entries.append(entry)
        return len(entries) >= CAPACITY

    async def room(self) -> None:
        """Wait until the channel is not full. Writers go on one at a time, in turn."""
        task_state = None if self._in_child else TASK_STATE.get()
        try:
            while len(self.entries) >= CAPACITY and not (task_state and task_state.may_overflow):
                turn = asyncio.get_running_loop().create_future()
                self._waiting_writers.append(turn)
                if task_state is not None:
                    task_state.room = turn
                await (turn if task_state is None else task_state.rest(turn))
        finally:
            if len(self.entries) < CAPACITY:
                self._wake_writer()

    async def ready(self) -> bool:
        """Wait until there is an entry to take and return True, or return False at the end."""
        while not self.entries:
            if not self._writers:
                return False
            await self.until_changed()
        return True

    def until_changed(self, *, is_timed: bool = False) -> Awaitable[object]:
        self.changed.clear()
        wait = self.changed.wait()
        return wait if self._in_child else resting(wait, is_timed=is_timed)

    def take(self) -> Any:
        entries = self.entries
        # Writers wake only when the channel is half empty, so that tasks switch once in many items.
        if len(entries) == CAPACITY // 2:
            self._wake_writer()
        return entries.popleft()

    def available(self) -> Iterator[Any]:
        while self.entries:
            yield self.take()

    def abandon(self) -> None:
        """Discard the entries, and tell the writers that the reader wants no more."""
        self.abandoned = True
        self.entries.clear()
        self._wake_writer()
        for notify in self._on_abandoned:
            notify()

    def _wake_writer(self) -> None:
        while self._waiting_writers:
            turn = self._waiting_writers.popleft()
            if not turn.done():
                turn.set_result(None)
                return
