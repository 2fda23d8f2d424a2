"""Defines the accumulators of `$group` and `$bucket`. Some also serve as operators over an array."""

from __future__ import annotations

import copy
import functools
import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from typing import Any, ClassVar, TypeAlias

from npipeline.documents._errors import Refusal
from npipeline.documents._scope import CompileScope, constant
from npipeline.documents._sorting import Ordering
from npipeline.documents._values import (
    LONG_LIMIT,
    MISSING,
    NUMBERS,
    Document,
    Expression,
    Key,
    Long,
    Variables,
    is_nullish,
    key,
    or_null,
    require,
    require_whole,
    widen,
)


class Accumulator(ABC):
    """Computes one output field of one group."""

    __slots__ = ()
    _saved: ClassVar[tuple[str, ...]]
    """These are the attributes that `add` changes. Checkpoints depend on their order."""

    @abstractmethod
    def add(self, value: Any) -> int | None:
        """Add a value, and return how many more values the accumulator now holds, if any."""

    @abstractmethod
    def result(self) -> Any: ...

    def snapshot(self) -> list[Any]:
        return [copy.copy(getattr(self, name)) for name in self._saved]

    def restore(self, state: list[Any]) -> None:
        for name, value in zip(self._saved, state, strict=True):
            setattr(self, name, copy.copy(value))


Start: TypeAlias = Callable[[Any, Variables], Accumulator]
"""A function of this type makes the accumulator of a new group from the group's `_id`."""


class Sum(Accumulator):
    """Adds integers exactly. From the first float on, it compensates for rounding as MongoDB does."""

    __slots__ = ("count", "error", "plain", "total", "widest")
    _saved = ("count", "error", "plain", "total")

    def __init__(self) -> None:
        self.count = 0
        self.total: Any = 0
        self.plain = self.error = 0.0
        self.widest: type = int

    def add(self, value: Any) -> None:
        cls = type(value)
        if cls is not self.widest:
            if cls not in NUMBERS:
                return
            if cls is float:
                whole, self.total, self.widest = self.total, float(self.total), float
                self.error = float(whole - int(self.total))
            elif self.widest is int:
                self.widest = Long
        self.count += 1
        if self.widest is not float:
            self.total += value
            return
        self.plain += value  # infinities would turn the error terms into NaN
        error, before = self.error, self.total
        term = value + error
        self.total = after = before + term
        added = after - before
        self.error = (error - (term - value)) + ((before - (after - added)) + (term - added))

    def result(self) -> Any:
        if self.widest is not float:
            return widen(self.total, self.widest())
        return self.plain if math.isnan(self.total) else self.total

    def snapshot(self) -> list[Any]:
        return [self.widest(), *super().snapshot()]  # A zero records the widest type.

    def restore(self, state: list[Any]) -> None:
        self.widest = type(state[0])
        super().restore(state[1:])


class Average(Sum):
    __slots__ = ()

    def result(self) -> float | None:
        return float(super().result()) / self.count if self.count else None


class Deviation(Accumulator):
    __slots__ = ("count", "mean", "sample", "squares")
    _saved = ("count", "mean", "squares")

    def __init__(self, *, sample: bool) -> None:
        self.sample = sample
        self.count = 0
        self.mean = self.squares = 0.0

    def add(self, value: Any) -> None:
        if type(value) in NUMBERS:
            self.count += 1
            delta = value - self.mean
            self.mean += delta / self.count
            self.squares += delta * (value - self.mean)

    def result(self) -> float | None:
        degrees = self.count - self.sample
        if degrees <= 0:
            return None
        return math.sqrt(self.squares / degrees) if self.squares >= 0 else math.nan


class Extreme(Accumulator):
    __slots__ = ("best", "greatest", "value")
    _saved = ("best", "value")

    def __init__(self, *, greatest: bool) -> None:
        self.greatest = greatest
        self.best: Key | None = None
        self.value: Any = None

    def add(self, value: Any) -> None:
        if not is_nullish(value):
            own, best = key(value), self.best
            if best is None or (own > best if self.greatest else own < best):
                self.best, self.value = own, value

    def result(self) -> Any:
        return self.value


class Last(Accumulator):
    __slots__ = ("value",)
    _saved = ("value",)

    def __init__(self) -> None:
        self.value = MISSING

    def add(self, value: Any) -> None:
        self.value = or_null(value)

    def result(self) -> Any:
        return self.value


class First(Last):
    __slots__ = ()

    def add(self, value: Any) -> None:
        if self.value is MISSING:
            super().add(value)


class Push(Accumulator):
    __slots__ = ("values",)
    _saved = ("values",)

    def __init__(self) -> None:
        self.values: list[Any] = []

    def add(self, value: Any) -> int:
        if value is MISSING:
            return 0
        self.values.append(value)
        return 1

    def result(self) -> list[Any]:
        return self.values


class AddToSet(Accumulator):
    __slots__ = ("values",)
    _saved = ("values",)

    def __init__(self) -> None:
        self.values: dict[Key, Any] = {}

    def add(self, value: Any) -> int:
        before = len(self.values)
        if value is not MISSING:
            self.values.setdefault(key(value), value)
        return len(self.values) - before

    def result(self) -> list[Any]:
        return list(self.values.values())


class MergeObjects(Accumulator):
    __slots__ = ("merged",)
    _saved = ("merged",)

    def __init__(self) -> None:
        self.merged: Document = {}

    def add(self, value: Any) -> int:
        before = len(self.merged)
        if not is_nullish(value):
            self.merged.update(require(value, dict, "each value to merge"))
        return len(self.merged) - before

    def result(self) -> Document:
        return self.merged


class EndN(Accumulator):
    __slots__ = ("last", "values")
    _saved = ("values",)

    def __init__(self, n: int, *, last: bool) -> None:
        self.values: deque[Any] = deque(maxlen=n)
        self.last = last

    def add(self, value: Any) -> int:
        has_room = len(self.values) != self.values.maxlen
        if has_room or self.last:
            self.values.append(or_null(value))
        return has_room

    def result(self) -> list[Any]:
        return list(self.values)


class Ranked(Accumulator):
    """Keeps the top or bottom `n` of `(sort keys, output)` pairs. With no `n`, it gives one output."""

    __slots__ = ("bottom", "is_full", "n", "ordering", "rows")
    _saved = ("rows",)

    def __init__(self, ordering: Ordering, n: int | None, *, bottom: bool) -> None:
        self.ordering, self.n, self.bottom = ordering, n, bottom
        self.rows: list[tuple[list[Key], Any]] = []
        self.is_full = False

    def add(self, value: Any) -> int:
        self.rows.append(value)
        if len(self.rows) > 2 * (self.n or 1):
            self._trim()
            self.is_full = True  # from now on, new rows take the place of dropped ones
        return not self.is_full

    def result(self) -> Any:
        self._trim()
        outputs = [output for _, output in self.rows]
        return outputs if self.n else outputs[0]

    def _trim(self) -> None:
        self.ordering.sort(self.rows)
        n = self.n or 1
        self.rows = self.rows[-n:] if self.bottom else self.rows[:n]


SUMMARIES: dict[str, Callable[[], Accumulator]] = {
    "$sum": Sum,
    "$avg": Average,
    "$min": functools.partial(Extreme, greatest=False),
    "$max": functools.partial(Extreme, greatest=True),
    "$stdDevPop": functools.partial(Deviation, sample=False),
    "$stdDevSamp": functools.partial(Deviation, sample=True),
    "$mergeObjects": MergeObjects,
}
_UNARY = {**SUMMARIES, "$first": First, "$last": Last, "$push": Push, "$addToSet": AddToSet}
ACCUMULATORS = (*_UNARY, "$count", "$firstN", "$lastN", "$top", "$topN", "$bottom", "$bottomN")


def compile_accumulator(spec: Any, scope: CompileScope) -> tuple[Start, Expression]:
    """Return a function that creates the accumulator, and the expression whose values it adds."""
    name, argument = scope.only_entry(spec, 'an accumulator, such as {"$sum": 1},')
    if name not in ACCUMULATORS:
        raise scope.unknown("accumulator", name, ACCUMULATORS)
    scope = scope.at(name)
    if name == "$count":
        if argument != {}:
            raise scope.error('it takes no argument. Write {"$count": {}}.')
        return lambda group, variables: Sum(), constant(1)
    if name in _UNARY:
        if type(argument) is list:
            raise scope.error("an accumulator takes one expression. Remove the array around it.")
        make = _UNARY[name]
        return lambda group, variables: make(), scope.expression(argument)
    if name in ("$firstN", "$lastN"):
        size = _size(scope.options(argument, ["n", "input"])["n"], scope.at("n"))
        return (
            lambda group, variables: EndN(size(group, variables), last=name == "$lastN"),
            scope.at("input").expression(argument["input"]),
        )
    return _ranked(argument, scope, many=name.endswith("N"), bottom=name.startswith("$bottom"))


def accumulator_layout(spec: Document) -> str:
    """Return what an accumulator's saved state depends on: its name, and any `sortBy`."""
    [(name, argument)] = spec.items()
    return f"{name} by {argument['sortBy']}" if name.startswith(("$top", "$bottom")) else name


def _ranked(
    spec: Any, scope: CompileScope, *, many: bool, bottom: bool
) -> tuple[Start, Expression]:
    scope.options(spec, ["sortBy", "output", "n"] if many else ["sortBy", "output"])
    ordering = Ordering(spec["sortBy"], scope.at("sortBy"))
    output = scope.at("output").expression(spec["output"])
    size = _size(spec["n"], scope.at("n")) if many else constant(None)
    return (
        lambda group, variables: Ranked(ordering, size(group, variables), bottom=bottom),
        lambda document, variables: (ordering.keys(document), or_null(output(document, variables))),
    )


def _size(spec: Any, scope: CompileScope) -> Expression:
    """Compile the option `n`, which may depend on the fields of the group's `_id`."""
    expression = scope.expression(spec)
    if type(spec) not in (str, dict):
        with scope.checking():
            require_whole(spec, "n", 1, LONG_LIMIT)

    def size(group: Any, variables: Variables) -> int:
        n = expression(group if type(group) is dict else {}, variables)
        try:
            return require_whole(n, "n", 1, LONG_LIMIT)
        except Refusal as refusal:
            raise Refusal(f"{refusal.reason} It sees only the group's _id.", scope.path) from None

    return size
