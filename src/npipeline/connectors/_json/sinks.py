"""Writes JSON Lines and JSON arrays, in UTF-8. A row is written whole or not at all."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import IO, Any

from npipeline import CheckpointError
from npipeline.connectors._errors import Unfit
from npipeline.connectors._files.outputs import RowWriter
from npipeline.connectors._files.sink import FileSink
from npipeline.connectors._files.storage import PathOrFile
from npipeline.connectors._files.text import TextReader, ends_in_line_end
from npipeline.connectors._json.encoding import Dumps, to_json

_FIX = "Convert the value in a transform, or pass dumps=."


class _JsonSink(FileSink):
    def __init__(
        self,
        path: PathOrFile,
        *,
        dumps: Dumps | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(path, storage_options)
        self._dumps = dumps

    def _encode(self, row: Any) -> bytes:
        return to_json(row, self._dumps, _FIX)


class JsonLinesSink(_JsonSink):
    """Writes rows, or lists of rows, one on each line. The file is replaced when the run succeeds.

    A pydantic model is written by its own JSON settings. `dumps` replaces the writer of one row.
    A row that has no JSON form, such as one with NaN, fails the run with a `RowError`.
    """

    _appends = True

    def _open_writer(self, file: IO[bytes], state: Any) -> RowWriter:
        line_is_open = bool(state and state["line_is_open"])
        return _LineWriter(file, self._encode, self._dumps is not None, line_is_open)

    def _state_after(self, file: IO[bytes]) -> Any:
        text = TextReader(file, "utf-8", None)
        if text.read().lstrip().startswith(("[\n", "[\r")) or text.encoding != "utf-8":
            raise CheckpointError(
                f"Rows cannot be added to {self._storage.name}: it is not JSON Lines in UTF-8. "
                "Convert it, or write to another path."
            )
        return {"line_is_open": not ends_in_line_end(file, "utf-8")}


class JsonSink(_JsonSink):
    """Writes rows, or lists of rows, as one array. Otherwise it is like `JsonLinesSink`."""

    def _open_writer(self, file: IO[bytes], state: Any) -> RowWriter:
        return _ArrayWriter(file, self._encode, bool(state and state["has_rows"]))


class _LineWriter:
    def __init__(
        self,
        file: IO[bytes],
        encode: Callable[[Any], bytes],
        may_break_lines: bool,
        line_is_open: bool,
    ) -> None:
        self._may_break_lines = may_break_lines
        self._file, self._encode, self._line_is_open = file, encode, line_is_open

    def write(self, row: Any) -> None:
        line = self._encode(row).rstrip()
        if self._may_break_lines and (b"\n" in line or b"\r" in line):
            raise Unfit("dumps= gave more than one line. Turn its indentation off.")
        self._file.write(b"\n" + line + b"\n" if self._line_is_open else line + b"\n")
        self._line_is_open = False

    def state(self) -> Any:
        return {"line_is_open": self._line_is_open}

    def finish(self) -> None:
        pass


class _ArrayWriter:
    def __init__(self, file: IO[bytes], encode: Callable[[Any], bytes], has_rows: bool) -> None:
        self._file, self._encode, self._has_rows = file, encode, has_rows

    def write(self, row: Any) -> None:
        self._file.write((b",\n" if self._has_rows else b"[\n") + self._encode(row))
        self._has_rows = True

    def state(self) -> Any:
        return {"has_rows": self._has_rows}

    def finish(self) -> None:
        self._file.write(b"\n]\n" if self._has_rows else b"[]\n")
