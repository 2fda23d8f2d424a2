"""Breaks into sync code that blocks the loop, such as a wait for a `threading.Lock`."""

from __future__ import annotations

import math
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from pytest_npipeline._virtual_time.activity import real_seconds


class Blocked(BaseException):
    """Raised inside the blocked call. Not an `Exception`, so that no policy sees it."""


@contextmanager
def watchdog(interval: float, is_blocked: Callable[[], bool]) -> Iterator[None]:
    """Ask `is_blocked` every `interval` seconds. Needs signals: the main thread, and not Windows."""
    if (
        not hasattr(signal, "setitimer")
        or threading.current_thread() is not threading.main_thread()
    ):
        yield
        return

    other_deadline = math.inf

    def on_alarm(number: int, frame: FrameType | None) -> None:
        nonlocal other_deadline
        if real_seconds() >= other_deadline and callable(other_handler):
            other_deadline = math.inf
            other_handler(number, frame)
        if is_blocked():
            raise Blocked

    # There is one alarm per process, and a plugin such as pytest-timeout may be using it.
    other_handler = signal.signal(signal.SIGALRM, on_alarm)
    other_delay, other_interval = signal.setitimer(signal.ITIMER_REAL, interval, interval)
    if other_delay:
        other_deadline = real_seconds() + other_delay
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, other_handler or signal.SIG_DFL)
        if other_deadline < math.inf:
            remaining = max(other_deadline - real_seconds(), 1e-6)
            signal.setitimer(signal.ITIMER_REAL, remaining, other_interval)
