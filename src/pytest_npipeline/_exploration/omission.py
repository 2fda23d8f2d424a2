"""An engine plugin for a run in which some items simply never come.

A running total rightly changes once an item is dead-lettered. What the run gives without that item,
and without any fault, tells such a change from a corrupted one.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import replace
from typing import Any

from npipeline import Edge, NodeKind, NodeSpec, NodeWatcher, PipelineDraft, Provenance, hookimpl
from pytest_npipeline._recording import Recording, TimelineEvent


class _Gate(NodeWatcher):
    """Both a filter and its watcher, since only a watcher learns which item this is."""

    def __init__(self, keys: set[Hashable]) -> None:
        self._keys = keys
        self._passes = True

    def received(self, item: Any, provenance: Provenance | None) -> None:
        self._passes = provenance is None or provenance.key not in self._keys

    def __call__(self, item: Any) -> bool:
        return self._passes


class Omission:
    def __init__(self, recording: Recording, drops: Iterable[TimelineEvent]) -> None:
        """A gate stands before each node that a dropped item reached, so it reaches none."""
        self._keys = {drop.provenance.key for drop in drops if drop.provenance is not None}
        self._reached = {
            node_id
            for node_id, record in recording.nodes.items()
            if any(key in record.arrived for key in self._keys)
        }

    @hookimpl(trylast=True)
    def npipeline_rewrite(self, draft: PipelineDraft) -> None:
        edges = []
        for number, edge in enumerate(draft.edges):
            if edge.target not in self._reached:
                edges.append(edge)
                continue
            gate_id = f"{edge.target} <gate {number}>"
            draft.nodes[gate_id] = NodeSpec(
                id=gate_id, kind=NodeKind.FILTER, target=_Gate(self._keys)
            )
            edges += [
                replace(edge, target=gate_id, side=None),
                Edge(gate_id, edge.target, side=edge.side),
            ]
        draft.edges = edges

    @hookimpl
    def npipeline_watch_node(self, node: NodeSpec) -> NodeWatcher | None:
        return node.target if isinstance(node.target, _Gate) else None
