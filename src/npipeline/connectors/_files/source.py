"""The base class of the file sources. It opens the file, and restarts or resumes the reading."""

from __future__ import annotations

import asyncio
import threading
from abc import abstractmethod
from collections.abc import AsyncIterator, Generator, Iterable, Iterator, Mapping
from contextlib import aclosing, closing
from dataclasses import replace
from typing import IO, Any, Generic
from weakref import WeakSet

from npipeline import CheckpointError, FailedItem, NodeEnvironment, PipelineContext, SourceNode
from npipeline.connectors._errors import ConnectorError, FileFormatError, MissingFileError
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
_sources_lock = threading.Lock()


class FileSource(SourceNode[Row], Participant):
    """The base of the file sources. A subclass only parses, in `_read_rows`.

    A local file is read on the event loop. A URL or a pipe is read in a thread.
    """

    on_restart = "replay"
    resumes = True

    def __init__(self, path: PathOrFile, storage_options: Mapping[str, Any] | None) -> None:
        self._storage = Storage(path, storage_options)
        self._opened_in: NodeEnvironment | None = None
        self._finished = False
        self._start: SavedFilePosition | None = None
        self._tracker: ReadTracker | None = None
        with _sources_lock:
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
        storage = self._storage
        if self._opened_in is not None and storage.stream is not None:
            raise ConnectorError(f"{storage.name} can be read only once. Pass a path instead.")
        self._opened_in, self._finished = root_of(context).node_environment, False
        if self._start is not None:
            self._tracker = ReadTracker(self._start)
        tracker = self._tracker
        rows = self._rows(tracker, tracker.delivered if tracker else None)
        return _SlowRows(rows, self._rows_from_a_thread(tracker)) if storage.may_wait else rows

    def _rows(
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
        if interruption is None:
            self._finished = True

    async def _rows_from_a_thread(
        self, tracker: ReadTracker | None
    ) -> AsyncIterator[Row | FailedItem]:
        interruption = threading.Event()
        ahead = replace(tracker.delivered) if tracker else None

        def rows_with_positions() -> Generator[tuple[Row | FailedItem, FilePosition | None]]:
            with closing(self._rows(tracker, ahead, interruption)) as rows:
                for row in rows:
                    yield row, ahead and FilePosition(ahead.offset, ahead.line, ahead.state)

        async with aclosing(read_ahead(rows_with_positions(), interruption)) as rows:
            async for row, position in rows:
                if tracker and position:
                    tracker.delivered = position
                yield row
        self._finished = True

    def checkpoint_obstacle(self) -> str | None:
        if not self._storage.is_stream:
            return None
        return (
            f"{self._storage.name} is a pipe or an open file, which cannot be read again after a "
            "crash. Save it to a file, and pass that file's path."
        )

    def checkpoint_target(self) -> str:
        return self._storage.address

    async def join_job(self, job: Job | None, state: Any) -> None:
        """Raise `CheckpointError` if the part of the file that the job has read has changed."""
        place = SavedFilePosition() if state is None else SavedFilePosition(**state)
        if job is not None and place.offset:
            try:
                verified = await asyncio.to_thread(self._verify, place)
            except (MissingFileError, FileFormatError) as error:
                raise CheckpointError(
                    f"The job {job.name!r} cannot go on with its input. {error} To start over, "
                    "use npipeline checkpoint reset."
                ) from error
            if verified is None:
                raise CheckpointError(
                    f"{self._storage.name} has changed in the part that the job {job.name!r} has "
                    f"already read, {self._describe(place)}. Put that part back; the rest may be "
                    "mended or added to. To start over, use npipeline checkpoint reset."
                )
            place = verified
        self._start, self._tracker = None if job is None else place, None

    def snapshot(self) -> dict[str, Any]:
        return (
            self._tracker.snapshot() if self._tracker else self._start or SavedFilePosition()
        )._asdict()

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
    with _sources_lock:
        return [source for source in _sources if source._opened_in is run]


def is_unread_input(storage: Storage, context: PipelineContext | None) -> bool:
    """Return whether the run has a source of this file that has not read it to its end."""
    run = root_of(context).node_environment if context else None
    with _sources_lock:
        readers = [source for source in _sources if source._storage.identity == storage.identity]
    return any(
        not source._finished
        if run is None or run is source._opened_in
        else run.try_get_node_id(source) is not None  # it was never opened
        for source in readers
    )
