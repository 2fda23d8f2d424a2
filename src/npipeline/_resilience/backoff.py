"""How long to wait before the next attempt."""

from __future__ import annotations

import math
from dataclasses import dataclass
from random import Random
from typing import Literal, get_args

from npipeline._clock import Duration, to_seconds
from npipeline._errors import ConfigurationError, require_choice

Jitter = Literal["none", "full", "equal", "decorrelated"]


@dataclass(frozen=True, slots=True)
class Backoff:
    """A schedule of delays. Make one with `fixed`, `linear` or `exponential`."""

    initial: float
    increment: float = 0.0
    factor: float = 1.0
    max_delay: float = math.inf
    jitter: Jitter = "none"

    def __post_init__(self) -> None:
        require_choice("jitter", self.jitter, get_args(Jitter))
        if not (isinstance(self.factor, int | float) and self.factor >= 1):
            raise ConfigurationError(f"factor must be 1 or more, not {self.factor!r}.")

    @classmethod
    def fixed(cls, delay: Duration, *, jitter: Jitter = "none") -> Backoff:
        """The same delay each time. Decorrelated jitter stretches it to at most three times."""
        seconds = to_seconds(delay, "delay")
        return cls(seconds, max_delay=3 * seconds, jitter=jitter)

    @classmethod
    def linear(
        cls,
        delay: Duration,
        increment: Duration | None = None,
        *,
        max_delay: Duration | None = None,
        jitter: Jitter = "none",
    ) -> Backoff:
        """`delay`, then `increment` more each time. The increment defaults to `delay`."""
        seconds = to_seconds(delay, "delay")
        step = seconds if increment is None else to_seconds(increment, "increment")
        return cls(seconds, increment=step, max_delay=_ceiling(max_delay), jitter=jitter)

    @classmethod
    def exponential(
        cls,
        delay: Duration = 1,
        factor: float = 2,
        *,
        max_delay: Duration | None = None,
        jitter: Jitter = "none",
    ) -> Backoff:
        """`delay`, then `factor` times as long each time."""
        seconds = to_seconds(delay, "delay")
        return cls(seconds, factor=factor, max_delay=_ceiling(max_delay), jitter=jitter)

    def delay(self, earlier_waits: int, last_delay: float, random: Random) -> float:
        """The seconds to wait, after `earlier_waits` waits of which the last was `last_delay`."""
        if self.jitter == "decorrelated":
            longest = 3 * max(last_delay, self.initial)
            return min(self.max_delay, random.uniform(self.initial, longest))
        try:
            grown = (
                self.initial * math.pow(self.factor, earlier_waits) + self.increment * earlier_waits
            )
        except OverflowError:
            grown = math.inf if self.initial else 0.0
        seconds = min(self.max_delay, grown)
        if self.jitter == "full":
            return random.uniform(0, seconds)
        if self.jitter == "equal":
            return random.uniform(seconds / 2, seconds)
        return seconds


@dataclass(frozen=True, slots=True)
class RetryAfter(Backoff):
    """What `Backoff.retry_after` makes."""


def _ceiling(max_delay: Duration | None) -> float:
    return math.inf if max_delay is None else to_seconds(max_delay, "max_delay")


DEFAULT_BACKOFF = Backoff.exponential(1, max_delay=60, jitter="full")
