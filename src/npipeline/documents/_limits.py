"""Limits the depth and size of values, and the processor time spent on one document.

Sizes are checked before a value can fill memory. The time limit applies to loops and regular
expressions: the outermost one starts a timer, and those inside it share the time that is left. The
timer reads the thread's processor time, so a busy machine or a test's virtual time does not affect
it.
"""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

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
_HELD = _SIZED | {tuple}  # $top keeps each output in a tuple, with its sort keys
MAX_HELD_VALUES = 20_000_000
_HELD_VALUES_PER_ITEM = 20  # so that raising `max_state_items` also makes room for large values
_LARGE = 100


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


class Room:
    """Counts what a stage holds, and refuses more than `max_items`, or too much in large values.

    A value is large if it holds more than 100 others. One that several documents share, as after
    `$unwind` or `$lookup`, takes memory once, and so it counts once.
    """

    def __init__(self, max_items: int) -> None:
        self._max_items = max_items
        self._max_values = max(MAX_HELD_VALUES, _HELD_VALUES_PER_ITEM * max_items)
        self._large: dict[int, tuple[Any, int]] = {}  # holding the value keeps its `id` unique
        self._values = 0
        self.items = 0

    def take(self, value: Any, items: int = 1) -> None:
        self.items += items
        if self.items > self._max_items:
            raise Refusal(
                f"it would hold more than {self._max_items:,} documents and values. Narrow its "
                "input with $match or $limit, or raise max_state_items=."
            )
        if type(value) in _HELD:
            self._count(value, 2 * MAX_DEPTH)

    def give_back(self, value: Any) -> None:
        self.items -= 1
        pending = [value]
        while pending and self._large:
            part = pending.pop()
            self._values -= self._large.pop(id(part), (None, 0))[1]
            if type(part) is dict or type(part) is list:
                pending += part.values() if type(part) is dict else part

    def _count(self, value: Any, levels: int) -> int:
        """Counts the large parts of `value`, and returns the size of the rest."""
        if id(value) in self._large:
            return 0
        if not levels:
            raise Refusal(TOO_DEEP)
        size = len(value)
        if type(value) is str:
            size //= _CHARACTERS_PER_VALUE
        else:
            parts = value.values() if type(value) is dict else value
            for part in parts if size < 16 or not _HELD.isdisjoint(map(type, parts)) else ():
                cls = type(part)
                if cls in _HELD and (cls is not str or len(part) >= _CHARACTERS_PER_VALUE):
                    size += self._count(part, levels - 1)
        if size <= _LARGE:
            return size
        self._large[id(value)] = (value, size)
        self._values += size
        if self._values > self._max_values:
            raise Refusal(
                "it would hold too many values in large arrays, objects and strings; the limit is "
                f"{self._max_values:,}. Drop the large fields with $project or $unset first, or "
                "raise max_state_items=."
            )
        return 0


def room_for(whole: Any) -> list[Any]:
    """For a walk through `whole`: how many values it may pass before `count_whole` is due."""
    return [_FEW_VALUES if MAX_VALUES > _FEW_VALUES else MAX_VALUES, whole]


def count_whole(room: list[Any]) -> None:
    require_size(room[1])
    room[0] = math.inf


T = TypeVar("T")

# One pass over an array is no blow-up, however long the array, so each element adds this much.
_SECONDS_PER_ELEMENT = 5e-6


@dataclass(slots=True)
class TimeLeft:
    """The clock of the operator at `path`. `depth` counts the limited operators running inside it."""

    limit: float
    path: str
    deadline: float
    depth: int = 0

    def seconds(self) -> float:
        """What is left, above zero. Raises the refusal if nothing is."""
        left = self.deadline - time.thread_time()
        if left <= 0:
            raise self.refusal()
        return left

    def next_element(self) -> float:
        """`seconds`, for a loop that has come to a further element."""
        left = self.seconds()
        if not self.depth and left < self.limit:
            self.deadline += _SECONDS_PER_ELEMENT
        return left

    def refusal(self) -> Unsupported:
        return Unsupported(
            f"it takes too long on one document; the limit is {self.limit:g} s. Give it less to "
            "do, as by $unwind or a simpler pattern, or raise time_limit=.",
            self.path,
        )


_this_thread = threading.local()


def limited(function: Callable[..., T], seconds: float, path: str) -> Callable[..., T]:
    """`function`, during whose calls `time_left` and `timed` can be used."""

    def call(*arguments: Any) -> T:
        running: TimeLeft | None = getattr(_this_thread, "left", None)
        if running is None:
            _this_thread.left = TimeLeft(seconds, path, time.thread_time() + seconds)
        else:
            running.depth += 1
        try:
            return function(*arguments)
        finally:
            if running is None:
                _this_thread.left = None
            else:
                running.depth -= 1

    return call


def time_left() -> TimeLeft:
    """The clock of the `limited` call that is running."""
    left: TimeLeft = _this_thread.left
    return left


def timed(elements: Iterable[T]) -> Iterator[T]:
    """The elements of a loop, until the time is up."""
    next_element = time_left().next_element
    for element in elements:
        next_element()
        yield element
