"""The classes that users' nodes and definitions may derive from."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeAlias, TypeVar

from npipeline._context.context import PipelineContext
from npipeline._errors import ConfigurationError

if TYPE_CHECKING:
    from npipeline._graph.builder import PipelineBuilder

In_contra = TypeVar("In_contra", contravariant=True)
Out_co = TypeVar("Out_co", covariant=True)
T = TypeVar("T")

OnRestart = Literal["replay", "resume"]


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
    """Yield this from a source to say: opened with `position=value`, I give what follows.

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
        """Add the nodes and connect them. Runs once per run."""


Definition: TypeAlias = (
    PipelineDefinition
    | type[PipelineDefinition]
    | Callable[["PipelineBuilder", PipelineContext], object]
)


class SourceNode(ABC, Generic[Out_co]):
    """Set `on_restart` if every instance replays, or resumes, when it is opened again."""

    on_restart: OnRestart | None = None

    @abstractmethod
    def open_stream(
        self, context: PipelineContext
    ) -> Stream[Out_co] | Awaitable[Stream[Out_co]]: ...


class TransformNode(ABC, Generic[In_contra, Out_co]):
    @abstractmethod
    def transform(
        self, item: In_contra, context: PipelineContext
    ) -> Out_co | Awaitable[Out_co]: ...


class StreamTransformNode(ABC, Generic[In_contra, Out_co]):
    @abstractmethod
    def transform_stream(
        self, items: AsyncIterator[In_contra], context: PipelineContext
    ) -> AsyncIterable[Out_co | FailedItem]: ...


class SinkNode(ABC, Generic[In_contra]):
    @abstractmethod
    async def consume(self, items: AsyncIterator[In_contra], context: PipelineContext) -> None: ...


class StatefulNode:
    """Marks a node that the run registers with the context's `stateful_registry`."""
