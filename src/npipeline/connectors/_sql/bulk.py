"""Sends a large batch to PostgreSQL with COPY, where that gives the same result as an INSERT of each row.

We check the table and the values first. If the server or the driver then refuses the batch, we undo
the attempt, and the caller inserts the rows. So the error that a policy sees is that of the INSERT.
"""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Callable, Mapping, Sequence
from datetime import date, datetime, time
from decimal import Decimal
from types import NoneType
from typing import Any
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql

from npipeline.connectors._sql.database import sqlstate

FEWEST_ROWS = 200
"""For a smaller batch, the further statements of an upsert cost about as much as COPY saves."""

# COPY parses each value's text as the column's type, but INSERT casts from the value's own type. For
# these pairs both give the same. A float in a NUMERIC column, for example, would keep more digits.
# INSERT sends a `str` with no type, so that suits all of these columns.
_SAME_AS_TEXT: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("smallint", "integer", "bigint"), (int,)),
    **dict.fromkeys(("text", "character varying", "bpchar", "json", "jsonb", "real"), ()),
    **dict.fromkeys(("timestamp with time zone", "timestamp without time zone"), (datetime,)),
    "numeric": (int, Decimal),
    "double precision": (int, float),
    "boolean": (bool,),
    "date": (date,),
    "time without time zone": (time,),
    "uuid": (UUID,),
    "bytea": (bytes,),
}

# This gives the columns that COPY may fill, or no row if it could treat the table differently.
_COLUMNS = sa.text("""
SELECT attname, format_type(atttypid, -1), typtype = 'e'
FROM pg_class c JOIN pg_attribute ON attrelid = c.oid JOIN pg_type t ON t.oid = atttypid
WHERE c.oid = to_regclass(concat_ws('.', quote_ident(:schema), quote_ident(:name)))
-- COPY would accept a value for a column that is GENERATED ALWAYS AS IDENTITY.
AND attnum > 0 AND attidentity <> 'a' AND attgenerated = ''
AND relkind = 'r' AND NOT (relispartition OR relhasrules OR relrowsecurity)
-- COPY does not check a domain's constraints in a column that the rows leave out.
AND NOT EXISTS (SELECT FROM pg_attribute a JOIN pg_type d ON d.oid = a.atttypid
    WHERE a.attrelid = c.oid AND d.typtype = 'd')
-- Triggers, some constraints and users' functions can tell one statement from many.
AND NOT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = c.oid AND NOT tgisinternal)
AND NOT EXISTS (SELECT FROM pg_constraint
    WHERE conrelid = c.oid AND (confrelid = c.oid OR condeferrable AND contype <> 'f'))
AND NOT EXISTS (SELECT FROM pg_depend part
    JOIN pg_depend used ON (used.classid, used.objid) = (part.classid, part.objid)
    JOIN pg_proc p ON used.refclassid = 'pg_proc'::regclass AND p.oid = used.refobjid
    JOIN pg_language l ON l.oid = prolang
    WHERE part.refclassid = 'pg_class'::regclass AND part.refobjid = c.oid
    AND part.classid IN ('pg_attrdef'::regclass, 'pg_constraint'::regclass)
    AND lanname NOT IN ('c', 'internal'))
AND NOT EXISTS (SELECT FROM pg_constraint
    JOIN pg_attribute a ON a.attrelid = confrelid AND a.attnum = ANY (confkey)
    WHERE confrelid = c.oid AND a.attname = ANY (CAST(:updated AS name[])))
-- An upsert creates a temporary table.
AND (NOT :upserts OR has_database_privilege(current_database(), 'TEMPORARY')
    AND NOT EXISTS (SELECT FROM pg_event_trigger WHERE evtenabled <> 'D'))
""")

# These codes mean a lost connection, a deadlock, a lock timeout and the like. No row causes them.
_NOT_ABOUT_THE_ROWS = ("08", "40", "55", "57")
_IS_COPY = "npipeline_copy"


class _RefusedValueError(Exception):
    """COPY has failed on a value. If the driver refused it, as for a NUL, there is no SQLSTATE."""


def enable_copy(connection: sa.Connection) -> bool:
    """Let the connection's engine run our COPY statements. Return False if its driver cannot."""
    if connection.dialect.driver != "psycopg" or connection.dialect.is_async:
        return False
    if not sa.event.contains(connection.dialect, "do_executemany", _run_copy):
        sa.event.listen(connection.dialect, "do_executemany", _run_copy)
    return True


def _run_copy(cursor: Any, statement: str, rows: Sequence[Any], context: Any) -> bool:
    """Run a COPY inside SQLAlchemy, so that its errors, logs and events are those of any statement."""
    if not context.execution_options.get(_IS_COPY):
        return False
    try:
        with cursor.copy(statement.replace("%%", "%")) as copy:
            for row in rows:
                copy.write_row(row)
    except (context.dialect.loaded_dbapi.DataError, ValueError) as error:
        raise _RefusedValueError from error
    return True


def try_copy(
    connection: sa.Connection,
    table: sa.Table,
    columns: Mapping[str, Sequence[Any]],
    keys: Sequence[str],
    on_conflict: Callable[[Any], Any],
) -> bool:
    """Store the values of `columns` as rows, or store nothing and return False.

    With `keys` it is an upsert, and `on_conflict` adds that clause to an INSERT.
    """
    if connection.get_execution_options().get("schema_translate_map"):
        return False
    # A transaction that has used a temporary table cannot be prepared.
    if keys and isinstance(connection.get_transaction(), sa.TwoPhaseTransaction):
        return False
    try:
        with connection.begin_nested():
            types = _types_to_copy(connection, table, columns, keys)
            if types is None:
                return False
            if not keys:
                _copy(connection, table, columns)
                return True
            incoming = _temporary_table(connection, types)
            numbered = (*columns.values(), itertools.count())
            _copy(connection, incoming, dict(zip(incoming.c.keys(), numbered, strict=True)))
            *values, number = incoming.c
            rows = sa.select(*values).order_by(number)
            insert = postgresql.insert(table).from_select(list(columns), rows)
            connection.execute(on_conflict(insert))
            connection.exec_driver_sql(f"TRUNCATE pg_temp.{incoming.name}")
            return True
    except _RefusedValueError:
        return False
    except sa.exc.DBAPIError as error:
        # statement_timeout may be enough for each row, but not for the whole batch.
        is_too_slow = sqlstate(error) == "57014" and "statement timeout" in str(error.orig)
        if is_too_slow or (sqlstate(error) and not sqlstate(error).startswith(_NOT_ABOUT_THE_ROWS)):
            return False
        raise


def _types_to_copy(
    connection: sa.Connection,
    table: sa.Table,
    columns: Mapping[str, Sequence[Any]],
    keys: Sequence[str],
) -> list[str] | None:
    """Return the SQL type of each column, or None if COPY could differ from INSERT."""
    updated = [name for name in columns if keys and name not in keys]
    about = {"schema": table.schema, "name": table.name, "updated": updated, "upserts": bool(keys)}
    found = {name: rest for name, *rest in connection.execute(_COLUMNS, about)}
    if not columns.keys() <= found.keys():
        return None
    for name, values in columns.items():
        sql_type, is_enum = found[name]
        if "without time zone" in sql_type and getattr(table.c[name].type, "timezone", False):
            return (
                None  # The column has changed since the sink opened. COPY would ignore the zones.
            )
        classes = set(map(type, values)) - {NoneType}
        if classes and not is_enum and sql_type.removesuffix("[]") not in _SAME_AS_TEXT:
            return None
        if not classes <= {str, *_SAME_AS_TEXT.get(sql_type, ())}:
            return None
    # One statement cannot update a row twice. The server finds the keys that only it takes as equal.
    if keys and len(set(zip(*(columns[key] for key in keys), strict=True))) < len(columns[keys[0]]):
        return None
    return [found[name][0] for name in columns]


def _temporary_table(connection: sa.Connection, types: list[str]) -> sa.TableClause:
    """Return an empty table with columns of these types, and one more for the order of the rows.

    It lasts until the commit. The batches of one long transaction share it, as each table takes locks.
    """
    columns = {f"value_{n}": each for n, each in enumerate(types)} | {"number": "integer"}
    definition = ", ".join(f"{name} {each}" for name, each in columns.items())
    name = f"npipeline_copy_{hashlib.sha256(definition.encode()).hexdigest()[:16]}"
    connection.exec_driver_sql(
        f"CREATE TEMPORARY TABLE IF NOT EXISTS {name} ({definition}) ON COMMIT DROP",
        execution_options={"no_parameters": True},
    )
    return sa.table(name, *map(sa.column, columns), schema="pg_temp")


def _copy(connection: sa.Connection, table: sa.TableClause, columns: Mapping[str, Any]) -> None:
    preparer = connection.dialect.identifier_preparer
    names = ", ".join(map(preparer.quote, columns))
    connection.exec_driver_sql(
        f"COPY {preparer.format_table(table)} ({names}) FROM STDIN",
        list(zip(*columns.values(), strict=False)),
        {_IS_COPY: True},
    )
