"""Cuts one pipeline or sub-pipeline into stages, and runs them.

A stage begins with a node that needs its own task: a source, a stream node, an operator, a concurrent node,
or one where edges meet or part. A *driver* runs that node, and feeds the item nodes that follow it in a
line. Each stage reads only one channel, so no shape of graph can deadlock.
"""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from npipeline._context.context import PipelineContext
from npipeline._graph.specs import Edge, NodeKind
from npipeline._report import NodeExecutionStatus
from npipeline._runtime.calls.segments import Segment
from npipeline._runtime.calls.step import Step
from npipeline._runtime.core.channel import Channel, End
from npipeline._runtime.core.failure import LeftAtStop
from npipeline._runtime.drivers.composites import drive_whole_stream
from npipeline._runtime.drivers.operator import operator_driver
from npipeline._runtime.drivers.pool import drive_deferred_sink, loop_of_one, pool_driver
from npipeline._runtime.drivers.route import route_driver
from npipeline._runtime.drivers.source import drive_source, meter_for
from npipeline._runtime.drivers.streams import drive_stream_sink, drive_stream_transform
from npipeline._runtime.drivers.wiring import (
    Driver,
    Outlet,
    Wiring,
    defers_writes,
    drain,
    has_finished_outputs,
    refill,
    stored_at,
)
from npipeline._runtime.nodes.node import Emit, Entry, Loop, Node
from npipeline._runtime.nodes.run import Run, TaskSet

_BUILT_IN_STEPS = frozenset({NodeKind.UNBATCH, NodeKind.COMPOSITE_OUTPUT})


@dataclass(frozen=True, slots=True)
class _Stage:
    """A driver, and the line of nodes that it feeds. Each run of the flow gives it one task."""

    nodes: list[Node]
    drive: Driver | None
    """This is None for a composite's input, because the composite drives that stage itself."""
    loop: Loop
    edges: list[Edge]


class Flow:
    """The stages of one pipeline. It holds no items, so all the children of a composite can share it."""

    def __init__(self, run: Run, steps: list[Step], children: Mapping[str, Flow]) -> None:
        """`steps` must be in topological order. `children` has the flow of each composite among them."""
        self._run = run
        self._children = children
        lines = _lines(steps)
        self.takes_one = len(lines) == 1 and _gives_one_at_most(steps)
        """Whether `loop` takes one item and returns its output, and does not loop over many."""
        self._stages = [self._stage(line) for line in lines]
        self._per_item = steps[0].node.plan.per_item
        self._is_root = steps[0].node.plan.parent is None
        self.loop: Callable[..., Awaitable[Any]] = (
            self._stages[0].loop if len(lines) == 1 else self._run_on
        )
        """In a per-item composite, this function takes an item through the whole sub-pipeline."""

    async def run(self, context: PipelineContext, drive_input: Driver, emit_output: Emit) -> bool:
        """Run all the stages, and return whether a stop ended the output. The root has no input or output."""
        run = self._run
        inboxes = {stage.nodes[0].id: self._inbox(stage.nodes[0]) for stage in self._stages}
        tasks = TaskSet(run, is_tracked=not self._per_item)
        if self._is_root:
            run.on_failure = tasks.fail
        output = None
        for stage in self._stages:
            first, last = stage.nodes[0], stage.nodes[-1]
            outlet = Outlet(last, [(edge, inboxes[edge.target]) for edge in stage.edges])
            wiring = Wiring(context, inboxes[first.id], stage.loop, outlet.emit, outlet)
            if last.spec.kind is NodeKind.COMPOSITE_OUTPUT:
                output, wiring.emit = wiring, emit_output
            drive = functools.partial(_run_stage, stage, stage.drive or drive_input, wiring)
            task = tasks.spawn(first.plan, drive)
            if not _feeds_own_sinks(first):
                outlet.on_unwanted = functools.partial(self._end_unwanted, task, wiring.inbox)
        await tasks.join()
        return output is not None and bool(output.cut_short)

    async def _run_on(self, entries: Iterable[Entry], context: PipelineContext, emit: Emit) -> None:
        await self.run(context, lambda wiring: wiring.feed(entries), emit)

    def _inbox(self, node: Node) -> Channel:
        inbox = Channel(by_port=node.spec.operator is not None, in_child=self._per_item)
        if not self._per_item:
            self._run.inboxes[node.id] = inbox
            refill(node, inbox)
        return inbox

    def _end_unwanted(self, task: asyncio.Task[None], inbox: Channel) -> None:
        self._run.cancel(task)
        inbox.abandon()

    def _stage(self, line: list[Step]) -> _Stage:
        run, first, node = self._run, line[0], line[0].node
        drive: Driver | None
        steps, meter = line, None
        if node.spec.kind is NodeKind.SOURCE:
            meter = meter_for(first)
            drive = functools.partial(drive_source, first, meter)
        elif node.spec.kind is NodeKind.COMPOSITE_INPUT:
            drive = None
        elif _is_step(node) and not _needs_own_driver(first):
            drive = drain
        else:
            drive, steps = self._driver(first), line[1:]
        gated = node.job_state is not None
        segment = Segment(run, steps, meter, gated=gated, takes_one=self.takes_one)
        nodes = [step.node for step in line]
        return _Stage(nodes, drive, segment.loop, node.plan.level.outgoing[nodes[-1].id])

    def _driver(self, step: Step) -> Driver:
        node, kind = step.node, step.node.spec.kind
        if defers_writes(node):
            return functools.partial(drive_deferred_sink, step, loop_of_one(step))
        if _is_step(node):
            return pool_driver(step, loop_of_one(step))
        if node.spec.operator is not None:
            return operator_driver(node)
        if kind is NodeKind.ROUTE:
            return route_driver(node)
        if kind is NodeKind.COMPOSITE:
            return functools.partial(drive_whole_stream, node, self._children[node.id].run)
        is_sink = kind is NodeKind.SINK
        return functools.partial(drive_stream_sink if is_sink else drive_stream_transform, node)


def _lines(steps: list[Step]) -> list[list[Step]]:
    lines: list[list[Step]] = []
    open_ends: dict[str, list[Step]] = {}
    gives_one: set[str] = set()
    for step in steps:
        node, level = step.node, step.node.plan.level
        incoming = level.incoming[node.id]
        feeder = incoming[0].source if len(incoming) == 1 else None
        # A node that gets one item per child has nothing to overlap with, within that child.
        gets_one = feeder in gives_one
        in_line = _is_step(node) and (gets_one or not _needs_own_driver(step))
        if in_line and feeder in open_ends and not stored_at(node):
            line = open_ends.pop(feeder)
        else:
            lines.append(line := [])
        line.append(step)
        if len(level.outgoing[node.id]) == 1 and not _sends_by_itself(node):
            open_ends[node.id] = line
        is_single_input = node.spec.kind is NodeKind.COMPOSITE_INPUT and not node.spec.whole_stream
        if is_single_input or (gets_one and _is_step(node) and not step.may_expand):
            gives_one.add(node.id)
    return lines


def _gives_one_at_most(line: list[Step]) -> bool:
    """Whether the line is a whole per-item sub-pipeline, and no step in it can give two outputs."""
    composite = line[0].node.plan.parent
    if composite is None or composite.spec.whole_stream:
        return False
    return not any(step.may_expand for step in line)


async def _run_stage(stage: _Stage, drive: Driver, wiring: Wiring) -> None:
    first = stage.nodes[0]
    job_state = first.job_state
    if job_state is not None and job_state.resumed.get(first.id, {}).get("ended"):
        job_state.ended.add(first.id)
        if job_state.resumed[first.id].get("returned_early"):
            job_state.returned_early.add(first.id)
    else:
        if job_state is not None:
            job_state.ended.discard(first.id)  # a composite around it may have been restarted
        try:
            await drive(wiring)
        except LeftAtStop:
            if first.plan.per_item:
                raise
            wiring.cut_short = True
        if job_state is not None and first.id in job_state.ended and not wiring.inbox.ended:
            job_state.returned_early.add(first.id)
    # After an error the outlet stays open, so that no reader mistakes it for the end of the stream.
    first.run.raise_if_cancelling()
    for node in stage.nodes if first.plan.parent is None else ():
        for inner in node.subtree():
            inner.finish(NodeExecutionStatus.COMPLETED)
    if wiring.cut_short is None:
        wiring.cut_short = wiring.inbox.cut_short
    wiring.outlet.end(End(wiring.cut_short))
    # The items that follow a left one must stay unfinished. Abandoning the inbox would let another branch
    # acknowledge them, and a window close without them.
    while first.run.has_left_items and not first.plan.per_item and await wiring.inbox.ready():
        wiring.inbox.take()
    if not wiring.inbox.ended:
        wiring.inbox.abandon()


def _is_step(node: Node) -> bool:
    return node.spec.is_item_node or node.spec.kind in _BUILT_IN_STEPS


def _needs_own_driver(step: Step) -> bool:
    node = step.node
    return step.slots() > 1 or defers_writes(node) or has_finished_outputs(node)


def _sends_by_itself(node: Node) -> bool:
    """Whether the nodes after this one must run in another task.

    A route chooses a channel for each item. A whole-stream child's tasks are cancelled when it restarts.
    For a checkpoint, a stream transform must be able to finish its step while the next node is in a
    backoff.
    """
    kind = node.spec.kind
    if kind is NodeKind.STREAM_TRANSFORM:
        return node.job_state is not None
    return kind is NodeKind.ROUTE or (kind is NodeKind.COMPOSITE and node.spec.whole_stream)


def _feeds_own_sinks(node: Node) -> bool:
    """Whether the node is a whole-stream composite with a sink, and so runs on if its output is unread."""
    return node.spec.is_stream_node and any(
        inner.spec.kind is NodeKind.SINK for inner in node.subtree()
    )
