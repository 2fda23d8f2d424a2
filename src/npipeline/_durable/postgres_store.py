"""Checkpoints in a PostgreSQL table, for machines with no lasting disk.

A name's lock is an advisory lock of the one connection that also saves, so a run that has lost the
lock has nothing to save through.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

import sqlalchemy as sa

from npipeline._durable import stores
from npipeline._durable.database import Database, reason_of, take_turns_creating
from npipeline._errors import CheckpointError


class PostgresStore:
    blocks = True

    def __init__(self, database: Database) -> None:
        self._database = database

    def __str__(self) -> str:
        return self._database.name

    @contextmanager
    def lock(self, name: str) -> Iterator[stores.Lease]:
        @contextmanager
        def transaction() -> Iterator[stores.Execute]:
            try:
                with connection.begin():
                    yield _executor(connection)
            except sa.exc.SQLAlchemyError as error:
                if connection.invalidated or connection.closed:
                    reason = f"its connection was lost ({reason_of(error)})"
                    raise stores.lock_lost(self, name, reason) from None
                raise self._unusable(error) from None

        with ExitStack() as held:
            try:
                connection = held.enter_context(self._database.locked(f"checkpoint {name}"))
            except BlockingIOError:
                raise stores.in_use(self, name) from None
            except sa.exc.SQLAlchemyError as error:
                raise self._unusable(error) from None
            with transaction() as execute:
                # Asking first lets a role that may not create tables use one made for it.
                if not _has_table(execute):
                    take_turns_creating(connection)
                    stores.create_table(execute, "BYTEA")
            yield stores.RowLease(self, name, transaction)

    def records(self) -> Mapping[str, bytes]:
        try:
            with self._database.engine() as engine, engine.connect() as connection:
                execute = _executor(connection)
                return stores.read_table(execute) if _has_table(execute) else {}
        except sa.exc.SQLAlchemyError as error:
            raise self._unusable(error) from None

    def _unusable(self, error: Exception) -> CheckpointError:
        return CheckpointError(
            f"Cannot use the checkpoint store {self}: {reason_of(error)}. Check the URL, the "
            f"server, and that the table {stores.TABLE} is npipeline's and may be written. Then "
            "run the job again."
        )


def _executor(connection: sa.Connection) -> stores.Execute:
    return lambda statement, values: connection.execute(sa.text(statement), values)


def _has_table(execute: stores.Execute) -> bool:
    return execute("SELECT to_regclass(:name)", {"name": stores.TABLE}).scalar() is not None
