"""Watches PyMySQL, for MySQL and MariaDB."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from pymysql import connections, cursors, err  # type: ignore[import-untyped]
from pymysql.constants import SERVER_STATUS  # type: ignore[import-untyped]

from pytest_npipeline._interception.adapters import sql
from pytest_npipeline._interception.adapters.patching import Patch
from pytest_npipeline._interception.adapters.sql_commands import Command
from pytest_npipeline.adapters import CallPhase

# The server is shutting down, killed the session, is out of reach, went away or found it idle.
_LOST = (1053, 1927, 2002, 2003, 2006, 2013, 4031)
_TOO_MANY_CONNECTIONS, _LOCK_TIMEOUT, _DEADLOCK = 1040, 1205, 1213


class _PyMySqlConnection(sql.WatchedConnection):
    def is_closed(self) -> bool:
        return not self.connection.open

    def in_transaction(self) -> bool:
        # The driver updates this after a write or a BEGIN, and not after a read.
        status = getattr(self.connection, "server_status", None) or 0
        return bool(status & SERVER_STATUS.SERVER_STATUS_IN_TRANS)

    def autocommits(self) -> bool:
        return bool(self.connection.get_autocommit())

    def cut(self) -> None:
        self.connection._force_close()

    def errors(self, phase: CallPhase) -> sql.Errors:
        return [err.OperationalError]

    def rare_errors(self, command: Command, phase: CallPhase) -> sql.Errors:
        return [err.IntegrityError, err.DataError] if phase == "before" and command.writes else []

    def make_error(self, error_type: type[BaseException], command: Command) -> BaseException | None:
        details = sql.MYSQL_ERRORS.get(error_type.__name__)
        return error_type(*details) if details and issubclass(error_type, err.Error) else None

    def breaks(self, error: BaseException) -> bool:
        return isinstance(error, err.InterfaceError | OSError) or _code_of(error) in _LOST


def _code_of(error: BaseException) -> object:
    return error.args[0] if isinstance(error, err.MySQLError) and error.args else None


def _executes(cursor: Any, query: Any = None, args: Any = None) -> Any:
    return _queries(cursor.connection, query, args)


def _calls(cursor: Any, procname: Any = "", args: Any = None) -> Any:
    return _queries(cursor.connection, f"CALL {procname}", args)


def _queries(connection: Any, sql: Any = None, args: Any = None, **_: Any) -> Any:
    if connection is None or not isinstance(sql, str | bytes | bytearray):
        return None
    return connection, Command.of(sql, args)  # type: ignore[arg-type]


def patches() -> Iterator[Patch]:
    yield connections.Connection, "__init__", sql.note_opening(_PyMySqlConnection)
    yield connections.Connection, "connect", sql.leave_unwatched
    methods: list[tuple[type, str, sql.Describe]] = [
        (cursors.Cursor, "execute", _executes),
        (cursors.Cursor, "executemany", _executes),
        (cursors.Cursor, "callproc", _calls),
        (connections.Connection, "query", _queries),
        (connections.Connection, "begin", lambda connection: _queries(connection, "BEGIN")),
        (connections.Connection, "commit", sql.commits),
        (connections.Connection, "rollback", sql.rolls_back),
    ]
    for owner, name, describe in methods:
        yield owner, name, sql.watch(_PyMySqlConnection, describe)
    yield sql.tracking_connections(_PyMySqlConnection)


def is_transient(error: BaseException) -> bool:
    """Return whether a retry may mend the error.

    MySQL also calls lasting errors operational, such as an unknown column, so the error's code decides.
    """
    is_closed = isinstance(error, err.InterfaceError) and _code_of(error) == 0
    return is_closed or _code_of(error) in (*_LOST, _TOO_MANY_CONNECTIONS, _LOCK_TIMEOUT, _DEADLOCK)
