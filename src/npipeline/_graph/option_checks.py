"""Which options can work on which node, and together. Each refusal ends with its fix."""

from __future__ import annotations

from collections import deque
from collections.abc import AsyncIterable, Iterator

from npipeline._graph.code import NodeCode, written_function
from npipeline._graph.signatures import (
    is_async_generator_function,
    is_generator_function,
    may_be_async,
)
from npipeline._graph.specs import NodeKind, NodeSpec

_ITEM_OPTIONS = ("circuit_breaker", "timeout", "concurrency", "rate_limit", "executor", "order_by")


def option_problems(node: NodeSpec, per_item: bool) -> Iterator[str]:
    """`per_item` says that the node's pipeline, or one around it, runs once for each item."""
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
    """Why `node` cannot run in a thread of its own, as the end of a sentence. None if it can."""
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
