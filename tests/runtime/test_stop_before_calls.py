"""Under a checkpoint, a stop starts no new call in a transforming node that is not idempotent."""

import asyncio

import pytest
from job_kit import Job
from runtime_kit import Failing, line, on, run, slow, step, sub_pipeline

from npipeline import PipelineContext, RateLimit
from npipeline.extend import Participant


class Stopping:
    """`ask` takes a second, and requests a stop during its first call for the item 5."""

    def __init__(self):
        self.begun, self.output = [], []

    async def ask(self, item):
        self.begun.append(item)
        await asyncio.sleep(0.5)
        if item == 5 and self.begun.count(5) == 1:
            PipelineContext.current().request_stop()
        await asyncio.sleep(0.5)
        return item

    def pipeline(self, *steps, sink=None):
        return line(range(20), *steps, sink=sink or self.output.append)


@pytest.fixture
def stopping():
    return Stopping()


@pytest.mark.parametrize("options", [{"idempotent": False}, {"once": str}])
@pytest.mark.parametrize("kind", ["transform", "filter", "flat_map"])
def test_queued_items_are_saved_for_the_resume(stopping, kind, options):
    async def ask(item):
        await stopping.ask(item)
        return {"transform": item, "filter": True, "flat_map": [item]}[kind]

    job = Job(stopping.pipeline(step(kind, ask, "ask", concurrency=4, **options)))
    report = job.run()
    assert (report.stopped, report.duration) == (True, 2)
    assert sorted(stopping.begun) == sorted(stopping.output) == list(range(8))
    assert not job.run().stopped
    assert stopping.begun == stopping.output == list(range(20))


def test_other_nodes_and_runs_without_a_checkpoint_finish_their_queues(stopping):
    Job(stopping.pipeline(step("transform", stopping.ask, concurrency=4))).run()
    run(stopping.pipeline(step("transform", stopping.ask, concurrency=4, idempotent=False)))

    def into_sink(b, context):
        b.connect(b.add_source(range(20)), b.add_sink(stopping.ask, "ask", concurrency=4, once=str))

    Job(into_sink).run()
    assert stopping.begun == list(range(20)) * 3


def test_an_item_that_waited_for_its_rate_limit_is_not_started(stopping):
    limited = step(
        "transform",
        stopping.ask,
        concurrency=4,
        idempotent=False,
        rate_limit=RateLimit(1, per=0.75),
    )
    Job(stopping.pipeline(limited)).run()
    assert stopping.begun == list(range(6))


def test_a_slow_sink_finishes_its_items(stopping):
    def pipeline(b, context):
        b.connect(
            b.add_source(range(20)),
            b.add_transform(stopping.ask, concurrency=4, idempotent=False),
            b.add_sink(slow(30, stopping.output.append), concurrency=2),
        )

    Job(pipeline, every=5).run()
    assert sorted(stopping.begun) == sorted(stopping.output) == list(range(8))


def test_a_sink_that_defers_its_writes_finishes_its_items(stopping):
    class Deferring(Participant):
        defers_writes = True

        def __call__(self, item):
            stopping.output.append(item)

    ask = step("transform", stopping.ask, concurrency=4, idempotent=False)
    Job(stopping.pipeline(ask, sink=Deferring())).run()
    assert sorted(stopping.begun) == sorted(stopping.output) == list(range(8))


def test_an_item_inside_a_composite_finishes_there_so_that_the_resume_repeats_nothing(stopping):
    second = []
    child = sub_pipeline(
        step("transform", stopping.ask, idempotent=False),
        step("transform", lambda n: second.append(n) or n, idempotent=False),
    )
    job = Job(stopping.pipeline(step("composite", child, "child", concurrency=4)))
    job.run()
    assert sorted(stopping.begun) == sorted(second) == stopping.output == list(range(8))
    job.run()
    assert sorted(stopping.begun) == sorted(second) == stopping.output == list(range(20))


def test_a_retry_is_a_new_call(stopping):
    failing = Failing(5)

    async def ask(item):
        return failing.check(await stopping.ask(item))

    policy = on(OSError).retry(1, backoff=0).build()
    job = Job(
        stopping.pipeline(step("transform", ask, concurrency=4, idempotent=False, policy=policy))
    )
    job.run()
    assert sorted(stopping.begun) == list(range(8))
    job.run()
    assert stopping.output == list(range(20))


def test_items_that_no_checkpoint_can_hold_are_finished(stopping):
    class Row:
        def __init__(self, number):
            self.number = number

    async def ask(row):
        return await stopping.ask(row.number)

    steps = step("transform", Row), step("transform", ask, concurrency=4, idempotent=False)
    Job(stopping.pipeline(*steps)).run()
    assert stopping.output == list(range(20))
