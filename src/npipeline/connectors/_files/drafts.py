"""The bytes that a sink has written but not published, in hidden files beside its target.

A draft is only ever added to, and each run writes files of its own. So what a checkpoint covers
cannot be damaged by a crash, nor by an earlier run that is still alive. All calls block.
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
    Forward,
    buffered,
    chunks,
    compressing,
    uncompressing,
    writer_to,
)
from npipeline.connectors._files.storage import Storage
from npipeline.extend import Job

Conversion: TypeAlias = Callable[[IO[bytes], IO[bytes]], None]
"""Reads a draft that is not in the final format, and writes the final file."""


class Naming(NamedTuple):
    """How the names of a sink's drafts begin and end."""

    prefix: str = ".npipeline-"
    ending: str = ".tmp"


def job_naming(*identifiers: str) -> Naming:
    """Names that every run of a job can find again, and that do not look like rubbish to delete."""
    digest = hashlib.sha256(repr(identifiers).encode()).hexdigest()
    return Naming(f".npipeline-{digest[:16]}-", ".draft")


class Stretch(NamedTuple):
    """What one run added to a draft: the first `size` bytes of its numbered pieces.

    A local file can be synced while it is open, so there it is one piece. Elsewhere each
    checkpoint closes one.
    """

    stem: str
    pieces: int
    size: int


class Sealed(NamedTuple):
    """A whole file, durable and closed, that lacks only its real name."""

    name: str
    size: int
    checksum: int

    def is_at(self, storage: Storage, name: str) -> bool:
        """Whether the file `name` has exactly these contents."""
        return storage.folder.size(name) == self.size and self.of(storage, name)[1:] == self[1:]

    @classmethod
    def of(cls, storage: Storage, name: str) -> Sealed:
        """Read the file `name`, and describe it."""
        size = checksum = 0
        with storage.folder.open(name) as file:
            for data in chunks(file):
                size, checksum = size + len(data), zlib.crc32(data, checksum)
        return cls(name, size, checksum)


class Draft:
    """One future file. `earlier` is what `save` gave in an earlier run."""

    def __init__(self, storage: Storage, naming: Naming, earlier: Sequence[Any] = ()) -> None:
        self._storage, self._folder, self._naming = storage, storage.folder, naming
        self._earlier = [Stretch(*stretch) for stretch in earlier]
        self.stem = naming.prefix + secrets.token_hex(8)
        self._pieces = self._size = self._checksum = 0
        self._file: IO[bytes] | None = None
        self._packer: IO[bytes] | None = None
        self._packing = ExitStack()
        self._is_abandoned = False

    def write(self, data: bytes) -> None:
        """Add `data`, compressed as the target's name says."""
        if self._packer is None:
            self._packer = self._packing.enter_context(
                compressing(self.write_packed, self._storage.compression, self._storage.file_name)
            )
        self._packer.write(data)

    def write_packed(self, data: bytes) -> None:
        """Add bytes as they are."""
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
        """Make all that was written durable, and describe it as plain data."""
        self._packing.close()
        self._packer = None
        if self._file is not None and not self._folder.sync(self._file):
            self._file = None
        return [list(stretch) for stretch in self._stretches()]

    def seal(self, after: str | None = None) -> Sealed:
        """The draft as one file, which begins with the bytes of the file `after`.

        The pieces stay as they are, since the last checkpoint may still need them.
        """
        if not (self._earlier or self._pieces or after):
            self.write(b"")  # an empty file, too, must exist and be validly compressed
            self.write_packed(b"")
        self.save()
        self.close()
        if not self._earlier and self._pieces == 1 and after is None:
            return Sealed(self._piece(self.stem, 1), self._size, self._checksum)
        with self._successor() as whole:
            whole.write_packed(b"")
            if after is not None:
                with self._folder.open(after) as file:
                    for data in chunks(file):
                        whole.write_packed(data)
            for data in self._packed_chunks():
                whole.write_packed(data)
            return whole.seal()

    def convert(self, conversion: Conversion) -> Sealed:
        """The file that `conversion` makes of the draft."""
        self.save()
        self.close()
        with (
            self._successor() as whole,
            closing(self._packed_chunks()) as packed,
            uncompressing(
                buffered(Forward(cast("IO[bytes]", _Reader(packed)))),
                self._storage.compression,
                self._storage.name,
            ) as file,
        ):
            conversion(file, writer_to(whole.write))
            return whole.seal()

    @contextmanager
    def _successor(self) -> Iterator[Draft]:
        """A new draft for the same target, which is removed if the block fails."""
        draft = Draft(self._storage, self._naming)
        try:
            yield draft
        except BaseException:
            draft.discard()
            raise

    def names(self) -> list[str]:
        return [name for stretch in self._stretches() for name in self._names_in(stretch)]

    def is_whole(self, sizes: dict[str, int]) -> bool:
        """Whether the files in `sizes` hold all that earlier runs saved."""
        return all(
            sizes.keys() >= set(names := self._names_in(stretch))
            and sum(sizes[name] for name in names) >= stretch.size
            for stretch in self._earlier
        )

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
            self._file = None

    def abandon(self) -> None:
        """Let go of the open file. What was written since `save` may be lost."""
        self._is_abandoned = True
        with suppress(Exception):  # a codec whose write has failed may not close either
            self._packing.close()
        if self._file is not None:
            self._folder.abandon(self._file)
            self._file = None

    def discard(self) -> None:
        """Remove what this run has written."""
        self.abandon()
        for name in self._names_in(Stretch(self.stem, self._pieces, self._size)):
            with suppress(Exception):  # the error that led here is the one to report
                self._folder.remove(name)

    def _stretches(self) -> list[Stretch]:
        own = Stretch(self.stem, self._pieces, self._size)
        return [*self._earlier, own] if own.pieces else self._earlier

    def _names_in(self, stretch: Stretch) -> list[str]:
        return [self._piece(stretch.stem, number + 1) for number in range(stretch.pieces)]

    def _piece(self, stem: str, number: int) -> str:
        return f"{stem}-{number}{self._naming.ending}"

    def _packed_chunks(self) -> Generator[bytes]:
        for stretch in self._stretches():
            missing = stretch.size
            for name in self._names_in(stretch):
                with self._folder.open(name) as file:
                    for data in chunks(file, missing):
                        missing -= len(data)
                        yield data
            if missing:
                raise ConnectorError(
                    f"A draft of {self._storage.name} was cut short while the job ran, so the "
                    "file was left as it was. Start the job over."
                )


class _Reader:
    """Chunks as a file."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._current = chunks, io.BytesIO()

    def read(self, size: int) -> bytes:
        if not (data := self._current.read(size)):
            self._current = io.BytesIO(next(self._chunks, b""))
            data = self._current.read(size)
        return data


# An incremental load keeps its mark for the next job. Any other removes it when it has finished.
_KEPT, _TEMPORARY = ".latest", ".published"


class PublishMarker:
    """A `step` is a number that rises within a job, such as that of a part.

    A mark is only ever replaced by a higher one, so a run that has lost its lock cannot lower it.
    """

    def __init__(self, storage: Storage, job: Job) -> None:
        self._storage, self._job = storage, job
        self._prefix = job_naming(job.series, job.node_id, storage.file_name).prefix
        self._found: dict[str, tuple[int, int]] = {}
        """By file name, the job's number and the step."""

    def check(self, step: int) -> None:
        """Read the mark, and refuse the job if it is past `step`, the last that the store knows."""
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
        """Call this just before the rename that publishes `step`."""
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
