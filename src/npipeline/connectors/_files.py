"""What all file sources have in common, and all file sinks."""

from __future__ import annotations

import codecs
import io
import os
import re
import threading
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import contextmanager
from types import TracebackType
from typing import IO, Any, Self, TypeAlias
from weakref import WeakSet

from typing_extensions import TypeVar

from npipeline import (
    CompositeContextKeys,
    ConfigurationError,
    FailedItem,
    JsonLinesDeadLetterSink,
    NodeEnvironment,
    PipelineContext,
    SinkNode,
    SourceNode,
)
from npipeline.connectors._errors import ConnectorError, FileFormatError, Unfit
from npipeline.connectors._formats import Bookmark, RowWriter
from npipeline.connectors._rows import rows_of
from npipeline.connectors._storage import Storage, Target

Row = TypeVar("Row", default=dict[str, Any])
WriteRow: TypeAlias = Callable[[Any], object]

MAX_RECORD_SIZE = 16 * 1024 * 1024
UNDECODED = re.compile("[\udc80-\udcff]")
"""What the error handler `surrogateescape` leaves for a byte that it cannot decode."""

_sources: WeakSet[FileSource[Any]] = WeakSet()
"""So that a sink can tell whether it is about to replace input that has not been read."""
_sources_lock = threading.Lock()


class FileSource(SourceNode[Row]):
    on_restart = "replay"

    def __init__(self, path: Target, storage_options: Mapping[str, Any] | None) -> None:
        self._storage = Storage(path, storage_options)
        self._opened_in: NodeEnvironment | None = None
        self._finished = False
        with _sources_lock:
            _sources.add(self)
        if self._storage.stream is not None:
            self.on_restart = None  # type: ignore[assignment]

    def open_stream(self, context: PipelineContext) -> Iterator[Row | FailedItem]:
        with self._reading(context) as file:
            yield from self._read_rows(file, None)

    def _read_rows(self, file: IO[bytes], bookmark: Bookmark | None) -> Iterator[Row | FailedItem]:
        return self._read(file)

    def _read(self, file: IO[bytes]) -> Iterator[Row | FailedItem]:
        raise NotImplementedError

    @contextmanager
    def _reading(self, context: PipelineContext) -> Iterator[IO[bytes]]:
        storage = self._storage
        if self._opened_in is not None and storage.stream is not None:
            raise ConnectorError(f"{storage.name} can be read only once. Pass a path instead.")
        self._opened_in, self._finished = context.node_environment, False
        with storage.reading() as file:
            try:
                yield file
            except UnicodeError as error:
                raise FileFormatError(f"{storage.name}: {error}. Check encoding=.") from error
        self._finished = True

    def _has_unread_rows(self, run: NodeEnvironment | None) -> bool:
        if run is None or run is self._opened_in:
            return not self._finished
        return run.try_get_node_id(self) is not None  # it was never opened

    def _bad_row(self, unfit: Unfit, line: int, raw: str) -> FailedItem:
        name = self._storage.name
        return FailedItem(
            {"file": name, "line": line, "raw": printable(raw.rstrip("\r\n"))}, unfit.at(name, line)
        )


class FileSink(SinkNode[Any]):
    """Writes a draft, which replaces the file when the node is exited without an error.

    The rows of a stopped run are only a part of the result, so they are kept beside an old file.
    """

    def __init__(self, path: Target, storage_options: Mapping[str, Any] | None) -> None:
        self._storage = Storage(path, storage_options)

    def file_to_replace(self) -> str | None:
        """The name of the file whose contents a run would replace, if there is one."""
        return self._storage.name if self._storage.holds_data() else None

    def _open_writer(self, file: IO[bytes], state: Any) -> RowWriter:
        raise NotImplementedError

    @contextmanager
    def _writer(self, file: IO[bytes]) -> Iterator[WriteRow]:
        writer = self._open_writer(file, None)
        yield writer.write
        writer.finish()

    def __enter__(self) -> Self:
        session = self._session()
        self._file, self._write = session.__enter__()
        self._open_session = session
        self._rows = 0
        self._context: PipelineContext | None = None
        return self

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._open_session.__exit__(error_type, error, traceback)

    async def consume(self, items: AsyncIterator[Any], context: PipelineContext) -> None:
        if self._context is None:
            self._refuse_to_replace_dead_letters(context.dead_letter_sink)
        self._context = context
        write, someone_waits = self._write, self._storage.stream is not None
        async for item in items:
            for row in rows_of(item):
                self._rows += 1
                try:
                    write(row)
                except Unfit as unfit:
                    error = unfit.at(f"{self._storage.name}, row {self._rows}")
                    raise error from error.__cause__
            if someone_waits:
                self._file.flush()
        if CompositeContextKeys.PARENT_NODE_ID not in context.properties:
            # No more rows can come. Fail now, before any other sink has replaced its file.
            self._write_held_rows()
            self._file.flush()

    def _write_held_rows(self) -> None:
        """For a format that collects rows before it writes them."""

    @contextmanager
    def _session(self) -> Iterator[tuple[IO[bytes], WriteRow]]:
        spare_name = None
        with self._storage.writing(lambda: spare_name) as file, self._writer(file) as write:
            yield file, write
            context = self._context or PipelineContext.current()  # a child may never have run
            report = context and context.observability.progress()
            if report and report.stopped and self.file_to_replace():
                spare_name = self._storage.spare_name()
            else:
                self._refuse_to_replace_unread_input(context.node_environment if context else None)
        if context and spare_name:
            context.observability.logger.warning(
                "%s was left as it was, as the run was stopped before the end of its input. "
                "This run's rows are beside it, in %s.",
                *(self._storage.name, spare_name),
            )

    def _refuse_to_replace_dead_letters(self, letters: object) -> None:
        if (
            isinstance(letters, JsonLinesDeadLetterSink)
            and os.path.realpath(letters.path) == self._storage.identity
        ):
            raise ConnectorError(
                f"{self._storage.name} also keeps this run's dead letters, and the output would "
                "replace them. Give each its own file."
            )

    def _refuse_to_replace_unread_input(self, run: NodeEnvironment | None) -> None:
        with _sources_lock:
            sources = list(_sources)
        for source in sources:
            if source._storage.identity == self._storage.identity and source._has_unread_rows(run):
                raise ConnectorError(
                    f"{self._storage.name} is also this run's input, and was not read to its end, "
                    "so it was left as it was. To keep a partial result, write to another path."
                )


def text_decoder(encoding: str) -> io.IncrementalNewlineDecoder:
    decoder = codecs.getincrementaldecoder(encoding)("surrogateescape")
    return io.IncrementalNewlineDecoder(decoder, translate=True)


def checked_encoding(encoding: str) -> str:
    try:
        "".encode(encoding)
        return codecs.lookup(encoding).name
    except LookupError:
        raise ConfigurationError(
            f"encoding={encoding!r} is unknown. Use a name such as 'utf-8', 'cp1252' or 'utf-16'."
        ) from None


def reading_encoding(encoding: str) -> str:
    name = checked_encoding(encoding)
    return "utf-8-sig" if name == "utf-8" else name


def is_undecoded(text: str) -> bool:
    return not text.isascii() and UNDECODED.search(text) is not None


def wrong_encoding(encoding: str, column: str | None = None) -> Unfit:
    return Unfit(
        f"it has bytes that are not {encoding.removesuffix('-sig').upper()}. Pass the file's "
        "encoding=, such as 'cp1252' or 'utf-16', or save it as UTF-8.",
        column,
    )


def printable(text: str) -> str:
    """`text`, with each undecoded byte spelled as `\\xe9`."""
    return UNDECODED.sub(lambda byte: f"\\x{ord(byte[0]) - 0xDC00:02x}", text)
