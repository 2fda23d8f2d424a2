"""Takes one entry through one item node: the general form of a segment's step."""

from __future__ import annotations

from typing import Any

from npipeline._context.context import PipelineContext
from npipeline._graph.nodes import FailedItem
from npipeline._graph.specs import NodeKind
from npipeline._report import Fate
from npipeline._runtime.attempt import Attempt, Call
from npipeline._runtime.drops import commit_drops
from npipeline._runtime.node import Entry, Node
from npipeline._runtime.recovery import Outcome, recover, reject, resolve
from npipeline._runtime.tickets import Ticket, settle, settle_guarded


async def process(node: Node, entry: Entry, context: PipelineContext) -> list[Entry]:
    """The entries that go on."""
    item, ticket = node.receive(entry)
    if node.spec.kind is not NodeKind.SOURCE:
        return await _process_part(node, context, item, ticket, None)
    if type(item) is FailedItem:
        await reject(node, context, item.item, ticket, item.error)
        return []
    return [node.emit(item, ticket)]


async def examine(node: Node, call: Call, entry: Entry, context: PipelineContext) -> Attempt | None:
    """Run the part of an operator that has no state, such as a key. None if the item was dropped."""
    item, ticket = node.receive(entry)
    attempt = Attempt(node, call, context, item, ticket)
    attempt.arrived = node.keep(item)
    outcome = await resolve(attempt)
    node.run.raise_if_cancelling()  # the user's function may have swallowed it
    return attempt if outcome is Outcome.DONE else None


async def rescue(
    node: Node, error: BaseException, arrived: Any, context: PipelineContext
) -> Attempt | None:
    """Recover from an error in a direct call. None if the item was dropped."""
    attempt = Attempt(node, node.call, context, arrived)
    node.withheld += 1
    if await recover(attempt, error) is Outcome.DROPPED:
        return None
    node.withheld -= 1
    return attempt


def handed_to_child(composite: Node, item: Any, parent: PipelineContext) -> Any:
    """A copy if the item could be, or hold, part of the parent's mappings, which no child may change."""
    return composite.copy(item, under_any_profile=True) if parent._holds_mutable_data() else item


async def reject_failed_item(node: Node, failed: FailedItem, context: PipelineContext) -> None:
    node.withheld += 1
    await reject(node, context, failed.item, None, failed.error)


async def _process_part(
    node: Node,
    context: PipelineContext,
    item: Any,
    ticket: Ticket | None,
    whole: tuple[Attempt, int] | None,
) -> list[Entry]:
    """`whole` is, for a half of a split batch, the attempt on the batch and where the half starts."""
    attempt = Attempt(node, node.call, context, item, ticket)
    attempt.arrived = node.keep(item)
    start = 0
    if whole is not None:
        attempt.key, start = whole[0].key, whole[1]
        attempt.part = (start, start + len(item))
    outcome = await resolve(attempt)
    if outcome is Outcome.DONE:
        return await _outputs(attempt)
    outputs: list[Entry] = []
    if outcome is Outcome.SPLIT:
        batch = attempt.arrived
        middle = len(batch) // 2
        for low, high in ((0, middle), (middle, len(batch))):
            half = ticket and _ticket_for_slice(ticket, len(batch), low, high)
            outputs += await _process_part(
                node, context, batch[low:high], half, (attempt, start + low)
            )
        await settle(ticket, None, context)
    return outputs


async def _outputs(attempt: Attempt) -> list[Entry]:
    node, ticket, context, result = (
        attempt.node,
        attempt.provenance,
        attempt.context,
        attempt.result,
    )
    kind = node.spec.kind
    if kind is NodeKind.SINK:
        node.emit(attempt.item, ticket)
        await settle(ticket, Fate.SAVED, context)
        return []
    if kind is NodeKind.FILTER:
        if result:
            return [node.emit(attempt.item, ticket)]
        node.filtered += 1
        await settle(ticket, Fate.FILTERED, context)
        return []
    if kind is NodeKind.COMPOSITE:
        child, entries = result
        await commit_drops(child)
        if ticket is None:
            return [node.emit(entry, None) for entry in entries]
        outputs = [node.emit(e.item, Ticket(None, (e.key, node.id), [ticket])) for e in entries]
        await settle_guarded(node.run, ticket, child._guard, context)
        return outputs
    if kind is NodeKind.FLAT_MAP or kind is NodeKind.UNBATCH:
        outputs = [
            node.emit(item, ticket and _ticket_for_element(node, ticket, len(result), index))
            for index, item in enumerate(result)
        ]
        await settle(ticket, None, context)
        return outputs
    if ticket is not None and kind is NodeKind.TRANSFORM:
        ticket.parts = None
    return [node.emit(result, ticket)]


def _ticket_for_slice(batch: Ticket, length: int, low: int, high: int) -> Ticket:
    key = (batch.key, low, high)
    if batch.parts is None or len(batch.parts) != length:
        return Ticket(None, key, [batch])
    half = Ticket(None, key, batch.parts[low:high])
    half.parts = batch.parts[low:high]
    return half


def _ticket_for_element(node: Node, whole: Ticket, length: int, index: int) -> Ticket:
    parts = whole.parts if node.spec.kind is NodeKind.UNBATCH else None
    if parts is None or len(parts) != length:
        return Ticket(None, (whole.key, node.id, index), [whole])
    element = Ticket(None, (parts[index].key, node.id, whole.key), [parts[index]])
    element.parts = parts[index].parts
    return element
