"""The dead-letter sink for a database. SQLAlchemy is imported when one is made."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from typing import TYPE_CHECKING, Any, Self, TypeVar

from npipeline._context.context import PipelineContext
from npipeline._dead_letters.sinks import DurableSink
from npipeline._dead_letters.store import Journal, JournalWriter
from npipeline._resilience.dead_letters import DeadLetter

if TYPE_CHECKING:
    from npipeline._dead_letters.records import Record
    from npipeline._durable.database import DatabaseLike

T = TypeVar("T")


class SqlDeadLetterSink(DurableSink):
    """Keeps letters in a table, which it creates, and in which replays mark what they have done.

    Pass it to `read_dead_letters` and `replay_dead_letters` in place of a path. A letter is
    committed before its item settles, and the event loop is not blocked meanwhile. Under a
    checkpoint, it is written when a checkpoint holds it, and only once. An item that could not be
    read back, a database error or a table of something else fails the run with
    `DeadLetterFileError`.

    Args:
        database: A URL, the path of a SQLite file, or a sync SQLAlchemy `Engine`, which is left
            open. PostgreSQL, MySQL, MariaDB and SQLite are supported.
        table: The table's name, which is quoted, and so is never read as SQL.
        schema: Its schema, if not the connection's default.
    """

    def __init__(self, database: DatabaseLike, table: str, *, schema: str | None = None) -> None:
        from npipeline._dead_letters.table import LetterTable

        self._table = LetterTable(database, table, schema)
        self._name = self._table.name

    def __repr__(self) -> str:
        return f"<SqlDeadLetterSink: {self._name}>"

    def __deepcopy__(self, memo: object) -> Self:
        return self

    async def __aenter__(self) -> Self:
        """Find out before the first item whether letters can be stored."""
        with ExitStack() as if_cancelled:

            def open_table() -> None:
                self._table.open()
                if_cancelled.callback(self._table.close)

            await self._from_loop(open_table)
            if_cancelled.pop_all()
        return self

    async def __aexit__(self, *details: object) -> None:
        await self._from_loop(self._table.close)

    async def handle(self, letter: DeadLetter, context: PipelineContext) -> None:
        """Store one letter. If it is cancelled, a write that is under way ends first."""
        if (line := self._line_to_write(letter, context)) is not None:
            await self._publish([line], once_by_id=False)

    def _write(self, lines: list[bytes], once_by_id: bool) -> None:
        self._table.add(lines, once_by_id)

    def _records(self, *, warn: bool = True) -> Iterator[Record]:
        return self._table.records()

    def _journal(self) -> Journal:
        return self._table.journal()

    def _replaying(self) -> AbstractContextManager[JournalWriter]:
        return self._table.replaying()

    async def _from_loop(self, function: Callable[..., T], *arguments: Any) -> T:
        if self._table.database.is_tied_to_thread:
            return function(*arguments)
        return await super()._from_loop(function, *arguments)
