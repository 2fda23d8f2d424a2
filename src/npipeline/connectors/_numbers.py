"""Numbers as people write them."""

from __future__ import annotations

import re
from decimal import Decimal

from npipeline.connectors._errors import Unfit, brief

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


class Numbers:
    """Respells the numbers of one file the way Python reads them."""

    def __init__(self, decimal: str | None, delimiter: str) -> None:
        self._marks = decimal or ".,"
        self._commas_separate = delimiter == ","
        self._seen: set[str] = set()

    def survey(self, text: str) -> dict[str, str]:
        """What `text` means under each possible decimal mark. Notes a mark that it proves."""
        text = text.replace("\u2212", "-")
        readings = {}
        for mark in self._marks:
            if match := _SPELLINGS[mark].fullmatch(text):
                whole = match["whole"].replace(match["gap"], "") if match["gap"] else match["whole"]
                fraction = f".{match['fraction']}" if match["fraction"] else ""
                readings[mark] = f"{match['sign']}{whole or 0}{fraction}{match['exponent'] or ''}"
        if len(readings) == 1:
            self._seen.update(readings)
        return readings

    def fractional(self, text: str) -> str:
        if _PLAIN_FRACTION(text) and "." in self._marks:
            self._seen.add(".")
            return text
        if _NOT_FINITE(text):
            return text
        readings = self.survey(text)
        # `1.234` is what every program writes, so it stands unless the file gives cause for doubt.
        trusts_points = "," not in self._seen and (self._commas_separate or "." in self._seen)
        if len(readings) == 2 and "." in text and trusts_points:
            return readings["."]
        return self._only_reading(text, readings)

    def whole(self, text: str) -> str:
        if text.isdigit():
            return text
        number = self._only_reading(text, self.survey(text))
        if "e" in number.lower():
            # A spreadsheet shows a long id as 1.23457E+15, and saves it so: the rest is gone.
            value = Decimal(number)
            if value.adjusted() >= 11 and int(value.as_tuple().exponent) > 0:
                raise Unfit(
                    f"{brief(text)} has lost its last digits. Export the column with all digits."
                )
            return f"{value:f}"
        return number

    def _only_reading(self, text: str, readings: dict[str, str]) -> str:
        values = set(readings.values())
        if len(values) == 1:
            return values.pop()
        if values:
            raise Unfit(
                f"{brief(text)} is ambiguous. Pass decimal='.' to read it as {readings['.']}, or "
                f"decimal=',' to read it as {readings[',']}."
            )
        under = f" with decimal={self._marks!r}" if len(self._marks) == 1 else ""
        raise Unfit(
            f"{brief(text)} is not a number{under}. Write digits with no unit and any sign in "
            "front or, if it stands for no value, list it in null_values=."
        )
