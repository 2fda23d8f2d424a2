"""Compiles the query language of `$match`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeAlias

from npipeline._text import brief
from npipeline.documents._limits import time_left
from npipeline.documents._operators.arithmetic import remainder
from npipeline.documents._operators.logic import ORDERINGS
from npipeline.documents._regex import compile_regex
from npipeline.documents._scope import CompileScope, is_operator
from npipeline.documents._values import (
    LONG_LIMIT,
    MISSING,
    NAN_KEY,
    NUMBERS,
    TYPE_CODES,
    TYPE_NAMES,
    Document,
    Variables,
    candidates,
    is_true,
    key,
    kind,
    or_null,
    require_whole,
)

Query: TypeAlias = Callable[[Document, Variables], bool]
Test: TypeAlias = Callable[[Any], bool]
ApplyToField: TypeAlias = Callable[[Test, bool], Test]
"""A function of this type turns a test of one value into a test of a document's field.

If its flag is true, the field also passes when it is an array and any element passes.
"""

_JOINS: dict[str, Callable[[Any], bool]] = {
    "$and": all,
    "$or": any,
    "$nor": lambda results: not any(results),
}
_TOP_LEVEL = (*_JOINS, "$expr", "$comment")


def compile_query(spec: Any, scope: CompileScope, *, in_element: bool = False) -> Query:
    entries = {name: v for name, v in scope.expect(spec, dict).items() if name != "$comment"}
    # Tests of fields need no variables, and so no wrapper that would cost a call.
    clauses = [
        (name.startswith("$"), _clause(name, value, scope, in_element))
        for name, value in entries.items()
    ]

    def every_clause(document: Document, variables: Variables) -> bool:
        for takes_variables, clause in clauses:
            if not (clause(document, variables) if takes_variables else clause(document)):
                return False
        return True

    return every_clause


def _clause(name: str, spec: Any, outer: CompileScope, in_element: bool) -> Callable[..., bool]:
    scope = outer.at(name)
    if name in _JOINS:
        join = _JOINS[name]
        queries = [
            compile_query(query, scope.at(index), in_element=in_element)
            for index, query in enumerate(scope.expect(spec, list, filled=True))
        ]
        return lambda document, variables: join(query(document, variables) for query in queries)
    if name == "$expr":
        if in_element:
            raise scope.error("$expr cannot be inside $elemMatch. Use $filter within $expr.")
        expression = scope.expression(spec)
        return lambda document, variables: is_true(expression(document, variables))
    if name in _CONDITIONS:
        raise outer.error(f'{name} needs a field. Write {{"field": {{"{name}": ...}}}}.')
    if name.startswith("$"):
        raise outer.unknown("query operator", name, _TOP_LEVEL)
    on_field = _field(tuple(name.split(".")))
    return _conditions(spec, scope, on_field) if is_operator(spec) else _eq(spec, scope, on_field)


def _field(path: tuple[str, ...]) -> ApplyToField:
    def on_field(test: Test, expand: bool) -> Test:
        def any_candidate(document: Document) -> bool:
            return any(map(test, candidates(document, path, expand=expand)))

        def top_level(document: Document) -> bool:
            value = document.get(name, MISSING)
            return any_candidate(document) if type(value) is list else test(value)

        name = path[0]
        return top_level if len(path) == 1 else any_candidate

    return on_field


def _every(tests: list[Test]) -> Test:
    return tests[0] if len(tests) == 1 else lambda value: all(test(value) for test in tests)


def _negated(test: Test) -> Test:
    return lambda value: not test(value)


def _conditions(spec: Document, scope: CompileScope, on_field: ApplyToField) -> Test:
    tests = []
    for name, argument in spec.items():
        if name == "$options":
            if "$regex" not in spec:
                raise scope.error("$options needs a $regex. Add one.")
        elif name not in _CONDITIONS:
            raise scope.unknown("query operator", name, _CONDITIONS)
        else:
            tests.append(
                _CONDITIONS[name](spec if name == "$regex" else argument, scope.at(name), on_field)
            )
    return _every(tests)


def _one_of(values: list[Any]) -> Test:
    """Return a test for equality with any of `values`. In a query, null also matches missing."""
    if all(type(value) is str for value in values):
        strings = set(values)
        return lambda value: type(value) is str and value in strings
    keys = set(map(key, values))
    return lambda value: key(or_null(value)) in keys


def _eq(spec: Any, scope: CompileScope, on_field: ApplyToField) -> Test:
    return on_field(_one_of([spec]), True)


def _in(spec: Any, scope: CompileScope, on_field: ApplyToField) -> Test:
    if any(map(is_operator, scope.expect(spec, list))):
        raise scope.error("this takes values, not operators. Use $or.")
    return on_field(_one_of(spec), True)


def _ordering(
    compare: Callable[[Any, Any], Any],
) -> Callable[[Any, CompileScope, ApplyToField], Test]:
    def compile_condition(spec: Any, scope: CompileScope, on_field: ApplyToField) -> Test:
        bound = key(spec)
        rank, is_nan = bound[0], bound is NAN_KEY

        def test(value: Any) -> bool:
            # Only values of one type compare, and NaN only with itself.
            own = key(or_null(value))
            return own[0] == rank and (own is NAN_KEY) == is_nan and compare(own, bound)

        def test_number(value: Any) -> bool:
            return type(value) in NUMBERS and compare(value, spec)

        return on_field(test_number if type(spec) in NUMBERS and not is_nan else test, True)

    return compile_condition


def _exists(spec: Any, scope: CompileScope, on_field: ApplyToField) -> Test:
    test = on_field(lambda value: value is not MISSING, False)
    return test if is_true(spec) else _negated(test)


def _type(spec: Any, scope: CompileScope, on_field: ApplyToField) -> Test:
    kinds = set()
    for given in scope.expect(spec, list, filled=True) if type(spec) is list else [spec]:
        name = TYPE_NAMES.get(given) if type(given) in NUMBERS else given
        if name == "number":
            kinds |= {"int", "long", "double"}
        elif type(name) is str and name in TYPE_CODES:
            kinds.add(name)
        else:
            raise scope.unknown("type", str(given), [*TYPE_CODES, "number"])
    return on_field(lambda value: kind(value) in kinds, True)


def _regex(spec: Document, scope: CompileScope, on_field: ApplyToField) -> Test:
    text, options = scope.expect(spec["$regex"], str), scope.expect(spec.get("$options", ""), str)
    with scope.checking():
        search = compile_regex(text, options).search

    def matches(value: Any) -> bool:
        return type(value) is str and search(value, 0, time_left().next_element()) is not None

    return scope.limited(on_field(matches, True))


def _mod(spec: Any, scope: CompileScope, on_field: ApplyToField) -> Test:
    if type(spec) is not list or len(spec) != 2 or not all(map(_fits, spec)) or not int(spec[0]):
        raise scope.error(
            f"this must be [divisor, remainder], with no zero divisor, not {brief(spec)}."
        )
    divisor, wanted = map(int, spec)
    return on_field(lambda value: _fits(value) and remainder(int(value), divisor) == wanted, True)


def _fits(value: Any) -> bool:
    return type(value) in NUMBERS and math.isfinite(value) and -LONG_LIMIT <= value < LONG_LIMIT


def _size(spec: Any, scope: CompileScope, on_field: ApplyToField) -> Test:
    with scope.checking():
        size = require_whole(spec, "the size", 0)
    return on_field(lambda value: type(value) is list and len(value) == size, False)


def _all(spec: Any, scope: CompileScope, on_field: ApplyToField) -> Test:
    if not scope.expect(spec, list):
        return lambda value: False
    if not any(is_operator(item) and next(iter(item)) in _CONDITIONS for item in spec):
        return _every([_eq(item, scope, on_field) for item in spec])
    if not all(type(item) is dict and item.keys() == {"$elemMatch"} for item in spec):
        raise scope.error("this takes only values, or only $elemMatch conditions. Use $and.")
    return _every([_conditions(item, scope.at(index), on_field) for index, item in enumerate(spec)])


def _elem_match(spec: Any, scope: CompileScope, on_field: ApplyToField) -> Test:
    if is_operator(scope.expect(spec, dict)) and next(iter(spec)) not in _TOP_LEVEL:
        fits = _conditions(spec, scope, lambda test, expand: test)
    else:
        query = compile_query(spec, scope, in_element=True)

        def fits(element: Any, /) -> bool:
            if type(element) is list:
                element = {str(index): item for index, item in enumerate(element)}
            return type(element) is dict and query(element, {})

    # Regular expressions inside it share one time limit, over all the elements.
    return scope.limited(
        on_field(lambda value: type(value) is list and any(map(fits, value)), False)
    )


def _not(spec: Any, scope: CompileScope, on_field: ApplyToField) -> Test:
    return _negated(_conditions(scope.expect(spec, dict, filled=True), scope, on_field))


_CONDITIONS: dict[str, Callable[[Any, CompileScope, ApplyToField], Test]] = {
    "$eq": _eq,
    "$ne": lambda *arguments: _negated(_eq(*arguments)),
    **{name: _ordering(compare) for name, compare in ORDERINGS.items()},
    "$in": _in,
    "$nin": lambda *arguments: _negated(_in(*arguments)),
    "$exists": _exists,
    "$type": _type,
    "$regex": _regex,
    "$mod": _mod,
    "$size": _size,
    "$all": _all,
    "$elemMatch": _elem_match,
    "$not": _not,
}
QUERY_OPERATORS = (*_CONDITIONS, "$options", *_TOP_LEVEL)
