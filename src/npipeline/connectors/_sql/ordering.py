"""Orders and compares the columns of a cursor and its key.

A saved value must equal its row when it is sent back, and `>` must agree with `ORDER BY`. For
several types, the value that a driver gives does not, so those are read and compared in another form.
"""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import Any

import sqlalchemy as sa

from npipeline import ConfigurationError
from npipeline.connectors._sql.database import Untyped
from npipeline.connectors._sql.literals import mysql_duration

_MYSQL_ENUM_OR_SET_FLAGS = 256 | 2048
_MYSQL_JSON_AND_GEOMETRY = (245, 255)
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_LONGEST_CLOCK_CHANGE = 3 * 3600


class Column:
    """A column whose values the driver gives, and takes back, unchanged."""

    def __init__(self, column: Any, rows: sa.FromClause) -> None:
        self.raw: Any = sa.type_coerce(column, Untyped())
        self._rows = rows

    def selected(self) -> Any:
        """The expression whose value is saved."""
        return self.raw

    def saved(self, value: Any) -> Any:
        """The selected value, which is not None, in a form that a checkpoint can store."""
        if isinstance(value, datetime) and value.tzinfo:
            return value.astimezone(UTC)  # or the hour that comes twice would equal itself
        is_plain = isinstance(value, int | float | str | bytes | Decimal | date | timedelta)
        return value if is_plain else str(value)

    def above(self, value: Any) -> Any:
        return self._compared() > self._bound(value)

    def at_least(self, value: Any) -> Any:
        return self._compared() >= self._bound(value)

    def _compared(self) -> Any:
        return self.raw

    def _bound(self, value: Any) -> Any:
        return _literal(value)


class _PostgresText(Column):
    """PostgreSQL reads its own text back as the same value of the column's type."""

    def selected(self) -> Any:
        return sa.cast(self.raw, sa.Text)


class _PostgresFloat(Column):
    def saved(self, value: Any) -> Any:
        return repr(value)  # as a float it would be sent as a double, which no `real` equals


class _MySqlDouble(Column):
    """The server rounds a FLOAT or a DOUBLE(M, D) when it sends one, but not the result of a sum."""

    def selected(self) -> Any:
        return self.raw.op("+")(sa.literal_column("0e0"))


class _MySqlFloat(_MySqlDouble):
    def _bound(self, value: Any) -> Any:
        return _literal(as_single_precision(value))  # release 0.2.0 saved the rounded value


class _MySqlTime(Column):
    def _bound(self, value: Any) -> Any:
        return _literal(mysql_duration(value))


class _MySqlBits(Column):
    """The driver gives bytes, but the server compares a BIT as a number."""

    def _bound(self, value: Any) -> Any:
        return _literal(int.from_bytes(value))


class _MySqlEnum(Column):
    """An ENUM or a SET is sorted by its number, but would be compared with text as text."""

    def _compared(self) -> Any:
        return self.raw.op("+")(sa.literal_column("0"))

    def _bound(self, value: Any) -> Any:
        # The name is saved, since ALTER TABLE can change its number. If no row has that name any
        # more, rows are read again rather than missed.
        number = sa.select(self._compared()).select_from(self._rows).correlate(None)
        found = number.where(self.raw == _literal(value)).limit(1).scalar_subquery()
        return sa.func.coalesce(found, -1)


class _MySqlTimestamp(Column):
    """It is sorted as an instant, but sent and compared in local time, where an hour comes twice."""

    def selected(self) -> Any:
        # UNIX_TIMESTAMP() may give NULL for the date 0000-00-00.
        seconds = sa.func.coalesce(sa.func.unix_timestamp(self.raw), 0)
        return sa.type_coerce(sa.case((self.raw.is_not(None), seconds)), Untyped())

    def saved(self, value: Any) -> Any:
        return _EPOCH + timedelta(microseconds=int(value * 10**6))

    def at_least(self, value: Any) -> Any:
        # The comparison in local time only lets the server use an index.
        earlier = sa.func.from_unixtime(self._bound(value) - _LONGEST_CLOCK_CHANGE)
        roughly = self.raw >= sa.func.coalesce(earlier, "0000-00-00 00:00:00")
        return sa.and_(roughly, super().at_least(value))

    def _compared(self) -> Any:
        return self.selected()

    def _bound(self, value: Any) -> Any:
        if getattr(value, "tzinfo", None) is None:  # release 0.2.0 saved the local time
            return sa.func.coalesce(sa.func.unix_timestamp(_literal(value)), 0)
        return _literal(Decimal((value - _EPOCH) // timedelta(microseconds=1)).scaleb(-6))


# By the servers' numbers for their types.
_POSTGRES_COLUMNS: dict[int, type[Column]] = {
    # Booleans, bytes, exact numbers, text, dates, timestamps and UUIDs.
    **dict.fromkeys((16, 17, 20, 21, 23, 26, 1700, 25, 1042, 1043, 1082, 1114, 1184, 2950), Column),
    **dict.fromkeys((700, 701), _PostgresFloat),
}
_MYSQL_COLUMNS: dict[int, type[Column]] = {
    4: _MySqlFloat,
    5: _MySqlDouble,
    7: _MySqlTimestamp,
    11: _MySqlTime,
    16: _MySqlBits,
}


def ordered_columns(
    connection: sa.Connection,
    kind: str,
    rows: sa.FromClause,
    names: list[str],
    parameters: Mapping[str, Any],
) -> list[Column]:
    """The cursor's column and then the key's. The server is asked for their types."""
    columns = [rows.c[name] for name in names]
    if kind not in ("postgresql", "mysql"):
        return [Column(column, rows) for column in columns]
    with connection.execute(sa.select(*columns).limit(0), parameters) as result:
        cursor: Any = result.cursor
        types = [described[1] for described in cursor.description]
        # The DB-API does not tell an ENUM from a CHAR, but PyMySQL keeps the server's flags.
        fields = getattr(getattr(cursor, "_result", None), "fields", ())
    if kind == "postgresql":
        classes = [_POSTGRES_COLUMNS.get(each, _PostgresText) for each in types]
    else:
        enums = {n for n, field in enumerate(fields) if field.flags & _MYSQL_ENUM_OR_SET_FLAGS}
        classes = _mysql_classes(names, types, enums)
    return [cls(column, rows) for cls, column in zip(classes, columns, strict=True)]


def _mysql_classes(names: list[str], types: list[int], enums: set[int]) -> list[type[Column]]:
    if 0 in enums:
        raise ConfigurationError(
            f"cursor= names {names[0]!r}, an ENUM or a SET, whose order changes with its "
            "definition. Choose a column of numbers or times."
        )
    for name, each in zip(names, types, strict=True):
        if each in _MYSQL_JSON_AND_GEOMETRY:
            raise ConfigurationError(
                f"cursor= or key= names {name!r}, whose type has no reliable order. Choose a "
                "column of numbers, times or text."
            )
    return [
        _MySqlEnum if number in enums else _MYSQL_COLUMNS.get(each, Column)
        for number, each in enumerate(types)
    ]


def beyond(columns: Sequence[Column], values: Sequence[Any]) -> Any:
    """`columns > values`, in a form for which every database uses an index on the first."""
    first, value = columns[0], values[0]
    if len(columns) == 1:
        return sa.and_(first.at_least(value), first.above(value))
    return sa.and_(
        first.at_least(value), sa.or_(first.above(value), beyond(columns[1:], values[1:]))
    )


def as_single_precision(value: float) -> float:
    rounded: float = struct.unpack("f", struct.pack("f", value))[0]
    return rounded


def _literal(value: Any) -> Any:
    return sa.literal(value, Untyped())
