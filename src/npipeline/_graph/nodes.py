"""Defines the classes that users' nodes and definitions may derive from."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeAlias, TypeVar

from npipeline._context.context import PipelineContext
from npipeline._errors import ConfigurationError
from npipeline._graph.settings import OnRestart

if TYPE_CHECKING:
    from npipeline._graph.builder import PipelineBuilder

In_contra = TypeVar("In_contra", contravariant=True)
Out_co = TypeVar("Out_co", covariant=True)
T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class FailedItem:
    """Yield this from a source or stream transform to report one bad item and carry on.

    The node's policy decides, as for an error in an item node. Without one, the run fails.
    """

    item: Any
    error: Exception

    def __init_subclass__(cls) -> None:
        raise TypeError("FailedItem cannot be subclassed: put the details in its item or error.")


@dataclass(frozen=True, slots=True)
class Position:
    """Yield this from a source that, if opened with `position=value`, would give the items after it.

    The source must take a keyword-only `position`, which is None the first time. Its items are held
    until its next `Position` or its end, and an error or a stop discards those held. A restart and
    a resume open it with the last value, and so does the next job of the same checkpoint.
    """

    value: Any

    def __post_init__(self) -> None:
        if self.value is None:
            raise ConfigurationError(
                "Position(None) would mean the start, and the source would give every item again. "
                "After the last page, yield a position that means the end, or none."
            )

    def __init_subclass__(cls) -> None:
        raise TypeError("Position cannot be subclassed: put the details in its value.")


Stream: TypeAlias = Iterable[T | FailedItem | Position] | AsyncIterable[T | FailedItem | Position]


class PipelineDefinition(ABC):
    """A pipeline or sub-pipeline. It is named after its class, unless it sets `pipeline_name`."""

    pipeline_name: str | None = None

    @abstractmethod
    def define(self, builder: PipelineBuilder, context: PipelineContext) -> None:
        """Add the nodes and connect them. It must be sync, and should do no I/O.

        It runs once for each run, before any node opens, also for a composite that runs per item.
        An error in it becomes the `__cause__` of a `PipelineValidationError`.
        """


Definition: TypeAlias = (
    PipelineDefinition
    | type[PipelineDefinition]
    | Callable[["PipelineBuilder", PipelineContext], object]
)
"""A runner or composite takes a `PipelineDefinition`, its class, or `f(builder, context)`."""


class SourceNode(ABC, Generic[Out_co]):
    """A source as a class. Make it a context manager to hold a connection for the whole run.

    The attributes `on_restart` and `blocking` are defaults for those options of `add_source`. Set
    `on_restart` if every instance replays, or resumes, when it is opened again. With `snapshot()`
    and `restore(state)`, a checkpoint saves where it is.
    """

    on_restart: OnRestart | None = None

    @abstractmethod
    def open_stream(self, context: PipelineContext) -> Stream[Out_co] | Awaitable[Stream[Out_co]]:
        """Return the items, usually as a generator. The engine calls this again after each restart.

        An error here or in the stream goes to the policy, which can restart the source. A generator
        is closed when its items are no longer wanted.
        """


class TransformNode(ABC, Generic[In_contra, Out_co]):
    """A transform, filter or flat map as a class. One instance serves all the items of a run.

    Make it a context manager to hold a connection. The attributes `blocking` and `idempotent` are
    defaults for those options. With `snapshot()` and `restore(state)`, a checkpoint saves its state,
    between calls.
    """

    @abstractmethod
    def transform(self, item: In_contra, context: PipelineContext) -> Out_co | Awaitable[Out_co]:
        """Return the output for one item. This may be async. An error goes to the node's policy.

        Items come in order, one at a time. With `concurrency`, calls overlap, in threads if sync.
        """


class StreamTransformNode(ABC, Generic[In_contra, Out_co]):
    """A stream transform as a class.

    The attributes `idempotent` and `stateless` are defaults for those options. Under a checkpoint
    it is `stateless`, or has `snapshot()`, which is called while it waits for an item, and
    `restore(state)`, which is called before it opens.
    """

    @abstractmethod
    def transform_stream(
        self, items: AsyncIterator[In_contra], context: PipelineContext
    ) -> AsyncIterable[Out_co | FailedItem]:
        """Read `items` and yield any outputs, as an async generator.

        It is called once, and again on the same input after a restart. A failure elsewhere cancels
        it, so `items` never ends because of an error.
        """


class SinkNode(ABC, Generic[In_contra]):
    """A sink that reads the whole stream. It cannot retry or restart: an error in it fails the run.

    Its items count as saved once `consume` has returned or, if it is a context manager, once it has
    exited. `idempotent`, `stateless`, `snapshot()` and `restore(state)` are as for a
    `StreamTransformNode`.
    """

    @abstractmethod
    async def consume(self, items: AsyncIterator[In_contra], context: PipelineContext) -> None:
        """Save `items`, which come in order. It runs on the event loop, so it must not block.

        A failure elsewhere cancels it, so `items` never ends because of an error.
        """


class StatefulNode:
    """Marks a node that the run passes to the context's `stateful_registry` before any node opens.

    It has no part in checkpoints, which save a node that has `snapshot()` and `restore(state)`.
    """
