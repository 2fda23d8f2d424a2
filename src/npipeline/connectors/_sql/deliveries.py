"""Records which rows a job has inserted, in the same transaction that inserts them.

The engine numbers the items that it gives a sink. The table has a row for each item that may come
again after a crash, and two special rows for each sink:

The head row holds the number below which all items are done, so that their rows can be deleted. It
is deleted, with the items' rows, when the job finishes.

The mark row holds the job's number and the latest checkpoint whose rows the sink began to write. A
store that is behind the mark must be an older copy. An incremental load keeps it between jobs.
"""

from __future__ import annotations

import functools
import hashlib
import json
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import mysql, postgresql, sqlite
from sqlalchemy.schema import CreateTable

from npipeline import CheckpointError
from npipeline.connectors._sql.database import (
    ExistingDatabase,
    mysql_number,
    require_transactions,
    sqlstate,
)
from npipeline.extend import Delivery, Job

TABLE_NAME = "npipeline_deliveries"
_HEAD, _MARK = -1, -2


class DeliveryLog:
    """One sink's rows in the table, for one job. Each `connection` is in the caller's transaction."""

    def __init__(self, job: Job, schema: str | None) -> None:
        self._job = job
        self._sink, self._series = (
            hashlib.sha256(json.dumps([owner, job.node_id]).encode()).hexdigest()
            for owner in (job.id, job.series)
        )
        self._table = sa.Table(
            TABLE_NAME,
            sa.MetaData(),
            sa.Column("sink", sa.String(64), primary_key=True),
            sa.Column("item", sa.BigInteger, primary_key=True, autoincrement=False),
            # For an item, this JSON lists the [start, stop) ranges of its rows that are stored.
            sa.Column("written", sa.Text().with_variant(mysql.LONGTEXT(), "mysql", "mariadb")),
            schema=schema,
            mysql_engine="InnoDB",
            mariadb_engine="InnoDB",
        )

    def create_table(self, database: ExistingDatabase, engine: sa.Engine, target: str) -> None:
        """Create the table if it is missing. `target` names the table that the sink writes to."""
        exists = functools.partial(database.has_table, engine, TABLE_NAME, self._table.schema)
        if database.kind == "mysql":
            with database.connect(engine) as connection:
                require_transactions(connection, self._table.schema, target)
            if database.is_in_callers_transaction and not exists():
                raise CheckpointError(
                    f"{database.name}: creating the table {TABLE_NAME} would commit the open "
                    "transaction of this Connection. Commit first, or pass upsert_on=."
                )
        try:
            with database.transaction(engine) as connection:
                database.safeguard(connection)
                self._table.create(connection, checkfirst=True)
        except sa.exc.DBAPIError as error:
            # Another sink may have created it at the same moment.
            if not exists():
                if sqlstate(error) != "42501" and mysql_number(error) != 1142:
                    raise
                definition = " ".join(str(CreateTable(self._table).compile(engine)).split())
                raise CheckpointError(
                    f"{database.name}: storing each row once takes a table that this user may not "
                    f"create. Pass upsert_on=, or have it created and granted: {definition}"
                ) from None

    def open(self, connection: sa.Connection, checkpoint: int, has_head: bool) -> None:
        """Create the head row, unless `has_head` says that an earlier run did.

        Raise `CheckpointError` if the store, whose last checkpoint is number `checkpoint`, is
        behind the table.
        """
        mark = self._read(connection, _MARK)
        if mark is not None and mark > [self._job.number, checkpoint]:
            raise CheckpointError(
                f"The table has been given rows that the checkpoint {self._job.name!r} does not "
                "know of, so its store is an older copy, and they would be stored twice. Put back "
                "the latest store. Or remove those rows, and start over with npipeline checkpoint "
                "reset."
            )
        if not has_head:
            self._lock(connection, _HEAD, "0")
        elif not self._job.only_publishes and self._read(connection, _HEAD) is None:
            raise _missing_record_error()

    def claim(self, connection: sa.Connection, delivery: Delivery, count: int) -> list[int]:
        """Record that `count` rows of an item are written, and return the indexes of the new ones.

        This waits for any other transaction that writes the same item, such as one whose reply was
        lost.
        """
        self._lock(connection, delivery.number, "[]")
        table = self._table
        query = sa.select(table.c.item, table.c.written).where(
            table.c.sink == self._sink, table.c.item.in_([_HEAD, delivery.number])
        )
        found = {item: json.loads(written) for item, written in connection.execute(query)}
        if _HEAD not in found or delivery.number < found[_HEAD]:
            raise _missing_record_error()
        parts, wanted = found[delivery.number], range(delivery.start, delivery.start + count)
        new = set(wanted)
        for start, stop in parts:
            new.difference_update(range(max(start, wanted.start), min(stop, wanted.stop)))
        if new:
            self._set(connection, delivery.number, _merged([*parts, [wanted.start, wanted.stop]]))
        return sorted(offset - delivery.start for offset in new)

    def advance(self, connection: sa.Connection, checkpoint: int, number: int) -> None:
        """Raise the mark to `checkpoint` and the head to `number`. Delete the rows of earlier items."""
        mark = [self._job.number, checkpoint]
        self._lock(connection, _MARK, json.dumps(mark))
        if self._read(connection, _MARK) < mark:
            self._set(connection, _MARK, mark)
        table = self._table
        head = sa.select(table.c.written).where(*self._row(_HEAD)).with_for_update()
        before = connection.scalar(head)
        if before is not None and int(before) < number:
            self._set(connection, _HEAD, number)
            done = table.c.item.between(int(before), number - 1)
            connection.execute(table.delete().where(table.c.sink == self._sink, done))

    def close(self, connection: sa.Connection) -> None:
        connection.execute(self._table.delete().where(self._table.c.sink == self._sink))
        if not self._job.carried_over:
            connection.execute(self._table.delete().where(*self._row(_MARK)))

    def _owner(self, item: int) -> str:
        return self._series if item == _MARK else self._sink

    def _row(self, item: int) -> list[Any]:
        return [self._table.c.sink == self._owner(item), self._table.c.item == item]

    def _read(self, connection: sa.Connection, item: int) -> Any:
        written = connection.scalar(sa.select(self._table.c.written).where(*self._row(item)))
        return None if written is None else json.loads(written)

    def _set(self, connection: sa.Connection, item: int, written: Any) -> None:
        change = self._table.update().where(*self._row(item))
        connection.execute(change.values(written=json.dumps(written)))

    def _lock(self, connection: sa.Connection, item: int, written: str) -> None:
        """Insert the item's row or, if it exists, lock it with an update that changes nothing."""
        row = {"sink": self._owner(item), "item": item, "written": written}
        same = {"written": self._table.c.written}
        if connection.dialect.name in ("mysql", "mariadb"):
            connection.execute(mysql.insert(self._table).values(row).on_duplicate_key_update(same))
            return
        insert = (sqlite if connection.dialect.name == "sqlite" else postgresql).insert(self._table)
        connection.execute(
            insert.values(row).on_conflict_do_update(index_elements=["sink", "item"], set_=same)
        )


def _missing_record_error() -> CheckpointError:
    return CheckpointError(
        f"The table {TABLE_NAME} no longer says whether these rows are in, so they are not "
        "written. If another run has taken this job over, nothing is lost. If the store is an older "
        "copy, put back the latest. If that table was emptied, remove the job's rows, and reset its "
        "checkpoint."
    )


def _merged(parts: list[list[int]]) -> list[list[int]]:
    """Return the ranges in order, with those that touch or overlap merged into one."""
    joined: list[list[int]] = []
    for start, stop in sorted(parts):
        if joined and start <= joined[-1][1]:
            joined[-1][1] = max(joined[-1][1], stop)
        else:
            joined.append([start, stop])
    return joined
