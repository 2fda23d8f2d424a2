"""Each operator, at the root and in both kinds of sub-pipeline."""

import asyncio
import operator
from collections import Counter
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal

import pytest
from runtime_kit import (
    Collect,
    Failing,
    chain,
    discard,
    line,
    now,
    on,
    run,
    slow,
    step,
    sub_pipeline,
)

from npipeline import (
    FailedItem,
    GroupResult,
    LateItemError,
    OptimizationProfile,
    StateLimitError,
    UnmatchedRouteError,
    Window,
    WindowResult,
)


def same(item):
    return item


def test_a_line_of_item_nodes_counts_what_passes(place):
    async def twice(item):
        yield item
        yield item

    define = chain(
        step("filter", lambda n: n % 2, "odd"),
        step("flat_map", twice, "twice"),
        step("transform", lambda n: slow(1)(n if n > 1 else None), "deferred"),
    )

    assert place.run(range(5), define) == [None, None, 3, 3]
    counts = [(n.received, n.emitted, n.filtered) for n in map(place.node, ("odd", "twice"))]
    assert counts == [(5, 2, 3), (2, 4, 0)]


def test_a_line_may_hold_more_flat_maps_than_python_can_nest_loops(place):
    define = chain(*(step("flat_map", lambda n: [n + 1], f"add{n}") for n in range(30)))

    assert place.run([0, 1], define) == [30, 31]
    assert place.node("add29").emitted == 2


def test_a_flat_map_that_fails_half_way_delivers_nothing_of_that_call(place):
    failing = Failing(1)

    def parts(n):
        yield f"{n}a"
        yield f"{failing.check(n)}b"

    define = chain(step("flat_map", parts, policy=on(OSError).retry(1).build()))

    assert place.run([1, 2], define) == ["1a", "1b", "2a", "2b"]


async def endless_outputs(item):
    while True:
        yield item


@pytest.mark.parametrize(
    ("function", "cause"),
    [(range, StateLimitError), (endless_outputs, StateLimitError), (same, TypeError)],
)
def test_a_flat_map_must_give_an_iterable_within_its_limit(place, function, cause):
    place.fail([4], chain(step("flat_map", function, "many", max_state_items=3)), cause, "many")


def test_broadcast_branches_each_get_the_item_as_it_arrived_and_merge_in_their_own_order(place):
    def define(b, source):
        merge = b.add_transform(same)
        for tag in "ab":
            b.connect(source, b.add_transform(lambda x, tag=tag: x.append(tag) or x), merge)
        return merge

    output = place.run([[n] for n in range(200)], define)

    assert len(output) == 400
    for tag in "ab":
        assert [x for x in output if x[-1] == tag] == [[n, tag] for n in range(200)]


def test_high_throughput_broadcasts_the_item_itself():
    item, seen = [], []

    def pipeline(b, context):
        source = b.add_source([item])
        for _ in "ab":
            b.connect(source, b.add_sink(seen.append))

    run(pipeline, optimization_profile=OptimizationProfile.HIGH_THROUGHPUT)

    assert [each is item for each in seen] == [True, True]


def routed(*, otherwise, **options):
    def define(b, source):
        route, merge = b.add_route("route", **options), b.add_transform(same)
        b.connect(source, route)
        for tag, predicate in (("even", lambda n: n % 2 == 0), ("small", slow(1, lambda n: n < 3))):
            b.connect_when(route, branch := b.add_transform(lambda n, t=tag: (n, t)), predicate)
            b.connect(branch, merge)
        if otherwise:
            b.connect_otherwise(route, rest := b.add_transform(lambda n: (n, "rest")))
            b.connect(rest, merge)
        return merge

    return define


def test_a_route_takes_the_first_match(place):
    output = place.run(range(4), routed(otherwise=True))

    assert sorted(output) == [(0, "even"), (1, "small"), (2, "even"), (3, "rest")]


def test_a_route_waits_for_a_slow_branch(place):
    arrivals = []

    def define(b, source):
        b.connect(source, route := b.add_route())
        b.connect_when(route, branch := b.add_transform(slow(1)), lambda _: arrivals.append(now()))
        b.connect_otherwise(route, branch)
        return branch

    assert place.run(range(200), define) == list(range(200))
    assert arrivals.count(0) < 100


def test_an_unmatched_item_fails_the_run(place):
    error = place.fail([3], routed(otherwise=False), UnmatchedRouteError, "route")

    assert "connect_otherwise()" in str(error)


def test_an_unmatched_item_can_be_dead_lettered(place):
    policy = on(UnmatchedRouteError).dead_letter().build()

    assert place.run([3, 4], routed(otherwise=False, policy=policy)) == [(4, "even")]
    assert place.dead == [3]


@pytest.mark.parametrize(("count", "batches"), [(0, []), (4, [[0, 1], [2, 3]]), (3, [[0, 1], [2]])])
def test_batches_are_full_but_for_the_last(place, count, batches):
    assert place.run(range(count), chain(step("batch", 2))) == batches


def test_unbatch_undoes_batch(place):
    assert place.run(range(200), chain(step("batch", 7), step("unbatch"))) == list(range(200))


def test_max_wait_runs_from_the_first_item_of_a_batch(place):
    async def trickle():
        for item, pause in enumerate([10, 2, 2, 2, 0, 0, 0, 0]):
            await asyncio.sleep(pause)
            yield item
        await asyncio.sleep(100)

    define = chain(
        step("batch", 4, max_wait=timedelta(seconds=5)), step("transform", lambda x: (now(), x))
    )

    assert place.run(trickle, define) == [(15, [0, 1, 2]), (16, [3, 4, 5, 6]), (21, [7])]


def joined(right, **options):
    def define(b, left):
        first = operator.itemgetter(0)
        return b.add_join(
            left, b.add_source(right), "join", left_key=first, right_key=first, **options
        )

    return define


MATCHES = [("b1", "b3"), ("b1", "b4"), ("b2", "b3"), ("b2", "b4")]


@pytest.mark.parametrize("late_side", ["left", "right"])
@pytest.mark.parametrize(
    ("how", "lone"),
    [
        ("inner", []),
        ("left", [("a", None)]),
        ("right", [(None, "c")]),
        ("outer", [("a", None), (None, "c")]),
    ],
)
def test_the_four_joins(place, how, lone, late_side):
    def side(name, items):
        async def read():
            await asyncio.sleep(name == late_side)
            for item in items:
                yield item

        return read

    define = joined(side("right", ["b3", "c", "b4"]), how=how)
    output = place.run(side("left", ["a", "b1", "b2"]), define)

    assert sorted(output, key=str) == sorted(MATCHES + lone, key=str)
    assert place.node("join").filtered == 2 - len(lone)


def test_a_join_fails_past_its_state_limit_whatever_its_policy(place):
    define = joined(lambda: slow(1)([]), max_state_items=2, policy=on(Exception).skip().build())

    place.fail(["a", "b", "c"], define, StateLimitError, "join")


def test_a_join_keeps_nothing_of_one_side_once_the_other_has_ended(place):
    define = joined(lambda: slow(1)(["a"] * 100), max_state_items=2)

    assert len(place.run(["a"], define)) == 100


def test_an_unhashable_join_key_is_that_items_error(place):
    define = joined(["a"], policy=on(TypeError).dead_letter().build())

    assert place.run([[[]], "a"], define) == [("a", "a")]
    assert place.dead == [[[]]]


def test_a_diamond_into_both_sides_of_a_join_does_not_deadlock(place):
    async def backwards(items):
        for item in reversed([item async for item in items]):
            yield item

    def define(b, source):
        b.connect(source, right := b.add_stream_transform(backwards))
        return b.add_join(source, right, left_key=same, right_key=same)

    assert sorted(place.run(range(300), define)) == [(n, n) for n in range(300)]


def collecting(**options):
    options = {"initial": [], "accumulate": lambda seen, n: seen.append(n) or seen, **options}
    return chain(step("aggregate", "fold", **options))


@pytest.mark.parametrize("initial", [[], list])
def test_an_aggregate_folds_each_key_from_its_own_initial_value(place, initial):
    output = place.run([1, 2, 3], collecting(key=lambda n: n % 2, initial=initial))

    assert output == [GroupResult(1, [1, 3]), GroupResult(0, [2])]


def test_an_aggregate_of_nothing_emits_nothing(place):
    assert place.run([], collecting()) == []


def test_a_window_is_emitted_as_soon_as_it_closes(place):
    async def events():
        for time in (0, 9.5, 10, 25):
            await asyncio.sleep(1)
            yield time
        await asyncio.sleep(1)

    def define(b, source):
        fold = collecting(window=10, timestamp=same)(b, source)
        b.connect(fold, stamp := b.add_transform(lambda w: (now(), w.start, w.end, w.value)))
        return stamp

    assert place.run(events, define) == [(3, 0, 10, [0, 9.5]), (4, 10, 20, [10]), (5, 20, 30, [25])]


def test_an_item_counts_in_each_sliding_window_that_holds_it(place):
    output = place.run([1, 6], collecting(window=Window.sliding(10, 5), timestamp=same))

    assert [(w.start, w.value) for w in output] == [(-5, [1]), (0, [1, 6]), (5, [6])]


def test_a_late_item_fails_the_run(place):
    error = place.fail([10, 9], collecting(window=10, timestamp=same), LateItemError, "fold")

    assert "allowed_lateness" in str(error)


@pytest.mark.parametrize(
    ("window", "times", "values", "late"),
    [
        (Window.tumbling(10, allowed_lateness=3), [12, 1, 13, 2], [[1], [12, 13]], [2]),
        (Window.sliding(10, 5), [10, 7], [[10], [10]], [7]),
    ],
)
def test_an_item_is_late_once_any_of_its_windows_has_closed(place, window, times, values, late):
    policy = on(LateItemError).dead_letter().build()

    output = place.run(times, collecting(window=window, timestamp=same, policy=policy))

    assert ([w.value for w in output], place.dead) == (values, late)


@pytest.mark.parametrize("zone", [None, UTC, timezone(timedelta(hours=2))])
def test_window_bounds_are_datetimes_like_the_timestamps(place, zone):
    def at(minute, second=0):
        return datetime(2024, 5, 1, 12, minute, second, tzinfo=zone)

    output = place.run([at(3, 30)], collecting(window=timedelta(minutes=1), timestamp=same))

    assert output == [WindowResult(None, [at(3, 30)], at(3), at(4))]
    assert output[0].start.tzinfo == zone


@pytest.mark.parametrize(
    "times", [["noon"], [True], [datetime(2024, 1, 1), datetime(2024, 1, 1, tzinfo=UTC)]]
)
def test_a_timestamp_that_cannot_be_placed_is_refused(place, times):
    place.fail(times, collecting(window=10, timestamp=same), TypeError, "fold")


def test_an_aggregate_fails_past_its_state_limit(place):
    place.fail(range(3), collecting(key=same, max_state_items=2), StateLimitError, "fold")


def test_closed_windows_do_not_count_towards_the_state_limit(place):
    assert len(place.run(range(50), collecting(window=1, timestamp=same, max_state_items=2))) == 50


def test_an_error_in_accumulate_is_past_the_aggregates_policy(place):
    define = collecting(accumulate=operator.truediv, initial=1, policy=on(Exception).skip().build())

    assert "half changed" in str(place.fail([0], define, ZeroDivisionError, "fold"))


def test_a_stream_transform_keeps_state_and_reports_bad_items(place):
    async def running_total(items, context):
        total = 0
        async for n in items:
            yield FailedItem(n, ValueError()) if n < 0 else (total := total + n)

    policy = on(ValueError).dead_letter().build()
    define = chain(step("stream_transform", running_total, "total", policy=policy))

    assert place.run([1, -1, 2], define) == [1, 3]
    assert place.dead == [-1]
    assert (place.node("total").received, place.node("total").emitted) == (3, 2)


@pytest.mark.parametrize(("function", "fix"), [(lambda _: [], "yield"), (list, "async for")])
def test_a_stream_transform_that_is_not_async_is_told_so(place, function, fix):
    define = chain(step("stream_transform", lambda items: function(items), "stream"))

    assert fix in str(place.fail([1], define, TypeError, "stream"))


def test_a_stream_sink_reads_beside_the_output(place):
    sink = Collect()

    def define(b, source):
        b.connect(source, b.add_sink(sink, "tap"))
        return source

    assert place.run(range(100), define) == sink.items == list(range(100))
    assert place.node("tap").emitted == 100


@pytest.mark.parametrize(
    ("whole_stream", "output"),
    [(False, [[0], [1, 1], [2, 2], [2]]), (True, [[0, 1], [1, 2], [2, 2]])],
)
def test_operator_state_is_per_child(place, whole_stream, output):
    child = sub_pipeline(
        step("flat_map", lambda n: [n] * (n + 1)), step("batch", 2), whole_stream=whole_stream
    )

    assert place.run(range(3), chain(step("composite", child))) == output


def test_a_whole_stream_child_has_one_context_and_streams():
    def count(item, context):
        context.items["seen"] = context.items.get("seen", 0) + 1
        return context.items["seen"]

    async def ticks():
        for _ in range(2):
            yield None
            await asyncio.sleep(5)

    saved, child = [], sub_pipeline(step("transform", count), whole_stream=True)
    run(line(ticks, step("composite", child), sink=lambda n: saved.append((now(), n))))

    assert saved == [(0, 1), (5, 2)]


def test_a_source_is_read_lazily():
    log = []

    def read():
        for n in range(2):
            log.append(f"read {n}")
            yield n

    run(line(read, step("transform", lambda n: log.append(f"got {n}")), sink=discard))

    assert log == ["read 0", "got 0", "read 1", "got 1"]


class NotAvailable:
    """Compares as pandas.NA does."""

    def __ne__(self, other):
        return self

    def __bool__(self):
        raise TypeError("boolean value of NA is ambiguous")


@pytest.mark.parametrize("how", ["inner", "outer"])
@pytest.mark.parametrize("in_time", [False, True])
@pytest.mark.parametrize(
    "missing",
    [None, float("nan"), Decimal("NaN"), NotAvailable(), (1, None), (1, (float("nan"),))],
    ids=["None", "NaN", "Decimal", "NA", "tuple", "nested"],
)
def test_a_missing_key_matches_nothing(missing, in_time, how):
    keys, pairs = [missing, missing, 0, "", (), (1, 0.0)], []
    timed = {"within": 9, "left_timestamp": int, "right_timestamp": int, "watermark_by": int}

    def pipeline(b, context):
        sides = b.add_source(range(6)), b.add_source(range(6))
        options = {"left_key": keys.__getitem__, "right_key": keys.__getitem__, "how": how}
        join = b.add_join(*sides, **options, **(timed if in_time else {}))
        b.connect(join, b.add_sink(pairs.append))

    report = run(pipeline)

    unmatched = [(0, None), (1, None), (None, 0), (None, 1)] if how == "outer" else []
    assert Counter(pairs) == Counter([(n, n) for n in range(2, 6)] + unmatched)
    assert report.nodes["join"].filtered == 4 - len(unmatched)
