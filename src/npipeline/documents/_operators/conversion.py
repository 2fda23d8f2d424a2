"""Defines the operators that test types and convert between them."""

from __future__ import annotations

import functools
import json
import math
import re
from collections.abc import Callable, Iterable
from typing import Any

from npipeline._text import brief
from npipeline.documents._errors import Refusal, it_is, nearest
from npipeline.documents._io import iso_text
from npipeline.documents._limits import MAX_STRING_LENGTH, require_length
from npipeline.documents._operators.dates import Fallback, or_on_error, parse_date, with_fallbacks
from npipeline.documents._operators.registration import OperatorTable, call, named_operands
from npipeline.documents._scope import CompileScope
from npipeline.documents._values import (
    INT_LIMIT,
    INTEGERS,
    LONG_LIMIT,
    NUMBERS,
    TYPE_NAMES,
    Expression,
    Long,
    from_millis,
    is_date,
    is_nullish,
    is_true,
    kind,
    to_millis,
)

OPERATORS = OperatorTable()

_INTEGER = re.compile(r"([+-]?)0*([0-9]{1,19})")
_DOUBLE = re.compile(
    r"[+-]?(?:([0-9]++\.?[0-9]*|\.[0-9]+)(?:e[+-]?[0-9]+)?|inf|infinity|nan)", re.I | re.A
)
_SMALLEST_NORMAL = 2.0**-1022
_NOT_FINITE = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}

OPERATORS.function("$type")(kind)
OPERATORS.function("$isNumber")(lambda value: type(value) in NUMBERS)


def _cannot(value: Any, target: str) -> Refusal:
    return Refusal(
        f"the {kind(value)} cannot be converted to {target}. Mend it, or use $convert with onError."
    )


def _integer(value: Any, limit: int, target: str) -> int:
    number = value
    if type(value) is str and (match := _INTEGER.fullmatch(value)):
        number = int(match[1] + match[2])
    if not isinstance(number, int | float) or not math.isfinite(number):
        raise _cannot(value, target)
    if not -limit <= int(number) < limit:
        raise _cannot(value, target)
    return int(number)


def _to_long(value: Any) -> Long:
    return Long(to_millis(value) if is_date(value) else _integer(value, LONG_LIMIT, "long"))


def _to_double(value: Any) -> float:
    if isinstance(value, int | float):
        return float(value)
    if is_date(value):
        return float(to_millis(value))
    if type(value) is str and (match := _DOUBLE.fullmatch(value)):
        number, is_zero_or_word = float(value), not (match[1] or "").strip("0.")
        if is_zero_or_word or _SMALLEST_NORMAL <= abs(number) < math.inf:
            return number
    raise _cannot(value, "double")


def _to_string(value: Any) -> str:
    if type(value) is float:
        return _NOT_FINITE.get(repr(value)) or repr(value).removesuffix(".0")
    if type(value) is bool:
        return "true" if value else "false"
    if type(value) is str or type(value) in INTEGERS:
        return str(value)
    if is_date(value):
        return iso_text(value)
    return _to_json(value)


def _to_json(value: Any) -> str:
    written: dict[int, str] = {}  # This caches by id, so a shared part is written once.

    def write(part: Any) -> str:
        if id(part) in written:
            return written[id(part)]
        if type(part) is list:
            text = f"[{_joined(map(write, part))}]"
        elif type(part) is dict:
            text = f"{{{_joined(f'{write(k)}:{write(v)}' for k, v in part.items())}}}"
        elif part is None:
            return "null"
        elif isinstance(part, int | float) and math.isfinite(part):
            return _to_string(part)
        else:
            text = json.dumps(_to_string(part), ensure_ascii=False).replace("\x7f", r"\u007f")
        require_length(len(text), MAX_STRING_LENGTH)
        written[id(part)] = text
        return text

    return write(value)


def _joined(texts: Iterable[str]) -> str:
    """Join `texts` with commas. Stop with an error as soon as the result is too long."""
    kept, length = [], 0
    for text in texts:
        length += len(text) + 1
        require_length(length, MAX_STRING_LENGTH)
        kept.append(text)
    return ",".join(kept)


def _to_date(value: Any) -> Any:
    if type(value) is str:
        return parse_date(value)
    if type(value) is int:
        raise Refusal("a 32-bit int cannot be converted to date. Apply $toLong first.")
    if type(value) in NUMBERS:
        return from_millis(_integer(value, LONG_LIMIT, "date"))
    if is_date(value):
        return value
    raise _cannot(value, "date")


_CONVERSIONS: dict[str, Callable[[Any], Any]] = {
    "bool": is_true,
    "int": functools.partial(_integer, limit=INT_LIMIT, target="int"),
    "long": _to_long,
    "double": _to_double,
    "string": _to_string,
    "date": _to_date,
}
for _target, _conversion in _CONVERSIONS.items():
    OPERATORS.function(f"$to{_target.title()}", nulls=True)(_conversion)


def _conversion_to(target: Any) -> Callable[[Any], Any]:
    name = TYPE_NAMES.get(target) if type(target) in NUMBERS else target
    if type(name) is not str or name not in _CONVERSIONS:
        raise Refusal(
            f"converting to that type is not supported. Use {', '.join(_CONVERSIONS)}.",
            quote=f"{it_is(target)} {nearest(brief(name), _CONVERSIONS)}",
        )
    return _CONVERSIONS[name]


@OPERATORS.form("$convert")
def _convert(spec: Any, scope: CompileScope) -> Expression:
    def convert(value: Any, target: Any) -> Any:
        conversion = None if is_nullish(target) else _conversion_to(target)
        if is_nullish(value):
            return Fallback("onNull")
        return None if conversion is None else or_on_error(lambda: conversion(value))

    scope.options(spec, ["input", "to"], ["onError", "onNull"])
    operands = named_operands(spec, scope, ("input", "to"), {"to": _conversion_to})
    return with_fallbacks(call(convert, operands, scope), spec, scope)
