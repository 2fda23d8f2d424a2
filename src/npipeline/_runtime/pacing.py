"""Counts a loop's items, and now and then lets it notice cancellation and share the event loop."""

from __future__ import annotations

import asyncio
import operator
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any

from npipeline._runtime.failure import StopReading
from npipeline._runtime.run import Run

_QUICK_STRIDE_SECONDS = 0.001
_YIELD_SECONDS = 0.005
# A virtual clock stands still while the CPU works, so time alone would never yield.
_YIELD_ITEMS = 16_384


class Meter:
    """A loop adds 1 to `count` per item, and awaits `checkpoint()` once that reaches `limit`."""

    __slots__ = ("_checked_at", "_earlier", "_run", "_stoppable", "count", "limit")
    # Python caches the ints up to 256, so counting that far allocates nothing.
    _longest_stride = 256

    def __init__(self, run: Run, *, stoppable: bool = False) -> None:
        self.count = 0
        self.limit = 1
        self._run = run
        self._stoppable = stoppable
        self._earlier = 0
        self._checked_at = 0.0
        run.meters.append(self)

    @property
    def total(self) -> int:
        return self._earlier + self.count

    def interrupt(self) -> None:
        """Safe from any thread."""
        self.limit = 0

    async def checkpoint(self) -> None:
        run, done = self._run, self.count
        self._earlier += done
        self.count = 0
        now = run.clock.monotonic()
        quick = now - self._checked_at < _QUICK_STRIDE_SECONDS
        self._checked_at = now
        # Set before the flags are read, so that an interrupt from another thread is not lost.
        self.limit = min(2 * done, self._longest_stride) if quick and done else 1
        run.items_since_yield += done
        if now - run.yielded_at >= _YIELD_SECONDS or run.items_since_yield >= _YIELD_ITEMS:
            run.yielded_at, run.items_since_yield = now, 0
            await asyncio.sleep(0)
        run.raise_if_cancelling()
        if self._stoppable and run.stop.cancelled:
            raise StopReading


class SliceMeter(Meter):
    """Counts a list, tuple or range by the slice, so that its loop has nothing to do per item."""

    __slots__ = ("_handed_out", "_slice", "_unread")
    _longest_stride = 1024

    def __init__(self, run: Run) -> None:
        self._handed_out = 0
        self._slice: Iterator[Any] = iter(())
        self._unread: list[Any] = []
        super().__init__(run, stoppable=True)

    @property
    def total(self) -> int:
        return self._handed_out - len(self._unread) - operator.length_hint(self._slice)

    def interrupt(self) -> None:
        self.limit = 0
        self._unread.extend(self._slice)  # in one step, so the loop ends after its current item

    async def feed(
        self, items: Sequence[Any], loop: Callable[[Iterator[Any]], Awaitable[None]]
    ) -> None:
        while part := items[(start := self.total) : start + max(1, self.limit)]:
            self._unread.clear()
            self._handed_out = start + len(part)
            self._slice = iter(part)
            if not self.limit:
                self.interrupt()
            await loop(self._slice)
            self.count = self.total - start
            await self.checkpoint()
