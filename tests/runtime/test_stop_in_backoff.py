"""With no checkpoint, a stop ends a backoff if the item's source will give the item again."""

import asyncio

import httpx
import pytest
from runtime_kit import for_ever, line, on, pass_on, run, step, sub_pipeline

from npipeline import Backoff, CircuitBreakerOptions, PipelineExecutionError

RETRY = on(OSError).retry(1, backoff=600).build()


class Worker:
    """Reads 0 to 5, and is stopped after a second. Its first call on 2 fails."""

    def __init__(self, stop_at=1):
        self.stop_at, self.called, self.saved, self.acknowledged = stop_at, [], [], []

    async def read(self, context):
        asyncio.get_running_loop().call_later(self.stop_at, context.request_stop)
        for number in range(6):
            yield number
        await for_ever()

    async def call(self, number):
        self.called.append(number)
        await asyncio.sleep(0.1)
        if number == 2 and self.called.count(2) == 1:
            raise OSError
        return number

    def acknowledge(self, number, fate):
        self.acknowledged.append(number)

    def run(self, *steps, **options):
        pipeline = line(self.read, *steps, sink=self.saved.append, on_settled=self.acknowledge)
        return run(pipeline, **options)


def two_branches(call):
    def child(b, context):
        start = b.add_composite_input()
        b.connect(start, b.add_sink(call, policy=RETRY, concurrency=2))
        b.connect(start, b.add_composite_output())

    return child


def retried(call, **options):
    return step("transform", call, "call", **{"policy": RETRY} | options)


FORMS = {
    "retry": lambda call: [retried(call)],
    "restart": lambda call: [retried(call, policy=on(OSError).restart(1, backoff=600).build())],
    "breaker": lambda call: [
        retried(
            call,
            policy=on(OSError).retry(1, backoff=0).build(),
            circuit_breaker=CircuitBreakerOptions(1, open_duration=600, max_open_duration=None),
        )
    ],
    "ordered pool": lambda call: [retried(call, concurrency=3)],
    "after a pool": lambda call: [step("transform", int, concurrency=3), retried(call)],
    "after a stream": lambda call: [
        step("stream_transform", pass_on, stateless=True),
        retried(call),
    ],
    "before a batch": lambda call: [retried(call), step("batch", 100), step("unbatch")],
    "child": lambda call: [step("composite", sub_pipeline(retried(call)))],
    "child with branches": lambda call: [step("composite", two_branches(call))],
    "whole child": lambda call: [step("composite", sub_pipeline(retried(call), whole_stream=True))],
}


@pytest.mark.parametrize("lineage", [None, id])
@pytest.mark.parametrize("stop_at", [0.25, 1], ids=["before the error", "in the backoff"])
@pytest.mark.parametrize("form", FORMS)
def test_the_item_and_those_after_it_stay_unacknowledged(form, stop_at, lineage):
    worker = Worker(stop_at)

    report = worker.run(*FORMS[form](worker.call), lineage_sink=lineage)

    assert (report.stopped, report.duration <= 1) == (True, True)
    assert worker.saved == worker.acknowledged == [0, 1]
    assert sum(node.held_back for node in report.nodes.values()) == 1


@pytest.mark.parametrize(
    ("options", "finished"), [({}, [0, 1, 3, 4, 5]), ({"order_by": lambda n: n % 2}, [0, 1, 3, 5])]
)
def test_items_that_need_not_follow_it_are_finished(options, finished):
    worker = Worker()
    report = worker.run(retried(worker.call, concurrency=2, ordered=False, **options))
    assert (sorted(worker.saved), sorted(worker.acknowledged)) == (finished, finished)
    assert report.duration == 1


def test_an_ordered_pool_starts_no_call_behind_the_item():
    worker = Worker(stop_at=0.15)
    worker.run(retried(worker.call, concurrency=2))
    assert worker.called == [0, 1, 2, 3]


def test_another_branch_does_not_acknowledge_what_this_one_left():
    worker = Worker()

    async def slowly(number):
        await asyncio.sleep(0.3)
        return number

    def pipeline(b, context):
        source = b.add_source(worker.read, on_settled=worker.acknowledge)
        b.connect(source, b.add_batch(1), b.add_unbatch(), shared := b.add_transform(slowly))
        b.connect(shared, b.add_sink(worker.call, policy=RETRY))
        b.connect(shared, b.add_sink(worker.saved.append))

    run(pipeline)
    assert (worker.saved, worker.acknowledged) == ([0, 1, 2, 3, 4, 5], [0, 1])


@pytest.mark.parametrize("concurrency", [1, 2])
def test_a_total_is_held_back_even_if_the_source_had_ended(concurrency):
    worker = Worker()

    def call(number, context):
        if number == 2:
            asyncio.get_running_loop().call_later(1, context.request_stop)
            raise OSError
        return number

    async def in_loop(number, context):
        return call(number, context)

    total = step("aggregate", initial=0, accumulate=max)
    steps = step("batch", 9), step("unbatch"), retried(in_loop, concurrency=concurrency), total
    report = run(line(range(4), *steps, sink=worker.saved.append, on_settled=worker.acknowledge))
    assert (report.stopped, worker.saved, worker.acknowledged) == (True, [], [])


def test_the_backoff_is_waited_out_if_some_source_would_not_give_its_items_again():
    worker = Worker()

    def pipeline(b, context):
        sink = b.add_sink(worker.call, policy=RETRY)
        b.connect(b.add_source(worker.read, on_settled=worker.acknowledge), sink)
        b.connect(b.add_source([9]), sink)

    assert run(pipeline).duration > 600
    assert worker.acknowledged == [0, 1, 2, 3, 4, 5]


def test_a_retry_with_no_wait_is_still_made():
    worker = Worker(stop_at=0.25)
    worker.run(retried(worker.call, policy=on(OSError).retry(1, backoff=0).build()))
    assert worker.acknowledged == [0, 1, 2]


def test_a_payment_on_another_branch_of_the_child_is_not_cut():
    worker, paid = Worker(), []

    async def pay(number):
        await asyncio.sleep(5 if number == 2 else 0)
        paid.append(number)

    def child(b, context):
        start = b.add_composite_input()
        b.connect(start, b.add_sink(worker.call, policy=RETRY))
        b.connect(start, b.add_sink(pay))
        b.connect(start, b.add_composite_output())

    worker.run(step("composite", child))
    assert (paid, worker.acknowledged) == ([0, 1, 2], [0, 1])


def test_a_failure_while_the_item_is_being_left_still_fails_the_run():
    worker = Worker()

    class Unstorable:
        async def handle(self, dead_letter, context):
            await asyncio.sleep(5)
            raise PermissionError

    async def reject_five(number):
        return number if number < 5 else number / 0

    policy = on(ZeroDivisionError).dead_letter().build()
    pool = step("transform", reject_five, concurrency=2, policy=policy)

    with pytest.raises(PipelineExecutionError, match="PermissionError"):
        worker.run(pool, retried(worker.call), dead_letter_sink=Unstorable())


def test_a_pause_that_the_service_asked_for_is_not_waited_out():
    worker = Worker()

    async def call(number):
        try:
            return await worker.call(number)
        except OSError as error:
            error.response = httpx.Response(429, headers={"Retry-After": "30"})
            raise

    policy = on(OSError).retry(1, backoff=Backoff.retry_after()).build()
    report = worker.run(retried(call, policy=policy, concurrency=2, ordered=False))
    assert (report.duration, sorted(worker.acknowledged)) == (1, [0, 1, 3])
