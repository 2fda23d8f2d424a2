"""Connects the SQL connectors to a database, and removes row data from its errors.

SQLAlchemy prints a statement's parameters, and databases quote values, so a log would show them.
The errors that we raise keep SQLAlchemy's classes, and have the driver's full error in `orig`.
"""

from __future__ import annotations

import functools
import os
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import sqlalchemy as sa

from npipeline import CheckpointError, ConfigurationError
from npipeline._text import brief
from npipeline.connectors._errors import ConnectorError, MissingDependencyError, MissingFileError
from npipeline.extend.databases import Database, DatabaseLike

# The address and the name of each table to which an open sink may add a column.
_tables_being_changed: list[tuple[str, str]] = []


class Untyped(sa.types.UserDefinedType[Any]):
    """Makes SQLAlchemy pass a value to or from the driver with no conversion and no cast."""

    cache_ok = True


class ExistingDatabase(Database):
    """A database that the user has created. Unlike its base class, it refuses a missing SQLite file."""

    missing_driver_error = MissingDependencyError
    may_create_file = False

    @property
    def is_in_callers_transaction(self) -> bool:
        """Whether the caller, and not this class, decides if what is written now is committed."""
        return False

    @property
    def address(self) -> str:
        """Return text that identifies the database, and stays the same with a new password or driver."""
        url = self.url.set(drivername=self.kind).difference_update_query(["password", "passwd"])
        return self.file or url.render_as_string(hide_password=True)

    def dialect(self) -> sa.Dialect:
        """Return the SQL dialect, with which a statement can be compiled without connecting."""
        return self.url.set(drivername=self.kind).get_dialect()()

    def engine(self) -> AbstractContextManager[sa.Engine]:  # type: ignore[override]
        if self.given_engine is None and self.file and not os.path.isfile(self.file):
            if not self.may_create_file:  # SQLite would create an empty one.
                raise MissingFileError(
                    f"There is no SQLite file {self.file}. Check the path, or create the database "
                    "and its tables first. A SqlSink does that if you pass create=True."
                )
            if not os.path.isdir(folder := os.path.dirname(self.file)):
                raise MissingFileError(
                    f"There is no folder {folder}. Check the path, or create it."
                )
        return super().engine()

    @contextmanager
    def being_changed(self, table: str) -> Iterator[None]:
        """Tell sources that they must not keep a cursor open on `table`, as ALTER would wait for it."""
        _tables_being_changed.append(entry := (self.address, table.lower()))
        try:
            yield
        finally:
            _tables_being_changed.remove(entry)

    def would_block_a_sink(self, query: str) -> bool:
        """Return whether an open cursor could make a sink wait. `query` is SQL, or a table's name."""
        return self.is_being_written or any(
            address == self.address and table in query.lower()
            for address, table in tuple(_tables_being_changed)
        )

    def has_table(self, engine: sa.Engine, name: str, schema: str | None) -> bool:
        with self.turn(), self.connect(engine) as connection:
            return sa.inspect(connection).has_table(name, schema)

    def table(self, engine: sa.Engine, table: str | sa.Table, schema: str | None) -> sa.Table:
        """Return `table` if it is a `Table`. If it is a name, read the definition from the database."""
        if not isinstance(table, str):
            return table
        # SQLAlchemy warns of column types that it lacks, such as xml. We do not use its types.
        warnings.filterwarnings("ignore", category=sa.exc.SAWarning, module=f"{__name__}$")
        metadata = sa.MetaData()
        if self.kind == "mysql":
            sa.event.listen(metadata, "column_reflect", _unescape_mysql_name)
        with self.turn(), self.connect(engine) as connection:
            try:
                return sa.Table(
                    table, metadata, schema=schema, autoload_with=connection, resolve_fks=False
                )
            except sa.exc.NoSuchTableError:
                known = sa.inspect(connection).get_table_names(schema)
        raise ConnectorError(
            f"{self.name} has no table {table!r}, only {brief(known, most_elements=30)}. "
            "Create it first, check its name and schema=, or give a sink create=True."
        )


def _unescape_mysql_name(_inspector: object, _table: object, column: dict[str, Any]) -> None:
    """Undo the doubled backtick that SQLAlchemy leaves when it reads a column's name from SQL text."""
    column["name"] = column["name"].replace("``", "`")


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
        return True  # A source must not keep a cursor open on a connection that others use.

    def turn(self) -> AbstractContextManager[object]:
        return self._lock  # type: ignore[no-any-return]

    @contextmanager
    def connect(self, engine: sa.Engine) -> Iterator[sa.Connection]:
        """Lend the connection for reading, and then roll back to undo any settings that we made."""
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


def require_transactions(connection: sa.Connection, schema: str | None, table: str) -> None:
    """Raise if a MySQL table is kept by an engine that cannot roll back."""
    query = sa.text(
        "SELECT engine FROM information_schema.tables JOIN information_schema.engines USING (engine) "
        "WHERE table_schema = COALESCE(:schema, DATABASE()) AND table_name = :name "
        "AND transactions <> 'YES'"
    )
    if storage := connection.scalar(query, {"schema": schema, "name": table}):
        raise CheckpointError(
            f"The table {table!r} is kept by {storage}, which has no transactions, so a row could "
            "be lost or stored twice. Change it to InnoDB, or write with upsert_on= alone."
        )


_RAISED_BY_USERS_CODE = "a trigger or function raised an error, whose text is in this error's orig"
# The messages of these errors name only tables, columns, constraints and the server's state.
_POSTGRES_WITHOUT_VALUES = ("08", "0A", "21", "23", "25", "28", "3", "40", "42", "5")
_MYSQL_WITHOUT_VALUES = {1048, 1054, 1142, 1143, 1146, 1364, 1451, 1452, 3819, 4025}
# PyMySQL calls these operational, so a policy would retry a bad row, and never set it aside.
_MYSQL_CLASSES = {
    **dict.fromkeys((1364, 3819, 4025), sa.exc.IntegrityError),
    **dict.fromkeys((1292, 1367, 1416, 3140), sa.exc.DataError),
}
_SQLSTATE_CLASSES = {"22": sa.exc.DataError, "23": sa.exc.IntegrityError}
_MYSQL_PLACE = re.compile(r" for (key|column) ('[^']*'|`[^']*`)( at row \d+)?$")
# A value may hold quotes, so this matches from the first quote to the last, or to the end.
_QUOTED = re.compile(r"""(["']).*\1|["'].*""", re.DOTALL)
_AFTER_COLON_OR_NUMBER = re.compile(r"(?<=: ).*|(?<![\w(])[-+]?\d[\w.:+-]*", re.DOTALL)


@contextmanager
def without_data(place: str, kind: str) -> Iterator[None]:
    """Raise the block's database errors again, with `place` and without values in their messages."""
    try:
        yield
    except sa.exc.StatementError as error:
        orig = error.orig
        cause = _safe_message(error, kind)
        message = f"{place}: ({type(orig).__module__}.{type(orig).__name__}) {cause}"
        clean = _error(_class_of(error, kind), message, orig, error.connection_invalidated)
        raise clean.with_traceback(error.__traceback__) from None


def sqlstate(error: sa.exc.StatementError) -> str:
    """Return PostgreSQL's code for the error, or "" if the driver raised it without the server."""
    return _postgres_fields(error.orig)[0]


def mysql_number(error: sa.exc.StatementError) -> int | None:
    first = next(iter(error.orig.args), None) if error.orig else None
    return first if isinstance(first, int) else None


def _error(
    cls: type[sa.exc.StatementError], message: str, orig: BaseException | None, invalidated: bool
) -> sa.exc.StatementError:
    error = cls.__new__(cls)
    sa.exc.StatementError.__init__(error, message, None, None, orig)
    error.connection_invalidated, error.code = invalidated, None
    # SQLAlchemy's own pickling would rebuild the message from `orig`, which has the values.
    vars(error)["__reduce__"] = functools.partial(
        tuple, (_error, (cls, message, orig, invalidated))
    )
    return error


def _class_of(error: sa.exc.StatementError, kind: str) -> type[sa.exc.StatementError]:
    """Return the class to raise. Drivers disagree on the class of a bad row or a lost connection."""
    if kind == "mysql":
        return _MYSQL_CLASSES.get(mysql_number(error) or 0, type(error))
    if kind == "postgresql" and error.connection_invalidated:
        return sa.exc.OperationalError
    if kind == "postgresql":
        return _SQLSTATE_CLASSES.get(sqlstate(error)[:2], type(error))
    return type(error)


def _safe_message(error: sa.exc.StatementError, kind: str) -> str:
    orig = error.orig
    if not isinstance(error, sa.exc.DBAPIError):
        return "a value could not be converted. The cause is in this error's orig"
    if kind == "postgresql":
        code, text, routine = _postgres_fields(orig)
        if routine == "exec_stmt_raise" or code.startswith(("P0", "38", "39")):
            return _RAISED_BY_USERS_CODE
        is_about_connection = not code and isinstance(
            error, sa.exc.OperationalError | sa.exc.InterfaceError
        )
        if is_about_connection or code.startswith(_POSTGRES_WITHOUT_VALUES):
            return text
        return _masked(text)
    if kind == "mysql" and orig is not None and (number := mysql_number(error)) is not None:
        text = str(orig.args[-1])
        if number in (1643, 1644) or getattr(orig, "sqlstate", None) == "45000":
            return _RAISED_BY_USERS_CODE
        is_about_connection = 2000 <= number < 3000 or number in (1044, 1045, 1049)
        if is_about_connection or number in _MYSQL_WITHOUT_VALUES:
            return f"error {number}, {text}"
        tail = found[0] if (found := _MYSQL_PLACE.search(text)) else ""
        return f"error {number}, {_masked(text.removesuffix(tail))}{tail}"
    if kind == "sqlite":
        if getattr(orig, "sqlite_errorname", None) == "SQLITE_CONSTRAINT_TRIGGER":
            return _RAISED_BY_USERS_CODE
        return re.sub(
            r"(with text|path error near|JSON path:) '.*", r"\1 ...", str(orig), flags=re.S
        )
    return _masked(str(orig))


def _postgres_fields(orig: Any) -> tuple[str, str, str | None]:
    """Return the SQLSTATE, the message without its detail, and the server routine that raised it."""
    # This is how pg8000 reports an error.
    if orig.args and isinstance(fields := orig.args[0], dict):
        return fields.get("C", ""), fields.get("M", ""), fields.get("R")
    diagnostic = getattr(orig, "diag", None)
    if diagnostic is None or not diagnostic.sqlstate:
        return "", " ".join(str(orig).split()), None
    return diagnostic.sqlstate, diagnostic.message_primary or "", diagnostic.source_function


def _masked(text: str) -> str:
    """Return `text` with `...` for each number, each quotation, and all that follows a colon."""
    return _AFTER_COLON_OR_NUMBER.sub("...", _QUOTED.sub("...", text))
