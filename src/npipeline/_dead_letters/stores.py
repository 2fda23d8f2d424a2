"""Defines the dead-letter sinks for a file and a database, and the functions that read them back."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple, Self, TypeAlias, TypeVar

from npipeline._context.context import PipelineContext
from npipeline._dead_letters.sinks import DurableSink, Journal, JournalWriter, LetterStore
from npipeline._errors import ConfigurationError, DeadLetterFileError, ReplayRefusedError
from npipeline._graph.participant import require_lock
from npipeline._report import Fate
from npipeline._resilience.decisions import DeadLetter
from npipeline._storage import files

if TYPE_CHECKING:
    from npipeline._dead_letters.records import Record
    from npipeline._storage.database import DatabaseLike

_JOURNAL_VERSION = 1


class JsonLinesDeadLetterSink(DurableSink):
    """Appends each dead letter to a local file, and returns only once it is on disk.

    Runs, threads and processes may share a file. An item that could not be read back fails the run
    with `DeadLetterFileError`, as does a file that cannot be written or holds something else. Under
    a checkpoint, a dead letter is written once, after a checkpoint has saved it. A new file can be
    read by its owner only.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        text = os.fspath(path) if isinstance(path, str | os.PathLike) else ""
        if not text or "://" in text:
            shown = f"a {text.partition('://')[0]}:// URL" if text else repr(path)
            raise ConfigurationError(
                f"A dead-letter file needs a local path, such as 'rejects.jsonl', not {shown}. "
                "For a database, use SqlDeadLetterSink (--table in the command)."
            )
        self._name = os.path.expanduser(text)
        self.path = os.path.abspath(self._name)

    def __repr__(self) -> str:
        return f"JsonLinesDeadLetterSink({self.path!r})"

    def __enter__(self) -> Self:
        """Check before the first item that dead letters can be stored."""
        with self._opened():
            try:
                next(self._records(warn=False), None)
            except DeadLetterFileError as error:
                raise DeadLetterFileError(
                    f"Dead letters are not added to a file that holds something else. {error}"
                ) from None
        return self

    def __exit__(self, *details: object) -> None:
        """Do nothing. The file is open only for each write, so it can be moved during a run."""

    def handle(self, letter: DeadLetter, context: PipelineContext) -> None:
        """Store one dead letter. Raises `DeadLetterFileError` if that fails."""
        if (line := self._line_to_write(letter, context)) is not None:
            self._write([line], once_by_id=False)

    def _write(self, lines: list[bytes], once_by_id: bool) -> None:
        from npipeline._dead_letters.records import id_in

        with self._opened() as file, self._locked(file):
            # We check while the file is locked, so that a run that takes over finds these lines.
            require_lock()
            if once_by_id:
                missing = {id_in(line): line for line in lines}
                for record in self._records(warn=False):
                    missing.pop(record.id, None)
                lines = list(missing.values())
            # We sync even with nothing to add, as a killed run may have left its lines unsynced.
            files.append(file, b"".join(lines))

    @contextmanager
    def _locked(self, file: BinaryIO) -> Iterator[None]:
        waiting = (
            f"Another process has locked {self.path}, perhaps an earlier run that is paused. End "
            "that process, or let it go on."
        )
        with ExitStack() as held:
            try:
                held.enter_context(files.locked(file, wait=files.WARN_AFTER_SECONDS))
            except BlockingIOError:
                if (context := PipelineContext.current()) is not None:
                    context.observability.logger.warning(
                        "Waiting to write dead letters. %s", waiting
                    )
                try:
                    held.enter_context(files.locked(file, wait=files.GIVE_UP_AFTER_SECONDS))
                except BlockingIOError:
                    raise DeadLetterFileError(f"Cannot write dead letters. {waiting}") from None
            yield

    @contextmanager
    def _opened(self) -> Iterator[BinaryIO]:
        if os.path.exists(self.path) and not os.path.isfile(self.path):
            raise DeadLetterFileError(
                f"{self.path} is not a regular file, so it cannot keep dead letters. Name a file."
            )
        try:
            os.makedirs(os.path.dirname(self.path), exist_ok=True)
            with open(self.path, "a+b", opener=files.private) as file:
                yield file
        except OSError as error:
            raise DeadLetterFileError(
                f"Cannot write dead letters to {self.path}: {error.strerror}. Check the path, its "
                "permissions and the free space."
            ) from error

    def _records(self, *, warn: bool = True) -> Iterator[Record]:
        import npipeline._dead_letters.records as records

        for number, data in records.read_lines(self.path, self._name, warn=warn):
            yield records.from_json(f"{self._name}, line {number}", data)

    @property
    def _journal_path(self) -> str:
        return os.path.realpath(self.path) + ".replayed"

    def _journal(self) -> Journal:
        import npipeline._dead_letters.records as records

        path, journal = self._journal_path, Journal()
        for number, entry in (
            records.read_lines(path, path, warn=False) if os.path.exists(path) else ()
        ):
            match entry:
                case {"id": str(letter_id)}:
                    journal.fates[letter_id] = str(entry.get("fate"))
                case {"begun": str(letter_id), "node": str(node_id)}:
                    journal.begun.setdefault(letter_id, []).append(node_id)
                case _:
                    raise DeadLetterFileError(
                        f"{path}, line {number}: it names no dead letter. Mend or remove the line."
                    )
        return journal

    @contextmanager
    def _replaying(self) -> Iterator[JournalWriter]:
        next(self._records(warn=False), None)  # a mistyped path must not leave a journal behind
        with ExitStack() as stack:
            try:
                file = stack.enter_context(open(self._journal_path, "a+b", opener=files.private))
                stack.enter_context(files.locked(file))
            except BlockingIOError:
                raise ReplayRefusedError(
                    f"Another replay of {self._name} is running. Wait for it to end."
                ) from None
            except OSError as error:
                raise DeadLetterFileError(
                    f"Cannot write {self._journal_path}, which keeps items from being replayed "
                    f"twice: {error.strerror}. Copy the file to a folder that you can write to."
                ) from error
            yield _JournalFile(file)


class _JournalFile:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def begin(self, letter_id: str, node_id: str) -> None:
        self._add(begun=letter_id, node=node_id)

    def settle(self, letter_id: str, fate: Fate) -> None:
        self._add(id=letter_id, fate=fate)

    def _add(self, **entry: str) -> None:
        from npipeline._storage.codec import to_json

        files.append(self._file, to_json({"version": _JOURNAL_VERSION, **entry}) + b"\n")


T = TypeVar("T")


class SqlDeadLetterSink(DurableSink):
    """Keeps dead letters in a table, which it creates. Replays mark the rows that they have done.

    Pass it to `read_dead_letters` and `replay_dead_letters` in place of a path. A dead letter is
    committed before its item settles, and the event loop is not blocked meanwhile. Under a
    checkpoint, it is written once, after a checkpoint has saved it. An item that could not be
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
        """Check before the first item that dead letters can be stored."""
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
        """Store one dead letter. If it is cancelled, a write that is under way ends first."""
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


Letters: TypeAlias = str | os.PathLike[str] | LetterStore
"""The path of a dead-letter file, or a built-in sink that can be read back."""


def letter_store_of(letters: Letters) -> LetterStore:
    return letters if isinstance(letters, LetterStore) else JsonLinesDeadLetterSink(letters)


def read_dead_letters(
    path: Letters, *, types: Iterable[type] = (), raw: bool = False
) -> Iterator[DeadLetter]:
    """Yield the dead letters that a file or a `SqlDeadLetterSink` holds at the start, oldest first.

    Each `error` is a `RecordedError`. Nothing is imported: an item's class must be in `types`, or
    in a module that is already loaded. With `raw`, items stay JSON, and need no classes. A dead
    letter that cannot be read raises `DeadLetterFileError` when its turn comes.
    """
    from npipeline._storage.classes import KnownClasses

    known = KnownClasses(types)
    return (
        record.letter if raw else replace(record.letter, item=record.item(known))
        for record in letter_store_of(path)._records()
    )


class StoredLetter(NamedTuple):
    """A dead letter whose item is still JSON, with what its store knows about it."""

    id: str
    pipeline: str
    letter: DeadLetter
    replayed: bool


def stored_letters(letters: Letters) -> Iterator[StoredLetter]:
    """Yield each dead letter with its item as JSON, and say whether a replay has finished it."""
    store = letter_store_of(letters)
    fates = store._journal().fates
    for record in store._records():
        yield StoredLetter(record.id, record.pipeline, record.letter, record.id in fates)
