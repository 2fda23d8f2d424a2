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
MAX_NEW_VALUES = 5_000_000  # This is lower, as new values take memory before we count them.
TOO_DEEP = f"a value is nested more than {MAX_DEPTH} levels deep, or contains itself. Flatten it."
_CHARACTERS_PER_VALUE = 32  # These take about as much memory as one number.
# Only repeated doubling makes a value this large out of so few parts.
_DOUBLED_VALUES, _DOUBLED_RATIO = 500_000, 10_000
_FEW_VALUES = 10_000  # Up to this many values are processed without counting them first.
_SIZED = frozenset({str, list, dict})
_HELD = _SIZED | {tuple}  # $top keeps each output in a tuple, with its sort keys
MAX_HELD_VALUES = 20_000_000
_HELD_VALUES_PER_ITEM = 20  # Raising `max_state_items` then also allows larger values.
_LARGE = 100


def require_length(length: int, limit: int = MAX_ARRAY_LENGTH) -> None:
    if length > limit:
        raise Unsupported(
            f"the result would be {length:,} long, and the limit is {limit:,}. Make it smaller."
        )


class _ValueCounter:
    """Counts the values in arrays and objects, at all depths, and refuses more than `limit`.

    A shared part counts once for each reference, but is visited only once. So a value that is small
    in memory, but would be huge as a key or a copy, is refused quickly.
    """

    def __init__(self, limit: int, path: str = "", *, counts_text: bool) -> None:
        self._limit = min(limit, MAX_VALUES)
        self._path = path
        self._counts_text = counts_text
        # The keys are ids, so the values must outlive the counter.
        self._counts: dict[int, int] = {}
        self.seen = 0
        """This counts the values that were visited."""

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
        if total > 4:  # A smaller part is cheaper to count again than to cache.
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


def require_size(value: Any, *, counts_text: bool = False) -> Any:
    """Return `value`. Refuse it if it is too large, or is mostly repeated copies of a few parts."""
    if type(value) is list or type(value) is dict:
        counter = _ValueCounter(MAX_VALUES, "", counts_text=counts_text)
        if counter.count(value) > max(_DOUBLED_VALUES, _DOUBLED_RATIO * counter.seen):
            raise Unsupported(
                "an array or object holds the same few values over and over; for such a one the "
                f"limit is {_DOUBLED_VALUES:,}, at all depths together. Make it smaller."
            )
    return value


def bounded_list(values: Iterable[Any], path: str = "") -> list[Any]:
    """Collect `values` in a list. Stop with an error as soon as they are too large together."""
    counter, kept, total = _ValueCounter(MAX_NEW_VALUES, path, counts_text=True), [], 0
    for value in values:
        kept.append(value)
        cls = type(value)
        if cls is list or cls is dict:
            total += counter.count(value)
        elif cls is str:
            total += len(value) // _CHARACTERS_PER_VALUE
        total = counter.allow(total + 1)
    return kept


class StateBudget:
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

    def release(self, value: Any) -> None:
        self.items -= 1
        pending = [value]
        while pending and self._large:
            part = pending.pop()
            self._values -= self._large.pop(id(part), (None, 0))[1]
            if type(part) is dict or type(part) is list:
                pending += part.values() if type(part) is dict else part

    def _count(self, value: Any, levels: int) -> int:
        """Charge the large parts of `value` to the budget, and return the size of the rest."""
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


def new_allowance(whole: Any) -> list[Any]:
    """Return `[count, whole]`. A traversal may visit `count` values before `check_total_size`."""
    return [_FEW_VALUES if MAX_VALUES > _FEW_VALUES else MAX_VALUES, whole]


def check_total_size(allowance: list[Any]) -> None:
    require_size(allowance[1])
    allowance[0] = math.inf


T = TypeVar("T")

# One pass over an array is fine however long the array is, so each element adds this much time.
_SECONDS_PER_ELEMENT = 5e-6


@dataclass(slots=True)
class Timer:
    """Times the operator at `path`. `depth` counts the time-limited operators running inside it."""

    limit: float
    path: str
    deadline: float
    depth: int = 0

    def seconds(self) -> float:
        """Return the seconds that are left. Raise `Unsupported` if the time is up."""
        left = self.deadline - time.thread_time()
        if left <= 0:
            raise self.refusal()
        return left

    def next_element(self) -> float:
        """Return the seconds that are left, and allow the outermost loop time for one more element."""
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
    """Wrap `function` in a time limit, which it must check by calling `time_left` or `timed`."""

    def call(*arguments: Any) -> T:
        running: Timer | None = getattr(_this_thread, "left", None)
        if running is None:
            _this_thread.left = Timer(seconds, path, time.thread_time() + seconds)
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


def time_left() -> Timer:
    """Return the timer of the `limited` call that is running."""
    left: Timer = _this_thread.left
    return left


def timed(elements: Iterable[T]) -> Iterator[T]:
    """Yield the elements of a loop, and raise `Unsupported` when the time is up."""
    next_element = time_left().next_element
    for element in elements:
        next_element()
        yield element
