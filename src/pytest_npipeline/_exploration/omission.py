"""An engine plugin for a run in which some items simply never come.

A running total rightly changes once an item is dead-lettered. What the run gives without that item,
and without any fault, tells such a change from a corrupted one.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import replace
from typing import Any

from npipeline import Edge, NodeKind, NodeSpec, NodeWatcher, PipelineDraft, Provenance, hookimpl
from pytest_npipeline._recording import TimelineEvent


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
    def __init__(self, drops: Iterable[TimelineEvent]) -> None:
        """A whole source item is left out at its source, and anything else just before its drop."""
        self._after: dict[str, set[Hashable]] = {}
        self._before: dict[str, set[Hashable]] = {}
        for drop in drops:
            if drop.provenance is None:
                continue
            key = drop.provenance.key
            whole = [origin for origin in drop.provenance.origins() if origin == key]
            place = (
                self._after.setdefault(whole[0][0], set())
                if whole
                else self._before.setdefault(drop.node_id, set())
            )
            place.add(key)

    @hookimpl(trylast=True)
    def npipeline_rewrite(self, draft: PipelineDraft) -> None:
        edges = []
        for number, edge in enumerate(draft.edges):
            keys = self._after.get(edge.source, set()) | self._before.get(edge.target, set())
            if not keys:
                edges.append(edge)
                continue
            gate_id = f"{edge.target} <gate {number}>"
            draft.nodes[gate_id] = NodeSpec(id=gate_id, kind=NodeKind.FILTER, target=_Gate(keys))
            edges += [
                replace(edge, target=gate_id, side=None),
                Edge(gate_id, edge.target, side=edge.side),
            ]
        draft.edges = edges

    @hookimpl
    def npipeline_watch_node(self, node: NodeSpec) -> NodeWatcher | None:
        return node.target if isinstance(node.target, _Gate) else None
