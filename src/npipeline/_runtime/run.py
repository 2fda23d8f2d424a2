"""The state that all the nodes of one run share."""

from __future__ import annotations

import asyncio
import weakref
from collections.abc import Awaitable, Callable
from random import Random
from typing import TYPE_CHECKING, Any

from npipeline._context.context import PipelineContext
from npipeline._context.members import OptimizationProfile
from npipeline._resilience.breaker import CircuitBreaker

if TYPE_CHECKING:
    from npipeline._runtime.node import Node
    from npipeline._runtime.pacing import Meter
    from npipeline._runtime.segments import Segment
    from npipeline._runtime.tickets import Origin, Ticket


class Run:
    def __init__(self, context: PipelineContext, random: Random, *, tracked: bool) -> None:
        services = context._services
        self.context = context
        self.random = random
        self.clock = services.clock
        self.token = services.cancellation_token
        self.stop = services.stop
        self.plugins = services.observer
        self.shared = services.shared
        self.copies_items = services.optimization_profile is OptimizationProfile.DEFAULT
        self.tracked = tracked
        """Whether what flows between nodes is tickets, rather than bare items."""
        self.nodes: dict[str, Node] = {}
        self.breakers: dict[str, CircuitBreaker] = {}
        """A worker hands these on from one chunk's run to the next."""
        self.segments: list[Segment] = []
        self.meters: list[Meter] = []
        self.unsettled: dict[Origin, None] = {}
        self.saved_on_exit: list[Ticket] = []
        self.finalizers: list[tuple[Node, Callable[[], Awaitable[None]]]] = []
        """Run after the last acknowledgement, whatever happened."""
        self.on_stop: set[Callable[[], None]] = set()
        self.stopped_early = False
        self.forced = False
        """Whether the caller has cancelled twice, so that even cleaning up is interrupted."""
        self.yielded_at = self.clock.monotonic()
        self.items_since_yield = 0
        self._cancelled: weakref.WeakSet[asyncio.Task[Any]] = weakref.WeakSet()

    def interrupt(self) -> None:
        """Make every loop reach its checkpoint after the current item. Safe from any thread."""
        for meter in self.meters:
            meter.interrupt()

    def cancel(self, task: asyncio.Task[Any]) -> None:
        # Noted here because a node may swallow the CancelledError, and because Task.cancelling()
        # stays raised after a failed TaskGroup before Python 3.13.
        if self.forced or task not in self._cancelled:  # a second one would cut its cleanup short
            self._cancelled.add(task)
            task.cancel()

    def is_cancelling(self) -> bool:
        """Whether the current task has been told to end."""
        return self.token.cancelled or (
            bool(self._cancelled) and asyncio.current_task() in self._cancelled
        )

    def raise_if_cancelling(self) -> None:
        if self.is_cancelling():
            raise asyncio.CancelledError
