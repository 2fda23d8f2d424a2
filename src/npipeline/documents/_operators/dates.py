"""The parts of dates, and dates to and from strings."""

from __future__ import annotations

import datetime
from collections.abc import Callable
from typing import Any

from npipeline.documents import _calendar
from npipeline.documents._errors import Refusal, Unsupported
from npipeline.documents._operators.table import OMITTED, Operators, call, named_operands
from npipeline.documents._scope import CompileOperator, Scope, is_operator
from npipeline.documents._values import (
    Document,
    Expression,
    Variables,
    is_date,
    is_nullish,
    require,
    wrong_type,
)

OPERATORS = Operators()

_DEFAULT_FORMAT = "%Y-%m-%dT%H:%M:%S.%L"


def _zone(name: Any) -> datetime.tzinfo | None:
    if is_nullish(name):
        return None
    return datetime.UTC if name is OMITTED else _calendar.time_zone(name)


def _local(date: Any, zone: datetime.tzinfo) -> datetime.datetime:
    if not is_date(date):
        raise wrong_type("the argument", "a date", date)
    return _calendar.localise(date, zone)


def _part_operator(part: Callable[[datetime.datetime], int]) -> CompileOperator:
    def extract(date: Any, timezone: Any = OMITTED) -> int | None:
        if is_nullish(date) or (zone := _zone(timezone)) is None:
            return None
        return part(_local(date, zone))

    def compile_operator(spec: Any, scope: Scope) -> Expression:
        if type(spec) is not dict or is_operator(spec):
            return call(extract, scope.arguments(spec, 1, 1), scope)
        scope.options(spec, ["date"], ["timezone"])
        operands = named_operands(spec, scope, ("date", "timezone"), {"timezone": _zone})
        return call(extract, operands, scope)

    return compile_operator


for _name, _part in _calendar.PARTS.items():
    OPERATORS[f"${_name}"] = _part_operator(_part)


class Fallback:
    """Stands for the value of `onNull` or `onError`, which is evaluated only if it is needed."""

    def __init__(self, option: str, refusal: Refusal | None = None) -> None:
        self.option = option
        self.refusal = refusal


def or_on_error(function: Callable[[], Any]) -> Any:
    """Its result, or a `Fallback` if it fails where MongoDB would use `onError`."""
    try:
        return function()
    except Unsupported:
        raise
    except Refusal as refusal:
        return Fallback("onError", refusal)


def with_fallbacks(expression: Expression, spec: Document, scope: Scope) -> Expression:
    given = {
        option: scope.at(option).expression(spec[option])
        for option in ("onNull", "onError")
        if option in spec
    }

    def evaluate(document: Document, variables: Variables) -> Any:
        result = expression(document, variables)
        if type(result) is not Fallback:
            return result
        if result.option in given:
            return given[result.option](document, variables)
        if result.refusal is not None:
            raise Refusal(result.refusal.reason, scope.path)
        return None

    return evaluate


@OPERATORS.form("$dateToString")
def _date_to_string(spec: Any, scope: Scope) -> Expression:
    def write(date: Any, template: Any, timezone: Any) -> Any:
        if template is OMITTED:
            template = _DEFAULT_FORMAT + ("Z" if timezone in (OMITTED, "UTC") else "")
        if not is_nullish(template):
            _calendar.check_output_format(template)
        zone = _zone(timezone)
        if is_nullish(date):
            return Fallback("onNull")
        if zone is None or is_nullish(template):
            return None
        return _calendar.format_date(_local(date, zone), template)

    scope.options(spec, ["date"], ["format", "timezone", "onNull"])
    operands = named_operands(
        spec,
        scope,
        ("date", "format", "timezone"),
        {"format": _calendar.check_output_format, "timezone": _zone},
    )
    return with_fallbacks(call(write, operands, scope), spec, scope)


@OPERATORS.form("$dateFromString")
def _date_from_string(spec: Any, scope: Scope) -> Expression:
    def read(text: Any, template: Any, timezone: Any) -> Any:
        has_format = template is not OMITTED and not is_nullish(template)
        form = _calendar.input_format(template) if has_format else None
        zone = None if timezone is OMITTED else _zone(timezone)
        if is_nullish(text):
            return Fallback("onNull")
        if type(text) is str and (is_nullish(timezone) or is_nullish(template)):
            return None
        return or_on_error(
            lambda: _calendar.parse_date(require(text, str, "dateString"), form, zone)
        )

    scope.options(spec, ["dateString"], ["format", "timezone", "onNull", "onError"])
    operands = named_operands(
        spec,
        scope,
        ("dateString", "format", "timezone"),
        {"format": _calendar.input_format, "timezone": _zone},
    )
    return with_fallbacks(call(read, operands, scope), spec, scope)
