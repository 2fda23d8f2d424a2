"""A source, join or aggregate, as the nodes that keep time after it see it."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from typing import Any, Protocol, TypeVar

from npipeline._graph.nodes import FailedItem
from npipeline._graph.specs import NodeSpec
from npipeline._runtime.core.traffic import resting
from npipeline._runtime.timing.approaches import has_partitions
from npipeline._runtime.tracking.tickets import Ticket

T = TypeVar("T")
_Emit = Callable[[Any], Awaitable[None] | None]


class Follower(Protocol):
    """A node after a feed, which is told of each item before that item goes on."""

    def stamp(self, feed: Feed, partition: Hashable, ticket: Ticket) -> None: ...

    def stir(self) -> None:
        """The feed has ended or failed, or was stopped."""


class Feed:
    """One giver of items. Its followers learn of each item, of its idleness and of its end."""

    def __init__(self, spec: NodeSpec, now: Callable[[], float]) -> None:
        self.id = spec.id
        self.followers: list[Follower] = []
        self.has_ended = False
        """A stop is no end."""
        self.partitioned: Any = spec.code.instance if spec.code and has_partitions(spec) else None
        self.quiet_since: Callable[[], float | None] = lambda: self._waiting_since
        """Since when it has been waiting for an item to give. None if it is not."""
        self.can_be_held = False
        self.given = 0
        self._now = now
        self._waiting_since: float | None = None
        self._held_by: set[object] = set()
        self._may_go = asyncio.Event()
        self._may_go.set()

    def stamp(self, ticket: Ticket, item: Any = None) -> None:
        """The ticket's item is the feed's next."""
        if type(item) is FailedItem or not self.followers:
            return
        partition = None if self.partitioned is None else self.partitioned.partition_of(item)
        for follower in self.followers:
            follower.stamp(self, partition, ticket)

    async def reading(self, read: Awaitable[T]) -> T:
        self._waiting_since = self._now()
        try:
            return await read
        except BaseException:
            self._stir()  # a source that is down is not idle: its items are piling up
            raise
        finally:
            self._waiting_since = None

    def end(self, *, cut_short: bool) -> None:
        self.has_ended, self._waiting_since = not cut_short, None
        self._stir()

    def gated(self, emit: _Emit) -> _Emit:
        """The source's `emit`, which now also counts, and waits while the source is held."""

        def gated_emit(entry: Any) -> Awaitable[None] | None:
            self.given += 1
            pause = emit(entry)
            return self._wait(pause) if self._held_by else pause

        return gated_emit if self.can_be_held else emit

    def hold(self, holder: object) -> None:
        if self.can_be_held:
            self._held_by.add(holder)
            self._may_go.clear()

    def let_go(self, holder: object) -> None:
        self._held_by.discard(holder)
        if not self._held_by:
            self._may_go.set()

    def free(self) -> None:
        """For a stop, which a source must get to see."""
        self.can_be_held = False
        self._held_by.clear()
        self._may_go.set()

    def _stir(self) -> None:
        for follower in self.followers:
            follower.stir()

    async def _wait(self, pause: Awaitable[None] | None) -> None:
        if pause is not None:
            await pause
        await resting(self._may_go.wait(), is_timed=True)
