"""Finds the changes of wiring under which an unfinished job would lose, repeat or mix up items.

Nodes that hold nothing may come and go, so two graphs are compared by what leads to each of their
fixed points: the sources, sinks, joins and aggregates, and the nodes that hold state or items.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from npipeline._checkpoints.record import JobRecord
from npipeline._checkpoints.shapes import Shapes
from npipeline._graph.specs import NodeKind, PipelineGraph

_FIX = "Connect them as before until the job has finished."


class _Path(NamedTuple):
    """Items can go from a node to a fixed point, and pass no other on the way."""

    start: str
    end: str
    side: str | None
    branch: int | None


def rewired(
    record: JobRecord, graph: PipelineGraph, shapes: Shapes, with_state: set[str]
) -> Iterator[str]:
    """Yield a sentence for each such change. `with_state` are the nodes that have saved state."""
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
    # A node that no item has reached can be wired in any way. And an automatic name may have moved.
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
        if not all(branch in branches for branch in _branches(route, before)):  # in this order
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
    """Where each branch leads, in the order in which the route tries them."""
    ends = defaultdict(set)
    for path in paths:
        if path.start == route and path.branch is not None:
            ends[path.branch].add((path.end, path.side))
    return [ends[branch] for branch in sorted(ends)]


def _items_without_an_input(record: JobRecord, shapes: Shapes) -> Iterator[str]:
    """An item that waits at an operator goes back to its feeder's input, or to its side's only one."""
    for node_id, items in record.waiting.items():
        inputs = [(n, side) for n, side, _ in shapes.get(node_id, {}).get("inputs", ())]
        ports = {(tag[1], tag[2]) for tag, _ in items if type(tag) is list and tag[0] == "port"}
        for feeder, side in sorted(ports - set(inputs), key=str) if inputs else ():
            if feeder in dict(inputs) or [each for _, each in inputs].count(side) != 1:
                yield (
                    f"Saved items from {feeder!r} are waiting for {node_id!r}, which it no longer "
                    f"feeds in the same way. {_FIX}"
                )
