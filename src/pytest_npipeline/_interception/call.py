"""Defines the record of a call to something outside the job, and the operations with no adapter."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from npipeline._text import brief
from npipeline.extend import NO_ITEM
from pytest_npipeline._interception.dependencies import Dependency
from pytest_npipeline._interception.stack import Lines
from pytest_npipeline._support.objects import is_client
from pytest_npipeline._support.text import brief_arguments
from pytest_npipeline.adapters import CallPhase, Operation

_UNCHANGING = frozenset({str, bytes, int, float, bool, type(None)})

FRAMEWORK = "engine"
"""The purpose of a `FrameworkOperation`, and of the watched calls that are made inside one."""


@dataclass(eq=False, repr=False)
class Call:
    """One call that a run made to a dependency, a client library or the engine's own stores.

    Printing it shows no header, no URL credential and no query value.

    Attributes:
        dependency: Such as "gateway", "http" or "sql".
        method: Such as "charge", "POST" or "commit". For a function, the dependency's name.
        args: The positional arguments. A named dependency's are copies, made at the call.
        kwargs: The keyword arguments, likewise.
        node_id: The node that it was made for; empty if there is none.
        item: That node's item as it arrived, or `NO_ITEM`.
        time: Virtual seconds from the start of its run.
        outcome: "ok", an HTTP status, "bad reply", the name of `error`'s class, or "crash".
        error: What it raised.
        injected: Whether a fault decided its outcome.
        took_effect: Whether the real call returned, even if its reply was then lost.
    """

    dependency: str
    method: str
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    node_id: str
    item: Any
    time: float
    outcome: str = "unfinished"
    error: BaseException | None = None
    injected: bool = False
    took_effect: bool = False
    details: CallDetails = field(kw_only=True)
    """The sweep uses these details. They are not part of the public interface."""

    @property
    def name(self) -> str:
        """The name by which a fault refers to the call, such as "gateway.charge"."""
        if self.method == self.dependency:
            return self.dependency
        return f"{self.dependency}.{self.method}"

    @property
    def arguments(self) -> str:
        """The arguments as they are printed."""
        described = self.details.operation.describe()
        return brief_arguments(self.args, self.kwargs) if described is None else described

    @property
    def has_item(self) -> bool:
        return self.item is not NO_ITEM

    def is_named(self, target: str) -> bool:
        """Return whether `target` is the call's dependency or its full name, ignoring case."""
        return target.casefold() in (self.dependency.casefold(), self.name.casefold())

    def __str__(self) -> str:
        return f"{self.name}({self.arguments})"

    def __repr__(self) -> str:
        return f"<Call {self} at {self.node_id!r}: {self.outcome}>"


@dataclass(eq=False)
class CallDetails:
    """Says where a call was made, and which faults are possible there."""

    operation: Operation
    order: int
    """The call's position among all the calls and events of the run."""
    number: int
    """The number of calls with the same name that came before this one in the run."""
    purpose: str | None
    """The caller's `purpose`, or `FRAMEWORK`. None means that the call gets no fault."""
    key: Hashable
    """The caller's `key`, which identifies the piece of work that the call was made for."""
    origins: frozenset[tuple[str, int]]
    lines: Lines
    """The user's lines that led to the call, innermost first."""
    caught: tuple[type[Exception], ...] = ()
    """The classes that the user's `except` clauses and `suppress()` name around the call."""
    index: int | None = None
    """The number by which a fault's `item=` selects the caller's piece of work."""
    thread: threading.Thread = field(default_factory=threading.current_thread)
    slow_phases: tuple[CallPhase, ...] = ()
    """The phases in which the caller can be kept waiting while other tasks go on."""
    time_left: float | None = None
    """The seconds until a timeout around the call, such as a `wait_for`, would cancel it."""
    values: int = 0
    """The number of values that the call has yielded, if it is a generator."""
    is_delegated: bool = False
    """Whether this is a framework's call that made watched calls, which are shown in its place."""
    delay: float = 0.0


class NamedOperation(Operation):
    """A call of a method of a dependency, or of a fake that the dependency returned."""

    def __init__(
        self,
        named: Dependency,
        method: str,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> None:
        is_whole = method in ("", named.function)
        super().__init__(named.name, named.name if is_whole else method, args, kwargs)
        self.named = named
        self.reliable = named.is_reliable(method or named.name)
        answer = named.replies.get(method or named.name)
        self.bad_reply = answer and functools.partial(answer, *args, **kwargs)
        self._function = function

    def keep_copies(self, copy: Callable[[Any], Any]) -> None:
        """Copy the arguments, so that the record still shows a buffer's rows after the caller clears it."""
        if not self.kwargs and _UNCHANGING.issuperset(map(type, self.args)):
            return
        # Copying a library's response would read its body, which is the job's to do.
        copies, self.kwargs = copy(([None if is_client(a) else a for a in self.args], self.kwargs))
        self.args = tuple(a if is_client(a) else b for a, b in zip(self.args, copies, strict=True))

    def describe(self) -> str:
        names: list[str] = []
        with suppress(TypeError, ValueError):  # Some built-in functions have no signature.
            names = list(inspect.signature(self._function).parameters)
        return brief_arguments(self.args, self.kwargs, names)


class FrameworkOperation(Operation):
    """A call that the job's framework makes itself, such as an acknowledgement or a checkpoint step.

    Calls made inside it are still watched, and are shown in its place. `can_fail` is False for a
    step that writes nothing, where the only possible fault is a crash.
    """

    def __init__(
        self,
        dependency: str,
        method: str,
        args: Sequence[Any] = (),
        *,
        item: Any = NO_ITEM,
        node_id: str = "",
        can_fail: bool = True,
    ) -> None:
        super().__init__(dependency, method, args)
        self.item = item
        self.node_id = node_id
        self.can_fail = can_fail
        self.was_lost = False
        """Whether a call inside this one got a fault, and no later call made up for that."""

    def describe(self) -> str:
        return "" if self.item is NO_ITEM else brief(self.item)

    def errors(self, phase: CallPhase) -> Sequence[type[Exception]]:
        return [ConnectionError] if self.can_fail else []
