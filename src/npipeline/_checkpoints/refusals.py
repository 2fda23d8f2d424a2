"""Finds the reasons why a job cannot start or be resumed. Each check yields error messages."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from npipeline._checkpoints.record import JobRecord
from npipeline._checkpoints.shapes import Shapes, how_to_ignore, job_nodes, shapes_of
from npipeline._graph.code import defines_method
from npipeline._graph.participant import Participant
from npipeline._graph.reach import file_sink_of, flat_edges, reach
from npipeline._graph.specs import Edge, NodeKind, NodeSpec, PipelineGraph
from npipeline._graph.validation import replacing_sink_of, restart_obstacle
from npipeline._naming import CompositeNaming
from npipeline._resilience.decisions import Action
from npipeline._resilience.policy import possible_actions

_DEAD_LETTERS = "<dead letters>"
_OR_STOP = "End each run with a stop, so that the next one resumes the same job."
_BACKFILL = (
    "For a backfill, give this run another --name, or Checkpoint(name=...), and sinks that upsert "
    "or files of its own."
)


def graph_problems(graph: PipelineGraph) -> Iterator[str]:
    """Yield the reasons why this pipeline would lose or repeat items under any checkpoint."""
    yield from _sources_with_lag(graph)
    for node in graph.walk():
        yield from _sinks_on_executors(node)
    for node in job_nodes(graph):
        yield from _restarted_sinks(node)


def _sinks_on_executors(node: NodeSpec) -> Iterator[str]:
    if node.executor is None:
        return
    for sink in node.child.walk() if node.child else [node]:
        code = sink.code if sink.kind is NodeKind.SINK else None
        if code is not None and not code.participant and defines_method(code.instance, "flush"):
            yield (
                f"Each worker of {node.id!r} has a copy of the sink {sink.id!r}, whose flush() a "
                "checkpoint cannot call, so a crash would lose what they hold. Remove executor=, "
                "or put add_batch() before a sink that holds nothing."
            )


def _restarted_sinks(node: NodeSpec) -> Iterator[str]:
    if node.child is None or not node.whole_stream:
        return
    if Action.RESTART in possible_actions(node.effective_policy) and not restart_obstacle(node):
        for sink in job_nodes(node.child):
            if sink.code and sink.code.participant and sink.code.participant.defers_writes:
                yield (
                    f"A restart of {node.id!r} gives the sink {sink.id!r} its rows again, so it "
                    "could not write each once. Move the sink out of the composite, give a SqlSink "
                    "upsert_on=, or take restart() out of the composite's policy."
                )


def _sources_with_lag(graph: PipelineGraph) -> Iterator[str]:
    for node in job_nodes(graph):
        participant = node.code.participant if node.code is not None else None
        if getattr(participant, "repeats_items", False):
            way = reach([node.id], flat_edges(graph))
            for sink in graph.walk():
                if sink.kind is NodeKind.SINK and sink.id in way and not sink.idempotent:
                    yield (
                        f"The source {node.id!r} reads some items again, as its lag= asks, and the "
                        f"sink {sink.id!r} would save them twice. Give a SqlSink upsert_on=, mark "
                        "a sink that is safe idempotent=True, or remove lag=."
                    )


def changed_parameters(
    saved: Mapping[str, str | None], now: Mapping[str, str | None], ignore: tuple[str, ...]
) -> Iterator[str]:
    for name in {**saved, **now}:
        before, after = saved.get(name, ""), now.get(name, "")
        if name in ignore or before is None or after is None or before == after:
            continue
        change = "is new" if not before else "is missing" if not after else "has another value"
        yield (
            f"The parameter {name!r} {change}. Start the run as before or, if it does not matter "
            f"to the result, {how_to_ignore(name)}."
        )


def changed_nodes(record: JobRecord, graph: PipelineGraph, shapes: Shapes) -> Iterator[str]:
    """Yield the changes to the graph that keep the unfinished job in `record` from resuming."""
    for node_id, shape in shapes.items():
        kind, before = shape["kind"], record.nodes.get(node_id, {})
        if kind not in (NodeKind.SOURCE, NodeKind.SINK):
            continue
        if before.get("kind") != kind:
            yield (
                f"The {kind} {node_id!r} was added, and has had no part in the job so far. Finish "
                "the job without it. If it was only renamed, give it its old name."
            )
        elif before.get("target") != shape.get("target"):
            yield (
                f"The {kind} {node_id!r} points elsewhere: its path, query, table or URL has "
                f"changed. Finish the job with the old one. {_BACKFILL}"
            )
    for node_id, before in record.nodes.items():
        now, state = shapes.get(node_id), record.states.get(node_id)
        # State that holds nothing can be dropped, but no node of another kind could read it.
        if state is not None and (now is not None or _holds_something(state | {"ended": None})):
            yield from _cannot_take_state(node_id, before, now, "saved state")
        if record.waiting.get(node_id):
            yield from _cannot_take_items(node_id, before, now)
    if record.phase == "running":  # No item moves while a job publishes.
        with_state = {key for key, state in record.states.items() if _holds_something(state)}
        yield from _changed_wiring(record, graph, shapes, with_state)
    letter_keys = _letter_keys(graph)
    for key in record.states:
        composite_id, _, last = key.rpartition(CompositeNaming.SEPARATOR)
        if last == _DEAD_LETTERS and key not in letter_keys:
            yield (
                f"The checkpoint holds dead letters of {composite_id or graph.name!r}, which no "
                "longer has the sink that they were for. Put that dead-letter sink back."
            )


def does_all_again(record: JobRecord, graph: PipelineGraph) -> bool:
    """Return whether a new job of `graph` replaces every table that the job in `record` writes."""
    if not all(replacing_sink_of(node) for node in graph.walk() if node.kind is NodeKind.SINK):
        return False
    # A table may be named after its job. The new job then leaves the old job's table unwritten.
    before, now = (
        {shape.get("target") for shape in shapes.values() if shape["kind"] == NodeKind.SINK}
        for shapes in (record.nodes, shapes_of(graph, record.salt))
    )
    return before <= now


def _holds_something(state: Any) -> bool:
    if isinstance(state, dict):
        return any(_holds_something(member) for key, member in state.items() if key != "$type")
    return state is not None and state != []


def _letter_keys(graph: PipelineGraph) -> set[str]:
    """Return the keys under which the built-in dead-letter sinks save their state.

    A sink that several sub-pipelines share is saved once, under the outermost of them.
    """
    levels = [("", graph), *((node.id, node.child) for node in graph.walk() if node.child)]
    keys: dict[int, str] = {}
    for composite_id, level in sorted(levels, key=lambda each: _depth(each[0])):
        if isinstance(sink := level._services.dead_letter_sink, Participant):
            keys.setdefault(id(sink), CompositeNaming.join(composite_id, _DEAD_LETTERS))
    return set(keys.values())


def _depth(composite_id: str) -> int:
    return len(CompositeNaming.split(composite_id)) if composite_id else 0


def _cannot_take_state(
    node_id: str, before: Mapping[str, Any], now: Mapping[str, Any] | None, what: str
) -> Iterator[str]:
    if now is None:
        yield f"Node {node_id!r} has {what}, and is gone. Put it back, under that name."
    elif _kind(before) != _kind(now):
        yield (
            f"Node {node_id!r} has {what}, and is now of another kind: {_kind(now)}, where it was "
            f"{_kind(before)}. Change it back."
        )
    elif before.get("window") != now.get("window"):
        yield (
            f"Node {node_id!r} has {what}, and another window: {_window(now)}, where it had "
            f"{_window(before)}. Change it back."
        )


def _cannot_take_items(
    node_id: str, before: Mapping[str, Any], now: Mapping[str, Any] | None
) -> Iterator[str]:
    what = "saved items waiting for it"
    if now is None or before["kind"] != now["kind"]:
        yield from _cannot_take_state(node_id, before, now, what)
    elif before.get("namesakes") != now.get("namesakes"):
        yield (
            f"Node {node_id!r} has {what}, and its automatic name may now belong to another node. "
            "Give each node that was added a name of its own."
        )


def _kind(shape: Mapping[str, Any]) -> str:
    return f"{shape['kind']} ({shape['state']})" if "state" in shape else str(shape["kind"])


def _window(shape: Mapping[str, Any]) -> str:
    return ", ".join(f"{key}={size}" for key, size in shape.get("window", {}).items()) or "none"


def carry_over_problems(record: JobRecord, graph: PipelineGraph, shapes: Shapes) -> Iterator[str]:
    """Yield the reasons why a new job's sources cannot go on where the finished `record` ended."""
    for source_id, state in record.states.items():
        for sink in graph.walk() if source_id in shapes else ():
            if sink.id in state["would_repeat_in"] and not sink.idempotent:
                yield (
                    f"A stream node returned before it had read all of {source_id!r}, so that "
                    f"position did not move on, and {sink.id!r} would get the last job's items "
                    "again. If that is harmless, mark the sink idempotent=True. Otherwise remove "
                    "what that job saved before you reset it, and put the limit in the source."
                )
    for source_id in record.carried:
        before, now = record.nodes.get(source_id, {"kind": "source"}), shapes.get(source_id)
        yield from _cannot_take_state(source_id, before, now, "a position from the last job")
        if now is not None and before.get("target") != now.get("target"):
            yield (
                f"The source {source_id!r} has a position from the last job, but its query or URL "
                f"has changed, so that position may mean something else. Change it back. {_BACKFILL}"
            )
    nodes, edges = list(job_nodes(graph)), list(flat_edges(graph))
    increments = {source_id: reach([source_id], edges) for source_id in record.carried}

    def carried_into(node_id: str) -> str | None:
        return next((source for source, way in increments.items() if node_id in way), None)

    # Along these edges, a source that starts over sends all its items again. A join stops that if
    # its other side gets only new items.
    repeating_edges = list(edges)
    for node in nodes:
        if (operator := node.operator) is None:
            continue
        if (risk := operator.carry_over_risk(node.id)) and (carried := carried_into(node.id)):
            yield f"The position of {carried!r} carries over and {risk} {_OR_STOP}"
        if operator.has_sides:
            inputs = [edge for edge in edges if edge.target == node.id]
            sides = {edge.side for edge in inputs if carried_into(edge.source)}
            if len(sides) > 1:
                yield (
                    f"Positions that carry over feed both sides of the join {node.id!r}, so items "
                    f"would miss their matches from earlier jobs. {_OR_STOP}"
                )
            elif sides:
                for edge in inputs:
                    if edge.side not in sides and edge.side not in operator.unmatched_sides:
                        repeating_edges.remove(edge)
    yield from _mixed_file_sinks(record, graph, increments, repeating_edges)


def _mixed_file_sinks(
    record: JobRecord, graph: PipelineGraph, increments: Mapping[str, set[str]], edges: list[Edge]
) -> Iterator[str]:
    appending = [
        node.id
        for node in graph.walk()
        if file_sink_of(node) is not None and any(node.id in way for way in increments.values())
    ]
    for source in job_nodes(graph):
        if source.kind is not NodeKind.SOURCE or source.id in increments:
            continue
        gave_nothing = record.counts.get(source.id, {}).get("received") == 0
        if gave_nothing or source.resume_kind == "acknowledge":  # Neither kind gives an item again.
            continue
        way = reach([source.id], edges)
        for sink_id in appending:
            if sink_id in way:
                yield (
                    f"The file sink {sink_id!r} keeps the rows of earlier jobs, as a position "
                    f"carries over, but it also takes {source.id!r}, which starts over: those rows "
                    f"would repeat. {_OR_STOP} Or give each source a sink of its own."
                )


_FIX = "Connect them as before until the job has finished."


class _Path(NamedTuple):
    """A way from the node `start` to the fixed node `end`, which passes no other fixed node."""

    start: str
    end: str
    side: str | None
    branch: int | None


def _changed_wiring(
    record: JobRecord, graph: PipelineGraph, shapes: Shapes, with_state: set[str]
) -> Iterator[str]:
    """Yield the changes of edges under which an unfinished job would lose, repeat or mix up items.

    Nodes that hold nothing may be added and removed. So we compare what leads to each fixed node: a
    source, a sink, an operator that needs all its input, or a node with saved state or items.
    `with_state` holds the ids of the nodes that have saved state.
    """
    yield from _items_without_an_input(record, shapes)
    old = record.nodes
    if not any("inputs" in shape for shape in old.values()):
        return  # release 0.2.0 did not record the wiring
    operators = {node.id: node.operator for node in graph.walk() if node.operator is not None}
    need_all_input = {n for n in operators if operators[n].needs_all_input}
    two_sided = {n for n in operators if operators[n].has_sides}
    same_kind = {n for n in old if n in shapes and old[n]["kind"] == shapes[n]["kind"]}
    holders = {n for n in with_state & same_kind if old[n]["kind"] != NodeKind.SINK}
    holders |= {n for n in same_kind if record.waiting.get(n) or n in two_sided}
    ends = {n for n in same_kind if old[n]["kind"] in (NodeKind.SOURCE, NodeKind.SINK)}
    fixed = holders | ends | (same_kind & need_all_input)
    # A node that no item has reached can be wired in any way. An automatic name may also belong to another
    # node now.
    started = {
        n
        for n in same_kind
        if (record.counts.get(n, {}).get("received") or n in with_state)
        and (n in fixed or old[n].get("namesakes") == shapes[n].get("namesakes"))
    }
    before, after = (
        {path for path in _paths(each, fixed) if path.start in started} for each in (old, shapes)
    )
    connected, now_connected = (
        {path[:3] for path in paths if path.start in fixed or path.end in holders}
        for paths in (before, after)
    )
    for start, end, side in sorted(connected ^ now_connected, key=str):
        change = "no longer feeds" if (start, end, side) in connected else "now feeds"
        place = f"the {side} side of {end!r}" if side else repr(end)
        yield f"Node {start!r} {change} {place}, and the job has saved its earlier items. {_FIX}"
    for route in sorted(n for n in started if old[n]["kind"] == NodeKind.ROUTE):
        branches = iter(_branches(route, after))
        # They must be in this order.
        if not all(branch in branches for branch in _branches(route, before)):
            yield f"The branches of the route {route!r} now lead to other nodes. {_FIX}"
    added = (shapes.keys() - same_kind) & need_all_input
    for end in sorted(added & {p.end for p in _paths(shapes, fixed | added) if p.start in started}):
        yield (
            f"The {shapes[end]['kind']} {end!r} was added, and has missed the job's earlier items. "
            "Finish the job without it. If it was only renamed, give it its old name."
        )


def _paths(shapes: Shapes, fixed: set[str]) -> set[_Path]:
    paths: set[_Path] = set()
    for end in fixed:
        to_visit = [
            _Path(n, end, side, branch) for n, side, branch in shapes[end].get("inputs", ())
        ]
        while to_visit:
            if (path := to_visit.pop()) not in paths:
                paths.add(path)
                inputs = () if path.start in fixed else shapes[path.start].get("inputs", ())
                to_visit += [_Path(n, end, path.side, branch) for n, _, branch in inputs]
    return paths


def _branches(route: str, paths: set[_Path]) -> list[set[tuple[str, str | None]]]:
    """Return where each branch of a route leads, in the order in which the route tries them."""
    ends = defaultdict(set)
    for path in paths:
        if path.start == route and path.branch is not None:
            ends[path.branch].add((path.end, path.side))
    return [ends[branch] for branch in sorted(ends)]


def _items_without_an_input(record: JobRecord, shapes: Shapes) -> Iterator[str]:
    """Yield a message for each input of an operator that is gone, but has saved items waiting.

    A resume gives such an item to the input from the same node or, failing that, to the only input
    on the same side.
    """
    for node_id, items in record.waiting.items():
        # A saved item names the composite that it came from, and a shape that composite's output.
        depth = len(CompositeNaming.split(node_id))
        inputs = [
            (CompositeNaming.SEPARATOR.join(CompositeNaming.split(feeder)[:depth]), side)
            for feeder, side, _ in shapes.get(node_id, {}).get("inputs", ())
        ]
        ports = {(tag[1], tag[2]) for tag, _ in items if type(tag) is list and tag[0] == "port"}
        for feeder, side in sorted(ports - set(inputs), key=str) if inputs else ():
            if feeder in dict(inputs) or [each for _, each in inputs].count(side) != 1:
                yield (
                    f"Saved items from {feeder!r} are waiting for {node_id!r}, which it no longer "
                    f"feeds in the same way. {_FIX}"
                )
