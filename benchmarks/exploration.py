"""What a sweep costs: a trial of the `explore` marker, `explore()` on five nodes, and backoff."""

import contextlib
import io
import re
import tempfile
import time
from pathlib import Path

import pytest

from npipeline import Backoff, ResiliencePolicyBuilder
from pytest_npipeline import PipelineTestHarness

POLICY = (
    ResiliencePolicyBuilder()
    .on(TimeoutError)
    .retry(3, Backoff.fixed(1200), then="dead_letter")
    .build()
)
SMALL_TEST = """
import pytest
from npipeline import ResiliencePolicyBuilder

RETRY = ResiliencePolicyBuilder().on(ConnectionError).retry(3).build()

class Store:
    def __init__(self):
        self.rows = {}

    async def put(self, key, value):
        self.rows[key] = value

@pytest.mark.explore
def test_payments(pipeline_harness):
    gateway, ledger = Store(), Store()

    async def pay(order):
        await gateway.put(order["id"], order["total"])
        await ledger.put(order["id"], "paid")

    def payments(builder, context):
        orders = builder.add_source([{"id": n, "total": 5 * n} for n in (1, 2, 3)], "read")
        builder.connect(orders, builder.add_sink(pay, "pay", policy=RETRY))

    harness = pipeline_harness(payments).with_dependency(gateway, "gateway")
    harness.with_dependency(ledger, "ledger").run().should_be_successful()
    assert sorted(gateway.rows) == sorted(ledger.rows) == [1, 2, 3]
"""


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


class CpuTimer:
    """A pytest plugin that times the one test, without pytest's start and collection."""

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self):
        start = time.process_time()
        try:
            return (yield)
        finally:
            self.seconds = time.process_time() - start


def cost_of_a_trial():
    """The number of trials, and the least CPU seconds for each, with its reruns."""
    costs = []
    with tempfile.TemporaryDirectory() as folder:
        test = Path(folder, "test_small.py")
        test.write_text(SMALL_TEST, encoding="utf-8")
        for _ in range(3):
            timer, output = CpuTimer(), io.StringIO()
            with contextlib.redirect_stdout(output):
                code = pytest.main([str(test), "-q", "-p", "no:cacheprovider"], [timer])
            if code != pytest.ExitCode.OK:
                raise SystemExit(output.getvalue())
            trials = int(re.search(r"in (\d+) trials", output.getvalue())[1])
            costs.append(timer.seconds / trials)
    return trials, min(costs)


if __name__ == "__main__":
    trials, seconds = cost_of_a_trial()
    print(f"the marker on a small test: {trials} trials, {seconds * 1000:.1f} ms of CPU each")
    harness = PipelineTestHarness(pipeline).with_mock_sinks()
    seconds, report = best(lambda: harness.explore().should_be_safe())
    print(f"sweep of 5 nodes and 20 items: {report.runs} runs in {seconds:.2f} s")
    seconds, result = best(harness.with_fault("enrich", error=TimeoutError, times=3).run)
    print(f"{result.duration:.0f} s of backoff: {seconds * 1000:.1f} ms")
