"""Defines the base class of the file sinks. It chooses an output, and gives it only final rows."""

from __future__ import annotations

import asyncio
import os
import pickle
import tempfile
import weakref
from abc import abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from types import TracebackType
from typing import IO, Any, Self

from npipeline import ConfigurationError, JsonLinesDeadLetterSink, PipelineContext, SinkNode
from npipeline.connectors._errors import ConnectorError
from npipeline.connectors._files.drafts import Conversion
from npipeline.connectors._files.file_outputs import (
    PART,
    ExtendedFile,
    PartFiles,
    ResumableFile,
    WholeFile,
)
from npipeline.connectors._files.outputs import Output, RowWriter, StreamOutput
from npipeline.connectors._files.source import note_output
from npipeline.connectors._files.storage import PathOrFile, Storage
from npipeline.connectors._rows import rows_of
from npipeline.extend import Job, Participant, parent_of, root_of, when_committed


class FileSink(SinkNode[Any], Participant):
    """The base of the file sinks. A subclass only turns rows into bytes, in `_open_writer`.

    The rows go to a draft, which takes the file's name only once it is complete.
    """

    _appends = False
    """True if the format can append to a file. It must then implement `_state_after`."""

    def __init__(self, path: PathOrFile, storage_options: Mapping[str, Any] | None) -> None:
        self._storage = storage = Storage(path, storage_options)
        self._has_parts = PART in storage.file_name
        if storage.stream is None and PART in storage.folder.path_of(""):
            raise ConfigurationError(
                f"{storage.name}: {PART} must be in the file's name, not in a folder's."
            )
        self._job: Job | None = None
        self._next_output: Output | None = None
        self._before_rename: Callable[[], Awaitable[None]] | None = None

    @abstractmethod
    def _open_writer(self, file: IO[bytes], state: Any) -> RowWriter:
        """Return a writer for a new file, or one that continues from an earlier writer's `state()`."""

    def _state_after(self, file: IO[bytes]) -> Any:
        """Return the state for a writer that appends to `file`, or None if the file has no content.

        Raise `CheckpointError` if the file's format does not allow that.
        """
        raise NotImplementedError

    def _conversion(self, writer: Any) -> Conversion | None:
        """Return a function that makes the final file, if `writer` used an interim format."""
        return None

    @property
    def _is_stream(self) -> bool:
        return self._storage.is_stream

    def file_to_replace(self) -> str | None:
        """Return the name of the file whose contents a run would replace, if there is one."""
        storage = self._storage
        if self._is_stream or self._has_parts or not storage.folder.size(storage.file_name):
            return None
        return storage.name

    def adds_to_earlier_rows(self) -> bool:
        """Return whether earlier jobs' rows are kept, so that a repeated row would appear twice."""
        return self._is_stream or self._has_parts or bool(self._job and self._job.carried_over)

    def can_append(self) -> bool:
        """Return whether the sink can add rows to its file, if that exists."""
        storage = self._storage
        return self._appends and storage.local_path is not None and storage.compression != "zip"

    def join_replay(self, before_rename: Callable[[], Awaitable[None]] | None) -> None:
        """Until this is called with None, add to the file, and await `before_rename` to publish."""
        self._before_rename = before_rename

    def keep_old_file(self) -> None:
        """The engine calls this before `prepare` if every row for this sink was dropped."""
        self._keeps_old_file = True

    def checkpoint_obstacle(self) -> str | None:
        if self._storage.compression == "zip" and not self._has_parts:
            return (
                f"{self._storage.name} is a zip archive, which cannot be continued after a crash. "
                f"End its name in .gz instead, or put {PART} in it."
            )
        return None

    def checkpoint_target(self) -> str | None:
        return None if self._is_stream else self._storage.address

    async def join_job(self, job: Job | None, state: Any) -> None:
        """Raise `CheckpointError` if a draft is missing, or an earlier job's rows could be lost."""
        self._job, self._next_output = job, None
        if job is not None:
            output = self._new_output(job, state)
            await output.check()
            self._next_output = output

    def _new_output(self, job: Job | None, state: Any) -> Output:
        if self._is_stream:
            return StreamOutput(self, state)
        if self._has_parts:
            return PartFiles(self, state, job)
        if job is not None:
            return ResumableFile(self, state, job)
        if self._before_rename and self.can_append() and self.file_to_replace():
            return ExtendedFile(self, state)
        return WholeFile(self, state)

    async def __aenter__(self) -> Self:
        output, self._next_output = self._next_output or self._new_output(None, None), None
        context = PipelineContext.current()
        await output.open(context)
        if context is not None:
            note_output(self._storage, context)
        self._output, self._context = output, context and root_of(context)
        self._has_begun = self._is_prepared = self._was_interrupted = self._keeps_old_file = False
        self._writing = asyncio.Lock()
        return self

    async def consume(self, items: AsyncIterator[Any], context: PipelineContext) -> None:
        """Write each item: a row, or a list of rows. A row that cannot be written is a `RowError`.

        Inside a composite, rows wait until its attempt has succeeded.
        """
        if not self._has_begun:
            self._has_begun, self._context = True, root_of(context)
            self._refuse_to_replace_dead_letters(context.dead_letter_sink)
        if parent_of(context) is None:
            await self._write_at_once(items)
        else:
            await self._write_when_committed(items, context)

    async def _write_at_once(self, items: AsyncIterator[Any]) -> None:
        output = self._output
        try:
            async for item in items:
                if output.add(rows_of(item)):
                    await output.drain()
        except BaseException:
            self._was_interrupted = True
            raise

    async def _write_when_committed(
        self, items: AsyncIterator[Any], context: PipelineContext
    ) -> None:
        held: HeldRows | None = None
        has_written = False

        async def write_held() -> None:
            nonlocal held, has_written
            rows, held = held, None
            if rows is None:
                return
            has_written = True
            async with self._writing:  # this keeps each attempt's rows together
                for batch in rows.batches():
                    if self._output.add(batch):
                        await self._output.drain()

        try:
            async for item in items:
                is_first, held = held is None, held or HeldRows()
                held.extend(rows_of(item))
                if is_first:
                    await when_committed(context, write_held)
        except BaseException:
            held = None
            self._was_interrupted |= has_written
            raise

    async def snapshot(self) -> Any:
        return await self._output.snapshot()

    async def prepare(self) -> None:
        report = self._context and self._context.observability.progress()
        is_cut_short = self._was_interrupted or bool(report and report.stopped)
        name = await asyncio.to_thread(self.file_to_replace) if self._keeps_old_file else None
        if name and isinstance(self._output, WholeFile | ResumableFile):
            await self._output.keep_old_file()
            if self._context is not None:
                self._context.observability.logger.warning(
                    "%s was left as it was, as every row for it was skipped or dead-lettered.", name
                )
        else:
            await self._output.prepare(self._context, not is_cut_short)
        self._is_prepared = True

    async def commit(self, finished: bool) -> None:
        await self._output.commit(finished)

    async def clean_up(self) -> None:
        await self._output.clean_up()

    async def __aexit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        succeeded = False
        try:
            if error is None and not self._is_prepared and self._job is None:
                await self.prepare()  # a user's node that wraps this sink does not call `prepare`
            if error is None and self._before_rename is not None:
                await self._before_rename()
            succeeded = error is None
        finally:
            await self._output.close(succeeded)

    def _refuse_to_replace_dead_letters(self, sink: object) -> None:
        if (
            isinstance(sink, JsonLinesDeadLetterSink)
            and os.path.realpath(sink.path) == self._storage.identity
        ):
            raise ConnectorError(
                f"{self._storage.name} also keeps this run's dead letters, and the output would "
                "replace them. Give each its own file."
            )


_MAX_ROWS_IN_MEMORY = 10_000


class HeldRows:
    """Holds the rows of a composite's attempt until it succeeds.

    To bound memory, older rows are pickled to a temporary file, which is deleted with this object.
    """

    def __init__(self) -> None:
        self._recent: list[Any] = []
        self._older: list[list[Any] | int] = []  # an int is the size of a batch in the file
        self._file: IO[bytes] | None = None

    def extend(self, rows: Sequence[Any]) -> None:
        self._recent += rows
        if len(self._recent) < _MAX_ROWS_IN_MEMORY:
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
        """Yield all the rows in order, a list at a time."""
        if self._file is not None:
            self._file.seek(0)
        for batch in self._older:
            if isinstance(batch, int):
                assert self._file is not None
                batch = pickle.loads(self._file.read(batch))
            yield batch
        yield self._recent
