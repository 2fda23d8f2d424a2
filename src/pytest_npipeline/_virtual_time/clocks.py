"""Provides the engine's clock in a test, and makes the date follow it. Each clock starts at 0."""

from __future__ import annotations

import asyncio
import contextvars
import datetime
import heapq
import itertools
import math
import sys
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import TypeAlias

from npipeline import Clock, ConfigurationError
from pytest_npipeline._virtual_time.activity import (
    LISTEN_SECONDS,
    OVERTAKING_SECONDS,
    Activity,
    Wait,
    real_seconds,
    start_real_timer,
)
from pytest_npipeline._virtual_time.passing_time import skip_time

# We cannot ask the caller's loop whether it is idle. It counts as idle after this many turns with
# no progress.
_QUIET_TURNS = 25


class RunClock(Clock):
    """A clock that follows real time until `pause()`. After that, only `skip_to()` moves it."""

    def __init__(self) -> None:
        self.start = datetime.datetime.now(datetime.UTC)
        self.skipped = 0.0
        self.on_advance: Callable[[], None] | None = None
        self._elapsed = 0.0
        self._running_since: float | None = real_seconds()

    def monotonic(self) -> float:
        if self._running_since is None:
            return self._elapsed
        return self._elapsed + real_seconds() - self._running_since

    def now(self) -> datetime.datetime:
        return self.start + datetime.timedelta(seconds=self.monotonic())

    def freeze_at_zero(self) -> None:
        self._running_since = None

    def pause(self) -> None:
        self._elapsed, self._running_since = self.monotonic(), None
        self._moved()

    def resume(self) -> None:
        if self._running_since is None:
            self._running_since = real_seconds()

    def skip_to(self, moment: float) -> None:
        now = self.monotonic()
        if moment > now:
            self.skipped += moment - now
            skip_time(moment - now)
            self._elapsed = moment if self._running_since is None else self._elapsed + moment - now
            self._moved()

    def _moved(self) -> None:
        if self.on_advance is not None:
            self.on_advance()


@dataclass
class _Limit:
    timeout: asyncio.Timeout
    seconds_left: float
    active: bool = True


_limits: contextvars.ContextVar[tuple[_Limit, ...]] = contextvars.ContextVar("limits", default=())


class SkippingClock(RunClock):
    """The clock for the caller's own loop. It skips the engine's waits, and runs during real waits.

    A timeout counts real time, plus the time that was skipped inside it. So one node's backoff
    never makes another node time out.
    """

    def __init__(self, activity: Activity) -> None:
        super().__init__()
        self.freeze_at_zero()
        self._loop = asyncio.get_running_loop()
        self._activity = activity
        self._sleepers: list[tuple[float, int, asyncio.Future[None], Wait]] = []
        self._order = itertools.count()
        self._watching = False
        self._alarm: threading.Timer | None = None
        self._resuming: asyncio.Handle | None = None
        activity.on_busy_changed = self._on_busy_changed

    async def sleep(self, seconds: float) -> None:
        limits = [limit for limit in _limits.get() if limit.active]
        allowed = min((limit.seconds_left for limit in limits), default=math.inf)
        slept, woken = min(seconds, allowed), self._loop.create_future()
        if slept < math.inf:
            sleeper = (
                self.monotonic() + slept,
                next(self._order),
                woken,
                Wait(asyncio.current_task()),
            )
            heapq.heappush(self._sleepers, sleeper)
            self._watch()
        await woken
        for limit in limits:
            limit.seconds_left -= slept
            deadline = limit.timeout.when()
            if limit.active and deadline is not None and not limit.timeout.expired():
                limit.timeout.reschedule(deadline - slept if limit.seconds_left > 0 else 0)
        if seconds >= allowed:
            await self._loop.create_future()  # This waits until the timeout cancels it.

    @asynccontextmanager
    async def timeout(self, seconds: float) -> AsyncIterator[asyncio.Timeout]:
        async with asyncio.timeout(seconds) as timeout:
            limit = _Limit(timeout, seconds)
            token = _limits.set((*_limits.get(), limit))
            try:
                yield timeout
            finally:
                limit.active = False
                _limits.reset(token)

    def _watch(self) -> None:
        if self._alarm is not None:
            self._alarm.cancel()
            self._alarm = None
        if not self._watching and self._sleepers:
            self._watching = True
            self._wait_for_quiet(-1, 0)

    def _wait_for_quiet(self, progress: int, turns: int) -> None:
        if progress != self._activity.progress:
            progress, turns = self._activity.progress, 0
        if turns >= _QUIET_TURNS:
            if grace := self._wake_earliest():
                self._watching = False
                self._alarm = start_real_timer(min(grace, LISTEN_SECONDS), self._watch)
                return
            turns = 0
        self._watching = bool(self._sleepers)
        if self._watching:
            self._loop.call_soon(self._wait_for_quiet, progress, turns + 1)

    def _wake_earliest(self) -> float:
        """Skip to the next sleeper. If that is not allowed yet, return the real seconds to wait first."""
        sleepers = self._sleepers
        while sleepers and sleepers[0][2].done():
            heapq.heappop(sleepers)
        if sleepers:
            moment, _, _, sleep = sleepers[0]
            grace = min(self._skippable_from(sleep) - real_seconds(), moment - self.monotonic())
            if grace > 0:
                return grace
            self.skip_to(moment)
        while sleepers and sleepers[0][0] <= self.monotonic():
            woken = heapq.heappop(sleepers)[2]
            if not woken.done():
                woken.set_result(None)
        return 0.0

    def _skippable_from(self, sleep: Wait) -> float:
        """Return the real time from which a sleep may be skipped.

        We cannot see here what another call waits for, so we take it to be real work.
        """
        sleeping = {wait.task for _, _, woken, wait in self._sleepers if not woken.done()}
        holds_up_an_item = self._activity.holds_up_an_item(sleep)
        moments = [0.0]
        for call in self._activity.calls():
            if call.task in sleeping:
                continue
            if call.source is None:
                moments.append(sleep.began + OVERTAKING_SECONDS if holds_up_an_item else math.inf)
            else:
                moments.append(sleep.began + LISTEN_SECONDS)
                if not holds_up_an_item:
                    moments.append(call.began + self._activity.idle_after)
        return max(moments)

    def _on_busy_changed(self, busy: bool) -> None:
        # A call that returns within one turn of the loop has not waited, and so takes no time.
        if busy:
            self._resuming = self._loop.call_soon(self.resume)
        elif self._resuming is not None:
            self._resuming.cancel()
            self.pause()
            self._watch()


Moment: TypeAlias = str | datetime.date
_Shift: TypeAlias = Callable[[datetime.timedelta], object]


@contextmanager
def frozen_time(start: Moment, clock: RunClock, *, ticks: bool) -> Iterator[None]:
    """Make `datetime.now()` and `time.time()` start at `start` and follow the run's clock.

    The local time zone is UTC meanwhile, so that a test reads the same on every machine.
    """
    with ExitStack() as stack:
        try:
            shift = _freeze(stack, start, ticks)
        except (TypeError, ValueError, OverflowError) as error:
            raise ConfigurationError(
                f"with_frozen_time() takes a datetime or text such as '2026-01-31 12:00': {error}"
            ) from None
        clock.start = shown = datetime.datetime.now(datetime.UTC)

        def follow_clock() -> None:
            nonlocal shown
            now = clock.now()
            shift(now - shown)
            shown = now

        clock.on_advance = None if ticks else follow_clock
        try:
            yield
        finally:
            clock.on_advance = None


def _freeze(stack: ExitStack, start: Moment, ticks: bool) -> _Shift:
    """Start controlling the date, and return the function that moves it.

    time-machine patches the functions that read the date. freezegun swaps the classes instead, which
    breaks libraries that are first imported meanwhile, so we use it only if the test already does.
    """
    freezegun = sys.modules.get("freezegun.api")
    if freezegun is not None and freezegun.freeze_factories:
        freezer = freezegun.freeze_time(start, tick=ticks, real_asyncio=True)
        shift: _Shift = stack.enter_context(freezer).tick
        return shift
    try:
        import time_machine
    except ImportError:
        raise ConfigurationError(
            "with_frozen_time() needs time-machine: pip install time-machine"
        ) from None
    if isinstance(start, datetime.datetime) and start.tzinfo is not None:
        start = start.astimezone(datetime.UTC)
    # Travelling to a time in UTC sets the local zone. Text with no zone is then read as UTC.
    stack.enter_context(time_machine.travel(datetime.datetime.now(datetime.UTC)))
    return stack.enter_context(time_machine.travel(start, tick=ticks)).shift
