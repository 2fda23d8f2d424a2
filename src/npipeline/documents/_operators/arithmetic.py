"""Defines the arithmetic operators. `$add` and `$subtract` also work on dates."""

from __future__ import annotations

import decimal
import math
from collections.abc import Callable
from typing import Any

from npipeline.documents._errors import Refusal
from npipeline.documents._operators.registration import OperatorTable
from npipeline.documents._values import (
    INTEGERS,
    LONG_LIMIT,
    NUMBERS,
    Long,
    from_millis,
    is_date,
    is_nullish,
    require_number,
    require_whole,
    to_millis,
    widen,
    wrong_type,
)

OPERATORS = OperatorTable()

_DECIMAL128_DIGITS = 34


@OPERATORS.function("$add")
def _add(*values: Any) -> Any:
    total: Any = 0
    dated = False
    for value in values:
        if type(value) in NUMBERS:
            total = total + _whole_millis(value) if dated else widen(total + value, total, value)
        elif is_nullish(value):
            return None
        elif not is_date(value):
            raise wrong_type("each argument", "a number or a date", value)
        elif dated:
            raise Refusal("two dates cannot be added. Add milliseconds to one date.")
        else:
            total, dated = _whole_millis(total) + to_millis(value), True
    return from_millis(total) if dated else total


def _whole_millis(number: float) -> int:
    if not math.isfinite(number):
        raise Refusal(f"a date cannot be moved by {number}. Use a finite number.")
    return int(decimal.Decimal(number).to_integral_value(decimal.ROUND_HALF_UP))


@OPERATORS.function("$subtract", nulls=True)
def _subtract(a: Any, b: Any) -> Any:
    if type(a) in NUMBERS and type(b) in NUMBERS:
        return widen(a - b, a, b)
    if not is_date(a):
        raise wrong_type("each argument", "a number", b if type(a) in NUMBERS else a)
    if is_date(b):
        return Long(to_millis(a) - to_millis(b))
    return from_millis(to_millis(a) - _whole_millis(require_number(b, "the second argument")))


@OPERATORS.function("$multiply")
def _multiply(*values: Any) -> Any:
    product: Any = 1
    for value in values:
        cls = type(value)
        if cls is float:
            product *= value
        elif cls in INTEGERS:
            product *= value
            if type(product) is int and product.bit_length() > 63 and product != -LONG_LIMIT:
                product = float(product)
        elif is_nullish(value):
            return None
        else:
            raise wrong_type("each argument", "a number", value)
    if type(product) is float:
        return product
    return widen(product, *values)


def _require_division(a: Any, b: Any) -> None:
    require_number(a, "the dividend")
    if require_number(b, "the divisor") == 0:
        raise Refusal("the divisor is zero. Test for that with $cond.")


@OPERATORS.function("$divide", nulls=True)
def _divide(a: Any, b: Any) -> float:
    _require_division(a, b)
    return float(a) / float(b)


@OPERATORS.function("$mod", nulls=True)
def _mod(a: Any, b: Any) -> Any:
    _require_division(a, b)
    if type(a) is float or type(b) is float:
        return math.nan if math.isinf(a) else math.fmod(a, b)
    return widen(remainder(a, b), a, b)


def remainder(a: int, b: int) -> int:
    """Return the remainder with the sign of the dividend, as MongoDB does."""
    return a % abs(b) if a >= 0 else -(-a % abs(b))


@OPERATORS.function("$abs", nulls=True)
def _abs(value: Any) -> Any:
    if type(require_number(value)) is Long and value == -LONG_LIMIT:
        raise Refusal("the result does not fit 64 bits. Convert the argument with $toDouble.")
    return widen(abs(value), value)


def _to_whole(function: Callable[[float], int]) -> Callable[[Any], Any]:
    def apply(value: Any) -> Any:
        if type(require_number(value)) is float and math.isfinite(value):
            return math.copysign(function(value), value)
        return value

    return apply


def _to_places(rounding: str) -> Callable[..., Any]:
    def apply(value: Any, places: Any = 0) -> Any:
        if is_nullish(value):
            return None
        require_number(value)
        if is_nullish(places):
            return None
        places = require_whole(places, "the number of places", -20, 101)
        if not math.isfinite(value):
            return value
        context = decimal.Context(_DECIMAL128_DIGITS, decimal.ROUND_HALF_EVEN, traps=[])
        rounded = context.create_decimal(value).quantize(
            decimal.Decimal(f"1e{-places}"), rounding, context
        )
        if rounded.is_nan():  # The value already has fewer places than that.
            return value
        if type(value) is float:
            return float(rounded)
        if not -LONG_LIMIT <= rounded < LONG_LIMIT:
            raise Refusal("the result does not fit 64 bits. Convert the argument with $toDouble.")
        return widen(int(rounded), value)

    return apply


OPERATORS.function("$ceil", nulls=True)(_to_whole(math.ceil))
OPERATORS.function("$floor", nulls=True)(_to_whole(math.floor))
OPERATORS.function("$round")(_to_places(decimal.ROUND_HALF_EVEN))
OPERATORS.function("$trunc")(_to_places(decimal.ROUND_DOWN))


@OPERATORS.function("$pow", nulls=True)
def _pow(base: Any, exponent: Any) -> Any:
    require_number(base, "the base")
    if require_number(exponent, "the exponent") < 0 and base == 0:
        raise Refusal("zero has no negative power. Test for that with $cond.")
    if type(base) in INTEGERS and type(exponent) in INTEGERS:
        if abs(base) <= 1:
            return widen(base ** abs(exponent), base, exponent)
        if 0 <= exponent < 64:
            return widen(base**exponent, base, exponent)
    try:
        return math.pow(base, exponent)
    except OverflowError:
        return -math.inf if base < 0 and float(exponent) % 2 == 1 else math.inf
    except ValueError:
        return math.nan


@OPERATORS.function("$sqrt", nulls=True)
def _sqrt(value: Any) -> float:
    if require_number(value) < 0:
        raise Refusal("the argument is negative. Test for that with $cond.")
    return math.sqrt(value)


@OPERATORS.function("$exp", nulls=True)
def _exp(value: Any) -> float:
    try:
        return math.exp(require_number(value))
    except OverflowError:
        return math.inf


def _positive(value: Any) -> float:
    if require_number(value) <= 0:
        raise Refusal("a logarithm needs a number above zero. Test for that with $cond.")
    return float(value)


OPERATORS.function("$ln", nulls=True)(lambda value: math.log(_positive(value)))
OPERATORS.function("$log10", nulls=True)(lambda value: math.log10(_positive(value)))


@OPERATORS.function("$log", nulls=True)
def _log(value: Any, base: Any) -> float:
    if _positive(base) == 1:
        raise Refusal("a logarithm cannot have the base 1. Use another.")
    return math.log(_positive(value)) / math.log(base)
