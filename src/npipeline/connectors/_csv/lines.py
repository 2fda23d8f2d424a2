"""Spells rows as lines of CSV, so that no cell can be read as another, or run as a formula."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping
from datetime import date, datetime
from decimal import Decimal
from typing import Any

from npipeline.connectors._csv import formulas
from npipeline.connectors._csv.layout import DELIMITERS
from npipeline.connectors._csv.records import Dialect
from npipeline.connectors._errors import Unfit
from npipeline.connectors._rows import jsonable

_LOOKS_GROUPED = re.compile(r"-?[1-9][0-9]{0,2}\.[0-9]{3}").fullmatch
"""Where commas do not separate cells they may be decimal marks, and 1.234 may mean 1234."""


class LineMaker:
    """`csv.writer` cannot be told to quote padded text, or delimiters that a reader might detect."""

    def __init__(self, dialect: Dialect, escapes_formulas: bool) -> None:
        self._delimiter, self._quote, self._escape, _ = dialect
        self._escapes_formulas = escapes_formulas
        self._empty_text = (self._quote or "") * 2
        marks = re.escape("".join(filter(None, (self._delimiter, self._quote, self._escape))))
        misleading = rf"\0\ufeff{re.escape(DELIMITERS)}" if self._quote else ""
        self._is_special = re.compile(rf"[\r\n{marks}{misleading}]").search
        escaped = re.escape(self._quote + (self._escape or "")) if self._quote else rf"\r\n{marks}"
        self._to_escape = re.compile(f"[{escaped}]")

    def header(self, names: list[str]) -> str:
        return self.row({name: name for name in names}, names, False) if names else ""

    def row(self, values: Mapping[Any, Any], columns: Iterable[str], marks_empty_text: bool) -> str:
        """The line without its end. Raises `Unfit`."""
        empty_text = self._empty_text if marks_empty_text else ""
        cells = [self._cell(values.get(name), name, empty_text) for name in columns]
        line = self._delimiter.join(cells)
        if self._quote is None:
            if not "".join(cells).strip():
                raise Unfit("a row with no values would be an empty line. Leave quote= out.")
        elif not any(cells):  # a row of bare delimiters would be skipped as an empty line
            return self._delimiter.join([self._empty_text] * len(cells))
        elif (
            self._delimiter == "\t" and line.count("\t") >= len(cells) and re.search("[\r\n]", line)
        ):
            # With every cell quoted, a reader does not take the lines for rows between stray quotes.
            quote = self._quote
            return "\t".join(
                cell if cell[:1] in ("", quote) else quote + cell + quote for cell in cells
            )
        return line

    def widened(self, line: str, count: int, wanted: int) -> str:
        """A line of `count` cells, with empty ones added up to `wanted`."""
        if line == self._delimiter.join([self._empty_text] * count):
            return self._delimiter.join([self._empty_text] * wanted)
        return line + self._delimiter * (wanted - count)

    def _cell(self, value: Any, column: str, empty_text: str) -> str:
        kind = type(value)
        if kind is str:
            if not value:
                return empty_text
            text: str = value
            if text[0].isalnum():  # most text, which is then no formula
                if text[-1].isspace() or self._is_special(text):
                    return self._protected(text, column)
                return text
            if self._escapes_formulas:
                text = formulas.escape(text)
        elif value is None:
            return ""
        elif kind is int or kind is float or kind is Decimal:
            text = str(value)
            if self._delimiter != "," and _LOOKS_GROUPED(text):
                text += "0"
        elif kind is bool:
            text = "true" if value else "false"
        elif kind is date or kind is datetime:
            text = value.isoformat()
        else:
            return self._cell(_simplified(value, column), column, empty_text)
        if self._is_special(text) or text != text.strip():
            return self._protected(text, column)
        return text

    def _protected(self, text: str, column: str) -> str:
        quote, escape = self._quote or "", self._escape
        if escape:
            return quote + self._to_escape.sub(lambda mark: escape + mark[0], text) + quote
        if quote:
            return quote + text.replace(quote, quote + quote) + quote
        if self._is_special(text):
            raise Unfit(
                "the text has the delimiter or a line break in it. Pass escape=, or leave quote= out.",
                column,
            )
        return text


def _simplified(value: Any, column: str) -> object:
    try:
        simple = jsonable(value)
    except Unfit as unfit:
        unfit.column = column
        raise
    # Through JSON, a subclass of str or float comes back as the base class.
    text = json.dumps(simple, ensure_ascii=False)
    return text if isinstance(simple, dict | list) else json.loads(text)
