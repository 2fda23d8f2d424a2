"""The options of long-running workers."""

import asyncio
import contextlib
import itertools
from random import Random

import httpx
import pytest
from runtime_kit import (
    Collect,
    Failing,
    Resource,
    SourceResource,
    chain,
    discard,
    for_ever,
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
    Backoff,
    ConfigurationError,
    ErrorBudgetError,
    InMemoryDeadLetterSink,
    Position,
    RateLimit,
    StateLimitError,
)

RESTART = on(OSError, TimeoutError).restart(3, backoff=1).build()
SKIP = on(ZeroDivisionError).skip().build()


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("ordered", [True, False])
def test_items_with_one_key_run_in_order_through_their_retries(place, seed, ordered):
    random, busy, done, most = Random(seed), set(), [], [0]
    items = [(random.randrange(4), n) for n in range(40)]
    failing = Failing(*random.sample(items, 8))

    async def save(item):
        assert item[0] not in busy
        busy.add(item[0])
        most[0] = max(most[0], len(busy))
        await asyncio.sleep(random.random())
        busy.remove(item[0])
        done.append(failing.check(item))
        return item

    options = {
        "concurrency": 3,
        "ordered": ordered,
        "policy": on(OSError).retry(1, backoff=5).build(),
    }
    output = place.run(items, chain(step("transform", save, order_by=lambda x: x[0], **options)))

    assert sorted(done, key=lambda item: item[0]) == sorted(items)
    assert (output if ordered else sorted(output, key=lambda item: item[1])) == items
    assert most == [3]


def test_other_keys_go_on_until_the_window_is_full():
    started = {}

    async def save(item):
        started[item] = now()
        await asyncio.sleep(100 if item == "a0" else 0)

    def pipeline(items):
        sink = {"concurrency": 2, "order_by": lambda item: item[0]}
        return lambda b, context: b.connect(b.add_source(items), b.add_sink(save, **sink))

    run(pipeline(["a0", "a1", *(f"b{n}" for n in range(20))]))
    assert (started["a1"], started["b19"]) == (100, 0)
    run(pipeline([*(f"a{n}" for n in range(8)), "c"]))
    assert started["c"] == 100


def test_an_error_in_order_by_is_the_items(place):
    options = {"concurrency": 2, "order_by": lambda n: 1 / n, "policy": SKIP}
    assert place.run([1, 0, 2], chain(step("transform", slow(1), "node", **options))) == [1, 2]
    assert place.node("node").skipped == 1


@pytest.mark.parametrize("acknowledges", [False, True])
def test_a_source_is_not_read_past_max_in_flight(acknowledges):
    read, saved, ahead = [], [], []

    def source():
        for number in range(30):
            read.append(number)
            ahead.append(len(read) - len(saved))
            yield number

    options = {"max_in_flight": 5, "on_settled": (lambda n, fate: None) if acknowledges else None}
    run(line(source, step("transform", slow(1), concurrency=8), sink=saved.append, **options))
    assert (saved, max(ahead)) == (list(range(30)), 5)


@pytest.mark.parametrize(
    "holding",
    [
        step("batch", 6),
        step("stream_transform", pass_on),
        step("aggregate", initial=0, accumulate=max),
        step("composite", sub_pipeline(step("batch", 6), whole_stream=True)),
    ],
)
def test_a_limit_that_only_more_input_could_lift_is_an_error(holding):
    pipeline = line(range(30), holding, sink=discard, max_in_flight=5)
    assert "max_wait=" in str(run_failing(pipeline, StateLimitError, "source"))


def test_a_timer_or_a_backoff_is_waited_for_at_the_limit():
    failing, saved = Failing([0, 1]), []
    retried = step("transform", failing.check, policy=on(OSError).retry(1, backoff=99).build())
    run(line(range(5), step("batch", 6, max_wait=3), retried, sink=saved.extend, max_in_flight=2))
    assert saved == list(range(5))


def test_a_stateless_stream_node_settles_each_item_as_it_goes():
    acknowledged, sink = [], Collect()

    def pipeline(b, context):
        b.connect(
            b.add_source(
                range(9), max_in_flight=2, on_settled=lambda *pair: acknowledged.append(pair)
            ),
            b.add_stream_transform(pass_on, stateless=True),
            b.add_sink(sink, stateless=True),
        )

    assert run(pipeline).nodes["Collect"].emitted == 9
    assert acknowledged == [(n, "saved") for n in range(9)]


def test_a_stateless_stream_node_restarts_on_the_item_in_hand():
    failing, seen, saved = Failing(50), [], []

    async def twice(items):
        async for item in items:
            seen.append(item)
            yield item
            yield failing.check(item)

    options = {"stateless": True, "policy": RESTART, "max_materialized_items": 2}
    run(line(iter(range(60)), step("stream_transform", twice, **options), sink=saved.append))
    assert (saved, len(seen)) == (sorted([*range(60)] * 2), 61)


@pytest.mark.parametrize("kind", [range, lambda n: [{"n": n} for n in range(n)]])
def test_a_sequence_restarts_a_stream_node_at_any_length(kind):
    failing, saved = Failing(10_400), []

    async def numbers(items):
        async for item in items:
            yield failing.check(item if kind is range else item.pop("n"))

    run(line(kind(10_500), step("stream_transform", numbers, policy=RESTART), sink=saved.append))
    assert saved == list(range(10_500))


def test_a_read_that_times_out_restarts_the_source_and_backpressure_does_not_count():
    hangs, saved = [2], []

    async def pages(*, position):
        for number in range(position or 0, 4):
            if number in hangs:
                hangs.remove(number)
                await for_ever()
            yield number
            yield Position(number + 1)

    report = run(line(pages, sink=slow(50, saved.append), timeout=5, policy=RESTART))
    assert (saved, report.nodes["source"].restarts, report.duration) == ([0, 1, 2, 3], 1, 206)


@pytest.mark.parametrize("source", [range(3), lambda: pass_on(count_to(3))])
def test_a_rate_limit_paces_a_sources_reads(source):
    times = []
    run(line(source, sink=lambda item: times.append(now()), rate_limit=RateLimit(1, 10)))
    assert times == [0, 10, 20]


async def count_to(limit):
    for number in range(limit):
        yield number


def test_a_page_that_fails_half_way_is_discarded_and_may_differ():
    opened, saved = [], []

    def pages(*, position):
        opened.append(position)
        if position is None:
            yield from ("a", Position(1), "half")
            raise OSError
        yield "whole"

    run(line(pages, sink=saved.append, policy=RESTART))
    assert (opened, saved) == ([None, 1], ["a", "whole"])


def test_none_is_no_position():
    with pytest.raises(ConfigurationError, match="would give every item again"):
        Position(None)


def test_a_position_needs_the_parameter_and_a_page_has_a_limit():
    stray = line(lambda: [Position(1)], sink=discard)
    assert "def read(*, position)" in str(run_failing(stray, ConfigurationError, "source"))
    endless = line(lambda *, position: itertools.count(), sink=discard, max_state_items=9)
    run_failing(endless, StateLimitError, "source")


def with_resources(log, *middle, sink=discard):
    @contextlib.asynccontextmanager
    async def client():
        log.append("enter client")
        try:
            yield "the client"
        finally:
            log.append("exit client")

    def pipeline(b, context):
        b.add_resource(client(), "client")
        b.add_resource(contextlib.nullcontext(log), "log")
        line([1], *middle, sink=sink)(b, context)

    return pipeline


def test_a_resource_outlasts_the_nodes_and_reaches_any_depth():
    log = []
    using = step(
        "transform", lambda n, context: context.resources["log"].append(context.resources["client"])
    )
    nested = step("composite", sub_pipeline(step("composite", sub_pipeline(using))))
    run(with_resources(log, nested, sink=Resource(log, "sink")))
    assert log == ["enter client", "enter sink", "the client", "exit sink", "exit client"]


def test_a_resource_is_exited_after_a_failure():
    log = []
    run_failing(with_resources(log, sink=lambda n: n / 0), ZeroDivisionError, "sink")
    assert log == ["enter client", "exit client"]


def budgeted(items, *middle, **budget):
    def pipeline(b, context):
        b.set_error_budget(**budget)
        line(items, *middle, sink=discard)(b, context)

    return pipeline


INVERT = step("transform", lambda n: 1 / n, "node", policy=SKIP)


def test_a_budget_by_count_keeps_the_letter_that_breaks_it():
    letters = InMemoryDeadLetterSink()
    node = step(
        "transform", lambda n: 1 / n, "node", policy=on(ZeroDivisionError).dead_letter().build()
    )
    run(budgeted([0, 1, 0], node, count=2), dead_letter_sink=InMemoryDeadLetterSink())
    run_failing(
        budgeted([0] * 9, node, count=2), ErrorBudgetError, "node", dead_letter_sink=letters
    )
    assert len(letters.letters) == 3


BATCHED = [
    step("batch", 500),
    step(
        "transform",
        lambda batch: [1 / n for n in batch],
        "node",
        policy=on(ZeroDivisionError).split(then="skip").build(),
    ),
]


@pytest.mark.parametrize(
    "middle", [[INVERT], [step("transform", slow(1), concurrency=2), INVERT], BATCHED]
)
def test_a_budget_by_rate_looks_at_the_last_items(middle):
    steady = [n % 12 for n in range(2000)]
    run(budgeted(steady, *middle, rate=0.1))
    run_failing(
        budgeted([*steady, *[0] * 12, *steady], *middle, rate=0.1), ErrorBudgetError, "node"
    )


def test_a_rate_is_judged_once_there_are_enough_items():
    run(budgeted([0] * 10, INVERT, rate=0.1))
    pipeline = budgeted([0] * 50 + [1] * 500, INVERT, rate=0.1)
    assert run_failing(pipeline, ErrorBudgetError, "node").report.nodes["node"].received == 100


def test_a_retry_after_holds_back_the_other_calls_and_those_that_share_the_limit():
    calls, limit = [], RateLimit(1000)
    policy = on(httpx.HTTPStatusError).retry(1, backoff=Backoff.retry_after()).build()

    async def call(number):
        calls.append(now())
        await asyncio.sleep(1)
        if number == 0 and now() < 2:
            request = httpx.Request("GET", "http://127.0.0.1/")
            httpx.Response(429, headers={"Retry-After": "30"}, request=request).raise_for_status()

    def pipeline(b, context):
        b.connect(b.add_source(range(12)), b.add_sink(call, concurrency=4, policy=policy, **shared))
        if shared:
            b.connect(b.add_source(range(1, 9)), b.add_sink(call, **shared))

    for shared in ({}, {"rate_limit": limit}):  # noqa: B007
        calls.clear()
        run(pipeline)
        assert [time for time in calls if 1 < time < 31] == []
        assert max(calls) >= 31


@pytest.mark.parametrize("middle", [[], [step("batch", 2)]], ids=["in line", "by tickets"])
@pytest.mark.parametrize("action", ["retry", "restart"])
def test_an_error_in_on_settled_goes_to_the_sources_policy(middle, action):
    log, saved, acknowledged, failing = [], [], [], Failing(1)
    options = {
        "on_settled": lambda n, fate: acknowledged.append(failing.check(n)),
        "policy": getattr(on(OSError), action)(1, backoff=5).build(),
        "on_restart": "replay",
    }
    source = SourceResource(log, "source", lambda: count_to(5))

    run(
        line(
            source,
            *middle,
            step("flat_map", lambda x: x if middle else [x]),
            sink=saved.append,
            **options,
        )
    )

    assert saved == sorted(acknowledged) == list(range(5))
    assert log == ["enter source", "exit source"] * (2 if action == "restart" else 1)


def test_a_restart_for_an_acknowledgement_ends_the_stale_read():
    opened, failing = [], Failing(0)

    async def messages(context):
        opened.append(now())
        if len(opened) == 1:
            yield 0
            await for_ever()

    options = {"on_settled": lambda n, fate: failing.check(n), "on_restart": "resume"}
    source = SourceResource([], "source")
    source.work = lambda: messages(None)
    run(line(source, step("batch", 9, max_wait=2), sink=discard, policy=RESTART, **options))
    assert opened == [0, 3]


def test_no_policy_drops_an_acknowledgement():
    options = {"on_settled": lambda n, fate: 1 / n, "policy": SKIP}
    error = run_failing(
        line(itertools.count(), sink=discard, **options), ZeroDivisionError, "source"
    )
    assert "on_settled raised" in str(error)


def test_nothing_is_acknowledged_after_a_failed_commit():
    class Uncommitted(Collect):
        def __enter__(self):
            pass

        def __exit__(self, *details):
            raise OSError

    acknowledged = []
    pipeline = line([1], sink=Uncommitted(), on_settled=lambda n, fate: acknowledged.append(n))
    run_failing(pipeline, OSError, "sink")
    assert acknowledged == []


def test_calls_that_fail_together_restart_their_node_once():
    log, failing = [], Failing(0, 1, 2)

    class Client(Resource):
        async def __call__(self, item):
            await asyncio.sleep(1)
            return failing.check(item)

    node = step("transform", Client(log, "client"), "node", concurrency=3, policy=RESTART)
    assert run(line(range(3), node, sink=discard)).nodes["node"].restarts == 1
    assert log == ["enter client", "exit client"] * 2


def test_a_childs_missing_parameter_names_the_option():
    child = sub_pipeline(step("transform", lambda n, context: context.parameters["rate"], "node"))
    pipeline = line([1], step("composite", child, "child"), sink=discard)
    error = run_failing(pipeline, KeyError, "child::node", parameters={"rate": 2})
    assert "inherit_parent_parameters" in str(error)
