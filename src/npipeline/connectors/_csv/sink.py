"""Writes CSV files that `CsvSource` reads back. A row is written whole or not at all."""

from __future__ import annotations

import codecs
import csv
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import IO, Any

from npipeline import CheckpointError, ConfigurationError
from npipeline.connectors._csv.formulas import unescape
from npipeline.connectors._csv.lines import LineMaker
from npipeline.connectors._csv.records import Dialect, check_marks
from npipeline.connectors._errors import Unfit, brief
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
    unexpected_column,
)

_SAMPLE_ROWS = 20_000
_SAMPLE_SIZE = 32 * 1024 * 1024
"""Characters. Very long rows end the sample early."""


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
        check_marks(delimiter or "", quote, escape)
        self._dialect = Dialect(delimiter, quote, escape, padded=False)
        self._encoding = checked_encoding(encoding)
        self._escapes_formulas = escape_formulas
        self._lines = LineMaker(self._dialect, escape_formulas)
        try:
            _check_encodable(self._lines.header(self._columns or []), self._encoding)
        except Unfit as unfit:
            raise ConfigurationError(f"columns: {unfit.problem}") from None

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
            names = column_names(map(unescape, header) if self._escapes_formulas else header)
        except (csv.Error, UnicodeError, Unfit):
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
    def __init__(self, file: IO[bytes], lines: LineMaker, state: dict[str, Any]) -> None:
        self._file, self._lines, self._first_state = file, lines, state
        self._encoding: str = state["encoding"]
        self._encoder = codecs.getincrementalencoder(self._encoding)()
        self._columns = dict.fromkeys(state["columns"])
        self._has_header: bool = state["has_header"]
        self._line_is_open: bool = state["line_is_open"]
        self._held: list[Any] | None = None if state["held"] is None else list(state["held"])
        """While the columns are open: each row's line, and the number of cells in it."""
        self._held_size = sum(len(line) for line, _ in self._held or ())
        if self._has_header:
            self._encoder.setstate(0)  # as for a text file opened to append: no second BOM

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
        # Never zero bytes: that is what a failed export leaves, and a typed source refuses it.
        if not self._has_header:
            self._begin()

    def _begin(self) -> None:
        """Writes the header and the held rows, or ends the last line of an older file."""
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
        raise Unfit(
            f"a character cannot be written as {encoding}. Remove it, or pass another encoding=."
        ) from None
