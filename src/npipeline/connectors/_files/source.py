"""Defines the base class of the file sources. It opens a file or a folder, and resumes the reading."""

from __future__ import annotations

import asyncio
import copy
import os
import threading
from abc import abstractmethod
from collections.abc import AsyncIterator, Generator, Iterable, Iterator, Mapping
from contextlib import aclosing, closing
from dataclasses import replace
from typing import IO, Any, Generic, Self
from weakref import WeakKeyDictionary, WeakSet

from npipeline import (
    CheckpointError,
    ConfigurationError,
    FailedItem,
    JsonLinesDeadLetterSink,
    NodeEnvironment,
    PipelineContext,
    SourceNode,
)
from npipeline.connectors._errors import ConnectorError, FileFormatError, MissingFileError
from npipeline.connectors._files.listing import (
    PartitionFields,
    files_to_read,
    partition_fields,
    refuse_own_outputs,
    walk,
)
from npipeline.connectors._files.pipes import read_ahead
from npipeline.connectors._files.positions import (
    FilePosition,
    ReadTracker,
    SavedFilePosition,
    is_unchanged_before,
)
from npipeline.connectors._files.storage import PathOrFile, Storage
from npipeline.connectors._rows import Row
from npipeline.extend import Job, Participant, root_of

MAX_RECORD_SIZE = 16 * 1024 * 1024

_sources: WeakSet[FileSource[Any]] = WeakSet()
_outputs: WeakKeyDictionary[Storage, NodeEnvironment] = WeakKeyDictionary()
_registry_lock = threading.Lock()


class FileSource(SourceNode[Row], Participant):
    """The base of the file sources. A subclass only parses one file, in `_read_rows`.

    Each file of a folder is parsed by a shallow copy of the source, whose `_storage` is that file.
    A local file is read on the event loop. A URL or a pipe is read in a thread.
    """

    on_restart = "replay"
    resumes = True
    _verifies_state = False
    """True if `_verify` needs a position's `state`, which is otherwise dropped after its file."""

    def __init__(
        self,
        path: PathOrFile,
        row_type: Any,
        pattern: str | None,
        storage_options: Mapping[str, Any] | None,
    ) -> None:
        if not isinstance(pattern, str | None):
            raise ConfigurationError(f"pattern must be text, such as '*.csv', not {pattern!r}.")
        self._storage = Storage(path, storage_options)
        self._row_type, self._pattern = row_type, pattern
        self._partition: PartitionFields = {}
        """The fields that the file's path gives. A subclass adds those that a row lacks."""
        self._files: list[str] | None = None
        """A folder's files, once they are listed. A restart and a resume use the same list."""
        self._opened_in: NodeEnvironment | None = None
        self._first_parser: Self | None = None
        self._finished = False
        # Under a checkpoint, these hold a position for each file so far. The last file is not done.
        self._start: list[SavedFilePosition] = []
        self._done: list[SavedFilePosition] = []
        self._tracker: ReadTracker | None = None
        with _registry_lock:
            _sources.add(self)
        if self._storage.is_stream:
            self.on_restart = None  # type: ignore[assignment]

    @abstractmethod
    def _read_rows(
        self, file: IO[bytes], position: FilePosition | None
    ) -> Iterator[Row | FailedItem]:
        """Parse `file`, which stands at `position`. Without a checkpoint, `position` is None."""

    def open_stream(self, context: PipelineContext) -> Iterable[Row | FailedItem]:
        """Return the rows in order. A bad row goes to the source's policy as a `RowError`.

        The rows of a URL or a pipe can also be read with `async for`, as the engine does.
        """
        storage, run = self._storage, root_of(context).node_environment
        if self._opened_in is not None and storage.stream is not None:
            raise ConnectorError(f"{storage.name} can be read only once. Pass a path instead.")
        if run is not self._opened_in and not self._start:
            self._files = None
        self._opened_in, self._finished = run, False
        self._rewind()
        rows = self._rows(context)
        return _SlowRows(rows, self._rows_from_a_thread(context)) if storage.may_wait else rows

    def _rewind(self) -> None:
        self._done = self._start[:-1]
        self._tracker = ReadTracker(self._start[-1]) if self._start else None

    def _rows(self, context: PipelineContext) -> Iterator[Row | FailedItem]:
        self._list_files(context)
        for parser, tracker in self._each_file():
            yield from parser._parse(tracker, tracker.delivered if tracker else None)
        self._finished = True

    async def _rows_from_a_thread(
        self, context: PipelineContext
    ) -> AsyncIterator[Row | FailedItem]:
        if not self._storage.is_stream or self._pattern is not None:
            await asyncio.to_thread(self._list_files, context)
        for parser, tracker in self._each_file():
            interruption = threading.Event()
            parsed = parser._parse_with_positions(tracker, interruption)
            async with aclosing(read_ahead(parsed, interruption)) as rows:
                async for row, position in rows:
                    if tracker and position:
                        tracker.delivered = position
                    yield row
        self._finished = True

    def _list_files(self, context: PipelineContext) -> None:
        storage, files = self._storage, self._files
        if files is None and storage.is_folder:
            files = files_to_read(storage, self._pattern)
        if files is not None:
            refuse_own_outputs(storage, self._pattern, files, _outputs_of(context))
            self._files = files
        elif self._pattern is not None:
            raise MissingFileError(
                f"There is no folder {storage.name}, in which pattern= could choose files. Check "
                "the path or, for a single file, leave pattern= out."
            )

    def _each_file(self) -> Iterator[tuple[Self, ReadTracker | None]]:
        """Yield a parser and a tracker for each file that is left. Advancing marks a file as done."""
        paths = [""] if self._files is None else self._files[len(self._done) :]
        for index, path in enumerate(paths):
            if index and self._tracker:
                end = self._tracker.snapshot()
                self._done.append(end if self._verifies_state else end._replace(state=None))
                self._tracker = ReadTracker(SavedFilePosition())
            parser = self._parser_of(path)
            if path and not index:
                # This keeps the parser in the weak set `_sources`, where a Parquet sink finds its column
                # types.
                self._first_parser = parser
                with _registry_lock:
                    _sources.add(parser)
            parser._partition = partition_fields(self._storage.full_path, path, self._row_type)
            yield parser, self._tracker

    def _parser_of(self, path: str) -> Self:
        """Return the source that parses the file at a relative `path`. If that is empty, it is this."""
        if not path:
            return self
        parser = copy.copy(self)
        parser._storage, parser._first_parser = self._storage.child(path), None
        return parser

    def _parse(
        self,
        tracker: ReadTracker | None,
        position: FilePosition | None,
        interruption: threading.Event | None = None,
    ) -> Generator[Row | FailedItem]:
        with self._storage.reading(interruption) as file:
            try:
                yield from self._read_rows(
                    self._follow(file, tracker) if tracker else file, position
                )
            except UnicodeError as error:
                raise FileFormatError(f"{self._storage.name}: {error}. Check encoding=.") from error

    def _parse_with_positions(
        self, tracker: ReadTracker | None, interruption: threading.Event
    ) -> Generator[tuple[Row | FailedItem, FilePosition | None]]:
        """Pair each row with its position, since a thread parses ahead of what is delivered."""
        ahead = replace(tracker.delivered) if tracker else None
        with closing(self._parse(tracker, ahead, interruption)) as rows:
            for row in rows:
                yield row, ahead and FilePosition(ahead.offset, ahead.line, ahead.state)

    def checkpoint_obstacle(self) -> str | None:
        if not self._storage.is_stream:
            return None
        return (
            f"{self._storage.name} is a pipe or an open file, which cannot be read again after a "
            "crash. Save it to a file, and pass that file's path."
        )

    def checkpoint_target(self) -> str:
        address = self._storage.address
        return address if self._pattern is None else f"{address} {self._pattern!r}"

    async def join_job(self, job: Job | None, state: Any) -> None:
        """Raise `CheckpointError` if input that the job has read has changed, or a file is gone."""
        state = dict(state or {})
        self._files, done = state.pop("files", None), state.pop("done", [])
        start = [*(SavedFilePosition(*end) for end in done), SavedFilePosition(**state)]
        if job is not None and (self._files or start[0].offset):
            try:
                start = await asyncio.to_thread(self._verify_files, job, start)
            except (MissingFileError, FileFormatError) as error:
                raise CheckpointError(
                    f"The job {job.name!r} cannot go on with its input. {error} To start over, "
                    "use npipeline checkpoint reset."
                ) from error
        self._start = [] if job is None else start
        self._rewind()

    def _verify_files(self, job: Job, start: list[SavedFilePosition]) -> list[SavedFilePosition]:
        storage, verified = self._storage, []
        if self._files:
            present = {path for path, _ in walk(storage)} if storage.is_folder else set()
            if gone := [path for path in self._files if path not in present]:
                name = storage.child(gone[0]).name
                raise MissingFileError(f"{name} was in the folder, and is gone. Put it back.")
        for path, place in zip(self._files or [""], start, strict=False):
            parser = self._parser_of(path)
            if (checked := parser._verify(place) if place.offset else place) is None:
                raise CheckpointError(
                    f"{parser._storage.name} has changed in the part that the job {job.name!r} has "
                    f"already read, {self._describe(place)}. Put that part back; the rest may be "
                    "mended or added to. To start over, use npipeline checkpoint reset."
                )
            verified.append(checked)
        return verified

    def snapshot(self) -> dict[str, Any]:
        """Return the position in the current file. A folder adds its list, and the files done."""
        state = (self._tracker.snapshot() if self._tracker else SavedFilePosition())._asdict()
        if self._files is not None:
            state |= {"files": self._files, "done": [list(end) for end in self._done]}
        return state

    # A format whose offsets are not bytes overrides the next three methods.

    def _follow(self, file: IO[bytes], tracker: ReadTracker) -> IO[bytes]:
        return tracker.follow(file)

    def _verify(self, place: SavedFilePosition) -> SavedFilePosition | None:
        """Return the position to continue from, or None if the data before it has changed."""
        with self._storage.reading() as file:
            return place if is_unchanged_before(place, file) else None

    def _describe(self, place: SavedFilePosition) -> str:
        return f"before line {place.line:,}"


class _SlowRows(Generic[Row]):
    """Offers the same rows to `for` and to `async for`. Only the one that is used opens the file."""

    def __init__(self, blocking: Iterator[Row], waiting: AsyncIterator[Row]) -> None:
        self._blocking, self._waiting = blocking, waiting

    def __iter__(self) -> Iterator[Row]:
        return self._blocking

    def __aiter__(self) -> AsyncIterator[Row]:
        return self._waiting


def sources_opened_in(context: PipelineContext) -> list[FileSource[Any]]:
    """Return the file sources that the run of `context` has opened so far."""
    run = root_of(context).node_environment
    with _registry_lock:
        return [source for source in _sources if source._opened_in is run]


def is_unread_input(storage: Storage, context: PipelineContext | None) -> bool:
    """Return whether the run has a source of this file that has not read it to its end."""
    run = root_of(context).node_environment if context else None
    with _registry_lock:
        readers = [source for source in _sources if source._storage.identity == storage.identity]
    return any(
        not source._finished
        if run is None or run is source._opened_in
        else run.try_get_node_id(source) is not None  # it was never opened
        for source in readers
    )


def note_output(storage: Storage, context: PipelineContext) -> None:
    """Record that the run of `context` writes this file, so that no folder source reads it."""
    with _registry_lock:
        _outputs[storage] = root_of(context).node_environment


def _outputs_of(context: PipelineContext) -> list[Storage]:
    """Return the files that the run writes: its sinks' files, dead letters and checkpoint store."""
    root = root_of(context)
    with _registry_lock:
        outputs = [storage for storage, run in _outputs.items() if run is root.node_environment]
    if isinstance(context.dead_letter_sink, JsonLinesDeadLetterSink):
        outputs.append(Storage(context.dead_letter_sink.path, None))
    # A store that is a file shows itself as its path.
    if root.checkpoint and os.path.isfile(path := os.path.expanduser(str(root.checkpoint.store))):
        outputs.append(Storage(path, None))
    return outputs
