"""What a policy is asked, and what it can answer."""

from __future__ import annotations

from collections import Counter
from collections.abc import Awaitable
from dataclasses import dataclass, field
from enum import StrEnum
from random import Random
from typing import TYPE_CHECKING, Any, Protocol

from npipeline._clock import Duration, to_seconds

if TYPE_CHECKING:
    from npipeline._context.context import PipelineContext
    from npipeline._resilience.policy import Rule
    from npipeline._watching import Phase, Provenance


class Action(StrEnum):
    RETRY = "retry"
    RESTART = "restart"
    SPLIT = "split"
    SKIP = "skip"
    DEAD_LETTER = "dead_letter"
    FAIL = "fail"


@dataclass(frozen=True, slots=True)
class ResilienceDecision:
    """A policy's answer. `rule` is set by a built policy; `exhausted` means that its `then=` applies."""

    action: Action
    delay: float = 0.0
    rule: Rule | None = field(default=None, compare=False, repr=False)
    exhausted: bool = field(default=False, compare=False, repr=False)
    holds_back: bool = field(default=False, compare=False, repr=False)
    """Whether the node's other calls, and those that share its `RateLimit`, wait out `delay` too."""

    @classmethod
    def retry(cls, delay: Duration = 0) -> ResilienceDecision:
        return cls(Action.RETRY, to_seconds(delay, "delay"))

    @classmethod
    def restart(cls, delay: Duration = 0) -> ResilienceDecision:
        return cls(Action.RESTART, to_seconds(delay, "delay"))

    @classmethod
    def skip(cls) -> ResilienceDecision:
        return cls(Action.SKIP)

    @classmethod
    def dead_letter(cls) -> ResilienceDecision:
        return cls(Action.DEAD_LETTER)

    @classmethod
    def fail(cls) -> ResilienceDecision:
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
    """An error at `node_id`. `attempt` counts from 1; `item` is None when there is no item.

    For a composite, `origin_node_id` is the nested node that raised.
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

    def decide(self, failure: Failure, /) -> ResilienceDecision | Awaitable[ResilienceDecision]: ...
