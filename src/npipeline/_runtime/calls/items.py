"""Takes one entry through one item node, with every feature.

`process` counts the item, tells the watchers, splits batches and handles tickets. A *segment*, which is the
generated loop over a line of nodes, calls a node directly only if the node needs none of that. It then uses
the other functions here for its errors.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import Any

from npipeline._context.context import PipelineContext
from npipeline._errors import ConfigurationError
from npipeline._graph.nodes import FailedItem, Position
from npipeline._graph.participant import DELIVERY
from npipeline._graph.specs import NodeKind
from npipeline._report import Fate
from npipeline._runtime.calls.step import Step
from npipeline._runtime.core import tickets
from npipeline._runtime.core.activity import DONE, Holding, Waiting
from npipeline._runtime.core.failure import fatal
from npipeline._runtime.core.tickets import Ticket
from npipeline._runtime.nodes.invocation import Invocation
from npipeline._runtime.nodes.node import Entry, Node
from npipeline._runtime.nodes.recovery import attempt, follow_policy, report_bad_item
from npipeline._runtime.nodes.scopes import commit, settle, settle_as_child_did

NOTHING = object()
"""A sub-pipeline returns this in place of its one output, if it has dropped the item."""
NOT_ITEMS = frozenset({FailedItem, Position})
_PASSING = frozenset({NodeKind.SOURCE, NodeKind.COMPOSITE_INPUT, NodeKind.COMPOSITE_OUTPUT})
# Python 3.11 takes as long to find an enum's member as to make three calls.
_SOURCE, _TRANSFORM, _SINK = NodeKind.SOURCE, NodeKind.TRANSFORM, NodeKind.SINK


async def process(step: Step, entry: Entry, context: PipelineContext) -> list[Entry]:
    """Take `entry` through the node under its policy, and return the entries that go on."""
    node = step.node
    item, ticket = node.receive(entry)
    kind = node.spec.kind
    if kind in _PASSING:
        is_source = kind is _SOURCE
        if is_source and type(item) in NOT_ITEMS:
            await _report(node, item, ticket, context)
            return []
        if is_source or not node.is_watched:
            return [node.emit(item, ticket)]
    if node.run.pacer.is_overdue():
        await node.run.pacer.share_loop()
    invocation = _invocation(step, context, item, ticket)
    await attempt(invocation)
    if invocation.was_split:
        return await _split(step, invocation)
    return [] if invocation.fate is not None else await _outputs(step, invocation)


async def call_in_full(step: Step, item: Any, context: PipelineContext) -> Invocation:
    """Call the node with all its options, for a segment that counts the item itself."""
    invocation = _invocation(step, context, item, None)
    step.node.counts.not_passed_on += 1
    await attempt(invocation)
    step.node.counts.not_passed_on -= invocation.fate is None
    return invocation


async def after_error(
    step: Step, error: BaseException, arrived: Any, context: PipelineContext, permit: int = 0
) -> Invocation:
    """Follow the node's policy, after a segment's direct call of the node has raised `error`."""
    if step.node.plan.protects_awaits:
        step.node.run.canceller.end_call(has_failed=True)
    invocation = Invocation(step.node, step.call, context, arrived)
    step.node.counts.not_passed_on += 1
    if step.shortcut is not None:
        step.shortcut.failed(permit, error)
    await follow_policy(invocation, error)
    step.node.counts.not_passed_on -= invocation.fate is None
    return invocation


async def after_failed_item(node: Node, failed: Any, context: PipelineContext) -> Fate | None:
    """Handle a `FailedItem` or a `Position` that the generated loop found among a source's items."""
    node.counts.not_passed_on += 1
    return await _report(node, failed, None, context)


async def _report(
    source: Node, failed: FailedItem | Position, ticket: Ticket | None, context: PipelineContext
) -> Fate | None:
    if isinstance(failed, Position):
        error = ConfigurationError(
            "It yielded a Position, but could not be opened there. Give it a keyword-only "
            "parameter, as in def read(*, position)."
        )
        raise fatal(source.plan, error)
    return await report_bad_item(source, context, failed.item, ticket, failed.error)


def handed_to_child(composite: Node, item: Any, parent: PipelineContext) -> Any:
    """Return the item for a sub-pipeline. Copy it if it may be a part of the parent's context."""
    return composite.copy(item, under_any_profile=True) if parent._holds_mutable_data() else item


def _invocation(
    step: Step, context: PipelineContext, item: Any, ticket: Ticket | None
) -> Invocation:
    invocation = Invocation(step.node, step.call, context, item, ticket)
    invocation.arrived = step.node.keep(item)
    return invocation


async def _split(step: Step, whole: Invocation) -> list[Entry]:
    """Try each half of a batch, and each half of a half that is split again, in order."""
    node, context, delivery = step.node, whole.context, DELIVERY.get()
    outputs: list[Entry] = []
    parts = deque(await _halves(whole, 0))

    def tag(start: int) -> Any:
        return delivery and delivery._replace(start=delivery.start + start)

    def held() -> Iterator[Waiting]:
        yield from (Waiting(node.id, batch, tag(start)) for batch, _, start in parts)

    def finished() -> Iterator[Waiting]:
        yield from (Waiting(node.id, node.unwrap(entry)[0], DONE) for entry in outputs)

    while parts:
        batch, ticket, start = parts.popleft()
        invocation = _invocation(step, context, batch, ticket)
        invocation.key, invocation.part = whole.key, (start, start + len(batch))
        invocation.behind = len(whole.arrived) - start - len(batch)
        invocation.earlier_outputs = finished
        DELIVERY.set(tag(start))
        with Holding(held, applies=not node.plan.per_item):
            await attempt(invocation)
        if invocation.was_split:
            parts.extendleft(reversed(await _halves(invocation, start)))
        elif invocation.fate is None:
            outputs += await _outputs(step, invocation)
    return outputs


async def _halves(invocation: Invocation, start: int) -> list[tuple[Any, Ticket | None, int]]:
    batch, ticket = invocation.arrived, invocation.provenance
    middle = len(batch) // 2
    halves = [
        (batch[low:high], ticket and tickets.for_slice(ticket, len(batch), low, high), start + low)
        for low, high in ((0, middle), (middle, len(batch)))
    ]
    await settle(ticket, None, invocation.context)
    return halves


async def _outputs(step: Step, invocation: Invocation) -> list[Entry]:
    node, tells = step.node, step.emits_in_order
    ticket, context, result = invocation.provenance, invocation.context, invocation.result
    kind = node.spec.kind
    if kind is _TRANSFORM:
        if ticket is not None:
            ticket.parts = None
        return [node.emit(result, ticket, tells_watchers=tells)]
    if kind is _SINK:
        node.emit(invocation.item, ticket)
        await settle(ticket, Fate.SAVED, context)
        return []
    if kind is NodeKind.FILTER:
        if result:
            return [node.emit(invocation.item, ticket, tells_watchers=tells)]
        node.counts.filtered += 1
        await settle(ticket, Fate.FILTERED, context)
        return []
    if kind is NodeKind.COMPOSITE:
        child, entries = result
        await commit(node, child)
        if ticket is None:
            return [node.emit(entry, None, tells_watchers=tells) for entry in entries]
        outputs = [
            node.emit(e.item, tickets.derive((e.key, node.id), [ticket]), tells_watchers=tells)
            for e in entries
        ]
        await settle_as_child_did(node, ticket, child, context)
        return outputs
    if kind is NodeKind.FLAT_MAP or kind is NodeKind.UNBATCH:
        if ticket is None:
            return [node.emit(item, None, tells_watchers=tells) for item in result]
        own = tickets.for_outputs(ticket, node.id, len(result), unbatches=kind is NodeKind.UNBATCH)
        outputs = [node.emit(*pair, tells_watchers=tells) for pair in zip(result, own, strict=True)]
        await settle(ticket, None, context)
        return outputs
    return [node.emit(result, ticket, tells_watchers=tells)]
