"""Watches sqlite3. It has no network, so its fault is a database that another process has locked."""

from __future__ import annotations

import sqlite3
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from pytest_npipeline._interception.adapters import sql
from pytest_npipeline._interception.adapters.fixture_transaction import FixtureTransaction
from pytest_npipeline._interception.adapters.patching import Method, Patch
from pytest_npipeline._interception.adapters.sql_commands import COMMIT, Command
from pytest_npipeline._support.awaiting import finish_now
from pytest_npipeline.adapters import CallPhase

_REAL_ERRORS: dict[type[BaseException], tuple[str, str]] = {
    sqlite3.OperationalError: (sql.SQLITE_LOCKED, "SQLITE_BUSY"),
    sqlite3.IntegrityError: ("UNIQUE constraint failed", "SQLITE_CONSTRAINT_UNIQUE"),
}


class _SqliteConnection(sql.WatchedConnection):
    def __init__(self, connection: Any) -> None:
        super().__init__(connection)
        self._opening_savepoint: str | None = None
        self.cursors: weakref.WeakSet[sqlite3.Cursor] = weakref.WeakSet()
        """The job's cursors. One with unread rows holds a lock, and a traceback can keep it alive."""

    def abandon(self) -> Any:
        for cursor in list(self.cursors):
            # This ends the query, and leaves a cursor that the test made usable.
            with sql.unwatched(), suppress(sqlite3.ProgrammingError):
                sqlite3.Cursor.execute(cursor, "")
        self.cursors.clear()
        return super().abandon()

    def is_closed(self) -> bool:
        return self._state() is None

    def in_transaction(self) -> bool:
        return bool(self._state())

    def autocommits(self) -> bool:
        mode = self._mode()
        return mode if isinstance(mode, bool) else self.connection.isolation_level is None

    def execute(self, text: str) -> None:
        sqlite3.Cursor(self.connection).execute(text)

    def roll_back(self) -> None:
        try:
            self.execute("ROLLBACK")
        except sqlite3.ProgrammingError:
            # It belongs to a thread of the dead job. Only __init__ closes it from another thread.
            sqlite3.Connection.__init__(self.connection, ":memory:")
            self.connection.close()
        else:
            if self._mode() is False:  # this mode always has a transaction open
                self.execute("BEGIN")

    def errors(self, phase: CallPhase) -> sql.Errors:
        return [sqlite3.OperationalError] if phase == "before" else []  # no reply can get lost

    def rare_errors(self, command: Command, phase: CallPhase) -> sql.Errors:
        return [sqlite3.IntegrityError] if phase == "before" and command.writes else []

    def make_error(self, error_type: type[BaseException], command: Command) -> BaseException | None:
        if error_type not in _REAL_ERRORS:
            return None
        message, name = _REAL_ERRORS[error_type]
        error = error_type(message)
        vars(error).update(sqlite_errorname=name, sqlite_errorcode=getattr(sqlite3, name))
        return error

    def breaks(self, error: BaseException) -> bool:
        return False

    async def refuse(self, *, is_commit: bool) -> None:
        """Do nothing, because SQLite keeps the transaction open, even if it was the commit that failed."""

    async def find_fixture_transaction(self) -> FixtureTransaction | None:
        if self._mode() is not False:
            return await super().find_fixture_transaction()
        # We cannot tell whether this mode's transaction holds rows, unless there never were any.
        has_changes = self.connection.total_changes > 0
        return FixtureTransaction(self, is_deliberate=False) if has_changes else None

    async def run(self, command: Command, *args: Any, **kwargs: Any) -> Any:
        # Outside a transaction, a savepoint begins one, and its release commits that.
        if not self.in_transaction():
            self._opening_savepoint = command.name if command.kind == "savepoint" else None
        elif command.kind == "release" and command.name == self._opening_savepoint:
            command = COMMIT
        return await super().run(command, *args, **kwargs)

    def _mode(self) -> object:
        return getattr(self.connection, "autocommit", None)  # new in Python 3.12

    def _state(self) -> bool | None:
        try:
            return bool(self.connection.in_transaction)
        except sqlite3.ProgrammingError:
            return None


def _executes(cursor: Any, text: Any = None, *rest: Any, **_: Any) -> tuple[Any, Command] | None:
    if not isinstance(text, str):
        return None
    _SqliteConnection.of(cursor.connection).cursors.add(cursor)
    return cursor.connection, Command.of(text, *rest[:1])


def _close_cursors_first(real: Method) -> Method:
    """Make `close` end the job's queries, since nothing can free their locks afterwards."""

    def close(self: Any) -> Any:
        for cursor in list(_SqliteConnection.of(self).cursors) if sql.is_the_jobs() else ():
            with suppress(sqlite3.ProgrammingError):
                sqlite3.Cursor.close(cursor)
        return real(self)

    return close


def _through_a_cursor(real: Method) -> Method:
    """Make a shortcut such as `Connection.execute` call the cursor's patched method.

    The real shortcut calls the cursor's C function directly, so our patch would not see it.
    """

    def execute(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not sql.is_the_jobs():
            return real(self, *args, **kwargs)
        return getattr(sqlite3.Connection.cursor(self), real.__name__)(*args, **kwargs)

    return execute


def _watch_script(real: Method) -> Method:
    """Make `executescript` run each statement as a watched call, since each can fail alone.

    Like the real method, it commits first.
    """

    def executescript(self: Any, script: Any, /) -> Any:
        if not isinstance(script, str) or not sql.is_the_jobs():
            return real(self, script)
        connection = self.connection
        watched = _SqliteConnection.of(connection)
        if not isinstance(watched._mode(), bool):
            sqlite3.Connection.commit(connection)
        for text in _statements(script):
            finish_now(watched.run(Command.of(text), _script_step(self, text, watched)))
        return self

    return executescript


def _script_step(cursor: Any, text: str, watched: _SqliteConnection) -> Callable[[], None]:
    def send() -> None:
        # execute() begins a transaction if the text starts with INSERT or the like. A script does not.
        commits_itself = not watched.in_transaction() and Command.of(text).kind == "statement"
        try:
            sqlite3.Cursor.execute(cursor, text).fetchall()
        finally:
            if commits_itself and watched.in_transaction():
                watched.execute("COMMIT")

    return send


def _statements(script: str) -> Iterator[str]:
    text = ""
    for piece in script.split(";"):
        text += f"{piece};"
        if sqlite3.complete_statement(text):
            if text.strip("; \t\r\n"):
                yield text
            text = ""
    if text:
        yield text[:-1]


def _watch_exit(real: Method) -> Method:
    """Make `with connection:` end through the patched `commit` and `rollback`.

    The real `__exit__` commits in C, so our patches would not see it.
    """

    def leave(self: Any, error_type: Any, *rest: Any) -> Any:
        if not sql.is_the_jobs():
            return real(self, error_type, *rest)
        if error_type is not None:
            sqlite3.Connection.rollback(self)
            return False
        try:
            sqlite3.Connection.commit(self)
        except sqlite3.Error:
            sqlite3.Connection.rollback(self)
            raise
        return False

    return leave


def _unless_it_does_nothing(describe: sql.Describe) -> sql.Describe:
    """Wrap `describe` to ignore `commit()` and `rollback()` with `autocommit=True`, where they do nothing."""
    return lambda each: None if getattr(each, "autocommit", None) is True else describe(each)


def patches() -> Iterator[Patch]:
    for name in ("execute", "executemany"):
        yield sqlite3.Cursor, name, sql.watch(_SqliteConnection, _executes)
    yield sqlite3.Cursor, "executescript", _watch_script
    for name in ("execute", "executemany", "executescript"):
        yield sqlite3.Connection, name, _through_a_cursor
    for name, describe in (("commit", sql.commits), ("rollback", sql.rolls_back)):
        yield (
            sqlite3.Connection,
            name,
            sql.watch(_SqliteConnection, _unless_it_does_nothing(describe)),
        )
    yield sqlite3.Connection, "close", _close_cursors_first
    yield sqlite3.Connection, "__exit__", _watch_exit
    yield sql.tracking_connections(_SqliteConnection)


def is_transient(error: BaseException) -> bool:
    return isinstance(error, sqlite3.OperationalError) and "is locked" in str(error)
