"""What reading and replay need of a place that keeps letters: a file, a table or memory."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from npipeline._durable.threads import in_thread
from npipeline._report import Fate
from npipeline._resilience.dead_letters import DeadLetter

if TYPE_CHECKING:
    from npipeline._context.context import PipelineContext
    from npipeline._dead_letters.records import Record

T = TypeVar("T")


@dataclass(slots=True)
class Journal:
    """What earlier replays did, by the letter's id."""

    fates: dict[str, str] = field(default_factory=dict)
    begun: dict[str, list[str]] = field(default_factory=dict)
    """The nodes, not idempotent, that were called with the letter or what came of it."""


class JournalWriter(Protocol):
    """Each method returns once the entry is durable. One thread calls it at a time."""

    def begin(self, letter_id: str, node_id: str) -> None: ...

    def settle(self, letter_id: str, fate: Fate) -> None: ...


class LetterStore(ABC):
    """A dead-letter sink whose letters can be read back and replayed. None is ever removed."""

    _name: str
    """Names the store in messages, so it holds no password."""

    @abstractmethod
    def handle(self, letter: DeadLetter, context: PipelineContext) -> object: ...

    @abstractmethod
    def _records(self, *, warn: bool = True) -> Iterator[Record]:
        """The letters that it holds when reading starts, oldest first."""

    @abstractmethod
    def _journal(self) -> Journal: ...

    @abstractmethod
    def _replaying(self) -> AbstractContextManager[JournalWriter]:
        """Keeps other replays out, or raises `ReplayRefusedError` if one is running."""

    async def _from_loop(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call something that uses the store, without blocking the event loop."""
        return await in_thread(function, *arguments)
