"""What stages compile to. `_wiring` turns a plan into the nodes of the engine."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, TypeAlias

from npipeline import Definition
from npipeline.documents._limits import Room
from npipeline.documents._registry import Entry
from npipeline.documents._values import Document, Expression, Variables

Substitute: TypeAlias = Callable[[list[Any], Any], list[Any]]
"""Gives what a skipping step puts out, from its child's outputs and the skipped input or None."""


@dataclass(frozen=True)
class Each:
    """A stage of one document at a time. `function` gives a verdict, a document, or a list."""

    name: str
    path: str
    shape: Literal["filter", "map", "expand"]
    function: Expression
    internal: bool = False
    """Whether it is a helper, which stands for nothing that the user wrote."""


class Reader:
    """The state of a `Whole` stage in one pass over a stream."""

    done = False
    """Set when it wants no more documents."""

    def add(self, document: Document) -> bool:
        """Returns whether the document goes on at once."""
        return False

    def finish(self) -> Iterable[Any]:
        """What goes on once the input has really ended. It is not called after a stop."""
        return ()

    def snapshot(self) -> Any:
        """Its state, as data that a checkpoint can store and later calls do not change."""
        return None

    def restore(self, state: Any) -> None:
        """Takes on a `snapshot`, before the first `add`, and leaves `state` unchanged."""


@dataclass(frozen=True)
class Whole:
    """A stage that keeps state across documents."""

    name: str
    path: str
    start: Callable[[Variables], Reader]
    blocks: bool = False
    """Whether it puts nothing out before its input ends."""
    layout: str = ""
    """What the reader's snapshot means. A checkpoint of another layout is refused."""
    internal: bool = False


@dataclass(frozen=True)
class Step:
    """A child pipeline, with its own variables, input or handling of errors."""

    name: str
    path: str
    body: Plan
    registered: Entry | None = None
    variables: dict[str, Expression] = field(default_factory=dict)
    input: Expression | None = None
    """Gives the list of documents that the child reads, in place of the step's own input."""
    variables_read_fields: bool = False
    input_reads_fields: bool = False
    per_document: bool = False
    skips: bool = False
    substitute: Substitute | None = None
    """For a step that skips. None if a skip puts nothing out."""


@dataclass(frozen=True)
class Parallel:
    """Every branch gets every document. The merger reads `(branch number, document)`."""

    name: str
    path: str
    branches: list[Plan]
    merger: Callable[[], Merger]
    layout: str
    """As for `Whole`."""


class Merger(Protocol):
    """The state of a `Parallel` stage in one pass. As a `Reader`, but `add` gives what goes on."""

    def add(self, branch: int, document: Any) -> Iterable[Document]: ...

    def finish(self) -> Iterable[Document]: ...

    def snapshot(self) -> Any: ...

    def restore(self, state: Any) -> None: ...


@dataclass(frozen=True)
class Foreign:
    """A plugin's stage that is a sub-pipeline written in Python."""

    name: str
    path: str
    definition: Definition


Plan: TypeAlias = list[Each | Whole | Step | Parallel | Foreign]


class Collector(Reader):
    """Holds all its input, and then puts out what `conclude` makes of it."""

    def __init__(self, limit: int, conclude: Callable[[list[Document]], Iterable[Any]]) -> None:
        self._room = Room(limit)
        self._conclude = conclude
        self._documents: list[Document] = []

    def add(self, document: Document) -> bool:
        self._room.take(document)
        self._documents.append(document)
        return False

    def finish(self) -> Iterable[Any]:
        return self._conclude(self._documents)

    def snapshot(self) -> Any:
        return list(self._documents)

    def restore(self, state: Any) -> None:
        for document in state:
            self.add(document)


class Appender(Reader):
    """Puts out other documents when its input has ended, after that input or instead of it."""

    def __init__(self, documents: Callable[[], Iterable[Document]], *, keep_input: bool) -> None:
        self._documents = documents
        self._keep_input = keep_input

    def add(self, document: Document) -> bool:
        return self._keep_input

    def finish(self) -> Iterable[Any]:
        return self._documents()
