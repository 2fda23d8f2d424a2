"""Tracks which user code a run is waiting for, and whether the run is making progress.

Every time in this module is in real seconds.
"""

from __future__ import annotations

import asyncio
import sys
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from npipeline.extend import current_work, require_count
from pytest_npipeline._current import current_test
from pytest_npipeline._errors import PipelineHangError

LISTEN_SECONDS = 0.02
"""A socket or thread gets this long to answer before a concurrent sleep is skipped."""
OVERTAKING_SECONDS = 0.25
"""Another call gets this long to finish before the concurrent sleep of an item is skipped."""
_LONGEST_IDLE_SECONDS = 5.0


def real_seconds() -> float:
    """Return the real monotonic clock, even while freezegun has replaced it."""
    if "freezegun.api" not in sys.modules:
        return time.monotonic()
    seconds: float = getattr(sys.modules["freezegun.api"], "real_monotonic", time.monotonic)()
    return seconds


class Wait:
    """Records which task began to wait, for which work, and when."""

    def __init__(self, task: asyncio.Task[Any] | None) -> None:
        self.task = task
        self.work = current_work()
        self.began = real_seconds()
        self.sleeps = 0
        """For a call, the number of times that it has slept during real work, up to `last_sleep`."""
        self.last_sleep: Wait | None = None

    @property
    def source(self) -> str | None:
        """The source that this wait is reading.

        It is None inside a composite, which may have a timeout.
        """
        work = self.work
        if work is None or work.purpose != "read" or "::" in work.node_id:
            return None
        return work.node_id

    def is_part_of(self, call: Wait) -> bool:
        """Return whether the waiting task is the call's own, or one that the call has started."""
        return self.task is call.task or (self.work is not None and self.work is call.work)


class Activity:
    """Tracks a run's calls of user code.

    `progress` grows when an item moves, or a node opens or closes.
    """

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
        task = asyncio.current_task()
        self._calls[node_id].append(Wait(task))
        if task is not None:
            self._callers.add(task)
        self._call_count += 1
        if self._call_count == 1 and self.on_busy_changed:
            self.on_busy_changed(True)

    def call_ended(self, node_id: str) -> None:
        calls = self._calls[node_id]
        if not calls:
            return
        # A stream node's call is suspended by whichever of its tasks asks for the next item.
        task = asyncio.current_task() if len(calls) > 1 else None
        calls.remove(next((call for call in calls if call.task is task), calls[0]))
        self._call_count -= 1
        if self._call_count == 0 and self.on_busy_changed:
            self.on_busy_changed(False)

    def calls(self) -> list[Wait]:
        """Return the calls of user code that are under way."""
        return [call for calls in self._calls.values() for call in calls if _is_live(call)]

    def busy_nodes(self) -> tuple[str, ...]:
        return tuple(node_id for node_id, calls in self._calls.items() if any(map(_is_live, calls)))

    def holds_up_an_item(self, sleep: Wait) -> bool:
        """Return whether a sleep delays an item, as a backoff does.

        A timer such as `max_wait` does not.
        """
        if sleep.source is not None:
            return False
        return sleep.task in self._callers or any(map(sleep.is_part_of, self.calls()))


def _is_live(call: Wait) -> bool:
    return call.task is None or not call.task.done()


class StallTimer:
    """Measures the real time since the run last made progress. Ask it at least once each `interval`.

    A longer gap means that the whole process stood still, as in a garbage collection or on a busy
    machine. That is not the run's fault, so the extra time is left out.
    """

    def __init__(self, activity: Activity, timeout: float) -> None:
        self.timeout = timeout
        self.interval = min(timeout / 2, 1.0)
        self._activity = activity
        # A run whose source is idle must be able to skip ahead before it is declared stuck.
        activity.idle_after = min(_LONGEST_IDLE_SECONDS, timeout / 2)
        self.reset()

    def reset(self) -> None:
        self._seen, self._asked_at, self._waited = self._activity.progress, real_seconds(), 0.0

    def expired(self) -> bool:
        if self._activity.progress != self._seen:
            self.reset()
        earlier, self._asked_at = self._asked_at, real_seconds()
        self._waited += min(self._asked_at - earlier, self.interval)
        if self._waited < self.timeout:
            return False
        test = current_test()
        return test is None or not test.is_debugged  # A stop at a breakpoint is not a stall.

    @property
    def reason(self) -> str:
        return (
            f"no item has moved for {self.timeout:g} real seconds. Look for an endless retry or "
            "wait; if the work is only slow, raise stall_timeout=."
        )


def start_real_timer(seconds: float, callback: Callable[[], object]) -> threading.Timer:
    """Call `callback` on the running loop after `seconds` of real time, unless the timer is cancelled.

    It uses a thread, because a test's `freeze_time` may have stopped the loop's own clock.
    """
    loop = asyncio.get_running_loop()

    def wake() -> None:
        with suppress(RuntimeError):  # The loop may have closed.
            loop.call_soon_threadsafe(callback)

    timer = threading.Timer(seconds, wake)
    timer.name, timer.daemon = "npipeline timer", True
    timer.start()
    return timer


MAX_ITEMS = 200_000
_MAX_GROWTH_BYTES = 2**30
_ITEMS_PER_MEMORY_CHECK = 64
_ADVICE = (
    "and the harness keeps every item. If it is endless, replace the source with with_input(), or "
    "end the run with context.request_stop(). If it does end, raise the limit with with_max_items()."
)


class Endless(BaseException):
    """This is raised to end a run that never stops emitting.

    It is not an `Exception`, so no policy sees it.
    """

    def __init__(self, hang: PipelineHangError) -> None:
        self.hang = hang


class ItemLimit:
    """Ends a run that emits items without end, because the harness keeps every item in memory.

    By default, a node may emit `MAX_ITEMS` more than `inputs`, and the run may grow by one gigabyte.
    """

    def __init__(self, max_items: int | None = None, inputs: int = 0) -> None:
        if max_items is not None:
            require_count("The count in with_max_items()", max_items)
        self._max_items = MAX_ITEMS + inputs if max_items is None else max_items
        self._watches_memory = max_items is None
        self._counts: dict[str, int] = {}
        self._first_peak: int | None = None

    def count(self, node_id: str) -> None:
        """Count an item that the node emitted, and raise `Endless` if that is past the limit."""
        self._counts[node_id] = count = self._counts.get(node_id, 0) + 1
        if count > self._max_items:
            reason = f"it has given more than {self._max_items:,} items"
        elif count % _ITEMS_PER_MEMORY_CHECK == 0 and self._has_filled_memory():
            reason = f"the run has grown by more than 1 GiB in {count:,} items"
        else:
            return
        raise Endless(PipelineHangError(f"{reason}, {_ADVICE}", (node_id,)))

    def _has_filled_memory(self) -> bool:
        if not self._watches_memory:
            return False
        # Growth is counted from the first check, to leave out what nodes load when they open.
        if self._first_peak is None:
            self._first_peak = _peak_memory()
        return _peak_memory() - self._first_peak > _MAX_GROWTH_BYTES


def _peak_memory() -> int:
    """Return the most bytes that the process has ever held, or 0 on Windows."""
    if sys.platform == "win32":
        return 0
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
