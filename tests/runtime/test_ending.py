"""What a stop does not wait for, and what a failure elsewhere does wait for."""

import asyncio

import pytest
from runtime_kit import discard, for_ever, line, on, run, run_failing, slow

from npipeline import Backoff, RateLimit, SinkNode

HOUR = 3600


def stop_soon(item, context):
    asyncio.get_running_loop().call_later(1, context.request_stop)


@pytest.mark.parametrize("acknowledges", [False, True])
def test_a_stop_does_not_wait_out_a_sources_backoff(acknowledges):
    async def breaks():
        yield 1
        raise OSError

    restart = on(OSError).restart(3, Backoff.fixed(HOUR)).build()
    options = {"on_settled": lambda item, fate: None} if acknowledges else {}
    pipeline = line(breaks, sink=stop_soon, on_restart="resume", policy=restart, **options)
    report = run(pipeline, lineage_sink=id)
    assert (report.stopped, report.duration) == (True, 1)


def test_a_stop_does_not_wait_for_a_sources_rate_limit():
    report = run(line(range(5), sink=stop_soon, rate_limit=RateLimit(1, per=HOUR)))
    assert (report.stopped, report.duration, report.nodes["sink"].received) == (True, 1, 1)


class Calls(list):
    async def __call__(self, item, _=None):
        self.append("begins")
        await asyncio.sleep(5)
        self.append("ends")


def fail_beside(define, **options):
    """Another node fails after a second. Gives how long the run lasted."""

    def pipeline(b, context):
        define(b)
        b.connect(b.add_source([0], "zero"), b.add_sink(slow(1, lambda n: 1 / n), "other"))

    return run_failing(pipeline, ZeroDivisionError, "other", **options).report.duration


class Paying(SinkNode):
    def __init__(self, pay):
        self.pay = pay

    async def consume(self, items, context):
        async for item in items:
            await self.pay(item)


def test_a_stream_sink_finishes_its_item_and_gets_no_other():
    calls, settled = Calls(), []

    def define(b):
        source = b.add_source(range(3), on_settled=lambda item, fate: settled.append(item))
        b.connect(source, b.add_sink(Paying(calls), stateless=True))

    assert (fail_beside(define), calls, settled) == (5, ["begins", "ends"], [0])


@pytest.mark.parametrize(
    ("idempotent", "expected"), [(False, ["begins", "ends"]), (True, ["begins"])]
)
def test_a_stream_transform_finishes_its_item_and_nothing_follows(idempotent, expected):
    calls, saved = Calls(), []

    async def pay(items):
        async for item in items:
            yield await calls(item)

    def define(b):
        paying = b.add_stream_transform(pay, idempotent=idempotent)
        b.connect(b.add_source(range(3)), paying, b.add_sink(saved.append))

    fail_beside(define)
    assert (calls, saved) == (expected, [])


@pytest.mark.parametrize(("items", "duration"), [([], 1), ([1], 11)], ids=["idle", "stuck"])
def test_the_wait_for_a_stream_sink_is_limited(items, duration):
    async def source():
        for item in items:
            yield item
        await for_ever()

    assert (
        fail_beside(lambda b: b.connect(b.add_source(source), b.add_sink(Paying(for_ever))))
        == duration
    )


@pytest.mark.parametrize("lineage", [None, id])
def test_an_acknowledgement_under_way_finishes(lineage):
    calls = Calls()

    async def acknowledge(item, fate):
        await calls(item)

    def define(b):
        b.connect(b.add_source(range(3), on_settled=acknowledge), b.add_sink(discard))

    fail_beside(define, lineage_sink=lineage)
    assert calls == ["begins", "ends"]


def test_a_dead_letter_under_way_is_stored():
    class Letters:
        handle = Calls()

    def define(b):
        reject = on(ValueError).dead_letter().build()
        b.connect(b.add_source(["a", "b"]), b.add_sink(int, policy=reject))

    fail_beside(define, dead_letter_sink=Letters())
    assert Letters.handle == ["begins", "ends"]
