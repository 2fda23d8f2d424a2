"""Keeps checkpoints in a SQLite file of their own.

The lock on a checkpoint's name is a file beside the store. Each transaction opens a new connection,
so a forked worker inherits none, and the next save notices a store that was removed or replaced.
"""

from __future__ import annotations

import hashlib
import os
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from npipeline._errors import CheckpointError, ConfigurationError
from npipeline._storage import stores
from npipeline._storage.files import LockFile, create_private

_APPLICATION_ID = int.from_bytes(b"npip")
_VERSION = 1
_HEADER_BYTES = 100
_BUSY_SECONDS = 60  # runs under other names hold the file only while they save


class SqliteStore(stores.SqlStore):
    blocks = True

    def __init__(self, path: str) -> None:
        if path in ("", ":memory:"):
            raise ConfigurationError(
                "A checkpoint must outlive its process, so its store needs a path, such as "
                "'nightly.db'. In a test, use with_checkpoint() or MemoryStore."
            )
        self._name = path
        self._path = os.path.realpath(os.path.expanduser(path))

    def __str__(self) -> str:
        return self._name

    @contextmanager
    def lock(self, name: str) -> Iterator[stores.Lease]:
        suffix = hashlib.sha256(name.encode()).hexdigest()[:16]
        lock_file = LockFile(f"{self._path}.{suffix}.lock")

        def check() -> None:
            if not lock_file.is_held():
                raise stores.lock_lost(self, name, "its lock file was removed")

        @contextmanager
        def transaction() -> Iterator[stores.Execute]:
            with self._connected() as connection, connection:
                connection.execute("BEGIN EXCLUSIVE")
                check()
                yield connection.execute

        def create_table(table: str, columns: str) -> None:
            columns = columns.replace("BYTEA", "BLOB")
            with transaction() as execute:
                execute(f"CREATE TABLE IF NOT EXISTS {table} ({columns})", {})

        with ExitStack() as held:
            self._check_file()
            try:
                os.makedirs(os.path.dirname(self._path), exist_ok=True)
                held.enter_context(lock_file.holding())
                create_private(self._path)
            except BlockingIOError:
                raise stores.in_use(self, name) from None
            except OSError as error:
                raise self._unusable(error.strerror) from error
            with self._connected() as connection:
                if not self._is_set_up(connection):
                    _set_up(connection)
            yield stores.RowLease(self, name, transaction, check, create_table)

    @contextmanager
    def _reading(self, table: str) -> Iterator[stores.Execute | None]:
        if not os.path.exists(self._path):
            raise CheckpointError(f"There is no checkpoint store {self}. Check the path.")
        self._check_file()
        with self._connected() as connection:
            # A store that is set up must have its checkpoints, and is damaged without them.
            has_table = self._is_set_up(connection) and (
                table == stores.TABLE
                or connection.execute(f"PRAGMA table_info({table})").fetchall()
            )
            yield connection.execute if has_table else None

    def _check_file(self) -> None:
        # SQLite would wait on a pipe, and take a file of one byte for an empty database.
        if os.path.exists(self._path) and (
            not os.path.isfile(self._path) or 0 < os.path.getsize(self._path) < _HEADER_BYTES
        ):
            raise self._not_a_store("it is no SQLite file")

    def _is_set_up(self, connection: sqlite3.Connection) -> bool:
        """Return True for a sound store and False for an empty database. Raise for any other."""
        application, version, objects = connection.execute(
            "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master) "
            "FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if not (application or version or objects):
            return False
        if application != _APPLICATION_ID:
            raise self._not_a_store("it is a SQLite database of something else")
        if version > _VERSION:
            raise stores.newer_format(f"The checkpoint store {self}", version, _VERSION)
        # A damaged index could hide a job, which would then quietly start over.
        if connection.execute("PRAGMA integrity_check(1)").fetchone() != ("ok",):
            raise self._damaged()
        return True

    @contextmanager
    def _connected(self) -> Iterator[sqlite3.Connection]:
        # Even a reader must be able to write, to roll back a save that was killed.
        uri = f"{Path(self._path).as_uri()}?mode=rw"
        try:
            with closing(
                sqlite3.connect(uri, timeout=_BUSY_SECONDS, isolation_level=None, uri=True)
            ) as connection:
                connection.execute("PRAGMA synchronous = EXTRA")
                yield connection
        except UnicodeDecodeError:  # SQLite's message quotes a damaged schema
            raise self._damaged() from None
        except (sqlite3.Error, OverflowError) as error:
            code = getattr(error, "sqlite_errorname", "")
            if code == "SQLITE_NOTADB":
                raise self._not_a_store("it is no SQLite file") from error
            if code.startswith("SQLITE_CORRUPT") or code == "SQLITE_ERROR":
                raise self._damaged() from error
            if code == "SQLITE_BUSY":
                raise CheckpointError(
                    f"Another process has kept the checkpoint store {self} locked for "
                    f"{_BUSY_SECONDS} seconds, perhaps a run that was paused while it saved. End "
                    "that process, and run the job again."
                ) from error
            if code == "SQLITE_TOOBIG" or isinstance(error, OverflowError):
                raise CheckpointError(
                    f"A checkpoint is over the 1 GB that {self} can take. Keep less state, with "
                    "shorter windows, within= on joins or a lower max_state_items."
                ) from error
            raise self._unusable(str(error)) from error

    def _not_a_store(self, reason: str) -> CheckpointError:
        return CheckpointError(
            f"{self} is not a checkpoint store, or is damaged: {reason}. It was left as it is. "
            "Give the checkpoints a file of their own, or put back a copy of the store."
        )

    def _damaged(self) -> CheckpointError:
        return CheckpointError(
            f"The checkpoint store {self} is damaged. Put back a copy of it, or remove it to start "
            "all its jobs from the beginning."
        )

    def _unusable(self, reason: str | None) -> CheckpointError:
        return CheckpointError(
            f"Cannot use the checkpoint store {self}: {reason}. Check the path, its permissions and "
            "the free space, and run the job again."
        )


def _set_up(connection: sqlite3.Connection) -> None:
    """Make an empty database a store. Two runs with different names may do this at once."""
    connection.execute("PRAGMA auto_vacuum = FULL")  # This lets the file shrink with the state.
    with connection:
        connection.execute("BEGIN EXCLUSIVE")
        stores.create_table(connection.execute, "BLOB")
        connection.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
        connection.execute(f"PRAGMA user_version = {_VERSION}")
