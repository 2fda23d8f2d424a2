"""Bounds the processor time that a loop or a regular expression spends on one document.

The outermost such operator starts the clock, and those inside it share what is left. The clock is
the thread's processor time, so neither a busy machine nor a test's frozen time moves it.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from npipeline.documents._errors import Unsupported

T = TypeVar("T")

# One pass over an array is no blow-up, however long the array, so each element adds this much.
_SECONDS_PER_ELEMENT = 5e-6


@dataclass(slots=True)
class TimeLeft:
    """The clock of the operator at `path`. `depth` counts the limited operators running inside it."""

    limit: float
    path: str
    deadline: float
    depth: int = 0

    def seconds(self) -> float:
        """What is left, above zero. Raises the refusal if nothing is."""
        left = self.deadline - time.thread_time()
        if left <= 0:
            raise self.refusal()
        return left

    def next_element(self) -> float:
        """`seconds`, for a loop that has come to a further element."""
        left = self.seconds()
        if not self.depth and left < self.limit:
            self.deadline += _SECONDS_PER_ELEMENT
        return left

    def refusal(self) -> Unsupported:
        return Unsupported(
            f"it takes too long on one document; the limit is {self.limit:g} s. Give it less to "
            "do, as by $unwind or a simpler pattern, or raise time_limit=.",
            self.path,
        )


_this_thread = threading.local()


def limited(function: Callable[..., T], seconds: float, path: str) -> Callable[..., T]:
    """`function`, during whose calls `time_left` and `timed` can be used."""

    def call(*arguments: Any) -> T:
        running: TimeLeft | None = getattr(_this_thread, "left", None)
        if running is None:
            _this_thread.left = TimeLeft(seconds, path, time.thread_time() + seconds)
        else:
            running.depth += 1
        try:
            return function(*arguments)
        finally:
            if running is None:
                _this_thread.left = None
            else:
                running.depth -= 1

    return call


def time_left() -> TimeLeft:
    """The clock of the `limited` call that is running."""
    left: TimeLeft = _this_thread.left
    return left


def timed(elements: Iterable[T]) -> Iterator[T]:
    """The elements of a loop, until the time is up."""
    next_element = time_left().next_element
    for element in elements:
        next_element()
        yield element
