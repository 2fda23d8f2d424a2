"""Finds, from the graph alone, the paths by which items reach each join and aggregate with event time.

The result decides how the node's watermark is moved. If items can overtake each other on the way, each one
needs a *hold*, which keeps the watermark back until that item has arrived.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Literal

from npipeline._graph.code import defines_method
from npipeline._graph.specs import NodeKind, NodeSpec, PipelineGraph
from npipeline._graph.validation import restart_obstacle
from npipeline._resilience.decisions import Action
from npipeline._resilience.policy import possible_actions


@dataclass(eq=False)
class Paths:
    """The paths into one node. Each starts at an *origin*, which is a source or a node that regroups."""

    origins: dict[str, list[NodeSpec]] = field(default_factory=dict)
    """The origins, by the id of the direct predecessor through which their items come."""
    on_path: set[str] = field(default_factory=set)
    """The ids of the nodes on the paths, including the node itself but not the origins."""
    is_in_order: bool = True
    """Whether each edge into the node brings one origin's items, in their order."""
    obstacle: str | None = None
    """The id of a composite that holds cannot pass, because it runs per item or may be restarted."""
    method: Literal["edges", "holds", "end"] = "edges"
    """What moves the watermark: each edge's latest item, holds, or only the end of the input."""

    @property
    def all_origins(self) -> dict[str, NodeSpec]:
        return {spec.id: spec for specs in self.origins.values() for spec in specs}


def regroups(spec: NodeSpec) -> bool:
    """Whether the node's outputs are a new stream with its own order, so that old holds end there."""
    return spec.operator is not None and (spec.operator.combines_items or _keeps_time(spec))


def has_partitions(spec: NodeSpec) -> bool:
    return spec.code is not None and defines_method(spec.code.instance, "partition_of")


class PathFinder:
    """Finds the paths in a flat view of the graph, where whole-stream composites are opened up."""

    def __init__(self, graph: PipelineGraph) -> None:
        self._specs = {spec.id: spec for spec in graph.walk()}
        self._feeders: dict[str, list[str]] = defaultdict(list)
        self._parents: dict[str, NodeSpec] = {}
        self.by_node: dict[str, Paths] = {}
        timed = [spec for spec in self._specs.values() if _keeps_time(spec)]
        if not timed:
            return
        for edge in graph.edges:
            self._feeders[edge.target].append(edge.source)
        for spec in self._specs.values():
            if spec.child is not None:
                self._parents |= {inner.id: spec for inner in spec.child.nodes}
                for edge in spec.child.edges:
                    self._feeders[edge.target].append(edge.source)
        for spec in timed:
            self._add(spec, watches_idleness=spec.target.time.idle_timeout is not None)

    def composites_around(self, node_id: str) -> list[NodeSpec]:
        parent = self._parents.get(node_id)
        return [] if parent is None else [parent, *self.composites_around(parent.id)]

    def sources_behind(self, origin: NodeSpec) -> set[str]:
        found, seen, stack = set(), {origin.id}, [origin]
        while stack:
            spec = stack.pop()
            if not regroups(spec):
                found.add(spec.id)
                continue
            earlier = self.paths_to(spec).all_origins
            stack += (each for each in earlier.values() if each.id not in seen)
            seen.update(earlier)
        return found

    def paths_to(self, spec: NodeSpec) -> Paths:
        paths = Paths(on_path={spec.id})
        for feeder in self._feeders[spec.id]:
            paths.origins[feeder] = self._trace(feeder, paths)
        origins = paths.all_origins
        if len(origins) < len(self._feeders[spec.id]) or any(
            has_partitions(each) or (each.operator and each.operator.has_sides)
            for each in origins.values()
        ):
            paths.is_in_order = False
        for node_id in (*origins, *paths.on_path):
            for composite in self.composites_around(node_id):
                if not composite.whole_stream or _may_restart(composite):
                    paths.obstacle = composite.id
        return paths

    def _add(self, spec: NodeSpec, *, watches_idleness: bool) -> None:
        paths = self.by_node.get(spec.id) or self.paths_to(spec)
        self.by_node[spec.id] = paths
        if paths.obstacle is not None:
            paths.method = "edges" if paths.is_in_order else "end"
        elif watches_idleness or not paths.is_in_order:
            paths.method = "holds"
            # An earlier join or aggregate is idle only if no item is on its way to it.
            for origin in paths.all_origins.values() if watches_idleness else ():
                if regroups(origin):
                    self._add(origin, watches_idleness=True)

    def _trace(self, feeder: str, paths: Paths) -> list[NodeSpec]:
        origins, seen, stack = [], {feeder}, [feeder]
        while stack:
            spec = self._specs[stack.pop()]
            earlier = self._before(spec, paths)
            if not earlier:
                origins.append(spec)
                continue
            paths.on_path.add(spec.id)
            overlaps = (spec.concurrency or 1) > 1 or spec.executor is not None
            if len(earlier) > 1 or (overlaps and not spec.ordered):
                paths.is_in_order = False
            stack += (node_id for node_id in earlier if node_id not in seen)
            seen.update(earlier)
        return origins

    def _before(self, spec: NodeSpec, paths: Paths) -> list[str]:
        if regroups(spec):
            return []
        if spec.child is not None and spec.whole_stream:
            return [each.id for each in spec.child.nodes if each.kind is NodeKind.COMPOSITE_OUTPUT]
        if spec.kind is NodeKind.COMPOSITE_INPUT and spec.whole_stream:
            composite = self._parents.get(spec.id)
            if composite is not None:
                paths.on_path.add(composite.id)
                return self._feeders[composite.id]
        return self._feeders[spec.id]


def _keeps_time(spec: NodeSpec) -> bool:
    return spec.operator is not None and spec.operator.time is not None


def _may_restart(composite: NodeSpec) -> bool:
    is_allowed = Action.RESTART in possible_actions(composite.effective_policy)
    return is_allowed and restart_obstacle(composite) is None
