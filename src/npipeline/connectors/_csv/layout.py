"""Finds a CSV file's header and delimiter from its first lines, and matches columns to fields.

A line that may be no header may be a row, so a message shows its cells only if one names a field.
"""

from __future__ import annotations

import csv
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from npipeline.connectors._csv.records import Dialect
from npipeline.connectors._errors import FileFormatError, brief
from npipeline.connectors._rows import Field

DELIMITERS = ",;\t|"
_DECLARATION = re.compile(r"sep=([^\r\n\"])[\r\n]+", re.IGNORECASE)
_NO_CELLS = re.compile(r'[\s,;|]*(?:""[\s,;|]+)*(?:"")?')


class Layout(NamedTuple):
    start: int
    """The index, among the first lines, of the table's first line."""
    dialect: Dialect


def is_empty(line: str) -> bool:
    return _NO_CELLS.fullmatch(line) is not None


def declared_delimiter(line: str) -> str | None:
    """The delimiter in Excel's first line, `sep=;`."""
    match = _DECLARATION.fullmatch(line)
    return match[1] if match else None


def sample(lines: Sequence[str], start: int, dialect: Dialect) -> Iterator[list[str]]:
    """The non-empty rows from `start`, as far as they can be split."""
    with suppress(csv.Error):
        for cells in dialect._replace(padded=True).split(islice(lines, start, None)):
            if any(cells):
                yield cells


def find_by_fields(
    head: Sequence[str], starts: Sequence[int], dialects: Sequence[Dialect], fields: Sequence[Field]
) -> Layout:
    """The first line that names the required fields; failing that, the one that comes closest."""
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
    """The dialect that splits the line at `start`, and the next row into as many cells."""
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
    """Whether `cells` name too few of the columns that `rows` fill to be taken for their header.

    A spreadsheet saves a title so. Unnamed columns at the start are how pandas saves its index.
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
    """The field of each column, or None. An exact name wins over one that only looks alike."""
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
        among = brief(list(names)) if found else f"this line's {len(names)} cells"
        raise FileFormatError(
            f"{place}: there is no column for {wanted} among {among}. Add or rename the column, "
            "or give the field a default. If this is not the header, pass header_line=, "
            "delimiter= or, for a file that has none, columns=."
        )
    return matched


def refuse_duplicates(keys: Sequence[str | None], place: str, shown: Sequence[str] = ()) -> None:
    """Raises if two columns have one key. `shown` are their names, if the message may give them."""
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
    """Equal for `Order ID`, `orderId` and `order_id`, but not for `amount` and `amount %`."""
    return re.sub(r"[\s_.\-'\ufeff]+", "", unicodedata.normalize("NFKC", name).casefold())
