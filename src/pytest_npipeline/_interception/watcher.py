"""Records one run's calls, strikes them with its faults, and stops them all after a crash."""

from __future__ import annotations

import asyncio
import functools
import inspect
import threading
from collections import defaultdict
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Hashable, Iterable
from contextlib import aclosing
from typing import Any, TypeAlias, TypeVar

from npipeline.extend import NO_ITEM
from pytest_npipeline._harness.recording import Recording
from pytest_npipeline._interception.call import (
    ENGINE,
    Call,
    CallDetails,
    EngineOperation,
    NamedOperation,
    calling_lines,
)
from pytest_npipeline._interception.dependencies import Dependency
from pytest_npipeline._interception.live import (
    ENGINE_CALL,
    NO_REPLY,
    LiveCall,
    async_stream,
    followed,
    stream,
)
from pytest_npipeline._patching import work_of_caller
from pytest_npipeline._support.awaiting import awaited
from pytest_npipeline._virtual_time.loop import time_left
from pytest_npipeline.adapters import INTERCEPTOR, Operation

_T = TypeVar("_T")


class CallWatcher:
    """The interceptor of one run. Once the run is over it lets calls pass, unless it crashed."""

    def __init__(self, recording: Recording, dependencies: Iterable[Dependency]) -> None:
        self.calls: list[Call] = []
        self.tasks: set[asyncio.Future[Any]] = set()
        """The unfinished ones that the run made outside any call, if it runs on the caller's loop."""
        self.is_over = False
        self.recording = recording
        self._named = {(id(each.subject), each.function): each for each in dependencies}
        self._counts: dict[str, int] = defaultdict(int)
        self._lock = threading.Lock()

    @staticmethod
    def current() -> CallWatcher | None:
        """That of the run which the caller belongs to. None inside a call."""
        watcher = INTERCEPTOR.get()
        if not isinstance(watcher, CallWatcher) or watcher._lets_calls_pass():
            return None
        return watcher

    def named(self, subject: object, method: str) -> Dependency | None:
        return self._named.get((id(subject), method)) or self._named.get((id(subject), None))

    def call(
        self,
        operation: Operation,
        proceed: Callable[[], _T],
        wait_for: Callable[[Awaitable[Any]], Any] | None,
    ) -> _T:
        if self._lets_calls_pass():
            return proceed()
        live = self.begin(operation, can_wait=wait_for is not None)
        live.wait_for = wait_for
        with live:
            reply: _T = live.strike_now("before")
            if reply is not NO_REPLY:
                return reply
            with live.inside():
                reply = proceed()
            if inspect.iscoroutine(reply):  # a plain function in front of an async one
                return live.finish_later(reply)  # type: ignore[return-value]
            live.note_reply(reply)
            other: _T = live.strike_now("after", reply)
            return followed(live, reply) if other is NO_REPLY else other

    async def call_async(self, operation: Operation, proceed: Callable[[], Awaitable[_T]]) -> _T:
        if self._lets_calls_pass():
            return await proceed()
        with self.begin(operation, can_wait=True) as live:
            reply: _T = await live.strike("before")
            return followed(live, await live.finish(proceed)) if reply is NO_REPLY else reply

    def begin(self, operation: Operation, *, can_wait: bool) -> LiveCall:
        """Record a call, and claim the faults that are due on it. Raises after a crash."""
        recording = self.recording
        recording.injector.raise_if_crashed()
        call, index = self._describe(operation)
        if can_wait:
            call.details.slow_phases = ("before", "after")
            call.details.time_left = time_left()
        # What `define` calls is listed, but is not numbered or struck: no policy is in force yet.
        is_running = call.details.purpose is not None
        with self._lock:
            call.details.number = self._counts[call.name]
            self._counts[call.name] += is_running
            self.calls.append(call)
            due = recording.injector.claim(call, index) if is_running else []
        return LiveCall(recording, call, due)

    async def abandon(self) -> None:
        """Lose what the run's calls left uncommitted, as the death of the process would."""
        for call in reversed(self.calls):
            await awaited(call.details.operation.abandon())

    def _lets_calls_pass(self) -> bool:
        return self.is_over and self.recording.injector.crash is None

    def _describe(self, operation: Operation) -> tuple[Call, int | None]:
        recording, work, outer = self.recording, work_of_caller(), ENGINE_CALL.get()
        purpose: str
        node_id, purpose, attempt = work or ("", "open", None)
        record, index = recording.nodes.get(node_id), None
        item: Any = NO_ITEM
        key: Hashable = None
        origins: frozenset[tuple[str, int]] = frozenset()
        if attempt is not None and record is not None and purpose in ("item", "read"):
            key, item = attempt.key, record.arrived.get(attempt.key, NO_ITEM)
            index = None if key is None else record.index_of(key)
            origins = origins if attempt.provenance is None else attempt.provenance.origins()
        if isinstance(operation, EngineOperation):
            node_id, item, index = operation.node_id or node_id, operation.item, None
            key, purpose = object(), ENGINE
        elif outer is not None and outer.outcome == "unfinished":
            outer.details.is_delegated = True
            node_id, item, index = outer.node_id, outer.item, None
            key, purpose = outer.details.key, ENGINE
        details = CallDetails(
            operation,
            order=next(recording.order),
            number=0,
            purpose=None if recording.graph is None else purpose,
            key=key,
            origins=origins,
            lines=calling_lines(),
        )
        if isinstance(operation, NamedOperation):
            operation.keep_copies(recording.context.copy)
        call = Call(
            operation.dependency,
            operation.method,
            operation.args,
            operation.kwargs,
            node_id,
            item,
            recording.clock.monotonic(),
            details=details,
        )
        return call, index


Describe: TypeAlias = Callable[[CallWatcher, tuple[Any, ...], dict[str, Any]], Operation | None]
"""Gives the operation for a call's arguments, or None if this run does not watch it."""


def watched(function: Callable[..., Any], describe: Describe, is_async: bool = False) -> Any:
    def operation_for(args: Any, kwargs: Any) -> tuple[CallWatcher, Operation] | None:
        watcher = CallWatcher.current()
        operation = None if watcher is None else describe(watcher, args, kwargs)
        return None if watcher is None or operation is None else (watcher, operation)

    def sync(*args: Any, **kwargs: Any) -> Any:
        if (found := operation_for(args, kwargs)) is None:
            return function(*args, **kwargs)
        return found[0].call(found[1], lambda: function(*args, **kwargs), None)

    async def asynchronous(*args: Any, **kwargs: Any) -> Any:
        if (found := operation_for(args, kwargs)) is None:
            return await function(*args, **kwargs)
        return await found[0].call_async(found[1], lambda: function(*args, **kwargs))

    def generator(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        values = function(*args, **kwargs)
        if (found := operation_for(args, kwargs)) is None:
            return (yield from values)
        return (yield from stream(found[0].begin(found[1], can_wait=False), values))

    async def async_generator(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, None]:
        values = function(*args, **kwargs)
        if (found := operation_for(args, kwargs)) is not None:
            values = async_stream(found[0].begin(found[1], can_wait=True), values)
        async with aclosing(values):
            async for value in values:
                yield value

    wrapper: Callable[..., Any] = sync
    if is_async or inspect.iscoroutinefunction(function):
        wrapper = asynchronous
    elif inspect.isgeneratorfunction(function):
        wrapper = generator
    elif inspect.isasyncgenfunction(function):
        wrapper = async_generator
    return functools.wraps(function, updated=())(wrapper)
