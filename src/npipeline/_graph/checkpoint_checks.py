"""What would keep a pipeline from resuming a checkpoint with no item lost or repeated unnoticed.

A composite that runs per item is one item node here: nothing in its child is saved or refused.
"""

from __future__ import annotations

from collections.abc import Iterator

from npipeline._graph.code import NodeCode, defines_method
from npipeline._graph.participant import Participant
from npipeline._graph.settings import OperatorSettings
from npipeline._graph.specs import NodeKind, NodeSpec, PipelineGraph


def checkpoint_problems(graph: PipelineGraph, inherited_sink: object) -> Iterator[str]:
    """The problems of one level. `inherited_sink` is the dead-letter sink of the level above."""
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
    """Whether a checkpoint holds state of the node's own, besides the items that wait at it."""
    if node.kind is NodeKind.SOURCE:
        return node.resume_kind not in (None, "acknowledge")
    if node.child is not None:  # its name is part of the ids of the nodes in it
        return node.whole_stream and any(map(saves_state, node.child.nodes))
    if node.code is None:
        return isinstance(node.target, OperatorSettings)
    participant = node.code.participant
    if participant is None:
        return node.code.keeps_state
    has_snapshot = type(participant).snapshot is not Participant.snapshot
    return has_snapshot or participant.defers_writes or node.is_stream_node
