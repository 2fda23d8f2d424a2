"""Wraps an item node's call in what its options ask for, and in nothing else."""

from __future__ import annotations

import asyncio
from typing import Any

from npipeline._graph.specs import NodeKind
from npipeline._resilience.policy import may_hold_back
from npipeline._runtime.core.cancelling import GRACE_SECONDS
from npipeline._runtime.core.invocation import Call, Invocation
from npipeline._runtime.core.node import Node
from npipeline._runtime.core.opening import ensure_open, while_open
from npipeline._runtime.steps.circuit import Circuit
from npipeline._runtime.steps.step import Wait
from npipeline._runtime.steps.timeouts import Timeout

# So that a short run is timed in full.
_ATTEMPTS_BEFORE_SAMPLING = 256


def wait_for(node: Node) -> Wait | None:
    """The timeout and, for a node that may have effects, the protection of a call under way."""
    spec = node.spec
    if spec.executor is not None:  # the worker times the call, and a chunk is always waited for
        return None
    timeout = None if spec.timeout is None else Timeout(node, spec.timeout)
    if not spec.may_have_effects or node.plan.protects_awaits:
        return timeout
    protecting, seconds = node.run.canceller.protecting, spec.timeout or GRACE_SECONDS
    is_last = spec.kind is NodeKind.SINK
    if timeout is None:
        return lambda call: protecting(call, seconds, is_last=is_last)
    return lambda call: protecting(timeout(call), seconds, is_last=is_last)


def needs_admission(node: Node) -> bool:
    """Whether any call may have to wait for its turn, apart from a breaker."""
    return _is_restartable(node) or _is_throttled(node) or _shares_slots(node)


def with_options(
    node: Node, call: Call, wait: Wait | None, circuit: Circuit | None, slots: int
) -> Call:
    """From the outside in: breaker, concurrency, rate limit, waiting for a restart, timeout."""
    if wait is not None:
        call = _waited_for(wait, call)
    if circuit is not None:
        call = circuit.rechecking(call)
    if _is_restartable(node):
        call = while_open(call)
    if _is_throttled(node):
        call = _throttled(node, call)
    if _shares_slots(node):
        call = one_of(slots, call)
    return call if circuit is None else circuit.admitting(call)


def one_of(concurrency: int, call: Call) -> Call:
    """Limits the calls at once over all the children that share a node."""
    slots = asyncio.Semaphore(concurrency)

    async def limited_call(invocation: Invocation) -> Any:
        await invocation.acquire(slots)
        try:
            return await call(invocation)
        finally:
            slots.release()

    return limited_call


async def wait_for_turn(invocation: Invocation) -> None:
    """Return when the node may start a call: its rate limit allows it, and no service said "wait"."""
    node = invocation.node
    clock, limit = node.run.clock, node.spec.rate_limit
    while True:
        if _is_restartable(node):  # or calls would gather behind a restart, and then start together
            await ensure_open(invocation)
        next_start: float | None = node.life.paused_until
        if node.life.paused_until <= clock.monotonic():
            next_start = None if limit is None else limit.try_start(clock)
        if next_start is None:
            return
        await invocation.park(clock.sleep(max(0.0, next_start - clock.monotonic())))


class Sampling:
    """The shortcut for watchers that need only some attempts."""

    def __init__(self, every: int) -> None:
        self._every = every
        self._attempts = 0

    def permit(self) -> int | None:
        self._attempts = attempts = self._attempts + 1
        return 0 if attempts % self._every and attempts > _ATTEMPTS_BEFORE_SAMPLING else None

    def succeeded(self, permit: int) -> None:
        pass

    def failed(self, permit: int, error: BaseException) -> None:
        pass


def _waited_for(wait: Wait, call: Call) -> Call:
    return lambda invocation: wait(call(invocation))


def _throttled(node: Node, call: Call) -> Call:
    queue = asyncio.Lock()

    async def throttled_call(invocation: Invocation) -> Any:
        await invocation.acquire(queue)
        try:
            await wait_for_turn(invocation)
        finally:
            queue.release()
        return await call(invocation)

    return throttled_call


def _is_restartable(node: Node) -> bool:
    return node.plan.may_restart and node.life.matters and node.spec.is_item_node


def _is_throttled(node: Node) -> bool:
    return node.spec.rate_limit is not None or may_hold_back(node.spec.effective_policy)


def _shares_slots(node: Node) -> bool:
    spec = node.spec
    has_limit = spec.concurrency is not None if spec.executor is None else spec.admits_each_call
    return node.plan.per_item and has_limit
