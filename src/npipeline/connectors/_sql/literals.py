"""Holds the values that Python has no exact type for, and writes values as SQL literals.

A source wraps what it reads in these classes, so that a sink can write the same value again.
Checkpoints and dead letters store the module and name of each class, so do not move or rename them.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from datetime import timedelta
from enum import Enum
from typing import Any, Self


class JsonString(str):
    """A string that was read out of a JSON column, unlike text that is itself JSON.

    Without it, a copy would turn the JSON string "12" into the number 12.
    """

    __slots__ = ()


class JsonNull(Enum):
    """A JSON column's `null`, as opposed to SQL's NULL, which is None. It is false, like None."""

    JSON_NULL = None

    def __bool__(self) -> bool:
        return False

    def __repr__(self) -> str:
        return "JSON_NULL"

    def as_builtin(self) -> None:
        return None


JSON_NULL = JsonNull.JSON_NULL


class ExactFloat(float):
    """A float that remembers the digits that the database has. Arithmetic drops them."""

    exact_text = ""

    @classmethod
    def of(cls, value: float, text: str) -> Self:
        number = cls(value)
        number.exact_text = text
        return number

    def as_builtin(self) -> float:
        return float(self)


class Interval(timedelta):
    """A `timedelta` that remembers the months, days and hours of a PostgreSQL interval.

    Arithmetic drops them.
    """

    exact_text = ""

    def __new__(cls, *arguments: Any, **keywords: Any) -> Any:
        return timedelta(*arguments, **keywords)  # Arithmetic then gives a plain timedelta.

    @classmethod
    def of(cls, value: timedelta, text: str) -> Self:
        interval = timedelta.__new__(cls, value.days, value.seconds, value.microseconds)
        interval.exact_text = text
        return interval

    def __reduce__(self) -> Any:
        return self.of, (self.as_builtin(), self.exact_text)

    def as_builtin(self) -> timedelta:
        return timedelta(self.days, self.seconds, self.microseconds)


def json_with_digits(text: str) -> Any:
    """Parse JSON. A number becomes an `ExactFloat` if a float would print other digits."""
    return json.loads(text, parse_float=_float_with_digits)


def _float_with_digits(text: str) -> float:
    number = float(text)
    return number if repr(number) == text else ExactFloat.of(number, text)


def is_range(value: Any) -> bool:
    """Return whether `value` is a range. Each driver has its own class for one, and so has SQLAlchemy."""
    return hasattr(value, "lower") and (hasattr(value, "isempty") or hasattr(value, "is_empty"))


def postgres_range(value: Any) -> str:
    """Return PostgreSQL's text for a range, or for a list of ranges as a multirange."""
    if not is_range(value):
        return "{" + ",".join(map(postgres_range, value)) + "}"
    if getattr(value, "isempty", None) or getattr(value, "is_empty", None):
        return "empty"
    bounds = getattr(value, "bounds", None) or "(["[value.lower_inc] + ")]"[value.upper_inc]
    ends = ("" if end is None else _quoted(end) for end in (value.lower, value.upper))
    return bounds[0] + ",".join(ends) + bounds[1]


def postgres_array(values: Sequence[Any]) -> str:
    """Return PostgreSQL's text for an array. The server then checks it against the column's type."""
    return "{" + ",".join(map(_member, values)) + "}"


def _member(value: Any) -> str:
    if isinstance(value, list):
        return postgres_array(value)
    return "NULL" if value is None else _quoted(value)


def postgres_hstore(pairs: Mapping[Any, Any]) -> str:
    return ",".join(
        f"{_quoted(key)}=>{'NULL' if value is None else _quoted(value)}"
        for key, value in pairs.items()
    )


def mysql_duration(value: timedelta) -> str:
    """Return MySQL's text for a duration. PyMySQL would send minus 30 minutes as -1:30:00."""
    hours, rest = divmod(abs(value), timedelta(hours=1))
    sign = "-" if value < timedelta(0) else ""
    return f"{sign}{hours}:{rest.seconds // 60:02}:{rest.seconds % 60:02}.{rest.microseconds:06}"


def _quoted(value: Any) -> str:
    if isinstance(value, bytes | bytearray | memoryview):
        text = "\\x" + value.hex()
    elif isinstance(value, timedelta):
        text = f"{value.days} days {value.seconds:+} seconds {value.microseconds:+} microseconds"
    else:
        text = str(value).lower() if isinstance(value, bool) else str(value)
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'
