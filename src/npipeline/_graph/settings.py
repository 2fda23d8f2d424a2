"""The settings of the built-in operators, and what an aggregate emits."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, Literal, NamedTuple, TypeVar

from npipeline._clock import Duration, to_seconds
from npipeline._errors import ConfigurationError

K = TypeVar("K")
V = TypeVar("V")
JoinKind = Literal["inner", "left", "right", "outer"]

MAX_WINDOWS_PER_ITEM = 10_000


@dataclass(frozen=True, slots=True)
class Window:
    """Event-time windows `[start, end)`, aligned to the Unix epoch.

    A window is emitted once an item at or past `end + allowed_lateness` has arrived.
    """

    size: float
    step: float
    allowed_lateness: float = 0.0

    @classmethod
    def tumbling(cls, size: Duration, *, allowed_lateness: Duration = 0) -> Window:
        return cls.sliding(size, size, allowed_lateness=allowed_lateness)

    @classmethod
    def sliding(cls, size: Duration, step: Duration, *, allowed_lateness: Duration = 0) -> Window:
        """A window of `size` starts every `step`, so an item counts in several."""
        return cls(
            to_seconds(size, "size", positive=True),
            to_seconds(step, "step", positive=True),
            to_seconds(allowed_lateness, "allowed_lateness"),
        )

    def __post_init__(self) -> None:
        if self.step < 1e-6:
            raise ConfigurationError("A window's size and step must be a microsecond or more.")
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


class WindowResult(NamedTuple, Generic[K, V]):
    """One key's value in one window. The bounds are datetimes or seconds, as the timestamps are."""

    key: K
    value: V
    start: Any
    end: Any


@dataclass(frozen=True, slots=True)
class BatchSettings:
    size: int
    max_wait: float | None


@dataclass(frozen=True, slots=True)
class JoinSettings:
    left_key: Callable[..., Any]
    right_key: Callable[..., Any]
    how: JoinKind


@dataclass(frozen=True, slots=True)
class AggregateSettings:
    key: Callable[..., Any] | None
    initial: Any
    accumulate: Callable[..., Any]
    window: Window | None
    timestamp: Callable[..., Any] | None
