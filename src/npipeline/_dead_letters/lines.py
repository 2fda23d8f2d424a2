"""Files of JSON lines that are appended to durably, and survive a writer killed in mid-line."""

from __future__ import annotations

import codecs
import json
import logging
import os
import sys
from collections.abc import Iterator
from typing import Any, BinaryIO

from npipeline._dead_letters.errors import DeadLetterFileError

MAX_LINE_BYTES = 64 * 1024 * 1024

# Ends a line that its writer never finished. The tab tells it from a line that was damaged later,
# and is white space to JSON, so a line that lacked only its newline still counts.
_SEAL = b"\t\n"
_LINE_START = b'{"version":'
_LONGEST_TOKEN = len("\\u0000")


def to_line(record: dict[str, Any]) -> bytes:
    text = json.dumps(record, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    # For a lone surrogate, Python's backslash escape is also JSON's.
    return text.encode("utf-8", "backslashreplace") + b"\n"


def append(file: BinaryIO, line: bytes) -> None:
    """Add a line to a file that is open as "a+b" and locked, and return once it is on disk."""
    size = file.seek(0, os.SEEK_END)
    if size:
        file.seek(size - 1)
        if file.read(1) != b"\n":
            line = _SEAL + line
    file.write(line)
    file.flush()
    os.fsync(file.fileno())
    if not size:
        _sync_folder(os.path.dirname(os.path.realpath(file.name)))


if sys.platform == "win32":  # pragma: no cover

    def lock(file: BinaryIO, *, wait: bool = True) -> None:
        """Windows has no advisory locks."""

    def _sync_folder(folder: str) -> None:
        """Windows cannot open a folder."""

else:
    import fcntl

    def lock(file: BinaryIO, *, wait: bool = True) -> None:
        """Keep other writers out until the file is closed. May raise `BlockingIOError`."""
        fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)

    def _sync_folder(folder: str) -> None:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def read(path: str, *, warn: bool = True) -> Iterator[tuple[int, Any]]:
    """The number and value of each line that the file held when it was opened."""
    try:
        with open(path, "rb") as file:
            size, number = os.fstat(file.fileno()).st_size, 0
            if not file.seekable():
                raise DeadLetterFileError(f"{path} is a pipe. Save the letters to a file first.")
            while file.tell() < size and (line := file.readline(MAX_LINE_BYTES + len(_SEAL))):
                number += 1
                yield from _parse(path, number, line.removeprefix(codecs.BOM_UTF8), warn)
    except OSError as error:
        raise DeadLetterFileError(
            f"Cannot read {path}: {error.strerror}. Check the path and its permissions."
        ) from error


def _parse(path: str, number: int, line: bytes, warn: bool) -> Iterator[tuple[int, Any]]:
    if len(line.rstrip()) > MAX_LINE_BYTES:
        raise DeadLetterFileError(
            f"{path}, line {number}: it is over {MAX_LINE_BYTES >> 20} MiB, which no dead letter "
            "is. Check the path, or remove the line."
        )
    if not line.strip():
        return
    try:
        value = json.loads(line.decode("utf-8"))
    except (ValueError, RecursionError) as error:
        if not _is_torn(line):
            raise DeadLetterFileError(
                f"{path}, line {number}: it is not a line of JSON in UTF-8 "
                f"({_reason(error)}). Check the path, or mend or remove the line."
            ) from None
        if warn:
            logging.getLogger("npipeline").warning(
                "%s, line %d: passed over, as it was cut short while it was being written. "
                "Its item was never counted as settled.",
                *(path, number),
            )
    else:
        yield number, value


def _reason(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"{error.msg.removesuffix(' at')} at column {error.pos + 1}"
    return "nested too deeply" if isinstance(error, RecursionError) else str(error)


def _is_torn(line: bytes) -> bool:
    """Whether it was never finished, and is sound as far as it goes, unlike a line with a typo."""
    if line.endswith(b"\n") and not line.rstrip(b"\r\n").endswith(b"\t"):
        return False
    # After a power cut, a file system may show what was not written yet as zeros.
    written = line.partition(b"\0")[0].rstrip(b"\t\r\n")
    if not _LINE_START.startswith(written[: len(_LINE_START)]):
        return False
    try:
        json.loads(written.decode("utf-8", "replace"))
    except json.JSONDecodeError as error:
        at_end = len(error.doc) - error.pos <= _LONGEST_TOKEN
        return error.msg.startswith("Unterminated string") or at_end
    except (ValueError, RecursionError):
        return False
    return b"\0" in line
