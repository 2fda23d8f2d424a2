"""Defines the plan, a list of compiled stages. `_wiring` turns a plan into the engine's nodes."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, TypeAlias

from npipeline import Definition
from npipeline.documents._limits import StateBudget
from npipeline.documents._registry import RegisteredPipeline
from npipeline.documents._values import Document, Expression, Variables

Substitute: TypeAlias = Callable[[list[Any], Any], list[Any]]
"""A function of this type returns the outputs of a child stage that has `onError: "skip"`.

It is given the child's outputs, and the input that was skipped or None.
"""


@dataclass(frozen=True)
class ItemStage:
    """Handles one document at a time. By `shape`, `function` returns a bool, a document or a list."""

    name: str
    path: str
    shape: Literal["filter", "map", "expand"]
    function: Expression
    internal: bool = False
    """This is true for a helper stage that the user did not write."""


class StageState:
    """Holds the state of a `StatefulStage` during one pass over a stream."""

    done = False
    """The stage sets this when it needs no more documents."""

    def add(self, document: Document) -> bool:
        """Take in a document, and return whether to pass it downstream now."""
        return False

    def finish(self) -> Iterable[Any]:
        """Return the outputs that follow the end of the input. This is not called after a stop."""
        return ()

    def snapshot(self) -> Any:
        """Return the state as data that a checkpoint can store, and that later calls do not change."""
        return None

    def restore(self, state: Any) -> None:
        """Load a snapshot, without changing it. This is called before the first `add`."""


@dataclass(frozen=True)
class StatefulStage:
    """A stage that keeps state across documents."""

    name: str
    path: str
    start: Callable[[Variables], StageState]
    blocks: bool = False
    """This is true if the stage emits nothing before its input ends."""
    layout: str = ""
    """This text describes the saved state. A checkpoint with a different text is refused."""
    internal: bool = False


@dataclass(frozen=True)
class ChildStage:
    """A child pipeline, with its own variables, input or handling of errors."""

    name: str
    path: str
    body: Plan
    registered: RegisteredPipeline | None = None
    variables: dict[str, Expression] = field(default_factory=dict)
    input: Expression | None = None
    """This returns the documents that the child reads in place of the stage's own input."""
    variables_read_fields: bool = False
    input_reads_fields: bool = False
    per_document: bool = False
    skips: bool = False
    substitute: Substitute | None = None
    """This is used if `skips` is true. If it is None, a skipped input gives no output."""


@dataclass(frozen=True)
class ParallelStage:
    """Sends every document to every branch, and combines the branches' outputs with a `Merger`."""

    name: str
    path: str
    branches: list[Plan]
    merger: Callable[[], Merger]
    layout: str
    """This text describes the saved state. A checkpoint with a different text is refused."""


class Merger(Protocol):
    """Combines the branches of a `ParallelStage`. It is like `StageState`, but `add` returns outputs."""

    def add(self, branch: int, document: Any) -> Iterable[Document]: ...

    def finish(self) -> Iterable[Document]: ...

    def snapshot(self) -> Any: ...

    def restore(self, state: Any) -> None: ...


@dataclass(frozen=True)
class PluginStage:
    """A plugin's stage that is a sub-pipeline written in Python."""

    name: str
    path: str
    definition: Definition


Plan: TypeAlias = list[ItemStage | StatefulStage | ChildStage | ParallelStage | PluginStage]


class Collector(StageState):
    """Collects all its input, and at the end emits what `conclude` returns for it."""

    def __init__(self, limit: int, conclude: Callable[[list[Document]], Iterable[Any]]) -> None:
        self._budget = StateBudget(limit)
        self._conclude = conclude
        self._documents: list[Document] = []

    def add(self, document: Document) -> bool:
        self._budget.take(document)
        self._documents.append(document)
        return False

    def finish(self) -> Iterable[Any]:
        return self._conclude(self._documents)

    def snapshot(self) -> Any:
        return list(self._documents)

    def restore(self, state: Any) -> None:
        for document in state:
            self.add(document)


class Appender(StageState):
    """Emits other documents when its input ends. With `keep_input`, it passes the input on first."""

    def __init__(self, documents: Callable[[], Iterable[Document]], *, keep_input: bool) -> None:
        self._documents = documents
        self._keep_input = keep_input

    def add(self, document: Document) -> bool:
        return self._keep_input

    def finish(self) -> Iterable[Any]:
        return self._documents()
