"""Keeps the results of calls that have `once=`, in a table of their own beside the checkpoints.

A result is bytes, which are found by a digest. Results belong to a checkpoint's name, and only the run
that holds the lock on that name can reach them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, TypeVar

T = TypeVar("T")

TABLE = "npipeline_results"
_ROWS_PER_STATEMENT = 100  # an older SQLite takes only 999 parameters


class SavedResult(NamedTuple):
    """One row of the table. Times are in seconds since 1970."""

    digest: bytes
    """The SHA-256 of the checkpoint's name, the node's id, the key and, except in a sink, the item."""
    node: str
    saved_at: float
    expires_at: float
    """When the result is deleted if its node has left the pipeline, or no longer has `once=`."""
    data: bytes


class ResultTable(Protocol):
    """The results of one name. Both methods raise `CheckpointError` once its lock is lost."""

    def save_and_find(
        self, new: Sequence[SavedResult], digests: Sequence[bytes]
    ) -> dict[bytes, SavedResult]:
        """Save `new` durably, in one commit, and return the results that have these digests."""

    def delete_old(self, now: float, lifetimes: Mapping[str, float]) -> None:
        """Delete the results that have expired. `lifetimes` has each node's `once_for=`."""


class MemoryResults:
    def __init__(self, rows: dict[bytes, SavedResult], check: Callable[[], None]) -> None:
        self._rows, self._check = rows, check

    def save_and_find(
        self, new: Sequence[SavedResult], digests: Sequence[bytes]
    ) -> dict[bytes, SavedResult]:
        self._check()
        self._rows.update((row.digest, row) for row in new)
        return {digest: self._rows[digest] for digest in digests if digest in self._rows}

    def delete_old(self, now: float, lifetimes: Mapping[str, float]) -> None:
        self._check()
        for row in list(self._rows.values()):
            is_known = row.node in lifetimes
            if (row.saved_at + lifetimes[row.node] if is_known else row.expires_at) <= now:
                del self._rows[row.digest]


class SqlResults:
    """Results in SQLite or PostgreSQL. The table is made on first use, so few stores have one."""

    def __init__(
        self,
        name: str,
        transaction: Callable[[], AbstractContextManager[Callable[[str, dict[str, Any]], Any]]],
        create_table: Callable[[str, str], None],
    ) -> None:
        """`create_table(table, columns)` makes a missing table. Columns have PostgreSQL's types."""
        self._name, self._transaction, self._create_table = name, transaction, create_table
        self._has_table = False

    def save_and_find(
        self, new: Sequence[SavedResult], digests: Sequence[bytes]
    ) -> dict[bytes, SavedResult]:
        self._require_table()
        columns, found = ", ".join(SavedResult._fields), {}
        with self._transaction() as execute:
            for rows in _parts(new):
                values: dict[str, Any] = {"name": self._name}
                tuples = ", ".join(f"(:name, {_bind(row, values)})" for row in rows)
                execute(
                    f"INSERT INTO {TABLE} (name, {columns}) VALUES {tuples} ON CONFLICT (digest) "
                    "DO UPDATE SET saved_at = excluded.saved_at, "
                    "expires_at = excluded.expires_at, data = excluded.data",
                    values,
                )
            for part in _parts(digests):
                values = {}
                query = f"SELECT {columns} FROM {TABLE} WHERE digest IN ({_bind(part, values)})"
                for digest, *rest in execute(query, values).fetchall():
                    found[bytes(digest)] = SavedResult(bytes(digest), *rest)
        return found

    def delete_old(self, now: float, lifetimes: Mapping[str, float]) -> None:
        self._require_table()
        values: dict[str, Any] = {"name": self._name, "now": now}
        cases = " ".join(
            f"WHEN {_bind([node], values)} THEN saved_at <= {_bind([now - seconds], values)}"
            for node, seconds in lifetimes.items()
        )
        is_old = f"CASE node {cases} ELSE expires_at <= :now END"
        with self._transaction() as execute:
            execute(f"DELETE FROM {TABLE} WHERE name = :name AND {is_old}", values)

    def _require_table(self) -> None:
        if not self._has_table:
            self._create_table(
                TABLE,
                "digest BYTEA PRIMARY KEY, name TEXT NOT NULL, node TEXT NOT NULL, "
                "saved_at DOUBLE PRECISION NOT NULL, expires_at DOUBLE PRECISION NOT NULL, "
                "data BYTEA NOT NULL",
            )
            self._has_table = True


def _parts(values: Sequence[T]) -> Iterator[Sequence[T]]:
    for start in range(0, len(values), _ROWS_PER_STATEMENT):
        yield values[start : start + _ROWS_PER_STATEMENT]


def _bind(more: Sequence[object], values: dict[str, Any]) -> str:
    """Add `more` to a statement's `values`, and return their placeholders."""
    names = [f"v{len(values) + offset}" for offset in range(len(more))]
    values.update(zip(names, more, strict=True))
    return ", ".join(f":{name}" for name in names)
