"""Inspects a user's callables and classes, and adapts them so that the engine can call them.

A `Mock` claims to have every attribute, so most checks here look at an object's type. Nothing here
evaluates an annotation.
"""

from __future__ import annotations

import functools
import inspect
import re
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from dataclasses import dataclass
from types import (
    FunctionType,
    MethodType,
)
from typing import Any, Literal, NamedTuple, TypeAlias

from npipeline._errors import ConfigurationError
from npipeline._graph.participant import Participant
from npipeline._graph.settings import OnRestart
from npipeline._text import counted, kind_of

if sys.version_info >= (3, 14):
    import annotationlib

    # Annotations are evaluated by default, which fails for a name imported under TYPE_CHECKING.
    _UNEVALUATED: dict[str, Any] = {"annotation_format": annotationlib.Format.STRING}
else:
    _UNEVALUATED: dict[str, Any] = {}

_AWAITABLE_ANNOTATION = re.compile(r"\b(Awaitable|Coroutine|Future|Task)\b")
_MOST_WRAPPERS = 100

Resource: TypeAlias = AbstractContextManager[Any] | AbstractAsyncContextManager[Any]

NODE_METHODS = ("open_stream", "transform", "transform_stream", "consume")
PLAIN_SEQUENCES = frozenset({list, tuple, range})


@dataclass(frozen=True, slots=True)
class NodeCode:
    """Holds a user's code, ready to call. `instance` is the user's object, or the instance of their class."""

    instance: Any
    function: Callable[..., Any]
    takes_context: bool = False
    is_async: bool = False
    """Whether every call returns a coroutine. If not, a call may still return an awaitable."""
    takes_stream: bool = False
    resource: Resource | None = None
    on_restart: OnRestart | None = None
    one_shot: bool = False
    """Whether it is an iterator, which can be read only once."""
    takes_position: bool = False
    participant: Participant | None = None
    keeps_state: bool = False
    """Whether it is a user's node with `snapshot()` and `restore(state)`."""
    is_iterable: bool = False
    """Whether the user gave an iterable as a source. `function` then just returns `instance`."""

    def call(self, context: Any, *arguments: Any, **keywords: Any) -> Any:
        if self.takes_context:
            return self.function(*arguments, context, **keywords)
        return self.function(*arguments, **keywords)


async def awaited(result: Any) -> Any:
    """Return the result of a call that may have been sync or async, awaiting it if necessary."""
    return await result if inspect.isawaitable(result) else result


def is_node_class(target: object) -> bool:
    """Return whether the engine makes one instance of `target`, instead of calling it with each item.

    That is true of a class that defines `__call__` or the method of a node class. It is false of
    `int` or a dataclass, and of a collection such as a data frame, although that has `transform`.
    """
    if not isinstance(target, type):
        return False
    methods = [name for name in (*NODE_METHODS, "__call__") if class_attribute(target, name)]
    if methods == ["transform"] and issubclass(target, Collection):
        return any(base.__module__.startswith("npipeline.") for base in target.__mro__)
    return bool(methods)


def as_resource(value: Any) -> Resource | None:
    """Return `value` if it is a sync or async context manager, and otherwise None."""
    is_manager = defines_method(value, "__aenter__") or defines_method(value, "__enter__")
    return value if is_manager else None


def has_method(value: object, name: str) -> bool:
    return not isinstance(value, type) and callable(getattr(value, name, None))


def defines_method(value: object, name: str) -> bool:
    """Return whether the class of `value` defines `name`. Unlike `has_method`, a `Mock` fails this."""
    return class_attribute(type(value), name) is not None


def adapt(
    function: Callable[..., Any],
    arity: int,
    *,
    offer_context: bool = False,
    offer_position: bool = False,
) -> NodeCode:
    """Work out how to call `function` with `arity` arguments, and with the context if it needs that.

    With `offer_context`, an optional parameter named `context` gets the context too. With
    `offer_position`, a keyword-only `position` gets None unless the caller passes it. This raises
    `ConfigurationError` if no such call can work.
    """
    if not callable(function):
        what = "None" if function is None else f"a value of type {type(function).__name__}"
        raise ConfigurationError(f"{what} is not callable. Pass a function.")
    convention = _find_convention(function, arity, offer_context, offer_position)
    if convention is None:
        raise ConfigurationError(
            f"{default_name(function, 'the callable')}{signature_of(function)} cannot be called "
            f"with {counted(arity, 'argument')}, with or without the context after "
            "that. Bind its other parameters with functools.partial."
        )
    call = functools.partial(function, position=None) if convention.takes_position else function
    if convention.context == "keyword":
        call = functools.partial(_call_with_context_by_keyword, call)
    return NodeCode(
        function,
        call,
        takes_context=convention.context != "none",
        is_async=is_coroutine_function(function),
        on_restart="resume" if convention.takes_position else None,
        takes_position=convention.takes_position,
    )


def _call_with_context_by_keyword(
    function: Callable[..., Any], /, *arguments: Any, **keywords: Any
) -> Any:
    return function(*arguments[:-1], context=arguments[-1], **keywords)


def written_function(code: NodeCode) -> Callable[..., Any]:
    """Return the user's callable, without the wrapper that `adapt` adds to pass the context."""
    function = code.function
    if type(function) is functools.partial and function.func is _call_with_context_by_keyword:
        function = function.args[0]
    return function


def default_name(target: object, fallback: str) -> str:
    """Return the name of the node's function or class, or `fallback` if it has no useful one."""
    while isinstance(target, functools.partial):
        target = target.func
    if isinstance(target, type) or inspect.isroutine(target):
        name = getattr(target, "__name__", "")
        return name if isinstance(name, str) and name.isidentifier() else fallback
    cls = type(target)
    return fallback if cls.__module__ == "builtins" else cls.__name__


def definition_name(definition: object) -> str:
    cls = definition if isinstance(definition, type) else type(definition)
    own = getattr(definition, "pipeline_name", None) if class_attribute(cls, "define") else None
    return own if isinstance(own, str) else default_name(definition, "pipeline")


def define_function(definition: Any) -> Callable[..., object]:
    """Return the `(builder, context)` callable of a definition, which must not be a class."""
    function = definition.define if defines_method(definition, "define") else definition
    if not callable(function):
        raise ConfigurationError(
            "a definition is a PipelineDefinition, its class, or a function (builder, context), "
            f"not {kind_of(definition)}."
        )
    if is_coroutine_function(function):
        raise ConfigurationError("define is async. Make it sync, and do I/O in the nodes.")
    return function  # type: ignore[no-any-return]


class _Convention(NamedTuple):
    """Says where a callable takes the context, and whether it takes `position=`."""

    context: Literal["none", "last", "keyword"]
    takes_position: bool = False


def signature_of(
    function: Callable[..., Any], *, follow_wrapped: bool = True
) -> inspect.Signature | None:
    """Return what `inspect.signature` does, or None if that fails. No annotation is evaluated."""
    if isinstance(class_attribute(type(function), "__call__"), staticmethod):
        function = type(function).__call__  # Python 3.11 would drop the callable's first parameter.
    try:
        return inspect.signature(function, follow_wrapped=follow_wrapped, **_UNEVALUATED)
    except (TypeError, ValueError):
        return None


def _find_convention(
    function: Callable[..., Any], arity: int, offer_context: bool, offer_position: bool
) -> _Convention | None:
    # A decorator shows the parameters of the function that it wraps, but may itself take fewer,
    # as when it supplies a connection. The call has to suit the decorator.
    shown, own = signature_of(function), signature_of(function, follow_wrapped=False)
    if shown is None:
        return _Convention("none")
    convention = _first_accepted(shown, arity, offer_context, offer_position)
    if own is None or (convention is not None and _accepts(own, arity, convention)):
        return convention
    if convention is None and any(p.kind is p.VAR_POSITIONAL for p in own.parameters.values()):
        return None
    return _first_accepted(own, arity, offer_context, offer_position)


def _first_accepted(
    signature: inspect.Signature, arity: int, offer_context: bool, offer_position: bool
) -> _Convention | None:
    position = signature.parameters.get("position") if offer_position else None
    takes_position = (
        position is not None
        and position.kind is position.KEYWORD_ONLY
        and (position.default is None or position.default is position.empty)
    )
    candidates = [_Convention(context, takes_position) for context in ("none", "last", "keyword")]
    if offer_context and "context" in signature.parameters:
        candidates.insert(0, _Convention("last", takes_position))
    return next((each for each in candidates if _accepts(signature, arity, each)), None)


def _accepts(signature: inspect.Signature, arity: int, convention: _Convention) -> bool:
    keywords = {"position": None} if convention.takes_position else {}
    if convention.context == "keyword":
        keywords["context"] = None
    try:
        signature.bind(*range(arity + (convention.context == "last")), **keywords)
    except TypeError:
        return False
    return True


def is_coroutine_function(function: object) -> bool:
    """Return whether every call of `function` returns a coroutine."""
    return _any_delegate_is(inspect.iscoroutinefunction, function)


def is_generator_function(function: object) -> bool:
    """Return whether every call of `function` returns a sync generator."""
    return _any_delegate_is(inspect.isgeneratorfunction, function)


def is_async_generator_function(function: object) -> bool:
    """Return whether every call of `function` returns an async generator."""
    return _any_delegate_is(inspect.isasyncgenfunction, function)


def may_be_async(function: object) -> bool:
    """Return whether `function` might return an awaitable. Only calling it would tell for certain.

    That is true of an async function or generator, a lambda, a function whose return annotation
    says so, a class of awaitables, and a decorator around any of these.
    """
    for _ in range(_MOST_WRAPPERS):
        if is_coroutine_function(function) or is_async_generator_function(function):
            return True
        *_, called = _delegates(function)
        if isinstance(called, type):
            return class_attribute(called, "__await__") is not None
        signature = signature_of(called)
        if getattr(called, "__name__", None) == "<lambda>" or (
            signature and _AWAITABLE_ANNOTATION.search(str(signature.return_annotation))
        ):
            return True
        function = getattr(called, "__wrapped__", None)
        if function is None:
            break
    return False


def _any_delegate_is(test: Callable[[Any], bool], function: object) -> bool:
    return any(_can_be_inspected(each) and test(each) for each in _delegates(function))


def _can_be_inspected(function: object) -> bool:
    """Return whether `inspect` is right about this callable. It is misled by a partial or a mock."""
    if isinstance(function, functools.partial | MethodType):
        return False
    code = getattr(function, "__code__", None)
    return code is None or type(getattr(code, "co_flags", None)) is int


def _delegates(function: Any) -> Iterator[Any]:
    """Yield `function`, then the callable to which it forwards its calls, and so on."""
    for _ in range(_MOST_WRAPPERS):
        yield function
        cls = type(function)
        call = class_attribute(cls, "__call__")
        if cls is MethodType or cls is staticmethod:
            function = function.__func__
        elif call is functools.partial.__call__:
            function = function.func
        elif isinstance(call, functools.partialmethod):
            function = call.func
        elif isinstance(call, classmethod):
            function = call.__func__
        elif isinstance(call, FunctionType | staticmethod | functools.partial):
            function = call
        else:
            return


def class_attribute(cls: type, name: str) -> Any:
    """Return what `cls` or one of its bases defines as `name`, or None.

    `getattr` would also look in the metaclass, where every class has a `__call__`.
    """
    for base in cls.__mro__:
        if name in base.__dict__:
            return base.__dict__[name]
    return None
