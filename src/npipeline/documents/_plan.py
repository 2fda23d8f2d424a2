"""What stages compile to. `_wiring` turns a plan into the nodes of the engine."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, TypeAlias

from npipeline import Definition
from npipeline.documents._errors import Refusal
from npipeline.documents._registry import Entry
from npipeline.documents._values import Document, Expression, Variables

Outcome: TypeAlias = Callable[[list[Any], Any], list[Any]]
"""What one attempt puts out, given the child's outputs and the input that failed, or None."""


@dataclass(frozen=True)
class Each:
    """A stage of one document at a time. `function` gives a verdict, a document, or a list."""

    name: str
    path: str
    shape: Literal["filter", "map", "expand"]
    function: Expression


class Reader:
    """The state of a `Whole` stage in one pass over a stream."""

    done = False
    """Set when it wants no more documents."""

    def add(self, document: Document) -> bool:
        """Returns whether the document goes on at once."""
        return False

    def finish(self) -> Iterable[Any]:
        return ()


@dataclass(frozen=True)
class Whole:
    """A stage that keeps state across documents."""

    name: str
    path: str
    start: Callable[[Variables], Reader]
    blocks: bool = False


@dataclass(frozen=True)
class Step:
    """A child pipeline, with its own variables, input or handling of errors."""

    name: str
    path: str
    body: Plan
    registered: Entry | None = None
    variables: dict[str, Expression] = field(default_factory=dict)
    input: Expression | None = None
    """Gives a list of documents."""
    variables_read_fields: bool = False
    input_reads_fields: bool = False
    per_document: bool = False
    skips: bool = False
    outcome: Outcome | None = None
    """Of a step that skips, if a skip is to leave a trace in its output."""


@dataclass(frozen=True)
class Parallel:
    """Every branch gets every document. The merger reads `(branch number, document)`."""

    name: str
    path: str
    branches: list[Plan]
    merger: Callable[[], Merger]


class Merger(Protocol):
    def add(self, branch: int, document: Any) -> Iterable[Document]: ...

    def finish(self) -> Iterable[Document]: ...


@dataclass(frozen=True)
class Foreign:
    """A plugin's stage that is a sub-pipeline written in Python."""

    name: str
    path: str
    definition: Definition


Plan: TypeAlias = list[Each | Whole | Step | Parallel | Foreign]


class Room:
    """How many more documents and values a blocking stage may hold."""

    def __init__(self, limit: int) -> None:
        self._limit = self._left = limit

    def take(self, count: int = 1) -> None:
        self._left -= count
        if self._left < 0:
            raise Refusal(
                f"it would hold more than {self._limit:,} documents and values. Narrow its input "
                "with $match or $limit, or raise max_state_items=."
            )


class Collector(Reader):
    """Holds all its input, and then puts out what `conclude` makes of it."""

    def __init__(self, limit: int, conclude: Callable[[list[Document]], Iterable[Any]]) -> None:
        self._room = Room(limit)
        self._conclude = conclude
        self._documents: list[Document] = []

    def add(self, document: Document) -> bool:
        self._room.take()
        self._documents.append(document)
        return False

    def finish(self) -> Iterable[Any]:
        return self._conclude(self._documents)


class Appender(Reader):
    """Puts out other documents when its input has ended, after that input or instead of it."""

    def __init__(self, documents: Callable[[], Iterable[Document]], *, keep_input: bool) -> None:
        self._documents = documents
        self._keep_input = keep_input

    def add(self, document: Document) -> bool:
        return self._keep_input

    def finish(self) -> Iterable[Any]:
        return self._documents()
