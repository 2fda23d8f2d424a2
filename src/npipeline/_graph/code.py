"""A user's code, ready to call. Questions go to an object's type, as a `Mock` has every attribute."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any, NamedTuple, TypeAlias

from npipeline._errors import ConfigurationError
from npipeline._graph.participant import Participant
from npipeline._graph.settings import OnRestart
from npipeline._graph.signatures import (
    class_attribute,
    convention_of,
    is_coroutine_function,
    signature_of,
)

Resource: TypeAlias = AbstractContextManager[Any] | AbstractAsyncContextManager[Any]

NODE_METHODS = ("open_stream", "transform", "transform_stream", "consume")
PLAIN_SEQUENCES = frozenset({list, tuple, range})
_NAMED_TYPES = (FunctionType, BuiltinFunctionType, MethodType, type)


class NodeCode(NamedTuple):
    """A user's code, ready to call. `instance` is the node itself, built if a class was given."""

    instance: Any
    function: Callable[..., Any]
    takes_context: bool = False
    is_async: bool = False
    """Whether every call gives a coroutine. If not, any call may still give an awaitable."""
    takes_stream: bool = False
    resource: Resource | None = None
    on_restart: OnRestart | None = None
    one_shot: bool = False
    takes_position: bool = False
    participant: Participant | None = None
    keeps_state: bool = False
    """Whether it is a user's node with `snapshot()` and `restore(state)`."""
    is_iterable: bool = False
    """Whether it is a source that was given as its stream, so that `function` returns `instance`."""

    def call(self, context: Any, *arguments: Any, **keywords: Any) -> Any:
        if self.takes_context:
            return self.function(*arguments, context, **keywords)
        return self.function(*arguments, **keywords)


async def awaited(result: Any) -> Any:
    """The value of a call that may have been sync or async."""
    return await result if inspect.isawaitable(result) else result


def is_node_class(target: object) -> bool:
    """Whether the engine makes one instance of `target`, rather than calling it with each item.

    That goes for a class with `__call__` or the method of a node class, unlike `int` or a
    dataclass. A collection such as a data frame is data, though it has a `transform` method.
    """
    if not isinstance(target, type):
        return False
    methods = [name for name in (*NODE_METHODS, "__call__") if class_attribute(target, name)]
    if methods == ["transform"] and issubclass(target, Collection):
        return any(base.__module__.startswith("npipeline.") for base in target.__mro__)
    return bool(methods)


def as_resource(value: Any) -> Resource | None:
    """`value` if it is a context manager, sync or async."""
    is_manager = defines_method(value, "__aenter__") or defines_method(value, "__enter__")
    return value if is_manager else None


def has_method(value: object, name: str) -> bool:
    return not isinstance(value, type) and callable(getattr(value, name, None))


def defines_method(value: object, name: str) -> bool:
    """Whether the class of `value` has it. For where a plain callable is the other choice."""
    return class_attribute(type(value), name) is not None


def adapt(
    function: Callable[..., Any],
    arity: int,
    *,
    offer_context: bool = False,
    offer_position: bool = False,
) -> NodeCode:
    """A callable that takes `arity` arguments, and perhaps the context after them.

    With `offer_context`, as for a node class's method, an optional parameter gets the context too.
    With `offer_position`, as for a source, a keyword-only `position` is None unless it is passed.
    Raises `ConfigurationError` if no such call can work.
    """
    if not callable(function):
        raise ConfigurationError(f"{brief(function)} is not callable. Pass a function.")
    convention = convention_of(function, arity, offer_context, offer_position)
    if convention is None:
        raise ConfigurationError(
            f"{default_name(function, 'the callable')}{signature_of(function)} cannot be called "
            f"with {arity} argument{'' if arity == 1 else 's'}, with or without the context after "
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
    """The callable that the user wrote, without what `adapt` put around it to pass the context."""
    function = code.function
    if type(function) is functools.partial and function.func is _call_with_context_by_keyword:
        function = function.args[0]
    return function


def default_name(target: object, fallback: str) -> str:
    """A name for a node that was given none."""
    while isinstance(target, functools.partial):
        target = target.func
    if isinstance(target, _NAMED_TYPES) or inspect.isroutine(target):
        name = getattr(target, "__name__", "")
        return name if isinstance(name, str) and name.isidentifier() else fallback
    cls = type(target)
    return fallback if cls.__module__ == "builtins" else cls.__name__


def definition_name(definition: object) -> str:
    cls = definition if isinstance(definition, type) else type(definition)
    own = getattr(definition, "pipeline_name", None) if class_attribute(cls, "define") else None
    return own if isinstance(own, str) else default_name(definition, "pipeline")


def define_function(definition: Any) -> Callable[..., object]:
    """The `(builder, context)` callable of a definition that is not a class."""
    function = definition.define if defines_method(definition, "define") else definition
    if not callable(function):
        raise ConfigurationError(
            "a definition is a PipelineDefinition, its class, or a function (builder, context), "
            f"not {brief(definition)}."
        )
    if is_coroutine_function(function):
        raise ConfigurationError("define is async. Make it sync, and do I/O in the nodes.")
    return function  # type: ignore[no-any-return]


def brief(value: object) -> str:
    """What `value` is, for a message that must not show it."""
    return "None" if value is None else f"a value of type {type(value).__name__}"
