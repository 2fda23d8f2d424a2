"""Reads and writes JSON Lines and JSON array files, one record at a time.

The sinks write UTF-8, and write each row whole or not at all.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from typing import IO, Any

from npipeline import CheckpointError, ConfigurationError, FailedItem
from npipeline.connectors._errors import InvalidValue, too_large
from npipeline.connectors._files.outputs import RowWriter
from npipeline.connectors._files.positions import FilePosition
from npipeline.connectors._files.sink import FileSink
from npipeline.connectors._files.source import MAX_RECORD_SIZE
from npipeline.connectors._files.storage import PathOrFile
from npipeline.connectors._files.text import (
    TextReader,
    TextSource,
    ends_in_line_end,
    is_undecoded,
    wrong_encoding,
)
from npipeline.connectors._json.array import ArrayScanner
from npipeline.connectors._json.records import Dumps, RecordParser, to_json
from npipeline.connectors._rows import Row


class _JsonSource(TextSource[Row]):
    _syntax_fix = "Correct the record."
    _array_fix = ""
    _shape_fix = "To read other values, pass row_type=object."

    def __init__(
        self,
        path: PathOrFile,
        row_type: type[Row] | None = None,
        *,
        pattern: str | None = None,
        loads: Callable[[str], Any] | None = None,
        encoding: str = "utf-8",
        max_record_size: int = MAX_RECORD_SIZE,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(path, row_type, pattern, encoding, max_record_size, storage_options)
        self._loads = loads
        self._parser()  # This refuses an unusable row type early.

    def _parser(self) -> RecordParser:
        return RecordParser(
            self._row_type, self._loads, self._syntax_fix, self._shape_fix, self._partition
        )

    def _row(self, parser: RecordParser, text: TextReader, line: int, raw: str) -> Any:
        try:
            if not raw.isascii() and is_undecoded(raw):
                raise wrong_encoding(text.encoding)
            return parser.row(raw)
        except InvalidValue as invalid:
            if raw.lstrip().startswith("[") and "JsonSource" not in invalid.problem:
                invalid.problem += self._array_fix
            return self._bad_row(invalid, line, raw)


class JsonSource(_JsonSource[Row]):
    """Reads the elements of one JSON array in order, as dicts or as instances of `row_type`.

    The array is the whole file, or stands under the keys in `records`: `"data.items"`, or a list
    of keys if one has a dot in it. An element that does not fit is a bad row (`RowError`). A syntax
    error ends the stream (`FileFormatError`), as the next element cannot be found.

    `path` may be a folder, whose files are read in order of path. `pattern` chooses them by name.
    """

    def __init__(
        self,
        path: PathOrFile,
        row_type: type[Row] | None = None,
        *,
        pattern: str | None = None,
        records: str | Sequence[str] | None = None,
        loads: Callable[[str], Any] | None = None,
        encoding: str = "utf-8",
        max_record_size: int = MAX_RECORD_SIZE,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(
            path,
            row_type,
            pattern=pattern,
            loads=loads,
            encoding=encoding,
            max_record_size=max_record_size,
            storage_options=storage_options,
        )
        self._keys = [] if records is None else _checked_keys(records)

    def checkpoint_target(self) -> str:
        """Return the file and the keys, because a position in one list means nothing in another."""
        return f"{super().checkpoint_target()} {self._keys!r}"

    def _read_rows(
        self, file: IO[bytes], position: FilePosition | None
    ) -> Iterator[Row | FailedItem]:
        text, parser = TextReader(file, self._encoding, position), self._parser()
        scanner = ArrayScanner(text, self._storage.name, self._limit)
        for line, raw in scanner.elements(self._keys):
            row = self._row(parser, text, line, raw)
            if position is not None:
                if position.state is None:
                    text.remember()
                scanner.mark()
            yield row


class JsonLinesSource(_JsonSource[Row]):
    """Reads one JSON record from each line in order, as dicts or as instances of `row_type`.

    Empty lines are skipped. A line that is not JSON, or does not fit, is a bad row (`RowError`).

    `path` may be a folder, whose files are read in order of path. `pattern` chooses them by name.
    """

    _syntax_fix = "Put one whole record on each line or, for an array, use JsonSource."
    _array_fix = " This line is an array: for an array of records, use JsonSource."

    def _read_rows(
        self, file: IO[bytes], position: FilePosition | None
    ) -> Iterator[Row | FailedItem]:
        text, parser = TextReader(file, self._encoding, position), self._parser()
        limit = self._limit
        for line, whole in enumerate(chain.from_iterable(text.lines(limit)), text.first_line):
            raw = whole.rstrip("\r\n")
            if len(raw) > limit:
                hint = "For an array, use JsonSource. " if raw.lstrip().startswith("[") else ""
                raise too_large(self._storage.name, line, limit, hint)
            if not raw or raw.isspace():
                text.pass_over(whole)
                continue
            row = self._row(parser, text, line, raw)
            if position is not None:
                if position.state is None:
                    text.remember()
                text.mark(whole, line)
            yield row


def _checked_keys(records: str | Sequence[str]) -> list[str]:
    keys = records.split(".") if isinstance(records, str) else records
    if not isinstance(keys, list | tuple) or not all(isinstance(key, str) and key for key in keys):
        raise ConfigurationError(
            f"records must be the keys that lead to the list, such as 'data.items', not {records!r}."
        )
    return list(keys)


_FIX = "Convert the value in a transform, or pass dumps=."


class _JsonSink(FileSink):
    def __init__(
        self,
        path: PathOrFile,
        *,
        dumps: Dumps | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(path, storage_options)
        self._dumps = dumps


class JsonLinesSink(_JsonSink):
    """Writes rows, or lists of rows, one on each line. The file is replaced when the run succeeds.

    A pydantic model is written by its own JSON settings. `dumps` replaces the writer of one row.
    A row that has no JSON form, such as one with NaN, fails the run with a `RowError`.
    """

    _appends = True

    def _open_writer(self, file: IO[bytes], state: Any) -> RowWriter:
        line_is_open = bool(state and state["line_is_open"])
        return _LineWriter(file, self._dumps, line_is_open)

    def _state_after(self, file: IO[bytes]) -> Any:
        text = TextReader(file, "utf-8", None)
        if text.read().lstrip().startswith(("[\n", "[\r")) or text.encoding != "utf-8":
            raise CheckpointError(
                f"Rows cannot be added to {self._storage.name}: it is not JSON Lines in UTF-8. "
                "Convert it, or write to another path."
            )
        return {"line_is_open": not ends_in_line_end(file, "utf-8")}


class JsonSink(_JsonSink):
    """Writes rows, or lists of rows, as one array. Otherwise it is like `JsonLinesSink`."""

    def _open_writer(self, file: IO[bytes], state: Any) -> RowWriter:
        return _ArrayWriter(file, self._dumps, bool(state and state["has_rows"]))


class _LineWriter:
    def __init__(self, file: IO[bytes], dumps: Dumps | None, line_is_open: bool) -> None:
        self._file, self._dumps, self._line_is_open = file, dumps, line_is_open

    def write(self, row: Any) -> None:
        line = to_json(row, self._dumps, _FIX).rstrip()
        if self._dumps is not None and (b"\n" in line or b"\r" in line):
            raise InvalidValue("dumps= gave more than one line. Turn its indentation off.")
        self._file.write(b"\n" + line + b"\n" if self._line_is_open else line + b"\n")
        self._line_is_open = False

    def state(self) -> Any:
        return {"line_is_open": self._line_is_open}

    def finish(self) -> None:
        pass


class _ArrayWriter:
    def __init__(self, file: IO[bytes], dumps: Dumps | None, has_rows: bool) -> None:
        self._file, self._dumps, self._has_rows = file, dumps, has_rows

    def write(self, row: Any) -> None:
        self._file.write((b",\n" if self._has_rows else b"[\n") + to_json(row, self._dumps, _FIX))
        self._has_rows = True

    def state(self) -> Any:
        return {"has_rows": self._has_rows}

    def finish(self) -> None:
        self._file.write(b"\n]\n" if self._has_rows else b"[]\n")
