"""What a file format provides, so that `FileSource` and `FileSink` can do the rest."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any, Protocol, TypeAlias

Conversion: TypeAlias = Callable[[IO[bytes], IO[bytes]], None]
"""Reads a draft that is not in the final format, and writes the final file."""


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


class Format(Protocol):
    """What an output needs of its sink. See `FileSink`."""

    _appends: bool

    def _open_writer(self, file: IO[bytes], state: Any) -> RowWriter: ...

    def _state_after(self, file: IO[bytes]) -> Any: ...

    def _conversion(self, writer: Any) -> Conversion | None: ...
