"""Reads JSON Lines and JSON arrays."""

from __future__ import annotations

import asyncio
import json
import os
import stat
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from decimal import Decimal
from typing import IO, Any

from npipeline import FailedItem, NPipelineError, PipelineContext
from npipeline.connectors._errors import Unfit, brief, require_positive, too_large
from npipeline.connectors._files import (
    MAX_RECORD_SIZE,
    FileSource,
    Row,
    is_undecoded,
    reading_encoding,
    text_decoder,
    wrong_encoding,
)
from npipeline.connectors._json_array import ArrayScanner
from npipeline.connectors._rows import row_builder
from npipeline.connectors._storage import Target

_CHUNK = 64 * 1024


class _JsonSource(FileSource[Row]):
    def __init__(
        self,
        path: Target,
        row_type: type[Row] | None = None,
        *,
        loads: Callable[[str], Any] | None = None,
        encoding: str = "utf-8",
        max_record_size: int = MAX_RECORD_SIZE,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(path, storage_options)
        self._typed = row_type is not None
        self._build = row_builder(row_type)
        decoder = json.JSONDecoder(
            object_pairs_hook=_without_duplicates, parse_float=_exact if self._typed else None
        )
        self._loads = loads or decoder.decode
        self._encoding = reading_encoding(encoding)
        self._limit = require_positive("max_record_size", max_record_size)

    def _row(self, line: int, raw: str) -> Any:
        try:
            if is_undecoded(raw):
                raise wrong_encoding(self._encoding)
            return self._build(self._parse(raw))
        except Unfit as unfit:
            return self._bad_row(unfit, line, raw)

    def _parse(self, raw: str) -> Any:
        try:
            value = self._loads(raw)
        except Unfit:
            raise
        except RecursionError:
            raise Unfit("the record is nested too deeply. Flatten it.") from None
        except Exception as error:  # whatever `loads` raises, it is about this record
            if syntax := _syntax_error(raw):
                raise Unfit(f"not JSON: {syntax}. {self._syntax_fix}") from None
            problem = str(error) if isinstance(error, NPipelineError) else f"{error}. Correct it."
            raise Unfit(f"the record cannot be read: {problem}") from error
        if not self._typed and (value is None or isinstance(value, list | str | int | float)):
            raise Unfit(f"{brief(value)} is not a JSON object. {self._shape_fix}")
        return value

    _syntax_fix = "Correct the record."
    _shape_fix = "To read other values, pass row_type=object."


class JsonSource(_JsonSource[Row]):
    """The elements of a file that holds one JSON array: dicts, or instances of `row_type`."""

    def _read(self, file: IO[bytes]) -> Iterator[Row | FailedItem]:
        scanner = ArrayScanner(file, self._storage.name, self._encoding, self._limit)
        for line, raw in scanner.elements():
            yield self._row(line, raw)


class JsonLinesSource(_JsonSource[Row]):
    """One JSON record from each line: dicts, or instances of `row_type`."""

    _syntax_fix = "Put one whole record on each line or, for an array, use JsonSource."
    _shape_fix = "For an array of records, use JsonSource; for other values, pass row_type=object."

    def open_stream(  # type: ignore[override]
        self, context: PipelineContext
    ) -> Iterator[Row | FailedItem] | AsyncIterator[Row | FailedItem]:
        if _may_keep_us_waiting(self._storage.stream):
            return self._follow(context)
        return super().open_stream(context)

    def _read(self, file: IO[bytes]) -> Iterator[Row | FailedItem]:
        feed = self._splitter()
        while data := file.read(_CHUNK):
            yield from feed(data)
        yield from feed(b"")

    async def _follow(self, context: PipelineContext) -> AsyncIterator[Row | FailedItem]:
        """Waits for a quiet pipe on the event loop, so that rows go on and the run can stop."""
        feed = self._splitter()
        with self._reading(context) as file:
            read, data = getattr(file, "read1", file.read), None
            while data != b"":
                await _readable(file.fileno())
                data = read(_CHUNK)
                for row in feed(data):
                    yield row

    def _splitter(self) -> Callable[[bytes], Iterator[Any]]:
        """A function from the next bytes, or none at the end, to the rows that they complete."""
        decoder, limit = text_decoder(self._encoding), self._limit
        pieces: list[str] = []
        line, size = 1, 0

        def feed(data: bytes) -> Iterator[Any]:
            nonlocal line, size
            *lines, rest = (
                decoder.decode(data) if data else decoder.decode(b"", True) + "\n"
            ).split("\n")
            if lines:
                lines[0], size = "".join([*pieces, lines[0]]), 0
                pieces.clear()
            for raw in lines:
                if len(raw) > limit:
                    raise too_large(self._storage.name, line, limit)
                if raw.strip():
                    yield self._row(line, raw)
                line += 1
            pieces.append(rest)
            size += len(rest)
            if size > limit:
                raise too_large(self._storage.name, line, limit)

        return feed


def _may_keep_us_waiting(stream: IO[bytes] | None) -> bool:
    if stream is None or os.name != "posix":
        return False
    try:
        mode = os.fstat(stream.fileno()).st_mode
    except OSError:  # it has no descriptor
        return False
    # Only a plain reader is sure to hold back nothing that the descriptor has already given.
    is_plain = type(stream).__module__ == "_io"
    return is_plain and (stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode) or stream.isatty())


async def _readable(descriptor: int) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(descriptor)


def _syntax_error(raw: str) -> str | None:
    """In the same words for any `loads`, whose own message would call every record line 1."""
    try:
        json.loads(raw)
    except json.JSONDecodeError as error:
        return f"{error.msg.removesuffix(' at')} at character {error.pos + 1}"
    except (ValueError, RecursionError):
        pass
    return None


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        key = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise Unfit(
            "this key appears twice. Remove one, or pass loads=json.loads to keep the last.", key
        )
    return record


def _exact(text: str) -> float | Decimal:
    """A float, unless that would cost a `Decimal` field some of its digits."""
    number, exact = float(text), Decimal(text)
    return number if Decimal(repr(number)) == exact else exact
