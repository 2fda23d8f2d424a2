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
    re.compile(rf"(?P<currency>{_CURRENCY})\s*(?P<rest>\S.*)").fullmatch,
    re.compile(rf"(?P<rest>.*[\d)-])\s*(?P<currency>{_CURRENCY})").fullmatch,
]
_MINUS_SIGNS = str.maketrans("\u2212\u2013", "--")
_SHOWS = {".": "decimal point", ",": "decimal comma"}
_POINT, _COMMA = _SHOWS.values()
_POINT_GROUPS = "point between thousands"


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
                f"the cell is not a number{under}. Write digits with no unit and at most one sign "
                "or, if it stands for no value, list it in null_values=."
            )
        if currency:
            usual = self._learned.setdefault(f"currency {column}", currency)
            if currency != usual:
                raise Unfit(
                    f"the currency is {currency}, but earlier rows of this column have {usual}. "
                    "Convert the amount, or read the column as str."
                )
        if len(values) == 1:
            return values.pop()
        shown = [mark for mark, name in _SHOWS.items() if name in self._learned]
        if len(shown) != 1:
            raise _ambiguous()
        return readings[shown[0]]


def _ambiguous() -> Unfit:
    return Unfit(
        "the number is ambiguous: its mark may separate thousands or decimals. Pass the "
        "file's decimal mark as decimal='.' or decimal=','."
    )


def _plain_amount(text: str) -> tuple[str, str | None]:
    """Respells an amount such as `- $5`, `$(5)` or `5- €` as `-5`, and returns its currency too."""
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
