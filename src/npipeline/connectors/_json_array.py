"""Finds the elements of a JSON array without holding the whole of it."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import IO

from npipeline.connectors._errors import FileFormatError, too_large
from npipeline.connectors._files import UNDECODED, text_decoder, wrong_encoding

_CHUNK = 64 * 1024
_CONTENT = re.compile(r"[^ \t\n]")
_LONGEST_TOKEN = 16
"""An error or a value's end this near the end of the buffer may only mean that more is to come."""
_find_end = json.JSONDecoder(parse_int=len, parse_float=len, strict=False).raw_decode


class ArrayScanner:
    def __init__(self, file: IO[bytes], name: str, encoding: str, limit: int) -> None:
        self._file, self._name, self._encoding, self._limit = file, name, encoding, limit
        self._decoder = text_decoder(encoding)
        self._buffer, self._position, self._line = "", 0, 1

    def elements(self) -> Iterator[tuple[int, str]]:
        """The line and the text of each element."""
        if not self._take("["):
            raise self._broken(
                "it does not start with '['",
                "JsonSource reads one array; for a record on each line, use JsonLinesSource.",
            )
        if not self._take("]"):
            yield self._element()
            while self._take(","):
                yield self._element()
            if not self._take("]"):
                raise self._broken("expecting ',' or ']'")
        if self._peek():
            raise self._broken("there is more after the array's end")

    def _element(self) -> tuple[int, str]:
        self._peek()
        while True:
            try:
                end, problem = _find_end(self._buffer, self._position)[1], None
            except json.JSONDecodeError as error:
                is_open = error.msg.startswith("Unterminated string")
                end, problem = len(self._buffer) if is_open else error.pos, error
            except RecursionError:
                raise self._broken("the record is nested too deeply", "Flatten it.") from None
            if end - self._position > self._limit:
                raise too_large(self._name, self._line, self._limit)
            if end + _LONGEST_TOKEN < len(self._buffer) or not self._fill():
                break
        if problem is not None:
            self._advance(problem.pos)
            raise self._broken(problem.msg.lower().removesuffix(" at").removesuffix(" starting"))
        element = self._line, self._buffer[self._position : end]
        self._advance(end)
        return element

    def _take(self, mark: str) -> bool:
        found = self._peek() == mark
        self._position += found
        return found

    def _peek(self) -> str:
        """The next character that is not white space, or none at the end of the file."""
        while not (match := _CONTENT.search(self._buffer, self._position)):
            self._advance(len(self._buffer))
            if not self._fill():
                return ""
        self._advance(match.start())
        return match[0]

    def _advance(self, position: int) -> None:
        self._line += self._buffer.count("\n", self._position, position)
        self._position = position

    def _fill(self) -> bool:
        # Doubling keeps the repeated parsing of a long element linear in its length.
        data = self._file.read(max(_CHUNK, len(self._buffer) - self._position))
        text = self._decoder.decode(data, final=not data)
        if data or text:
            self._buffer, self._position = self._buffer[self._position :] + text, 0
        return bool(data or text)

    def _broken(
        self, problem: str, fix: str = "Correct it, and check that the file is complete."
    ) -> FileFormatError:
        if UNDECODED.match(self._buffer, self._position):
            return FileFormatError(str(wrong_encoding(self._encoding).at(self._name, self._line)))
        return FileFormatError(
            f"{self._name}, line {self._line}: not a JSON array: {problem}. {fix}"
        )
