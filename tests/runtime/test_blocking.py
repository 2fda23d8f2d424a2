"""Blocking code starves no other task. Time here is a counter that the blocking calls advance."""

import asyncio
import itertools
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from runtime_kit import discard, for_ever, line, on, run, run_failing, step, sub_pipeline

from npipeline import ConfigurationError, PipelineExecutionError, PipelineRunner


@pytest.fixture
def block(monkeypatch):
    """`block(seconds)` is a call that takes so long, for the engine and for asyncio."""
    real, skipped = time.monotonic, [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: real() + skipped[0])

    def block(seconds, item=None):
        skipped[0] += seconds
        return item

    return block


def turns_of_a_neighbour(pipeline, observe):
    """What `observe` gave each time that another task had the loop."""

    async def main():
        running, seen = asyncio.create_task(PipelineRunner().run_async(pipeline)), []
        while not running.done():
            seen.append(observe())
            await asyncio.sleep(0)
        await running
        return seen

    return asyncio.run(main())


def longest_gap(counts):
    return max(later - earlier for earlier, later in itertools.pairwise(counts))


async def passing(work, items):
    async for item in items:
        yield work(item)


SLOW_PARTS = {
    "a line of nodes": lambda work: [step("transform", work)] * 5,
    "a child": lambda work: [step("composite", sub_pipeline(*[step("transform", work)] * 5))],
    "an aggregate": lambda work: [step("aggregate", initial=0, accumulate=lambda n, x: work(x))],
    "a stream node": lambda work: [step("stream_transform", lambda items: passing(work, items))],
}


@pytest.mark.parametrize("part", SLOW_PARTS.values(), ids=SLOW_PARTS)
def test_other_tasks_get_the_loop_between_slow_calls(block, part):
    calls = []
    pipeline = line(range(50), *part(lambda n: calls.append(n) or block(0.1, n)), sink=discard)
    assert longest_gap(turns_of_a_neighbour(pipeline, lambda: len(calls))) <= 2


@pytest.mark.parametrize("source", [range, lambda n: iter(range(n))])
def test_quick_items_that_turn_slow_do_not_use_up_a_stride(source):
    slow_calls, threads = [], set(threading.enumerate())

    def work(number):
        if number >= 5000:
            slow_calls.append(number)
            deadline = time.perf_counter() + 0.001
            while time.perf_counter() < deadline:
                pass

    pipeline = line(source(5400), sink=work)
    # A stride is 256 items or more, and the thread that ends one wakes every 20.
    assert longest_gap(turns_of_a_neighbour(pipeline, lambda: len(slow_calls))) < 200
    assert set(threading.enumerate()) <= threads


async def three_short_waits(item):
    for _ in range(3):
        await asyncio.sleep(0.001)


def test_another_nodes_blocking_is_not_held_against_a_timeout(block):
    def pipeline(b, context):
        source = b.add_source(block(4, n) for n in range(8))
        b.connect(source, b.add_sink(three_short_waits, concurrency=4, timeout=5))

    assert PipelineRunner().run(pipeline).nodes["three_short_waits"].emitted == 8


@pytest.mark.parametrize("at_first", [True, False])
def test_a_nodes_own_blocking_is(block, at_first):
    async def call(item):
        if not at_first:
            await asyncio.sleep(0)
        block(6)
        await asyncio.sleep(0.05)

    with pytest.raises(PipelineExecutionError, match="timeout of 5 s"):
        PipelineRunner().run(line([1], step("transform", call, timeout=5), sink=discard))


def test_a_timeout_takes_a_lambda_that_returns_a_coroutine():
    hanging = step("transform", lambda item: for_ever(), "node", timeout=5)
    run_failing(line([1], hanging, sink=discard), TimeoutError, "node")
    sync = step(
        "transform", lambda item: item, "node", timeout=5, policy=on(Exception).skip().build()
    )
    run_failing(line([1], sync, sink=discard), ConfigurationError, "node")


class Database:
    """Usable only in the thread that entered it, and only where no loop runs."""

    def __enter__(self):
        self.connection = sqlite3.connect(":memory:")

    def __exit__(self, *details):
        self.connection.close()

    def __call__(self, number):
        asyncio.run(asyncio.sleep(0))
        return self.connection.execute("select ? + 1", [number]).fetchone()[0]


class Rows(Database):
    def __call__(self):
        for number in range(600):
            yield Database.__call__(self, number) if number < 3 else number + 1


@pytest.mark.parametrize("on_restart", [None, "replay"])
def test_blocking_code_has_one_thread_and_no_loop(on_restart):
    saved, acknowledged, rows = [], [], Rows()
    options = {"blocking": True, "on_restart": on_restart}
    if on_restart is None:
        options["on_settled"] = lambda n, fate: (
            n > 3 or acknowledged.append(Database.__call__(rows, n))
        )
    keep = step("filter", lambda n: n < 4)
    run(
        line(rows, keep, step("transform", Database(), blocking=True), sink=saved.append, **options)
    )
    assert (saved, acknowledged) == ([2, 3, 4], [] if on_restart else [2, 3, 4])


def test_what_a_blocking_source_read_before_its_error_is_delivered():
    def rows():
        yield from range(3)
        raise OSError

    saved = []
    run_failing(
        line(rows, sink=saved.append, blocking=True, on_restart="replay"), OSError, "source"
    )
    assert saved == [0, 1, 2]


def test_a_blocking_node_leaves_the_loop_to_others():
    released, saved = threading.Event(), []

    def pipeline(b, context):
        waiting = b.add_transform(lambda item: released.wait(10), blocking=True)
        b.connect(b.add_source([1]), waiting, b.add_sink(saved.append))
        b.connect(b.add_source([1]), b.add_sink(lambda item: released.set()))

    run(pipeline)
    assert saved == [True]


def where(item):
    return asyncio.run(asyncio.sleep(0, threading.current_thread().name))


@pytest.mark.parametrize("nested", [False, True])
def test_a_sync_node_on_an_executor_runs_in_the_workers_thread_with_no_loop(nested):
    saved, kind = [], "composite" if nested else "transform"
    with ThreadPoolExecutor(1, "worker") as pool:
        node = step(
            kind, sub_pipeline(step("transform", where)) if nested else where, executor=pool
        )
        PipelineRunner().run(line([1], node, sink=saved.append))
    assert saved == ["worker_0"]


@pytest.mark.skipif(not hasattr(asyncio, "eager_task_factory"), reason="needs Python 3.12")
@pytest.mark.parametrize("options", [{}, {"concurrency": 3}])
def test_a_run_under_eager_tasks_fails_and_succeeds_as_any_other(options):
    async def invert(number):
        return 1 / number

    async def main(items):
        asyncio.get_running_loop().set_task_factory(asyncio.eager_task_factory)
        middle = step("transform", invert, **options), step("batch", 2)
        async with asyncio.timeout(10):
            await PipelineRunner().run_async(line(items, *middle, sink=saved.extend))

    saved = []
    asyncio.run(main([1, 2, 4]))
    assert saved == [1, 0.5, 0.25]
    with pytest.raises(PipelineExecutionError, match="ZeroDivisionError"):
        asyncio.run(main([1, 0]))
