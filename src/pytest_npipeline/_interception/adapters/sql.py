"""Decides for all SQL adapters which commands are calls, and what a fault does to a transaction.

The job is the code under test. A call is a command that is recorded, and can get a fault.

An adapter describes its driver in a subclass of `WatchedConnection`, and passes each command to `run`.
That logic is written once, as coroutines, which never wait if the driver is sync.
"""

from __future__ import annotations

import asyncio
import inspect
import os
import re
import socket
import sys
import textwrap
import threading
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from contextvars import ContextVar
from types import FrameType
from typing import Any, ClassVar, Self, TypeAlias

from pytest_npipeline._interception.adapters.fixture_transaction import FixtureTransaction, Send
from pytest_npipeline._interception.adapters.patching import Method
from pytest_npipeline._interception.adapters.sql_commands import COMMIT, ROLLBACK, Command
from pytest_npipeline._patching import Setting, is_in_a_run, outside_the_run
from pytest_npipeline._support.awaiting import awaited, finish_now
from pytest_npipeline.adapters import CallPhase, Operation, intercept, intercept_async

Errors: TypeAlias = Sequence[type[Exception]]
Describe: TypeAlias = Callable[..., tuple[Any, Command] | None]
"""Gets a method's arguments, and returns the connection and the command, or None to let it pass."""

POSTGRES_CUT = "server closed the connection unexpectedly"
MYSQL_ERRORS: dict[str, tuple[object, ...]] = {
    "OperationalError": (2013, "Lost connection to MySQL server during query"),
    "InterfaceError": (0, ""),
    "IntegrityError": (1062, "Duplicate entry"),
    "DataError": (1406, "Data too long"),
}
SQLITE_LOCKED = "database is locked"

_QUOTED = re.compile(r"'(?:[^']|'')*'?")
_CHECKPOINT_STORE = re.compile(r"npipeline\.[\w.]+\.(\w+_store|stores|history|results)")
_IS_THE_JOBS: ContextVar[bool | None] = ContextVar("npipeline_sql_is_the_jobs", default=None)
_connections: dict[int, WatchedConnection] = {}

_SECONDS_TO_UNWIND = 5

django_locks: dict[int, threading.RLock] = {}
"""By id, the connections that Django holds in a test's transaction, and the lock of each.

In production these would autocommit. A thread holds the lock while it is inside `atomic()`.
"""


class WatchedConnection:
    """One connection of a driver, from its first use in a run until the patches are removed."""

    is_async: ClassVar[bool] = False
    is_postgres = False
    """PostgreSQL refuses the rest of a transaction once one of its statements has failed."""
    rollback_ends_savepoint = False
    """Whether the client forgets a savepoint, and never releases it, once it has rolled back."""
    wait_for: Any = None
    """The `wait_for` argument of `intercept`, with which sync code can wait for a coroutine."""

    def __init__(self, connection: Any) -> None:
        self.connection = connection
        self.is_the_jobs_own = False
        """Whether a fault may really cut this connection. One that the test made must stay usable."""
        self.fixture: FixtureTransaction | None = None
        self.has_failed = False
        """Whether a command has failed since the job's last commit or rollback."""
        self._predates_the_run = self.in_transaction()
        self._has_written = False
        self._needs_rollback = False

    # Each driver's subclass defines these methods.

    def is_closed(self) -> bool:
        raise NotImplementedError

    def in_transaction(self) -> bool:
        raise NotImplementedError

    def autocommits(self) -> bool:
        """Return whether a statement outside `BEGIN` commits itself."""
        raise NotImplementedError

    def execute(self, text: str) -> Any:
        """Send SQL of our own, and return its first row, if any. This may be a coroutine."""
        return first_row(self.connection.cursor(), text)

    def roll_back(self) -> Any:
        """End the real transaction. This may be a coroutine."""
        return self.execute("ROLLBACK")

    def cut(self) -> Any:
        """Leave the connection as a network failure would. This may be a coroutine."""
        raise NotImplementedError

    def errors(self, phase: CallPhase) -> Errors:
        raise NotImplementedError

    def rare_errors(self, command: Command, phase: CallPhase) -> Errors:
        raise NotImplementedError

    def make_error(self, error_type: type[BaseException], command: Command) -> BaseException | None:
        raise NotImplementedError

    def breaks(self, error: BaseException) -> bool:
        """Return whether this error means a lost connection, and not a refused statement."""
        raise NotImplementedError

    # A driver's subclass may override these methods.

    @property
    def driver_connection(self) -> object:
        return self.connection

    async def is_deliberate(self) -> bool:
        """Return whether the open transaction is more than what a read has left behind."""
        return self.autocommits() or not self.is_postgres or await self.has_written_to_postgres()

    async def find_fixture_transaction(self) -> FixtureTransaction | None:
        return FixtureTransaction(self, is_deliberate=await self.is_deliberate())

    def needs_rollback_after_loss(self) -> bool:
        """Return whether going on without a rollback would hide that a transaction was lost."""
        if self.fixture is not None:
            return self._has_written or self.fixture.job_has_begun
        return self._has_written or (self.autocommits() and self.in_transaction())

    def error_until_rollback(self, command: Command) -> BaseException:
        error_type = self.errors("before")[0]
        return self.make_error(error_type, command) or error_type()

    async def refuse(self, *, is_commit: bool) -> None:
        """Leave the transaction as it is after the database has refused a command."""
        if is_commit:
            await self.lose_work()
        elif self.is_postgres and self._is_job_in_transaction():
            with suppress(Exception):
                await self.send("SELECT 1/0")

    def abandon(self) -> Any:
        """Lose the job's transaction, as the death of its process would. This may be a coroutine."""
        return self.lose_work()

    def shielded(self, work: Coroutine[Any, Any, Any]) -> Coroutine[Any, Any, Any]:
        """Return `work` in a form that a cancellation cannot interrupt.

        A crash cancels the job's tasks. In the middle of a query, that would spoil the test's
        transaction.
        """
        return to_the_end(work) if self.is_async else work

    def finish(self) -> None:
        """Clean up after the run. This is called just before the patches are removed."""

    # The rest is the same for all drivers.

    @classmethod
    def of(cls, connection: Any) -> Self:
        """Return the object that watches a driver's connection, and make it on first use.

        Call this before the job can begin a transaction, or that one would be taken for the test's.
        """
        found = _connections.get(id(connection))
        if not isinstance(found, cls):
            _forget_unused_connections()
            found = cls(connection)
            for other in list(_connections.values()):
                # The job uses the driver's connection inside one of SQLAlchemy's.
                if other.driver_connection is connection:
                    found.fixture, found._predates_the_run = other.fixture, False
            _connections[id(connection)] = found
        return found

    def job_autocommits(self) -> bool:
        return id(self.connection) in django_locks or self.autocommits()

    async def send(self, text: str) -> Any:
        with unwatched():
            return await awaited(self.execute(text))

    async def has_written_to_postgres(self) -> bool:
        return bool((await self.send("SELECT txid_current_if_assigned() IS NOT NULL"))[0])

    async def fixture_transaction(self) -> FixtureTransaction | None:
        """Return the test's transaction around the job, ready for the job's next command."""
        if self._predates_the_run:
            self._predates_the_run = False
            with suppress(Exception):  # a transaction that has failed already cannot be kept
                self.fixture = await self.find_fixture_transaction()
        if (fixture := self.fixture) is not None:
            # MySQL commits before it changes a table, and SQLite rolls back after some errors.
            if fixture.is_over or not self.in_transaction():
                fixture.is_over, self.fixture = True, None
            else:
                await self.shielded(fixture.mark_last_commit())
        return self.fixture

    async def run(
        self,
        command: Command,
        proceed: Callable[[], Any],
        skip: Callable[[], Any] = lambda: None,
        on_fault: Callable[[BaseException], Any] = lambda error: None,
    ) -> Any:
        """Carry out one of the job's commands, as a call if it is a statement or a commit.

        Args:
            proceed: Really sends it.
            skip: Gives the method's reply, if the command must not reach the database.
            on_fault: Gets an injected error before the transaction or the connection is lost.
        """
        fixture = await self.fixture_transaction()
        kind = command.kind if fixture is None else fixture.meaning_of(command)

        async def send() -> Any:
            with unwatched():
                if fixture is None:
                    return await awaited(proceed())
                return await self.shielded(
                    fixture.apply(command, lambda: awaited(proceed()), lambda: awaited(skip()))
                )

        if self._needs_rollback and kind in ("statement", "commit"):
            if kind == "commit":
                await self.lose_work()
            raise self.error_until_rollback(command)
        try:
            if kind == "statement" or (kind == "commit" and self.in_transaction()):
                call = _Call(self, COMMIT if kind == "commit" else command, on_fault)
                reply = await self._intercept(call, send)
            else:
                reply = await send()
        except (Exception, asyncio.CancelledError, GeneratorExit):
            self.has_failed = True
            raise
        except BaseException:
            # The process has died. Some clients would commit as they clean up.
            await self.lose_work(ends_transaction=kind == "commit")
            raise
        if kind in ("commit", "rollback"):
            self._forget_transaction()
        elif kind == "statement" and command.writes:
            self._has_written = self._is_job_in_transaction()
        return reply

    async def lose_work(self, *, ends_transaction: bool = True) -> None:
        """Undo what the job has not committed, and keep the test's own transaction."""
        self._forget_transaction()
        with unwatched(), suppress(Exception):  # the connection may really be broken
            if self.is_closed() or not self.in_transaction():
                return
            if self.fixture is None or self.fixture.is_over:
                await self.shielded(awaited(self.roll_back()))
            else:
                await self.shielded(self.fixture.lose_work(ends_transaction=ends_transaction))

    async def disconnect(self, *, is_commit: bool) -> None:
        """Lose the connection or, if the test made it, only the job's transaction."""
        needs_rollback = not is_commit and self.needs_rollback_after_loss()
        # Rolling back first frees the locks at once, and not when the server notices.
        await self.lose_work(ends_transaction=is_commit)
        if self.is_the_jobs_own and self.fixture is None:
            with unwatched():
                await awaited(self.cut())
        else:
            self._needs_rollback = needs_rollback

    async def _intercept(self, call: _Call, send: Send) -> Any:
        if self.is_async:
            return await intercept_async(call, send)
        return intercept(call, lambda: finish_now(send()), self.wait_for)  # type: ignore[arg-type]

    def _is_job_in_transaction(self) -> bool:
        has_begun = self.in_transaction() if self.fixture is None else self.fixture.job_has_begun
        return has_begun or not self.job_autocommits()

    def _forget_transaction(self) -> None:
        self.has_failed = self._has_written = self._needs_rollback = False


class _Call(Operation):
    """One statement or commit. A fault's `when=` gets the SQL and its parameters as `args`.

    The parameters' values are never printed.
    """

    def __init__(self, watched: WatchedConnection, command: Command, on_fault: Method) -> None:
        self._is_commit = command is COMMIT
        if self._is_commit:
            super().__init__("sql", "commit")
        else:
            super().__init__("sql", "execute", (command.text, command.parameters))
        self._watched = watched
        self._command = command
        self._on_fault = on_fault

    def describe(self) -> str:
        text = "" if self._is_commit else self._command.text[:1000]
        return textwrap.shorten(_QUOTED.sub("'...'", text), 70, placeholder=" ...")

    def errors(self, phase: CallPhase) -> Errors:
        return self._watched.errors(phase)

    def rare_errors(self, phase: CallPhase) -> Errors:
        errors = self._watched.rare_errors(self._command, phase)
        django = sys.modules.get("django.db")
        if django is None or phase == "after" or not self._command.writes:
            return errors
        return [*errors, django.IntegrityError, django.DataError]

    def make_error(self, error_type: type[BaseException], phase: CallPhase) -> BaseException | None:
        if error_type.__module__ == "django.db.utils":
            # Django raises its error from the driver's error of the same name.
            module = sys.modules[self.errors("before")[0].__module__]
            error_type = getattr(module, error_type.__name__, error_type)
            return self._watched.make_error(error_type, self._command) or error_type("injected")
        return self._watched.make_error(error_type, self._command)

    def disrupt(self, error: BaseException, phase: CallPhase, reply: Any) -> object:
        disrupting = self._watched.shielded(self._disrupt(error))
        return disrupting if self._watched.is_async else finish_now(disrupting)

    def abandon(self) -> object:
        if self._watched.connection is None:
            return None
        # A thread of the dead job may still be leaving its atomic() block.
        lock = django_locks.get(id(self._watched.connection))
        if lock is not None and lock.acquire(timeout=_SECONDS_TO_UNWIND):
            lock.release()
        return self._watched.abandon()

    async def _disrupt(self, error: BaseException) -> None:
        await awaited(self._on_fault(error))
        if self._watched.breaks(error):
            await self._watched.disconnect(is_commit=self._is_commit)
        elif isinstance(error, Exception):
            await self._watched.refuse(is_commit=self._is_commit)


def watch(cls: type[WatchedConnection], describe: Describe) -> Callable[[Method], Method]:
    """Return what wraps a driver's method, so that its command goes through `run`."""

    def wrap(real: Method) -> Method:
        def start(self: Any, args: Any, kwargs: Any) -> Any:
            found = describe(self, *args, **kwargs) if is_the_jobs() else None
            if found is None or (watched := cls.of(found[0])).is_closed():
                return None
            reply = None if self is found[0] else self  # a cursor's execute() returns the cursor
            return watched.run(found[1], lambda: real(self, *args, **kwargs), lambda: reply)

        def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            running = start(self, args, kwargs)
            return real(self, *args, **kwargs) if running is None else finish_now(running)

        async def call_async(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            return await (start(self, args, kwargs) or real(self, *args, **kwargs))

        return call_async if cls.is_async else call

    return wrap


def note_opening(cls: type[WatchedConnection]) -> Callable[[Method], Method]:
    """Return what wraps a connection's `__init__`, so that we know which ones the job opened."""

    def wrap(real: Method) -> Method:
        def initialise(self: Any, /, *args: Any, **kwargs: Any) -> None:
            real(self, *args, **kwargs)
            if is_the_jobs():
                cls.of(self).is_the_jobs_own = True

        return initialise

    return wrap


def commits(connection: Any) -> tuple[Any, Command]:
    return connection, COMMIT


def rolls_back(connection: Any) -> tuple[Any, Command]:
    return connection, ROLLBACK


def leave_unwatched(real: Method) -> Method:
    """Wrap a method whose SQL is the library's own, such as the set-up of a connection."""

    def call(*args: Any, **kwargs: Any) -> Any:
        with unwatched():
            return real(*args, **kwargs)

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        with unwatched():
            return await real(*args, **kwargs)

    return call_async if inspect.iscoroutinefunction(real) else call


@contextmanager
def unwatched() -> Iterator[None]:
    """Hide the commands in this block from every SQL adapter, so that none is counted twice."""
    with Setting(_IS_THE_JOBS, False), outside_the_run():
        yield


def on_behalf_of_the_job() -> Setting:
    """Treat the commands in this block as the job's, although its run is over."""
    return Setting(_IS_THE_JOBS, True)


def is_the_jobs() -> bool:
    """Return whether the caller's SQL comes from the job, and no other adapter has handled it."""
    if (is_set := _IS_THE_JOBS.get()) is not None:
        return is_set
    if not is_in_a_run():
        return False
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if _CHECKPOINT_STORE.fullmatch(frame.f_globals.get("__name__") or ""):
            return False
        frame = frame.f_back
    return True


@contextmanager
def tracking_connections(cls: type[WatchedConnection]) -> Iterator[None]:
    """Forget the connections of class `cls` when the block ends, so that the next run starts afresh."""
    try:
        yield
    finally:
        for key, watched in list(_connections.items()):
            if isinstance(watched, cls):
                watched.finish()
                del _connections[key]
                watched.connection = None  # the recorded calls must not keep it open


async def to_the_end(work: Coroutine[Any, Any, Any]) -> Any:
    """Put off a cancellation until the work is done."""
    with outside_the_run():
        task = asyncio.create_task(work)
    try:
        return await asyncio.shield(task)
    finally:
        if not task.done():
            await asyncio.wait([task])


def rare_psycopg_errors(driver: Any, command: Command, phase: CallPhase) -> Errors:
    """Return the rare errors of `driver`, which is psycopg or psycopg2. Both use the same names."""
    errors = driver.errors
    if phase == "after":
        return [errors.AdminShutdown]
    refusals = [errors.UniqueViolation, driver.DataError] if command.writes else []
    return [errors.AdminShutdown, errors.SerializationFailure, errors.DeadlockDetected, *refusals]


def first_row(cursor: Any, text: str) -> Any:
    with closing(cursor):
        cursor.execute(text)
        return cursor.fetchone() if cursor.description else None


def shut_down(descriptor: int) -> None:
    """Cut the socket of a driver that is written in C."""
    with socket.socket(fileno=os.dup(descriptor)) as duplicate:
        duplicate.shutdown(socket.SHUT_RDWR)


def _forget_unused_connections() -> None:
    """Let go of the connections that the job has closed or dropped. Dropping one frees its locks.

    A weak reference would do this, but sqlite3's connections do not allow one.
    """
    for key, watched in list(_connections.items()):
        if watched.connection is None or watched.is_closed():
            _connections.pop(key, None)
        elif sys.getrefcount(watched.connection) <= 2:
            _connections.pop(key, None)
            watched.connection = None
