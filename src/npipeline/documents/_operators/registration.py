"""Registers Python functions as expression operators, and compiles the calls to them."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any, Final, TypeVar

from npipeline.documents._errors import Refusal
from npipeline.documents._scope import CompileOperator, CompileScope, constant, is_constant
from npipeline.documents._values import MISSING, Document, Expression, Variables

F = TypeVar("F", bound=Callable[..., Any])

OMITTED: Final[Any] = object()
"""This marks an option that was left out, as opposed to one that evaluates to missing."""


class OperatorTable(dict[str, CompileOperator]):
    def form(self, name: str) -> Callable[[F], F]:
        """Register a function of `(spec, scope)` that compiles its own operands."""

        def register(compile_operator: F) -> F:
            self[name] = compile_operator
            return compile_operator

        return register

    def function(self, name: str, *, nulls: bool = False) -> Callable[[F], F]:
        """Register `{name: [a, b]}`. With `nulls`, a null or missing operand makes the result null."""

        def register(function: F) -> F:
            least, most = arity(function)
            self[name] = lambda spec, scope: call(
                function, scope.arguments(spec, least, most), scope, nulls=nulls
            )
            return function

        return register

    def named(self, name: str, *options: str) -> Callable[[F], F]:
        """Register `{name: {option: a}}`. The function takes the values of `options` in order."""

        def register(function: F) -> F:
            required, _ = arity(function)

            def compile_operator(spec: Any, scope: CompileScope) -> Expression:
                scope.options(spec, options[:required], options[required:])
                return call(function, named_operands(spec, scope, options), scope)

            self[name] = compile_operator
            return function

        return register


def named_operands(
    spec: Document,
    scope: CompileScope,
    options: tuple[str, ...],
    checks: Mapping[str, Callable[[Any], object]] | None = None,
) -> list[Expression]:
    for option, check in (checks or {}).items():
        if spec.get(option) is not None and is_constant(spec[option]):
            with scope.at(option).checking():
                check(spec[option])
    return [
        scope.at(option).expression(spec[option]) if option in spec else constant(OMITTED)
        for option in options
    ]


def arity(function: Callable[..., Any]) -> tuple[int, int | None]:
    """Return the minimum and maximum number of positional arguments. None means no maximum."""
    parameters = inspect.signature(function).parameters.values()
    positional = [p for p in parameters if p.kind < p.VAR_POSITIONAL]
    least = sum(p.default is p.empty for p in positional)
    return least, None if any(p.kind is p.VAR_POSITIONAL for p in parameters) else len(positional)


def call(
    function: Callable[..., Any],
    operands: list[Expression],
    scope: CompileScope,
    *,
    nulls: bool = False,
) -> Expression:
    path = scope.path

    def evaluate(document: Document, variables: Variables) -> Any:
        values = []
        for operand in operands:  # before Python 3.12, a comprehension costs a call
            values.append(operand(document, variables))
        if nulls and (None in values or MISSING in values):
            return None
        try:
            return function(*values)
        except Refusal as refusal:
            refusal.path = path
            raise

    if len(operands) == 3 and not nulls:
        return _call_with_three(function, operands, path)
    if len(operands) != 2:
        return evaluate
    first, second = operands

    def evaluate_pair(document: Document, variables: Variables) -> Any:
        a, b = first(document, variables), second(document, variables)
        if nulls and (a is None or b is None or a is MISSING or b is MISSING):
            return None
        try:
            return function(a, b)
        except Refusal as refusal:
            refusal.path = path
            raise

    return evaluate_pair


def _call_with_three(
    function: Callable[..., Any], operands: list[Expression], path: str
) -> Expression:
    """Compile a call with three operands. That is common, and is faster without building a list."""
    f, g, h = operands

    def evaluate(document: Document, variables: Variables) -> Any:
        a, b, c = f(document, variables), g(document, variables), h(document, variables)
        try:
            return function(a, b, c)
        except Refusal as refusal:
            refusal.path = path
            raise

    return evaluate
