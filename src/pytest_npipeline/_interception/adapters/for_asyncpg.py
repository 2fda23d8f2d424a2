"""Watches asyncpg's connections, through which its pools and transactions work too."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import asyncpg  # type: ignore[import-untyped]

from pytest_npipeline._interception.adapters.patching import Method, Patch
from pytest_npipeline._interception.adapters.sql import FAILING_SQL, Statement, is_housekeeping
from pytest_npipeline._patching import outside_the_run
from pytest_npipeline.adapters import CallPhase, intercept_async

_BROKEN = (asyncpg.PostgresConnectionError, asyncpg.AdminShutdownError, ConnectionError)
_QUERIES = ("executemany", "fetch", "fetchmany", "fetchrow", "fetchval")
_COPIES = ("copy_from_table", "copy_from_query", "copy_to_table", "copy_records_to_table")


class _Statement(Statement):
    def __init__(self, connection: Any, text: str, parameters: object) -> None:
        super().__init__(text, parameters)
        self._connection = connection

    def errors(self, phase: CallPhase) -> Sequence[type[Exception]]:
        return [asyncpg.ConnectionDoesNotExistError]

    def rare_errors(self, phase: CallPhase) -> Sequence[type[Exception]]:
        if phase == "after":
            return [ConnectionResetError]
        refusals = [asyncpg.UniqueViolationError, asyncpg.DataError] if self.writes else []
        return [asyncpg.SerializationError, asyncpg.DeadlockDetectedError, *refusals]

    def make_error(self, error_type: type[BaseException], phase: CallPhase) -> BaseException | None:
        if error_type is asyncpg.ConnectionDoesNotExistError:
            cut: BaseException = error_type("connection was closed in the middle of operation")
            return cut
        return None

    async def disrupt(self, error: BaseException, phase: CallPhase, reply: Any) -> None:
        connection = self._connection
        if not isinstance(error, Exception):
            return
        if isinstance(error, _BROKEN):
            # Rolled back first, so that its locks are free at once and not when the server notices.
            await self._end_transaction("ROLLBACK")
            connection._transport.abort()
            await asyncio.sleep(0)  # in which the connection hears of it
        else:
            await self._end_transaction("ROLLBACK" if self.method == "commit" else FAILING_SQL)

    async def abandon(self) -> None:
        await self._end_transaction("ROLLBACK")
        self._connection._top_xact = None

    async def _end_transaction(self, text: str) -> None:
        connection = self._connection
        if not connection.is_closed() and connection.is_in_transaction():
            with outside_the_run(), suppress(asyncpg.PostgresError, asyncpg.InterfaceError):
                await connection.execute(text)


def _watch(real: Method) -> Method:
    async def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(self, asyncpg.Connection):
            connection, text, parameters = self._connection, self._query, args
        else:
            subject = args[0] if args else next(iter(kwargs.values()), "")
            text = f"COPY {subject}" if real.__name__ in _COPIES else str(subject)
            connection, parameters = self, args[1:]
        if connection.is_closed() or is_housekeeping(text):
            return await real(self, *args, **kwargs)
        statement = _Statement(connection, text, parameters)
        return await intercept_async(statement, lambda: real(self, *args, **kwargs))

    return call


def _leave_unwatched(real: Method) -> Method:
    async def call(*args: Any, **kwargs: Any) -> Any:
        with outside_the_run():
            return await real(*args, **kwargs)

    return call


def patches() -> Iterator[Patch]:
    for name in ("execute", *_QUERIES, *_COPIES):
        yield asyncpg.Connection, name, _watch
    for name in _QUERIES:
        yield asyncpg.prepared_stmt.PreparedStatement, name, _watch
    yield asyncpg.Connection, "reset", _leave_unwatched
    yield asyncpg.Pool, "_get_new_connection", _leave_unwatched


def is_transient(error: BaseException) -> bool:
    passing = (asyncpg.TransactionRollbackError, asyncpg.InsufficientResourcesError)
    # Leaving a transaction's block on a broken connection raises this in place of the real error.
    if isinstance(error, asyncpg.InterfaceError):
        return isinstance(error.__context__, _BROKEN)
    return isinstance(error, (*_BROKEN, *passing, asyncpg.CannotConnectNowError))
