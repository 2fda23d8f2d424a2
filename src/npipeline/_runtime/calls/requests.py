"""Paces and counts the requests of a node that makes many in one call, such as a paged API's reader.

The node's class sets `paces_requests = True`. The engine then applies `rate_limit=` to no call or read.
Instead, the node awaits `wait_to_request` before each request, and `wait_to_retry` before it repeats one.
"""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Awaitable
from contextvars import ContextVar
from typing import Any

from npipeline._context.context import PipelineContext
from npipeline._runtime.calls.options import outside_timeout, wait_in_queue
from npipeline._runtime.nodes.invocation import Call, Invocation
from npipeline._runtime.nodes.node import Node

_CALLER: ContextVar[tuple[Invocation, asyncio.Lock] | None] = ContextVar(
    "npipeline.requests", default=None
)


async def wait_to_request() -> None:
    """Wait for a turn under the calling node's `rate_limit=`. The wait is outside its `timeout=`.

    This is for a source or item node whose class sets `paces_requests = True`, so that the engine
    does not limit its reads or calls. In any other node it returns at once. A checkpoint may be
    taken during the wait, and a resume then starts the item again.
    """
    if (caller := _CALLER.get()) is not None:
        wait = functools.partial(wait_in_queue, *caller)
        await (wait() if caller[0].node.spec.timeout is None else outside_timeout(wait))


async def wait_to_retry(context: PipelineContext, seconds: float, *, is_asked: bool) -> None:
    """Wait before a request is repeated. With `paces_requests`, it counts in the report's `retries`.

    Pass `is_asked` if the service asked for the wait. Then the node's other requests wait too, and
    so do the nodes that share its `RateLimit`.
    """
    if (caller := _CALLER.get()) is None:
        await context.clock.sleep(seconds)
        return
    invocation = caller[0]
    invocation.node.counts.retries += 1
    if is_asked:
        invocation.node.pause_calls(seconds)
    await invocation.park(context.clock.sleep(seconds))


async def making_requests(invocation: Invocation, queue: asyncio.Lock, work: Awaitable[Any]) -> Any:
    """Await `work`, and tell `wait_to_request` and `wait_to_retry` which node is calling them."""
    outer = _CALLER.get()
    _CALLER.set((invocation, queue))
    try:
        return await work
    finally:
        _CALLER.set(outer)


def with_paced_requests(node: Node, call: Call) -> Call:
    queue = asyncio.Lock()

    def paced_call(invocation: Invocation) -> Awaitable[Any]:
        if node.job_state is not None:  # A checkpoint during the call saves the item as it arrived.
            invocation.item = node.copy(invocation.item)
        return making_requests(invocation, queue, call(invocation))

    return paced_call
