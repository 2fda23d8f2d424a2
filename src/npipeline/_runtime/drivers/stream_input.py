"""Gives a stream node its input, and keeps what a restart would have to give it again."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Hashable
from typing import Any, NoReturn, Self

from npipeline._errors import MaterializationLimitError
from npipeline._graph.specs import NodeKind
from npipeline._plugins import NO_ITEM, WORK, Work
from npipeline._report import Fate
from npipeline._runtime.core import tickets
from npipeline._runtime.core.activity import TASK_STATE
from npipeline._runtime.core.failure import StopReading, cause_of
from npipeline._runtime.core.pacing import Meter
from npipeline._runtime.core.plan import is_plain_sequence
from npipeline._runtime.core.tickets import Ticket
from npipeline._runtime.drivers.wiring import Wiring
from npipeline._runtime.nodes.invocation import Call, Invocation, Subject
from npipeline._runtime.nodes.node import Node
from npipeline._runtime.nodes.opening import ensure_open
from npipeline._runtime.nodes.recovery import attempt
from npipeline._runtime.nodes.scopes import scope_key, settle

_Taken = tuple[Any, Ticket | None]


class _ReplayBuffer:
    """Keeps unchanged copies of the inputs. Those from a list or range cost little, and have no limit."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._items: list[_Taken] = []
        self.length = 0
        edges, level = node.plan.level.incoming[node.id], node.plan.level
        feeder = level.specs[edges[0].source]
        self._is_limited = (
            len(edges) > 1
            or not is_plain_sequence(feeder)
            or "max_materialized_items" in node.spec.given_options
        )
        sequence = None if self._is_limited or feeder.code is None else feeder.code.instance
        is_whole = not (
            node.run.tracked or node.run.job_state or node.is_watched or node.spec.stateless
        )
        self._range = sequence if type(sequence) is range and is_whole else None

    def add(self, item: Any, ticket: Ticket | None) -> Any:
        """Remember an input, and return what to give the node, or `NO_ITEM` if the buffer is full."""
        node = self._node
        if self.length >= node.spec.max_materialized_items:
            if self._is_limited:
                return NO_ITEM
            kept, item = item, node.copy(item)  # the sequence holds the original anyway
        else:
            kept = node.copy(item)
        if self._range is None or self._items or self._range[self.length] != kept:
            self._spell_out_range()
            self._items.append((kept, ticket))
        self.length += 1
        return item

    def again(self, index: int) -> _Taken:
        item, ticket = self._items[index] if self._range is None else (self._range[index], None)
        return self._node.copy_for_another(item, "its restart"), ticket

    def clear(self) -> None:
        self._items.clear()
        self.length = 0

    def _spell_out_range(self) -> None:
        if self._range is not None:
            self._items = [(number, None) for number in self._range[: self.length]]
            self._range = None


class StreamInput:
    """Takes a stream node's inputs from its channel, and handles their tickets and replays.

    Any output may depend on any input, so with `groups` one ticket, `group`, keeps all the inputs
    unfinished. A `stateless` node is instead done with each input when it asks for the next.
    """

    def __init__(
        self, node: Node, wiring: Wiring, read_to_end: Call, *, groups: bool = True
    ) -> None:
        self._node = node
        self._wiring = wiring
        self._inbox = wiring.inbox
        self._context = context = wiring.context
        run, spec = node.run, node.spec
        self._job_state = node.job_state
        self._task_state = None if self._job_state is None else TASK_STATE.get()
        self._meter = Meter(run.pacer)
        self.group: Ticket | None = None
        if groups and run.tracked:
            self.group = tickets.derive((node.id, scope_key(context)))
            if self._job_state is not None:
                self._job_state.collectors.add(self.group)
        self.stream = Invocation(node, read_to_end, context, NO_ITEM)
        self.stream.subject = Subject.STREAM
        self.on_input_done: Callable[[], None] | None = None
        self.attempt: Invocation | None = None
        """The attempt that watchers see. It lasts from one input until the node asks for the next."""
        self.taken = 0
        self.is_holding_back = False
        self._buffer = _ReplayBuffer(node) if node.plan.may_restart else None
        self._cursor = 0
        self._next: _Taken | None = None
        self._current: _Taken | None = None
        """The input that a stateless node is working on."""
        self._error: BaseException | None = None
        # If a checkpoint keeps the node's state, a stop must not look like the end of its input.
        self._is_kept_at_stop = (
            self._job_state is not None
            and spec.child is None
            and node.plan.code.participant is None
        )
        wiring.cut_short = False
        self.is_at_work = False
        """Whether the node's code is working on an item. A failure elsewhere lets it finish that item."""
        self._canceller, self._task = run.canceller, asyncio.current_task()

    @property
    def can_replay(self) -> bool:
        return self._buffer is not None

    @property
    def is_replaying(self) -> bool:
        return self._buffer is not None and self._cursor < self._buffer.length

    @property
    def was_cut_short(self) -> bool:
        return bool(self._wiring.cut_short)

    @property
    def is_suspended(self) -> bool:
        """Whether a stop has ended the node's call, which will go on after a resume."""
        return isinstance(self._error, StopReading)

    async def run(self) -> None:
        """Call `read_to_end`, and call it again after each restart."""
        spec = self._node.spec
        if spec.may_have_effects and not (spec.child or self._node.plan.code.participant):
            self._canceller.stepping[self._task] = lambda: self.is_at_work
        try:
            await attempt(self.stream)
        finally:
            self._canceller.stepping.pop(self._task, None)
        await self._finish_current()
        # A participant's input may end many times in a job, as it does at each stop.
        reads_on = self._node.plan.code.participant is not None and self._inbox.ended
        if self._job_state is not None and not (self.was_cut_short or reads_on):
            self._job_state.ended.add(self._node.id)

    async def __aenter__(self) -> None:
        """Begin one pass over the input."""
        await ensure_open(self.stream)
        self._cursor, self._next, self._error = 0, None, None
        if self._task_state is not None and self._node.spec.child is None:
            self._task_state.in_mid_step = True

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> bool:
        was_at_work, self.is_at_work = self.is_at_work, False
        if was_at_work and not isinstance(error, asyncio.CancelledError):
            self._canceller.end_step(self._task)
        if self.is_suspended and not isinstance(error, asyncio.CancelledError):
            return True
        if isinstance(self._error, Exception) and (error is None or isinstance(error, Exception)):
            raise self._error  # the node may have caught it, and missed input
        await self._end_attempt(error)
        if error is None:
            self._node.run.raise_if_cancelling()  # the node may have swallowed a cancellation too
        return False

    async def take(self) -> _Taken | None:
        """Return the next item and its ticket, or None at the end. A cancelled call loses nothing."""
        node = self._node
        if (
            self.is_at_work and self._canceller.finishing
        ):  # the item that it just finished is still acknowledged
            await self._finish_current()
        self.end_work()
        try:
            if self.attempt is not None:
                await self._end_attempt(None)
            if self._next is None and not await self._fetch():
                self.is_at_work = True
                return None
            assert self._next is not None
            item, ticket = taken = self._next
            self.stream.arrived, self.stream.provenance = item, ticket
            if node.is_watched:
                invocation = Invocation(node, self.stream.call, self._context, item, ticket)
                invocation.number = self.stream.number
                await node.watcher.before(invocation)
                self.attempt = invocation
        except (Exception, StopReading) as error:
            self._error = error
            raise
        self._next, self.is_at_work = None, True
        return taken

    def end_work(self) -> None:
        """Note that the node asks for an item or gives one. Raise if the node may not go on."""
        self.is_at_work = False
        if self._canceller.finishing:
            self._canceller.end_step(self._task)
        if self._error is not None:
            raise self._error

    def output_ticket(self, index: Hashable) -> Ticket | None:
        parent = self.group if self._current is None else self._current[1]
        return parent and tickets.derive((parent.key, self._node.id, index), [parent])

    async def _end_attempt(self, error: BaseException | None) -> None:
        invocation, self.attempt = self.attempt, None
        if invocation is not None:
            await self._node.watcher.after(invocation, None if error is None else cause_of(error))

    async def _finish_current(self) -> None:
        if self._current is None:
            return
        node, ticket, self._current = self._node, self._current[1], None
        is_sink = node.spec.kind is NodeKind.SINK
        node.counts.emitted += is_sink
        if self._buffer is not None:
            self._buffer.clear()
            self._cursor = 0
        if self.on_input_done is not None:
            self.on_input_done()
        await settle(ticket, Fate.SAVED if is_sink else None, self._context)

    async def _fetch(self) -> bool:
        node, buffer, inbox, meter = self._node, self._buffer, self._inbox, self._meter
        meter.count += 1
        if meter.count >= meter.limit:
            await meter.pace()
        if buffer is not None and self._cursor < buffer.length:
            self._next = buffer.again(self._cursor)
            self._cursor += 1
            return True
        if self._current is not None:
            await self._finish_current()
        if self.group is not None:
            self.group.drop_holds()
        task_state = self._task_state
        must_rest = task_state and (task_state.may_overflow or task_state.activity.is_gate_closed)
        if (must_rest or not inbox.entries) and not await self._wait_for_input():
            return False
        item, ticket = node.receive(inbox.take())
        self.taken += 1
        if buffer is not None:
            item = self._remember(buffer, item, ticket)
        self._next = item, ticket
        if node.spec.stateless and node.spec.child is None:
            self._current = self._next
        elif self.group is not None and ticket is not None:
            self.group.share_holds(ticket)  # for watermarks, an output comes from the last input
            if node.run.settles:
                self.group.adopt(ticket)
            await settle(ticket, None, self._context)
        return True

    async def _wait_for_input(self) -> bool:
        node, task_state = self._node, self._task_state
        node.run.raise_if_cancelling()
        if task_state is None or node.spec.child is not None:
            has_more = await self._inbox.ready()
        else:
            task_state.in_mid_step = task_state.may_overflow = False
            try:
                await task_state.activity.pass_gate()
                await self._wiring.outlet.room()
                has_more = await self._inbox.ready()
            finally:  # the node may cancel its read, as `asyncio.timeout` does, and go on
                task_state.in_mid_step = True
        if not has_more and self._inbox.cut_short:
            self._wiring.cut_short = True
            if self._is_kept_at_stop and self._job_state is not None:
                await self._job_state.pin(node.id)
                raise StopReading
        return has_more

    def _remember(self, buffer: _ReplayBuffer, item: Any, ticket: Ticket | None) -> Any:
        self.stream.note_progress()
        if (handed := buffer.add(item, ticket)) is not NO_ITEM:
            self._cursor += 1
            return handed
        self._buffer = None
        self.stream.restart_error = MaterializationLimitError(
            f"{self._node.id!r} cannot restart: it has read more than the {buffer.length:,} items "
            "that its replay buffer holds. Raise max_materialized_items=, or make it an item node."
        )
        return item


class Items:
    """The iterator that a stream node reads. It is not a generator, which a cancelled read would end."""

    def __init__(self, node: Node, inputs: StreamInput) -> None:
        self._node = node
        self._inputs = inputs
        # A watcher may wait in the middle of a read, and the node may read from several tasks.
        self._turn = asyncio.Lock() if node.is_watched else None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        taken = await (
            self._inputs.take() if self._turn is None else self._take_watched(self._turn)
        )
        if taken is None:
            raise StopAsyncIteration
        return taken[0]

    async def aclose(self) -> None:
        """Do nothing, but allow `contextlib.aclosing`. The input is closed when the node returns."""

    def __iter__(self) -> NoReturn:
        raise TypeError("A stream node's items are async. Write it with async def and async for.")

    async def _take_watched(self, turn: asyncio.Lock) -> _Taken | None:
        self._node.watcher.call_ended()
        try:
            async with turn:
                return await self._inputs.take()
        finally:
            WORK.set(Work(self._node.id, "item", self._inputs.attempt))
            self._node.watcher.call_began()


def was_cut_short(items: object) -> bool:
    """Whether a stop, and not the end of the data, ended the `items` of a stream node.

    Ask this before giving a result that needs the whole input, and give none if it is true. The
    node's inputs then stay unfinished: they are counted as held back, and not acknowledged.
    """
    if not isinstance(items, Items) or not items._inputs.was_cut_short:
        return False
    items._inputs.is_holding_back = True
    return True
