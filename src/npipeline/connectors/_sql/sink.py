"""The sink that inserts into a table."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, Self

from npipeline import CheckpointError, ConfigurationError, PipelineContext
from npipeline.connectors._errors import ConnectorError, InvalidValue, import_extra
from npipeline.connectors._rows import columns_option, rows_of
from npipeline.extend import Delivery, Job, Participant, current_delivery, require_lock, root_of
from npipeline.extend.checkpoints import MemoryStore

if TYPE_CHECKING:
    import sqlalchemy as sa

    from npipeline.connectors._sql.deliveries import DeliveryLog
    from npipeline.connectors._sql.writers import BoundRecord
    from npipeline.extend.databases import DatabaseLike

_FULLY_SUPPORTED = ("sqlite", "postgresql", "mysql")
_THEIR_NAMES = "SQLite, PostgreSQL, MySQL and MariaDB"
_BLOCKED = (
    "Another transaction holds a lock that this sink needs. If it is that of an earlier run which "
    "is paused or cut off, end that process or its database session."
)


class SqlSink(Participant):
    """Inserts a row, or a list of rows, into an existing table in one transaction.

    A value is stored as a plain INSERT would store it, or its row is refused with a `RowError`.
    The database's errors are raised as SQLAlchemy's, for a policy to match. Their messages hold no
    values; the driver's error is in `orig`. Calls run in a thread, unless the `Engine` is tied to
    its own, and a cancelled run waits for the call in progress.

    Under a checkpoint each row is stored once. Without `upsert_on`, rows wait until a checkpoint
    holds them, and the sink keeps account of them in the table `npipeline_deliveries`. A run that
    has lost the checkpoint's lock commits nothing.

    Args:
        database: The path of a SQLite file, a SQLAlchemy URL, or a sync `Engine` or `Connection`.
            If a `Connection` is in a transaction, the sink writes inside it, and the caller commits.
        table: A name, or a SQLAlchemy `Table`.
        upsert_on: The columns of a primary key or unique index. A row whose values in them exist
            already updates that row. Of several in one batch, the last wins.
        schema: The schema of a table that is given by name.
    """

    def __init__(
        self,
        database: DatabaseLike | sa.Connection,
        table: str | sa.Table,
        *,
        upsert_on: str | Sequence[str] | None = None,
        schema: str | None = None,
    ) -> None:
        import_extra("sqlalchemy", "sql", "A SQL connector")
        from npipeline.connectors._sql.database import database_for

        self._database = database_for(database)
        self._table = table
        self._name, self._schema = (
            (table, schema) if isinstance(table, str) else (table.name, table.schema)
        )
        self._place = f"{self._database.name}, table {self._name!r}"
        keys = [upsert_on] if isinstance(upsert_on, str) else upsert_on
        self._keys = [] if keys is None else columns_option("upsert_on", keys)
        if self._keys and self._database.kind not in _FULLY_SUPPORTED:
            raise ConfigurationError(
                f"{self._place}: upsert_on works with {_THEIR_NAMES} only. Leave it out."
            )
        self.blocking = not self._database.is_tied_to_thread
        self.idempotent = bool(self._keys)
        self.defers_writes = not self._keys
        self._entries: list[ExitStack] = []
        self._job: Job | None = None
        self._log: DeliveryLog | None = None
        self._log_was_opened = self._has_checked_log = False
        self._last_taken = self._last_saved = 0
        self._recorded = (-1, 0)

    def __enter__(self) -> Self:
        from npipeline.connectors._sql.writers import WRITERS, SqlWriter

        database = self._database
        with ExitStack() as stack:
            with self._reporting():
                engine = self._engine = stack.enter_context(database.engine())
                table = database.table(engine, self._table, self._schema)
                is_given = table is self._table
                with database.connect(engine) as connection:
                    make_writer = WRITERS.get(database.kind, SqlWriter)
                    try:
                        self._writer = make_writer(connection, table, self._keys, is_given)
                    except ConfigurationError as error:
                        raise ConfigurationError(f"{self._place}: {error}") from None
            if self._log is not None and not self._has_checked_log:
                self._open_log(self._log, table)
            stack.enter_context(database.being_written())
            self._entries.append(stack.pop_all())
        return self

    def _open_log(self, log: DeliveryLog, table: sa.Table) -> None:
        # The head row is created only once in a job, so its absence shows that the job has ended.
        has_head = self._log_was_opened
        if not has_head:
            with self._reporting():
                log.create_table(self._database, self._engine, table)
        self._transact(
            self._engine, lambda connection: log.open(connection, self._last_saved, has_head)
        )
        self._log_was_opened = self._has_checked_log = True

    def __exit__(self, *_: object) -> None:
        self._entries.pop().close()

    def __call__(self, item: Any) -> None:
        if not self._entries:
            raise ConnectorError(
                "This SqlSink is not open. Pass it to add_sink() itself, or call it inside `with`."
            )
        with self._reporting():
            records = [self._writer.record(row) for row in rows_of(item)]
        delivery = current_delivery()
        if self._log is not None and delivery is not None:
            self._write_once(self._log, delivery, records)
        else:
            self._transact(self._engine, lambda connection: self._writer.write(connection, records))

    def _write_once(self, log: DeliveryLog, delivery: Delivery, records: list[BoundRecord]) -> None:
        def write(connection: sa.Connection) -> None:
            offsets = log.claim(connection, delivery, len(records))
            self._writer.write(connection, [records[offset] for offset in offsets])

        reached = self._last_saved, delivery.done_below
        if reached > self._recorded:
            self._transact(self._engine, lambda connection: log.advance(connection, *reached))
            self._recorded = reached
        self._transact(self._engine, write)

    def _transact(self, engine: sa.Engine, work: Callable[[sa.Connection], None]) -> None:
        """Run `work` in one transaction. Under a checkpoint, warn and try again if a lock blocks it."""
        from sqlalchemy.exc import DBAPIError

        from npipeline.extend.databases import GIVE_UP_AFTER_SECONDS, WARN_AFTER_SECONDS

        context = PipelineContext.current()
        checkpoint = None if context is None else root_of(context).checkpoint
        is_checkpointed = checkpoint is not None
        is_lasting = checkpoint is not None and not isinstance(checkpoint.store, MemoryStore)
        if is_lasting and self._database.is_in_callers_transaction:
            raise CheckpointError(
                f"{self._place}: the Connection is in a transaction, so the checkpoint would count "
                "rows that may yet be rolled back. Commit first, or pass the engine."
            )
        for is_last, wait in ((False, WARN_AFTER_SECONDS), (True, GIVE_UP_AFTER_SECONDS)):
            try:
                with self._reporting(), self._database.transaction(engine) as connection:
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
                context.observability.logger.warning("%s: still waiting. %s", self._place, _BLOCKED)

    def _is_lock_timeout(self, error: sa.exc.DBAPIError) -> bool:
        from npipeline.connectors._sql.database import mysql_number, sqlstate

        if self._database.kind == "postgresql":
            return sqlstate(error) == "55P03"
        if self._database.kind == "mysql":
            return mysql_number(error) == 1205
        return getattr(error.orig, "sqlite_errorname", None) == "SQLITE_BUSY"

    def checkpoint_obstacle(self) -> str | None:
        if self._database.kind in _FULLY_SUPPORTED:
            return None
        return f"a SqlSink can store each row once only in {_THEIR_NAMES}. Use a sink of your own."

    def checkpoint_target(self) -> str:
        return json.dumps([self._database.address, self._schema, self._name])

    def join_job(self, job: Job | None, state: Any) -> None:
        from npipeline.connectors._sql.deliveries import DeliveryLog

        earlier, self._job = self._job, job if self.defers_writes else None
        if job and earlier and job.id == earlier.id and job.node_id != earlier.node_id:
            raise CheckpointError(
                f"{earlier.node_id!r} and {job.node_id!r} are the same SqlSink, which could not "
                "tell their rows apart. Make one for each node."
            )
        self._log = DeliveryLog(self._job, self._schema) if self._job else None
        self._log_was_opened, self._has_checked_log = state is not None, False
        # We number the checkpoints, so that the delivery log can record which one held its rows.
        self._last_taken = self._last_saved = state.get("checkpoint", 0) if state else 0
        self._recorded = (-1, 0)

    def snapshot(self) -> Any:
        if not self._log_was_opened:
            return None
        self._last_taken += 1
        return {"ledger": "opened", "checkpoint": self._last_taken}

    def commit(self, finished: bool) -> None:
        self._last_saved = self._last_taken
        if finished and self._log is not None and self._log_was_opened:
            with self._database.engine() as engine:
                self._transact(engine, self._log.close)

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        """Add the database and the table to the block's errors, and remove row data from them."""
        from npipeline.connectors._sql.database import without_data

        try:
            with without_data(self._place, self._database.kind):
                yield
        except InvalidValue as invalid:
            raise invalid.at(self._place) from None
