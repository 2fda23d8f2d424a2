"""Calls an item node's own code, on the loop or in a thread, and puts the result in shape."""

from __future__ import annotations

import asyncio
import contextvars
import inspect
import itertools
from collections.abc import AsyncIterable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from npipeline._errors import StateLimitError
from npipeline._graph.code import NodeCode, awaited
from npipeline._graph.specs import NodeKind
from npipeline._runtime.attempt import Attempt, Call
from npipeline._runtime.closing import close_iterator, outwait
from npipeline._runtime.failure import blame
from npipeline._runtime.node import Node

THREAD_NAME_PREFIX = "npipeline"
_IDENTITY = NodeCode(None, lambda item: item)


def code_of(node: Node) -> NodeCode:
    return node.spec.code or _IDENTITY


def is_plain_sequence(node: Node) -> bool:
    return type(code_of(node).instance) in (list, tuple, range)


def runs_in_threads(node: Node) -> bool:
    code = node.spec.code
    return code is not None and not code.is_async and (node.spec.concurrency or 1) > 1


def own_call(node: Node) -> Call:
    """Gives a filter's verdict as a bool, and a flat map's outputs as a list."""
    code, kind = code_of(node), node.spec.kind
    in_thread = _threaded(node, code) if runs_in_threads(node) else None

    async def call(attempt: Attempt) -> Any:
        result = await in_thread(attempt) if in_thread else code.call(attempt.context, attempt.item)
        if kind is NodeKind.FLAT_MAP or kind is NodeKind.UNBATCH:
            return await collect(node, result)
        if inspect.isawaitable(result):
            result = await result
        return bool(result) if kind is NodeKind.FILTER else result

    return call


async def collect(node: Node, outputs: Any) -> list[Any]:
    """All of one call's outputs, so that a call that fails half-way delivers none."""
    outputs = await awaited(outputs)
    limit = node.spec.max_state_items
    if isinstance(outputs, Iterable):
        collected = list(itertools.islice(outputs, limit + 1))
    elif isinstance(outputs, AsyncIterable):
        collected = []
        async for output in outputs:
            collected.append(output)
            if len(collected) > limit:
                break
    else:
        raise TypeError(f"A {node.spec.kind} needs an iterable, but got {type(outputs).__name__}.")
    if len(collected) > limit:
        await close_iterator(outputs)
        error = StateLimitError(
            f"One item gave over {limit:,} outputs, which are held until the call ends. Raise "
            "max_state_items=, or use add_stream_transform()."
        )
        raise blame(node, error)
    return collected


def _threaded(node: Node, code: NodeCode) -> Call:
    pool = ThreadPoolExecutor(node.spec.concurrency, f"{THREAD_NAME_PREFIX} {node.id}")

    async def shut_down() -> None:
        pool.shutdown()

    node.run.finalizers.append((node, shut_down))

    def work(attempt: Attempt) -> tuple[Any, BaseException | None]:
        # Errors come back as values: asyncio replaces some of them, and refuses StopIteration.
        try:
            result = code.call(attempt.context, attempt.item)
            if node.spec.kind is NodeKind.FLAT_MAP and isinstance(result, Iterable):
                result = list(itertools.islice(result, node.spec.max_state_items + 1))
        except BaseException as error:
            return None, error
        return result, None

    async def threaded_call(attempt: Attempt) -> Any:
        job = asyncio.get_running_loop().run_in_executor(
            pool, contextvars.copy_context().run, work, attempt
        )
        # A thread cannot be interrupted, and its node must stay open.
        if cancelled := await outwait(job):
            raise cancelled
        result, error = job.result()
        if error is not None:
            raise error
        return result

    return threaded_call
