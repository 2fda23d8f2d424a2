"""Knows when no item is moving, and where each unfinished one lies.

A checkpoint is taken at such a moment, and `max_in_flight` tells by it that a wait would never
end. Each task of a flow has a `Hand`, which is either busy or resting. A task rests only where
all that it holds can be listed, and no resting task goes on while the traffic is frozen. A run that
needs neither has no hands, and then these functions cost one look-up.

Where the drivers find their state of the last checkpoint, and leave it for the next.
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
    """An item at the node `node_id`. `tag` says how it goes on: see `drivers.restoring`."""

    node_id: str
    item: Any
    tag: Any = None


DONE = "done"
"""The tag of a node's output that must wait for the outputs of earlier items."""
LEAVING = "leaving"
"""The tag of an output on its way to the nodes after `node_id`."""


class Activity:
    """All the hands of one run. It is still only when every one of them rests."""

    def __init__(self) -> None:
        self.task_states: dict[TaskState, None] = {}
        self.timed_rests = 0
        """Rests that end with no help from another task: a read, a backoff, a timer."""
        self.parked = 0
        """Items and reads that wait between two attempts."""
        self.waiting_tasks: set[asyncio.Task[Any] | None] = set()
        """Those that are parked, or wait for a crew: no call of a node is under way in them."""
        self.is_abandoned = False
        """Whether a checkpoint holds what is in flight, so that no timed rest may end any more."""
        self.moved = asyncio.Event()
        self._busy = self._moves = 0
        self._still = asyncio.Event()
        self._thawed = asyncio.Event()
        self._thawed.set()
        self.is_gate_closed = False
        """Whether tasks rest before their next item, so that a checkpoint need not wait for all."""
        self._gate_opened = asyncio.Event()

    async def until_still(self) -> None:
        """Return when every task rests, and none is about to wake."""
        while True:
            while self._busy:
                self._still.clear()
                await self._still.wait()
            moves = self._moves
            for _ in range(3):  # what it takes for a task's end to reach the one that waits for it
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
        """Call it between two items, where all that the task holds can be listed."""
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
    """One task's part in the traffic. It is busy from its making until it rests or finishes."""

    def __init__(self, activity: Activity) -> None:
        self.holdings: list[Callable[[], Iterable[Waiting]]] = []
        """Lists what the task holds. Later ones are further downstream."""
        self.is_listed_by_pool = False
        self.whole_item: Callable[[], Iterable[Waiting]] | None = None
        """While it runs a composite on one item: that item, which stands for all in the child."""
        self.in_mid_step = False
        """Whether it runs a stream node that has not yet asked for its next item."""
        self.may_overflow = False
        """Whether it may put items into full channels, so as to reach the end of that step."""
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
                await asyncio.get_running_loop().create_future()  # until it is cancelled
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
        """Let a stream node that waits for room go on to the end of its step."""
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
    """`wait`, during which the current task counts as resting."""
    task_state = TASK_STATE.get()
    return wait if task_state is None else task_state.rest(wait, is_timed=is_timed)


class Holding:
    """A block in which the current task holds what `listing` gives."""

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
    """Exists only in a run with a checkpoint. All is by node id, and no node of a per-item child is here.

    A node's state is a dict of plain data, to which its driver and its own `snapshot()` each add
    keys.
    """

    resumed: dict[str, dict[str, Any]]
    waiting: dict[str, list[Any]]
    """The items that were in flight, as `[tag, item]`."""
    carried_over: bool
    """Whether some source goes on from where an earlier job ended."""
    at_start: dict[str, Any] = field(default_factory=dict)
    """The state in which this run found each node whose input a restart may replay."""
    savers: dict[str, Callable[[], dict[str, Any]]] = field(default_factory=dict)
    """Called while nothing moves. A node that has none keeps the state that it resumed with."""
    ended: set[str] = field(default_factory=set)
    """Sources and stream nodes that reached their real end, and so do not run after a resume."""
    returned_early: set[str] = field(default_factory=set)
    """Stream nodes that ended before their input, and so left items unread."""
    pin: Callable[[str], Awaitable[None]] = field(init=False)
    """Takes a stream node's state now, since a stop is about to end its call."""
    objections: dict[str, Callable[[], bool]] = field(default_factory=dict)
    """No checkpoint is taken while one of these is true, as when a restarted node is catching up."""
    before_saving: dict[str, Callable[[], Awaitable[None]]] = field(default_factory=dict)
    after_saving: dict[str, Callable[[], None]] = field(default_factory=dict)
    requested: asyncio.Event = field(default_factory=asyncio.Event)
    """Set to have a checkpoint taken now."""
    collectors: weakref.WeakSet[Ticket] = field(default_factory=weakref.WeakSet)
    """The tickets that gather ever more parents, which each checkpoint lets go."""
