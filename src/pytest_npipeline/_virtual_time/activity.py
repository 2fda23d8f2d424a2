"""What a run is doing, as far as time needs to know: who waits for user code, and what has moved.

Every moment here is in real seconds.
"""

from __future__ import annotations

import asyncio
import sys
import time
import weakref
from collections.abc import Callable
from typing import Any, TypeAlias

from npipeline.extend import NodeWatcher, Work, current_work
from pytest_npipeline._current import current_test
from pytest_npipeline._virtual_time.endless import ItemLimit

LISTEN_SECONDS = 0.02
"""How long a socket or thread gets to answer, before a sleep beside it is skipped."""
OVERTAKING_SECONDS = 0.25
"""How long another call gets to finish, before the sleep of an item beside it is skipped."""
_LONGEST_IDLE_SECONDS = 5.0


def real_seconds() -> float:
    """The monotonic clock, even while freezegun has replaced it."""
    if "freezegun.api" not in sys.modules:
        return time.monotonic()
    seconds: float = getattr(sys.modules["freezegun.api"], "real_monotonic", time.monotonic)()
    return seconds


class Wait:
    """Who began to wait, and when. `task` is the caller's own."""

    __slots__ = ("began", "last_sleep", "sleeps", "task", "work")

    def __init__(self, task: asyncio.Task[Any] | None, work: Work | None) -> None:
        self.task = task
        self.work = work
        self.began = real_seconds()
        self.sleeps = 0
        """For a call: how often it has slept beside real work, up to `last_sleep`."""
        self.last_sleep: Wait | None = None

    @property
    def source(self) -> str | None:
        """The source whose read it is part of, unless in a composite, which may have a timeout."""
        work = self.work
        if work is None or work.purpose != "read" or "::" in work.node_id:
            return None
        return work.node_id

    def is_part_of(self, call: Wait) -> bool:
        """Whether the call's own task waits here, or one that the call has started."""
        return self.task is call.task or (self.work is not None and self.work is call.work)


_Call: TypeAlias = Wait | tuple[asyncio.Task[Any] | None, Work | None]
"""Most calls end before anyone looks. One becomes a `Wait`, which begins, when it is first seen."""


class Activity:
    """`progress` grows whenever an item moves, or a node opens or closes."""

    def __init__(self, items: ItemLimit) -> None:
        self.progress = 0
        self.items = items
        self.idle_after = _LONGEST_IDLE_SECONDS
        """A read that has lasted this long is taken to have nothing to give."""
        self.on_busy_changed: Callable[[bool], None] | None = None
        self._calls: dict[str, list[_Call]] = {}
        self._call_count = 0
        self._callers: set[weakref.ref[asyncio.Task[Any]]] = set()
        self._loop: asyncio.AbstractEventLoop | None = None

    def calls(self) -> list[Wait]:
        """The calls of user code that are under way."""
        return [call for calls in self._calls.values() for call in _seen(calls) if _is_live(call)]

    def busy_nodes(self) -> tuple[str, ...]:
        """Downstream first."""
        nodes = reversed(self._calls.items())
        return tuple(node_id for node_id, calls in nodes if any(map(_is_live, _seen(calls))))

    def holds_up_an_item(self, sleep: Wait) -> bool:
        """True of a backoff or a slow call; not of a timer beside the work, such as `max_wait`."""
        if sleep.source is not None:
            return False
        has_called = sleep.task is not None and weakref.ref(sleep.task) in self._callers
        return has_called or any(map(sleep.is_part_of, self.calls()))

    def _count_calls(self, change: int) -> None:
        was_busy = bool(self._call_count)
        self._call_count += change
        if was_busy != bool(self._call_count) and self.on_busy_changed:
            self.on_busy_changed(not was_busy)


class NodeActivity(NodeWatcher):
    """Tells the run's activity of one node's calls."""

    def __init__(self, activity: Activity, node_id: str) -> None:
        self._activity = activity
        self._calls = activity._calls.setdefault(node_id, [])
        self._last_caller: Callable[[], object] = _nobody
        if activity._loop is None:  # to look it up each time takes a system call in Python 3.11
            activity._loop = asyncio.get_running_loop()

    def call_began(self) -> None:
        activity = self._activity
        task = asyncio.current_task(activity._loop)
        self._calls.append((task, current_work()))
        if task is not self._last_caller() and task is not None:
            self._last_caller = caller = weakref.ref(task)
            activity._callers.add(caller)
        if activity.on_busy_changed:
            activity._count_calls(1)

    def call_ended(self) -> None:
        calls = self._calls
        if len(calls) == 1:
            calls.pop()
        elif calls:
            # A stream node's call is suspended by whichever of its tasks asks for the next item.
            task, waits = asyncio.current_task(self._activity._loop), _seen(calls)
            calls.remove(next((call for call in waits if call.task is task), waits[0]))
        else:
            return
        if self._activity.on_busy_changed:
            self._activity._count_calls(-1)


def _nobody() -> None:
    return None


def _seen(calls: list[_Call]) -> list[Wait]:
    calls[:] = waits = [call if isinstance(call, Wait) else Wait(*call) for call in calls]
    return waits


def _is_live(call: Wait) -> bool:
    return call.task is None or not call.task.done()


class StallTimer:
    """Measures real time since the run last made progress. Ask it at least once each `interval`.

    Any longer gap is time for which the whole process stood still, as in a garbage collection or
    on a busy machine. That is not the run's doing, and is left out.
    """

    def __init__(self, activity: Activity, timeout: float) -> None:
        self.timeout = timeout
        self.interval = min(timeout / 2, 1.0)
        self._activity = activity
        # A run whose source is idle must move on before it is called stuck.
        activity.idle_after = min(_LONGEST_IDLE_SECONDS, timeout / 2)
        self.reset()

    def reset(self) -> None:
        self._seen, self._asked_at, self._waited = self._activity.progress, real_seconds(), 0.0

    def expired(self) -> bool:
        if self._activity.progress != self._seen:
            self.reset()
            return False
        earlier, self._asked_at = self._asked_at, real_seconds()
        self._waited += min(self._asked_at - earlier, self.interval)
        if self._waited < self.timeout:
            return False
        test = current_test()
        return test is None or not test.is_debugged  # a stop at a breakpoint is no stall

    @property
    def reason(self) -> str:
        return (
            f"no item has moved for {self.timeout:g} real seconds. Look for an endless retry or "
            "wait; if the work is only slow, raise stall_timeout=."
        )
