"""Finds the places where `once=` could not keep its promise."""

from __future__ import annotations

from collections.abc import Iterator

from npipeline._graph.code import defines_method
from npipeline._graph.reach import flat_edges, reach
from npipeline._graph.specs import NodeKind, NodeSpec, PipelineGraph
from npipeline._resilience.decisions import Action
from npipeline._resilience.policy import RulePolicy, possible_actions
from npipeline._storage.stores import BuiltInStore

NO_SPLIT = (
    "in a sink with once= the key alone decides, so the second half of a list could count as "
    "saved with the first. Put add_unbatch() before the sink."
)
_CALLED_FOR_ITEMS = (NodeKind.TRANSFORM, NodeKind.FILTER, NodeKind.FLAT_MAP, NodeKind.SINK)
_PASS_ITEMS_ON = frozenset(
    {NodeKind.ROUTE, NodeKind.FILTER, NodeKind.COMPOSITE_INPUT, NodeKind.COMPOSITE_OUTPUT}
)


def lifetimes_of(graph: PipelineGraph) -> dict[str, float]:
    """Return the `once_for=` of each node that has `once=`, by the node's id."""
    return {node.id: node.once_for for node in graph.walk() if node.once is not None}


def once_problems(root: PipelineGraph) -> Iterator[str]:
    """Yield a message for each such place in a whole pipeline that is otherwise valid."""
    for node, composites in _with_composites(root, ()):
        if node.once is None:
            if "once_for" in node.given_options:
                yield f"Node {node.id!r}: once_for= has no effect without once=. Add that too."
            continue
        for problem in (*_store_problems(root), *_place_problems(root, node, composites)):
            yield f"Node {node.id!r}: once= {problem}"
        is_rules = node.kind is NodeKind.SINK and isinstance(node.policy, RulePolicy)
        if is_rules and Action.SPLIT in possible_actions(node.policy):
            yield f"Node {node.id!r}: its policy cannot split(): {NO_SPLIT}"


def accepts_once(root: PipelineGraph, node_id: str) -> bool:
    """Return whether this node of a whole pipeline could be given `once=`, under a checkpoint."""
    return any(
        node.kind in _CALLED_FOR_ITEMS
        and not node.is_stream_node
        and not any(_place_problems(root, node, composites))
        for node, composites in _with_composites(root, ())
        if node.id == node_id
    )


def _with_composites(
    graph: PipelineGraph, around: tuple[NodeSpec, ...]
) -> Iterator[tuple[NodeSpec, tuple[NodeSpec, ...]]]:
    for node in graph.nodes:
        yield node, around
        if node.child is not None:
            yield from _with_composites(node.child, (*around, node))


def _store_problems(root: PipelineGraph) -> Iterator[str]:
    checkpoint = root._services.checkpoint or root._services.results_in
    if checkpoint is None:
        yield (
            "saves its results in the checkpoint's store, and there is no checkpoint. Pass "
            "checkpoint= to the context, or --checkpoint to the command, also for a replay."
        )
    elif not isinstance(checkpoint.store, BuiltInStore):
        yield (
            f"needs a table of results, which a {type(checkpoint.store).__name__} does not have. "
            "Keep the checkpoint in a SQLite file or in PostgreSQL."
        )


def _place_problems(
    root: PipelineGraph, node: NodeSpec, composites: tuple[NodeSpec, ...]
) -> Iterator[str]:
    if node.code is None:
        yield "is for a node's own code. Put it on the nodes in this composite that make the calls."
        return
    for each in (*composites, node):
        if each.named_by_order:
            yield (
                f"finds results by the node's id, and the number in the automatic name {each.id!r} "
                f"changes when nodes are added or moved. Give it a name, at {each.location}."
            )
    for composite in composites:
        if composite.executor is not None:
            yield (
                f"cannot reach the store from the workers of {composite.id!r}. Move executor= "
                "from that composite to the nodes in it."
            )
    if node.code.participant is not None:
        yield (
            f"cannot go with a {type(node.code.instance).__name__}, which takes part in checkpoints "
            "itself. Remove the option, and use the connector's own way to write each item once."
        )
    else:
        for method in ("flush", "snapshot"):
            if defines_method(node.code.instance, method):
                yield (
                    f"would skip calls whose work a crash has undone, since a node with {method}() "
                    "holds that work in memory. Make the call in a node that holds nothing."
                )
    if node.id in _given_batches(root):
        yield (
            "cannot follow a batch, since another run cuts the same items into other batches. "
            "Make one call for each item, with concurrency=."
        )


def _given_batches(root: PipelineGraph) -> set[str]:
    """Return the nodes whose items are the lists that a batch has made."""
    batches = {node.id for node in root.walk() if node.operator and node.operator.makes_batches}
    passing = {node.id for node in root.walk() if node.child or node.kind in _PASS_ITEMS_ON}
    return reach(batches, (edge for edge in flat_edges(root) if edge.source in batches | passing))
