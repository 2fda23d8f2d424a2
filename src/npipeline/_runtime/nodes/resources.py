"""Finds the objects that take part in a whole run: resources, dead-letter sinks and participants.

Resources and dead-letter sinks are entered before any node, and exited after all of them. A participant is
a source, sink or dead-letter sink that derives from `Participant`, and so has a say in checkpoints.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from npipeline._graph.code import as_resource, awaited
from npipeline._graph.nodes import StatefulNode
from npipeline._graph.participant import Participant
from npipeline._graph.specs import NodeKind
from npipeline._naming import CompositeNaming
from npipeline._runtime.core.failure import fatal
from npipeline._runtime.core.plan import Level
from npipeline._runtime.nodes.node import Entered, Node


class RunResource(NamedTuple):
    """A resource or a dead-letter sink. It is entered at most once, and exited if it was."""

    node: Node
    """The first node that may use the resource. Errors and watchers name this node."""
    entered: Entered
    resource_name: str | None
    """The name of the resource, or None for a dead-letter sink."""

    async def enter(self) -> None:
        node, name = self.node, self.resource_name
        try:
            value = await node.calling(
                self.entered.enter(), "dead_letter" if name is None else "open"
            )
        except Exception as error:
            if name is None:
                note = "The dead-letter sink could not be opened."
                raise fatal(node.plan, error, note, "dead_letter_sink") from None
            note = f"The resource {name!r} could not be opened."
            raise fatal(node.plan, error, note, "node") from None
        if name is not None:
            node.services.resources[name] = node.run.context.share(value)

    async def exit(self, error: BaseException | None) -> None:
        node, name = self.node, self.resource_name
        try:
            await node.calling(self.entered.exit(error), "dead_letter" if name is None else "close")
        except Exception as raised:
            subject = "The dead-letter sink" if name is None else f"The resource {name!r}"
            raise fatal(node.plan, raised, f"{subject} was being closed.", "node") from None


def resources_of(nodes: Iterable[Node]) -> Iterator[RunResource]:
    """Yield the resources in the order of entering: a pipeline's before those of its sub-pipelines."""
    levels: set[Level] = set()
    dead_letter_sinks: dict[int, Any] = {}
    for node in nodes:
        level, sink = node.plan.level, node.services.dead_letter_sink
        for name, manager in () if level in levels else level.graph.resources.items():
            yield RunResource(node, Entered(as_resource(manager)), name)
        levels.add(level)
        if sink is not None and id(sink) not in dead_letter_sinks:
            dead_letter_sinks[id(sink)] = sink
            yield RunResource(node, Entered(as_resource(sink)), None)


async def register_stateful(node: Node) -> None:
    registry, instance = node.services.stateful_registry, node.plan.code.instance
    if registry is not None and isinstance(instance, StatefulNode):
        try:
            await awaited(registry.register(node.id, instance))
        except Exception as error:
            note = "The stateful registry refused it, so the run did not start."
            raise fatal(node.plan, error, note, "plugin") from None


class RunParticipant(NamedTuple):
    """One participant of a run. A dead-letter sink that several sub-pipelines share appears once."""

    key: str
    """The key under which its state is saved. For a node, that is the node's id."""
    participant: Participant
    node: Node
    """The node itself or, for a dead-letter sink, the first node that may use it."""

    @property
    def is_node(self) -> bool:
        return self.key == self.node.id

    @property
    def is_source(self) -> bool:
        return self.is_node and self.node.spec.kind is NodeKind.SOURCE


def participants_of(nodes: Iterable[Node]) -> list[RunParticipant]:
    parts: list[RunParticipant] = []
    dead_letter_sinks: dict[int, RunParticipant] = {}
    for node in sorted(nodes, key=lambda node: node.id.count(CompositeNaming.SEPARATOR)):
        participant, sink = node.plan.code.participant, node.services.dead_letter_sink
        if participant is not None and node.plan.runs_here:
            parts.append(RunParticipant(node.id, participant, node))
        if isinstance(sink, Participant) and id(sink) not in dead_letter_sinks:
            key = CompositeNaming.join(node.services.composite_id, "<dead letters>")
            dead_letter_sinks[id(sink)] = RunParticipant(key, sink, node)
    return [*parts, *dead_letter_sinks.values()]
