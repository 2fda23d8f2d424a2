"""Defines the builder that a definition receives."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Hashable, Iterable
from dataclasses import replace
from datetime import datetime
from typing import Any, Never, TypeAlias, TypeVar, Unpack, get_origin, overload

from npipeline._clock import Duration
from npipeline._context.context import PipelineContext
from npipeline._errors import ConfigurationError
from npipeline._graph.assembly import Assembly, Handle, NodeHandle
from npipeline._graph.code import class_attribute, default_name, definition_name
from npipeline._graph.expansion import Expansion
from npipeline._graph.nodes import (
    Definition,
    FailedItem,
    SinkNode,
    SourceNode,
    Stream,
    StreamTransformNode,
    TransformNode,
)
from npipeline._graph.options import (
    CompositeOptions,
    FlatMapOptions,
    ItemOptions,
    NodeOptions,
    SinkOptions,
    SourceOptions,
    StateOptions,
    StreamOptions,
)
from npipeline._graph.settings import ErrorBudget, Window
from npipeline._graph.specs import NodeKind, PipelineDraft, PipelineGraph
from npipeline._naming import caller_location
from npipeline._operators.aggregate import AggregateSettings
from npipeline._operators.base import OperatorSettings
from npipeline._operators.batch import BatchSettings
from npipeline._operators.distinct import DistinctSettings
from npipeline._operators.join import JoinKind, JoinSettings
from npipeline._resilience.decisions import DeadLetterSink, ResiliencePolicy

A = TypeVar("A")
B = TypeVar("B")
C = TypeVar("C")
D = TypeVar("D")
E = TypeVar("E")
F = TypeVar("F")
G = TypeVar("G")

Function: TypeAlias = Callable[[A], B] | Callable[[A, PipelineContext], B]
_Many: TypeAlias = Iterable[B] | AsyncIterable[B] | Awaitable[Iterable[B]]
_Opened: TypeAlias = Stream[B] | Awaitable[Stream[B]]
_NOT_SETTINGS = ("left", "right", "name", "options")


class PipelineBuilder:
    """Adds nodes and connects them. A definition gets one, and runs once for each run.

    Each `add_` method returns the handle that `connect` takes. A node is a callable, an instance of
    a node class, or that class, of which the run makes one instance. It may be sync or async, and
    gets the context if it has a required parameter for it, after the item. One that is a context
    manager is entered before the first item, and exited however the run ends.

    A node's `name` is by default that of its function or class, with a number if that is taken. A
    name must not contain "::". Durations are seconds or a `timedelta`, and an option that is None
    has its default. A package passes `internal=True` for a helper node that its users did not write.

    No method raises for a mistake. They are collected, and building the graph raises one
    `PipelineValidationError` that lists them all, before anything is opened.
    """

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
        """Add a node that produces items. They are read in order, and only as fast as they are taken.

        A source that has raised is finished, and its policy can only restart it. To report one bad
        item and carry on, it yields a `FailedItem`. One that takes a keyword-only `position` can
        yield a `Position`, and is opened there again after a restart or a crash. A stop or a
        cancellation interrupts an async read that waits; a sync source ends after its current item.

        Args:
            source: An iterable or async iterable, a callable that returns one, or a `SourceNode`.
            name: The node's name.

        Keyword Args:
            policy (ResiliencePolicy): Handles its errors, its bad items and errors in `on_settled`.
            on_restart (str): What opening it again does. With "replay" it starts over, and the items
                already delivered are dropped; with "resume" it carries on by itself. Without either
                it cannot restart, unless it is a sequence or takes a `position`.
            on_settled (Callable): `on_settled(item, fate)`, sync or async, acknowledges an item once
                all that was made from it is saved, filtered, skipped or dead-lettered. Calls can
                overlap, in no promised order. An unfinished item is never acknowledged.
            max_in_flight (int): Reading pauses while this many of its items are unfinished.
            max_state_items (int): The most items that may wait to settle, or for a `Position`.
            timeout (Duration): Limits each read of an async source, and ends its stream with
                `TimeoutError`. Time spent waiting for later nodes does not count.
            rate_limit (RateLimit): Limits its reads.
            blocking (bool): Runs a sync source in one thread of its own, off the event loop.
        """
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
        transform: Function[A, Awaitable[B]],
        name: str | None = None,
        **options: Unpack[ItemOptions],
    ) -> NodeHandle[A, B]: ...
    @overload
    def add_transform(
        self, transform: Function[A, B], name: str | None = None, **options: Unpack[ItemOptions]
    ) -> NodeHandle[A, B]: ...
    @overload
    def add_transform(
        self, transform: type, name: str | None = None, **options: Unpack[ItemOptions]
    ) -> NodeHandle[Any, Any]: ...
    def add_transform(self, transform: object, name: str | None = None, **options: Any) -> Handle:
        """Add a step that turns each item into exactly one item. `None` is an item like any other.

        Outputs keep the order of their inputs, unless `ordered=False`. If the node raises, `policy`
        decides; with none, the run fails. A retry gets the item as it arrived. Cancellation
        interrupts an async call, waits for one in a thread, and never reaches the policy.

        Args:
            transform: A callable `f(item)`, or a `TransformNode`.
            name: The node's name.

        Keyword Args:
            policy (ResiliencePolicy): Handles its errors. By default, the pipeline's policy.
            concurrency (int): How many calls may run at once. Above 1, a sync node runs in threads.
            ordered (bool): False delivers each result of a concurrent node as soon as it is ready.
            order_by (Callable): A sync function that gives an item's key. Items with one key run one
                at a time and in order, retries included, while other keys go on.
            timeout (Duration): Limits each attempt, and raises `TimeoutError`. The node must be
                async, or a lambda that returns a coroutine.
            rate_limit (RateLimit): Limits its attempts, with those of all nodes that share the limit.
            circuit_breaker (CircuitBreakerOptions): Stops calling it while it keeps failing.
            executor (Executor): Runs it on a process pool or a Dask cluster.
            blocking (bool): Runs sync code in one thread of its own, off the event loop. It excludes
                `timeout`, `executor` and a `concurrency` above 1.
            idempotent (bool): Whether running twice on one item is harmless. Unless it is True, a
                failing run lets a call that is under way finish first, and a replay of dead letters
                that could give the node an item twice is refused. With False, a resume and the
                test harness also report the items that it may see, or saw, twice, and a stop under
                a checkpoint starts no new call.
            once (Callable): A sync function that gives an item's key. Each result is saved in the
                checkpoint's store, and an equal item with the same key gets a copy of it, with no
                call. In a sink the key alone decides. It makes `idempotent` False by default.
            once_for (Duration): How long a saved result is used. By default, seven days.
        """
        return self._add(NodeKind.TRANSFORM, transform, name, options)

    def add_filter(
        self,
        predicate: Function[A, object],
        name: str | None = None,
        **options: Unpack[ItemOptions],
    ) -> NodeHandle[A, A]:
        """Add a step that keeps the items which `predicate` accepts. The rest count as filtered.

        Order, errors and cancellation are as for `add_transform`.

        Args:
            predicate: A callable `f(item)`, or a `TransformNode`, whose result is taken as a bool.
            name: The node's name.
            **options: Those of `add_transform`.
        """
        return self._add(NodeKind.FILTER, predicate, name, options)

    def add_flat_map(
        self,
        function: Function[A, _Many[B]] | TransformNode[A, _Many[B]],
        name: str | None = None,
        **options: Unpack[FlatMapOptions],
    ) -> NodeHandle[A, B]:
        """Add a step that turns each item into any number of items, which stay together and in order.

        Outputs are held until the call ends, so a call that fails delivers none of them. Errors and
        cancellation are as for `add_transform`.

        Args:
            function: A callable `f(item)` that gives an iterable or async iterable, such as a
                generator. Text, bytes or a mapping is an error: put one output in a list.
            name: The node's name.
            **options: Those of `add_transform`, and `max_state_items`, the most outputs of one call.
        """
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
        transform: Function[AsyncIterator[A], AsyncIterable[B | FailedItem]],
        name: str | None = None,
        **options: Unpack[StreamOptions],
    ) -> NodeHandle[A, B]: ...
    def add_stream_transform(
        self, transform: object, name: str | None = None, **options: Any
    ) -> Handle:
        """Add a step that reads its whole input as an async iterator, and can keep state across items.

        If it returns early, the nodes that feed only it are ended. If it raises it is finished, and
        its policy can only restart it; to report one bad item, it yields a `FailedItem`. An error
        elsewhere cancels it, so it never takes a failure for the end of its input.

        Args:
            transform: An async generator function `f(items)`, or a `StreamTransformNode`.
            name: The node's name.

        Keyword Args:
            policy (ResiliencePolicy): Handles its errors and its bad items.
            stateless (bool): Promises that it holds no item when it asks for the next. Items then
                settle promptly, and a checkpoint needs no `snapshot()` and `restore(state)` of it.
            max_materialized_items (int): How many inputs are kept for a restart; 10,000 by default.
            idempotent (bool): Whether seeing an item twice is harmless, as for `add_transform`.
        """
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
        self, sink: Function[A, object], name: str | None = None, **options: Unpack[SinkOptions]
    ) -> NodeHandle[A, Never]: ...
    @overload
    def add_sink(
        self, sink: type, name: str | None = None, **options: Unpack[SinkOptions]
    ) -> NodeHandle[Any, Never]: ...
    def add_sink(self, sink: object, name: str | None = None, **options: Any) -> Handle:
        """Add a node that saves items.

        A callable has saved its item when it returns, so it must not buffer. Its errors and its
        cancellation are as for `add_transform`, and with `concurrency` it saves in no promised
        order. A `SinkNode` reads the whole stream, and an error in it fails the run.

        Args:
            sink: A callable `f(item)`, or a `SinkNode`.
            name: The node's name.
            **options: For a callable, those of `add_transform`, but `idempotent` is False by
                default. For a `SinkNode`, `idempotent` and `stateless`, as for a stream transform.
        """
        handle = self._add(NodeKind.SINK, sink, name, options)
        cls = get_origin(sink) or (sink if isinstance(sink, type) else type(sink))
        if handle._spec.stateless and not class_attribute(cls, "consume"):
            self._assembly.problems.append(
                f"Node {handle.id!r}: stateless=True is for nodes that read a whole stream. A sink "
                "of one item must have saved it when the call returns. Remove the option."
            )
        return handle

    def add_composite(
        self, definition: Definition, name: str | None = None, **options: Unpack[CompositeOptions]
    ) -> Handle:
        """Add a sub-pipeline as one node. The ids of its nodes are `name::inner`.

        By default it runs once for each item, in a context of its own, and its outputs are delivered
        only if that whole attempt succeeds. An error that no policy inside handles goes to the
        composite's policy. With `add_composite_input(whole_stream=True)` it is a stream node.

        Args:
            definition: Adds one `add_composite_input()`, one `add_composite_output()`, and the
                nodes between them. Composites nest up to 64 deep.
            name: The node's name.
            **options: `context_configuration` says what its context inherits. Per item it takes
                those of `add_transform` but `blocking`; for a whole stream, `policy`, `idempotent`
                and `max_materialized_items`, as for a stream transform.
        """
        return self._add(NodeKind.COMPOSITE, definition, name, options, definition_name(definition))

    def add_composite_input(
        self, name: str | None = None, *, whole_stream: bool = False, **options: Unpack[NodeOptions]
    ) -> NodeHandle[Never, Any]:
        """Add the node at which a sub-pipeline gets its parent's items.

        Args:
            name: The node's name, by default "input".
            whole_stream: False runs the sub-pipeline anew for each item. True runs it once, on all
                of them in order, so that its batches, joins and aggregates span items.
        """
        handle = self._add(NodeKind.COMPOSITE_INPUT, None, name, options, "input")
        handle._spec = replace(handle._spec, whole_stream=whole_stream)
        return handle

    def add_composite_output(
        self, name: str | None = None, **options: Unpack[NodeOptions]
    ) -> NodeHandle[Any, Never]:
        """Add the node at which a sub-pipeline hands items, any number of them, to its parent.

        Args:
            name: The node's name, by default "output".
        """
        return self._add(NodeKind.COMPOSITE_OUTPUT, None, name, options, "output")

    def add_batch(
        self,
        size: int,
        name: str | None = None,
        *,
        max_wait: Duration | None = None,
        **options: Unpack[NodeOptions],
    ) -> NodeHandle[Any, list[Any]]:
        """Add a step that gathers items, in order, into lists. It never emits an empty one.

        Args:
            size: The length at which a list is emitted. The last one may be shorter.
            name: The node's name, by default "batch".
            max_wait: Emit a shorter list once this long has passed since its first item.
        """
        return self._add_operator(BatchSettings, name, options, size, max_wait)

    def add_unbatch(
        self, name: str | None = None, **options: Unpack[StateOptions]
    ) -> NodeHandle[Iterable[Any], Any]:
        """Add a step that emits the elements of each list, in order.

        Args:
            name: The node's name, by default "unbatch".
            **options: `policy`, for an item that is no list, and `max_state_items`, the longest list.
        """
        return self._add(NodeKind.UNBATCH, None, name, options, "unbatch")

    def add_distinct(
        self,
        key: Function[Any, Hashable] | None = None,
        name: str | None = None,
        **options: Unpack[StateOptions],
    ) -> Handle:
        """Add a step that passes the first item of each key, in order. The rest count as filtered.

        It remembers every key until the job ends, and a checkpoint saves them.

        Args:
            key: Gives an item's key. Without it, the item is its own key. `None` is a key like any
                other. A key that cannot be hashed, or that is or holds NaN, is the item's error.
            name: The node's name, by default "distinct".
            **options: `policy`, for errors in a key, and `max_state_items`, the most keys, past
                which the run fails with `StateLimitError`.
        """
        return self._add_operator(DistinctSettings, name, options, key)

    def add_route(self, name: str | None = None, **options: Unpack[NodeOptions]) -> Handle:
        """Add a node that sends each item down the first branch that accepts it.

        Add the branches with `connect_when` and `connect_otherwise`. Each keeps its items in order.

        Args:
            name: The node's name, by default "route".
            **options: `policy` can skip or dead-letter an item whose predicate raised, or that no
                branch accepts, which is an `UnmatchedRouteError`.
        """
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
        within: Duration | None = None,
        left_timestamp: Callable[[A], datetime | float] | None = None,
        right_timestamp: Callable[[B], datetime | float] | None = None,
        allowed_lateness: Duration | None = None,
        watermark_by: Callable[[Any], Hashable] | None = None,
        idle_timeout: Duration | None = None,
        max_ahead: Duration | None = None,
        **options: Unpack[StateOptions],
    ) -> NodeHandle[Never, tuple[Any, Any]]:
        """Add a node that emits a `(left, right)` pair for each two items with equal keys.

        Pairs come in no promised order. Each side is held in memory until the other has ended, and
        only then is an item known to have no match; a stop is not such an end. With `within`, an
        item is held only until the watermark has passed it, so both sides may be endless.

        Args:
            left: The node that gives the left items. The join connects it.
            right: The node that gives the right items.
            name: The node's name, by default "join".
            left_key: Gives a left item's key. As in SQL, a missing key matches nothing: that is
                `None`, NaN, or a tuple that holds one of them.
            right_key: Gives a right item's key.
            how: "inner" counts items with no match as filtered. "left", "right" and "outer" emit
                those of that side, or of both, paired with `None`.
            within: Pair only items whose times are at most this far apart.
            left_timestamp: Gives a left item's time, as a datetime or seconds.
            right_timestamp: Gives a right item's time.
            allowed_lateness: How far behind the watermark an item may be; by default not at all.
                One that is further behind raises `LateItemError`.
            watermark_by: As for `add_aggregate`.
            idle_timeout: As for `add_aggregate`.
            max_ahead: As for `add_aggregate`.
            **options: `policy`, for late and early items and errors in the functions of one item,
                and `max_state_items`, the most items held, past which the run fails with
                `StateLimitError`.
        """
        keys = {"left": left_key, "right": right_key}
        timestamps = {"left": left_timestamp, "right": right_timestamp}
        time = (watermark_by, idle_timeout, max_ahead)
        arguments = (keys, timestamps, how, within, allowed_lateness, time)
        handle = self._add_operator(JoinSettings, name, options, *arguments)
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
        merge: Callable[..., object] | None = None,
        watermark_by: Callable[[Any], Hashable] | None = None,
        idle_timeout: Duration | None = None,
        max_ahead: Duration | None = None,
        partial_windows: bool = False,
        **options: Unpack[StateOptions],
    ) -> Handle:
        """Add a node that folds each key's items, in order, with `value = accumulate(value, item)`.

        It emits a `GroupResult` for each key when its input ends. With `window`, it emits a
        `WindowResult` for each key as each window closes. The watermark follows the slowest source
        or partition, and never overtakes an item in flight. A stop is not the end of the input, so
        the values that it leaves incomplete are held back.

        Args:
            name: The node's name, by default "aggregate".
            key: Gives an item's key. Without it, all items have the key `None`.
            initial: A value, of which each group gets a copy, or a function that makes one.
            accumulate: Gives the new value. An error in it always fails the run, since it may have
                left the value half changed.
            window: A `Window`, or the size of a tumbling one.
            timestamp: Gives an item's time, as a datetime or seconds. It goes with `window`.
            merge: For session windows: `merge(earlier, later)` makes one value of those of two
                sessions that an item bridges. An error in it always fails the run.
            watermark_by: Gives a value that has a watermark of its own, so that keys can be read
                one after another. It must be the same for all items of a key.
            idle_timeout: A source or partition that has had no item for this long stops holding the
                watermark back. While all are idle, event time goes on with the clock.
            max_ahead: An item that is further than this ahead of the clock raises `EarlyItemError`.
            partial_windows: At a stop, emit each open window with `partial=True`, unless a later
                run can complete it: under a checkpoint, or if all its sources acknowledge.
            **options: `policy`, for late and early items and errors in the functions of one item,
                and `max_state_items`, the most groups, past which the run fails with
                `StateLimitError`.
        """
        time = (watermark_by, idle_timeout, max_ahead)
        arguments = (key, initial, accumulate, merge, window, timestamp, time, partial_windows)
        return self._add_operator(AggregateSettings, name, options, *arguments)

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
        """Add an edge from each handle to the next.

        Several edges out of a node broadcast: each branch gets its own copy of every item. Several
        edges into a node merge: the items of each edge stay in order, and the edges interleave.
        Every edge is bounded, so a slow node slows those before it.
        """
        if len(handles) < 2:
            self._assembly.problems.append(
                "connect() takes two handles or more, as separate arguments."
            )
        for source, target in itertools.pairwise(handles):
            self._assembly.link(source, target)

    def connect_when(self, route: Handle, to: Handle, predicate: Function[Any, object]) -> None:
        """Add a branch to a route, for the items that `predicate` accepts.

        Branches are tried in the order in which they were added. An error in `predicate` goes to
        the route's policy.
        """
        self._assembly.link(route, to, predicate=predicate)

    def connect_otherwise(self, route: Handle, to: Handle) -> None:
        """Add the branch for items that no other branch accepts. A route has at most one."""
        self._assembly.link(route, to, otherwise=True)

    def set_resilience_policy(self, policy: ResiliencePolicy | None) -> None:
        """Set the policy of this pipeline's nodes that have none. It wins over the context's.

        It applies to a composite, and not to the nodes inside. Where one of its rules cannot work,
        such as a retry at a source, the error fails the run.
        """
        self._policy = policy

    def set_dead_letter_sink(self, sink: DeadLetterSink | None) -> None:
        """Set where dead letters go, by default those of sub-pipelines too.

        It wins over the context's sink. If the sink raises, the run fails, past every policy.
        """
        self._dead_letter_sink = sink

    def add_resource(self, manager: object, name: str) -> None:
        """Enter a context manager before the nodes, and exit it after them, however the run ends.

        An error in entering or exiting it fails the run.

        Args:
            manager: A context manager, sync or async, such as an HTTP client.
            name: Nodes at any depth find what entering it gave as `context.resources[name]`.
        """
        with self._assembly.noting(f"add_resource(), at {caller_location()}"):
            if not isinstance(name, str) or not name:
                raise ConfigurationError("it takes a context manager, and then a name as text.")
            if name in self._resources:
                raise ConfigurationError(f"there is already a resource {name!r}. Rename one.")
            self._resources[name] = manager

    def set_error_budget(
        self, count: int | None = None, rate: float | None = None, min_items: int = 100
    ) -> None:
        """Fail the run with `ErrorBudgetError` once too many items are skipped or dead-lettered.

        Give `count`, `rate` or both. No policy handles the error.

        Args:
            count: The most items that a job may drop, over all its runs.
            rate: The greatest share, from 0 to 1, of the last `min_items` source items.
            min_items: How many source items `rate` is measured over. An input that ends with
                fewer counts as this many.
        """
        with self._assembly.noting(f"set_error_budget(), at {caller_location()}"):
            self._error_budget = ErrorBudget(count, rate, min_items)

    def build(self, context: PipelineContext | None = None) -> PipelineGraph:
        """Validate what has been added, and return the graph. Nothing is opened.

        A runner does this itself. Raises a `PipelineValidationError` that lists every problem.
        """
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
        return self._assembly.add(
            kind, target, name, stem or default_name(target, str(kind)), options
        )

    def _add_operator(
        self, settings: type[OperatorSettings], name: str | None, options: Any, *arguments: Any
    ) -> Handle:
        """Add a node whose target is `settings(*arguments)`, for the method `add_<settings.name>`."""
        kind = NodeKind.__members__.get(settings.name.upper(), NodeKind.OPERATOR)
        parameters = inspect.signature(getattr(self, f"add_{settings.name}")).parameters.values()
        keywords = [each.name for each in parameters if each.name not in _NOT_SETTINGS]
        handle = self._assembly.add(kind, None, name, settings.name, options, settings, keywords)
        with self._assembly.noting(f"Node {handle.id!r}"):
            handle._spec = replace(handle._spec, target=settings(*arguments))
        return handle


def draft_of(builder: PipelineBuilder) -> PipelineDraft:
    """Return a copy of what has been added to `builder` so far, without validating it."""
    return builder._draft()
