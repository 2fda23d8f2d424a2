"""Splits CSV text into records, and escapes text that a spreadsheet would run as a formula.

Every line of a file belongs to exactly one record.
"""

from __future__ import annotations

import csv
import functools
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple, TypeAlias

from npipeline import ConfigurationError
from npipeline.connectors._errors import FileFormatError, InvalidValue, too_large
from npipeline.connectors._files.text import TextReader, split_lines

_HEAD_LINES = 100
_HEAD_SIZE = 1024 * 1024

CsvRecord: TypeAlias = tuple[int, int, str, "list[str] | InvalidValue"]
"""A record is its first and last line numbers, its text, and its cells or the error in it."""


class Dialect(NamedTuple):
    delimiter: str
    quote: str | None
    escape: str | None
    padded: bool = True
    """If true, spaces after a delimiter are dropped, so that a quote after them opens a cell."""

    def split(self, lines: Iterable[str]) -> Iterator[list[str]]:
        """Yield the cells of each record. Raise `csv.Error` at a misplaced quote."""
        has_gap, close_gaps = _gaps_after_quotes(self)
        previous = ""  # This is the previous line, if it is in the same record.

        def tidied() -> Iterator[str]:
            nonlocal previous
            for line in lines:
                # A record goes on to another line inside quotes, or after an escape character.
                if has_gap(line) and not (self.escape and previous.rstrip().endswith(self.escape)):
                    opening = self.quote if previous and self.quote else ""
                    line = close_gaps(opening + line)[len(opening) :]
                previous = line
                yield line

        for cells in csv.reader(
            tidied(),
            delimiter=self.delimiter,
            quotechar=self.quote,
            quoting=csv.QUOTE_MINIMAL if self.quote else csv.QUOTE_NONE,
            escapechar=self.escape,
            skipinitialspace=self.padded,
            strict=True,
        ):
            previous = ""
            yield cells

    def in_quotes(self, cells: list[str], raw: str) -> list[bool]:
        """Return whether each cell was quoted, which the csv module does not report."""
        if self.quote is None:
            return [False] * len(cells)
        return list(map(bool, _opening_quotes(self)(raw)[: len(cells)]))

    def is_blank(self, cells: list[str], raw: str) -> bool:
        """Return whether to skip the record. Quoted empty cells count as a row with no values."""
        return not "".join(cells).strip() and not (self.quote and self.quote in raw)

    def swallows_rows(self, cells: list[str], raw: str, width: int) -> bool:
        """Return whether a record of several lines looks like rows between two stray quotes.

        Most programs that separate cells with tabs never quote. One that quotes every cell does.
        """
        if self.delimiter != "\t" or width < 2:
            return False
        lines = [line for line in split_lines(raw) if line.strip("\r\n ")]
        if len(lines) < 2 or any(line.count("\t") < width - 1 for line in lines):
            return False
        quoted = self.in_quotes(cells, raw)
        has_bare_text = any(cell and not flag for cell, flag in zip(cells, quoted, strict=True))
        return any(quoted) and (has_bare_text or sum(quoted) < 2)


def _cell_patterns(dialect: Dialect) -> tuple[str, str, str]:
    """Return patterns for the padding before a cell, for quoted text, and for unquoted text."""
    delimiter, quote, escape = (re.escape(mark or "") for mark in dialect[:3])
    escaped = f"{escape}.|" if escape else ""
    return (
        " *+" if dialect.padded else "",
        f"(?:{escaped}[^{quote}{escape}]++|{quote}{quote})*+",
        f"(?:{escaped}[^{delimiter}{escape}]++)*+{delimiter}?",
    )


@functools.lru_cache(maxsize=16)
def _opening_quotes(dialect: Dialect) -> Callable[[str], list[str]]:
    """Return a function that lists the opening quote, or "", of each cell in a valid record."""
    quote = re.escape(dialect.quote or "")
    padding, inside, bare = _cell_patterns(dialect)
    return re.compile(f"{padding}(?:({quote}){inside}{quote})?{bare}", re.DOTALL).findall


@functools.lru_cache(maxsize=16)
def _gaps_after_quotes(dialect: Dialect) -> tuple[Callable[[str], object], Callable[[str], str]]:
    """Return a quick test for white space after a closing quote, and a function that removes it.

    Some banks write a tab there, which the csv module either refuses or adds to the cell.
    """
    if dialect.quote is None:
        return lambda line: False, str
    delimiter, quote = re.escape(dialect.delimiter), re.escape(dialect.quote)
    padding, inside, bare = _cell_patterns(dialect)
    gap = rf"[^\S\r\n{delimiter}]++(?=[\r\n{delimiter}]|\Z)"
    cell = re.compile(f"(?:({padding}{quote}{inside}{quote}?)(?:{gap})?)?({bare})", re.DOTALL)
    return re.compile(quote + gap).search, functools.partial(cell.sub, r"\1\2")


def check_dialect(delimiter: str | None, quote: str | None, escape: str | None) -> None:
    """Raise `ConfigurationError` unless each option is None or a single, distinct character."""
    examples = {"delimiter": "';' or '\\t'", "quote": "'\"'", "escape": "'\\\\'"}
    taken = ["\r", "\n", " "]
    for option, mark in (("quote", quote), ("escape", escape), ("delimiter", delimiter)):
        if mark is None:
            continue
        if not isinstance(mark, str) or len(mark) != 1 or mark in taken:
            raise ConfigurationError(
                f"{option} must be one character, such as {examples[option]}, not {mark!r}. It "
                "cannot be a space or a line break, and delimiter, quote and escape must differ."
            )
        taken.append(mark)


def trim(cells: list[str], quoted: Sequence[bool]) -> list[str]:
    """Return the cells with white space stripped from those that were not quoted."""
    return [cell if keep else cell.strip() for cell, keep in zip(cells, quoted, strict=True)]


class RecordReader:
    def __init__(self, text: TextReader, name: str, limit: int) -> None:
        self._text, self._name, self._limit = text, name, limit
        self._unread = text.lines(limit)
        self._pending: deque[str] = deque()
        self._record: list[str] = []
        self._characters_left = limit
        self.line = text.first_line
        """This is the number of the next line to be read."""
        # The csv module has one limit for the whole process. Ours is checked before it.
        csv.field_size_limit(max(csv.field_size_limit(), min(limit, 2**31 - 1)))

    def head(self) -> list[str]:
        """Return the next lines without consuming them, so that `records` still reads them."""
        pending = self._pending
        while len(pending) < _HEAD_LINES and sum(map(len, pending)) < _HEAD_SIZE and self._fill():
            pass
        head = list(islice(pending, _HEAD_LINES))
        for index, line in enumerate(head):
            if len(line) > self._limit:
                if not index:
                    raise too_large(self._name, self.line, self._limit)
                return head[:index]  # The error is raised after the rows before it.
        return head

    def skip(self, count: int) -> None:
        for _ in range(count):
            self._characters_left = self._limit
            if next(self._lines(), None) is None:
                break
            self._text.pass_over(self._record.pop())
            self.line += 1

    def records(self, dialect: Dialect) -> Iterator[CsvRecord]:
        record, reread_until = self._record, 0
        reader = dialect.split(self._lines())
        while True:
            record.clear()
            self._characters_left, line = self._limit, self.line
            cells: list[str] | InvalidValue
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                cells = _misquoted(dialect, error)
                if len(record) > 1:
                    # An unclosed quote has swallowed later rows. We read those again, but only
                    # once, so that the time stays linear.
                    if line < reread_until:
                        raise FileFormatError(str(cells.at(self._name, line))) from None
                    reread_until = line + len(record) - 1
                    self._pending.extendleft(reversed(record[1:]))
                    del record[1:]
                reader = dialect.split(self._lines())
            self.line = after = line + len(record)
            yield line, after - 1, "".join(record), cells

    def _fill(self) -> bool:
        lines = next(self._unread, [])
        self._pending.extend(lines)
        return bool(lines)

    def _lines(self) -> Iterator[str]:
        pending, record = self._pending, self._record
        while pending or self._fill():
            line = pending.popleft()
            self._characters_left -= len(line)
            if self._characters_left < 0:
                hint = "Look for a quote that is never closed. " if record else ""
                raise too_large(self._name, self.line, self._limit, hint)
            record.append(line)
            yield line


def _misquoted(dialect: Dialect, error: csv.Error) -> InvalidValue:
    if dialect.quote is None:
        return InvalidValue(f"the row ends in the escape character ({error}). Check escape=.")
    return InvalidValue(
        f"a quote is out of place or never closed ({error}). Close the quote, and write a quote "
        f"inside a cell as {dialect.quote * 2}. If quotes are ordinary text in this file, pass "
        "quote=None; if a backslash protects them, pass escape='\\\\'."
    )


# Leading apostrophes count, so that text which looks escaped is escaped again and reads back.
_FORMULA = re.compile(r"'*(?:[\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20])")
_NUMBER = re.compile(r"[+-][.,]?[0-9][0-9.,]*(?:[eE][+-]?[0-9]+)?")


def escape_formula(text: str) -> str:
    return "'" + text if _is_formula(text) else text


def unescape_formula(text: str) -> str:
    return text[1:] if text.startswith("'") and _is_formula(text[1:]) else text


def _is_formula(text: str) -> bool:
    return _FORMULA.match(text) is not None and _NUMBER.fullmatch(text) is None
