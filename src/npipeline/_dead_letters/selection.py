"""Chooses which of a file's letters to replay, and proves that each can be read."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field

from npipeline._dead_letters import records
from npipeline._dead_letters.classes import KnownClasses
from npipeline._dead_letters.errors import DeadLetterFileError, ReplayRefusedError
from npipeline._errors import UnknownNodeError
from npipeline._graph.specs import STARTS, PipelineGraph

SOURCE_LETTERS = (
    "hold input that could not be read, not items. Mend that input and run the pipeline on it."
)


@dataclass(slots=True)
class Selection:
    letter_ids: set[str] = field(default_factory=set)
    node_ids: set[str] = field(default_factory=set)
    already_replayed: int = 0
    not_selected: int = 0
    from_sources: int = 0


def select(
    path: str,
    graph: PipelineGraph,
    known: KnownClasses,
    *,
    pipeline: str,
    nodes: Collection[str],
    runs: Collection[str],
    replayed: Collection[str],
) -> Selection:
    kinds = {node.id: node.kind for node in graph.walk()}
    for node_id in nodes:
        if kinds[node_id] in STARTS:
            raise ReplayRefusedError(
                f"Node {node_id!r} is a source, whose letters {SOURCE_LETTERS}"
            )
    selection, pipelines = Selection(), Counter[str]()
    unseen_runs = set(runs)
    for record in records.read(path):
        node_id = record.letter.decision_node_id
        pipelines[record.pipeline] += 1
        unseen_runs.discard(record.letter.run_id)
        is_wanted = (not nodes or node_id in nodes) and (not runs or record.letter.run_id in runs)
        if record.id in replayed:
            selection.already_replayed += 1
        elif record.pipeline != pipeline or not is_wanted:
            selection.not_selected += 1
        elif node_id not in kinds:
            raise ReplayRefusedError(
                f"{record.place}: {UnknownNodeError.for_id(node_id, kinds)} If it was renamed, "
                "change decision_node_id in the file; or choose others with --node (nodes= in Python)."
            )
        elif kinds[node_id] in STARTS:
            selection.from_sources += 1
        elif record.id in selection.letter_ids:
            raise DeadLetterFileError(
                f"{record.place}: an earlier line has the same id. Remove the copy or, if it is "
                "another item, give it another id."
            )
        else:
            record.item(known)
            selection.letter_ids.add(record.id)
            selection.node_ids.add(node_id)
    if unseen_runs:
        raise ReplayRefusedError(
            f"{path} has no letter of the run {min(unseen_runs)!r}. `npipeline dead-letters show` "
            "lists its runs."
        )
    if pipelines and pipeline not in pipelines:
        raise ReplayRefusedError(
            f"{path} has letters of {' and '.join(map(repr, pipelines))}, and none of {pipeline!r}. "
            "If the pipeline was renamed, give its old name with --written-by (written_by= in Python)."
        )
    return selection
