"""Finds what is wrong with one level of a graph: its shape, and its nodes' options."""

from __future__ import annotations

import graphlib
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from typing import Any

from npipeline._errors import ConfigurationError
from npipeline._graph.code import adapt, has_method
from npipeline._graph.policy_checks import node_policy_problems, policy_problems
from npipeline._graph.settings import AggregateSettings, JoinSettings
from npipeline._graph.specs import ENDS, STARTS, Edge, NodeKind, NodeSpec, PipelineGraph

_ITEM_OPTIONS = ("circuit_breaker", "timeout", "concurrency", "rate_limit", "executor")
_REQUIRED_CALLBACKS = ("left_key", "right_key", "accumulate")


def find_problems(graph: PipelineGraph, composite_id: str, per_item: bool) -> Iterator[str]:
    """`per_item` says that this level, or one above it, runs once for each item."""
    yield from _end_problems(graph, composite_id)
    yield from _cycle_problems(graph)
    sink = graph._services.dead_letter_sink
    if sink is not None and not has_method(sink, "handle"):
        yield (
            f"The dead-letter sink {sink!r} is not an object with handle(letter, context). Pass "
            "an instance, such as JsonLinesDeadLetterSink(path)."
        )
    if any(node.policy is None for node in graph.nodes):
        default = graph._services.resilience_policy
        for problem in policy_problems(default, has_dead_letter_sink=sink is not None):
            yield f"The default policy of {composite_id or graph.name!r}: {problem}"
    incoming, outgoing = defaultdict(list), defaultdict(list)
    for edge in graph.edges:
        incoming[edge.target].append(edge)
        outgoing[edge.source].append(edge)
    for node in graph.nodes:
        for problem in (
            *_edge_problems(node, incoming[node.id], outgoing[node.id]),
            *_option_problems(node, per_item),
            *_callback_problems(node, outgoing[node.id]),
            *policy_problems(node.policy, has_dead_letter_sink=sink is not None),
            *node_policy_problems(node),
        ):
            yield f"Node {node.id!r}: {problem}"


def sorted_nodes(graph: PipelineGraph) -> list[NodeSpec]:
    """Each node after all that feed it. Raises `graphlib.CycleError`."""
    nodes = {node.id: node for node in graph.nodes}
    sorter = graphlib.TopologicalSorter(dict.fromkeys(nodes, ()))
    for edge in graph.edges:
        sorter.add(edge.target, edge.source)
    return [nodes[node_id] for node_id in sorter.static_order()]


def _end_problems(graph: PipelineGraph, composite_id: str) -> Iterator[str]:
    kinds = Counter(node.kind for node in graph.nodes)
    inputs, outputs = kinds[NodeKind.COMPOSITE_INPUT], kinds[NodeKind.COMPOSITE_OUTPUT]
    if composite_id or inputs or outputs:
        if inputs != 1 or outputs != 1:
            place = f"Composite {composite_id!r}" if composite_id else f"Pipeline {graph.name!r}"
            yield (
                f"{place}: a sub-pipeline has one add_composite_input() and one "
                f"add_composite_output(), but {graph.name} has {inputs} and {outputs}."
            )
        return
    if not kinds[NodeKind.SOURCE]:
        yield "There is no source. Add one with add_source()."
    if not kinds[NodeKind.SINK]:
        yield "There is no sink. Add one with add_sink()."


def _cycle_problems(graph: PipelineGraph) -> Iterator[str]:
    try:
        sorted_nodes(graph)
    except graphlib.CycleError as error:
        yield f"There is a cycle: {' -> '.join(error.args[1])}. Remove one of its edges."


def _edge_problems(node: NodeSpec, incoming: list[Edge], outgoing: list[Edge]) -> Iterator[str]:
    if node.kind in STARTS:
        if incoming:
            yield f"a {node.kind} takes no input. Remove the edge from {incoming[0].source!r}."
    elif not incoming:
        yield "it is dangling: nothing feeds it. Connect a node to it, or remove it."
    if node.kind in ENDS:
        if outgoing:
            yield f"a {node.kind} has no output. Remove the edge to {outgoing[0].target!r}."
    elif not outgoing:
        yield "it is dangling: its output goes nowhere. Connect it onwards, or remove it."
    if node.kind is NodeKind.JOIN and any(edge.side is None for edge in incoming):
        yield "a join reads only the two nodes given to add_join(). Remove the other edge into it."
    branches = [edge for edge in outgoing if edge.predicate is not None or edge.otherwise]
    if node.kind is NodeKind.ROUTE:
        if len(branches) < len(outgoing):
            yield "a route's edges need a condition. Use connect_when() or connect_otherwise()."
        if sum(edge.otherwise for edge in outgoing) > 1:
            yield "a route has at most one connect_otherwise(). Remove the other."
    elif branches:
        yield "connect_when() and connect_otherwise() start at a route. Add one with add_route()."
    else:
        for edge, count in Counter(outgoing).items():
            if count > 1:
                yield f"it is connected to {edge.target!r} {count} times, which would repeat items."


def _option_problems(node: NodeSpec, per_item: bool) -> Iterator[str]:
    code = node.code
    if node.is_stream_node:
        for option in _ITEM_OPTIONS:
            if getattr(node, option) is not None:
                yield (
                    f"{option}= is for nodes that are called once per item, and this one reads the "
                    "whole stream. Remove the option, or write the node as a function of one item."
                )
    elif node.timeout is not None and code is not None and not code.is_async:
        yield (
            "timeout= cannot interrupt a sync call. Make the node an async def, or use the "
            "timeout of the client that it calls."
        )
    owner = None if code is None else getattr(code.function, "__self__", None)
    if (
        node.executor is not None
        and node.kind is NodeKind.SINK
        and type(owner) in (list, set, deque)
    ):
        yield (
            f"on a worker it would fill a copy of its {type(owner).__name__}, and the items would "
            "be lost. Remove executor= from this sink."
        )
    if node.executor is not None and node.child is not None:
        for inner in node.child.walk():
            if inner.executor is not None:
                yield f"it runs on a worker, so {inner.id!r} cannot have an executor too. Remove one."
            if inner.kind is NodeKind.SINK and inner.is_stream_node and inner.has_lifecycle:
                yield (
                    f"it runs on workers, which would each open and close the sink {inner.id!r} "
                    "many times, over what it had saved. Move the sink to the parent pipeline."
                )
    if per_item and node.on_settled is not None:
        yield "on_settled= cannot work in a sub-pipeline that runs per item. Move the source up."
    if per_item and code is not None and code.one_shot:
        yield (
            "an iterator can be read once, but this sub-pipeline runs for every item. Pass a list, "
            "or a function that returns a new iterator."
        )


def _callback_problems(node: NodeSpec, outgoing: list[Edge]) -> Iterator[str]:
    settings = node.target
    callbacks: list[tuple[str, Any, int]] = [("predicate", edge.predicate, 1) for edge in outgoing]
    callbacks.append(("on_settled", node.on_settled, 2))
    if isinstance(settings, JoinSettings):
        callbacks += [("left_key", settings.left_key, 1), ("right_key", settings.right_key, 1)]
    elif isinstance(settings, AggregateSettings):
        callbacks += [("key", settings.key, 1), ("timestamp", settings.timestamp, 1)]
        callbacks.append(("accumulate", settings.accumulate, 2))
        if (settings.window is None) != (settings.timestamp is None):
            yield "window= and timestamp= go together. Give both, or neither for the whole stream."
    for name, callback, arity in callbacks:
        try:
            if callback is not None or name in _REQUIRED_CALLBACKS:
                adapt(callback, arity)
        except ConfigurationError as error:
            yield f"{name}: {error}"
