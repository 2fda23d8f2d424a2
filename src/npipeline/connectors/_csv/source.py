"""Reads CSV files, one row at a time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import IO, Any, Literal

from npipeline import ConfigurationError, FailedItem
from npipeline.connectors._csv.cells import Spelling
from npipeline.connectors._csv.records import RecordReader, check_marks
from npipeline.connectors._csv.rows import RowReader, TypedRowReader
from npipeline.connectors._csv.table import Table, TableOptions, find_table, stray_quotes
from npipeline.connectors._errors import Unfit, require_positive
from npipeline.connectors._files.positions import FilePosition
from npipeline.connectors._files.source import MAX_RECORD_SIZE
from npipeline.connectors._files.storage import PathOrFile
from npipeline.connectors._files.text import TextReader, TextSource
from npipeline.connectors._rows import Row, columns_option, fields_of, row_builder


class _Default(str):
    """Tells an option that was left out from the same value passed on purpose."""


_USUAL_QUOTE = _Default('"')


class CsvSource(TextSource[Row]):
    """The rows of a CSV file, in order: dicts of text, or instances of `row_type`.

    The delimiter and the header are found unless they are given, and a byte order mark overrides
    `encoding`. `columns` names the columns of a file that has no header or, with `header_line`,
    replaces the header's names. `quote=None` makes quotes ordinary text; `escape` makes the
    character after it ordinary text. `decimal`, `day_first` and `date_format` settle ambiguous values.

    A row that cannot be read is a `RowError` for the source's policy, and the other rows go on. An
    unclear header or an oversized record ends the stream with a `FileFormatError`.
    """

    def __init__(
        self,
        path: PathOrFile,
        row_type: type[Row] | None = None,
        *,
        delimiter: str | None = None,
        quote: str | None = _USUAL_QUOTE,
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
        super().__init__(path, encoding, max_record_size, storage_options)
        if decimal not in (None, ".", ","):
            raise ConfigurationError(f"decimal must be '.' or ',', not {decimal!r}.")
        check_marks(delimiter, quote, escape)
        self._options = TableOptions(
            delimiter=delimiter,
            quote=quote,
            escape=escape,
            doubts_quotes=isinstance(quote, _Default),
            header_line=None
            if header_line is None
            else require_positive("header_line", header_line),
            columns=None if columns is None else columns_option("columns", columns),
            fields=None if row_type in (None, dict) else fields_of(row_type),
            unescapes=unescape_formulas,
        )
        self._build = row_builder(row_type)
        extra = getattr(row_type, "model_config", {}).get("extra")
        self._keeps_extras = extra in ("allow", "forbid")
        nulls = [null_values] if isinstance(null_values, str) else null_values
        self._spelling = Spelling(decimal, day_first, date_format, frozenset(["", *nulls]))

    def _read_rows(
        self, file: IO[bytes], bookmark: FilePosition | None
    ) -> Iterator[Row | FailedItem]:
        text = TextReader(file, self._encoding, bookmark)
        reader = RecordReader(text, self._storage.name, self._limit)
        if text.saved:
            table, sample = Table(**text.saved["table"]), list[list[str]]()
        elif found := find_table(reader, text, self._options, self._storage.name):
            table, sample = found
        else:
            return
        learned: dict[str, Any] = dict(text.saved["learned"]) if text.saved else {}
        rows = self._row_reader(table, text.encoding, learned)
        dialect, records = rows.dialect, reader.records(rows.dialect)
        if isinstance(rows, TypedRowReader):
            rows.survey_numbers(sample)
            records = rows.with_dates_surveyed(records)
        convert, doubts_quotes, remembered = rows.row, self._options.doubts_quotes, None
        for line, last_line, raw, cells in records:
            try:
                if isinstance(cells, Unfit):
                    raise cells
                if not (cells and cells[0].strip()) and dialect.is_blank(cells, raw):
                    text.pass_over(raw)
                    continue
                if (
                    last_line > line
                    and doubts_quotes
                    and dialect.swallows_rows(cells, raw, len(table.names))
                ):
                    raise stray_quotes(line, last_line)
                row = convert(cells, raw)
            except Unfit as unfit:
                row = self._bad_row(unfit, line, raw)
            if bookmark is not None:
                if learned != remembered:
                    remembered = dict(learned)
                    text.remember(table=table._asdict(), learned=remembered)
                text.mark(raw, last_line)
            yield row

    def _row_reader(self, table: Table, encoding: str, learned: dict[str, Any]) -> RowReader:
        place = f"{self._storage.name}, line {table.line}"
        if self._options.fields is None:
            return RowReader(table, self._options, encoding, place)
        return TypedRowReader(
            table,
            self._options,
            encoding,
            place,
            build=self._build,
            keeps_extras=self._keeps_extras,
            spelling=self._spelling,
            learned=learned,
        )
