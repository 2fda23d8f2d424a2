"""Defines the date operators, with the time zones, formatting and parsing that they need."""

from __future__ import annotations

import datetime
import functools
import re
import zoneinfo
from collections.abc import Callable
from typing import Any

from npipeline.documents._errors import Refusal, Unsupported, it_is
from npipeline.documents._operators.registration import OMITTED, OperatorTable, call, named_operands
from npipeline.documents._scope import CompileOperator, CompileScope, is_operator
from npipeline.documents._values import (
    Document,
    Expression,
    Long,
    Variables,
    from_millis,
    is_date,
    is_nullish,
    require,
    to_millis,
    wrong_type,
)

_MONTHS = (
    *("January", "February", "March", "April", "May", "June", "July", "August", "September"),
    *("October", "November", "December"),
)
_MONTH_NUMBERS = {
    name.lower()[:length]: number for number, name in enumerate(_MONTHS, 1) for length in (3, 9)
} | {"sept": 9}
_MONTH_NAME = f"(?i:{'|'.join(sorted(_MONTH_NUMBERS, key=len, reverse=True))})"
_OFFSET = r"[+-][0-9]{2}(?::?[0-9]{2})?"
_ZONE = f"(?P<zone>(?i:Z|UTC|GMT)|{_OFFSET})"
_SPECIFIER = re.compile("%.?", re.DOTALL)

PARTS: dict[str, Callable[[datetime.datetime], int]] = {
    "year": lambda date: date.year,
    "month": lambda date: date.month,
    "dayOfMonth": lambda date: date.day,
    "hour": lambda date: date.hour,
    "minute": lambda date: date.minute,
    "second": lambda date: date.second,
    "millisecond": lambda date: date.microsecond // 1000,
    "dayOfYear": lambda date: date.timetuple().tm_yday,
    "dayOfWeek": lambda date: date.isoweekday() % 7 + 1,
    "week": lambda date: (date.timetuple().tm_yday + 6 - date.isoweekday() % 7) // 7,
    "isoDayOfWeek": lambda date: date.isoweekday(),
    "isoWeek": lambda date: date.isocalendar().week,
    "isoWeekYear": lambda date: Long(date.isocalendar().year),
}


def _padded(part: str, width: int) -> Callable[[datetime.datetime], str]:
    return lambda date: str(PARTS[part](date)).zfill(width)


def _offset_minutes(date: datetime.datetime) -> int:
    return int((date.utcoffset() or datetime.timedelta()).total_seconds() / 60)


_WRITERS: dict[str, Callable[[datetime.datetime], str]] = {
    "%Y": _padded("year", 4),
    "%m": _padded("month", 2),
    "%d": _padded("dayOfMonth", 2),
    "%H": _padded("hour", 2),
    "%M": _padded("minute", 2),
    "%S": _padded("second", 2),
    "%L": _padded("millisecond", 3),
    "%j": _padded("dayOfYear", 3),
    "%w": _padded("dayOfWeek", 1),
    "%U": _padded("week", 2),
    "%u": _padded("isoDayOfWeek", 1),
    "%V": _padded("isoWeek", 2),
    "%G": _padded("isoWeekYear", 4),
    "%b": lambda date: _MONTHS[date.month - 1][:3],
    "%B": lambda date: _MONTHS[date.month - 1],
    "%z": lambda date: date.strftime("%z")[:5],
    "%Z": lambda date: str(_offset_minutes(date)),
    "%%": lambda date: "%",
}
_READERS = {
    "%Y": r"(?P<year>\d{1,4}+)",
    "%m": r"(?P<month>\d\d?+)",
    "%d": r"(?P<day>\d\d?+)",
    "%H": r"(?P<hour>\d\d?+)",
    "%M": r"(?P<minute>\d\d)",
    "%S": r"(?P<second>\d\d)",
    "%L": r"(?P<fraction>\d{1,3}+)",
    "%b": f"(?P<month>{_MONTH_NAME})",
    "%B": f"(?P<month>{_MONTH_NAME})",
    "%z": r"(?P<zone>[A-Za-z+-][\w/:+-]*+)",
    "%Z": r"(?P<minutes>[+-]\d{1,4}+)",
    "%%": "%",
}
_TIME = (
    r"(?:(?:[Tt]| +)(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:\.(?P<fraction>\d+))?)?)?"
    rf" ?{_ZONE}?"
)
_FREE_FORMS = [
    re.compile(form, re.ASCII)
    for form in (
        r"(?P<year>\d{4})-(?P<month>\d\d?)-(?P<day>\d\d?)" + _TIME,
        r"(?P<year>\d{4})/(?P<month>\d\d?)/(?P<day>\d\d?)" + _TIME,
        r"(?P<month>\d\d?)/(?P<day>\d\d?)/(?P<year>\d{4})" + _TIME,
        r"(?P<year>\d{4})(?P<month>\d\d)(?P<day>\d\d)"
        r"(?:T(?P<hour>\d\d)(?P<minute>\d\d)(?P<second>\d\d)(?P<zone>Z)?)?",
        rf"(?P<day>\d\d?) (?P<month>{_MONTH_NAME}) (?P<year>\d{{4}})" + _TIME,
        rf"(?P<month>{_MONTH_NAME}) (?P<day>\d\d?),? (?P<year>\d{{4}})" + _TIME,
    )
]
# With no year, month and day in it, MongoDB cannot read it either.
_SURELY_NO_DATE = re.compile(rf"\D*|(?!.*{_MONTH_NAME})[^\d@]*\d{{1,4}}\D*", re.ASCII | re.DOTALL)
_HOW_TO_WRITE = "Write it as 2024-02-29T13:45:30Z, or give $dateFromString a format."


def time_zone(name: Any) -> datetime.tzinfo:
    return _time_zone(require(name, str, "timezone"))


@functools.lru_cache(maxsize=256)
def _time_zone(name: str) -> datetime.tzinfo:
    try:
        if re.fullmatch(_OFFSET, name):
            minutes = 60 * int(name[1:3]) + int(name[3:].lstrip(":") or 0)
            return datetime.timezone(datetime.timedelta(minutes=int(f"{name[0]}{minutes}")))
        return datetime.UTC if name == "UTC" else zoneinfo.ZoneInfo(name)
    except (LookupError, ValueError, OSError):
        raise Refusal(
            "the time zone is unknown. Write it like Europe/Paris or +05:30; on a system with no "
            "time zone database, install tzdata.",
            quote=it_is(name),
        ) from None


def localise(date: datetime.datetime, zone: datetime.tzinfo) -> datetime.datetime:
    try:
        return from_millis(to_millis(date)).astimezone(zone)
    except OverflowError:
        raise Unsupported("the local date is outside the years 1 to 9999. Use UTC.") from None


def check_output_format(template: Any) -> None:
    for specifier in _SPECIFIER.findall(require(template, str, "format")):
        if specifier not in _WRITERS:
            raise Refusal(f"{specifier!r} is not supported. Use {' '.join(_WRITERS)}.")


def format_date(date: datetime.datetime, template: str) -> str:
    return _SPECIFIER.sub(lambda match: _WRITERS[match[0]](date), template)


def input_format(template: Any) -> re.Pattern[str]:
    return _input_format(require(template, str, "format"))


@functools.lru_cache(maxsize=256)
def _input_format(template: str) -> re.Pattern[str]:
    pieces = re.findall("%.?|.", template, re.DOTALL)
    for piece in pieces:
        if piece.startswith("%") and piece not in _READERS:
            raise Refusal(f"{piece!r} is not supported here. Use {' '.join(_READERS)}.")
    try:
        return re.compile("".join(_READERS.get(p) or re.escape(p) for p in pieces), re.ASCII)
    except re.error:
        raise Refusal("the format reads a part of the date twice. Remove one.") from None


def parse_date(
    text: str, form: re.Pattern[str] | None = None, zone: datetime.tzinfo | None = None
) -> datetime.datetime:
    if form is not None:
        match = form.fullmatch(text)
        if match is None or not {"year", "month", "day"} <= form.groupindex.keys():
            raise Refusal("the string is not a whole date in that format. Check the format.")
    else:
        match = next(filter(None, (f.fullmatch(text.strip(" ")) for f in _FREE_FORMS)), None)
        if match is None:
            error = Refusal if _SURELY_NO_DATE.fullmatch(text) else Unsupported
            raise error(f"the string cannot be read as a date. {_HOW_TO_WRITE}")
    parts = {name: value for name, value in match.groupdict().items() if value}
    if (written := _written_zone(parts)) and zone not in (None, datetime.UTC):
        raise Refusal("the string has a time zone of its own. Remove the timezone option.")
    if not int(parts["year"]):
        raise Unsupported("the date is outside the years 1 to 9999. Check its year.")
    try:
        date = datetime.datetime(
            int(parts["year"]),
            _MONTH_NUMBERS.get(parts["month"].lower()) or int(parts["month"]),
            int(parts["day"]),
            int(parts.get("hour", 0)),
            int(parts.get("minute", 0)),
            int(parts.get("second", 0)),
            1000 * int(parts.get("fraction", "")[:3].ljust(3, "0")),
            written or zone or datetime.UTC,
        )
    except ValueError:
        raise Refusal("the string is not a date: a part is out of range. Mend it.") from None
    # Where clocks change, MongoDB takes the later of the two readings.
    return from_millis(max(to_millis(date), to_millis(date.replace(fold=1))))


def _written_zone(parts: dict[str, str]) -> datetime.tzinfo | None:
    name = parts.get("zone")
    if "minutes" in parts:
        hours, minutes = divmod(abs(int(parts["minutes"])), 60)
        name = f"{parts['minutes'][0]}{hours:02}{minutes:02}"
    if name is None:
        return None
    if name.upper() in ("Z", "UTC", "GMT"):
        return datetime.UTC
    if not re.fullmatch(r"[+-]([01]\d|2[0-3])(:?[0-5]\d)?", name):
        raise Unsupported("the zone in the string is not supported. Write it as +05:30.")
    return _time_zone(name)


OPERATORS = OperatorTable()

_DEFAULT_FORMAT = "%Y-%m-%dT%H:%M:%S.%L"


def _zone(name: Any) -> datetime.tzinfo | None:
    if is_nullish(name):
        return None
    return datetime.UTC if name is OMITTED else time_zone(name)


def _local(date: Any, zone: datetime.tzinfo) -> datetime.datetime:
    if not is_date(date):
        raise wrong_type("the argument", "a date", date)
    return localise(date, zone)


def _part_operator(part: Callable[[datetime.datetime], int]) -> CompileOperator:
    def extract(date: Any, timezone: Any = OMITTED) -> int | None:
        if is_nullish(date) or (zone := _zone(timezone)) is None:
            return None
        return part(_local(date, zone))

    def compile_operator(spec: Any, scope: CompileScope) -> Expression:
        if type(spec) is not dict or is_operator(spec):
            return call(extract, scope.arguments(spec, 1, 1), scope)
        scope.options(spec, ["date"], ["timezone"])
        operands = named_operands(spec, scope, ("date", "timezone"), {"timezone": _zone})
        return call(extract, operands, scope)

    return compile_operator


for _name, _part in PARTS.items():
    OPERATORS[f"${_name}"] = _part_operator(_part)


class Fallback:
    """Stands for the value of `onNull` or `onError`, which is evaluated only if it is needed."""

    def __init__(self, option: str, refusal: Refusal | None = None) -> None:
        self.option = option
        self.refusal = refusal


def or_on_error(function: Callable[[], Any]) -> Any:
    """Return the result of `function`, or a `Fallback` if MongoDB would use `onError`."""
    try:
        return function()
    except Unsupported:
        raise
    except Refusal as refusal:
        return Fallback("onError", refusal)


def with_fallbacks(expression: Expression, spec: Document, scope: CompileScope) -> Expression:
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
def _date_to_string(spec: Any, scope: CompileScope) -> Expression:
    def write(date: Any, template: Any, timezone: Any) -> Any:
        if template is OMITTED:
            template = _DEFAULT_FORMAT + ("Z" if timezone in (OMITTED, "UTC") else "")
        if not is_nullish(template):
            check_output_format(template)
        zone = _zone(timezone)
        if is_nullish(date):
            return Fallback("onNull")
        if zone is None or is_nullish(template):
            return None
        return format_date(_local(date, zone), template)

    scope.options(spec, ["date"], ["format", "timezone", "onNull"])
    operands = named_operands(
        spec,
        scope,
        ("date", "format", "timezone"),
        {"format": check_output_format, "timezone": _zone},
    )
    return with_fallbacks(call(write, operands, scope), spec, scope)


@OPERATORS.form("$dateFromString")
def _date_from_string(spec: Any, scope: CompileScope) -> Expression:
    def read(text: Any, template: Any, timezone: Any) -> Any:
        has_format = template is not OMITTED and not is_nullish(template)
        form = input_format(template) if has_format else None
        zone = None if timezone is OMITTED else _zone(timezone)
        if is_nullish(text):
            return Fallback("onNull")
        if type(text) is str and (is_nullish(timezone) or is_nullish(template)):
            return None
        return or_on_error(lambda: parse_date(require(text, str, "dateString"), form, zone))

    scope.options(spec, ["dateString"], ["format", "timezone", "onNull", "onError"])
    operands = named_operands(
        spec,
        scope,
        ("dateString", "format", "timezone"),
        {"format": input_format, "timezone": _zone},
    )
    return with_fallbacks(call(read, operands, scope), spec, scope)
