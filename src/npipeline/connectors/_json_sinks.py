"""Writes JSON Lines and JSON arrays."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import IO, Any

from npipeline.connectors._errors import Unfit, brief
from npipeline.connectors._files import FileSink, WriteRow
from npipeline.connectors._rows import jsonable
from npipeline.connectors._storage import Target

_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False, default=jsonable)


class _JsonSink(FileSink):
    def __init__(
        self,
        path: Target,
        *,
        dumps: Callable[[Any], str | bytes] | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(path, storage_options)
        self._dumps = dumps or _ENCODER.encode

    def _encode(self, row: Any) -> bytes:
        try:
            text = self._dumps(row)
        except (TypeError, ValueError, RecursionError) as error:
            raise Unfit(
                f"{brief(row)} cannot be written as JSON ({error}). Convert the value in a "
                "transform, or pass dumps=."
            ) from error
        # For a lone surrogate, Python's escape is also JSON's.
        return text.encode("utf-8", "backslashreplace") if isinstance(text, str) else text


class JsonLinesSink(_JsonSink):
    """Writes one line per row, and replaces the file only when the run succeeds."""

    @contextmanager
    def _writer(self, file: IO[bytes]) -> Iterator[WriteRow]:
        def write(row: Any) -> None:
            line = self._encode(row).rstrip()
            if b"\n" in line:
                raise Unfit("dumps= gave more than one line. Turn its indentation off.")
            file.write(line + b"\n")

        yield write


class JsonSink(_JsonSink):
    """Writes the rows as one array, and replaces the file only when the run succeeds."""

    @contextmanager
    def _writer(self, file: IO[bytes]) -> Iterator[WriteRow]:
        started = False

        def write(row: Any) -> None:
            nonlocal started
            file.write((b",\n" if started else b"[\n") + self._encode(row))
            started = True

        yield write
        file.write(b"\n]\n" if started else b"[]\n")
