"""Defines the operators on strings, including those that match regular expressions."""

from __future__ import annotations

import string
from collections.abc import Callable, Iterator
from typing import Any

import regex

from npipeline.documents._errors import Refusal
from npipeline.documents._io import iso_text
from npipeline.documents._limits import (
    MAX_NEW_VALUES,
    MAX_STRING_LENGTH,
    bounded_list,
    require_length,
    time_left,
)
from npipeline.documents._operators.registration import OMITTED, OperatorTable, call, named_operands
from npipeline.documents._regex import compile_regex
from npipeline.documents._scope import CompileScope, is_constant
from npipeline.documents._values import (
    INTEGERS,
    LONG_LIMIT,
    Document,
    Expression,
    is_date,
    is_nullish,
    require,
    require_number,
    require_whole,
)

OPERATORS = OperatorTable()

# MongoDB changes the case of ASCII letters only.
_LOWER = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)
_UPPER = str.maketrans(string.ascii_lowercase, string.ascii_uppercase)
_WHITESPACE = "\0 \t\n\v\f\r\xa0\u1680" + "".join(map(chr, range(0x2000, 0x200B)))


def _text(value: Any) -> str:
    """Convert an operand to text, for operators like `$toLower` that take numbers, dates and null."""
    if is_nullish(value):
        return ""
    if type(value) in INTEGERS:
        return str(value)
    if type(value) is float:
        return f"{value:g}"
    return iso_text(value) if is_date(value) else str(require(value, str))


def _utf8(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


OPERATORS.function("$toLower")(lambda value: _text(value).translate(_LOWER))
OPERATORS.function("$toUpper")(lambda value: _text(value).translate(_UPPER))
OPERATORS.function("$strLenCP")(lambda value: len(require(value, str)))
OPERATORS.function("$strLenBytes")(lambda value: len(_utf8(require(value, str))))


@OPERATORS.function("$concat")
def _concat(*values: Any) -> str | None:
    for value in values:
        if is_nullish(value):
            return None
        require(value, str, "each argument")
    require_length(sum(map(len, values)), MAX_STRING_LENGTH)
    return "".join(values)


@OPERATORS.function("$strcasecmp")
def _strcasecmp(a: Any, b: Any) -> int:
    first, second = _text(a).translate(_UPPER), _text(b).translate(_UPPER)
    return (first > second) - (first < second)


@OPERATORS.function("$substr")
@OPERATORS.function("$substrBytes")
def _substr_bytes(value: Any, start: Any, length: Any) -> str:
    data = _utf8(_text(value))
    low, count = _truncated(start, "the start"), _truncated(length, "the length")
    if low < 0:
        raise Refusal("the start is negative. Count from the front.")
    high = len(data) if count < 0 else low + count
    if any(edge < len(data) and data[edge] & 0xC0 == 0x80 for edge in (low, high)):
        raise Refusal("the range cuts a character in two. Use $substrCP.")
    return data[low:high].decode(errors="surrogatepass")


def _truncated(number: Any, what: str) -> int:
    if not -LONG_LIMIT <= require_number(number, what) < LONG_LIMIT:
        raise Refusal(f"{what} must fit 64 bits. Use a smaller number.")
    return int(number)


@OPERATORS.function("$substrCP")
def _substr_code_points(value: Any, start: Any, length: Any) -> str:
    low = require_whole(start, "the start", 0)
    return _text(value)[low : low + require_whole(length, "the length", 0)]


def search_range(start: Any, end: Any, length: int) -> tuple[int, int]:
    low = require_whole(start, "the start", 0)
    return low, length if end is OMITTED else min(length, require_whole(end, "the end", 0))


def _index_of(units: Callable[[str], Any]) -> Callable[..., int | None]:
    def find(value: Any, part: Any, start: Any = 0, end: Any = OMITTED) -> int | None:
        if is_nullish(value):
            return None
        whole = units(require(value, str, "the first argument"))
        wanted = units(require(part, str, "the second argument"))
        return int(whole.find(wanted, *search_range(start, end, len(whole))))

    return find


OPERATORS.function("$indexOfBytes")(_index_of(_utf8))
OPERATORS.function("$indexOfCP")(_index_of(str))


@OPERATORS.function("$split", nulls=True)
def _split(value: Any, separator: Any) -> list[str]:
    if not require(separator, str, "the separator"):
        raise Refusal("the separator is empty. Give at least one character.")
    text: str = require(value, str, "the first argument")
    if len(text) >= MAX_NEW_VALUES:
        require_length(text.count(separator) + 1, MAX_NEW_VALUES)
    return text.split(separator)


def _trim(strip: Callable[[str, str], str]) -> Callable[..., str | None]:
    def trim(value: Any, chars: Any = OMITTED) -> str | None:
        if is_nullish(value):
            return None
        require(value, str, "input")
        if is_nullish(chars):
            return None
        return strip(value, _WHITESPACE if chars is OMITTED else require(chars, str, "chars"))

    return trim


for _name, _strip in {"$trim": str.strip, "$ltrim": str.lstrip, "$rtrim": str.rstrip}.items():
    OPERATORS.named(_name, "input", "chars")(_trim(_strip))


def _replace(most: int) -> Callable[[Any, Any, Any], str | None]:
    def replace(value: Any, find: Any, replacement: Any) -> str | None:
        given = {"input": value, "find": find, "replacement": replacement}
        present = [require(item, str, name) for name, item in given.items() if not is_nullish(item)]
        if len(present) < len(given):
            return None
        growth = (len(replacement) - len(find)) * (value.count(find) if most < 0 else most)
        require_length(len(value) + growth, MAX_STRING_LENGTH)
        return str(value.replace(find, replacement, most))

    return replace


OPERATORS.named("$replaceOne", "input", "find", "replacement")(_replace(1))
OPERATORS.named("$replaceAll", "input", "find", "replacement")(_replace(-1))


def _matches(value: Any, written: Any, options: Any) -> Iterator[regex.Match[str]]:
    flags = "" if options is OMITTED or is_nullish(options) else require(options, str, "options")
    pattern = None if is_nullish(written) else compile_regex(require(written, str, "regex"), flags)
    if is_nullish(value):
        return
    require(value, str, "input")
    position, left = 0, time_left()
    while pattern and (match := pattern.search(value, position, left.seconds())):
        yield match
        position = match.end() + (not match[0])
        if position >= len(value):
            return


def _described(match: regex.Match[str]) -> Document:
    return {"match": match[0], "idx": match.start(), "captures": list(match.groups())}


def _regex_operator(name: str, result: Callable[[Iterator[regex.Match[str]]], Any]) -> None:
    names = ("input", "regex", "options")

    @OPERATORS.form(name)
    def compile_operator(spec: Any, scope: CompileScope) -> Expression:
        scope.options(spec, names[:2], names[2:])
        if is_constant(spec["regex"]) and is_constant(spec.get("options")):
            with scope.checking():
                list(_matches(None, spec["regex"], spec.get("options")))
        operands = named_operands(spec, scope, names)
        return call(scope.limited(lambda *values: result(_matches(*values))), operands, scope)


_regex_operator("$regexMatch", any)
_regex_operator("$regexFind", lambda matches: next(map(_described, matches), None))
_regex_operator("$regexFindAll", lambda matches: bounded_list(map(_described, matches)))
