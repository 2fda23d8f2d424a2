"""Manages the hidden files that a sink keeps beside its output: drafts, and a marker of its progress.

A draft holds bytes that are not published yet. Each run appends only to draft files of its own, so
neither a crash nor an earlier run that is still alive can damage what a checkpoint has saved. All
calls block.
"""

from __future__ import annotations

import hashlib
import io
import re
import secrets
import zlib
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import IO, Any, NamedTuple, TypeAlias, cast

from npipeline import CheckpointError
from npipeline.connectors._errors import ConnectorError
from npipeline.connectors._files.adapters import (
    UnseekableReader,
    buffered,
    chunks,
    compressing,
    size_and_checksum,
    uncompressing,
    writer_to,
)
from npipeline.connectors._files.storage import Storage
from npipeline.extend import Job

Conversion: TypeAlias = Callable[[IO[bytes], IO[bytes]], None]
"""A function that reads a draft in an interim format, and writes the final file."""


class DraftNaming(NamedTuple):
    """The prefix and the suffix of the names of a sink's draft files."""

    prefix: str = ".npipeline-"
    ending: str = ".tmp"


def job_naming(*identifiers: str) -> DraftNaming:
    """Derive the names of drafts from `identifiers`, so that a resumed run finds them again."""
    digest = hashlib.sha256(repr(identifiers).encode()).hexdigest()
    return DraftNaming(f".npipeline-{digest[:16]}-", ".draft")


class DraftSegment(NamedTuple):
    """What one run added to a draft: the first `size` bytes of its `pieces` numbered files.

    Their names begin with `stem`. On a local disk there is one piece. A remote file is durable only
    once it is closed, so there each checkpoint ends a piece.
    """

    stem: str
    pieces: int
    size: int


class SealedFile(NamedTuple):
    """A complete and durable file that still has to be renamed to its final name."""

    name: str
    size: int
    checksum: int

    def is_at(self, storage: Storage, name: str) -> bool:
        """Return whether the file `name` has exactly these contents."""
        return storage.folder.size(name) == self.size and self.of(storage, name)[1:] == self[1:]

    @classmethod
    def of(cls, storage: Storage, name: str) -> SealedFile:
        """Read the file `name`, and return its size and checksum."""
        with storage.folder.open(name) as file:
            return cls(name, *size_and_checksum(file))


class Draft:
    """The bytes of one future file. `earlier` is what `save` returned in an earlier run."""

    def __init__(self, storage: Storage, naming: DraftNaming, earlier: Sequence[Any] = ()) -> None:
        self._storage, self._folder, self._naming = storage, storage.folder, naming
        self._earlier = [DraftSegment(*segment) for segment in earlier]
        self.stem = naming.prefix + secrets.token_hex(8)
        self._pieces = self._size = self._checksum = 0
        self._file: IO[bytes] | None = None
        self._compressor: IO[bytes] | None = None
        self._compression = ExitStack()
        self._is_abandoned = False

    def write(self, data: bytes) -> None:
        """Append `data`, compressed as the name of the final file requires."""
        if self._compressor is None:
            self._compressor = self._compression.enter_context(
                compressing(self.write_raw, self._storage.compression, self._storage.file_name)
            )
        self._compressor.write(data)

    def write_raw(self, data: bytes) -> None:
        """Append `data` without compressing it."""
        if self._is_abandoned:
            return
        if self._file is None:
            self._pieces += 1
            self._file = self._folder.create(
                self._piece(self.stem, self._pieces), like=self._storage.file_name
            )
        self._file.write(data)
        self._size, self._checksum = self._size + len(data), zlib.crc32(data, self._checksum)

    def save(self) -> list[list[Any]]:
        """Make all that was written durable, and return the segments as plain data."""
        self._compression.close()
        self._compressor = None
        if self._file is not None and not self._folder.sync(self._file):
            self._file = None
        return [list(segment) for segment in self._segments()]

    def seal(self, after: str | None = None) -> SealedFile:
        """Join the draft into one file. If `after` names a file, a copy of that comes first.

        The pieces are kept, since the last checkpoint may still need them.
        """
        if not (self._earlier or self._pieces or after):
            self.write(b"")  # an empty file, too, must exist and be validly compressed
            self.write_raw(b"")
        self.save()
        self.close()
        if not self._earlier and self._pieces == 1 and after is None:
            return SealedFile(self._piece(self.stem, 1), self._size, self._checksum)
        with self._new_draft() as whole:
            whole.write_raw(b"")
            if after is not None:
                with self._folder.open(after) as file:
                    for data in chunks(file):
                        whole.write_raw(data)
            for data in self._raw_chunks():
                whole.write_raw(data)
            return whole.seal()

    def convert(self, conversion: Conversion) -> SealedFile:
        """Seal the output that `conversion` writes when it reads this draft."""
        self.save()
        self.close()
        with (
            self._new_draft() as whole,
            closing(self._raw_chunks()) as compressed,
            uncompressing(
                buffered(UnseekableReader(cast("IO[bytes]", _ChunkReader(compressed)))),
                self._storage.compression,
                self._storage.name,
            ) as file,
        ):
            conversion(file, writer_to(whole.write))
            return whole.seal()

    @contextmanager
    def _new_draft(self) -> Iterator[Draft]:
        """Yield a new draft of the same file, and remove it if the block raises."""
        draft = Draft(self._storage, self._naming)
        try:
            yield draft
        except BaseException:
            draft.discard()
            raise

    def names(self) -> list[str]:
        return [name for segment in self._segments() for name in self._names_in(segment)]

    def is_whole(self, sizes: dict[str, int]) -> bool:
        """Return whether the files, given as sizes by name, hold all that earlier runs saved."""
        return all(
            sizes.keys() >= set(names := self._names_in(segment))
            and sum(sizes[name] for name in names) >= segment.size
            for segment in self._earlier
        )

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
            self._file = None

    def abandon(self) -> None:
        """Close the open file, ignoring errors. What was written since `save` may be lost."""
        self._is_abandoned = True
        with suppress(Exception):  # a codec whose write has failed may not close either
            self._compression.close()
        if self._file is not None:
            self._folder.abandon(self._file)
            self._file = None

    def discard(self) -> None:
        """Remove what this run has written."""
        self.abandon()
        for name in self._names_in(DraftSegment(self.stem, self._pieces, self._size)):
            with suppress(Exception):  # the error that led here is the one to report
                self._folder.remove(name)

    def _segments(self) -> list[DraftSegment]:
        own = DraftSegment(self.stem, self._pieces, self._size)
        return [*self._earlier, own] if own.pieces else self._earlier

    def _names_in(self, segment: DraftSegment) -> list[str]:
        return [self._piece(segment.stem, number + 1) for number in range(segment.pieces)]

    def _piece(self, stem: str, number: int) -> str:
        return f"{stem}-{number}{self._naming.ending}"

    def _raw_chunks(self) -> Generator[bytes]:
        for segment in self._segments():
            missing = segment.size
            for name in self._names_in(segment):
                with self._folder.open(name) as file:
                    for data in chunks(file, missing):
                        missing -= len(data)
                        yield data
            if missing:
                raise ConnectorError(
                    f"A draft of {self._storage.name} was cut short while the job ran, so the "
                    "file was left as it was. Start the job over."
                )


class _ChunkReader:
    """Reads an iterator of byte strings as if it were a file."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._current = chunks, io.BytesIO()

    def read(self, size: int) -> bytes:
        if not (data := self._current.read(size)):
            self._current = io.BytesIO(next(self._chunks, b""))
            data = self._current.read(size)
        return data


# An incremental load keeps its marker for the next job. Other jobs remove it when they finish.
_KEPT, _TEMPORARY = ".latest", ".published"


class PublishMarker:
    """An empty file whose name holds the job's number and the last step that it has published.

    A step is a number that rises within a job, such as that of a part. The marker tells a part that
    a reader has removed from a draft that was lost, and reveals a store that is an older copy. It
    only ever rises, so a run that has lost its lock cannot lower it.
    """

    def __init__(self, storage: Storage, job: Job) -> None:
        self._storage, self._job = storage, job
        self._prefix = job_naming(job.series, job.node_id, storage.file_name).prefix
        # This maps a file name to a job number and a step.
        self._found: dict[str, tuple[int, int]] = {}

    def check(self, step: int) -> None:
        """Read the marker, and refuse the job if it is past `step`, the last that the store knows."""
        for name in self._storage.folder.sizes(self._prefix):
            if match := re.match(r"([0-9]+)-([0-9]+)\.", name.removeprefix(self._prefix)):
                self._found[name] = int(match[1]), int(match[2])
        if self.has_reached(step + 1):
            raise CheckpointError(
                f"{self._storage.name} has been given rows that the checkpoint {self._job.name!r} "
                "does not know of, so its store is an older copy, and they would be written twice. "
                "Put back the latest store. Or remove those rows and the files "
                f"{self._prefix}* in that folder, and start over with npipeline checkpoint reset."
            )

    def has_reached(self, step: int) -> bool:
        return any(place >= (self._job.number, step) for place in self._found.values())

    def advance(self, step: int) -> None:
        """Raise the marker to `step`. Call this just before the rename that publishes that step."""
        folder, place = self._storage.folder, (self._job.number, step)
        if not self.has_reached(step):
            ending = _KEPT if self._job.carried_over else _TEMPORARY
            name = f"{self._prefix}{self._job.number}-{step}{ending}"
            with folder.create(name, like=self._storage.file_name) as file:
                folder.sync(file)
            self._found[name] = place
        self._remove([name for name, other in self._found.items() if other < place])

    def clean_up(self) -> None:
        self._remove([name for name in self._found if name.endswith(_TEMPORARY)])

    def _remove(self, names: list[str]) -> None:
        for name in names:
            self._storage.folder.remove(name)
            del self._found[name]
