"""Items that a policy set aside."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Any, Protocol

from npipeline._errors import DeadLetterSinkFullError, require_count

if TYPE_CHECKING:
    from npipeline._context.context import PipelineContext


@dataclass(frozen=True, slots=True)
class DeadLetter:
    """`item` as it reached `decision_node_id`, whose policy acted on an error from `origin_node_id`."""

    item: Any
    error: Exception
    origin_node_id: str
    decision_node_id: str
    retry_count: int
    run_id: str
    timestamp: datetime


class DeadLetterSink(Protocol):
    """Any object with `handle(letter, context)`, sync or async. If it raises, the run fails."""

    def handle(self, letter: DeadLetter, context: PipelineContext, /) -> object: ...


class InMemoryDeadLetterSink:
    """Keeps up to `capacity` letters in `letters`, and fails the run rather than drop one."""

    def __init__(self, capacity: int = 1000) -> None:
        require_count("capacity", capacity)
        self.capacity = capacity
        self.letters: list[DeadLetter] = []

    def handle(self, letter: DeadLetter, context: PipelineContext) -> None:
        if len(self.letters) >= self.capacity:
            raise DeadLetterSinkFullError(
                f"The dead-letter sink already holds {self.capacity} letters, and node "
                f"{letter.decision_node_id!r} has another. Raise capacity=, or use "
                "JsonLinesDeadLetterSink."
            )
        self.letters.append(letter)

    def __deepcopy__(self, memo: object) -> InMemoryDeadLetterSink:
        # A child that inherits it in a mapping must not fill a copy that nobody reads.
        return self
