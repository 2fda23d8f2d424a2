"""Writing and reading dead-letter files.

The format is imported on first use, so that `import npipeline` does not pay for it.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import BinaryIO, Self

from npipeline._context.context import ChildContext, PipelineContext
from npipeline._dead_letters.errors import BadValue, DeadLetterFileError
from npipeline._errors import ConfigurationError
from npipeline._resilience.dead_letters import DeadLetter


class JsonLinesDeadLetterSink:
    """Appends each letter to a local file, and returns only once it is on disk.

    Runs, threads and processes may share a file. An item that could not be read back fails the run.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.path.abspath(local_path(path))

    def __repr__(self) -> str:
        return f"JsonLinesDeadLetterSink({self.path!r})"

    def __enter__(self) -> Self:
        """Find out before the first item whether letters can be stored."""
        from npipeline._dead_letters import records

        with self._opened():
            try:
                next(records.read(self.path, warn=False), None)
            except DeadLetterFileError as error:
                raise DeadLetterFileError(
                    f"Dead letters are not added to a file that holds something else. {error}"
                ) from None
        return self

    def __exit__(self, *details: object) -> None:
        """Nothing is held between letters, so the file can be moved away during a run."""

    def handle(self, letter: DeadLetter, context: PipelineContext) -> None:
        from npipeline._dead_letters import lines, records

        while isinstance(context, ChildContext):
            context = context._parent
        try:
            line = records.to_line(letter, context.run_identity.pipeline_name)
        except BadValue as error:
            raise DeadLetterFileError(
                f"The dead letter of node {letter.decision_node_id!r} cannot be stored in "
                f"{self.path}: {error}"
            ) from letter.error
        with self._opened() as file:
            lines.lock(file)
            lines.append(file, line)

    @contextmanager
    def _opened(self) -> Iterator[BinaryIO]:
        if os.path.exists(self.path) and not os.path.isfile(self.path):
            raise DeadLetterFileError(
                f"{self.path} is not a regular file, so it cannot keep dead letters. Name a file."
            )
        try:
            os.makedirs(os.path.dirname(self.path), exist_ok=True)
            with open(self.path, "a+b") as file:
                yield file
        except OSError as error:
            raise DeadLetterFileError(
                f"Cannot write dead letters to {self.path}: {error.strerror}. Check the path, its "
                "permissions and the free space."
            ) from error


def read_dead_letters(
    path: str | os.PathLike[str], *, types: Iterable[type] = (), raw: bool = False
) -> Iterator[DeadLetter]:
    """The letters that the file holds when reading starts. Each `error` is a `RecordedError`.

    Nothing is imported: an item's class must be in `types`, or in a module that is already loaded.
    With `raw`, items stay as the JSON that the file has, and need no classes.
    """
    from npipeline._dead_letters import classes, records

    known = classes.KnownClasses(types)
    return (
        record.letter if raw else replace(record.letter, item=record.item(known))
        for record in records.read(local_path(path))
    )


def local_path(path: str | os.PathLike[str]) -> str:
    text = os.fspath(path) if isinstance(path, str | os.PathLike) else ""
    if not text or "://" in text:
        raise ConfigurationError(
            f"A dead-letter file needs a local path, such as 'rejects.jsonl', not {path!r}."
        )
    return os.path.expanduser(text)
