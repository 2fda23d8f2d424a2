"""Finds a CSV file's header and delimiter, and matches its columns to fields."""

from __future__ import annotations

import csv
import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from npipeline import ConfigurationError
from npipeline.connectors._csv_records import split
from npipeline.connectors._errors import FileFormatError, brief
from npipeline.connectors._rows import Field

DELIMITERS = ",;\t|"
_DECLARATION = re.compile(r"sep=([^\r\n\"])[\r\n]+", re.IGNORECASE)
_NO_CELLS = re.compile(r'[\s,;|]*(?:""[\s,;|]+)*(?:"")?')
_QUOTED = re.compile(r'"[^"]*"')


class Layout(NamedTuple):
    start: int
    """The index, among the first lines, of the table's first line."""
    delimiter: str


def checked_delimiter(delimiter: str) -> str:
    if not isinstance(delimiter, str) or len(delimiter) != 1 or delimiter in '"\r\n ':
        raise ConfigurationError(
            f"delimiter must be one character, such as ';' or '\\t', and not a quote, space or "
            f"line break; got {delimiter!r}."
        )
    return delimiter


def is_empty(line: str) -> bool:
    return _NO_CELLS.fullmatch(line) is not None


def declared_delimiter(line: str) -> str | None:
    """The delimiter in Excel's first line, `sep=;`."""
    match = _DECLARATION.fullmatch(line)
    return match[1] if match else None


def sample(lines: Sequence[str], start: int, delimiter: str) -> Iterator[list[str]]:
    """The non-empty rows from `start`, as far as they can be split."""
    with suppress(csv.Error):
        for cells in split(islice(lines, start, None), delimiter):
            if any(cells):
                yield cells


def find_by_fields(
    head: Sequence[str], starts: Sequence[int], delimiters: str, fields: Sequence[Field]
) -> Layout:
    """The first line that names the required fields; failing that, the one that comes closest."""
    keys = [{_key(name) for name in (field.name, *field.aliases)} for field in fields]
    best, best_count = Layout(starts[0], delimiters[0]), (False, 0, 0)
    for start in starts:
        for delimiter in delimiters:
            cells = next(sample(head, start, delimiter), [])
            names = set(map(_key, cells))
            found = [not names.isdisjoint(spellings) for spellings in keys]
            complete = all(
                hit or not field.required for hit, field in zip(found, fields, strict=True)
            )
            count = (complete, sum(found), len(cells) if start == best.start else 0)
            if count > best_count:
                best, best_count = Layout(start, delimiter), count
        if best_count[0] and best_count[1] >= min(2, len(fields)):
            break  # one name alone may be a label in a title block
    return best


def find_by_shape(head: Sequence[str], start: int, delimiters: str, place: str) -> Layout:
    """The delimiter that splits the line at `start`, and the next row into as many cells."""
    unquoted = _QUOTED.sub("_", "".join(head[start:])).replace("\r", "\n").split("\n")
    rows = [line for line in unquoted if line.strip()][:2]
    widths = {delimiter: [row.count(delimiter) + 1 for row in rows] for delimiter in delimiters}
    splitting = [delimiter for delimiter in delimiters if widths[delimiter][0] > 1]
    even = [delimiter for delimiter in splitting if len(set(widths[delimiter])) == 1]
    candidates = even or splitting
    if len(candidates) > 1:
        raise FileFormatError(
            f"{place}: the delimiter could be {' or '.join(map(repr, candidates))}. Pass delimiter=."
        )
    if not candidates and len(delimiters) > 1 and any(row[-1] > 1 for row in widths.values()):
        raise FileFormatError(
            f"{place}: this line has one cell and the next has several. If it is a title, pass "
            "header_line= or a row_type; if the file has one column, pass delimiter=','."
        )
    return Layout(start, (candidates or delimiters)[0])


def match_fields(names: Sequence[str], fields: Sequence[Field], place: str) -> list[Field | None]:
    """The field of each column. A field's exact name wins over another field's likeness."""
    exact = {name: field for field in fields for name in (field.name, *field.aliases)}
    alike = {_key(name): field for name, field in exact.items() if _key(name)}
    matched = [exact.get(name) or alike.get(_key(name)) for name in names]
    refuse_duplicates([field and field.name for field in matched], names, place)
    found = {field.name for field in matched if field}
    missing = [field.name for field in fields if field.required and field.name not in found]
    if missing or not found:
        wanted = ", ".join(map(repr, missing or [field.name for field in fields]))
        raise FileFormatError(
            f"{place}: there is no column for {wanted} among {brief(list(names))}. Add or rename "
            "the column, or give the field a default. If this is not the header, pass "
            "header_line=, delimiter= or, for a file that has none, columns=."
        )
    return matched


def refuse_duplicates(keys: Sequence[str | None], names: Sequence[str], place: str) -> None:
    seen: dict[str, int] = {}
    for index, key in enumerate(keys):
        if key is not None and (first := seen.setdefault(key, index)) != index:
            raise FileFormatError(
                f"{place}, column {index + 1}: the header {brief(names[index])} is a duplicate of "
                f"{brief(names[first])} in column {first + 1}. Rename one, or name all columns "
                "yourself with columns=[...] and header_line=."
            )


def _key(name: str) -> str:
    """Equal for `Order ID`, `orderId` and `order_id`, but not for `amount` and `amount %`."""
    return re.sub(r"[\s_.\-'\ufeff]+", "", unicodedata.normalize("NFKC", name).casefold())
