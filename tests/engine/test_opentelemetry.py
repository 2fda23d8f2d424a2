import asyncio
import itertools

import pytest
from engine_kit import Drain, Flaky, failure, line, nest, on, passing, refusing, run, step, sub
from opentelemetry import trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from npipeline import (
    CircuitBreakerOptions,
    CompositeContextConfiguration,
    ConfigurationError,
    InMemoryDeadLetterSink,
    PipelineCancelledError,
    PipelineContext,
    PipelineRunner,
    hookimpl,
)
from npipeline.telemetry import MetricsPlugin, TracingPlugin

pytestmark = pytest.mark.usefixtures("no_complaints")


@pytest.fixture
def no_complaints(caplog):
    """OpenTelemetry reports misuse, such as a context detached in another task, only in its log."""
    yield
    assert [r for r in caplog.get_records("call") if r.name.startswith("opentelemetry")] == []


class Spans:
    def __init__(self):
        self._exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
        provider.add_span_processor(SimpleSpanProcessor(self._exporter))
        self.tracer = provider.get_tracer("test")

    def all(self):
        return self._exporter.get_finished_spans()

    def named(self, name):
        return [span for span in self.all() if span.name == name]

    def parent(self, span):
        return span.parent and next(s for s in self.all() if s.context == span.parent)

    def parents(self):
        return {(span.name, span.parent and self.parent(span).name) for span in self.all()}


class Metrics:
    def __init__(self):
        self.reader = InMemoryMetricReader()
        self.meter = MeterProvider([self.reader], shutdown_on_exit=False).get_meter("test")
        self.plugin = MetricsPlugin(self.meter)

    def points(self, name, *keys):
        [resource] = self.reader.get_metrics_data().resource_metrics
        return {
            tuple(point.attributes.get(key) for key in keys): point
            for metric in resource.scope_metrics[0].metrics
            if metric.name == name
            for point in metric.data.data_points
        }

    def counts(self, name, key="npipeline.node.id"):
        return {value: point.value for (value,), point in self.points(name, key).items()}


@pytest.fixture
def spans():
    return Spans()


@pytest.fixture
def metrics():
    return Metrics()


def troubled():
    """One retry, one dead letter and one opening of the breaker."""
    return line(
        ["bad", "good"],
        step(
            refusing("bad"),
            policy=on(ValueError).retry(1, backoff=3, then="dead_letter").build(),
            circuit_breaker=CircuitBreakerOptions(failure_threshold=2),
        ),
    )


@pytest.mark.parametrize("observed", [True, False])
def test_a_tracer_is_all_it_takes_to_get_a_tree_of_spans(spans, observed):
    configuration = CompositeContextConfiguration(inherit_execution_observer=observed)
    definition = line([1], nest(sub(step(str)), context_configuration=configuration))

    with spans.tracer.start_as_current_span("caller"):
        report = run(definition, tracer=spans.tracer)

    assert spans.parents() == {
        ("caller", None),
        ("pipeline main", "caller"),
        *((f"node {name}", "pipeline main") for name in ("read", "child", "save")),
        *((f"node child::{name}", "node child") for name in ("input", "step", "output")),
        ("item child", "node child"),
        ("item child::step", "item child"),
        ("item save", "node save"),
    }
    assert dict(spans.named("pipeline main")[0].attributes) == {
        "npipeline.pipeline.name": "main",
        "npipeline.run.id": report.run_id,
        "npipeline.outcome": "completed",
    }


def test_a_node_span_has_the_counts_and_an_event_for_each_decision(spans):
    run(troubled(), tracer=spans.tracer, dead_letter_sink=InMemoryDeadLetterSink())

    [node] = spans.named("node step")
    counts = {"kind": "transform", "status": "completed", "received": 2, "dead_lettered": 1}
    assert {name: node.attributes[f"npipeline.node.{name}"] for name in counts} == counts
    assert [tuple(event.attributes.values()) for event in node.events] == [
        ("retry", 1, "ValueError", 3),
        ("open",),
        ("dead_letter", 2, "ValueError", 0),
        ("half_open",),
        ("closed",),
    ]
    assert [
        (span.attributes["npipeline.attempt"], span.attributes.get("error.type"), span.status.is_ok)
        for span in spans.named("item step")
    ] == [(1, "ValueError", False), (2, "ValueError", False), (1, None, True)]
    assert node.status.is_ok


@pytest.mark.parametrize("in_thread", [False, True])
def test_a_nodes_own_spans_belong_to_its_item_under_concurrency(spans, in_thread):
    def call(item):
        spans.tracer.start_span("request").end()

    async def call_later(item):
        await asyncio.sleep(0)
        call(item)

    child = sub(step(call if in_thread else call_later, concurrency=3))
    run(line(range(6), nest(child, concurrency=3)), tracer=spans.tracer)

    attempts = [spans.parent(span) for span in spans.named("request")]
    assert {span.name for span in attempts} == {"item child::step"}
    assert len({spans.parent(span).context.span_id for span in attempts}) == 6


async def test_runs_that_share_a_plugin_have_a_trace_each_and_leave_no_span_current(spans):
    async def pause(item):
        await asyncio.sleep(0)

    runner = PipelineRunner(plugins=[TracingPlugin(spans.tracer)])
    definition = line([1, 2], step(pause))

    await asyncio.gather(runner.run_async(definition), runner.run_async(definition))
    await runner.run_async(definition)

    traces = [span.context.trace_id for span in spans.all()]
    assert [traces.count(trace_id) for trace_id in set(traces)] == [8, 8, 8]
    assert trace.get_current_span() is trace.INVALID_SPAN


def test_a_failed_run_marks_the_node_and_the_run(spans):
    failure(line([1], step(Flaky(asyncio.QueueFull))), tracer=spans.tracer)

    failed = {span.name for span in spans.all() if not span.status.is_ok}
    assert failed == {"item step", "node step", "pipeline main"}
    attributes = spans.named("pipeline main")[0].attributes
    assert attributes["error.type"] == "asyncio.queues.QueueFull"
    assert (attributes["npipeline.node.id"], attributes["npipeline.outcome"]) == ("step", "failed")


def test_a_stop_or_cancellation_is_no_error(spans):
    def endless(end):
        return line(itertools.count(), step(lambda item, context: end(context)))

    run(endless(PipelineContext.request_stop), tracer=spans.tracer)
    with pytest.raises(PipelineCancelledError):
        run(endless(lambda context: context.cancellation_token.cancel()), tracer=spans.tracer)

    assert [
        (span.attributes["npipeline.outcome"], span.status.is_ok)
        for span in spans.named("pipeline main")
    ] == [("stopped", True), ("cancelled", True)]


@pytest.mark.parametrize("hook", ["run_started", "node_started", "node_finished", "run_finished"])
async def test_another_plugins_error_leaves_no_span_open(spans, hook):
    broken = type("Broken", (), {f"npipeline_{hook}": hookimpl(lambda self: 1 / 0)})

    with pytest.raises(Exception, match="division by zero"):
        await PipelineRunner(plugins=[broken()]).run_async(
            line([1]), PipelineContext(tracer=spans.tracer)
        )

    assert trace.get_current_span() is trace.INVALID_SPAN
    assert len(spans.named("pipeline main")) == (hook != "run_started")


@pytest.mark.parametrize(("limit", "expected"), [(0, 0), (2, 2), (None, 1001)])
def test_a_plugin_of_ones_own_sets_the_limit_of_item_spans(spans, limit, expected):
    plugin = TracingPlugin(spans.tracer, max_item_spans=limit)

    run(line(range(1001)), tracer=spans.tracer, plugins=[plugin])

    assert len(spans.named("item save")) == expected
    assert [s.attributes["npipeline.node.emitted"] for s in spans.named("node save")] == [1001]


def test_by_default_a_node_has_a_thousand_item_spans_at_most(spans):
    run(line(range(1001)), tracer=spans.tracer)

    assert len(spans.named("item save")) == 1000
    with pytest.raises(ConfigurationError, match="max_item_spans"):
        TracingPlugin(spans.tracer, max_item_spans=-1)


def test_tracing_works_in_the_harness(spans, pipeline_harness):
    harness = pipeline_harness(line([1], step(str))).with_context(tracer=spans.tracer)

    harness.with_fault("step", error=OSError).run().should_fail(OSError)

    assert spans.named("item step")[0].attributes["error.type"] == "OSError"


def test_metrics_count_items_decisions_letters_and_breaker_changes(metrics):
    run(troubled(), plugins=[metrics.plugin], dead_letter_sink=InMemoryDeadLetterSink())

    assert metrics.counts("npipeline.items.received") == {"read": 2, "step": 2, "save": 1}
    assert metrics.counts("npipeline.items.emitted") == {"read": 2, "step": 1, "save": 1}
    assert metrics.counts("npipeline.decisions", "npipeline.decision") == {
        "retry": 1,
        "dead_letter": 1,
    }
    assert metrics.counts("npipeline.dead_letters", "error.type") == {"ValueError": 1}
    changes = metrics.counts("npipeline.circuit.changes", "npipeline.circuit.state")
    assert changes == {"open": 1, "half_open": 1, "closed": 1}


def test_metrics_time_attempts_and_runs(metrics, pipeline_harness):
    async def slow(item):
        await asyncio.sleep(2)

    definition = line([1, 2], step(slow, policy=on(OSError).retry(1, backoff=10).build()))
    harness = pipeline_harness(definition).with_plugin(metrics.plugin)

    harness.with_fault("step", error=OSError, phase="after").run().should_be_successful()

    attempts = metrics.points("npipeline.attempt.duration", "npipeline.node.id")
    assert set(attempts) == {("step",), ("save",)}
    [(labels, run_time)] = metrics.points(
        "npipeline.run.duration", "npipeline.pipeline.name", "npipeline.outcome"
    ).items()
    assert (labels, run_time.sum) == (("main", "completed"), pytest.approx(16))
    points = metrics.points("npipeline.attempt.duration", "npipeline.node.id", "error.type")
    assert sum(p.sum for key, p in points.items() if key[0] == "step") == pytest.approx(6)


def test_failed_attempts_are_timed_apart(metrics):
    run(troubled(), plugins=[metrics.plugin], dead_letter_sink=InMemoryDeadLetterSink())

    points = metrics.points("npipeline.attempt.duration", "npipeline.node.id", "error.type")
    assert (points["step", "ValueError"].count, points["step", None].count) == (2, 1)


@pytest.mark.parametrize(("items", "least", "most"), [(256, 256, 256), (6656, 356, 1000)])
def test_durations_are_sampled_after_the_first_256_and_counts_stay_exact(
    metrics, items, least, most
):
    run(line(range(items), step(abs)), plugins=[metrics.plugin])

    timed = metrics.points("npipeline.attempt.duration", "npipeline.node.id")["step",]
    assert least <= timed.count <= most
    assert metrics.counts("npipeline.items.received")["step"] == items


def test_counts_are_there_while_the_run_goes_on(metrics):
    seen = []

    def look(item):
        seen.append(metrics.counts("npipeline.items.received")["save"])

    run(line([1, 2, 3], sink=look), plugins=[metrics.plugin])

    assert seen == [1, 2, 3]


def test_counts_agree_with_the_report_for_every_kind_of_node_and_add_up_over_runs(metrics):
    definition = line(
        range(7),
        lambda b: b.add_filter(bool),
        lambda b: b.add_batch(4),
        nest(sub(lambda b: b.add_unbatch())),
        nest(sub(lambda b: b.add_stream_transform(passing), whole_stream=True), "whole"),
        lambda b: b.add_aggregate(key=lambda n: n % 2, initial=0, accumulate=max),
        sink=Drain,
    )

    run(definition, plugins=[metrics.plugin])
    nodes = run(definition, plugins=[MetricsPlugin(metrics.meter)]).nodes

    for count in ("received", "emitted"):
        expected = {name: 2 * getattr(node, count) for name, node in nodes.items()}
        assert metrics.counts(f"npipeline.items.{count}") == expected


def test_no_item_gets_into_telemetry_even_through_an_errors_message(spans, metrics):
    policy = on(ValueError).retry(1, then="dead_letter").build()
    definition = line(
        ["card-4111", "7"], step(int, policy=policy), step(Flaky(OSError("card")), "b")
    )

    failure(
        definition,
        tracer=spans.tracer,
        plugins=[metrics.plugin],
        dead_letter_sink=InMemoryDeadLetterSink(),
    )

    for exported in (
        "".join(span.to_json() for span in spans.all()),
        metrics.reader.get_metrics_data().to_json(),
    ):
        assert "ValueError" in exported
        assert "card" not in exported
