"""Dates and times as people write them. Nothing is guessed, and no part is filled in."""

from __future__ import annotations

import re
from contextlib import suppress
from datetime import date, datetime, time

from npipeline.connectors._errors import Unfit, brief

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
_SPELLINGS = [
    re.compile(rf"{spelling}(?:(?:T|,? +)(?P<time>\d.*))?", re.ASCII | re.IGNORECASE)
    for spelling in (
        rf"{_YEAR}[-/.](?P<month>\d\d?)[-/.]{_DAY}",
        rf"(?P<first>\d\d?)[-/.](?P<second>\d\d?)[-/.]{_YEAR}",
        rf"{_DAY}\.?[- /]?(?P<month>[a-z]+)[.,]?[- /]?{_YEAR}",
        rf"(?P<month>[a-z]+)\.?[- ]{_DAY},?[- ]{_YEAR}",
    )
]
# Stricter than fromisoformat, which reads 10.30 as 10:00:00.3, and a date's +02:00 as a time.
_ISO_TIME = re.compile(r"[T ]\d\d(?::?\d\d(?::?\d\d(?:[.,]\d+)?)?)?(?:Z|[+-][\d:.]+)?").fullmatch
_CLOCK = re.compile(
    r"(\d\d?)(:\d\d(?::\d\d(?:\.\d+)?)?)\s?(?:([ap])m)? ?(z|utc|[+-][\d:]+)?", re.IGNORECASE
)


def read_moment(text: str, day_first: bool | None, date_format: str | None) -> datetime:
    if date_format is not None:
        with suppress(ValueError):
            return datetime.strptime(text, date_format)
    is_iso = text[4:5] == "-" and (len(text) <= 10 or _ISO_TIME(text, 10))
    if is_iso or (date_format is None and len(text) == 8):
        try:
            return datetime.fromisoformat(text)
        except ValueError:
            pass
    for spelling in _SPELLINGS if date_format is None else ():
        if match := spelling.fullmatch(text):
            with suppress(ValueError):
                clock = _clock(match["time"]) if match["time"] else time()
                return datetime.combine(_day(match, day_first), clock)
    option = f" with date_format={date_format!r}" if date_format else ""
    option = option or ("" if day_first is None else f" with day_first={day_first}")
    raise Unfit(
        f"{brief(text)} is not a date{option}. Write it like 2026-03-14, or pass its spelling, "
        "such as date_format='%d/%m/%y'."
    )


def read_time(text: str) -> time:
    try:
        return _clock(text)
    except ValueError:
        raise Unfit(f"{brief(text)} is not a time of day. Write it like 14:30:00.") from None


def _day(match: re.Match[str], day_first: bool | None) -> date:
    parts = match.groupdict()
    year = int(parts["year"])
    if "month" in parts:
        month = _MONTHS.get(parts["month"].lower()) or int(parts["month"])
        return date(year, month, int(parts["day"]))
    first, second = int(parts["first"]), int(parts["second"])
    if day_first is None and first != second and max(first, second) <= 12:
        raise Unfit(
            f"{brief(match[0])} is ambiguous. Pass day_first=True to read it as "
            f"{date(year, second, first)}, or day_first=False to read it as "
            f"{date(year, first, second)}."
        )
    if day_first or (day_first is None and first > 12):
        return date(year, second, first)
    return date(year, first, second)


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
