"""Reads the start of a CSV file, up to its first row, and says what kind of table follows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from npipeline.connectors._csv import layout as layouts
from npipeline.connectors._csv.formulas import unescape
from npipeline.connectors._csv.records import Dialect, RecordReader, trim
from npipeline.connectors._errors import FileFormatError, Unfit
from npipeline.connectors._files.text import TextReader, is_undecoded, wrong_encoding
from npipeline.connectors._rows import Field


class Table(NamedTuple):
    """All that the rows need of the start of the file. It is plain data, and a checkpoint holds it."""

    line: int
    """Where the header is, or the first row of a file that has none."""
    delimiter: str
    padded: bool
    names: list[str]
    width: int
    """The number of the header's cells, with any unnamed ones at its end."""
    rows_are_full: bool
    """Whether rows have those unnamed cells too. If not, text there was pushed out of its column."""
    marks_empty_text: bool
    """False for a quoted header: a program that quotes all text also writes "" for no value."""


@dataclass(frozen=True)
class TableOptions:
    """The options of `CsvSource` that say where the table is, and how its cells are separated."""

    delimiter: str | None
    quote: str | None
    escape: str | None
    doubts_quotes: bool
    header_line: int | None
    columns: list[str] | None
    fields: Sequence[Field] | None
    unescapes: bool


def stray_quotes(first_line: int, last_line: int) -> Unfit:
    return Unfit(
        f"a quoted cell runs on to line {last_line}, and each of these {last_line - first_line + 1} "
        "lines looks like a whole row. If quotes are ordinary text in this file, pass quote=None; "
        "if it really is one cell, pass quote='\"'."
    )


def find_table(
    reader: RecordReader, text: TextReader, options: TableOptions, file_name: str
) -> tuple[Table, list[list[str]]] | None:
    """The table and its first rows, with `reader` left before them. None if there is no table."""
    reader.skip((options.header_line or 1) - 1)
    head = reader.head()
    if not head and (options.header_line or (options.fields and not options.columns)):
        raise FileFormatError(
            f"{file_name}, line {options.header_line or 1}: the file is empty here, where its "
            "header should be. Check that it was written in full."
        )
    while head and all(map(layouts.is_empty, head)):
        reader.skip(len(head))
        head = reader.head()
    layout = _find_layout(head, reader.line, text.encoding, options, file_name) if head else None
    if layout is None:
        return None
    start, dialect = layout
    reader.skip(start)
    line = reader.line
    place = f"{file_name}, line {line}"
    padded = options.fields is not None or f"{dialect.delimiter} " in head[start]
    rows = list(layouts.sample(head, start, dialect))
    cells: list[str] = []
    if options.columns is None or options.header_line:
        cells = _read_header(reader, text, dialect._replace(padded=padded), options, place)
        del rows[:1]
    if options.columns is not None:
        cells = names = options.columns
    else:
        if not (options.fields or options.header_line) and layouts.is_padded_title(cells, rows):
            raise FileFormatError(
                f"{place}: this line leaves columns unnamed that the next lines fill, as a title "
                "does. Pass a row_type, or the header's line number as header_line=."
            )
        names = _names(cells, options.unescapes)
    rows = [row for row in rows if len(names) <= len(row) <= len(cells)]
    rows_are_full = sum(len(row) == len(cells) for row in rows) * 2 >= len(rows)
    marks_empty_text = not (options.quote and head[start].startswith(options.quote))
    table = Table(
        line, dialect.delimiter, padded, names, len(cells), rows_are_full, marks_empty_text
    )
    return table, rows


def _find_layout(
    head: list[str], line: int, encoding: str, options: TableOptions, file_name: str
) -> layouts.Layout | None:
    if "\0" in head[0] and ("\0" in head[0][:2] or is_undecoded(head[0])):
        raise FileFormatError(
            f"{wrong_encoding(encoding).at(file_name, line)} If it is a workbook, save it as CSV; "
            "if it is compressed, end its name in .gz, .bz2, .xz or .zst."
        )
    declared = layouts.declared_delimiter(head[0])
    marks = options.quote, options.escape
    delimiters = options.delimiter or declared or layouts.DELIMITERS
    dialects = [Dialect(delimiter, *marks) for delimiter in delimiters if delimiter not in marks]
    first = 1 if declared else 0
    starts = [index for index in range(first, len(head)) if not layouts.is_empty(head[index])]
    if not starts:
        return None
    if not dialects:
        raise FileFormatError(f"{file_name}, line {line}: sep= names the quote= or escape= mark.")
    if options.fields is None or options.columns is not None:
        place = f"{file_name}, line {line + starts[0]}"
        return layouts.find_by_shape(head, starts[0], dialects, place)
    starts = starts[:1] if options.header_line else starts
    return layouts.find_by_fields(head, starts, dialects, options.fields)


def _read_header(
    reader: RecordReader, text: TextReader, dialect: Dialect, options: TableOptions, place: str
) -> list[str]:
    line, last_line, raw, cells = next(reader.records(dialect))
    text.pass_over(raw)
    if isinstance(cells, Unfit):
        raise FileFormatError(str(cells.at(place)))
    if options.doubts_quotes and dialect.swallows_rows(cells, raw, len(cells)):
        raise FileFormatError(str(stray_quotes(line, last_line).at(place)))
    return trim(cells, dialect.in_quotes(cells, raw))


def _names(cells: list[str], unescapes: bool) -> list[str]:
    """The header's names, less the unnamed cells at its end."""
    count = max((number for number, cell in enumerate(cells, 1) if cell), default=0)
    names = [name or f"column_{number}" for number, name in enumerate(cells[:count], 1)]
    return list(map(unescape, names)) if unescapes else names
