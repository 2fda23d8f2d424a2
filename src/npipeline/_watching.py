"""What a plugin sees of one node: its attempts, its items' provenance, and who is calling."""

from __future__ import annotations

from collections.abc import Hashable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Final, Literal, NamedTuple, Protocol

from npipeline._provenance import Phase as Phase
from npipeline._provenance import Provenance as Provenance

if TYPE_CHECKING:
    from npipeline._context.context import PipelineContext

Purpose = Literal[
    "item", "read", "open", "close", "acknowledge", "dead_letter", "lineage", "checkpoint"
]


class _NoItem:
    def __repr__(self) -> str:
        return "NO_ITEM"

    def __reduce__(self) -> str:
        return "NO_ITEM"


NO_ITEM: Final = _NoItem()
"""Stands where there is no item: `None` is a value like any other."""


class Attempt(Protocol):
    """One call of a node's code: on an item, or to open or close the node.

    For a source it is one read: `item` is `NO_ITEM` before it, and after it if the stream ended.
    For a stream node it lasts from the handing over of one input until the node asks for the next.
    """

    phase: Phase
    item: Any
    context: PipelineContext
    number: int
    """1 for the first attempt on an item."""
    key: Hashable
    """As `Provenance.key`."""
    part: tuple[int, int] | None
    """The slice of the batch, after a `split()`."""

    @property
    def node_id(self) -> str:
        """The full id of the node."""

    @property
    def provenance(self) -> Provenance | None:
        """Where the item came from. None if there is no item, or the run tracks none."""


class NodeWatcher:
    """Follows one node through one run. Return one from `npipeline_watch_node`.

    Override what you need; `before` and `after` must stay async, and the rest sync. For one item
    the order is `received`, then `before` and `after` around each attempt, then `emitted`. At a
    concurrent node the calls for different items interleave.
    """

    sample_every = 1
    """Above 1, the watcher needs only about one attempt in this many, and no other event.

    The engine may then skip it for the rest, and for `received` and `emitted`, which is far quicker.
    """

    sees_empty_phases = True
    """If False, the watcher need not hear a node open or close when that runs no code."""

    def received(self, item: Any, provenance: Provenance | None) -> None:
        """An item arrived. Retries and replays do not arrive again."""

    def emitted(self, item: Any, provenance: Provenance | None) -> None:
        """An item left, or a sink saved it."""

    async def before(self, attempt: Attempt) -> None:
        """Runs inside the node's timeout. An exception counts as the node's own."""

    async def after(self, attempt: Attempt, error: BaseException | None) -> None:
        """Follows every `before` that returned. An exception counts as the node's own."""

    def call_began(self) -> None:
        """The engine now waits for user code on this node's behalf."""

    def call_ended(self) -> None:
        """That wait is over."""

    def child_started(self, context: PipelineContext) -> None:
        """This composite made a child context."""


class Work(NamedTuple):
    """What the engine has called user code for. `attempt` is None where there is no attempt."""

    node_id: str
    purpose: Purpose
    attempt: Attempt | None


WORK: ContextVar[Work | None] = ContextVar("npipeline.work", default=None)


def current_work() -> Work | None:
    """The work that the caller is part of, in its threads and tasks too.

    Known only for a node that has a watcher. None elsewhere, and outside a run.
    """
    return WORK.get()
