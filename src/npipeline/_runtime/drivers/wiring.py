"""What a stage is connected to while its flow runs."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import TypeAlias

from npipeline._context.context import PipelineContext
from npipeline._graph.specs import Edge
from npipeline._operators.base import Port
from npipeline._runtime.core.channel import Channel, End
from npipeline._runtime.core.node import Emit, Entry, Loop, Node
from npipeline._runtime.steps.segments import Leaving
from npipeline._runtime.tracking import tickets


class Outlet:
    """The edges out of a stage's last node."""

    def __init__(self, node: Node, branches: list[tuple[Edge, Channel]]) -> None:
        self._node = node
        self._branches = [
            (Port(edge.source, edge.side) if channel.by_port else None, channel)
            for edge, channel in branches
        ]
        timing = node.run.timing
        self._timing = timing if timing and timing.frontiers and not node.plan.per_item else None
        self._targets = [edge.target for edge, _ in branches]
        self.on_unwanted: Callable[[], None] | None = None
        for _, channel in branches:
            channel.add_writer(self._check_wanted)

    def emit(self, entry: Entry) -> Awaitable[None] | None:
        """Broadcast. Every branch but the first gets a copy, made before any of them runs."""
        if len(self._branches) == 1:
            port, channel = self._branches[0]
            if self._timing is not None:
                return self.room() if self._put(0, entry) else None
            return self.room() if channel.put(entry if port is None else (port, entry)) else None
        wanted = [n for n, (_, channel) in enumerate(self._branches) if not channel.abandoned]
        entries = [entry, *(self._copy(entry, branch) for branch in wanted[1:])]
        full = [
            branch for branch, own in zip(wanted, entries, strict=False) if self._put(branch, own)
        ]
        if not wanted and self._timing is not None:
            entry.drop_stamps()
        return self.room(full) if full else None

    def emit_to(self, branch: int, entry: Entry) -> Awaitable[None] | None:
        return self.room([branch]) if self._put(branch, entry) else None

    async def room(self, branches: Iterable[int] | None = None) -> None:
        self._node.run.raise_if_cancelling()  # a node may have swallowed it, and no room will come
        for branch in branches or range(len(self._branches)):
            await self._branches[branch][1].room()

    def end(self, end: End) -> None:
        for port, channel in self._branches:
            channel.end_writer(port, end)

    def _put(self, branch: int, entry: Entry) -> bool:
        port, channel = self._branches[branch]
        if self._timing is not None and entry.stamps:
            entry.enter(self._targets[branch], channel)
            if channel.abandoned:
                entry.drop_stamps()
        return channel.put(entry if port is None else (port, entry))

    def _copy(self, entry: Entry, branch: int) -> Entry:
        node = self._node
        item, ticket = node.unwrap(entry)
        copied = node.copy_for_another(item, "one of the branches after it", at_once=True)
        return copied if ticket is None else tickets.for_branch(ticket, node.id, branch, copied)

    def _check_wanted(self) -> None:
        if self._timing is not None:
            self._timing.drop_stranded()
        if self.on_unwanted and all(channel.abandoned for _, channel in self._branches):
            self.on_unwanted()


@dataclass(slots=True)
class Wiring:
    """`loop` is the segment that follows the stage's first node, and `emit` takes what leaves it."""

    context: PipelineContext
    inbox: Channel
    loop: Loop
    emit: Emit
    outlet: Outlet
    cut_short: bool | None = None
    """Set by a driver whose output is not cut short exactly when its inbox is."""

    def feed(self, entries: Iterable[Entry]) -> Awaitable[None]:
        return self.loop(entries, self.context, self.emit)

    def feed_outputs(self, node: Node, outputs: list[Entry]) -> Awaitable[None]:
        """Feed several outputs of the stage's first node, so that a checkpoint sees the rest."""
        if node.run.progress is None or len(outputs) == 1:
            return self.feed(outputs)
        return self._feed_listed(node, outputs)

    async def _feed_listed(self, node: Node, outputs: list[Entry]) -> None:
        with Leaving(node, outputs) as rest:
            await self.feed(rest)


Driver: TypeAlias = Callable[[Wiring], Awaitable[None]]
"""Runs a stage's first node to its end."""


async def drain(wiring: Wiring) -> None:
    """The driver of a stage that has only item nodes."""
    while await wiring.inbox.ready():
        await wiring.feed(wiring.inbox.available())
