"""Turns the records of one CSV table into rows. A column that nobody asked for refuses nothing."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any

from npipeline.connectors._csv import layout as layouts
from npipeline.connectors._csv.cells import CellReader, Spelling
from npipeline.connectors._csv.formulas import unescape
from npipeline.connectors._csv.records import Dialect, Record, trim
from npipeline.connectors._csv.table import Table, TableOptions
from npipeline.connectors._errors import FileFormatError, Unfit
from npipeline.connectors._files.text import is_undecoded, wrong_encoding
from npipeline.connectors._rows import Field

_DATE_ROWS = 1000
"""A date in this many first rows can settle the order of day and month."""
_LOOK_AHEAD_SIZE = 16 * 1024 * 1024
_RECORD_OVERHEAD = 200
"""What holding a record costs besides its text, so that empty lines count too."""


class RowReader:
    """Gives dicts of text."""

    def __init__(self, table: Table, options: TableOptions, encoding: str, place: str) -> None:
        self.dialect = Dialect(
            options.delimiter or table.delimiter, options.quote, options.escape, table.padded
        )
        self._table, self._encoding, self._unescapes = table, encoding, options.unescapes
        self._names = options.columns or table.names
        self._asked: Sequence[int] = range(len(self._names))
        self._ignores_unnamed_end = False
        self._check_header(place)

    def row(self, cells: list[str], raw: str) -> Any:
        """Raises `Unfit` for a bad row."""
        if len(cells) != len(self._names) or not raw.isascii():
            cells = self._checked(cells, raw)
        texts = map(unescape, cells) if self._unescapes and "'" in raw else cells
        return dict(zip(self._names, texts, strict=True))

    def _check_header(self, place: str) -> None:
        self._refuse_undecoded_names(place)
        layouts.refuse_duplicates(self._names, place)

    def _refuse_undecoded_names(self, place: str) -> None:
        for number, name in enumerate(self._names, 1):
            if is_undecoded(name):
                unfit = wrong_encoding(self._encoding)
                raise FileFormatError(str(unfit.at(f"{place}, column {number}")))

    def _checked(self, cells: list[str], raw: str) -> list[str]:
        """One cell for each name. A row of any other length may have shifted, and is refused."""
        named, found = len(self._names), len(cells)
        if named < found <= self._table.width and (
            self._ignores_unnamed_end or not "".join(cells[named:]).strip()
        ):
            cells = cells[:named]
        if len(cells) != named:
            raise Unfit(
                f"expected {named} cells, one for each column, but found {found}. Add the missing "
                f"cells, or put quotes around text that contains {self.dialect.delimiter!r}. If "
                "the header is further down, pass header_line=."
            )
        if is_undecoded(raw):
            for index in self._asked:
                if is_undecoded(cells[index]):
                    raise wrong_encoding(self._encoding, self._names[index])
        return cells


class TypedRowReader(RowReader):
    """Gives what `build` makes of the fields' values. It adds to `learned` as it reads."""

    def __init__(
        self,
        table: Table,
        options: TableOptions,
        encoding: str,
        place: str,
        *,
        build: Callable[[Any], Any],
        keeps_extras: bool,
        spelling: Spelling,
        learned: dict[str, Any],
    ) -> None:
        self._fields, self._keeps_extras = options.fields or [], keeps_extras
        super().__init__(table, options, encoding, place)
        self._build, self._learned = build, learned
        self._asked = [index for index, field in enumerate(self._columns) if field]
        self._ignores_unnamed_end = table.rows_are_full and not keeps_extras
        self._cells = CellReader(self._columns, spelling, self.dialect.delimiter, learned)
        self.survey_numbers = self._cells.survey_numbers

    def _check_header(self, place: str) -> None:
        try:
            columns = layouts.match_fields(self._names, self._fields, place)
        except FileFormatError:
            self._refuse_undecoded_names(place)
            raise
        # A name that cannot be decoded may be that of a field which would get its default instead.
        if self._keeps_extras or sum(map(bool, columns)) < len(self._fields):
            self._refuse_undecoded_names(place)
        if self._keeps_extras:
            pairs = zip(columns, self._names, strict=True)
            columns = [field or Field(name, str, required=False) for field, name in pairs]
            layouts.refuse_duplicates([field and field.name for field in columns], place)
        self._columns = columns

    def row(self, cells: list[str], raw: str) -> Any:
        if len(cells) != len(self._names) or not raw.isascii():
            cells = self._checked(cells, raw)
        texts = list(map(str.strip, cells))
        quoted: Sequence[bool] = ()
        quote = self.dialect.quote
        if quote and quote in raw and (texts != cells or quote + quote in raw):
            quoted = self.dialect.in_quotes(cells, raw)
            texts = trim(cells, quoted)
            # A row of nothing but "" is how a sink writes one that has no values.
            if not self._table.marks_empty_text or (all(quoted) and not any(cells)):
                quoted = ()
        if self._unescapes and "'" in raw:
            texts = list(map(unescape, texts))
        try:
            return self._build(self._cells.read(texts, quoted))
        except Unfit as unfit:
            for field, name in zip(self._columns, self._names, strict=True):
                if field and field.name == unfit.column:
                    unfit.column = name
                    break
            raise

    def with_dates_surveyed(self, records: Iterator[Record]) -> Iterator[Record]:
        """The same records. At the first date that could be either way round, it looks ahead."""
        return chain(self._survey(records), records) if self._cells.settles_dates else records

    def _survey(self, records: Iterator[Record]) -> Iterator[Record]:
        learned, held, size, failure = self._learned, list[Record](), 0, None
        left = learned.get("date rows left", _DATE_ROWS)
        try:
            while left and size < _LOOK_AHEAD_SIZE and (record := next(records, None)):
                _, _, raw, cells = record
                is_row = isinstance(cells, Unfit) or not self.dialect.is_blank(cells, raw)
                left -= is_row
                fits = (
                    isinstance(cells, list) and len(self._names) <= len(cells) <= self._table.width
                )
                if (fits and self._cells.survey_dates(cells)) or held:  # type: ignore[arg-type]
                    held.append(record)
                    size += len(raw) + _RECORD_OVERHEAD
                else:
                    learned["date rows left"] = left
                    yield record
        except Exception as error:  # it is raised in its turn, after the rows before it
            failure = error
        learned["date rows left"] = 0
        yield from held
        if failure:
            raise failure
