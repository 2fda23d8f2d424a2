"""Reads CSV files."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import IO, Any, Literal

from npipeline import ConfigurationError, FailedItem
from npipeline.connectors import _csv_layout as layouts
from npipeline.connectors._cells import CellReader, Spelling
from npipeline.connectors._csv_records import RecordReader, in_quotes, is_blank, trim
from npipeline.connectors._errors import FileFormatError, Unfit, require_positive
from npipeline.connectors._files import (
    MAX_RECORD_SIZE,
    FileSource,
    Row,
    is_undecoded,
    reading_encoding,
    wrong_encoding,
)
from npipeline.connectors._formulas import unescape
from npipeline.connectors._rows import Field, columns_option, fields_of, row_builder
from npipeline.connectors._storage import Target


class CsvSource(FileSource[Row]):
    """The rows of a CSV file: dicts of text, or instances of `row_type`.

    The delimiter and the header are found unless they are given. `columns` names the columns of a
    file that has no header or, with `header_line`, replaces the header's names. `decimal`,
    `day_first` and `date_format` settle ambiguous values.
    """

    def __init__(
        self,
        path: Target,
        row_type: type[Row] | None = None,
        *,
        delimiter: str | None = None,
        encoding: str = "utf-8",
        header_line: int | None = None,
        columns: Sequence[str] | None = None,
        decimal: Literal[".", ","] | None = None,
        day_first: bool | None = None,
        date_format: str | None = None,
        null_values: Iterable[str] = (),
        unescape_formulas: bool = True,
        max_record_size: int = MAX_RECORD_SIZE,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(path, storage_options)
        if decimal not in (None, ".", ","):
            raise ConfigurationError(f"decimal must be '.' or ',', not {decimal!r}.")
        self._fields = None if row_type in (None, dict) else fields_of(row_type)
        self._build = row_builder(row_type)
        self._keeps_extras = getattr(row_type, "model_config", {}).get("extra") in (
            "allow",
            "forbid",
        )
        self._delimiter = None if delimiter is None else layouts.checked_delimiter(delimiter)
        self._encoding = reading_encoding(encoding)
        self._header_line = (
            None if header_line is None else require_positive("header_line", header_line)
        )
        self._columns = None if columns is None else columns_option("columns", columns)
        nulls = [null_values] if isinstance(null_values, str) else null_values
        self._spelling = Spelling(decimal, day_first, date_format, frozenset(["", *nulls]))
        self._unescapes = unescape_formulas
        self._limit = require_positive("max_record_size", max_record_size)

    def _read(self, file: IO[bytes]) -> Iterator[Row | FailedItem]:
        text = io.TextIOWrapper(file, self._encoding, "surrogateescape", newline="")
        try:
            yield from self._read_table(RecordReader(text, self._storage.name, self._limit))
        finally:
            if not file.closed:
                text.detach()  # or it would close a file that may be the caller's

    def _read_table(self, reader: RecordReader) -> Iterator[Row | FailedItem]:
        skipped = (self._header_line or 1) - 1
        reader.skip(skipped)
        head = reader.head()
        if not head and (self._header_line or (self._fields and not self._columns)):
            raise FileFormatError(
                f"{self._place(skipped + 1)}: the file is empty here, where its header should be. "
                "Check that it was written in full."
            )
        while head and all(map(layouts.is_empty, head)):
            skipped += len(head)
            reader.skip(len(head))
            head = reader.head()
        layout = self._find_layout(head, skipped) if head else None
        if layout is None:
            return
        start, delimiter = layout
        reader.skip(start)
        padded = self._fields is not None or f"{delimiter} " in head[start]
        records = reader.records(delimiter, padded)
        place = self._place(skipped + start + 1)
        names, width = self._columns or [], len(self._columns or [])
        if self._columns is None or self._header_line:
            names, width = self._read_header(*next(records)[1:], place, padded)
        rows = layouts.sample(head, start, delimiter)
        sample = (cells for cells in rows if len(names) <= len(cells) <= width)
        # A writer that quotes all text, as its header shows, also writes "" for no value.
        marks_empty_text = not head[start].startswith('"')
        convert = self._converter(names, delimiter, place, sample, marks_empty_text)
        for line, raw, cells in records:
            try:
                if isinstance(cells, Unfit):
                    raise cells
                if is_blank(cells, raw):
                    continue
                if len(cells) != len(names):
                    cells = _fit(cells, len(names), width, delimiter)
                if is_undecoded(raw):
                    pairs = zip(names, cells, strict=True)
                    column = next((name for name, cell in pairs if is_undecoded(cell)), None)
                    raise wrong_encoding(self._encoding, column)
                row = convert(cells, raw)
            except Unfit as unfit:
                row = self._bad_row(unfit, line, raw)
            yield row

    def _find_layout(self, head: list[str], skipped: int) -> layouts.Layout | None:
        if "\0" in head[0] and ("\0" in head[0][:2] or is_undecoded(head[0])):
            raise FileFormatError(
                f"{wrong_encoding(self._encoding).at(self._place(skipped + 1))} If it is a "
                "workbook, save it as CSV; if it is gzip, end its name in .gz."
            )
        declared = layouts.declared_delimiter(head[0])
        delimiters = self._delimiter or declared or layouts.DELIMITERS
        first = 1 if declared else 0
        starts = [index for index in range(first, len(head)) if not layouts.is_empty(head[index])]
        if not starts:
            return None
        if self._fields is None or self._columns is not None:
            place = self._place(skipped + starts[0] + 1)
            return layouts.find_by_shape(head, starts[0], delimiters, place)
        starts = starts[:1] if self._header_line else starts
        return layouts.find_by_fields(head, starts, delimiters, self._fields)

    def _read_header(
        self, raw: str, cells: list[str] | Unfit, place: str, padded: bool
    ) -> tuple[list[str], int]:
        """The columns' names, and the header's width with any unnamed cells at its end."""
        if isinstance(cells, Unfit):
            raise FileFormatError(str(cells.at(place)))
        if self._columns is not None:
            return self._columns, len(self._columns)
        for number, cell in enumerate(cells, 1):
            if is_undecoded(cell):
                unfit = wrong_encoding(self._encoding)
                raise FileFormatError(str(unfit.at(f"{place}, column {number}")))
        names = trim(cells, in_quotes(cells, raw, padded))
        while names and not names[-1]:
            names.pop()
        names = [name or f"column_{number}" for number, name in enumerate(names, 1)]
        names = list(map(unescape, names)) if self._unescapes else names
        layouts.refuse_duplicates(names, names, place)
        return names, len(cells)

    def _converter(
        self,
        names: list[str],
        delimiter: str,
        place: str,
        sample: Iterable[list[str]],
        marks_empty_text: bool,
    ) -> Callable[[list[str], str], Any]:
        unescapes, build = self._unescapes, self._build

        def untyped(cells: list[str], raw: str) -> dict[str, str]:
            texts = map(unescape, cells) if unescapes and "'" in raw else cells
            return dict(zip(names, texts, strict=True))

        if self._fields is None:
            return untyped
        fields = layouts.match_fields(names, self._fields, place)
        if self._keeps_extras:
            pairs = zip(fields, names, strict=True)
            fields = [field or Field(name, str, required=False) for field, name in pairs]
        headers = {field.name: name for field, name in zip(fields, names, strict=True) if field}
        reader = CellReader(fields, self._spelling, delimiter)
        reader.survey(sample)

        def typed(cells: list[str], raw: str) -> Any:
            texts = list(map(str.strip, cells))
            quoted: Sequence[bool] = ()
            if '"' in raw and (texts != cells or '""' in raw):
                quoted = in_quotes(cells, raw)
                texts = trim(cells, quoted)
                # A row of nothing but "" is how a sink writes one that has no values.
                if not marks_empty_text or (all(quoted) and not any(cells)):
                    quoted = ()
            if unescapes and "'" in raw:
                texts = list(map(unescape, texts))
            try:
                return build(reader.read(texts, quoted))
            except Unfit as unfit:
                unfit.column = headers.get(unfit.column or "", unfit.column)
                raise

        return typed

    def _place(self, line: int) -> str:
        return f"{self._storage.name}, line {line}"


def _fit(cells: list[str], named: int, width: int, delimiter: str) -> list[str]:
    """Drops the empty cells under a header's unnamed end. Any other misfit may be a shifted row."""
    if named < len(cells) <= width and not "".join(cells[named:]).strip():
        return cells[:named]
    raise Unfit(
        f"expected {named} cells, one for each column, but found {len(cells)}. Add the missing "
        f"cells, or put quotes around text that contains {delimiter!r}. If the header is further "
        "down, pass header_line=."
    )
