"""Redirects every call of a function, under whichever name the caller has it.

The function object stays where it is, and only its `__code__` is swapped.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import CodeType, FunctionType
from typing import Any

from pytest_npipeline._patching import replaced

# The new code runs with the function's own globals, so the handler must be one of its constants.
# It must also have as many free variables as the function's closure has cells.
_SOURCE = """
def outer({cells}):
    {prefix}def redirected(*args, **kwargs):
        __tracebackhide__ = True
        if False:
            [{cells}]
        handler = "HANDLER"
        return {wait}handler(args, kwargs)
    return redirected
"""


def copy_of(function: FunctionType) -> FunctionType:
    """Return a function that does the same, and that `redirected` leaves alone."""
    copy = FunctionType(
        function.__code__,
        function.__globals__,
        function.__name__,
        function.__defaults__,
        function.__closure__,
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


@contextmanager
def redirected(function: FunctionType, handler: Callable[[Any, Any], object]) -> Iterator[None]:
    """Make `function` return `handler(args, kwargs)`. An async function awaits that first."""
    real = function.__code__
    with ExitStack() as stack:
        # A framework such as Typer reads the signature during the test. From Python 3.14, reading
        # it here fails if an annotation names something that only a type checker imports.
        with suppress(NameError):
            stack.enter_context(replaced(function, "__signature__", inspect.signature(function)))
        function.__code__ = _code_calling(handler, real)
        stack.callback(setattr, function, "__code__", real)
        yield


def _code_calling(handler: object, real: CodeType) -> CodeType:
    is_async = bool(real.co_flags & inspect.CO_COROUTINE)
    cells = [f"cell{number}" for number in range(len(real.co_freevars))]
    source = _SOURCE.format(
        cells=", ".join(cells), prefix="async " * is_async, wait="await " * is_async
    )
    scope: dict[str, Any] = {}
    exec(compile(source, "<npipeline job>", "exec"), scope)
    code: CodeType = scope["outer"](*cells).__code__
    return code.replace(
        co_consts=tuple(handler if each == "HANDLER" else each for each in code.co_consts),
        co_name=real.co_name,
        co_qualname=real.co_qualname,
    )
