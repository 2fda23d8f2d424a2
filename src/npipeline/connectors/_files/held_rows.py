"""Keeps the rows of a composite's attempt back until it has succeeded, in bounded memory."""

from __future__ import annotations

import pickle
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from typing import IO, Any

_IN_MEMORY = 10_000


class HeldRows:
    """Older rows go to a temporary file, which has no name, and goes when this object does."""

    def __init__(self) -> None:
        self._recent: list[Any] = []
        self._older: list[list[Any] | int] = []
        """Each batch, or its size in the file."""
        self._file: IO[bytes] | None = None

    def extend(self, rows: Sequence[Any]) -> None:
        self._recent += rows
        if len(self._recent) < _IN_MEMORY:
            return
        import cloudpickle  # type: ignore[import-untyped]  # slow to import

        batch, self._recent = self._recent, []
        try:
            data = cloudpickle.dumps(batch)
        except Exception:  # such rows may still be fit to write, so they stay in memory
            self._older.append(batch)
            return
        if self._file is None:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        self._older.append(self._file.write(data))

    def batches(self) -> Iterator[list[Any]]:
        """All rows, in order."""
        if self._file is not None:
            self._file.seek(0)
        for batch in self._older:
            if isinstance(batch, int):
                assert self._file is not None
                batch = pickle.loads(self._file.read(batch))
            yield batch
        yield self._recent
