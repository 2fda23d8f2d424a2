"""Finds the pipelines in which a `SqlSink(replace=True)` would delete rows that it should keep."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Protocol, cast

from npipeline._graph.participant import Participant
from npipeline._graph.reach import flat_edges, reach
from npipeline._graph.specs import NodeKind, NodeSpec, PipelineGraph
from npipeline._resilience.decisions import Action
from npipeline._resilience.policy import possible_actions

_INSTEAD = "Use upsert_on= instead"


class ReplacingSink(Protocol):
    """What the engine needs of a `SqlSink` whose `replaces` is true. It cannot import that class."""

    def shares_table_with(self, other: object) -> bool: ...

    def end_run(self, finished: bool) -> None: ...


def replacing_sink_of(node: NodeSpec) -> ReplacingSink | None:
    participant = node.code.participant if node.code is not None else None
    is_one = getattr(participant, "replaces", False) and hasattr(participant, "end_run")
    return cast(ReplacingSink, participant) if is_one else None


def replacing_problems(graph: PipelineGraph) -> Iterator[str]:
    """Yield the problems of each such sink in the whole pipeline, which is otherwise valid."""
    for node in graph.walk():
        if (sink := replacing_sink_of(node)) is not None:
            for reason in _reasons(graph, node, sink):
                yield f"Node {node.id!r}: it cannot have replace=True {reason}."


def _reasons(graph: PipelineGraph, node: NodeSpec, sink: ReplacingSink) -> Iterator[str]:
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
                yield f"after {other.id!r}, which acknowledges, and so gives only new items. {_INSTEAD}"
            elif has_next_job and _carries_over(other):
                yield (
                    f"after {other.id!r}, whose position carries over to the next job, so that it "
                    f"gives only new items. {_INSTEAD}, or read everything in each job"
                )


def _carries_over(source: NodeSpec) -> bool:
    """Return whether the next job may go on from where this source ends.

    A built-in source that does so only with some options says so in `carries_over`.
    """
    if source.code is None or (participant := source.code.participant) is None:
        return source.resume_kind == "position"
    overrides = type(participant).carry_over is not Participant.carry_over
    return getattr(participant, "carries_over", overrides)
