"""Suggests `once=` and the options of `SqlSink`, for the trials that they would have mended."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from npipeline._graph.once import accepts_once
from npipeline.extend import NodeKind
from pytest_npipeline._harness.outcome import PipelineOutcome, PipelineRun
from pytest_npipeline._interception.call import Call
from pytest_npipeline._support.comparing import missing_and_extra, same
from pytest_npipeline._sweep.writes import WriteDifference, work_of

_EMPTIES_TABLE = re.compile(r"\s*(?:delete\s+from|truncate(?:\s+table)?)\s+([^\s;]+)[\s;]*\Z", re.I)
_FILLS_TABLE = re.compile(r"\s*insert\s+into\s+([^\s(]+)", re.I)


def once_cure(outcome: PipelineOutcome, writes: WriteDifference) -> str:
    """Suggest `once=` if a later run repeated only the calls of items that one node had finished."""
    run = outcome.first
    calls = [each for each in run.calls if (each.name, each.details.lines) in writes.repeated]
    calls = [each for each in calls if each.took_effect]
    node_ids = {each.node_id for each in calls}
    if len(outcome.runs) == 1 or len(node_ids) != 1:
        return ""
    record = run.recording.nodes.get(node_id := node_ids.pop())
    if record is None or record.spec.once is not None or not accepts_once(run.graph, node_id):
        return ""
    events = [each for each in run.recording.timeline if each.node_id == node_id]
    finished = {work_of(e.item) for e in events if e.kind == "success" and e.attempt == 1}
    if not all(each.has_item and work_of(each.item) in finished for each in calls):
        return ""
    has_checkpoint = run.setup.checkpointing is not None
    # Only a node whose result is needed, such as a paid answer, is worth adding a checkpoint for.
    if record.spec.kind is NodeKind.SINK and not has_checkpoint:
        return ""
    return (
        f"Give {node_id!r} once={'' if has_checkpoint else ', and the job a checkpoint'}, so that "
        "it is not called again for an item that it has finished. A call whose reply is lost is "
        "still repeated."
    )


def newer_by_cure(outcome: PipelineOutcome) -> str:
    """Suggest `newer_by=` if a `SqlSink` took the usual rows, but ended on another one for a key."""
    if (baseline := outcome.baseline) is None:
        return ""
    for node_id, sink in _sql_sinks(baseline.first):
        if not sink.upsert_on or sink.newer_by is not None:
            continue
        usual, taken = _rows(baseline.done_by(node_id)), _rows(outcome.done_by(node_id))
        if any(missing_and_extra(usual, taken)):
            continue
        if not same(_last_by_key(usual, sink.upsert_on), _last_by_key(taken, sink.upsert_on)):
            return (
                f"An older row has replaced a newer one. Give the SqlSink of {node_id!r} "
                "newer_by=, with a column that holds the row's version or time."
            )
    return ""


def replace_cure(outcome: PipelineOutcome) -> str:
    """Suggest `replace=True` if a run emptied the table of a `SqlSink`, and then failed."""
    if outcome.baseline is None or outcome.first.error is None:
        return ""
    baseline, emptied = outcome.baseline.first, _tables(_EMPTIES_TABLE, outcome.first.calls)
    for node_id, sink in _sql_sinks(baseline):
        if not sink.replaces and emptied & _tables(_FILLS_TABLE, baseline.calls_within(node_id)):
            return (
                f"Do not empty the table yourself. Give the SqlSink of {node_id!r} replace=True, "
                "which keeps the old rows until the job has finished."
            )
    return ""


def _sql_sinks(run: PipelineRun) -> Iterator[tuple[str, Any]]:
    for node_id, record in run.recording.nodes.items():
        sink = record.spec.code and record.spec.code.instance
        if type(sink).__name__ == "SqlSink" and type(sink).__module__.startswith("npipeline."):
            yield node_id, sink


def _rows(items: Iterable[Any]) -> list[Any]:
    return [row for item in items for row in (item if isinstance(item, list) else [item])]


def _last_by_key(rows: Iterable[Any], columns: Sequence[str]) -> dict[str, Any]:
    def value(row: Any, column: str) -> object:
        return row.get(column) if isinstance(row, Mapping) else getattr(row, column, None)

    return {repr([value(row, column) for column in columns]): row for row in rows}


def _tables(statement: re.Pattern[str], calls: Iterable[Call]) -> set[str]:
    texts = (each.args[0] for each in calls if each.name == "sql.execute" and each.took_effect)
    return {re.sub(r'["`]', "", found[1]).lower() for found in map(statement.match, texts) if found}
