"""Makes a fault's exception from its `error=`, and spells that option as source code."""

from __future__ import annotations

import builtins
import inspect
import json
import pkgutil
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeAlias

from npipeline import ConfigurationError
from pytest_npipeline._current import current_test

ErrorLike: TypeAlias = type[BaseException] | BaseException | Callable[[], BaseException] | str
"""A class, an instance, a factory, or the dotted name of one."""

_NUMERIC = re.compile(r"\b(int|float)\b|after|delay|seconds|wait|code|status|\bpos\b")


def make_error(error: ErrorLike, message: str) -> BaseException:
    try:
        found = pkgutil.resolve_name(error) if isinstance(error, str) else error
        if isinstance(found, BaseException):
            return found.with_traceback(None)
        made = _instance_of(found, message) if isinstance(found, type) else found()
    except Exception as problem:
        raise ConfigurationError(
            f"error={spell(error)} cannot be called as it is ({problem}). Pass an instance, or a "
            "function of no arguments that makes one."
        ) from problem
    if not isinstance(made, BaseException):
        raise ConfigurationError(f"error={spell(error)} gave {made!r}, which is not an exception.")
    return made


def _instance_of(cls: type[Any], message: str) -> object:
    """Each required parameter gets the message, or 1 if it looks like a number, as `retry_after` does."""
    if not inspect.isfunction(cls.__init__):
        return cls(message)
    arguments, keywords = [], {}
    for parameter in inspect.signature(cls).parameters.values():
        value = 1 if _NUMERIC.search(f"{parameter.name} {parameter.annotation}") else message
        if parameter.default is not parameter.empty or parameter.kind is parameter.VAR_KEYWORD:
            continue
        if parameter.kind is parameter.KEYWORD_ONLY:
            keywords[parameter.name] = value
        elif parameter.kind is not parameter.VAR_POSITIONAL:
            arguments.append(value)
    return cls(*arguments, **keywords)


def spell(value: object) -> str:
    if isinstance(value, str):
        return json.dumps(value, ensure_ascii=False)
    return getattr(value, "__name__", None) or repr(value)


def spell_error(error: Any) -> str:
    """Text that can be pasted into the running test's module without a new import, where there is any."""
    name = getattr(error, "__name__", None)
    if name is None:
        return spell(error)
    if name == "<lambda>":
        with suppress(ConfigurationError):
            return repr(make_error(error, ""))
    test = current_test()
    module = getattr(test and test.item, "module", None)
    if all(getattr(scope, name, None) is not error for scope in (builtins, module)):
        path = f"{error.__module__}.{error.__qualname__}"
        with suppress(ValueError, ImportError, AttributeError):
            if pkgutil.resolve_name(path) is error:
                return spell(path)
    return spell(error)
