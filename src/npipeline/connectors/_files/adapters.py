"""Wraps binary files, for buffering, seeking and compression.

A file's name decides its compression. No wrapper closes the file that it wraps.
"""

from __future__ import annotations

import errno
import gzip
import io
import os
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any, cast

from npipeline.connectors._errors import ConnectorError, FileFormatError, MissingDependencyError

CHUNK = 256 * 1024


class RelayReader(io.RawIOBase):
    """Reads `file` without waiting for a full buffer, and maps its errors through `translate`."""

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
        """Return up to `size` bytes. The result is empty only at the end of the file."""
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


class UnseekableReader(RelayReader):
    """Never seeks, even if the wrapped file claims that it can."""

    def seekable(self) -> bool:
        return False


class _CallbackWriter(io.RawIOBase):
    def __init__(self, write: Callable[[bytes], object]) -> None:
        self._write = write

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._write(data := bytes(data))
        return len(data)


def writer_to(write: Callable[[bytes], object]) -> IO[bytes]:
    return cast("IO[bytes]", _CallbackWriter(write))


def buffered(relay: RelayReader) -> IO[bytes]:
    return io.BufferedReader(relay, 64 * 1024)


def chunks(file: IO[bytes], size: int | None = None) -> Iterator[bytes]:
    """Yield the next `size` bytes of `file` in chunks, or all the rest if `size` is None."""
    while data := file.read(CHUNK if size is None else min(CHUNK, size)):
        yield data
        if size is not None and not (size := size - len(data)):
            return


def size_and_checksum(file: IO[bytes], limit: int | None = None) -> tuple[int, int]:
    """Read at most `limit` bytes of `file`, and return their number and their CRC-32."""
    size = checksum = 0
    for data in chunks(file, limit):
        size, checksum = size + len(data), zlib.crc32(data, checksum)
    return size, checksum


@contextmanager
def random_access(file: IO[bytes], *, copy: bool = False) -> Iterator[IO[bytes]]:
    """Yield `file` if it can seek and `copy` is false, or else a temporary copy of its rest."""
    if file.seekable() and not copy:
        yield file
        return
    with tempfile.TemporaryFile() as spool:
        shutil.copyfileobj(file, spool, CHUNK)
        spool.seek(0)
        yield spool


_PACKAGES = {".zst": "backports.zstd", ".lz4": "lz4"}
"""fsspec does not recognise these extensions until the package is installed."""


def compression_of(path: str) -> str | None:
    """Return fsspec's name for the compression that the extension of `path` stands for, if any."""
    from fsspec.utils import infer_compression  # type: ignore[import-untyped]

    ending = os.path.splitext(path)[1].lower()
    compression: str | None = infer_compression(path)
    if compression is None and ending in _PACKAGES:
        raise MissingDependencyError(
            f"A {ending} file needs {_PACKAGES[ending]}, which fsspec did not find. Run "
            f"pip install --upgrade fsspec {_PACKAGES[ending]}."
        )
    return compression


@contextmanager
def compressing(
    write: Callable[[bytes], object], compression: str | None, name: str
) -> Iterator[IO[bytes]]:
    """Yield a file that compresses its input, and passes the result to `write` as one stream.

    Such streams can be concatenated and then read as one, except for zip archives.
    """
    file = writer_to(write)
    if compression is None:
        yield file
    elif compression == "zip":
        member = zipfile.ZipInfo(os.path.splitext(name)[0])
        member.compress_type, member.external_attr = zipfile.ZIP_DEFLATED, 0o644 << 16
        with (
            zipfile.ZipFile(file, "w") as archive,
            archive.open(member, "w", force_zip64=True) as compressor,
        ):
            yield compressor
    elif compression == "gzip":
        # fsspec's gzip writer stores the time, and uses level 9, which is several times slower.
        with gzip.GzipFile("", "wb", compresslevel=6, fileobj=file, mtime=0) as zipped:
            yield cast("IO[bytes]", zipped)
    else:
        with _codec(compression)(file, mode="wb") as compressor:
            yield compressor


@contextmanager
def uncompressing(file: IO[bytes], compression: str | None, name: str) -> Iterator[IO[bytes]]:
    """Yield the uncompressed contents of `file`.

    Damaged data raises `FileFormatError`. An error of the disk or the network is raised unchanged.
    """
    if compression is None:
        yield file
        return
    storage_errors: list[Exception] = []

    def remember(error: Exception) -> Exception:
        # EINVAL means that the codec seeks before the start of a file that is cut short.
        if getattr(error, "errno", None) != errno.EINVAL:
            storage_errors.append(error)
        return error

    def explain(error: Exception) -> Exception:
        if storage_errors or isinstance(error, ConnectorError):
            return storage_errors[0] if storage_errors else error
        damage = FileFormatError(
            f"{name} is cut short, damaged or not {compression} ({error}). Fetch it again or, if "
            "it is not compressed, take the last ending off its name."
        )
        damage.__cause__ = error
        return damage

    with ExitStack() as stack:
        if compression == "zip":
            file = stack.enter_context(random_access(file))
        compressed = io.BufferedReader(RelayReader(file, remember))
        try:
            if not compressed.peek(1):
                raise EOFError("it has no bytes")
            if compression == "zip":
                plain = _only_member(stack.enter_context(zipfile.ZipFile(compressed)), name)
            else:
                plain = _codec(compression)(compressed, mode="rb")
        except Exception as error:
            raise explain(error)  # noqa: B904 - `explain` sets the cause
        yield buffered(RelayReader(stack.enter_context(plain), explain))


def _only_member(archive: zipfile.ZipFile, name: str) -> IO[bytes]:
    members = [
        member
        for member in archive.namelist()
        if not member.endswith(("/", ".DS_Store")) and not member.startswith("__MACOSX/")
    ]
    if len(members) != 1:
        raise FileFormatError(
            f"{name} holds {len(members)} files, and a source reads one. Name it, as in "
            f"zip://{members[0] if members else 'rows.csv'}::{name}."
        )
    return archive.open(members[0])


def _codec(compression: str) -> Any:
    from fsspec.compression import compr  # type: ignore[import-untyped]

    return compr[compression]
