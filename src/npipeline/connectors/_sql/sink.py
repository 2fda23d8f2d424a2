"""Defines the sink that writes to a table."""

from __future__ import annotations

import inspect
import json
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Self

from npipeline import CheckpointError, ConfigurationError, PipelineContext
from npipeline.connectors._errors import ConnectorError, import_extra
from npipeline.connectors._rows import columns_option, rows_of
from npipeline.extend import (
    Delivery,
    Job,
    Participant,
    current_delivery,
    describe_error,
    root_of,
)

if TYPE_CHECKING:
    import sqlalchemy as sa

    from npipeline.connectors._sql.deliveries import DeliveryLog
    from npipeline.connectors._sql.staging import StagingTable
    from npipeline.connectors._sql.target import TargetTable
    from npipeline.connectors._sql.writers import BoundRows, SqlWriter
    from npipeline.extend.databases import DatabaseLike

_FULLY_SUPPORTED = ("sqlite", "postgresql", "mysql")
_THEIR_NAMES = "SQLite, PostgreSQL, MySQL and MariaDB"
_SINGLE_ROWS_WATCHED = 1000


class SqlSink(Participant):
    """Inserts a row, or a list of rows, into a table in one transaction.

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
        create: Create the table and a SQLite file if they are missing, with `upsert_on` as the
            primary key, and add a column for each new field. No column is dropped or changed.
        newer_by: With `upsert_on`, a column of numbers or times. A row replaces a stored one only
            if its value there is not lower.
        delete_when: With `upsert_on`, a function of a row. If it is true, the row's key is deleted.
        replace: Collect the job's rows in a staging table. When the job finishes, one transaction
            replaces the table's rows with them. With no row, the table stays and the run fails.

    Attributes:
        replaces: Whether `replace` is true.
        upsert_on: The names of the key columns, which may be none.
        newer_by: The column that was given, or None.
    """

    def __init__(
        self,
        database: DatabaseLike | sa.Connection,
        table: str | sa.Table,
        *,
        upsert_on: str | Sequence[str] | None = None,
        schema: str | None = None,
        create: bool = False,
        newer_by: str | None = None,
        delete_when: Callable[[Any], object] | None = None,
        replace: bool = False,
    ) -> None:
        import_extra("sqlalchemy", "sql", "A SQL connector")
        from npipeline.connectors._sql.database import database_for
        from npipeline.connectors._sql.target import TargetTable
        from npipeline.connectors._sql.values import WriteOptions

        keys = [upsert_on] if isinstance(upsert_on, str) else upsert_on
        keys = [] if keys is None else columns_option("upsert_on", keys)
        self._database = database_for(database)
        self._database.may_create_file = create
        is_declared = not isinstance(table, str)
        options = WriteOptions(self._database.kind, keys, newer_by, create, is_declared)
        self._target = TargetTable(self._database, table, schema, options, delete_when)
        self.replaces = bool(replace)
        self.upsert_on, self.newer_by = tuple(keys), newer_by
        if problem := _option_problem(self._target, delete_when, self.replaces):
            raise ConfigurationError(f"{self._target.place}: {problem}")
        self.blocking = not self._database.is_tied_to_thread
        self.idempotent = bool(keys)
        self.defers_writes = not keys
        self._entries: list[ExitStack] = []
        self._job: Job | None = None
        self._log: DeliveryLog | None = None
        self._log_was_opened = self._has_checked_log = False
        self._last_taken = self._last_saved = 0
        self._recorded = (-1, 0)
        self._is_checkpointed = self._has_staged_rows = self._keeps_old_rows = False
        self._single_rows: list[tuple[float, float]] | None = []
        """When the latest calls with one row began and ended. It is None once we have warned."""

    def __enter__(self) -> Self:
        if self.replaces and self._target.staging is None:
            raise ConfigurationError(
                f"{self._target.place}: replace=True needs to know when the job has finished. "
                "Pass this SqlSink to add_sink() itself."
            )
        with ExitStack() as stack:
            self._target.open(stack)
            if self._log is not None and not self._has_checked_log:
                self._open_log(self._log)
            self._entries.append(stack.pop_all())
        return self

    def _open_log(self, log: DeliveryLog) -> None:
        # The delivery log keeps the job's progress in a "head" row, and deletes it when the job ends.
        # A resumed run must not create that row again, or it could not tell that the job has ended.
        has_head = self._log_was_opened
        if not has_head:
            with self._target.reporting():
                log.create_table(self._database, self._target.engine, self._target.name)
        self._target.transact(
            self._target.engine, lambda connection: log.open(connection, self._last_saved, has_head)
        )
        self._log_was_opened = self._has_checked_log = True

    def __exit__(self, *_: object) -> None:
        self._entries.pop().close()

    def __call__(self, item: Any) -> None:
        if not self._entries:
            raise ConnectorError(
                "This SqlSink is not open. Pass it to add_sink() itself, or call it inside `with`."
            )
        started = time.perf_counter()
        self._write(item)
        if not isinstance(item, list):
            self._note_single_row(started)

    def _note_single_row(self, started: float) -> None:
        """Warn once and suggest batching, if the job spends most of its time writing single rows."""
        calls = self._single_rows
        if calls is None:
            return
        calls.append((started, now := time.perf_counter()))
        if len(calls) < _SINGLE_ROWS_WATCHED:
            return
        is_slow = sum(end - start for start, end in calls) > (now - calls[0][0]) / 2
        self._single_rows = None if is_slow else []
        if is_slow and (context := PipelineContext.current()) is not None:
            context.observability.logger.warning(
                "%s: the job spends most of its time here, since each row is a transaction of its "
                "own. Put builder.add_batch(1000) before the sink, and split() in its policy if a "
                "bad row must not fail its whole batch.",
                self._target.place,
            )

    def _write(self, item: Any) -> None:
        writer, records = self._target.records_for(rows_of(item))
        if writer is None:  # The batch only deletes from a table that does not exist yet.
            return
        delivery = current_delivery()
        if self._log is not None and delivery is not None:
            self._write_once(writer, self._log, delivery, records)
        else:
            self._target.transact(
                self._target.engine, lambda connection: writer.write(connection, records)
            )

    def _write_once(
        self, writer: SqlWriter, log: DeliveryLog, delivery: Delivery, records: BoundRows
    ) -> None:
        def write(connection: sa.Connection) -> None:
            offsets = log.claim(connection, delivery, len(records))
            if len(offsets) == len(records):
                writer.write(connection, records)
            else:
                listed = list(records)
                writer.write(connection, [listed[offset] for offset in offsets])

        reached = self._last_saved, delivery.done_below
        if reached > self._recorded:
            self._target.transact(
                self._target.engine, lambda connection: log.advance(connection, *reached)
            )
            self._recorded = reached
        self._target.transact(self._target.engine, write)

    def checkpoint_obstacle(self) -> str | None:
        if self._database.kind in _FULLY_SUPPORTED:
            return None
        return f"a SqlSink can store each row once only in {_THEIR_NAMES}. Use a sink of your own."

    def checkpoint_target(self) -> str:
        return json.dumps([self._database.address, self._target.schema, self._target.name])

    def join_job(self, job: Job | None, state: Any) -> None:
        from npipeline.connectors._sql.deliveries import DeliveryLog

        earlier, self._job = self._job, job if self.defers_writes else None
        if job and earlier and job.id == earlier.id and job.node_id != earlier.node_id:
            raise CheckpointError(
                f"{earlier.node_id!r} and {job.node_id!r} are the same SqlSink, which could not "
                "tell their rows apart. Make one for each node."
            )
        self._log = DeliveryLog(self._job, self._target.schema) if self._job else None
        self._log_was_opened, self._has_checked_log = state is not None, False
        # We number the checkpoints, so that the delivery log can record which one held its rows.
        self._last_taken = self._last_saved = state.get("checkpoint", 0) if state else 0
        self._recorded, self._is_checkpointed = (-1, 0), job is not None
        self._target.columns_added, self._keeps_old_rows = 0, False
        self._target.staging = self._staging_for(job, state or {})

    def _staging_for(self, job: Job | None, state: dict[str, Any]) -> StagingTable | None:
        """Return the job's staging table, if it has one. Refuse a resume that would lose rows."""
        from npipeline.connectors._sql.staging import StagingTable

        target = self._target
        has_begun = bool(state) or (job is not None and _had_items_before(job))
        if has_begun and ("staging" in state) != self.replaces:
            raise CheckpointError(
                f"{target.place}: the unfinished job began with replace={not self.replaces}, so its "
                "rows so far would be lost. Finish it that way, or reset the checkpoint."
            )
        if not self.replaces:
            return None
        staging = StagingTable(self._database.kind, target.schema, target.name, job)
        staging.was_created = state.get("staging", False)
        self._has_staged_rows = state.get("has_rows", False)
        if staging.was_created:
            with target.reporting(), self._database.engine() as engine:
                if not self._database.has_table(engine, staging.name, target.schema):
                    raise CheckpointError(
                        f"{target.place}: the staging table {staging.name} is missing, with this "
                        "job's rows so far. Start the job over with npipeline checkpoint reset."
                    )
        return staging

    def snapshot(self) -> Any:
        state: dict[str, Any] = {}
        if self._log_was_opened:
            self._last_taken += 1
            state |= {"ledger": "opened", "checkpoint": self._last_taken}
        if (staging := self._target.staging) is not None:
            state |= {"staging": staging.was_created, "has_rows": self._has_staged_rows}
        return state or None

    def keep_old_rows(self) -> None:
        """The engine calls this before `prepare`, if `replaces` and all the input was dropped.

        A staged row, such as a total over no items, is then no real result.
        """
        self._keeps_old_rows, self._has_staged_rows = True, False

    def prepare(self) -> None:
        database, staging = self._database, self._target.staging
        if staging is not None and staging.was_created and not self._keeps_old_rows:
            with (
                self._target.reporting(),
                database.engine() as engine,
                database.turn(),
                database.connect(engine) as connection,
            ):
                self._has_staged_rows = staging.has_rows(connection)

    def commit(self, finished: bool) -> None:
        self._last_saved, target = self._last_taken, self._target
        if finished and (staging := target.staging) is not None and self._has_staged_rows:
            with self._database.engine() as engine:
                with target.reporting():
                    definition = self._database.table(engine, staging.name, target.schema)
                target.transact(
                    engine, lambda connection: staging.move_rows(connection, definition)
                )
        if finished and self._log is not None and self._log_was_opened:
            with self._database.engine() as engine:
                target.transact(engine, self._log.close)

    def clean_up(self) -> None:
        if self._target.staging is not None:
            with self._database.engine() as engine:
                self._target.change_schema(engine, self._target.staging.drop)

    def end_run(self, finished: bool) -> None:
        """The engine calls this last, if `replaces`. `finished` is false after a failure or a stop.

        Without a checkpoint, the table is replaced here. `__exit__` could neither do that nor drop
        the staging table, since a restart calls it too.
        """
        if (staging := self._target.staging) is None:  # The run did not begin.
            return
        try:
            if finished and not self._is_checkpointed:
                self.commit(finished=True)
        finally:
            if not self._is_checkpointed:
                self._drop_or_warn(staging)
            self._target.staging = None
        if finished and not self._has_staged_rows:
            raise ConnectorError(
                f"{self._target.place}: the job gave no row, so replace=True has left the table as it "
                "was. Check the source and the dead letters. To empty the table, delete its rows."
            )

    def _drop_or_warn(self, staging: StagingTable) -> None:
        try:
            self.clean_up()
        except Exception as error:
            if staging.was_created and (context := PipelineContext.current()) is not None:
                message = "The staging table %s is left over, so drop it: %s"
                context.observability.logger.warning(message, staging.name, describe_error(error))

    def shares_table_with(self, other: object) -> bool:
        """Return whether `other` is a `SqlSink` that writes to the same table."""
        return isinstance(other, SqlSink) and other._target.identity() == self._target.identity()


def _option_problem(target: TargetTable, delete_when: object, replaces: bool) -> str | None:
    from npipeline.connectors._sql.creating import MAX_NAME_BYTES

    options = target.options
    modes = {
        "newer_by": options.newer_by is not None,
        "delete_when": delete_when is not None,
        "replace": replaces,
    }
    chosen = [name for name in modes if modes[name]]
    given = [*chosen, *["create"] * bool(options.create), *["upsert_on"] * bool(options.keys)]
    if given and options.kind not in _FULLY_SUPPORTED:
        return f"{given[-1]} works with {_THEIR_NAMES} only. Leave it out."
    if chosen == ["newer_by", "delete_when"]:
        return (
            "newer_by and delete_when exclude each other, since a late row would bring a deleted "
            "one back. With newer_by, keep a `deleted` column instead."
        )
    if len(chosen) > 1:
        return f"{' and '.join(chosen)} exclude each other. Pass one of them."
    if chosen and not replaces and not options.keys:
        return f"{chosen[0]} finds a row by its key. Pass upsert_on= too."
    is_own_column = isinstance(options.newer_by, str) and options.newer_by not in options.keys
    if modes["newer_by"] and not is_own_column:
        return "newer_by must be the name of one column that is not in upsert_on."
    if modes["delete_when"] and (
        not callable(delete_when) or inspect.iscoroutinefunction(delete_when)
    ):
        return "delete_when must be a sync function of a row, such as lambda row: row['deleted']."
    if options.create and options.declared:
        return "create=True takes a table's name. For a Table of your own, call its create()."
    if options.create and not 0 < len(target.name.encode()) <= MAX_NAME_BYTES:
        return f"a table's name must have 1 to {MAX_NAME_BYTES} bytes. Choose another."
    return None


def _had_items_before(job: Job) -> bool:
    """Return whether a checkpoint of an earlier run of this job counts items for the job's node."""
    context = PipelineContext.current()
    report = context and root_of(context).observability.progress()
    counts = report.resumed.nodes.get(job.node_id) if report and report.resumed else None
    return counts is not None and counts.received > 0
