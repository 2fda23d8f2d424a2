"""Counts a loop's items, and now and then lets it notice a cancellation and share the event loop.

Reading the clock for each item would double the cost of a cheap step. So a loop of quick items checks only
after a *stride* of several items, and a background thread ends the stride early if the items turn slow.
"""

from __future__ import annotations

import asyncio
import operator
import threading
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from npipeline._cancellation import CancellationToken
from npipeline._clock import Clock
from npipeline._runtime.core.failure import StopReading
from npipeline._runtime.core.tasks import Canceller

_QUICK_STRIDE_SECONDS = 0.001
_YIELD_SECONDS = 0.005
_TICK_SECONDS = 0.02
# A virtual clock stands still while the CPU works, so time alone would never yield.
_YIELD_ITEMS = 16_384
# Strides need a thread, and a run of fewer items ends sooner than a thread can start.
_ITEMS_BEFORE_STRIDES = 64
ANY_STRIDE = 1 << 30


class Pacer:
    """The state that all the meters of one run share, and the thread that ends their strides."""

    def __init__(self, clock: Clock, canceller: Canceller, stop: CancellationToken) -> None:
        self.now = clock.monotonic
        self.canceller = canceller
        self.stop = stop
        self.source_hooks: list[Callable[[int], Awaitable[int]]] = []
        """Each hook is told how many items a source just gave, and returns how many more it may give."""
        self.is_real = type(clock) is Clock
        self._striding: set[Meter] = set()
        self._items = self._items_at_yield = 0
        self._yielded_at = self.now()
        self._ticker: threading.Thread | None = None
        self._needs_tick, self._closed = threading.Event(), threading.Event()

    def interrupt(self) -> None:
        """End every stride after its current item. Any thread may call this."""
        with suppress(KeyError):
            while True:
                self._striding.pop().interrupt()

    def is_overdue(self) -> bool:
        """Whether other tasks should get the loop now."""
        return self.is_real and self.now() - self._yielded_at >= _YIELD_SECONDS

    async def share_loop(self) -> None:
        self._items_at_yield = self._items
        await asyncio.sleep(0)
        self._yielded_at = self.now()
        self.canceller.raise_if_cancelling()

    def close(self) -> None:
        if self._ticker is not None:
            self._closed.set()
            self._needs_tick.set()
            self._ticker.join()

    def _begin_stride(self, meter: Meter) -> None:
        self._striding.add(meter)
        if not self.is_real:
            return
        if self._ticker is None:
            self._ticker = threading.Thread(target=self._tick, name="npipeline pace", daemon=True)
            self._ticker.start()
        if not self._needs_tick.is_set():
            self._needs_tick.set()

    def _tick(self) -> None:
        while self._needs_tick.wait() and not self._closed.wait(_TICK_SECONDS):
            self._needs_tick.clear()
            self.interrupt()
            if self._closed.is_set():
                return


class Meter:
    """Counts one loop's items. The loop adds 1 to `count`, and awaits `pace()` when that reaches `limit`.

    A `stoppable` meter ends its loop after `request_stop()`. A source's meter also runs the source hooks.
    """

    # Python caches the ints up to 256, so counting that far allocates nothing.
    _longest_stride = 256

    def __init__(self, pacer: Pacer, *, stoppable: bool = False, is_source: bool = False) -> None:
        self.count = 0
        self.limit = 1
        self.on_interrupt: Callable[[], None] | None = None
        self.gate: Callable[[], Awaitable[None]] | None = None
        """If this is set, `pace` awaits it, so that a checkpoint can keep the loop waiting."""
        self._pacer = pacer
        self._stoppable = stoppable or is_source
        self._is_source = is_source
        self._earlier = 0
        self._paced_at = 0.0

    @property
    def total(self) -> int:
        return self._earlier + self.count

    def interrupt(self) -> None:
        self.limit = 0
        if self.on_interrupt is not None:
            self.on_interrupt()

    async def pace(self) -> None:
        """Plan the next stride. Raise `CancelledError` if the task must end, `StopReading` on a stop."""
        pacer, done = self._pacer, self.count
        self._earlier += done
        self.count = 0
        pacer._items += done
        now = pacer.now()
        was_quick = now - self._paced_at < _QUICK_STRIDE_SECONDS
        self._paced_at = now
        stride = min(2 * done, self._longest_stride) if was_quick else 1
        if self._is_source:
            for hook in pacer.source_hooks:
                stride = min(stride, await hook(done))
        elif self.gate is not None:
            await self.gate()
        # The limit is set before the flags are read, so that another thread's interrupt is not lost.
        if stride > 1 and pacer._items > _ITEMS_BEFORE_STRIDES:
            self.limit = stride
            pacer._begin_stride(self)
        else:
            self.interrupt()
        if (
            now - pacer._yielded_at >= _YIELD_SECONDS
            or pacer._items - pacer._items_at_yield >= _YIELD_ITEMS
        ):
            await pacer.share_loop()
        pacer.canceller.raise_if_cancelling()
        if self._stoppable and pacer.stop.cancelled:
            raise StopReading


class SliceMeter(Meter):
    """Feeds a list, tuple or range in slices, so that its loop need not count each item.

    This saves about 30 ns an item, which is a sixth of the cost of three cheap steps.
    """

    _longest_stride = 2048

    def __init__(self, pacer: Pacer) -> None:
        self._handed_out = 0
        self._slice: Iterator[Any] = iter(())
        self._unread: list[Any] = []
        super().__init__(pacer, is_source=True)

    @property
    def total(self) -> int:
        while True:  # another thread may move the slice's items to `_unread` between two looks
            unread = len(self._unread)
            total = self._handed_out - unread - operator.length_hint(self._slice)
            if unread == len(self._unread):
                return total

    def interrupt(self) -> None:
        super().interrupt()
        self._unread.extend(self._slice)  # this is atomic, so the loop ends after its current item

    async def feed(
        self, items: Sequence[Any], loop: Callable[[Iterator[Any]], Awaitable[None]]
    ) -> None:
        while part := items[(start := self.total) : start + max(1, self.limit)]:
            self._unread.clear()
            self._handed_out = start + len(part)
            self._slice = iter(part)
            if not self.limit and len(part) > 1:
                self.interrupt()
            await loop(self._slice)
            self.count = self.total - start
            await self.pace()
