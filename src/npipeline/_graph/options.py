"""Checks the builder's keyword options: which nodes take them, and which values work together."""

from __future__ import annotations

import difflib
from collections import deque
from collections.abc import AsyncIterable, Callable, Collection, Hashable, Iterator, Mapping
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any, TypedDict, get_args

from npipeline._clock import Duration, to_seconds
from npipeline._context.context import PipelineContext
from npipeline._context.members import CompositeContextConfiguration
from npipeline._errors import require_choice, require_count, require_instance
from npipeline._graph.code import (
    NodeCode,
    is_async_generator_function,
    is_generator_function,
    may_be_async,
    written_function,
)
from npipeline._graph.settings import OnRestart
from npipeline._graph.specs import NodeKind, NodeSpec
from npipeline._report import Fate
from npipeline._resilience.breaker import CircuitBreakerOptions
from npipeline._resilience.decisions import ResiliencePolicy
from npipeline._resilience.rate_limit import RateLimit


class NodeOptions(TypedDict, total=False):
    policy: ResiliencePolicy | None
    internal: bool


class StateOptions(NodeOptions, total=False):
    max_state_items: int


class SourceOptions(StateOptions, total=False):
    on_restart: OnRestart | None
    blocking: bool
    max_in_flight: int | None
    timeout: Duration | None
    rate_limit: RateLimit | None
    on_settled: (
        Callable[[Any, Fate], object] | Callable[[Any, Fate, PipelineContext], object] | None
    )


class StreamOptions(NodeOptions, total=False):
    max_materialized_items: int
    idempotent: bool
    stateless: bool


class ItemOptions(NodeOptions, total=False):
    circuit_breaker: CircuitBreakerOptions | None
    timeout: Duration | None
    concurrency: int
    ordered: bool
    rate_limit: RateLimit | None
    executor: Executor | None
    idempotent: bool
    blocking: bool
    order_by: Callable[[Any], Hashable] | None
    once: Callable[[Any], object] | None
    once_for: Duration | None


class SinkOptions(ItemOptions, total=False):
    stateless: bool


class FlatMapOptions(ItemOptions, StateOptions, total=False):
    pass


class CompositeOptions(ItemOptions, total=False):
    context_configuration: CompositeContextConfiguration | None
    max_materialized_items: int


OPTIONS_BY_KIND: dict[NodeKind, Any] = {
    NodeKind.SOURCE: SourceOptions,
    NodeKind.TRANSFORM: ItemOptions,
    NodeKind.FILTER: ItemOptions,
    NodeKind.FLAT_MAP: FlatMapOptions,
    NodeKind.STREAM_TRANSFORM: StreamOptions,
    NodeKind.SINK: SinkOptions,
    NodeKind.COMPOSITE: CompositeOptions,
    NodeKind.UNBATCH: StateOptions,
}
_OPTION_TYPES: dict[str, type] = {
    "circuit_breaker": CircuitBreakerOptions,
    "rate_limit": RateLimit,
    "executor": Executor,
    "context_configuration": CompositeContextConfiguration,
    "ordered": bool,
    "idempotent": bool,
    "blocking": bool,
    "stateless": bool,
    "internal": bool,
}
_MINIMUMS = {
    "concurrency": 1,
    "max_in_flight": 1,
    "max_state_items": 1,
    "max_materialized_items": 0,
}


def checked_option(option: str, value: Any) -> Any:
    """Return the option's value as a `NodeSpec` stores it. Raise `ConfigurationError` if it is wrong."""
    if option in ("timeout", "once_for"):
        return to_seconds(value, option, positive=True)
    if option in _MINIMUMS:
        require_count(option, value, _MINIMUMS[option])
    elif option == "on_restart":
        require_choice(option, value, get_args(OnRestart))
    elif option in _OPTION_TYPES:
        require_instance(option, value, _OPTION_TYPES[option])
    return value


def unknown_option(option: str, kind: str, known: Collection[str], hints: Mapping[str, str]) -> str:
    """Return the message for a keyword that is not one of the `known` ones of this kind of node."""
    nearest = difflib.get_close_matches(option, known, n=1)
    hint = f"Did you mean {nearest[0]}=?" if nearest else f"It takes {', '.join(sorted(known))}."
    article = "an" if kind[0] in "aeiou" else "a"
    return f"{article} {kind} has no option {option}=. {hints.get(option, hint)}"


_ITEM_OPTIONS = (
    *("circuit_breaker", "timeout", "concurrency", "rate_limit"),
    *("executor", "order_by", "once"),
)


def option_problems(node: NodeSpec, per_item: bool) -> Iterator[str]:
    """Yield each option that cannot work. `per_item` means that the node is in a per-item composite."""
    if node.is_stream_node:
        for option in _ITEM_OPTIONS:
            if getattr(node, option) is not None:
                yield (
                    f"{option}= is for nodes that are called once per item, and this one reads the "
                    "whole stream. Remove the option, or write the node as a function of one item."
                )
    elif node.timeout is not None and node.code is not None and not node.blocking:
        yield from _timeout_problems(node, node.code)
    if node.blocking and (obstacle := blocking_obstacle(node)):
        yield f"blocking=True {obstacle}"
    if node.executor is not None:
        yield from _executor_problems(node)
    if node.kind is NodeKind.SOURCE:
        yield from _source_problems(node, per_item)


def blocking_obstacle(node: NodeSpec) -> str | None:
    """Return why `node` cannot have `blocking=True`, as the end of a sentence, or None if it can."""
    if node.kind is NodeKind.COMPOSITE:
        return "is for a node's own code. Put it on the nodes in this composite that block."
    if node.code is not None and (node.is_stream_node or _is_async(node.code)):
        return (
            "is for sync code, and this node is async. Remove the option, and give what blocks to "
            "asyncio.to_thread()."
        )
    if node.timeout is not None:
        return (
            "cannot go with timeout=, since a thread cannot be interrupted. Use the timeout of "
            "the client that the node calls."
        )
    if node.executor is not None:
        return "cannot go with executor=, which takes the node off the loop already. Remove one."
    if (node.concurrency or 1) > 1:
        return (
            f"means one thread, and concurrency={node.concurrency} runs a sync node in that many. "
            "Remove one."
        )
    return None


def _is_async(code: NodeCode) -> bool:
    if code.is_iterable:
        return isinstance(code.instance, AsyncIterable)
    return code.is_async or is_async_generator_function(written_function(code))


def _timeout_problems(node: NodeSpec, code: NodeCode) -> Iterator[str]:
    function = written_function(code)
    if node.kind is not NodeKind.SOURCE:
        if not may_be_async(function):
            yield (
                "timeout= cannot interrupt a sync call. Make the node an async def, or a lambda "
                "that returns a coroutine, or use the timeout of the client that it calls."
            )
    # Any other callable may return an async stream, so the run checks what it gives.
    elif is_generator_function(function) or (code.is_iterable and not _is_async(code)):
        yield (
            "timeout= cannot interrupt a sync read. Make the source an async generator, or use "
            "the timeout of the client that it reads from."
        )


def _executor_problems(node: NodeSpec) -> Iterator[str]:
    owner = None if node.code is None else getattr(node.code.function, "__self__", None)
    if node.kind is NodeKind.SINK and type(owner) in (list, set, deque):
        yield (
            f"on a worker it would fill a copy of its {type(owner).__name__}, and the items would "
            "be lost. Remove executor= from this sink."
        )
    if node.rate_limit is not None and replace(node, executor=None).paces_requests:
        yield (
            "its rate_limit= cannot pace the requests that it makes on a worker. Remove executor=; "
            "concurrency= works."
        )
    if node.child is None:
        return
    for inner in node.child.walk():
        if inner.executor is not None:
            yield f"it runs on a worker, so {inner.id!r} cannot have an executor too. Remove one."
        if inner.kind is NodeKind.SINK and inner.is_stream_node and inner.has_lifecycle:
            yield (
                f"it runs on workers, which would each open and close the sink {inner.id!r} "
                "many times, over what it had saved. Move the sink to the parent pipeline."
            )
    for inner in (node, *node.child.walk()):
        for name in inner.child.resources if inner.child else ():
            yield (
                f"it runs on workers, and the resource {name!r} would stay with the driver. Open "
                "it in a node that is a context manager, which each worker enters."
            )


def _source_problems(node: NodeSpec, per_item: bool) -> Iterator[str]:
    code = node.code
    if code is not None and code.takes_position and node.on_restart == "replay":
        yield (
            'it takes a position, so a restart goes on from there, but on_restart="replay" says '
            "that it starts over. Remove on_restart=."
        )
    if not per_item:
        return
    for option in ("on_settled", "max_in_flight"):
        if getattr(node, option) is not None:
            yield f"{option}= cannot work in a sub-pipeline that runs per item. Move the source up."
    if code is not None and code.one_shot:
        yield (
            "an iterator can be read once, but this sub-pipeline runs for every item. Pass a list, "
            "or a function that returns a new iterator."
        )
