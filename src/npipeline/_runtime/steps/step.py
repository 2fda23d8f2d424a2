"""A node, bound: what a segment or a driver needs in order to call it."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

from npipeline._graph.specs import NodeKind
from npipeline._runtime.core.invocation import Call
from npipeline._runtime.core.node import Node
from npipeline._runtime.tracking.settlement import Settlement

Wait: TypeAlias = Callable[[Awaitable[Any]], Awaitable[Any]]
"""Puts a timeout, or protection from failures elsewhere, around a call that has not begun."""

_EXPANDING = frozenset({NodeKind.FLAT_MAP, NodeKind.UNBATCH, NodeKind.COMPOSITE})


class Shortcut(Protocol):
    """An option that has little to do for most calls, and so lets a segment make those itself."""

    def permit(self) -> int | None:
        """None if this attempt must go through `Step.call`."""

    def succeeded(self, permit: int) -> None: ...

    def failed(self, permit: int, error: BaseException) -> None: ...


@dataclass(slots=True)  # not frozen, which would make it five times as slow to build
class Step:
    """Fixed once it is bound, and shared by all the children of a composite."""

    node: Node
    call: Call
    """One attempt, with all the node's options around it."""
    is_general: bool = True
    """Whether each item goes through `process`, which counts it and handles its ticket."""
    function: Callable[..., Any] | None = None
    """What a segment may call in place of `call`, for a first attempt."""
    wait: Wait | None = None
    """For what `function` returns, if that is awaitable."""
    shortcut: Shortcut | None = None
    slots: Callable[[], int] = lambda: 1
    """How many of its items may be under way at once. On an executor that varies."""
    settlement: Settlement | None = None
    """A source's."""
    needs_child_context: bool = False
    """For a composite: whether any node, policy or plugin could look at a child's context."""
    child_takes_one: bool = False
    """For a composite: whether its child gives at most one output, which `function` returns."""
    emits_in_order: bool = True
    """False in a pool, which puts the outputs in order first, and tells the watchers then."""
    may_expand: bool = field(init=False)
    """Whether one input can give several outputs."""

    def __post_init__(self) -> None:
        kind = self.node.spec.kind
        if self.node.plan.may_split:
            self.may_expand = kind is not NodeKind.SINK
        else:
            self.may_expand = kind in _EXPANDING and not self.child_takes_one
