"""Runs a sub-pipeline: once per item, or once over the whole stream."""

from __future__ import annotations

from collections.abc import Awaitable

from npipeline._context.context import ChildContext, PipelineContext
from npipeline._runtime.attempt import Attempt, Call
from npipeline._runtime.drops import commit_drops
from npipeline._runtime.guards import one_of
from npipeline._runtime.intake import Intake
from npipeline._runtime.items import handed_to_child
from npipeline._runtime.node import Entry, Node
from npipeline._runtime.replay import Ledger
from npipeline._runtime.tickets import Guard, Ticket, settle_guarded
from npipeline._runtime.wiring import Wiring


def child_call(node: Node) -> Call:
    """Gives the child's context, which withholds its drops, and the entries that it put out."""

    async def call(attempt: Attempt) -> tuple[ChildContext, list[Entry]]:
        child = _new_child(node, attempt.context)
        entry = handed_to_child(node, attempt.item, attempt.context)
        if attempt.provenance is not None:
            child._guard = Guard(attempt.provenance)
            entry = Ticket(entry, attempt.provenance.key, [child._guard])
        outputs: list[Entry] = []
        await node.flow.loop((entry,), child, outputs.append)
        return child, outputs

    return call


def children_take_turns(node: Node, call: Call) -> Call:
    """A stream node cannot be closed while a sibling child is in the middle of it."""
    restarts_a_stream = any(
        inner.may_restart and inner.life.holds_resources and not inner.spec.is_item_node
        for inner in node.subtree()
    )
    return one_of(1, call) if restarts_a_stream else call


async def drive_whole_stream(node: Node, wiring: Wiring) -> None:
    # A child that may be restarted is treated like a user's stream node: its drops and its inputs'
    # fates wait for its end, since a replay makes them again. Otherwise tickets pass straight through.
    restartable, ledger = node.may_restart, Ledger(node, checks=node.may_restart)
    child: ChildContext
    fed: list[tuple[Ticket, Ticket]] = []  # each input's ticket, and its stand-in in this pass

    async def feed_child(inner: Wiring) -> None:
        while (taken := await intake.take()) is not None:
            item, ticket = taken
            item = handed_to_child(node, item, wiring.context)
            if child._withholds and not intake.can_replay:
                await commit_drops(child)
                child._withholds = False
            if ticket is not None and restartable:
                fed.append((ticket, ticket := Ticket(item, ticket.key, [child._guard])))
            elif ticket is not None:
                ticket.item = item
            await inner.feed((item if ticket is None else ticket,))

    def deliver(entry: Entry) -> Awaitable[None] | None:
        item, ticket = node.unwrap(entry)
        if not restartable:
            return wiring.emit(node.emit(item, ticket))
        pause = None
        if ledger.is_new(item):
            intake.stream.note_progress()
            pause = wiring.emit(node.emit(item, intake.output_ticket(ledger.position)))
        return pause if ticket is None else release(ticket, pause)

    async def release(ticket: Ticket, pause: Awaitable[None] | None) -> None:
        await ticket.release(None)
        if pause is not None:
            await pause

    async def read_to_end(attempt: Attempt) -> None:
        nonlocal child
        ledger.rewind()
        fed.clear()
        async with intake:
            child = _new_child(node, wiring.context)
            child._withholds = restartable
            child._guard = intake.group and Guard(intake.group)
            await node.flow.run(child, feed_child, deliver)
        ledger.finish()
        await commit_drops(child)
        if intake.group is not None:
            # A node in the child that stopped early may have left some inputs unfinished.
            intake.group.disown_all_but({own for own, stand_in in fed if stand_in.is_complete})
            await settle_guarded(node.run, intake.group, child._guard, wiring.context)

    intake = Intake(node, wiring, read_to_end, groups=restartable)
    await intake.run()


def _new_child(node: Node, parent: PipelineContext) -> ChildContext:
    child = ChildContext(parent, node.flow.services)
    for watcher in node.watchers:
        watcher.child_started(child)
    return child
