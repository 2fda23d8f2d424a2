"""Teach the harness to watch a client library, and to make it fail as it really does.

An adapter patches the few methods through which a library reaches the outside. Each patch
describes its call as an `Operation`, and passes the real work to `intercept`:

```python
class Publish(Operation):
    def errors(self, phase):
        return [broker.Refused] if phase == "before" else [broker.NoReply]

def watch_broker():
    real = broker.Client.publish

    def publish(self, topic, body):
        operation = Publish("broker", "publish", (topic, body))
        return intercept(operation, lambda: real(self, topic, body))

    return mock.patch.object(broker.Client, "publish", publish)

def pytest_npipeline_adapters():        # in a conftest.py or a pytest plugin
    return [Adapter("broker", "broker", watch_broker)]
```

The harness does the rest: it tells the run's calls from the test's, numbers them, chooses the
faults, and stops every call after a crash. This module imports no client library.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Collection, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeAlias, TypeVar

__all__ = ["Adapter", "CallPhase", "Failure", "Operation", "intercept", "intercept_async"]

_T = TypeVar("_T")

CallPhase: TypeAlias = Literal["before", "after"]
"""Whether a fault comes before the call took effect (a refusal) or after (a lost reply)."""

Failure: TypeAlias = Literal[
    "cut_body", "ended_stream", "expired_credentials", "full_disk", "partial_batch"
]
"""A fault that is more than one error or status. The first two come after the call, and the rest before."""


@dataclass(frozen=True)
class Adapter:
    """How to watch one client library.

    Attributes:
        module: The adapter is used only once this module has been imported, before or in a run.
        dependency: The name that its operations carry, such as "http". Several may share one.
        patch: Gives a context manager that holds the library patched. It is entered for every
            run, so it should be quick, and never twice at once. Import the library in here.
        is_transient: Whether an error is one of the library's that passes with time: a transport
            error, 429 or 5xx. It gets any error at all. To skip an item for one is to lose it.
        unsupported: Returns None if the installed library can be watched in full. Otherwise it
            returns the reason, such as "broker 1.2 is installed, and the harness needs 2.0 or
            later", or the name of a method that it lacks. It is called only if `module` is
            imported. `patch` is still used, and should patch what it can.
        other_dependencies: Returns the further names that its operations may carry.
    """

    module: str
    dependency: str
    patch: Callable[[], AbstractContextManager[object]]
    is_transient: Callable[[BaseException], bool] = lambda error: False
    unsupported: Callable[[], str | None] = lambda: None
    other_dependencies: Callable[[], Collection[str]] = tuple


class Operation:
    """One call that is about to be made, and the ways in which it can fail. Override what applies.

    `dependency` and `method` are what a fault names, as in "sql.commit"; `method` has no dot.
    `args` and `kwargs` reach `result.calls` and a fault's `when=`. They are never printed if
    `describe` is overridden. `disrupt`, `reply_with`, `fail` and `abandon` may return an
    awaitable if the call is async.
    """

    statuses: Mapping[int, CallPhase] = {}
    """The failures to try that arrive as a normal reply, such as `{503: "before"}`."""

    reliable = False
    """This is True if the call gets no fault, though a crash still stops it."""

    can_be_slow = True
    """False for an async call that serves a sync caller, so that other tasks cannot overtake it."""

    lacks_timeout = False
    """True if it would block its thread for ever when no reply comes. That is the finding "timeout"."""

    credentials: Hashable | None = None
    """The token that it is sent with, if that can expire. It is compared, and never printed."""

    keyed_write: tuple[Hashable, str] | None = None
    """For a write that has an idempotency key, this holds what it asks for, and that key.

    If its reply is lost and it is sent again with another key, that is the same work twice.
    """

    repeat_key: Hashable | None = None
    """This is set if the server cannot recognise a repeat: a POST or PATCH with no `Idempotency-Key`.

    Two calls for one item that both take effect, and have equal keys, are the same work twice.
    So the key covers the method, URL and body. It is compared, and never printed.
    """

    def __init__(
        self,
        dependency: str,
        method: str,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        self.dependency = dependency
        self.method = method
        self.args = tuple(args)
        self.kwargs = dict(kwargs or {})

    def describe(self) -> str | None:
        """Return the arguments as one short line with no secret, or None to print them as they are."""
        return None

    def describe_reply(self, reply: Any) -> str:
        """Return a word for what the call returned, such as "404"."""
        return "ok"

    def errors(self, phase: CallPhase) -> Sequence[type[Exception]]:
        """Return one or two errors that a sweep always tries. A fault with no `error=` gets the first."""
        return ()

    def rare_errors(self, phase: CallPhase) -> Sequence[type[Exception]]:
        """Return other errors of the library. One is tried if a rule matches it, and none of `errors`."""
        return ()

    def make_error(self, error_type: type[BaseException], phase: CallPhase) -> BaseException | None:
        """Return an error of this class with this call's real attributes, or None for a made-up one."""
        return None

    def status_for(self, error_type: type[BaseException]) -> int | None:
        """The status to answer with, if the library makes this class of error from a reply."""
        return None

    def disrupt(self, error: BaseException, phase: CallPhase, reply: Any) -> object:
        """Leave things as the real fault would, just before `error` is raised.

        `reply` is what the call returned, which the caller will never get; before the call it is
        None. Close that response or cursor, and lose the transaction of a broken connection.
        `error` may be of any class, since a fault can be written by hand.
        """
        return None

    def reply_with(self, status: int, reply: Any) -> Any:
        """Return the reply that carries `status`, in place of the real `reply` (None before the call).

        If the library is set to raise for such a status, raise that. A hand-written fault can
        give any status, but only to an operation that has `statuses`.
        """
        raise NotImplementedError

    def failures(self) -> Sequence[Failure]:
        """The failures that are possible at this call. It is asked again after `describe_reply`."""
        return ()

    def fail(self, failure: Failure, reply: Any) -> Any:
        """Carry out one of `failures`, and return the reply to give in place of `reply`, or raise."""
        raise NotImplementedError

    def abandon(self) -> object:
        """Discard whatever this call left uncommitted, as the death of the process would.

        It is called once a crashed run, or a trial's failed run, has ended: on that run's loop,
        for every operation of the run, and the latest first. So it must also work for a
        connection that is closed, or was abandoned already.
        Calls made in here are not intercepted.
        """
        return None


class Interceptor(Protocol):
    """The harness's side of `intercept`, for the run that the calling code belongs to."""

    def call(
        self,
        operation: Operation,
        proceed: Callable[[], _T],
        wait_for: Callable[[Awaitable[Any]], Any] | None,
    ) -> _T: ...

    async def call_async(
        self, operation: Operation, proceed: Callable[[], Awaitable[_T]]
    ) -> _T: ...


INTERCEPTOR: ContextVar[Interceptor | None] = ContextVar("npipeline_interceptor", default=None)
"""The harness sets this in a run's tasks and threads, and clears it in a call. Adapters must not."""


def intercept(
    operation: Operation,
    proceed: Callable[[], _T],
    wait_for: Callable[[Awaitable[Any]], Any] | None = None,
) -> _T:
    """Make a sync call: run `proceed` at most once, and return its reply or raise a fault.

    Outside a run, and inside another call, this is just `proceed()`. After a crash it raises a
    `BaseException` that is no `Exception`, which the adapter must let pass.

    Args:
        wait_for: Waits for an awaitable from sync code that runs on the loop, as SQLAlchemy's
            `await_only` does. With it the call counts as async, so that it can be made slow.
    """
    interceptor = INTERCEPTOR.get()
    return proceed() if interceptor is None else interceptor.call(operation, proceed, wait_for)


async def intercept_async(operation: Operation, proceed: Callable[[], Awaitable[_T]]) -> _T:
    """Do what `intercept` does, for an async call. It can be cancelled before or after its effect."""
    interceptor = INTERCEPTOR.get()
    if interceptor is None:
        return await proceed()
    return await interceptor.call_async(operation, proceed)
