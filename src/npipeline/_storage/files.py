"""Appending to local files durably, and locks that die with their process."""

from __future__ import annotations

import asyncio
import contextvars
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO, TypeVar

# Ends a line that its writer never finished. The tab tells it from a line that was damaged later,
# and is white space to JSON, so a line that lacked only its newline still counts.
SEAL = b"\t\n"

WARN_AFTER_SECONDS, GIVE_UP_AFTER_SECONDS = 5, 120
"""How long a run waits for a lock that a paused run may hold."""

_POLL_SECONDS = 0.002
_kept_from_forks: list[tuple[int, os.stat_result]] = []


def private(path: str, flags: int) -> int:
    """An `opener=` for `open`: only its owner can read a file that this creates."""
    return os.open(path, flags, 0o600)


def create_private(path: str) -> None:
    """Create an empty database file for SQLite, whose journals then get the same permissions."""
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
    """A forked worker does not get this descriptor, so a lock on it ends with this process."""
    entry = descriptor, os.fstat(descriptor)
    _kept_from_forks.append(entry)
    try:
        yield
    finally:
        _kept_from_forks.remove(entry)


@contextmanager
def locked(file: BinaryIO, *, wait: float = 0) -> Iterator[None]:
    """Keep others out until the file is closed. Raises `BlockingIOError` after `wait` seconds."""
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
        """Raises `BlockingIOError` if another holds it, in this process or any other."""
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
        """False once the file has been removed or replaced, since another can then lock the path."""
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
        """Windows has no advisory locks."""

    def _sync_folder(folder: str) -> None:
        """Windows cannot open a folder."""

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

    def _let_go_in_child() -> None:
        # Replaced, not closed: the objects that own these descriptors will close them later.
        for descriptor, status in _kept_from_forks:
            if _is_open_as(descriptor, status):  # a lost connection's number may be in new use
                with open(os.devnull, "r+b") as nothing:
                    os.dup2(nothing.fileno(), descriptor, inheritable=False)

    os.register_at_fork(after_in_child=_let_go_in_child)


T = TypeVar("T")


async def in_thread(function: Callable[..., T], *arguments: object) -> T:
    """`asyncio.to_thread`, but a cancellation waits for the call to end.

    So no write is still under way when the caller goes on to release a lock or close a connection.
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
