"""Chooses the dead letters to replay, and checks that each can be read and is safe to replay."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field

from npipeline._dead_letters.plan import is_allowed, is_inside
from npipeline._dead_letters.records import Record
from npipeline._dead_letters.repeats import EqualLetters, interrupted_error, leaves_effects
from npipeline._dead_letters.sinks import LetterStore
from npipeline._errors import DeadLetterFileError, ReplayRefusedError, UnknownNodeError
from npipeline._graph.reach import flat_edges, reach
from npipeline._graph.specs import STARTS, Edge, NodeKind, NodeSpec, PipelineGraph
from npipeline._report import Fate
from npipeline._resilience.decisions import Action
from npipeline._resilience.policy import possible_actions
from npipeline._storage.classes import KnownClasses

SOURCE_LETTERS = (
    "hold input that could not be read, not items. Mend that input and run the pipeline on it."
)
"""This ends a sentence that says why the dead letters of a source are not replayed."""
_ONE_OUTPUT_AT_MOST = {
    *(NodeKind.TRANSFORM, NodeKind.FILTER, NodeKind.ROUTE, NodeKind.SINK),
    *(NodeKind.COMPOSITE, NodeKind.COMPOSITE_INPUT, NodeKind.COMPOSITE_OUTPUT),
}


@dataclass(slots=True)
class Selection:
    letter_ids: set[str] = field(default_factory=set)
    node_ids: set[str] = field(default_factory=set)
    already_replayed: int = 0
    not_selected: int = 0
    from_sources: int = 0


def select(
    store: LetterStore,
    graph: PipelineGraph,
    known: KnownClasses,
    *,
    pipeline: str,
    nodes: Collection[str],
    runs: Collection[str],
    allow: Collection[str],
    again: bool,
    interrupted: str | None,
) -> Selection:
    kinds = {node.id: node.kind for node in graph.walk()}
    for node_id in nodes:
        if kinds[node_id] in STARTS:
            raise ReplayRefusedError(
                f"Node {node_id!r} is a source, whose dead letters {SOURCE_LETTERS}"
            )
    selection, pipelines = Selection(), Counter[str]()
    unseen_runs = set(runs)
    journal, equal_letters = store._journal(), EqualLetters(graph, runs)
    harmless = {node.id for node in graph.walk() if not leaves_effects(node)}
    composites = _CompositeCheck(graph, allow)
    for record in store._records():
        node_id = record.letter.decision_node_id
        written_by = record.pipeline or pipeline  # `MemoryLetters` may name none.
        pipelines[written_by] += 1
        unseen_runs.discard(record.letter.run_id)
        is_wanted = (not nodes or node_id in nodes) and (not runs or record.letter.run_id in runs)
        begun_at = [node for node in journal.begun.get(record.id, ()) if node not in harmless]
        if record.id in journal.fates and not again:
            selection.already_replayed += 1
            if journal.fates[record.id] == Fate.SAVED and written_by == pipeline:
                equal_letters.add(record, pending=False)
        elif written_by != pipeline or not is_wanted or (begun_at and interrupted == "skip"):
            selection.not_selected += 1
        elif node_id not in kinds:
            raise ReplayRefusedError(
                f"{record.place}: {UnknownNodeError.for_id(node_id, kinds)} If it was renamed, "
                "change its decision_node_id; or choose others with --node (nodes= in Python)."
            )
        elif kinds[node_id] in STARTS:
            selection.from_sources += 1
        elif record.id in selection.letter_ids:
            raise DeadLetterFileError(
                f"{record.place}: an earlier line has the same id. Remove the copy or, if it is "
                "another item, give it another id."
            )
        elif begun_at and not (again or interrupted == "repeat"):
            raise interrupted_error(record, begun_at[-1], graph)
        else:
            record.item(known)
            composites.check(record)
            equal_letters.add(record, pending=True)
            selection.letter_ids.add(record.id)
            selection.node_ids.add(node_id)
    if unseen_runs:
        raise ReplayRefusedError(
            f"{store._name} has no letter of the run {min(unseen_runs)!r}. "
            "`npipeline dead-letters show` lists its runs."
        )
    if pipelines and pipeline not in pipelines:
        raise ReplayRefusedError(
            f"{store._name} has dead letters of {' and '.join(map(repr, pipelines))}, and none "
            f"of {pipeline!r}. If the pipeline was renamed, give its old name with "
            "--written-by (written_by= in Python)."
        )
    return selection


class _CompositeCheck:
    """Refuses a composite's dead letter if a node inside may already have acted on the item.

    The replay runs the whole composite again. Only the nodes that are known to have effects count
    here, so a composite of ordinary transforms needs no option.
    """

    def __init__(self, graph: PipelineGraph, allow: Collection[str]) -> None:
        self._nodes = {node.id: node for node in graph.walk()}
        self._edges = list(flat_edges(graph))
        self._with_effects = [
            node.id
            for node in graph.walk()
            if not node.idempotent and leaves_effects(node) and not is_allowed(node.id, allow)
        ]
        self._checked: set[tuple[str, str, bool]] = set()

    def check(self, record: Record) -> None:
        letter = record.letter
        case = letter.decision_node_id, letter.origin_node_id, letter.retry_count > 0
        if case in self._checked:
            return
        self._checked.add(case)
        reached = self._may_have_had_item(*case)
        if risky := [node_id for node_id in self._with_effects if node_id in reached]:
            raise ReplayRefusedError(
                f"Nothing was replayed. A dead letter ({record.place}) would start again at "
                f"{letter.decision_node_id!r}, and these nodes, which are not idempotent, may "
                f"already have had its item: {', '.join(map(repr, risky))}. If that does no harm, "
                f"pass --allow {' --allow '.join(risky)} (allow={risky!r} in Python)."
            )

    def _may_have_had_item(self, start: str, origin: str, was_retried: bool) -> set[str]:
        """Return the nodes that may have finished with the item before `origin` raised."""
        backwards = [Edge(edge.target, edge.source) for edge in self._edges]
        path = reach([start], self._edges) & reach([origin], backwards)
        if origin != start and not is_inside(origin, start):
            # In an earlier replay, a composite around `start` made a new dead letter for it.
            return path - {origin}
        inside = {node_id for node_id in self._nodes if is_inside(node_id, start)}
        steps = sum(edge.target in path - {start} for edge in self._edges)
        is_one_line = origin in inside and steps == len(path) - 1
        if was_retried or not is_one_line or any(_may_repeat(self._nodes[n], start) for n in path):
            return inside
        # The origin was called once and failed, so nothing has passed through it.
        return inside & reach([start], [edge for edge in self._edges if edge.target != origin])


def _may_repeat(node: NodeSpec, composite_id: str) -> bool:
    """Return whether one attempt of the composite can call the nodes after `node` more than once."""
    actions = possible_actions(node.effective_policy)
    is_nested = node.child is not None and node.id != composite_id
    return (
        node.kind not in _ONE_OUTPUT_AT_MOST
        or Action.SPLIT in actions
        or (is_nested and not actions.isdisjoint((Action.RETRY, Action.RESTART)))
    )
