"""What a sweep costs: the `explore` marker on 3 and on 200 items, `explore()`, and backoff."""

import itertools
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from npipeline import Backoff, ResiliencePolicyBuilder
from pytest_npipeline import PipelineTestHarness

POLICY = (
    ResiliencePolicyBuilder()
    .on(TimeoutError)
    .retry(3, Backoff.fixed(1200), then="dead_letter")
    .build()
)
TEST = """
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
        if LINES == 2:
            await ledger.put(order["id"], "paid")

    def payments(builder, context):
        orders = builder.add_source([{"id": n, "total": 5 * n} for n in range(ITEMS)], "read")
        builder.connect(orders, builder.add_sink(pay, "pay", policy=RETRY))

    harness = pipeline_harness(payments).with_dependency(gateway, "gateway")
    harness = harness.with_dependency(ledger, "ledger") if LINES == 2 else harness
    harness.run().should_be_successful()
    assert sorted(gateway.rows) == list(range(ITEMS))
"""
# This times the test alone, without pytest's start and collection.
CONFTEST = """
import time
import pytest

@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol():
    start = time.process_time()
    result = yield
    print(f"the test took {time.process_time() - start} s")
    return result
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


def cost_of_the_marker(lines, items):
    """Return the trials, and the least CPU seconds of the test alone and of the pytest command."""
    alone, whole = [], []
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_it.py").write_text(
            f"LINES, ITEMS = {lines}, {items}{TEST}", encoding="utf-8"
        )
        Path(folder, "conftest.py").write_text(CONFTEST, encoding="utf-8")
        command = [sys.executable, "-m", "pytest", "-q", "-p", "pytest_npipeline.plugin"]
        environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        for _ in range(3):
            before = sum(os.times()[2:4])
            output = subprocess.check_output(command, cwd=folder, env=environment, text=True)
            whole.append(sum(os.times()[2:4]) - before)
            alone.append(float(re.search(r"the test took (\S+) s", output)[1]))
    return int(re.search(r"in (\d+) trials", output)[1]), min(alone), min(whole)


if __name__ == "__main__":
    for lines, items in itertools.product((1, 2), (3, 200)):
        trials, alone, whole = cost_of_the_marker(lines, items)
        print(
            f"the marker on {lines} calling lines and {items} items: {trials} trials, "
            f"{alone:.2f} s of CPU in the test, {whole:.2f} s in the pytest command"
        )
    harness = PipelineTestHarness(pipeline).with_mock_sinks()
    seconds, report = best(lambda: harness.explore().should_be_safe())
    print(f"sweep of 5 nodes and 20 items: {report.runs} runs in {seconds:.2f} s")
    seconds, result = best(harness.with_fault("enrich", error=TimeoutError, times=3).run)
    print(f"{result.duration:.0f} s of backoff: {seconds * 1000:.1f} ms")
