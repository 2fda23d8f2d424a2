"""Follows each source item through splits and merges, until all that came of it is finished.

In a *tracked* run, a ticket flows between the nodes in place of its item. A ticket is complete when it has
been released and all the tickets made from it are complete. Its key is the same whenever a retry or a
replay makes the item again. Tickets also carry the holds that keep a watermark back (see `holds`).
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Container, Hashable, Iterable, Sequence
from typing import Any

from npipeline._report import Fate
from npipeline._runtime.core.holds import Hold, combined

_RANK = {None: -1} | {fate: rank for rank, fate in enumerate(Fate)}


class Ticket:
    """One unfinished item. Its owner releases it exactly once, and its fate then goes to its parents."""

    __slots__ = (
        *("__weakref__", "_parents", "_references", "channel"),
        *("fate", "holds", "item", "key", "parts", "path"),
    )

    def __init__(
        self, item: Any, key: Hashable, parents: Iterable[Ticket] = (), is_batch: bool = False
    ) -> None:
        self.item = item
        self.key = key
        self.fate: Fate | None = None
        self.path: tuple[str, ...] = ()
        self.parts: Sequence[Ticket] | None = None
        """The ticket of each element, if the item is a batch that no node has replaced."""
        self._references = 1
        self.holds: tuple[Hold, ...] = ()
        """These keep back the watermarks of the joins and aggregates that the item is on its way to."""
        self.channel: Any = None
        """The last channel that the ticket was put into. It is kept only while there are holds."""
        self._parents = parents = list(parents)
        has_holds = False
        for parent in parents:
            parent._references += 1
            if parent.holds:
                has_holds = True
        if has_holds and len(parents) == 1:
            self.share_holds(parents[0])
        elif has_holds:
            self.channel = parents[-1].channel
            holds = (hold for parent in parents for hold in parent.holds)
            self.holds = combined(holds, self, is_batch=is_batch)

    def share_holds(self, other: Ticket) -> None:
        self.holds, self.channel = other.holds, other.channel
        for hold in self.holds:
            hold.holders.add(self)

    def drop_holds(self) -> None:
        """Let the watermarks pass this item."""
        holds, self.holds = self.holds, ()
        for hold in holds:
            hold.drop(self)

    def enter(self, node_id: str, channel: object) -> None:
        """Note that the ticket enters a node's channel, and drop the holds for nodes it cannot reach."""
        self.channel = channel
        for hold in self.holds:
            if node_id not in hold.destination.on_path:
                self.holds = tuple(each for each in self.holds if each is not hold)
                hold.drop(self)

    def adopt(self, parent: Ticket) -> None:
        parent._references += 1
        self._parents.append(parent)
        for node_id in self.path:
            parent.visit(node_id)

    def disown_all_but(self, kept: Container[Ticket]) -> None:
        """Forget every parent that is not in `kept`, without releasing it. Those never complete."""
        self._parents = [parent for parent in self._parents if parent in kept]

    def release_parents(self, fate: Fate) -> None:
        """Release the parents, because a checkpoint has saved them. The caller settles their origins."""
        parents, self._parents = self._parents, []
        for parent in parents:
            parent.release(fate)

    @property
    def is_complete(self) -> bool:
        return not self._references

    def visit(self, node_id: str) -> None:
        """Record that the item, and so every item that it was made from, has reached a node."""
        stack = [self]
        while stack:
            ticket = stack.pop()
            if node_id not in ticket.path:
                ticket.path += (node_id,)
                stack += ticket._parents

    def mark(self, fate: Fate | None) -> None:
        if _RANK[fate] > _RANK[self.fate]:
            self.fate = fate

    def release(self, fate: Fate | None) -> list[Origin]:
        """Give up one reference. Return the source items that this completes; the caller settles them."""
        for hold in self.holds:  # the tuple stays, for an element that an unbatch makes from it
            hold.drop(self)
        completed, stack = [], [(self, fate)]
        while stack:
            ticket, fate = stack.pop()
            if fate is not None:
                ticket.mark(fate)
            ticket._references -= 1
            if ticket._references:
                continue
            if type(ticket) is Origin:
                completed.append(ticket)
            for parent in reversed(ticket._parents):
                stack.append((parent, ticket.fate))
        return completed

    def origins(self) -> frozenset[tuple[str, int]]:
        """Return the `(source id, index)` of each source item that went into this one."""
        found, seen, stack = set(), {self}, [self]
        while stack:
            ticket = stack.pop()
            if isinstance(ticket, Origin):
                found.add((ticket.source_id, ticket.index))
            unseen = [parent for parent in ticket._parents if parent not in seen]
            seen.update(unseen)
            stack += unseen
        return frozenset(found)


class Origin(Ticket):
    """The ticket of a source item."""

    __slots__ = ("index", "on_complete", "source_id", "source_item")

    def __init__(
        self,
        item: Any,
        source_id: str,
        index: int,
        on_complete: Callable[[Origin], Awaitable[None]],
    ) -> None:
        super().__init__(item, (source_id, index))
        self.source_id = source_id
        self.index = index
        self.source_item = item
        self.on_complete = on_complete


class ScopeTicket(Ticket):
    """The root of the tickets inside one attempt of a composite, which may still be undone.

    Visited nodes and origins pass through it to its parent. Fates stop here until the composite commits.
    """

    __slots__ = ("saves_on_exit",)

    def __init__(self, parent: Ticket) -> None:
        super().__init__(None, parent.key)
        self._parents.append(parent)
        self.saves_on_exit = False


def derive(key: Hashable, parents: Iterable[Ticket] = (), item: Any = None) -> Ticket:
    """Return a ticket for an item that was made from `parents`. A restored item has no parents."""
    return Ticket(item, key, parents)


def for_branch(ticket: Ticket, node_id: str, branch: int, copied: Any) -> Ticket:
    """Return a ticket for the copy of an item that one branch of a broadcast gets."""
    own = Ticket(copied, (ticket.key, node_id, branch), [ticket])
    own.parts = ticket.parts
    return own


def for_batch(node_id: str, elements: Sequence[Ticket]) -> Ticket:
    batch = Ticket(None, (node_id, elements[0].key, len(elements)), elements, is_batch=True)
    batch.parts = elements
    return batch


def for_slice(batch: Ticket, length: int, low: int, high: int) -> Ticket:
    """Return a ticket for part of a split batch. Its parents are its own elements, if those are known."""
    key = (batch.key, low, high)
    if batch.parts is None or len(batch.parts) != length:
        return Ticket(None, key, [batch])
    half = Ticket(None, key, batch.parts[low:high], is_batch=True)
    half.parts = batch.parts[low:high]
    return half


def for_outputs(whole: Ticket, node_id: str, count: int, *, unbatches: bool) -> list[Ticket]:
    """Return tickets for a flat map's outputs. In an unbatch, each depends only on its own element."""
    parts = whole.parts if unbatches else None
    if parts is None or len(parts) != count:
        return [Ticket(None, (whole.key, node_id, index), [whole]) for index in range(count)]
    elements = [Ticket(None, (part.key, node_id, whole.key), [part]) for part in parts]
    for element, part in zip(elements, parts, strict=True):
        element.parts = part.parts
    return elements
