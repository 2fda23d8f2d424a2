"""Keeps dead letters as rows, with a column for each key of the format and two for replays."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import npipeline._dead_letters.records as records
from npipeline._dead_letters.sinks import Journal, JournalWriter
from npipeline._errors import ConfigurationError, DeadLetterFileError, ReplayRefusedError
from npipeline._graph.participant import require_lock
from npipeline._report import Fate
from npipeline._storage.codec import to_json
from npipeline._storage.database import (
    Database,
    DatabaseLike,
    Transaction,
    reason_of,
    take_turns_creating,
)
from npipeline._storage.files import create_private

# isort: split
# SQLAlchemy is imported after `database`, whose error says how to install it.
import sqlalchemy as sa
from sqlalchemy.dialects.mysql import LONGTEXT

_TEXTS = ("timestamp", "pipeline", "run_id", "job", "decision_node_id", "origin_node_id")
_AS_JSON = ("error", "item")
_ROWS_AT_ONCE = 100


class LetterTable:
    """A table of dead letters.

    Every method blocks, and a database error is a `DeadLetterFileError`.
    """

    def __init__(self, database: DatabaseLike, table: str, schema: str | None) -> None:
        if not isinstance(table, str) or not table:
            raise ConfigurationError(f"table is a name, such as 'rejects', not {table!r}.")
        self.database = Database(database)
        is_in_memory = self.database.kind == "sqlite" and self.database.file is None
        if is_in_memory and self.database.given_engine is None:
            raise ConfigurationError(
                "Dead letters in a SQLite database with no file would be gone when the run ends. "
                "Give its path."
            )
        self._table = _table(table, schema)
        self.name = f"table {self._table.fullname!r} of {self.database.name}"
        self._sessions: list[tuple[sa.Engine, ExitStack]] = []

    def open(self) -> None:
        """Create the table if need be, and keep connections until the matching `close`."""
        with self._translating_errors("write dead letters to"), ExitStack() as held:
            if self.database.file is not None:
                create_private(self.database.file)
            engine = held.enter_context(self.database.engine())
            held.enter_context(self.database.being_written())
            with self.database.transaction(engine) as connection:
                # Asking first lets a role that may not create tables use one made for it.
                if not self._exists(connection):
                    take_turns_creating(connection)
                    connection.execute(sa.schema.CreateTable(self._table, if_not_exists=True))
            self._sessions.append((engine, held.pop_all()))

    def close(self) -> None:
        self._sessions.pop()[1].close()

    def add(self, lines: list[bytes], once_by_id: bool) -> None:
        table = self._table
        with ExitStack() as held:
            if not self._sessions:
                self.open()
                held.callback(self.close)
            held.enter_context(self._translating_errors("write dead letters to"))
            connection = held.enter_context(self.database.transaction(self._sessions[0][0]))
            self.database.safeguard(connection)
            for start in range(0, len(lines), _ROWS_AT_ONCE):
                rows = {row["id"]: row for row in map(_row, lines[start : start + _ROWS_AT_ONCE])}
                if once_by_id:
                    for found in connection.scalars(
                        sa.select(table.c.id).where(table.c.id.in_(rows))
                    ):
                        del rows[found]
                if rows:
                    connection.execute(table.insert(), list(rows.values()))
            require_lock()

    def records(self) -> Iterator[records.Record]:
        for row in self._rows(self._table.select()):
            place = self._place(row)
            data = dict(row) | {column: _parsed(place, row, column) for column in _AS_JSON}
            yield records.from_json(place, data)

    def journal(self) -> Journal:
        column, journal = self._table.c, Journal()
        marks = sa.select(column.number, column.id, column.replayed, column.begun)
        for row in self._rows(
            marks.where(column.replayed.is_not(None) | column.begun.is_not(None))
        ):
            if row["replayed"] is not None:
                journal.fates[row["id"]] = row["replayed"]
            if row["begun"] is not None:
                journal.begun[row["id"]] = row["begun"].splitlines()
        return journal

    @contextmanager
    def replaying(self) -> Iterator[JournalWriter]:
        next(self.records(), None)  # a mistyped name must not leave a file behind
        with ExitStack() as held:
            with self._translating_errors("replay"):
                try:
                    lock = self.database.locked(f"replay {self._table.name}")
                    under_lock = held.enter_context(lock)
                except BlockingIOError:
                    raise ReplayRefusedError(
                        f"Another replay of {self.name} is running. Wait for it to end."
                    ) from None
            held.enter_context(self.database.being_written())
            yield _TableJournal(self, under_lock)

    def mark(self, under_lock: Transaction, letter_id: str, **values: Any) -> None:
        with self._translating_errors("mark a replayed dead letter in"), under_lock() as connection:
            connection.execute(self._table.update().where(self._table.c.id == letter_id), values)

    def _rows(self, query: sa.Select[Any]) -> Iterator[sa.RowMapping]:
        """Yield the rows page by page. No transaction stays open, so others can write meanwhile."""
        number, database = self._table.c.number, self.database
        if database.file is not None and not os.path.isfile(database.file):
            raise DeadLetterFileError(f"There is no SQLite file {database.file}. Check the path.")
        with self._translating_errors("read"), database.engine() as engine:
            with database.turn(), engine.connect() as connection:
                if not self._exists(connection):
                    raise DeadLetterFileError(
                        f"There is no {self.name}. Check its name: a run creates it when it starts."
                    )
                last = connection.scalar(sa.select(sa.func.max(number))) or 0
            page = query.where(number <= last).order_by(number).limit(_ROWS_AT_ONCE)
            after: list[sa.ColumnElement[bool]] = []
            while True:
                with database.turn(), engine.connect() as connection:
                    rows = connection.execute(page.where(*after)).mappings().all()
                yield from rows
                if len(rows) < _ROWS_AT_ONCE:
                    return
                after = [number > rows[-1]["number"]]

    def _exists(self, connection: sa.Connection) -> bool:
        """Return whether the table exists. Raise if it holds something other than dead letters."""
        table, inspector = self._table, sa.inspect(connection)
        if not inspector.has_table(table.name, table.schema):
            return False
        everything: sa.Select[Any] = (
            sa.select(sa.literal_column("*")).select_from(table).where(sa.false())
        )
        with connection.execute(everything) as result:
            found = set(result.keys())
        if missing := [column.name for column in table.c if column.name not in found]:
            raise DeadLetterFileError(
                f"The {self.name} holds something other than dead letters: it has no column "
                f"{missing[0]!r}. It was left as it is. Name another table."
            )
        return True

    def _place(self, row: sa.RowMapping) -> str:
        return f"{self.name}, number {row['number']}"

    @contextmanager
    def _translating_errors(self, action: str) -> Iterator[None]:
        try:
            yield
        except (sa.exc.SQLAlchemyError, OSError) as error:
            raise DeadLetterFileError(
                f"Cannot {action} the {self.name}: {reason_of(error)}. Check the database, its "
                "permissions and its free space."
            ) from getattr(error, "orig", error)


class _TableJournal:
    def __init__(self, table: LetterTable, under_lock: Transaction) -> None:
        self._table, self._under_lock = table, under_lock
        self._begun: dict[str, list[str]] = {}

    def begin(self, letter_id: str, node_id: str) -> None:
        nodes = self._begun.setdefault(letter_id, [])
        nodes.append(node_id)
        self._table.mark(self._under_lock, letter_id, begun="\n".join(nodes))

    def settle(self, letter_id: str, fate: Fate) -> None:
        self._table.mark(self._under_lock, letter_id, replayed=str(fate), begun=None)
        self._begun.pop(letter_id, None)


def _table(name: str, schema: str | None) -> sa.Table:
    # We use text columns, since JSON columns change numbers and refuse some text.
    long_text = sa.Text().with_variant(LONGTEXT(), "mysql", "mariadb")
    return sa.Table(
        name,
        sa.MetaData(),
        sa.Column("number", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), primary_key=True),
        sa.Column("version", sa.Integer, nullable=False),
        sa.Column("id", sa.String(64), nullable=False, unique=True),
        *(sa.Column(column, sa.Text, nullable=column == "job") for column in _TEXTS),
        sa.Column("retry_count", sa.Integer, nullable=False),
        *(sa.Column(column, long_text, nullable=False) for column in _AS_JSON),
        sa.Column("replayed", sa.String(32)),
        sa.Column("begun", sa.Text),
        schema=schema,
        mysql_charset="utf8mb4",
        mariadb_charset="utf8mb4",
    )


def _row(line: bytes) -> dict[str, Any]:
    letter: dict[str, Any] = json.loads(line)
    return (
        {"job": None} | letter | {column: to_json(letter[column]).decode() for column in _AS_JSON}
    )


def _parsed(place: str, row: sa.RowMapping, column: str) -> Any:
    try:
        return json.loads(row[column])
    except (ValueError, TypeError, RecursionError) as error:
        raise DeadLetterFileError(
            f"{place}: its {column} is not JSON ({error}). Mend or remove the row."
        ) from None
