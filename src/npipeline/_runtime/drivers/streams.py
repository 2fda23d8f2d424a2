"""Drives the user's nodes that read a whole stream: stream transforms and stream sinks."""

from __future__ import annotations

from collections.abc import AsyncIterable

from npipeline._errors import CheckpointError
from npipeline._graph.nodes import FailedItem
from npipeline._graph.reach import sinks_that_would_repeat
from npipeline._graph.specs import NodeKind
from npipeline._plugins import NO_ITEM
from npipeline._report import Fate
from npipeline._runtime.calls.step import close_iterator
from npipeline._runtime.core.activity import JobState
from npipeline._runtime.core.failure import fatal
from npipeline._runtime.drivers.positions import ReplayFilter, carried_by
from npipeline._runtime.drivers.stream_input import Items, StreamInput
from npipeline._runtime.drivers.wiring import Wiring
from npipeline._runtime.nodes.invocation import Invocation
from npipeline._runtime.nodes.node import Node
from npipeline._runtime.nodes.recovery import report_bad_item
from npipeline._runtime.nodes.scopes import settle, settle_on_exit


async def restore_for_replay(node: Node) -> None:
    """Put a node back in the state it had when this run began, before a restart replays its input."""
    job_state = node.run.job_state
    if job_state is not None and node.id in job_state.at_start:
        state = node.run.context.copy(job_state.at_start[node.id])
        await node.invoke("checkpoint", node.plan.code.instance.restore, state)


async def _run_stream_node(node: Node, inputs: StreamInput, wiring: Wiring) -> None:
    await inputs.run()
    job_state = node.run.job_state
    has_returned = job_state is not None and node.id in job_state.ended
    if job_state and job_state.carried_over and has_returned and not wiring.inbox.ended:
        _refuse_to_repeat_in_next_job(node, job_state)


def _refuse_to_repeat_in_next_job(node: Node, job_state: JobState) -> None:
    """Fail if the items that the node left unread would make the next job repeat items in a sink.

    The run fails before a checkpoint records the node's end, so the job can be fixed and resumed. A first
    job may well be the only one, so it finishes, and the job after it is refused instead.
    """
    for source in node.plan.upstream():
        if source.kind is not NodeKind.SOURCE or source.code is None:
            continue
        if not (sinks := sinks_that_would_repeat(node.plan.root_graph, source.id)):
            continue
        saver = job_state.savers.get(source.id)
        state = saver() if saver else job_state.resumed.get(source.id, {})
        if carried_by(source.code, state) is not None:
            error = CheckpointError(
                f"It returned before the end of its input, and the position of {source.id!r} "
                f"carries over. The next job would miss the unread items, or give {sinks[0]!r} the "
                "same items again. Read the input to its end, or put the limit in the source, and "
                "run again to resume. If a repeat is harmless, mark the sink idempotent=True."
            )
            raise fatal(node.plan, error)


async def drive_stream_transform(node: Node, wiring: Wiring) -> None:
    context, replay, passes = wiring.context, ReplayFilter(node, checks=node.plan.may_restart), 0

    async def deliver(item: object) -> None:
        inputs.stream.note_progress()
        ticket = inputs.output_ticket(replay.position)
        try:
            if type(item) is FailedItem:
                await report_bad_item(node, context, item.item, ticket, item.error)
            else:
                await wiring.feed((node.emit(item, ticket),))
        except Exception as error:  # the node did not raise it, and a restart would lose this item
            raise fatal(node.plan, error) from None

    async def read_to_end(invocation: Invocation) -> None:
        nonlocal passes
        replay.rewind()
        if (
            passes := passes + 1
        ) > 1 and not node.spec.stateless:  # a stateless node replays only one item
            await restore_for_replay(node)
        async with inputs:
            stream = await node.invoke("item", node.plan.code.call, context, Items(node, inputs))
            if not isinstance(stream, AsyncIterable):
                error = TypeError(
                    f"A stream transform must give an async iterable, not {stream!r}."
                )
                raise fatal(node.plan, error, "Write it with async def and yield.")
            outputs = aiter(stream)
            try:
                while True:
                    item = await node.calling(anext(outputs, NO_ITEM), "item", inputs.attempt)
                    if item is NO_ITEM:
                        break
                    inputs.end_work()
                    if replay.is_new(item):
                        await deliver(item)
                    inputs.is_at_work = True
            finally:
                await node.calling(close_iterator(outputs), "item")
        replay.finish()

    inputs = StreamInput(node, wiring, read_to_end)
    inputs.on_input_done = replay.forget
    await _run_stream_node(node, inputs, wiring)
    if inputs.is_holding_back:
        node.note_held_back(inputs.taken)
    elif not inputs.is_suspended:
        await settle(inputs.group, None, context)


async def drive_stream_sink(node: Node, wiring: Wiring) -> None:
    context, job_state, counted = wiring.context, node.job_state, 0

    async def read_to_end(invocation: Invocation) -> None:
        async with inputs:
            await node.invoke("item", node.plan.code.call, context, Items(node, inputs))

    def count_saved() -> dict[str, object]:
        nonlocal counted
        if not node.spec.stateless:  # `StreamInput` counts a stateless node's items
            node.counts.emitted += inputs.taken - counted
        counted = inputs.taken
        return {}

    inputs = StreamInput(node, wiring, read_to_end)
    if job_state is not None:
        job_state.savers[node.id] = count_saved
    await _run_stream_node(node, inputs, wiring)
    if inputs.is_holding_back:
        node.note_held_back(inputs.taken)
        return
    count_saved()
    if not inputs.taken or node.spec.stateless:
        return  # In a sub-pipeline, settling would report the composite's item as saved.
    if inputs.group is not None and node.spec.has_lifecycle:
        settle_on_exit(node, inputs.group, context)
    else:
        await settle(inputs.group, Fate.SAVED, context)
