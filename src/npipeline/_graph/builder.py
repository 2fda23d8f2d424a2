"""The builder that a definition receives."""

from __future__ import annotations

import itertools
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Hashable, Iterable
from concurrent.futures import Executor
from dataclasses import replace
from datetime import datetime
from typing import Any, Never, TypeAlias, TypedDict, TypeVar, Unpack, get_args, overload

from npipeline._clock import Duration, to_seconds
from npipeline._context.configuration import CompositeContextConfiguration
from npipeline._context.context import PipelineContext
from npipeline._errors import require_choice, require_count
from npipeline._graph.assembly import Assembly, Handle, NodeHandle
from npipeline._graph.code import default_name, definition_name
from npipeline._graph.expansion import Expansion
from npipeline._graph.nodes import (
    Definition,
    FailedItem,
    OnRestart,
    SinkNode,
    SourceNode,
    Stream,
    StreamTransformNode,
    TransformNode,
)
from npipeline._graph.settings import (
    AggregateSettings,
    BatchSettings,
    ErrorBudget,
    JoinKind,
    JoinSettings,
    Window,
)
from npipeline._graph.specs import NodeKind, PipelineDraft, PipelineGraph
from npipeline._report import Fate
from npipeline._resilience.breaker import CircuitBreakerOptions
from npipeline._resilience.dead_letters import DeadLetterSink
from npipeline._resilience.decisions import ResiliencePolicy
from npipeline._resilience.rate_limit import RateLimit

A = TypeVar("A")
B = TypeVar("B")
C = TypeVar("C")
D = TypeVar("D")
E = TypeVar("E")
F = TypeVar("F")
G = TypeVar("G")

_Function: TypeAlias = Callable[[A], B] | Callable[[A, PipelineContext], B]
_Many: TypeAlias = Iterable[B] | AsyncIterable[B] | Awaitable[Iterable[B]]
_Opened: TypeAlias = Stream[B] | Awaitable[Stream[B]]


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


class PipelineBuilder:
    """Adds nodes and connects them. Each `add_` method returns the handle that `connect` takes."""

    def __init__(self, name: str = "pipeline", *, composite_id: str = "") -> None:
        self._name = name
        self._assembly = Assembly(composite_id)
        self._policy: ResiliencePolicy | None = None
        self._dead_letter_sink: DeadLetterSink | None = None
        self._resources: dict[str, Any] = {}
        self._error_budget: ErrorBudget | None = None

    @overload
    def add_source(
        self,
        source: SourceNode[B] | type[SourceNode[B]],
        name: str | None = None,
        **options: Unpack[SourceOptions],
    ) -> NodeHandle[Never, B]: ...
    @overload
    def add_source(
        self,
        source: Callable[[], _Opened[B]] | Callable[[PipelineContext], _Opened[B]],
        name: str | None = None,
        **options: Unpack[SourceOptions],
    ) -> NodeHandle[Never, B]: ...
    @overload
    def add_source(
        self,
        source: Iterable[B] | AsyncIterable[B],
        name: str | None = None,
        **options: Unpack[SourceOptions],
    ) -> NodeHandle[Never, B]: ...
    def add_source(self, source: object, name: str | None = None, **options: Any) -> Handle:
        """Items from an iterable, a callable that returns one, or a `SourceNode`, read lazily."""
        return self._add(NodeKind.SOURCE, source, name, options)

    @overload
    def add_transform(
        self,
        transform: TransformNode[A, B] | type[TransformNode[A, B]],
        name: str | None = None,
        **options: Unpack[ItemOptions],
    ) -> NodeHandle[A, B]: ...
    @overload
    def add_transform(
        self,
        transform: _Function[A, Awaitable[B]],
        name: str | None = None,
        **options: Unpack[ItemOptions],
    ) -> NodeHandle[A, B]: ...
    @overload
    def add_transform(
        self, transform: _Function[A, B], name: str | None = None, **options: Unpack[ItemOptions]
    ) -> NodeHandle[A, B]: ...
    @overload
    def add_transform(
        self, transform: type, name: str | None = None, **options: Unpack[ItemOptions]
    ) -> NodeHandle[Any, Any]: ...
    def add_transform(self, transform: object, name: str | None = None, **options: Any) -> Handle:
        """One item in, one out. `None` is an item like any other."""
        return self._add(NodeKind.TRANSFORM, transform, name, options)

    def add_filter(
        self,
        predicate: _Function[A, object],
        name: str | None = None,
        **options: Unpack[ItemOptions],
    ) -> NodeHandle[A, A]:
        """Keeps the items that `predicate` accepts."""
        return self._add(NodeKind.FILTER, predicate, name, options)

    def add_flat_map(
        self,
        function: _Function[A, _Many[B]],
        name: str | None = None,
        **options: Unpack[FlatMapOptions],
    ) -> NodeHandle[A, B]:
        """Any number of outputs per item. A call that fails delivers none of them."""
        return self._add(NodeKind.FLAT_MAP, function, name, options)

    @overload
    def add_stream_transform(
        self,
        transform: StreamTransformNode[A, B] | type[StreamTransformNode[A, B]],
        name: str | None = None,
        **options: Unpack[StreamOptions],
    ) -> NodeHandle[A, B]: ...
    @overload
    def add_stream_transform(
        self,
        transform: _Function[AsyncIterator[A], AsyncIterable[B | FailedItem]],
        name: str | None = None,
        **options: Unpack[StreamOptions],
    ) -> NodeHandle[A, B]: ...
    def add_stream_transform(
        self, transform: object, name: str | None = None, **options: Any
    ) -> Handle:
        """An async generator over the whole input. If it stops early, its upstream ends."""
        return self._add(NodeKind.STREAM_TRANSFORM, transform, name, options)

    @overload
    def add_sink(
        self,
        sink: SinkNode[A] | type[SinkNode[A]],
        name: str | None = None,
        **options: Unpack[SinkOptions],
    ) -> NodeHandle[A, Never]: ...
    @overload
    def add_sink(
        self, sink: _Function[A, object], name: str | None = None, **options: Unpack[SinkOptions]
    ) -> NodeHandle[A, Never]: ...
    @overload
    def add_sink(
        self, sink: type, name: str | None = None, **options: Unpack[SinkOptions]
    ) -> NodeHandle[Any, Never]: ...
    def add_sink(self, sink: object, name: str | None = None, **options: Any) -> Handle:
        """A callable that saves one item, or a `SinkNode` that reads them all."""
        return self._add(NodeKind.SINK, sink, name, options)

    def add_composite(
        self, definition: Definition, name: str | None = None, **options: Unpack[CompositeOptions]
    ) -> Handle:
        """A sub-pipeline, as one node."""
        return self._add(NodeKind.COMPOSITE, definition, name, options, definition_name(definition))

    def add_composite_input(
        self, name: str | None = None, *, whole_stream: bool = False, **options: Unpack[NodeOptions]
    ) -> NodeHandle[Never, Any]:
        """Where a sub-pipeline gets its items: one per child context, or all in one."""
        handle = self._add(NodeKind.COMPOSITE_INPUT, None, name, options, "input")
        handle._spec = replace(handle._spec, whole_stream=whole_stream)
        return handle

    def add_composite_output(
        self, name: str | None = None, **options: Unpack[NodeOptions]
    ) -> NodeHandle[Any, Never]:
        """Where a sub-pipeline hands items back to its parent."""
        return self._add(NodeKind.COMPOSITE_OUTPUT, None, name, options, "output")

    def add_batch(
        self,
        size: int,
        name: str | None = None,
        *,
        max_wait: Duration | None = None,
        **options: Unpack[NodeOptions],
    ) -> NodeHandle[Any, list[Any]]:
        """Lists of `size` items; shorter at the end, or `max_wait` after a list's first item."""
        handle = self._add(NodeKind.BATCH, None, name, options, "batch")
        with self._assembly.noting(handle.id):
            require_count("size", size)
            seconds = None if max_wait is None else to_seconds(max_wait, "max_wait")
            handle._spec = replace(handle._spec, target=BatchSettings(size, seconds))
        return handle

    def add_unbatch(
        self, name: str | None = None, **options: Unpack[StateOptions]
    ) -> NodeHandle[Iterable[Any], Any]:
        """The elements of each list."""
        return self._add(NodeKind.UNBATCH, None, name, options, "unbatch")

    def add_route(self, name: str | None = None, **options: Unpack[NodeOptions]) -> Handle:
        """Sends each item down the first branch that accepts it. See `connect_when`."""
        return self._add(NodeKind.ROUTE, None, name, options, "route")

    def add_join(
        self,
        left: NodeHandle[Any, A],
        right: NodeHandle[Any, B],
        name: str | None = None,
        *,
        left_key: Callable[[A], Hashable],
        right_key: Callable[[B], Hashable],
        how: JoinKind = "inner",
        **options: Unpack[StateOptions],
    ) -> NodeHandle[Never, tuple[Any, Any]]:
        """A `(left, right)` pair for each match. `None` stands for a missing side."""
        handle = self._add(
            NodeKind.JOIN, JoinSettings(left_key, right_key, how), name, options, "join"
        )
        with self._assembly.noting(handle.id):
            require_choice("how", how, get_args(JoinKind))
        self._assembly.link(left, handle, side="left")
        self._assembly.link(right, handle, side="right")
        return handle

    def add_aggregate(
        self,
        name: str | None = None,
        *,
        key: Callable[[Any], Hashable] | None = None,
        initial: object,
        accumulate: Callable[..., object],
        window: Window | Duration | None = None,
        timestamp: Callable[[Any], datetime | float] | None = None,
        **options: Unpack[StateOptions],
    ) -> Handle:
        """Folds each key's items with `value = accumulate(value, item)`.

        `initial` is a value, which each group gets a copy of, or a function that makes one.
        Emits a `GroupResult` per key or, with `window`, a `WindowResult` per key and window.
        """
        handle = self._add(NodeKind.AGGREGATE, None, name, options, "aggregate")
        with self._assembly.noting(handle.id):
            if window is not None and not isinstance(window, Window):
                window = Window.tumbling(window)
            settings = AggregateSettings(key, initial, accumulate, window, timestamp)
            handle._spec = replace(handle._spec, target=settings)
        return handle

    @overload
    def connect(self, a: NodeHandle[Any, A], b: NodeHandle[A, Any], /) -> None: ...
    @overload
    def connect(
        self, a: NodeHandle[Any, A], b: NodeHandle[A, B], c: NodeHandle[B, Any], /
    ) -> None: ...
    @overload
    def connect(
        self,
        a: NodeHandle[Any, A],
        b: NodeHandle[A, B],
        c: NodeHandle[B, C],
        d: NodeHandle[C, Any],
        /,
    ) -> None: ...
    @overload
    def connect(
        self,
        a: NodeHandle[Any, A],
        b: NodeHandle[A, B],
        c: NodeHandle[B, C],
        d: NodeHandle[C, D],
        e: NodeHandle[D, Any],
        /,
    ) -> None: ...
    @overload
    def connect(
        self,
        a: NodeHandle[Any, A],
        b: NodeHandle[A, B],
        c: NodeHandle[B, C],
        d: NodeHandle[C, D],
        e: NodeHandle[D, E],
        f: NodeHandle[E, Any],
        /,
    ) -> None: ...
    @overload
    def connect(
        self,
        a: NodeHandle[Any, A],
        b: NodeHandle[A, B],
        c: NodeHandle[B, C],
        d: NodeHandle[C, D],
        e: NodeHandle[D, E],
        f: NodeHandle[E, F],
        g: NodeHandle[F, Any],
        /,
    ) -> None: ...
    @overload
    def connect(
        self,
        a: NodeHandle[Any, A],
        b: NodeHandle[A, B],
        c: NodeHandle[B, C],
        d: NodeHandle[C, D],
        e: NodeHandle[D, E],
        f: NodeHandle[E, F],
        g: NodeHandle[F, G],
        h: NodeHandle[G, Any],
        /,
        *rest: Handle,
    ) -> None: ...
    def connect(self, *handles: Handle) -> None:
        """Chain nodes. Several edges out of a node broadcast; several into one merge."""
        if len(handles) < 2:
            self._assembly.problems.append(
                "connect() takes two handles or more, as separate arguments."
            )
        for source, target in itertools.pairwise(handles):
            self._assembly.link(source, target)

    def connect_when(self, route: Handle, to: Handle, predicate: _Function[Any, object]) -> None:
        """Add a branch to a route. Branches are tried in the order in which they were added."""
        self._assembly.link(route, to, predicate=predicate)

    def connect_otherwise(self, route: Handle, to: Handle) -> None:
        """Add the branch for items that no other branch accepts."""
        self._assembly.link(route, to, otherwise=True)

    def set_resilience_policy(self, policy: ResiliencePolicy | None) -> None:
        """The policy of this pipeline's nodes that have none. It does not reach into composites."""
        self._policy = policy

    def set_dead_letter_sink(self, sink: DeadLetterSink | None) -> None:
        """Where this pipeline's dead letters go, and by default those of its sub-pipelines."""
        self._dead_letter_sink = sink

    def add_resource(self, manager: object, name: str) -> None:
        """Enter a context manager before the nodes, and exit it after them."""
        self._resources[name] = manager

    def set_error_budget(
        self, count: int | None = None, rate: float | None = None, min_items: int = 100
    ) -> None:
        """Fail the run with `ErrorBudgetError` once too many items are skipped or dead-lettered."""
        self._error_budget = ErrorBudget(count, rate, min_items)

    def build(self, context: PipelineContext | None = None) -> PipelineGraph:
        """The graph, or a `PipelineValidationError` that lists every problem."""
        stand_in = (context or PipelineContext())._stand_in(self._name)
        return Expansion(PipelineBuilder).build(self._draft(), stand_in)

    def _draft(self) -> PipelineDraft:
        draft = self._assembly.draft(self._name)
        draft.policy, draft.dead_letter_sink = self._policy, self._dead_letter_sink
        draft.resources, draft.error_budget = dict(self._resources), self._error_budget
        return draft

    def _add(
        self, kind: NodeKind, target: object, name: str | None, options: Any, stem: str = ""
    ) -> Handle:
        allowed = _OPTIONS.get(kind, NodeOptions).__optional_keys__
        stem = stem or default_name(target, kind.value)
        return self._assembly.add(kind, target, name, stem, options, allowed)


def draft_of(builder: PipelineBuilder) -> PipelineDraft:
    """What has been added to `builder` so far, unvalidated. Changing it leaves the builder alone."""
    return builder._draft()
