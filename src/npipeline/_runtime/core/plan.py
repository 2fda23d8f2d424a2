"""Describes what is fixed about a node before a run starts. Nothing here changes while items move."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Final

from npipeline._graph.code import PLAIN_SEQUENCES, NodeCode
from npipeline._graph.reach import flat_edges, reach
from npipeline._graph.specs import Edge, NodeKind, NodeSpec, PipelineGraph
from npipeline._graph.validation import restart_obstacle
from npipeline._resilience.decisions import Action
from npipeline._resilience.policy import possible_actions

_IDENTITY = NodeCode(None, lambda item: item)


class Level:
    """The root pipeline or one sub-pipeline, with its nodes and edges by id."""

    def __init__(self, graph: PipelineGraph) -> None:
        self.graph = graph
        self.specs = {spec.id: spec for spec in graph.nodes}
        self.incoming: dict[str, list[Edge]] = defaultdict(list)
        self.outgoing: dict[str, list[Edge]] = defaultdict(list)
        for edge in graph.edges:
            self.outgoing[edge.source].append(edge)
            self.incoming[edge.target].append(edge)

    def upstream(self, node_id: str) -> list[NodeSpec]:
        """Return the node, and every node of this level from which an item can reach it."""
        found, stack = {node_id: self.specs[node_id]}, [node_id]
        while stack:
            for edge in self.incoming[stack.pop()]:
                if edge.source not in found:
                    found[edge.source] = self.specs[edge.source]
                    stack.append(edge.source)
        return list(found.values())


class NodePlan:
    """A node's spec, its place in the graph, and what follows from the two."""

    def __init__(self, spec: NodeSpec, level: Level, parent: NodePlan | None) -> None:
        self.spec: Final = spec
        self.level: Final = level
        self.parent: Final = parent
        self.id: Final = spec.id
        self.services: Final = level.graph._services
        self.code: Final = spec.code or _IDENTITY
        """The user's code. A built-in node has a function that returns its item."""
        self.per_item: Final[bool] = parent is not None and (
            parent.per_item or not parent.spec.whole_stream
        )
        """Whether the node is inside a composite that runs once for each item."""
        self.in_lineage: Final[bool] = parent is None or (
            parent.in_lineage and self.services.configuration.inherit_lineage_sink
        )
        self.on_worker: Final[bool] = parent is not None and (
            parent.on_worker or parent.spec.executor is not None
        )
        """Whether the node is inside a composite with an executor. This run then only counts for it."""
        self.runs_here: Final = not self.on_worker and spec.executor is None
        """Whether the node's code runs in this run, and is not sent to an executor."""
        self.root_graph: Final[PipelineGraph] = parent.root_graph if parent else level.graph
        actions = possible_actions(spec.effective_policy)
        self.actions: Final = actions
        """The actions that the node's policy may choose."""
        self.may_restart: Final = Action.RESTART in actions and restart_obstacle(spec) is None
        self.may_split: Final = Action.SPLIT in actions and spec.is_item_node
        self.protects_awaits: Final[bool] = spec.idempotence_is_assumed and not any(
            composite.spec.timeout for composite in self.ancestry()
        )
        """Whether a failing run lets the node's call finish only if that call is awaiting something.

        This cheaper check is for nodes that do not say whether they are idempotent. It must see
        what a task awaits, and the timeout of an enclosing composite would hide that.
        """

    def ancestry(self) -> Iterator[NodePlan]:
        """Yield the composites around this node, innermost first."""
        parent = self.parent
        while parent is not None:
            yield parent
            parent = parent.parent

    def upstream(self, node_id: str | None = None) -> list[NodeSpec]:
        """Return every node, at any depth, whose items can reach this one, or its sibling `node_id`."""
        found: list[NodeSpec] = []
        for spec in self.level.upstream(node_id or self.id):
            found.append(spec)
            if spec.kind is NodeKind.COMPOSITE_INPUT and self.parent is not None:
                for edge in self.parent.level.incoming[self.parent.id]:
                    found += self.parent.upstream(edge.source)
            elif spec is not self.spec:
                found += _streaming_inside(spec)
        return found

    def gets_items_again(self) -> bool:
        """Return whether every source that feeds the node, or a composite around it, acknowledges."""
        outermost = [self, *self.ancestry()][-1]
        feeders = (*outermost.upstream(), *_streaming_inside(outermost.spec))
        sources = [spec for spec in feeders if spec.kind is NodeKind.SOURCE]
        return bool(sources) and all(spec.on_settled is not None for spec in sources)

    def downstream(self) -> list[NodeSpec]:
        """Return every other node, at any depth, that this one's items can reach."""
        root = self.root_graph
        reached = reach([self.id], flat_edges(root)) - {self.id}
        return [spec for spec in root.walk() if spec.id in reached]


def _streaming_inside(spec: NodeSpec) -> list[NodeSpec]:
    """Return the nodes in a whole-stream composite. A per-item one keeps no state, so it gives none."""
    if spec.child is None or not spec.whole_stream:
        return []
    return [each for inner in spec.child.nodes for each in (inner, *_streaming_inside(inner))]


def is_plain_sequence(spec: NodeSpec) -> bool:
    """Whether the node is a list, tuple or range, which cannot raise and always gives the same items."""
    return spec.code is not None and type(spec.code.instance) in PLAIN_SEQUENCES
