"""Finds the elements of a JSON array, holding no more than one of them at a time.

What stands around the array is checked and passed over in the same way, so a file that was cut
short is always noticed.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from contextlib import suppress

from npipeline._text import brief
from npipeline.connectors._errors import FileFormatError, too_large
from npipeline.connectors._files.text import UNDECODED, TextReader, wrong_encoding

_CONTENT = re.compile(r"[^ \t\r\n]")
_LONGEST_TOKEN = 16
"""If a value ends or fails this near the end of the buffer, we read more and parse it again."""
_LISTS_TO_NAME = 10
_ELEMENTS_TO_SEARCH = 100_000
"""When we search for lists to suggest in an error, we give up after this many elements."""
_find_end = json.JSONDecoder(parse_int=len, parse_float=len, strict=False).raw_decode


class ArrayScanner:
    def __init__(self, text: TextReader, name: str, limit: int) -> None:
        self._text, self._name, self._limit = text, name, limit
        self._buffer, self._position, self._line = "", 0, text.first_line
        self._counted = 0  # The text reader has counted the buffer up to this index.
        self._has_cr = False
        self._lists: list[list[str]] = []  # These are the paths of the lists that were skipped.

    def elements(self, keys: list[str]) -> Iterator[tuple[int, str]]:
        """Yield the line number and the text of each element of the array under `keys`."""
        try:
            if self._text.saved is None:
                self._enter(keys)
                has_more = not self._take("]")
            else:
                has_more = self._has_next("]")
            while has_more:
                yield self._value()
                has_more = self._has_next("]")
            self._leave(keys)
        except RecursionError:
            raise self._syntax_error("the record is nested too deeply", "Flatten it.") from None

    def mark(self) -> None:
        """Move the file position past the last element."""
        self._text.mark(self._buffer[self._counted : self._position], self._line)
        self._counted = self._position

    def _enter(self, keys: list[str]) -> None:
        for depth, wanted in enumerate(keys):
            has_more = self._take("{") and not self._take("}")
            while has_more and (key := self._key()) != wanted:
                self._skip_value([*keys[:depth], key])
                has_more = self._has_next("}")
            if not has_more:
                raise self._no_list(keys, keys[:depth])
        if not self._take("["):
            raise self._no_list(keys, keys)

    def _leave(self, keys: list[str]) -> None:
        for depth in reversed(range(len(keys))):
            while self._has_next("}"):
                if (key := self._key()) == keys[depth]:
                    raise self._syntax_error(f"the key {brief(key)} appears twice", "Remove one.")
                self._skip_value([*keys[:depth], key])
        if self._peek():
            raise self._syntax_error("there is more after the array's end")

    def _no_list(self, keys: list[str], reached: list[str]) -> FileFormatError:
        line, first = self._line, self._peek()
        if not keys and first != "{":
            return self._syntax_error(
                "it does not start with '['" if first else "the file is empty"
            )
        if not reached and first == "[":
            return FileFormatError(f"{self._name} is one array, with no keys. Leave records= out.")
        with suppress(FileFormatError):
            if first in ("{", "["):
                self._skip_value(reached, _ELEMENTS_TO_SEARCH)
            elif reached == keys:
                self._value()
            for depth in reversed(range(len(reached))):
                while self._has_next("}"):
                    self._skip_value([*reached[:depth], self._key()], _ELEMENTS_TO_SEARCH)
        options = [path if "." in "".join(path) else ".".join(path) for path in self._lists]
        fix = " or ".join(f"records={brief(option)}" for option in options)
        problem = f"there is no list under {brief('.'.join(keys))}" if keys else "not a JSON array"
        return FileFormatError(
            f"{self._name}, line {line}: {problem}. "
            + (f"To read a list in it, pass {fix}." if fix else "No key in it holds a list.")
            + " For a record on each line, use JsonLinesSource."
        )

    def _skip_value(self, keys: list[str], most_elements: int = -1) -> None:
        """Skip the value under `keys`, and record where it has lists, for use in an error message."""
        if self._take("{"):
            has_more = not self._take("}")
            while has_more:
                self._skip_value([*keys, self._key()], most_elements)
                has_more = self._has_next("}")
        elif self._take("["):
            if len(self._lists) < _LISTS_TO_NAME:
                self._lists.append(keys)
            has_more = not self._take("]")
            while has_more:
                if (most_elements := most_elements - 1) == 0:
                    raise self._syntax_error("the list is too long to search")
                self._value()
                has_more = self._has_next("]")
        else:
            self._value()

    def _has_next(self, closing: str) -> bool:
        if self._take(","):
            return True
        if self._take(closing):
            return False
        raise self._syntax_error(f"expecting ',' or '{closing}'")

    def _key(self) -> str:
        if self._peek() != '"':
            raise self._syntax_error("expecting a key in double quotes")
        key: str = _find_end(self._value()[1])[0]
        if not self._take(":"):
            raise self._syntax_error("expecting ':'")
        return key

    def _value(self) -> tuple[int, str]:
        self._peek()
        while True:
            try:
                end, problem = _find_end(self._buffer, self._position)[1], None
            except json.JSONDecodeError as error:
                is_open = error.msg.startswith("Unterminated string")
                end, problem = len(self._buffer) if is_open else error.pos, error
            if end - self._position > self._limit:
                raise too_large(self._name, self._line, self._limit)
            if end + _LONGEST_TOKEN < len(self._buffer) or not self._fill():
                break
        if problem is not None:
            self._advance(problem.pos)
            raise self._syntax_error(
                problem.msg.lower().removesuffix(" at").removesuffix(" starting")
            )
        value = self._line, self._buffer[self._position : end]
        self._advance(end)
        return value

    def _take(self, mark: str) -> bool:
        found = self._peek() == mark
        self._position += found
        return found

    def _peek(self) -> str:
        """Skip white space and return the next character, or "" at the end of the file."""
        while not (match := _CONTENT.search(self._buffer, self._position)):
            self._advance(len(self._buffer))
            if not self._fill():
                return ""
        if match.start() > self._position:
            self._advance(match.start())
        return match[0]

    def _advance(self, end: int) -> None:
        count, start = self._buffer.count, self._position
        self._line += count("\n", start, end)
        if self._has_cr:
            self._line += count("\r", start, end) - count("\r\n", start, end)
        self._position = end

    def _fill(self) -> bool:
        # Doubling keeps the repeated parsing of a long element linear in its length.
        pieces, wanted = [], len(self._buffer) - self._position
        while wanted >= 0 and (text := self._text.read()):
            pieces.append(text)
            wanted -= len(text)
        if pieces:
            self._text.pass_over(self._buffer[self._counted : self._position])
            self._buffer = "".join([self._buffer[self._position :], *pieces])
            self._position = self._counted = 0
            self._has_cr = "\r" in self._buffer
        return bool(pieces)

    def _syntax_error(self, problem: str, fix: str = "") -> FileFormatError:
        if UNDECODED.match(self._buffer, self._position) or "\0" in self._buffer[:4]:
            invalid = wrong_encoding(self._text.encoding)
            return FileFormatError(str(invalid.at(self._name, self._line)))
        fix = fix or "Correct it, and check that the file is complete."
        return FileFormatError(
            f"{self._name}, line {self._line}: not a JSON array: {problem}. {fix}"
        )
