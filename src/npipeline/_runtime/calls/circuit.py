"""Holds a node's calls back while its circuit breaker is open, and tells the breaker their results."""

from __future__ import annotations

import asyncio
import logging
import math
from contextlib import suppress
from typing import Any

from npipeline._errors import CircuitOpenError
from npipeline._resilience.breaker import CircuitBreaker, CircuitBreakerOptions, CircuitState
from npipeline._runtime.core.failure import NodeFailure, cause_of, fatal
from npipeline._runtime.nodes.invocation import Call, Invocation
from npipeline._runtime.nodes.node import Node

_CLOSED = CircuitState.CLOSED  # looking up an enum's member costs as much as a cheap node


class _PermitVoided(BaseException):
    """The breaker changed its state while an admitted call waited for its turn."""


class Circuit:
    """Connects one node to its circuit breaker. Each call needs a permit, and reports how it ended."""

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

    def permit(self) -> int | None:
        """Return a permit if the breaker is closed, or None if the call may have to wait."""
        breaker = self._breaker
        return breaker.admit(0.0) if breaker.state is _CLOSED else None

    def succeeded(self, permit: int) -> None:
        if not self._breaker.is_at_rest:
            self._record(permit, False)

    def failed(self, permit: int, error: BaseException) -> None:
        counts = False
        try:
            counts = isinstance(error, Exception) and self._counts_against(error)
        finally:
            self._record(permit, counts or None)

    def admitting(self, call: Call) -> Call:
        async def admitted_call(invocation: Invocation) -> Any:
            while True:
                invocation.permit = permit = await self._wait_for_permit(invocation)
                try:
                    result = await call(invocation)
                except BaseException as error:
                    self.failed(permit, error)
                    if not isinstance(error, _PermitVoided):
                        raise
                else:
                    self.succeeded(permit)
                    return result

        return admitted_call

    def rechecking(self, call: Call) -> Call:
        async def rechecked_call(invocation: Invocation) -> Any:
            if invocation.permit is None or not self._breaker.is_current(invocation.permit):
                raise _PermitVoided
            return await call(invocation)

        return rechecked_call

    async def _wait_for_permit(self, invocation: Invocation) -> int:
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
                wake_at = min(breaker.probe_at, breaker.give_up_at)
                await invocation.back_off(wake_at - now)
            else:
                await invocation.park(self._wait_for_probe(breaker.give_up_at - now))
        return permit

    async def _wait_for_probe(self, time_left: float) -> None:
        self._probe_ended.clear()
        if not 0 < time_left < math.inf:
            # A breaker that has had no calls for a long time still gets one probe.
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
            raise fatal(
                self._node.plan, own_error, "The test of which errors count raised this.", "policy"
            ) from None
        if counts:
            self._last_error = cause
        return counts

    def _record(self, permit: int, failed: bool | None) -> None:
        breaker, now = self._breaker, self._clock.monotonic()
        was_current = failed and breaker.is_current(permit)
        if breaker.state is not CircuitState.CLOSED:
            self._probe_ended.set()
        breaker.record(permit, failed, now)
        if was_current:
            self._give_up_if_due(now)

    def _give_up_if_due(self, now: float) -> None:
        if now >= self._breaker.give_up_at:
            error = CircuitOpenError(
                f"The circuit breaker of {self._node.id!r} has not closed for its max_open_duration "
                f"of {self._breaker.options.max_open_duration}. Check the service that the node "
                "calls, or allow longer."
            )
            error.__cause__ = self._last_error
            raise fatal(self._node.plan, error)

    def _announce(self, state: CircuitState) -> None:
        node = self._node
        node.counts.circuit_opens += state is CircuitState.OPEN
        level = logging.WARNING if state is CircuitState.OPEN else logging.INFO
        node.services.logger.log(
            level, "The circuit breaker of %r is %s", node.id, state, extra={"node_id": node.id}
        )
        node.announce("npipeline_circuit_changed", node_id=node.id, state=state)
