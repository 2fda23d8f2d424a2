"""What the `database` argument means: how to connect, and from which thread."""

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeAlias

import sqlalchemy as sa

from npipeline import ConfigurationError
from npipeline.connectors._errors import (
    ConnectorError,
    MissingDependencyError,
    MissingFileError,
    brief,
)

DatabaseLike: TypeAlias = str | os.PathLike[str] | sa.URL | sa.Engine

_MYSQL_SESSION = (
    # Otherwise a statement of several rows cuts values that it would refuse in a single row.
    "SET SESSION sql_mode = CONCAT_WS(',', NULLIF(@@sql_mode, ''), 'STRICT_ALL_TABLES'), "
    # Otherwise the server hangs up on a source whose pipeline takes a minute over a batch.
    "net_write_timeout = 31536000"
)
_turns: dict[str, threading.Lock] = {}
_files_being_written: list[str] = []


class Untyped(sa.types.UserDefinedType[Any]):
    """Makes SQLAlchemy pass a value to or from the driver with no conversion and no cast."""

    cache_ok = True


class Database:
    """An engine of the caller's, or the URL for one of our own. A bare path is a SQLite file."""

    def __init__(self, database: DatabaseLike) -> None:
        self._engine = database if isinstance(database, sa.Engine) else None
        self._url = url = _url_of(database)
        self.name = url.set(query={}).render_as_string(hide_password=True)
        self.kind = url.get_backend_name().replace("mariadb", "mysql")
        is_file = self.kind == "sqlite" and url.database != ":memory:" and "uri" not in url.query
        self.file = os.path.realpath(url.database) if is_file and url.database else None
        self.is_tied_to_thread = self._engine is not None and _is_tied_to_thread(self._engine)

    @property
    def address(self) -> str:
        """Where it points, which a new password or driver does not change."""
        url = self._url.set(drivername=self.kind).difference_update_query(["password", "passwd"])
        return self.file or url.render_as_string(hide_password=True)

    def dialect(self) -> sa.Dialect:
        """For spelling a statement without connecting."""
        return self._url.set(drivername=self._url.get_backend_name()).get_dialect()()

    @contextmanager
    def engine(self) -> Iterator[sa.Engine]:
        """The caller's engine, or one that lasts as long as the block."""
        if self._engine is not None:
            yield self._engine
            return
        if self.file is not None and not os.path.isfile(self.file):  # SQLite would create it, empty
            raise MissingFileError(
                f"There is no SQLite file {self.file}. Check the path, or create the database and "
                "its tables first."
            )
        try:
            engine = sa.create_engine(
                self._url,
                poolclass=sa.QueuePool,
                pool_size=0,  # no limit: concurrency= decides
                pool_pre_ping=True,
                hide_parameters=True,
                connect_args={"check_same_thread": False} if self.kind == "sqlite" else {},
            )
        except ImportError as error:
            raise MissingDependencyError(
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
        """A connection that has transactions, even from an engine that is set to autocommit."""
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
        """For writing: commits at the end of the block, or rolls all of it back."""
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

    def turn(self) -> AbstractContextManager[object]:
        """Queues those who lock a SQLite file, as SQLite itself gives up on a long wait."""
        if self.kind != "sqlite":
            return nullcontext()
        return _turns.setdefault(self.file or self.name, threading.Lock())

    @contextmanager
    def being_written(self) -> Iterator[None]:
        """Tells sources of the same SQLite file that they must not keep a cursor open."""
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
        return self.file in _files_being_written

    def table(self, engine: sa.Engine, table: str | sa.Table, schema: str | None) -> sa.Table:
        """The caller's `Table`, or the named one as the database describes it."""
        if not isinstance(table, str):
            return table
        # Values go untyped, so a column of a type that SQLAlchemy lacks, such as xml, is no trouble.
        warnings.filterwarnings("ignore", category=sa.exc.SAWarning, module=f"{__name__}$")
        with self.turn():
            try:
                return sa.Table(
                    table, sa.MetaData(), schema=schema, autoload_with=engine, resolve_fks=False
                )
            except sa.exc.NoSuchTableError:
                known = sa.inspect(engine).get_table_names(schema)
        raise ConnectorError(
            f"{self.name} has no table {table!r}, only {brief(known)}. Create it first, or check "
            "its name and schema=."
        )


def _url_of(database: DatabaseLike) -> sa.URL:
    if isinstance(database, sa.Engine | sa.URL):
        return database.url if isinstance(database, sa.Engine) else database
    if not isinstance(database, str | os.PathLike):
        raise ConfigurationError(
            "The database is a URL, the path of a SQLite file or a sync SQLAlchemy Engine, "
            f"not a {type(database).__name__}."
        )
    if "://" not in os.fspath(database):
        return sa.URL.create("sqlite", database=os.path.expanduser(database))
    try:
        url = sa.make_url(os.fspath(database))
        url.get_dialect()
    except (sa.exc.ArgumentError, ValueError):
        # The URL is not shown, as it may hold a password.
        raise ConfigurationError(
            "SQLAlchemy does not know this database URL. Write it like "
            "postgresql+psycopg://user:password@host/name."
        ) from None
    return url


def _is_tied_to_thread(engine: sa.Engine) -> bool:
    """Whether another thread would get another database, share one connection, or be refused."""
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
