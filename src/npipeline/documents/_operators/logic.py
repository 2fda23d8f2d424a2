"""Defines the operators for comparisons, conditions and variables."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from npipeline.documents._errors import Refusal
from npipeline.documents._operators.registration import OperatorTable, named_operands
from npipeline.documents._scope import CompileScope, constant
from npipeline.documents._values import Document, Expression, Variables, is_nullish, is_true, key

OPERATORS = OperatorTable()

ORDERINGS = {"$gt": operator.gt, "$gte": operator.ge, "$lt": operator.lt, "$lte": operator.le}


def _comparison(compare: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda a, b: compare(key(a), key(b))


for _name, _compare in {"$eq": operator.eq, "$ne": operator.ne, **ORDERINGS}.items():
    OPERATORS.function(_name)(_comparison(_compare))
OPERATORS.function("$cmp")(_comparison(lambda a, b: (a > b) - (a < b)))
OPERATORS.function("$not")(lambda value: not is_true(value))
OPERATORS.form("$literal")(lambda spec, scope: constant(spec))


@OPERATORS.form("$and")
def _and(spec: Any, scope: CompileScope) -> Expression:
    operands = scope.arguments(spec)
    return lambda document, variables: all(is_true(f(document, variables)) for f in operands)


@OPERATORS.form("$or")
def _or(spec: Any, scope: CompileScope) -> Expression:
    operands = scope.arguments(spec)
    return lambda document, variables: any(is_true(f(document, variables)) for f in operands)


@OPERATORS.form("$cond")
def _cond(spec: Any, scope: CompileScope) -> Expression:
    if type(spec) is dict:
        names = ("if", "then", "else")
        test, then, otherwise = named_operands(scope.options(spec, names), scope, names)
    else:
        test, then, otherwise = scope.arguments(spec, 3, 3)
    return lambda document, variables: (
        then(document, variables)
        if is_true(test(document, variables))
        else otherwise(document, variables)
    )


@OPERATORS.form("$ifNull")
def _if_null(spec: Any, scope: CompileScope) -> Expression:
    *operands, default = scope.arguments(spec, 2)

    def evaluate(document: Document, variables: Variables) -> Any:
        for operand in operands:
            if not is_nullish(value := operand(document, variables)):
                return value
        return default(document, variables)

    return evaluate


@OPERATORS.form("$switch")
def _switch(spec: Any, scope: CompileScope) -> Expression:
    scope.options(spec, ["branches"], ["default"])
    names, listing = ("case", "then"), scope.at("branches")
    branches = [
        named_operands(listing.at(index).options(branch, names), listing.at(index), names)
        for index, branch in enumerate(listing.expect(spec["branches"], list, filled=True))
    ]
    if "default" in spec:
        branches.append([constant(True), scope.at("default").expression(spec["default"])])

    def evaluate(document: Document, variables: Variables) -> Any:
        for case, then in branches:
            if is_true(case(document, variables)):
                return then(document, variables)
        raise Refusal("no case is true. Add a default.", scope.path)

    return evaluate


@OPERATORS.form("$let")
def _let(spec: Any, scope: CompileScope) -> Expression:
    scope.options(spec, ["vars", "in"])
    bound = definitions(spec["vars"], scope.at("vars"))
    body = scope.at("in").binding(bound).expression(spec["in"])
    return lambda document, variables: body(document, bind(bound, document, variables))


def definitions(spec: Any, scope: CompileScope) -> dict[str, Expression]:
    return {
        scope.variable_name(name): scope.at(name).expression(value)
        for name, value in scope.expect(spec, dict).items()
    }


def bind(bound: dict[str, Expression], document: Document, variables: Variables) -> Variables:
    return {**variables, **{name: value(document, variables) for name, value in bound.items()}}
