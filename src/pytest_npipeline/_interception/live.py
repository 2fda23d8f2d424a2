"""Follows one call while it is under way, and carries out each kind of fault on it."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Generator
from contextvars import ContextVar
from types import TracebackType
from typing import Any, Self, TypeVar

from npipeline.extend import to_seconds
from pytest_npipeline._error_making import error_named, make_error, renewed
from pytest_npipeline._errors import InjectedCrash, InjectedFault
from pytest_npipeline._faults import Fault
from pytest_npipeline._interception.call import Call, FrameworkOperation, NamedOperation
from pytest_npipeline._interception.injection import ArmedFault, Injector
from pytest_npipeline._patching import Setting, outside_the_run
from pytest_npipeline._support.awaiting import awaited, finish_now
from pytest_npipeline.adapters import INTERCEPTOR, CallPhase, Interceptor, Operation

_T = TypeVar("_T")

NO_REPLY: Any = object()
"""`LiveCall.inject` returns this when no fault supplies a reply in place of the real one."""

FRAMEWORK_CALL: ContextVar[Call | None] = ContextVar("npipeline_engine_call", default=None)
"""The framework's call that the running code is inside, if there is one."""


class LiveCall:
    """A call that is under way. Leaving it as a context manager records how it ended."""

    def __init__(self, injector: Injector, call: Call, due: list[ArmedFault]) -> None:
        self.call = call
        self.wait_for: Callable[[Awaitable[Any]], Any] | None = None
        self.inner_interceptor: Interceptor | None = None
        """Gets the calls that are made inside this one. With None, they are part of this call."""
        self.on_reply: Callable[[Any], None] = lambda reply: None
        self._operation = call.details.operation
        self._clock = injector.clock
        self._injector = injector
        self._due = due
        self._outer = FRAMEWORK_CALL.get()
        self._goes_on_later = False

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._goes_on_later:
            self._goes_on_later = False
            return
        call = self.call
        while self._due:
            self._injector.release(self._due.pop())
        if error is not None and not isinstance(error, GeneratorExit):
            call.error = error
            call.outcome = "crash" if isinstance(error, InjectedCrash) else type(error).__name__
        elif call.outcome == "unfinished":
            call.outcome = "ok"
        if isinstance(self._operation, FrameworkOperation):
            self._injector.note_end(call.node_id, call.details.key, error)
        elif self._outer is not None:
            self._report_to_outer_call(self._outer.details.operation)

    def inside(self) -> Setting:
        """Return the context manager to make the real call in, which decides who sees the calls in it."""
        if isinstance(self._operation, FrameworkOperation):
            return Setting(FRAMEWORK_CALL, self.call)
        if self.inner_interceptor is not None:
            return Setting(INTERCEPTOR, self.inner_interceptor)
        return outside_the_run()

    def note_reply(self, reply: Any) -> None:
        self.call.took_effect = True
        self.call.outcome = self._operation.describe_reply(reply)
        self.on_reply(reply)

    def note_value(self) -> None:
        self.call.took_effect = True
        self.call.details.values += 1

    def raise_if_crashed(self) -> None:
        self._injector.raise_if_crashed()

    async def finish(self, proceed: Callable[[], Awaitable[_T]]) -> _T:
        """Make the real call, and then inject the faults that come after its effect."""
        self._injector.raise_if_crashed()  # The job may have crashed while this call was delayed.
        with self.inside():
            reply = await proceed()
        self.note_reply(reply)
        other: _T = await self.inject("after", reply)
        return reply if other is NO_REPLY else other

    def finish_later(self, coroutine: Awaitable[_T]) -> Coroutine[Any, Any, _T]:
        async def rest() -> _T:
            with self:
                return await self.finish(lambda: coroutine)

        self.go_on_later()
        self.call.details.slow_phases = ("after",)
        return rest()

    def go_on_later(self) -> None:
        """Keep the call open past the present `with` block. It ends when the next one is left."""
        self._goes_on_later = True

    def inject_now(self, moment: CallPhase | int, reply: Any = None) -> Any:
        """Do what `inject` does, for a sync call."""
        return finish_now(self.inject(moment, reply)) if self._due else NO_REPLY

    async def inject(self, moment: CallPhase | int, reply: Any = None) -> Any:
        """Fire the faults that are due in this phase, or after this many values of a generator.

        It raises a fault's error, or returns the reply that replaces the real one, or returns
        `NO_REPLY`.
        """
        call = self.call
        phase: CallPhase = "before" if moment in ("before", 0) else "after"
        for armed in [each for each in self._due if _moment_of(each.fault) == moment]:
            fault = armed.fault
            self._due.remove(armed)
            if fault.failure is not None and fault.failure not in self._operation.failures():
                self._injector.release(armed)  # The fault waits for a call that can have it.
                continue
            self._injector.fire(armed, call.node_id, call.item, call.details.origins, call)
            self._injector.release(armed)
            if fault.delay:
                await self._wait(armed, phase, reply)
            if fault.only_delays:
                continue
            call.injected = True
            self._injector.note_faulted_call(armed, call.node_id, call.details.key)
            with outside_the_run():
                return await self._answer(armed, phase, reply)
        return NO_REPLY

    async def _wait(self, armed: ArmedFault, phase: CallPhase, reply: Any) -> None:
        details = self.call.details
        details.delay = seconds = to_seconds(armed.fault.delay, "delay")
        if phase not in details.slow_phases:
            # Sync code holds up the whole loop, so only the clock moves.
            self._clock.skip_to(self._clock.monotonic() + seconds)
            return
        try:
            await self._awaited(self._clock.sleep(seconds))
        except asyncio.CancelledError as error:
            self.call.injected = True
            self._injector.blame(error, [armed])
            self._injector.note_faulted_call(armed, self.call.node_id, details.key)
            if phase == "after":
                with outside_the_run():
                    await self._awaited(self._operation.disrupt(error, phase, reply))
            raise

    async def _answer(self, armed: ArmedFault, phase: CallPhase, reply: Any) -> Any:
        fault, operation, call = armed.fault, self._operation, self.call
        if fault.reply:
            return await self._bad_reply(fault)
        if fault.failure is not None:
            is_refused = fault.failure == "expired_credentials"
            call.outcome = "401" if is_refused else fault.failure.replace("_", " ")
            try:
                return await self._awaited(operation.fail(fault.failure, reply))
            except Exception as raised:
                self._injector.blame(raised, [armed])
                raise
        status = fault.status or self._injector.checked(fault, lambda: self._status_for(fault))
        if status is not None:
            if not operation.statuses:
                return self._refuse(fault, f"has status=, but {call.name} is no HTTP call.")
            call.outcome = str(status)
            return await self._awaited(operation.reply_with(status, reply))
        error: BaseException | None
        if fault.crash:
            error = self._injector.begin_crash(fault)
        else:
            error = self._injector.checked(fault, lambda: self._make_error(fault, phase))
        if error is None:
            return NO_REPLY
        self._injector.blame(error, [armed])
        await self._awaited(operation.disrupt(error, phase, reply))
        raise error

    async def _bad_reply(self, fault: Fault) -> Any:
        operation = self._operation
        answer = operation.bad_reply if isinstance(operation, NamedOperation) else None
        if answer is None:
            problem = f"has reply=True, but no replies= of with_dependency() has {self.call.name}."
            return self._refuse(fault, problem)
        self.call.outcome = "bad reply"
        reply = answer()
        return await self._awaited(reply) if self.call.details.slow_phases else reply

    def _status_for(self, fault: Fault) -> int | None:
        error = error_named(fault.error) if isinstance(fault.error, str) else fault.error
        return self._operation.status_for(error) if isinstance(error, type) else None

    def _make_error(self, fault: Fault, phase: CallPhase) -> BaseException | None:
        operation = self._operation
        named = operation.named if isinstance(operation, NamedOperation) else None
        error = renewed(fault.error, [*(named.errors or ()), *named.refusals] if named else ())
        if error is InjectedFault and not isinstance(operation, FrameworkOperation):
            error = next(iter(operation.errors(phase)), error)
        if isinstance(error, str):
            error = error_named(error)
        real = operation.make_error(error, phase) if isinstance(error, type) else None
        return real if real is not None else make_error(error, f"injected at {self.call.name}")

    async def _awaited(self, value: Any) -> Any:
        if self.wait_for is not None and inspect.iscoroutine(value):
            return self.wait_for(value)
        return await awaited(value)

    def _refuse(self, fault: Fault, problem: str) -> Any:
        self._injector.refuse(fault, problem)
        return NO_REPLY

    def _report_to_outer_call(self, outer: Operation) -> None:
        assert isinstance(outer, FrameworkOperation)
        call = self.call
        if call.injected:
            outer.was_lost = True
        # A commit after a failed write saves nothing, unless it was the commit that failed.
        elif call.error is None and not self._operation.reliable and call.method != "commit":
            outer.was_lost = False


def _moment_of(fault: Fault) -> str | int:
    return fault.phase if fault.value is None else fault.value


def followed(live: LiveCall, reply: _T) -> _T:
    """Return a dependency's reply. If that is a generator, wrap it so that it can get faults too.

    The dependency may still hold the generator, so a reader that stops early does not close it.
    """
    is_generator = inspect.isgenerator(reply) or inspect.isasyncgen(reply)
    if not is_generator or not isinstance(live.call.details.operation, NamedOperation):
        return reply
    live.go_on_later()
    follow: Any = stream if inspect.isgenerator(reply) else async_stream
    values: _T = follow(live, reply, is_lent=True)
    return values


def stream(
    live: LiveCall, values: Generator[Any, Any, Any], *, is_lent: bool = False
) -> Generator[Any, Any, Any]:
    """Yield a generator's values as one call, with faults between them.

    A generator is lent if the dependency may still hold it. Such a generator is not closed.
    """
    stays_open = False
    with live:
        try:
            if (reply := live.inject_now("before")) is not NO_REPLY:
                return (yield from reply)
            sent = None
            while True:
                live.raise_if_crashed()
                live.inject_now(live.call.details.values)
                try:
                    with live.inside():
                        value = values.send(sent)
                except StopIteration as end:
                    live.note_reply(None)
                    live.inject_now("after")
                    return end.value
                live.note_value()
                sent = yield value
        except GeneratorExit:
            stays_open = is_lent
            raise
        finally:
            if not stays_open:
                with live.inside():
                    values.close()


async def async_stream(
    live: LiveCall, values: AsyncGenerator[Any, None], *, is_lent: bool = False
) -> AsyncGenerator[Any, None]:
    stays_open = False
    with live:
        try:
            if (reply := await live.inject("before")) is not NO_REPLY:
                values = _as_async(reply)
            while True:
                await live.inject(live.call.details.values)
                live.raise_if_crashed()
                with live.inside():
                    value = await anext(values, NO_REPLY)
                if value is NO_REPLY:
                    live.call.took_effect = True
                    await live.inject("after")
                    return
                live.note_value()
                yield value
        except GeneratorExit:
            stays_open = is_lent
            raise
        finally:
            if not stays_open:
                with live.inside():
                    await values.aclose()


async def _as_async(values: Any) -> AsyncGenerator[Any, None]:
    if hasattr(values, "__aiter__"):
        async for value in values:
            yield value
    else:
        for value in values:
            yield value
