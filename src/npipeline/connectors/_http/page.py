"""Parses a reply as a page of records. No error message shows a value from the body.

Numbers are left as text, so that a page token keeps every digit. The text of each record is also
extracted, so that each record is validated on its own, like a line of JSON Lines.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from hashlib import blake2b
from typing import TYPE_CHECKING, Any

from npipeline._text import brief
from npipeline.connectors._http.errors import ReplyError, place_of

if TYPE_CHECKING:
    import httpx

DIGEST_SIZE = 8
MISSING: Any = object()


class Number(str):
    """Holds a JSON number as the text that the server sent."""

    __slots__ = ()


class _List(list[Any]):
    """A list that may hold the records. `texts` has the JSON text of each member."""

    def __init__(self) -> None:
        self.texts: list[str] = []


_NO_CONTENT = (204, 205)
_MARK = re.compile(r"[ \t\r\n]*([,:\]}]?)[ \t\r\n]*")
_SPACE = " \t\r\n"


class Page:
    """A parsed reply. It must be JSON with a list or null at the path `records`, or be a 204 or
    205.

    `next_path` is the path that names the next page, or "" if there is none. A page after the first
    may omit its list if it holds nothing but that path. With `marks_numbers`, each number is a
    `Number` and not a plain `str`, which is slower.
    """

    def __init__(
        self,
        response: httpx.Response,
        number: int,
        records: str | None,
        next_path: str,
        marks_numbers: bool,
    ) -> None:
        as_text = Number if marks_numbers else str
        self._decoder = json.JSONDecoder(parse_int=as_text, parse_float=as_text, parse_constant=str)
        self.response, self.number = response, number
        self.place = place_of(response.request)
        self.data: Any = None
        self.records = _List()
        self.text = ""
        if response.status_code not in _NO_CONTENT:
            self._parse(response.content, 0 if records is None else records.count(".") + 1)
            self._find_records(records, None if number == 1 else next_path)

    def _parse(self, body: bytes, depth: int) -> None:
        try:
            self.text = body.decode(json.detect_encoding(body))
            self.data = _document(self._decoder, self.text, depth)
            return
        except UnicodeDecodeError as error:
            problem = f"is not UTF-8, at byte {error.start + 1}"
        except RecursionError:
            problem = "is nested too deeply"
        except json.JSONDecodeError as error:
            problem = f"is not JSON ({error.msg.removesuffix(' at')} at character {error.pos + 1})"
            if not self.text.strip():
                problem = "is empty, which only the status 204 may be"
            elif self.text.lstrip().startswith("<"):
                problem = "is HTML or XML, such as a login page, and not JSON"
        raise ReplyError(f"{self.place}: the reply {problem}. Check the URL and the credentials.")

    def _find_records(self, path: str | None, next_path: str | None) -> None:
        found = value_at(self.data, path or "")
        if found is MISSING and next_path is not None and _holds_only(self.data, next_path):
            return
        if isinstance(found, _List):
            self.records = found
        elif found is not None or _reports_error(self.data):
            where = "is not a list" if path is None else f"has no list at {path!r}"
            lists = [name for name, value in members_of(self.data) if isinstance(value, list)]
            fix = "Check the URL and the credentials."
            if isinstance(self.data, list):
                fix = "It is a list itself, so leave records= out."
            elif lists and next_path is None and not _reports_error(self.data):
                paths = brief(lists, most_elements=30)
                fix = f"Pass the path to the records as records=. It has lists at {paths}."
            elif isinstance(self.data, dict):
                fix = f"Its keys are {brief(list(self.data), most_elements=30)}. Check records=, and the URL."
            raise ReplyError(f"{self.place}: the reply {where}. {fix}")


def value_at(data: Any, path: str) -> Any:
    """Return the value at a path such as "meta.next", or `MISSING`."""
    while path:
        if not isinstance(data, dict):
            return MISSING
        # A key may have dots of its own, as "@odata.nextLink" has.
        key, _, path = (path, "", "") if path in data else path.partition(".")
        data = data.get(key, MISSING)
    return data


def members_of(data: Any, depth: int = 3) -> Iterator[tuple[str, Any]]:
    """Yield the dotted path and the value of each member of an object, down to `depth` levels."""
    for key, value in data.items() if isinstance(data, dict) and depth else ():
        yield key, value
        yield from ((f"{key}.{path}", inner) for path, inner in members_of(value, depth - 1))


def digest(data: Any) -> bytes:
    """Return a digest that ignores the order of keys. Checkpoints store it, so it must not change."""
    text = json.dumps(data, sort_keys=True, check_circular=False)
    return blake2b(text.encode(), digest_size=DIGEST_SIZE).digest()


def _holds_only(data: Any, path: str) -> bool:
    """Return whether `data` is an object that holds nothing but `path`, or a prefix of `path`."""
    if not isinstance(data, dict):
        return False
    key, _, rest = (path, "", "") if path in data else path.partition(".")
    if data.keys() - {key}:
        return False
    return not rest or data.get(key) is None or _holds_only(data[key], rest)


def _reports_error(data: Any) -> bool:
    """Return whether the body reports an error. Some APIs do that with the status 200."""
    values = map(data.get, ("error", "errors")) if isinstance(data, dict) else ()
    return any(value and value != "0" for value in values)


def _document(decoder: json.JSONDecoder, text: str, depth: int) -> Any:
    """Parse `text` in one pass. Each list that lies within `depth` objects becomes a `_List`."""
    value, end = _value(decoder, text, len(text) - len(text.lstrip(_SPACE)), depth)
    if rest := text[end:].lstrip(_SPACE):
        raise json.JSONDecodeError("Extra data", text, len(text) - len(rest))
    return value


def _value(decoder: json.JSONDecoder, text: str, start: int, depth: int) -> tuple[Any, int]:
    """Return the value that begins at `start`, and where it ends."""
    opening = text[start : start + 1]
    if opening != "[" and not (opening == "{" and depth):
        return decoder.raw_decode(text, start)
    members: Any = _List() if opening == "[" else {}
    closing = "]" if opening == "[" else "}"
    mark, start = _mark(text, start + 1, ("", closing))
    while mark != closing:
        member, end = decoder.raw_decode(text, start)
        if opening == "[":
            members.append(member)
            members.texts.append(text[start:end])
        elif text[start] == '"':
            members[member], end = _value(decoder, text, _mark(text, end, (":",))[1], depth - 1)
        else:
            raise json.JSONDecodeError("Expecting a key in double quotes", text, start)
        mark, start = _mark(text, end, (",", closing))
    return members, start


def _mark(text: str, start: int, expected: tuple[str, ...]) -> tuple[str, int]:
    """Return the punctuation mark at `start`, or "" if there is none, and where the next value is."""
    match = _MARK.match(text, start)
    assert match is not None
    if match[1] not in expected:
        wanted = f"{expected[0]!r} delimiter" if expected[0] else "value"
        raise json.JSONDecodeError(f"Expecting {wanted}", text, match.start(1))
    return match[1], match.end()
