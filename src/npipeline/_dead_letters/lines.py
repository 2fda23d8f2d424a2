"""Reads files of JSON lines, passing over a line whose writer was killed in the middle of it."""

from __future__ import annotations

import codecs
import json
import logging
import os
from collections.abc import Iterator
from typing import Any

from npipeline._dead_letters.errors import DeadLetterFileError
from npipeline._durable.files import SEAL

MAX_LINE_BYTES = 64 * 1024 * 1024

_LINE_START = b'{"version":'
_LONGEST_TOKEN = len("\\u0000")


def read(path: str, name: str, *, warn: bool = True) -> Iterator[tuple[int, Any]]:
    """The number and value of each line that the file held when it was opened.

    `name` stands for the file in messages.
    """
    try:
        with open(path, "rb") as file:
            size, number = os.fstat(file.fileno()).st_size, 0
            if not file.seekable():
                raise DeadLetterFileError(f"{name} is a pipe. Save the letters to a file first.")
            while file.tell() < size and (line := file.readline(MAX_LINE_BYTES + len(SEAL))):
                number += 1
                yield from _parse(name, number, line.removeprefix(codecs.BOM_UTF8), warn)
    except OSError as error:
        raise DeadLetterFileError(
            f"Cannot read {name}: {error.strerror}. Check the path and its permissions."
        ) from error


def _parse(name: str, number: int, line: bytes, warn: bool) -> Iterator[tuple[int, Any]]:
    if len(line.rstrip()) > MAX_LINE_BYTES:
        raise DeadLetterFileError(
            f"{name}, line {number}: it is over {MAX_LINE_BYTES >> 20} MiB, which no dead letter "
            "is. Check the path, or remove the line."
        )
    if not line.strip():
        return
    try:
        value = json.loads(line.decode("utf-8"))
    except (ValueError, RecursionError) as error:
        if not _is_torn(line):
            raise DeadLetterFileError(
                f"{name}, line {number}: it is not a line of JSON in UTF-8 "
                f"({_reason(error)}). Check the path, or mend or remove the line."
            ) from None
        if warn:
            logging.getLogger("npipeline").warning(
                "%s, line %d: passed over, as it was cut short while it was being written. "
                "Its item was never counted as settled.",
                *(name, number),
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
