"""Decodes a file's bytes, and tracks the byte position after the last row that was read.

A byte that cannot be decoded stays in the text as a surrogate, so that it spoils only its own row.
Line ends are never translated, so encoding a piece of text again gives its size in the file.
"""

from __future__ import annotations

import codecs
import io
import re
from collections.abc import Iterator, Mapping
from typing import IO, Any

import webencodings  # type: ignore[import-untyped]

from npipeline import ConfigurationError, FailedItem
from npipeline.connectors._errors import InvalidValue
from npipeline.connectors._files.positions import FilePosition
from npipeline.connectors._files.source import FileSource
from npipeline.connectors._files.storage import PathOrFile
from npipeline.connectors._rows import Row
from npipeline.extend import require_count

UNDECODED = re.compile("[\udc80-\udcff]")
"""This matches what the error handler `surrogateescape` leaves for a byte that it cannot decode."""

_CHUNK = 64 * 1024
_CANNOT_RESUME = re.compile(r"iso2022.*|hz|utf-7|utf-32|euc_(?:j.*|kr)|.*unicode-escape").fullmatch
"""This matches encodings that depend on earlier bytes, or give one character several lengths."""


class TextSource(FileSource[Row]):
    """The base of the sources whose files are text."""

    def __init__(
        self,
        path: PathOrFile,
        row_type: Any,
        pattern: str | None,
        encoding: str,
        max_record_size: int,
        storage_options: Mapping[str, Any] | None,
    ) -> None:
        super().__init__(path, row_type, pattern, storage_options)
        self._encoding = checked_encoding(encoding)
        require_count("max_record_size", max_record_size)
        self._limit = max_record_size

    def checkpoint_obstacle(self) -> str | None:
        if _CANNOT_RESUME(self._encoding):
            return f"a file in {self._encoding} cannot be read from the middle. Save it as UTF-8"
        return super().checkpoint_obstacle()

    def _bad_row(self, invalid: InvalidValue, line: int, raw: str) -> FailedItem:
        name = self._storage.name
        shown = UNDECODED.sub(lambda byte: f"\\x{ord(byte[0]) - 0xDC00:02x}", raw.rstrip("\r\n"))
        return FailedItem({"file": name, "line": line, "raw": shown}, invalid.at(name, line))


class TextReader:
    """Reads the text of `file`, from its start or, on a resume, from `position`.

    To keep `position` up to date, the caller passes every piece of the text, in order, either to
    `mark` (a row) or to `pass_over` (anything else).
    """

    def __init__(self, file: IO[bytes], encoding: str, position: FilePosition | None) -> None:
        self._read = getattr(file, "read1", file.read)
        self._position = position
        self._offset = position.offset if position else 0
        self.first_line = position.line if position else 1
        self.saved: dict[str, Any] | None = position.state if position and self._offset else None
        """On a resume, this holds what the earlier run gave to `remember`."""
        self.encoding = encoding.removesuffix("-sig")
        self._bom_encoding: str | None = self.saved["bom"] if self.saved else None
        self._use(self._bom_encoding or self.encoding)
        self._given = webencodings.Encoding(self.encoding, codecs.lookup(self.encoding))
        # webencodings would take UTF-32's byte order mark for UTF-16's.
        if self._offset or self.encoding.startswith("utf-32"):
            self._decoder = codecs.getincrementaldecoder(self.encoding)("surrogateescape")
        else:
            self._decoder = webencodings.IncrementalDecoder(self._given, "surrogateescape")
        self._keep_crlf_whole = io.IncrementalNewlineDecoder(None, translate=False).decode

    def read(self, size: int = _CHUNK) -> str:
        """Decode up to about `size` bytes. The result is empty only at the end of the file."""
        while True:
            data = self._read(size)
            text = self._decoder.decode(data, not data)
            found = getattr(self._decoder, "encoding", None)
            if found not in (None, self._given) and self._bom_encoding is None:
                self._bom_encoding = found.codec_info.name
                self._use(found.codec_info.name)
                self._offset = self._size("\ufeff")
            if (text := self._keep_crlf_whole(text, not data)) or not data:
                return text

    def lines(self, limit: int) -> Iterator[list[str]]:
        """Yield lists of lines with their ends. Stop in the middle of a line longer than `limit`."""
        pieces: list[str] = []
        size = 0
        while size <= limit and (text := self.read()):
            lines = split_lines(text)
            rest = "" if text.endswith(("\n", "\r")) else lines.pop()
            if lines:
                lines[0], size = "".join([*pieces, lines[0]]), 0
                pieces.clear()
                yield lines
            pieces.append(rest)
            size += len(rest)
        if size:
            yield ["".join(pieces)]

    def pass_over(self, text: str) -> None:
        """Count the bytes of text that is not a row, such as a header."""
        if self._position is not None:
            self._offset += self._size(text)

    def mark(self, text: str, line: int) -> None:
        """Move the position past `text`, whose last character is in the line numbered `line`."""
        position = self._position
        assert position is not None
        self._offset += len(text) if self._ascii_is_bytes and text.isascii() else self._size(text)
        position.offset = self._offset
        if text[-1] == "\n":
            line += 1
        elif text[-1] == "\r":  # a line feed may yet be added, and the two are one line end
            position.offset -= self._size("\r")
        position.line = line

    def remember(self, **learned: Any) -> None:
        """Store plain data for a resume to find in `saved`. Call this before the first `mark`."""
        if self._position is not None:
            self._position.state = {"bom": self._bom_encoding, **learned}

    def _use(self, encoding: str) -> None:
        self.encoding = encoding
        self._ascii_is_bytes = len("a".encode(encoding)) == 1

    def _size(self, text: str) -> int:
        return len(text.encode(self.encoding, "surrogateescape"))


def split_lines(text: str) -> list[str]:
    """Return the lines with their ends. Unlike in `str.splitlines`, only CR and LF end a line."""
    return io.StringIO(text, newline="").readlines()


def ends_in_line_end(file: IO[bytes], encoding: str) -> bool:
    """Return whether the seekable `file` ends in a line end, so that a row can be appended."""
    file.seek(max(0, file.seek(0, io.SEEK_END) - 4))
    return file.read().endswith(("\n".encode(encoding), "\r".encode(encoding)))


def checked_encoding(encoding: str) -> str:
    try:
        "".encode(encoding)
        return codecs.lookup(encoding).name
    except LookupError:
        raise ConfigurationError(
            f"encoding={encoding!r} is unknown. Use a name such as 'utf-8', 'cp1252' or 'utf-16'."
        ) from None


def is_undecoded(text: str) -> bool:
    try:
        text.encode()  # This finds any surrogate, many times as quickly as a search.
    except UnicodeEncodeError:
        return UNDECODED.search(text) is not None
    return False


def wrong_encoding(encoding: str, column: str | None = None) -> InvalidValue:
    return InvalidValue(
        f"it has bytes that are not {encoding.upper()}. Pass the file's encoding=, such as "
        "'cp1252' or 'utf-16-le', or save it as UTF-8.",
        column,
    )
