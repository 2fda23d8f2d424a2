"""Defines the protocol of a checkpoint store, the store in memory, and what the SQL stores share.

A store keeps one record of bytes for each name, and knows nothing of what is in it. One run at a
time may write a name's record.
"""

from __future__ import annotations

import threading
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol, TypeAlias, runtime_checkable

from npipeline._errors import CheckpointError
from npipeline._storage import history
from npipeline._storage.history import HistoryTable, RunSummary
from npipeline._storage.results import MemoryResults, ResultTable, SavedResult, SqlResults


class Lease(Protocol):
    """The right to write one name's record. Any thread may use it, but only one at a time.

    If its lock can be lost, also give it a `check()` that raises `CheckpointError` from then on.
    A run calls that, from any thread, before it changes anything outside the store.
    """

    data: bytes | None
    """The record as it was when the lock was taken, if there was one."""

    def save(self, data: bytes) -> None:
        """Replace the record, whole or not at all, and return once that is durable.

        Raises `CheckpointError` if it fails. Once the lock is lost, it always does.
        """

    def delete(self) -> None:
        """Remove the record. This is as durable as `save`, and fails in the same way."""


@runtime_checkable
class Store(Protocol):
    """Keeps checkpoints. Pass one as `checkpoint=`. Its `str()` names it in messages."""

    blocks: bool
    """Whether it does I/O, so that a run must call it from a thread."""

    def lock(self, name: str) -> AbstractContextManager[Lease]:
        """Hold `name` until the block or the process ends. Taking it changes no record.

        Raises `CheckpointError` if it is in use, or the store cannot be read.
        """

    def records(self) -> Mapping[str, bytes]:
        """Return every record, by name. This takes no lock, and creates nothing."""


class BuiltInStore:
    """The base of npipeline's own stores. Their leases also keep the results of `once=`."""

    def runs(self) -> list[RunSummary]:
        """Return the history of runs, which the store in memory does not keep. This takes no lock."""
        return []


def results_of(lease: Lease) -> ResultTable:
    if isinstance(lease, _MemoryLease | RowLease):
        return lease.results
    raise CheckpointError(
        f"once= needs a table of results, which a {type(lease).__name__} does not have. Keep the "
        "checkpoint in a SQLite file or in PostgreSQL."
    )


class MemoryStore(BuiltInStore):
    """A `Store` for tests. It keeps the same bytes as a real store, for the life of the object."""

    blocks = False

    def __init__(self) -> None:
        self._records: dict[str, bytes] = {}
        self._results: dict[str, dict[bytes, SavedResult]] = {}
        self._locks: dict[str, threading.Lock] = {}

    def __str__(self) -> str:
        return "the store in memory"

    def __deepcopy__(self, memo: object) -> MemoryStore:
        return self

    @contextmanager
    def lock(self, name: str) -> Iterator[Lease]:
        """Hold `name` until the block ends. Raises `CheckpointError` if it is in use."""
        lock = self._locks.setdefault(name, threading.Lock())
        if not lock.acquire(blocking=False):
            raise in_use(self, name)
        lease = _MemoryLease(self, name, self._records)
        try:
            yield lease
        finally:
            lease.is_held = False
            lock.release()

    def records(self) -> Mapping[str, bytes]:
        """Return every record, by name."""
        return dict(self._records)


class _MemoryLease:
    def __init__(self, store: MemoryStore, name: str, records: dict[str, bytes]) -> None:
        self._store, self._name, self._records = store, name, records
        self.data = records.get(name)
        self.is_held = True
        self.results = MemoryResults(store._results.setdefault(name, {}), self.check)

    def save(self, data: bytes) -> None:
        self._writable()[self._name] = data

    def delete(self) -> None:
        self._writable().pop(self._name, None)

    def check(self) -> None:
        if not self.is_held:
            raise lock_lost(self._store, self._name, "it was released")

    def _writable(self) -> dict[str, bytes]:
        self.check()
        return self._records


Execute: TypeAlias = Callable[[str, dict[str, Any]], Any]
"""A function that runs a statement with named parameters, and returns its cursor."""

TABLE = "npipeline_checkpoints"


def create_table(execute: Execute, bytes_type: str) -> None:
    columns = f"name TEXT PRIMARY KEY, revision TEXT NOT NULL, data {bytes_type} NOT NULL"
    execute(f"CREATE TABLE IF NOT EXISTS {TABLE} ({columns})", {})


class SqlStore(BuiltInStore, ABC):
    """The base of the SQL stores, which reads their tables without a lock."""

    def records(self) -> Mapping[str, bytes]:
        with self._reading(TABLE) as execute:
            query = f"SELECT name, data FROM {TABLE} ORDER BY name"
            rows = [] if execute is None else execute(query, {}).fetchall()
        return {name: _as_bytes(data) for name, data in rows}

    def runs(self) -> list[RunSummary]:
        with self._reading(history.TABLE) as execute:
            return [] if execute is None else history.read_runs(execute)

    @abstractmethod
    def _reading(self, table: str) -> AbstractContextManager[Execute | None]:
        """Give a function that runs queries, or None if the store does not have `table` yet."""


def _as_bytes(data: Any) -> bytes:
    # In SQLite, an edit can leave any type in any column. The record's checksum then refuses it.
    return bytes(data) if isinstance(data, bytes | memoryview) else str(data).encode()


class RowLease:
    """A lease on a row of the table. `transaction()` and `check()` must fail once the lock is lost.

    Each write also names the revision that it replaces. So even if the lock lets a second run in, one
    of the two runs is stopped before it overwrites the other's checkpoint.
    """

    def __init__(
        self,
        store: Store,
        name: str,
        transaction: Callable[[], AbstractContextManager[Execute]],
        check: Callable[[], None],
        create_table: Callable[[str, str], None],
    ) -> None:
        self.check = check
        self.results = SqlResults(name, transaction, create_table)
        self.history = HistoryTable(name, transaction, create_table)
        self._store, self._name, self._transaction = store, name, transaction
        with transaction() as execute:
            query = f"SELECT revision, data FROM {TABLE} WHERE name = :name"
            row = execute(query, {"name": name}).fetchone()
        self._revision = None if row is None else row[0]
        self.data = None if row is None else _as_bytes(row[1])

    def save(self, data: bytes) -> None:
        self._write(
            f"INSERT INTO {TABLE} VALUES (:name, :new, :data) ON CONFLICT DO NOTHING"
            if self._revision is None
            else f"UPDATE {TABLE} SET revision = :new, data = :data {self._OURS}",
            uuid.uuid4().hex,
            data,
        )

    def delete(self) -> None:
        if self._revision is not None:
            self._write(f"DELETE FROM {TABLE} {self._OURS}", None, None)

    _OURS = "WHERE name = :name AND revision = :old"

    def _write(self, statement: str, revision: str | None, data: bytes | None) -> None:
        values = {"name": self._name, "old": self._revision, "new": revision, "data": data}
        with self._transaction() as execute:
            if execute(statement, values).rowcount != 1:
                raise lock_lost(
                    self._store, self._name, "something else has changed the checkpoint"
                )
        self._revision = revision


def in_use(store: Store, name: str) -> CheckpointError:
    return CheckpointError(
        f"The checkpoint {name!r} in {store} is in use: another run holds its lock. Wait for that "
        "run to end, or give this one another name with Checkpoint(name=...)."
    )


def lock_lost(store: Store, name: str, reason: str) -> CheckpointError:
    return CheckpointError(
        f"This run has lost its lock on the checkpoint {name!r} in {store}: {reason}. It saves and "
        "publishes nothing more. Unless another run has taken the job over, run it again, and it "
        "goes on from its last checkpoint."
    )


def newer_format(place: str, version: object, known: int) -> CheckpointError:
    return CheckpointError(
        f"{place} has a newer format (version {version}) than this npipeline reads (version "
        f"{known}). Upgrade npipeline."
    )
