"""What a run is doing, as far as time needs to know: who waits for user code, and what has moved.

Every moment here is in real seconds.
"""

from __future__ import annotations

import asyncio
import sys
import time
import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from npipeline.extend import Work, current_work
from pytest_npipeline._current import current_test
from pytest_npipeline._time.endless import ItemLimit

LISTEN_SECONDS = 0.02
"""How long a socket or thread gets to answer, before a sleep beside it is skipped."""
OVERTAKING_SECONDS = 0.25
"""How long another call gets to finish, before the sleep of an item beside it is skipped."""
_LONGEST_IDLE_SECONDS = 5.0


def real_seconds() -> float:
    """The monotonic clock, even while freezegun has replaced it."""
    freezegun = sys.modules.get("freezegun.api")
    seconds: float = getattr(freezegun, "real_monotonic", time.monotonic)()
    return seconds


def _reading_source() -> str | None:
    """The source that the caller reads for, unless it is in a composite, which may have a timeout."""
    work = current_work()
    if work is None or work.purpose != "read" or "::" in work.node_id:
        return None
    return work.node_id


@dataclass(eq=False, slots=True)
class Wait:
    """Who began to wait, and when. `source` is set if the wait is part of that source's read."""

    task: asyncio.Task[Any] | None = field(default_factory=asyncio.current_task)
    source: str | None = field(default_factory=_reading_source)
    work: Work | None = field(default_factory=current_work)
    began: float = field(default_factory=real_seconds)
    sleeps: int = 0
    """For a call: how often it has slept beside real work, up to `last_sleep`."""
    last_sleep: Wait | None = None

    def is_part_of(self, call: Wait) -> bool:
        """Whether the call's own task waits here, or one that the call has started."""
        return self.task is call.task or (self.work is not None and self.work is call.work)


class Activity:
    """`progress` grows whenever an item moves, or a node opens or closes."""

    def __init__(self, items: ItemLimit) -> None:
        self.progress = 0
        self.items = items
        self.idle_after = _LONGEST_IDLE_SECONDS
        """A read that has lasted this long is taken to have nothing to give."""
        self.on_busy_changed: Callable[[bool], None] | None = None
        self._calls: defaultdict[str, list[Wait]] = defaultdict(list)
        self._call_count = 0
        self._callers: weakref.WeakSet[asyncio.Task[Any]] = weakref.WeakSet()

    def call_began(self, node_id: str) -> None:
        call = Wait()
        self._calls[node_id].append(call)
        if call.task is not None:
            self._callers.add(call.task)
        self._call_count += 1
        if self._call_count == 1 and self.on_busy_changed:
            self.on_busy_changed(True)

    def call_ended(self, node_id: str) -> None:
        calls, task = self._calls[node_id], asyncio.current_task()
        if not calls:
            return
        # A stream node's call is suspended by whichever of its tasks asks for the next item.
        calls.remove(next((call for call in calls if call.task is task), calls[0]))
        self._call_count -= 1
        if self._call_count == 0 and self.on_busy_changed:
            self.on_busy_changed(False)

    def calls(self) -> list[Wait]:
        """The calls of user code that are under way."""
        return [call for calls in self._calls.values() for call in calls if _is_live(call)]

    def busy_nodes(self) -> tuple[str, ...]:
        return tuple(node_id for node_id, calls in self._calls.items() if any(map(_is_live, calls)))

    def holds_up_an_item(self, sleep: Wait) -> bool:
        """True of a backoff or a slow call; not of a timer beside the work, such as `max_wait`."""
        if sleep.source is not None:
            return False
        return sleep.task in self._callers or any(map(sleep.is_part_of, self.calls()))


def _is_live(call: Wait) -> bool:
    return call.task is None or not call.task.done()


class StallTimer:
    """Measures real time since the run last made progress."""

    def __init__(self, activity: Activity, timeout: float) -> None:
        self.timeout = timeout
        self._activity = activity
        # A run whose source is idle must move on before it is called stuck.
        activity.idle_after = min(_LONGEST_IDLE_SECONDS, timeout / 2)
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
