"""Manages the table that a `SqlSink` writes to: its definition, new columns and transactions."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import sqlalchemy as sa
from sqlalchemy.exc import DBAPIError

from npipeline import CheckpointError, ConfigurationError, PipelineContext
from npipeline.connectors._errors import InvalidValue
from npipeline.connectors._rows import as_mapping
from npipeline.connectors._sql.creating import (
    MAX_NEW_COLUMNS,
    add_columns,
    create_table,
    missing_columns,
)
from npipeline.connectors._sql.database import (
    ExistingDatabase,
    mysql_number,
    sqlstate,
    without_data,
)
from npipeline.connectors._sql.staging import StagingTable
from npipeline.connectors._sql.values import DeletedKey, WriteOptions
from npipeline.connectors._sql.writers import BoundRows, SqlWriter, writer_for
from npipeline.extend import require_lock, root_of
from npipeline.extend.checkpoints import MemoryStore

_BLOCKED = (
    "Another transaction holds a lock that this sink needs. If it is that of an earlier run which "
    "is paused or cut off, end that process or its database session."
)


class TargetTable:
    """The table of one `SqlSink`. If `staging` is set, rows are prepared for that table instead."""

    def __init__(
        self,
        database: ExistingDatabase,
        table: str | sa.Table,
        schema: str | None,
        options: WriteOptions,
        delete_when: Callable[[Any], object] | None,
    ) -> None:
        self._database, self._table = database, table
        self.options, self._delete_when = options, delete_when
        self.name = table if isinstance(table, str) else table.name
        self.schema = schema if isinstance(table, str) else table.schema
        self.place = f"{database.name}, table {self.name!r}"
        """The words with which a message names the table."""
        self.staging: StagingTable | None = None
        self.columns_added = 0
        """How many columns this run has added."""
        self._writer: SqlWriter | None = None

    def identity(self) -> tuple[str, str | None, str]:
        """Return a value that is equal for two sinks of the same table."""
        database = self._database
        usual = {"postgresql": "public", "sqlite": "main"}.get(database.kind, database.url.database)
        name = self.name.lower() if database.kind == "sqlite" else self.name
        return database.address, self.schema or usual, name

    def open(self, stack: ExitStack) -> None:
        """Connect and read the table's definition. `engine` can then be used until `stack` closes."""
        with self.reporting():
            self.engine = stack.enter_context(self._database.engine())
            self._read_definition()
        stack.enter_context(self._database.being_written())
        if self.options.create:
            self._changing_table = threading.Lock()
            stack.enter_context(self._database.being_changed(self.name))

    def _read_definition(self) -> None:
        """Read the table's definition, and make its writer. There is none until the table exists."""
        database, engine = self._database, self.engine
        if self.options.create and not database.has_table(engine, self.name, self.schema):
            self._writer = None
            return
        table = database.table(engine, self._table, self.schema)
        if self.staging is not None:
            table = self._open_staging(self.staging, table)
        with database.connect(engine) as connection:
            try:
                self._writer = writer_for(connection, table, self.options)
            except ConfigurationError as error:
                raise ConfigurationError(f"{self.place}: {error}") from None

    def _open_staging(self, staging: StagingTable, target: sa.Table) -> sa.Table:
        """Return the staging table's definition. Only a job's first run creates that table."""
        with self._database.turn(), self._database.connect(self.engine) as connection:
            staging.require_replaceable(connection)
        if not staging.was_created:
            self.change_schema(self.engine, lambda connection: staging.create(connection, target))
            staging.was_created = True
        if self.options.declared:
            return target.to_metadata(sa.MetaData(), name=staging.name)
        return self._database.table(self.engine, staging.name, self.schema)

    def records_for(self, items: Sequence[Any]) -> tuple[SqlWriter | None, BoundRows]:
        """Prepare a batch, and return it with its writer. With `create`, add the columns it needs."""
        deletes = list(map(self._is_deletion, items)) if self._delete_when else None
        with self.reporting():
            writer = self._writer
            if writer is not None and deletes is None and (columns := writer.by_column(items)):
                return writer, columns
            rows = list(map(as_mapping, items))
            if deletes is not None:
                rows = [self._key_of(row) if deletes[n] else row for n, row in enumerate(rows)]
            if self.options.create:
                writer, rows = self._with_columns_for(items, rows)
            return writer, list(map(writer.record, rows)) if writer else []

    def _is_deletion(self, item: Any) -> bool:
        answer = self._delete_when and self._delete_when(item)
        # Such a result would count as true, and so would delete every row.
        if inspect.iscoroutine(answer):
            answer.close()
            raise ConfigurationError(f"{self.place}: delete_when is async. Make it sync.")
        return bool(answer)

    def _key_of(self, row: Mapping[Any, Any]) -> Mapping[Any, Any]:
        return DeletedKey({key: row.get(key) for key in self.options.keys})

    def _with_columns_for(
        self, items: Sequence[Any], rows: list[Mapping[Any, Any]]
    ) -> tuple[SqlWriter | None, list[Mapping[Any, Any]]]:
        """Create the table or the columns that the rows need, and return the writer and the rows.

        A new field that is None in every row gets no column, so it is left out of those rows.
        """

        def missing() -> dict[str, Any]:
            existing = self._writer.binders if self._writer else {}
            return missing_columns(items, rows, existing, self.options, self.engine.dialect)

        writer = self._writer
        if writer is not None and all(row.keys() <= writer.binders.keys() for row in rows):
            return writer, rows
        if writer is None or missing():
            with self._changing_table:
                self._add_missing_columns(missing)
        if (writer := self._writer) is None:
            if rows and not self.options.keys:
                raise InvalidValue(
                    "no field has a value, so no table can be made. Give the rows a class."
                )
            return None, rows
        known = writer.binders.keys()
        return writer, [
            row if row.keys() <= known else {name: row[name] for name in row if name in known}
            for row in rows
        ]

    def _add_missing_columns(self, missing: Callable[[], dict[str, Any]]) -> None:
        """Create or alter the table. Another process may be making the same change."""
        self._read_definition()
        while types := missing():
            try:
                self._add_columns(types)
            except DBAPIError:
                self._read_definition()
                if missing().keys() == types.keys():
                    raise
            else:
                self._read_definition()
                if unseen := missing().keys() & types.keys():
                    raise InvalidValue(
                        "the database changes this name. Rename the field.", min(unseen)
                    )

    def _add_columns(self, types: dict[str, Any]) -> None:
        engine, schema = self.engine, self.schema
        if self._writer is None:
            self.change_schema(
                engine, lambda c: create_table(c, self.name, schema, types, self.options.keys)
            )
            return
        if (room := MAX_NEW_COLUMNS - self.columns_added) < len(types):
            raise InvalidValue(
                f"a run adds at most {MAX_NEW_COLUMNS} columns, and this would be another. If these "
                "names are data, put them in one field as a dict.",
                list(types)[room],
            )
        names = [self.name, self.staging.name] if self.staging else [self.name]
        for table in [self._database.table(engine, name, schema) for name in names]:
            self.change_schema(engine, functools.partial(add_columns, table=table, types=types))
        self.columns_added += len(types)

    def change_schema(self, engine: sa.Engine, work: Callable[[sa.Connection], None]) -> None:
        """Create, alter or drop a table in a transaction of its own, since MySQL commits at once."""
        if self._database.kind == "mysql" and self._database.is_in_callers_transaction:
            raise ConfigurationError(
                f"{self.place}: creating or changing a table would commit the open transaction of "
                "this Connection. Commit first, or pass its engine."
            )
        require_lock()
        self.transact(engine, work)

    def transact(self, engine: sa.Engine, work: Callable[[sa.Connection], None]) -> None:
        """Run `work` in one transaction. Under a checkpoint, warn and try again if a lock blocks it."""
        context = PipelineContext.current()
        checkpoint = None if context is None else root_of(context).checkpoint
        is_checkpointed = checkpoint is not None
        is_lasting = checkpoint is not None and not isinstance(checkpoint.store, MemoryStore)
        if is_lasting and self._database.is_in_callers_transaction:
            raise CheckpointError(
                f"{self.place}: the Connection is in a transaction, so the checkpoint would count "
                "rows that may yet be rolled back. Commit first, or pass the engine."
            )
        for is_last, wait in zip((False, True), self._database.lock_waits, strict=True):
            try:
                with self.reporting(), self._database.transaction(engine) as connection:
                    if is_checkpointed:
                        self._database.safeguard(connection, wait)
                    work(connection)
                    # The rows are locked now, so a run that takes over can only write after us.
                    require_lock()
                return
            except DBAPIError as error:
                if context is None or not is_checkpointed or not self._is_lock_timeout(error):
                    raise
                if is_last:
                    error.args = (f"{error.args[0]}. {_BLOCKED}",)
                    raise
                context.observability.logger.warning("%s: still waiting. %s", self.place, _BLOCKED)

    def _is_lock_timeout(self, error: DBAPIError) -> bool:
        if self._database.kind == "postgresql":
            return sqlstate(error) == "55P03"
        if self._database.kind == "mysql":
            return mysql_number(error) == 1205
        return getattr(error.orig, "sqlite_errorname", None) == "SQLITE_BUSY"

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """Add the database and the table to the block's errors, and remove row data from them."""
        try:
            with without_data(self.place, self._database.kind):
                yield
        except InvalidValue as invalid:
            raise invalid.at(self.place) from None
