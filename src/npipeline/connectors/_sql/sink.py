"""The sink that inserts into a table."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, Self

from npipeline import CheckpointError, ConfigurationError
from npipeline.connectors._errors import ConnectorError, Unfit, import_extra
from npipeline.connectors._rows import columns_option, rows_of
from npipeline.extend import Delivery, Job, Participant, current_delivery

if TYPE_CHECKING:
    import sqlalchemy as sa

    from npipeline.connectors._sql.ledger import Ledger
    from npipeline.connectors._sql.writers import Record
    from npipeline.extend.databases import DatabaseLike

_FULLY_SUPPORTED = ("sqlite", "postgresql", "mysql")
_THEIR_NAMES = "SQLite, PostgreSQL, MySQL and MariaDB"


class SqlSink(Participant):
    """Inserts a row, or a list of rows, into an existing table in one transaction.

    A value is stored as a plain INSERT would store it, or its row is refused with a `RowError`.
    The database's errors are raised as SQLAlchemy's, for a policy to match. Their messages hold no
    values; the driver's error is in `orig`. Calls run in a thread, unless the `Engine` is tied to
    its own, and a cancelled run waits for the call in progress.

    Under a checkpoint each row is stored once. Without `upsert_on`, rows wait until a checkpoint
    holds them, and the sink keeps account of them in the table `npipeline_deliveries`.

    Args:
        database: The path of a SQLite file, a SQLAlchemy URL or a sync `Engine`.
        table: A name, or a SQLAlchemy `Table`.
        upsert_on: The columns of a primary key or unique index. A row whose values in them exist
            already updates that row. Of several in one batch, the last wins.
        schema: The schema of a table that is given by name.
    """

    def __init__(
        self,
        database: DatabaseLike,
        table: str | sa.Table,
        *,
        upsert_on: str | Sequence[str] | None = None,
        schema: str | None = None,
    ) -> None:
        import_extra("sqlalchemy", "sql", "A SQL connector")
        from npipeline.connectors._sql.database import ExistingDatabase

        self._database = ExistingDatabase(database)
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
        self._ledger: Ledger | None = None
        self._ledger_was_opened = False

    def __enter__(self) -> Self:
        from npipeline.connectors._sql.writers import WRITERS, Writer

        database = self._database
        with self._reporting(), ExitStack() as stack:
            engine = self._engine = stack.enter_context(database.engine())
            table = database.table(engine, self._table, self._schema)
            with engine.connect() as connection:
                make_writer = WRITERS.get(database.kind, Writer)
                try:
                    self._writer = make_writer(connection, table, self._keys, table is self._table)
                except ConfigurationError as error:
                    raise ConfigurationError(f"{self._place}: {error}") from None
            # Only once in a job: a run that was paused must not undo the end of it.
            if self._ledger is not None and not self._ledger_was_opened:
                self._ledger.open(database, engine, table)
                self._ledger_was_opened = True
            stack.enter_context(database.being_written())
            self._entries.append(stack.pop_all())
        return self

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
            if self._ledger is not None and delivery is not None:
                self._write_once(self._ledger, delivery, records)
                return
            with self._database.transaction(self._engine) as connection:
                self._writer.write(connection, records)

    def _write_once(self, ledger: Ledger, delivery: Delivery, records: list[Record]) -> None:
        if delivery.done_below > ledger.done_below:
            with self._database.transaction(self._engine) as connection:
                ledger.forget_below(connection, delivery.done_below)
            ledger.done_below = delivery.done_below
        with self._database.transaction(self._engine) as connection:
            offsets = ledger.claim(connection, delivery, len(records))
            self._writer.write(connection, [records[offset] for offset in offsets])

    def checkpoint_obstacle(self) -> str | None:
        if self._database.kind in _FULLY_SUPPORTED:
            return None
        return f"a SqlSink can store each row once only in {_THEIR_NAMES}. Use a sink of your own."

    def checkpoint_target(self) -> str:
        return json.dumps([self._database.address, self._schema, self._name])

    def join_job(self, job: Job | None, state: Any) -> None:
        from npipeline.connectors._sql.ledger import Ledger

        earlier, self._job = self._job, job if self.defers_writes else None
        if job and earlier and job.id == earlier.id and job.node_id != earlier.node_id:
            raise CheckpointError(
                f"{earlier.node_id!r} and {job.node_id!r} are the same SqlSink, which could not "
                "tell their rows apart. Make one for each node."
            )
        self._ledger = Ledger(self._job, self._schema) if self._job else None
        self._ledger_was_opened = state is not None

    def snapshot(self) -> Any:
        return {"ledger": "opened"} if self._ledger_was_opened else None

    def commit(self, finished: bool) -> None:
        if finished and self._ledger is not None and self._ledger_was_opened:
            database = self._database
            with (
                self._reporting(),
                database.engine() as engine,
                database.transaction(engine) as connection,
            ):
                self._ledger.close(connection)

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        """Gives errors their place, and keeps the data out of them."""
        from npipeline.connectors._sql.failures import without_data

        try:
            with without_data(self._place, self._database.kind):
                yield
        except Unfit as unfit:
            raise unfit.at(self._place) from None
