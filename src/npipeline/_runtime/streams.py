"""Drives the users' nodes that read a whole stream: stream transforms and stream sinks."""

from __future__ import annotations

from collections.abc import AsyncIterable

from npipeline._graph.code import awaited
from npipeline._graph.nodes import FailedItem
from npipeline._report import Fate
from npipeline._runtime.attempt import Attempt
from npipeline._runtime.calls import code_of
from npipeline._runtime.closing import close_iterator
from npipeline._runtime.failure import blame
from npipeline._runtime.intake import Intake, Items
from npipeline._runtime.node import Node
from npipeline._runtime.recovery import reject
from npipeline._runtime.replay import Ledger
from npipeline._runtime.tickets import settle, settle_on_exit
from npipeline._runtime.wiring import Wiring
from npipeline._watching import NO_ITEM


async def drive_stream_transform(node: Node, wiring: Wiring) -> None:
    context, ledger = wiring.context, Ledger(node, checks=node.may_restart)

    async def deliver(item: object) -> None:
        intake.stream.note_progress()
        ticket = intake.output_ticket(ledger.position)
        try:
            if type(item) is FailedItem:
                await reject(node, context, item.item, ticket, item.error)
            else:
                await wiring.feed((node.emit(item, ticket),))
        except Exception as error:  # not the node's own: a restart would drop this item
            raise blame(node, error) from None

    async def read_to_end(attempt: Attempt) -> None:
        ledger.rewind()
        async with intake:
            stream = await node.calling(awaited(code_of(node).call(context, Items(node, intake))))
            if not isinstance(stream, AsyncIterable):
                error = TypeError(
                    f"A stream transform must give an async iterable, not {stream!r}."
                )
                raise blame(node, error, "Write it with async def and yield.")
            outputs = aiter(stream)
            try:
                while (item := await node.calling(anext(outputs, NO_ITEM))) is not NO_ITEM:
                    intake.raise_if_cut_short()
                    if ledger.is_new(item):
                        await deliver(item)
            finally:
                await node.calling(close_iterator(outputs))
        ledger.finish()

    intake = Intake(node, wiring, read_to_end)
    await intake.run()
    await settle(intake.group, None, context)


async def drive_stream_sink(node: Node, wiring: Wiring) -> None:
    context = wiring.context

    async def read_to_end(attempt: Attempt) -> None:
        async with intake:
            await node.calling(awaited(code_of(node).call(context, Items(node, intake))))

    intake = Intake(node, wiring, read_to_end)
    await intake.run()
    node.emitted += intake.taken
    if not intake.taken:
        return  # in a child, settling would report the composite's item as saved
    if intake.group is not None and node.spec.has_lifecycle:
        settle_on_exit(node.run, intake.group, context)
    else:
        await settle(intake.group, Fate.SAVED, context)
