"""Follows each source item through splits and merges, until all that came of it is finished.

In a tracked run a ticket flows in place of its item. A ticket holds its parents: it is complete
when it has been released and all tickets made from it are complete.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Container, Hashable, Iterable, Sequence
from typing import Any

from npipeline._context.context import ChildContext, PipelineContext
from npipeline._report import Fate
from npipeline._runtime.run import Run

_RANK = {None: -1} | {fate: rank for rank, fate in enumerate(Fate)}


class Ticket:
    __slots__ = ("_holds", "_parents", "fate", "item", "key", "parts", "path")

    def __init__(self, item: Any, key: Hashable, parents: Iterable[Ticket] = ()) -> None:
        self.item = item
        self.key = key
        self.fate: Fate | None = None
        self.path: tuple[str, ...] = ()
        self.parts: Sequence[Ticket] | None = None
        """For a batch that no node has replaced: the ticket of each element."""
        self._holds = 1
        self._parents: list[Ticket] = []
        for parent in parents:
            self.adopt(parent)

    def adopt(self, parent: Ticket) -> None:
        parent._holds += 1
        self._parents.append(parent)
        for node_id in self.path:
            parent.visit(node_id)

    def disown_all_but(self, kept: Container[Ticket]) -> None:
        """The other parents stay held, and so never complete."""
        self._parents = [parent for parent in self._parents if parent in kept]

    @property
    def is_complete(self) -> bool:
        return not self._holds

    def visit(self, node_id: str) -> None:
        if node_id not in self.path:
            self.path += (node_id,)
            for parent in self._parents:
                parent.visit(node_id)

    def mark(self, fate: Fate | None) -> None:
        if _RANK[fate] > _RANK[self.fate]:
            self.fate = fate

    async def release(self, fate: Fate | None) -> None:
        self.mark(fate)
        self._holds -= 1
        if not self._holds:
            await self._complete()

    async def _complete(self) -> None:
        for parent in self._parents:
            await parent.release(self.fate)

    def origins(self) -> frozenset[tuple[str, int]]:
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

    __slots__ = ("_on_complete", "index", "source_id", "source_item")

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
        self._on_complete = on_complete

    async def _complete(self) -> None:
        await self._on_complete(self)


class Guard(Ticket):
    """The root of the tickets inside one attempt of a composite, which may yet be undone.

    Paths and origins pass through it. Fates stop at it, until the composite commits.
    """

    __slots__ = ("saves_on_exit",)

    def __init__(self, parent: Ticket) -> None:
        super().__init__(None, parent.key)
        self._parents.append(parent)
        self.saves_on_exit = False


def guard_of(context: PipelineContext) -> Guard | None:
    while isinstance(context, ChildContext):
        guard: Guard | None = context._guard
        if guard is not None:
            return guard
        context = context._parent
    return None


def scope_key(context: PipelineContext) -> Hashable:
    """Tells apart the tickets that one node makes in different children."""
    guard = guard_of(context)
    return guard and guard.key


async def settle(ticket: Ticket | None, fate: Fate | None, context: PipelineContext) -> None:
    """The holder is done with this ticket. `fate` is None when tickets made from it go on."""
    if ticket is not None:
        guard = guard_of(context)
        if guard is not None:
            guard.mark(fate)
        await ticket.release(fate)


def settle_on_exit(run: Run, ticket: Ticket, context: PipelineContext) -> None:
    """For a stream sink that is a context manager, whose items are safe only once it has exited."""
    guard = guard_of(context)
    if guard is None:
        run.saved_on_exit.append(ticket)
    else:
        guard.saves_on_exit = True


async def settle_guarded(run: Run, ticket: Ticket, guard: Guard, context: PipelineContext) -> None:
    """Apply to a composite's input what happened inside the child that succeeded."""
    if guard.saves_on_exit:
        settle_on_exit(run, Ticket(None, ticket.key, [ticket]), context)
    await settle(ticket, guard.fate, context)
