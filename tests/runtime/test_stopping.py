"""A stop is not the end of the input, and a failure cuts no payment in half."""

import asyncio
import itertools
import logging
import operator

import pytest
from runtime_kit import (
    LoopClock,
    discard,
    for_ever,
    in_virtual_time,
    line,
    now,
    on,
    pass_on,
    run,
    run_failing,
    slow,
    step,
    sub_pipeline,
)

from npipeline import (
    CircuitBreakerOptions,
    PipelineCancelledError,
    PipelineContext,
    PipelineRunner,
    PipelineValidationError,
    TransformNode,
    Window,
    WindowResult,
)
from npipeline.extend import was_cut_short


def stopping_after(*items):
    async def source(context):
        for item in items:
            yield item
        await asyncio.sleep(1)
        context.request_stop()
        await for_ever()

    return source


def count(**options):
    return step("aggregate", "count", initial=0, accumulate=lambda n, item: n + 1, **options)


@pytest.mark.parametrize("how", ["inner", "left", "right", "outer"])
def test_a_join_finds_no_match_only_against_a_side_that_ended(how, caplog):
    pairs, acknowledged = [], []

    def pipeline(b, context):
        orders = b.add_source([1, 2, 3], on_settled=lambda item, fate: acknowledged.append(item))
        join = b.add_join(
            orders, b.add_source(stopping_after(1, 9)), left_key=int, right_key=int, how=how
        )
        b.connect(join, b.add_sink(pairs.append))

    report = run(pipeline)

    assert set(pairs) == {(1, 1)} | ({(None, 9)} if how in ("right", "outer") else set())
    assert (acknowledged, report.nodes["join"].held_back) == ([], 3)
    assert "'join' holds back 3 items" in caplog.text


@pytest.mark.parametrize("nested", [False, True])
def test_a_total_is_not_emitted(nested):
    middle = (
        step("composite", sub_pipeline(count(), whole_stream=True), "in") if nested else count()
    )
    totals = []

    report = run(line(stopping_after(1, 2), step("batch", 1), middle, sink=totals.append))

    assert (totals, report.nodes["in::count" if nested else "count"].held_back) == ([], 2)


def test_a_stop_passes_out_of_a_composite_and_a_stream_node():
    async def passing(items):
        async for item in items:
            yield item

    totals, child = [], sub_pipeline(step("stream_transform", passing), whole_stream=True)
    run(line(stopping_after(1), step("composite", child), count(), sink=totals.append))
    assert totals == []


def test_a_stream_that_ended_by_itself_was_not_cut_short():
    async def first(items):
        yield await anext(items)

    totals = []

    def pipeline(b, context):
        source = b.add_source(stopping_after(1, 2))
        b.connect(source, b.add_sink(discard))
        b.connect(source, b.add_stream_transform(first), count()(b), b.add_sink(totals.append))

    assert run(pipeline).stopped
    assert totals == [(None, 1)]


@pytest.mark.parametrize(
    "options",
    [{"window": 10}, {"window": Window.session(5), "merge": operator.add}],
    ids=["tumbling", "session"],
)
def test_an_open_window_is_held_back(options, caplog):
    saved = []

    report = run(
        line(stopping_after(1, 12, 13), count(timestamp=int, **options), sink=saved.append)
    )

    assert ([each.value for each in saved], report.nodes["count"].held_back) == ([1], 2)
    assert "'count' holds back 2 items" in caplog.text


@pytest.mark.parametrize(
    ("value", "problem"),
    [(True, "partial_windows= is for windows"), ("no", "partial_windows must")],
)
def test_a_wrong_request_for_partial_windows_is_refused(value, problem):
    with pytest.raises(PipelineValidationError, match=problem):
        run(line([1], count(partial_windows=value), sink=discard))


def test_a_partial_window_is_emitted_on_request_unless_its_items_can_come_again():
    windowed = count(window=10, timestamp=int, partial_windows=True)
    source = stopping_after(1, 12, 13)
    plain, held, acknowledged = [], [], []

    run(line(source, windowed, sink=plain.append))
    report = run(
        line(source, windowed, sink=held.append, on_settled=lambda n, fate: acknowledged.append(n))
    )

    assert [(each.value, each.partial) for each in plain] == [(1, False), (2, True)]
    assert (held, acknowledged) == ([WindowResult(None, 1, 0, 10)], [1])
    assert report.nodes["count"].held_back == 2


def ends(context):
    yield 1
    context.request_stop()


def raises(context):
    yield from ends(context)
    raise BrokenPipeError


async def swallows_the_interruption(context):
    yield 1
    asyncio.get_running_loop().call_later(1, context.request_stop)
    try:
        await for_ever()
    except asyncio.CancelledError:
        return


@pytest.mark.parametrize("source", [ends, raises, swallows_the_interruption])
@pytest.mark.parametrize("lineage", [None, id])
def test_a_source_that_ends_after_a_stop_was_cut_short(source, lineage):
    totals = []
    assert run(line(source, count(), sink=totals.append), lineage_sink=lineage).stopped
    assert totals == []


def test_a_stream_node_can_hold_its_inputs_back():
    async def total(items):
        value = sum([item async for item in items])
        if not was_cut_short(items):
            yield value

    saved, acknowledged = [], []
    options = {"sink": saved.append, "on_settled": lambda item, fate: acknowledged.append(item)}

    report = run(line(stopping_after(1, 2), step("stream_transform", total), **options))
    assert (saved, acknowledged, report.nodes["total"].held_back) == ([], [], 2)
    run(line([1, 2], step("stream_transform", total), **options))
    assert saved == [3]


class Payments:
    def __init__(self, seconds=5):
        self.seconds, self.charged, self.booked = seconds, [], []

    async def pay(self, number):
        self.charged.append(number)
        await asyncio.sleep(self.seconds)
        self.booked.append(number)


def beside_a_failure(add_payment, **source_options):
    def pipeline(b, context):
        b.connect(b.add_source(range(9), **source_options), *add_payment(b))
        b.connect(b.add_source([0]), b.add_sink(slow(1, lambda n: 1 / n), "other"))

    return pipeline


@pytest.mark.parametrize("lineage", [None, id])
@pytest.mark.parametrize("as_lambda", [False, True])
@pytest.mark.parametrize("concurrency", [1, 3])
def test_a_payment_under_way_finishes_and_none_starts(lineage, as_lambda, concurrency):
    payments, acknowledged = Payments(), []
    pay = (lambda n: payments.pay(n)) if as_lambda else payments.pay
    options = {"concurrency": concurrency, "timeout": 60 if as_lambda else None}
    pipeline = beside_a_failure(
        lambda b: [b.add_sink(pay, **options)], on_settled=lambda n, fate: acknowledged.append(n)
    )

    run_failing(pipeline, ZeroDivisionError, "other", lineage_sink=lineage)

    assert (
        payments.charged
        == sorted(payments.booked)
        == sorted(acknowledged)
        == list(range(concurrency))
    )


@pytest.mark.parametrize(
    ("seconds", "options", "booked", "duration"),
    [
        (99, {}, [], 11),
        (20, {"timeout": 30}, [0], 20),
        (99, {"timeout": 30}, [], 30),
        (5, {"idempotent": True}, [], 1),
    ],
)
@pytest.mark.parametrize("lineage", [None, id])
@pytest.mark.parametrize("kind", ["sink", "transform"])
def test_the_wait_for_a_payment_is_limited(seconds, options, booked, duration, kind, lineage):
    payments = Payments(seconds)
    steps = [step(kind, payments.pay, **options)] + [step("sink", discard)] * (kind != "sink")
    pipeline = beside_a_failure(lambda b: [add(b) for add in steps])
    error = run_failing(pipeline, ZeroDivisionError, "other", lineage_sink=lineage)
    assert (payments.booked, error.report.duration) == (booked, duration)


def as_list(pay):
    async def paying(number):
        await pay(number)
        return [number]

    return paying


def as_generator(pay):
    async def paying(number):
        yield await pay(number)

    return paying


def as_stream(pay):
    async def paying(numbers):
        async for number in numbers:
            yield await pay(number)

    return paying


def in_child(*steps, whole_stream=False, **options):
    return step("composite", sub_pipeline(*steps, whole_stream=whole_stream), **options)


PAYING_STEPS = {
    "transform": lambda pay: [step("transform", pay)],
    "not idempotent": lambda pay: [step("transform", pay, idempotent=False)],
    "before a sync step": lambda pay: [step("transform", pay), step("flat_map", lambda n: [n])],
    "before a paying step": lambda pay: [step("transform", pay), step("transform", pay)],
    "lambda": lambda pay: [step("transform", lambda n: pay(n))],
    "timeout": lambda pay: [step("transform", pay, timeout=60)],
    "breaker": lambda pay: [step("transform", pay, circuit_breaker=CircuitBreakerOptions())],
    "filter": lambda pay: [step("filter", as_list(pay))],
    "flat map": lambda pay: [step("flat_map", as_list(pay))],
    "generator": lambda pay: [step("flat_map", as_generator(pay))],
    "stream": lambda pay: [step("stream_transform", as_stream(pay))],
    "after a stream": lambda pay: [step("stream_transform", pass_on), step("transform", pay)],
    "after a batch": lambda pay: [step("batch", 1), step("unbatch"), step("transform", pay)],
    "after a pool": lambda pay: [step("transform", slow(0), concurrency=2), step("transform", pay)],
    "child": lambda pay: [in_child(step("transform", pay))],
    "timed child": lambda pay: [in_child(step("transform", pay), timeout=60)],
    "whole child": lambda pay: [in_child(step("transform", pay), whole_stream=True)],
}


@pytest.mark.parametrize("lineage", [None, id])
@pytest.mark.parametrize("form", PAYING_STEPS)
def test_a_step_that_says_nothing_finishes_its_payment_and_no_later_node_starts(form, lineage):
    payments, later = Payments(), []
    steps = [*PAYING_STEPS[form](payments.pay), step("sink", later.append)]
    pipeline = beside_a_failure(lambda b: [add(b) for add in steps])

    error = run_failing(pipeline, ZeroDivisionError, "other", lineage_sink=lineage)

    assert (payments.charged, payments.booked, later) == ([0], [0], [])
    assert error.report.duration == 5


@pytest.mark.parametrize("lineage", [None, id])
def test_a_payment_that_fails_while_the_run_waits_for_it_is_not_retried(lineage, caplog):
    payments = Payments()

    async def pay(number):
        await payments.pay(number)
        raise OSError

    retried = step("transform", pay, policy=on(OSError).retry(3, backoff=0).build())
    pipeline = beside_a_failure(lambda b: [retried(b), b.add_sink(discard)])
    run_failing(pipeline, ZeroDivisionError, "other", lineage_sink=lineage)
    assert payments.charged == payments.booked == [0]
    assert "'pay' raised OSError while it was being cancelled" in caplog.text


def test_a_child_that_is_not_idempotent_finishes_all_of_its_steps():
    payments = Payments(3)
    twice = in_child(*[step("transform", payments.pay)] * 2, idempotent=False)
    pipeline = beside_a_failure(lambda b: [twice(b), b.add_sink(discard)])
    run_failing(pipeline, ZeroDivisionError, "other")
    assert len(payments.booked) == 2


def test_a_class_can_say_that_its_calls_need_not_finish():
    class LookUp(TransformNode):
        idempotent = True

        async def transform(self, item, context):
            await for_ever()

    pipeline = beside_a_failure(lambda b: [b.add_transform(LookUp), b.add_sink(discard)])
    assert run_failing(pipeline, ZeroDivisionError, "other").report.duration == 1


def test_other_stages_stop_while_a_pool_waits_for_its_payments():
    payments, ticks = Payments(), []

    async def pay(number):
        await (payments.pay(number) if number else slow(1.5, lambda n: 1 / n)(number))

    def pipeline(b, context):
        b.connect(b.add_source([0, 1]), b.add_sink(pay, concurrency=2))
        b.connect(b.add_source(itertools.count()), b.add_sink(slow(1, ticks.append)))

    run_failing(pipeline, ZeroDivisionError, "pay")
    assert (payments.booked, ticks) == ([1], [0, 1])


def test_a_childs_failure_lets_its_other_branch_finish_paying():
    payments = Payments()

    def child(b, context):
        start = b.add_composite_input()
        b.connect(start, b.add_sink(payments.pay))
        b.connect(start, b.add_transform(slow(1, lambda n: 1 / n)), b.add_composite_output())

    skipping = step("composite", child, policy=on(ZeroDivisionError).skip().build())
    run(line([0], skipping, sink=discard))
    assert payments.booked == [0]


@pytest.mark.parametrize("fails_first", [False, True])
def test_cancellation_does_not_wait_for_a_payment(fails_first):
    payments, context = Payments(), PipelineContext(logger=logging.Logger("quiet", 99))
    pipeline = beside_a_failure(lambda b: [b.add_sink(payments.pay)])

    async def main():
        asyncio.get_running_loop().call_later(
            2 if fails_first else 0.5, context.cancellation_token.cancel
        )
        with pytest.raises(PipelineCancelledError):
            await PipelineRunner(clock=LoopClock()).run_async(pipeline, context)
        return now()

    assert in_virtual_time(main()) == (2 if fails_first else 0.5)
    assert payments.booked == []
