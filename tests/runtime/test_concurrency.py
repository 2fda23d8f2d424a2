"""Concurrency, order, rate limits, backpressure, early stop, and the breaker among many calls."""

import asyncio
import contextvars
import itertools
import threading

import pytest
from runtime_kit import (
    Collect,
    Failing,
    Resource,
    chain,
    discard,
    for_ever,
    head,
    in_virtual_time,
    line,
    now,
    on,
    pass_on,
    run,
    run_async,
    run_failing,
    slow,
    step,
    sub_pipeline,
)

from npipeline import CircuitBreakerOptions, RateLimit, hookimpl


class Gauge:
    def __init__(self):
        self.busy = self.peak = 0

    async def __call__(self, seconds):
        self.busy += 1
        self.peak = max(self.peak, self.busy)
        await asyncio.sleep(seconds)
        self.busy -= 1
        return seconds


@pytest.mark.parametrize(("ordered", "output"), [(True, [9, 2, 1, 4]), (False, [1, 2, 4, 9])])
def test_calls_overlap_up_to_the_limit(place, ordered, output):
    gauge = Gauge()
    define = chain(step("transform", gauge, concurrency=3, ordered=ordered))

    assert place.run([9, 2, 1, 4], define) == output
    assert (gauge.peak, place.report.duration) == (3, 9)


@pytest.mark.parametrize("turns", [1, 2, 3])
def test_a_source_that_trickles_still_fills_every_worker(turns):
    async def trickle():
        for _ in range(8):
            yield 10
            for _ in range(turns):
                await asyncio.sleep(0)
        await asyncio.sleep(5)

    assert (
        run(line(trickle, step("transform", Gauge(), concurrency=8), sink=discard)).duration == 10
    )


def test_one_slow_item_holds_back_a_bounded_number_of_others():
    started = []

    async def work(n):
        started.append(now())
        await asyncio.sleep(n == 0)

    run(line(range(500), step("transform", work, concurrency=2), sink=discard))

    assert started.count(0) == 8


@pytest.mark.parametrize("kind", ["transform", "filter", "flat_map"])
def test_sync_calls_run_in_threads_that_see_the_callers_context_variables(place, kind):
    barrier, variable, seen = threading.Barrier(3, timeout=20), contextvars.ContextVar("v"), []

    def work(n):
        barrier.wait()
        seen.append(variable.get())
        return [n]

    variable.set("outer")
    output = place.run(range(6), chain(step(kind, work, concurrency=3)))

    assert output == [[n] if kind == "transform" else n for n in range(6)]
    assert seen == ["outer"] * 6


def test_without_concurrency_a_sync_node_runs_on_the_loops_thread(place):
    assert place.run([0], chain(step("transform", lambda _: threading.get_ident()))) == [
        threading.get_ident()
    ]


def test_an_error_in_a_thread_reaches_the_policy(place):
    policy = on(TimeoutError).dead_letter().build()
    define = chain(
        step("transform", Failing(1, error=TimeoutError).check, concurrency=2, policy=policy)
    )

    assert (place.run(range(3), define), place.dead) == ([0, 2], [1])


@pytest.mark.parametrize(
    ("own", "peak"), [({}, 4), ({"concurrency": 2}, 2), ({"concurrency": 1}, 1)]
)
def test_a_childs_node_follows_its_composite_unless_it_has_its_own_limit(place, own, peak):
    gauge = Gauge()
    child = sub_pipeline(step("transform", gauge, **own))

    assert place.run(range(8, 0, -1), chain(step("composite", child, concurrency=4)))[0] == 8
    assert gauge.peak == peak


def test_a_rate_limit_counts_retries_and_its_wait_is_outside_the_timeout(place):
    starts, failing = [], Failing(0)

    async def call(n):
        starts.append(now())
        return failing.check(n)

    policy = on(OSError).retry(1, backoff=0).build()
    options = {"rate_limit": RateLimit(2, per=10), "timeout": 1, "concurrency": 4, "policy": policy}

    assert place.run(range(4), chain(step("transform", call, **options))) == [0, 1, 2, 3]
    assert starts == [0, 0, 10, 10, 20]


def test_nodes_can_share_a_rate_limit():
    starts, limit = [], RateLimit(1, per=3)
    node = step("transform", lambda _: starts.append(now()), rate_limit=limit)

    run(line(range(2), node, node, sink=discard))

    assert starts == [0, 3, 6, 9]


def test_calls_that_waited_for_a_restart_keep_to_the_rate_limit():
    starts, failing = [], Failing(0)

    class Service(Resource):
        async def __call__(self, n):
            starts.append(now())
            failing.check(n)

    options = {"rate_limit": RateLimit(1), "policy": on(OSError).restart(1, backoff=10).build()}
    run(line(range(4), step("transform", Service([], ""), concurrency=4, **options), sink=discard))

    assert starts == [0, 10, 11, 12, 13]


BUFFERING = {
    "concurrent": step("transform", slow(0), concurrency=4),
    "stream": step("stream_transform", pass_on),
    "batch": step("batch", 2),
    "window": step("aggregate", initial=0, accumulate=max, window=1, timestamp=lambda n: n),
    "child": step("composite", sub_pipeline(), concurrency=4),
    "whole": step("composite", sub_pipeline(step("batch", 1), whole_stream=True)),
}


@pytest.mark.parametrize("middle", BUFFERING.values(), ids=BUFFERING)
@pytest.mark.parametrize("lineage", [None, discard], ids=["direct", "tracked"])
def test_a_slow_sink_holds_back_the_source_and_its_error_gets_through_full_queues(middle, lineage):
    endless, sink = itertools.count(), slow(60, lambda _: 1 / 0)
    pipeline = line(endless, middle, step("stream_transform", pass_on), sink=sink)

    run_failing(pipeline, ZeroDivisionError, "sink", lineage_sink=lineage)

    assert 64 <= next(endless) < 400


@pytest.mark.parametrize("middle", BUFFERING.values(), ids=BUFFERING)
@pytest.mark.parametrize("is_async", [False, True])
def test_a_consumer_that_stops_early_ends_its_upstream(place, middle, is_async):
    closed = []

    def endless():
        try:
            yield from itertools.count()
        finally:
            closed.append(True)

    async def async_endless():
        try:
            for n in itertools.count():
                yield n
        finally:
            closed.append(True)

    def define(b, source):
        b.connect(source, b.add_sink(discard))
        return chain(middle, step("stream_transform", head(3)))(
            b, b.add_source(async_endless if is_async else endless)
        )

    assert len(place.run([], define)) == 3
    assert closed == [True]
    assert {node.status for node in place.report.nodes.values()} == {"completed"}


def test_a_branch_that_stops_early_leaves_the_other_whole(place):
    first = Collect(limit=2)

    def define(b, source):
        b.connect(source, b.add_sink(first))
        return source

    assert place.run(range(300), define) == list(range(300))
    assert first.items == [0, 1]


def test_a_whole_stream_childs_own_sink_outlasts_the_reader_of_its_output():
    inner = Collect()

    def child(b, context):
        b.connect(first := b.add_composite_input(whole_stream=True), b.add_composite_output())
        b.connect(first, b.add_sink(inner))

    run(line(range(500), step("composite", child), sink=Collect(limit=1)))

    assert inner.items == list(range(500))


class Service:
    """`script` gives each call's duration and whether it fails; later calls take 1 s and succeed."""

    def __init__(self, *script):
        self.script, self.starts, self.states = list(script), [], []

    async def __call__(self, item):
        seconds, fails = self.script.pop(0) if self.script else (1, False)
        self.starts.append(now())
        await asyncio.sleep(seconds)
        if fails:
            raise OSError
        return item

    @hookimpl
    def npipeline_circuit_changed(self, state):
        self.states.append((now(), state))


RETRY = on(OSError, TimeoutError).retry(9, backoff=0).build()


@pytest.mark.parametrize("probes", [1, 2])
def test_a_half_open_breaker_admits_only_its_probes(probes):
    service = Service(*[(1, True)] * 4)
    breaker = CircuitBreakerOptions(1, 10, half_open_max_calls=probes, half_open_successes=probes)
    node = step("transform", service, "call", concurrency=4, circuit_breaker=breaker, policy=RETRY)

    report = run(line(range(4), node, sink=discard))

    assert service.starts == [0] * 4 + [11] * probes + [12] * (4 - probes)
    assert (report.nodes["call"].retries, report.nodes["call"].circuit_opens) == (4, 1)


@pytest.mark.parametrize("late_fails", [False, True])
def test_a_late_result_does_not_move_the_breaker(late_fails):
    service = Service((1, True), (12, late_fails), (5, False))
    breaker = CircuitBreakerOptions(1, 10)
    node = step("transform", service, concurrency=2, circuit_breaker=breaker, policy=RETRY)

    run(line(range(2), node, sink=discard), plugins=[service])

    assert service.states == [(1, "open"), (11, "half_open"), (16, "closed")]


def test_a_cancelled_probe_frees_its_slot():
    service, saved = Service((1, True), (1000, False)), []

    async def items():
        yield 0
        await asyncio.sleep(15)
        yield 1

    child = sub_pipeline(
        step("transform", service, circuit_breaker=CircuitBreakerOptions(1, 10), policy=RETRY)
    )
    options = {"concurrency": 2, "timeout": 20, "policy": on(TimeoutError).skip().build()}
    run(line(items, step("composite", child, **options), sink=saved.append))

    assert (service.starts, saved) == ([0, 11, 20], [1])


def test_a_call_that_waited_for_its_turn_is_not_made_once_the_breaker_has_opened():
    service = Service((1, True))
    options = {"circuit_breaker": CircuitBreakerOptions(1, 10), "rate_limit": RateLimit(1, 2)}

    run(
        line(
            range(2),
            step("transform", service, concurrency=2, policy=RETRY, **options),
            sink=discard,
        )
    )

    assert service.starts == [0, 11, 13]


def test_a_composites_timeout_ends_every_task_of_its_child(place):
    child = sub_pipeline(step("flat_map", range), step("transform", for_ever, concurrency=2))
    options = {"timeout": 5, "policy": on(TimeoutError).dead_letter().build()}

    assert place.run([3, 4], chain(step("composite", child, **options))) == []
    assert (place.dead, place.report.duration) == ([3, 4], 10)


@pytest.mark.parametrize("middle", [step("transform", abs), *BUFFERING.values()])
def test_a_long_sync_run_lets_other_tasks_run(middle):
    async def main():
        seen = []

        def numbers():
            for n in itertools.count():
                if len(seen) == 2 or n > 200_000:
                    return
                reads.append(n)
                yield n

        async def neighbour():
            while not running.done():
                if reads and reads[-1] not in seen and len(seen) < 2:
                    seen.append(reads[-1])
                await asyncio.sleep(0)

        reads, running = [], asyncio.create_task(run_async(line(numbers, middle, sink=discard)))
        await asyncio.gather(running, neighbour())
        return seen

    assert max(in_virtual_time(main())) < 40_000
