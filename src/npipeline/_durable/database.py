"""A database reached through SQLAlchemy, and locks in it that die with their process.

SQLAlchemy is an extra, so this module is imported only once a database has been named.
"""

from __future__ import annotations

import hashlib
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TypeAlias

from npipeline._durable.files import LockFile, kept_from_forks
from npipeline._errors import ConfigurationError

try:
    import sqlalchemy as sa
except ImportError as missing:
    raise ConfigurationError(
        'A database needs SQLAlchemy. Install it with: pip install "npipeline[sql]"'
    ) from missing

DatabaseLike: TypeAlias = str | os.PathLike[str] | sa.URL | sa.Engine

# A server takes a moment to notice that a lock's holder was killed.
_LOCK_TRIES, _LOCK_PAUSE = 10, 0.03
# How to take and to release a session's lock.
_MYSQL_LOCKS = ("SELECT GET_LOCK(CONCAT('npipeline', :key), 0)", "DO RELEASE_ALL_LOCKS()")
_LOCKS = {
    "postgresql": ("SELECT pg_try_advisory_lock(:key)", "SELECT pg_advisory_unlock_all()"),
    "mysql": _MYSQL_LOCKS,
    "mariadb": _MYSQL_LOCKS,
}
# If a machine vanishes, its session and locks end after about a minute, not the system's two hours.
_POSTGRES_SETTINGS = (
    "SET tcp_keepalives_idle = 30",
    "SET tcp_keepalives_interval = 10",
    "SET tcp_keepalives_count = 3",
    "SET synchronous_commit = on",
)


class Database:
    """An engine of the caller's, or the URL for one of our own. A bare path is a SQLite file."""

    def __init__(self, database: DatabaseLike) -> None:
        self.given_engine = database if isinstance(database, sa.Engine) else None
        self._url = _url_of(database)
        self.backend = self._url.get_backend_name()
        self.name = self._url.set(query={}).render_as_string(hide_password=True)
        """Has no password, so messages can show it."""
        path = self._url.database or ":memory:"
        if "uri" in self._url.query:
            path = ":memory:" if self._url.query.get("mode") == "memory" else path
            path = path.removeprefix("file:")
        is_file = self.backend == "sqlite" and path != ":memory:"
        self.file = os.path.realpath(path) if is_file else None
        """The path, if it is a SQLite file."""

    @contextmanager
    def engine(self) -> Iterator[sa.Engine]:
        """The caller's engine, which is left open, or a new one."""
        if self.given_engine is not None:
            yield self.given_engine
            return
        try:
            engine = sa.create_engine(self._url, pool_pre_ping=True)
        except ImportError as error:
            raise ConfigurationError(
                f"{self.name} needs the driver {error.name}. Install it with pip; for PostgreSQL, "
                'run pip install "psycopg[binary]" and start the URL with postgresql+psycopg://.'
            ) from error
        try:
            yield engine
        finally:
            engine.dispose()

    @contextmanager
    def locked(self, name: str) -> Iterator[sa.Connection]:
        """A connection that holds the lock `name`. Raises `BlockingIOError` if another does.

        On a server the lock ends with the connection, which never reconnects: so whatever is
        written through it is written under the lock.
        """
        with ExitStack() as held:
            connection = held.enter_context(held.enter_context(self.engine()).connect())
            if self.backend != "sqlite":
                held.enter_context(self._session_lock(connection, name))
            elif self.file is not None:
                held.enter_context(LockFile(f"{self.file}.{_lock_key(name):x}.lock").holding())
            yield connection

    @contextmanager
    def _session_lock(self, connection: sa.Connection, name: str) -> Iterator[None]:
        if self.backend not in _LOCKS:
            raise ConfigurationError(
                f"This needs a lock, which npipeline cannot take in {self.backend}. Use PostgreSQL, "
                "MySQL, MariaDB or SQLite."
            )
        take, release = map(sa.text, _LOCKS[self.backend])
        driver = connection.connection.driver_connection
        connection.detach()  # so that no pool hands on our lock or settings
        with connection.begin():
            is_postgres = self.backend == "postgresql"
            for setting in _POSTGRES_SETTINGS if is_postgres else ():
                connection.execute(sa.text(setting))
            # Locks belong to a whole database or server, and tables to a schema.
            schema = connection.scalar(
                sa.select(sa.func.current_schema() if is_postgres else sa.func.schema())
            )
            for _ in range(_LOCK_TRIES):
                if connection.scalar(take, {"key": _lock_key(f"{schema}.{name}")}):
                    break
                time.sleep(_LOCK_PAUSE)
            else:
                raise BlockingIOError
        sa.event.listen(connection, "begin", _refuse_to_reconnect)
        with ExitStack() as held:
            # pg8000 and PyMySQL keep their sockets to themselves.
            for holder in (driver, getattr(driver, "_usock", None), getattr(driver, "_sock", None)):
                if holder is not None and hasattr(holder, "fileno"):
                    held.enter_context(kept_from_forks(holder.fileno()))
            try:
                yield
            finally:
                # Closing would release it too, but only a moment after it returns.
                with suppress(Exception), connection.begin():
                    connection.execute(release)


def _refuse_to_reconnect(connection: sa.Connection) -> None:
    if connection.invalidated:
        raise sa.exc.DisconnectionError("the connection that held the lock was lost")


def take_turns_creating(connection: sa.Connection) -> None:
    """Call this in a transaction that creates a table "if not exists".

    PostgreSQL fails one of two sessions that do so at once.
    """
    if connection.dialect.name == "postgresql":
        connection.execute(sa.text("SELECT pg_advisory_xact_lock(:key)"), {"key": _lock_key("")})


def _lock_key(name: str) -> int:
    """A number for `name` that fits a signed 64-bit integer."""
    return int.from_bytes(hashlib.sha256(f"npipeline {name}".encode()).digest()[:8]) >> 1


def reason_of(error: BaseException) -> str:
    """The driver's first line. SQLAlchemy's own message would quote the data that was sent."""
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
            "SQLAlchemy does not know this database URL. Write it like "
            "postgresql+psycopg://user:password@host/name."
        ) from None
    if is_async:
        raise ConfigurationError(
            f"The driver {url.drivername} is async. Name a sync one, such as postgresql+psycopg."
        )
    return url
