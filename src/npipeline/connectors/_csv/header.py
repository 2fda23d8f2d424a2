"""Finds a CSV file's header and delimiter from its first lines, and matches columns to fields.

A line that we take for the header may really be a row of data. So an error message shows its cells
only if one of them names a field.
"""

from __future__ import annotations

import csv
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from npipeline._text import brief
from npipeline.connectors._csv.records import Dialect, RecordReader, trim, unescape_formula
from npipeline.connectors._errors import FileFormatError, InvalidValue
from npipeline.connectors._files.text import TextReader, is_undecoded, wrong_encoding
from npipeline.connectors._rows import Field

DELIMITERS = ",;\t|"
_DECLARATION = re.compile(r"sep=([^\r\n\"])[\r\n]+", re.IGNORECASE)
_NO_CELLS = re.compile(r'[\s,;|]*(?:""[\s,;|]+)*(?:"")?')


class Layout(NamedTuple):
    start: int
    """This is the index of the table's first line among the lines that were sampled."""
    dialect: Dialect


def is_empty(line: str) -> bool:
    return _NO_CELLS.fullmatch(line) is not None


def declared_delimiter(line: str) -> str | None:
    """Return the delimiter that a first line such as Excel's `sep=;` declares, if any."""
    match = _DECLARATION.fullmatch(line)
    return match[1] if match else None


def sample(lines: Sequence[str], start: int, dialect: Dialect) -> Iterator[list[str]]:
    """Yield the non-empty rows from the line at `start`, and stop at the first syntax error."""
    with suppress(csv.Error):
        for cells in dialect._replace(padded=True).split(islice(lines, start, None)):
            if any(cells):
                yield cells


def find_by_fields(
    head: Sequence[str], starts: Sequence[int], dialects: Sequence[Dialect], fields: Sequence[Field]
) -> Layout:
    """Find the first line that names all required fields, or else the line that comes closest."""
    keys = [{_key(name) for name in (field.name, *field.aliases)} for field in fields]
    best, best_count = Layout(starts[0], dialects[0]), (False, 0, 0)
    for start in starts:
        for dialect in dialects:
            cells = next(sample(head, start, dialect), [])
            names = set(map(_key, cells))
            found = [not names.isdisjoint(spellings) for spellings in keys]
            complete = all(
                hit or not field.required for hit, field in zip(found, fields, strict=True)
            )
            count = (complete, sum(found), len(cells) if start == best.start else 0)
            if count > best_count:
                best, best_count = Layout(start, dialect), count
        if best_count[0] and best_count[1] >= min(2, len(fields)):
            break  # one name alone may be a label in a title block
    return best


def find_by_shape(
    head: Sequence[str], start: int, dialects: Sequence[Dialect], place: str
) -> Layout:
    """Choose the dialect that splits the line at `start` and the next into as many cells."""
    text, (_, quote, escape, _) = "".join(head[start:]), dialects[0]
    if escape:
        text = re.sub(f"{re.escape(escape)}.", "_", text, flags=re.DOTALL)
    if quote:
        text = re.sub("{0}[^{0}]*{0}".format(re.escape(quote)), "_", text)
    rows = [line for line in text.replace("\r", "\n").split("\n") if line.strip()]
    widths = {one: [row.count(one.delimiter) + 1 for row in rows] for one in dialects}
    splitting = [dialect for dialect in dialects if widths[dialect][0] > 1]
    even = [dialect for dialect in splitting if len(set(widths[dialect][:2])) == 1]
    candidates = even or splitting
    if len(candidates) > 1:
        choices = " or ".join(repr(dialect.delimiter) for dialect in candidates)
        raise FileFormatError(f"{place}: the delimiter could be {choices}. Pass delimiter=.")
    if not candidates and len(dialects) > 1 and any(map(_is_table_below, widths.values())):
        raise FileFormatError(
            f"{place}: this line has one cell and lines below have several. If it is a title, pass "
            "header_line= or a row_type; if the file has one column, pass delimiter=','."
        )
    return Layout(start, (candidates or dialects)[0])


def _is_table_below(widths: list[int]) -> bool:
    return max(widths[:2]) > 1 or sum(width > 1 for width in widths) * 2 >= len(widths)


def is_padded_title(cells: Sequence[str], rows: Sequence[Sequence[str]]) -> bool:
    """Return whether `cells` look like a title, because they name few of the columns in `rows`.

    A spreadsheet saves a title as one cell followed by empty ones. We allow for an unnamed first
    column, because pandas saves its index that way.
    """
    named = [index for index, cell in enumerate(cells) if cell]
    if not named:
        return False
    filled = [
        {index for index, cell in enumerate(row[: len(cells)]) if cell.strip()} for row in rows
    ]
    unnamed = set().union(*filled).difference(named)
    beyond_last_name = sum(max(indexes, default=0) > named[-1] for indexes in filled)
    return len(unnamed) >= len(named) + (named[0] > 0) or beyond_last_name * 2 > len(rows)


def match_fields(names: Sequence[str], fields: Sequence[Field], place: str) -> list[Field | None]:
    """Return the field of each column, or None. An exact name wins over a similar one."""
    exact = {name: field for field in fields for name in (field.name, *field.aliases)}
    matched = [exact.get(name) for name in names]
    taken = {field.name for field in matched if field}
    alike: dict[str, dict[str, Field]] = defaultdict(dict)
    for name, field in exact.items():
        if field.name not in taken and _key(name):
            alike[_key(name)][field.name] = field
    for index, name in enumerate(names):
        if matched[index] is None and (candidates := alike.get(_key(name))):
            if len(candidates) > 1:
                raise FileFormatError(
                    f"{place}, column {index + 1}: the header {brief(name)} could mean "
                    f"{' or '.join(map(repr, candidates))}. Spell it as the field is spelled."
                )
            (matched[index],) = candidates.values()
    refuse_duplicates([field and field.name for field in matched], place, names)
    found = {field.name for field in matched if field}
    missing = [field.name for field in fields if field.required and field.name not in found]
    if missing or not found:
        wanted = ", ".join(map(repr, missing or [field.name for field in fields]))
        among = brief(list(names), most_elements=30) if found else f"this line's {len(names)} cells"
        raise FileFormatError(
            f"{place}: there is no column for {wanted} among {among}. Add or rename the column, "
            "or give the field a default. If this is not the header, pass header_line=, "
            "delimiter= or, for a file that has none, columns=."
        )
    return matched


def refuse_duplicates(keys: Sequence[str | None], place: str, shown: Sequence[str] = ()) -> None:
    """Raise if two columns have the same key. The message takes their names from `shown`, if given."""
    seen: dict[str, int] = {}
    for index, key in enumerate(keys):
        if key is not None and (first := seen.setdefault(key, index)) != index:
            name = f" {brief(shown[index])}" if shown else ""
            raise FileFormatError(
                f"{place}, column {index + 1}: the header{name} is a duplicate of that in column "
                f"{first + 1}. Rename one, or name all columns yourself with columns=[...] and "
                "header_line=."
            )


def _key(name: str) -> str:
    """Normalise a name, so that `Order ID` matches `order_id` but `amount %` is not `amount`."""
    return re.sub(r"[\s_.\-'\ufeff]+", "", unicodedata.normalize("NFKC", name).casefold())


class CsvTable(NamedTuple):
    """Describes a file's header and dialect. A checkpoint stores these fields by name."""

    line: int
    """This is the line number of the header, or of the first row if there is no header."""
    delimiter: str
    padded: bool
    names: list[str]
    width: int
    """This counts the header's cells, including any unnamed ones at its end."""
    rows_are_full: bool
    """True if most rows have `width` cells. Otherwise, text in an unnamed cell is a shifted row."""
    marks_empty_text: bool
    """True if `""` means empty text. In a file with a quoted header, it means a missing value."""


@dataclass(frozen=True)
class TableOptions:
    """Holds the options of `CsvSource` that say where the table is and how its cells are split."""

    delimiter: str | None
    quote: str | None
    escape: str | None
    checks_stray_quotes: bool
    header_line: int | None
    columns: list[str] | None
    fields: Sequence[Field] | None
    unescapes: bool


def stray_quotes(first_line: int, last_line: int) -> InvalidValue:
    return InvalidValue(
        f"a quoted cell runs on to line {last_line}, and each of these {last_line - first_line + 1} "
        "lines looks like a whole row. If quotes are ordinary text in this file, pass quote=None; "
        "if it really is one cell, pass quote='\"'."
    )


def find_table(
    reader: RecordReader, text: TextReader, options: TableOptions, file_name: str
) -> tuple[CsvTable, list[list[str]]] | None:
    """Return the table and a sample of its rows, or None. Leave `reader` at the first row."""
    reader.skip((options.header_line or 1) - 1)
    head = reader.head()
    if not head and (options.header_line or (options.fields and not options.columns)):
        raise FileFormatError(
            f"{file_name}, line {options.header_line or 1}: the file is empty here, where its "
            "header should be. Check that it was written in full."
        )
    while head and all(map(is_empty, head)):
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
    rows = list(sample(head, start, dialect))
    cells: list[str] = []
    if options.columns is None or options.header_line:
        cells = _read_header(reader, text, dialect._replace(padded=padded), options, place)
        del rows[:1]
    if options.columns is not None:
        cells = names = options.columns
    else:
        if not (options.fields or options.header_line) and is_padded_title(cells, rows):
            raise FileFormatError(
                f"{place}: this line leaves columns unnamed that the next lines fill, as a title "
                "does. Pass a row_type, or the header's line number as header_line=."
            )
        names = _names(cells, options.unescapes)
    rows = [row for row in rows if len(names) <= len(row) <= len(cells)]
    rows_are_full = sum(len(row) == len(cells) for row in rows) * 2 >= len(rows)
    marks_empty_text = not (options.quote and head[start].startswith(options.quote))
    table = CsvTable(
        line, dialect.delimiter, padded, names, len(cells), rows_are_full, marks_empty_text
    )
    return table, rows


def _find_layout(
    head: list[str], line: int, encoding: str, options: TableOptions, file_name: str
) -> Layout | None:
    if "\0" in head[0] and ("\0" in head[0][:2] or is_undecoded(head[0])):
        raise FileFormatError(
            f"{wrong_encoding(encoding).at(file_name, line)} If it is a workbook, save it as CSV; "
            "if it is compressed, end its name in .gz, .bz2, .xz or .zst."
        )
    declared = declared_delimiter(head[0])
    marks = options.quote, options.escape
    delimiters = options.delimiter or declared or DELIMITERS
    dialects = [Dialect(delimiter, *marks) for delimiter in delimiters if delimiter not in marks]
    first = 1 if declared else 0
    starts = [index for index in range(first, len(head)) if not is_empty(head[index])]
    if not starts:
        return None
    if not dialects:
        raise FileFormatError(f"{file_name}, line {line}: sep= names the quote= or escape= mark.")
    if options.fields is None or options.columns is not None:
        place = f"{file_name}, line {line + starts[0]}"
        return find_by_shape(head, starts[0], dialects, place)
    starts = starts[:1] if options.header_line else starts
    return find_by_fields(head, starts, dialects, options.fields)


def _read_header(
    reader: RecordReader, text: TextReader, dialect: Dialect, options: TableOptions, place: str
) -> list[str]:
    line, last_line, raw, cells = next(reader.records(dialect))
    text.pass_over(raw)
    if isinstance(cells, InvalidValue):
        raise FileFormatError(str(cells.at(place)))
    if options.checks_stray_quotes and dialect.swallows_rows(cells, raw, len(cells)):
        raise FileFormatError(str(stray_quotes(line, last_line).at(place)))
    return trim(cells, dialect.in_quotes(cells, raw))


def _names(cells: list[str], unescapes: bool) -> list[str]:
    """Return the column names, without the unnamed cells at the end of the header."""
    count = max((number for number, cell in enumerate(cells, 1) if cell), default=0)
    names = [name or f"column_{number}" for number, name in enumerate(cells[:count], 1)]
    return list(map(unescape_formula, names)) if unescapes else names
