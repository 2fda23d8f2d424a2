"""Defines windows, the results of an aggregate, and the error budget.

Checkpoints and dead letters name `Window`, `GroupResult` and `WindowResult` by this module, so
these classes must stay here.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Generic, Literal, NamedTuple, Self, TypeVar

from npipeline._clock import Duration, to_seconds
from npipeline._errors import ConfigurationError, require_count

K = TypeVar("K")
V = TypeVar("V")
OnRestart = Literal["replay", "resume"]

MAX_WINDOWS_PER_ITEM = 10_000


@dataclass(frozen=True, slots=True)
class Window:
    """Event-time windows `[start, end)`. Tumbling and sliding ones are aligned to the Unix epoch.

    A window is emitted once the watermark is at or past `end + allowed_lateness`. With one source
    in order, the watermark is the latest timestamp that has arrived.
    """

    size: float
    step: float
    allowed_lateness: float = 0.0
    is_session: bool = False
    """Whether these are session windows. If so, `size` and `step` both hold the gap."""

    @classmethod
    def tumbling(cls, size: Duration, *, allowed_lateness: Duration = 0) -> Window:
        """Return windows of `size` that follow one another, so that an item counts in exactly one."""
        return cls.sliding(size, size, allowed_lateness=allowed_lateness)

    @classmethod
    def sliding(cls, size: Duration, step: Duration, *, allowed_lateness: Duration = 0) -> Window:
        """Return windows of `size` that start every `step`, so that an item counts in several."""
        return cls(
            to_seconds(size, "size", positive=True),
            to_seconds(step, "step", positive=True),
            to_seconds(allowed_lateness, "allowed_lateness"),
        )

    @classmethod
    def session(cls, gap: Duration, allowed_lateness: Duration = 0) -> Window:
        """Return windows over a key's items that are less than `gap` apart: `[first, last + gap)`.

        An item that bridges two open sessions joins them, with the aggregate's `merge`.
        """
        seconds = to_seconds(gap, "gap", positive=True)
        return cls(seconds, seconds, to_seconds(allowed_lateness, "allowed_lateness"), True)

    def __post_init__(self) -> None:
        if math.inf in (self.size, self.allowed_lateness):
            raise ConfigurationError(
                "A window must be finite. To fold the whole stream, leave out window=."
            )
        if self.step < 1e-6:
            raise ConfigurationError("A window's size, step or gap must be a microsecond or more.")
        if self.step > self.size:
            raise ConfigurationError(
                "A window's step is over its size, so items would fall in gaps."
            )
        if self.size / self.step > MAX_WINDOWS_PER_ITEM:
            raise ConfigurationError(
                f"Each item would count in over {MAX_WINDOWS_PER_ITEM:,} windows. Use a longer step."
            )


class GroupResult(NamedTuple, Generic[K, V]):
    """One key's value over the whole stream."""

    key: K
    value: V


class _WindowFields(NamedTuple, Generic[K, V]):
    key: K
    value: V
    start: Any
    end: Any


class WindowResult(_WindowFields[K, V]):
    """One key's value in one window. The bounds are datetimes or seconds, as the timestamps are.

    `partial` says that a stop cut the input short while the window was open. Only an aggregate with
    `partial_windows=True` emits such a result. It is not one of the tuple's four fields.
    """

    partial = False

    def __new__(cls, key: K, value: V, start: Any, end: Any, partial: bool = False) -> Self:
        result = tuple.__new__(cls, (key, value, start, end))
        if partial:
            result.partial = True
        return result

    def _replace(self, **changes: Any) -> Self:
        return type(self)(**{**self._asdict(), "partial": self.partial, **changes})

    def __repr__(self) -> str:
        fields = super().__repr__()
        return f"{fields[:-1]}, partial=True)" if self.partial else fields


@dataclass(frozen=True, slots=True)
class ErrorBudget:
    """The arguments of `set_error_budget()`."""

    count: int | None
    rate: float | None
    min_items: int

    def __post_init__(self) -> None:
        if self.count is None and self.rate is None:
            raise ConfigurationError("it sets no limit. Give count=, rate= or both.")
        if self.count is not None:
            require_count("count", self.count, minimum=0)
        is_number = isinstance(self.rate, int | float) and not isinstance(self.rate, bool)
        if self.rate is not None and not (is_number and 0 <= self.rate <= 1):
            raise ConfigurationError(
                f"rate must be a share from 0 to 1, such as 0.05 for 5%, not {self.rate!r}."
            )
        require_count("min_items", self.min_items)
