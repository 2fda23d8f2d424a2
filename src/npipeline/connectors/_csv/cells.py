"""Parses the text of CSV cells into the dates, numbers and other values that fields expect.

Dates and numbers are accepted as people write them. A value that could mean two things is refused,
unless other rows of the file show which one it means.
"""

from __future__ import annotations

import json
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime, time
from decimal import Decimal
from enum import Enum
from typing import Any, Literal, TypeAlias, get_args, get_origin

from npipeline.connectors._errors import InvalidValue
from npipeline.connectors._rows import Field, alternatives, is_row_class

_MONTH_NAMES = (
    "january february march april may june july august september october november december"
)
_MONTHS = {
    spelling: number
    for number, name in enumerate(_MONTH_NAMES.split(), 1)
    for spelling in (name, name[:3], name[:4])
}
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th)?"
_YEAR = r"(?P<year>\d{4})"
_DATE_PATTERNS = [
    re.compile(rf"{spelling}(?:(?:T|,? +)(?P<time>\d.*))?", re.ASCII | re.IGNORECASE)
    for spelling in (
        rf"{_YEAR}[-/.](?P<month>\d\d?)[-/.]{_DAY}",
        rf"(?P<first>\d\d?)(?P<gap>[-/.])(?P<second>\d\d?)(?P<last_gap>[-/.]){_YEAR}",
        rf"{_DAY}\.?[- /]?(?P<month>[a-z]+)[.,]?[- /]?{_YEAR}",
        rf"(?P<month>[a-z]+)\.?[- ]{_DAY},?[- ]{_YEAR}",
    )
]
_EITHER_ORDER = _DATE_PATTERNS[1]
# This is stricter than fromisoformat, which reads 10.30 as 10:00:00.3, and the +02:00 after a date
# as a time.
_ISO_TIME = re.compile(r"[T ]\d\d(?::?\d\d(?::?\d\d(?:[.,]\d+)?)?)?(?:Z|[+-][\d:.]+)?").fullmatch
_CLOCK = re.compile(
    r"(\d\d?)(:\d\d(?::\d\d(?:\.\d+)?)?)\s?(?:([ap])m)? ?(z|utc|[+-][\d:]+)?", re.IGNORECASE
)


class DateParser:
    """Parses the dates of one file. `learned` records, by column, whether the day comes first."""

    def __init__(
        self, day_first: bool | None, date_format: str | None, learned: dict[str, Any]
    ) -> None:
        self._day_first, self._format, self._learned = day_first, date_format, learned
        self.order_is_unknown = day_first is None and date_format is None

    def survey(self, column: int, text: str) -> bool:
        """Record the order that `text` proves, if any. Return whether it looks like 03/04/2026."""
        match = _EITHER_ORDER.fullmatch(text)
        if match is None:
            return False
        first, second = int(match["first"]), int(match["second"])
        if max(first, second) > 12:
            with suppress(ValueError):  # An impossible date proves nothing.
                date(int(match["year"]), min(first, second), max(first, second))
                key, day_first = _order_key(column, match), first > 12
                if self._learned.setdefault(key, day_first) != day_first:
                    self._learned[key] = None  # the column has both orders
        return True

    def read(self, column: int, text: str) -> datetime:
        date_format = self._format
        if date_format is not None:
            with suppress(ValueError):
                return datetime.strptime(text, date_format)
        is_iso = text[4:5] == "-" and (len(text) <= 10 or _ISO_TIME(text, 10))
        if is_iso or (date_format is None and len(text) == 8):
            try:
                return datetime.fromisoformat(text)
            except ValueError:
                pass
        for spelling in _DATE_PATTERNS if date_format is None else ():
            if match := spelling.fullmatch(text):
                with suppress(ValueError):
                    clock = _clock(match["time"]) if match["time"] else time()
                    return datetime.combine(self._day(column, match), clock)
        option = f" with date_format={date_format!r}" if date_format else ""
        option = option or ("" if self._day_first is None else f" with day_first={self._day_first}")
        raise InvalidValue(
            f"the cell is not a date{option}. Write it like 2026-03-14, or pass its spelling, "
            "such as date_format='%d/%m/%y'."
        )

    def _day(self, column: int, match: re.Match[str]) -> date:
        year = int(match["year"])
        if match.re is not _EITHER_ORDER:
            month = _MONTHS.get(match["month"].lower()) or int(match["month"])
            return date(year, month, int(match["day"]))
        first, second = int(match["first"]), int(match["second"])
        if self._day_first is not None:
            return date(year, second, first) if self._day_first else date(year, first, second)
        settled = self._learned.get(_order_key(column, match))
        day_first = settled if max(first, second) <= 12 else first > 12
        day = date(year, second, first) if day_first else date(year, first, second)
        if day_first is None and first != second:
            is_mixed = _order_key(column, match) in self._learned
            raise InvalidValue(
                f"the date is ambiguous{', as this column has both orders' if is_mixed else ''}. "
                "Pass day_first=True if the day comes first, or day_first=False if the month does."
            )
        if settled is not None and day_first != settled:
            raise InvalidValue(
                f"the date has its {'day' if day_first else 'month'} first, unlike the first rows "
                "of this column. Write it like 2026-03-14, or pass day_first=."
            )
        return day


def _order_key(column: int, match: re.Match[str]) -> str:
    return f"day first {column} {match['gap']}{match['last_gap']}"


def read_time(text: str) -> time:
    try:
        return _clock(text)
    except ValueError:
        raise InvalidValue("the cell is not a time of day. Write it like 14:30:00.") from None


def _clock(text: str) -> time:
    match = _CLOCK.fullmatch(text)
    if match is None:
        raise ValueError(text)
    digits, rest, half, zone = match.groups("")
    hour = int(digits)
    if half:
        if not 1 <= hour <= 12:
            raise ValueError(text)
        hour = hour % 12 + (12 if half in "pP" else 0)
    return time.fromisoformat(f"{hour:02}{rest}{'Z' if zone.isalpha() else zone}")


_SPACES = " '\u00a0\u202f\u2009\u2019"


def _number_pattern(decimal: str, thousands: str) -> re.Pattern[str]:
    grouped = rf"[1-9]\d{{0,2}}(?P<gap>[{thousands}{_SPACES}])(?:\d{{3}}(?P=gap))*\d{{3}}"
    return re.compile(
        rf"(?P<sign>[+-]?)(?=[{decimal}]?\d)(?P<whole>{grouped}|\d*)"
        rf"(?:[{decimal}](?P<fraction>\d*))?(?P<exponent>[eE][+-]?\d{{1,4}})?",
        re.ASCII,
    )


_NUMBER_PATTERNS = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}
# A point can separate thousands only if exactly three digits follow it.
_PLAIN_FRACTION = re.compile(r"-?[0-9]+\.(?:[0-9]{1,2}|[0-9]{4,})").fullmatch
_NOT_FINITE = re.compile(r"[+-]?(?:nan|inf|infinity)", re.IGNORECASE).fullmatch
# Only these letters may stand before a sign: the M of 5 M€ changes the amount.
_CURRENCY = r"(?:US|CA?|AU?|NZ|HK|SG?|R|MX|NT)\$|(?:CN|JP)¥|zł|Kč|kr\.?|[円元]|[^\w\s.,+-]"
_PRICES = [
    re.compile(rf"(?P<currency>{_CURRENCY})\s*(?P<rest>\S.*)").fullmatch,
    re.compile(rf"(?P<rest>.*[\d)-])\s*(?P<currency>{_CURRENCY})").fullmatch,
]
_MINUS_SIGNS = str.maketrans("\u2212\u2013", "--")
_SHOWS = {".": "decimal point", ",": "decimal comma"}
_POINT, _COMMA = _SHOWS.values()
_POINT_GROUPS = "point between thousands"


class NumberParser:
    """Rewrites the numbers of one file in the form that Python parses.

    `learned` holds the decimal marks that the file has shown, and the currency of each column.
    """

    def __init__(self, decimal: str | None, delimiter: str, learned: dict[str, Any]) -> None:
        self._marks = decimal or ".,"
        self._commas_separate = delimiter == ","
        self._learned = learned

    def survey(self, text: str) -> tuple[dict[str, str], str | None]:
        """Return the value of `text` under each possible decimal mark, and its currency.

        If only one mark is possible, record that the file uses it.
        """
        readings, currency = self._readings(text), None
        if not readings:
            text, currency = _plain_amount(text.translate(_MINUS_SIGNS))
            readings = self._readings(text)
        if len(readings) == 1:
            self._learned[_SHOWS[next(iter(readings))]] = True
            if "," in readings and "." in text:
                self._learned[_POINT_GROUPS] = True
        return readings, currency

    def fractional(self, column: int, text: str) -> str:
        learned = self._learned
        if _PLAIN_FRACTION(text) and "." in self._marks:
            learned[_POINT] = True
            return text
        if _NOT_FINITE(text):
            return text
        readings, currency = self.survey(text)
        # `1.234` is what every program writes in a comma-separated file. One stray `2,5` is a reason
        # to doubt it, but only a number such as `1.234,5` proves that it means 1234.
        if len(readings) == 2 and "." in text and self._commas_separate and currency is None:
            if _COMMA not in learned:
                del readings[","]
            elif _POINT_GROUPS not in learned and readings["."] != readings[","]:
                raise _ambiguous()
        return self._only_reading(column, readings, currency)

    def whole(self, column: int, text: str) -> str:
        if text.isdigit() or (text[0] == "-" and text[1:].isdigit()):
            return text
        number = self._only_reading(column, *self.survey(text))
        if "e" in number.lower():
            # A spreadsheet shows a long id as 1.23457E+15, and saves it so: the rest is gone.
            value = Decimal(number)
            if value.adjusted() >= 11 and int(value.as_tuple().exponent) > 0:
                raise InvalidValue(
                    "the number has lost its last digits to an exponent. Export the column with "
                    "all digits."
                )
            return f"{value:f}"
        return number

    def _readings(self, text: str) -> dict[str, str]:
        readings = {}
        for mark in self._marks:
            if match := _NUMBER_PATTERNS[mark].fullmatch(text):
                whole = match["whole"].replace(match["gap"], "") if match["gap"] else match["whole"]
                fraction = f".{match['fraction']}" if match["fraction"] else ""
                readings[mark] = f"{match['sign']}{whole or 0}{fraction}{match['exponent'] or ''}"
        return readings

    def _only_reading(self, column: int, readings: dict[str, str], currency: str | None) -> str:
        values = set(readings.values())
        if not values:
            under = f" with decimal={self._marks!r}" if len(self._marks) == 1 else ""
            raise InvalidValue(
                f"the cell is not a number{under}. Write digits with no unit and at most one sign "
                "or, if it stands for no value, list it in null_values=."
            )
        if currency:
            usual = self._learned.setdefault(f"currency {column}", currency)
            if currency != usual:
                raise InvalidValue(
                    f"the currency is {currency}, but earlier rows of this column have {usual}. "
                    "Convert the amount, or read the column as str."
                )
        if len(values) == 1:
            return values.pop()
        shown = [mark for mark, name in _SHOWS.items() if name in self._learned]
        if len(shown) != 1:
            raise _ambiguous()
        return readings[shown[0]]


def _ambiguous() -> InvalidValue:
    return InvalidValue(
        "the number is ambiguous: its mark may separate thousands or decimals. Pass the "
        "file's decimal mark as decimal='.' or decimal=','."
    )


def _plain_amount(text: str) -> tuple[str, str | None]:
    """Rewrite an amount such as `- $5`, `$(5)` or `5- €` as `-5`, and return its currency too."""
    outer_sign, text = _split_sign(text)
    text, currency = _split_currency(text)
    inner_sign, text = _split_sign(text)
    return outer_sign + inner_sign + text, currency


def _split_sign(text: str) -> tuple[str, str]:
    if text.startswith("(") and text.endswith(")"):
        return "-", text[1:-1].strip()
    if text.startswith(("+", "-")):
        return text[0], text[1:].lstrip()
    # In a price such as `5,-`, the dash stands for no cents.
    if text.endswith("-") and not text.endswith((",-", ".-")):
        return "-", text[:-1].rstrip()
    return "", text


def _split_currency(text: str) -> tuple[str, str | None]:
    for price in _PRICES:
        if match := price(text):
            currency = match["currency"]
            if len(currency) > 1 or currency.isalpha() or unicodedata.category(currency) == "Sc":
                return match["rest"], currency.removesuffix(".")
    return text, None


_Parse: TypeAlias = Callable[[int, str], Any]
"""A function of this type turns a column index and a cell's text into a value for pydantic."""

_PYDANTIC_DATES = {
    *("AwareDatetime", "NaiveDatetime", "PastDatetime", "FutureDatetime"),
    *("PastDate", "FutureDate"),
}


@dataclass(frozen=True)
class ValueFormat:
    """Holds the options that say how a file writes its numbers, dates and missing values."""

    decimal: str | None
    day_first: bool | None
    date_format: str | None
    null_values: frozenset[str]


class CellReader:
    """Parses the cells of one file. `fields` has an entry for each column, or None to ignore it.

    The reader records in `learned` what it infers about the file, such as its decimal mark. That is
    plain data, so that a checkpoint can store it.
    """

    def __init__(
        self,
        fields: Sequence[Field | None],
        value_format: ValueFormat,
        delimiter: str,
        learned: dict[str, Any],
    ) -> None:
        self._value_format = value_format
        self._numbers = NumberParser(value_format.decimal, delimiter, learned)
        self._dates = DateParser(value_format.day_first, value_format.date_format, learned)
        self._number_columns: list[int] = []
        self._date_columns: list[int] = []
        self._plan = []
        for index, field in enumerate(fields):
            if field is not None:
                types, optional = alternatives(field.hint)
                parse = self._parser(types, index)
                self._plan.append((index, field.name, parse, optional, field.required))
        self.infers_date_order = bool(self._date_columns) and self._dates.order_is_unknown

    def survey_numbers(self, rows: Iterable[list[str]]) -> None:
        """Learn the decimal mark from the first rows, so that their order does not matter."""
        for cells in rows:
            for index in self._number_columns:
                self._numbers.survey(cells[index].strip())

    def survey_dates(self, cells: list[str]) -> bool:
        """Infer the order of day and month. Return whether the row has a date like 03/04/2026."""
        texts = [(index, cells[index].strip()) for index in self._date_columns]
        nulls = self._value_format.null_values
        return (
            sum(self._dates.survey(index, text) for index, text in texts if text not in nulls) > 0
        )

    def read(self, cells: list[str], quoted: Sequence[bool]) -> dict[str, Any]:
        """Return the values by field name. An empty cell that `quoted` flags gives "", and not None."""
        values: dict[str, Any] = {}
        nulls = self._value_format.null_values
        for index, name, parse, optional, required in self._plan:
            text = cells[index]
            if parse is None:
                is_none = optional and text in nulls and (text or not quoted or not quoted[index])
                values[name] = None if is_none else text
            elif (text := text.strip()) not in nulls:
                try:
                    values[name] = parse(index, text)
                except InvalidValue as invalid:
                    raise InvalidValue(invalid.problem, name) from None
            elif optional:
                values[name] = None
            elif required:
                raise InvalidValue(
                    "the cell has no value. Fill it in, or give the field a default or allow None.",
                    name,
                )
        return values

    def _parser(self, types: list[Any], column: int) -> _Parse | None:
        """Return the parser for a column of these types, or None if its text needs no parsing."""
        classes = [get_origin(hint) or hint for hint in types]

        def all_are(*bases: type) -> bool:
            return all(isinstance(cls, type) and issubclass(cls, bases) for cls in classes)

        if all_are(Enum) or all(cls is Literal for cls in classes):
            return _choice_parser([choice for hint in types for choice in get_args(hint) or hint])
        if all_are(bool):
            return _read_text
        if all_are(int, float, Decimal):
            self._number_columns.append(column)
            return self._numbers.whole if all_are(int) else self._numbers.fractional
        if all_are(date) or all(getattr(cls, "__name__", "") in _PYDANTIC_DATES for cls in classes):
            self._date_columns.append(column)
            return self._dates.read
        if all_are(time):
            return lambda _, text: read_time(text)
        if any(cls is Any or cls is object or cls is str or cls is bytes for cls in classes):
            return None
        if all(map(is_row_class, classes)) or all_are(Collection):
            return _read_json
        return _read_text


def _choice_parser(choices: list[Any]) -> _Parse | None:
    values = [choice.value if isinstance(choice, Enum) else choice for choice in choices]
    if "" in values:
        return None
    by_text = {str(value): choice for value, choice in zip(values, choices, strict=True)}
    return lambda _, text: by_text.get(text, text)


def _read_text(_: int, text: str) -> str:
    return text


def _read_json(_: int, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise InvalidValue(
            "the cell is not JSON, which is how it holds a list or an object. Write it "
            'like ["a", "b"], or read it as str.'
        ) from None
