"""Limits the time of a call. Time for which other code blocked the event loop is not counted."""

from __future__ import annotations

import asyncio
import types
from collections.abc import Awaitable, Generator
from typing import Any

from npipeline._clock import Clock
from npipeline._runtime.core.node import Node

_NOT_BEGUN: Any = object()
# Blocking is noticed as the lateness of a timer, which rings this often within one timeout.
_BEATS_PER_TIMEOUT = 50
_LEAST_BLOCK_SECONDS = 0.002


class _TimedCall:
    """A call that has had to wait. `own_seconds` is how long it ran itself since the last beat."""

    def __init__(self, timeout: asyncio.Timeout) -> None:
        self.timeout = timeout
        self.own_seconds = 0.0

    @types.coroutine
    def go_on(self, steps: Any, waits_for: Any) -> Generator[Any, Any, Any]:
        """What `await` does, for a call whose first step may have been taken."""
        now = asyncio.get_running_loop().time
        while True:
            resume, value = steps.send, None
            if waits_for is not _NOT_BEGUN:
                try:
                    value = yield waits_for
                except BaseException as error:
                    resume, value = steps.throw, error
            began = now()
            try:
                waits_for = resume(value)
            except StopIteration as stop:
                return stop.value
            self.own_seconds += now() - began


class Timeout:
    """One node's `timeout=`. Past it, the call is cancelled and `TimeoutError` is raised."""

    def __init__(self, node: Node, seconds: float) -> None:
        self._node_id = node.id
        self._seconds = seconds
        self._clock = node.run.clock
        # Blocking takes no virtual time, and such a clock must see a call from its start.
        self._is_real = type(self._clock) is Clock
        self._waiting: dict[_TimedCall, None] = {}
        self._beat: asyncio.TimerHandle | None = None

    async def __call__(self, call: Awaitable[Any]) -> Any:
        steps: Any = call if type(call) is types.CoroutineType else _as_coroutine(call)
        if not self._is_real:
            return await self._wait_for(steps, _NOT_BEGUN, self._seconds)
        began = self._clock.monotonic()
        try:
            waits_for = steps.send(None)
        except StopIteration as stop:
            return stop.value  # it never waited, so it needed no timer
        left = self._seconds - (self._clock.monotonic() - began)
        return await self._wait_for(steps, waits_for, left)

    async def _wait_for(self, steps: Any, waits_for: Any, seconds: float) -> Any:
        timeout = None
        try:
            async with self._clock.timeout(seconds) as timeout:
                timed = _TimedCall(timeout)
                self._waiting[timed] = None
                if self._beat is None and self._is_real:
                    self._schedule_beat()
                try:
                    return await timed.go_on(steps, waits_for)
                finally:
                    del self._waiting[timed]
                    if not self._waiting and self._beat is not None:
                        self._beat.cancel()
                        self._beat = None
        except TimeoutError as error:
            if timeout is not None and timeout.expired() and type(error) is TimeoutError:
                error.args = (
                    f"{self._node_id!r} did not finish within its timeout of {self._seconds:g} s",
                )
            raise

    def _schedule_beat(self) -> None:
        loop = asyncio.get_running_loop()
        due = loop.time() + max(self._seconds / _BEATS_PER_TIMEOUT, _LEAST_BLOCK_SECONDS)
        self._beat = loop.call_at(due, self._extend_timeouts, due)

    def _extend_timeouts(self, due: float) -> None:
        now = asyncio.get_running_loop().time()
        for timed in self._waiting:
            blocked, timed.own_seconds = now - due - timed.own_seconds, 0.0
            deadline = timed.timeout.when()
            if blocked > _LEAST_BLOCK_SECONDS and deadline and not timed.timeout.expired():
                timed.timeout.reschedule(min(deadline + blocked, now + self._seconds))
        self._schedule_beat()


async def _as_coroutine(call: Awaitable[Any]) -> Any:
    return await call
