"""Defines the base classes of the built-in dead-letter sinks, and the sink that keeps a list in memory.

Under a checkpoint, a sink holds each dead letter until a checkpoint has saved it, and writes it in
the commit that follows. If the run ends before the save, the item comes again and so does its dead
letter. If it ends between the save and the commit, the resumed run writes the ones that are
missing.

The module `records` is imported on first use, which keeps `import npipeline` quick.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Protocol, TypeVar
from weakref import WeakKeyDictionary

from npipeline._context.context import PipelineContext, root_of
from npipeline._errors import (
    CodecError,
    DeadLetterFileError,
    DeadLetterSinkFullError,
    require_count,
)
from npipeline._graph.participant import Job, Participant
from npipeline._report import Fate
from npipeline._resilience.decisions import DeadLetter
from npipeline._storage.files import in_thread

if TYPE_CHECKING:
    from npipeline._context.context import PipelineContext
    from npipeline._dead_letters.records import Record

T = TypeVar("T")


@dataclass(slots=True)
class Journal:
    """What earlier replays did with each dead letter, by its id."""

    fates: dict[str, str] = field(default_factory=dict)
    begun: dict[str, list[str]] = field(default_factory=dict)
    """The nodes that may have effects, and were called with the item or something made from it."""


class JournalWriter(Protocol):
    """Records that a node is about to get a dead letter's item, or that the item met its fate.

    Each method returns once the entry is durable. One thread calls it at a time.
    """

    def begin(self, letter_id: str, node_id: str) -> None: ...

    def settle(self, letter_id: str, fate: Fate) -> None: ...


class LetterStore(ABC):
    """A dead-letter sink that can be read back and replayed. It never removes a dead letter."""

    _name: str
    """Messages call the store by this name, so it holds no password."""

    @abstractmethod
    def handle(self, letter: DeadLetter, context: PipelineContext) -> object: ...

    @abstractmethod
    def _records(self, *, warn: bool = True) -> Iterator[Record]:
        """Yield the dead letters that the store holds when reading starts, oldest first."""

    @abstractmethod
    def _journal(self) -> Journal: ...

    @abstractmethod
    def _replaying(self) -> AbstractContextManager[JournalWriter]:
        """Lock out other replays for a block. Raises `ReplayRefusedError` if one is running."""

    async def _from_loop(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call something that uses the store, without blocking the event loop."""
        return await in_thread(function, *arguments)


@dataclass(slots=True)
class HeldLetters:
    """The dead letters that one sink has taken in one run, and has not written yet."""

    run_id: str
    job_id: str
    lines: list[bytes]
    saved: int
    """How many of the first `lines` are in the last snapshot."""
    may_be_written: bool
    """Whether some of them come from an earlier run, which may have written them."""


# The keys are the run and then the sink's id, since runs that go on at the same time may share a
# sink.
_held: WeakKeyDictionary[PipelineContext, dict[int, HeldLetters]] = WeakKeyDictionary()


class CheckpointedSink(Participant):
    """A dead-letter sink that writes each dead letter once, however often the job is resumed."""

    _name: str

    def join_job(self, job: Job | None, state: list[str] | None) -> None:
        """Under a checkpoint, start to hold dead letters, beginning with those in `state`."""
        context = PipelineContext.current()
        if job is not None and context is not None:
            lines = [line.encode() for line in state or ()]
            held = HeldLetters(context.run_identity.run_id, job.id, lines, len(lines), bool(lines))
            _held.setdefault(context, {})[id(self)] = held

    def snapshot(self) -> list[str] | None:
        """Return the dead letters that are not written yet."""
        if (held := self._held()) is None:
            return None
        held.saved = len(held.lines)
        return [line.decode() for line in held.lines] or None

    async def commit(self, finished: bool) -> None:
        """Write the dead letters of the last snapshot."""
        if (held := self._held()) is not None and (count := held.saved):
            await self._publish(held.lines[:count], held.may_be_written)
            del held.lines[:count]
            held.saved, held.may_be_written = 0, False

    async def _publish(self, lines: list[bytes], once_by_id: bool) -> None:
        raise NotImplementedError

    def _held(self) -> HeldLetters | None:
        """Return what this sink holds for the calling run, or None if it has no checkpoint."""
        context = PipelineContext.current()
        if context is None or (held := _held.get(context, {}).get(id(self))) is None:
            return None
        return held if held.run_id == context.run_identity.run_id else None

    def _line_to_write(self, letter: DeadLetter, context: PipelineContext) -> bytes | None:
        """Return the encoded dead letter. Under a checkpoint, hold it instead, and return None."""
        held, pipeline = self._held(), root_of(context).run_identity.pipeline_name
        if held is None:
            return self._line(letter, pipeline, None)
        held.lines.append(self._line(letter, pipeline, held.job_id))
        return None

    def _line(self, letter: DeadLetter, pipeline: str, job_id: str | None) -> bytes:
        import npipeline._dead_letters.records as records

        try:
            return records.to_line(letter, pipeline, job_id)
        except CodecError as error:
            raise DeadLetterFileError(
                f"The dead letter of node {letter.decision_node_id!r} cannot be stored in "
                f"{self._name}: {error.describe('item')} Or use a dead-letter sink of your own."
            ) from letter.error


class DurableSink(CheckpointedSink, LetterStore):
    """The base of the file and SQL sinks, which store dead letters in the documented format."""

    async def _publish(self, lines: list[bytes], once_by_id: bool) -> None:
        await self._from_loop(self._write, lines, once_by_id)

    @abstractmethod
    def _write(self, lines: list[bytes], once_by_id: bool) -> None:
        """Store the lines durably. With `once_by_id`, leave out those whose ids are stored."""


def check_storable(sink: object, letter: DeadLetter) -> None:
    """Raise the `DeadLetterFileError` that `sink` would if it cannot encode `letter`.

    Nothing is written. Only the built-in file and SQL sinks are checked, and any other passes.
    """
    if isinstance(sink, DurableSink):
        sink._line(letter, "", None)


# These are the ids of the latest dead letters that any sink in memory has committed, oldest first.
# A resumed run often has a new sink object, which must not get again what the old one has.
_published: OrderedDict[str, None] = OrderedDict()
_MOST_REMEMBERED = 100_000


class InMemoryDeadLetterSink(CheckpointedSink):
    """Keeps up to `capacity` dead letters in `letters`, and fails the run rather than drop one.

    Under a checkpoint, a dead letter appears once, after a checkpoint has saved it, so its item
    must be a value that can be stored. If it was restored from a checkpoint, its `error` is a
    `RecordedError`.
    """

    _name = "a checkpoint"

    def __init__(self, capacity: int = 1000) -> None:
        require_count("capacity", capacity)
        self.capacity = capacity
        self.letters: list[DeadLetter] = []
        self._originals: dict[bytes, DeadLetter] = {}

    def handle(self, letter: DeadLetter, context: PipelineContext) -> None:
        """Keep one dead letter. Raises `DeadLetterSinkFullError` if there is no room for it."""
        held = self._held()
        coming = held.lines if held is not None else []
        if len(self.letters) + len(coming) >= self.capacity:
            raise DeadLetterSinkFullError(
                f"The dead-letter sink already holds {self.capacity} dead letters, and node "
                f"{letter.decision_node_id!r} has another. Raise capacity=, or use "
                "JsonLinesDeadLetterSink."
            )
        if held is None:
            self.letters.append(letter)
        else:
            self._line_to_write(letter, context)
            self._originals[held.lines[-1]] = letter

    async def _publish(self, lines: list[bytes], once_by_id: bool) -> None:
        from npipeline._dead_letters.records import id_in

        for line in lines:
            if (letter_id := id_in(line)) not in _published:
                original = self._originals.pop(line, None)
                self.letters.append(original or _letter_in(line))
                _published[letter_id] = None
                if len(_published) > _MOST_REMEMBERED:
                    _published.popitem(last=False)

    def __deepcopy__(self, memo: object) -> InMemoryDeadLetterSink:
        # A child that inherits it in a mapping must not fill a copy that nobody reads.
        return self


def _letter_in(line: bytes) -> DeadLetter:
    import json

    import npipeline._dead_letters.records as records
    from npipeline._storage.classes import KnownClasses

    record = records.from_json("A dead letter in the checkpoint", json.loads(line))
    return replace(record.letter, item=record.item(KnownClasses()))
