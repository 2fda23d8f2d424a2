"""Tracks whether any item is moving, and where each unfinished item is.

A checkpoint may be taken only while nothing moves, and `max_in_flight` uses the same fact to detect a wait
that would never end. So each task of a flow has a `TaskState`, which is either busy or *resting*. A task
rests while it waits at a point where it can list all the items that it holds. A run that needs neither
feature has no task states, and then these functions cost one look-up.

`JobState` is where the drivers find their state from the last checkpoint, and offer it for the next.
"""

from __future__ import annotations

import asyncio
import weakref
from collections.abc import Awaitable, Callable, Iterable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from npipeline._runtime.core.tickets import Ticket

T = TypeVar("T")


class Waiting(NamedTuple):
    """An unfinished item at a node. `tag` says how it goes on after a resume: see `drivers.wiring`."""

    node_id: str
    item: Any
    tag: Any = None


DONE = "done"
"""This tag marks an output that must wait for the outputs of earlier items."""
LEAVING = "leaving"
"""This tag marks an output that is on its way to the nodes after `node_id`."""


class RunActivity:
    """The states of all the tasks of one run. The run is still only when every task rests."""

    def __init__(self) -> None:
        self.task_states: dict[TaskState, None] = {}
        self.timed_rests = 0
        """How many tasks wait for something that needs no other task: a read, a backoff or a timer."""
        self.parked = 0
        """How many items and reads are waiting between two attempts."""
        self.waiting_tasks: set[asyncio.Task[Any] | None] = set()
        """The tasks that wait between attempts or for a `TaskSet`, and so are in no call of a node."""
        self.is_abandoned = False
        """Whether the last checkpoint has saved the items in flight, so that no task may go on."""
        self.moved = asyncio.Event()
        self._busy = self._moves = 0
        self._still = asyncio.Event()
        self._thawed = asyncio.Event()
        self._thawed.set()
        self.is_gate_closed = False
        """Whether tasks must rest before their next item, so that a checkpoint need not wait long."""
        self._gate_opened = asyncio.Event()

    async def until_still(self) -> None:
        """Return when every task rests, and none is about to wake."""
        while True:
            while self._busy:
                self._still.clear()
                await self._still.wait()
            moves = self._moves
            for _ in range(3):  # a task's end needs this many turns to reach its waiter
                await asyncio.sleep(0)
            if moves == self._moves:
                return

    def freeze(self) -> None:
        self._thawed.clear()

    def thaw(self) -> None:
        self._thawed.set()

    def close_gate(self) -> None:
        self.is_gate_closed = True
        self._gate_opened.clear()

    def open_gate(self) -> None:
        self.is_gate_closed = False
        self._gate_opened.set()

    async def pass_gate(self) -> None:
        """Rest while the gate is closed. Call this only between two items."""
        task_state = TASK_STATE.get()
        if self.is_gate_closed and task_state is not None and not task_state.in_mid_step:
            await task_state.rest(self._gate_opened.wait(), is_timed=True)

    async def _until_thawed(self) -> None:
        while not self._thawed.is_set():
            await self._thawed.wait()

    def _wake(self) -> None:
        self._busy += 1
        self._moves += 1
        self.moved.set()

    def _begin_rest(self) -> None:
        self._busy -= 1
        if not self._busy:
            self._still.set()


class TaskState:
    """Records whether one task is busy or resting, and what it holds. A new task is busy."""

    def __init__(self, activity: RunActivity) -> None:
        self.holdings: list[Callable[[], Iterable[Waiting]]] = []
        """Each function lists some items that the task holds. Later ones are further downstream."""
        self.is_listed_by_pool = False
        self.whole_item: Callable[[], Iterable[Waiting]] | None = None
        """While the task runs a composite on one item, a checkpoint saves this and not the child."""
        self.in_mid_step = False
        """Whether the task runs a stream node that has not yet asked for its next item."""
        self.may_overflow = False
        """Whether the task may put items into full channels, so that it can finish that step."""
        self.room: asyncio.Future[None] | None = None
        self.activity = activity
        self._rests = 0
        activity.task_states[self] = None
        activity._wake()

    async def rest(self, wait: Awaitable[T], *, is_timed: bool = False) -> T:
        activity = self.activity
        self._rests += 1
        activity.timed_rests += is_timed
        if self._rests == 1 and self in activity.task_states:
            activity._begin_rest()
        try:
            result = await wait
            await activity._until_thawed()
            if is_timed and activity.is_abandoned:
                await asyncio.get_running_loop().create_future()  # only a cancellation ends this
            return result
        finally:
            try:
                await activity._until_thawed()
            finally:
                self._rests -= 1
                activity.timed_rests -= is_timed
                if not self._rests and self in activity.task_states:
                    activity._wake()

    def hurry(self) -> None:
        """Let a stream node that waits for room in a channel finish its current step."""
        self.may_overflow = True
        if self.room is not None and not self.room.done():
            self.room.set_result(None)

    def list_holdings(self) -> list[Waiting]:
        # Several tasks of one child may each hold its composite's item.
        holdings = dict.fromkeys(reversed(self.holdings))
        return [waiting for holding in holdings for waiting in holding()]

    def finish(self) -> None:
        del self.activity.task_states[self]
        self.activity._moves += 1
        if not self._rests:
            self.activity._begin_rest()


TASK_STATE: ContextVar[TaskState | None] = ContextVar("npipeline.task_state", default=None)


def resting(wait: Awaitable[T], *, is_timed: bool = False) -> Awaitable[T]:
    """Return `wait`, wrapped so that the current task counts as resting while it awaits it."""
    task_state = TASK_STATE.get()
    return wait if task_state is None else task_state.rest(wait, is_timed=is_timed)


class Holding:
    """Within this `with` block, a checkpoint saves the items that `listing` returns."""

    __slots__ = ("_listing", "_task_state")

    def __init__(self, listing: Callable[[], Iterable[Waiting]], *, applies: bool = True) -> None:
        self._task_state = TASK_STATE.get() if applies else None
        self._listing = listing

    def __enter__(self) -> None:
        if self._task_state is not None:
            self._task_state.holdings.append(self._listing)

    def __exit__(self, *details: object) -> None:
        if self._task_state is not None:
            self._task_state.holdings.remove(self._listing)


@dataclass(eq=False)
class JobState:
    """What the drivers and the checkpointer tell each other. Only a run with a checkpoint has one.

    The keys are node ids. Nodes inside a per-item composite are left out. A node's state is a dict of plain
    data, to which its driver and its own `snapshot()` each add keys.
    """

    resumed: dict[str, dict[str, Any]]
    waiting: dict[str, list[Any]]
    """The items that were in flight at the last checkpoint, each as `[tag, item]`."""
    carried_over: bool
    """Whether some source goes on from where an earlier job ended."""
    at_start: dict[str, Any] = field(default_factory=dict)
    """The state that each node had when this run began, if a restart may replay its input."""
    savers: dict[str, Callable[[], dict[str, Any]]] = field(default_factory=dict)
    """Each function returns a node's state. A node without one keeps the state it resumed with."""
    ended: set[str] = field(default_factory=set)
    """The sources and stream nodes that reached their real end, and so do not run after a resume."""
    returned_early: set[str] = field(default_factory=set)
    """The stream nodes that ended before their input did, and so left items unread."""
    pin: Callable[[str], Awaitable[None]] = field(init=False)
    """This function records a stream node's state now, because a stop is about to end its call."""
    objections: dict[str, Callable[[], bool]] = field(default_factory=dict)
    """No checkpoint is taken while one of these returns True, as when a restarted node catches up."""
    before_saving: dict[str, Callable[[], Awaitable[None]]] = field(default_factory=dict)
    after_saving: dict[str, Callable[[float], None]] = field(default_factory=dict)
    """Each function gets the size of the saved state, over that of the saved items in flight."""
    requested: asyncio.Event = field(default_factory=asyncio.Event)
    """Setting this event asks for a checkpoint now."""
    left_for_resume: int = 0
    """How many items wait for the last checkpoint, because a stop came before their call."""
    must_drain: asyncio.Event = field(default_factory=asyncio.Event)
    """This is set if no checkpoint can save those items, so that their calls are made after all."""
    collectors: weakref.WeakSet[Ticket] = field(default_factory=weakref.WeakSet)
    """The tickets that gain a parent with each input. Every checkpoint releases those parents."""
