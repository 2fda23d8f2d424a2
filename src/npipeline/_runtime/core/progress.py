"""Where the drivers find their state of the last checkpoint, and leave it for the next."""

from __future__ import annotations

import asyncio
import weakref
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from npipeline._runtime.tracking.tickets import Ticket


@dataclass(eq=False)
class Progress:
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
