"""What each safety feature costs, against the hand-written loop. No peer is imported."""

import itertools
import tempfile
from pathlib import Path

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from peers import ASYNC_STEPS, NUMBERS, RETRY, STEPS, await_loop, ours, plain_loop
from timing import compare, print_machine

from npipeline import CircuitBreakerOptions, PipelineContext, PipelineRunner
from npipeline.telemetry import MetricsPlugin


def line(steps=STEPS, *, source=None, second=None, context=None, plugins=()):
    """`source` and `second` are the options of the source, and of the second of the steps."""
    output = []

    def pipeline(builder, context):
        options = [{}, second or {}, {}]
        builder.connect(
            builder.add_source(NUMBERS, **source or {}),
            *(builder.add_transform(step, **own) for step, own in zip(steps, options, strict=True)),
            builder.add_sink(output.append),
        )

    PipelineRunner(plugins=plugins).run(pipeline, context)
    return output


def with_metrics():
    meter = MeterProvider(metric_readers=[InMemoryMetricReader()]).get_meter("benchmark")
    return line(plugins=[MetricsPlugin(meter)])


if __name__ == "__main__":
    print_machine()
    with tempfile.TemporaryDirectory() as folder:
        stores = (Path(folder, f"{number}.db") for number in itertools.count())
        times = compare(
            f"Three cheap sync steps over {len(NUMBERS):,} items",
            {
                "a for loop": plain_loop,
                "plain": line,
                "with policies": lambda: ours(NUMBERS, STEPS, policy=RETRY),
                "in a composite": lambda: ours(NUMBERS, STEPS, depth=1),
                "on_settled=": lambda: line(source={"on_settled": lambda item, fate: None}),
                "a breaker on one node": lambda: line(
                    second={"circuit_breaker": CircuitBreakerOptions()}
                ),
                "a checkpoint": lambda: line(context=PipelineContext(checkpoint=next(stores))),
                "MetricsPlugin": with_metrics,
            },
        )
    print(f"  MetricsPlugin: {times['MetricsPlugin'] / len(NUMBERS) * 1e6:.2f} µs an item in all")
    compare(
        "The same, async",
        {
            "an await loop": await_loop,
            "plain": lambda: line(ASYNC_STEPS),
            "timeout= on one node": lambda: line(ASYNC_STEPS, second={"timeout": 5}),
        },
    )
