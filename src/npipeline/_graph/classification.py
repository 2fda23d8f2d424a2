"""Decides, once, what the object that a user gave as a node is, and how it is to be called."""

from __future__ import annotations

import functools
import os
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, get_origin

from npipeline._errors import ConfigurationError
from npipeline._graph.code import (
    NODE_METHODS,
    NodeCode,
    adapt,
    as_resource,
    defines_method,
    is_async_generator_function,
    is_generator_function,
    is_node_class,
    written_function,
)
from npipeline._graph.nodes import SinkNode, SourceNode, StreamTransformNode, TransformNode
from npipeline._graph.options import blocking_obstacle
from npipeline._graph.participant import Participant
from npipeline._graph.specs import NodeKind, NodeSpec
from npipeline._text import kind_of

_METHODS = {
    NodeKind.SOURCE: "open_stream",
    NodeKind.TRANSFORM: "transform",
    NodeKind.FILTER: "transform",
    NodeKind.FLAT_MAP: "transform",
    NodeKind.STREAM_TRANSFORM: "transform_stream",
    NodeKind.SINK: "consume",
}
USER_CODE_KINDS = frozenset(_METHODS)
_BASES = frozenset({Participant, SourceNode, TransformNode, StreamTransformNode, SinkNode})
_NEVER_GENERATORS = frozenset({NodeKind.TRANSFORM, NodeKind.FILTER, NodeKind.SINK})


def class_to_instantiate(target: object) -> type | None:
    """Return the node class that `target` names, even as `Node[Order]`, or None if it names none."""
    cls = target if isinstance(target, type) else get_origin(target)
    return cls if is_node_class(cls) else None


def with_code(node: NodeSpec, instance: Any) -> NodeSpec:
    """Return a copy of `node` that has `instance` as its code, and the default options of that class.

    Raises `ConfigurationError` if `instance` cannot be a node of this kind.
    """
    code, defaults = _classify(instance, node.kind), _class_defaults(instance, node)
    is_stated = "idempotent" in node.given_options or "idempotent" in defaults or node.internal
    if node.once is not None and not is_stated:
        node = replace(node, idempotent=False)
    node = replace(
        node,
        code=code,
        on_restart=node.on_restart or code.on_restart,
        idempotence_is_assumed=node.idempotent and not (is_stated or node.kind is NodeKind.SOURCE),
        **defaults,
    )
    if defaults.get("blocking") and blocking_obstacle(node):
        return replace(node, blocking=False)  # It was only the class's default.
    return node


def _classify(target: Any, kind: NodeKind) -> NodeCode:
    method, is_source = _METHODS[kind], kind is NodeKind.SOURCE
    has_node_method = defines_method(target, method)
    is_enum_of_items = is_source and isinstance(target, type) and _is_stream(target)
    if has_node_method or (callable(target) and not is_enum_of_items):
        _refuse_partial_node_class(target, kind)
        function = getattr(target, method) if has_node_method else target
        arity = 0 if is_source else 1
        code = adapt(function, arity, offer_context=has_node_method, offer_position=is_source)
        _refuse_misplaced_generator(written_function(code), kind)
    elif is_source:
        code = _iterable_source(target)
    else:
        found = [f"{name}()" for name in NODE_METHODS if defines_method(target, name)]
        hint = f" It has {found[0]}, which belongs to another add_ method." if found else ""
        raise ConfigurationError(
            f"a {kind} is a callable or an object with {method}(), not {kind_of(target)}.{hint}"
        )
    bases = type(target).__mro__
    says_how_to_restart = SourceNode in bases and not code.takes_position
    participant = target if Participant in bases else None
    return replace(
        code,
        instance=target,
        takes_stream=has_node_method and kind is NodeKind.SINK,
        resource=as_resource(target),
        on_restart=target.on_restart if says_how_to_restart else code.on_restart,
        participant=participant,
        keeps_state=participant is None
        and defines_method(target, "snapshot")
        and defines_method(target, "restore"),
    )


def _class_defaults(instance: object, node: NodeSpec) -> dict[str, Any]:
    bases = type(instance).__mro__
    if _BASES.isdisjoint(bases):
        return {}
    found = {
        name: getattr(instance, name, None) for name in ("blocking", "idempotent", "stateless")
    }
    defaults: dict[str, Any] = {name: flag for name, flag in found.items() if type(flag) is bool}
    if node.kind is NodeKind.SOURCE and Participant in bases:
        defaults["on_settled"] = getattr(instance, "on_settled", None)
    return {
        option: value
        for option, value in defaults.items()
        if option not in node.given_options and value is not None
    }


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
            f"open_stream(), not {kind_of(target)}."
        )
    return NodeCode(
        target,
        lambda: target,
        on_restart="replay" if isinstance(target, Sequence) else None,
        one_shot=isinstance(target, Iterator | AsyncIterator),
        is_iterable=True,
    )


def _refuse_partial_node_class(target: object, kind: NodeKind) -> None:
    cls = target.func if isinstance(target, functools.partial) else None
    if isinstance(cls, type) and (
        not _BASES.isdisjoint(cls.__mro__) or (kind is NodeKind.SINK and is_node_class(cls))
    ):
        raise ConfigurationError(
            f"a partial of the node class {cls.__name__} would make a new node for each call, and "
            f"run none. Pass an instance: {cls.__name__}(...)."
        )


def _refuse_misplaced_generator(function: object, kind: NodeKind) -> None:
    if kind is NodeKind.STREAM_TRANSFORM and is_generator_function(function):
        raise ConfigurationError("it is a sync generator. Write it with async def and async for.")
    if kind in _NEVER_GENERATORS and (
        is_generator_function(function) or is_async_generator_function(function)
    ):
        raise ConfigurationError(
            f"it is a generator, whose body would never run as a {kind}. Use add_flat_map() "
            "for many outputs per item, or add_stream_transform() to read the whole stream."
        )


def _is_stream(target: object) -> bool:
    return isinstance(target, Iterable | AsyncIterable)
