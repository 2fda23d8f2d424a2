"""Ending things cleanly: iterators that were not read to their end, and work under way."""

from __future__ import annotations

import asyncio
import io
from collections.abc import AsyncGenerator, Callable, Generator
from typing import Any


async def close_iterator(iterator: object) -> None:
    """Runs a generator's `finally` now, rather than whenever it is collected."""
    if isinstance(iterator, AsyncGenerator):
        await iterator.aclose()
    elif isinstance(iterator, Generator | io.IOBase):
        iterator.close()


async def outwait(
    work: asyncio.Future[Any], may_interrupt: Callable[[], bool] = lambda: False
) -> asyncio.CancelledError | None:
    """Wait for `work` even if cancelled. Returns the cancellation, for the caller to raise."""
    cancelled = None
    while not work.done():
        try:
            await asyncio.wait([work])
        except asyncio.CancelledError as error:
            cancelled = error
            if may_interrupt():
                work.cancel()
    return cancelled
