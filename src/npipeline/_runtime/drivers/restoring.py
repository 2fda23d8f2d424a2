"""Items in flight, from the channels into a checkpoint and back.

Each is stored as `[tag, item]`, under the node that it waits at. The tag is None for an ordinary
input, "done" for an output that waits for earlier ones, `["port", feeder, side]` at an operator,
and `["delivery", number, start]` at a sink that defers its writes.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from npipeline._graph.participant import Delivery
from npipeline._operators.base import Port
from npipeline._operators.kinds import OPERATORS
from npipeline._runtime.core.channel import Channel, End
from npipeline._runtime.core.node import Entry, Node
from npipeline._runtime.core.traffic import DONE, LEAVING, Waiting
from npipeline._runtime.tracking import tickets


@dataclass(frozen=True, slots=True)
class Finished:
    """In a pool's inbox: an output from before the resume, which only has to keep its place."""

    entry: Entry


@dataclass(frozen=True, slots=True)
class Numbered:
    """An entry on its way into a sink that defers its writes."""

    entry: Entry
    number: int
    start: int = 0


def as_waiting(node: Node, entry: Entry) -> Waiting:
    """For an entry of any kind that an item node has not begun."""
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
    """Where and how to store an item that `node` holds. One that is leaving goes to each next node."""
    tag, level = waiting.tag, node.plan.level
    if isinstance(tag, Port):
        yield node.id, [["port", *tag], waiting.item]
    elif isinstance(tag, Delivery):
        yield node.id, [["delivery", tag.number, tag.start], waiting.item]
    elif tag != LEAVING:
        yield node.id, [tag, waiting.item]
    else:
        for edge in level.outgoing[node.id]:
            is_operator = level.specs[edge.target].kind in OPERATORS
            port = ["port", edge.source, edge.side] if is_operator else None
            yield edge.target, [port, waiting.item]


def stored_at(node: Node) -> list[Any]:
    progress = node.run.progress
    return [] if progress is None or node.plan.per_item else progress.waiting.get(node.id, [])


def has_finished_outputs(node: Node) -> bool:
    return any(tag == DONE for tag, _ in stored_at(node))


def refill(node: Node, inbox: Channel) -> None:
    """Put back what waited at the node, ahead of all that will come."""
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
    if restored and node.run.timing is not None:
        node.run.timing.stamp_restored((node.id, "inbox"), restored)


def _port_now(node: Node, saved: Port) -> Port:
    """If a node before it has come or gone, the only port of that side. Any other was refused."""
    ports = [Port(edge.source, edge.side) for edge in node.plan.level.incoming[node.id]]
    return saved if saved in ports else next(port for port in ports if port.side == saved.side)


def defers_writes(node: Node) -> bool:
    if node.run.progress is None or node.plan.per_item:
        return False
    participant = node.plan.code.participant
    return participant is not None and participant.defers_writes


def resumed_state(node: Node) -> dict[str, Any]:
    """A copy of what the last checkpoint holds of the node. Empty if nothing."""
    progress = node.run.progress
    if progress is None or node.plan.per_item:
        return {}
    return node.run.context.copy(progress.resumed.get(node.id, {}))
