"""Objects and their fields."""

from __future__ import annotations

from typing import Any

from npipeline.documents._errors import Refusal
from npipeline.documents._operators.table import Operators, call, named_operands
from npipeline.documents._paths import with_field
from npipeline.documents._scope import Scope, is_constant
from npipeline.documents._values import MISSING, Document, Expression, is_nullish, require

OPERATORS = Operators()


@OPERATORS.function("$objectToArray", nulls=True)
def _object_to_array(value: Any) -> list[Document]:
    return [{"k": name, "v": item} for name, item in require(value, dict).items()]


@OPERATORS.function("$arrayToObject", nulls=True)
def _array_to_object(array: Any) -> Document:
    if all(type(item) is dict and item.keys() == {"k", "v"} for item in require(array, list)):
        array = [(item["k"], item["v"]) for item in array]
    elif not all(type(item) is list and len(item) == 2 for item in array):
        raise Refusal("the elements must all be [name, value], or all be {k: name, v: value}.")
    return {_name(name): value for name, value in array}


def _name(name: Any) -> str:
    if "\0" in require(name, str, "a field's name"):
        raise Refusal("a field's name cannot hold a NUL character. Remove it.")
    return str(name)


@OPERATORS.form("$getField")
def _get_field(spec: Any, scope: Scope) -> Expression:
    if type(spec) is not dict or any(name.startswith("$") for name in spec):
        spec = {"field": spec, "input": "$$CURRENT"}
    names = ("field", "input")
    operands = named_operands(scope.options(spec, names), scope, names, {"field": _name})

    def get(name: Any, value: Any) -> Any:
        require(name, str, "field")
        if type(value) is dict:
            return value.get(name, MISSING)
        return None if value is None else MISSING

    return call(get, operands, scope)


@OPERATORS.form("$setField")
def _set_field(spec: Any, scope: Scope) -> Expression:
    name = scope.options(spec, ["field", "input", "value"])["field"]
    if type(name) is dict and name.keys() == {"$literal"}:
        name = name["$literal"]
    elif not is_constant(name):
        raise scope.at("field").error("this must be a constant. Put a name with $ in $literal.")
    with scope.at("field").checking():
        path = (_name(name),)

    def changed(value: Any, new: Any) -> Document | None:
        return None if is_nullish(value) else with_field(require(value, dict, "input"), path, new)

    return call(changed, named_operands(spec, scope, ("input", "value")), scope)


@OPERATORS.form("$unsetField")
def _unset_field(spec: Any, scope: Scope) -> Expression:
    return _set_field({**scope.options(spec, ["field", "input"]), "value": "$$REMOVE"}, scope)
