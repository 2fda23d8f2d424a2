"""One try at something that can fail, and how watchers are told of it."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Hashable, Sequence
from enum import Enum, auto
from typing import Any, TypeAlias

from npipeline._context.context import PipelineContext
from npipeline._resilience.decisions import History
from npipeline._runtime.failure import cause_of
from npipeline._runtime.node import Node
from npipeline._runtime.tickets import Ticket
from npipeline._watching import NodeWatcher, Phase

Call: TypeAlias = Callable[["Attempt"], Awaitable[Any]]


class Subject(Enum):
    """What is being tried, which limits what a policy can do about its failure."""

    ITEM = auto()
    REPORTED_ITEM = auto()
    STREAM = auto()
    OPENING = auto()


class Attempt:
    """Reused for each further try. `arrived` is the item before any of them changed it."""

    subject = Subject.ITEM
    phase: Phase = "item"
    number = 1
    part: tuple[int, int] | None = None
    result: Any = None
    history: History | None = None
    generation = 0
    """How often the node had been restarted when this try began."""
    permit: int | None = None
    restart_error: Exception | None = None
    """Set once a restart has become impossible."""

    def __init__(
        self,
        node: Node,
        call: Call,
        context: PipelineContext,
        item: Any,
        ticket: Ticket | None = None,
    ) -> None:
        self.node = node
        self.call = call
        self.context = context
        self.item = self.arrived = item
        self.provenance = ticket
        self.key: Hashable = None if ticket is None else ticket.key

    @property
    def node_id(self) -> str:
        return self.node.id

    def note_progress(self) -> None:
        """A stream moved on, so its restarts are counted afresh."""
        self.history = None
        self.number = 1


async def begin(attempt: Attempt) -> None:
    watchers = attempt.node.watchers
    for position, watcher in enumerate(watchers):
        try:
            await watcher.before(attempt)
        except BaseException as error:
            await _tell_after(watchers[:position], attempt, error)
            raise


async def end(attempt: Attempt, error: BaseException | None = None) -> None:
    await _tell_after(attempt.node.watchers, attempt, None if error is None else cause_of(error))


async def _tell_after(
    watchers: Sequence[NodeWatcher], attempt: Attempt, error: BaseException | None
) -> None:
    raised = None
    for watcher in reversed(watchers):
        try:
            await watcher.after(attempt, error)
        except BaseException as own_error:
            error = raised = own_error
    if raised is not None:
        raise raised


def watched(node: Node, call: Call, *, runs_user_code: bool = True) -> Call:
    """`call` between the watchers' `before` and `after`."""
    if not node.watchers:
        return call

    async def watched_call(attempt: Attempt) -> Any:
        await begin(attempt)
        try:
            result = await (node.calling(call(attempt)) if runs_user_code else call(attempt))
        except BaseException as error:
            await end(attempt, error)
            raise
        await end(attempt)
        return result

    return watched_call
