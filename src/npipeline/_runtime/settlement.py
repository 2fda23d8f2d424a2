"""Tells a source, the lineage sink and plugins what became of each source item."""

from __future__ import annotations

import asyncio
from typing import Any

from npipeline._context.context import PipelineContext
from npipeline._errors import StateLimitError
from npipeline._graph.code import adapt, awaited, defines_method
from npipeline._graph.nodes import FailedItem
from npipeline._report import Fate, LineageRecord
from npipeline._runtime.failure import blame
from npipeline._runtime.node import Node
from npipeline._runtime.tickets import Origin, Ticket, guard_of


class Settlement:
    """Issues one source's tickets."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._acknowledge = None if node.spec.on_settled is None else adapt(node.spec.on_settled, 2)
        self._waiting = 0
        self.steady = asyncio.Event()
        """Clear from an error in the source until it is open again, or its reading has ended."""

    def ticket(self, item: Any, index: int, context: PipelineContext) -> Ticket:
        node, guard = self._node, guard_of(context)
        if guard is not None:
            return Ticket(item, (node.id, guard.key, index), [guard])
        if self._waiting >= node.spec.max_state_items:
            error = StateLimitError(
                f"Over {node.spec.max_state_items:,} of its items wait to settle. A stream node, a "
                "join or an aggregate holds its inputs until it is done with them: use item nodes, "
                "batches or windows, or raise max_state_items= on the source."
            )
            raise blame(node, error)
        origin = Origin(item, node.id, index, self._settled)
        if type(item) is FailedItem:
            origin.source_item = item.item
        self._waiting += 1
        node.run.unsettled[origin] = None
        return origin

    async def _settled(self, origin: Origin) -> None:
        node, fate = self._node, origin.fate or Fate.FILTERED
        self._waiting -= 1
        if self._acknowledge is not None:
            while not self.steady.is_set():
                await self.steady.wait()
            if not node.life.opened.is_set():  # its consumers stopped while it was restarting
                await node.life.start()
            try:
                with node.life.in_use():
                    reply = self._acknowledge.call(node.run.context, origin.source_item, fate)
                    await node.calling(awaited(reply))
            except Exception as error:
                raise blame(node, error, "Its on_settled raised this.") from None
        await publish(node, origin, fate)


async def publish(source: Node, origin: Origin, fate: Fate) -> None:
    run, sink = source.run, source.services.lineage_sink
    del run.unsettled[origin]
    run_id = run.context.run_identity.run_id
    record = LineageRecord(source.id, origin.index, origin.source_item, origin.path, fate, run_id)
    try:
        if sink is not None:
            handler: Any = sink
            reply = (
                handler.handle(record, run.context)
                if defines_method(sink, "handle")
                else handler(record)
            )
            await source.calling(awaited(reply))
        run.plugins.call("npipeline_item_settled", record=record)
    except Exception as error:
        raise blame(source, error, "The lineage sink, or a plugin, raised this.") from None
