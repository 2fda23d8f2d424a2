"""Makes the runtime's nodes from a graph, each wrapped in only what it asked for."""

from __future__ import annotations

from npipeline._context.members import ResilienceOptions
from npipeline._graph.specs import NodeKind, PipelineGraph
from npipeline._graph.validation import sorted_nodes
from npipeline._report import NodeExecutionStatus
from npipeline._resilience.decisions import Action
from npipeline._runtime.attempt import watched
from npipeline._runtime.calls import own_call, runs_in_threads
from npipeline._runtime.composites import child_call, children_take_turns
from npipeline._runtime.flow import Flow
from npipeline._runtime.guards import guarded
from npipeline._runtime.lifecycle import Lifecycle
from npipeline._runtime.node import Node
from npipeline._runtime.run import Run


def bind(run: Run, graph: PipelineGraph, parent: Node | None = None) -> tuple[list[Node], Flow]:
    """One level's nodes, upstream first, and the flow that runs them."""
    nodes = []
    for spec in sorted_nodes(graph):
        node = run.nodes[spec.id] = Node(spec, run, graph._services, parent)
        _register(node)
        if spec.child is not None:
            node.children, node.flow = bind(run, spec.child, node)
        node.life = Lifecycle(node)
        _bind_call(node)
        nodes.append(node)
    return nodes, Flow(run, graph, nodes)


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


def _bind_call(node: Node) -> None:
    spec = node.spec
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
