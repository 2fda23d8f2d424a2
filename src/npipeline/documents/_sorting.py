"""Sort specifications, such as `{"total": -1, "name": 1}`."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

from npipeline.documents._errors import Refusal, brief
from npipeline.documents._paths import Path, element_at
from npipeline.documents._scope import Scope
from npipeline.documents._values import MISSING, MISSING_KEY, NULL_KEY, NUMBERS, Key, key, or_null


def is_descending(direction: Any, scope: Scope) -> bool:
    if type(direction) not in NUMBERS or direction not in (1, -1):
        raise scope.error(f"a direction is 1 (ascending) or -1, not {brief(direction)}.")
    return bool(direction == -1)


class Ordering:
    """Rows are `(keys, value)`. Rows with equal keys keep their order."""

    def __init__(self, spec: Any, scope: Scope) -> None:
        scope.expect(spec, dict, filled=True)
        self.paths = [scope.field_path(name) for name in spec]
        self._descending = [is_descending(spec[name], scope.at(name)) for name in spec]

    def keys(self, document: Any) -> list[Key]:
        """An array stands for its element that sorts first."""
        keys = []
        for path in self.paths:
            value, rest = _descend(document, path)
            if type(value) is list or rest:
                choices = _choices([(document, path) for path in self.paths])
                return min(choices, key=functools.cmp_to_key(self._compare))
            keys.append(key(or_null(value)))
        return keys

    def sort(self, rows: list[tuple[list[Key], Any]]) -> None:
        for index in reversed(range(len(self.paths))):
            rows.sort(key=functools.partial(_column, index), reverse=self._descending[index])

    def _compare(self, first: list[Key], second: list[Key]) -> int:
        for a, b, descending in zip(first, second, self._descending, strict=True):
            if a != b:
                return -1 if (a < b) != descending else 1
        return 0


def _column(index: int, row: tuple[list[Key], Any]) -> Key:
    return row[0][index]


def _descend(value: Any, path: Path) -> tuple[Any, Path]:
    """Down to the end of the path, or to an array that it passes through, and what is left."""
    for depth, name in enumerate(path):
        if type(value) is dict:
            value = value.get(name, MISSING)
        elif type(value) is not list:
            return MISSING, ()
        elif (element := element_at(value, name)) is not MISSING:
            value = element
        else:
            return value, path[depth:]
    return value, ()


def _choices(columns: list[Key | tuple[Any, Path]]) -> Iterator[list[Key]]:
    """Every row of keys. Paths into the same array take their values from the same element."""
    row: list[Any] = []
    open_paths: dict[int, Path] = {}
    array = None
    for index, column in enumerate(columns):
        if type(column[0]) is int:  # a key already
            row.append(column)
            continue
        value, rest = _descend(*column)
        if type(value) is list:
            if array is not None and value is not array:
                raise Refusal("it cannot sort by two arrays at once. $unwind one of them first.")
            array, open_paths[index] = value, rest
        row.append(None if type(value) is list else key(or_null(value)))
    if not array:
        for index, rest in open_paths.items():
            row[index] = NULL_KEY if rest else MISSING_KEY
        yield row
        return
    for element in array:
        for index, rest in open_paths.items():
            if not rest:
                row[index] = key(element)
            else:
                row[index] = (element, rest) if type(element) is dict else NULL_KEY
        yield from _choices(row)
