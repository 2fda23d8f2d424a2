"""Prepares a row's values for their columns.

A value goes to the driver as it would in a plain INSERT, so the database makes its own checks. It is
converted only if the driver could not send it, and refused where the database would guess at it or
drop a part of it. No message here shows a value.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from typing import Any, NamedTuple, TypeAlias
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.dialects import mysql, postgresql

from npipeline._text import kind_of
from npipeline.connectors._errors import InvalidValue
from npipeline.connectors._rows import jsonable, plain
from npipeline.connectors._sql.literals import (
    JSON_NULL,
    ExactFloat,
    Interval,
    JsonString,
    is_range,
    mysql_duration,
    postgres_array,
    postgres_hstore,
    postgres_range,
)

Binder: TypeAlias = Callable[[Any], Any]

MYSQL_DECIMALS = 30
"""The most digits that MySQL keeps after the point. `create=True` gives numbers that many."""
_SENT_AS_THEY_ARE = (str, int, bool, bytes)
_NUMBER = re.compile(r"\s*[-+]?(\d++\.?\d*|\.\d+)([eE][-+]?\d{1,9})?\s*", re.ASCII)


class DeletedKey(dict[str, Any]):
    """The key columns of a row for which `delete_when` is true."""


class WriteOptions(NamedTuple):
    """The options of a `SqlSink` that decide which rows it takes, and how it converts their values."""

    kind: str
    """The kind of database, such as "sqlite"."""
    keys: list[str]
    """The columns of `upsert_on`."""
    newer_by: str | None
    create: bool
    declared: bool
    """Whether the user passed a SQLAlchemy `Table`, and not a name."""

    def binder(self, name: str, column_type: Any) -> Binder:
        """Return the function that prepares each value, other than None, for a column."""
        bind = binder(column_type, self.kind, self.declared)
        if self.create and isinstance(column_type, sa.JSON):
            return lambda value: bind(JsonString(value) if _is_plain_text(value) else value)
        is_strict = self.create or name == self.newer_by
        return number_binder(column_type, self.kind, bind) if is_strict else bind

    def require_values(self, row: Mapping[Any, Any]) -> None:
        """Raise `InvalidValue` if the row has no value for a column of `upsert_on` or `newer_by`."""
        for key in self.keys:
            # NULL conflicts with no other key, so a retry would store the row twice.
            if row.get(key) is None:
                raise InvalidValue("upsert_on needs a value here. Give every row its key.", key)
        if self.newer_by is not None:
            version = row.get(self.newer_by)
            # The last test finds NaN.
            if version is None or version is JSON_NULL or version != version:
                raise InvalidValue(
                    "newer_by needs a value here. Give every row one.", self.newer_by
                )


def bind_value(binders: Mapping[str, Binder], name: str, value: Any) -> Any:
    """Return a column's value, ready for the driver. Raise `InvalidValue` if it cannot be stored."""
    try:
        return None if value is None else binders[name](value)
    except InvalidValue as invalid:
        raise InvalidValue(invalid.problem, name) from None
    except OverflowError:
        raise InvalidValue("in UTC, the time is out of range. Correct the row.", name) from None


def unchanged_classes(column_type: Any, kind: str) -> tuple[type, ...]:
    """Return the commonest classes of value that this column takes with no conversion by `binder`."""
    if isinstance(column_type, sa.Integer):
        return (int,)
    if isinstance(column_type, sa.String) and not isinstance(column_type, mysql.SET):
        return (str,)
    if kind == "postgresql" and isinstance(column_type, sa.Numeric | sa.Float):
        return (Decimal, int)
    if kind == "postgresql" and isinstance(column_type, sa.DateTime):
        return (datetime,) if column_type.timezone else ()
    return ()


def converts_itself(column_type: Any, kind: str, declared: bool) -> bool:
    """Return whether SQLAlchemy's type must convert the values, as only it knows how they are stored.

    `kind` names the database, and `declared` says that the type comes from the user's own `Table`.
    """
    if isinstance(column_type, sa.ARRAY):
        return _is_callers_own(column_type.item_type)
    if declared and kind == "sqlite" and isinstance(column_type, sa.DateTime | sa.Date | sa.Time):
        return True
    return _is_callers_own(column_type) or (declared and isinstance(column_type, sa.Uuid))


def _is_callers_own(column_type: Any) -> bool:
    is_custom = isinstance(column_type, sa.TypeDecorator | sa.types.UserDefinedType)
    return is_custom or getattr(column_type, "enum_class", None) is not None


def binder(column_type: Any, kind: str, declared: bool) -> Binder:
    """Return the function that prepares each value, other than None, for a column of this type."""
    while isinstance(column_type, postgresql.DOMAIN):
        column_type = column_type.data_type
    if converts_itself(column_type, kind, declared):
        if isinstance(column_type, sa.DateTime):
            return _naive_datetime
        return _day if isinstance(column_type, sa.Date) else _unchanged
    if isinstance(column_type, sa.JSON):
        bind = _json if declared else _json_unless_text
        # In SQLite, a JSON column is numeric, so it converts a document that is just a number.
        return (lambda value: _sqlite_number(bind(value))) if kind == "sqlite" else bind
    if isinstance(column_type, sa.ARRAY):
        return _array(column_type.item_type, kind, declared)
    if isinstance(column_type, postgresql.HSTORE):
        return _hstore
    if isinstance(column_type, postgresql.ranges.AbstractRange):
        return _range
    if isinstance(column_type, mysql.SET):
        return _mysql_set
    check, send = _type_check(column_type, kind), _SENDERS.get(kind, _scalar)
    is_number = isinstance(column_type, sa.Numeric | sa.Integer)
    if kind == "sqlite" and is_number and not isinstance(column_type, sa.Float):
        whole = check or _unchanged
        return lambda value: _for_sqlite(_sqlite_number(whole(plain(value))))
    if kind == "sqlite" and isinstance(column_type, sa.DateTime | sa.Date):
        return _checked_text(check)
    if check is None:
        return lambda value: value if type(value) in _SENT_AS_THEY_ARE else send(plain(value))
    return lambda value: send(check(plain(value)))


def stored_type(column_type: Any) -> Any:
    """Return the type that the database stores, for a domain or a user's own type."""
    if isinstance(column_type, postgresql.DOMAIN):
        return stored_type(column_type.data_type)
    if isinstance(column_type, sa.TypeDecorator):
        return stored_type(column_type.impl)
    return column_type


def is_number_or_time(column_type: Any) -> bool:
    ordered = (sa.Integer, sa.Numeric, sa.Float, sa.DateTime, sa.Date)
    return isinstance(stored_type(column_type), ordered)


def number_binder(column_type: Any, kind: str, bind: Binder) -> Binder:
    """Wrap `bind`, so that a column of numbers refuses other text, and keeps all of a float's digits."""
    if not isinstance(column_type, sa.Integer | sa.Numeric | sa.Float):
        return bind
    is_decimal = kind != "sqlite" and not isinstance(column_type, sa.Integer | sa.Float)
    is_widest = kind == "mysql" and getattr(column_type, "scale", None) == MYSQL_DECIMALS

    def bind_number(value: Any) -> Any:
        value = plain(value)
        if isinstance(value, str | bytes | date | time | UUID):
            if not _NUMBER.fullmatch(str(value)):
                raise InvalidValue("the column holds numbers, and this is none. Correct the row.")
            if isinstance(column_type, sa.Integer):
                value = Decimal(str(value))
        elif is_decimal and isinstance(value, float) and not isinstance(value, ExactFloat):
            value = Decimal(repr(float(value)))  # PostgreSQL would keep only 15 digits of a float.
        if is_widest and isinstance(value, str | Decimal | ExactFloat):
            _, digits, exponent = Decimal(getattr(value, "exact_text", value)).as_tuple()
            excess = -exponent - MYSQL_DECIMALS if isinstance(exponent, int) else 0
            if excess > 0 and any(digits[-excess:]):
                raise InvalidValue(
                    f"the column keeps {MYSQL_DECIMALS} digits after the point. Round it."
                )
        return bind(value)

    return bind_number


def _type_check(column_type: Any, kind: str) -> Binder | None:
    if isinstance(column_type, sa.DateTime):
        has_zone = column_type.timezone and kind != "sqlite"
        is_instant = kind == "mysql" and isinstance(column_type, sa.TIMESTAMP)
        return _datetime if is_instant or (has_zone and kind != "mysql") else _naive_datetime
    if isinstance(column_type, sa.Date):
        return _day
    if isinstance(column_type, sa.Time) and kind != "sqlite":
        keeps_zone = column_type.timezone and kind != "mysql"
        return lambda value: _time(value, keeps_zone, is_duration=kind == "mysql")
    if isinstance(column_type, sa.Integer):
        return _whole
    if isinstance(column_type, sa.Boolean):
        return _boolean
    return None


def _unchanged(value: Any) -> Any:
    return value


def _json(value: Any) -> str:
    try:
        return _dumps_with_digits(value) if _has_exact_float(value) else _dumps(value)
    except ValueError:
        raise InvalidValue("JSON has no NaN or infinity. Replace it with None.") from None
    except RecursionError:
        raise InvalidValue(
            "the value contains itself, or is nested too deeply. Flatten it."
        ) from None


def _dumps(value: Any) -> str:
    return json.dumps(jsonable(value), allow_nan=False, ensure_ascii=False)


def _has_exact_float(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(_has_exact_float, value.values()))
    if isinstance(value, list | tuple):
        return any(map(_has_exact_float, value))
    return isinstance(value, ExactFloat)


def _dumps_with_digits(value: Any) -> str:
    """Write JSON with each `ExactFloat`'s own digits, which the `json` module cannot do."""
    if isinstance(value, ExactFloat):
        return value.exact_text
    if isinstance(value, dict):
        # To convert a key as `json` does, we write it with the value 0, and cut it out.
        pairs = (_dumps({key: 0})[1:-2] + _dumps_with_digits(each) for key, each in value.items())
        return "{" + ", ".join(pairs) + "}"
    if type(value) in (list, tuple):
        return "[" + ", ".join(map(_dumps_with_digits, value)) + "]"
    return _dumps(value)


def _json_unless_text(value: Any) -> str:
    """Convert a value to JSON. A string is taken to be JSON already, as in a plain INSERT."""
    return value if type(value) is str else _json(value)


def _is_plain_text(value: Any) -> bool:
    """Return whether this is text other than a JSON object or array.

    An API may give a field as an object in one row, and as an id such as "007" in the next.
    """
    if type(value) is not str:
        return False
    try:
        return not isinstance(json.loads(value), dict | list)
    except (ValueError, RecursionError):
        return True


def _array(item_type: Any, kind: str, declared: bool) -> Binder:
    # In an array of JSON, an inner list is one value, and not a dimension.
    is_json = isinstance(item_type, sa.JSON)
    bind = _json if is_json else binder(item_type, kind, declared)

    def member(value: Any) -> Any:
        if isinstance(value, list | tuple | set | frozenset) and not is_json:
            return list(map(member, value))
        return None if value is None else bind(value)

    def bind_array(value: Any) -> Any:
        if isinstance(value, str):
            return value
        if not isinstance(value, list | tuple | set | frozenset):
            raise InvalidValue(
                f"the column is an array, and this is {kind_of(value)}. Pass a list."
            )
        return postgres_array(list(map(member, value)))

    return bind_array


def _hstore(value: Any) -> Any:
    return postgres_hstore(value) if isinstance(value, Mapping) else _scalar(value)


def _range(value: Any) -> Any:
    if isinstance(value, str):
        return value
    if is_range(value) or (isinstance(value, Sequence) and all(map(is_range, value))):
        return postgres_range(value)
    raise InvalidValue(
        f"the column is a range, and this is {kind_of(value)}. Pass a Range, or text such "
        "as '[1,5)'."
    )


def _mysql_set(value: Any) -> Any:
    value = plain(value)
    return ",".join(map(str, value)) if isinstance(value, list) else _scalar(value)


def _datetime(value: Any) -> Any:
    if not isinstance(value, str) or value in ("infinity", "-infinity"):
        return value
    try:
        return datetime.fromisoformat(value)
    except ValueError:
        raise InvalidValue(
            "the text is not an ISO 8601 date. Give the source a row_type with a date field."
        ) from None


def _naive_datetime(value: Any) -> Any:
    value = _datetime(value)
    if isinstance(value, datetime) and value.tzinfo:
        return value.astimezone(UTC).replace(tzinfo=None)
    return value


def _day(value: Any) -> Any:
    value = _datetime(value)
    if not isinstance(value, datetime):
        return value
    if value.time() != time():
        raise InvalidValue(
            "the column would drop the time of day. Pass a date, or change the column."
        )
    return value.date()


def _checked_text(check: Any) -> Binder:
    """Return a function that checks a date with `check`, but leaves one that is text as it is.

    SQLite keeps dates as text, so the same date in another format would be another key.
    """

    def bind(value: Any) -> Any:
        value = plain(value)
        checked = check(value)
        return _for_sqlite(value if isinstance(value, str) else checked)

    return bind


def _time(value: Any, keeps_zone: bool, *, is_duration: bool) -> Any:
    if isinstance(value, datetime):
        raise InvalidValue("the column would drop the date. Pass a time, or change the column.")
    if isinstance(value, time) and value.tzinfo and not keeps_zone:
        raise InvalidValue("the column would drop the zone. Pass a time without one.")
    if isinstance(value, timedelta) and not is_duration:
        if value.days:
            raise InvalidValue("the duration is no time of day. Make the column an interval.")
        return (datetime.min + value).time()
    return value


def _whole(value: Any) -> Any:
    if not isinstance(value, float | Decimal):
        return value
    if not Decimal(value).is_finite() or not float(value).is_integer() or value != int(value):
        raise InvalidValue("the value is not a whole number. Round it, or change the column.")
    return int(value)


def _boolean(value: Any) -> Any:
    """Convert 0 and 1 to booleans, since that is how a source reads them from SQLite and MySQL."""
    return bool(value) if type(value) is int and value in (0, 1) else value


def _scalar(value: Any) -> Any:
    if isinstance(value, list | dict):
        raise InvalidValue(
            f"the column takes a single value, and this is {kind_of(value)}. Convert it "
            "to text in a transform, or make the column JSON."
        )
    return str(value) if isinstance(value, str) else value


def _sqlite_number(value: Any) -> Any:
    """Convert a decimal to the integer or float that SQLite would store, unless that drops digits."""
    text = value.exact_text if isinstance(value, ExactFloat) else value
    text = str(text) if isinstance(text, Decimal) else text
    if not (isinstance(text, str) and _NUMBER.fullmatch(text)):
        return value
    number = Decimal(text)
    if -(2**63) <= number < 2**63 and number == number.to_integral_value():
        return int(number)
    if Decimal(repr(float(number))) == number:
        return float(number)
    raise InvalidValue(
        "SQLite would keep this number as a float, and drop some of its digits. Round it to 15 "
        "digits, or make the column TEXT."
    )


def _for_postgres(value: Any) -> Any:
    # As text, the value takes its type from the column.
    return value.exact_text if isinstance(value, ExactFloat | Interval) else _scalar(value)


def _for_sqlite(value: Any) -> Any:
    if isinstance(value, ExactFloat):
        return float(value.exact_text)
    if isinstance(value, Decimal | UUID | date | time):
        return str(value)
    if isinstance(value, float) and value != value:
        raise InvalidValue(
            "SQLite would store NaN as NULL. Replace it with None, if that is meant."
        )
    return _scalar(value)


def _for_mysql(value: Any) -> Any:
    if isinstance(value, ExactFloat):
        return value.exact_text
    if isinstance(value, timedelta):
        if isinstance(value, Interval) and re.search("mon|year", value.exact_text):
            raise InvalidValue(
                "the interval has months, which the column cannot hold. Select it as text."
            )
        return mysql_duration(value)
    if isinstance(value, float | Decimal) and not Decimal(value).is_finite():
        raise InvalidValue("the database has no NaN or infinity. Replace it with None.")
    return bytes(value) if isinstance(value, memoryview) else _scalar(value)


_SENDERS: dict[str, Binder] = {
    "postgresql": _for_postgres,
    "sqlite": _for_sqlite,
    "mysql": _for_mysql,
}
