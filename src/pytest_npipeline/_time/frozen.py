"""Makes `datetime.now()` and `time.time()` follow a run's clock."""

from __future__ import annotations

import datetime
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeAlias

from npipeline import ConfigurationError
from pytest_npipeline._time.clocks import RunClock

Moment: TypeAlias = str | datetime.date


@contextmanager
def frozen_time(start: Moment | None, clock: RunClock, *, ticks: bool) -> Iterator[None]:
    if start is None:
        yield
        return
    try:
        import freezegun  # late: most runs do not freeze, and it is slow to import
    except ImportError:
        raise ConfigurationError(
            "with_frozen_time() needs freezegun: pip install freezegun"
        ) from None
    try:
        freezer = freezegun.freeze_time(start, tick=ticks, real_asyncio=True)
    except (TypeError, ValueError) as error:
        raise ConfigurationError(
            f"with_frozen_time() takes a datetime or text such as '2026-01-31 12:00': {error}"
        ) from None
    with freezer as frozen:
        clock.start = datetime.datetime.now(datetime.UTC)
        clock.on_advance = None if ticks else lambda: frozen.move_to(clock.now())
        try:
            yield
        finally:
            clock.on_advance = None
