"""Compares items as a test expects: arrays and frames by their contents, and NaN as equal to NaN."""

from __future__ import annotations

import dataclasses
import operator
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence, Set
from contextlib import suppress
from itertools import takewhile, zip_longest
from typing import Any, TypeVar

from npipeline._text import brief
from npipeline.extend import fingerprint
from pytest_npipeline._support.objects import has_no_equality

_T = TypeVar("_T")

_NOTHING = object()
_DEEPEST = 20
_CONTEXT = 15


def same(first: Any, second: Any) -> bool:
    """Return whether two values are equal, also where `==` gives no plain answer, and for NaN."""
    if first is second:
        return True
    # Comparing arrays gives no single truth value, and comparing frames with other labels raises.
    with suppress(Exception):
        answer = first == second
        if getattr(answer, "shape", ()) == () and answer:
            return True
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return first.keys() == second.keys() and all(same(first[k], second[k]) for k in first)
    if isinstance(first, float) and isinstance(second, float):
        return first != first and second != second
    if type(first) is not type(second):
        return False
    if isinstance(first, list | tuple | deque):
        return len(first) == len(second) and all(map(same, first, second))
    return _same_contents(first, second)


def _same_contents(first: Any, second: Any) -> bool:
    """Compare two objects of one type by their contents, after `==` has not said that they are equal."""
    cls = type(first)
    if hasattr(cls, "equals"):  # pandas, polars and pyarrow have this.
        return bool(first.equals(second)) or (
            hasattr(cls, "to_pylist") and same(first.to_pylist(), second.to_pylist())
        )
    if hasattr(cls, "tolist") and hasattr(cls, "shape"):
        # numpy and the libraries that imitate it have these.
        return bool(first.shape == second.shape) and same(first.tolist(), second.tolist())
    if hasattr(cls, "is_nan"):  # Decimal has this.
        return bool(first.is_nan() and second.is_nan())
    if has_no_equality(cls):
        return False
    if dataclasses.is_dataclass(cls):
        names = [field.name for field in dataclasses.fields(cls) if field.compare]
    else:
        names = [each.name for each in getattr(cls, "__attrs_attrs__", ()) if each.eq]
    if names:
        return all(same(getattr(first, name), getattr(second, name)) for name in names)
    attributes = getattr(first, "__dict__", None)
    is_container = isinstance(first, set | frozenset | str | bytes | int)
    return bool(attributes) and not is_container and same(attributes, vars(second))


class Bag:
    """A multiset that can hold unhashable items, and compares them with `same`."""

    def __init__(
        self, items: Iterable[Any] = (), is_same: Callable[[Any, Any], bool] = same
    ) -> None:
        self._is_same = is_same
        self._items: dict[int, Any] = {}
        self._places: dict[Hashable, deque[int]] = defaultdict(deque)
        self._added = 0
        for item in items:
            self.add(item)

    def add(self, item: Any) -> None:
        self._items[self._added] = item
        self._places[fingerprint(item, {})].append(self._added)
        self._added += 1

    def take(self, item: Any) -> bool:
        """Remove one item that equals this one. Return False if there is none."""
        # The fingerprint only finds likely matches first: 1 equals 1.0, and anything equals `mock.ANY`.
        likely = self._places.get(fingerprint(item, {}), deque())
        while likely and likely[0] not in self._items:
            likely.popleft()
        for places in (likely, self._items):
            for place in places:
                if place in self._items and self._is_same(item, self._items[place]):
                    del self._items[place]
                    return True
        return False

    def __contains__(self, item: Any) -> bool:
        if found := self.take(item):
            self.add(item)
        return found

    def rest(self) -> list[Any]:
        return list(self._items.values())


def in_order_of(expected: list[Any], actual: list[Any]) -> list[Any]:
    """Return `actual` sorted like `expected`, with the items that match nothing at the end."""
    bag = Bag(actual)
    return [item for item in expected if bag.take(item)] + bag.rest()


def missing_and_extra(
    expected: Iterable[Any], actual: Iterable[Any], is_same: Callable[[Any, Any], bool] = same
) -> tuple[list[Any], list[Any]]:
    """Return what only `expected` has, and what only `actual` has. Repeats count, but order does not."""
    bag = Bag(actual, is_same)
    return [item for item in expected if not bag.take(item)], bag.rest()


def without_repeats(
    entries: Sequence[_T],
    expected: Iterable[Any],
    value_of: Callable[[_T], Any] = lambda each: each,
) -> list[_T]:
    """Return the first entries with each value: as many as `baseline` has of it, and at least one."""
    allowed, seen, kept = Bag(expected), Bag(), []
    for entry in entries:
        value = value_of(entry)
        if allowed.take(value) or value not in seen:
            seen.add(value)
            kept.append(entry)
    return kept


def describe_difference(
    expected: list[Any], actual: list[Any], is_same: Callable[[Any, Any], bool] = same
) -> str:
    """Say what is missing, doubled or changed in `actual` or, if nothing is, what is out of order."""
    missing, extra = missing_and_extra(expected, actual, is_same)
    known = Bag(expected, is_same)
    doubled = [item for item in extra if item in known]
    new = [item for item in extra if item not in known]
    if missing and new:
        return _instead(new[0], missing[0])
    found = {"is missing": missing, "is doubled": doubled, "should not be there": new}
    parts = [
        f"{brief(items[0])} {verdict}" + (f" (and {len(items) - 1} more)" if items[1:] else "")
        for verdict, items in found.items()
        if items
    ]
    if parts:
        return " and ".join(parts)
    got, wanted = next(each for each in zip(actual, expected, strict=True) if not is_same(*each))
    return f"the order differs: {_instead(got, wanted)}"


def _instead(got: Any, wanted: Any) -> str:
    text = f"there is {brief(got)} instead of {brief(wanted)}"
    place = place_of_difference(got, wanted) if "..." in text else None
    return text if place is None else f"{text} (they differ {place})"


def place_of_difference(left: Any, right: Any) -> str | None:
    """Say where two containers or texts first differ, as in "at [7]['id']: 3 != 4", if we can tell."""
    path = ""
    for _ in range(_DEEPEST):
        if (step := _differing_members(left, right)) is None:
            break
        path, left, right = path + step[0], step[1], step[2]
    if isinstance(left, str | bytes) and type(left) is type(right):
        same_start = sum(1 for _ in takewhile(bool, map(operator.eq, left, right)))
        if start := max(same_start - _CONTEXT, 0):
            path += f"[{start}:]"
        left, right = (each[start : same_start + 2 * _CONTEXT] for each in (left, right))
    elif isinstance(left, Set) and isinstance(right, Set):
        return f"in {path}{' ' * bool(path)}what only one has: {brief(left - right)} != {brief(right - left)}"
    shown = ["nothing" if each is _NOTHING else brief(each) for each in (left, right)]
    return (
        f"at {path or 'the start'}: {shown[0]} != {shown[1]}"
        if path or isinstance(left, str | bytes)
        else None
    )


def _differing_members(left: Any, right: Any) -> tuple[str, Any, Any] | None:
    """Return the first index, key or field at which two containers differ, with both members."""
    pairs: Iterable[tuple[Any, Any, Any]]
    if isinstance(left, Mapping) and isinstance(right, Mapping):
        pairs = ((k, left.get(k, _NOTHING), right.get(k, _NOTHING)) for k in {**left, **right})
    elif isinstance(left, list | tuple | deque) and isinstance(right, list | tuple | deque):
        pairs = ((n, *pair) for n, pair in enumerate(zip_longest(left, right, fillvalue=_NOTHING)))
    elif dataclasses.is_dataclass(left) and type(left) is type(right):
        fields = (field.name for field in dataclasses.fields(left) if field.compare)
        members = ((f".{name}", getattr(left, name), getattr(right, name)) for name in fields)
        return next((each for each in members if not same(*each[1:])), None)
    else:
        return None
    return next(((f"[{brief(key)}]", a, b) for key, a, b in pairs if not same(a, b)), None)
