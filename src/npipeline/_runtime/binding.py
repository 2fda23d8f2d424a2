"""Makes the runtime's nodes from a graph, each wrapped in only what it asked for."""

from __future__ import annotations

from npipeline._context.members import ResilienceOptions
from npipeline._graph.specs import NodeKind, PipelineGraph
from npipeline._graph.validation import sorted_nodes
from npipeline._report import NodeExecutionStatus
from npipeline._resilience.decisions import Action
from npipeline._runtime.attempt import watched
from npipeline._runtime.calls import is_plain_sequence, own_call, runs_in_threads
from npipeline._runtime.composites import child_call, children_take_turns
from npipeline._runtime.flow import Flow
from npipeline._runtime.guards import guarded
from npipeline._runtime.lifecycle import Lifecycle
from npipeline._runtime.node import Node
from npipeline._runtime.pacing import SliceMeter
from npipeline._runtime.run import Run


def bind(run: Run, graph: PipelineGraph) -> tuple[list[Node], Flow]:
    """The root's nodes, upstream first, and the flow that runs them."""
    nodes = _bind_level(run, graph, None)
    return nodes, Flow(run, graph, nodes)


def _bind_level(run: Run, graph: PipelineGraph, parent: Node | None) -> list[Node]:
    nodes = []
    for spec in sorted_nodes(graph):
        node = run.nodes[spec.id] = Node(spec, run, graph._services, parent)
        nodes.append(node)
        _register(node)
        if spec.child is not None:
            node.children = _bind_level(run, spec.child, node)
        if node.on_worker:
            node.life = Lifecycle(node, None)
        elif spec.executor is not None:
            _bind_to_executor(node)
        else:
            _bind_locally(node)
    return nodes


def _register(node: Node) -> None:
    spec, environment = node.spec, node.services.environment
    environment._statuses[node.id] = NodeExecutionStatus.PENDING
    environment._options[node.id] = ResilienceOptions(
        spec.effective_policy,
        spec.circuit_breaker,
        spec.timeout,
        spec.rate_limit,
        spec.max_materialized_items,
    )
    if spec.code is not None:
        environment.register_node(node.id, spec.code.instance)


def _bind_to_executor(node: Node) -> None:
    from npipeline._runtime.remote.dispatch import Dispatcher  # late: its workers bind nodes too

    dispatcher = Dispatcher(node)
    node.life = Lifecycle(node, dispatcher)
    node.call = guarded(node, watched(node, dispatcher.call))


def _bind_locally(node: Node) -> None:
    spec = node.spec
    node.life = Lifecycle(node, spec.code.resource if spec.code else None)
    if spec.child is not None:
        node.flow = Flow(node.run, spec.child, node.children)
    if spec.is_stream_node:
        return
    is_composite = spec.kind is NodeKind.COMPOSITE
    bare = child_call(node) if is_composite else own_call(node)
    node.call = watched(node, bare, runs_user_code=not is_composite)
    if spec.is_item_node:
        node.call = guarded(node, node.call)
    if is_composite:
        node.call = children_take_turns(node, node.call)
    splits = spec.is_item_node and Action.SPLIT in node.actions
    node.direct = node.call is bare and not (node.run.tracked or splits or runs_in_threads(node))
    if node.direct and is_plain_sequence(node) and not node.per_item and not _may_run_again(node):
        node.slices = SliceMeter(node.run)


def _may_run_again(node: Node) -> bool:
    return any(composite.may_restart for composite in node.ancestry())
