"""How far a source has come in its file, and a checksum of all bytes up to there."""

from __future__ import annotations

import copy
import threading
import zlib
from collections import deque
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

from npipeline.connectors._files.adapters import Forward, buffered, chunks

_LINE_ENDS = (b"\n", b"\r", b"\0")
"""In UTF-16, a line end begins or ends with a zero."""


@dataclass(slots=True)
class FilePosition:
    """The place just after the last row that was yielded. A format moves it before each yield."""

    offset: int = 0
    """In bytes of the uncompressed file. A resume is refused if one of them has changed."""
    line: int = 1
    """The number of the line that `offset` is in."""
    state: Any = None
    """What was learned so far, such as the header, as plain data. Replace it; never change it."""


class SavedFilePosition(NamedTuple):
    """A `FilePosition` that no longer moves, as a checkpoint holds it."""

    offset: int = 0
    line: int = 1
    state: Any = None
    checksum: int = 0
    open_ended: bool = False
    """Whether the last row was ended by the end of the file, so that more bytes could extend it."""

    def bookmark(self) -> FilePosition:
        return FilePosition(self.offset, self.line, copy.deepcopy(self.state))


class ReadTracker:
    """Follows one reading. `delivered` is the bookmark of the last row that was handed on."""

    def __init__(self, start: SavedFilePosition) -> None:
        self.delivered = start.bookmark()
        self._summed = start
        self._unsummed: deque[bytes] = deque()
        self._has_ended = start.open_ended
        self._lock = threading.Lock()  # a thread may read while a checkpoint is taken

    def follow(self, file: IO[bytes]) -> IO[bytes]:
        """`file` from the start place on. What is read from it counts towards the checksum."""
        if file.seekable():
            file.seek(self._summed.offset)
        elif self._summed.offset:
            deque(chunks(file, self._summed.offset), maxlen=0)
        record = self._record

        class Recording(Forward):
            def take(self, size: int) -> bytes:
                return record(super().take(size))

        return buffered(Recording(file))

    def place(self) -> SavedFilePosition:
        """The checksum is of the bytes that were parsed, whatever has become of the file since."""
        with self._lock:
            mark = self.delivered
            self._sum_to(mark.offset)
            is_last = self._has_ended and not self._unsummed
            return self._summed._replace(
                offset=mark.offset,
                line=mark.line,
                state=copy.deepcopy(mark.state),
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


def still_leads_to(place: SavedFilePosition, file: IO[bytes]) -> bool:
    """Whether `file` begins with the rows that had been read at `place`."""
    size = checksum = 0
    for data in chunks(file, place.offset):
        size, checksum = size + len(data), zlib.crc32(data, checksum)
    if (size, checksum) != (place.offset, place.checksum):
        return False
    return not place.open_ended or file.read(1) in (b"", *_LINE_ENDS)
