"""Watches asyncpg's connections. Its pools and transactions work through those."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from typing import Any

import asyncpg  # type: ignore[import-untyped]

from pytest_npipeline._interception.adapters import sql
from pytest_npipeline._interception.adapters.patching import Method, Patch
from pytest_npipeline._interception.adapters.sql_commands import Command
from pytest_npipeline.adapters import CallPhase

_BROKEN = (asyncpg.PostgresConnectionError, asyncpg.AdminShutdownError, ConnectionError)
_QUERIES = ("executemany", "fetch", "fetchmany", "fetchrow", "fetchval")
_COPIES = ("copy_from_table", "copy_from_query", "copy_to_table", "copy_records_to_table")


class _AsyncpgConnection(sql.WatchedConnection):
    is_async = is_postgres = rollback_ends_savepoint = True

    def is_closed(self) -> bool:
        return bool(self.connection.is_closed())

    def in_transaction(self) -> bool:
        return not self.is_closed() and self.connection.is_in_transaction()

    def autocommits(self) -> bool:
        return True

    def execute(self, text: str) -> Any:
        return self.connection.execute(text)

    async def cut(self) -> None:
        self.connection._transport.abort()
        await asyncio.sleep(0)  # This makes the connection notice that it was cut.

    def errors(self, phase: CallPhase) -> sql.Errors:
        return [asyncpg.ConnectionDoesNotExistError]

    def rare_errors(self, command: Command, phase: CallPhase) -> sql.Errors:
        if phase == "after":
            return [ConnectionResetError]
        refusals = [asyncpg.UniqueViolationError, asyncpg.DataError] if command.writes else []
        return [asyncpg.SerializationError, asyncpg.DeadlockDetectedError, *refusals]

    def make_error(self, error_type: type[BaseException], command: Command) -> BaseException | None:
        is_cut = error_type is asyncpg.ConnectionDoesNotExistError
        return error_type("connection was closed in the middle of operation") if is_cut else None

    def breaks(self, error: BaseException) -> bool:
        return isinstance(error, _BROKEN)

    async def abandon(self) -> None:
        await super().abandon()
        if self.fixture is None:
            self.connection._top_xact = None


def _executes(connection: Any, *args: Any, **kwargs: Any) -> tuple[Any, Command]:
    query = args[0] if args else next(iter(kwargs.values()), "")
    return connection, Command.of(str(query), args[1:])


def _copies(connection: Any, *args: Any, **kwargs: Any) -> tuple[Any, Command]:
    command = _executes(connection, *args, **kwargs)[1]
    return connection, Command("statement", f"COPY {command.text}", command.parameters)


def _executes_prepared(statement: Any, *args: Any, **_: Any) -> tuple[Any, Command]:
    return statement._connection, Command.of(statement._query, args)


def _note_lending(real: Method) -> Method:
    """Let a fault really cut a connection that a pool lends to the job.

    A pool replaces a connection that was cut, so the test can go on using the pool.
    """

    def initialise(self: Any, holder: Any, connection: Any) -> None:
        real(self, holder, connection)
        if sql.is_the_jobs():
            _AsyncpgConnection.of(connection).is_the_jobs_own = True

    return initialise


def patches() -> Iterator[Patch]:
    for name in ("execute", *_QUERIES):
        yield asyncpg.Connection, name, sql.watch(_AsyncpgConnection, _executes)
    for name in _COPIES:
        yield asyncpg.Connection, name, sql.watch(_AsyncpgConnection, _copies)
    prepared = asyncpg.prepared_stmt.PreparedStatement
    for name in _QUERIES:
        yield prepared, name, sql.watch(_AsyncpgConnection, _executes_prepared)
    yield asyncpg.Connection, "__init__", sql.note_opening(_AsyncpgConnection)
    yield asyncpg.pool.PoolConnectionProxy, "__init__", _note_lending
    yield asyncpg.Connection, "reset", sql.leave_unwatched
    yield asyncpg.Pool, "_get_new_connection", sql.leave_unwatched
    yield sql.tracking_connections(_AsyncpgConnection)


def is_transient(error: BaseException) -> bool:
    passing = (asyncpg.TransactionRollbackError, asyncpg.InsufficientResourcesError)
    # Leaving a transaction's block on a broken connection raises this in place of the real error.
    if isinstance(error, asyncpg.InterfaceError):
        return isinstance(error.__context__, _BROKEN)
    return isinstance(error, (*_BROKEN, *passing, asyncpg.CannotConnectNowError))
