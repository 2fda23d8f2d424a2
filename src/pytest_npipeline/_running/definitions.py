"""Tells the two replacements of a composite apart: `(builder, context)` and `(item, context)`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType
from typing import Any

from npipeline import PipelineBuilder, PipelineContext, PipelineDefinition
from npipeline.extend import draft_of
from pytest_npipeline._support.objects import is_library_file

# Every sub-pipeline calls both.
_TELLING_METHODS = frozenset({"add_composite_input", "add_composite_output"})
_MOST_FUNCTIONS = 200


def is_definition(replacement: Any, context: PipelineContext) -> bool:
    """Whether it builds a sub-pipeline. A parameter's name alone never decides.

    To call a mock with a builder would disturb what it records. So its code is read first, and it
    is tried only if that shows nothing, and its first parameter is named like a builder.
    """
    cls = replacement if isinstance(replacement, type) else type(replacement)
    if issubclass(cls, PipelineDefinition):
        return True
    try:
        signature = inspect.signature(replacement)
        signature.bind("builder", "context")
    except (TypeError, ValueError, NameError):
        return False
    first = next(iter(signature.parameters.values()))
    if "PipelineBuilder" in str(first.annotation):
        return True
    if first.kind is first.VAR_POSITIONAL or inspect.iscoroutinefunction(replacement):
        return False
    if any(_TELLING_METHODS.intersection(code.co_names) for code in _code_behind(replacement)):
        return True
    if first.name not in ("builder", "b"):
        return False
    builder = PipelineBuilder()
    with suppress(Exception):
        replacement(builder, context)
    return bool(draft_of(builder).nodes)


def _code_behind(function: Any) -> Iterator[CodeType]:
    """Its own code, and that of the user's functions which it refers to."""
    waiting = [function]
    seen: set[int] = set()
    while waiting and len(seen) < _MOST_FUNCTIONS:
        function = waiting.pop()
        while isinstance(function, functools.partial):
            function = function.func
        if callable(function) and not inspect.isroutine(function):
            function = type(function).__call__
        function = getattr(function, "__func__", function)
        if not inspect.isfunction(function) or id(function) in seen:
            continue
        seen.add(id(function))
        if is_library_file(function.__code__.co_filename) and len(seen) > 1:
            continue
        codes = [function.__code__]
        for code in codes:
            yield code
            codes += [each for each in code.co_consts if isinstance(each, CodeType)]
            waiting += [function.__globals__.get(name) for name in code.co_names]
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # not yet filled
                waiting.append(cell.cell_contents)
