"""Limits the number of attempts in a period."""

from __future__ import annotations

import threading
import weakref
from collections import deque
from typing import Any

from npipeline._clock import Clock, Duration, to_seconds
from npipeline._errors import require_count


class RateLimit:
    """Allows at most `n` attempts in any `per` seconds, over all the nodes and runs that share it.

    Pass it as a node's `rate_limit=`. Retries count as attempts, and time spent waiting for a turn
    does not count against the node's `timeout`. It is safe to share between threads, but not
    between processes: a pickled copy counts for itself.
    """

    def __init__(self, n: int, per: Duration = 1) -> None:
        require_count("The number given to RateLimit()", n)
        self.n = n
        self.per = to_seconds(per, "per", positive=True)
        self._lock = threading.Lock()
        # Times from one clock mean nothing on another, such as the next test's virtual clock.
        self._starts: weakref.WeakKeyDictionary[Clock, deque[float]] = weakref.WeakKeyDictionary()
        self._held_until: weakref.WeakKeyDictionary[Clock, float] = weakref.WeakKeyDictionary()

    def try_start(self, clock: Clock) -> float | None:
        """Count an attempt and return None if it may start now. Else return when to ask again."""
        with self._lock:
            starts = self._starts.setdefault(clock, deque())
            now = clock.monotonic()
            if self._held_until and now < self._held_until.get(clock, now):
                return self._held_until[clock]
            while starts and starts[0] + self.per <= now:
                starts.popleft()
            if len(starts) >= self.n:
                return starts[0] + self.per
            starts.append(now)
            return None

    def hold_back(self, clock: Clock, seconds: float) -> None:
        """Let no attempt start for `seconds` from now. This never shortens an earlier hold."""
        with self._lock:
            until = clock.monotonic() + seconds
            self._held_until[clock] = max(until, self._held_until.get(clock, until))

    def __reduce__(self) -> tuple[Any, ...]:
        return RateLimit, (self.n, self.per)

    def __deepcopy__(self, memo: object) -> RateLimit:
        return self

    def __repr__(self) -> str:
        return f"RateLimit({self.n}, per={self.per:g})"
