"""Reads in the order of a cursor column and a key, so that two values say how far a job has come.

The database does all the comparing, as only it knows its collations and types.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import Any, Literal, NamedTuple

import sqlalchemy as sa

from npipeline import ConfigurationError
from npipeline.connectors._errors import ConnectorError
from npipeline.connectors._sql.database import Untyped


class Place(NamedTuple):
    """How far a job has read. It is stored in checkpoints, by these names."""

    after: tuple[Any, ...] | None = None
    """The cursor and key of the furthest row."""
    nulls_after: tuple[Any, ...] | Literal["all"] | None = None
    """The key of the last row that was reported for having no cursor."""


class Stretch(NamedTuple):
    """One of the queries that make up a reading. Its last columns are the cursor and the key."""

    kind: Literal["nulls", "lag", "new"]
    statement: sa.Select[Any]


def stretches(
    rows: sa.FromClause,
    everything: Any,
    columns: list[Any],
    start: Place,
    lag: float | timedelta | None,
) -> Iterator[Stretch]:
    """The queries for what follows `start`. `columns` are the cursor and then the key's."""
    cursor, *key = marks = [sa.type_coerce(column, Untyped()) for column in columns]
    labelled = [mark.label(f"npipeline_{number}") for number, mark in enumerate(marks)]
    select = sa.select(everything, *labelled).select_from(rows)
    # No comparison finds a NULL, so each job looks for such rows, or it would miss them silently.
    may_be_null = not isinstance(rows, sa.Table) or columns[0].nullable
    if start.nulls_after != "all" and may_be_null:
        nulls = select.where(cursor.is_(None)).order_by(*key)
        if start.nulls_after:
            nulls = nulls.where(_beyond(key, start.nulls_after))
        yield Stretch("nulls", nulls)
    select = select.order_by(*marks)
    if start.after is None:
        yield Stretch("new", select.where(cursor.is_not(None)))
        return
    beyond = _beyond(marks, start.after)
    if lag:
        yield Stretch(
            "lag", select.where(cursor >= _bound(moved_back(start.after[0], lag)), ~beyond)
        )
    yield Stretch("new", select.where(beyond))


def _beyond(columns: list[Any], values: tuple[Any, ...]) -> Any:
    """`columns > values`, in a form for which every database uses an index on the first."""
    first, value = columns[0], _bound(values[0])
    if len(columns) == 1:
        return first > value
    return sa.and_(first >= value, sa.or_(first > value, _beyond(columns[1:], values[1:])))


def _bound(value: Any) -> Any:
    return sa.literal(value, Untyped())


def storable(value: Any, kind: str) -> Any:
    """A cursor's or key's value, such that it can be saved, and then compares as equal again."""
    if isinstance(value, datetime) and value.tzinfo:
        return value.astimezone(UTC)  # or the hour that comes twice would equal itself
    if isinstance(value, float) and kind == "postgresql":
        return repr(value)  # as a float it would be a double, which no `real` equals
    is_plain = value is None or isinstance(value, int | float | str | bytes | Decimal | date)
    return value if is_plain or isinstance(value, timedelta) else str(value)


def require_order(mark: tuple[Any, ...], before: tuple[Any, ...] | None, names: list[str]) -> None:
    """Raises unless the row with `mark` can be told from its neighbour, as a resume must."""
    if None in mark[1:] or (mark == before and mark != (None,)):
        problem = "a row has no key" if None in mark[1:] else "two rows are the same"
        raise ConnectorError(
            f"{problem} in {names}, so a resume could skip one. Pass key= with columns that are "
            "never NULL and tell all rows apart."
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
