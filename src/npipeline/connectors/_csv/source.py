"""Reads CSV files one row at a time. A bad value in a column that is not read is no error."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import IO, Any, Literal

from npipeline import ConfigurationError, FailedItem
from npipeline.connectors._csv.cells import CellReader, ValueFormat
from npipeline.connectors._csv.header import (
    CsvTable,
    TableOptions,
    find_table,
    match_fields,
    refuse_duplicates,
    stray_quotes,
)
from npipeline.connectors._csv.records import (
    CsvRecord,
    Dialect,
    RecordReader,
    check_dialect,
    trim,
    unescape_formula,
)
from npipeline.connectors._errors import FileFormatError, InvalidValue
from npipeline.connectors._files.listing import PartitionFields, with_partition
from npipeline.connectors._files.positions import FilePosition
from npipeline.connectors._files.source import MAX_RECORD_SIZE
from npipeline.connectors._files.storage import PathOrFile
from npipeline.connectors._files.text import TextReader, TextSource, is_undecoded, wrong_encoding
from npipeline.connectors._rows import Field, Row, columns_option, fields_of, row_builder
from npipeline.extend import require_count


class _Default(str):
    """Marks a default value, so that we can tell it from the same value passed on purpose."""


_DEFAULT_QUOTE = _Default('"')


class CsvSource(TextSource[Row]):
    """Reads the rows of a CSV file in order, as dicts of text or as instances of `row_type`.

    The delimiter and the header are found unless they are given, and a byte order mark overrides
    `encoding`. `columns` names the columns of a file that has no header or, with `header_line`,
    replaces the header's names. `quote=None` makes quotes ordinary text; `escape` makes the
    character after it ordinary text. `decimal`, `day_first` and `date_format` settle ambiguous values.

    A row that cannot be read is a `RowError` for the source's policy, and the other rows go on. An
    unclear header or an oversized record ends the stream with a `FileFormatError`.

    `path` may be a folder, whose files are read in order of path. `pattern` chooses them by name.
    """

    def __init__(
        self,
        path: PathOrFile,
        row_type: type[Row] | None = None,
        *,
        pattern: str | None = None,
        delimiter: str | None = None,
        quote: str | None = _DEFAULT_QUOTE,
        escape: str | None = None,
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
        super().__init__(path, row_type, pattern, encoding, max_record_size, storage_options)
        if decimal not in (None, ".", ","):
            raise ConfigurationError(f"decimal must be '.' or ',', not {decimal!r}.")
        if header_line is not None:
            require_count("header_line", header_line)
        check_dialect(delimiter, quote, escape)
        self._options = TableOptions(
            delimiter=delimiter,
            quote=quote,
            escape=escape,
            checks_stray_quotes=isinstance(quote, _Default),
            header_line=header_line,
            columns=None if columns is None else columns_option("columns", columns),
            fields=None if row_type in (None, dict) else fields_of(row_type),
            unescapes=unescape_formulas,
        )
        self._build = row_builder(row_type)
        extra = getattr(row_type, "model_config", {}).get("extra")
        self._keeps_extras = extra in ("allow", "forbid")
        nulls = [null_values] if isinstance(null_values, str) else null_values
        self._value_format = ValueFormat(decimal, day_first, date_format, frozenset(["", *nulls]))

    def _read_rows(
        self, file: IO[bytes], position: FilePosition | None
    ) -> Iterator[Row | FailedItem]:
        text = TextReader(file, self._encoding, position)
        reader = RecordReader(text, self._storage.name, self._limit)
        options, partition = self._options, self._partition
        if options.fields:
            options = replace(options, fields=_not_required(options.fields, partition))
        if text.saved:
            table, sample = CsvTable(**text.saved["table"]), list[list[str]]()
        elif found := find_table(reader, text, options, self._storage.name):
            table, sample = found
        else:
            return
        learned: dict[str, Any] = dict(text.saved["learned"]) if text.saved else {}
        rows = self._row_reader(table, text.encoding, learned)
        dialect, records = rows.dialect, reader.records(rows.dialect)
        if isinstance(rows, TypedRowReader):
            rows.survey_numbers(sample)
            records = rows.with_dates_surveyed(records)
        convert, checks_stray_quotes, remembered = rows.row, self._options.checks_stray_quotes, None
        for line, last_line, raw, cells in records:
            try:
                if isinstance(cells, InvalidValue):
                    raise cells
                if not (cells and cells[0].strip()) and dialect.is_blank(cells, raw):
                    text.pass_over(raw)
                    continue
                if (
                    last_line > line
                    and checks_stray_quotes
                    and dialect.swallows_rows(cells, raw, len(table.names))
                ):
                    raise stray_quotes(line, last_line)
                row = convert(cells, raw)
                if partition and options.fields is None:
                    row = with_partition(row, partition)
            except InvalidValue as invalid:
                row = self._bad_row(invalid, line, raw)
            if position is not None:
                if learned != remembered:
                    remembered = dict(learned)
                    text.remember(table=table._asdict(), learned=remembered)
                text.mark(raw, last_line)
            yield row

    def _row_reader(self, table: CsvTable, encoding: str, learned: dict[str, Any]) -> RowReader:
        place = f"{self._storage.name}, line {table.line}"
        if self._options.fields is None:
            return RowReader(table, self._options, encoding, place)
        return TypedRowReader(
            table,
            self._options,
            encoding,
            place,
            build=self._build,
            partition=self._partition,
            keeps_extras=self._keeps_extras,
            value_format=self._value_format,
            learned=learned,
        )


def _not_required(fields: Sequence[Field], partition: PartitionFields) -> list[Field]:
    """Return `fields`, with those that the file's path gives marked as needing no column."""
    return [f._replace(required=False) if f.name in partition else f for f in fields]


_DATE_ROWS = 1000
"""We look at this many rows, at most, to infer whether the day or the month comes first."""
_LOOK_AHEAD_SIZE = 16 * 1024 * 1024
_RECORD_OVERHEAD = 200
"""This is added to the size of each buffered record, so that empty lines count too."""


class RowReader:
    """Turns the cells of each record into a dict of text."""

    def __init__(self, table: CsvTable, options: TableOptions, encoding: str, place: str) -> None:
        self.dialect = Dialect(
            options.delimiter or table.delimiter, options.quote, options.escape, table.padded
        )
        self._table, self._encoding, self._unescapes = table, encoding, options.unescapes
        self._names = options.columns or table.names
        self._used_columns: Sequence[int] = range(len(self._names))
        self._ignores_unnamed_end = False
        self._check_header(place)

    def row(self, cells: list[str], raw: str) -> Any:
        if len(cells) != len(self._names) or not raw.isascii():
            cells = self._checked(cells, raw)
        texts = map(unescape_formula, cells) if self._unescapes and "'" in raw else cells
        return dict(zip(self._names, texts, strict=True))

    def _check_header(self, place: str) -> None:
        self._refuse_undecoded_names(place)
        refuse_duplicates(self._names, place)

    def _refuse_undecoded_names(self, place: str) -> None:
        for number, name in enumerate(self._names, 1):
            if is_undecoded(name):
                invalid = wrong_encoding(self._encoding)
                raise FileFormatError(str(invalid.at(f"{place}, column {number}")))

    def _checked(self, cells: list[str], raw: str) -> list[str]:
        """Return one cell for each name. Refuse a row of another length, as its cells may be shifted."""
        named, found = len(self._names), len(cells)
        if named < found <= self._table.width and (
            self._ignores_unnamed_end or not "".join(cells[named:]).strip()
        ):
            cells = cells[:named]
        if len(cells) != named:
            raise InvalidValue(
                f"expected {named} cells, one for each column, but found {found}. Add the missing "
                f"cells, or put quotes around text that contains {self.dialect.delimiter!r}. If "
                "the header is further down, pass header_line=."
            )
        if is_undecoded(raw):
            for index in self._used_columns:
                if is_undecoded(cells[index]):
                    raise wrong_encoding(self._encoding, self._names[index])
        return cells


class TypedRowReader(RowReader):
    """Parses the cells of each record, and passes them to `build` to make a `row_type` instance."""

    def __init__(
        self,
        table: CsvTable,
        options: TableOptions,
        encoding: str,
        place: str,
        *,
        build: Callable[[Any], Any],
        partition: PartitionFields,
        keeps_extras: bool,
        value_format: ValueFormat,
        learned: dict[str, Any],
    ) -> None:
        self._fields, self._keeps_extras = options.fields or [], keeps_extras
        self._partition = partition
        super().__init__(table, options, encoding, place)
        self._build, self._learned = build, learned
        in_file = {field.name for field in self._columns if field}
        if added := {name: value for name, value in partition.items() if name not in in_file}:
            self._build = lambda values: build(values | added)
        self._used_columns = [index for index, field in enumerate(self._columns) if field]
        self._ignores_unnamed_end = table.rows_are_full and not keeps_extras
        self._cells = CellReader(self._columns, value_format, self.dialect.delimiter, learned)
        self.survey_numbers = self._cells.survey_numbers

    def _check_header(self, place: str) -> None:
        try:
            columns = match_fields(self._names, _not_required(self._fields, self._partition), place)
        except FileFormatError:
            self._refuse_undecoded_names(place)
            raise
        # If the file does have a column for such a field, its cells are required as usual.
        declared = {field.name: field for field in self._fields}
        columns = [field and declared[field.name] for field in columns]
        # A name that cannot be decoded may be that of a field which would get its default instead.
        if self._keeps_extras or sum(map(bool, columns)) < len(self._fields):
            self._refuse_undecoded_names(place)
        if self._keeps_extras:
            pairs = zip(columns, self._names, strict=True)
            columns = [field or Field(name, str, required=False) for field, name in pairs]
            refuse_duplicates([field and field.name for field in columns], place)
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
            texts = list(map(unescape_formula, texts))
        try:
            return self._build(self._cells.read(texts, quoted))
        except InvalidValue as invalid:
            for field, name in zip(self._columns, self._names, strict=True):
                if field and field.name == invalid.column:
                    invalid.column = name
                    break
            raise

    def with_dates_surveyed(self, records: Iterator[CsvRecord]) -> Iterator[CsvRecord]:
        """Yield the same records, but read ahead at the first date like 03/04/2026 to infer its order."""
        return chain(self._survey(records), records) if self._cells.infers_date_order else records

    def _survey(self, records: Iterator[CsvRecord]) -> Iterator[CsvRecord]:
        learned, held, size, failure = self._learned, list[CsvRecord](), 0, None
        left = learned.get("date rows left", _DATE_ROWS)
        try:
            while left and size < _LOOK_AHEAD_SIZE and (record := next(records, None)):
                _, _, raw, cells = record
                is_row = isinstance(cells, InvalidValue) or not self.dialect.is_blank(cells, raw)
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
        except Exception as error:  # We raise it after the rows before it.
            failure = error
        learned["date rows left"] = 0
        yield from held
        if failure:
            raise failure
