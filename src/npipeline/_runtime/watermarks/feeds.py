"""A *feed* is a source, join or aggregate, seen as the input of a later node that has a watermark.

`Throttle` pauses a source that has run far ahead of such a node's watermark, so that its items do not pile
up. A pause never hangs a run: if the watermark stands still for a while, the source may go twice as far.
"""

from __future__ import annotations

import asyncio
import math
from collections import deque
from collections.abc import Awaitable, Callable, Hashable
from typing import Any, Protocol, TypeVar

from npipeline._graph.nodes import FailedItem
from npipeline._graph.specs import NodeSpec
from npipeline._operators.event_time import EventTime
from npipeline._runtime.core.activity import resting
from npipeline._runtime.core.tickets import Ticket
from npipeline._runtime.watermarks.paths import has_partitions

T = TypeVar("T")
_Emit = Callable[[Any], Awaitable[None] | None]


class Follower(Protocol):
    """A node after a feed. It is told of each item before that item goes on."""

    def add_hold(self, feed: Feed, partition: Hashable, ticket: Ticket) -> None: ...

    def note_change(self) -> None:
        """This is called when the feed has ended, has failed or was stopped."""


class Feed:
    """Tells its followers about each item that one node gives, and when that node is idle or ends."""

    def __init__(self, spec: NodeSpec, now: Callable[[], float]) -> None:
        self.id = spec.id
        self.followers: list[Follower] = []
        self.has_ended = False
        """Whether the data has really ended. A stop does not count."""
        self.partitioned: Any = spec.code.instance if spec.code and has_partitions(spec) else None
        self.quiet_since: Callable[[], float | None] = lambda: self._waiting_since
        """This returns the time since which the feed has been waiting for an item, or None."""
        self.can_be_paused = False
        self.given = 0
        self._now = now
        self._waiting_since: float | None = None
        self._paused_by: set[object] = set()
        self._may_go = asyncio.Event()
        self._may_go.set()

    def add_hold(self, ticket: Ticket, item: Any = None) -> None:
        """Tell the followers of the feed's next item, so that each can hold its watermark back for it."""
        if type(item) is FailedItem or not self.followers:
            return
        partition = None if self.partitioned is None else self.partitioned.partition_of(item)
        for follower in self.followers:
            follower.add_hold(self, partition, ticket)

    async def reading(self, read: Awaitable[T]) -> T:
        self._waiting_since = self._now()
        try:
            return await read
        except BaseException:
            self._note_change()  # a source that is down is not idle: its items are piling up
            raise
        finally:
            self._waiting_since = None

    def end(self, *, cut_short: bool) -> None:
        self.has_ended, self._waiting_since = not cut_short, None
        self._note_change()

    def gated(self, emit: _Emit) -> _Emit:
        """Wrap the source's `emit`, so that it counts the items, and waits while the source is paused."""

        def gated_emit(entry: Any) -> Awaitable[None] | None:
            self.given += 1
            pause = emit(entry)
            return self._wait(pause) if self._paused_by else pause

        return gated_emit if self.can_be_paused else emit

    def pause(self, holder: object) -> None:
        if self.can_be_paused:
            self._paused_by.add(holder)
            self._may_go.clear()

    def resume(self, holder: object) -> None:
        self._paused_by.discard(holder)
        if not self._paused_by:
            self._may_go.set()

    def free(self) -> None:
        """End this pause and prevent later ones, so that the source can notice a stop."""
        self.can_be_paused = False
        self._paused_by.clear()
        self._may_go.set()

    def _note_change(self) -> None:
        for follower in self.followers:
            follower.note_change()

    async def _wait(self, pause: Awaitable[None] | None) -> None:
        if pause is not None:
            await pause
        await resting(self._may_go.wait(), is_timed=True)


_MOST_AHEAD = 10_000
_PATIENCE_SECONDS = 1.0


class Throttle:
    """Pauses the sources behind one input of a node, while they are too far ahead of its watermark."""

    def __init__(self, origin: str, sources: list[Feed], max_state_items: int) -> None:
        self.deadline = math.inf
        self._origin = origin
        self._sources = sources
        self._length = max(1, min(_MOST_AHEAD, max_state_items // 4))
        self._stretch = 1
        self._passed = 0
        """How many items the sources had given when they were last not ahead of the watermark."""
        self._samples: deque[tuple[float, int]] = deque()
        """This holds later samples. Each is the input's event time, and the number of items given by then."""
        self._watermark = -math.inf

    def adjust(self, time: EventTime, held: float, now: float) -> None:
        """Pause or resume the sources. They may run ahead while the node's state, `held`, is small."""
        samples, watermark = self._samples, time.only.time
        given, own = sum(feed.given for feed in self._sources), time.time_of(self._origin)
        if samples and samples[-1][0] == own:
            samples.pop()
        samples.append((own, given))
        while samples and samples[0][0] <= watermark:
            self._passed = samples.popleft()[1]
        ahead = min(given - self._passed, held)
        has_moved, self._watermark = watermark > self._watermark, watermark
        if ahead <= self._length:
            self._stretch = 1
        elif now >= self.deadline and not has_moved:
            self._stretch *= 2
        if ahead <= self._length * self._stretch:
            self.resume()
        elif has_moved or not now < self.deadline < math.inf:
            self.deadline = now + _PATIENCE_SECONDS * self._stretch
            for feed in self._sources:
                feed.pause(self)

    def resume(self) -> None:
        self.deadline = math.inf
        for feed in self._sources:
            feed.resume(self)
