"""Finds the mistakes in one pipeline or sub-pipeline: in its shape, policies and use of checkpoints."""

from __future__ import annotations

import graphlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, Protocol, cast

from npipeline._errors import ConfigurationError
from npipeline._graph.code import (
    NodeCode,
    adapt,
    as_resource,
    defines_method,
    has_method,
    is_coroutine_function,
)
from npipeline._graph.options import option_problems
from npipeline._graph.participant import Participant
from npipeline._graph.reach import flat_edges, reach
from npipeline._graph.specs import ENDS, STARTS, Edge, NodeKind, NodeSpec, PipelineGraph
from npipeline._resilience.decisions import Action, ResiliencePolicy
from npipeline._resilience.policy import RulePolicy, possible_actions
from npipeline._text import kind_of


def find_problems(graph: PipelineGraph, composite_id: str, per_item: bool) -> Iterator[str]:
    """Yield a message for each mistake. `per_item` means that the graph is in a per-item composite."""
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
        for problem in _policy_problems(default, has_dead_letter_sink=sink is not None):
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
            problems += _policy_problems(node.policy, has_dead_letter_sink=sink is not None)
            problems += _node_policy_problems(node)
        for problem in problems:
            yield f"Node {node.id!r}: {problem}"


def sorted_nodes(graph: PipelineGraph) -> list[NodeSpec]:
    """Return the nodes, each after all that feed it. Raise `graphlib.CycleError` for a cycle."""
    nodes = {node.id: node for node in graph.nodes}
    sorter = graphlib.TopologicalSorter(dict.fromkeys(nodes, ()))
    for edge in graph.edges:
        sorter.add(edge.target, edge.source)
    return [nodes[node_id] for node_id in sorter.static_order()]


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
    if node.operator and node.operator.has_sides and any(edge.side is None for edge in incoming):
        kind = node.kind_name
        yield f"a {kind} reads only the two nodes given to add_{kind}(). Remove the other edge into it."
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
            yield f"The resource {name!r} is {kind_of(manager)}, and no context manager. {fix}."


def _callback_problems(node: NodeSpec, outgoing: list[Edge]) -> Iterator[str]:
    callbacks: list[tuple[str, Any, int]] = []
    for edge in outgoing:
        if edge.predicate is not None:
            callbacks.append(("predicate", edge.predicate, 1))
    if node.on_settled is not None:
        callbacks.append(("on_settled", node.on_settled, 2))
    for name, key_of in (("order_by", node.order_by), ("once", node.once)):
        if key_of is not None and not callable(key_of):
            yield (
                f"{name}: a value of type {type(key_of).__name__} is not callable. Pass a function "
                f'that returns an item\'s key, such as {name}=lambda row: row["id"].'
            )
        elif key_of is not None:
            callbacks.append((name, key_of, 1))
            if is_coroutine_function(key_of):
                yield f"{name}: it is async, but an item needs its key before it can start. Make it sync."
    if node.operator is not None:
        callbacks += node.operator.callbacks()
        yield from node.operator.problems()
    for name, callback, arity in callbacks:
        try:
            adapt(callback, arity)
        except ConfigurationError as error:
            yield f"{name}: {error}"


NO_DEAD_LETTER_SINK = (
    "it dead-letters, but there is no dead-letter sink. Call builder.set_dead_letter_sink(), or "
    "pass dead_letter_sink= to the context; a sub-pipeline needs inherit_dead_letter_sink=True "
    "to use its parent's."
)
ONLY_RESTART_OR_FAIL = (
    "a source or stream node that has raised is finished, so it can only restart or fail. Use "
    "restart(), or handle the error inside the node."
)


def restart_obstacle(node: NodeSpec) -> str | None:
    """Return why `node` cannot be restarted, or None if it can."""
    reason = _restart_obstacle(node)
    return reason and f"NP9002: it cannot restart, because {reason}"


def _restart_obstacle(node: NodeSpec) -> str | None:
    if node.kind is NodeKind.SOURCE:
        if node.code is not None and node.code.one_shot:
            return "an iterator can be read only once. Pass a function that returns a new one."
        if node.code is not None and node.on_restart is None:
            return (
                'it does not say what opening it again does. Pass on_restart="replay" if it starts '
                'over, or on_restart="resume" if it carries on by itself.'
            )
        return None
    if node.kind is NodeKind.SINK and node.is_stream_node:
        return (
            "a stream sink would save its items again. Write it as a function of one item or batch."
        )
    if not node.is_item_node and not node.is_stream_node and node.kind is not NodeKind.COMPOSITE:
        return f"a {node.kind_name} has nothing to open again. Remove the restart rule."
    if node.is_stream_node and not node.max_materialized_items:
        return "it has no replay buffer. Set max_materialized_items above 0."
    for inner in node.child.walk() if node.child else ():
        if (
            inner.kind is NodeKind.SINK
            and inner.is_stream_node
            and (node.whole_stream or inner.has_lifecycle)
        ):
            return f"its stream sink {inner.id!r} would start over. Move that sink to the parent."
        is_source = inner.kind is NodeKind.SOURCE
        if node.whole_stream and is_source and (inner.on_restart != "replay" or inner.on_settled):
            return f"its source {inner.id!r} cannot be replayed. Move that source to the parent."
    return None


def _policy_problems(policy: ResiliencePolicy, *, has_dead_letter_sink: bool) -> Iterator[str]:
    """Yield the problems that a policy would have at any node."""
    if not has_method(policy, "decide"):
        yield (
            f"the policy {policy!r} has no decide(failure). Pass an instance; end a "
            "ResiliencePolicyBuilder with .build()."
        )
    if not isinstance(policy, RulePolicy):
        return
    for rule, following in zip(policy.rules, policy.rules[1:], strict=False):
        if rule.matches_everything:
            yield f"the rule {following} comes after on_any(), so it never applies. Move it up."
    if any(rule.action is Action.RESTART and not rule.limit for rule in policy.rules):
        yield "NP9002: restart(0) has no attempts. Allow one or more, or remove the rule."
    if Action.DEAD_LETTER in possible_actions(policy) and not has_dead_letter_sink:
        yield NO_DEAD_LETTER_SINK


def _node_policy_problems(node: NodeSpec) -> Iterator[str]:
    """Yield a message for each rule of a node's own policy that cannot work at that node.

    A default policy serves many nodes, so it is not refused: there, such a rule fails the run.
    """
    policy = node.policy
    if not isinstance(policy, RulePolicy):
        return
    actions = possible_actions(policy)
    obstacle = restart_obstacle(node) if Action.RESTART in actions else None
    if obstacle:
        yield obstacle
    if Action.SPLIT in actions and not node.is_item_node:
        yield "split() calls a node again with half a batch, so it needs a node that takes one item."
    # Sources and stream transforms can report bad items, to which these rules apply.
    cannot_report = node.is_stream_node and node.kind is not NodeKind.STREAM_TRANSFORM
    if cannot_report and actions - {Action.RESTART, Action.SPLIT}:
        yield f"its policy retries, skips or dead-letters, but {ONLY_RESTART_OR_FAIL}"
    elif node.kind in (NodeKind.SOURCE, NodeKind.STREAM_TRANSFORM) and node.on_settled is None:
        for rule in policy.rules:
            # There is no acknowledgement to retry here, and a bad item stays bad. So a retry rule is
            # useful only if its then= drops the item.
            if rule.action is Action.RETRY and rule.then in (Action.FAIL, Action.RESTART):
                yield f"the rule {rule} can never help: {ONLY_RESTART_OR_FAIL}"


def checkpoint_problems(graph: PipelineGraph, inherited_sink: object) -> Iterator[str]:
    """Yield each reason why a resume of this graph could lose or repeat an item unnoticed.

    `inherited_sink` is the parent pipeline's dead-letter sink, which has been checked already. The
    child of a composite that runs per item is not checked, since a checkpoint saves nothing of it.
    """
    sink = graph._services.dead_letter_sink
    is_own = sink is not inherited_sink
    if is_own and isinstance(sink, Participant) and (obstacle := sink.checkpoint_obstacle()):
        yield f"The dead-letter sink cannot run under a checkpoint: {obstacle}"
    for node in graph.nodes:
        reasons = [] if node.code is None else list(_code_problems(node, node.code))
        if node.named_by_order and saves_state(node):
            reasons.append(
                "its saved state is found by its name, and the number in this automatic name "
                f"changes when nodes are added or moved. Give it a name, at {node.location}."
            )
        for reason in reasons:
            yield f"Node {node.id!r}: it cannot run under a checkpoint: {reason}"


def _code_problems(node: NodeSpec, code: NodeCode) -> Iterator[str]:
    participant = code.participant
    if participant is not None and (obstacle := participant.checkpoint_obstacle()):
        yield obstacle
    elif participant is None and (missing := _missing_half(code.instance)):
        yield f"its state would be lost, since it has no {missing}. Add that method."
    elif node.kind is NodeKind.SOURCE and node.resume_kind is None:
        yield _source_advice(code)
    elif node.is_stream_node and participant is None and not (code.keeps_state or node.stateless):
        yield (
            "it reads a whole stream, and may hold items that a resume would lose. Make it a "
            "class with snapshot() and restore(state), or pass stateless=True if it holds no item "
            "when it asks for the next."
        )
    elif node.executor is not None and participant is not None and participant.defers_writes:
        yield (
            "it writes each item once by a number that only the driver knows. Remove executor=; "
            "concurrency= works."
        )
    elif node.executor is not None and saves_state(node):
        yield (
            "each worker has a copy of it, whose state snapshot() on the driver cannot see. "
            "Remove executor=, or keep the state in another node."
        )


def _missing_half(instance: object) -> str | None:
    saves, restores = defines_method(instance, "snapshot"), defines_method(instance, "restore")
    if saves == restores:
        return None
    return "restore(state) to go with snapshot()" if saves else "snapshot() to go with restore()"


def _source_advice(code: NodeCode) -> str:
    if code.one_shot:
        return (
            "an iterator, open file or pipe can be read only once. Pass a list or a file source, "
            "or a function that takes a keyword-only position and yields Position(value)."
        )
    return (
        "it does not say how to go on where it was. Let it take a keyword-only position and yield "
        'Position(value); or pass on_restart="replay" if it gives the same items each time, or '
        "on_settled= if a broker gives again what was not acknowledged."
    )


def saves_state(node: NodeSpec) -> bool:
    """Return whether a checkpoint holds state of the node itself, besides the items that wait at it."""
    if node.kind is NodeKind.SOURCE:
        return node.resume_kind not in (None, "acknowledge")
    if node.child is not None:  # A composite's name is part of its nodes' ids.
        return node.whole_stream and any(map(saves_state, node.child.nodes))
    if node.code is None:
        return node.operator is not None
    participant = node.code.participant
    if participant is None:
        return node.code.keeps_state
    has_snapshot = type(participant).snapshot is not Participant.snapshot
    return has_snapshot or participant.defers_writes or node.is_stream_node


class ReplacingSink(Protocol):
    """The engine calls these methods of a `SqlSink(replace=True)`, whose class it cannot import."""

    def shares_table_with(self, other: object) -> bool: ...

    def keep_old_rows(self) -> None: ...

    def end_run(self, finished: bool) -> None: ...


def replacing_sink_of(node: NodeSpec) -> ReplacingSink | None:
    participant = node.code.participant if node.code is not None else None
    is_one = getattr(participant, "replaces", False) and hasattr(participant, "end_run")
    return cast(ReplacingSink, participant) if is_one else None


def replacing_problems(graph: PipelineGraph) -> Iterator[str]:
    """Yield each way in which a `SqlSink(replace=True)` in a valid graph would delete needed rows."""
    for node in graph.walk():
        if (sink := replacing_sink_of(node)) is not None:
            for reason in _replacing_obstacles(graph, node, sink):
                yield f"Node {node.id!r}: it cannot have replace=True {reason}."


def _replacing_obstacles(
    graph: PipelineGraph, node: NodeSpec, sink: ReplacingSink
) -> Iterator[str]:
    edges = list(flat_edges(graph))
    in_per_item_composites = {
        inner.id
        for each in graph.walk()
        if each.child is not None and not each.whole_stream
        for inner in each.child.walk()
    }
    for other in graph.walk():
        is_around = other.child is not None and node in other.child.walk()
        if (is_around or other is node) and other.executor is not None:
            yield "on an executor, whose workers would each have a part of the rows. Use concurrency="
        elif is_around and not other.whole_stream:
            yield f"in the composite {other.id!r}, which runs per item. Move it out of there"
        elif is_around and not node.idempotent:
            if Action.RESTART in possible_actions(other.effective_policy):
                yield f"in {other.id!r}, whose restart would repeat its rows. Add upsert_on="
        elif other is not node and other.code and sink.shares_table_with(other.code.instance):
            yield f"beside {other.id!r}, which writes the same table. Connect both inputs to one sink"
        elif other.kind is NodeKind.SOURCE and node.id in reach([other.id], edges):
            has_next_job = graph._services.checkpoint and other.id not in in_per_item_composites
            if other.on_settled is not None:
                yield (
                    f"after {other.id!r}, which acknowledges, and so gives only new items. "
                    "Use upsert_on= instead"
                )
            elif has_next_job and _carries_over(other):
                yield (
                    f"after {other.id!r}, whose position carries over to the next job, so that it "
                    "gives only new items. Use upsert_on= instead, or read everything in each job"
                )


def _carries_over(source: NodeSpec) -> bool:
    """Return whether the next job may go on from where this source ends.

    A built-in source that does so only with some options says so in `carries_over`.
    """
    if source.code is None or (participant := source.code.participant) is None:
        return source.resume_kind == "position"
    overrides = type(participant).carry_over is not Participant.carry_over
    return getattr(participant, "carries_over", overrides)
