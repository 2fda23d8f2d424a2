"""How long `explore()` takes on five nodes and twenty items, and an hour of backoff."""

import time

from npipeline import Backoff, ResiliencePolicyBuilder
from pytest_npipeline import PipelineTestHarness

POLICY = (
    ResiliencePolicyBuilder()
    .on(TimeoutError)
    .retry(3, Backoff.fixed(1200), then="dead_letter")
    .build()
)


def pipeline(builder, context):
    builder.connect(
        builder.add_source([{"id": number, "total": 5 * number} for number in range(20)], "read"),
        builder.add_filter(lambda order: order["total"] >= 0, "valid"),
        builder.add_transform(lambda order: {**order, "tax": 1}, "enrich", policy=POLICY),
        builder.add_transform(lambda order: (order["id"], order["total"]), "row"),
        builder.add_sink(print, "save", policy=POLICY, idempotent=True),
    )


def best(work):
    times = []
    for _ in range(5):
        start = time.perf_counter()
        result = work()
        times.append(time.perf_counter() - start)
    return min(times), result


if __name__ == "__main__":
    harness = PipelineTestHarness(pipeline).with_mock_sinks()
    seconds, report = best(lambda: harness.explore().should_be_safe())
    print(f"sweep of 5 nodes and 20 items: {report.runs} runs in {seconds:.2f} s")
    seconds, result = best(harness.with_fault("enrich", error=TimeoutError, times=3).run)
    print(f"{result.duration:.0f} s of backoff: {seconds * 1000:.1f} ms")
