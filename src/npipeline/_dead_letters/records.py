"""Writes a dead letter as a line of JSON, in version 1 of the format, and reads such lines back."""

from __future__ import annotations

import codecs
import json
import logging
import os
import uuid
from collections.abc import Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import npipeline._storage.codec as codec
from npipeline._errors import CodecError, DeadLetterFileError, RecordedError, describe_error
from npipeline._resilience.decisions import DeadLetter
from npipeline._storage.classes import KnownClasses
from npipeline._storage.files import SEAL
from npipeline._text import without_secrets

VERSION = 1


def to_line(letter: DeadLetter, pipeline: str, job: str | None = None) -> bytes:
    """Encode a dead letter under a new id. Raises `CodecError` if its item cannot be stored."""
    error = letter.error
    if not isinstance(error, RecordedError):
        error = RecordedError(type(error).__name__, type(error).__module__, _message(error))
    message = without_secrets(str(error))
    line = codec.to_json(
        {
            "version": VERSION,
            "id": uuid.uuid4().hex,
            "timestamp": letter.timestamp.isoformat(),
            "pipeline": pipeline,
            "run_id": letter.run_id,
            **({} if job is None else {"job": job}),
            "decision_node_id": letter.decision_node_id,
            "origin_node_id": letter.origin_node_id,
            "retry_count": letter.retry_count,
            "error": {"type": error.type_name, "module": error.module, "message": message},
            "item": codec.encode(letter.item),
        }
    )
    if len(line) >= MAX_LINE_BYTES:
        raise CodecError(
            f"takes over {MAX_LINE_BYTES >> 20} MiB as JSON. Use smaller items or batches."
        )
    return line + b"\n"


def id_in(line: bytes) -> str:
    """Return the id that `to_line` gave a dead letter."""
    return str(json.loads(line)["id"])


def _message(error: Exception) -> str:
    """Return `str(error)`. For a group, or if `str()` raises, use `describe_error` instead."""
    if not isinstance(error, ExceptionGroup):
        with suppress(Exception):
            return str(error)
    return describe_error(error).removeprefix(type(error).__name__).removeprefix(": ")


@dataclass(frozen=True, slots=True)
class Record:
    """A stored dead letter. `letter.item` is still JSON, and `place` locates it for messages."""

    place: str
    id: str
    pipeline: str
    job: str | None
    """The id of the job that wrote it, if that had a checkpoint."""
    letter: DeadLetter

    def item(self, known: KnownClasses) -> Any:
        try:
            return codec.decode(self.letter.item, known)
        except CodecError as error:
            raise DeadLetterFileError(f"{self.place}: {error.describe('item')}") from None

    @staticmethod
    def identity(item: Any) -> Hashable:
        """Return a key that is the same for equal encoded items, or equal members of a batch."""
        return codec.digest(item)


def from_json(place: str, data: Any) -> Record:
    def field(holder: Any, name: str, cls: type = str) -> Any:
        if not isinstance(holder, dict) or name not in holder or not isinstance(holder[name], cls):
            raise DeadLetterFileError(
                f"{place}: it is not a dead letter, as it has no valid {name!r}. Check the path, "
                "or mend or remove the line."
            )
        return holder[name]

    if field(data, "version", int) != VERSION:
        raise DeadLetterFileError(
            f"{place}: it is in version {data['version']} of the format, and this npipeline reads "
            f"version {VERSION}. Upgrade npipeline."
        )
    error = field(data, "error", dict)
    try:
        timestamp = datetime.fromisoformat(field(data, "timestamp"))
    except ValueError:
        raise DeadLetterFileError(
            f"{place}: its timestamp {data['timestamp']!r} is not in ISO 8601. Write it as "
            "2026-01-31T09:30:00+00:00."
        ) from None
    letter = DeadLetter(
        item=field(data, "item", object),
        error=RecordedError(field(error, "type"), field(error, "module"), field(error, "message")),
        origin_node_id=field(data, "origin_node_id"),
        decision_node_id=field(data, "decision_node_id"),
        retry_count=field(data, "retry_count", int),
        run_id=field(data, "run_id"),
        timestamp=timestamp,
    )
    job = None if data.get("job") is None else field(data, "job")
    return Record(place, field(data, "id"), field(data, "pipeline"), job, letter)


MAX_LINE_BYTES = 64 * 1024 * 1024

_LINE_START = b'{"version":'
_LONGEST_TOKEN = len("\\u0000")


def read_lines(path: str, name: str, *, warn: bool = True) -> Iterator[tuple[int, Any]]:
    """Yield the number and JSON value of each line that the file held when it was opened.

    A line whose writer was killed halfway is skipped, with a warning if `warn` is true. Messages
    call the file `name`.
    """
    try:
        with open(path, "rb") as file:
            size, number = os.fstat(file.fileno()).st_size, 0
            if not file.seekable():
                raise DeadLetterFileError(f"{name} is a pipe. Save its contents to a file first.")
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
    """Return whether a line is valid JSON that breaks off, as opposed to JSON with a typo."""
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
