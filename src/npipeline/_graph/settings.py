"""The settings of the built-in operators, and what an aggregate emits."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from typing import Any, Generic, Literal, NamedTuple, Self, TypeAlias, TypeVar

from npipeline._clock import Duration, to_seconds
from npipeline._errors import ConfigurationError, require_count

K = TypeVar("K")
V = TypeVar("V")
OnRestart = Literal["replay", "resume"]
JoinKind = Literal["inner", "left", "right", "outer"]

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
    """Whether `size` and `step` are a session's gap."""

    @classmethod
    def tumbling(cls, size: Duration, *, allowed_lateness: Duration = 0) -> Window:
        """Windows of `size`, one after another, so an item counts in exactly one."""
        return cls.sliding(size, size, allowed_lateness=allowed_lateness)

    @classmethod
    def sliding(cls, size: Duration, step: Duration, *, allowed_lateness: Duration = 0) -> Window:
        """A window of `size` starts every `step`, so an item counts in several."""
        return cls(
            to_seconds(size, "size", positive=True),
            to_seconds(step, "step", positive=True),
            to_seconds(allowed_lateness, "allowed_lateness"),
        )

    @classmethod
    def session(cls, gap: Duration, allowed_lateness: Duration = 0) -> Window:
        """For each key, a window over items less than `gap` apart. It covers `[first, last + gap)`.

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


Callback: TypeAlias = tuple[str, Any, int]
"""An option's name, the user's function, and how many arguments that is given."""


class OperatorSettings:
    """What a builder method was given for an operator. Validation asks it what is wrong."""

    __slots__ = ()

    @classmethod
    def keywords(cls) -> set[str]:
        """The names under which the builder method takes these settings."""
        names = set(inspect.get_annotations(cls))
        if "time_options" in names:
            names = names - {"time_options"} | {each.name for each in fields(TimeSettings)}
        return names

    def callbacks(self) -> Iterator[Callback]:
        """Each function that must be callable."""
        yield from ()

    def problems(self) -> Iterator[str]:
        """Each option that cannot go with the others, and the fix."""
        yield from ()


@dataclass(frozen=True, slots=True)
class BatchSettings(OperatorSettings):
    size: int
    max_wait: float | None


@dataclass(frozen=True, slots=True)
class TimeSettings:
    """How a join or aggregate keeps event time. Durations are in seconds."""

    watermark_by: Callable[..., Any] | None
    idle_timeout: float | None
    max_ahead: float | None

    @classmethod
    def of(
        cls, watermark_by: Any, idle_timeout: Duration | None, max_ahead: Duration | None
    ) -> TimeSettings:
        return cls(
            watermark_by,
            finite_seconds(idle_timeout, "idle_timeout", positive=True),
            finite_seconds(max_ahead, "max_ahead"),
        )

    def given(self) -> list[str]:
        return [each.name for each in fields(self) if getattr(self, each.name) is not None]


def finite_seconds(duration: Duration | None, name: str, *, positive: bool = False) -> float | None:
    seconds = None if duration is None else to_seconds(duration, name, positive=positive)
    if seconds == math.inf:
        raise ConfigurationError(f"{name} must be finite. For no limit, leave it out.")
    return seconds


@dataclass(frozen=True, slots=True)
class JoinSettings(OperatorSettings):
    left_key: Callable[..., Any]
    right_key: Callable[..., Any]
    how: JoinKind
    within: float | None
    left_timestamp: Callable[..., Any] | None
    right_timestamp: Callable[..., Any] | None
    allowed_lateness: float | None
    time_options: TimeSettings

    @property
    def time(self) -> TimeSettings | None:
        """None if it keeps no time."""
        return None if self.within is None else self.time_options

    def callbacks(self) -> Iterator[Callback]:
        yield from (("left_key", self.left_key, 1), ("right_key", self.right_key, 1))
        yield from _optional(
            ("left_timestamp", self.left_timestamp, 1),
            ("right_timestamp", self.right_timestamp, 1),
            ("watermark_by", self.time_options.watermark_by, 1),
        )

    def problems(self) -> Iterator[str]:
        timestamps = ("left_timestamp", "right_timestamp")
        given = [name for name in timestamps if getattr(self, name) is not None]
        if self.within is not None:
            for name in (name for name in timestamps if name not in given):
                yield f"within= compares the times of both sides. Give {name}= too."
            return
        for name in given + ["allowed_lateness"] * bool(self.allowed_lateness):
            yield f"{name}= is for a join in time. Give within=, or remove it."
        for name in self.time_options.given():
            yield f"{name}= is for a join in time. Give within= and both timestamps, or remove it."


@dataclass(frozen=True, slots=True)
class AggregateSettings(OperatorSettings):
    key: Callable[..., Any] | None
    initial: Any
    accumulate: Callable[..., Any]
    merge: Callable[..., Any] | None
    window: Window | None
    timestamp: Callable[..., Any] | None
    time_options: TimeSettings
    partial_windows: bool

    @property
    def time(self) -> TimeSettings | None:
        """None if it keeps no time."""
        return None if self.window is None else self.time_options

    def callbacks(self) -> Iterator[Callback]:
        yield from _optional(("key", self.key, 1), ("timestamp", self.timestamp, 1))
        yield "accumulate", self.accumulate, 2
        yield from _optional(
            ("merge", self.merge, 2), ("watermark_by", self.time_options.watermark_by, 1)
        )

    def problems(self) -> Iterator[str]:
        if (self.window is None) != (self.timestamp is None):
            yield "window= and timestamp= go together. Give both, or neither for the whole stream."
        is_session = self.window is not None and self.window.is_session
        if is_session and self.merge is None:
            yield (
                "an item can bridge two sessions, whose values must then become one. Give "
                "merge=f(earlier, later), such as operator.add for counts, sums and lists."
            )
        elif self.merge is not None and not is_session:
            yield "merge= joins two sessions. Give window=Window.session(gap), or remove it."
        if self.window is None:
            for name in self.time_options.given() + ["partial_windows"] * self.partial_windows:
                yield f"{name}= is for windows. Give window= and timestamp=, or remove it."
        elif self.time_options.watermark_by is not None and self.key is None:
            yield (
                "watermark_by= must be the same for all items of a key, and without key= they all "
                "have one key. Give key=, such as the same function."
            )


def _optional(*callbacks: Callback) -> Iterator[Callback]:
    return (callback for callback in callbacks if callback[1] is not None)
