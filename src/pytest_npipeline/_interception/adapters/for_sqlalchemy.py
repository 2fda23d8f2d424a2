"""Watches SQLAlchemy's `Connection`. Sessions and async engines work through it."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Callable, Coroutine, Iterator
from contextlib import suppress
from importlib import import_module
from typing import Any

from sqlalchemy import (
    Connection,
    Engine,
    NestedTransaction,
    RootTransaction,
    Transaction,
    __version__,
    exc,
    util,
)
from sqlalchemy.orm import SessionTransaction
from sqlalchemy.orm import session as orm_session

from pytest_npipeline._interception.adapters import sql
from pytest_npipeline._interception.adapters.fixture_transaction import FixtureTransaction
from pytest_npipeline._interception.adapters.patching import Method, Patch
from pytest_npipeline._interception.adapters.sql_commands import COMMIT, ROLLBACK, Command
from pytest_npipeline._support.awaiting import finish_now
from pytest_npipeline.adapters import CallPhase

_BROKEN = (exc.OperationalError, exc.InterfaceError)
_borrowed: dict[Any, _SqlAlchemyConnection] = {}
"""The test's sessions that hold its transaction on a connection which they took from an engine."""


class _SqlAlchemyConnection(sql.WatchedConnection):
    rollback_ends_savepoint = True

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        self.is_the_jobs_own = True  # SQLAlchemy reconnects after a rollback
        self._driver = connection.dialect.driver
        self.is_postgres = connection.dialect.name == "postgresql"
        self.wait_for = util.await_only if connection.dialect.is_async else None
        # Something other than the connection refers to a transaction that begin() returned.
        self._was_begun = (
            connection.in_transaction() and sys.getrefcount(connection._transaction) > 2
        )

    @property
    def driver_connection(self) -> Any:
        return None if self.is_closed() else self.connection.connection.driver_connection

    def is_closed(self) -> bool:
        return self.connection is None or self.connection.closed or self.connection.invalidated

    def in_transaction(self) -> bool:
        return not self.is_closed() and self.connection.in_transaction() and not self.autocommits()

    def autocommits(self) -> bool:
        return bool(self.connection._is_autocommit_isolation())

    def execute(self, text: str) -> Any:
        return sql.first_row(self.connection.connection.cursor(), text)

    def roll_back(self) -> None:
        self.connection.connection.rollback()

    def cut(self) -> None:
        connection = self.connection
        if self.is_closed():
            return
        if _is_in_memory(connection.engine):
            pooled = connection.connection
            # This acts like invalidate(), but keeps the database that is in memory.
            connection._dbapi_connection = None
            pooled.close()
        else:
            connection.invalidate()

    def errors(self, phase: CallPhase) -> sql.Errors:
        # Before 2.1, SQLAlchemy gives most of asyncpg's errors no class of their own.
        is_unclassed = __version__.startswith("2.0.") and self._driver == "asyncpg"
        return [exc.DBAPIError if is_unclassed else exc.OperationalError]

    def rare_errors(self, command: Command, phase: CallPhase) -> sql.Errors:
        is_refusable = phase == "before" and command.writes
        return [exc.InterfaceError, *([exc.IntegrityError, exc.DataError] if is_refusable else [])]

    def make_error(self, error_type: type[BaseException], command: Command) -> BaseException | None:
        if not issubclass(error_type, exc.DBAPIError):
            return None
        dialect, is_cut = self.connection.dialect, _breaks(error_type)
        driver_type = getattr(dialect.loaded_dbapi, error_type.__name__, dialect.loaded_dbapi.Error)
        cut = sql.SQLITE_LOCKED if dialect.name == "sqlite" else sql.POSTGRES_CUT
        details: tuple[object, ...] = (cut if is_cut else "injected fault",)
        if dialect.name in ("mysql", "mariadb"):
            details = sql.MYSQL_ERRORS.get(error_type.__name__, details)
        cause, text = driver_type(*details), None if command is COMMIT else command.text
        parameters: Any = command.parameters
        hides = self.connection.engine.hide_parameters
        error = error_type(text, parameters, cause, hides, connection_invalidated=is_cut)
        error.__cause__ = cause
        return error

    def breaks(self, error: BaseException) -> bool:
        return _breaks(type(error))

    def needs_rollback_after_loss(self) -> bool:
        return True

    def error_until_rollback(self, command: Command) -> BaseException:
        return exc.PendingRollbackError("Can't reconnect until invalid transaction is rolled back.")

    async def find_fixture_transaction(self) -> FixtureTransaction | None:
        has_written = await self._has_written_already()
        owners = [session for session, closes in _sessions_on(self.connection) if closes]
        if owners and not has_written:
            return None  # a session that has only read gives its connection back as usual
        _borrowed.update(dict.fromkeys(owners, self))
        if self.connection.dialect.name == "sqlite" and not has_written:
            # sqlite3 has not sent its BEGIN yet, and without one a RELEASE would commit.
            await self.send("BEGIN")
        return FixtureTransaction(self, is_deliberate=has_written or self._was_begun)

    def abandon(self) -> Any:
        return util.greenlet_spawn(self._roll_back) if self.wait_for else self._roll_back()

    async def shielded(self, work: Coroutine[Any, Any, Any]) -> Any:
        if self.wait_for is None:
            return await work
        return self.wait_for(sql.to_the_end(util.greenlet_spawn(finish_now, work)))

    def finish(self) -> None:
        for session in [session for session, watched in _borrowed.items() if watched is self]:
            if self.fixture is not None and not self.is_closed():
                # If this raises, the session has the connection already.
                with suppress(exc.PendingRollbackError):
                    session.connection(bind_arguments={"bind": self.connection.engine})
            del _borrowed[session]

    async def _has_written_already(self) -> bool:
        if self.is_postgres:
            return await self.has_written_to_postgres()
        driver = self.driver_connection
        if self.connection.dialect.name == "sqlite":
            return bool(driver.in_transaction)
        return bool(getattr(driver, "server_status", 0) & 1)  # MySQL's flag for a transaction

    def _roll_back(self) -> None:
        """Leave the test's own sessions and connection as a new process would find them."""
        connection = self.connection
        if connection.get_transaction() is None:
            return
        with sql.on_behalf_of_the_job():
            for session, _ in _sessions_on(connection):
                session.rollback()
            if not connection.closed:
                connection.rollback()


def _breaks(error_type: type[BaseException]) -> bool:
    """Return whether this error means a lost connection. For SQLAlchemy, a cancellation does too."""
    lost = (*_BROKEN, OSError, asyncio.CancelledError)
    return error_type is exc.DBAPIError or issubclass(error_type, lost)


def _is_in_memory(engine: Engine) -> bool:
    url = engine.url
    is_unnamed = ":memory:" in (url.database or ":memory:") or url.query.get("mode") == "memory"
    return engine.dialect.name == "sqlite" and is_unnamed


def _sessions_on(connection: Connection) -> list[tuple[Any, bool]]:
    """Return the sessions that are using the connection, and whether each will close it."""
    sessions: list[Any] = list(orm_session._sessions.values())
    uses = [(each, getattr(each.get_transaction(), "_connections", {})) for each in sessions]
    return [(session, used[connection][3]) for session, used in uses if connection in used]


def _held(connection: Connection) -> _SqlAlchemyConnection | None:
    """Return the watched connection, if the job is working inside the test's transaction on it."""
    if not sql.is_the_jobs():
        return None
    watched = _SqlAlchemyConnection.of(connection)
    return watched if finish_now(watched.fixture_transaction()) else None


def _run(connection: Connection, command: Command, proceed: Method, **options: Any) -> Any:
    watched = _SqlAlchemyConnection.of(connection)
    try:
        return finish_now(watched.run(command, proceed, **options))
    except BaseException as error:
        if not isinstance(error, Exception) and watched.fixture is None:
            with sql.unwatched():
                watched.cut()  # SQLAlchemy does the same when a call is cancelled or interrupted.
        raise


def _watch_execute(real: Method) -> Method:
    def execute(self: Connection, dialect: Any, context: Any, *args: Any, **kwargs: Any) -> Any:
        def proceed() -> Any:
            return real(self, dialect, context, *args, **kwargs)

        def skip() -> Any:
            context.statement = "SELECT 1"  # the caller needs a result
            return proceed()

        def close_cursor(error: BaseException) -> None:
            # An open cursor would keep SQLite's lock, even once its connection has been closed.
            with suppress(Exception):
                context.cursor.close()

        if not sql.is_the_jobs():
            with sql.unwatched():
                return proceed()
        parameters = context.parameters if context.executemany else context.parameters[0]
        command = Command.of(context.statement, parameters)
        return _run(self, command, proceed, skip=skip, on_fault=close_cursor)

    return execute


def _watch_end(command: Command) -> Callable[[Method], Method]:
    def wrap(real: Method) -> Method:
        def end(self: Connection) -> Any:
            return _run(self, command, lambda: real(self)) if sql.is_the_jobs() else real(self)

        return end

    return wrap


def _note_beginning(real: Method) -> Method:
    def begin(self: Connection, *args: Any) -> Any:
        if sql.is_the_jobs():
            _SqlAlchemyConnection.of(self)
        with sql.unwatched():
            return real(self, *args)

    return begin


# The remaining patches act only inside a transaction of the test's.


def _keep_test_transaction_open(command: Command) -> Callable[[Method], Method]:
    """Wrap a method that ends a transaction, so that the job cannot end the test's with it.

    The job's commit or rollback then acts on a savepoint, and SQLAlchemy still sees an open transaction.
    """

    def wrap(real: Method) -> Method:
        def end(self: Any) -> Any:
            watched = _held(self.connection)
            if watched is None or watched.fixture is None:
                return real(self)
            if not isinstance(self, RootTransaction):
                is_forgotten = not self.is_active and command is ROLLBACK
                return None if is_forgotten and self._deactivated_from_connection else real(self)
            if not self.is_active or (command is COMMIT and not watched.fixture.is_deliberate):
                return real(self)
            return _run(self.connection, command, lambda: None)

        return end

    return wrap


def _forget_failed_savepoint(real: Method) -> Method:
    """Make SQLAlchemy forget a savepoint whose RELEASE failed, or it would refuse every statement."""

    def commit(self: Any) -> None:
        try:
            real(self)
        except BaseException:
            if _held(self.connection) is not None:
                self._deactivate_from_connection(warn=False)
            raise

    return commit


def _joined(transaction: Any) -> list[_SqlAlchemyConnection]:
    """Return the connections on which a session leaves the commit to the test."""
    entries = () if transaction._parent else set(transaction._connections.values())
    held = (_held(connection) for connection, _, commits, _ in entries if not commits)
    return [watched for watched in held if watched is not None]


def _watch_session_commit(real: Method) -> Method:
    def commit(self: Any, *args: Any, **kwargs: Any) -> None:
        if sql.is_the_jobs() and self.is_active and self._parent is None:
            self.session.flush()
            for watched in _joined(self):
                _run(watched.connection, COMMIT, lambda: None)
        real(self, *args, **kwargs)

    return commit


def _watch_session_close(real: Method) -> Method:
    def close(self: Any, *args: Any, **kwargs: Any) -> None:
        for watched in _joined(self):
            if watched.has_failed:  # in production, closing would roll back
                _run(watched.connection, ROLLBACK, lambda: None)
        real(self, *args, **kwargs)

    return close


def _keep_borrowed(real: Method) -> Method:
    def close(self: Connection) -> None:
        if _held(self) not in _borrowed.values():
            real(self)

    return close


def _reuse_borrowed(real: Method) -> Method:
    def connection_for_bind(self: Any, bind: Any, *args: Any) -> Any:
        watched = _borrowed.get(self.session)
        if watched is not None and self._parent is None and watched.in_transaction():
            connection = watched.connection
            entry = (connection, connection.get_transaction(), True, True)
            self._connections[connection] = self._connections[connection.engine] = entry
        return real(self, bind, *args)

    return connection_for_bind


def patches() -> Iterator[Patch]:
    yield Connection, "_exec_single_context", _watch_execute
    yield Connection, "_exec_insertmany_context", _watch_execute
    yield Connection, "_begin_impl", _note_beginning
    yield Connection, "_commit_impl", _watch_end(COMMIT)
    yield Connection, "_rollback_impl", _watch_end(ROLLBACK)
    yield Engine, "raw_connection", sql.leave_unwatched
    yield Transaction, "commit", _keep_test_transaction_open(COMMIT)
    yield Transaction, "rollback", _keep_test_transaction_open(ROLLBACK)
    yield Transaction, "close", _keep_test_transaction_open(ROLLBACK)
    yield NestedTransaction, "_do_commit", _forget_failed_savepoint
    yield SessionTransaction, "commit", _watch_session_commit
    yield SessionTransaction, "close", _watch_session_close
    yield SessionTransaction, "_connection_for_bind", _reuse_borrowed
    yield Connection, "close", _keep_borrowed
    yield sql.tracking_connections(_SqlAlchemyConnection)


def is_transient(error: BaseException) -> bool:
    if not isinstance(error, exc.DBAPIError):
        return isinstance(error, exc.TimeoutError | exc.DisconnectionError)
    driver = type(error.orig).__module__.partition(".")[0]
    if driver in ("sqlite3", "pymysql") and not error.connection_invalidated:
        # These drivers also call lasting errors operational, such as an unknown column.
        return bool(import_module(f"{__package__}.for_{driver}").is_transient(error.orig))
    return error.connection_invalidated or isinstance(error, _BROKEN)
