"""Provides connections, transactions and locks for a database that is reached through SQLAlchemy.

SQLAlchemy is an extra, so this module is imported only once a database has been named.
"""

from __future__ import annotations

import functools
import hashlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any, ClassVar, TypeAlias

from npipeline._errors import ConfigurationError
from npipeline._storage.files import (
    GIVE_UP_AFTER_SECONDS,
    WARN_AFTER_SECONDS,
    LockFile,
    kept_from_forks,
)

try:
    import sqlalchemy as sa
except ImportError as missing:
    raise ConfigurationError(
        'A database needs SQLAlchemy. Install it with: pip install "npipeline[sql]"'
    ) from missing

DatabaseLike: TypeAlias = str | os.PathLike[str] | sa.URL | sa.Engine
Transaction: TypeAlias = Callable[[], AbstractContextManager[sa.Connection]]

# A server takes a moment to notice that a lock's holder was killed.
_LOCK_TRIES, _LOCK_PAUSE = 10, 0.03
# These statements take and release a lock that ends with its session.
_LOCKS = {
    "postgresql": ("SELECT pg_try_advisory_lock(:key)", "SELECT pg_advisory_unlock_all()"),
    "mysql": ("SELECT GET_LOCK(CONCAT('npipeline', :key), 0)", "DO RELEASE_ALL_LOCKS()"),
}
# If a machine vanishes, its session and locks end after about a minute, not the system's two hours.
_POSTGRES_SETTINGS = (
    "SET tcp_keepalives_idle = 30",
    "SET tcp_keepalives_interval = 10",
    "SET tcp_keepalives_count = 3",
    "SET synchronous_commit = on",
)
# These last for one transaction. A limit or a stricter level that the user has set stays as it is.
_POSTGRES_SAFEGUARDS = sa.text(
    "SELECT set_config(name, wanted, true) FROM (VALUES ('synchronous_commit', 'off', 'on'), "
    "('lock_timeout', '0', :wait), ('idle_in_transaction_session_timeout', '0', :idle)"
    ") AS settings (name, unset, wanted) WHERE current_setting(name) = unset"
)
_IDLE_SECONDS = 60
_MYSQL_SESSION = (
    # Without this setting, a statement of several rows cuts values that it would refuse in a single row.
    "SET SESSION sql_mode = CONCAT_WS(',', NULLIF(@@sql_mode, ''), 'STRICT_ALL_TABLES'), "
    # Without this setting, the server disconnects a source whose pipeline takes a minute for a batch.
    "net_write_timeout = 31536000"
)
_sqlite_write_locks: dict[str, threading.Lock] = {}
_files_being_written: list[str] = []


class LockLostError(sa.exc.SQLAlchemyError):
    """The connection that held a lock has ended."""


class Database:
    """A database, given as a SQLAlchemy engine, a URL, or the path of a SQLite file.

    Anything else raises `ConfigurationError`. Every method blocks.
    """

    lock_waits: ClassVar[tuple[float, float]] = (WARN_AFTER_SECONDS, GIVE_UP_AFTER_SECONDS)
    """The seconds that a sink waits for a lock before it warns, and then before it gives up."""
    missing_driver_error: ClassVar[type[Exception]] = ConfigurationError
    """`engine` raises this class of error if the URL's driver is not installed."""

    def __init__(self, database: DatabaseLike) -> None:
        self.given_engine = engine = database if isinstance(database, sa.Engine) else None
        """The caller's engine, which is never disposed of."""
        self.url = url = _url_of(database)
        self.name = url.set(query={}).render_as_string(hide_password=True)
        """The URL without its password, so that messages can show it."""
        self.kind = url.get_backend_name().replace("mariadb", "mysql")
        """The name of the dialect, such as "sqlite", "postgresql" or "mysql"."""
        is_file = self.kind == "sqlite" and url.database != ":memory:" and "uri" not in url.query
        self.file = os.path.realpath(url.database) if is_file and url.database else None
        """The real path, if it is a SQLite file."""
        self.is_tied_to_thread = engine is not None and _is_tied_to_thread(engine)
        """Whether it must be used from the thread that made it, as SQLite in memory must."""

    @contextmanager
    def engine(self) -> Iterator[sa.Engine]:
        """Yield the caller's engine, or else a new one that is disposed of when the block ends."""
        if self.given_engine is not None:
            yield self.given_engine
            return
        try:
            engine = sa.create_engine(
                self.url,
                poolclass=sa.QueuePool,
                pool_size=0,  # There is no limit, so that concurrency= decides.
                pool_pre_ping=True,
                hide_parameters=True,
                connect_args={"check_same_thread": False} if self.kind == "sqlite" else {},
            )
        except ImportError as error:
            raise self.missing_driver_error(
                f"{self.name} needs the driver {error.name}. Install it with pip, or name another "
                'in the URL: postgresql+psycopg:// after pip install "psycopg[binary]", or '
                "mysql+pymysql:// after pip install pymysql."
            ) from error
        if self.kind == "mysql":
            sa.event.listen(engine, "connect", _set_up_mysql_session)
        try:
            yield engine
        finally:
            engine.dispose()

    @contextmanager
    def connect(self, engine: sa.Engine) -> Iterator[sa.Connection]:
        """Yield a connection that has transactions, even if the engine is set to autocommit."""
        with engine.connect() as connection:
            driver: Any = connection.connection.dbapi_connection
            autocommits = getattr(driver, "autocommit", None)
            if self.kind == "mysql" and hasattr(driver, "get_autocommit"):
                autocommits = driver.get_autocommit()
            if autocommits is True and self.kind != "sqlite":
                connection.execution_options(isolation_level="READ COMMITTED")
            yield connection

    @contextmanager
    def transaction(self, engine: sa.Engine) -> Iterator[sa.Connection]:
        """Yield a connection for writing. The block's end commits, and an error rolls it back."""
        with self.turn(), self.connect(engine) as connection, connection.begin():
            driver: Any = connection.connection.dbapi_connection
            if self.kind == "sqlite" and not driver.in_transaction:
                # sqlite3 begins only at the first write, and not at all in autocommit mode.
                connection.exec_driver_sql("BEGIN IMMEDIATE")
                yield connection
                if getattr(driver, "autocommit", None) is True:  # its commit() does nothing then
                    connection.exec_driver_sql("COMMIT")
            else:
                yield connection

    def safeguard(self, connection: sa.Connection, wait: float = GIVE_UP_AFTER_SECONDS) -> None:
        """Make a transaction safe for a checkpoint to count as stored.

        Call this first in the transaction.

        On PostgreSQL its commit is then durable, it waits at most `wait` seconds for a lock, and the
        server ends it if this process is paused. MySQL and SQLite limit the wait by themselves.
        """
        if self.kind == "postgresql":
            limits = {"wait": f"{wait * 1000:.0f}", "idle": f"{_IDLE_SECONDS * 1000:.0f}"}
            connection.execute(_POSTGRES_SAFEGUARDS, limits)

    def turn(self) -> AbstractContextManager[object]:
        """Return a lock that queues the threads which use one SQLite file.

        SQLite's own lock would give up on a long wait. For another database, this does nothing.
        """
        if self.kind != "sqlite":
            return nullcontext()
        return _sqlite_write_locks.setdefault(self.file or self.name, threading.Lock())

    @contextmanager
    def being_written(self) -> Iterator[None]:
        """Mark a SQLite file as being written, so that its sources keep no cursor open."""
        if self.file is None:
            yield
            return
        _files_being_written.append(self.file)
        try:
            yield
        finally:
            _files_being_written.remove(self.file)

    @property
    def is_being_written(self) -> bool:
        """Whether it is a SQLite file that a sink in this process has open."""
        return self.file in _files_being_written

    @contextmanager
    def locked(self, name: str) -> Iterator[Transaction]:
        """Hold the lock `name`, and yield a function that opens a transaction under it.

        Raises `BlockingIOError` if someone else holds the lock.

        On a server, the lock belongs to one connection, which forked workers do not inherit, and
        all these transactions use that one. Once it is lost they raise `LockLostError`.
        """
        with self.engine() as engine:
            if self.kind != "sqlite":
                with self.connect(engine) as connection, self._session_lock(connection, name):
                    yield functools.partial(_without_reconnecting, connection)
                return
            lock_file = LockFile(f"{self.file}.{_lock_key(name):x}.lock")
            with lock_file.holding() if self.file else nullcontext():
                yield functools.partial(self.transaction, engine)

    @contextmanager
    def _session_lock(self, connection: sa.Connection, name: str) -> Iterator[None]:
        if self.kind not in _LOCKS:
            raise ConfigurationError(
                f"This needs a lock, which npipeline cannot take in {self.kind}. Use PostgreSQL, "
                "MySQL, MariaDB or SQLite."
            )
        take, release = map(sa.text, _LOCKS[self.kind])
        driver = connection.connection.driver_connection
        # A pool must not give this connection, with our lock and settings, to anyone else.
        connection.detach()
        with connection.begin():
            is_postgres = self.kind == "postgresql"
            for setting in _POSTGRES_SETTINGS if is_postgres else ():
                connection.execute(sa.text(setting))
            # Locks belong to a whole database or server, and tables to a schema.
            schema = sa.func.current_schema() if is_postgres else sa.func.schema()
            key = _lock_key(f"{connection.scalar(sa.select(schema))}.{name}")
            for _ in range(_LOCK_TRIES):
                if connection.scalar(take, {"key": key}):
                    break
                time.sleep(_LOCK_PAUSE)
            else:
                raise BlockingIOError
        with ExitStack() as held:
            # pg8000 and PyMySQL have no fileno() of their own.
            for holder in (driver, getattr(driver, "_usock", None), getattr(driver, "_sock", None)):
                if holder is not None and hasattr(holder, "fileno"):
                    held.enter_context(kept_from_forks(holder.fileno()))
            try:
                yield
            finally:
                # Closing would release it too, but only a moment after it returns.
                with suppress(sa.exc.SQLAlchemyError), _without_reconnecting(connection):
                    connection.execute(release)


@contextmanager
def _without_reconnecting(connection: sa.Connection) -> Iterator[sa.Connection]:
    if connection.invalidated or connection.closed:
        raise LockLostError("its connection has ended")
    try:
        with connection.begin():
            yield connection
    except sa.exc.SQLAlchemyError as error:
        if connection.invalidated:
            raise LockLostError(f"its connection was lost ({reason_of(error)})") from None
        raise


def take_turns_creating(connection: sa.Connection) -> None:
    """Wait for other sessions that create a table. Call it before `CREATE TABLE IF NOT EXISTS`.

    PostgreSQL fails one of two sessions that run that statement at the same time.
    """
    if connection.dialect.name == "postgresql":
        connection.execute(sa.text("SELECT pg_advisory_xact_lock(:key)"), {"key": _lock_key("")})


def _lock_key(name: str) -> int:
    """Return a number for `name` that fits a signed 64-bit integer."""
    return int.from_bytes(hashlib.sha256(f"npipeline {name}".encode()).digest()[:8]) >> 1


def reason_of(error: BaseException) -> str:
    """Return the first line of the driver's error. SQLAlchemy's own message quotes the data."""
    cause = getattr(error, "orig", None) or error
    return str(cause).strip().partition("\n")[0].rstrip(".") or type(cause).__name__


def _url_of(database: DatabaseLike) -> sa.URL:
    if isinstance(database, sa.Engine):
        return database.url
    if isinstance(database, sa.URL):
        return database
    if not isinstance(database, str | os.PathLike):
        raise ConfigurationError(
            "The database is a URL, the path of a SQLite file or a sync SQLAlchemy Engine, "
            f"not a {type(database).__name__}."
        )
    if "://" not in os.fspath(database):
        return sa.URL.create("sqlite", database=os.path.expanduser(database))
    try:
        url = sa.make_url(os.fspath(database))
        is_async = url.get_dialect().is_async
    except (sa.exc.ArgumentError, ValueError):
        # The URL is not shown, as it may hold a password.
        raise ConfigurationError(
            "SQLAlchemy does not know this database URL. Begin it with a dialect and a driver, "
            "as in postgresql+psycopg://host/name."
        ) from None
    if is_async:
        raise ConfigurationError(
            f"The driver {url.drivername} is async. Name a sync one, such as postgresql+psycopg."
        )
    return url


def _is_tied_to_thread(engine: sa.Engine) -> bool:
    """Return whether another thread would get another database, the same connection, or an error."""
    if isinstance(engine.pool, sa.SingletonThreadPool | sa.StaticPool | sa.AssertionPool):
        return True
    if engine.dialect.name != "sqlite" or isinstance(engine.pool, sa.NullPool):
        return False
    try:
        # sqlite3 does not say whether check_same_thread is on, so try it.
        with engine.connect() as connection, ThreadPoolExecutor(1, "npipeline sql") as other:
            return other.submit(connection.connection.cursor).exception() is not None
    except sa.exc.DBAPIError:
        return False  # the run will meet this error again, under the node's policy


def _set_up_mysql_session(driver: Any, _record: object) -> None:
    with driver.cursor() as cursor:
        cursor.execute(_MYSQL_SESSION)
