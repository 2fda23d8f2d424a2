"""Detects a node that changes an item which `HIGH_THROUGHPUT` passes on without a copy."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from typing import Any

from npipeline import Action, Failure, PipelineGraph
from npipeline._text import brief
from npipeline.extend import Attempt, NodeKind, Provenance, fingerprint
from pytest_npipeline._errors import SharedItemError

_REUSING_ACTIONS = (Action.RETRY, Action.RESTART, Action.SPLIT, Action.DEAD_LETTER)


class SharingCheck:
    """Looks for such changes in one run. `error` describes the first. Objects in `shared` may change."""

    def __init__(self, shared: Iterable[object]) -> None:
        self.error: SharedItemError | None = None
        self._shared = {id(value): value for value in shared}
        self._broadcasters: set[str] = set()
        self._arrivals: dict[tuple[str, Hashable], int] = {}
        self._broadcasts: dict[tuple[str, int], list[tuple[str, Any, int]]] = defaultdict(list)

    def note_graph(self, graph: PipelineGraph) -> None:
        consumers = Counter(edge.source for edge in graph.edges)
        for node in graph.nodes:
            if consumers[node.id] > 1 and node.kind is not NodeKind.ROUTE:
                self._broadcasters.add(node.id)
            if node.child is not None:
                self.note_graph(node.child)

    def emitted(self, node_id: str, item: Any, provenance: Provenance | None) -> None:
        if node_id in self._broadcasters and provenance is not None:
            broadcast = (node_id, item, self._mark(item))
            for origin in provenance.origins():
                self._broadcasts[origin].append(broadcast)

    def began(self, attempt: Attempt) -> None:
        if attempt.phase == "item" and attempt.provenance is not None:
            place = (attempt.node_id, attempt.provenance.key)
            self._arrivals.setdefault(place, self._mark(attempt.item))

    def ended(self, attempt: Attempt) -> None:
        if not self._was_changed(attempt.node_id, attempt.item, attempt.provenance):
            return
        assert attempt.provenance is not None
        for origin in attempt.provenance.origins():
            for sender, item, mark in self._broadcasts.get(origin, ()):
                if self._mark(item) != mark:
                    self._note(attempt.node_id, item, f"the other branches of {sender!r} get")

    def decided(self, failure: Failure, action: Action) -> None:
        node_id, item = failure.node_id, failure.item
        if action in _REUSING_ACTIONS and self._was_changed(node_id, item, failure.provenance):
            receiver = "the dead letter" if action is Action.DEAD_LETTER else "its next attempt"
            self._note(node_id, item, f"{receiver} gets")

    def _was_changed(self, node_id: str, item: Any, provenance: Provenance | None) -> bool:
        mark = None if provenance is None else self._arrivals.get((node_id, provenance.key))
        return mark is not None and mark != self._mark(item)

    def _mark(self, item: Any) -> int:
        return fingerprint(item, self._shared)

    def _note(self, node_id: str, item: Any, receiver: str) -> None:
        self.error = self.error or SharedItemError(
            f"{node_id!r} changed its item to {brief(item)}, and under HIGH_THROUGHPUT {receiver} "
            "the same object. Build a new item in the node, or use the default profile."
        )
