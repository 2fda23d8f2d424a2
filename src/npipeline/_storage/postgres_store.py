"""Keeps checkpoints in a PostgreSQL table, for machines with no lasting disk.

The lock on a checkpoint's name is an advisory lock. The connection that holds it also does the
saving, so a run that has lost the lock cannot save.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import sqlalchemy as sa

from npipeline._errors import CheckpointError
from npipeline._storage import stores
from npipeline._storage.database import Database, LockLostError, reason_of, take_turns_creating


class PostgresStore(stores.SqlStore):
    blocks = True

    def __init__(self, database: Database) -> None:
        self._database = database

    def __str__(self) -> str:
        return self._database.name

    @contextmanager
    def lock(self, name: str) -> Iterator[stores.Lease]:
        one_at_a_time = threading.Lock()  # sinks check the lock from their own threads

        @contextmanager
        def transaction() -> Iterator[stores.Execute]:
            with one_at_a_time, self._translating_errors(name), under_lock() as connection:
                yield _executor(connection)

        def check() -> None:
            with transaction() as execute:
                execute("SELECT 1", {})

        def create_table(table: str, columns: str) -> None:
            with one_at_a_time, self._translating_errors(name), under_lock() as connection:
                if not _has_table(connection, table):
                    take_turns_creating(connection)
                    connection.execute(sa.text(f"CREATE TABLE IF NOT EXISTS {table} ({columns})"))

        with ExitStack() as held:
            with self._translating_errors(name):
                under_lock = held.enter_context(self._database.locked(f"checkpoint {name}"))
                with under_lock() as connection:
                    # Asking first lets a role that may not create tables use one made for it.
                    if not _has_table(connection):
                        take_turns_creating(connection)
                        stores.create_table(_executor(connection), "BYTEA")
            try:
                yield stores.RowLease(self, name, transaction, check, create_table)
            finally:
                with one_at_a_time:
                    held.close()

    @contextmanager
    def _reading(self, table: str) -> Iterator[stores.Execute | None]:
        with (
            self._translating_errors(""),
            self._database.engine() as engine,
            engine.connect() as connection,
        ):
            yield _executor(connection) if _has_table(connection, table) else None

    @contextmanager
    def _translating_errors(self, name: str) -> Iterator[None]:
        try:
            yield
        except BlockingIOError:
            raise stores.in_use(self, name) from None
        except LockLostError as error:
            raise stores.lock_lost(self, name, str(error)) from None
        except sa.exc.SQLAlchemyError as error:
            raise CheckpointError(
                f"Cannot use the checkpoint store {self}: {reason_of(error)}. Check the URL, the "
                "server, and that the tables whose names begin with npipeline_ are npipeline's own, "
                "and may be created and written."
            ) from None


def _executor(connection: sa.Connection) -> stores.Execute:
    return lambda statement, values: connection.execute(sa.text(statement), values)


def _has_table(connection: sa.Connection, table: str = stores.TABLE) -> bool:
    return connection.scalar(sa.text(f"SELECT to_regclass('{table}')")) is not None
