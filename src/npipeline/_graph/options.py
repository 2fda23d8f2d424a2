"""The keyword options of the builder's methods: which kind of node takes which, and of what type."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Hashable
from concurrent.futures import Executor
from typing import Any, TypedDict, get_args

from npipeline._clock import Duration, to_seconds
from npipeline._context.configuration import CompositeContextConfiguration
from npipeline._context.context import PipelineContext
from npipeline._errors import ConfigurationError, require_choice, require_count, require_instance
from npipeline._graph.settings import AggregateSettings, BatchSettings, JoinSettings, OnRestart
from npipeline._graph.specs import NodeKind
from npipeline._report import Fate
from npipeline._resilience.breaker import CircuitBreakerOptions
from npipeline._resilience.decisions import ResiliencePolicy
from npipeline._resilience.rate_limit import RateLimit


class NodeOptions(TypedDict, total=False):
    policy: ResiliencePolicy | None
    internal: bool


class StateOptions(NodeOptions, total=False):
    max_state_items: int


class SourceOptions(StateOptions, total=False):
    on_restart: OnRestart | None
    blocking: bool
    max_in_flight: int | None
    timeout: Duration | None
    rate_limit: RateLimit | None
    on_settled: (
        Callable[[Any, Fate], object] | Callable[[Any, Fate, PipelineContext], object] | None
    )


class StreamOptions(NodeOptions, total=False):
    max_materialized_items: int
    idempotent: bool
    stateless: bool


class ItemOptions(NodeOptions, total=False):
    circuit_breaker: CircuitBreakerOptions | None
    timeout: Duration | None
    concurrency: int
    ordered: bool
    rate_limit: RateLimit | None
    executor: Executor | None
    idempotent: bool
    blocking: bool
    order_by: Callable[[Any], Hashable] | None


class SinkOptions(ItemOptions, total=False):
    stateless: bool


class FlatMapOptions(ItemOptions, StateOptions, total=False):
    pass


class CompositeOptions(ItemOptions, total=False):
    context_configuration: CompositeContextConfiguration | None
    max_materialized_items: int


_OPTIONS: dict[NodeKind, Any] = {
    NodeKind.SOURCE: SourceOptions,
    NodeKind.TRANSFORM: ItemOptions,
    NodeKind.FILTER: ItemOptions,
    NodeKind.FLAT_MAP: FlatMapOptions,
    NodeKind.STREAM_TRANSFORM: StreamOptions,
    NodeKind.SINK: SinkOptions,
    NodeKind.COMPOSITE: CompositeOptions,
    NodeKind.UNBATCH: StateOptions,
    NodeKind.JOIN: StateOptions,
    NodeKind.AGGREGATE: StateOptions,
}
_OPERATOR_KEYWORDS = {
    NodeKind.BATCH: BatchSettings.keywords(),
    NodeKind.JOIN: JoinSettings.keywords(),
    NodeKind.AGGREGATE: AggregateSettings.keywords(),
}
_OPTION_TYPES: dict[str, type] = {
    "circuit_breaker": CircuitBreakerOptions,
    "rate_limit": RateLimit,
    "executor": Executor,
    "context_configuration": CompositeContextConfiguration,
    "ordered": bool,
    "idempotent": bool,
    "blocking": bool,
    "stateless": bool,
    "internal": bool,
}
_LEAST = {"concurrency": 1, "max_in_flight": 1, "max_state_items": 1, "max_materialized_items": 0}


def checked_option(kind: NodeKind, option: str, value: Any) -> Any:
    """The value for a node's spec. Raises `ConfigurationError` for a wrong name or value."""
    allowed = _OPTIONS.get(kind, NodeOptions).__optional_keys__
    if option not in allowed:
        raise ConfigurationError(_unknown_option(option, kind, allowed))
    if value is None:
        return None
    if option == "timeout":
        return to_seconds(value, option, positive=True)
    if option in _LEAST:
        require_count(option, value, _LEAST[option])
    elif option == "on_restart":
        require_choice(option, value, get_args(OnRestart))
    elif option in _OPTION_TYPES:
        require_instance(option, value, _OPTION_TYPES[option])
    return value


def _unknown_option(option: str, kind: NodeKind, allowed: frozenset[str]) -> str:
    known = {*allowed, *_OPERATOR_KEYWORDS.get(kind, ())}
    nearest = difflib.get_close_matches(option, known, n=1)
    hint = f"Did you mean {nearest[0]}=?" if nearest else f"It takes {', '.join(sorted(known))}."
    if kind is NodeKind.AGGREGATE and option == "allowed_lateness":
        hint = "Give it to the window, as in window=Window.tumbling(60, allowed_lateness=5)."
    return f"{'an' if kind[0] in 'aeiou' else 'a'} {kind} has no option {option}=. {hint}"
