"""The limits on how deep and how large a value may be, checked before it can fill memory."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from npipeline.documents._errors import Refusal, Unsupported

MAX_DEPTH = 100
MAX_ARRAY_LENGTH = 1_000_000
MAX_STRING_LENGTH = 16 * 1024 * 1024
MAX_VALUES = 10_000_000
MAX_NEW_VALUES = 5_000_000  # lower, since these all take memory before they can be counted
TOO_DEEP = f"a value is nested more than {MAX_DEPTH} levels deep, or contains itself. Flatten it."
_CHARACTERS_PER_VALUE = 32  # about the memory of one number
# Only repeated doubling makes a value this large out of so few parts.
_DOUBLED_VALUES, _DOUBLED_RATIO = 500_000, 10_000
_FEW_VALUES = 10_000  # so many are quicker to work through than to count first
_SIZED = frozenset({str, list, dict})


def require_length(length: int, limit: int = MAX_ARRAY_LENGTH) -> None:
    if length > limit:
        raise Unsupported(
            f"the result would be {length:,} long, and the limit is {limit:,}. Make it smaller."
        )


class _Scale:
    """Counts the values in arrays and objects, at all depths, and refuses more than `limit`.

    A part that is held many times counts each time, but is looked into once. So a value that is
    small in memory, and would be vast as a key or a copy, is refused at once.
    """

    def __init__(self, limit: int, path: str = "", *, counts_text: bool) -> None:
        self._limit = min(limit, MAX_VALUES)
        self._path = path
        self._counts_text = counts_text
        self._counts: dict[int, int] = {}  # by `id`, so what is counted must outlive the scale
        self.seen = 0
        """How many values it has looked at."""

    def count(self, value: list[Any] | dict[str, Any], levels: int = 2 * MAX_DEPTH) -> int:
        if not levels:  # `release` applies the exact limit; this one keeps the stack short
            raise Refusal(TOO_DEEP, self._path)
        if (total := self._counts.get(id(value))) is not None:
            return total
        items, total = value.values() if isinstance(value, dict) else value, len(value)
        self.seen += total
        if total < 16 or not _SIZED.isdisjoint(map(type, items)):
            for item in items:
                cls = type(item)
                if cls is list or cls is dict:
                    total = self.allow(total + self.count(item, levels - 1))
                elif cls is str and self._counts_text:
                    total += len(item) // _CHARACTERS_PER_VALUE
        if total > 4:  # to remember a smaller one costs more than to count it again
            self._counts[id(value)] = self.allow(total)
        return total

    def allow(self, total: int) -> int:
        if total > self._limit:
            raise Unsupported(
                f"an array or object holds too many values; the limit is {self._limit:,}, at all "
                "depths together. Make it smaller.",
                self._path,
            )
        return total


def require_size(value: Any, path: str = "", *, counts_text: bool = False) -> Any:
    """`value`, unless it holds more than `MAX_VALUES` values, or is little but copies of itself."""
    if type(value) is list or type(value) is dict:
        scale = _Scale(MAX_VALUES, path, counts_text=counts_text)
        if scale.count(value) > max(_DOUBLED_VALUES, _DOUBLED_RATIO * scale.seen):
            raise Unsupported(
                "an array or object holds the same few values over and over; for such a one the "
                f"limit is {_DOUBLED_VALUES:,}, at all depths together. Make it smaller.",
                path,
            )
    return value


def bounded_list(values: Iterable[Any], path: str = "") -> list[Any]:
    """Refuses as soon as `values` are too large together, before the rest of them are made."""
    scale, kept, total = _Scale(MAX_NEW_VALUES, path, counts_text=True), [], 0
    for value in values:
        kept.append(value)
        cls = type(value)
        if cls is list or cls is dict:
            total += scale.count(value)
        elif cls is str:
            total += len(value) // _CHARACTERS_PER_VALUE
        total = scale.allow(total + 1)
    return kept


def room_for(whole: Any) -> list[Any]:
    """For a walk through `whole`: how many values it may pass before `count_whole` is due."""
    return [_FEW_VALUES if MAX_VALUES > _FEW_VALUES else MAX_VALUES, whole]


def count_whole(room: list[Any]) -> None:
    require_size(room[1])
    room[0] = math.inf
