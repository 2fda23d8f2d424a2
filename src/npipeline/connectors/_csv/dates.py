"""Dates and times as people write them. Nothing is guessed, and no part is filled in."""

from __future__ import annotations

import re
from contextlib import suppress
from datetime import date, datetime, time
from typing import Any

from npipeline.connectors._errors import Unfit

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
        rf"(?P<first>\d\d?)(?P<gap>[-/.])(?P<second>\d\d?)(?P<last_gap>[-/.]){_YEAR}",
        rf"{_DAY}\.?[- /]?(?P<month>[a-z]+)[.,]?[- /]?{_YEAR}",
        rf"(?P<month>[a-z]+)\.?[- ]{_DAY},?[- ]{_YEAR}",
    )
]
_EITHER_ORDER = _SPELLINGS[1]
# Stricter than fromisoformat, which reads 10.30 as 10:00:00.3, and a date's +02:00 as a time.
_ISO_TIME = re.compile(r"[T ]\d\d(?::?\d\d(?::?\d\d(?:[.,]\d+)?)?)?(?:Z|[+-][\d:.]+)?").fullmatch
_CLOCK = re.compile(
    r"(\d\d?)(:\d\d(?::\d\d(?:\.\d+)?)?)\s?(?:([ap])m)? ?(z|utc|[+-][\d:]+)?", re.IGNORECASE
)


class Dates:
    """Reads the dates of one file. `learned` holds the order of each column and spelling."""

    def __init__(
        self, day_first: bool | None, date_format: str | None, learned: dict[str, Any]
    ) -> None:
        self._day_first, self._format, self._learned = day_first, date_format, learned
        self.order_is_open = day_first is None and date_format is None

    def survey(self, column: int, text: str) -> bool:
        """Note the order that `text` proves. Returns whether it is spelled like 03/04/2026."""
        match = _EITHER_ORDER.fullmatch(text)
        if match is None:
            return False
        first, second = int(match["first"]), int(match["second"])
        if max(first, second) > 12:
            with suppress(ValueError):  # what is no date proves nothing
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
        for spelling in _SPELLINGS if date_format is None else ():
            if match := spelling.fullmatch(text):
                with suppress(ValueError):
                    clock = _clock(match["time"]) if match["time"] else time()
                    return datetime.combine(self._day(column, match), clock)
        option = f" with date_format={date_format!r}" if date_format else ""
        option = option or ("" if self._day_first is None else f" with day_first={self._day_first}")
        raise Unfit(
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
            raise Unfit(
                f"the date is ambiguous{', as this column has both orders' if is_mixed else ''}. "
                "Pass day_first=True if the day comes first, or day_first=False if the month does."
            )
        if settled is not None and day_first != settled:
            raise Unfit(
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
        raise Unfit("the cell is not a time of day. Write it like 14:30:00.") from None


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
