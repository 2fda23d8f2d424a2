"""When checkpoints are taken, and what they do and do not wait for."""

import asyncio
import threading

import pytest
from job_kit import Job, Once, crash_on
from runtime_kit import Failing, discard, line, now, on, slow, step

from npipeline import (
    Backoff,
    Checkpoint,
    CircuitBreakerOptions,
    FailedItem,
    PipelineContext,
    PipelineRunner,
    Position,
    RateLimit,
    hookimpl,
)
from npipeline.extend.checkpoints import MemoryStore


def ticking(count, seconds=1):
    async def ticks(*, position):
        for number in range(position or 0, count):
            await asyncio.sleep(seconds)
            yield number
            yield Position(number + 1)

    return ticks


def test_one_is_taken_after_each_interval_and_at_the_end():
    job = Job(line(ticking(5, seconds=2), sink=discard), every=4.5)
    job.run()
    assert job.times_of("done") == [4.5, 10]


def test_an_idle_run_takes_none():
    job = Job(line(ticking(2, seconds=1000), sink=discard), every=5)
    job.run()
    assert job.times_of("done") == [5, 1005, 2000]


@pytest.mark.parametrize("items", [range(10), list(range(10))], ids=["range", "list"])
def test_only_the_items_since_the_last_count_come_again(items):
    saved = []
    job = Job(line(items, step("transform", crash_on(8)), sink=saved.append), every_items=3)
    job.crash()
    job.run()
    assert saved == [0, 1, 2, 3, 4, 5, 6, 7, 6, 7, 8, 9]


def test_it_waits_for_an_attempt_under_way():
    job = Job(line([1, 2], sink=slow(60)), every=5)
    job.run()
    assert job.times_of("done")[0] == 60


@pytest.mark.parametrize(
    "options",
    [
        {"policy": on(OSError).retry(3, Backoff.fixed(3600)).build()},
        {"rate_limit": RateLimit(1, per=3600)},
        {
            "policy": on(OSError).retry(3, Backoff.fixed(0)).build(),
            "circuit_breaker": CircuitBreakerOptions(failure_threshold=1, open_duration=500),
        },
    ],
    ids=["backoff", "rate limit", "breaker"],
)
@pytest.mark.parametrize("concurrency", [1, 2])
def test_a_waiting_item_is_saved_as_it_arrived_and_holds_up_nobody(options, concurrency):
    once, failing = Once(), Failing(*([1] if "policy" in options else []))

    def mark(item):
        item["marks"] += 1
        return failing.check(item["n"]), item["marks"]

    def define(b, context):
        items = [{"n": n, "marks": 0} for n in range(3)]
        marking = step("transform", mark, "mark", concurrency=concurrency, **options)
        line(items, marking, sink=once.sink())(b, context)

    job = Job(define, every=5)
    job.crash("done", 1)
    assert job.times_of("done") == [5]
    job.run()
    assert once.items == [(0, 1), (1, 1), (2, 1)]


async def slow_stream(items):
    async for item in items:
        await asyncio.sleep(1)
        yield item


SLOW_QUEUES = {
    "flat map": [step("batch", 50, "all"), step("unbatch"), step("transform", slow(1))],
    "pool": [step("transform", slow(2), concurrency=2)],
    "one key": [step("transform", slow(1), concurrency=8, order_by=lambda _: 0)],
    "stream node": [step("stream_transform", slow_stream, stateless=True)],
}


@pytest.mark.parametrize("steps", SLOW_QUEUES.values(), ids=SLOW_QUEUES)
def test_it_does_not_wait_for_a_slow_queue_to_empty(steps):
    once = Once()
    job = Job(lambda *both: line(range(50), *steps, sink=once.sink())(*both), every=5)
    job.crash("done", 2)
    assert job.times_of("done") == [6, 12]
    job.run()
    assert once.items == list(range(50))
    assert job.times_of("done")[-1] == 38


def test_it_does_wait_for_a_queue_that_it_cannot_store():
    unstorable = step("transform", lambda _: threading.Lock())
    job = Job(line(range(20), unstorable, *SLOW_QUEUES["pool"], sink=discard), every=5)
    assert job.run().nodes["sink"].received == 20
    assert min(job.times_of("done")) == 20


def test_a_stop_saves_an_item_in_its_backoff_and_ends_the_run():
    saved, failing = [], Failing(1)

    def check(item, context):
        asyncio.get_running_loop().call_at(7, context.request_stop)
        return failing.check(item)

    retry = on(OSError).retry(3, Backoff.fixed(3600)).build()
    job = Job(line(range(3), step("transform", check, policy=retry), sink=saved.append), every=60)
    report = job.run()
    assert (report.stopped, report.duration, saved) == (True, 7, [0])
    assert not job.run().stopped
    assert saved == [0, 1, 2]


@pytest.mark.parametrize("branches", [False, True])
def test_such_a_stop_lets_a_payment_in_another_branch_of_the_child_finish(branches):
    paid = []

    def fail(item, context):
        asyncio.get_running_loop().call_at(1, context.request_stop)
        raise OSError

    def child(b, context):
        first, retry = b.add_composite_input(), on(OSError).retry(3, Backoff.fixed(3600)).build()
        if branches:
            b.connect(first, b.add_sink(slow(5, paid.append), "pay"))
        b.connect(first, b.add_transform(fail, policy=retry), b.add_composite_output())

    report = Job(line([1], step("composite", child, idempotent=False), sink=discard)).run()
    assert (report.stopped, report.duration, paid) == (True, *((5, [1]) if branches else (1, [])))


def test_it_does_not_wait_for_a_blocking_source_that_is_idle():
    saved, is_saved = [], threading.Event()

    def tail(*, position):
        yield from ("first", Position(1))
        assert is_saved.wait(10)

    class Watch:
        @hookimpl
        def npipeline_checkpoint_step(self, step):
            if step == "done" and saved:
                is_saved.set()

    context = PipelineContext(checkpoint=Checkpoint(MemoryStore(), every=0.01))
    PipelineRunner(plugins=[Watch()]).run(line(tail, sink=saved.append, blocking=True), context)
    assert saved == ["first"]


def test_max_in_flight_takes_one_instead_of_failing():
    settled, batches = [], []

    def settle(item, fate):
        settled.append((item, now()))

    options = {"on_settled": settle, "max_in_flight": 2}
    Job(line(range(5), step("batch", 100, "all"), sink=batches.append, **options)).run()
    assert (settled, batches) == ([(n, 0) for n in range(5)], [[0, 1, 2, 3, 4]])


def test_a_page_of_bad_items_does_not_hang_at_max_in_flight():
    def page(*, position):
        yield from (FailedItem(n, ValueError()) for n in range(5))

    skip = on(ValueError).skip().build()
    options = {"on_settled": lambda item, fate: None, "max_in_flight": 2, "policy": skip}
    assert Job(line(page, sink=discard, **options)).run().nodes["source"].skipped == 5


def test_a_stream_node_that_times_its_read_out_is_saved_only_between_steps():
    once = Once()

    class Bursts:
        def __init__(self):
            self.held = []

        async def __call__(self, items):
            while True:
                try:
                    async with asyncio.timeout(0.5):
                        item = await anext(items)
                    self.held += [(item, n) for n in range(100)]
                except TimeoutError:
                    burst, self.held = self.held, []
                    for item in burst:
                        yield item
                except StopAsyncIteration:
                    return

        def snapshot(self):
            return self.held

        def restore(self, held):
            self.held = held

    async def source(*, position):
        for item in ["a", Position(1)] if position is None else []:
            yield item
        await asyncio.sleep(3)

    def define(b, context):
        retry = on(OSError).retry(3, Backoff.fixed(3600)).build()
        waits = step("transform", lambda item: failing.check(item), policy=retry)
        bursts = step("stream_transform", Bursts(), "bursts")
        line(source, bursts, waits, sink=once.sink())(b, context)

    failing, job = Failing(("a", 0)), Job(define, every=1)
    job.crash("done", 1)
    job.run()
    assert once.items == [("a", n) for n in range(100)]
