"""Drives a batch node."""

from __future__ import annotations

import asyncio
import math
from typing import Any

from npipeline._graph.settings import BatchSettings
from npipeline._operators.channel import Channel
from npipeline._runtime.items import examine
from npipeline._runtime.node import Node
from npipeline._runtime.tickets import Ticket, settle
from npipeline._runtime.wiring import Wiring


async def drive_batch(node: Node, wiring: Wiring) -> None:
    settings: BatchSettings = node.spec.target
    inbox, context, clock = wiring.inbox, wiring.context, node.run.clock
    items: list[Any] = []
    tickets: list[Ticket] = []
    deadline = math.inf

    async def flush() -> None:
        nonlocal items, tickets, deadline
        batch, parts, ticket = items, tickets, None
        items, tickets, deadline = [], [], math.inf
        if parts:
            ticket = Ticket(None, (node.id, parts[0].key, len(parts)), parts)
            ticket.parts = parts
            for part in parts:
                await settle(part, None, context)
        await wiring.feed((node.emit(batch, ticket),))

    while not inbox.ended:
        if not inbox.entries:
            if deadline == math.inf:
                await inbox.ready()
            elif clock.monotonic() >= deadline or not await _ready_within(node, inbox, deadline):
                await flush()
            continue
        if not node.watchers:
            item, ticket = node.receive(inbox.take())
        elif attempt := await examine(node, node.call, inbox.take(), context):
            item, ticket = attempt.item, attempt.provenance
        else:
            continue
        if not items and settings.max_wait is not None:
            deadline = clock.monotonic() + settings.max_wait
        items.append(item)
        if ticket is not None:
            tickets.append(ticket)
        if len(items) >= settings.size:
            await flush()
    if items:
        await flush()


async def _ready_within(node: Node, inbox: Channel, deadline: float) -> bool:
    """Whether the inbox got an entry, or ended, before the deadline."""
    clock = node.run.clock
    timer = asyncio.create_task(clock.sleep(deadline - clock.monotonic()))
    timer.add_done_callback(lambda _: inbox.changed.set())
    try:
        inbox.changed.clear()
        await inbox.changed.wait()
        return not timer.done()
    finally:
        timer.cancel()
        await asyncio.wait([timer])
