"""Makes each node's `Step`, wrapped in only what the node asked for, and each pipeline's `Flow`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

from npipeline._graph.specs import NodeKind, NodeSpec, PipelineGraph
from npipeline._resilience.decisions import Action
from npipeline._resilience.policy import possible_actions
from npipeline._runtime.acknowledgement import Settlement
from npipeline._runtime.calls import options
from npipeline._runtime.calls.circuit import Circuit
from npipeline._runtime.calls.requests import with_paced_requests
from npipeline._runtime.calls.segments import MAX_INNER_LOOPS
from npipeline._runtime.calls.step import EXPANDING_KINDS, Step, own_call, threads_for
from npipeline._runtime.core.plan import Level
from npipeline._runtime.drivers.composites import child_call, saving_whole_item
from npipeline._runtime.flow import Flow
from npipeline._runtime.nodes.invocation import Invocation, watched
from npipeline._runtime.nodes.node import Node, nodes_of
from npipeline._runtime.nodes.run import Run

_PLAIN_KINDS = frozenset({NodeKind.TRANSFORM, NodeKind.FILTER, NodeKind.SINK})


class Remote(Protocol):
    """Sends the calls of a node that has an executor to the workers."""

    async def call(self, invocation: Invocation) -> Any: ...

    def slots(self) -> int: ...


class Binding:
    """The nodes, steps and flows of a graph, ready to run once."""

    def __init__(
        self, run: Run, graph: PipelineGraph, remote: Callable[[Node], Remote] | None = None
    ) -> None:
        self._run = run
        self._remote = remote
        self.roots = nodes_of(graph, run)
        """The nodes of the root pipeline, upstream first."""
        self.nodes = {node.id: node for root in self.roots for node in root.subtree()}
        self.steps: dict[str, Step] = {}
        self.flow = self._flow(self.roots)

    @property
    def settlements(self) -> list[Settlement]:
        return [step.settlement for step in self.steps.values() if step.settlement is not None]

    def _flow(self, nodes: list[Node]) -> Flow:
        children = {
            node.id: self._flow(node.children)
            for node in nodes
            if node.children and node.spec.executor is None
        }
        for node in nodes:
            self.steps[node.id] = self._step(node, children.get(node.id))
        return Flow(self._run, [self.steps[node.id] for node in nodes], children)

    def _step(self, node: Node, child: Flow | None) -> Step:
        spec, run = node.spec, self._run
        circuit = None if spec.circuit_breaker is None else Circuit(node, spec.circuit_breaker)
        if spec.executor is not None:
            assert self._remote is not None
            remote = self._remote(node)
            call = options.with_options(
                node, watched(node, remote.call), None, circuit, remote.slots()
            )
            return Step(node, call, slots=remote.slots)
        is_sampled = node.watcher.sample_every > 1
        is_general = bool(
            run.tracked
            or node.plan.may_split
            or spec.order_by is not None
            or (node.is_watched and not is_sampled)
        )
        threads = threads_for(node) if spec.is_item_node else None
        if child is None:
            call, function = watched(node, own_call(node, threads)), node.plan.code.function
        else:
            function = child.loop
            call = watched(node, child_call(node, function, takes_one=child.takes_one), None)
        if not spec.is_item_node:
            settlement = Settlement(node) if spec.kind is NodeKind.SOURCE else None
            return Step(node, call, is_general, function, settlement=settlement)

        if spec.paces_requests:
            call = with_paced_requests(node, call)
        wait, slots = options.wait_for(node), spec.concurrency or 1
        call = own = options.with_options(node, call, wait, circuit, slots)
        if child is not None and _restarts_a_stream(node):
            call = options.one_of(1, call)  # a restart must not close what a sibling child is using
        if child is not None and run.activity and node.may_wait and not node.plan.per_item:
            call = saving_whole_item(call)
        always_in_full = bool(
            is_general
            or call is not own
            or threads
            or options.needs_admission(node)
            or (circuit and is_sampled)
            or (spec.timeout and child is None and not node.plan.code.is_async)
        )
        sampling = options.Sampling(node.watcher.sample_every) if is_sampled else None
        return Step(
            node,
            call,
            is_general,
            function=None if always_in_full else function,
            wait=wait,
            shortcut=None if always_in_full else circuit or sampling,
            slots=lambda: slots,
            needs_child_context=child is not None and (always_in_full or self._child_is_seen(node)),
            child_takes_one=child is not None and child.takes_one,
        )

    def _child_is_seen(self, composite: Node) -> bool:
        return bool(self._run.plugins.plugins) or any(
            step.is_general
            or step.function is None
            or step.needs_child_context
            or step.node.spec.effective_policy is not None
            or step.node.spec.is_stream_node
            or step.node.plan.code.takes_context
            or step.node.spec.kind not in _SEES_NO_CONTEXT
            for step in (self.steps[inner.id] for inner in composite.children)
        )


_SEES_NO_CONTEXT = _PLAIN_KINDS | EXPANDING_KINDS
_SEES_NO_CONTEXT |= {NodeKind.COMPOSITE, NodeKind.COMPOSITE_INPUT, NodeKind.COMPOSITE_OUTPUT}


def _restarts_a_stream(composite: Node) -> bool:
    return composite.lifecycle.holds_resources and any(
        inner.plan.may_restart and inner.lifecycle.holds_resources and not inner.spec.is_item_node
        for inner in composite.subtree()
    )


def settles_in_line(level: Level, source: NodeSpec) -> bool:
    """Whether each item of the source finishes before the next is read, so that none needs tracking."""
    spec, loops = source, 0
    while spec.kind is not NodeKind.SINK:
        edges = level.outgoing[spec.id]
        spec = level.specs[edges[0].target]
        loops += spec.kind in EXPANDING_KINDS
        if (
            len(edges) > 1
            or len(level.incoming[spec.id]) > 1
            or not (
                spec.kind in EXPANDING_KINDS or (spec.kind in _PLAIN_KINDS and spec.is_item_node)
            )
            or (spec.concurrency or 1) > 1
            or spec.executor is not None
            or spec.order_by is not None
            or Action.SPLIT in possible_actions(spec.effective_policy)
        ):
            return False
    return loops <= MAX_INNER_LOOPS
