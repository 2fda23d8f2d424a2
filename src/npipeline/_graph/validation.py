"""Finds what is wrong with one level of a graph: its shape, and its nodes' options and policies."""

from __future__ import annotations

import functools
import graphlib
import operator
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from npipeline._errors import ConfigurationError
from npipeline._graph.code import adapt, as_resource, brief, has_method
from npipeline._graph.option_checks import option_problems
from npipeline._graph.policy_checks import node_policy_problems, policy_problems
from npipeline._graph.settings import OperatorSettings
from npipeline._graph.signatures import is_coroutine_function
from npipeline._graph.specs import ENDS, STARTS, Edge, NodeKind, NodeSpec, PipelineGraph

_ENDS_OF_EDGE = operator.attrgetter("source", "target")


def find_problems(graph: PipelineGraph, composite_id: str, per_item: bool) -> Iterator[str]:
    """`per_item` says that this level, or one above it, runs once for each item."""
    yield from _end_problems(graph, composite_id)
    yield from _cycle_problems(graph)
    yield from _resource_problems(graph)
    sink = graph._services.dead_letter_sink
    if sink is not None and not has_method(sink, "handle"):
        yield (
            f"The dead-letter sink {sink!r} is not an object with handle(letter, context). Pass "
            "an instance, such as JsonLinesDeadLetterSink(path)."
        )
    default = graph._services.resilience_policy
    if default is not None and any(node.policy is None for node in graph.nodes):
        for problem in policy_problems(default, has_dead_letter_sink=sink is not None):
            yield f"The default policy of {composite_id or graph.name!r}: {problem}"
    incoming, outgoing = defaultdict(list), defaultdict(list)
    for edge in graph.edges:
        incoming[edge.target].append(edge)
        outgoing[edge.source].append(edge)
    for node in graph.nodes:
        problems = [
            *_edge_problems(node, incoming[node.id], outgoing[node.id]),
            *option_problems(node, per_item),
            *_callback_problems(node, outgoing[node.id]),
        ]
        if node.policy is not None:
            problems += policy_problems(node.policy, has_dead_letter_sink=sink is not None)
            problems += node_policy_problems(node)
        for problem in problems:
            yield f"Node {node.id!r}: {problem}"


def sorted_nodes(graph: PipelineGraph) -> list[NodeSpec]:
    """Each node after all that feed it. Raises `graphlib.CycleError`."""
    nodes = {node.id: node for node in graph.nodes}
    edges = tuple(map(_ENDS_OF_EDGE, graph.edges))
    return [nodes[node_id] for node_id in _sorted_ids(tuple(nodes), edges)]


@functools.lru_cache(maxsize=64)  # a sweep builds the same graph hundreds of times
def _sorted_ids(ids: tuple[str, ...], edges: tuple[tuple[str, str], ...]) -> tuple[str, ...]:
    sorter = graphlib.TopologicalSorter(dict.fromkeys(ids, ()))
    for source, target in edges:
        sorter.add(target, source)
    return tuple(sorter.static_order())


def _end_problems(graph: PipelineGraph, composite_id: str) -> Iterator[str]:
    kinds = [node.kind for node in graph.nodes]
    inputs, outputs = kinds.count(NodeKind.COMPOSITE_INPUT), kinds.count(NodeKind.COMPOSITE_OUTPUT)
    if composite_id or inputs or outputs:
        if inputs != 1 or outputs != 1:
            place = f"Composite {composite_id!r}" if composite_id else f"Pipeline {graph.name!r}"
            yield (
                f"{place}: a sub-pipeline has one add_composite_input() and one "
                f"add_composite_output(), but {graph.name} has {inputs} and {outputs}."
            )
        return
    if NodeKind.SOURCE not in kinds:
        yield "There is no source. Add one with add_source()."
    if NodeKind.SINK not in kinds:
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
    elif len(outgoing) > 1:
        for edge, count in Counter(outgoing).items():
            if count > 1:
                yield f"it is connected to {edge.target!r} {count} times, which would repeat items."


def _resource_problems(graph: PipelineGraph) -> Iterator[str]:
    for name, manager in graph.resources.items():
        if as_resource(manager) is None:
            fix = "Call it first" if callable(manager) else "Wrap it in contextlib.nullcontext()"
            yield f"The resource {name!r} is {brief(manager)}, and no context manager. {fix}."


def _callback_problems(node: NodeSpec, outgoing: list[Edge]) -> Iterator[str]:
    settings = node.target
    callbacks: list[tuple[str, Any, int]] = []
    for edge in outgoing:
        if edge.predicate is not None:
            callbacks.append(("predicate", edge.predicate, 1))
    if node.on_settled is not None:
        callbacks.append(("on_settled", node.on_settled, 2))
    if node.order_by is not None:
        callbacks.append(("order_by", node.order_by, 1))
        if is_coroutine_function(node.order_by):
            yield "order_by: it is async, but an item needs its key before it can start. Make it sync."
    if isinstance(settings, OperatorSettings):
        callbacks += settings.callbacks()
        yield from settings.problems()
    for name, callback, arity in callbacks:
        try:
            adapt(callback, arity)
        except ConfigurationError as error:
            yield f"{name}: {error}"
