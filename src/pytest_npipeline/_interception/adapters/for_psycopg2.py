"""Watches psycopg2's base cursor and connection, which its subclasses and helpers also use."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import psycopg2  # type: ignore[import-untyped]
import psycopg2.sql  # type: ignore[import-untyped]
from psycopg2 import errors, extensions

from pytest_npipeline._interception.adapters import sql
from pytest_npipeline._interception.adapters.patching import Method, Patch
from pytest_npipeline._interception.adapters.sql_commands import Command
from pytest_npipeline.adapters import CallPhase

_STATES = {
    errors.AdminShutdown: "57P01",
    errors.SerializationFailure: "40001",
    errors.DeadlockDetected: "40P01",
    errors.UniqueViolation: "23505",
    psycopg2.IntegrityError: "23505",
    psycopg2.DataError: "22000",
}
_OPEN = (extensions.TRANSACTION_STATUS_INTRANS, extensions.TRANSACTION_STATUS_INERROR)


class _Psycopg2Connection(sql.WatchedConnection):
    is_postgres = True

    def is_closed(self) -> bool:
        return bool(self.connection.closed)

    def in_transaction(self) -> bool:
        return self.connection.info.transaction_status in _OPEN

    def autocommits(self) -> bool:
        return bool(self.connection.autocommit)

    def execute(self, text: str) -> Any:
        # We avoid the connection's `cursor_factory`, whose rows may not be tuples.
        return sql.first_row(extensions.cursor(self.connection), text)

    def roll_back(self) -> None:
        # psycopg2 keeps its own record of a transaction that it began, and knows of no other.
        self.connection.rollback()
        if self.in_transaction():
            self.execute("ROLLBACK")

    def cut(self) -> None:
        sql.shut_down(self.connection.fileno())
        with suppress(psycopg2.Error):
            self.execute("SELECT 1")  # This makes the driver notice the cut.

    def errors(self, phase: CallPhase) -> sql.Errors:
        return [psycopg2.OperationalError]

    def rare_errors(self, command: Command, phase: CallPhase) -> sql.Errors:
        return sql.rare_psycopg_errors(psycopg2, command, phase)

    def make_error(self, error_type: type[BaseException], command: Command) -> BaseException | None:
        if error_type is psycopg2.OperationalError:
            return error_type(sql.POSTGRES_CUT)  # type: ignore[no-any-return]
        if error_type not in _STATES:
            return None
        error = error_type("injected fault")
        error.__setstate__({"pgcode": _STATES[error_type], "pgerror": "injected fault"})
        return error

    def breaks(self, error: BaseException) -> bool:
        if type(error) is psycopg2.OperationalError:
            return True
        lost = (errors.AdminShutdown, errors.ConnectionFailure, psycopg2.InterfaceError, OSError)
        return isinstance(error, lost)


def _executes(cursor: Any, query: Any = None, vars: Any = None, **named: Any) -> Any:
    if isinstance(query, psycopg2.sql.Composable):
        query = query.as_string(cursor)
    if cursor.closed or cursor.connection.async_ or not isinstance(query, str | bytes):
        return None
    return cursor.connection, Command.of(query, named.get("vars_list", vars))


def _copies(cursor: Any, file: Any = None, table: Any = "", *_: Any, **__: Any) -> Any:
    return _executes(cursor, f"COPY {table}")


def _copies_as_written(cursor: Any, sql: Any = None, *_: Any, **__: Any) -> Any:
    return _executes(cursor, sql)


def _calls(cursor: Any, name: Any = "", parameters: Any = None) -> Any:
    return _executes(cursor, f"SELECT * FROM {name}(...)", parameters)


def _note_opening(real: Method) -> Method:
    def connect(*args: Any, **kwargs: Any) -> Any:
        connection = real(*args, **kwargs)
        if sql.is_the_jobs():
            _Psycopg2Connection.of(connection).is_the_jobs_own = True
        return connection

    return connect


def patches() -> Iterator[Patch]:
    yield psycopg2, "_connect", _note_opening  # connect() calls it, under whatever name it has
    for name, describe in {
        "execute": _executes,
        "executemany": _executes,
        "callproc": _calls,
        "copy_from": _copies,
        "copy_to": _copies,
        "copy_expert": _copies_as_written,
    }.items():
        yield extensions.cursor, name, sql.watch(_Psycopg2Connection, describe)  # type: ignore[arg-type]
    # The connection's __exit__ looks these two up by name.
    yield extensions.connection, "commit", sql.watch(_Psycopg2Connection, sql.commits)
    yield extensions.connection, "rollback", sql.watch(_Psycopg2Connection, sql.rolls_back)
    yield sql.tracking_connections(_Psycopg2Connection)


def is_transient(error: BaseException) -> bool:
    is_closed = isinstance(error, psycopg2.InterfaceError) and "already closed" in str(error)
    return is_closed or isinstance(error, psycopg2.OperationalError)
