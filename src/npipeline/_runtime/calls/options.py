"""Wraps an item node's call in what its options ask for, such as a timeout or a rate limit, and no more."""

from __future__ import annotations

import asyncio
import types
from collections.abc import Awaitable, Callable, Generator
from contextvars import ContextVar
from typing import Any

from npipeline._clock import Clock
from npipeline._graph.code import may_be_async, written_function
from npipeline._graph.specs import NodeKind, NodeSpec
from npipeline._resilience.policy import may_hold_back
from npipeline._runtime.calls.circuit import Circuit
from npipeline._runtime.calls.step import Wait
from npipeline._runtime.core.tasks import GRACE_SECONDS
from npipeline._runtime.nodes.invocation import Call, Invocation
from npipeline._runtime.nodes.node import Node
from npipeline._runtime.nodes.opening import ensure_open, while_open

# The first attempts are all watched, so that a short run is timed in full.
_ATTEMPTS_BEFORE_SAMPLING = 256
# A failing run waits for a thread or a worker anyway, so ending its grace would only lose the result.
_GRACE_OF_UNSTOPPABLE_CALLS = 3600.0
_TRANSFORMING = frozenset({NodeKind.TRANSFORM, NodeKind.FILTER, NodeKind.FLAT_MAP})


def wait_for(node: Node) -> Wait | None:
    """Return a wrapper for the node's timeout, and for letting a call with effects finish in a failure."""
    spec = node.spec
    if spec.executor is not None:  # the worker times the call, and a chunk is always waited for
        return None
    timeout = None if spec.timeout is None else Timeout(node, spec.timeout)
    # With `once=`, `with_options` protects the call together with its save.
    if not spec.may_have_effects or node.plan.protects_awaits or spec.once is not None:
        return timeout
    protect = _protection(node)
    return protect if timeout is None else lambda call: protect(timeout(call))


def needs_admission(node: Node) -> bool:
    """Whether a call may have to wait for the store, a restart, a rate limit, a slot or a resume."""
    is_gated = node.spec.once is not None or _waits_after_stop(node)
    return is_gated or _is_restartable(node) or _is_throttled(node) or _shares_slots(node)


def with_options(
    node: Node, call: Call, wait: Wait | None, circuit: Circuit | None, slots: int
) -> Call:
    """Wrap `call` in what the node needs.

    From the outside in: saved result, breaker, concurrency, rate limit, stop, restart, save, timeout.
    """
    once = None
    if node.spec.once is not None:
        # The codec is slow to import, and most pipelines never need it.
        from npipeline._runtime.calls.once import Once

        once = Once(node)
    if wait is not None:
        call = _waited_for(wait, call)
    if once is not None:
        call = once.saving(call)
        if node.spec.may_have_effects:
            call = _waited_for(_protection(node), call)
    if circuit is not None:
        call = circuit.rechecking(call)
    if _is_restartable(node):
        call = while_open(call)
    if _waits_after_stop(node):
        call = _not_after_stop(node, call)
    if _is_throttled(node) and not node.spec.paces_requests:
        call = _throttled(call)
    if _shares_slots(node):
        call = one_of(slots, call)
    if circuit is not None:
        call = circuit.admitting(call)
    return call if once is None else once.reusing(call)


def one_of(concurrency: int, call: Call) -> Call:
    """Wrap `call` so that at most `concurrency` calls run at once, across all of a composite's children."""
    slots = asyncio.Semaphore(concurrency)

    async def limited_call(invocation: Invocation) -> Any:
        await invocation.acquire(slots)
        try:
            return await call(invocation)
        finally:
            slots.release()

    return limited_call


async def wait_for_turn(invocation: Invocation) -> None:
    """Wait until the node's rate limit allows a call, and any pause that a service asked for is over."""
    node = invocation.node
    clock, limit = node.run.clock, node.spec.rate_limit
    while True:
        # Otherwise calls would pile up behind a restart, and start together. But a restart waits for
        # the calls under way, so a request that one of them makes must not wait for the restart.
        if _is_restartable(node) and not node.spec.paces_requests:
            await ensure_open(invocation)
        if (pause := node.lifecycle.paused_until - clock.monotonic()) > 0:
            await invocation.back_off(pause)
        elif limit is None or (next_start := limit.try_start(clock)) is None:
            return
        else:
            await invocation.park(clock.sleep(max(0.0, next_start - clock.monotonic())))


async def wait_in_queue(invocation: Invocation, queue: asyncio.Lock) -> None:
    """Wait for a turn, after those that began to wait earlier."""
    await invocation.acquire(queue)
    try:
        await wait_for_turn(invocation)
    finally:
        queue.release()


class Sampling:
    """Shows only every n-th attempt to watchers that sample, so that the others can be direct calls."""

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


def _protection(node: Node) -> Wait:
    spec, protecting = node.spec, node.run.canceller.protecting
    seconds, is_last = spec.timeout or GRACE_SECONDS, spec.kind is NodeKind.SINK
    if spec.once is not None and (
        spec.executor or not may_be_async(written_function(node.plan.code))
    ):
        seconds = _GRACE_OF_UNSTOPPABLE_CALLS
    return lambda call: protecting(call, seconds, is_last=is_last)


def _waits_after_stop(node: Node) -> bool:
    """Whether a stop leaves the node's next items for the resume.

    A checkpoint saves nothing from inside a composite that runs per item, so a resume would repeat the
    calls that an item had made there. Such a composite therefore keeps whole items waiting at its entry.
    """
    return node.job_state is not None and any(_is_costly(each.spec) for each in node.subtree())


def _is_costly(spec: NodeSpec) -> bool:
    return not spec.idempotent and spec.kind in _TRANSFORMING


def _not_after_stop(node: Node, call: Call) -> Call:
    stop, job_state = node.run.stop, node.job_state
    assert job_state is not None

    async def call_unless_stopped(invocation: Invocation) -> Any:
        if stop.cancelled and not job_state.must_drain.is_set():
            job_state.left_for_resume += 1
            try:
                await invocation.park(job_state.must_drain.wait())
            finally:
                job_state.left_for_resume -= 1
        return await call(invocation)

    return call_unless_stopped


def _waited_for(wait: Wait, call: Call) -> Call:
    return lambda invocation: wait(call(invocation))


def _throttled(call: Call) -> Call:
    queue = asyncio.Lock()

    async def throttled_call(invocation: Invocation) -> Any:
        await wait_in_queue(invocation, queue)
        return await call(invocation)

    return throttled_call


def _is_restartable(node: Node) -> bool:
    return node.plan.may_restart and node.lifecycle.matters and node.spec.is_item_node


def _is_throttled(node: Node) -> bool:
    spec = node.spec
    return (
        spec.rate_limit is not None or spec.paces_requests or may_hold_back(spec.effective_policy)
    )


def _shares_slots(node: Node) -> bool:
    spec = node.spec
    is_sent_alone = spec.admits_each_call or spec.once is not None
    has_limit = spec.concurrency is not None if spec.executor is None else is_sent_alone
    return node.plan.per_item and has_limit


_NOT_BEGUN: Any = object()
# A timer fires this often within one timeout. If it fires late, something blocked the event loop.
_BEATS_PER_TIMEOUT = 50
_LEAST_BLOCK_SECONDS = 0.002


_TIMER: ContextVar[asyncio.Timeout] = ContextVar("npipeline.timer")


async def outside_timeout(wait: Callable[[], Awaitable[None]]) -> None:
    """Stop the timer of the current call's `Timeout` during `wait()`, in a node that paces requests."""
    await asyncio.sleep(0)  # A call gets its timer only when it first waits.
    timer, now = _TIMER.get(), asyncio.get_running_loop().time
    left = (timer.when() or 0) - now()
    timer.reschedule(None)
    await wait()
    timer.reschedule(now() + left)


class _TimedCall:
    """A call that is waiting under a timeout. `own_seconds` is how long it ran since the last timer."""

    def __init__(self, timeout: asyncio.Timeout) -> None:
        self.timeout = timeout
        self.own_seconds = 0.0

    @types.coroutine
    def go_on(self, steps: Any, waits_for: Any) -> Generator[Any, Any, Any]:
        """Do what `await` does, and time the call's own code. Its first step may already have run."""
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
    """Applies one node's `timeout=`. A call that takes longer is cancelled, and `TimeoutError` is raised.

    Time during which other code blocked the event loop does not count against the call.
    """

    def __init__(self, node: Node, seconds: float) -> None:
        self._node_id = node.id
        self._can_be_stopped = node.spec.paces_requests
        self._seconds = seconds
        self._clock = node.run.clock
        # Blocking takes no time on a virtual clock, and such a clock must see a call from its start.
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
                if self._can_be_stopped:
                    _TIMER.set(timeout)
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
