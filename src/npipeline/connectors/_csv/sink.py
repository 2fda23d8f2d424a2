"""Writes CSV files that `CsvSource` reads back. A row is written whole or not at all."""

from __future__ import annotations

import codecs
import csv
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from datetime import date, datetime
from decimal import Decimal
from itertools import chain
from typing import IO, Any

from npipeline import CheckpointError, ConfigurationError
from npipeline._text import brief
from npipeline.connectors._csv.header import DELIMITERS
from npipeline.connectors._csv.records import (
    Dialect,
    check_dialect,
    escape_formula,
    unescape_formula,
)
from npipeline.connectors._errors import InvalidValue
from npipeline.connectors._files.outputs import RowWriter
from npipeline.connectors._files.sink import FileSink
from npipeline.connectors._files.source import MAX_RECORD_SIZE
from npipeline.connectors._files.storage import PathOrFile
from npipeline.connectors._files.text import (
    TextReader,
    checked_encoding,
    ends_in_line_end,
    is_undecoded,
)
from npipeline.connectors._rows import (
    as_mapping,
    column_names,
    columns_of,
    columns_option,
    jsonable,
    unexpected_column,
)

_SAMPLE_ROWS = 20_000
_SAMPLE_SIZE = 32 * 1024 * 1024
"""The rows that decide the columns may hold this many characters in all."""


class CsvSink(FileSink):
    """Writes rows, or lists of rows, and replaces the file only when the run succeeds.

    The columns are `columns` or those of `row_type`. Otherwise they are all those of the first
    20,000 rows, which are held until then. A row with another column, or with a value that cannot
    be written, fails the run with a `RowError`. `quote` and `escape` are as for `CsvSource`.
    """

    _appends = True

    def __init__(
        self,
        path: PathOrFile,
        row_type: type | None = None,
        *,
        columns: Sequence[str] | None = None,
        delimiter: str = ",",
        quote: str | None = '"',
        escape: str | None = None,
        encoding: str = "utf-8",
        escape_formulas: bool = True,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(path, storage_options)
        if columns is None and row_type is not None:
            columns = columns_of(row_type)
        self._columns = None if columns is None else columns_option("columns", columns)
        check_dialect(delimiter or "", quote, escape)
        self._dialect = Dialect(delimiter, quote, escape, padded=False)
        self._encoding = checked_encoding(encoding)
        self._escapes_formulas = escape_formulas
        self._lines = LineFormatter(self._dialect, escape_formulas)
        try:
            _check_encodable(self._lines.header(self._columns or []), self._encoding)
        except InvalidValue as invalid:
            raise ConfigurationError(f"columns: {invalid.problem}") from None

    def _open_writer(self, file: IO[bytes], state: Any) -> RowWriter:
        if state is not None and (
            state["options"] != self._options()
            or not set(self._columns or ()) <= set(state["columns"])
        ):
            raise CheckpointError(
                f"{self._storage.name} was begun with other columns, or another delimiter=, quote=, "
                "escape= or encoding=. Put them back, or start over with `npipeline checkpoint reset`."
            )
        state = state or self._state(self._columns or [], self._encoding, has_header=False)
        return _CsvWriter(file, self._lines, state)

    def _state_after(self, file: IO[bytes]) -> Any:
        text = TextReader(file, self._encoding, None)
        try:
            rows = self._dialect.split(chain.from_iterable(text.lines(MAX_RECORD_SIZE)))
            header = next(filter(None, rows), None)
            if header is None:
                return None
            names = column_names(
                map(unescape_formula, header) if self._escapes_formulas else header
            )
        except (csv.Error, UnicodeError, InvalidValue):
            names = []
        missing = [name for name in self._columns or () if name not in names]
        if not names or is_undecoded("".join(names)) or missing:
            problem = (
                f"no column {brief(missing[0])}" if names and missing else "no readable header"
            )
            raise CheckpointError(
                f"Rows cannot be added to {self._storage.name}: it has {problem}. Check delimiter= "
                "and encoding=, add the column to the file, or write to another path."
            )
        state = self._state(names, text.encoding, has_header=True)
        return state | {"line_is_open": not ends_in_line_end(file, text.encoding)}

    def _options(self) -> list[Any]:
        return [*self._dialect[:3], self._encoding]

    def _state(self, columns: list[str], encoding: str, has_header: bool) -> dict[str, Any]:
        return {
            "options": self._options(),
            "encoding": encoding,
            "columns": columns,
            "has_header": has_header,
            "line_is_open": False,
            "held": None if columns else [],
        }


class _CsvWriter:
    def __init__(self, file: IO[bytes], lines: LineFormatter, state: dict[str, Any]) -> None:
        self._file, self._lines, self._first_state = file, lines, state
        self._encoding: str = state["encoding"]
        self._encoder = codecs.getincrementalencoder(self._encoding)()
        self._columns = dict.fromkeys(state["columns"])
        self._has_header: bool = state["has_header"]
        self._line_is_open: bool = state["line_is_open"]
        self._held: list[Any] | None = None if state["held"] is None else list(state["held"])
        """Until the columns are decided, this buffers each row's line and its number of cells."""
        self._held_size = sum(len(line) for line, _ in self._held or ())
        if self._has_header:
            self._encoder.setstate(0)  # This avoids a second byte order mark.

    def write(self, row: Any) -> None:
        values, columns = as_mapping(row), self._columns
        if not values.keys() <= columns.keys():
            if self._held is None:
                raise unexpected_column(values, columns, "list every column in columns=")
            added = column_names(name for name in values if name not in columns)
            _check_encodable(self._lines.header(added), self._encoding)
            columns = columns | dict.fromkeys(added)
        # A dict's "" may be an empty cell that was read as text, so it stays an empty cell.
        is_typed = values is not row and not isinstance(row, Mapping)
        line = self._lines.row(values, columns, is_typed)
        if not line.isascii():
            _check_encodable(line, self._encoding)
        if self._held is None:
            if self._line_is_open or not self._has_header:
                self._begin()
            self._file.write(self._encoder.encode(line + "\r\n"))
            return
        self._columns = columns
        self._held.append([line, len(columns)])
        self._held_size += len(line)
        if len(self._held) >= _SAMPLE_ROWS or self._held_size >= _SAMPLE_SIZE:
            self._begin()

    def state(self) -> Any:
        return self._first_state | {
            "columns": list(self._columns),
            "has_header": self._has_header,
            "line_is_open": self._line_is_open,
            "held": None if self._held is None else list(self._held),
        }

    def finish(self) -> None:
        # We never leave an empty file. It looks like a failed export, and a typed source refuses
        # it.
        if not self._has_header:
            self._begin()

    def _begin(self) -> None:
        """Write the header and the buffered rows, or end the last line of an existing file."""
        lines = ["" if self._has_header else self._lines.header(list(self._columns))]
        width = len(self._columns)
        for line, count in self._held or ():
            lines.append(line if count == width else self._lines.widened(line, count, width))
        self._file.write(self._encoder.encode("\r\n".join(lines) + "\r\n"))
        self._has_header, self._line_is_open, self._held = True, False, None


def _check_encodable(text: str, encoding: str) -> None:
    try:
        text.encode(encoding)
    except UnicodeEncodeError:
        raise InvalidValue(
            f"a character cannot be written as {encoding}. Remove it, or pass another encoding=."
        ) from None


_LOOKS_GROUPED = re.compile(r"-?[1-9][0-9]{0,2}\.[0-9]{3}").fullmatch
"""This matches a number such as 1.234, which a reader of decimal commas would take for 1234."""


class LineFormatter:
    """Formats rows as lines of CSV, so that no cell can be misread or run as a formula.

    We do not use `csv.writer`, because it cannot be told to quote text that has spaces around it,
    or that holds another delimiter which a reader might detect.
    """

    def __init__(self, dialect: Dialect, escapes_formulas: bool) -> None:
        self._delimiter, self._quote, self._escape, _ = dialect
        self._escapes_formulas = escapes_formulas
        self._empty_text = (self._quote or "") * 2
        marks = re.escape("".join(filter(None, (self._delimiter, self._quote, self._escape))))
        misleading = rf"\0\ufeff{re.escape(DELIMITERS)}" if self._quote else ""
        self._is_special = re.compile(rf"[\r\n{marks}{misleading}]").search
        escaped = re.escape(self._quote + (self._escape or "")) if self._quote else rf"\r\n{marks}"
        self._to_escape = re.compile(f"[{escaped}]")

    def header(self, names: list[str]) -> str:
        return self.row({name: name for name in names}, names, False) if names else ""

    def row(self, values: Mapping[Any, Any], columns: Iterable[str], marks_empty_text: bool) -> str:
        """Return the row as a line with no line ending. Raise `InvalidValue` if a value cannot be written."""
        empty_text = self._empty_text if marks_empty_text else ""
        cells = [self._cell(values.get(name), name, empty_text) for name in columns]
        line = self._delimiter.join(cells)
        if self._quote is None:
            if not "".join(cells).strip():
                raise InvalidValue("a row with no values would be an empty line. Leave quote= out.")
        elif not any(cells):  # A row of only delimiters would be skipped as an empty line.
            return self._delimiter.join([self._empty_text] * len(cells))
        elif (
            self._delimiter == "\t" and line.count("\t") >= len(cells) and re.search("[\r\n]", line)
        ):
            # With every cell quoted, a reader does not take the lines for rows between stray quotes.
            quote = self._quote
            return "\t".join(
                cell if cell[:1] in ("", quote) else quote + cell + quote for cell in cells
            )
        return line

    def widened(self, line: str, count: int, wanted: int) -> str:
        """Pad a line of `count` cells with empty ones, so that it has `wanted` cells."""
        if line == self._delimiter.join([self._empty_text] * count):
            return self._delimiter.join([self._empty_text] * wanted)
        return line + self._delimiter * (wanted - count)

    def _cell(self, value: Any, column: str, empty_text: str) -> str:
        kind = type(value)
        if kind is str:
            if not value:
                return empty_text
            text: str = value
            if text[0].isalnum():  # Most text starts this way, and so cannot be a formula.
                if text[-1].isspace() or self._is_special(text):
                    return self._quoted(text, column)
                return text
            if self._escapes_formulas:
                text = escape_formula(text)
        elif value is None:
            return ""
        elif kind is int or kind is float or kind is Decimal:
            text = str(value)
            if self._delimiter != "," and _LOOKS_GROUPED(text):
                text += "0"
        elif kind is bool:
            text = "true" if value else "false"
        elif kind is date or kind is datetime:
            text = value.isoformat()
        else:
            return self._cell(_simplified(value, column), column, empty_text)
        if self._is_special(text) or text != text.strip():
            return self._quoted(text, column)
        return text

    def _quoted(self, text: str, column: str) -> str:
        quote, escape = self._quote or "", self._escape
        if escape:
            return quote + self._to_escape.sub(lambda mark: escape + mark[0], text) + quote
        if quote:
            return quote + text.replace(quote, quote + quote) + quote
        if self._is_special(text):
            raise InvalidValue(
                "the text has the delimiter or a line break in it. Pass escape=, or leave quote= out.",
                column,
            )
        return text


def _simplified(value: Any, column: str) -> object:
    try:
        simple = jsonable(value)
    except InvalidValue as invalid:
        invalid.column = column
        raise
    # Through JSON, a subclass of str or float comes back as the base class.
    text = json.dumps(simple, ensure_ascii=False)
    return text if isinstance(simple, dict | list) else json.loads(text)
