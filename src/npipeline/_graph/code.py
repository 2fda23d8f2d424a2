"""Decides, once, what a user's object is. Probes go to its type: a `Mock` has every attribute."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import (
    AsyncIterable,
    AsyncIterator,
    Callable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from npipeline._errors import ConfigurationError
from npipeline._graph.nodes import (
    OnRestart,
    PipelineDefinition,
    SinkNode,
    SourceNode,
    StreamTransformNode,
    TransformNode,
)
from npipeline._graph.participant import Participant
from npipeline._graph.specs import NodeKind

Resource: TypeAlias = AbstractContextManager[Any] | AbstractAsyncContextManager[Any]

_METHODS = {
    NodeKind.SOURCE: "open_stream",
    NodeKind.TRANSFORM: "transform",
    NodeKind.FILTER: "transform",
    NodeKind.FLAT_MAP: "transform",
    NodeKind.STREAM_TRANSFORM: "transform_stream",
    NodeKind.SINK: "consume",
}
USER_CODE_KINDS = frozenset(_METHODS)


@dataclass(frozen=True, slots=True)
class NodeCode:
    """A user's code, ready to call. `instance` is the node itself, built if a class was given."""

    instance: Any
    function: Callable[..., Any]
    takes_context: bool = False
    is_async: bool = False
    takes_stream: bool = False
    resource: Resource | None = None
    on_restart: OnRestart | None = None
    one_shot: bool = False
    takes_position: bool = False
    participant: Participant | None = None
    keeps_state: bool = False
    """Whether it is a user's node with `snapshot()` and `restore(state)`."""

    def call(self, context: Any, *arguments: Any, **keywords: Any) -> Any:
        if self.takes_context:
            return self.function(*arguments, context, **keywords)
        return self.function(*arguments, **keywords)


async def awaited(result: Any) -> Any:
    """The value of a call that may have been sync or async."""
    return await result if inspect.isawaitable(result) else result


def is_node_class(target: object) -> bool:
    """Whether `target` is a class to instantiate, unlike `int` or a dataclass used as a function."""
    return isinstance(target, type) and any(
        _defines(target, name) for name in {*_METHODS.values(), "__call__"}
    )


def as_resource(value: object) -> Resource | None:
    cls = type(value)
    return value if _defines(cls, "__aenter__") or _defines(cls, "__enter__") else None  # type: ignore[return-value]


def has_method(value: object, name: str) -> bool:
    return not isinstance(value, type) and callable(getattr(value, name, None))


def defines_method(value: object, name: str) -> bool:
    """Stricter than `has_method`, for where a plain callable is the other choice."""
    return _defines(type(value), name)


def classify(target: Any, kind: NodeKind) -> NodeCode:
    """Raises `ConfigurationError` if `target` cannot be a node of this kind."""
    method = _METHODS[kind]
    is_source = kind is NodeKind.SOURCE
    if _defines(type(target), method):
        function = getattr(target, method)
        code = (
            _adapt_source(function, True) if is_source else adapt(function, 1, offer_context=True)
        )
        code = replace(code, takes_stream=kind is NodeKind.SINK)
    elif callable(target) and not (is_source and isinstance(target, type) and _is_stream(target)):
        code = _adapt_source(target, False) if is_source else adapt(target, 1)
    elif is_source:
        code = _iterable_source(target)
    else:
        found = [f"{name}()" for name in set(_METHODS.values()) if _defines(type(target), name)]
        hint = f" It has {found[0]}, which belongs to another add_ method." if found else ""
        raise ConfigurationError(
            f"a {kind} is a callable or an object with {method}(), not {_brief(target)}.{hint}"
        )
    _check_generator_use(code.function, kind)
    on_restart = target.on_restart if issubclass(type(target), SourceNode) else code.on_restart
    participant = target if issubclass(type(target), Participant) else None
    return replace(
        code,
        instance=target,
        resource=as_resource(target),
        on_restart="resume" if code.takes_position else on_restart,
        participant=participant,
        keeps_state=participant is None
        and all(defines_method(target, name) for name in ("snapshot", "restore")),
    )


def class_defaults(instance: object, kind: NodeKind) -> dict[str, Any]:
    """The options that a node's class sets for itself. Those passed to the builder win."""
    is_ours = issubclass(type(instance), Participant | SourceNode | SinkNode | StreamTransformNode)
    if not is_ours and not issubclass(type(instance), TransformNode):
        return {}
    found = {
        name: getattr(instance, name, None) for name in ("blocking", "idempotent", "stateless")
    }
    defaults: dict[str, Any] = {name: flag for name, flag in found.items() if type(flag) is bool}
    if kind is NodeKind.SOURCE and issubclass(type(instance), Participant):
        defaults["on_settled"] = getattr(instance, "on_settled", None)
    return defaults


def _adapt_source(function: Callable[..., Any], offer_context: bool) -> NodeCode:
    try:
        parameter = inspect.signature(function).parameters.get("position")
    except (TypeError, ValueError):
        parameter = None
    if (
        parameter is None
        or parameter.kind is not parameter.KEYWORD_ONLY
        or not (parameter.default is None or parameter.default is parameter.empty)
    ):
        return adapt(function, 0, offer_context=offer_context)
    code = adapt(functools.partial(function, position=None), 0, offer_context=offer_context)
    return replace(code, takes_position=True)


def adapt(function: Callable[..., Any], arity: int, *, offer_context: bool = False) -> NodeCode:
    """A callable that takes `arity` arguments, and perhaps the context after them.

    With `offer_context`, as for a node class's method, an optional parameter gets it too.
    """
    if not callable(function):
        raise ConfigurationError(f"{_brief(function)} is not callable. Pass a function.")
    is_async = _is(inspect.iscoroutinefunction, function)
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):  # some built-ins have no signature
        return NodeCode(function, function, is_async=is_async)

    def accepts(count: int, **keywords: object) -> bool:
        try:
            signature.bind(*range(count), **keywords)
        except TypeError:
            return False
        return True

    if offer_context and "context" in signature.parameters and accepts(arity + 1):
        return NodeCode(function, function, takes_context=True, is_async=is_async)
    if accepts(arity):
        return NodeCode(function, function, is_async=is_async)
    if accepts(arity + 1):
        return NodeCode(function, function, takes_context=True, is_async=is_async)
    if accepts(arity, context=None):

        @functools.wraps(function)
        def by_keyword(*arguments: Any, **keywords: Any) -> Any:
            return function(*arguments[:-1], context=arguments[-1], **keywords)

        return NodeCode(function, by_keyword, takes_context=True, is_async=is_async)
    raise ConfigurationError(
        f"{default_name(function, 'the callable')}{signature} cannot be called with {arity} "
        f"argument{'' if arity == 1 else 's'}, with or without the context after that. "
        "Bind its other parameters with functools.partial."
    )


def default_name(target: object, fallback: str) -> str:
    """A name for a node that was given none."""
    while isinstance(target, functools.partial):
        target = target.func
    if isinstance(target, type) or inspect.isroutine(target):
        name = getattr(target, "__name__", "")
        return name if isinstance(name, str) and name.isidentifier() else fallback
    cls = type(target)
    return fallback if cls.__module__ == "builtins" else cls.__name__


def definition_name(definition: object) -> str:
    cls = definition if isinstance(definition, type) else type(definition)
    own = (
        getattr(definition, "pipeline_name", None) if issubclass(cls, PipelineDefinition) else None
    )
    return own if isinstance(own, str) else default_name(definition, "pipeline")


def define_function(definition: Any) -> Callable[..., object]:
    """The `(builder, context)` callable of a definition that is not a class."""
    function = definition.define if _defines(type(definition), "define") else definition
    if not callable(function):
        raise ConfigurationError(
            "a definition is a PipelineDefinition, its class, or a function (builder, context), "
            f"not {_brief(definition)}."
        )
    if _is(inspect.iscoroutinefunction, function):
        raise ConfigurationError("define is async. Make it sync, and do I/O in the nodes.")
    return function  # type: ignore[no-any-return]


def _iterable_source(target: Any) -> NodeCode:
    if isinstance(target, str | bytes | os.PathLike):
        raise ConfigurationError(
            f"{target!r} is not a stream of items. To read a file, use a connector such as "
            "CsvSource(path); for one item, pass a list."
        )
    if isinstance(target, Mapping):
        raise ConfigurationError("a mapping would give only its keys. Pass .items() or a list.")
    if not _is_stream(target):
        raise ConfigurationError(
            "a source is an iterable, a callable that returns one, or an object with "
            f"open_stream(), not {_brief(target)}."
        )
    return NodeCode(
        target,
        lambda: target,
        on_restart="replay" if isinstance(target, Sequence) else None,
        one_shot=isinstance(target, Iterator | AsyncIterator),
    )


def _check_generator_use(function: Callable[..., Any], kind: NodeKind) -> None:
    is_sync_generator = _is(inspect.isgeneratorfunction, function)
    if kind is NodeKind.STREAM_TRANSFORM and is_sync_generator:
        raise ConfigurationError("it is a sync generator. Write it with async def and async for.")
    per_item = kind in (NodeKind.TRANSFORM, NodeKind.FILTER, NodeKind.SINK)
    if per_item and (is_sync_generator or _is(inspect.isasyncgenfunction, function)):
        raise ConfigurationError(
            f"it is a generator, whose body would never run as a {kind}. Use add_flat_map() "
            "for many outputs per item, or add_stream_transform() to read the whole stream."
        )


def _is(test: Callable[[Any], bool], function: Any) -> bool:
    while isinstance(function, functools.partial):
        function = function.func
    return test(function) or (not isinstance(function, type) and test(type(function).__call__))


def _is_stream(target: object) -> bool:
    return isinstance(target, Iterable | AsyncIterable)


def _defines(cls: type, name: str) -> bool:
    # Not hasattr: that would also see the metaclass, which makes every class callable.
    return any(name in vars(base) for base in cls.__mro__)


def _brief(value: object) -> str:
    return "None" if value is None else f"a value of type {type(value).__name__}"
