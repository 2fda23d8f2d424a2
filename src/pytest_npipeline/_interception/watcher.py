"""Records the calls of one run, injects its faults into them, and stops them all after a crash."""

from __future__ import annotations

import asyncio
import functools
import inspect
import threading
from collections import defaultdict
from collections.abc import (
    AsyncGenerator,
    Awaitable,
    Callable,
    Collection,
    Generator,
    Hashable,
    Sequence,
)
from concurrent.futures import Future
from contextlib import AbstractContextManager, aclosing, nullcontext
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from npipeline.extend import NO_ITEM
from pytest_npipeline._interception.call import (
    FRAMEWORK,
    Call,
    CallDetails,
    FrameworkOperation,
    NamedOperation,
)
from pytest_npipeline._interception.dependencies import Dependency
from pytest_npipeline._interception.injection import Injector
from pytest_npipeline._interception.live import (
    FRAMEWORK_CALL,
    NO_REPLY,
    LiveCall,
    async_stream,
    followed,
    stream,
)
from pytest_npipeline._interception.stack import errors_caught_in, lines_of, users_frames
from pytest_npipeline._interception.unseen import UnseenUses
from pytest_npipeline._patching import Setting
from pytest_npipeline._support.awaiting import awaited
from pytest_npipeline._virtual_time.loop import time_left
from pytest_npipeline.adapters import INTERCEPTOR, Operation

_T = TypeVar("_T")


@dataclass(frozen=True)
class Caller:
    """The part of a job that makes a call, and the piece of work that it makes the call for.

    Attributes:
        name: What findings call this part of the job. It becomes `Call.node_id`.
        purpose: "item", "read", "open" or "close". None means that the call gets no fault.
        item: The piece of work, if the job has such pieces.
        index: The number by which a fault's `item=` selects that piece.
        key: Equal for all the calls that are made for that piece.
        origins: The inputs of the job from which that piece was made.
    """

    name: str = ""
    purpose: str | None = "item"
    item: Any = NO_ITEM
    index: int | None = None
    key: Hashable = None
    origins: frozenset[tuple[str, int]] = frozenset()


class Callers:
    """Tells a `CallWatcher` who is calling. This base class treats the whole job as one caller."""

    def __init__(self, name: str = "") -> None:
        self._name = name

    def identify(self) -> Caller:
        """Return the caller that the running code belongs to."""
        return Caller(self._name)

    def carry_to_thread(self) -> AbstractContextManager[object]:
        """Return a context manager that makes a new thread part of the present caller."""
        return nullcontext()

    def copy(self, arguments: _T) -> _T:
        """Copy a call's arguments for its record. This base class keeps the objects themselves."""
        return arguments


class CallWatcher:
    """The interceptor of one run. Once the run is over, it lets calls pass, unless the run crashed."""

    def __init__(
        self, injector: Injector, dependencies: Sequence[Dependency], callers: Callers
    ) -> None:
        self.injector = injector
        self.dependencies = dependencies
        self.callers = callers
        self.calls: list[Call] = []
        self.tasks: set[asyncio.Future[Any]] = set()
        """The unfinished tasks that the run started outside any call. See `following_tasks`."""
        self.threads: set[threading.Thread | Future[Any]] = set()
        """The threads that the run started outside any call, and its unfinished jobs in thread pools."""
        self.is_over = False
        self.unseen: UnseenUses | None = None
        """Collects what the run uses outside any watched call. Set it before entering `intercepting`."""
        self.wrappers: Collection[Dependency] = ()
        """The dependencies inside which the calls to libraries and to other fakes are still watched."""
        self.on_reply: Callable[[NamedOperation, Any], None] = lambda operation, reply: None
        self._named = {(id(each.subject), each.function): each for each in dependencies}
        self._counts: dict[str, int] = defaultdict(int)
        self._lock = threading.Lock()

    def active(self) -> Setting:
        """Return a context manager in which calls, and new tasks and threads, belong to this run."""
        return Setting(INTERCEPTOR, self)

    @staticmethod
    def current() -> CallWatcher | None:
        """Return the watcher of the run that the calling code belongs to. Inside a call, return None."""
        watcher = INTERCEPTOR.get()
        if not isinstance(watcher, CallWatcher) or watcher._lets_calls_pass():
            return None
        return watcher

    @staticmethod
    def around() -> CallWatcher | None:
        """Do what `current` does, but also inside a call of one of the `wrappers`."""
        inside = INTERCEPTOR.get()
        if isinstance(inside, _InsideWrapper):
            return None if inside.watcher._lets_calls_pass() else inside.watcher
        return CallWatcher.current()

    def follow(self, task: asyncio.Future[Any]) -> None:
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)

    def running_threads(self) -> list[threading.Thread | Future[Any]]:
        return [each for each in list(self.threads) if isinstance(each, Future) or each.is_alive()]

    def named(self, subject: object, method: str) -> Dependency | None:
        """Return the dependency that a call of `subject` counts for, if the call is to be watched."""
        if type(subject) is Dependency:
            found = subject if subject in self.dependencies else None
        else:
            found = self._named.get((id(subject), method)) or self._named.get((id(subject), None))
        is_nested = isinstance(INTERCEPTOR.get(), _InsideWrapper)
        return None if found is None or (is_nested and found.is_named) else found

    def stop_watching(self, subject: object) -> None:
        """Let the calls of this object pass from now on, unless the test has named it."""
        if (found := self._named.get((id(subject), None))) is not None and not found.is_named:
            self._named.pop((id(subject), None), None)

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
            reply: _T = live.inject_now("before")
            if reply is not NO_REPLY:
                return reply
            with live.inside():
                reply = proceed()
            if inspect.iscoroutine(reply):
                # A plain function has returned the coroutine of an async one.
                return live.finish_later(reply)  # type: ignore[return-value]
            live.note_reply(reply)
            other: _T = live.inject_now("after", reply)
            return followed(live, reply) if other is NO_REPLY else other

    async def call_async(self, operation: Operation, proceed: Callable[[], Awaitable[_T]]) -> _T:
        if self._lets_calls_pass():
            return await proceed()
        with self.begin(operation, can_wait=True) as live:
            reply: _T = await live.inject("before")
            return followed(live, await live.finish(proceed)) if reply is NO_REPLY else reply

    def begin(self, operation: Operation, *, can_wait: bool) -> LiveCall:
        """Record a call, and claim the faults that are due in it.

        After a crash, raise `InjectedCrash`.
        """
        self.injector.raise_if_crashed()
        caller = self._identify(operation)
        call = self._describe(operation, caller)
        if can_wait and operation.can_be_slow:
            call.details.slow_phases = ("before", "after")
            call.details.time_left = time_left()
        # A call with no purpose is listed, but it is not numbered and gets no fault.
        is_running = call.details.purpose is not None
        with self._lock:
            call.details.number = self._counts[call.name]
            self._counts[call.name] += is_running
            self.calls.append(call)
            due = self.injector.claim(call, caller.index) if is_running else []
        live = LiveCall(self.injector, call, due)
        if isinstance(operation, NamedOperation):
            live.on_reply = functools.partial(self.on_reply, operation)
            if operation.named in self.wrappers and not operation.reliable:
                live.inner_interceptor = _InsideWrapper(self)
        return live

    async def abandon(self) -> None:
        """Discard what the run's calls left uncommitted, as the death of the process would."""
        for call in reversed(self.calls):
            await awaited(call.details.operation.abandon())

    def _lets_calls_pass(self) -> bool:
        return self.is_over and self.injector.crash is None

    def _identify(self, operation: Operation) -> Caller:
        caller, outer = self.callers.identify(), FRAMEWORK_CALL.get()
        if isinstance(operation, FrameworkOperation):
            name, item, key = operation.node_id or caller.name, operation.item, object()
        elif outer is not None and outer.outcome == "unfinished":
            outer.details.is_delegated = True
            name, item, key = outer.node_id, outer.item, outer.details.key
        else:
            return caller
        return Caller(name, caller.purpose and FRAMEWORK, item, None, key, caller.origins)

    def _describe(self, operation: Operation, caller: Caller) -> Call:
        frames = users_frames()
        details = CallDetails(
            operation,
            order=next(self.injector.order),
            number=0,
            purpose=caller.purpose,
            key=caller.key,
            origins=caller.origins,
            lines=lines_of(frames),
            caught=errors_caught_in(frames),
            index=caller.index,
        )
        if isinstance(operation, NamedOperation):
            operation.keep_copies(self.callers.copy)
        return Call(
            operation.dependency,
            operation.method,
            operation.args,
            operation.kwargs,
            caller.name,
            caller.item,
            self.injector.clock.monotonic(),
            details=details,
        )


class _InsideWrapper:
    """The interceptor inside a call of a named client, or of a wrapper around a client."""

    def __init__(self, watcher: CallWatcher) -> None:
        self.watcher = watcher

    def call(
        self,
        operation: Operation,
        proceed: Callable[[], _T],
        wait_for: Callable[[Awaitable[Any]], Any] | None,
    ) -> _T:
        return self.watcher.call(operation, proceed, wait_for)

    async def call_async(self, operation: Operation, proceed: Callable[[], Awaitable[_T]]) -> _T:
        return await self.watcher.call_async(operation, proceed)


Describe: TypeAlias = Callable[[CallWatcher, tuple[Any, ...], dict[str, Any]], Operation | None]
"""A function that returns the operation for a call, or None if this run does not watch the call."""


def watched(function: Callable[..., Any], describe: Describe, is_async: bool = False) -> Any:
    """Wrap a function so that its calls are intercepted. It stays sync, async or a generator."""

    def operation_for(args: Any, kwargs: Any) -> tuple[CallWatcher, Operation] | None:
        watcher = CallWatcher.around()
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
