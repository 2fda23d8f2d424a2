"""Keeps the last runs of each checkpoint name, in a table beside the checkpoints.

A run adds its row when it begins, and completes it when it ends. Both happen under the name's lock, so a
row that the next run finds still "running" belongs to a run that was killed.
"""

from __future__ import annotations

import heapq
import itertools
import json
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from npipeline._storage.stores import Execute

TABLE = "npipeline_runs"
COLUMNS = (
    "name TEXT NOT NULL, number BIGINT NOT NULL, job TEXT, started_at TEXT NOT NULL, "
    "ended_at TEXT, status TEXT NOT NULL, error TEXT, nodes TEXT, PRIMARY KEY (name, number)"
)
RUNS_KEPT = 100


@dataclass(frozen=True, slots=True)
class RunSummary:
    """One run in a store's history."""

    name: str
    job: str | None
    """The name that `job=` gave the run's job."""
    started_at: datetime
    ended_at: datetime | None
    status: str
    """One of "succeeded", "stopped", "cancelled" and "failed" or, with no end, "running" and "killed"."""
    error: dict[str, Any] | None
    """The error's `type`, `message` and `node_id`."""
    nodes: dict[str, dict[str, Any]]
    """The fields of each node's `NodeReport`. It is empty if the run has no end."""


class HistoryTable:
    """Writes one run's row. Its methods block, and raise `CheckpointError` if the store fails."""

    def __init__(
        self,
        name: str,
        transaction: Callable[[], AbstractContextManager[Execute]],
        create_table: Callable[[str, str], None],
    ) -> None:
        self._transaction, self._create_table = transaction, create_table
        self._row: dict[str, Any] = {"name": name}

    def begin(self, job: str | None, started_at: datetime) -> None:
        self._create_table(TABLE, COLUMNS)
        with self._transaction() as execute:
            row = self._row
            query = f"SELECT coalesce(max(number), 0) + 1 FROM {TABLE} WHERE name = :name"
            row["number"] = execute(query, row).fetchone()[0]
            execute(
                f"UPDATE {TABLE} SET status = 'killed' WHERE name = :name AND status = 'running'",
                row,
            )
            execute(
                f"DELETE FROM {TABLE} WHERE name = :name AND number <= :oldest",
                row | {"oldest": row["number"] - RUNS_KEPT},
            )
            execute(
                f"INSERT INTO {TABLE} (name, number, job, started_at, status) "
                "VALUES (:name, :number, :job, :started_at, 'running')",
                row | {"job": job, "started_at": started_at.isoformat()},
            )

    def end(self, ended_at: datetime, status: str, error: object, nodes: object) -> None:
        values = {"ended_at": ended_at.isoformat(), "status": status}
        values |= {"error": json.dumps(error), "nodes": json.dumps(nodes)}
        with self._transaction() as execute:
            execute(
                f"UPDATE {TABLE} SET ended_at = :ended_at, status = :status, error = :error, "
                "nodes = :nodes WHERE name = :name AND number = :number",
                self._row | values,
            )


def read_runs(execute: Execute) -> list[RunSummary]:
    """Return every run, oldest first. The runs of one name keep their order if a clock went back."""
    columns = "name, job, started_at, ended_at, status, error, nodes"
    rows = execute(f"SELECT {columns} FROM {TABLE} ORDER BY name, number", {}).fetchall()
    runs = [
        RunSummary(
            name=name,
            job=job,
            started_at=datetime.fromisoformat(started_at),
            ended_at=ended_at and datetime.fromisoformat(ended_at),
            status=status,
            error=json.loads(error or "null"),
            nodes=json.loads(nodes or "{}"),
        )
        for name, job, started_at, ended_at, status, error, nodes in rows
    ]
    by_name = [list(group) for _, group in itertools.groupby(runs, lambda run: run.name)]
    return list(heapq.merge(*by_name, key=lambda run: run.started_at.timestamp()))
