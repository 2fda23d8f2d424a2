"""Turns the text of CSV cells into what a row type's fields expect."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from datetime import date, time
from decimal import Decimal
from enum import Enum
from typing import Any, Literal, TypeAlias, get_args, get_origin

from npipeline.connectors._csv.dates import Dates, read_time
from npipeline.connectors._csv.numbers import Numbers
from npipeline.connectors._errors import Unfit
from npipeline.connectors._rows import Field, alternatives, is_row_class

_Parse: TypeAlias = Callable[[int, str], Any]
"""From a column's index and the text of its cell to what pydantic is given."""

_PYDANTIC_DATES = {
    *("AwareDatetime", "NaiveDatetime", "PastDatetime", "FutureDatetime"),
    *("PastDate", "FutureDate"),
}


@dataclass(frozen=True)
class Spelling:
    """The options that say how a file writes its values."""

    decimal: str | None
    day_first: bool | None
    date_format: str | None
    null_values: frozenset[str]


class CellReader:
    """Reads the rows of one file. `fields` has one entry per column: None for one to ignore.

    What the cells show of the file's spelling is added to `learned`, as plain data.
    """

    def __init__(
        self,
        fields: Sequence[Field | None],
        spelling: Spelling,
        delimiter: str,
        learned: dict[str, Any],
    ) -> None:
        self._spelling = spelling
        self._numbers = Numbers(spelling.decimal, delimiter, learned)
        self._dates = Dates(spelling.day_first, spelling.date_format, learned)
        self._number_columns: list[int] = []
        self._date_columns: list[int] = []
        self._plan = []
        for index, field in enumerate(fields):
            if field is not None:
                types, optional = alternatives(field.hint)
                parse = self._parser(types, index)
                self._plan.append((index, field.name, parse, optional, field.required))
        self.settles_dates = bool(self._date_columns) and self._dates.order_is_open

    def survey_numbers(self, rows: Iterable[list[str]]) -> None:
        """Learn the decimal mark from the first rows, so that their order does not matter."""
        for cells in rows:
            for index in self._number_columns:
                self._numbers.survey(cells[index].strip())

    def survey_dates(self, cells: list[str]) -> bool:
        """Learn the order of day and month. Returns whether the row has a date that could show it."""
        texts = [(index, cells[index].strip()) for index in self._date_columns]
        nulls = self._spelling.null_values
        return (
            sum(self._dates.survey(index, text) for index, text in texts if text not in nulls) > 0
        )

    def read(self, cells: list[str], quoted: Sequence[bool]) -> dict[str, Any]:
        """An empty cell that is `quoted`, if that is given, is empty text and not None."""
        values: dict[str, Any] = {}
        nulls = self._spelling.null_values
        for index, name, parse, optional, required in self._plan:
            text = cells[index]
            if parse is None:
                is_none = optional and text in nulls and (text or not quoted or not quoted[index])
                values[name] = None if is_none else text
            elif (text := text.strip()) not in nulls:
                try:
                    values[name] = parse(index, text)
                except Unfit as unfit:
                    raise Unfit(unfit.problem, name) from None
            elif optional:
                values[name] = None
            elif required:
                raise Unfit(
                    "the cell has no value. Fill it in, or give the field a default or allow None.",
                    name,
                )
        return values

    def _parser(self, types: list[Any], column: int) -> _Parse | None:
        """None for text, which stays as it is."""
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
        raise Unfit(
            "the cell is not JSON, which is how it holds a list or an object. Write it "
            'like ["a", "b"], or read it as str.'
        ) from None
