"""What a stage is connected to while its flow runs."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

from npipeline._context.context import PipelineContext
from npipeline._graph.specs import Edge
from npipeline._operators.channel import Channel
from npipeline._runtime.node import Emit, Entry, Node
from npipeline._runtime.segments import Loop
from npipeline._runtime.tickets import Ticket

SIDE_ENDED: Any = object()
"""A join's channel carries `(side, entry)`, and `(side, SIDE_ENDED)` when that side has no more."""


class Outlet:
    """The edges out of a stage's last node."""

    def __init__(self, node: Node, branches: list[tuple[Edge, Channel]]) -> None:
        self._node = node
        self._branches = branches
        self.on_unwanted: Callable[[], None] | None = None
        for _, channel in branches:
            channel.add_writer(self._check_wanted)

    def emit(self, entry: Entry) -> Awaitable[None] | None:
        """Broadcast. Every branch but the first gets a copy, made before any of them runs."""
        if len(self._branches) == 1:
            return self.emit_to(0, entry)
        wanted = [n for n, (_, channel) in enumerate(self._branches) if not channel.abandoned]
        entries = [entry, *(self._copy(entry, branch) for branch in wanted[1:])]
        full = [
            branch for branch, own in zip(wanted, entries, strict=False) if self._put(branch, own)
        ]
        return self._room(full) if full else None

    def emit_to(self, branch: int, entry: Entry) -> Awaitable[None] | None:
        return self._room([branch]) if self._put(branch, entry) else None

    def end(self) -> None:
        for edge, channel in self._branches:
            if edge.side is not None:
                channel.put((edge.side, SIDE_ENDED))
            channel.end_writer()

    def _put(self, branch: int, entry: Entry) -> bool:
        edge, channel = self._branches[branch]
        return channel.put(entry if edge.side is None else (edge.side, entry))

    async def _room(self, branches: list[int]) -> None:
        self._node.run.raise_if_cancelling()  # a node may have swallowed it, and no room will come
        for branch in branches:
            await self._branches[branch][1].room()

    def _copy(self, entry: Entry, branch: int) -> Entry:
        node = self._node
        if not node.run.tracked:
            return node.copy(entry)
        ticket = Ticket(node.copy(entry.item), (entry.key, node.id, branch), [entry])
        ticket.parts = entry.parts
        return ticket

    def _check_wanted(self) -> None:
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

    def feed(self, entries: Iterable[Entry]) -> Awaitable[None]:
        return self.loop(entries, self.context, self.emit)


Driver: TypeAlias = Callable[[Wiring], Awaitable[None]]
"""Runs a stage's first node to its end."""


async def drain(wiring: Wiring) -> None:
    """The driver of a stage that has only item nodes."""
    while await wiring.inbox.ready():
        await wiring.feed(wiring.inbox.available())
