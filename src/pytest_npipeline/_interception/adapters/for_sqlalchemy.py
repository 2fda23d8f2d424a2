"""Watches SQLAlchemy's `Connection`, through which sessions and async engines work too."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from sqlalchemy import Connection, Engine, exc, util

from pytest_npipeline._interception.adapters.patching import Method, Patch
from pytest_npipeline._interception.adapters.sql import CUT, FAILING_SQL, Statement, is_housekeeping
from pytest_npipeline._patching import outside_the_run
from pytest_npipeline.adapters import CallPhase, intercept

_BROKEN = (exc.OperationalError, exc.InterfaceError)
_MYSQL_CUT = (2013, "Lost connection to MySQL server during query")


class _Statement(Statement):
    def __init__(self, connection: Connection, context: Any = None) -> None:
        if context is None:
            super().__init__("COMMIT")
        else:
            parameters = context.parameters
            super().__init__(
                context.statement, parameters if context.executemany else parameters[0]
            )
        self._connection = connection
        self._cursor = None if context is None else context.cursor

    def make(self, proceed: Callable[[], Any]) -> Any:
        is_async = self._connection.dialect.is_async
        try:
            return intercept(self, proceed, util.await_only if is_async else None)
        except BaseException as error:
            if not isinstance(error, Exception):
                self._break()  # as SQLAlchemy does with a call that is cancelled or interrupted
            raise

    def errors(self, phase: CallPhase) -> Sequence[type[Exception]]:
        return [exc.OperationalError]

    def rare_errors(self, phase: CallPhase) -> Sequence[type[Exception]]:
        refusals = [exc.IntegrityError, exc.DataError] if phase == "before" and self.writes else []
        return [exc.InterfaceError, *refusals]

    def make_error(self, error_type: type[BaseException], phase: CallPhase) -> BaseException | None:
        if not issubclass(error_type, exc.DBAPIError):
            return None
        dialect, is_cut = self._connection.dialect, _breaks(error_type)
        driver_type = getattr(dialect.loaded_dbapi, error_type.__name__, dialect.loaded_dbapi.Error)
        cut = _MYSQL_CUT if dialect.name in ("mysql", "mariadb") else (CUT,)
        cause = driver_type(*cut) if is_cut else driver_type("injected fault")
        statement, parameters = self.args or (None, None)
        hides = self._connection.engine.hide_parameters
        error = error_type(statement, parameters, cause, hides, connection_invalidated=is_cut)
        error.__cause__ = cause
        return error

    def disrupt(self, error: BaseException, phase: CallPhase, reply: Any) -> None:
        if reply is not None:
            reply.close()
        if _breaks(type(error)):
            self._break()
        elif self.method == "commit":
            self._connection.connection.rollback()
        elif self._connection.dialect.name == "postgresql":
            with outside_the_run(), suppress(exc.DBAPIError):
                self._connection.exec_driver_sql(FAILING_SQL)

    def abandon(self) -> object:
        if self._connection.get_transaction() is None:
            return None
        if self._connection.dialect.is_async:
            return util.greenlet_spawn(self._roll_back)
        self._roll_back()
        return None

    def _break(self) -> None:
        connection = self._connection
        if connection.closed or connection.invalidated:
            return
        pooled = connection.connection
        # An open cursor would keep SQLite's lock, even once its connection has been closed.
        with outside_the_run(), suppress(Exception):
            if self._cursor is not None:
                self._cursor.close()
            pooled.rollback()
        if _is_in_memory(connection.engine):
            connection._dbapi_connection = None  # what invalidate() leaves, with the data kept
            pooled.close()
        else:
            connection.invalidate()

    def _roll_back(self) -> None:
        """A session or connection of the test's own is left as a new process would find it."""
        for session in _sessions_on(self._connection):
            session.rollback()
        if not self._connection.closed:
            self._connection.rollback()


def _breaks(error_type: type[BaseException]) -> bool:
    """Whether the connection is lost with such an error. Otherwise the statement was refused."""
    lost = (*_BROKEN, OSError, asyncio.CancelledError)
    return error_type is exc.DBAPIError or issubclass(error_type, lost)


def _is_in_memory(engine: Engine) -> bool:
    url = engine.url
    is_unnamed = ":memory:" in (url.database or ":memory:") or url.query.get("mode") == "memory"
    return engine.dialect.name == "sqlite" and is_unnamed


def _sessions_on(connection: Connection) -> list[Any]:
    sessions = getattr(sys.modules.get("sqlalchemy.orm.session"), "_sessions", {})
    return [
        session
        for session in list(sessions.values())
        if connection in getattr(session.get_transaction(), "_connections", ())
    ]


def _watch_execute(real: Method) -> Method:
    def execute(self: Connection, dialect: Any, context: Any, *args: Any, **kwargs: Any) -> Any:
        def proceed() -> Any:
            return real(self, dialect, context, *args, **kwargs)

        if is_housekeeping(context.statement):
            return proceed()
        return _Statement(self, context).make(proceed)

    return execute


def _watch_commit(real: Method) -> Method:
    def commit(self: Connection) -> Any:
        if self.invalidated or self._is_autocommit_isolation():
            return real(self)  # nothing is sent
        return _Statement(self).make(lambda: real(self))

    return commit


def _leave_unwatched(real: Method) -> Method:
    def connect(self: Engine) -> Any:
        with outside_the_run():
            return real(self)

    return connect


def patches() -> Iterator[Patch]:
    yield Connection, "_exec_single_context", _watch_execute
    yield Connection, "_exec_insertmany_context", _watch_execute
    yield Connection, "_commit_impl", _watch_commit
    yield Engine, "raw_connection", _leave_unwatched


def is_transient(error: BaseException) -> bool:
    is_cut = isinstance(error, exc.DBAPIError) and error.connection_invalidated
    return is_cut or isinstance(error, (*_BROKEN, exc.TimeoutError, exc.DisconnectionError))
