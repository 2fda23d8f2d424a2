"""Runs a source's queries, and returns their rows in batches.

Values are those that the driver gives, unless it would drop a part of one. For PostgreSQL we then
give the driver our own loaders, which see the server's text. For MySQL we select an extra column.
"""

from __future__ import annotations

import functools
import itertools
import pickle
import re
import tempfile
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, TypeAlias

import sqlalchemy as sa

from npipeline import ConfigurationError
from npipeline._text import brief
from npipeline.connectors._errors import ConnectorError
from npipeline.connectors._sql import cursors
from npipeline.connectors._sql.cursors import as_single_precision, ordered_columns
from npipeline.connectors._sql.database import ExistingDatabase, Untyped, without_data
from npipeline.connectors._sql.literals import (
    JSON_NULL,
    ExactFloat,
    Interval,
    JsonString,
    json_with_digits,
)

FetchedRow: TypeAlias = tuple[dict[str, Any], int, cursors.SortKey]
"""A row, how it compares with the saved position, and its sort key (empty without a cursor)."""
Batch: TypeAlias = Sequence[FetchedRow]

_POSTGRES_BYTES_TYPES = (17, 1001)


@dataclass(frozen=True)
class QueryReader:
    """Runs the query of one `SqlSource`. The fields are that source's arguments, once checked."""

    database: ExistingDatabase
    query: Any
    table: str | sa.Table | None
    schema: str | None
    parameters: Mapping[str, Any]
    batch_size: int
    cursor: str | None
    key: list[str] | None
    lag: float | timedelta | None

    def batches(self, tracker: cursors.CursorTracker) -> Generator[Batch]:
        """Yield the rows after `tracker.start`. One thread must run this generator from start to close."""
        database = self.database
        with without_data(database.name, database.kind), database.engine() as engine:
            table = None if self.table is None else database.table(engine, self.table, self.schema)
            batches = self._read(engine, table, tracker)
            if database.would_block_a_sink(str(self.query if table is None else table.name)):
                batches = _read_ahead(batches, database)
            yield from batches

    def _read(
        self, engine: sa.Engine, table: sa.Table | None, tracker: cursors.CursorTracker
    ) -> Generator[Batch]:
        with (
            self.database.connect(engine) as connection,
            reading_exactly(connection) if self.database.kind == "postgresql" else nullcontext(),
        ):
            if self.cursor is not None:
                in_order = self._in_cursor_order(connection, table, self.cursor, tracker)
                with closing(in_order):
                    while batch := list(itertools.islice(in_order, self.batch_size)):
                        yield batch
                return
            statement = self.query
            if table is not None:  # A restart can replay the table only if the order is fixed.
                selected = sa.select(*self._selected(table)).select_from(table)
                statement = selected.order_by(*table.primary_key)
            with closing(self._fetch(connection, statement, table, 0)) as fetched:
                for names, rows in fetched:
                    yield [(dict(zip(names, row, strict=False)), cursors.AHEAD, ()) for row in rows]

    def _selected(self, rows: sa.FromClause) -> list[Any]:
        """Return the columns to select. We avoid reflected types, since those would round the values."""
        is_text = isinstance(self.table, str) or isinstance(self.query, sa.TextClause)
        details = [
            sa.type_coerce(_detail_of(column), Untyped()).label(f"npipeline_detail_{number}")
            for number, column in enumerate(self._inexact_columns(rows))
        ]
        return [sa.text("*") if is_text else rows, *details]

    def _inexact_columns(self, table: sa.FromClause | None) -> list[Any]:
        """Return the columns that MySQL sends inexactly: FLOAT (six digits) and TIMESTAMP (local time)."""
        if self.database.kind != "mysql" or not isinstance(table, sa.Table):
            return []
        return [column for column in table.c if isinstance(column.type, sa.FLOAT | sa.TIMESTAMP)]

    def _in_cursor_order(
        self,
        connection: sa.Connection,
        table: sa.Table | None,
        cursor: str,
        tracker: cursors.CursorTracker,
    ) -> Generator[FetchedRow]:
        """Yield rows in cursor order. We hold each back until we know that the next has another sort
        key.
        """
        rows, names = self._ordered_by(table, cursor)
        kind, start, lag = self.database.kind, tracker.start, tracker.lag
        columns = ordered_columns(connection, kind, rows, names, self.parameters)
        if kind == "sqlite" and start.after is not None:
            cursors.require_sqlite_times_in_order(
                connection, columns[0], cursor, start.after[0], lag, self.parameters
            )
        may_be_null = table is None or bool(table.c[cursor].nullable)
        selected, extra = self._selected(rows), len(names) + 1
        for statement in cursors.statements(rows, selected, columns, may_be_null, start, lag):
            held: FetchedRow | None = None
            with closing(self._fetch(connection, statement, table, extra)) as fetched:
                for columns_read, row in ((read, row) for read, some in fetched for row in some):
                    sort_key = tuple(
                        None if value is None else column.saved(value)
                        for column, value in zip(columns, row[-extra:-1], strict=True)
                    )
                    cursors.require_order(sort_key, held and held[2], names, kind)
                    if held is not None:
                        yield held
                    elif sort_key[0] is not None:
                        if start.after is not None:
                            cursors.require_comparable(start.after[0], sort_key[0], cursor, kind)
                        if self.lag:
                            # A lag that does not fit the cursor must fail in this job, and not in the
                            # next.
                            cursors.moved_back(sort_key[0], self.lag)
                    held = dict(zip(columns_read, row, strict=False)), row[-1], sort_key
            if held is not None:
                yield held

    def _ordered_by(self, table: sa.Table | None, cursor: str) -> tuple[sa.FromClause, list[str]]:
        """Return the table or subquery to select from, and the names of the cursor and key columns."""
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
                f"{brief(rows.c.keys(), most_elements=30)}."
            )
        return rows, names

    def _fetch(
        self, connection: sa.Connection, statement: Any, table: sa.Table | None, extra: int
    ) -> Generator[tuple[list[str], Sequence[Any]]]:
        """Yield each batch of rows with the column names. The last `extra` columns get no name."""
        options = {"yield_per": self.batch_size}
        with connection.execute(statement, self.parameters, execution_options=options) as result:
            names = [str(name) for name in result.keys()]  # noqa: SIM118 (it is no dict)
            if len(set(names)) < len(names):
                raise ConnectorError(
                    f"{self.database.name}: the query gives duplicate columns, "
                    f"{brief(names, most_elements=30)}. Name them apart with AS."
                )
            special = self.database.kind == "postgresql" and _special_columns(result)
            inexact = self._inexact_columns(table)
            own = names[: len(names) - extra - len(inexact)]
            details = {
                own.index(column.name): number
                for number, column in enumerate(inexact, len(own))
                if column.name in own  # `*` leaves out an invisible column.
            }
            for rows in result.partitions(self.batch_size):
                if special:
                    yield own, [_with_portable_values(row, special) for row in rows]
                else:
                    yield own, [_with_details(row, details) for row in rows] if details else rows


def _special_columns(result: sa.CursorResult[Any]) -> list[int]:
    described = getattr(result.cursor, "description", None) or ()
    types = _JSON + _POSTGRES_BYTES_TYPES
    return [number for number, column in enumerate(described) if column[1] in types]


def _with_portable_values(row: Any, columns: list[int]) -> list[Any]:
    """Wrap JSON strings in `JsonString`, and convert psycopg2's memoryviews, which cannot be copied."""
    values = list(row)
    for number in columns:
        values[number] = _portable(values[number])
    return values


def _portable(value: Any) -> Any:
    if isinstance(value, list) and any(isinstance(member, memoryview) for member in value):
        return [_portable(member) for member in value]
    if isinstance(value, memoryview):
        return bytes(value)
    return JsonString(value) if type(value) is str else value


def _detail_of(column: Any) -> Any:
    """Return the SQL for what MySQL leaves out: a FLOAT's full digits, or a TIMESTAMP's `fold`."""
    if isinstance(column.type, sa.FLOAT):
        return column.op("+")(sa.literal_column("0e0"))
    return sa.func.unix_timestamp(column) > sa.func.unix_timestamp(sa.func.concat(column))


def _with_details(row: Any, details: dict[int, int]) -> list[Any]:
    """Restore the row's inexact values. `details` maps the index of each to that of its extra column."""
    values = list(row)
    for number, place in details.items():
        value, detail = row[number], row[place]
        if type(value) is float and as_single_precision(value) != detail:
            values[number] = ExactFloat.of(value, repr(detail))
        elif type(value) is datetime and detail:
            values[number] = value.replace(fold=1)
    return values


def _read_ahead(batches: Generator[Batch], database: ExistingDatabase) -> Generator[Batch]:
    """Copy the result to a temporary file first, since an open cursor would lock a sink out."""
    with closing(batches), tempfile.TemporaryFile() as spool:
        count = 0
        with database.turn():
            for batch in batches:
                pickle.dump(batch, spool)
                count += 1
        spool.seek(0)
        for _ in range(count):
            yield pickle.load(spool)


Load: TypeAlias = Callable[[int, str], Any]
"""The driver's own function that parses the server's text, given the OID (number) of its type."""

_JSON, _INTERVAL = (114, 3802), 1186
_MEMBER_TYPES = {199: 114, 3807: 3802, 1187: _INTERVAL}
_DATES = (1082, 1114, 1184)
_TIMES = (*_DATES, 1083, 1266)
_ARRAYS_AND_RANGES_OF_TIMES = (1182, 1183, 1115, 1185, 1270, 3908, 3910, 3912, 3909, 3911, 3913)
# These are arrays of booleans, bytes, characters, numbers, text, network addresses and UUIDs.
_OTHER_ARRAYS = (
    *(1000, 1001, 1002, 1003, 1005, 1007, 1009, 1014, 1015, 1016),
    *(1021, 1022, 1028, 1231, 651, 791, 1040, 1041, 2951),
)
_INEXACT_TYPES = {
    *_JSON,
    _INTERVAL,
    *_MEMBER_TYPES,
    *_TIMES,
    *_ARRAYS_AND_RANGES_OF_TIMES,
    *_OTHER_ARRAYS,
}

_HYPHEN, _LETTER_C = b"-C"
_MAY_HOLD_A_FLOAT = re.compile(r"\d[.eE]")
_TIME_THAT_PYTHON_LACKS = re.compile(r"infinity|BC|(?<!:)24:00:00|\d{5}-\d\d-")
# This matches the intervals that a `timedelta` holds exactly.
_PLAIN_INTERVAL = re.compile(r"(\d+ days? ?)?(([01]\d|2[0-3]):\d\d:[\d.]+)?")
_ARRAY_MEMBER = re.compile(r'"((?:[^"\\]|\\.)*+)"|([^,]+)', re.DOTALL)


def _read(load: Load, oid: int, text: str) -> Any:
    if oid in _TIMES:
        return text if _TIME_THAT_PYTHON_LACKS.search(text) else load(oid, text)
    if oid in _JSON:
        return _json(load(oid, text), text)
    if oid == _INTERVAL:
        return _interval(load, text)
    if text.startswith("[") and "]={" in text:  # The array's first index is not 1.
        return text
    if oid not in _MEMBER_TYPES:
        return load(oid, text)
    if text.startswith("{{"):  # As lists, the array's dimensions would look like JSON's own arrays.
        return text
    return [
        None
        if bare == "NULL"
        else _read(load, _MEMBER_TYPES[oid], bare or re.sub(r"(?s)\\(.)", r"\1", quoted))
        for quoted, bare in _ARRAY_MEMBER.findall(text[1:-1])
    ]


def _json(value: Any, text: str) -> Any:
    if value is None:
        return JSON_NULL
    if not _MAY_HOLD_A_FLOAT.search(text):
        return value
    exact = json_with_digits(text)
    # The values differ if the Engine has its own json_deserializer.
    return exact if exact == value else value


def _interval(load: Load, text: str) -> Any:
    try:
        value = None if "infinity" in text else load(_INTERVAL, text)
    except OverflowError:
        return text
    if not isinstance(value, timedelta):
        return text
    return value if _PLAIN_INTERVAL.fullmatch(text) else Interval.of(value, text)


@contextmanager
def reading_exactly(connection: sa.Connection) -> Iterator[None]:
    """Use our loaders for the PostgreSQL queries in the block, and then remove them."""
    # Some hosts set this to 0, and the server then rounds each float that it sends.
    connection.exec_driver_sql("SET LOCAL extra_float_digits = 3")
    driver = connection.dialect.driver
    with ExitStack() as stack:
        if driver == "pg8000":
            _pg8000_loaders(connection.connection.driver_connection, stack)
        elif register := {"psycopg": _psycopg_loaders, "psycopg2": _psycopg2_loaders}.get(driver):
            sa.event.listen(connection, "before_cursor_execute", register)
            stack.callback(sa.event.remove, connection, "before_cursor_execute", register)
        yield


def _pg8000_loaders(driver: Any, stack: ExitStack) -> None:
    """Replace pg8000's loaders until `stack` closes, since the connection may be reused."""
    own = {oid: driver.pg_types[oid] for oid in _INEXACT_TYPES}
    for oid in own:
        driver.register_in_adapter(oid, functools.partial(_read, lambda o, text: own[o](text), oid))
        stack.callback(driver.register_in_adapter, oid, own[oid])


def _psycopg2_loaders(_connection: object, cursor: Any, *_: object) -> None:
    from psycopg2 import extensions  # type: ignore[import-untyped,unused-ignore]

    own = extensions.string_types | cursor.connection.string_types

    def read(oid: int, text: str | None, cursor: Any) -> Any:
        # psycopg2 would read `infinity` as the year 9999, also inside an array or a range.
        if text is None or (
            oid in _ARRAYS_AND_RANGES_OF_TIMES and _TIME_THAT_PYTHON_LACKS.search(text)
        ):
            return text
        return _read(lambda oid, text: own[oid](text, cursor), oid, text)

    for oid in _INEXACT_TYPES & own.keys():
        caster = extensions.new_type((oid,), "NPIPELINE", functools.partial(read, oid))
        extensions.register_type(caster, cursor)


def _psycopg_loaders(_connection: object, cursor: Any, *_: object) -> None:
    for oid in _INEXACT_TYPES:
        if cursor.adapters.get_loader(oid, 0) is not None:
            cursor.adapters.register_loader(oid, _psycopg_loader(oid in _DATES))


@functools.cache
def _psycopg_loader(is_for_dates: bool) -> Any:
    import psycopg

    class ExactLoader(psycopg.adapt.Loader):
        def __init__(self, oid: int, context: Any = None) -> None:
            super().__init__(oid, context)
            connection = context.connection
            self._encoding = connection.info.encoding
            self._own = {
                each: connection.adapters.get_loader(each, 0)(each, context).load
                for each in (oid, _MEMBER_TYPES.get(oid, oid))
            }

        def load(self, data: Any) -> Any:
            text = str(data, self._encoding)
            try:
                return _read(self._load, self.oid, text)
            except psycopg.DataError:  # Raising this would end the whole stream.
                return text

        def _load(self, oid: int, text: str) -> Any:
            # psycopg reads JSON as UTF-8, whatever the connection's encoding.
            return self._own[oid](text.encode("utf-8" if oid in _JSON else self._encoding))

    class DateLoader(ExactLoader):
        def load(self, data: Any) -> Any:
            # Most dates have a year of four digits and no "BC", and need no closer look.
            if data[4] == _HYPHEN and data[-1] != _LETTER_C:
                try:
                    return self._own[self.oid](data)
                except psycopg.DataError:
                    pass
            return super().load(data)

    return DateLoader if is_for_dates else ExactLoader
