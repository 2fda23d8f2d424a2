"""Runs a coroutine until it ends or is stuck, on a virtual loop or on the caller's loop."""

from __future__ import annotations

import _thread
import asyncio
import signal
import threading
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, TypeAlias

from pytest_npipeline._errors import PipelineHangError
from pytest_npipeline._virtual_time.activity import (
    Activity,
    Endless,
    StallTimer,
    start_real_timer,
)
from pytest_npipeline._virtual_time.clocks import RunClock
from pytest_npipeline._virtual_time.loop import VirtualLoop

_Main: TypeAlias = Callable[[], Coroutine[Any, Any, object]]

# A stuck run is cancelled, and that can get stuck too. We try this many times, for a second each.
_CANCELLATIONS = 4


@dataclass
class Ending:
    """Describes how a run ended.

    `leaked_tasks` were started during the run and outlived it. They are known only on a virtual
    loop. `stalled` means that the hang was found by a real-time limit, so a slow machine can cause
    it.
    """

    error: BaseException | None = None
    hang: PipelineHangError | None = None
    stalled: bool = False
    duration: float = 0.0
    leaked_tasks: list[asyncio.Task[Any]] = field(default_factory=list)


class _Supervision:
    def __init__(self, clock: RunClock, activity: Activity, stall_timeout: float) -> None:
        self.ending = Ending()
        self.stall = StallTimer(activity, stall_timeout)
        self.cancellations = 0
        self._clock = clock
        self._activity = activity

    async def run(self, work: _Main) -> None:
        try:
            await work()
        except Endless as endless:
            self.ending.hang = self.ending.hang or endless.hang
        except BaseException as error:
            self.ending.error = error
        self.ending.duration = self._clock.monotonic()

    def note_hang(self, reason: str) -> None:
        if self.ending.hang is None:
            self.ending.hang = PipelineHangError(reason, self._activity.busy_nodes())
            self.ending.stalled = reason == self.stall.reason
        self.cancellations += 1
        self.stall.timeout = min(self.stall.timeout, 1.0)
        self.stall.reset()


def drive(
    work: _Main, clock: RunClock, activity: Activity, stall_timeout: float, *, skips: bool
) -> Ending:
    """Run `work` on a new `VirtualLoop`."""
    supervision = _Supervision(clock, activity, stall_timeout)
    turns_seen = -1

    def on_hang(reason: str) -> None:
        supervision.note_hang(reason)
        if supervision.cancellations > _CANCELLATIONS:
            loop.stop()
        main.cancel()

    def is_blocked() -> bool:
        nonlocal turns_seen
        is_turning, turns_seen = loop.turns != turns_seen, loop.turns
        if not supervision.stall.expired() or is_turning:
            return False
        supervision.note_hang(supervision.stall.reason)
        return True

    loop = VirtualLoop(clock, activity, supervision.stall, on_hang, skips=skips)
    main = loop.create_task(supervision.run(work))

    # RuntimeError is how a loop says that it was stopped.
    with suppress(Blocked, RuntimeError), watchdog(supervision.stall.interval, is_blocked):
        try:
            loop.run_until_complete(main)
            if asyncio.all_tasks(loop):
                loop.run_until_complete(let_tasks_finish())
                supervision.ending.leaked_tasks = list(asyncio.all_tasks(loop))
        finally:
            with asyncio.Runner(loop_factory=lambda: loop):  # Leaving it shuts the loop down.
                pass
    return supervision.ending


async def drive_async(
    work: _Main, clock: RunClock, activity: Activity, stall_timeout: float
) -> Ending:
    """Run `work` on the running loop."""
    supervision = _Supervision(clock, activity, stall_timeout)
    main = asyncio.create_task(supervision.run(work))
    woken = asyncio.Event()
    main.add_done_callback(lambda _: woken.set())
    try:
        while not main.done() and supervision.cancellations <= _CANCELLATIONS:
            timer = start_real_timer(supervision.stall.interval, woken.set)
            try:
                await woken.wait()
            finally:
                timer.cancel()
                woken.clear()
            if not main.done() and supervision.stall.expired():
                supervision.note_hang(supervision.stall.reason)
                main.cancel()
    except asyncio.CancelledError:
        main.cancel()
        await asyncio.wait([main])
        raise
    return supervision.ending


async def let_tasks_finish() -> None:
    """Give the loop a few turns, so that a task which is about to end does not count as leaked."""
    for _ in range(10):
        await asyncio.sleep(0)


class Blocked(BaseException):
    """The watchdog raises this inside a blocked call. It is not an `Exception`, so no policy sees it."""


@contextmanager
def watchdog(interval: float, is_blocked: Callable[[], bool]) -> Iterator[None]:
    """Ask `is_blocked` every `interval` seconds, and raise `Blocked` in the main thread if it is true.

    This interrupts sync code that blocks the loop, such as a wait for a `threading.Lock`. It needs
    signals, so it does nothing in other threads or on Windows.
    """
    main = threading.main_thread()
    if not hasattr(signal, "SIGURG") or threading.current_thread() is not main:
        yield
        return

    # The process has one alarm, which the job or pytest-timeout may set, so a thread keeps the time.
    # It is a bare thread, because a job may join every thread that `threading` knows.
    running, sending, main_id = threading.Lock(), threading.Lock(), threading.get_ident()

    def tick() -> None:
        while not running.acquire(timeout=interval):
            with sending:
                if is_watching:
                    signal.pthread_kill(main_id, signal.SIGURG)

    def on_tick(number: int, frame: FrameType | None) -> None:
        if is_watching and is_blocked():
            raise Blocked

    is_watching = running.acquire()
    other_handler = signal.signal(signal.SIGURG, on_tick)
    _thread.start_new_thread(tick, ())
    try:
        yield
    finally:
        is_watching = False
        with sending:
            signal.signal(signal.SIGURG, other_handler or signal.SIG_DFL)
        running.release()
