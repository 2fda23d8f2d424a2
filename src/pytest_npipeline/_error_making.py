"""Makes a fault's exception from its `error=`, and writes that option as source code."""

from __future__ import annotations

import ast
import builtins
import inspect
import json
import linecache
import pkgutil
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeAlias, TypeVar, cast, get_type_hints

from npipeline import ConfigurationError
from pytest_npipeline._current import current_test
from pytest_npipeline._error_parts import Parts, parts_for

ErrorLike: TypeAlias = type[BaseException] | BaseException | Callable[[], BaseException] | str
"""An exception class, an exception, a function that makes one, or the dotted name of any of these."""

_E = TypeVar("_E", bound=BaseException)
_NUMERIC = re.compile(r"\b(int|float)\b|after|delay|seconds|wait|code|status|\bpos\b")


def make_error(error: ErrorLike, message: str) -> BaseException:
    try:
        found = error_named(error) if isinstance(error, str) else error
        if isinstance(found, BaseException):
            return found.with_traceback(None)
        made = instance_of(found, message) if isinstance(found, type) else found()
    except Exception as problem:
        raise ConfigurationError(
            f"error={spell(error)} cannot be called as it is ({problem}). Pass an instance, or a "
            "function of no arguments that makes one."
        ) from problem
    if not isinstance(made, BaseException):
        raise ConfigurationError(f"error={spell(error)} gave {made!r}, which is not an exception.")
    return made


def error_named(path: str) -> Any:
    """Return what a dotted name refers to.

    A function that defines a class makes a new class at each call. For such a name, this returns
    the latest one.
    """
    if not is_local_name(path):
        return pkgutil.resolve_name(path)
    classes: list[type] = [BaseException]
    for cls in classes:
        classes += type.__subclasses__(cls)
    for cls in reversed(classes):
        if _path_of(cls) == path:
            return cls
    raise LookupError("no such class has been defined")


def renewed(error: Any, listed: Sequence[ErrorLike] = ()) -> Any:
    """Return the equivalent of `error` in the present execution of a swept test.

    A sweep plans its faults in one execution of the test, and injects them in another. If the test
    body defines an error class or factory, each execution has a new one, and its rules would not
    match the old one. `listed` holds the factories that the present execution gave.
    """
    test = current_test()
    if test is None or not test.is_being_swept:
        return error
    if isinstance(error, type) and is_local_name(path := _path_of(error)):
        return error_named(path)
    twins = [
        each
        for each in listed
        if inspect.isfunction(each) and each.__code__ is getattr(error, "__code__", None)
    ]
    return twins[0] if len(twins) == 1 else error


def _path_of(definition: Any) -> str:
    return f"{definition.__module__}.{definition.__qualname__}"


def is_local_name(error: object) -> bool:
    """Return whether `error` is the name of a class that is defined inside a function."""
    return isinstance(error, str) and ".<locals>." in error


def instance_of(cls: type[_E], message: str, **known: Any) -> _E:
    """Return an error of this class, with attributes that a rule can read.

    A parameter gets its value from `known`, or from what we know of the class's library. Any other
    required parameter gets the message, or 1 if it looks like a number, as `retry_after` does.
    """
    if (special := _with_fixed_arguments(cls, message)) is not None:
        return cast(_E, special)
    parts = parts_for(cls, message) | known
    made = _constructed(cls, message, parts) if inspect.isfunction(cls.__init__) else cls(message)
    if "request" in parts and getattr(made, "_request", True) is None:
        made.request = parts["request"]  # type: ignore[attr-defined]  # httpx sets it afterwards
    if hasattr(made, "_closer"):  # From Python 3.14, urllib's HTTPError warns if nobody closes it.
        made._closer.close_called = True
    return made


def _with_fixed_arguments(cls: type[Any], message: str) -> object:
    """Make an error of a class whose signature does not say what it takes. Return None for others."""
    if cls.__init__ is UnicodeDecodeError.__init__:
        return cls("utf-8", b"\xff", 0, 1, message)
    if cls.__init__ is UnicodeEncodeError.__init__:
        return cls("ascii", "\xff", 0, 1, message)
    if issubclass(cls, json.JSONDecodeError) and cls.__module__.startswith(("json", "requests")):
        return cls(message, "", 0)
    if cls.__module__.startswith("pydantic_core") and hasattr(cls, "from_exception_data"):
        problem = {"type": "value_error", "loc": ("value",), "input": None}
        return cls.from_exception_data("Item", [problem | {"ctx": {"error": ValueError(message)}}])
    if cls.__module__ == "sqlite3" and cls.__name__ == "OperationalError":
        return cls(f"database is locked ({message})")
    if cls.__module__ == "pymysql.err" and cls.__name__ == "OperationalError":
        return cls(2013, message)  # This is the code of a lost connection.
    if cls.__module__ == "cimpl" and cls.__name__ == "KafkaException":
        kafka_error = sys.modules["confluent_kafka"].KafkaError
        return cls(kafka_error(kafka_error._TRANSPORT, message))
    return None


def _constructed(cls: type[_E], message: str, parts: Parts) -> _E:
    arguments: list[Any] = []
    keywords: Parts = {}
    unused, further = dict(parts), {}
    for parameter in inspect.signature(cls).parameters.values():
        name, kind = parameter.name, parameter.kind
        if kind is parameter.VAR_POSITIONAL:
            # Only a library's own class is known to take a message and its parts in this way.
            arguments += [message] if parts and not (arguments or keywords) else []
        elif kind is parameter.VAR_KEYWORD:
            further = unused
        elif name in parts or parameter.default is parameter.empty:
            value = unused.pop(name) if name in parts else _guess(cls, parameter, message)
            if kind is parameter.KEYWORD_ONLY or parameter.default is not parameter.empty:
                keywords[name] = value
            else:
                arguments.append(value)
    with suppress(TypeError):  # A subclass may pass its **kwargs to a base class that takes none.
        return cls(*arguments, **keywords, **further)
    return cls(*arguments, **keywords)


def _guess(cls: type, parameter: inspect.Parameter, message: str) -> object:
    with suppress(Exception):  # Evaluating an annotation can raise anything.
        wanted = get_type_hints(cls.__init__)[parameter.name]  # type: ignore[misc]
        for part in parts_for(wanted, message).values():
            if isinstance(part, wanted):
                return part
    return 1 if _NUMERIC.search(f"{parameter.name} {parameter.annotation}") else message


def spell(value: object) -> str:
    if isinstance(value, str):
        return json.dumps(value, ensure_ascii=False)
    return getattr(value, "__name__", None) or repr(value)


def spell_error(error: Any) -> str:
    """Return source code for `error` that, if possible, needs no new import in the test's module."""
    name = getattr(error, "__name__", None)
    if name is None:
        return spell(error)
    test = current_test()
    module = getattr(test and test.item, "module", None)
    if name == "<lambda>":
        with suppress(ConfigurationError):
            made = make_error(error, "")
            is_whole = type(made).__module__ == "builtins" and not vars(made)
            return repr(made) if is_whole else _source_of_lambda(error, module) or repr(made)
    if all(getattr(scope, name, None) is not error for scope in (builtins, module)):
        path = _path_of(error)
        with suppress(ValueError, ImportError, AttributeError):
            is_local_class = isinstance(error, type) and is_local_name(path)
            if is_local_class or pkgutil.resolve_name(path) is error:
                return spell(path)
    return spell(error)


def _source_of_lambda(function: Any, module: object) -> str | None:
    """Return a lambda's source code, if it would mean the same at the top level of `module`.

    We prefer this to the repr of the error that the lambda makes, which often leaves parts out.
    """
    code = function.__code__
    if code.co_freevars or function.__globals__ is not getattr(module, "__dict__", None):
        return None
    # Several lambdas can share a line. The right one has an instruction where its body starts.
    starts = {(line, column) for line, _, column, _ in code.co_positions()}
    for node in ast.walk(ast.parse("".join(linecache.getlines(code.co_filename)))):
        if not isinstance(node, ast.Lambda) or node.lineno != code.co_firstlineno:
            continue
        if (node.body.lineno, node.body.col_offset) in starts:
            return None if node.args.defaults else ast.unparse(node)
    return None
