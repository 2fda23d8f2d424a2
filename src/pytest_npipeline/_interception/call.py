"""The record of one request from a run to something outside it."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, TypeAlias

from npipeline.extend import NO_ITEM
from pytest_npipeline._interception.dependencies import Dependency
from pytest_npipeline._support.objects import is_library_file
from pytest_npipeline._support.text import brief, brief_arguments
from pytest_npipeline.adapters import CallPhase, Operation

Lines: TypeAlias = tuple[tuple[str, int], ...]

FRAMEWORK = "engine"
"""The purpose of the engine's own calls, and of those that stand in their place."""

_MOST_LINES = 4
_ENGINE_PACKAGES = ("npipeline", "pytest_npipeline")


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
    """For the sweep. Not part of the interface."""

    @property
    def name(self) -> str:
        """What a fault calls it, such as "gateway.charge"."""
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
        """Whether `target` is its dependency or its full name, in any case."""
        return target.casefold() in (self.dependency.casefold(), self.name.casefold())

    def __str__(self) -> str:
        return f"{self.name}({self.arguments})"

    def __repr__(self) -> str:
        return f"<Call {self} at {self.node_id!r}: {self.outcome}>"


@dataclass(eq=False)
class CallDetails:
    """Where a call was made, and what can be done to it."""

    operation: Operation
    order: int
    """Its place among the run's calls and timeline events."""
    number: int
    """How many calls with the same name came before it in the run."""
    purpose: str | None
    """As `Work.purpose`, or `ENGINE`. None while the pipeline is being defined."""
    key: Hashable
    """Identifies the node's item."""
    origins: frozenset[tuple[str, int]]
    lines: Lines
    """The user's lines that led to it, innermost first."""
    slow_phases: tuple[CallPhase, ...] = ()
    """Where the caller can be kept waiting while other tasks go on."""
    time_left: float | None = None
    """The seconds until a timeout around it, such as the node's own `wait_for`, would cancel it."""
    values: int = 0
    """How many values it gave, if it is a generator."""
    is_delegated: bool = False
    """One of the engine's own, which made watched calls that stand in its place."""
    delay: float = 0.0


def calling_lines() -> Lines:
    """The user's frames on the stack, out to the start of the task or thread."""
    lines: list[tuple[str, int]] = []
    frame: FrameType | None = sys._getframe(1)
    # SQLAlchemy runs an async call's sync half in a greenlet, whose stack ends short of the caller.
    greenlet = sys.modules["greenlet"].getcurrent() if "greenlet" in sys.modules else None
    while frame is not None and len(lines) < _MOST_LINES:
        module, file = frame.f_globals.get("__name__", ""), frame.f_code.co_filename
        if module == "asyncio.events":
            break
        is_ours = module.partition(".")[0] in _ENGINE_PACKAGES or file.startswith("<npipeline ")
        if not is_ours and not is_library_file(file):
            lines.append((file, frame.f_lineno))
        frame = frame.f_back
        if frame is None and greenlet is not None and (greenlet := greenlet.parent) is not None:
            frame = greenlet.gr_frame
    return tuple(lines)


class NamedOperation(Operation):
    """A call of a method of a dependency that the test has named."""

    def __init__(
        self,
        named: Dependency,
        method: str,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> None:
        is_whole = named.function is not None or not method
        super().__init__(named.name, named.name if is_whole else method, args, kwargs)
        self.named = named
        self.reliable = named.is_reliable(method or named.name)
        answer = named.replies.get(method or named.name)
        self.bad_reply = answer and functools.partial(answer, *args, **kwargs)
        self._function = function

    def keep_copies(self, copy: Callable[[Any], Any]) -> None:
        """So that the record still shows a buffer's rows once the caller has cleared it."""
        self.args, self.kwargs = copy((self.args, self.kwargs))

    def describe(self) -> str:
        names: list[str] = []
        with suppress(TypeError, ValueError):  # some built-ins have no signature
            names = list(inspect.signature(self._function).parameters)
        return brief_arguments(self.args, self.kwargs, names)


class FrameworkOperation(Operation):
    """An acknowledgement, a dead-letter write or a step of a checkpoint.

    Watched calls that are made inside it are not part of it, but stand in its place.
    `can_fail` is False for a step that writes nothing, at which the process can only crash.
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
        """Whether a fault struck a call inside it, and no later call made up for that."""

    def describe(self) -> str:
        return "" if self.item is NO_ITEM else brief(self.item)

    def errors(self, phase: CallPhase) -> Sequence[type[Exception]]:
        return [ConnectionError] if self.can_fail else []
