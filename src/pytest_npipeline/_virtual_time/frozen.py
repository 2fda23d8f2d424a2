"""Makes `datetime.now()` and `time.time()` follow a run's clock, and changes nothing else.

time-machine patches the functions that read the date. freezegun swaps the classes instead, which
spoils every library that is first imported meanwhile, so it is used only where the test already does.
"""

from __future__ import annotations

import datetime
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TypeAlias

from npipeline import ConfigurationError
from pytest_npipeline._virtual_time.clocks import RunClock

Moment: TypeAlias = str | datetime.date
_Shift: TypeAlias = Callable[[datetime.timedelta], object]


@contextmanager
def frozen_time(start: Moment, clock: RunClock, *, ticks: bool) -> Iterator[None]:
    """The local time zone is UTC meanwhile, so that a test reads the same on every machine."""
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
    # Travel to a moment in UTC sets the local zone, in which text with no zone is then read.
    stack.enter_context(time_machine.travel(datetime.datetime.now(datetime.UTC)))
    return stack.enter_context(time_machine.travel(start, tick=ticks)).shift
