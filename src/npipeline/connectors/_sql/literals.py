"""Spells values as the text that a database reads, where drivers would each do otherwise."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any


class JsonString(str):
    """A string that was read out of a JSON column, unlike text that is itself JSON.

    Without it, a copy would turn the JSON string "12" into the number 12.
    """

    __slots__ = ()


def is_range(value: Any) -> bool:
    """Each PostgreSQL driver has a range class of its own, and so has SQLAlchemy."""
    return hasattr(value, "lower") and (hasattr(value, "isempty") or hasattr(value, "is_empty"))


def postgres_range(value: Any) -> str:
    """A range, or a list of them as a multirange."""
    if not is_range(value):
        return "{" + ",".join(map(postgres_range, value)) + "}"
    if getattr(value, "isempty", None) or getattr(value, "is_empty", None):
        return "empty"
    bounds = getattr(value, "bounds", None) or "(["[value.lower_inc] + ")]"[value.upper_inc]
    ends = ("" if end is None else _quoted(end) for end in (value.lower, value.upper))
    return bounds[0] + ",".join(ends) + bounds[1]


def postgres_array(values: Sequence[Any]) -> str:
    """As text, an array takes its type from its column, and is checked as in a plain INSERT."""
    members = (
        "NULL"
        if value is None
        else postgres_array(value)
        if isinstance(value, list)
        else _quoted(value)
        for value in values
    )
    return "{" + ",".join(members) + "}"


def postgres_hstore(pairs: Mapping[Any, Any]) -> str:
    return ",".join(
        f"{_quoted(key)}=>{'NULL' if value is None else _quoted(value)}"
        for key, value in pairs.items()
    )


def mysql_duration(value: timedelta) -> str:
    """PyMySQL would send minus 30 minutes as -1:30:00."""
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
