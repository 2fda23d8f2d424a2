"""Builds the queries that read in the order of a cursor column, and tracks how far a job has read.

A row's sort key is the tuple of its cursor and its key columns. The database compares sort keys,
since only it knows its collations and types.
"""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from hashlib import blake2b
from typing import Any, Literal, NamedTuple, TypeAlias

import sqlalchemy as sa

from npipeline import ConfigurationError
from npipeline.connectors._errors import ConnectorError
from npipeline.connectors._sql.database import Untyped
from npipeline.connectors._sql.literals import mysql_duration

SortKey: TypeAlias = tuple[Any, ...]

MOST_KEYS = 100_000
_DIGEST_SIZE = 12
# By default, MySQL sorts by the first 1,024 bytes of a value, and a character may take four.
_MYSQL_SORTED_LENGTH = 255
_NOT_LETTER_OR_DIGIT = re.compile(r"[^a-z0-9]")

# A row's cursor is NULL (NO_CURSOR), or the row is at or before the saved sort key (BEHIND), or it
# has the saved cursor (TIED), or a higher one (AHEAD).
NO_CURSOR, BEHIND, TIED, AHEAD = range(4)


class CursorPosition(NamedTuple):
    """How far a job has read. Checkpoints store the fields by name, so do not rename them."""

    after: SortKey | None = None
    """The sort key of the last row."""
    nulls_after: SortKey | Literal["all"] | None = None
    """The key of the last row that was reported for having no cursor."""
    keys: bytes | None = None
    """The digests of the delivered rows that have the cursor of `after`. It is None with `lag=`,
    and in a position of release 0.2.0. The rows up to `after` then count as delivered."""
    too_many_keys: bool = False
    """Whether `keys` overflowed. The rows up to `after` then count as delivered."""


class CursorTracker:
    """Tracks one reading of the rows from `start`, and decides which rows are new."""

    def __init__(self, start: CursorPosition, lag: float | timedelta | None) -> None:
        self.start, self.lag = start, lag
        self.rows = 0
        """How many rows the source has given. Its errors name a row by this number."""
        self._after, self._nulls_after = start.after, start.nulls_after
        self._knows_keys = start.keys is not None and not lag
        self.too_many_keys = start.too_many_keys and not lag
        saved = start.keys or b""
        # `_expected` has the saved digests that this reading has not met yet, and `_met` the others.
        self._expected = {saved[n : n + _DIGEST_SIZE] for n in range(0, len(saved), _DIGEST_SIZE)}
        self._met: list[bytes] = []

    def position(self) -> CursorPosition:
        if not self._knows_keys:
            return CursorPosition(self._after, self._nulls_after)
        keys = b"".join([*self._met, *sorted(self._expected)])
        return CursorPosition(self._after, self._nulls_after, keys, self.too_many_keys)

    def take(self, where: int, sort_key: SortKey) -> bool:
        """Move past the next row. Return False if that row has been delivered before."""
        if where == NO_CURSOR:
            self._nulls_after = sort_key[1:] or None
            return True
        self._nulls_after = "all"
        if self.lag:
            if where != BEHIND:
                self._after = sort_key
            return True
        digest = _digest(sort_key)
        if where == BEHIND:
            self._remember(digest)
            return False
        if where == AHEAD:
            self._expected.clear()
            if self._after is None or not _may_be_equal(self._after[0], sort_key[0]):
                self._met.clear()
                self.too_many_keys = False
        is_new = digest not in self._expected
        self._expected.discard(digest)
        self._remember(digest)
        self._after, self._knows_keys = sort_key, True
        return is_new

    def finish(self) -> None:
        """Note that the reading has met every row, so that it knows their keys even if none was new."""
        self._knows_keys = not self.lag

    def _remember(self, digest: bytes) -> None:
        if len(self._met) + len(self._expected) >= MOST_KEYS:
            self._met.clear()
            self.too_many_keys = True
        if not self.too_many_keys:
            self._met.append(digest)


def _digest(sort_key: SortKey) -> bytes:
    """Return a short hash of a sort key. Checkpoints store it, so it must not change."""
    parts = (ascii(value) if isinstance(value, str | bytes) else str(value) for value in sort_key)
    return blake2b(",".join(parts).encode(), digest_size=_DIGEST_SIZE).digest()


def _may_be_equal(one: Any, other: Any) -> bool:
    """Return whether the database may find two cursors equal. A wrong True only keeps more keys."""
    if one == other:
        return True
    if isinstance(one, str) and isinstance(other, str):
        # A collation may ignore case, accents, spaces and punctuation.
        return not (one.isascii() and other.isascii()) or _folded(one) == _folded(other)
    return bool(one != one and other != other)  # NaN equals itself in SQL.


def _folded(text: str) -> str:
    return _NOT_LETTER_OR_DIGIT.sub("", text.lower())


def statements(
    rows: sa.FromClause,
    selected: list[Any],
    columns: list[OrderedColumn],
    may_be_null: bool,
    start: CursorPosition,
    lag: float | timedelta | None,
) -> Iterator[sa.Select[Any]]:
    """Yield the queries for the rows after `start`. `columns` has the cursor first, and then the key.

    Each query selects `selected`, then the sort key, then one of NO_CURSOR, BEHIND, TIED and AHEAD.
    """
    cursor, *key = columns
    sort_columns = [column.selected().label(f"npipeline_{n}") for n, column in enumerate(columns)]

    def select(condition: Any, *cases: tuple[Any, int], otherwise: int) -> sa.Select[Any]:
        where: Any = sa.literal_column(str(otherwise))
        if cases:
            where = sa.case(*((test, sa.literal_column(str(n))) for test, n in cases), else_=where)
        query = sa.select(*selected, *sort_columns, where.label("npipeline_where")).select_from(
            rows
        )
        return query.where(condition).order_by(*(column.raw for column in columns))

    # No comparison finds a NULL, so each job looks for such rows, or it would miss them silently.
    if start.nulls_after != "all" and may_be_null:
        nulls = select(cursor.raw.is_not_distinct_from(None), otherwise=NO_CURSOR)
        yield nulls.where(beyond(key, start.nulls_after)) if start.nulls_after else nulls
    if start.after is None:
        yield select(cursor.raw.is_not(None), otherwise=AHEAD)
        return
    # One query reads all the rest. With two, the second could pass a row that the first was too
    # early to see.
    value, is_beyond = start.after[0], beyond(columns, start.after)
    is_ahead = (cursor.above(value), AHEAD)
    if lag:
        earlier = moved_back(value, lag)
        reaches = cursor.at_least(earlier)
        if isinstance(value, str) and earlier > value:  # As text, "9.5" is above "10.5".
            reaches |= cursor.at_least(value)
        yield select(reaches, (is_beyond, AHEAD), otherwise=BEHIND)
    elif start.keys is None:
        yield select(cursor.at_least(value), is_ahead, (is_beyond, TIED), otherwise=BEHIND)
    else:
        reaches = is_beyond if start.too_many_keys else cursor.at_least(value)
        yield select(reaches, is_ahead, otherwise=TIED)


def require_order(sort_key: SortKey, before: SortKey | None, names: list[str], kind: str) -> None:
    """Raise unless the sort key is complete and differs from the one `before`, as a resume needs."""
    if None in sort_key[1:] or (sort_key == before and sort_key != (None,)):
        problem = "a row has no key" if None in sort_key[1:] else "two rows are the same"
        raise ConnectorError(
            f"{problem} in {names}, so a resume could skip one. Pass key= with columns that are "
            "never NULL and tell all rows apart."
        )
    if before is not None:
        require_comparable(before[0], sort_key[0], names[0], kind)


def require_comparable(one: Any, other: Any, name: str, kind: str) -> None:
    """Raise if the database may have sorted these two consecutive cursor values wrongly."""
    if not isinstance(other, str | bytes):
        return
    if kind == "sqlite" and type(one) is not type(other):
        raise ConnectorError(
            f"the cursor {name!r} has values of several types. SQLite sorts all numbers before all "
            "text, so later rows could be missed. Give every row the same type."
        )
    length = _MYSQL_SORTED_LENGTH
    if kind == "mysql" and len(other) > length and one != other and one[:length] == other[:length]:
        raise ConnectorError(
            f"two values of the cursor {name!r} differ only after {length} characters, which the "
            "server may not sort by. Choose a column of numbers or times."
        )


def require_sqlite_times_in_order(
    connection: sa.Connection,
    cursor: OrderedColumn,
    name: str,
    value: Any,
    lag: float | timedelta | None,
    parameters: Mapping[str, Any],
) -> None:
    """Raise if a row has a later time than the saved `value`, but its text sorts before it."""
    if not (isinstance(value, str) and re.match(r"\d{4}-\d\d-\d\d[ T]", value)):
        return
    later = sa.select(cursor.raw).where(
        cursor.raw >= sa.func.date(value, "-2 days"),
        ~cursor.at_least(moved_back(value, lag) if lag else value),
        sa.func.datetime(cursor.raw) > sa.func.datetime(value),
    )
    if connection.execute(later.limit(1), parameters).first() is not None:
        raise ConnectorError(
            f"the cursor {name!r} has times in several spellings or zones. SQLite sorts them as "
            "text, so a later row would be missed. Write them all alike, or read a query that "
            f"selects julianday({name}) as the cursor."
        )


def moved_back(value: Any, lag: float | timedelta) -> Any:
    """Return a cursor value that is at least `lag` before `value`."""
    if isinstance(value, str):
        return _text_moved_back(value, lag)
    if isinstance(value, date):
        moment = value if isinstance(value, datetime) else datetime(*value.timetuple()[:3])
        span = lag if isinstance(lag, timedelta) else timedelta(seconds=lag)
        moment -= min(span, moment.replace(tzinfo=None) - datetime.min)
        return moment if isinstance(value, datetime) else moment.date()
    if isinstance(lag, timedelta) or not isinstance(value, int | float | Decimal):
        raise _lag_does_not_fit()
    if isinstance(value, Decimal):
        return value - Decimal(str(lag))
    # For an integer we round the lag up, since a float would lose the last digits of a large one.
    return value - (math.ceil(lag) if isinstance(value, int) else lag)


def _text_moved_back(text: str, lag: float | timedelta) -> str:
    """Subtract `lag` from a cursor that is saved as text: a SQLite time, or a PostgreSQL float."""
    try:
        if text[4:5] != "-" or text[7:8] != "-":
            # Digits alone sort as text, and not as a number.
            if "." not in text and "e" not in text:
                raise ValueError
            return repr(moved_back(float(text), lag))
        moment: datetime = moved_back(datetime.fromisoformat(text).replace(tzinfo=None), lag)
    except ValueError:
        raise _lag_does_not_fit() from None
    # The result is no longer than `text`, so it sorts before every format of that time.
    return moment.isoformat(text[10:11] or " ", "seconds")[: len(text)]


def _lag_does_not_fit() -> ConfigurationError:
    return ConfigurationError(
        "lag= cannot be subtracted from this cursor. Use seconds or a timedelta for a time, and a "
        "number for a number."
    )


_MYSQL_ENUM_OR_SET_FLAGS = 256 | 2048
_MYSQL_JSON_AND_GEOMETRY = (245, 255)
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_LONGEST_CLOCK_CHANGE = 3 * 3600


class OrderedColumn:
    """A cursor or key column. This base class is for types that the driver returns exactly.

    A saved value must equal its row when it is sent back, and `>` must agree with `ORDER BY`.
    Subclasses select or compare a column in another form where the driver's value would break that.
    """

    def __init__(self, column: Any, rows: sa.FromClause) -> None:
        self.raw: Any = sa.type_coerce(column, Untyped())
        self._rows = rows

    def selected(self) -> Any:
        """Return the SQL expression whose value is saved."""
        return self.raw

    def saved(self, value: Any) -> Any:
        """Convert a selected value, which is not None, to a form that a checkpoint can store."""
        if isinstance(value, datetime) and value.tzinfo:
            # In local time, the two passes of a repeated hour would be equal.
            return value.astimezone(UTC)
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


class _PostgresText(OrderedColumn):
    """A column that is saved as text, which PostgreSQL reads back as the same value."""

    def selected(self) -> Any:
        return sa.cast(self.raw, sa.Text)


class _PostgresFloat(OrderedColumn):
    def saved(self, value: Any) -> Any:
        return repr(value)  # A float would be sent as a double, which no `real` equals.


class _MySqlDouble(OrderedColumn):
    """A float column that is selected plus zero. The server rounds it when it is sent on its own."""

    def selected(self) -> Any:
        return self.raw.op("+")(sa.literal_column("0e0"))


class _MySqlFloat(_MySqlDouble):
    def _bound(self, value: Any) -> Any:
        return _literal(as_single_precision(value))  # Release 0.2.0 saved the rounded value.


class _MySqlTime(OrderedColumn):
    def _bound(self, value: Any) -> Any:
        return _literal(mysql_duration(value))


class _MySqlBits(OrderedColumn):
    """A BIT column. The driver gives bytes, but the server compares it as a number."""

    def _bound(self, value: Any) -> Any:
        return _literal(int.from_bytes(value))


class _MySqlEnum(OrderedColumn):
    """An ENUM or SET column. The server sorts it by its number, so we compare the numbers too."""

    def _compared(self) -> Any:
        return self.raw.op("+")(sa.literal_column("0"))

    def _bound(self, value: Any) -> Any:
        # The name is saved, since ALTER TABLE can change its number. If no row has that name any
        # more, rows are read again rather than missed.
        number = sa.select(self._compared()).select_from(self._rows).correlate(None)
        found = number.where(self.raw == _literal(value)).limit(1).scalar_subquery()
        return sa.func.coalesce(found, -1)


class _MySqlTimestamp(OrderedColumn):
    """A TIMESTAMP column, which we compare as Unix time.

    The server sorts it that way, but sends and compares it in local time, where an hour can repeat.
    """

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
        if getattr(value, "tzinfo", None) is None:  # Release 0.2.0 saved the local time.
            return sa.func.coalesce(sa.func.unix_timestamp(_literal(value)), 0)
        return _literal(Decimal((value - _EPOCH) // timedelta(microseconds=1)).scaleb(-6))


# The keys are the servers' numbers for their types.
_POSTGRES_COLUMNS: dict[int, type[OrderedColumn]] = {
    # These are booleans, bytes, exact numbers, text, dates, timestamps and UUIDs.
    **dict.fromkeys(
        (16, 17, 20, 21, 23, 26, 1700, 25, 1042, 1043, 1082, 1114, 1184, 2950), OrderedColumn
    ),
    **dict.fromkeys((700, 701), _PostgresFloat),
}
_MYSQL_COLUMNS: dict[int, type[OrderedColumn]] = {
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
) -> list[OrderedColumn]:
    """Return an `OrderedColumn` for each of `names`, of the class that suits its type on the server."""
    columns = [rows.c[name] for name in names]
    if kind not in ("postgresql", "mysql"):
        return [OrderedColumn(column, rows) for column in columns]
    with connection.execute(sa.select(*columns).limit(0), parameters) as result:
        cursor: Any = result.cursor
        types = [described[1] for described in cursor.description]
        # The DB-API does not tell an ENUM from a CHAR, but PyMySQL keeps the server's flags.
        fields = getattr(getattr(cursor, "_result", None), "fields", ())
    if kind == "postgresql":
        classes = [_POSTGRES_COLUMNS.get(each, _PostgresText) for each in types]
    else:
        enums = {n for n, field in enumerate(fields) if field.flags & _MYSQL_ENUM_OR_SET_FLAGS}
        _require_mysql_order(names, types, enums)
        classes = [
            _MySqlEnum if number in enums else _MYSQL_COLUMNS.get(each, OrderedColumn)
            for number, each in enumerate(types)
        ]
    return [cls(column, rows) for cls, column in zip(classes, columns, strict=True)]


def _require_mysql_order(names: list[str], types: list[int], enums: set[int]) -> None:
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


def beyond(columns: Sequence[OrderedColumn], values: Sequence[Any]) -> Any:
    """Return the condition `columns > values`, in a form that can use an index on the first column."""
    first, value = columns[0], values[0]
    by_the_rest = [beyond(columns[1:], values[1:])] if len(columns) > 1 else []
    return sa.and_(first.at_least(value), sa.or_(first.above(value), *by_the_rest))


def as_single_precision(value: float) -> float:
    rounded: float = struct.unpack("f", struct.pack("f", value))[0]
    return rounded


def _literal(value: Any) -> Any:
    return sa.literal(value, Untyped())
