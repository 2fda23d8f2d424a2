"""What a run is doing, as far as time needs to know."""

from __future__ import annotations

import sys
import time
from collections import Counter
from collections.abc import Callable

from pytest_npipeline._current import current_test


def real_seconds() -> float:
    """The monotonic clock, even while freezegun has replaced it."""
    freezegun = sys.modules.get("freezegun.api")
    seconds: float = getattr(freezegun, "real_monotonic", time.monotonic)()
    return seconds


class Activity:
    """`progress` grows whenever an item moves, or a node opens or closes."""

    def __init__(self) -> None:
        self.progress = 0
        self.pending_calls = 0
        self.on_busy_changed: Callable[[bool], None] | None = None
        self._pending: Counter[str] = Counter()

    def call_began(self, node_id: str) -> None:
        self._pending[node_id] += 1
        self.pending_calls += 1
        if self.pending_calls == 1 and self.on_busy_changed:
            self.on_busy_changed(True)

    def call_ended(self, node_id: str) -> None:
        self._pending[node_id] -= 1
        self.pending_calls -= 1
        if self.pending_calls == 0 and self.on_busy_changed:
            self.on_busy_changed(False)

    def busy_nodes(self) -> tuple[str, ...]:
        return tuple(+self._pending)


class StallTimer:
    """Measures real time since the run last made progress."""

    def __init__(self, activity: Activity, timeout: float) -> None:
        self.timeout = timeout
        self._activity = activity
        self.reset()

    def reset(self) -> None:
        self._seen, self._since = self._activity.progress, real_seconds()

    def expired(self) -> bool:
        if self._activity.progress != self._seen:
            self.reset()
        if real_seconds() - self._since < self.timeout:
            return False
        test = current_test()
        return test is None or not test.is_debugged  # a stop at a breakpoint is no stall

    @property
    def reason(self) -> str:
        return (
            f"no item has moved for {self.timeout:g} real seconds. Look for an endless retry or "
            "wait; if the work is only slow, raise stall_timeout=."
        )
