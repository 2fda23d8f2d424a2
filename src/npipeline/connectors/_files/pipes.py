"""Waits for pipes, sockets and terminals in ways that a run can always break off."""

from __future__ import annotations

import asyncio
import contextvars
import errno
import io
import os
import select
import selectors
import stat
import sys
import threading
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable, Generator
from contextlib import suppress
from typing import IO, TypeAlias, TypeVar

from npipeline.connectors._errors import ConnectorError
from npipeline.connectors._files.adapters import Forward, buffered

Interruption: TypeAlias = threading.Event
"""Set once nobody wants the rest of a file."""

_POLL_SECONDS = 0.05
# On macOS only `select` works for terminals. Elsewhere `poll` also takes high descriptors.
_Selector = selectors.PollSelector if sys.platform == "linux" else selectors.SelectSelector


class Interrupted(BaseException):
    """Ends a reading thread. Not an `Exception`, so that no parser takes it for damage."""


def is_pipe(file: IO[bytes]) -> bool:
    """Whether the descriptor of `file` tells when it is ready. A TLS socket's, say, does not."""
    raw = getattr(file, "raw", file)
    if os.name != "posix" or not isinstance(raw, io.FileIO):
        return False
    mode = os.fstat(raw.fileno()).st_mode
    return stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode) or raw.isatty()


def open_for_reading(path: str) -> IO[bytes]:
    """Opens a named pipe without waiting for its writer."""
    if os.name != "posix":
        return open(path, "rb")
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    os.set_blocking(descriptor, True)
    return open(descriptor, "rb")


def pipe_reader(pipe: IO[bytes], interruption: Interruption) -> IO[bytes]:
    """Reads `pipe` as its bytes come, and raises `Interrupted` instead of waiting for ever."""

    class Polling(Forward):
        def take(self, size: int) -> bytes:
            while not interruption.is_set():
                if _is_ready(pipe, selectors.EVENT_READ, _POLL_SECONDS):
                    return super().take(size)
            raise Interrupted

    return buffered(Polling(pipe))


async def open_for_writing(path: str, name: str, is_stopping: Callable[[], bool]) -> IO[bytes]:
    """Opens a device, or a named pipe once it has a reader."""
    while os.name == "posix":
        try:
            descriptor = os.open(path, os.O_WRONLY | os.O_NONBLOCK)
        except OSError as error:
            if error.errno != errno.ENXIO or not stat.S_ISFIFO(os.stat(path).st_mode):
                raise
            if is_stopping():
                raise ConnectorError(
                    f"The run was stopped while the pipe {name} had no reader. Start one first."
                ) from None
            await asyncio.to_thread(time.sleep, _POLL_SECONDS)  # real time, under any clock
        else:
            os.set_blocking(descriptor, True)
            return open(descriptor, "wb")
    return open(path, "wb")


async def send(pipe: IO[bytes], data: bytes) -> None:
    """Writes and flushes `data`. While the pipe is full, it waits on the event loop."""
    loop = asyncio.get_running_loop()
    # A pipe that is ready takes this much without blocking.
    for start in range(0, len(data), select.PIPE_BUF):
        while not _is_ready(pipe, selectors.EVENT_WRITE, 0):
            ready = asyncio.Event()
            loop.add_writer(pipe.fileno(), ready.set)
            try:
                await ready.wait()
            finally:
                loop.remove_writer(pipe.fileno())
        pipe.write(data[start : start + select.PIPE_BUF])
        pipe.flush()


def _is_ready(pipe: IO[bytes], event: int, seconds: float) -> bool:
    with _Selector() as selector:
        selector.register(pipe.fileno(), event)
        return bool(selector.select(seconds))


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
