"""Inserts, upserts and deletes the rows of one table, with what each database needs to do that right."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from operator import itemgetter
from types import NoneType
from typing import Any, TypeAlias
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.dialects import mysql, postgresql, sqlite

from npipeline import ConfigurationError
from npipeline._text import brief
from npipeline.connectors._errors import InvalidValue
from npipeline.connectors._rows import as_columns, unexpected_column
from npipeline.connectors._sql import bulk
from npipeline.connectors._sql.database import Untyped, mysql_number, sqlstate
from npipeline.connectors._sql.values import (
    DeletedKey,
    WriteOptions,
    bind_value,
    converts_itself,
    is_number_or_time,
    stored_type,
    unchanged_classes,
)

BoundRecord: TypeAlias = dict[str, Any]
"""A row whose values are ready for the driver. Its keys are the names of bound parameters."""

_DELETES = "npipeline_deletes"  # A record that has this key deletes its row.
_SQLITE_INSTANT = "npipeline_instant"


class BoundColumns:
    """A batch whose values are ready for the driver, kept by column because COPY needs no records."""

    def __init__(self, columns: dict[str, list[Any]], parameters: list[str]) -> None:
        self.columns, self._parameters = columns, parameters

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def __iter__(self) -> Iterator[BoundRecord]:
        for values in zip(*self.columns.values(), strict=True):
            yield dict(zip(self._parameters, values, strict=True))


BoundRows: TypeAlias = Sequence[BoundRecord] | BoundColumns


class SqlWriter:
    """Inserts rows into any database. It holds no connection, so threads can share it."""

    def __init__(self, connection: sa.Connection, table: sa.Table, options: WriteOptions) -> None:
        self._table, self._options = table, options
        kind, self._keys, self._newer_by = options.kind, options.keys, options.newer_by
        self._declared = options.declared
        types = self._column_types(connection)
        self.binders = {name: options.binder(name, types[name]) for name in types}
        # Parameters are numbered, since a column's name may not be valid in a placeholder.
        self._parameters = {
            name: sa.bindparam(
                f"npipeline_{number}",
                type_=each if converts_itself(each, kind, self._declared) else Untyped(),
            )
            for number, (name, each) in enumerate(types.items())
        }
        self._names = {name: parameter.key for name, parameter in self._parameters.items()}
        self._unchanged = {name: unchanged_classes(types[name], kind) for name in types}
        self._columns = {key: name for name, key in self._names.items()}
        if unknown := [key for key in self._keys if key not in types]:
            raise ConfigurationError(
                f"upsert_on names {unknown}. Choose from {brief(list(types), most_elements=30)}."
            )
        comes_later = options.create and self._newer_by not in types
        ordered = [name for name in types if is_number_or_time(types[name])]
        if self._newer_by is not None and self._newer_by not in ordered and not comes_later:
            raise ConfigurationError(
                f"newer_by names {self._newer_by!r}, which is no column of numbers or times. "
                f"Choose from {brief(ordered, most_elements=30)}."
            )

    def record(self, row: Mapping[Any, Any]) -> BoundRecord:
        """Prepare a row for the driver. Raise `InvalidValue` if it cannot be stored as it is."""
        if not row.keys() <= self.binders.keys():
            raise unexpected_column(row, self.binders, "add it to the table, as create=True does")
        self._options.require_values(row)
        names, unchanged, binders = self._names, self._unchanged, self.binders
        record = {
            names[name]: value
            if type(value) in unchanged[name]
            else bind_value(binders, name, value)
            for name, value in row.items()
        }
        return self._deletion(record) if type(row) is DeletedKey else record

    def by_column(self, rows: Sequence[Any]) -> BoundColumns | None:
        """Prepare a batch a column at a time. Return None if each row must go through `record`."""
        return None

    def _deletion(self, record: BoundRecord) -> BoundRecord:
        # An INSERT converts a number for a text column. A comparison would convert the column
        # instead, so that on MySQL the key 1 would also delete "01".
        for key in self._keys:
            value = record[self._names[key]]
            is_text = isinstance(self._table.c[key].type, sa.String)
            if is_text and isinstance(value, int | float | Decimal | UUID):
                record[self._names[key]] = str(value)
        return record | {_DELETES: True}

    def write(self, connection: sa.Connection, records: BoundRows) -> None:
        """Apply the records in order, in the caller's transaction. Every row is sent from here."""
        # One statement has one set of columns: SQLAlchemy would drop those that the first row lacks.
        for names, alike in itertools.groupby(records, dict.keys):
            columns = [self._columns[name] for name in names if name != _DELETES]
            with _refusing_what_cannot_be_sent(connection):
                if _DELETES in names:
                    self._delete(connection, list(alike))
                else:
                    self._store(connection, columns, list(alike))

    def _store(
        self, connection: sa.Connection, columns: list[str], records: list[BoundRecord]
    ) -> None:
        if self._keys:
            self._upsert(connection, columns, records)
        else:
            connection.execute(self._insert(sa.insert, columns), records)

    def _column_types(self, connection: sa.Connection) -> dict[str, Any]:
        return {column.key: column.type for column in self._table.columns}

    def _insert(self, insert: Any, columns: list[str]) -> Any:
        # inline() asks for no generated key back, which would need the right to read the table.
        return insert(self._table).inline().values(self._values(columns))

    def _values(self, columns: list[str]) -> dict[str, Any]:
        return {name: self._parameters[name] for name in columns}

    def _has_key(self, keys: list[str]) -> list[Any]:
        return [self._table.columns[key] == self._parameters[key] for key in keys]

    def _upsert(
        self, connection: sa.Connection, columns: list[str], records: list[BoundRecord]
    ) -> None:
        raise NotImplementedError

    def _delete(self, connection: sa.Connection, records: list[BoundRecord]) -> None:
        self._by_key(connection, self._table.delete().where(*self._has_key(self._keys)), records)

    def _by_key(
        self, connection: sa.Connection, statement: Any, records: list[BoundRecord]
    ) -> None:
        """Execute, for each record, a statement that looks a row up by its key."""
        connection.execute(statement, records)

    def _is_not_older(self, new: Any) -> Any:
        """Return the condition on which a row whose `newer_by` is `new` replaces the stored one."""
        assert self._newer_by is not None
        stored = self._comparable(self._table.c[self._newer_by])
        return sa.or_(stored.is_(None), self._comparable(new) >= stored)

    def _comparable(self, version: Any) -> Any:
        return version

    def _on_conflict(self, statement: Any, columns: list[str]) -> Any:
        keys = [self._table.columns[key] for key in self._keys]
        changes = {name: statement.excluded[name] for name in columns if name not in self._keys}
        if not changes:
            return statement.on_conflict_do_nothing(index_elements=keys)
        where = self._is_not_older(statement.excluded[self._newer_by]) if self._newer_by else None
        return statement.on_conflict_do_update(index_elements=keys, set_=changes, where=where)


@contextmanager
def _refusing_what_cannot_be_sent(connection: sa.Connection) -> Iterator[None]:
    """Raise `InvalidValue` where a driver raises a built-in error for a value, such as text with a NUL."""
    try:
        yield
    except (sa.exc.StatementError, ValueError, OverflowError, TypeError) as error:
        cause = getattr(error, "orig", error)
        # PostgreSQL reports a value of the wrong type as a wrong statement, but one row is at fault.
        if isinstance(error, sa.exc.DBAPIError) and sqlstate(error) == "42804":
            raise sa.exc.DataError(None, None, cause) from None
        is_of_unknown_type = isinstance(error, sa.exc.ProgrammingError) and any(
            words in str(cause)[:100] for words in ("Error binding parameter", "t adapt type")
        )
        if not is_of_unknown_type and not isinstance(cause, ValueError | OverflowError | TypeError):
            raise
        # pg8000 has sent half of a request by now, so the connection cannot be used again.
        if connection.dialect.driver == "pg8000":
            connection.invalidate()
        raise InvalidValue(
            f"the driver cannot send one of the values ({type(cause).__name__}). Look for a NUL or "
            "a lone surrogate in text, a number that is too large, or an object of another type."
        ) from None


class PostgresWriter(SqlWriter):
    def __init__(self, connection: sa.Connection, table: sa.Table, options: WriteOptions) -> None:
        super().__init__(connection, table, options)
        # SQLAlchemy applies the defaults and types of a user's own `Table` only in an INSERT.
        self._may_copy = not self._declared and bulk.enable_copy(connection)

    def by_column(self, rows: Sequence[Any]) -> BoundColumns | None:
        if not self._may_copy or len(rows) < bulk.FEWEST_ROWS or self._newer_by is not None:
            return None
        columns = as_columns(rows)
        if not columns or not set(self._keys) <= columns.keys() <= self.binders.keys():
            return None
        for name, values in columns.items():
            classes = set(map(type, values))
            if NoneType in classes and name in self._keys:
                return None
            if not classes <= (unchanged := {NoneType, *self._unchanged[name]}):
                try:
                    columns[name] = [
                        value if type(value) in unchanged else bind_value(self.binders, name, value)
                        for value in values
                    ]
                except InvalidValue:
                    return None  # Row by row, the error is that of the first bad row.
        return BoundColumns(columns, [self._names[name] for name in columns])

    def write(self, connection: sa.Connection, records: BoundRows) -> None:
        if not isinstance(records, BoundColumns):
            super().write(connection, records)
            return
        with _refusing_what_cannot_be_sent(connection):
            if not self._try_copy(connection, records.columns):
                super()._store(connection, list(records.columns), list(records))

    def _try_copy(self, connection: sa.Connection, values: dict[str, list[Any]]) -> bool:
        on_conflict = functools.partial(self._on_conflict, columns=list(values))
        return bulk.try_copy(connection, self._table, values, self._keys, on_conflict)

    def _store(
        self, connection: sa.Connection, columns: list[str], records: list[BoundRecord]
    ) -> None:
        if self._may_copy and columns and len(records) >= bulk.FEWEST_ROWS:
            values = {name: list(map(itemgetter(self._names[name]), records)) for name in columns}
            if self._try_copy(connection, values):
                return
        super()._store(connection, columns, records)

    def _upsert(
        self, connection: sa.Connection, columns: list[str], records: list[BoundRecord]
    ) -> None:
        statement = self._on_conflict(self._insert(postgresql.insert, columns), columns)
        if len(records) == 1 or not connection.dialect.use_insertmanyvalues_wo_returning:
            connection.execute(statement, records)
            return
        # This driver sends many rows as one statement, which may not update a row twice. Only the
        # server knows which keys are equal, so we try that first, and then row by row.
        try:
            with connection.begin_nested():
                connection.execute(statement, records)
        except sa.exc.DBAPIError as error:
            if sqlstate(error) != "21000":
                raise
            for record in records:
                connection.execute(statement, record)


class SqliteWriter(SqlWriter):
    def _upsert(
        self, connection: sa.Connection, columns: list[str], records: list[BoundRecord]
    ) -> None:
        if self._newer_by is not None and _SQLITE_INSTANT not in connection.info:
            driver: Any = connection.connection.driver_connection
            driver.create_function(_SQLITE_INSTANT, 1, _microseconds_since_1970)
            connection.info[_SQLITE_INSTANT] = True
        statement = self._on_conflict(self._insert(sqlite.insert, columns), columns)
        self._by_key(connection, statement, records)

    def _comparable(self, version: Any) -> Any:
        # SQLite would compare times as text, and its own functions drop the microseconds.
        is_time = isinstance(stored_type(version.type), sa.DateTime | sa.Date)
        return getattr(sa.func, _SQLITE_INSTANT)(version) if is_time else version

    def _by_key(
        self, connection: sa.Connection, statement: Any, records: list[BoundRecord]
    ) -> None:
        moments = [key for key in self._keys if isinstance(self._table.c[key].type, sa.DateTime)]
        if not moments or self._declared:
            connection.execute(statement, records)
            return
        # SQLite compares times as text, and programs format them differently. So if the table has a
        # row with the same time, we use that row's text as the key.
        raw = [sa.type_coerce(self._table.c[key], Untyped()) for key in moments]
        stored = sa.select(*raw).where(
            *self._has_key([key for key in self._keys if key not in moments]),
            *(
                column.in_(sa.bindparam(self._names[key], expanding=True, type_=Untyped()))
                for key, column in zip(moments, raw, strict=True)
            ),
        )
        names = [self._names[key] for key in moments]
        for record in records:
            formats = {name: _time_formats(record[name]) for name in names}
            found = [tuple(row) for row in connection.execute(stored, record | formats)]
            if found and tuple(record[name] for name in names) not in found:
                record = record | dict(zip(names, found[0], strict=True))
            connection.execute(statement, record)


def _microseconds_since_1970(value: Any) -> float | None:
    """Read a SQLite time: ISO 8601 text, in UTC unless it has a zone, or Unix seconds."""
    if isinstance(value, int | float) or value in ("infinity", "-infinity"):
        return float(value) * 10**6
    try:
        moment = datetime.fromisoformat(value)
    except (TypeError, ValueError):
        return None
    elapsed = moment.replace(tzinfo=moment.tzinfo or UTC) - datetime.fromtimestamp(0, UTC)
    return elapsed // timedelta(microseconds=1)


def _time_formats(value: Any) -> list[Any]:
    """Return each text that SQLite, sqlite3, SQLAlchemy or ISO 8601 may write for this time."""
    try:
        moment = datetime.fromisoformat(value)
    except (TypeError, ValueError):
        return [value]
    moment = moment.astimezone(UTC).replace(tzinfo=None) if moment.tzinfo else moment
    precisions = ("minutes", "seconds", "milliseconds", "microseconds")
    texts = [moment.isoformat(gap, precision) for gap in " T" for precision in precisions]
    texts.append(moment.date().isoformat())
    exact = [text for text in texts if datetime.fromisoformat(text) == moment]
    return [value, *(text + zone for text in exact for zone in ("", "Z", "+00:00"))]


class MySqlWriter(SqlWriter):
    def __init__(self, connection: sa.Connection, table: sa.Table, options: WriteOptions) -> None:
        super().__init__(connection, table, options)
        self._timestamps = [
            self._names[column.key] for column in table.c if isinstance(column.type, sa.TIMESTAMP)
        ]
        self._other_keys = self._other_unique_keys(connection) if self._keys else []

    def write(self, connection: sa.Connection, records: BoundRows) -> None:
        """Store the records, with each TIMESTAMP converted to the session's time zone.

        The server reads a TIMESTAMP in that zone, and drivers drop a value's own zone.
        """
        records = [self._with_folds_resolved(connection, record) for record in records]
        local = _in_session_zone(connection, {m for r in records for m in self._aware(r).values()})

        def is_ambiguous(record: BoundRecord) -> bool:
            return any(local[moment] is None for moment in self._aware(record).values())

        for ambiguous, alike in itertools.groupby(records, is_ambiguous):
            if ambiguous:
                self._write_in_utc(connection, list(alike))
            else:
                moved = [r | {n: local[m] for n, m in self._aware(r).items()} for r in alike]
                super().write(connection, moved)

    def _with_folds_resolved(self, connection: sa.Connection, record: BoundRecord) -> BoundRecord:
        """If a TIMESTAMP in the record has `fold=1`, convert all of its local TIMESTAMPs to UTC."""
        local = {
            name: value
            for name in self._timestamps
            if isinstance(value := record.get(name), datetime) and not value.tzinfo
        }
        if not any(value.fold for value in local.values()):
            return record
        return record | {name: _instant_of(connection, value) for name, value in local.items()}

    def _write_in_utc(self, connection: sa.Connection, records: list[BoundRecord]) -> None:
        """Store records with the session set to UTC. A local time is ambiguous when summer time ends."""
        for record in records:
            for name in self._timestamps:
                if record.get(name) is not None and name not in self._aware(record):
                    raise InvalidValue(
                        "another time in this row has a zone, and is in the hour that the session's "
                        "zone repeats. Give this one a zone too.",
                        self._columns[name],
                    )
        zone = connection.scalar(sa.text("SELECT @@session.time_zone"))
        set_zone = sa.text("SET SESSION time_zone = :zone")
        connection.execute(set_zone, {"zone": "+00:00"})
        try:
            super().write(connection, [record | self._aware(record) for record in records])
        finally:
            if not connection.invalidated:
                connection.execute(set_zone, {"zone": zone})

    def _aware(self, record: BoundRecord) -> dict[str, datetime]:
        """Return the record's TIMESTAMP values that have a zone, as naive times in UTC."""
        return {
            name: value.astimezone(UTC).replace(tzinfo=None)
            for name in self._timestamps
            if isinstance(value := record.get(name), datetime) and value.tzinfo
        }

    def _column_types(self, connection: sa.Connection) -> dict[str, Any]:
        types = super()._column_types(connection)
        if self._declared or not getattr(connection.dialect, "is_mariadb", False):
            return types
        # MariaDB reports a JSON column as text that has a json_valid() constraint.
        checks = self._query_catalog(
            connection,
            "SELECT check_clause FROM information_schema.check_constraints "
            "WHERE constraint_schema = COALESCE(:schema, DATABASE()) AND table_name = :name",
        )
        clauses = {clause for (clause,) in checks}
        quote = connection.dialect.identifier_preparer.quote_identifier
        return types | {
            name: sa.JSON() for name in types if f"json_valid({quote(name)})" in clauses
        }

    def _other_unique_keys(self, connection: sa.Connection) -> list[set[str]]:
        """Return a set of columns for each unique key other than `upsert_on`.

        A row can collide on that key only if it gives all of them. They are its auto-increment
        columns.
        """
        found = self._query_catalog(
            connection,
            "SELECT index_name, column_name, sub_part FROM information_schema.statistics WHERE "
            "table_schema = COALESCE(:schema, DATABASE()) AND table_name = :name AND NOT non_unique",
        )
        indexes: dict[str, set[tuple[str, int | None]]] = {}
        for index, column, prefix_length in found:
            indexes.setdefault(index, set()).add((column, prefix_length))
        wanted = {self._table.c[key].name for key in self._keys}
        if wanted not in [{column for column, _ in parts} for parts in indexes.values()]:
            raise ConfigurationError(
                f"upsert_on names {self._keys}, which is not a primary key or unique index. Create "
                "one, or name its columns."
            )
        generated = {column.key for column in self._table.c if column.autoincrement is True}
        return [
            {column for column, _ in parts} & generated
            for parts in indexes.values()
            if parts != {(name, None) for name in wanted}
        ]

    def _query_catalog(self, connection: sa.Connection, query: str) -> Sequence[Any]:
        names = {"schema": self._table.schema, "name": self._table.name}
        return connection.execute(sa.text(query), names).all()

    def _upsert(
        self, connection: sa.Connection, columns: list[str], records: list[BoundRecord]
    ) -> None:
        changed = [name for name in columns if name not in self._keys]
        insert = self._insert(mysql.insert, columns)
        nothing = {self._keys[0]: self._table.c[self._keys[0]]}
        # In ON DUPLICATE KEY, SQLAlchemy and PyMySQL leave the percent sign of a name doubled.
        has_percent = any("%" in name for name in (self._table.name, *columns))
        if not has_percent and not any(needed <= set(columns) for needed in self._other_keys):
            changes = {name: insert.inserted[name] for name in changed}
            if self._newer_by is not None:
                # The condition gives the same result after the `newer_by` column itself has been assigned.
                wins = self._is_not_older(changes[self._newer_by])
                changes = {n: sa.case((wins, changes[n]), else_=self._table.c[n]) for n in changes}
            connection.execute(insert.on_duplicate_key_update(changes or nothing), records)
            return
        # ON DUPLICATE KEY would update whichever row collides, also on another key than upsert_on.
        has_key = self._has_key(self._keys)
        update = self._table.update().where(*has_key).values(self._values(changed) or nothing)
        if self._newer_by is not None:
            update = update.where(self._is_not_older(self._parameters[self._newer_by]))
        stored: Any = sa.select(sa.literal_column("1")).where(*has_key).with_for_update()
        for record in records:
            try:
                connection.execute(insert, record)
            except sa.exc.IntegrityError as error:
                if mysql_number(error) != 1062:
                    raise
                is_updated = connection.execute(update, record).rowcount
                if not is_updated and not (self._newer_by and connection.scalar(stored, record)):
                    raise


def _instant_of(connection: sa.Connection, local: datetime) -> datetime:
    """Convert a time in the session's zone to UTC. If it occurs twice, `fold=1` picks the second."""
    session: Any = sa.literal_column("@@session.time_zone")
    shift = timedelta(hours=3 * local.fold)  # No change of the clocks is longer.
    in_utc = sa.select(
        *(sa.func.convert_tz(at, session, "+00:00") for at in (local, local + shift))
    )
    first, later = connection.execute(in_utc).one()
    back = connection.scalar(sa.select(sa.func.convert_tz(later - shift, "+00:00", session)))
    instant: datetime = later - shift if back == local else first
    return instant.replace(tzinfo=UTC)


def _in_session_zone(
    connection: sa.Connection, moments: set[datetime]
) -> dict[datetime, datetime | None]:
    """Map each UTC time to the session's local time, or to None if that local time is ambiguous."""
    local, pending = {}, iter(moments)
    session: Any = sa.literal_column("@@session.time_zone")
    while some := list(itertools.islice(pending, 500)):
        there = [sa.func.convert_tz(moment, "+00:00", session) for moment in some]
        back = [sa.func.convert_tz(moment, session, "+00:00") for moment in there]
        row = connection.execute(sa.select(*there, *back)).one()
        for moment, moved, returned in zip(some, row, row[len(some) :], strict=False):
            local[moment] = moved if returned == moment else None
    return local


def writer_for(connection: sa.Connection, table: sa.Table, options: WriteOptions) -> SqlWriter:
    classes = {"postgresql": PostgresWriter, "sqlite": SqliteWriter, "mysql": MySqlWriter}
    return classes.get(options.kind, SqlWriter)(connection, table, options)
