"""These plugins report a run as OpenTelemetry spans and metrics. They need the `otel` extra.

Attributes hold names, counts and the types of errors. Items stay out, and so do the messages of
errors, which often quote them.
"""

from __future__ import annotations

import asyncio
import dataclasses
import functools
import threading
import weakref
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from typing import Any, TypeVar

from npipeline._context.context import PipelineContext
from npipeline._errors import PipelineCancelledError, PipelineExecutionError, require_count
from npipeline._graph.specs import NodeSpec, PipelineGraph
from npipeline._naming import CompositeNaming
from npipeline._plugins import Attempt, NodeWatcher, hookimpl
from npipeline._report import NodeExecutionStatus, NodeReport, RunReport
from npipeline._resilience.breaker import CircuitState
from npipeline._resilience.decisions import DeadLetter, Failure, ResilienceDecision

try:
    from opentelemetry import trace
    from opentelemetry.metrics import Meter, Observation
except ImportError as error:
    error.add_note("Tracing and metrics need OpenTelemetry. Install npipeline with its otel extra.")
    raise

__all__ = ["MetricsPlugin", "TracingPlugin"]

T = TypeVar("T")

_PIPELINE = "npipeline.pipeline.name"
_NODE = "npipeline.node.id"
_ERROR = "error.type"
_OUTCOME = "npipeline.outcome"
_DECISION = "npipeline.decision"
_ATTEMPT = "npipeline.attempt"
_CIRCUIT = "npipeline.circuit.state"
# The SDK's default buckets are made for milliseconds.
_SECONDS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800, 7200)


@dataclasses.dataclass
class _Trace:
    """One run's spans. `item_span` is the attempt in progress, which encloses a child's attempts."""

    span: trace.Span
    kinds: dict[str, str]
    scope: ExitStack
    nodes: dict[str, trace.Span] = dataclasses.field(default_factory=dict)
    item_span: ContextVar[trace.Span | None] = dataclasses.field(
        default_factory=lambda: ContextVar("item_span", default=None)
    )


class TracingPlugin:
    """Makes a span for the run, each node, and a node's first `max_item_spans` attempts on items.

    The runner adds one when the context has a `tracer`. Pass your own to change the limit: `None`
    lifts it, and 0 leaves nothing to do per item.
    """

    observes_isolated_children = True

    def __init__(self, tracer: trace.Tracer, *, max_item_spans: int | None = 1000) -> None:
        if max_item_spans is not None:
            require_count("max_item_spans", max_item_spans, minimum=0)
        self._tracer = tracer
        self._max_item_spans = max_item_spans
        # A run's tasks inherit this, which tells apart the runs that share the plugin.
        self._trace: ContextVar[_Trace] = ContextVar("trace")

    @hookimpl
    def npipeline_watch_node(self, node: NodeSpec) -> NodeWatcher | None:
        if node.is_item_node and self._max_item_spans != 0:
            return _ItemSpans(self._tracer, self._trace, self._max_item_spans)
        return None

    # We start last and finish first, so that another plugin's error leaves no span current.
    @hookimpl(trylast=True)
    def npipeline_run_started(self, context: PipelineContext, graph: PipelineGraph) -> None:
        attributes = {_PIPELINE: graph.name, "npipeline.run.id": context.run_identity.run_id}
        span = self._tracer.start_span(f"pipeline {graph.name}", attributes=attributes)
        scope = ExitStack()
        scope.enter_context(trace.use_span(span, end_on_exit=True))
        kinds = {node.id: node.kind_name for node in graph.walk()}
        _set_within(scope, self._trace, _Trace(span, kinds, scope))

    @hookimpl(tryfirst=True)
    def npipeline_run_finished(self, report: RunReport, error: BaseException | None) -> None:
        run = self._trace.get()
        with run.scope:
            for node_id in tuple(run.nodes):
                self.npipeline_node_finished(node_id, report.nodes[node_id])
            run.span.set_attribute(_OUTCOME, _outcome(report, error))
            if isinstance(error, PipelineExecutionError):
                run.span.set_attribute(_NODE, error.node_id)
                error = error.__cause__ or error
            elif _is_cancellation(error):
                error = None
            _mark_failed(run.span, error)

    @hookimpl
    def npipeline_node_started(self, node_id: str) -> None:
        run = self._trace.get()
        composite_id = CompositeNaming.join(*CompositeNaming.split(node_id)[:-1])
        run.nodes[node_id] = self._tracer.start_span(
            f"node {node_id}",
            trace.set_span_in_context(run.nodes.get(composite_id, run.span)),
            attributes={_NODE: node_id, "npipeline.node.kind": run.kinds[node_id]},
        )

    @hookimpl
    def npipeline_node_finished(self, node_id: str, report: NodeReport) -> None:
        span = self._trace.get().nodes.pop(node_id, trace.INVALID_SPAN)
        values = dataclasses.asdict(report) | {"status": str(report.status)}
        span.set_attributes({f"npipeline.node.{name}": value for name, value in values.items()})
        if report.status is NodeExecutionStatus.FAILED:
            span.set_status(trace.StatusCode.ERROR)
        span.end()

    @hookimpl
    def npipeline_decision(self, failure: Failure, decision: ResilienceDecision) -> None:
        attributes: dict[str, Any] = {
            _DECISION: str(decision.action),
            _ATTEMPT: failure.attempt,
            _ERROR: _type_name(failure.error),
            "npipeline.delay": decision.delay,
        }
        self._node_span(failure.node_id).add_event("npipeline.decision", attributes)

    @hookimpl
    def npipeline_circuit_changed(self, node_id: str, state: CircuitState) -> None:
        self._node_span(node_id).add_event("npipeline.circuit", {_CIRCUIT: str(state)})

    def _node_span(self, node_id: str) -> trace.Span:
        run = self._trace.get()
        return run.nodes.get(node_id, run.span)


class _ItemSpans(NodeWatcher):
    def __init__(self, tracer: trace.Tracer, run: ContextVar[_Trace], limit: int | None) -> None:
        self._tracer = tracer
        self._run = run
        self._limit = limit
        self._made = 0
        self._open: dict[int, tuple[trace.Span, ExitStack]] = {}

    async def before(self, attempt: Attempt) -> None:
        if attempt.phase != "item" or self._made == self._limit:
            return
        self._made += 1
        run = self._run.get()
        parent = run.item_span.get() or run.nodes.get(attempt.node_id, run.span)
        span = self._tracer.start_span(
            f"item {attempt.node_id}",
            trace.set_span_in_context(parent),
            attributes={_NODE: attempt.node_id, _ATTEMPT: attempt.number},
        )
        scope = ExitStack()
        scope.enter_context(trace.use_span(span, end_on_exit=True))
        _set_within(scope, run.item_span, span)
        self._open[id(attempt)] = span, scope

    async def after(self, attempt: Attempt, error: BaseException | None) -> None:
        if id(attempt) in self._open:
            span, scope = self._open.pop(id(attempt))
            with scope:
                _mark_failed(span, error)


@dataclasses.dataclass
class _MeasuredRun:
    pipeline_name: str
    scope: ExitStack


class _ItemCounts:
    """Reads the runs' own counts when metrics are collected, so that an item costs nothing.

    A meter keeps only the first instrument of a name, so all plugins on one meter share this.
    """

    def __init__(self, meter: Meter) -> None:
        self._lock = threading.Lock()
        self._running: dict[int, Callable[[], RunReport | None]] = {}
        self._finished: dict[str, Counter[tuple[str, str]]] = {}
        self._highest: dict[str, Counter[tuple[str, str]]] = {}
        for name, description in (
            ("received", "Items that reached a node."),
            ("emitted", "Items passed on or saved."),
        ):
            self._finished[name], self._highest[name] = Counter(), Counter()
            observe = functools.partial(self._observe, name)
            meter.create_observable_counter(
                f"npipeline.items.{name}", [observe], "{item}", description
            )

    def start(self, context: PipelineContext) -> None:
        with self._lock:
            self._running[id(context)] = context.observability.progress

    def finish(self, context: PipelineContext, report: RunReport) -> None:
        with self._lock:
            del self._running[id(context)]
            for name, totals in self._finished.items():
                totals.update(_counts_of(report, name))

    def _observe(self, name: str, _: object) -> list[Observation]:
        with self._lock:
            totals = self._finished[name].copy()
            for progress in self._running.values():
                totals.update(_counts_of(progress(), name))
            # A running count may be an item ahead, and a counter must never go down.
            self._highest[name] |= totals
            return [
                Observation(count, {_PIPELINE: pipeline, _NODE: node_id})
                for (pipeline, node_id), count in self._highest[name].items()
            ]


def _counts_of(report: RunReport | None, name: str) -> dict[tuple[str, str], int]:
    if report is None:
        return {}
    nodes = report.nodes.items()
    return {(report.pipeline_name, node_id): getattr(node, name) for node_id, node in nodes}


_item_counts: weakref.WeakKeyDictionary[Meter, _ItemCounts] = weakref.WeakKeyDictionary()


class MetricsPlugin:
    """Counts items, decisions, dead letters and breaker changes, and times attempts and runs.

    Counts are exact. Of a node's attempts, the first 256 are timed, and then at least one in 64.
    """

    observes_isolated_children = True

    def __init__(self, meter: Meter) -> None:
        counter, histogram = meter.create_counter, meter.create_histogram
        if meter not in _item_counts:
            _item_counts[meter] = _ItemCounts(meter)
        self._items = _item_counts[meter]
        self._decisions = counter("npipeline.decisions", "{decision}", "Decisions on errors.")
        self._letters = counter("npipeline.dead_letters", "{letter}", "Dead letters stored.")
        self._circuits = counter("npipeline.circuit.changes", "{change}", "Breaker changes.")
        self._attempts = histogram(
            "npipeline.attempt.duration",
            "s",
            "The time of one attempt on an item.",
            explicit_bucket_boundaries_advisory=_SECONDS,
        )
        self._runs = histogram(
            "npipeline.run.duration",
            "s",
            "The time of one run.",
            explicit_bucket_boundaries_advisory=_SECONDS,
        )
        self._run: ContextVar[_MeasuredRun] = ContextVar("run")

    @hookimpl
    def npipeline_watch_node(self, node: NodeSpec) -> NodeWatcher | None:
        return _AttemptTimes(self, node.id) if node.is_item_node else None

    @hookimpl(trylast=True)
    def npipeline_run_started(self, context: PipelineContext, graph: PipelineGraph) -> None:
        self._items.start(context)
        scope = ExitStack()
        _set_within(scope, self._run, _MeasuredRun(graph.name, scope))

    @hookimpl(tryfirst=True)
    def npipeline_run_finished(
        self, context: PipelineContext, report: RunReport, error: BaseException | None
    ) -> None:
        run = self._run.get()
        with run.scope:
            self._items.finish(context, report)
            attributes = {_PIPELINE: run.pipeline_name, _OUTCOME: _outcome(report, error)}
            self._runs.record(report.duration, attributes)

    @hookimpl
    def npipeline_decision(self, failure: Failure, decision: ResilienceDecision) -> None:
        attributes = self._about(failure.node_id, failure.error)
        self._decisions.add(1, attributes | {_DECISION: str(decision.action)})

    @hookimpl
    def npipeline_dead_lettered(self, letter: DeadLetter) -> None:
        self._letters.add(1, self._about(letter.decision_node_id, letter.error))

    @hookimpl
    def npipeline_circuit_changed(self, node_id: str, state: CircuitState) -> None:
        self._circuits.add(1, self._about(node_id) | {_CIRCUIT: str(state)})

    def _about(self, node_id: str, error: BaseException | None = None) -> dict[str, str]:
        attributes = {_PIPELINE: self._run.get().pipeline_name, _NODE: node_id}
        return attributes if error is None else attributes | {_ERROR: _type_name(error)}


class _AttemptTimes(NodeWatcher):
    sample_every = 64

    def __init__(self, plugin: MetricsPlugin, node_id: str) -> None:
        self._plugin = plugin
        self._node_id = node_id
        self._began: dict[int, float] = {}

    async def before(self, attempt: Attempt) -> None:
        if attempt.phase == "item":
            self._began[id(attempt)] = attempt.context.clock.monotonic()

    async def after(self, attempt: Attempt, error: BaseException | None) -> None:
        if id(attempt) in self._began:
            seconds = attempt.context.clock.monotonic() - self._began.pop(id(attempt))
            self._plugin._attempts.record(seconds, self._plugin._about(self._node_id, error))


def _set_within(scope: ExitStack, variable: ContextVar[T], value: T) -> None:
    scope.callback(variable.reset, variable.set(value))


def _mark_failed(span: trace.Span, error: BaseException | None) -> None:
    if error is not None:
        span.set_attribute(_ERROR, _type_name(error))
        span.set_status(trace.StatusCode.ERROR)


def _is_cancellation(error: BaseException | None) -> bool:
    return isinstance(error, asyncio.CancelledError | PipelineCancelledError)


def _outcome(report: RunReport, error: BaseException | None) -> str:
    if error is None:
        return "stopped" if report.stopped else "completed"
    return "cancelled" if _is_cancellation(error) else "failed"


def _type_name(error: BaseException) -> str:
    cls = type(error)
    return f"{cls.__module__}.{cls.__qualname__}".removeprefix("builtins.")
