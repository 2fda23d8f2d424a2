"""Runs a source's queries, and gives their rows in batches, with values as the driver made them."""

from __future__ import annotations

import itertools
import pickle
import tempfile
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, TypeAlias

import sqlalchemy as sa

from npipeline import ConfigurationError
from npipeline.connectors._errors import ConnectorError, brief
from npipeline.connectors._sql import cursors
from npipeline.connectors._sql.database import ExistingDatabase, Untyped
from npipeline.connectors._sql.failures import without_data
from npipeline.connectors._sql.literals import ExactFloat, JsonString
from npipeline.connectors._sql.ordering import as_single_precision, ordered_columns
from npipeline.connectors._sql.postgres_reading import reading_exactly

Placed: TypeAlias = tuple[dict[str, Any], int, cursors.Mark]
"""A row, where it lies from the saved place, and its mark. Without a cursor, the mark is empty."""
Batch: TypeAlias = Sequence[Placed]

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

    def batches(self, progress: cursors.Progress) -> Generator[Batch]:
        """Reads from `progress.start`. One thread must run it from its first batch to its close."""
        database = self.database
        with without_data(database.name, database.kind), database.engine() as engine:
            table = None if self.table is None else database.table(engine, self.table, self.schema)
            batches = self._read(engine, table, progress)
            if database.is_being_written:
                batches = _read_ahead(batches, database)
            yield from batches

    def _read(
        self, engine: sa.Engine, table: sa.Table | None, progress: cursors.Progress
    ) -> Generator[Batch]:
        with (
            self.database.connect(engine) as connection,
            reading_exactly(connection) if self.database.kind == "postgresql" else nullcontext(),
        ):
            if self.cursor is not None:
                placed = self._after(connection, table, self.cursor, progress)
                with closing(placed):
                    while batch := list(itertools.islice(placed, self.batch_size)):
                        yield batch
                return
            statement = self.query
            if table is not None:  # in order, so that a restart can replay it
                everything = sa.select(*self._everything(table)).select_from(table)
                statement = everything.order_by(*table.primary_key)
            with closing(self._fetch(connection, statement, table, 0)) as fetched:
                for names, rows in fetched:
                    yield [(dict(zip(names, row, strict=False)), cursors.AHEAD, ()) for row in rows]

    def _everything(self, rows: sa.FromClause) -> list[Any]:
        """Only types that the caller declared may convert values: reflected ones round them."""
        is_text = isinstance(self.table, str) or isinstance(self.query, sa.TextClause)
        details = [
            sa.type_coerce(_detail_of(column), Untyped()).label(f"npipeline_detail_{number}")
            for number, column in enumerate(self._inexact_columns(rows))
        ]
        return [sa.text("*") if is_text else rows, *details]

    def _inexact_columns(self, table: sa.FromClause | None) -> list[Any]:
        """MySQL sends six digits of a FLOAT, and a TIMESTAMP as a local time that may come twice."""
        if self.database.kind != "mysql" or not isinstance(table, sa.Table):
            return []
        return [column for column in table.c if isinstance(column.type, sa.FLOAT | sa.TIMESTAMP)]

    def _after(
        self,
        connection: sa.Connection,
        table: sa.Table | None,
        cursor: str,
        progress: cursors.Progress,
    ) -> Generator[Placed]:
        """Holds each row back until the next one is known to differ from it."""
        rows, names = self._ordered_by(table, cursor)
        kind, start, lag = self.database.kind, progress.start, progress.lag
        columns = ordered_columns(connection, kind, rows, names, self.parameters)
        if kind == "sqlite" and start.after is not None:
            cursors.require_sqlite_times_in_order(
                connection, columns[0], cursor, start.after[0], lag, self.parameters
            )
        may_be_null = table is None or bool(table.c[cursor].nullable)
        everything, extra = self._everything(rows), len(names) + 1
        for statement in cursors.statements(rows, everything, columns, may_be_null, start, lag):
            held: Placed | None = None
            with closing(self._fetch(connection, statement, table, extra)) as fetched:
                for columns_read, row in _one_by_one(fetched):
                    mark = tuple(
                        None if value is None else column.saved(value)
                        for column, value in zip(columns, row[-extra:-1], strict=True)
                    )
                    cursors.require_order(mark, held and held[2], names, kind)
                    if held is not None:
                        yield held
                    elif mark[0] is not None:
                        if start.after is not None:
                            cursors.require_comparable(start.after[0], mark[0], cursor, kind)
                        if self.lag:
                            cursors.moved_back(mark[0], self.lag)  # fails now, not in the next job
                    held = dict(zip(columns_read, row, strict=False)), row[-1], mark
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
        self, connection: sa.Connection, statement: Any, table: sa.Table | None, extra: int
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
            inexact = self._inexact_columns(table)
            own = names[: len(names) - extra - len(inexact)]
            details = {
                own.index(column.name): number
                for number, column in enumerate(inexact, len(own))
                if column.name in own  # `*` leaves out an invisible column
            }
            for rows in result.partitions(self.batch_size):
                if special:
                    yield own, [_kept(row, special) for row in rows]
                else:
                    yield own, [_with_details(row, details) for row in rows] if details else rows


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


def _detail_of(column: Any) -> Any:
    """A FLOAT as a double. For a TIMESTAMP, whether its local time would name an earlier instant."""
    if isinstance(column.type, sa.FLOAT):
        return column.op("+")(sa.literal_column("0e0"))
    return sa.func.unix_timestamp(column) > sa.func.unix_timestamp(sa.func.concat(column))


def _with_details(row: Any, details: dict[int, int]) -> list[Any]:
    """`details` says, for each inexact column of the row, where its detail is."""
    values = list(row)
    for number, place in details.items():
        value, detail = row[number], row[place]
        if type(value) is float and as_single_precision(value) != detail:
            values[number] = ExactFloat.of(value, repr(detail))
        elif type(value) is datetime and detail:
            values[number] = value.replace(fold=1)
    return values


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
