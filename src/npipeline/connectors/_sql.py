"""Reads and writes databases, through SQLAlchemy."""

from __future__ import annotations

import itertools
import os
import pickle
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, Self, TypeAlias

from npipeline import ConfigurationError, FailedItem, PipelineContext, SourceNode
from npipeline.connectors._errors import (
    ConnectorError,
    MissingDependencyError,
    MissingFileError,
    Unfit,
    brief,
    import_extra,
    require_positive,
)
from npipeline.connectors._files import Row
from npipeline.connectors._rows import (
    as_mapping,
    columns_option,
    row_builder,
    rows_of,
    unexpected_column,
)

if TYPE_CHECKING:
    from collections.abc import Generator

    import sqlalchemy as sa

    DatabaseLike: TypeAlias = str | os.PathLike[str] | sa.URL | sa.Engine

_sqlite_files_being_written: list[str] = []


class _Database:
    """An engine of the caller's, or the URL for one of our own. A bare path is a SQLite file."""

    def __init__(self, database: DatabaseLike) -> None:
        import_extra("sqlalchemy", "sql", "A SQL connector")
        import sqlalchemy as sa

        self._engine = database if isinstance(database, sa.Engine) else None
        if isinstance(database, sa.Engine | sa.URL):
            self._url = database.url if isinstance(database, sa.Engine) else database
        elif not isinstance(database, str | os.PathLike):
            raise ConfigurationError(
                "The database is a URL, the path of a SQLite file or a sync SQLAlchemy Engine, "
                f"not a {type(database).__name__}."
            )
        elif "://" not in os.fspath(database):
            self._url = sa.URL.create("sqlite", database=os.path.expanduser(database))
        else:
            try:
                self._url = sa.make_url(os.fspath(database))
                self._url.get_dialect()
            except (sa.exc.ArgumentError, ValueError):
                # The URL is not shown, as it may hold a password.
                raise ConfigurationError(
                    "SQLAlchemy does not know this database URL. Write it like "
                    "postgresql+psycopg://user:password@host/name."
                ) from None
        self.name = self._url.set(query={}).render_as_string(hide_password=True)
        self.is_sqlite = self._url.get_backend_name() == "sqlite"
        path = self._url.database
        is_file = self.is_sqlite and path != ":memory:" and "uri" not in self._url.query
        self.file = os.path.realpath(path) if is_file and path else None

    @contextmanager
    def engine(self) -> Iterator[sa.Engine]:
        import sqlalchemy as sa

        if self._engine is not None:
            yield self._engine
            return
        if self.file is not None and not os.path.isfile(self.file):  # SQLite would create it, empty
            raise MissingFileError(
                f"There is no SQLite file {self.file}. Check the path, or create the database and "
                "its tables first."
            )
        try:
            engine = sa.create_engine(self._url, pool_pre_ping=True)
        except ImportError as error:
            raise MissingDependencyError(
                f"{self.name} needs the driver {error.name}. Install it with pip; for PostgreSQL, "
                'run pip install "psycopg[binary]" and start the URL with postgresql+psycopg://.'
            ) from error
        try:
            yield engine
        finally:
            engine.dispose()

    def table(self, engine: sa.Engine, table: str | sa.Table, schema: str | None) -> sa.Table:
        import sqlalchemy as sa

        if not isinstance(table, str):
            return table
        try:
            return sa.Table(
                table, sa.MetaData(), schema=schema, autoload_with=engine, resolve_fks=False
            )
        except sa.exc.NoSuchTableError:
            known = sa.inspect(engine).get_table_names(schema)
            raise ConnectorError(
                f"{self.name} has no table {table!r}, only {brief(known)}. Create it first, or "
                "check its name and schema=."
            ) from None


class SqlSource(SourceNode[Row]):
    """The rows of a query, or of a whole `table`: dicts, or instances of `row_type`.

    `query` is SQL text with `:name` for each of the `parameters`, or a SQLAlchemy statement.
    """

    on_restart = "replay"

    def __init__(
        self,
        database: DatabaseLike,
        query: str | sa.Executable | None = None,
        row_type: type[Row] | None = None,
        *,
        table: str | sa.Table | None = None,
        schema: str | None = None,
        parameters: Mapping[str, Any] | None = None,
        batch_size: int = 1000,
    ) -> None:
        self._database = _Database(database)
        if (query is None) == (table is None):
            raise ConfigurationError("SqlSource takes either a query or table=. Pass one of them.")
        if isinstance(query, str) and query.isidentifier():
            raise ConfigurationError(f"{query!r} is not a query. Pass table={query!r}.")
        self._query, self._table, self._schema = query, table, schema
        self._parameters = dict(parameters or {})
        self._build = row_builder(row_type)
        self._batch_size = require_positive("batch_size", batch_size)

    def open_stream(self, context: PipelineContext) -> Iterator[Row | FailedItem]:
        name, batches = self._database.name, self._batches()
        if self._database.file in _sqlite_files_being_written:
            batches = _read_ahead(batches)
        with closing(batches):
            for number, record in enumerate(itertools.chain.from_iterable(batches), 1):
                try:
                    row = self._build(record)
                except Unfit as unfit:
                    item = {"database": name, "row": number, "raw": record}
                    row = FailedItem(item, unfit.at(f"{name}, row {number}"))
                yield row

    def _batches(self) -> Generator[list[dict[str, Any]]]:
        with self._database.engine() as engine:
            statement = self._statement(engine)
            with (
                engine.connect() as connection,
                connection.execution_options(yield_per=self._batch_size).execute(
                    statement, self._parameters
                ) as result,
            ):
                names = [str(name) for name in result.keys()]  # noqa: SIM118 (it is no dict)
                if len(set(names)) < len(names):
                    raise ConnectorError(
                        f"{self._database.name}: the query gives duplicate columns, "
                        f"{brief(names)}. Name them apart with AS."
                    )
                for rows in result.partitions(self._batch_size):
                    yield [dict(zip(names, row, strict=True)) for row in rows]

    def _statement(self, engine: sa.Engine) -> Any:
        import sqlalchemy as sa

        if self._table is None:
            return sa.text(self._query) if isinstance(self._query, str) else self._query
        table = self._database.table(engine, self._table, self._schema)
        return table.select().order_by(*table.primary_key)  # so that a restart can replay it


def _read_ahead(batches: Generator[list[Any]]) -> Generator[list[Any]]:
    """Moves the result to a private file: an open SQLite cursor would lock the sink out."""
    with closing(batches), tempfile.TemporaryFile() as spool:
        count = 0
        for batch in batches:
            pickle.dump(batch, spool)
            count += 1
        spool.seek(0)
        for _ in range(count):
            yield pickle.load(spool)


class SqlSink:
    """Inserts a row, or a list of rows, into an existing table in one transaction.

    With `upsert_on`, a row whose values in those columns exist already updates that row. The
    database's errors are raised as SQLAlchemy's, for a policy to match.
    """

    def __init__(
        self,
        database: DatabaseLike,
        table: str | sa.Table,
        *,
        upsert_on: str | Sequence[str] | None = None,
        schema: str | None = None,
    ) -> None:
        self._database = _Database(database)
        self._table_given, self._schema = table, schema
        keys = [upsert_on] if isinstance(upsert_on, str) else upsert_on
        self._keys = [] if keys is None else columns_option("upsert_on", keys)
        # SQLite has one writer at a time, and gives up on a long wait for its turn.
        self._turn = threading.Lock() if self._database.is_sqlite else nullcontext()
        self._entries: list[ExitStack] = []

    def __enter__(self) -> Self:
        from npipeline.connectors._sql_values import binder

        with ExitStack() as stack:
            self._engine = stack.enter_context(self._database.engine())
            self._table = self._database.table(self._engine, self._table_given, self._schema)
            self._binders = {
                column.key: binder(column.type, self._database.is_sqlite)
                for column in self._table.columns
            }
            self._place = f"{self._database.name}, table {self._table.name!r}"
            self._check_upsert()
            if self._database.file is not None:
                _sqlite_files_being_written.append(self._database.file)
                stack.callback(_sqlite_files_being_written.remove, self._database.file)
            self._entries.append(stack.pop_all())
        return self

    def __exit__(self, *_: object) -> None:
        self._entries.pop().close()

    def __call__(self, item: Any) -> None:
        if not self._entries:
            raise ConnectorError(
                "This SqlSink is not open. Pass it to add_sink() itself, or call it inside `with`."
            )
        try:
            records = [self._record(row) for row in rows_of(item)]
        except Unfit as unfit:
            raise unfit.at(self._place) from None
        with self._turn, self._engine.begin() as connection:
            # One statement has one set of columns: SQLAlchemy would drop those that the first row lacks.
            for columns, alike in itertools.groupby(records, dict.keys):
                connection.execute(self._statement(list(columns)), list(alike))

    def _check_upsert(self) -> None:
        if self._keys and self._engine.dialect.name not in ("sqlite", "postgresql"):
            raise ConfigurationError(
                f"{self._place}: upsert_on works with SQLite and PostgreSQL only. Leave it out."
            )
        if unknown := [key for key in self._keys if key not in self._binders]:
            raise ConfigurationError(
                f"{self._place}: upsert_on names {unknown}. Choose from {brief(list(self._binders))}."
            )

    def _record(self, item: Any) -> dict[str, Any]:
        row = as_mapping(item)
        if not row.keys() <= self._binders.keys():
            raise unexpected_column(row, self._binders, "add it to the table")
        for key in self._keys:
            if row.get(key) is None:  # NULL conflicts with nothing, so a retry would repeat the row
                raise Unfit("upsert_on needs a value here. Give every row its key.", key)
        record = {}
        for name, value in row.items():
            try:
                record[name] = None if value is None else self._binders[name](value)
            except Unfit as unfit:
                raise Unfit(unfit.problem, name) from None
        return record

    def _statement(self, columns: list[str]) -> Any:
        if not self._keys:
            return self._table.insert()
        from sqlalchemy.dialects import postgresql, sqlite

        insert = (sqlite if self._database.is_sqlite else postgresql).insert(self._table)
        keys = [self._table.columns[key] for key in self._keys]
        changes = {name: insert.excluded[name] for name in columns if name not in self._keys}
        if not changes:
            return insert.on_conflict_do_nothing(index_elements=keys)
        return insert.on_conflict_do_update(index_elements=keys, set_=changes)
