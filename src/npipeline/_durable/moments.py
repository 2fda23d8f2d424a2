"""The codec's part for dates, times and durations."""

from __future__ import annotations

import datetime as dt
from contextlib import suppress
from typing import Any
from zoneinfo import ZoneInfo

import npipeline._durable.classes as classes

TYPES = (dt.date, dt.time, dt.timedelta)
TAGS = frozenset({"datetime", "date", "time", "timedelta", "nanoseconds"})

_ISO_TYPES: dict[str, Any] = {"datetime": dt.datetime, "date": dt.date, "time": dt.time}
_CLOCK_PARTS = ("hour", "minute", "second", "microsecond", "tzinfo", "fold")
# The keywords that make each type, and the one that pandas' subclass of it adds.
_PARTS: dict[type, tuple[tuple[str, ...], str]] = {
    dt.datetime: (("year", "month", "day", *_CLOCK_PARTS), "nanosecond"),
    dt.time: (_CLOCK_PARTS, "nanosecond"),
    dt.timedelta: (("days", "seconds", "microseconds"), "nanoseconds"),
}
_PLAIN_TYPES = frozenset({dt.date, *_PARTS})


def encode(value: Any) -> dict[str, Any] | None:
    """None for a subclass that would not come back equal."""
    if type(value) in _PLAIN_TYPES:
        return _plain(value)
    with suppress(AttributeError, TypeError, ValueError):
        plain, (_, finer) = next(
            (entry for entry in _PARTS.items() if isinstance(value, entry[0])), (dt.date, ((), ""))
        )
        if nanoseconds := getattr(value, finer, 0):
            node = {
                "$type": "nanoseconds",
                "class": classes.name_of(type(value)),
                "value": _plain(plain(**_keywords(value))),
                "nanoseconds": int(nanoseconds),
            }
        else:  # such as a frozen clock's, whose whole value the plain type holds
            node = _plain(value)
        if decode(node, classes.KnownClasses([type(value)])) == value:
            return node
    return None


def decode(node: dict[str, Any], known: classes.KnownClasses) -> Any:
    if node["$type"] == "timedelta":
        return dt.timedelta(*node["value"])
    if node["$type"] == "nanoseconds":
        coarse = decode(node["value"], known)
        finer = {_PARTS[type(coarse)][1]: node["nanoseconds"]}
        return known.find(node["class"], "nanoseconds")(**_keywords(coarse), **finer)
    value = _ISO_TYPES[node["$type"]].fromisoformat(node["value"])
    if "zone" in node:
        value = value.replace(tzinfo=ZoneInfo(node["zone"]))
    return value.replace(fold=1) if node.get("fold") else value


def _plain(value: Any) -> dict[str, Any]:
    if isinstance(value, dt.timedelta):
        return {"$type": "timedelta", "value": [value.days, value.seconds, value.microseconds]}
    tag = "time" if isinstance(value, dt.time) else "datetime" if hasattr(value, "hour") else "date"
    node = {"$type": tag, "value": value.isoformat()}
    zone = getattr(value, "tzinfo", None)
    if isinstance(zone, ZoneInfo) and zone.key:
        node["zone"] = zone.key
    if getattr(value, "fold", 0):
        node["fold"] = 1
    return node


def _keywords(value: Any) -> dict[str, Any]:
    names = next(names for cls, (names, _) in _PARTS.items() if isinstance(value, cls))
    return {name: getattr(value, name) for name in names}
