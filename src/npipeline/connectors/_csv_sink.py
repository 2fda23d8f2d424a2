"""Writes CSV files."""

from __future__ import annotations

import codecs
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import date, datetime
from decimal import Decimal
from typing import IO, Any

from npipeline.connectors._csv_layout import DELIMITERS, checked_delimiter
from npipeline.connectors._errors import Unfit, brief
from npipeline.connectors._files import FileSink, WriteRow, checked_encoding
from npipeline.connectors._formulas import escape
from npipeline.connectors._rows import (
    as_mapping,
    column_names,
    columns_of,
    columns_option,
    jsonable,
    unexpected_column,
)
from npipeline.connectors._storage import Target

_LOOKS_GROUPED = re.compile(r"-?[1-9][0-9]{0,2}\.[0-9]{3}").fullmatch
"""Where commas do not separate cells they may be decimal marks, and 1.234 may mean 1234."""


class CsvSink(FileSink):
    """Writes rows, or lists of rows, and replaces the file only when the run succeeds.

    The columns are `columns`, those of `row_type`, or those of the first row.
    """

    def __init__(
        self,
        path: Target,
        row_type: type | None = None,
        *,
        columns: Sequence[str] | None = None,
        delimiter: str = ",",
        encoding: str = "utf-8",
        escape_formulas: bool = True,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(path, storage_options)
        if columns is None and row_type is not None:
            columns = columns_of(row_type)
        self._columns = None if columns is None else columns_option("columns", columns)
        self._delimiter = checked_delimiter(delimiter)
        self._encoding = checked_encoding(encoding)
        self._escapes = escape_formulas
        # csv.writer cannot be told to quote padded text, or delimiters that a reader might detect.
        special = re.escape(DELIMITERS + delimiter)
        self._needs_quotes = re.compile(rf'["\r\n\0\ufeff{special}]').search

    @contextmanager
    def _writer(self, file: IO[bytes]) -> Iterator[WriteRow]:
        encode = codecs.getincrementalencoder(self._encoding)().encode
        columns: dict[str, None] = {}

        def write_line(cells: list[str]) -> None:
            # A row of bare delimiters would be read as an empty line, and skipped.
            line = self._delimiter.join(cells if any(cells) else ['""'] * len(cells))
            try:
                file.write(encode(line + "\r\n"))
            except UnicodeEncodeError as error:
                raise Unfit(
                    f"{brief(error.object[error.start : error.end])} cannot be written as "
                    f"{self._encoding}. Remove it, or pass another encoding=."
                ) from None

        def start(names: list[str]) -> None:
            columns.update(dict.fromkeys(names))
            write_line([self._cell(name, name) for name in names])

        def write(item: Any) -> None:
            row = as_mapping(item)
            if not columns:
                start(self._columns or column_names(row))
            if not row.keys() <= columns.keys():
                raise unexpected_column(row, columns, "list every column in columns=")
            # A dict's "" may be an empty cell that was read as text, so it stays an empty cell.
            empty_text = "" if isinstance(item, Mapping) else '""'
            write_line([self._cell(row.get(name), name, empty_text) for name in columns])

        yield write
        if not columns:
            try:
                # Never zero bytes: that is what a failed export leaves, and a typed source refuses it.
                start(self._columns or [])
            except Unfit as unfit:
                raise unfit.at(self._storage.name, 1) from None

    def _cell(self, value: Any, column: str, empty_text: str = "") -> str:
        kind = type(value)
        if kind is str:
            if not value:
                return empty_text
            text: str = escape(value) if self._escapes else value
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
        if self._needs_quotes(text) or text != text.strip():
            return '"' + text.replace('"', '""') + '"'
        return text


def _simplified(value: Any, column: str) -> object:
    try:
        simple = jsonable(value)
    except Unfit as unfit:
        unfit.column = column
        raise
    # Through JSON, a subclass of str or float comes back as the base class.
    text = json.dumps(simple, ensure_ascii=False)
    return text if isinstance(simple, dict | list) else json.loads(text)
