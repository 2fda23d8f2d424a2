"""Items that a policy set aside."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime
from typing import Any, Protocol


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
