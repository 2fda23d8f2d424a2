"""Watches psycopg 3. A broken connection is really cut, so libpq and the server both know of it."""

from __future__ import annotations

import os
import socket
import weakref
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager, suppress
from typing import Any

import psycopg
from psycopg import errors
from psycopg.pq import TransactionStatus

from pytest_npipeline._interception.adapters.patching import Method, Patch
from pytest_npipeline._interception.adapters.sql import CUT, FAILING_SQL, Statement, is_housekeeping
from pytest_npipeline.adapters import CallPhase, intercept, intercept_async

_CONFLICTS = (errors.SerializationFailure, errors.DeadlockDetected)
# Class 08 is "connection exception"; 57P is the server ending the session.
_BROKEN_STATES = ("08", "57P")
_opened_in_a_run: weakref.WeakSet[Any] = weakref.WeakSet()


class _Statement(Statement):
    """`block` is the open `with` block, of a transaction or a COPY, whose end is this call."""

    def __init__(self, connection: Any, text: str, parameters: Any = None, block: Any = None):
        super().__init__(text, parameters)
        self._connection = connection
        self._block = block

    def errors(self, phase: CallPhase) -> Sequence[type[Exception]]:
        return [psycopg.OperationalError]

    def rare_errors(self, phase: CallPhase) -> Sequence[type[Exception]]:
        if phase == "after":
            return [errors.AdminShutdown]
        refusals = [errors.UniqueViolation, psycopg.DataError] if self.writes else []
        return [errors.AdminShutdown, *_CONFLICTS, *refusals]

    def make_error(self, error_type: type[BaseException], phase: CallPhase) -> BaseException | None:
        if error_type is psycopg.OperationalError:
            return error_type(f"consuming input failed: {CUT}")
        return None

    def disrupt(self, error: BaseException, phase: CallPhase, reply: Any) -> object:
        if self._block is not None:
            self._block.__exit__(type(error), error, None)
        with self._connection.lock:
            self._fail(error)
        return None

    def abandon(self) -> None:
        connection = self._connection
        is_the_tests_own = connection not in _opened_in_a_run and not hasattr(connection, "_pool")
        with suppress(psycopg.Error):
            if connection.broken and is_the_tests_own:  # a new process would have a new one
                connection.pgconn.reset()
                connection.pgconn.nonblocking = 1
                connection._prepared.clear()
            elif _is_in_transaction(connection):
                connection.pgconn.exec_(b"ROLLBACK")
        connection._num_transactions = 0

    def _fail(self, error: BaseException) -> None:
        pgconn, breaks = self._connection.pgconn, _breaks(error)
        if self._connection.closed or not isinstance(error, Exception):
            return
        # Rolled back first, so that its locks are free at once and not when the server notices.
        with suppress(psycopg.Error):
            if breaks or self.method == "commit":
                if _is_in_transaction(self._connection):
                    pgconn.exec_(b"ROLLBACK")
            else:
                if not (self._connection.autocommit or _is_in_transaction(self._connection)):
                    pgconn.exec_(b"BEGIN")
                pgconn.exec_(FAILING_SQL.encode())
        if breaks:
            with socket.socket(fileno=os.dup(pgconn.socket)) as twin:
                twin.shutdown(socket.SHUT_RDWR)
            with suppress(psycopg.OperationalError):
                while True:  # until libpq reads the end
                    pgconn.consume_input()


class _AsyncStatement(_Statement):
    async def disrupt(self, error: BaseException, phase: CallPhase, reply: Any) -> None:
        if self._block is not None:
            await self._block.__aexit__(type(error), error, None)
        async with self._connection.lock:
            self._fail(error)


def _breaks(error: BaseException) -> bool:
    if isinstance(error, psycopg.OperationalError):
        return error.sqlstate is None or error.sqlstate.startswith(_BROKEN_STATES)
    return isinstance(error, psycopg.InterfaceError | OSError)


def _is_in_transaction(connection: Any) -> bool:
    status = connection.pgconn.transaction_status
    return status in (TransactionStatus.INTRANS, TransactionStatus.INERROR)


def _text_of(query: Any, connection: Any) -> str:
    if isinstance(query, bytes):
        return query.decode(errors="replace")
    if isinstance(query, psycopg.sql.Composable):
        return query.as_string(connection)
    return query if isinstance(query, str) else "%s".join(getattr(query, "strings", ()))


def _statement(kind: type[_Statement], cursor: Any, args: Any, kwargs: Any) -> _Statement | None:
    """None if nothing that counts will be sent."""
    connection = cursor.connection
    if cursor.closed or connection.closed:
        return None
    query, parameters = [*args, *kwargs.values(), None, None][:2]
    text = _text_of(kwargs.get("query", query), connection)
    # An empty query is how a pool tests a connection.
    return None if not text or is_housekeeping(text) else kind(connection, text, parameters)


def _commit(kind: type[_Statement], connection: Any, args: Any, kwargs: Any) -> _Statement | None:
    return kind(connection, "COMMIT") if _is_in_transaction(connection) else None


def _watch(describe: Method) -> Callable[[Method], Method]:
    def wrap(real: Method) -> Method:
        def call(self: Any, *args: Any, **kwargs: Any) -> Any:
            if (statement := describe(_Statement, self, args, kwargs)) is None:
                return real(self, *args, **kwargs)
            return intercept(statement, lambda: real(self, *args, **kwargs))

        return call

    return wrap


def _watch_async(describe: Method) -> Callable[[Method], Method]:
    def wrap(real: Method) -> Method:
        async def call(self: Any, *args: Any, **kwargs: Any) -> Any:
            if (statement := describe(_AsyncStatement, self, args, kwargs)) is None:
                return await real(self, *args, **kwargs)
            return await intercept_async(statement, lambda: real(self, *args, **kwargs))

        return call

    return wrap


def _sent_at_the_end(block: Any, args: Any, kwargs: Any) -> str | None:
    """What takes effect when a `transaction()` or `copy()` block ends without an error."""
    if block.connection.closed:
        return None
    if isinstance(block, psycopg.Copy | psycopg.AsyncCopy):
        return _text_of(args[0] if args else kwargs["statement"], block.connection)
    return "COMMIT" if block._outer_transaction and not block.force_rollback else None


def _watch_block(real: Method) -> Method:
    @contextmanager
    def block(self: Any, *args: Any, **kwargs: Any) -> Iterator[Any]:
        with ExitStack() as stack:
            yield (entered := stack.enter_context(real(self, *args, **kwargs)))
            if (text := _sent_at_the_end(entered, args, kwargs)) is not None:
                intercept(_Statement(entered.connection, text, block=stack), stack.close)

    return block


def _watch_async_block(real: Method) -> Method:
    @asynccontextmanager
    async def block(self: Any, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        async with AsyncExitStack() as stack:
            yield (entered := await stack.enter_async_context(real(self, *args, **kwargs)))
            if (text := _sent_at_the_end(entered, args, kwargs)) is not None:
                statement = _AsyncStatement(entered.connection, text, block=stack)
                await intercept_async(statement, stack.aclose)

    return block


def _close_on_exit(real: Method) -> Method:
    """psycopg leaves a connection open if its last commit raises, as it does after a crash."""

    def leave(self: Any, *error: Any) -> Any:
        try:
            return real(self, *error)
        except BaseException:
            _finish(self)
            raise

    async def leave_async(self: Any, *error: Any) -> Any:
        try:
            return await real(self, *error)
        except BaseException:
            _finish(self)
            raise

    return leave if real.__name__ == "__exit__" else leave_async


def _finish(connection: Any) -> None:
    if not connection.closed and not getattr(connection, "_pool", None):
        connection.pgconn.finish()


def _note_opening(real: Method) -> Method:
    def initialise(self: Any, *args: Any, **kwargs: Any) -> None:
        real(self, *args, **kwargs)
        _opened_in_a_run.add(self)

    return initialise


def patches() -> Iterator[Patch]:
    for connection, cursor, server_cursor, watch, watch_block in [
        (psycopg.Connection, psycopg.Cursor, psycopg.ServerCursor, _watch, _watch_block),
        (
            psycopg.AsyncConnection,
            psycopg.AsyncCursor,
            psycopg.AsyncServerCursor,
            _watch_async,
            _watch_async_block,
        ),
    ]:
        yield connection, "__init__", _note_opening
        yield connection, "__exit__", _close_on_exit
        yield connection, "__aexit__", _close_on_exit
        yield connection, "commit", watch(_commit)
        yield connection, "transaction", watch_block
        yield cursor, "copy", watch_block
        yield cursor, "execute", watch(_statement)
        yield cursor, "executemany", watch(_statement)
        yield server_cursor, "execute", watch(_statement)


def is_transient(error: BaseException) -> bool:
    return isinstance(error, psycopg.OperationalError)
