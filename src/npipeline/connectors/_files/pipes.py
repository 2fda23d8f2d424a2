"""Reads and writes pipes and other slow files without blocking the event loop or a stop."""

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
from typing import IO, TypeVar

from npipeline.connectors._errors import ConnectorError
from npipeline.connectors._files.adapters import UnseekableReader, buffered

T = TypeVar("T")

_BATCH_ROWS = 256
_POLL_SECONDS = 0.05
# On macOS only `select` works for terminals. Elsewhere `poll` also accepts high descriptor numbers.
_Selector = selectors.PollSelector if sys.platform == "linux" else selectors.SelectSelector


class Interrupted(BaseException):
    """Ends a reading thread. It is no `Exception`, so a parser cannot mistake it for bad data."""


def is_pipe(file: IO[bytes]) -> bool:
    """Return whether `file` is a pipe, a plain socket or a terminal that `select` can wait for."""
    raw = getattr(file, "raw", file)
    if os.name != "posix" or not isinstance(raw, io.FileIO):
        return False
    mode = os.fstat(raw.fileno()).st_mode
    return stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode) or raw.isatty()


def open_for_reading(path: str) -> IO[bytes]:
    """Open a named pipe without waiting for its writer."""
    if os.name != "posix":
        return open(path, "rb")
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    os.set_blocking(descriptor, True)
    return open(descriptor, "rb")


def pipe_reader(pipe: IO[bytes], interruption: threading.Event) -> IO[bytes]:
    """Wrap `pipe` in a reader that raises `Interrupted` once `interruption` is set."""

    class Polling(UnseekableReader):
        def take(self, size: int) -> bytes:
            while not interruption.is_set():
                if _is_ready(pipe, selectors.EVENT_READ, _POLL_SECONDS):
                    return super().take(size)
            raise Interrupted

    return buffered(Polling(pipe))


async def open_for_writing(path: str, name: str, is_stopping: Callable[[], bool]) -> IO[bytes]:
    """Open a device or a named pipe. Wait for a pipe to have a reader, unless the run stops."""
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
            await asyncio.to_thread(
                time.sleep, _POLL_SECONDS
            )  # this waits even under a virtual clock
        else:
            os.set_blocking(descriptor, True)
            return open(descriptor, "wb")
    return open(path, "wb")


async def send(pipe: IO[bytes], data: bytes) -> None:
    """Write and flush `data`. While the pipe is full, wait on the event loop."""
    loop = asyncio.get_running_loop()
    # A pipe that is ready accepts `PIPE_BUF` bytes without blocking.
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


async def read_ahead(rows: Generator[T], interruption: threading.Event) -> AsyncGenerator[T]:
    """Run the generator `rows` in a thread, and yield each row as soon as it is ready.

    An error is raised after the rows that came before it. When this generator ends, it sets
    `interruption`, and closes `rows` as soon as the thread's current read returns.
    """
    loop, wake_up = asyncio.get_running_loop(), asyncio.Event()
    ready: deque[T] = deque()

    def parse_batch() -> bool:
        """Queue one batch of rows, and return whether more rows may follow."""
        with suppress(Interrupted):
            for count, row in enumerate(rows, 1):
                ready.append(row)
                if interruption.is_set():
                    break
                if len(ready) == 1:
                    loop.call_soon_threadsafe(wake_up.set)
                if count == _BATCH_ROWS:
                    return True
        rows.close()
        return False

    def start_batch() -> asyncio.Future[bool]:
        parsing = loop.run_in_executor(None, contextvars.copy_context().run, parse_batch)
        parsing.add_done_callback(lambda _: wake_up.set())
        return parsing

    parsing = start_batch()
    try:
        while True:
            await wake_up.wait()
            wake_up.clear()
            is_done = parsing.done()  # checking first ensures that no last row is missed
            while ready:
                yield ready.popleft()
            if is_done:
                if not parsing.result():
                    return
                parsing = start_batch()
    finally:
        interruption.set()
        if parsing.done():
            _close(rows, parsing)
        else:
            parsing.add_done_callback(lambda done: _close(rows, done))


def _close(rows: Generator[T], parsing: asyncio.Future[bool]) -> None:
    if parsing.exception() is None:  # asking also stops asyncio from logging an unused error
        rows.close()
