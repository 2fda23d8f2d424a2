"""What the SQL connectors need of a database, beyond connecting: its tables and its address."""

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import sqlalchemy as sa

from npipeline import ConfigurationError
from npipeline.connectors._errors import (
    ConnectorError,
    MissingDependencyError,
    MissingFileError,
    brief,
)
from npipeline.extend.databases import Database, DatabaseLike


class Untyped(sa.types.UserDefinedType[Any]):
    """Makes SQLAlchemy pass a value to or from the driver with no conversion and no cast."""

    cache_ok = True


class ExistingDatabase(Database):
    """A database that has its tables already."""

    missing_driver_error = MissingDependencyError

    @property
    def is_in_callers_transaction(self) -> bool:
        """Whether the caller, and not this class, decides if what is written now is committed."""
        return False

    @property
    def address(self) -> str:
        """Where it points, which a new password or driver does not change."""
        url = self.url.set(drivername=self.kind).difference_update_query(["password", "passwd"])
        return self.file or url.render_as_string(hide_password=True)

    def dialect(self) -> sa.Dialect:
        """For spelling a statement without connecting."""
        return self.url.set(drivername=self.kind).get_dialect()()

    def engine(self) -> AbstractContextManager[sa.Engine]:  # type: ignore[override]
        if self.given_engine is None and self.file and not os.path.isfile(self.file):
            raise MissingFileError(  # SQLite would create it, empty
                f"There is no SQLite file {self.file}. Check the path, or create the database and "
                "its tables first."
            )
        return super().engine()

    def table(self, engine: sa.Engine, table: str | sa.Table, schema: str | None) -> sa.Table:
        """The caller's `Table`, or the named one as the database describes it."""
        if not isinstance(table, str):
            return table
        # Values go untyped, so a column of a type that SQLAlchemy lacks, such as xml, is no trouble.
        warnings.filterwarnings("ignore", category=sa.exc.SAWarning, module=f"{__name__}$")
        with self.turn(), self.connect(engine) as connection:
            try:
                return sa.Table(
                    table, sa.MetaData(), schema=schema, autoload_with=connection, resolve_fks=False
                )
            except sa.exc.NoSuchTableError:
                known = sa.inspect(connection).get_table_names(schema)
        raise ConnectorError(
            f"{self.name} has no table {table!r}, only {brief(known)}. Create it first, or check "
            "its name and schema=."
        )


class BorrowedConnection(ExistingDatabase):
    """The caller's `Connection`, which is never closed.

    If the caller has a transaction open on it, ours are savepoints, and the commit is theirs.
    """

    def __init__(self, connection: sa.Connection) -> None:
        super().__init__(connection.engine)
        driver: Any = None if connection.closed else connection.connection.dbapi_connection
        autocommits = getattr(driver, "get_autocommit", lambda: getattr(driver, "autocommit", None))
        if driver is None or autocommits() is True or connection._is_autocommit_isolation():
            raise ConfigurationError(
                f"{self.name}: this Connection is closed or is set to autocommit, so a batch could "
                "not be written as a whole. Pass its engine."
            )
        self.is_tied_to_thread = True
        self._connection = connection
        self._lock = connection.info.setdefault("npipeline.lock", threading.RLock())

    @property
    def is_in_callers_transaction(self) -> bool:
        with self._lock:
            return self._connection.in_transaction()

    @property
    def is_being_written(self) -> bool:
        return True  # a source must not keep a cursor open on a connection that others use

    def turn(self) -> AbstractContextManager[object]:
        return self._lock  # type: ignore[no-any-return]

    @contextmanager
    def connect(self, engine: sa.Engine) -> Iterator[sa.Connection]:
        """For reading. The rollback undoes our settings, and leaves no transaction of ours open."""
        with self._begun() as transaction:
            yield self._connection
            transaction.rollback()

    @contextmanager
    def transaction(self, engine: sa.Engine) -> Iterator[sa.Connection]:
        with self._begun():
            yield self._connection

    @contextmanager
    def _begun(self) -> Iterator[sa.Transaction]:
        connection = self._connection
        with self._lock, ExitStack() as stack:
            is_nested = connection.in_transaction()
            if not is_nested:
                transaction: sa.Transaction = stack.enter_context(connection.begin())
            driver: Any = connection.connection.dbapi_connection
            if self.kind == "sqlite" and not driver.in_transaction:
                # sqlite3 begins only at the first write. Before that, a RELEASE would commit.
                connection.exec_driver_sql("BEGIN")
            if is_nested:
                transaction = stack.enter_context(connection.begin_nested())
            yield transaction


def database_for(database: DatabaseLike | sa.Connection) -> ExistingDatabase:
    if isinstance(database, sa.Connection):
        return BorrowedConnection(database)
    return ExistingDatabase(database)
