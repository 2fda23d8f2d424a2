"""Tracks how far a source has read its file, with a checksum that reveals later changes."""

from __future__ import annotations

import copy
import threading
import zlib
from collections import deque
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

from npipeline.connectors._files.adapters import (
    UnseekableReader,
    buffered,
    chunks,
    size_and_checksum,
)

_LINE_ENDS = (b"\n", b"\r", b"\0")
"""In UTF-16, a line end begins or ends with a zero byte."""


@dataclass(slots=True)
class FilePosition:
    """The position after the last row that was yielded. A format updates it before each yield."""

    offset: int = 0
    """The number of uncompressed bytes before this position. Parquet counts rows instead."""
    line: int = 1
    """The number of the line that `offset` is in."""
    state: Any = None
    """Plain data that a resume needs, such as the header. Assign a new value; never mutate it."""


class SavedFilePosition(NamedTuple):
    """A `FilePosition` as a checkpoint stores it, with the checksum of the bytes before it."""

    offset: int = 0
    line: int = 1
    state: Any = None
    checksum: int = 0
    open_ended: bool = False
    """True if the last row had no line end, so that bytes added to the file could extend it."""

    def to_position(self) -> FilePosition:
        return FilePosition(self.offset, self.line, copy.deepcopy(self.state))


class ReadTracker:
    """Checksums a file while it is read. `delivered` is the position after the last row yielded."""

    def __init__(self, start: SavedFilePosition) -> None:
        self.delivered = start.to_position()
        self._summed = start
        self._unsummed: deque[bytes] = deque()
        self._has_ended = start.open_ended
        self._lock = threading.Lock()  # a thread may read while a checkpoint is taken

    def follow(self, file: IO[bytes]) -> IO[bytes]:
        """Move `file` to the start position, and return a reader that records the bytes it reads."""
        if file.seekable():
            file.seek(self._summed.offset)
        elif self._summed.offset:
            deque(chunks(file, self._summed.offset), maxlen=0)
        record = self._record

        class Recording(UnseekableReader):
            def take(self, size: int) -> bytes:
                return record(super().take(size))

        return buffered(Recording(file))

    def snapshot(self) -> SavedFilePosition:
        """Return the position to save. Its checksum covers the bytes as they were when parsed."""
        with self._lock:
            position = self.delivered
            self._sum_to(position.offset)
            is_last = self._has_ended and not self._unsummed
            return self._summed._replace(
                offset=position.offset,
                line=position.line,
                state=copy.deepcopy(position.state),
                open_ended=self._summed.open_ended and is_last,
            )

    def _record(self, data: bytes) -> bytes:
        with self._lock:
            self._sum_to(self.delivered.offset)
            if data:
                self._unsummed.append(data)
            self._has_ended = not data
        return data

    def _sum_to(self, offset: int) -> None:
        while self._unsummed and (missing := offset - self._summed.offset) > 0:
            data = self._unsummed.popleft()
            if len(data) > missing:
                self._unsummed.appendleft(data[missing:])
                data = data[:missing]
            self._summed = self._summed._replace(
                offset=self._summed.offset + len(data),
                checksum=zlib.crc32(data, self._summed.checksum),
                open_ended=not data.endswith(_LINE_ENDS),
            )


def is_unchanged_before(place: SavedFilePosition, file: IO[bytes]) -> bool:
    """Return whether `file` still begins with the rows that were read before `place`."""
    if size_and_checksum(file, place.offset) != (place.offset, place.checksum):
        return False
    return not place.open_ended or file.read(1) in (b"", *_LINE_ENDS)
