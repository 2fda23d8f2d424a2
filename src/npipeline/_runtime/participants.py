"""Finds a run's participants: the sources, sinks and dead-letter sinks that derive from that class."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from npipeline._graph.participant import Participant
from npipeline._graph.specs import NodeKind
from npipeline._naming import CompositeNaming
from npipeline._runtime.core.node import Node


class Part(NamedTuple):
    """One participant. An object that serves several levels as dead-letter sink is one part."""

    key: str
    """Under which its state is saved. For a node, its id."""
    participant: Participant
    node: Node
    """For a dead-letter sink, the first node that may use it."""

    @property
    def is_node(self) -> bool:
        return self.key == self.node.id

    @property
    def is_source(self) -> bool:
        return self.is_node and self.node.spec.kind is NodeKind.SOURCE


def parts_of(nodes: Iterable[Node]) -> list[Part]:
    parts: list[Part] = []
    letter_sinks: dict[int, Part] = {}
    for node in sorted(nodes, key=lambda node: node.id.count(CompositeNaming.SEPARATOR)):
        participant, sink = node.plan.code.participant, node.services.dead_letter_sink
        if participant is not None and not node.plan.on_worker and node.spec.executor is None:
            parts.append(Part(node.id, participant, node))
        if isinstance(sink, Participant) and id(sink) not in letter_sinks:
            key = CompositeNaming.join(node.services.composite_id, "<dead letters>")
            letter_sinks[id(sink)] = Part(key, sink, node)
    return [*parts, *letter_sinks.values()]
