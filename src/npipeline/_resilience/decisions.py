"""Defines the failure that a policy is asked about, its decision, and the dead letter that may result."""

from __future__ import annotations

from collections import Counter
from collections.abc import Awaitable
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from random import Random
from typing import TYPE_CHECKING, Any, Protocol

from npipeline._clock import Duration, to_seconds
from npipeline._report import Phase, Provenance

if TYPE_CHECKING:
    from npipeline._context.context import PipelineContext
    from npipeline._resilience.policy import Rule


class Action(StrEnum):
    """What a decision tells the engine to do. Only a rule can order a `SPLIT`."""

    RETRY = "retry"
    RESTART = "restart"
    SPLIT = "split"
    SKIP = "skip"
    DEAD_LETTER = "dead_letter"
    FAIL = "fail"


@dataclass(frozen=True, slots=True)
class ResilienceDecision:
    """A policy's answer to a failure. Make one with a method below.

    A decision that cannot work at the node, such as a retry of a stream that has raised, fails the
    run with the reason. A `RulePolicy` sets `rule` to the rule that decided, and sets `exhausted`
    when that rule has used up its attempts and its `then=` applies.
    """

    action: Action
    delay: float = 0.0
    rule: Rule | None = field(default=None, compare=False, repr=False)
    exhausted: bool = field(default=False, compare=False, repr=False)
    holds_back: bool = field(default=False, compare=False, repr=False)
    """Whether the node's other calls, and those that share its `RateLimit`, wait out `delay` too."""

    @classmethod
    def retry(cls, delay: Duration = 0) -> ResilienceDecision:
        """Wait for `delay`, then make another attempt on the item as it arrived."""
        return cls(Action.RETRY, to_seconds(delay, "delay"))

    @classmethod
    def restart(cls, delay: Duration = 0) -> ResilienceDecision:
        """Exit the node, wait for `delay`, enter the node again, and carry on."""
        return cls(Action.RESTART, to_seconds(delay, "delay"))

    @classmethod
    def skip(cls) -> ResilienceDecision:
        """Drop the item, and count and log that."""
        return cls(Action.SKIP)

    @classmethod
    def dead_letter(cls) -> ResilienceDecision:
        """Hand the item, as it arrived, to the dead-letter sink."""
        return cls(Action.DEAD_LETTER)

    @classmethod
    def fail(cls) -> ResilienceDecision:
        """Fail the run with the error."""
        return cls(Action.FAIL)


@dataclass(slots=True)
class History:
    """The earlier decisions on one item, or on a stream since it last made progress."""

    uses: Counter[Rule | None] = field(default_factory=Counter)
    last_delay: float = 0.0

    def record(self, decision: ResilienceDecision) -> None:
        self.uses[decision.rule] += 1
        self.last_delay = decision.delay


@dataclass(frozen=True, slots=True)
class Failure:
    """What a policy is asked about: an error at the node `node_id`.

    `error` is what the node raised, so it may be an `ExceptionGroup`. `attempt` counts from 1.
    `item` is None when there is no item, as when `phase` is "open". For a composite,
    `origin_node_id` is the nested node that raised.
    """

    error: Exception
    item: Any
    node_id: str
    attempt: int
    context: PipelineContext
    origin_node_id: str = ""
    phase: Phase = "item"
    provenance: Provenance | None = field(default=None, repr=False)
    history: History | None = field(default=None, repr=False)
    random: Random = field(default_factory=Random, repr=False)


class ResiliencePolicy(Protocol):
    """Any object with `decide(failure)`, sync or async."""

    def decide(self, failure: Failure, /) -> ResilienceDecision | Awaitable[ResilienceDecision]:
        """Answer a failure. Calls can overlap at a concurrent node. An error here fails the run."""


@dataclass(frozen=True, slots=True)
class DeadLetter:
    """An item that a policy set aside.

    Attributes:
        item: The item as it reached the deciding node.
        error: The last attempt's error.
        origin_node_id: The node that raised, which may be inside a composite.
        decision_node_id: The node whose policy decided. A replay starts there.
        retry_count: The attempts after the first.
        run_id: The run that made the dead letter.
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
        """Keep the dead letter. This may be sync or async, and gets the deciding node's context.

        The item counts as settled once this returns. An error fails the run, whatever the policy.
        """
