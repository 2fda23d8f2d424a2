"""A timer in real seconds, for a loop whose own clock a test's `freeze_time` may have stopped."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress


def start_real_timer(seconds: float, callback: Callable[[], object]) -> threading.Timer:
    """Call `callback` on the running loop after `seconds`, unless the timer is cancelled first."""
    loop = asyncio.get_running_loop()

    def wake() -> None:
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(callback)

    timer = threading.Timer(seconds, wake)
    timer.name, timer.daemon = "npipeline timer", True
    timer.start()
    return timer
