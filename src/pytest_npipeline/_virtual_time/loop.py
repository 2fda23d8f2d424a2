"""This event loop jumps to its next timer, unless real work is under way."""

from __future__ import annotations

import asyncio
import heapq
import math
import selectors
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from pytest_npipeline._virtual_time.activity import Activity, StallTimer, real_seconds
from pytest_npipeline._virtual_time.clocks import RunClock
from pytest_npipeline._virtual_time.waits import Waits, nearest_deadline, timer_context

_Events = list[tuple[selectors.SelectorKey, int]]

# The loop polls this often, because a thread can end, or a stall begin, with no event on the loop.
_POLL_SECONDS = 0.02
# A thread from before the run does not stop virtual time, but it may be about to wake a task.
_OLDER_THREAD_GRACE_SECONDS = 1.0
# The workers of the engine and of asyncio idle between jobs, so their jobs are counted instead.
_POOL_THREADS = ("npipeline ", "asyncio_")
# A timer may be infinitely far off. asyncio limits its own waits to the same length.
_LONGEST_SKIP_SECONDS = 24 * 3600
NOTHING_CAN_WAKE_IT = (
    "it waits for something that nothing can bring about: there is no timer, open socket or "
    "thread. Look for a lock that is never released, or an event or queue that is never set."
)


def time_left() -> float | None:
    """Return the seconds until the nearest `asyncio.timeout` or `wait_for` of the caller's work expires.

    Return None if there is none. Also return None if the loop is not virtual, because a skipped
    delay could not trip a timeout there.
    """
    loop = asyncio._get_running_loop()
    if not isinstance(loop, VirtualLoop):
        return None
    deadline = nearest_deadline(loop._scheduled)
    return None if deadline is None else deadline - loop.time()


class VirtualLoop(asyncio.SelectorEventLoop):
    """A loop in virtual time, or in real time without `skips`. It calls `on_hang(reason)` when stuck."""

    _scheduled: list[Any]
    """asyncio's own heap of timers."""
    _selector: Any

    def __init__(
        self,
        clock: RunClock,
        activity: Activity,
        stall: StallTimer,
        on_hang: Callable[[str], None],
        *,
        skips: bool,
    ) -> None:
        super().__init__()
        self._take_over(clock, activity, stall, on_hang, skips=skips)

    @classmethod
    @contextmanager
    def taking_over(
        cls,
        loop: Any,
        activity: Activity,
        on_hang: Callable[[str], None],
        has_other_work: Callable[[], bool],
    ) -> Iterator[None]:
        """Make a loop that somebody else has made virtual for a block. This does not look for stalls.

        Only asyncio's own selector loop can be taken over. Any other keeps real time.
        """
        kind = type(loop)
        if kind is not asyncio.SelectorEventLoop:
            yield
            return
        clock, start = RunClock(), loop.time()
        loop.__class__ = cls
        loop._take_over(clock, activity, StallTimer(activity, math.inf), on_hang, skips=True)
        loop._start, loop._has_other_work = start, has_other_work
        try:
            yield
        finally:
            virtual_now = loop.time()
            loop.__class__ = kind
            del loop._selector.select
            ahead = virtual_now - loop.time()
            for timer in loop._scheduled:
                timer._when -= ahead

    def _take_over(
        self,
        clock: RunClock,
        activity: Activity,
        stall: StallTimer,
        on_hang: Callable[[str], None],
        *,
        skips: bool,
    ) -> None:
        self.turns = 0
        self._start = 0.0
        self._has_other_work: Callable[[], bool] = lambda: False
        self._skips = skips
        self._clock = clock
        self._stall = stall
        self._on_hang = on_hang
        self._waits = Waits(activity)
        self._last_skip = 0.0
        self._older_threads = set(threading.enumerate())
        self._idle_since: float | None = None
        self._poll: Callable[[float], _Events] = self._selector.select
        self._selector.select = self._wait
        if skips:
            clock.freeze_at_zero()

    def time(self) -> float:
        return self._start + self._clock.monotonic()

    def create_future(self) -> asyncio.Future[Any]:
        future = super().create_future()
        if self.is_running():
            self._waits.note_future(future, sys._getframe(1).f_code)
        return future

    def call_at(self, when: float, callback: Any, *args: Any, context: Any = None) -> Any:  # type: ignore[override]
        if context is None and self.is_running():
            context = timer_context()
        return super().call_at(when, callback, *args, context=context)

    def create_task(self, *args: Any, **kwargs: Any) -> asyncio.Task[Any]:
        task: asyncio.Task[Any] = super().create_task(*args, **kwargs)
        if self.is_running():
            self._waits.note_task(task)
        return task

    async def shutdown_default_executor(self, *timeout: Any) -> None:
        self._skips = False  # This waits for real threads, under a timer of its own.
        self._clock.resume()
        await super().shutdown_default_executor(*timeout)

    def _wait(self, timeout: float | None) -> _Events:
        self.turns += 1
        if self._stall.expired():
            self._on_hang(self._stall.reason)
            return []
        if not self._skips or timeout == 0:
            return self._poll(_POLL_SECONDS if timeout is None else min(timeout, _POLL_SECONDS))
        # We ask before the poll, because a thread that has ended by now has already sent its wake-up.
        real_work = self._has_real_work()
        events = self._poll(0)
        idle_since, self._idle_since = self._idle_since, None
        if events:
            return events
        if real_work:
            return self._wait_beside_real_work(timeout)
        if timeout is not None:
            self._skip(timeout)
            return []
        self._idle_since = idle_since or real_seconds()
        in_grace = real_seconds() - self._idle_since < _OLDER_THREAD_GRACE_SECONDS
        if in_grace and any(
            thread.is_alive() for thread in self._older_threads - {threading.current_thread()}
        ):
            if events := self._poll(_POLL_SECONDS):
                self._idle_since = None
            return events
        self._on_hang(NOTHING_CAN_WAKE_IT)
        return []

    def _has_real_work(self) -> bool:
        # The loop has one socket of its own, on which other threads wake it.
        if self._waits.jobs or len(self._selector.get_map()) > 1 or self._has_other_work():
            return True
        return any(
            thread not in self._older_threads and not thread.name.startswith(_POOL_THREADS)
            for thread in threading.enumerate()
        )

    def _wait_beside_real_work(self, timeout: float | None) -> _Events:
        skip = self._waits.next_skip(self._scheduled, self._last_skip)
        grace = skip.allowed_from - real_seconds()
        if timeout is None or grace > 0:
            return self._wait_really(timeout and min(timeout, grace))
        seconds = min(skip.to - self.time(), _LONGEST_SKIP_SECONDS)
        for timer in skip.held:
            timer._when += seconds
        heapq.heapify(self._scheduled)
        self._skip(seconds)
        self._last_skip = real_seconds()
        return []

    def _wait_really(self, timeout: float | None) -> _Events:
        self._clock.resume()
        try:
            return self._poll(_POLL_SECONDS if timeout is None else min(timeout, _POLL_SECONDS))
        finally:
            self._clock.pause()

    def _skip(self, seconds: float) -> None:
        now = self._clock.monotonic()
        self._clock.skip_to(now + seconds)
        # asyncio runs the timers that are due before `time() + resolution`. After months of virtual
        # time, rounding would lose the default resolution in that sum.
        self._clock_resolution = max(1e-9, 4 * math.ulp(self.time()))
