"""Compresses and uncompresses a file as its name says. fsspec knows the names and the codecs.

A file whose name promises compression is never read or written as plain bytes.
"""

from __future__ import annotations

import errno
import gzip
import io
import os
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any, cast

from npipeline.connectors._errors import ConnectorError, FileFormatError, MissingDependencyError
from npipeline.connectors._files.adapters import Relay, buffered, random_access, writer_to

_PACKAGES = {".zst": "backports.zstd", ".lz4": "lz4"}
"""fsspec does not know these endings until the package is installed."""


def compression_of(path: str) -> str | None:
    """fsspec's name for the compression that the end of `path` promises."""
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
    """A file that hands `write` one whole compressed stream.

    Except in a zip archive, streams that follow one another are read as one.
    """
    file = writer_to(write)
    if compression is None:
        yield file
    elif compression == "zip":
        member = zipfile.ZipInfo(os.path.splitext(name)[0])
        member.compress_type, member.external_attr = zipfile.ZIP_DEFLATED, 0o644 << 16
        with (
            zipfile.ZipFile(file, "w") as archive,
            archive.open(member, "w", force_zip64=True) as packer,
        ):
            yield packer
    elif compression == "gzip":
        # fsspec's would put the time in the header, and be several times slower at level 9.
        with gzip.GzipFile("", "wb", compresslevel=6, fileobj=file, mtime=0) as zipped:
            yield cast("IO[bytes]", zipped)
    else:
        with _codec(compression)(file, mode="wb") as packer:
            yield packer


@contextmanager
def uncompressing(file: IO[bytes], compression: str | None, name: str) -> Iterator[IO[bytes]]:
    """The contents of `file`. Damage is a `FileFormatError`; the storage's errors stay its own."""
    if compression is None:
        yield file
        return
    storage_errors: list[Exception] = []

    def remember(error: Exception) -> Exception:
        if getattr(error, "errno", None) != errno.EINVAL:  # a seek to before a short file's start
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
        packed = io.BufferedReader(Relay(file, remember))
        try:
            if not packed.peek(1):
                raise EOFError("it has no bytes")
            if compression == "zip":
                plain = _only_member(stack.enter_context(zipfile.ZipFile(packed)), name)
            else:
                plain = _codec(compression)(packed, mode="rb")
        except Exception as error:
            raise explain(error)  # noqa: B904 - `explain` sets the cause
        yield buffered(Relay(stack.enter_context(plain), explain))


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
