"""Reads in the order of a cursor column and a key, and keeps track of how far a job has come.

The database does the comparing, as only it knows its collations and types. A row's "mark" is the
tuple of its cursor and its key.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from datetime import date, datetime, timedelta
from decimal import Decimal
from hashlib import blake2b
from typing import Any, Literal, NamedTuple, TypeAlias

import sqlalchemy as sa

from npipeline import ConfigurationError
from npipeline.connectors._errors import ConnectorError
from npipeline.connectors._sql.ordering import Column, beyond

Mark: TypeAlias = tuple[Any, ...]

MOST_KEYS = 100_000
_DIGEST_SIZE = 12
# By default, MySQL sorts by the first 1,024 bytes of a value, and a character may take four.
_MYSQL_SORTED_LENGTH = 255
_NOT_LETTER_OR_DIGIT = re.compile(r"[^a-z0-9]")

# Where a row lies: it has no cursor, is at or before the saved mark, has the saved cursor, or has a
# higher one.
NO_CURSOR, BEHIND, TIED, AHEAD = range(4)


class Place(NamedTuple):
    """How far a job has read. It is stored in checkpoints, by these names."""

    after: Mark | None = None
    """The mark of the last row."""
    nulls_after: Mark | Literal["all"] | None = None
    """The key of the last row that was reported for having no cursor."""
    keys: bytes | None = None
    """The digests of the delivered rows that have the cursor of `after`. It is None with `lag=`,
    and in a position of release 0.2.0. The rows up to `after` then count as delivered."""
    too_many_keys: bool = False
    """Whether the rows up to `after` were left out of `keys`, and count as delivered."""


class Progress:
    """Follows one reading from `start`, and says which of its rows are to be delivered."""

    def __init__(self, start: Place, lag: float | timedelta | None) -> None:
        self.start, self.lag = start, lag
        self.rows = 0
        """How many rows the source has given, by which its errors name one."""
        self._after, self._nulls_after = start.after, start.nulls_after
        self._knows_keys = start.keys is not None and not lag
        self.too_many_keys = start.too_many_keys and not lag
        saved = start.keys or b""
        # The saved digests that this reading has not met yet, and those of the rows that it has.
        self._expected = {saved[n : n + _DIGEST_SIZE] for n in range(0, len(saved), _DIGEST_SIZE)}
        self._met: list[bytes] = []

    def place(self) -> Place:
        if not self._knows_keys:
            return Place(self._after, self._nulls_after)
        keys = b"".join([*self._met, *sorted(self._expected)])
        return Place(self._after, self._nulls_after, keys, self.too_many_keys)

    def take(self, where: int, mark: Mark) -> bool:
        """Moves past the next row. Returns False if that row has been delivered before."""
        if where == NO_CURSOR:
            self._nulls_after = mark[1:] or None
            return True
        self._nulls_after = "all"
        if self.lag:
            if where != BEHIND:
                self._after = mark
            return True
        digest = _digest(mark)
        if where == BEHIND:
            self._remember(digest)
            return False
        if where == AHEAD:
            self._expected.clear()
            if self._after is None or not _may_be_equal(self._after[0], mark[0]):
                self._met.clear()
                self.too_many_keys = False
        is_new = digest not in self._expected
        self._expected.discard(digest)
        self._remember(digest)
        self._after, self._knows_keys = mark, True
        return is_new

    def finish(self) -> None:
        """The reading has met every row, so it knows the keys even if no row was new."""
        self._knows_keys = not self.lag

    def _remember(self, digest: bytes) -> None:
        if len(self._met) + len(self._expected) >= MOST_KEYS:
            self._met.clear()
            self.too_many_keys = True
        if not self.too_many_keys:
            self._met.append(digest)


def _digest(mark: Mark) -> bytes:
    """Checkpoints store it, so it must not change."""
    parts = (ascii(value) if isinstance(value, str | bytes) else str(value) for value in mark)
    return blake2b(",".join(parts).encode(), digest_size=_DIGEST_SIZE).digest()


def _may_be_equal(one: Any, other: Any) -> bool:
    """Whether the database could call two cursors equal. A wrong yes only keeps a few more keys."""
    if one == other:
        return True
    if isinstance(one, str) and isinstance(other, str):
        # A collation may ignore case, accents, spaces and punctuation.
        return not (one.isascii() and other.isascii()) or _folded(one) == _folded(other)
    return bool(one != one and other != other)  # NaN equals itself in SQL


def _folded(text: str) -> str:
    return _NOT_LETTER_OR_DIGIT.sub("", text.lower())


def statements(
    rows: sa.FromClause,
    everything: list[Any],
    columns: list[Column],
    may_be_null: bool,
    start: Place,
    lag: float | timedelta | None,
) -> Iterator[sa.Select[Any]]:
    """The queries for what follows `start`. `columns` are the cursor's and then the key's.

    Their last columns are the row's mark, and where it lies.
    """
    cursor, *key = columns
    marks = [column.selected().label(f"npipeline_{n}") for n, column in enumerate(columns)]

    def select(condition: Any, *cases: tuple[Any, int], otherwise: int) -> sa.Select[Any]:
        where: Any = sa.literal_column(str(otherwise))
        if cases:
            where = sa.case(*((test, sa.literal_column(str(n))) for test, n in cases), else_=where)
        selected = sa.select(*everything, *marks, where.label("npipeline_where")).select_from(rows)
        return selected.where(condition).order_by(*(column.raw for column in columns))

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
        if isinstance(value, str) and earlier > value:  # as text, "9.5" is above "10.5"
            reaches |= cursor.at_least(value)
        yield select(reaches, (is_beyond, AHEAD), otherwise=BEHIND)
    elif start.keys is None:
        yield select(cursor.at_least(value), is_ahead, (is_beyond, TIED), otherwise=BEHIND)
    else:
        reaches = is_beyond if start.too_many_keys else cursor.at_least(value)
        yield select(reaches, is_ahead, otherwise=TIED)


def require_order(mark: Mark, before: Mark | None, names: list[str], kind: str) -> None:
    """Raises unless the row with `mark` has a safe place after its neighbour, as a resume needs."""
    if None in mark[1:] or (mark == before and mark != (None,)):
        problem = "a row has no key" if None in mark[1:] else "two rows are the same"
        raise ConnectorError(
            f"{problem} in {names}, so a resume could skip one. Pass key= with columns that are "
            "never NULL and tell all rows apart."
        )
    if before is not None:
        require_comparable(before[0], mark[0], names[0], kind)


def require_comparable(one: Any, other: Any, name: str, kind: str) -> None:
    """Raises if the order of two cursors that follow each other says nothing about their age."""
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
    cursor: Column,
    name: str,
    value: Any,
    lag: float | timedelta | None,
    parameters: Mapping[str, Any],
) -> None:
    """Raises if a row has a later time than the saved `value`, but its text sorts before it."""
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
    """A bound that is at least `lag` before `value`."""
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
    # Rounded up for a whole number, as a float would lose the last digits of a large one.
    return value - (math.ceil(lag) if isinstance(value, int) else lag)


def _text_moved_back(text: str, lag: float | timedelta) -> str:
    """For SQLite's times, which are compared as text, and for PostgreSQL's floats."""
    try:
        if text[4:5] != "-" or text[7:8] != "-":
            if "." not in text and "e" not in text:  # digits alone sort as text, not as a number
                raise ValueError
            return repr(moved_back(float(text), lag))
        moment: datetime = moved_back(datetime.fromisoformat(text).replace(tzinfo=None), lag)
    except ValueError:
        raise _lag_does_not_fit() from None
    # No longer than `text`, and so before every spelling of that time.
    return moment.isoformat(text[10:11] or " ", "seconds")[: len(text)]


def _lag_does_not_fit() -> ConfigurationError:
    return ConfigurationError(
        "lag= cannot be subtracted from this cursor. Use seconds or a timedelta for a time, and a "
        "number for a number."
    )
