"""Numbers as people write them. One that could mean two things is refused."""

from __future__ import annotations

import re
import unicodedata
from decimal import Decimal
from typing import Any

from npipeline.connectors._errors import Unfit

_SPACES = " '\u00a0\u202f\u2009\u2019"


def _spelling(decimal: str, thousands: str) -> re.Pattern[str]:
    grouped = rf"[1-9]\d{{0,2}}(?P<gap>[{thousands}{_SPACES}])(?:\d{{3}}(?P=gap))*\d{{3}}"
    return re.compile(
        rf"(?P<sign>[+-]?)(?=[{decimal}]?\d)(?P<whole>{grouped}|\d*)"
        rf"(?:[{decimal}](?P<fraction>\d*))?(?P<exponent>[eE][+-]?\d{{1,4}})?",
        re.ASCII,
    )


_SPELLINGS = {".": _spelling(".", ","), ",": _spelling(",", ".")}
_PLAIN_FRACTION = re.compile(r"-?[0-9]+\.[0-9]{1,2}").fullmatch
_NOT_FINITE = re.compile(r"[+-]?(?:nan|inf|infinity)", re.IGNORECASE).fullmatch
# Only these letters may stand before a sign: the M of 5 M€ changes the amount.
_CURRENCY = r"(?:US|CA?|AU?|NZ|HK|SG?|R|MX|NT)\$|(?:CN|JP)¥|zł|Kč|kr\.?|[円元]|[^\w\s.,+-]"
_PRICES = [
    re.compile(rf"(?P<sign>[+-]?)(?P<currency>{_CURRENCY})\s*(?P<number>\S.*)").fullmatch,
    re.compile(rf"(?P<sign>)(?P<number>.*\d)\s*(?P<currency>{_CURRENCY})").fullmatch,
]
_SHOWS = {".": "decimal point", ",": "decimal comma"}
_POINT, _COMMA = _SHOWS.values()


class Numbers:
    """Respells the numbers of one file the way Python reads them.

    `learned` holds the decimal marks that the file has shown, and the currency of each column.
    """

    def __init__(self, decimal: str | None, delimiter: str, learned: dict[str, Any]) -> None:
        self._marks = decimal or ".,"
        self._commas_separate = delimiter == ","
        self._learned = learned

    def survey(self, text: str) -> tuple[dict[str, str], str | None]:
        """What `text` means under each decimal mark, and its currency. Notes a mark that it proves."""
        text, currency = text.replace("\u2212", "-"), None
        readings = self._readings(text)
        if not readings and (price := _without_currency(text)):
            readings, currency = self._readings(price[0]), price[1]
        if len(readings) == 1:
            self._learned[_SHOWS[next(iter(readings))]] = True
        return readings, currency

    def fractional(self, column: int, text: str) -> str:
        learned = self._learned
        if _PLAIN_FRACTION(text) and "." in self._marks:
            learned[_POINT] = True
            return text
        if _NOT_FINITE(text):
            return text
        readings, currency = self.survey(text)
        # `1.234` is what every program writes, so it stands unless the file gives cause for doubt.
        looks_programmed = self._commas_separate and currency is None
        trusts_points = _COMMA not in learned and (looks_programmed or _POINT in learned)
        if len(readings) == 2 and "." in text and trusts_points:
            del readings[","]
        return self._only_reading(column, readings, currency)

    def whole(self, column: int, text: str) -> str:
        if text.isdigit():
            return text
        number = self._only_reading(column, *self.survey(text))
        if "e" in number.lower():
            # A spreadsheet shows a long id as 1.23457E+15, and saves it so: the rest is gone.
            value = Decimal(number)
            if value.adjusted() >= 11 and int(value.as_tuple().exponent) > 0:
                raise Unfit(
                    "the number has lost its last digits to an exponent. Export the column with "
                    "all digits."
                )
            return f"{value:f}"
        return number

    def _readings(self, text: str) -> dict[str, str]:
        readings = {}
        for mark in self._marks:
            if match := _SPELLINGS[mark].fullmatch(text):
                whole = match["whole"].replace(match["gap"], "") if match["gap"] else match["whole"]
                fraction = f".{match['fraction']}" if match["fraction"] else ""
                readings[mark] = f"{match['sign']}{whole or 0}{fraction}{match['exponent'] or ''}"
        return readings

    def _only_reading(self, column: int, readings: dict[str, str], currency: str | None) -> str:
        values = set(readings.values())
        if not values:
            under = f" with decimal={self._marks!r}" if len(self._marks) == 1 else ""
            raise Unfit(
                f"the cell is not a number{under}. Write digits with no unit and any minus in "
                "front or, if it stands for no value, list it in null_values=."
            )
        if currency:
            usual = self._learned.setdefault(f"currency {column}", currency)
            if currency != usual:
                raise Unfit(
                    f"the currency is {currency}, but earlier rows of this column have {usual}. "
                    "Convert the amount, or read the column as str."
                )
        if len(values) > 1:
            raise Unfit(
                "the number is ambiguous: its mark may separate thousands or decimals. Pass the "
                "file's decimal mark as decimal='.' or decimal=','."
            )
        return values.pop()


def _without_currency(text: str) -> tuple[str, str] | None:
    """The number and the currency of a price such as -$5 or 5 €."""
    for price in _PRICES:
        if match := price(text):
            currency = match["currency"]
            if len(currency) > 1 or currency.isalpha() or unicodedata.category(currency) == "Sc":
                return match["sign"] + match["number"], currency.removesuffix(".")
    return None
