"""Runs a composite's sub-pipeline, its *child*, either once for each item or once over the whole stream."""

from __future__ import annotations

from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

from npipeline._context.context import ChildContext, PipelineContext
from npipeline._context.members import Scope
from npipeline._copying import without_references
from npipeline._runtime.calls.items import NOTHING, handed_to_child
from npipeline._runtime.core import tickets
from npipeline._runtime.core.activity import TASK_STATE
from npipeline._runtime.core.tickets import Ticket
from npipeline._runtime.drivers.positions import ReplayFilter
from npipeline._runtime.drivers.stream_input import StreamInput
from npipeline._runtime.drivers.streams import restore_for_replay
from npipeline._runtime.drivers.wiring import Driver, Wiring, resumed_state
from npipeline._runtime.nodes.drops import Drop
from npipeline._runtime.nodes.invocation import Call, Invocation
from npipeline._runtime.nodes.node import Emit, Entry, Node
from npipeline._runtime.nodes.scopes import commit, settle_as_child_did

RunLevel: TypeAlias = Callable[[PipelineContext, Driver, Emit], Awaitable[bool]]
"""The signature of `Flow.run`, which this layer cannot import."""


def child_call(node: Node, loop: Callable[..., Awaitable[Any]], *, takes_one: bool) -> Call:
    """Return a call that runs the child on one item, and gives its uncommitted context and its outputs."""

    async def call(invocation: Invocation) -> tuple[ChildContext, list[Entry]]:
        child, ticket = _new_child(node, invocation.context), invocation.provenance
        entry = handed_to_child(node, invocation.item, invocation.context)
        if ticket is not None:
            scope_ticket = tickets.ScopeTicket(ticket)
            child._scope = Scope(ticket=scope_ticket)
            entry = tickets.derive(ticket.key, [scope_ticket], entry)
        if takes_one:
            output = await loop(entry, child)
            return child, [] if output is NOTHING else [output]
        outputs: list[Entry] = []
        await loop((entry,), child, outputs.append)
        return child, outputs

    return call


def saving_whole_item(call: Call) -> Call:
    """Wrap `call` so that a checkpoint saves the composite's input while the child is waiting."""

    async def saving_call(invocation: Invocation) -> Any:
        task_state = TASK_STATE.get()
        assert task_state is not None
        task_state.whole_item = invocation.as_waiting()
        return await call(invocation)

    return saving_call


async def drive_whole_stream(node: Node, run_level: RunLevel, wiring: Wiring) -> None:
    await _WholeStream(node, run_level, wiring).run()


class _WholeStream:
    """Drives a composite whose child runs once over the whole stream.

    If the child may be restarted, its drops and the fates of its inputs are held back until it ends,
    because the replay after a restart would make them again. Otherwise tickets pass straight through.
    """

    def __init__(self, node: Node, run_level: RunLevel, wiring: Wiring) -> None:
        self._node = node
        self._run_level = run_level
        self._wiring = wiring
        self._restartable = node.plan.may_restart
        self._replay = ReplayFilter(node, checks=self._restartable)
        self._inputs = StreamInput(node, wiring, self._read_to_end, groups=self._restartable)
        self._child: ChildContext | None = None
        self._scope = Scope()
        self._fed: list[tuple[Ticket, Ticket]] = []
        """Each input's own ticket, with the ticket that represents it inside the current attempt."""
        self._committed: Counter[str] = Counter()
        """For each node, how many skips and dead letters have been committed for a checkpoint."""
        self._made_again: Counter[str] = Counter()

    async def run(self) -> None:
        node, job_state = self._node, self._node.job_state
        if job_state is not None:
            job_state.savers[node.id] = self._state
            job_state.objections[node.id] = self._is_catching_up
            job_state.before_saving[node.id] = self._commit_for_checkpoint
        await self._inputs.run()

    async def _read_to_end(self, invocation: Invocation) -> None:
        node, inputs, context = self._node, self._inputs, self._wiring.context
        self._replay.rewind()
        self._fed.clear()
        self._made_again = self._committed.copy()
        for inner in node.subtree() if self._child is not None else ():
            await restore_for_replay(inner)
        async with inputs:
            self._child = child = _new_child(node, context)
            child.items.update(resumed_state(node).get("items", {}))
            scope_ticket = None if inputs.group is None else tickets.ScopeTicket(inputs.group)
            child._scope = self._scope = Scope(can_be_undone=self._restartable, ticket=scope_ticket)
            self._wiring.cut_short = await self._run_level(child, self._feed_child, self._deliver)
        self._replay.finish()
        await self._commit()
        if inputs.group is not None:
            # A node in the child that stopped early may have left some inputs unfinished.
            inputs.group.disown_all_but(
                {own for own, stand_in in self._fed if stand_in.is_complete}
            )
            await settle_as_child_did(node, inputs.group, child, context)

    async def _feed_child(self, inner: Wiring) -> None:
        node, inputs, scope = self._node, self._inputs, self._scope
        while (taken := await inputs.take()) is not None:
            item, ticket = taken
            item = handed_to_child(node, item, self._wiring.context)
            if scope.can_be_undone and not inputs.can_replay:
                await self._commit()
                scope.can_be_undone = False
            if ticket is not None and scope.ticket is not None:
                self._fed.append(
                    (ticket, ticket := tickets.derive(ticket.key, [scope.ticket], item))
                )
            elif ticket is not None:
                ticket.item = item
            await inner.feed((item if ticket is None else ticket,))
        inner.cut_short = inputs.was_cut_short

    def _deliver(self, entry: Entry) -> Awaitable[None] | None:
        node, inputs, emit = self._node, self._inputs, self._wiring.emit
        item, ticket = node.unwrap(entry)
        if not self._restartable:
            return emit(node.emit(item, ticket))
        if ticket is not None:
            ticket.release(None)  # it completes no source item, since the scope's ticket stays held
        if not self._replay.is_new(item):
            return None
        inputs.stream.note_progress()
        return emit(node.emit(item, inputs.output_ticket(self._replay.position)))

    async def _commit(self) -> None:
        """Commit the child's skips and dead letters, but not those that a replay has repeated."""
        fresh = []
        for action in self._scope.deferred:
            name = action.node.id if isinstance(action, Drop) else ""
            if self._made_again[name]:
                self._made_again[name] -= 1
            else:
                self._committed[name] += 1
                fresh.append(action)
        self._scope.deferred = fresh
        if self._child is not None:
            await commit(self._node, self._child)

    async def _commit_for_checkpoint(self) -> None:
        self._fed.clear()  # the checkpoint settles them
        await self._commit()
        # The replay is over. A skip or dead letter that it did not repeat must not hide a later one.
        self._committed -= self._made_again
        self._made_again.clear()

    def _is_catching_up(self) -> bool:
        """Whether a restart's replay has yet to reach what was delivered or dropped before it."""
        if self._inputs.is_replaying or self._replay.is_behind:
            return True
        return self._made_again.total() > 0 and self._has_items_inside()

    def _has_items_inside(self) -> bool:
        run = self._node.run
        assert run.activity is not None
        inside = {inner.id for inner in self._node.subtree()} - {self._node.id}
        held = (
            each.node_id
            for task_state in run.activity.task_states
            for each in task_state.list_holdings()
        )
        queued = (node_id for node_id, inbox in run.inboxes.items() if inbox.entries)
        return not inside.isdisjoint((*held, *queued))

    def _state(self) -> dict[str, Any]:
        child = self._child
        items = {} if child is None else without_references(child.items, self._node.run.shared)
        return {"items": items} if items else {}


def _new_child(node: Node, parent: PipelineContext) -> ChildContext:
    assert node.spec.child is not None
    child = ChildContext(parent, node.spec.child._services)
    node.watcher.child_started(child)
    return child
