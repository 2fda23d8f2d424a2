"""Cuts one level of a graph into stages, and runs them.

A stage is a first node that needs its own task (a source, a stream node, an operator, a concurrent
node, or where edges meet or part) and the item nodes that follow it in a line. Each stage reads one
channel, so no shape of graph can deadlock.
"""

from __future__ import annotations

import asyncio
import functools
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from npipeline._context.context import PipelineContext
from npipeline._graph.specs import STARTS, Edge, NodeKind, PipelineGraph
from npipeline._operators.channel import Channel
from npipeline._report import NodeExecutionStatus
from npipeline._runtime.aggregating import aggregate_driver
from npipeline._runtime.batching import drive_batch
from npipeline._runtime.composites import drive_whole_stream
from npipeline._runtime.concurrency import concurrent_driver
from npipeline._runtime.crew import Crew
from npipeline._runtime.joining import join_driver
from npipeline._runtime.node import Emit, Entry, Node
from npipeline._runtime.routing import route_driver
from npipeline._runtime.run import Run
from npipeline._runtime.segments import Loop, Segment, may_expand
from npipeline._runtime.sources import source_driver
from npipeline._runtime.streams import drive_stream_sink, drive_stream_transform
from npipeline._runtime.wiring import Driver, Outlet, Wiring, drain

_BUILT_IN_STEPS = frozenset({NodeKind.UNBATCH, NodeKind.COMPOSITE_OUTPUT})


@dataclass(frozen=True, slots=True)
class _Stage:
    nodes: list[Node]
    drive: Driver | None
    """None for the stage of a composite input, which the composite drives."""
    loop: Loop
    edges: list[Edge]


class Flow:
    """The plan for one level. It holds no item, so every child of a composite can share it."""

    def __init__(self, run: Run, graph: PipelineGraph, nodes: list[Node]) -> None:
        """`nodes` are in topological order."""
        self.services = graph._services
        self._run = run
        self._outgoing: dict[str, list[Edge]] = defaultdict(list)
        incoming: dict[str, list[Edge]] = defaultdict(list)
        for edge in graph.edges:
            self._outgoing[edge.source].append(edge)
            incoming[edge.target].append(edge)

        lines: list[list[Node]] = []
        open_ends: dict[str, list[Node]] = {}
        gives_one: set[str] = set()
        for node in nodes:
            feeder = incoming[node.id][0].source if len(incoming[node.id]) == 1 else None
            gets_one = feeder in gives_one
            # A node that gets one item per child has nothing to overlap with, within that child.
            in_line = _is_step(node) and (gets_one or not _is_concurrent(node))
            if in_line and feeder in open_ends:
                line = open_ends.pop(feeder)
            else:
                lines.append(line := [])
            line.append(node)
            if len(self._outgoing[node.id]) == 1 and not _sends_by_itself(node):
                open_ends[node.id] = line
            is_single_input = (
                node.spec.kind is NodeKind.COMPOSITE_INPUT and not node.spec.whole_stream
            )
            if is_single_input or (gets_one and _is_step(node) and not may_expand(node)):
                gives_one.add(node.id)
        self._stages = [self._stage(line) for line in lines]
        self.loop: Loop = self._stages[0].loop if len(self._stages) == 1 else self._run_on
        """For a composite that runs per item: takes the item through the whole level."""

    async def run(self, context: PipelineContext, drive_input: Driver, emit_output: Emit) -> None:
        """`drive_input` and `emit_output` serve a sub-pipeline's two ends."""
        inboxes = {stage.nodes[0].id: Channel() for stage in self._stages}
        crew = Crew(self._run)
        for stage in self._stages:
            first, last = stage.nodes[0], stage.nodes[-1]
            outlet = Outlet(last, [(edge, inboxes[edge.target]) for edge in stage.edges])
            emit = emit_output if last.spec.kind is NodeKind.COMPOSITE_OUTPUT else outlet.emit
            wiring = Wiring(context, inboxes[first.id], stage.loop, emit, outlet)
            task = crew.spawn(
                first, functools.partial(_run_stage, stage, stage.drive or drive_input, wiring)
            )
            if not _feeds_own_sinks(first):
                outlet.on_unwanted = functools.partial(self._end_unwanted, task, wiring)
        await crew.join()

    async def _run_on(self, entries: Iterable[Entry], context: PipelineContext, emit: Emit) -> None:
        await self.run(context, lambda wiring: wiring.feed(entries), emit)

    def _end_unwanted(self, task: asyncio.Task[None], wiring: Wiring) -> None:
        self._run.cancel(task)
        self._run.interrupt()
        wiring.inbox.abandon()

    def _stage(self, nodes: list[Node]) -> _Stage:
        first = nodes[0]
        is_plain = _is_step(first) and not _is_concurrent(first)
        in_segment = nodes if is_plain or first.spec.kind in STARTS else nodes[1:]
        drive = drain if is_plain else self._driver(first)
        return _Stage(
            nodes, drive, Segment(self._run, in_segment).loop, self._outgoing[nodes[-1].id]
        )

    def _driver(self, node: Node) -> Driver | None:
        if _is_step(node):
            return concurrent_driver(node)
        match node.spec.kind:
            case NodeKind.SOURCE:
                return source_driver(node)
            case NodeKind.ROUTE:
                return route_driver(node, self._outgoing[node.id])
            case NodeKind.JOIN:
                return join_driver(node)
            case NodeKind.AGGREGATE:
                return aggregate_driver(node)
            case NodeKind.BATCH:
                return functools.partial(drive_batch, node)
            case NodeKind.STREAM_TRANSFORM:
                return functools.partial(drive_stream_transform, node)
            case NodeKind.SINK:
                return functools.partial(drive_stream_sink, node)
            case NodeKind.COMPOSITE:
                return functools.partial(drive_whole_stream, node)
        return None


async def _run_stage(stage: _Stage, drive: Driver, wiring: Wiring) -> None:
    await drive(wiring)
    # After an error the outlet stays open, so that no reader mistakes it for the end of the stream.
    stage.nodes[0].run.raise_if_cancelling()
    for node in stage.nodes:
        if node.parent is None:
            for inner in node.subtree():
                inner.finish(NodeExecutionStatus.COMPLETED)
    wiring.outlet.end()
    if not wiring.inbox.ended:
        wiring.inbox.abandon()


def _is_step(node: Node) -> bool:
    return node.spec.is_item_node or node.spec.kind in _BUILT_IN_STEPS


def _is_concurrent(node: Node) -> bool:
    return node.slots > 1


def _sends_by_itself(node: Node) -> bool:
    # A whole-stream child's tasks are cancelled when it restarts, so no other node may run in them.
    return node.spec.kind is NodeKind.ROUTE or (
        node.spec.kind is NodeKind.COMPOSITE and node.spec.whole_stream
    )


def _feeds_own_sinks(node: Node) -> bool:
    """Whether a whole-stream composite still has readers when its output has none."""
    return node.spec.is_stream_node and any(
        inner.spec.kind is NodeKind.SINK for inner in node.subtree()
    )
