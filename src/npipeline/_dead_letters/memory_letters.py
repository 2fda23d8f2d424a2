"""Lets a test replay dead letters that it holds in memory."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

from npipeline._context.context import PipelineContext
from npipeline._copying import fingerprint
from npipeline._dead_letters.records import Record
from npipeline._dead_letters.sinks import Journal, JournalWriter, LetterStore
from npipeline._report import Fate
from npipeline._resilience.decisions import DeadLetter
from npipeline._storage.classes import KnownClasses

T = TypeVar("T")


class MemoryLetters(LetterStore):
    """Stands in for a path in `replay_dead_letters`. It encodes nothing, and uses no thread.

    `pipeline` names the pipeline that wrote the dead letters. If it is None, any pipeline may
    replay them. If the pipeline has no dead-letter sink, items that fail again are added to
    `letters`.
    """

    _name = "memory"

    def __init__(self, letters: Iterable[DeadLetter] = (), pipeline: str | None = None) -> None:
        self.letters = list(letters)
        self._pipeline = pipeline
        self._entries = _MemoryJournal()

    @property
    def fates(self) -> list[Fate | None]:
        """Each dead letter's fate after a replay, or None if no replay has finished it."""
        fates = map(self._entries.fates.get, map(str, range(len(self.letters))))
        return [None if fate is None else Fate(fate) for fate in fates]

    def handle(self, letter: DeadLetter, context: PipelineContext) -> None:
        """Add a dead letter."""
        self.letters.append(letter)

    def _records(self, *, warn: bool = True) -> Iterator[Record]:
        for index, letter in enumerate(list(self.letters)):
            place = f"dead letter {index}"
            yield _LiveRecord(place, str(index), self._pipeline or "", None, letter)

    def _journal(self) -> Journal:
        return self._entries

    def _replaying(self) -> AbstractContextManager[JournalWriter]:
        return nullcontext(self._entries)

    async def _from_loop(self, function: Callable[..., T], *arguments: Any) -> T:
        return function(*arguments)


class _MemoryJournal(Journal):
    def begin(self, letter_id: str, node_id: str) -> None:
        self.begun.setdefault(letter_id, []).append(node_id)

    def settle(self, letter_id: str, fate: Fate) -> None:
        self.fates[letter_id] = fate


class _LiveRecord(Record):
    def item(self, known: KnownClasses) -> Any:
        return self.letter.item

    @staticmethod
    def identity(item: Any) -> Hashable:
        return fingerprint(item, {})
