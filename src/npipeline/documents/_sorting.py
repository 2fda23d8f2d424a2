"""Compiles and applies sort specifications, such as `{"total": -1, "name": 1}`."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

from npipeline._text import brief
from npipeline.documents._errors import Refusal
from npipeline.documents._scope import CompileScope
from npipeline.documents._values import (
    MISSING,
    NULL_KEY,
    NUMBERS,
    Key,
    Path,
    element_at,
    key,
    or_null,
)


def is_descending(direction: Any, scope: CompileScope) -> bool:
    if type(direction) not in NUMBERS or direction not in (1, -1):
        raise scope.error(f"a direction is 1 (ascending) or -1, not {brief(direction)}.")
    return bool(direction == -1)


class Ordering:
    """A compiled sort specification. It sorts `(keys, value)` pairs, and the sort is stable."""

    def __init__(self, spec: Any, scope: CompileScope) -> None:
        scope.expect(spec, dict, filled=True)
        self.paths = [scope.field_path(name) for name in spec]
        self._descending = [is_descending(spec[name], scope.at(name)) for name in spec]

    def keys(self, document: Any) -> list[Key]:
        """Return the sort keys of `document`. For an array, use the element that sorts first."""
        row: list[Any] = [_descend(document, path) for path in self.paths]
        if _ArrayColumn not in map(type, row):
            return row
        return min(_choices(row), key=functools.cmp_to_key(self._compare))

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


class _ArrayColumn(NamedTuple):
    """Represents a sort path that has reached an array, and so has a key for each element."""

    array: list[Any]
    rest: Path

    def at(self, element: Any) -> Key | _ArrayColumn:
        if not self.rest:
            return key(element)  # An empty array gives missing, which sorts before null.
        return _descend(element, self.rest) if type(element) is dict else NULL_KEY


def _descend(value: Any, path: Path) -> Key | _ArrayColumn:
    for depth, name in enumerate(path):
        if type(value) is dict:
            value = value.get(name, MISSING)
        elif type(value) is not list:
            return NULL_KEY
        elif (element := element_at(value, name)) is MISSING:
            return _ArrayColumn(value, path[depth:])
        elif any(type(item) is dict and name in item for item in value):
            raise Refusal(f"{name} is both a position and a field here. Rename the field.")
        elif depth == len(path) - 1:
            return key(MISSING if element == [] else element)
        else:
            value = element
    return _ArrayColumn(value, ()) if type(value) is list else key(or_null(value))


def _choices(row: list[Any]) -> Iterator[list[Key]]:
    """Yield every candidate list of keys. Paths into one array use the same element of it."""
    arrays = [column.array for column in row if type(column) is _ArrayColumn]
    if not arrays:
        yield row
    elif any(array is not arrays[0] for array in arrays):
        raise Refusal("it cannot sort by two arrays at once. $unwind one of them first.")
    else:
        for element in arrays[0] or [MISSING]:
            yield from _choices([c.at(element) if type(c) is _ArrayColumn else c for c in row])
