"""Defines the clock through which the engine reads the time and waits."""

from __future__ import annotations

import asyncio
import datetime
import time
from contextlib import AbstractAsyncContextManager
from typing import TypeAlias

from npipeline._errors import ConfigurationError

Duration: TypeAlias = float | datetime.timedelta
"""A length of time: seconds, or a `timedelta`."""


def to_seconds(duration: Duration, name: str, *, positive: bool = False) -> float:
    """Return `duration` in seconds, or raise a `ConfigurationError` about the option `name`."""
    seconds = duration.total_seconds() if isinstance(duration, datetime.timedelta) else duration
    is_number = isinstance(seconds, int | float) and not isinstance(seconds, bool)
    if not is_number or not (seconds > 0 if positive else seconds >= 0):
        bound = "above zero" if positive else "zero or more"
        raise ConfigurationError(
            f"{name} must be seconds or a timedelta, {bound}, not {duration!r}."
        )
    return float(seconds)


class Clock:
    """The real clock. The engine waits only through it, so a subclass controls every wait.

    Give one to `PipelineRunner(clock=)`. Nodes find it as `context.clock`.
    """

    def monotonic(self) -> float:
        """Return the seconds since an arbitrary moment."""
        return time.monotonic()

    def now(self) -> datetime.datetime:
        """Return the date and time, in UTC."""
        return datetime.datetime.now(datetime.UTC)

    async def sleep(self, seconds: float) -> None:
        """Wait. Backoffs, circuit breakers, rate limits and a batch's `max_wait` use this."""
        await asyncio.sleep(seconds)

    def timeout(self, seconds: float) -> AbstractAsyncContextManager[asyncio.Timeout]:
        """Limit the time of a block, as `asyncio.timeout` does."""
        return asyncio.timeout(seconds)


SYSTEM_CLOCK = Clock()
