"""Remembers, beside a dead-letter file, which of its letters have been replayed."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from npipeline._dead_letters import lines
from npipeline._dead_letters.errors import DeadLetterFileError, ReplayRefusedError
from npipeline._report import Fate

VERSION = 1


def path_for(letters_path: str) -> str:
    return os.path.realpath(letters_path) + ".replayed"


def replayed_ids(letters_path: str) -> set[str]:
    path, ids = path_for(letters_path), set()
    if os.path.exists(path):
        for number, entry in lines.read(path, warn=False):
            if not isinstance(entry, dict) or not isinstance(entry.get("id"), str):
                raise DeadLetterFileError(
                    f"{path}, line {number}: it has no letter's id. Mend or remove the line."
                )
            ids.add(entry["id"])
    return ids


@contextmanager
def writing(letters_path: str) -> Iterator[Callable[[str, Fate], None]]:
    """Gives a function that records a letter's fate, and keeps other replays of the file out."""
    path = path_for(letters_path)
    with ExitStack() as stack:
        try:
            file = stack.enter_context(open(path, "a+b"))
            lines.lock(file, wait=False)
        except BlockingIOError:
            raise ReplayRefusedError(
                f"Another replay of {letters_path} is running. Wait for it to end."
            ) from None
        except OSError as error:
            raise DeadLetterFileError(
                f"Cannot write {path}, which keeps letters from being replayed twice: "
                f"{error.strerror}. Copy the letters to a folder that you can write to."
            ) from error

        def record(letter_id: str, fate: Fate) -> None:
            lines.append(file, lines.to_line({"version": VERSION, "id": letter_id, "fate": fate}))

        yield record
