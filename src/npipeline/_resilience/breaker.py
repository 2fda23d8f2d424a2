"""Defines the circuit breaker's options and state machine. The runtime does the waiting."""

from __future__ import annotations

import inspect
import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Literal

from npipeline._clock import Duration, to_seconds
from npipeline._errors import ConfigurationError, require_choice, require_count
from npipeline._resilience.decisions import Action, ResiliencePolicy
from npipeline._resilience.policy import RulePolicy, matched_errors


class CircuitState(StrEnum):
    """A breaker passes all calls while `CLOSED`, none while `OPEN`, and test calls while `HALF_OPEN`."""

    CLOSED = "closed"
    OPEN = "open"
    HALF_OPEN = "half_open"


@dataclass(frozen=True, slots=True)
class CircuitBreakerOptions:
    """Stops calling a node that keeps failing. Each node gets its own breaker in each run.

    It counts attempts, not items. A *probe* is a test call that is made after the pause. A value
    that cannot work raises `ConfigurationError`.

    Attributes:
        failure_threshold: This many failures in a row, or within `sampling_window`, open it.
            With `failure_rate`, the window must hold at least this many attempts.
        open_duration: The time from opening to the next probe.
        sampling_window: How far back failures count, whatever succeeded between them.
        failure_rate: It opens when this share of the attempts in the window has failed.
        half_open_max_calls: How many probes may run at once.
        half_open_successes: The successful probes that close it. A failed one opens it again.
        when_open: Items "wait", which uses up no retry, or with "reject" each gets a
            `CircuitOpenError`, which goes to the policy.
        max_open_duration: If it has not closed for this long, the run fails. None waits for ever.
        counts: Exception classes or a predicate; a group counts if every error in it does. By
            default, the errors that the policy retries, or all if it retries none.
    """

    failure_threshold: int = 5
    open_duration: Duration = 60
    sampling_window: Duration | None = None
    failure_rate: float | None = None
    half_open_max_calls: int = 1
    half_open_successes: int = 1
    when_open: Literal["wait", "reject"] = "wait"
    max_open_duration: Duration | None = 600
    counts: type[Exception] | Sequence[type[Exception]] | Callable[[Any], object] | None = None

    def __post_init__(self) -> None:
        for name in ("failure_threshold", "half_open_max_calls", "half_open_successes"):
            require_count(name, getattr(self, name))
        require_choice("when_open", self.when_open, ("wait", "reject"))
        to_seconds(self.open_duration, "open_duration")
        for name in ("sampling_window", "max_open_duration"):
            _optional_seconds(self, name)
        if self.failure_rate is not None:
            if self.sampling_window is None:
                raise ConfigurationError(
                    "failure_rate is a share of a window: set sampling_window."
                )
            if not (isinstance(self.failure_rate, int | float) and 0 < self.failure_rate <= 1):
                raise ConfigurationError(
                    f"failure_rate must be above 0 and at most 1, not {self.failure_rate!r}."
                )
        self.error_filter(None)

    def error_filter(self, policy: ResiliencePolicy | None) -> Callable[[Exception], object]:
        """Return a function that says whether an error counts, at a node with this policy."""
        counts = self.counts
        if counts is None:
            return _retried_by(policy)
        is_sync = not inspect.iscoroutinefunction(counts)
        if callable(counts) and is_sync and not isinstance(counts, type):
            return lambda error: bool(matched_errors(error, counts))
        classes = tuple(counts) if isinstance(counts, list | tuple | set) else (counts,)
        if not classes or not all(
            isinstance(c, type) and issubclass(c, Exception) for c in classes
        ):
            raise ConfigurationError(
                f"counts takes exception classes or a sync predicate, not {counts!r}."
            )
        return lambda error: bool(matched_errors(error, classes))


def _optional_seconds(options: CircuitBreakerOptions, name: str) -> float:
    duration = getattr(options, name)
    return math.inf if duration is None else to_seconds(duration, name, positive=True)


def _retried_by(policy: ResiliencePolicy | None) -> Callable[[Exception], bool]:
    if not isinstance(policy, RulePolicy) or all(
        r.action is not Action.RETRY for r in policy.rules
    ):
        return lambda error: True

    def is_retried(error: Exception) -> bool:
        rule = policy.rule_for(error)
        return rule is not None and rule.action is Action.RETRY

    return is_retried


class CircuitBreaker:
    """One node's breaker. A call takes a permit from `admit`, and hands it back to `record`.

    A change of state makes earlier permits void, so a slow call that began before the breaker
    opened cannot close it.
    """

    def __init__(
        self, options: CircuitBreakerOptions, on_change: Callable[[CircuitState], None]
    ) -> None:
        self.options = options
        self.state = CircuitState.CLOSED
        self.probe_at = 0.0
        self.give_up_at = math.inf
        self.on_change = on_change
        self.is_at_rest = options.failure_rate is None
        """Whether the breaker is closed, and a success would change nothing in it."""
        self._window = _optional_seconds(options, "sampling_window")
        self._epoch = 0
        self._probes = self._successes = self._failures = 0
        self._outcomes: deque[tuple[float, bool]] = deque()

    def admit(self, now: float) -> int | None:
        """Return a permit for one call, or None if the call must not be made now."""
        if self.is_at_rest:
            return self._epoch
        if self.state is CircuitState.OPEN:
            if now < self.probe_at:
                return None
            self._change(CircuitState.HALF_OPEN)
        if self.state is CircuitState.HALF_OPEN:
            if self._probes >= self.options.half_open_max_calls:
                return None
            self._probes += 1
        return self._epoch

    def is_current(self, permit: int) -> bool:
        return permit == self._epoch

    def record(self, permit: int, failed: bool | None, now: float) -> None:
        """Hand a permit back. `failed` is None when the call said nothing about the service."""
        if permit != self._epoch:
            return
        if self.state is CircuitState.HALF_OPEN:
            self._probes -= 1
            if failed:
                self._open(now)
            elif failed is not None:
                self._successes += 1
                if self._successes >= self.options.half_open_successes:
                    self.give_up_at = math.inf
                    self._change(CircuitState.CLOSED)
        elif failed is not None and self._trips(failed, now):
            self.give_up_at = now + _optional_seconds(self.options, "max_open_duration")
            self._open(now)
        is_closed = self.state is CircuitState.CLOSED
        self.is_at_rest = is_closed and not self._failures and self.options.failure_rate is None

    def _trips(self, failed: bool, now: float) -> bool:
        threshold, rate = self.options.failure_threshold, self.options.failure_rate
        if self.options.sampling_window is None:
            self._failures = self._failures + 1 if failed else 0
            return self._failures >= threshold
        if failed or rate is not None:
            self._outcomes.append((now, failed))
            self._failures += failed
        while self._outcomes and self._outcomes[0][0] <= now - self._window:
            self._failures -= self._outcomes.popleft()[1]
        attempts = len(self._outcomes)
        return failed and attempts >= threshold and self._failures / attempts >= (rate or 0)

    def _open(self, now: float) -> None:
        self.probe_at = now + to_seconds(self.options.open_duration, "open_duration")
        self._change(CircuitState.OPEN)

    def _change(self, state: CircuitState) -> None:
        self.state = state
        self._epoch += 1
        self._probes = self._successes = self._failures = 0
        self._outcomes.clear()
        self.is_at_rest = False
        self.on_change(state)
