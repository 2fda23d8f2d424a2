"""Runs a source's queries, and gives their rows in batches, with values as the driver made them."""

from __future__ import annotations

import functools
import itertools
import pickle
import tempfile
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeAlias

import sqlalchemy as sa

from npipeline import ConfigurationError
from npipeline.connectors._errors import ConnectorError, brief
from npipeline.connectors._sql.cursors import Place, moved_back, require_order, storable, stretches
from npipeline.connectors._sql.database import ExistingDatabase
from npipeline.connectors._sql.failures import without_data
from npipeline.connectors._sql.literals import JsonString

Batch: TypeAlias = Sequence[tuple[dict[str, Any], Place | None]]
"""Rows, each with the place just after it if there is a cursor."""

_POSTGRES_JSON_TYPES = (114, 3802)
_POSTGRES_BYTES_TYPES = (17, 1001)


@dataclass(frozen=True)
class Reader:
    """What a `SqlSource` reads. `query` is ready for SQLAlchemy."""

    database: ExistingDatabase
    query: Any
    table: str | sa.Table | None
    schema: str | None
    parameters: Mapping[str, Any]
    batch_size: int
    cursor: str | None
    key: list[str] | None
    lag: float | timedelta | None

    def batches(self, start: Place) -> Generator[Batch]:
        """Blocks. One thread must run it from its first batch to its close."""
        database = self.database
        with without_data(database.name, database.kind), database.engine() as engine:
            table = None if self.table is None else database.table(engine, self.table, self.schema)
            batches = self._read(engine, table, start)
            if database.is_being_written:
                batches = _read_ahead(batches, database)
            yield from batches

    def _read(self, engine: sa.Engine, table: sa.Table | None, start: Place) -> Generator[Batch]:
        with self.database.connect(engine) as connection:
            if engine.driver == "psycopg":
                sa.event.listen(connection, "before_cursor_execute", _keep_odd_times_as_text)
            if self.cursor is not None:
                placed = self._after(connection, table, self.cursor, start)
                with closing(placed):
                    while batch := list(itertools.islice(placed, self.batch_size)):
                        yield batch
                return
            statement = self.query
            if table is not None:  # in order, so that a restart can replay it
                everything = sa.select(self._everything(table)).select_from(table)
                statement = everything.order_by(*table.primary_key)
            with closing(self._fetch(connection, statement, 0)) as fetched:
                for names, rows in fetched:
                    yield [(dict(zip(names, row, strict=True)), None) for row in rows]

    def _everything(self, rows: sa.FromClause) -> Any:
        """Only types that the caller declared may convert values: reflected ones round them."""
        is_text = isinstance(self.table, str) or isinstance(self.query, sa.TextClause)
        return sa.text("*") if is_text else rows

    def _after(
        self, connection: sa.Connection, table: sa.Table | None, cursor: str, start: Place
    ) -> Generator[tuple[dict[str, Any], Place]]:
        """Holds each row back until the next one is known to differ from it."""
        rows, names = self._ordered_by(table, cursor)
        columns = [rows.c[name] for name in names]
        kind, place = self.database.kind, start
        for stretch in stretches(rows, self._everything(rows), columns, start, self.lag):
            held, before = None, None
            with closing(self._fetch(connection, stretch.statement, len(names))) as fetched:
                for columns_read, row in _one_by_one(fetched):
                    mark = tuple(storable(value, kind) for value in row[-len(names) :])
                    require_order(mark, before, names)
                    if held is not None:
                        yield held
                    elif self.lag and mark[0] is not None:
                        moved_back(mark[0], self.lag)  # fails now, not in the next job
                    if stretch.kind == "nulls":
                        place = Place(start.after, mark[1:] or None)
                    else:
                        place = Place(mark if stretch.kind == "new" else start.after, "all")
                    held, before = (dict(zip(columns_read, row, strict=False)), place), mark
            if held is not None:
                yield held

    def _ordered_by(self, table: sa.Table | None, cursor: str) -> tuple[sa.FromClause, list[str]]:
        """What to select from, and the names of the cursor and the key."""
        key = self.key or ([] if table is None else [column.key for column in table.primary_key])
        names = list(dict.fromkeys([cursor, *key]))
        if table is not None:
            rows: sa.FromClause = table
        elif isinstance(self.query, sa.TextClause):
            rows = self.query.columns(*map(sa.column, names)).subquery("npipeline_rows")
        else:
            rows = self.query.subquery("npipeline_rows")
        if unknown := [name for name in names if name not in rows.c]:
            raise ConfigurationError(
                f"{self.database.name}: cursor= or key= names {unknown}. Choose from "
                f"{brief(rows.c.keys())}."
            )
        return rows, names

    def _fetch(
        self, connection: sa.Connection, statement: Any, extra: int
    ) -> Generator[tuple[list[str], Sequence[Any]]]:
        """The names of the columns but the last `extra`, with each batch of rows."""
        options = {"yield_per": self.batch_size}
        with connection.execute(statement, self.parameters, execution_options=options) as result:
            names = [str(name) for name in result.keys()]  # noqa: SIM118 (it is no dict)
            if len(set(names)) < len(names):
                raise ConnectorError(
                    f"{self.database.name}: the query gives duplicate columns, {brief(names)}. "
                    "Name them apart with AS."
                )
            special = self.database.kind == "postgresql" and _special_columns(result)
            for rows in result.partitions(self.batch_size):
                kept = [_kept(row, special) for row in rows] if special else rows
                yield names[: len(names) - extra], kept


def _one_by_one(fetched: Iterator[tuple[list[str], Sequence[Any]]]) -> Iterator[Any]:
    return ((names, row) for names, rows in fetched for row in rows)


def _special_columns(result: sa.CursorResult[Any]) -> list[int]:
    described = getattr(result.cursor, "description", None) or ()
    types = _POSTGRES_JSON_TYPES + _POSTGRES_BYTES_TYPES
    return [number for number, column in enumerate(described) if column[1] in types]


def _kept(row: Any, columns: list[int]) -> list[Any]:
    """Marks JSON's strings, and makes bytes of psycopg2's memoryviews, which cannot be copied."""
    values = list(row)
    for number in columns:
        values[number] = _lasting(values[number])
    return values


def _lasting(value: Any) -> Any:
    if isinstance(value, list) and any(isinstance(member, memoryview) for member in value):
        return [_lasting(member) for member in value]
    if isinstance(value, memoryview):
        return bytes(value)
    return JsonString(value) if type(value) is str else value


def _keep_odd_times_as_text(_connection: object, cursor: Any, *_: object) -> None:
    """psycopg would end the whole stream at one time that Python lacks, such as `infinity`."""
    for name in ("date", "time", "timetz", "timestamp", "timestamptz", "interval"):
        oid = cursor.adapters.types[name].oid
        strict = cursor.adapters.get_loader(oid, 0)
        cursor.adapters.register_loader(oid, _tolerant(strict))


@functools.cache
def _tolerant(strict: Any) -> Any:
    import psycopg

    class TolerantLoader(psycopg.adapt.Loader):
        def __init__(self, oid: int, context: Any = None) -> None:
            super().__init__(oid, context)
            self._load = strict(oid, context).load

        def load(self, data: Any) -> Any:
            try:
                return self._load(data)
            except psycopg.DataError:
                return bytes(data).decode()

    return TolerantLoader


def _read_ahead(batches: Generator[Batch], database: ExistingDatabase) -> Generator[Batch]:
    """Moves the result to a private file: an open SQLite cursor would lock the sink out."""
    with closing(batches), tempfile.TemporaryFile() as spool:
        count = 0
        with database.turn():
            for batch in batches:
                pickle.dump(batch, spool)
                count += 1
        spool.seek(0)
        for _ in range(count):
            yield pickle.load(spool)
