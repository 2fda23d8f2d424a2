"""Parses a slow file in a thread, so that the event loop never waits for it."""

from __future__ import annotations

import asyncio
import contextvars
from collections import deque
from collections.abc import AsyncGenerator, Generator
from contextlib import suppress
from typing import TypeVar

from npipeline.connectors._files.pipes import Interrupted, Interruption

T = TypeVar("T")

_SLICE = 256


async def read_ahead(rows: Generator[T], interruption: Interruption) -> AsyncGenerator[T]:
    """Yields each row as soon as it is parsed, also while the thread waits for the next one.

    An error comes after the rows before it. However this ends, it sets `interruption`, and `rows`
    is closed once the read under way has returned.
    """
    loop, news = asyncio.get_running_loop(), asyncio.Event()
    ready: deque[T] = deque()

    def parse_slice() -> bool:
        """Returns whether more rows may follow."""
        with suppress(Interrupted):
            for count, row in enumerate(rows, 1):
                ready.append(row)
                if interruption.is_set():
                    break
                if len(ready) == 1:
                    loop.call_soon_threadsafe(news.set)
                if count == _SLICE:
                    return True
        rows.close()
        return False

    def start_slice() -> asyncio.Future[bool]:
        parsing = loop.run_in_executor(None, contextvars.copy_context().run, parse_slice)
        parsing.add_done_callback(lambda _: news.set())
        return parsing

    parsing = start_slice()
    try:
        while True:
            await news.wait()
            news.clear()
            is_done = parsing.done()  # asked first, so that its last rows are not missed
            while ready:
                yield ready.popleft()
            if is_done:
                if not parsing.result():
                    return
                parsing = start_slice()
    finally:
        interruption.set()
        if parsing.done():
            _close(rows, parsing)
        else:
            parsing.add_done_callback(lambda done: _close(rows, done))


def _close(rows: Generator[T], parsing: asyncio.Future[bool]) -> None:
    if parsing.exception() is None:  # which also marks an error that nobody waits for as seen
        rows.close()
