"""Connects a stage to its channels, and moves the items in flight into a checkpoint and back.

A checkpoint stores each item as `[tag, item]`, under the node at which it waits. The tag is None for an
ordinary input, "done" for an output that waits for earlier ones, `["port", feeder, side]` at an operator,
and `["delivery", number, start]` at a sink that defers its writes.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

from npipeline._context.context import PipelineContext
from npipeline._graph.participant import Delivery
from npipeline._graph.specs import Edge
from npipeline._operators.base import Port
from npipeline._runtime.calls.segments import Leaving
from npipeline._runtime.core import tickets
from npipeline._runtime.core.activity import DONE, LEAVING, Waiting
from npipeline._runtime.core.channel import Channel, End
from npipeline._runtime.nodes.node import Emit, Entry, Loop, Node


class Outlet:
    """Writes to the channels of the edges that leave a stage's last node."""

    def __init__(self, node: Node, branches: list[tuple[Edge, Channel]]) -> None:
        self._node = node
        self._branches = [
            (Port(edge.source, edge.side) if channel.by_port else None, channel)
            for edge, channel in branches
        ]
        watermarks = node.run.watermarks
        self._watermarks = watermarks if watermarks.trackers and not node.plan.per_item else None
        self._targets = [edge.target for edge, _ in branches]
        self.on_unwanted: Callable[[], None] | None = None
        for _, channel in branches:
            channel.add_writer(self._check_wanted)

    def emit(self, entry: Entry) -> Awaitable[None] | None:
        """Send an entry to every branch. All but the first get a copy, made before any branch runs."""
        if len(self._branches) == 1:
            port, channel = self._branches[0]
            if self._watermarks is not None:
                return self.room() if self._put(0, entry) else None
            return self.room() if channel.put(entry if port is None else (port, entry)) else None
        wanted = [n for n, (_, channel) in enumerate(self._branches) if not channel.abandoned]
        entries = [entry, *(self._copy(entry, branch) for branch in wanted[1:])]
        full = [
            branch for branch, own in zip(wanted, entries, strict=False) if self._put(branch, own)
        ]
        if not wanted and self._watermarks is not None:
            entry.drop_holds()
        return self.room(full) if full else None

    def emit_to(self, branch: int, entry: Entry) -> Awaitable[None] | None:
        return self.room([branch]) if self._put(branch, entry) else None

    async def room(self, branches: Iterable[int] | None = None) -> None:
        # If a node swallowed a cancellation, no room would ever come.
        self._node.run.raise_if_cancelling()
        for branch in branches or range(len(self._branches)):
            await self._branches[branch][1].room()

    def end(self, end: End) -> None:
        for port, channel in self._branches:
            channel.end_writer(port, end)

    def _put(self, branch: int, entry: Entry) -> bool:
        port, channel = self._branches[branch]
        if self._watermarks is not None and entry.holds:
            entry.enter(self._targets[branch], channel)
            if channel.abandoned:
                entry.drop_holds()
        return channel.put(entry if port is None else (port, entry))

    def _copy(self, entry: Entry, branch: int) -> Entry:
        node = self._node
        item, ticket = node.unwrap(entry)
        copied = node.copy_for_another(item, "one of the branches after it", at_once=True)
        return copied if ticket is None else tickets.for_branch(ticket, node.id, branch, copied)

    def _check_wanted(self) -> None:
        if self._watermarks is not None:
            self._watermarks.drop_stranded()
        if self.on_unwanted and all(channel.abandoned for _, channel in self._branches):
            self.on_unwanted()


@dataclass(slots=True)
class Wiring:
    """A driver's connections. `loop` runs the stage's other nodes, and `emit` takes what leaves them."""

    context: PipelineContext
    inbox: Channel
    loop: Loop
    emit: Emit
    outlet: Outlet
    cut_short: bool | None = None
    """Whether a stop ended the stage's output. If the driver leaves it None, the inbox decides."""

    def feed(self, entries: Iterable[Entry]) -> Awaitable[None]:
        return self.loop(entries, self.context, self.emit)

    def feed_outputs(self, node: Node, outputs: list[Entry]) -> Awaitable[None]:
        """Feed several outputs of the stage's first node. A checkpoint meanwhile saves the rest."""
        if node.run.job_state is None or len(outputs) == 1:
            return self.feed(outputs)
        return self._feed_listed(node, outputs)

    async def _feed_listed(self, node: Node, outputs: list[Entry]) -> None:
        with Leaving(node, outputs) as rest:
            await self.feed(rest)


Driver: TypeAlias = Callable[[Wiring], Awaitable[None]]
"""A function that runs a stage's first node to its end."""


async def drain(wiring: Wiring) -> None:
    """Drive a stage that has only item nodes, by feeding it whatever arrives."""
    while await wiring.inbox.ready():
        await wiring.feed(wiring.inbox.available())


@dataclass(frozen=True, slots=True)
class Finished:
    """Marks an output from before a resume. It passes through a concurrent node only to stay in order."""

    entry: Entry


@dataclass(frozen=True, slots=True)
class Numbered:
    """Holds an item and its number, on their way into a sink that defers its writes."""

    entry: Entry
    number: int
    start: int = 0


def as_waiting(node: Node, entry: Entry) -> Waiting:
    """Return an input that an item node has not yet begun, in the form that a checkpoint lists."""
    if type(entry) is Finished:
        return Waiting(node.id, node.unwrap(entry.entry)[0], DONE)
    if type(entry) is Numbered:
        return Waiting(node.id, node.unwrap(entry.entry)[0], Delivery(entry.number, entry.start, 0))
    return Waiting(node.id, node.unwrap(entry)[0])


def waiting_in(node: Node, inbox: Channel) -> Iterator[Waiting]:
    if not inbox.by_port:
        yield from (as_waiting(node, entry) for entry in inbox.entries)
        return
    for port, entry in inbox.entries:
        if type(entry) is not End:
            yield Waiting(node.id, node.unwrap(entry)[0], port)


def stored_forms(node: Node, waiting: Waiting) -> Iterator[tuple[str, list[Any]]]:
    """Yield the node id and stored form of an item. An output is stored once for each next node."""
    tag, level = waiting.tag, node.plan.level
    if isinstance(tag, Port):
        yield node.id, [["port", *tag], waiting.item]
    elif isinstance(tag, Delivery):
        yield node.id, [["delivery", tag.number, tag.start], waiting.item]
    elif tag != LEAVING:
        yield node.id, [tag, waiting.item]
    else:
        for edge in level.outgoing[node.id]:
            is_operator = level.specs[edge.target].operator is not None
            port = ["port", edge.source, edge.side] if is_operator else None
            yield edge.target, [port, waiting.item]


def stored_at(node: Node) -> list[Any]:
    return [] if node.job_state is None else node.job_state.waiting.get(node.id, [])


def has_finished_outputs(node: Node) -> bool:
    return any(tag == DONE for tag, _ in stored_at(node))


def refill(node: Node, inbox: Channel) -> None:
    """Put the items that the last checkpoint saved at the node into its inbox, ahead of new ones."""
    restored = []
    for index, (tag, stored) in enumerate(stored_at(node)):
        entry = node.run.context.copy(stored)  # a composite's restart refills again
        if node.run.tracked:
            entry = tickets.derive((node.id, "restored", index), item=entry)
            entry.channel = inbox
            restored.append(entry)
        if tag == DONE:
            entry = Finished(entry)
        elif inbox.by_port:
            entry = _port_now(node, Port(*tag[1:])), entry
        elif tag is not None and tag[0] == "delivery" and defers_writes(node):
            entry = Numbered(entry, *tag[1:])
        inbox.put(entry)
    if restored:
        node.run.watermarks.hold_restored((node.id, "inbox"), restored)


def _port_now(node: Node, saved: Port) -> Port:
    """Return the saved port or, if the node before it has changed, the only port on the same side."""
    ports = [Port(edge.source, edge.side) for edge in node.plan.level.incoming[node.id]]
    return saved if saved in ports else next(port for port in ports if port.side == saved.side)


def defers_writes(node: Node) -> bool:
    participant = node.plan.code.participant
    return node.job_state is not None and participant is not None and participant.defers_writes


def resumed_state(node: Node) -> dict[str, Any]:
    """Return a copy of the node's state in the last checkpoint, or an empty dict."""
    resumed = {} if node.job_state is None else node.job_state.resumed
    return node.run.context.copy(resumed.get(node.id, {}))
