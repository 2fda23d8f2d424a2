"""Small adapters for binary files. None of them closes the file under it."""

from __future__ import annotations

import io
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any, cast

CHUNK = 256 * 1024


class Relay(io.RawIOBase):
    """Passes on the bytes of `file` as they come, and its errors as `translate` gives them."""

    def __init__(
        self, file: IO[bytes], translate: Callable[[Exception], Exception] = lambda error: error
    ) -> None:
        self._file, self._translate = file, translate
        # A `read1` that is only inherited would raise, or would bypass the class's own `read`.
        members = map(vars, type(file).__mro__)
        has_read1 = "read1" in next((own for own in members if {"read", "read1"} & {*own}), ())
        self._read: Callable[[int], bytes] = cast("Any", file).read1 if has_read1 else file.read

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self.take(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def take(self, size: int) -> bytes:
        """Up to `size` bytes, and none only at the end."""
        return cast("bytes", self._call(self._read, size))

    def seekable(self) -> bool:
        return self._file.seekable()

    def seek(self, offset: int, whence: int = 0) -> int:
        self._call(self._file.seek, offset, whence)
        return self.tell()

    def tell(self) -> int:
        return self._file.tell()

    def _call(self, function: Callable[..., Any], *arguments: int) -> Any:
        try:
            return function(*arguments)
        except Exception as error:
            raise self._translate(error)  # noqa: B904 - a new error brings its own cause


class Forward(Relay):
    """For a file that cannot seek, though it may say that it can."""

    def seekable(self) -> bool:
        return False


class _Writer(io.RawIOBase):
    def __init__(self, write: Callable[[bytes], object]) -> None:
        self._write = write

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._write(data := bytes(data))
        return len(data)


def writer_to(write: Callable[[bytes], object]) -> IO[bytes]:
    return cast("IO[bytes]", _Writer(write))


def buffered(relay: Relay) -> IO[bytes]:
    return io.BufferedReader(relay, 64 * 1024)


def chunks(file: IO[bytes], size: int | None = None) -> Iterator[bytes]:
    """The next `size` bytes of `file`, or all that it has left."""
    while data := file.read(CHUNK if size is None else min(CHUNK, size)):
        yield data
        if size is not None and not (size := size - len(data)):
            return


@contextmanager
def random_access(file: IO[bytes], *, copy: bool = False) -> Iterator[IO[bytes]]:
    """`file` if it can seek, and otherwise a temporary copy of what it has left."""
    if file.seekable() and not copy:
        yield file
        return
    with tempfile.TemporaryFile() as spool:
        shutil.copyfileobj(file, spool, CHUNK)
        spool.seek(0)
        yield spool
