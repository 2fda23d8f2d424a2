"""Watches psycopg 3, sync and async."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager, suppress
from typing import Any

import psycopg
from psycopg import rows
from psycopg.pq import TransactionStatus

from pytest_npipeline._interception.adapters import sql
from pytest_npipeline._interception.adapters.patching import Method, Patch
from pytest_npipeline._interception.adapters.sql_commands import COMMIT, ROLLBACK, Command
from pytest_npipeline._support.awaiting import awaited, finish_now
from pytest_npipeline.adapters import CallPhase


class _PsycopgConnection(sql.WatchedConnection):
    is_postgres = True

    def __init__(self, connection: Any) -> None:
        super().__init__(connection)
        self.is_the_jobs_own = hasattr(connection, "_pool")  # a pool replaces one that was cut
        self._blocks_of_the_test = connection._num_transactions

    def is_closed(self) -> bool:
        return bool(self.connection.closed)

    def in_transaction(self) -> bool:
        status = self.connection.pgconn.transaction_status
        return status not in (TransactionStatus.IDLE, TransactionStatus.UNKNOWN)

    def autocommits(self) -> bool:
        return bool(self.connection.autocommit)

    async def execute(self, text: str) -> Any:
        cursor = self.connection.cursor(row_factory=rows.tuple_row)
        await awaited(cursor.execute(text, prepare=False))
        return await awaited(cursor.fetchone()) if cursor.description else None

    def cut(self) -> None:
        pgconn = self.connection.pgconn
        sql.shut_down(pgconn.socket)
        with suppress(psycopg.OperationalError):
            while True:  # This raises once libpq notices the cut.
                pgconn.consume_input()

    def errors(self, phase: CallPhase) -> sql.Errors:
        return [psycopg.OperationalError]

    def rare_errors(self, command: Command, phase: CallPhase) -> sql.Errors:
        return sql.rare_psycopg_errors(psycopg, command, phase)

    def make_error(self, error_type: type[BaseException], command: Command) -> BaseException | None:
        if error_type is psycopg.OperationalError:
            return error_type(f"consuming input failed: {sql.POSTGRES_CUT}")
        return None

    def breaks(self, error: BaseException) -> bool:
        if isinstance(error, psycopg.OperationalError):
            # Class 08 is "connection exception", and 57P is the server ending the session.
            return error.sqlstate is None or error.sqlstate.startswith(("08", "57P"))
        return isinstance(error, psycopg.InterfaceError | OSError)

    async def is_deliberate(self) -> bool:
        return self._blocks_of_the_test > 0 or await super().is_deliberate()

    async def abandon(self) -> None:
        await super().abandon()
        self.connection._num_transactions = self._blocks_of_the_test


class _AsyncPsycopgConnection(_PsycopgConnection):
    is_async = True


def _watched(connection: Any) -> _PsycopgConnection:
    is_async = isinstance(connection, psycopg.AsyncConnection)
    return (_AsyncPsycopgConnection if is_async else _PsycopgConnection).of(connection)


def _executes(cursor: Any, *args: Any, **kwargs: Any) -> tuple[Any, Command] | None:
    if cursor.closed:
        return None
    query, parameters = [*args, *kwargs.values(), None, None][:2]
    query = kwargs.get("query", query)
    if isinstance(query, psycopg.sql.Composable):
        query = query.as_string(cursor.connection)
    elif not isinstance(query, str | bytes):
        query = "%s".join(getattr(query, "strings", ()))  # a template string
    return cursor.connection, Command.of(query, parameters)


class _Block:
    """A `transaction()` or `copy()` block. These send their SQL past the cursor's `execute`."""

    def __init__(self, subject: Any, args: Any, kwargs: Any) -> None:
        self._is_copy = not isinstance(subject, psycopg.BaseConnection)
        self._copy = _executes(subject, *args, **kwargs) if self._is_copy else None
        self._watched = _watched(subject.connection)
        self.entered: Any = None

    async def enter(self, enter: Method) -> None:
        await self._watched.fixture_transaction()
        self.entered = await awaited(enter())
        if not self._is_copy and not self.entered._outer_transaction:
            await self._note("savepoint")

    async def leave(self, leave: Method, error: BaseException | None) -> bool:
        """End the block as a watched command, and return whether `error` has been handled.

        The argument `leave` ends the real block with an error or None, and does nothing the second time.
        """
        watched, block = self._watched, self.entered
        if watched.is_closed() or (self._is_copy and error is not None):
            return bool(await awaited(leave(error)))
        if self._copy is not None:
            command = self._copy[1]
        elif error is not None or block.force_rollback:
            if block._outer_transaction:
                return bool(await watched.run(ROLLBACK, lambda: leave(error)))
            is_handled = bool(await watched.shielded(awaited(leave(error))))
            await self._note("rollback to")
            await self._note("release")
            return is_handled
        else:
            command = COMMIT if block._outer_transaction else self._on_savepoint("release")
        await watched.run(command, lambda: leave(None), on_fault=leave)
        return False

    async def _note(self, kind: Any) -> None:
        await self._watched.run(self._on_savepoint(kind), lambda: None)

    def _on_savepoint(self, kind: Any) -> Command:
        return Command(kind, "", name=f'"{self.entered.savepoint_name}"')


def _details(error: BaseException | None) -> tuple[Any, Any, Any]:
    return (None, None, None) if error is None else (type(error), error, error.__traceback__)


def _watch_block(real: Method) -> Method:
    @contextmanager
    def watched(self: Any, *args: Any, **kwargs: Any) -> Iterator[Any]:
        block = _Block(self, args, kwargs)
        with ExitStack() as stack:

            def leave(error: BaseException | None) -> Any:
                return stack.__exit__(*_details(error))

            finish_now(block.enter(lambda: stack.enter_context(real(self, *args, **kwargs))))
            try:
                yield block.entered
            except BaseException as error:
                if not finish_now(block.leave(leave, error)):
                    raise
            else:
                finish_now(block.leave(leave, None))

    return _only_for_the_job(real, watched)


def _watch_async_block(real: Method) -> Method:
    @asynccontextmanager
    async def watched(self: Any, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        block = _Block(self, args, kwargs)
        async with AsyncExitStack() as stack:

            def leave(error: BaseException | None) -> Any:
                return stack.__aexit__(*_details(error))

            await block.enter(lambda: stack.enter_async_context(real(self, *args, **kwargs)))
            try:
                yield block.entered
            except BaseException as error:
                if not await block.leave(leave, error):
                    raise
            else:
                await block.leave(leave, None)

    return _only_for_the_job(real, watched)


def _only_for_the_job(real: Method, watched: Method) -> Method:
    return lambda *args, **kwargs: (watched if sql.is_the_jobs() else real)(*args, **kwargs)


def _close_on_exit(real: Method) -> Method:
    """Make `with connection:` close the connection even if its `__exit__` raises.

    psycopg leaves a connection open if its last commit raises, as it does after a crash.
    """

    @contextmanager
    def closing(connection: Any) -> Iterator[None]:
        try:
            yield
        except BaseException:
            if not connection.closed and not getattr(connection, "_pool", None):
                connection.pgconn.finish()
            raise

    def leave(self: Any, *error: Any) -> Any:
        with closing(self):
            return real(self, *error)

    async def leave_async(self: Any, *error: Any) -> Any:
        with closing(self):
            return await real(self, *error)

    return leave if real.__name__ == "__exit__" else leave_async


def patches() -> Iterator[Patch]:
    yield psycopg.Connection, "__exit__", _close_on_exit
    yield psycopg.AsyncConnection, "__aexit__", _close_on_exit
    for cls, prefix, watch_block in [
        (_PsycopgConnection, "", _watch_block),
        (_AsyncPsycopgConnection, "Async", _watch_async_block),
    ]:
        connection, cursor, server_cursor = (
            getattr(psycopg, prefix + name) for name in ("Connection", "Cursor", "ServerCursor")
        )
        yield connection, "__init__", sql.note_opening(cls)
        yield connection, "commit", sql.watch(cls, sql.commits)
        yield connection, "rollback", sql.watch(cls, sql.rolls_back)
        yield connection, "transaction", watch_block
        yield cursor, "copy", watch_block
        yield cursor, "execute", sql.watch(cls, _executes)
        yield cursor, "executemany", sql.watch(cls, _executes)
        yield server_cursor, "execute", sql.watch(cls, _executes)
    yield sql.tracking_connections(_PsycopgConnection)


def is_transient(error: BaseException) -> bool:
    return isinstance(error, psycopg.OperationalError)
