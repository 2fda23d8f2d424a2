"""Prepares values for columns, where a database would guess at them or cut them. Needs SQLAlchemy."""

from __future__ import annotations

from collections.abc import Callable
from datetime import UTC, date, datetime, time
from decimal import Decimal
from typing import Any
from uuid import UUID

import sqlalchemy as sa

from npipeline.connectors._errors import Unfit, brief
from npipeline.connectors._rows import jsonable, plain


def binder(column_type: Any, is_sqlite: bool) -> Callable[[Any], Any]:
    """The function to call on each value, other than None, for a column of this type."""
    if isinstance(column_type, sa.TypeDecorator) or getattr(column_type, "enum_class", None):
        return lambda value: value  # the caller's own type does the converting
    if isinstance(column_type, sa.JSON):
        return jsonable
    if isinstance(column_type, sa.DateTime):
        return _moment if column_type.timezone and not is_sqlite else _moment_without_zone
    if isinstance(column_type, sa.Date):
        return _day
    if isinstance(column_type, sa.Integer):
        return _whole
    if is_sqlite and isinstance(column_type, sa.String | sa.types.NullType):
        return _sqlite_text
    return plain


def _moment(value: Any) -> Any:
    try:
        return datetime.fromisoformat(value) if isinstance(value, str) else value
    except ValueError:
        raise Unfit(
            f"{brief(value)} is not an ISO 8601 date. Give the source a row_type with a date field."
        ) from None


def _moment_without_zone(value: Any) -> Any:
    value = _moment(value)
    if isinstance(value, datetime) and value.tzinfo:
        return value.astimezone(UTC).replace(tzinfo=None)
    return value


def _day(value: Any) -> Any:
    value = _moment(value)
    if not isinstance(value, datetime):
        return value
    if value.time() != time():
        raise Unfit(
            f"the column would drop the time of {value}. Pass a date, or change the column."
        )
    return value.date()


def _whole(value: Any) -> Any:
    if not isinstance(value, float | Decimal):
        return plain(value)
    if not float(value).is_integer() or value != int(value):
        raise Unfit(f"{brief(value)} is not a whole number. Round it, or change the column.")
    return int(value)


def _sqlite_text(value: Any) -> Any:
    return jsonable(value) if isinstance(value, Decimal | UUID | date | time) else plain(value)
