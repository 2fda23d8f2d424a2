"""The state that all the nodes of one run share."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from random import Random
from typing import Any

from npipeline._context.context import PipelineContext
from npipeline._context.members import OptimizationProfile
from npipeline._resilience.breaker import CircuitBreaker
from npipeline._runtime.core.cancelling import Canceller
from npipeline._runtime.core.channel import Channel
from npipeline._runtime.core.pacing import Meter, Pacer
from npipeline._runtime.core.plan import NodePlan
from npipeline._runtime.core.progress import Progress
from npipeline._runtime.core.traffic import Traffic
from npipeline._runtime.timing.timing import Timing
from npipeline._runtime.tracking.tickets import Ticket


class Run:
    """It lives on one event loop, and knows no node: nodes know it."""

    def __init__(
        self,
        context: PipelineContext,
        random: Callable[[], Random],
        *,
        tracked: bool,
        follows_paths: bool = False,
        only_for_stamps: bool = False,
        timing: Timing | None = None,
        traffic: Traffic | None = None,
        progress: Progress | None = None,
        sync_thread: Executor | None = None,
    ) -> None:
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
        self.settles = tracked and not only_for_stamps
        """Whether anyone waits for items to settle. If not, no ticket keeps those it was made of."""
        self.timing = timing
        self.follows_paths = follows_paths
        """Whether anyone wants to know which nodes a source item reached."""
        self.traffic = traffic
        self.progress = progress
        self.sync_thread = sync_thread
        """On a worker: where all sync code runs, so that it sees no event loop."""
        self.canceller = Canceller(self.token)
        self.raise_if_cancelling = self.canceller.raise_if_cancelling
        self.pacer = Pacer(self.clock, self.canceller, self.stop)
        self.breakers: dict[str, CircuitBreaker] = {}
        """A worker hands these on from one chunk's run to the next."""
        self.tallies: list[Callable[[], None]] = []
        """Each brings some nodes' counts up to date."""
        self.source_meters: list[Meter] = []
        self.inboxes: dict[str, Channel] = {}
        """By the id of the node that reads them. Those of per-item children are left out."""
        self.on_drop: list[Callable[[NodePlan, int], None]] = []
        self.saved_on_exit: list[Ticket] = []
        self.finalizers: list[tuple[NodePlan, Callable[[], Awaitable[None]]]] = []
        """Run after the last acknowledgement, whatever happened."""
        self.on_stop: set[Callable[[], None]] = set()
        self.on_failure: Callable[[BaseException], None] | None = None
        """Ends the root's tasks, ahead of an error that is still on its way up."""
        self.stopped_early = False
        self._threads: list[ThreadPoolExecutor] = []

    def cancel(self, task: asyncio.Task[Any], *, at_once: bool = False) -> None:
        self.canceller.cancel(task, at_once=at_once)
        self.pacer.interrupt()

    def new_threads(self, name: str, count: int = 1) -> Executor:
        """Threads that end with the run."""
        self._threads.append(ThreadPoolExecutor(count, f"npipeline {name}"))
        return self._threads[-1]

    def end_threads(self) -> None:
        self.pacer.close()
        for threads in self._threads:
            threads.shutdown()

    def forget_nodes(self) -> None:
        """Once it is over, so that its memory is freed without waiting for the garbage collector."""
        self.tallies.clear()
        self.finalizers.clear()
        self.on_failure = None

    def tally(self) -> None:
        for tally in self.tallies:
            tally()
