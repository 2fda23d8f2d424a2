"""Pauses a source that has run far ahead of a node's watermark, so that its items do not pile up.

A pause never hangs a run: if the watermark stands still for a while, the source may go twice as far.
"""

from __future__ import annotations

import math
from collections import deque

from npipeline._operators.event_time import EventTime
from npipeline._runtime.timing.feeds import Feed

_MOST_AHEAD = 10_000
_PATIENCE_SECONDS = 1.0


class Leash:
    """On the sources behind one origin of a node."""

    def __init__(self, origin: str, sources: list[Feed], max_state_items: int) -> None:
        self.deadline = math.inf
        self._origin = origin
        self._sources = sources
        self._length = max(1, min(_MOST_AHEAD, max_state_items // 4))
        self._stretch = 1
        self._passed = 0
        """How many items the sources had given when they were last not ahead."""
        self._samples: deque[tuple[float, int]] = deque()
        """Since then: the origin's time, and that count."""
        self._watermark = -math.inf

    def adjust(self, time: EventTime, held: float, now: float) -> None:
        """`held` is how much the node holds. While that is little, running ahead does no harm."""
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
            self.let_go()
        elif has_moved or not now < self.deadline < math.inf:
            self.deadline = now + _PATIENCE_SECONDS * self._stretch
            for feed in self._sources:
                feed.hold(self)

    def let_go(self) -> None:
        self.deadline = math.inf
        for feed in self._sources:
            feed.let_go(self)
