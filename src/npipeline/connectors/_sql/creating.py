"""Chooses and creates the columns that rows need, for `SqlSink(create=True)`."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from typing import Any, Literal, get_args, get_origin, get_type_hints
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.dialects import mysql, postgresql
from sqlalchemy.schema import CreateColumn

from npipeline import ConfigurationError
from npipeline._text import kind_of
from npipeline.connectors._errors import InvalidValue
from npipeline.connectors._rows import alternatives, fields_of, is_row_class, plain
from npipeline.connectors._sql.literals import JSON_NULL, JsonString
from npipeline.connectors._sql.values import (
    MYSQL_DECIMALS,
    Binder,
    DeletedKey,
    WriteOptions,
    bind_value,
    is_number_or_time,
)

MAX_NEW_COLUMNS = 100
MAX_NAME_BYTES = 63
_MYSQL_KEY_BYTES = 3072
_INVALID_IN_NAMES = re.compile(r"[\0\ud800-\udfff]|^npipeline_\d+\Z")
_INVALID_IN_NAMES_OF = {
    "mysql": re.compile(r"[\x01-\x1f\U00010000-\U0010ffff]| \Z"),
    # Every table has these system columns.
    "postgresql": re.compile(r"^(?:tableoid|[xc]min|[xc]max|ctid)\Z"),
}

# A class comes before its base class.
_TYPES: dict[type, Any] = {
    bool: sa.Boolean(),
    int: sa.BigInteger(),
    float: sa.Double(),
    Decimal: sa.Numeric(),
    str: sa.Text(),
    bytes: sa.LargeBinary(),
    datetime: sa.DateTime(),
    date: sa.Date(),
    time: sa.Time(),
    UUID: sa.Text(),
    dict: sa.JSON(),
}
_TYPES_OF: dict[str, dict[type, Any]] = {
    "sqlite": _TYPES,
    "postgresql": _TYPES
    | {timedelta: postgresql.INTERVAL(), UUID: postgresql.UUID(), dict: postgresql.JSONB()},
    "mysql": _TYPES
    | {
        Decimal: sa.Numeric(65, MYSQL_DECIMALS),
        str: mysql.LONGTEXT(charset="utf8mb4"),
        bytes: mysql.LONGBLOB(),
        datetime: mysql.DATETIME(fsp=6),
        time: mysql.TIME(fsp=6),
        timedelta: mysql.TIME(fsp=6),
        UUID: sa.CHAR(36),
    },
}


def missing_columns(
    items: Sequence[Any],
    rows: Sequence[Mapping[Any, Any]],
    existing: Mapping[str, Binder],
    options: WriteOptions,
    dialect: sa.Dialect,
) -> dict[str, Any]:
    """Return the type of each column that a batch needs and the table lacks.

    `rows` are the `items` as mappings. `existing` has the function that prepares a value for each
    of the table's columns, and is empty if there is no table. This raises `InvalidValue` if any row would
    be refused, so that such a row adds no column.
    """
    names = {name.lower(): name for name in existing}
    hinted: dict[str, type | None] = {}
    values: dict[str, list[Any]] = {}
    for item, row in zip(items, rows, strict=True):
        options.require_values(row)
        for name in () if isinstance(row, DeletedKey) else row:
            if name in existing:
                continue
            if name not in values:
                _require_usable_name(name, names, options.kind)
                names[name.lower()], values[name] = name, []
                hinted[name] = _field_classes(type(item)).get(name)  # type: ignore[arg-type]
            if row[name] is not None:
                values[name].append(row[name])
    types = {
        name: _column_type(name, hinted[name], values[name], options, dialect) for name in values
    }
    types = {name: each for name, each in types.items() if each is not None}
    if options.newer_by in types and not is_number_or_time(types[options.newer_by]):
        raise InvalidValue(
            "newer_by needs numbers or times. Convert text with a row_type or in a transform.",
            options.newer_by,
        )
    if types:
        binders = {**existing, **{name: options.binder(name, types[name]) for name in types}}
        for row in rows:
            for name in filter(binders.__contains__, row):
                bind_value(binders, name, row[name])
    return types


def _require_usable_name(name: Any, taken: Mapping[str, str], kind: str) -> None:
    """Refuse a name that cannot be a new column's. `taken` maps lower-case names to real ones."""
    if not isinstance(name, str):
        problem = f"a field's name is {kind_of(name)}, and not text"
    elif _INVALID_IN_NAMES.search(name) or _INVALID_IN_NAMES_OF.get(kind, _INVALID_IN_NAMES).search(
        name
    ):
        problem = "this name is reserved, or has a character that the database does not allow"
    elif not 0 < len(name.encode()) <= MAX_NAME_BYTES:
        problem = f"a column's name must have 1 to {MAX_NAME_BYTES} bytes"
    elif name.lower() in taken:
        problem = f"this name differs from that of the column {taken[name.lower()]!r} only in case"
    else:
        return
    raise InvalidValue(f"{problem}. Rename the field.", name if isinstance(name, str) else None)


@functools.lru_cache(maxsize=256)
def _field_classes(row_class: type) -> dict[str, type | None]:
    """Return the class that each field's annotation names, or None if it names no single one."""
    hints = {}
    with suppress(ConfigurationError, NameError):  # The values decide if we cannot read the hints.
        if is_row_class(row_class):
            fields = fields_of(row_class)
            hints = {name: each.hint for each in fields for name in (each.name, *each.aliases)}
        elif issubclass(row_class, tuple):
            hints = get_type_hints(row_class)
    return {name: _class_in(hint) for name, hint in hints.items()}


def _class_in(hint: Any) -> type | None:
    classes: set[Any] = set()
    for each in alternatives(hint)[0]:
        cls = get_origin(each) or each
        if cls is Literal or (isinstance(cls, type) and issubclass(cls, Enum)):
            members = get_args(each) or list(each)
            classes |= {type(plain(member)) for member in members if member is not None}
        elif not isinstance(cls, type):
            return None
        elif is_row_class(cls) or cls is Sequence or issubclass(cls, Mapping | list | tuple | set):
            classes.add(dict)
        else:
            classes.add(cls)
    if len(classes) > 1:
        return Decimal if classes <= {int, float, Decimal} else None
    return next(iter(classes), None)


def _class_of_values(values: list[Any], is_key: bool) -> type:
    """Return the class whose column suits the first value. `dict` stands for all of JSON."""
    first = plain(values[0])
    if values[0] is JSON_NULL or isinstance(first, dict | list | JsonString):
        return dict
    if isinstance(first, bool) or not isinstance(first, int | float | Decimal):
        return type(first)
    numbers = [Decimal(each) for each in values if isinstance(each, float | Decimal)]
    are_whole = all(each.is_finite() and each == each.to_integral_value() for each in numbers)
    return int if is_key and are_whole else Decimal


def _column_type(
    name: str, hinted: type | None, values: list[Any], options: WriteOptions, dialect: sa.Dialect
) -> Any:
    """Return the type for a field, from its annotation or else its values. None means no column yet."""
    types, is_key = _TYPES_OF[options.kind], name in options.keys

    def known_base(cls: type | None) -> type | None:
        return next((base for base in types if cls and issubclass(cls, base)), None)

    cls = known_base(hinted)
    if cls is None and not values:
        return None
    cls = cls or known_base(_class_of_values(values, is_key))
    if cls is None:
        raise InvalidValue(
            f"create=True has no column type for {kind_of(values[0])} in this database. Convert it "
            "to text or a number in a transform.",
            name,
        )
    has_zone = any(getattr(value, "tzinfo", None) for value in values)
    if options.kind == "postgresql" and cls in (datetime, time) and has_zone:
        return type(types[cls])(timezone=True)
    if options.kind == "mysql" and cls in (str, bytes) and is_key:
        size = _MYSQL_KEY_BYTES // len(options.keys)
        # The usual collations ignore case, accents and trailing spaces, which would merge keys.
        exact = "utf8mb4_nopad_bin" if getattr(dialect, "is_mariadb", False) else "utf8mb4_0900_bin"
        return sa.VARBINARY(size) if cls is bytes else sa.VARCHAR(size // 4, collation=exact)
    return types[cls]


def create_table(
    connection: sa.Connection, name: str, schema: str | None, types: dict[str, Any], keys: list[str]
) -> None:
    """Create a table with these columns. Only those of the primary key are NOT NULL."""
    table = _described(name, schema, types)
    if keys:
        table.append_constraint(sa.PrimaryKeyConstraint(*keys))
    table.create(connection)


def add_columns(connection: sa.Connection, table: sa.Table, types: dict[str, Any]) -> None:
    """Add those of the columns that `table` does not have."""
    quoted = connection.dialect.identifier_preparer.format_table(table)
    for column in _described(table.name, table.schema, types).columns:
        if column.name not in table.columns:
            definition = CreateColumn(column).compile(dialect=connection.dialect)
            connection.exec_driver_sql(f"ALTER TABLE {quoted} ADD COLUMN {definition}")


def _described(name: str, schema: str | None, types: dict[str, Any]) -> sa.Table:
    columns = [sa.Column(key, types[key], quote=True, autoincrement=False) for key in types]
    engines: dict[str, Any] = {"mysql_engine": "InnoDB", "mariadb_engine": "InnoDB"}
    return sa.Table(name, sa.MetaData(), *columns, schema=schema, **engines)
