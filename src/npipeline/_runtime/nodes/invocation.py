"""An invocation is one piece of work for a node, such as an item, over all its attempts."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Hashable, Iterable
from enum import Enum, auto
from typing import Any, TypeAlias, TypeVar

from npipeline._context.context import PipelineContext
from npipeline._graph.participant import DELIVERY
from npipeline._graph.specs import NodeKind
from npipeline._operators.base import Port
from npipeline._plugins import Purpose
from npipeline._report import Fate, Phase
from npipeline._resilience.decisions import History
from npipeline._runtime.core.activity import TASK_STATE, Holding, Waiting
from npipeline._runtime.core.failure import LeftAtStop, cause_of
from npipeline._runtime.core.tasks import start_task
from npipeline._runtime.core.tickets import Ticket
from npipeline._runtime.nodes.node import Node

T = TypeVar("T")
Call: TypeAlias = Callable[["Invocation"], Awaitable[Any]]


class Subject(Enum):
    """What an invocation is trying to do. This limits what a policy can do when it fails."""

    ITEM = auto()
    REPORTED_ITEM = auto()
    STREAM = auto()
    OPENING = auto()
    ACKNOWLEDGEMENT = auto()


class Invocation:
    """Watchers see this object as the current `Attempt`. `arrived` is the item before any changes."""

    subject = Subject.ITEM
    phase: Phase = "item"
    number = 1
    part: tuple[int, int] | None = None
    port: Port | None = None
    result: Any = None
    fate: Fate | None = None
    """This is set only if the policy skipped or dead-lettered the item."""
    was_split = False
    history: History | None = None
    generation = 0
    """How often the node had been restarted when this attempt began."""
    permit: int | None = None
    """The permit that the node's circuit breaker gave for this attempt."""
    digest = b""
    """With `once=`, the digest under which the result is saved."""
    restart_error: Exception | None = None
    """If a restart has become impossible, this is the error to raise in its place."""
    before_restart: Callable[[], None] | None = None
    around_waits: Callable[[Awaitable[Any]], Awaitable[Any]] | None = None
    """If this is set, it wraps each wait between two attempts."""
    earlier_outputs: Callable[[], Iterable[Waiting]] = list
    """For part of a split batch, this function lists the outputs of the parts before it."""
    behind = 0
    """For part of a split batch, how many of the batch's elements come after it."""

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
        """Start counting a stream's attempts afresh, because it has moved on."""
        self.history = None
        self.number = 1

    def as_waiting(self) -> Callable[[], list[Waiting]]:
        """Return a function that lists the item for a checkpoint. A resume starts its attempts again."""
        waiting = [Waiting(self.node.id, self.arrived, self.port or DELIVERY.get())]
        return lambda: [*self.earlier_outputs(), *waiting]

    async def park(self, wait: Awaitable[T]) -> T:
        """Wait between two attempts. If the item can be saved, a checkpoint may be taken meanwhile."""
        task_state, node = TASK_STATE.get(), self.node
        if self.around_waits is not None:
            wait = self.around_waits(wait)
        if task_state is None:
            return await wait
        if node.plan.per_item:
            listing = task_state.whole_item
        elif self.subject is Subject.ITEM and self.phase == "item":
            listing = self.as_waiting()
        else:
            is_read = self.subject is Subject.STREAM and node.spec.kind is NodeKind.SOURCE
            listing = list if is_read else None
        if listing is None:
            return await wait
        task_state.activity.parked += 1
        task_state.activity.waiting_tasks.add(task := asyncio.current_task())
        try:
            with Holding(listing):
                return await task_state.rest(wait, is_timed=True)
        finally:
            task_state.activity.parked -= 1
            task_state.activity.waiting_tasks.discard(task)

    async def back_off(self, seconds: float) -> None:
        """Wait for `seconds`, as `park` does. A stop ends the wait if the item will come again."""
        node = self.node
        is_read = node.spec.kind is NodeKind.SOURCE and not node.plan.per_item
        if seconds > 0 and node.leaves_items_at_stop and self.phase == "item" and not is_read:
            await self.park(_sleep_unless_stopped(node, seconds))
        else:
            await self.park(node.run.clock.sleep(seconds))

    async def acquire(self, lock: asyncio.Lock | asyncio.Semaphore) -> None:
        """Acquire `lock`. While another item has it, wait as `park` does."""
        if not lock.locked():
            await lock.acquire()
            return
        has_lock = False

        async def take() -> None:
            nonlocal has_lock
            has_lock = await lock.acquire()

        try:
            await self.park(take())
        except BaseException:
            if has_lock:  # the task was cancelled while a checkpoint kept it waiting
                lock.release()
            raise


async def _sleep_unless_stopped(node: Node, seconds: float) -> None:
    run = node.run
    if not run.stop.cancelled:
        sleep = start_task(lambda: run.clock.sleep(seconds), node.id)

        def wake() -> None:
            sleep.cancel()

        run.on_stop.add(wake)
        try:
            await asyncio.wait([sleep])
        finally:
            run.on_stop.discard(wake)
            sleep.cancel()
        if not sleep.cancelled():
            return sleep.result()
    run.stopped_early = run.has_left_items = True
    node.counts.held_back += 1
    node.services.logger.warning(
        "The stop ended a backoff of node %r. Its item, and those that had to follow it, were not "
        "acknowledged, so their source will give them again.",
        node.id,
        extra={"node_id": node.id},
    )
    raise LeftAtStop


def watched(node: Node, call: Call, purpose: Purpose | None = "item") -> Call:
    """Wrap `call` in the watchers' `before` and `after`. Pass no `purpose` if it is not user code."""
    if not node.is_watched:
        return call
    watcher = node.watcher

    async def watched_call(invocation: Invocation) -> Any:
        await watcher.before(invocation)
        try:
            work = call(invocation)
            result = await (work if purpose is None else node.calling(work, purpose, invocation))
        except BaseException as error:
            await watcher.after(invocation, cause_of(error))
            raise
        await watcher.after(invocation, None)
        return result

    return watched_call
