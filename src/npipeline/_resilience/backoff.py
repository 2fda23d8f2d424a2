"""Decides how long to wait before the next attempt, by a schedule or a `Retry-After` header."""

from __future__ import annotations

import email.utils
import inspect
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from random import Random
from typing import Any, Literal, TypeAlias, get_args

from npipeline._clock import Duration, to_seconds
from npipeline._errors import ConfigurationError, require_choice

Jitter = Literal["none", "full", "equal", "decorrelated"]


@dataclass(frozen=True, slots=True)
class Backoff:
    """A schedule of delays, for a rule's `backoff=`. Make one with a method below.

    It keeps no state, so rules can share one. For a scheduled delay `d`, `jitter="full"` waits
    between 0 and `d`, `"equal"` between `d / 2` and `d`, and `"decorrelated"` between the first
    delay and three times the last wait. A negative or unknown value is a `ConfigurationError`.
    """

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
        """Wait the same time before each attempt. Decorrelated jitter may triple it."""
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
        """Wait for `delay`, and then `increment` longer each time. That defaults to `delay`."""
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
        """Wait for `delay`, and then `factor` times as long each time."""
        seconds = to_seconds(delay, "delay")
        return cls(seconds, factor=factor, max_delay=_ceiling(max_delay), jitter=jitter)

    @staticmethod
    def retry_after(otherwise: BackoffLike | None = None, max_delay: Duration = 3600) -> RetryAfter:
        """Wait as the `Retry-After` header of the error's response says, in seconds or as a date.

        It reads the errors of httpx, requests and aiohttp, also one that yours was raised from. A
        wait that a response asked for holds back the node's other calls too, and those of nodes
        that share its `RateLimit`.

        Args:
            otherwise: The backoff for an error whose header is missing or cannot be read.
                The default is the same as for a rule with no `backoff=`.
            max_delay: The longest wait that a response can ask for.
        """
        return RetryAfter(as_schedule(otherwise, "otherwise"), to_seconds(max_delay, "max_delay"))

    def delay(self, earlier_waits: int, last_delay: float, random: Random) -> float:
        """Return the seconds to wait, given the number of earlier waits and the last of them."""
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
class RetryAfter:
    """The backoff that `Backoff.retry_after` makes."""

    otherwise: Schedule
    max_delay: float


# The argument is a `Failure`. It is typed loosely so that `failure.error.retry_after` passes mypy.
Schedule: TypeAlias = Backoff | RetryAfter | Callable[[Any], Duration]
BackoffLike: TypeAlias = Schedule | Duration


def as_schedule(backoff: BackoffLike | None, option: str) -> Schedule:
    """Return the schedule for what a user gave as `option`, which may be None or a duration."""
    if backoff is None:
        return DEFAULT_BACKOFF
    if inspect.iscoroutinefunction(backoff):
        raise ConfigurationError(f"{option}= returns the seconds to wait. Make it a sync function.")
    if backoff in (Backoff.retry_after, Backoff.fixed, Backoff.linear, Backoff.exponential):
        raise ConfigurationError(
            f"{option}= got a method of Backoff. Call it, and pass the result."
        )
    if isinstance(backoff, Backoff | RetryAfter) or callable(backoff):
        return backoff
    return Backoff.fixed(to_seconds(backoff, option))


def _ceiling(max_delay: Duration | None) -> float:
    return math.inf if max_delay is None else to_seconds(max_delay, "max_delay")


DEFAULT_BACKOFF = Backoff.exponential(1, max_delay=60, jitter="full")


_SECONDS = re.compile(r"[0-9]+(?:\.[0-9]+)?")
_MOST_CAUSES = 10


def requested_wait(error: BaseException, now: datetime) -> float | None:
    """Return the seconds that the `Retry-After` header of `error`, or of its cause, asks for.

    The result is None if there is no such header, or it is neither seconds nor a date. A date in
    the past gives 0. No HTTP client is imported.
    """
    cause: BaseException | None = error
    for _ in range(_MOST_CAUSES):
        if cause is None:
            break
        if (header := _header(cause)) is not None:
            return _parse(header, now)
        cause = cause.__cause__
    return None


def _header(error: BaseException) -> str | None:
    # httpx and requests keep the headers on `response`; aiohttp and urllib keep them on the error.
    for holder in (getattr(error, "response", None), error):
        headers = getattr(holder, "headers", None)
        for name, value in headers.items() if headers and hasattr(headers, "items") else ():
            if str(name).lower() == "retry-after":
                return str(value).strip()
    return None


def _parse(header: str, now: datetime) -> float | None:
    if _SECONDS.fullmatch(header):
        return float(header)
    try:
        date = email.utils.parsedate_to_datetime(header)
    except (ValueError, OverflowError):
        return None
    # HTTP's dates are in GMT, also in the old form that does not say so.
    return max(0.0, (date.replace(tzinfo=date.tzinfo or UTC) - now).total_seconds())
