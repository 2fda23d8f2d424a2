"""Reading letters back, from wherever they are kept."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from npipeline._dead_letters.files import JsonLinesDeadLetterSink
from npipeline._dead_letters.store import LetterStore
from npipeline._resilience.dead_letters import DeadLetter

Letters: TypeAlias = str | os.PathLike[str] | LetterStore
"""The path of a dead-letter file, or a shipped sink that keeps letters."""


def store_of(letters: Letters) -> LetterStore:
    return letters if isinstance(letters, LetterStore) else JsonLinesDeadLetterSink(letters)


def read_dead_letters(
    path: Letters, *, types: Iterable[type] = (), raw: bool = False
) -> Iterator[DeadLetter]:
    """The letters that a file or a `SqlDeadLetterSink` holds when reading starts, oldest first.

    Each `error` is a `RecordedError`. Nothing is imported: an item's class must be in `types`, or
    in a module that is already loaded. With `raw`, items stay JSON, and need no classes. A letter
    that cannot be read raises `DeadLetterFileError` when its turn comes.
    """
    from npipeline._durable.classes import KnownClasses

    known = KnownClasses(types)
    return (
        record.letter if raw else replace(record.letter, item=record.item(known))
        for record in store_of(path)._records()
    )


class StoredLetter(NamedTuple):
    """A letter, with its item still as JSON, and what its store knows about it."""

    id: str
    pipeline: str
    letter: DeadLetter
    replayed: bool


def stored_letters(letters: Letters) -> Iterator[StoredLetter]:
    """As `read_dead_letters` with `raw=True`, and also says which letters a replay has settled."""
    store = store_of(letters)
    fates = store._journal().fates
    for record in store._records():
        yield StoredLetter(record.id, record.pipeline, record.letter, record.id in fates)
