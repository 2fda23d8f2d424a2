"""Items that a policy set aside."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime
from typing import Any, Protocol

from npipeline._errors import DeadLetterSinkFullError, require_count


@dataclass(frozen=True, slots=True)
class DeadLetter:
    """An item that a policy set aside.

    Attributes:
        item: The item as it reached the deciding node.
        error: The last attempt's error.
        origin_node_id: The node that raised, which may be inside a composite.
        decision_node_id: The node whose policy decided. A replay starts there.
        retry_count: The attempts after the first.
        run_id: The run that made the letter.
        timestamp: When it was made, in UTC.
    """

    item: Any
    error: Exception
    origin_node_id: str
    decision_node_id: str
    retry_count: int
    run_id: str
    timestamp: datetime


class DeadLetterSink(Protocol):
    """Any object with `handle(letter, context)`. If it is a context manager, the run enters it."""

    def handle(self, letter: DeadLetter, context: Any, /) -> object:
        """Keep the letter; sync or async. `context` is the deciding node's `PipelineContext`.

        The item counts as settled once this returns. An error fails the run, past every policy.
        """


class InMemoryDeadLetterSink:
    """Keeps up to `capacity` letters in `letters`, and fails the run rather than drop one."""

    def __init__(self, capacity: int = 1000) -> None:
        require_count("capacity", capacity)
        self.capacity = capacity
        self.letters: list[DeadLetter] = []

    def handle(self, letter: DeadLetter, context: Any) -> None:
        """Add the letter to `letters`. Raises `DeadLetterSinkFullError` at `capacity`."""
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
