"""Time, as the engine sees it."""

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
    """`duration` in seconds. Raises `ConfigurationError`, naming the option, for anything else."""
    seconds = duration.total_seconds() if isinstance(duration, datetime.timedelta) else duration
    is_number = isinstance(seconds, int | float) and not isinstance(seconds, bool)
    if not is_number or not (seconds > 0 if positive else seconds >= 0):
        bound = "above zero" if positive else "zero or more"
        raise ConfigurationError(
            f"{name} must be seconds or a timedelta, {bound}, not {duration!r}."
        )
    return float(seconds)


class Clock:
    """Real time. The engine waits only through its clock, so a subclass controls every wait.

    Give one to `PipelineRunner(clock=)`. Nodes find it as `context.clock`.
    """

    def monotonic(self) -> float:
        """Seconds since an arbitrary moment."""
        return time.monotonic()

    def now(self) -> datetime.datetime:
        """The date and time, in UTC."""
        return datetime.datetime.now(datetime.UTC)

    async def sleep(self, seconds: float) -> None:
        """Wait for backoff, a breaker, a rate limit or a batch's `max_wait`."""
        await asyncio.sleep(seconds)

    def timeout(self, seconds: float) -> AbstractAsyncContextManager[asyncio.Timeout]:
        """Limit the time of a block, as `asyncio.timeout` does."""
        return asyncio.timeout(seconds)


SYSTEM_CLOCK = Clock()
