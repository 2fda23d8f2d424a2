"""Defines the operators on arrays, on arrays used as sets, and on objects."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

from npipeline.documents._accumulators import SUMMARIES, Accumulator
from npipeline.documents._errors import Refusal, Unsupported
from npipeline.documents._limits import (
    MAX_NEW_VALUES,
    bounded_list,
    require_length,
    require_size,
    timed,
)
from npipeline.documents._operators.registration import OMITTED, OperatorTable, call, named_operands
from npipeline.documents._operators.strings import search_range
from npipeline.documents._scope import CompileScope, constant, is_constant
from npipeline.documents._sorting import Ordering, is_descending
from npipeline.documents._values import (
    LONG_LIMIT,
    MISSING,
    Document,
    Expression,
    Key,
    Path,
    Variables,
    distinct,
    element_at,
    is_nullish,
    is_true,
    key,
    or_null,
    require,
    require_whole,
    with_field,
)

OPERATORS = OperatorTable()

_FEW_ELEMENTS = 16


def _array(value: Any, what: str = "the argument") -> list[Any]:
    array: list[Any] = require(value, list, what)
    return array


def _comparable(value: Any, what: str = "each argument") -> list[Any]:
    """Return `value` as an array, after checking that it is small enough to compare its elements."""
    array = _array(value, what)
    return require_size(array) if len(array) > _FEW_ELEMENTS else array


def _arrays(values: tuple[Any, ...] | list[Any]) -> list[list[Any]] | None:
    """Return `values` as arrays, or None if a null comes before any value of the wrong type."""
    present = list(itertools.takewhile(lambda value: not is_nullish(value), values))
    arrays = [_array(value, "each argument") for value in present]
    return arrays if len(arrays) == len(values) else None


OPERATORS.function("$size")(lambda array: len(_array(array)))
OPERATORS.function("$isArray")(lambda value: type(value) is list)
OPERATORS.function("$reverseArray", nulls=True)(lambda array: _array(array)[::-1])
OPERATORS.function("$allElementsTrue")(lambda array: all(map(is_true, _array(array))))
OPERATORS.function("$anyElementTrue")(lambda array: any(map(is_true, _array(array))))


@OPERATORS.function("$in")
def _in(value: Any, array: Any) -> bool:
    return key(value) in map(key, _comparable(array, "the second argument"))


@OPERATORS.function("$arrayElemAt", nulls=True)
def _element(array: Any, position: Any) -> Any:
    length, index = len(_array(array, "the array")), require_whole(position, "the index")
    return array[index] if -length <= index < length else MISSING


OPERATORS.function("$first", nulls=True)(lambda array: _element(array, 0))
OPERATORS.function("$last", nulls=True)(lambda array: _element(array, -1))
OPERATORS.function("$nin")(lambda value, array: not _in(value, array))


@OPERATORS.function("$slice", nulls=True)
def _slice(array: Any, first: Any, count: Any = OMITTED) -> list[Any]:
    items, start = _array(array, "the first argument"), require_whole(first, "the second argument")
    if count is OMITTED:
        return items[:start] if start >= 0 else items[start:]
    start = start if start >= 0 else max(0, len(items) + start)
    return items[start : start + require_whole(count, "the third argument", 1)]


@OPERATORS.named("$firstN", "input", "n")
def _first_n(array: Any, n: Any) -> list[Any]:
    return _array(array, "input")[: require_whole(n, "n", 1, LONG_LIMIT)]


@OPERATORS.named("$lastN", "input", "n")
def _last_n(array: Any, n: Any) -> list[Any]:
    return _array(array, "input")[-require_whole(n, "n", 1, LONG_LIMIT) :]


@OPERATORS.function("$concatArrays")
def _concat_arrays(*values: Any) -> list[Any] | None:
    if (arrays := _arrays(values)) is None:
        return None
    require_length(sum(map(len, arrays)))
    return list(itertools.chain(*arrays))


@OPERATORS.function("$indexOfArray")
def _index_of_array(array: Any, value: Any, start: Any = 0, end: Any = OMITTED) -> int | None:
    if is_nullish(array):
        return None
    indexes = range(*search_range(start, end, len(_comparable(array, "the first argument"))))
    wanted = key(value)
    return next((index for index in indexes if key(array[index]) == wanted), -1)


@OPERATORS.form("$range")
def _range(spec: Any, scope: CompileScope) -> Expression:
    compilation = scope.compilation
    compilation.range_count += 1

    def numbers(start: Any, end: Any, step: Any = 1) -> list[int]:
        if not (stride := require_whole(step, "the step")):
            raise Refusal("the step is zero. Use another.")
        found = range(require_whole(start, "the start"), require_whole(end, "the end"), stride)
        require_length(len(found))
        # One document may hold the results of all the pipeline's ranges, so they share a limit.
        if len(found) > (share := MAX_NEW_VALUES // compilation.range_count):
            raise Unsupported(
                f"the result would be {len(found):,} long. In a pipeline with "
                f"{compilation.range_count} uses of $range, the limit is {share:,}. Make it smaller."
            )
        return list(found)

    return call(numbers, scope.arguments(spec, 2, 3), scope)


@OPERATORS.form("$zip")
def _zip(spec: Any, scope: CompileScope) -> Expression:
    scope.options(spec, ["inputs"], ["useLongestLength", "defaults"])
    longest = scope.at("useLongestLength").expect(spec.get("useLongestLength", False), bool)
    inputs = scope.at("inputs").expect(spec["inputs"], list, filled=True)
    defaults = scope.at("defaults").expect(spec.get("defaults", []), list)
    if defaults and (not longest or len(defaults) != len(inputs)):
        raise scope.error("defaults needs useLongestLength: true, and one value for each input.")

    def zipped(values: list[Any], fillers: list[Any]) -> list[Any] | None:
        if (arrays := _arrays(values)) is None:
            return None
        columns = list(itertools.zip_longest(arrays, fillers))
        length = (max if longest else min)(map(len, arrays))
        require_length(length * len(arrays), MAX_NEW_VALUES)
        return [
            [array[index] if index < len(array) else filler for array, filler in columns]
            for index in range(length)
        ]

    operands = [scope.at("inputs").expression(inputs), scope.at("defaults").expression(defaults)]
    return call(zipped, operands, scope)


def _input(spec: Document, scope: CompileScope) -> Expression:
    """Compile the option `input`, which must evaluate to an array or to null."""
    operands = named_operands(spec, scope, ("input",))
    return call(lambda array: _array(array, "input"), operands, scope, nulls=True)


def _per_element(spec: Document, scope: CompileScope, option: str) -> tuple[str, Expression]:
    name = scope.at("as").variable_name(spec.get("as", "this"))
    return name, scope.at(option).binding([name]).expression(spec[option])


@OPERATORS.form("$map")
def _map(spec: Any, scope: CompileScope) -> Expression:
    source = _input(scope.options(spec, ["input", "in"], ["as"]), scope)
    name, body = _per_element(spec, scope, "in")

    def evaluate(document: Document, variables: Variables) -> list[Any] | None:
        if (array := source(document, variables)) is None:
            return None
        results = (or_null(body(document, {**variables, name: item})) for item in timed(array))
        return bounded_list(results, scope.path)

    return scope.limited(evaluate)


@OPERATORS.form("$filter")
def _filter(spec: Any, scope: CompileScope) -> Expression:
    source = _input(scope.options(spec, ["input", "cond"], ["as", "limit"]), scope)
    name, test = _per_element(spec, scope, "cond")
    given = scope.at("limit").expression(spec["limit"]) if "limit" in spec else constant(None)
    limit = call(lambda n: require_whole(n, "limit", 1), [given], scope, nulls=True)

    def evaluate(document: Document, variables: Variables) -> list[Any] | None:
        if (array := source(document, variables)) is None:
            return None
        kept = (item for item in timed(array) if is_true(test(document, {**variables, name: item})))
        return list(itertools.islice(kept, limit(document, variables) if array else None))

    return scope.limited(evaluate)


@OPERATORS.form("$reduce")
def _reduce(spec: Any, scope: CompileScope) -> Expression:
    source = _input(scope.options(spec, ["input", "initialValue", "in"]), scope)
    initial = scope.at("initialValue").expression(spec["initialValue"])
    body = scope.at("in").binding(["this", "value"]).expression(spec["in"])

    def evaluate(document: Document, variables: Variables) -> Any:
        if (array := source(document, variables)) is None:
            return None
        value = initial(document, variables)
        for count, item in enumerate(timed(array), 1):
            value = body(document, {**variables, "this": item, "value": value})
            # To count its values at every step would take quadratic time.
            if count.bit_count() == 1 or count == len(array):
                bounded_list([value], scope.path)
        return value

    return scope.limited(evaluate)


@OPERATORS.form("$sortArray")
def _sort_array(spec: Any, scope: CompileScope) -> Expression:
    source = _input(scope.options(spec, ["input", "sortBy"]), scope)
    if type(spec["sortBy"]) is not dict:
        reverse = is_descending(spec["sortBy"], scope.at("sortBy"))
        return call(
            lambda array: sorted(_comparable(array), key=key, reverse=reverse),
            [source],
            scope,
            nulls=True,
        )
    ordering = Ordering(spec["sortBy"], scope.at("sortBy"))

    def by_fields(array: list[Any]) -> list[Any]:
        _comparable(array)
        rows = [([_field_key(item, path) for path in ordering.paths], item) for item in array]
        ordering.sort(rows)
        return [item for _, item in rows]

    return call(by_fields, [source], scope, nulls=True)


def _field_key(item: Any, path: Path) -> Key:
    """Return the sort key of a field for `$sortArray`. Unlike `$sort`, it compares arrays whole."""
    value = item if type(item) is dict else MISSING
    for name in path:
        if type(value) is list:
            value = element_at(value, name)
        else:
            value = value.get(name, MISSING) if type(value) is dict else MISSING
    return key(or_null(value))


def _in_order(members: dict[Key, Any]) -> list[Any]:
    return [members[own] for own in sorted(members)]


@OPERATORS.function("$setUnion")
def _set_union(*values: Any) -> list[Any] | None:
    arrays = _arrays(values)
    if arrays is None:
        return None
    return _in_order(distinct(list(itertools.chain(*require_size(arrays)))))


@OPERATORS.function("$setIntersection")
def _set_intersection(*values: Any) -> list[Any] | None:
    if not (arrays := _arrays(values)):
        return arrays
    first, *others = map(distinct, require_size(arrays))
    return _in_order({k: v for k, v in first.items() if all(k in other for other in others)})


@OPERATORS.function("$setDifference", nulls=True)
def _set_difference(a: Any, b: Any) -> list[Any]:
    unwanted = _members(b)
    return [v for k, v in distinct(_comparable(a)).items() if k not in unwanted]


def _members(array: Any) -> set[Key]:
    return set(map(key, _comparable(array)))


@OPERATORS.function("$setEquals")
def _set_equals(a: Any, b: Any, *others: Any) -> bool:
    first = _members(a)
    return all(_members(other) == first for other in (b, *others))


OPERATORS.function("$setIsSubset")(lambda a, b: _members(a) <= _members(b))


def _summary(make: Callable[[], Accumulator]) -> Callable[..., Any]:
    def summarise(*values: Any) -> Any:
        accumulator = make()
        is_one_array = len(values) == 1 and type(values[0]) is list
        for value in _comparable(values[0]) if is_one_array else values:
            accumulator.add(value)
        return accumulator.result()

    return summarise


for _name, _make in SUMMARIES.items():
    OPERATORS.function(_name)(_summary(_make))


@OPERATORS.function("$objectToArray", nulls=True)
def _object_to_array(value: Any) -> list[Document]:
    return [{"k": name, "v": item} for name, item in require(value, dict).items()]


@OPERATORS.function("$arrayToObject", nulls=True)
def _array_to_object(array: Any) -> Document:
    if all(type(item) is dict and item.keys() == {"k", "v"} for item in require(array, list)):
        array = [(item["k"], item["v"]) for item in array]
    elif not all(type(item) is list and len(item) == 2 for item in array):
        raise Refusal("the elements must all be [name, value], or all be {k: name, v: value}.")
    return {_field_name(name): value for name, value in array}


def _field_name(name: Any) -> str:
    if "\0" in require(name, str, "a field's name"):
        raise Refusal("a field's name cannot hold a NUL character. Remove it.")
    return str(name)


@OPERATORS.form("$getField")
def _get_field(spec: Any, scope: CompileScope) -> Expression:
    if type(spec) is not dict or any(name.startswith("$") for name in spec):
        spec = {"field": spec, "input": "$$CURRENT"}
    names = ("field", "input")
    operands = named_operands(scope.options(spec, names), scope, names, {"field": _field_name})

    def get(name: Any, value: Any) -> Any:
        require(name, str, "field")
        if type(value) is dict:
            return value.get(name, MISSING)
        return None if value is None else MISSING

    return call(get, operands, scope)


@OPERATORS.form("$setField")
def _set_field(spec: Any, scope: CompileScope) -> Expression:
    name = scope.options(spec, ["field", "input", "value"])["field"]
    if type(name) is dict and name.keys() == {"$literal"}:
        name = name["$literal"]
    elif not is_constant(name):
        raise scope.at("field").error("this must be a constant. Put a name with $ in $literal.")
    with scope.at("field").checking():
        path = (_field_name(name),)

    def changed(value: Any, new: Any) -> Document | None:
        return None if is_nullish(value) else with_field(require(value, dict, "input"), path, new)

    return call(changed, named_operands(spec, scope, ("input", "value")), scope)


@OPERATORS.form("$unsetField")
def _unset_field(spec: Any, scope: CompileScope) -> Expression:
    return _set_field({**scope.options(spec, ["field", "input"]), "value": "$$REMOVE"}, scope)
