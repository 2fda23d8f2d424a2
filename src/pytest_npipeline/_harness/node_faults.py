"""Engine plugins that keep some items out of a run, by putting a filter on their way."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

from npipeline import ConfigurationError
from npipeline.extend import (
    Edge,
    NodeKind,
    NodeSpec,
    NodeWatcher,
    PipelineDraft,
    Provenance,
    hookimpl,
)
from pytest_npipeline._harness.setup import gate_id
from pytest_npipeline._interception.injection import Injector


class _Gate(NodeWatcher):
    """Both a filter and its watcher, since only a watcher learns which item this is."""

    def __init__(self, stops: Callable[[Any, Hashable], bool]) -> None:
        self._stops = stops
        self._passes = True

    def received(self, item: Any, provenance: Provenance | None) -> None:
        self._passes = not self._stops(item, None if provenance is None else provenance.key)

    def __call__(self, item: Any) -> bool:
        return self._passes


class Gating:
    """Watches the gates that it has added."""

    def __init__(self) -> None:
        self._gates: dict[str, _Gate] = {}

    @hookimpl
    def npipeline_watch_node(self, node: NodeSpec) -> NodeWatcher | None:
        return self._gates.get(node.id)

    def _add_gate(
        self, draft: PipelineDraft, name: str, stops: Callable[[Any, Hashable], bool]
    ) -> str:
        node = NodeSpec(id=gate_id(name), kind=NodeKind.FILTER, target=_Gate(stops), internal=True)
        draft.nodes[node.id], self._gates[node.id] = node, node.target
        return node.id


class Dropping(Gating):
    """Carries out the faults with `drop=True`. A dropped item settles as filtered."""

    def __init__(self, injector: Injector) -> None:
        super().__init__()
        self._injector = injector

    @hookimpl(trylast=True)
    def npipeline_rewrite(self, draft: PipelineDraft) -> None:
        named = {armed.fault.node_id for armed in self._injector.armed if armed.fault.drop}
        for source_id in named & draft.nodes.keys():
            if (kind := draft.nodes[source_id].kind) is not NodeKind.SOURCE:
                raise ConfigurationError(
                    f"drop=True takes a source, and {source_id!r} is a {kind}."
                )
            gate = self._add_gate(draft, source_id, self._dropper(source_id))
            edges = [replace(e, source=gate) if e.source == source_id else e for e in draft.edges]
            draft.edges = [*edges, Edge(source_id, gate)]

    def _dropper(self, source_id: str) -> Callable[[Any, Hashable], bool]:
        indexes = itertools.count()
        return lambda item, key: self._injector.drops(source_id, item, next(indexes))
