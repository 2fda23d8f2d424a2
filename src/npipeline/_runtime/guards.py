"""The wrappers that an item node's options put around its call."""

from __future__ import annotations

import asyncio
import logging
import math
from contextlib import suppress
from typing import Any

from npipeline._errors import CircuitOpenError
from npipeline._resilience.breaker import CircuitBreaker, CircuitBreakerOptions, CircuitState
from npipeline._resilience.rate_limit import RateLimit
from npipeline._runtime.attempt import Attempt, Call
from npipeline._runtime.failure import NodeFailure, blame, cause_of
from npipeline._runtime.lifecycle import gated
from npipeline._runtime.node import Node


def guarded(node: Node, call: Call) -> Call:
    """From the outside in: breaker, concurrency, rate limit, restart gate, timeout."""
    spec = node.spec
    circuit = spec.circuit_breaker and _Circuit(node, spec.circuit_breaker)
    is_local = spec.executor is None  # otherwise the worker times the call, and chunks are limited
    if spec.timeout is not None and is_local:
        call = _timed(node, call, spec.timeout)
    if circuit:
        call = circuit.rechecking(call)
    is_gated = node.may_restart and node.life.matters
    if is_gated:
        call = gated(node, call)
    if spec.rate_limit is not None:
        call = _rate_limited(node, call, spec.rate_limit, is_gated=is_gated)
    if node.per_item and (spec.concurrency is not None if is_local else spec.admits_each_call):
        call = one_of(node.slots, call)
    return circuit.admitting(call) if circuit else call


def one_of(concurrency: int, call: Call) -> Call:
    """Limits the calls at once over all the children that share a node."""
    slots = asyncio.Semaphore(concurrency)

    async def limited_call(attempt: Attempt) -> Any:
        async with slots:
            return await call(attempt)

    return limited_call


def _timed(node: Node, call: Call, seconds: float) -> Call:
    async def timed_call(attempt: Attempt) -> Any:
        timeout = None
        try:
            async with node.run.clock.timeout(seconds) as timeout:
                return await call(attempt)
        except TimeoutError as error:
            if timeout is not None and timeout.expired():
                error.args = (f"{node.id!r} did not finish within its timeout of {seconds:g} s",)
            raise

    return timed_call


def _rate_limited(node: Node, call: Call, limit: RateLimit, *, is_gated: bool) -> Call:
    queue, clock = asyncio.Lock(), node.run.clock

    async def rate_limited_call(attempt: Attempt) -> Any:
        async with queue:
            while True:
                if is_gated:  # or calls would gather behind a restart, and then start together
                    await node.life.ensure_open(attempt)
                if (next_start := limit.try_start(clock)) is None:
                    break
                await clock.sleep(max(0.0, next_start - clock.monotonic()))
        return await call(attempt)

    return rate_limited_call


class _PermitVoided(BaseException):
    """The breaker changed its state while an admitted call waited for its turn."""


class _Circuit:
    """Does the waiting for a node's breaker."""

    def __init__(self, node: Node, options: CircuitBreakerOptions) -> None:
        self._node = node
        self._clock = node.run.clock
        self._breaker = node.run.breakers.setdefault(
            node.id, CircuitBreaker(options, self._announce)
        )
        self._breaker.on_change = self._announce
        self._counts = options.error_filter(node.spec.effective_policy)
        self._probe_ended = asyncio.Event()
        self._last_error: BaseException | None = None

    def admitting(self, call: Call) -> Call:
        async def admitted_call(attempt: Attempt) -> Any:
            while True:
                attempt.permit = permit = await self._permit()
                failed = None
                try:
                    result = await call(attempt)
                    failed = False
                    return result
                except _PermitVoided:
                    continue
                except Exception as error:
                    failed = self._counts_against(error) or None
                    raise
                finally:
                    self._record(permit, failed)

        return admitted_call

    def rechecking(self, call: Call) -> Call:
        async def rechecked_call(attempt: Attempt) -> Any:
            if attempt.permit is None or not self._breaker.is_current(attempt.permit):
                raise _PermitVoided
            return await call(attempt)

        return rechecked_call

    async def _permit(self) -> int:
        breaker = self._breaker
        while (permit := breaker.admit(now := self._clock.monotonic())) is None:
            is_open = breaker.state is CircuitState.OPEN
            if is_open:
                self._give_up_if_due(now)
            if breaker.options.when_open == "reject":
                raise CircuitOpenError(
                    f"The circuit breaker of {self._node.id!r} is open, so the node was not called. "
                    'Give CircuitOpenError a rule in the policy, or use when_open="wait".'
                ) from self._last_error
            if is_open:
                await self._clock.sleep(min(breaker.probe_at, breaker.give_up_at) - now)
            else:
                await self._wait_for_probe(breaker.give_up_at - now)
        return permit

    async def _wait_for_probe(self, time_left: float) -> None:
        self._probe_ended.clear()
        if not 0 < time_left < math.inf:
            # A breaker that no item has asked for a long time still gets one probe.
            await self._probe_ended.wait()
            return
        with suppress(TimeoutError):
            async with self._clock.timeout(time_left):
                await self._probe_ended.wait()
                return
        self._give_up_if_due(self._clock.monotonic())

    def _counts_against(self, error: Exception) -> bool:
        cause = cause_of(error)
        if isinstance(error, NodeFailure) and error.fatal:
            return False
        try:
            counts = isinstance(cause, Exception) and bool(self._counts(cause))
        except Exception as own_error:
            raise blame(
                self._node, own_error, "The test of which errors count raised this."
            ) from None
        if counts:
            self._last_error = cause
        return counts

    def _record(self, permit: int, failed: bool | None) -> None:
        now, was_current = self._clock.monotonic(), self._breaker.is_current(permit)
        self._breaker.record(permit, failed, now)
        self._probe_ended.set()
        if failed and was_current:
            self._give_up_if_due(now)

    def _give_up_if_due(self, now: float) -> None:
        if now >= self._breaker.give_up_at:
            error = CircuitOpenError(
                f"The circuit breaker of {self._node.id!r} has not closed for its max_open_duration "
                f"of {self._breaker.options.max_open_duration}. Check the service that the node "
                "calls, or allow longer."
            )
            error.__cause__ = self._last_error
            raise blame(self._node, error)

    def _announce(self, state: CircuitState) -> None:
        node = self._node
        node.circuit_opens += state is CircuitState.OPEN
        level = logging.WARNING if state is CircuitState.OPEN else logging.INFO
        node.services.logger.log(
            level, "The circuit breaker of %r is %s", node.id, state, extra={"node_id": node.id}
        )
        node.announce("npipeline_circuit_changed", node_id=node.id, state=state)
