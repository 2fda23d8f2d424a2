"""A stream node's input: what it has been handed, and what a restart must hand over again."""

from __future__ import annotations

import asyncio
from collections.abc import Hashable
from typing import Any, NoReturn, Self

from npipeline._errors import MaterializationLimitError
from npipeline._runtime.attempt import Attempt, Call, Subject, begin, end
from npipeline._runtime.failure import blame
from npipeline._runtime.node import Node
from npipeline._runtime.recovery import resolve
from npipeline._runtime.tickets import Ticket, scope_key, settle
from npipeline._runtime.wiring import Wiring
from npipeline._watching import NO_ITEM


class Intake:
    """With `groups`, every input is held by one ticket, `group`, since any output may depend on it."""

    def __init__(
        self, node: Node, wiring: Wiring, read_to_end: Call, *, groups: bool = True
    ) -> None:
        self._node = node
        self._inbox = wiring.inbox
        self._context = context = wiring.context
        self.group = (
            Ticket(None, (node.id, scope_key(context))) if groups and node.run.tracked else None
        )
        self.stream = Attempt(node, read_to_end, context, NO_ITEM)
        self.stream.subject = Subject.STREAM
        self._buffer: list[tuple[Any, Ticket | None]] | None = [] if node.may_restart else None
        self.taken = 0
        self._next: tuple[Any, Ticket | None] | None = None
        self._in_hand: Attempt | None = None
        self._error: Exception | None = None

    @property
    def can_replay(self) -> bool:
        return self._buffer is not None

    async def run(self) -> None:
        """Call `read_to_end`, again after each restart."""
        await resolve(self.stream)

    async def __aenter__(self) -> None:
        """Begin one pass over the input."""
        await self._node.life.ensure_open(self.stream)
        self.taken, self._next, self._error = 0, None, None

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        if self._error is not None and (error is None or isinstance(error, Exception)):
            raise self._error  # the node may have swallowed it, but its input was cut short
        await self._finish_item(error)
        if error is None:
            self._node.run.raise_if_cancelling()  # it may have swallowed that too

    async def take(self) -> tuple[Any, Ticket | None] | None:
        """The next item and its ticket, or None at the end. Loses nothing if it is cancelled."""
        node = self._node
        self.raise_if_cut_short()
        try:
            if self._in_hand is not None:
                await self._finish_item(None)
            if self._next is None and not await self._fetch():
                return None
            assert self._next is not None
            item, ticket = taken = self._next
            self.stream.arrived, self.stream.provenance = item, ticket
            if node.watchers:
                attempt = Attempt(node, self.stream.call, self._context, item, ticket)
                attempt.number = self.stream.number
                await begin(attempt)
                self._in_hand = attempt
        except Exception as error:
            self._error = error
            raise
        self._next = None
        return taken

    def raise_if_cut_short(self) -> None:
        if self._error is not None:
            raise self._error

    def output_ticket(self, index: Hashable) -> Ticket | None:
        return self.group and Ticket(None, (self.group.key, index), [self.group])

    async def _finish_item(self, error: BaseException | None) -> None:
        attempt, self._in_hand = self._in_hand, None
        if attempt is not None:
            await end(attempt, error)

    async def _fetch(self) -> bool:
        node, buffer = self._node, self._buffer
        if buffer is not None and self.taken < len(buffer):
            item, ticket = buffer[self.taken]
            self.taken += 1
            self._next = node.copy(item), ticket
            return True
        if not self._inbox.entries:
            node.run.raise_if_cancelling()
            if not await self._inbox.ready():
                return False
        try:
            item, ticket = self._next = node.receive(self._inbox.take())
        except Exception as error:  # from a plugin: a restart would go on without this item
            raise blame(node, error) from None
        self.taken += 1
        if buffer is not None:
            self._remember(buffer, item, ticket)
        if self.group is not None and ticket is not None:
            self.group.adopt(ticket)
            await settle(ticket, None, self._context)
        return True

    def _remember(
        self, buffer: list[tuple[Any, Ticket | None]], item: Any, ticket: Ticket | None
    ) -> None:
        node = self._node
        self.stream.note_progress()
        if len(buffer) < node.spec.max_materialized_items:
            buffer.append((node.copy(item), ticket))
            return
        self._buffer = None
        self.stream.restart_error = MaterializationLimitError(
            f"{node.id!r} cannot restart: it has read more than the {len(buffer):,} items that its "
            "replay buffer holds. Raise max_materialized_items=, or make it an item node."
        )


class Items:
    """What a user's stream node reads. Not a generator, which one cancelled read would end."""

    def __init__(self, node: Node, intake: Intake) -> None:
        self._node = node
        self._intake = intake
        # A watcher may wait in the middle of a read, and the node may read from several tasks.
        self._turn = asyncio.Lock() if node.watchers else None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        self._node.call_ended()
        try:
            if self._turn is None:
                taken = await self._intake.take()
            else:
                async with self._turn:
                    taken = await self._intake.take()
        finally:
            self._node.call_began()
        if taken is None:
            raise StopAsyncIteration
        return taken[0]

    async def aclose(self) -> None:
        """For `contextlib.aclosing`. The engine ends the upstream when the node returns."""

    def __iter__(self) -> NoReturn:
        raise TypeError("A stream node's items are async. Write it with async def and async for.")


def was_cut_short(items: object) -> bool:
    """Whether a stop, and not the end of the data, ended the `items` of a stream node."""
    return isinstance(items, Items) and items._node.run.stopped_early
