"""Splits CSV text into records, each with its line number and raw text."""

from __future__ import annotations

import csv
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import IO

from npipeline.connectors._errors import FileFormatError, Unfit, too_large

_HEAD_LINES = 100
_HEAD_SIZE = 1024 * 1024
_QUOTING = 'Close the quote, and write a quote inside a cell as "".'


def split(lines: Iterable[str], delimiter: str, padded: bool = True) -> Iterator[list[str]]:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=padded, strict=True)


def is_blank(cells: list[str], raw: str) -> bool:
    """Quoted empty cells are a row: that is how a sink writes one that has no values."""
    return not (cells and cells[0].strip()) and '"' not in raw and not "".join(cells).strip()


def in_quotes(cells: list[str], raw: str, padded: bool = True) -> list[bool]:
    """Whether each cell was quoted, which the csv module does not tell."""
    quoted, position = [], 0
    for cell in cells:
        while padded and raw.startswith(" ", position):
            position += 1
        quoted.append(raw.startswith('"', position))
        position += len(cell) + 1 + (cell.count('"') + 2 if quoted[-1] else 0)
    return quoted


def trim(cells: list[str], quoted: Sequence[bool]) -> list[str]:
    """The cells without the spaces around them, unless those stand inside quotes."""
    return [cell if keep else cell.strip() for cell, keep in zip(cells, quoted, strict=True)]


class RecordReader:
    def __init__(self, text: IO[str], name: str, limit: int) -> None:
        self._text, self._name, self._limit = text, name, limit
        self._pending: deque[str] = deque()
        self._record: list[str] = []
        self._room = limit
        self._line = 1
        # The csv module has one limit for the whole process. Ours is checked before it.
        csv.field_size_limit(max(csv.field_size_limit(), min(limit, 2**31 - 1)))

    def head(self) -> list[str]:
        """The first lines, which `records` will read again."""
        size = 0
        while len(self._pending) < _HEAD_LINES and size < _HEAD_SIZE:
            line = self._text.readline(self._limit + 1)
            if not line:
                break
            if len(line) > self._limit:
                if self._pending:
                    self._pending.append(line)  # refused in its turn, after the rows before it
                    return list(self._pending)[:-1]
                raise too_large(self._name, self._line, self._limit)
            self._pending.append(line)
            size += len(line)
        return list(self._pending)

    def skip(self, count: int) -> None:
        for _ in range(count):
            self._room = self._limit
            if next(self._lines(), None) is None:
                break
            self._record.clear()
            self._line += 1

    def records(self, delimiter: str, padded: bool) -> Iterator[tuple[int, str, list[str] | Unfit]]:
        record, reread_until = self._record, 0
        reader = split(self._lines(), delimiter, padded)
        while True:
            record.clear()
            self._room, line = self._limit, self._line
            cells: list[str] | Unfit
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                cells = Unfit(f"a quote is out of place or never closed ({error}). {_QUOTING}")
                if len(record) > 1:
                    # The open quote swallowed later rows. They get one more reading, not endless ones.
                    if line < reread_until:
                        raise FileFormatError(str(cells.at(self._name, line))) from None
                    reread_until = line + len(record) - 1
                    self._pending.extendleft(reversed(record[1:]))
                    del record[1:]
                reader = split(self._lines(), delimiter, padded)
            self._line += len(record)
            yield line, "".join(record), cells

    def _lines(self) -> Iterator[str]:
        pending, readline, record = self._pending, self._text.readline, self._record
        while line := pending.popleft() if pending else readline(self._room + 1):
            self._room -= len(line)
            if self._room < 0:
                hint = "Look for a quote that is never closed. " if record else ""
                raise too_large(self._name, self._line, self._limit, hint)
            record.append(line)
            yield line
