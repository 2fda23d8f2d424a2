"""Manages the staging table of `SqlSink(replace=True)`, which holds a job's rows until it finishes."""

from __future__ import annotations

import hashlib
import re
import secrets
from typing import Any

import sqlalchemy as sa

from npipeline import ConfigurationError
from npipeline.connectors._sql.database import require_transactions
from npipeline.extend import Job, require_lock

_SQLITE_NAME = r"""(?:"(?:[^"]|"")*+"|'(?:[^']|'')*+'|`(?:[^`]|``)*+`|\[[^\]]*\]|[^\s(]+)"""
_SQLITE_TABLE = re.compile(rf"CREATE TABLE\s*{_SQLITE_NAME}")
_SQLITE_INDEX = re.compile(rf"CREATE UNIQUE INDEX\s*{_SQLITE_NAME}\s*(?i:ON)\s*{_SQLITE_NAME}")
# Each query gives the name of a table that has a foreign key to the table `name`.
_REFERRERS = {
    "postgresql": "SELECT CAST(CAST(conrelid AS regclass) AS text) FROM pg_constraint "
    "WHERE contype = 'f' AND confrelid = (SELECT c.oid FROM pg_class c JOIN pg_namespace n "
    "ON n.oid = relnamespace WHERE relname = :name "
    "AND COALESCE(nspname = :schema, pg_table_is_visible(c.oid)))",
    "mysql": "SELECT table_name FROM information_schema.key_column_usage WHERE "
    "referenced_table_schema = COALESCE(:schema, DATABASE()) AND referenced_table_name = :name",
    "sqlite": "SELECT t.name FROM {catalog} t, pragma_foreign_key_list(t.name, COALESCE(:schema, "
    "'main')) k WHERE t.type = 'table' AND k.\"table\" = :name COLLATE NOCASE",
}


class StagingTable:
    """The staging table of one job, for the table `target`.

    Its name starts with a digest of the checkpoint's name and of `target`, by which a later job
    finds a table that was left behind. Each `connection` is in a transaction of the caller's.
    """

    def __init__(self, kind: str, schema: str | None, target: str, job: Job | None) -> None:
        self._kind, self._schema, self._target = kind, schema, target
        # Runs without a checkpoint share no prefix, since they may be running at the same time.
        owner, job_id = (job.name, job.id) if job else (secrets.token_hex(), "")
        self._prefix = f"npipeline_staging_{_digest(owner, target)}_"
        self.name = self._prefix + _digest(job_id)
        self.was_created = False
        """Whether this run, or an earlier run of the job, has created the table."""
        self._table = sa.table(self.name, schema=schema)

    def require_replaceable(self, connection: sa.Connection) -> None:
        """Raise unless the target's rows can be deleted in a transaction, with no harm to others."""
        names = {"schema": self._schema, "name": self._target}
        catalog = _quoted(connection, sa.table("sqlite_master", schema=self._schema))
        query = sa.text(_REFERRERS[self._kind].format(catalog=catalog))
        if referrer := connection.scalar(query, names):
            raise ConfigurationError(
                f"The table {referrer!r} has a foreign key to {self._target!r}, so replace=True "
                "would delete or break its rows. Use upsert_on= and delete_when= instead."
            )
        if self._kind == "mysql":
            require_transactions(connection, self._schema, self._target)

    def create(self, connection: sa.Connection, target: sa.Table) -> None:
        """Create the table as an empty copy of `target`, and drop those that earlier jobs left."""
        names = sa.inspect(connection).get_table_names(self._schema)
        # A run that has lost its lock may have listed the table of the job that took over.
        require_lock()
        for name in names:
            if name.startswith(self._prefix) and name != self.name:
                self.drop(connection, name)
        if self.name in names:
            return
        staging, original = _quoted(connection, self._table), _quoted(connection, target)
        if self._kind == "sqlite":
            self._copy_sqlite_definition(connection)
        elif self._kind == "mysql":
            connection.exec_driver_sql(f"CREATE TABLE {staging} LIKE {original}")
        else:
            like = f"LIKE {original} INCLUDING ALL EXCLUDING IDENTITY"
            connection.exec_driver_sql(f"CREATE TABLE {staging} ({like})")
            self._share_sequences(connection, target)

    def _share_sequences(self, connection: sa.Connection, target: sa.Table) -> None:
        """Number rows from the target's own sequences, or its later inserts would collide with them."""
        statement = sa.text(
            "SELECT format('ALTER TABLE %s ALTER %I SET DEFAULT nextval(%L)', "
            "CAST(:staging AS text), attname, pg_get_serial_sequence(:target, attname)) "
            "FROM pg_attribute WHERE attrelid = CAST(CAST(:target AS text) AS regclass) "
            "AND attidentity <> '' AND NOT attisdropped"
        )
        # A dialect with named parameters does not double the percent signs in a name.
        quote = type(connection.dialect)(paramstyle="named").identifier_preparer.format_table  # type: ignore[call-arg]
        names = {"staging": quote(self._table), "target": quote(target)}
        for change in connection.scalars(statement, names).all():
            connection.exec_driver_sql(change, execution_options={"no_parameters": True})

    def _copy_sqlite_definition(self, connection: sa.Connection) -> None:
        """Repeat the statements that made the table and its unique indexes, since SQLite has no LIKE."""
        catalog = sa.table(
            "sqlite_master", *map(sa.column, ("tbl_name", "sql")), schema=self._schema
        )
        is_ours = catalog.c.tbl_name.collate("NOCASE") == self._target
        found = connection.scalars(
            sa.select(catalog.c.sql).where(is_ours, catalog.c.sql.is_not(None))
        )
        statements, staging = found.all(), _quoted(connection, self._table)
        tables = [start for each in statements if (start := _SQLITE_TABLE.match(each))]
        if not tables:
            raise ConfigurationError(
                f"replace=True needs a plain table, and {self._target!r} is none."
            )
        connection.exec_driver_sql(f"CREATE TABLE {staging} {tables[0].string[tables[0].end() :]}")
        for number, each in enumerate(statements):
            if start := _SQLITE_INDEX.match(each):
                index = f"CREATE UNIQUE INDEX {staging}_{number} ON {self.name}"
                connection.exec_driver_sql(index + each[start.end() :])

    def has_rows(self, connection: sa.Connection, *, locking: bool = False) -> bool:
        query: Any = sa.select(sa.literal_column("1")).select_from(self._table).limit(1)
        return connection.scalar(query.with_for_update() if locking else query) is not None

    def move_rows(self, connection: sa.Connection, definition: sa.Table) -> None:
        """Replace the target's rows with the staged ones. `definition` describes the staging table.

        An empty staging table replaces nothing, so this can be repeated after a crash.
        """
        staging = _quoted(connection, self._table)
        target = _quoted(connection, sa.table(self._target, schema=self._schema))
        # We lock first, or another run could move the rows between our check and our DELETE.
        if self._kind == "postgresql":  # Readers do not wait for this lock.
            connection.exec_driver_sql(
                f"LOCK TABLE {target}, {staging} IN SHARE ROW EXCLUSIVE MODE"
            )
        if not self.has_rows(connection, locking=True):
            return
        self.require_replaceable(connection)
        quote = connection.dialect.identifier_preparer.quote_identifier
        columns = ", ".join(quote(each.name) for each in definition.columns if not each.computed)
        overriding = "OVERRIDING SYSTEM VALUE " if self._kind == "postgresql" else ""
        connection.exec_driver_sql(f"DELETE FROM {target}")
        connection.exec_driver_sql(
            f"INSERT INTO {target} ({columns}) {overriding}SELECT {columns} FROM {staging}"
        )
        connection.exec_driver_sql(f"DELETE FROM {staging}")

    def drop(self, connection: sa.Connection, name: str | None = None) -> None:
        """Drop this job's table, or the one called `name`, if it exists."""
        table = sa.table(name or self.name, schema=self._schema)
        connection.exec_driver_sql(f"DROP TABLE IF EXISTS {_quoted(connection, table)}")


def _quoted(connection: sa.Connection, table: sa.TableClause) -> str:
    return connection.dialect.identifier_preparer.format_table(table)


def _digest(*parts: str) -> str:
    """Return a part of a staging table's name. A resume finds its table by it, so it must not change."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]
