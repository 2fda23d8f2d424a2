"""Appends to local files durably, locks them, and runs such blocking calls in a thread.

The operating system releases each of these locks when its process ends.
"""

from __future__ import annotations

import asyncio
import contextvars
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO, TypeVar

# We add this to a last line that its writer never finished. The tab tells readers that the line was
# not damaged later. JSON ignores it, so a line that lacked only its newline can still be read.
SEAL = b"\t\n"

WARN_AFTER_SECONDS, GIVE_UP_AFTER_SECONDS = 5, 120
"""A run warns, and then gives up, after waiting this long for a lock that a paused run may hold."""

_POLL_SECONDS = 0.002
_kept_from_forks: list[tuple[int, os.stat_result]] = []


def private(path: str, flags: int) -> int:
    """Open a file, as the `opener=` of `open`. Only its owner can read a file that this creates."""
    return os.open(path, flags, 0o600)


def create_private(path: str) -> None:
    """Create an empty SQLite file that only its owner can read. Its journals get the same mode."""
    with suppress(FileExistsError):
        open(path, "xb", opener=private).close()


def append(file: BinaryIO, lines: bytes) -> None:
    """Add lines to a file that is open as "a+b" and locked, and return once they are on disk."""
    size = file.seek(0, os.SEEK_END)
    if size:
        file.seek(size - 1)
        if file.read(1) != b"\n":
            lines = SEAL + lines
    file.write(lines)
    file.flush()
    os.fsync(file.fileno())
    if not size:
        _sync_folder(os.path.dirname(os.path.realpath(file.name)))


@contextmanager
def kept_from_forks(descriptor: int) -> Iterator[None]:
    """Keep forked workers from inheriting a descriptor, so that its lock ends with this process."""
    entry = descriptor, os.fstat(descriptor)
    _kept_from_forks.append(entry)
    try:
        yield
    finally:
        _kept_from_forks.remove(entry)


@contextmanager
def locked(file: BinaryIO, *, wait: float = 0) -> Iterator[None]:
    """Lock a file until it is closed. Raises `BlockingIOError` after waiting `wait` seconds."""
    with kept_from_forks(file.fileno()):
        # flock has no timeout, so we poll.
        for tries_left in reversed(range(int(wait / _POLL_SECONDS) + 1)):
            try:
                _lock(file)
                break
            except BlockingIOError:
                if not tries_left:
                    raise
                time.sleep(_POLL_SECONDS)
        yield


class LockFile:
    """A lock on a file that exists only for that purpose, and only while the lock is held."""

    def __init__(self, path: str) -> None:
        self._path = path

    @contextmanager
    def holding(self) -> Iterator[None]:
        """Hold the lock. Raises `BlockingIOError` if it is held already, by any process."""
        while True:
            with open(self._path, "ab", opener=private) as self._file, locked(self._file):
                if not self.is_held():  # its last holder removed it just after we opened it
                    continue
                try:
                    yield
                finally:
                    if self.is_held():
                        with suppress(OSError):  # one that is left behind does no harm
                            os.remove(self._path)
                return

    def is_held(self) -> bool:
        """Return False once the file is removed or replaced, since others can then lock the path."""
        with suppress(FileNotFoundError):
            return not self._file.closed and _is_open_as(self._file.fileno(), os.stat(self._path))
        return False


def _is_open_as(descriptor: int, status: os.stat_result) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), status)
    except OSError:
        return False


if sys.platform == "win32":  # pragma: no cover

    def _lock(file: BinaryIO) -> None:
        """Lock the file's first byte, because Windows has no advisory locks."""

    def _sync_folder(folder: str) -> None:
        """Do nothing, because Windows cannot open a folder."""

else:
    import fcntl

    def _lock(file: BinaryIO) -> None:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def _sync_folder(folder: str) -> None:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

    def _release_locks_in_child() -> None:
        # We point each descriptor at the null device, since its owner will close it later.
        for descriptor, status in _kept_from_forks:
            # A lost connection's descriptor number may have been reused.
            if _is_open_as(descriptor, status):
                with open(os.devnull, "r+b") as nothing:
                    os.dup2(nothing.fileno(), descriptor, inheritable=False)

    os.register_at_fork(after_in_child=_release_locks_in_child)


T = TypeVar("T")


async def in_thread(function: Callable[..., T], *arguments: object) -> T:
    """Call a function as `asyncio.to_thread` does, but make a cancellation wait for its end.

    That way, no write is still under way when the caller releases a lock or closes a connection.
    """
    loop = asyncio.get_running_loop()
    call = loop.run_in_executor(None, contextvars.copy_context().run, function, *arguments)
    try:
        return await asyncio.shield(call)
    except asyncio.CancelledError:
        while not call.done():
            with suppress(asyncio.CancelledError, Exception):
                await asyncio.shield(call)
        raise
