"""Defines the stages that read all their input before they emit anything, such as `$sort` and `$group`."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from npipeline.documents._accumulators import Accumulator, accumulator_layout, compile_accumulator
from npipeline.documents._errors import Refusal
from npipeline.documents._limits import StateBudget
from npipeline.documents._plan import Plan, StageState, StatefulStage
from npipeline.documents._scope import CompileScope, is_operator
from npipeline.documents._sorting import Ordering
from npipeline.documents._values import (
    MISSING,
    Document,
    Expression,
    Key,
    Variables,
    key,
    or_null,
    widen,
)

_COUNT = {"count": {"$sum": 1}}


class _Sort(StageState):
    def __init__(self, ordering: Ordering, limit: int) -> None:
        self._ordering = ordering
        self._budget = StateBudget(limit)
        self._rows: list[tuple[list[Key], Any]] = []

    def add(self, document: Document) -> bool:
        self._budget.take(document)
        self._rows.append((self._ordering.keys(document), document))
        return False

    def finish(self) -> Iterable[Document]:
        self._ordering.sort(self._rows)
        return (document for _, document in self._rows)

    def snapshot(self) -> Any:
        return [document for _, document in self._rows]

    def restore(self, state: Any) -> None:
        for document in state:
            self.add(document)


def compile_sort(spec: Any, scope: CompileScope) -> Plan:
    ordering, limit = Ordering(spec, scope), scope.compilation.max_state_items
    return [
        StatefulStage(
            "$sort", scope.path, lambda _: _Sort(ordering, limit), blocks=True, layout=str(spec)
        )
    ]


class _Count(StageState):
    def __init__(self, name: str) -> None:
        self._name = name
        self._count = 0

    def add(self, document: Document) -> bool:
        self._count += 1
        return False

    def finish(self) -> Iterable[Document]:
        return [{self._name: widen(self._count)}] if self._count else []

    def snapshot(self) -> Any:
        return self._count

    def restore(self, state: Any) -> None:
        self._count = state


def compile_count(spec: Any, scope: CompileScope) -> Plan:
    name = scope.field_name(spec)
    if name == "_id":
        raise scope.error("the count cannot be named _id. Use another name.")
    return [StatefulStage("$count", scope.path, lambda variables: _Count(name), blocks=True)]


def _grouping(
    name: str, group_id: Expression, outputs: Document, scope: CompileScope
) -> StatefulStage:
    fields = {
        scope.field_name(field): compile_accumulator(spec, scope.at(field))
        for field, spec in outputs.items()
    }

    class Groups(StageState):
        def __init__(self, variables: Variables) -> None:
            self._variables = variables
            self._budget = StateBudget(scope.compilation.max_state_items)
            self._feeds: dict[Any, list[tuple[Callable[[Any], int | None], Expression]]] = {}
            self._groups: list[tuple[Any, list[Accumulator]]] = []

        def add(self, document: Document) -> bool:
            variables = self._variables
            value = group_id(document, variables)
            own = value if type(value) is str else key(or_null(value))
            feeds = self._feeds.get(own)
            is_new = feeds is None
            if feeds is None:
                feeds = self._feeds[own] = self._open(or_null(value))
            for add, argument in feeds:
                # An accumulator such as $last keeps one value, so we charge the budget only for its
                # first.
                if (grown := add(given := argument(document, variables))) or is_new:
                    self._budget.take(given, grown or 0)
            return False

        def _open(self, value: Any) -> list[tuple[Callable[[Any], int | None], Expression]]:
            self._budget.take(value)
            started = [(start(value, self._variables), feed) for start, feed in fields.values()]
            self._groups.append((value, [accumulator for accumulator, _ in started]))
            return [(accumulator.add, feed) for accumulator, feed in started]

        def finish(self) -> Iterator[Document]:
            for value, accumulators in self._groups:
                results = (accumulator.result() for accumulator in accumulators)
                yield {"_id": value, **dict(zip(fields, results, strict=True))}

        def snapshot(self) -> Any:
            groups = [[value, [each.snapshot() for each in own]] for value, own in self._groups]
            return {"held": self._budget.items, "groups": groups}

        def restore(self, state: Any) -> None:
            for value, saved in state["groups"]:
                self._feeds[value if type(value) is str else key(value)] = self._open(value)
                for accumulator, own in zip(self._groups[-1][1], saved, strict=True):
                    accumulator.restore(own)
                    self._budget.take(own, 0)
            self._budget.take(None, state["held"] - self._budget.items)

    layout = ", ".join(f"{field}: {accumulator_layout(spec)}" for field, spec in outputs.items())
    return StatefulStage(name, scope.path, Groups, blocks=True, layout=layout)


def compile_group(spec: Any, scope: CompileScope) -> Plan:
    outputs = dict(scope.expect(spec, dict))
    if "_id" not in outputs:
        raise scope.error("'_id' is required. For one group of all documents, make it null.")
    return [_grouping("$group", _group_id(outputs.pop("_id"), scope.at("_id")), outputs, scope)]


def _group_id(spec: Any, scope: CompileScope) -> Expression:
    expression = scope.expression(spec)
    if type(spec) is not dict or is_operator(spec):
        return expression
    if any(isinstance(value, int | float) for value in spec.values()):
        raise scope.error('a field here needs an expression. Write {"a": "$a"}.')
    if len(spec) != 1:
        return expression
    # MongoDB groups a missing field with null only if it is the one field of the `_id`.
    return lambda document, variables: expression(document, variables) or dict.fromkeys(spec)


def _computed_key(spec: Any, scope: CompileScope) -> Expression:
    if not is_operator(spec) and not (type(spec) is str and spec.startswith("$")):
        raise scope.error('this must be a path or an operator. Write a field as "$name".')
    return scope.expression(spec)


def compile_sort_by_count(spec: Any, scope: CompileScope) -> Plan:
    grouping = _grouping("$sortByCount", _computed_key(spec, scope), _COUNT, scope)
    return [grouping, *compile_sort({"count": -1}, scope)]


def compile_bucket(spec: Any, scope: CompileScope) -> Plan:
    scope.options(spec, ["groupBy", "boundaries"], ["default", "output"])
    value_of = _computed_key(spec["groupBy"], scope.at("groupBy"))
    place = scope.at("boundaries")
    boundaries = [_constant(item, place) for item in place.expect(spec["boundaries"], list)]
    edges = list(map(key, boundaries))
    if len(edges) < 2 or any(a[0] != b[0] or a >= b for a, b in itertools.pairwise(edges)):
        raise place.error("this must be two or more values of one type, in ascending order.")
    default = _constant(spec["default"], scope.at("default")) if "default" in spec else MISSING
    if edges[0] <= key(default) < edges[-1]:
        raise scope.at("default").error("this lies within the boundaries. Choose one outside.")

    def bucket(document: Document, variables: Variables) -> Any:
        index = bisect.bisect_right(edges, key(value_of(document, variables)))
        if 0 < index < len(edges):
            return boundaries[index - 1]
        if default is MISSING:
            raise Refusal("the value of groupBy is in no bucket. Add a default.")
        return default

    place = scope.at("output")
    outputs = place.expect(spec.get("output", _COUNT), dict)
    if "_id" in outputs:
        raise place.error("_id is the bucket's boundary. Use another name.")
    return [
        _grouping("$bucket", bucket, outputs, place if "output" in spec else scope),
        *compile_sort({"_id": 1}, scope),
    ]


def _constant(spec: Any, scope: CompileScope) -> Any:
    reads = scope.compilation.field_reads
    expression = replace(scope, variables=frozenset()).expression(spec)
    if scope.compilation.field_reads != reads:
        raise scope.error("this must be a constant. Put a string with $ in $literal.")
    with scope.checking():
        return expression({}, {})
