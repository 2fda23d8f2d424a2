"""What a file format provides, so that `FileSource` and `FileSink` can do the rest."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Protocol


@dataclass(slots=True)
class Bookmark:
    """The place just after the last row that was yielded. A format moves it before each yield."""

    offset: int = 0
    """In bytes of the uncompressed file. A resume is refused if one of them has changed."""
    line: int = 1
    """The number of the line that `offset` is in."""
    state: Any = None
    """What was learned so far, such as the header, as plain data. Replace it; never change it."""


class RowWriter(Protocol):
    """Turns rows into the bytes of one file. Its output is a buffer, so a write never waits."""

    def write(self, row: Any) -> None:
        """Write the row, or hold it for later. Raise `Unfit` if it cannot be written."""

    def state(self) -> Any:
        """Plain data, held rows included, from which a new writer goes on after the same bytes."""

    def finish(self) -> None:
        """Write the held rows, and whatever ends the file. Nothing is called afterwards."""
