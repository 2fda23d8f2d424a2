"""An output receives a sink's bytes in one run. Here are the base class and the stream output.

Rows become bytes in a buffer, on the event loop. Anything that can block runs in a thread.
"""

from __future__ import annotations

import asyncio
import io
import threading
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import ExitStack, asynccontextmanager, suppress
from typing import IO, TYPE_CHECKING, Any, Protocol, TypeVar

from npipeline import PipelineContext
from npipeline.connectors._errors import ConnectorError, InvalidValue
from npipeline.connectors._files import pipes
from npipeline.connectors._files.adapters import CHUNK, compressing

if TYPE_CHECKING:
    from npipeline.connectors._files.sink import FileSink

T = TypeVar("T")


class RowWriter(Protocol):
    """Turns rows into the bytes of one file. It writes to a buffer, so it never blocks."""

    def write(self, row: Any) -> None:
        """Write the row, or hold it for later. Raise `InvalidValue` if it cannot be written."""

    def state(self) -> Any:
        """Return plain data, with any held rows, from which a new writer can continue the file."""

    def finish(self) -> None:
        """Write the held rows, and whatever ends the file. Nothing is called afterwards."""


class Output(ABC):
    """Takes a file sink's bytes in one run, and writes them to their destination.

    The sink forwards its `Participant` calls to this object, in the same order. `state` is what
    `snapshot` last returned in an earlier run, or None.
    """

    drains_at = CHUNK

    def __init__(self, sink: FileSink, state: Any) -> None:
        self._sink, self._storage = sink, sink._storage
        self._saved = state
        self._write_lock = asyncio.Lock()
        self._thread_lock = threading.Lock()
        self._failure: BaseException | None = None
        self.rows = 0  # This counts the rows of the current file.

    async def check(self) -> None:  # noqa: B027
        """Raise `CheckpointError` if the job cannot continue. This changes no file."""

    @abstractmethod
    async def open(self, context: PipelineContext | None) -> None: ...

    def add(self, rows: Iterable[Any]) -> bool:
        """Turn `rows` into bytes, and return whether the buffer is full enough to call `drain`."""
        write = self._writer.write
        try:
            for row in rows:
                self.rows += 1
                write(row)
        except InvalidValue as invalid:
            raise self._row_error(invalid) from invalid.__cause__
        return self._buffer.tell() >= self.drains_at

    @abstractmethod
    async def drain(self) -> None: ...

    @abstractmethod
    async def snapshot(self) -> Any: ...

    @abstractmethod
    async def prepare(self, context: PipelineContext | None, is_whole: bool) -> None:
        """Write all rows that are still held. `is_whole` is false if the input was cut short."""

    async def commit(self, finished: bool) -> None:  # noqa: B027
        """Publish what the last snapshot covers. This is called only under a checkpoint."""

    async def clean_up(self) -> None:  # noqa: B027
        """Remove what only a resume would need, once a checkpointed job has finished."""

    @abstractmethod
    async def close(self, succeeded: bool) -> None: ...

    def _start_writer(self, state: Any = None, rows: int = 0) -> None:
        self._buffer = io.BytesIO()
        self._writer: RowWriter = self._sink._open_writer(self._buffer, state)
        self.rows = rows

    def _ask_writer(self, method: Callable[[], T]) -> T:
        try:
            return method()
        except InvalidValue as invalid:
            raise self._row_error(invalid) from invalid.__cause__

    def _row_error(self, invalid: InvalidValue) -> Exception:
        row = invalid.row or self.rows
        return invalid.at(self._storage.name + (f", row {row}" if row else ""))

    def _take_bytes(self) -> bytes:
        data = self._buffer.getvalue()
        self._buffer.seek(0)
        self._buffer.truncate()
        return data

    @asynccontextmanager
    async def _exclusive(self) -> AsyncIterator[None]:
        """Run one write at a time. A failed write may have lost bytes, so all later ones fail."""
        async with self._write_lock:
            if self._failure is not None:
                raise ConnectorError(
                    f"{self._storage.name} cannot be completed, as an earlier write to it failed "
                    "or was cancelled. Run the pipeline again."
                ) from self._failure
            try:
                yield
            except BaseException as error:
                self._failure = error
                raise

    async def _in_thread(self, function: Callable[..., T], *arguments: Any) -> T:
        def call() -> T:
            with self._thread_lock:  # a call that was cancelled may still be running
                return function(*arguments)

        return await asyncio.to_thread(call)


class StreamOutput(Output):
    """Writes to an open file, a named pipe or a device, at once and with no way to undo it."""

    drains_at = 1
    _has_ended = False

    async def open(self, context: PipelineContext | None) -> None:
        storage, saved = self._storage, self._saved or {}
        self._start_writer(saved.get("writer"), saved.get("rows", 0))
        self._owned, self._compression, self._compressed = ExitStack(), ExitStack(), bytearray()
        if storage.stream is None:
            file = await pipes.open_for_writing(
                storage.local_path or "",
                storage.name,
                lambda: context is not None and context.stop_requested,
            )
            self._file: IO[bytes] = self._owned.enter_context(file)
        else:
            self._file = storage.stream
        self._is_pipe, self._may_wait = pipes.is_pipe(self._file), storage.may_wait
        self._compressor = self._compression.enter_context(
            compressing(self._compressed.extend, storage.compression, storage.file_name)
        )

    async def drain(self) -> None:
        async with self._exclusive():
            self._compressor.write(self._take_bytes())
            await self._send()

    async def _send(self) -> None:
        data = bytes(self._compressed)
        self._compressed.clear()
        if self._is_pipe:
            await pipes.send(self._file, data)
        elif self._may_wait:
            await self._in_thread(self._write, data)
        else:
            self._write(data)

    def _write(self, data: bytes) -> None:
        while data:  # an unbuffered file may accept only some of the bytes
            taken = self._file.write(data)
            data = data[taken:] if taken is not None else b""
        self._file.flush()

    async def snapshot(self) -> Any:
        if self._has_ended:
            return None  # after a stop, the next run writes a whole document of its own
        state = {"writer": self._ask_writer(self._writer.state), "rows": self.rows}
        await self.drain()
        return state

    async def prepare(self, context: PipelineContext | None, is_whole: bool) -> None:
        self._ask_writer(self._writer.finish)
        self._has_ended = True
        async with self._exclusive():
            self._compressor.write(self._take_bytes())
            self._compression.close()
            await self._send()

    async def close(self, succeeded: bool) -> None:
        self._compression.close()
        with suppress(OSError):  # all was flushed, unless the run is failing with this very error
            self._owned.close()
