"""Records which rows a job has inserted, in the transaction that inserts them.

Each sink of an unfinished job has a head row in the table, and a row for each item that may still
come again. The head says below which number all items are done, so that their rows can go. All of
a sink's rows go when its job finishes.
"""

from __future__ import annotations

import hashlib
import json
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import mysql, postgresql, sqlite
from sqlalchemy.schema import CreateTable

from npipeline import CheckpointError
from npipeline.connectors._sql.failures import mysql_number, sqlstate
from npipeline.extend import Delivery, Job
from npipeline.extend.databases import Database

TABLE_NAME = "npipeline_deliveries"
_HEAD = -1


class Ledger:
    """One sink's part of the table, for one job. A `connection` is in the caller's transaction."""

    def __init__(self, job: Job, schema: str | None) -> None:
        self._sink = hashlib.sha256(json.dumps([job.id, job.node_id]).encode()).hexdigest()
        self._table = sa.Table(
            TABLE_NAME,
            sa.MetaData(),
            sa.Column("sink", sa.String(64), primary_key=True),
            sa.Column("item", sa.BigInteger, primary_key=True, autoincrement=False),
            # For an item, the [start, stop) of each part of it that is in. For the head, a number.
            sa.Column("written", sa.Text().with_variant(mysql.LONGTEXT(), "mysql", "mariadb")),
            schema=schema,
            mysql_engine="InnoDB",
            mariadb_engine="InnoDB",
        )
        self.done_below = 0
        """What the head is known to say."""

    def open(self, database: Database, engine: sa.Engine, target: sa.Table) -> None:
        """Creates the table and the head, unless they are there. `target` is where the rows go."""
        if database.kind == "mysql":
            _require_transactions(engine, target)
        try:
            with database.transaction(engine) as connection:
                self._table.create(connection, checkfirst=True)
        except sa.exc.DBAPIError as error:
            # Another sink may have created it at the same moment.
            if not sa.inspect(engine).has_table(TABLE_NAME, self._table.schema):
                if sqlstate(error) != "42501" and mysql_number(error) != 1142:
                    raise
                definition = " ".join(str(CreateTable(self._table).compile(engine)).split())
                raise CheckpointError(
                    f"{database.name}: storing each row once takes a table that this user may not "
                    f"create. Pass upsert_on=, or have it created and granted: {definition}"
                ) from None
        with database.transaction(engine) as connection:
            self._lock(connection, _HEAD, "0")

    def claim(self, connection: sa.Connection, delivery: Delivery, count: int) -> list[int]:
        """Records a part of `count` rows as written. Gives the offsets of those that were not yet.

        It waits for any other transaction about this item, such as one whose reply was lost.
        """
        self._lock(connection, delivery.number, "[]")
        table = self._table
        query = sa.select(table.c.item, table.c.written).where(
            table.c.sink == self._sink, table.c.item.in_([_HEAD, delivery.number])
        )
        found = {item: json.loads(written) for item, written in connection.execute(query)}
        if _HEAD not in found or delivery.number < found[_HEAD]:
            raise CheckpointError(
                f"The table {TABLE_NAME} no longer says whether these rows are in, so they are not "
                "written. Either another run has taken this job over, and nothing is lost, or that "
                "table was emptied: then remove the job's rows, and reset its checkpoint."
            )
        parts, wanted = found[delivery.number], range(delivery.start, delivery.start + count)
        new = set(wanted)
        for start, stop in parts:
            new.difference_update(range(max(start, wanted.start), min(stop, wanted.stop)))
        if new:
            self._set(connection, delivery.number, _joined([*parts, [wanted.start, wanted.stop]]))
        return sorted(offset - delivery.start for offset in new)

    def forget_below(self, connection: sa.Connection, number: int) -> None:
        """Moves the head up to `number`, and deletes the rows of the items below it."""
        table = self._table
        head = sa.select(table.c.written).where(*self._row(_HEAD)).with_for_update()
        before = connection.scalar(head)
        if before is not None and int(before) < number:
            self._set(connection, _HEAD, number)
            done = table.c.item.between(int(before), number - 1)
            connection.execute(table.delete().where(table.c.sink == self._sink, done))

    def close(self, connection: sa.Connection) -> None:
        connection.execute(self._table.delete().where(self._table.c.sink == self._sink))

    def _row(self, item: int) -> list[Any]:
        return [self._table.c.sink == self._sink, self._table.c.item == item]

    def _set(self, connection: sa.Connection, item: int, written: Any) -> None:
        change = self._table.update().where(*self._row(item))
        connection.execute(change.values(written=json.dumps(written)))

    def _lock(self, connection: sa.Connection, item: int, written: str) -> None:
        """Inserts the item's row or, if it is there, locks it with an update that changes nothing."""
        row = {"sink": self._sink, "item": item, "written": written}
        same = {"written": self._table.c.written}
        if connection.dialect.name in ("mysql", "mariadb"):
            connection.execute(mysql.insert(self._table).values(row).on_duplicate_key_update(same))
            return
        insert = (sqlite if connection.dialect.name == "sqlite" else postgresql).insert(self._table)
        connection.execute(
            insert.values(row).on_conflict_do_update(index_elements=["sink", "item"], set_=same)
        )


def _require_transactions(engine: sa.Engine, table: sa.Table) -> None:
    query = sa.text(
        "SELECT engine FROM information_schema.tables JOIN information_schema.engines USING (engine) "
        "WHERE table_schema = COALESCE(:schema, DATABASE()) AND table_name = :name "
        "AND transactions <> 'YES'"
    )
    with engine.connect() as connection:
        storage = connection.scalar(query, {"schema": table.schema, "name": table.name})
    if storage is not None:
        raise CheckpointError(
            f"The table {table.name!r} is kept by {storage}, which has no transactions, so a row "
            "could be stored twice. Change it to InnoDB, or pass upsert_on=."
        )


def _joined(parts: list[list[int]]) -> list[list[int]]:
    """The same offsets in as few parts as can be."""
    joined: list[list[int]] = []
    for start, stop in sorted(parts):
        if joined and start <= joined[-1][1]:
            joined[-1][1] = max(joined[-1][1], stop)
        else:
            joined.append([start, stop])
    return joined
