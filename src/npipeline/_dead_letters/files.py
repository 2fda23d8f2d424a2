"""Dead letters in a local file, with the journal of their replays in a file beside it."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, BinaryIO, Self

from npipeline._context.context import PipelineContext
from npipeline._dead_letters.errors import DeadLetterFileError, ReplayRefusedError
from npipeline._dead_letters.sinks import DurableSink
from npipeline._dead_letters.store import Journal, JournalWriter
from npipeline._durable import files
from npipeline._errors import ConfigurationError
from npipeline._graph.participant import require_lock
from npipeline._report import Fate
from npipeline._resilience.dead_letters import DeadLetter

if TYPE_CHECKING:
    from npipeline._dead_letters.records import Record

_JOURNAL_VERSION = 1


class JsonLinesDeadLetterSink(DurableSink):
    """Appends each letter to a local file, and returns only once it is on disk.

    Runs, threads and processes may share a file. An item that could not be read back fails the run
    with `DeadLetterFileError`, as does a file that cannot be written or holds something else.
    Under a checkpoint, a letter is written when a checkpoint holds it, and only once. A new
    file can be read by its owner only.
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
        """Find out before the first item whether letters can be stored."""
        with self._opened():
            try:
                next(self._records(warn=False), None)
            except DeadLetterFileError as error:
                raise DeadLetterFileError(
                    f"Dead letters are not added to a file that holds something else. {error}"
                ) from None
        return self

    def __exit__(self, *details: object) -> None:
        """The file is not kept open between letters, so it can be moved away during a run."""

    def handle(self, letter: DeadLetter, context: PipelineContext) -> None:
        """Store one letter. Raises `DeadLetterFileError` if that fails."""
        if (line := self._line_to_write(letter, context)) is not None:
            self._write([line], once_by_id=False)

    def _write(self, lines: list[bytes], once_by_id: bool) -> None:
        from npipeline._dead_letters.records import id_in

        with self._opened() as file, self._locked(file):
            # Under the file's lock, so that a run which takes the job over finds these lines.
            require_lock()
            if once_by_id:
                missing = {id_in(line): line for line in lines}
                for record in self._records(warn=False):
                    missing.pop(record.id, None)
                lines = list(missing.values())
            # Even with none to add: a run that was killed may have left its lines unsynced.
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
                    context.observability.logger.warning("Waiting to write letters. %s", waiting)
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
        import npipeline._dead_letters.lines as lines
        import npipeline._dead_letters.records as records

        for number, data in lines.read(self.path, self._name, warn=warn):
            yield records.from_json(f"{self._name}, line {number}", data)

    @property
    def _journal_path(self) -> str:
        return os.path.realpath(self.path) + ".replayed"

    def _journal(self) -> Journal:
        import npipeline._dead_letters.lines as lines

        path, journal = self._journal_path, Journal()
        for number, entry in lines.read(path, path, warn=False) if os.path.exists(path) else ():
            match entry:
                case {"id": str(letter_id)}:
                    journal.fates[letter_id] = str(entry.get("fate"))
                case {"begun": str(letter_id), "node": str(node_id)}:
                    journal.begun.setdefault(letter_id, []).append(node_id)
                case _:
                    raise DeadLetterFileError(
                        f"{path}, line {number}: it has no letter's id. Mend or remove the line."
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
                    f"Cannot write {self._journal_path}, which keeps letters from being replayed "
                    f"twice: {error.strerror}. Copy the letters to a folder that you can write to."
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
        from npipeline._durable.codec import to_json

        files.append(self._file, to_json({"version": _JOURNAL_VERSION, **entry}) + b"\n")
