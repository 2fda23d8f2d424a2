"""Chooses which of a store's letters to replay, and proves that each can be read."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field

from npipeline._dead_letters.repeats import EqualLetters, interrupted_error, leaves_effects
from npipeline._dead_letters.sinks import LetterStore
from npipeline._errors import DeadLetterFileError, ReplayRefusedError, UnknownNodeError
from npipeline._graph.specs import STARTS, PipelineGraph
from npipeline._report import Fate
from npipeline._storage.classes import KnownClasses

SOURCE_LETTERS = (
    "hold input that could not be read, not items. Mend that input and run the pipeline on it."
)
"""Why the letters of a source are not replayed: the end of a sentence about them."""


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
    again: bool,
    interrupted: str | None,
) -> Selection:
    kinds = {node.id: node.kind for node in graph.walk()}
    for node_id in nodes:
        if kinds[node_id] in STARTS:
            raise ReplayRefusedError(
                f"Node {node_id!r} is a source, whose letters {SOURCE_LETTERS}"
            )
    selection, pipelines = Selection(), Counter[str]()
    unseen_runs = set(runs)
    journal, equal_letters = store._journal(), EqualLetters(graph, runs)
    harmless = {node.id for node in graph.walk() if not leaves_effects(node)}
    for record in store._records():
        node_id = record.letter.decision_node_id
        written_by = record.pipeline or pipeline  # a test's letters may name none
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
            equal_letters.add(record, pending=True)
            selection.letter_ids.add(record.id)
            selection.node_ids.add(node_id)
    if unseen_runs:
        raise ReplayRefusedError(
            f"{store._name} has no letter of the run {min(unseen_runs)!r}. `npipeline dead-letters show` "
            "lists its runs."
        )
    if pipelines and pipeline not in pipelines:
        raise ReplayRefusedError(
            f"{store._name} has letters of {' and '.join(map(repr, pipelines))}, and none of {pipeline!r}. "
            "If the pipeline was renamed, give its old name with --written-by (written_by= in Python)."
        )
    return selection
