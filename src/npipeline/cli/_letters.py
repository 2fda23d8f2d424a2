"""Builds the output of the `dead-letters` commands."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rich.table import Table

from npipeline import Fate, RecordedError, ReplayReport, SqlDeadLetterSink
from npipeline._text import counted, printable, without_secrets
from npipeline.cli._display import shortened, table
from npipeline.cli._target import MisuseError
from npipeline.extend.dead_letters import SOURCE_LETTERS, stored_letters

_COUNTS = ("dead letters", "replayed")


@dataclass(slots=True)
class ErrorSummary:
    """One node's dead letters with one type of error. `message` and `latest` describe the newest."""

    pipeline: str
    node_id: str
    origin_node_id: str
    error: str
    letters: int = 0
    replayed: int = 0
    latest: str = ""
    message: str = ""


@dataclass(slots=True)
class DeadLettersOfRun:
    run_id: str
    first_letter: str
    letters: int = 0
    replayed: int = 0


@dataclass(frozen=True, slots=True)
class LetterSummary:
    letters: int
    replayed: int
    groups: list[ErrorSummary]
    runs: list[DeadLettersOfRun]


def letters_in(place: str, table: str | None, schema: str | None) -> str | SqlDeadLetterSink:
    """Return the file or the database table that the command line names."""
    if table is not None:
        return SqlDeadLetterSink(place, table, schema=schema)
    if schema is not None or "://" in place or _is_sqlite(place):
        raise MisuseError("For dead letters in a database, name their table with --table.")
    return place


def _is_sqlite(path: str) -> bool:
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return file.read(16) == b"SQLite format 3\0"


def summarise(letters: str | SqlDeadLetterSink) -> LetterSummary:
    groups: dict[tuple[str, str, str, str], ErrorSummary] = {}
    runs: dict[str, DeadLettersOfRun] = {}
    for record in stored_letters(letters):
        letter, when = record.letter, record.letter.timestamp.isoformat(timespec="seconds")
        assert isinstance(letter.error, RecordedError)
        key = (
            record.pipeline,
            letter.decision_node_id,
            letter.origin_node_id,
            letter.error.type_name,
        )
        group = groups.setdefault(key, ErrorSummary(*key))
        group.latest, group.message = when, without_secrets(str(letter.error))
        for tally in (group, runs.setdefault(letter.run_id, DeadLettersOfRun(letter.run_id, when))):
            tally.letters += 1
            tally.replayed += record.replayed
    return LetterSummary(
        letters=sum(run.letters for run in runs.values()),
        replayed=sum(run.replayed for run in runs.values()),
        groups=sorted(groups.values(), key=lambda group: -group.letters),
        runs=list(runs.values()),
    )


def runs_table(runs: list[DeadLettersOfRun]) -> Table:
    result = table(["run", "first dead letter", *_COUNTS], _COUNTS)
    # Users copy this value into --run, so it must stay on one line.
    result.columns[0].no_wrap = True
    for run in runs:
        result.add_row(
            printable(run.run_id),
            run.first_letter.replace("T", " "),
            f"{run.letters:,}",
            f"{run.replayed:,}",
        )
    return result


def summary_table(groups: list[ErrorSummary]) -> Table:
    several = len({group.pipeline for group in groups}) > 1
    result = table(["node", "error", *_COUNTS, "latest message"], _COUNTS)
    for group in groups:
        node = f"{group.pipeline}: {group.node_id}" if several else group.node_id
        if group.origin_node_id != group.node_id:
            node += f" (from {group.origin_node_id})"
        counts = f"{group.letters:,}", f"{group.replayed:,}"
        result.add_row(printable(node), printable(group.error), *counts, shortened(group.message))
    return result


def replay_notes(report: ReplayReport) -> Iterator[str]:
    wording = {Fate.DEAD_LETTERED: "dead-lettered again"}
    fates = [f"{n:,} {wording.get(fate, fate)}" for fate, n in report.fates.items() if n]
    total = sum(report.fates.values())
    yield (
        f"{counted(total, 'dead letter')} to replay: {', '.join(fates)}."
        if total
        else "No dead letters to replay."
    )
    if report.already_replayed:
        yield f"Left out: {report.already_replayed:,} replayed before. --again repeats them."
    if report.not_selected:
        yield f"Left out: {report.not_selected:,} of other nodes, runs or pipelines."
    if report.from_sources:
        yield f"Left out: {report.from_sources:,} from sources. Those {SOURCE_LETTERS}"


def replay_as_json(report: ReplayReport) -> dict[str, Any]:
    left_out = ("already_replayed", "not_selected", "from_sources")
    fates = {str(fate): count for fate, count in report.fates.items()}
    return fates | {name: getattr(report, name) for name in left_out}
