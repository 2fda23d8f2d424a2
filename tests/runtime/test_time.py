"""Sessions, watermarks, idleness and joins in time, one rule at a time. An event is (key, time)."""

import asyncio
import gc
import itertools
import math
import operator
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest
from runtime_kit import LoopClock, in_virtual_time, now, on, run, run_failing, step, sub_pipeline

from npipeline import (
    Checkpoint,
    CheckpointError,
    EarlyItemError,
    InMemoryDeadLetterSink,
    LateItemError,
    PipelineContext,
    PipelineRunner,
    PipelineValidationError,
    SinkNode,
    StateLimitError,
    Window,
)
from npipeline.extend.checkpoints import MemoryStore

KEY, TIME = operator.itemgetter(0), operator.itemgetter(1)
SET_ASIDE = on(LateItemError, EarlyItemError).dead_letter().build()
KEYS = {"left_key": KEY, "right_key": KEY}
IN_TIME = {**KEYS, "left_timestamp": TIME, "right_timestamp": TIME}
STOP = object()


def at(*times, key="a"):
    return [(key, time) for time in times]


def live(*script):
    """A source that gives the events of `script`, sleeps for its numbers, and raises its errors."""
    steps = iter(script)

    async def source(context):
        for each in steps:
            if each is STOP:
                context.request_stop()
            elif isinstance(each, Exception):
                raise each
            elif isinstance(each, tuple):
                yield each
            else:
                await asyncio.sleep(each)

    return source


def windows(window=10, **options):
    if getattr(window, "is_session", False):
        options.setdefault("merge", operator.add)
    defaults = {"initial": list, "accumulate": lambda times, event: [*times, TIME(event)]}
    options = {"key": KEY, "timestamp": TIME, "policy": SET_ASIDE, **defaults, **options}
    return step("aggregate", "window", window=window, **options)


class Outcome:
    """Runs sources, which all feed a line of nodes or are the sides of a join."""

    def __init__(self, sources, *middle, join=None, context=None, **source_options):
        self.outputs, self.moments, letters = [], [], InMemoryDeadLetterSink()

        def pipeline(b, _):
            firsts = [
                b.add_source(s, f"source{n}x", **source_options) for n, s in enumerate(sources)
            ]
            if join is not None:
                firsts = [b.add_join(*firsts, **join)]
            rest = [*(add(b) for add in middle), b.add_sink(self._save, "sink")]
            for first in firsts:
                b.connect(first, rest[0])
            for pair in itertools.pairwise(rest):
                b.connect(*pair)

        self.report = run(pipeline, dead_letter_sink=letters, **(context or {}))
        self.late = [letter.item for letter in letters.letters]

    def _save(self, output):
        self.outputs.append(output)
        self.moments.append(now())

    @property
    def values(self):
        return [window.value for window in self.outputs]


def test_a_session_covers_its_first_item_to_a_gap_after_its_last():
    outcome = Outcome([[*at(0, 4), *at(5, key="b"), *at(9)]], windows(Window.session(5)))

    assert outcome.outputs == [("a", [0, 4], 0, 9), ("b", [5], 5, 10), ("a", [9], 9, 14)]


async def add_later(earlier, later):
    await asyncio.sleep(1)
    return earlier + later


@pytest.mark.parametrize("merge", [operator.add, add_later])
def test_an_item_that_bridges_two_sessions_merges_them(merge):
    settled = []

    outcome = Outcome(
        [at(8, 0, 4)],
        windows(Window.session(5, allowed_lateness=10), merge=merge),
        on_settled=lambda event, fate: settled.append((TIME(event), fate)),
    )

    assert outcome.outputs == [("a", [0, 8, 4], 0, 13)]
    assert sorted(settled) == [(0, "saved"), (4, "saved"), (8, "saved")]


@pytest.mark.parametrize(
    ("events", "late"),
    [
        pytest.param(
            [*at(20), *at(15, key="b")], at(15, key="b"), id="it would start a closed one"
        ),
        pytest.param([*at(20), *at(16, key="b")], [], id="it starts one that is still open"),
        pytest.param([*at(0), *at(5, key="b"), *at(4)], at(4), id="it would join a closed one"),
        pytest.param(at(0, 7, 4), at(4), id="it would bridge a closed and an open one"),
        pytest.param(at(10, 14, 18, 22, 7), [], id="it is old, but joins an open one"),
        pytest.param(
            [*at(0), *at(15, key="b"), *at(15, 11, 7, 3)], at(3), id="that one is long forgotten"
        ),
    ],
)
def test_an_item_is_late_if_its_session_has_closed(events, late):
    assert Outcome([events], windows(Window.session(5))).late == late


def test_the_watermark_follows_the_slowest_source_that_has_not_ended():
    fast, slow = live(*at(1, 25, 45), 100), live(5, *at(2), 5, *at(12), 5)

    outcome = Outcome([fast, slow], windows())

    assert outcome.values == [[1, 2], [12], [25], [45]]
    assert outcome.moments == [10, 15, 15, 100]


def test_a_source_that_a_stop_cut_short_still_holds_the_watermark_back():
    acknowledged = []

    outcome = Outcome(
        [live(*at(1), 100), live(*at(2, 25), 5, STOP)],
        windows(),
        on_settled=lambda event, _: acknowledged.append(event),
    )

    assert (outcome.outputs, acknowledged, outcome.report.nodes["window"].held_back) == ([], [], 3)


def test_the_watermark_waits_for_an_item_in_backoff_and_no_longer():
    errors = [ConnectionError()]

    async def flaky(event):
        if errors:
            raise errors.pop()
        return event

    retry = on(ConnectionError).retry(1, backoff=30).build()
    call = step("transform", flaky, concurrency=2, ordered=False, policy=retry)

    outcome = Outcome([live(*at(1, 2, 15), 100)], call, windows())

    assert (outcome.values, outcome.moments) == ([[2, 1], [15]], [30, 100])


def test_windows_close_on_the_way_behind_mixed_batches_that_lose_most_items():
    def source(key):
        return live(*itertools.chain.from_iterable(((key, n), 0.01) for n in range(300)), 100)

    keep_one = step("transform", lambda batch: batch[:1])

    outcome = Outcome(
        [source("a"), source("b")], step("batch", 4), keep_one, step("unbatch"), windows()
    )

    assert (outcome.moments[0] < 2, outcome.late) == (True, [])


@pytest.mark.parametrize("copies", [1, 2])
@pytest.mark.parametrize("length", [3, 150])
def test_a_mixed_batch_moves_a_value_only_for_the_sources_that_gave_it(length, copies):
    def one_key_then(first, second):
        events = [*at(*range(0, 10 * length, 10), key=first), *at(0, key=second)]
        return live(*(each for event in events for each in (event, 1)))

    outcome = Outcome(
        [one_key_then("a", "b"), one_key_then("b", "a")],
        step("batch", 2),
        step("transform", lambda events: events * copies, "bulk_call"),
        step("unbatch"),
        windows(watermark_by=KEY),
    )

    assert outcome.late == []
    assert sum(map(len, outcome.values)) == 2 * (length + 1) * copies


def test_a_mixed_batch_of_one_value_moves_it_for_all_its_sources():
    outcome = Outcome(
        [live(("a", 0), 1, ("a", 10), 100), live(("a", 1), 1, ("a", 11), 100)],
        step("batch", 2),
        step("transform", lambda events: events[::-1], "bulk_call"),
        step("unbatch"),
        windows(watermark_by=KEY),
    )

    assert outcome.moments == [1, 101]


class Drain(SinkNode):
    async def consume(self, items, context):
        async for _ in items:
            pass


class DrainUntilExit(Drain):
    def __enter__(self):
        return self

    def __exit__(self, *details):
        pass


def held_in_a_side_branch(b, context):
    first = b.add_composite_input(whole_stream=True)
    b.connect(first, b.add_composite_output())
    b.connect(first, b.add_batch(1000), b.add_sink(len))


def held_until_a_sink_exits(b, context):
    first = b.add_composite_input()
    b.connect(first, b.add_composite_output())
    b.connect(first, b.add_sink(DrainUntilExit()))


@pytest.mark.parametrize("child", [held_in_a_side_branch, held_until_a_sink_exits])
def test_an_item_that_is_unfinished_elsewhere_holds_no_watermark_back(child):
    sources = live(*at(1, 15), 100), live(*at(15), 100)

    outcome = Outcome(sources, step("composite", child), windows(), on_settled=lambda *_: None)

    assert outcome.moments == [0, 100]


def test_a_source_whose_way_to_the_node_has_ended_holds_nothing_back():
    moments = []

    async def only_the_first(events):
        yield await anext(events)

    def pipeline(b, context):
        source, window = b.add_source(live(*at(1), 100)), windows(policy=None, idle_timeout=999)(b)
        b.connect(source, b.add_sink(len))
        b.connect(source, b.add_stream_transform(only_the_first), window)
        b.connect(
            b.add_source(live(1, *at(15), 100)), window, b.add_sink(lambda _: moments.append(now()))
        )

    run(pipeline)

    assert moments == [1, 101]


class Partitions:
    """Each key is a partition. `backlog` says which there are."""

    def __init__(self, backlog, *script):
        self.backlog, self.read = backlog, live(*script)

    def __call__(self, context):
        return self.read(context)

    def partition_of(self, event):
        return KEY(event)

    def partitions(self):
        return self.backlog


def test_a_partition_that_has_given_nothing_holds_the_watermark_back():
    source = Partitions({"a": False, "b": False}, *at(1, 25), 7, *at(2, 12, key="b"), 100)

    outcome = Outcome([source], windows(key=None))

    assert (outcome.values[0], outcome.moments[0], outcome.late) == ([1, 2], 7, [])


@pytest.mark.parametrize(("has_backlog", "closes_at"), [(False, 5), (True, 20)])
def test_a_partition_is_idle_beside_a_busy_one_unless_it_has_a_backlog(has_backlog, closes_at):
    busy = itertools.chain.from_iterable((("a", 10 + n), 1) for n in range(20))
    source = Partitions({"a": False, "b": has_backlog}, *at(1), *busy)

    assert Outcome([source], windows(idle_timeout=5)).moments[0] == closes_at


def test_a_backlog_that_shows_up_in_idleness_closes_no_window():
    class CutOff(Partitions):
        def partitions(self):
            return {"a": 7 < now() < 30}

    outcome = Outcome([CutOff(None, *at(1), 30, *at(2))], windows(idle_timeout=5))

    assert (outcome.values, outcome.late) == ([[1, 2]], [])


def test_an_error_in_partitions_fails_the_run_and_names_the_source():
    def pipeline(b, context):
        source = b.add_source(Partitions(None, *at(1), 1), "topic")
        b.connect(source, windows(policy=None)(b), b.add_sink(print))

    assert "partitions() of the source 'topic'" in str(run_failing(pipeline, TypeError, "window"))


def test_while_all_are_idle_the_last_window_closes_with_the_clock_and_its_items_settle():
    settled_at = []

    outcome = Outcome(
        [live(*at(1, 4), 100, *at(9, 200))],
        windows(idle_timeout=5),
        on_settled=lambda event, fate: settled_at.append(now()),
    )

    assert (outcome.values, outcome.late) == ([[1, 4], [200]], at(9))
    assert settled_at[:2] == [5 + 6, 5 + 6]


def test_an_idle_source_holds_nothing_back_until_it_wakes():
    busy = itertools.chain.from_iterable((("a", 10 * n), 1) for n in range(12))
    sleepy = live(7.5, *at(71), 3)

    outcome = Outcome([live(*busy), sleepy], windows(idle_timeout=5))

    assert (outcome.moments[:9], outcome.late) == ([5] * 5 + [6, 7, 10.5, 10.5], [])


def test_a_source_is_not_idle_while_its_item_is_in_flight():
    async def slow(event):
        await asyncio.sleep(50 * (TIME(event) == 2))
        return event

    call = step("transform", slow, concurrency=2)

    outcome = Outcome([live(*at(1, 2), 500)], call, windows(idle_timeout=5))

    assert outcome.values == [[1, 2]]
    assert 50 + 8 <= outcome.moments[0] <= 50 + 5 + 8


def test_a_source_that_is_down_is_not_idle():
    source = live(*at(1), 6, ConnectionError(), *at(5))
    restart = on(ConnectionError).restart(1, backoff=100).build()

    outcome = Outcome([source], windows(idle_timeout=5), policy=restart, on_restart="resume")

    assert outcome.values == [[1, 5]]


def test_a_read_that_a_blocking_node_kept_from_the_loop_is_not_idle():
    def block(window):
        asyncio.get_running_loop().now += 60 * (window.start == 0)
        return window

    sources = live(*at(1, 15, 55), 100), live(*at(2, 11), 1, *at(12))

    assert Outcome(sources, windows(idle_timeout=5), step("transform", block)).late == []


def test_a_window_after_a_window_is_idle_only_once_that_one_is_empty():
    as_event = step("transform", lambda window: ("a", window.start))
    total = step(
        "aggregate",
        "total",
        timestamp=TIME,
        window=30,
        initial=0,
        accumulate=lambda count, _: count + 1,
        idle_timeout=1,
    )

    outcome = Outcome([live(*at(1, 11, 21), 500)], windows(idle_timeout=50), as_event, total)

    assert outcome.values == [3]
    assert 50 + 9 < outcome.moments[0] < 100


def test_with_watermark_by_keys_can_be_read_one_after_another():
    source = live(*at(1, 11, 21), *at(2, 12, 3, key="b"), 100)

    outcome = Outcome([source], windows(watermark_by=KEY))

    assert (outcome.values, outcome.late) == ([[1], [11], [2], [21], [12]], at(3, key="b"))
    assert outcome.moments == [0, 0, 0, 100, 100]


def test_a_value_of_watermark_by_waits_only_for_the_partitions_that_have_given_it():
    source = Partitions({"a": False, "b": False}, *at(1, 11), 100)

    assert Outcome([source], windows(watermark_by=KEY)).moments == [0, 100]


def failing(events, cause, **options):
    def pipeline(b, context):
        b.connect(b.add_source(events), windows(policy=None, **options)(b), b.add_sink(list))

    return str(run_failing(pipeline, cause, "window"))


@pytest.mark.parametrize("time", [math.nan, math.inf])
def test_a_timestamp_that_is_not_finite_is_an_error(time):
    assert "timestamp must be finite" in failing(at(time), ValueError)


def test_a_key_with_two_values_of_watermark_by_is_an_error():
    assert "same for all items of a key" in failing(at(1, 2), ValueError, watermark_by=TIME)


def test_the_values_of_watermark_by_have_a_limit():
    events = [(key, time) for key in range(9) for time in (0, 50)]
    options = {"watermark_by": KEY, "max_state_items": 5}

    assert "max_state_items" in failing(events, StateLimitError, **options)


@pytest.mark.parametrize(
    "written", [lambda t: t, datetime.timestamp, lambda t: t.astimezone().replace(tzinfo=None)]
)
def test_an_item_too_far_ahead_of_the_clock_moves_nothing(written):
    start = datetime(2026, 1, 1, tzinfo=UTC)
    times = [written(start + timedelta(seconds=each)) for each in (0, 61, 1, 60, 61)]
    saved, letters = [], InMemoryDeadLetterSink()

    class DatedClock(LoopClock):
        def now(self):
            return start + timedelta(seconds=now())

    def pipeline(b, context):
        source = b.add_source(live(*at(*times[:4]), 1, *at(times[4])))
        b.connect(source, windows(max_ahead=60)(b), b.add_sink(saved.append))

    context = PipelineContext(dead_letter_sink=letters)
    in_virtual_time(PipelineRunner(clock=DatedClock()).run_async(pipeline, context))

    assert [window.value for window in saved] == [[times[0], times[2]], times[3:]]
    assert [(type(each.error), each.item) for each in letters.letters] == [
        (EarlyItemError, ("a", times[1]))
    ]


def test_a_join_pairs_items_at_most_within_apart():
    outcome = Outcome([at(10), at(4, 5, 15, 16)], join={**IN_TIME, "within": 5})

    assert sorted(TIME(right) for _, right in outcome.outputs) == [5, 15]


def test_a_join_emits_and_settles_unmatched_items_as_the_watermark_passes():
    left, right = live(*at(0, 50), 100), live(*at(7, key="b"), 1, *at(8, key="b"), 100)
    join = {**IN_TIME, "within": 5, "allowed_lateness": 2, "how": "left"}
    settled = {}

    outcome = Outcome([left, right], join=join, on_settled=lambda e, _: settled.update({e: now()}))

    assert (outcome.outputs[0], outcome.moments[0], settled["a", 0]) == ((("a", 0), None), 1, 1)


def test_an_item_further_behind_than_a_joins_lateness_is_late():
    join = {**IN_TIME, "within": 5, "allowed_lateness": 2, "policy": SET_ASIDE}

    outcome = Outcome([live(*at(20), 1, *at(18, 17)), live(*at(20), 5)], join=join)

    assert (len(outcome.outputs), outcome.late) == (2, at(17))


def test_a_stop_finds_no_item_of_a_join_in_time_unmatched():
    join = {**IN_TIME, "within": 5, "how": "outer"}

    outcome = Outcome([live(*at(0), 100), live(*at(3, key="b"), 1, STOP)], join=join)

    assert (outcome.outputs, outcome.report.nodes["join"].held_back) == ([], 2)


def test_one_source_can_feed_both_sides_of_a_join_and_a_rare_side_holds_nothing_back():
    moments = {}

    def pipeline(b, context):
        route, left, right = b.add_route(), b.add_transform(tuple), b.add_transform(list)
        b.connect(b.add_source(live(*at(0, 20), 100)), route)
        b.connect_when(route, right, lambda event: KEY(event) == "b")
        b.connect_otherwise(route, left)
        join = b.add_join(left, right, within=5, how="left", **IN_TIME)
        b.connect(join, b.add_sink(lambda pair: moments.update({TIME(pair[0]): now()})))

    run(pipeline)

    assert moments == {0: 0, 20: 100}


def test_a_window_after_a_join_in_time_closes_once_the_join_can_add_nothing_to_it():
    left = live(*at(8, key="b"), *at(12), 1, *at(30), 1, *at(50), 100)
    right = live(*at(12), 1, *at(30), 1, *at(50), 100)
    left_one = step("transform", operator.itemgetter(0))

    outcome = Outcome(
        [left, right], left_one, windows(), join={**IN_TIME, "within": 5, "how": "left"}
    )

    assert (outcome.values, outcome.moments) == ([[8], [12], [30], [50]], [1, 2, 102, 102])


ORDERS = [("a", 1), ("b", 15), ("a", 25), ("b", 35)]
ITS_ORDER = step("transform", operator.itemgetter(0))


def test_a_window_after_a_lookup_waits_for_the_table_and_then_follows_the_stream():
    table = live(1, ("b",), 1, ("a",), ("never asked for",))

    outcome = Outcome([live(*ORDERS, 5, ("a", 45), 100), table], ITS_ORDER, windows(), join=KEYS)

    assert (outcome.moments, outcome.late) == ([2, 2, 2, 5, 105], [])


@pytest.mark.parametrize(
    ("how", "table"),
    [("left", lambda rows: live(1, *rows)), ("inner", list)],
    ids=["their own rows may be emitted", "the other side is sure to end"],
)
def test_rows_of_a_side_that_has_ended_are_still_on_their_way_if(how, table):
    rows = [*((n,) for n in range(200)), ("b",), ("a",)]

    outcome = Outcome([ORDERS, table(rows)], ITS_ORDER, windows(), join={**KEYS, "how": how})

    assert (outcome.values, outcome.late) == ([[1], [15], [25], [35]], [])


def test_a_source_that_runs_ahead_waits_so_that_the_state_stays_small():
    sparse, dense = at(*range(3000)), at(*(n / 2 for n in range(6000)))
    join = {**IN_TIME, "within": 0, "max_state_items": 600}

    assert len(Outcome([sparse, dense], join=join).outputs) == 3000


def test_a_silent_side_ends_in_the_state_limit_and_not_in_a_hang():
    def pipeline(b, context):
        left, right = b.add_source(at(*range(2000))), b.add_source(live(math.inf))
        b.connect(
            b.add_join(left, right, within=1, max_state_items=500, **IN_TIME), b.add_sink(list)
        )

    assert "idle_timeout" in str(run_failing(pipeline, StateLimitError, "join"))


@pytest.mark.parametrize("by", [None, KEY], ids=["one watermark", "watermark_by"])
@pytest.mark.parametrize("kind", ["session", "tumbling", "join"])
@pytest.mark.parametrize("acknowledges", [False, True], ids=["stamps alone", "acknowledged"])
def test_nothing_piles_up_on_a_long_stream(kind, by, acknowledges):
    sizes = []

    def events():
        for n in range(1500):
            if n in (400, 1499):
                gc.collect()
                sizes.append(len(gc.get_objects()))
            yield (n % 3 if by else n // 2, n)

    async def same(event):
        return event

    def pipeline(b, context):
        source = b.add_source(events, on_settled=(lambda *_: None) if acknowledges else None)
        last = b.add_transform(same, concurrency=2, ordered=False)
        b.connect(source, last)
        if kind == "join":
            last = b.add_join(source, last, within=1, watermark_by=by, **IN_TIME)
        else:
            shape = Window.session(2) if kind == "session" else 2
            b.connect(last, last := windows(shape, watermark_by=by, policy=None)(b))
        b.connect(last, b.add_sink(bool if acknowledges else Drain()))

    gc.freeze()  # so that the objects of other tests are not walked
    try:
        run(pipeline)
    finally:
        gc.unfreeze()

    assert sizes[1] - sizes[0] < 550


def test_a_child_that_runs_per_item_closes_no_window_early():
    async def slow_first(event):
        await asyncio.sleep(TIME(event) == 1)
        return event

    mix = step("transform", slow_first, concurrency=2, ordered=False)
    child = sub_pipeline(step("unbatch"), mix, windows())

    assert Outcome([[at(1, 15, 25)]], step("composite", child)).values == [[1], [15], [25]]


def sessions_of_a_list(b, context):
    session = windows(Window.session(5), policy=None)
    sub_pipeline(step("unbatch"), session)(b, context)


def test_a_child_keeps_time_on_an_executor_too():
    def pipeline(b, context):
        child = b.add_composite(sessions_of_a_list, executor=pool)
        b.connect(b.add_source([at(1, 2, 30)]), child, b.add_sink(saved.append))

    saved = []
    with ThreadPoolExecutor(1) as pool:
        PipelineRunner().run(pipeline)

    assert saved == [("a", [1, 2], 1, 7), ("a", [30], 30, 35)]


def test_behind_a_composite_that_may_restart_mixed_sources_wait_for_the_end(caplog):
    restart = on(ConnectionError).restart(1).build()
    child = step("composite", sub_pipeline(whole_stream=True), "child", policy=restart)

    outcome = Outcome([at(1, 25), live(5, *at(2))], child, windows())

    assert outcome.values == [[1, 2], [25]]
    assert "through 'child', since that may be restarted" in caplog.text


def test_a_closed_session_stays_closed_after_a_resume():
    store, first = MemoryStore(), live(*at(0), *at(6, key="b"), STOP, 1)

    def resumed(source, **options):
        context = {"checkpoint": Checkpoint(store, "job")}
        session = windows(Window.session(5), **options)
        return Outcome([source], session, context=context, on_settled=lambda *_: None)

    assert resumed(first).values == [[0]]
    with pytest.raises(CheckpointError, match="saved without watermark_by="):
        resumed(live(), watermark_by=KEY)
    outcome = resumed(live(*at(4), *at(7, key="b")))
    assert (outcome.values, outcome.late) == ([[6, 7]], at(4))


FOLD = {"initial": 0, "accumulate": max}
WINDOW = {**FOLD, "window": 5, "timestamp": TIME}


@pytest.mark.parametrize(
    ("options", "fix"),
    [
        ({**WINDOW, "window": Window.session(5)}, "Give merge="),
        ({**WINDOW, "window": Window.session(5), "merge": 3}, "merge: "),
        ({**WINDOW, "merge": max}, r"Give window=Window.session\(gap\)"),
        ({**WINDOW, "window": math.inf}, "leave out window="),
        ({**WINDOW, "window": "5m"}, "the window's size must be seconds"),
        ({**WINDOW, "allowed_lateness": 5}, "an aggregate has no .* Give it to the window"),
        ({**WINDOW, "idle_timout": 5}, "Did you mean idle_timeout="),
        ({**IN_TIME, "whithin": 5}, "Did you mean within="),
        ({**WINDOW, "watermark_by": KEY}, "Give key="),
        ({**WINDOW, "key": KEY, "watermark_by": "id"}, "watermark_by: "),
        ({**WINDOW, "idle_timeout": 0}, "idle_timeout must be seconds or a timedelta, above zero"),
        ({**WINDOW, "max_ahead": math.inf}, "leave it out"),
        ({**FOLD, "idle_timeout": 5}, "Give window= and timestamp="),
        ({**KEYS, "within": 5, "left_timestamp": TIME}, "Give right_timestamp= too"),
        ({**IN_TIME, "within": -1}, "within must be"),
        (IN_TIME, "Give within="),
        ({**KEYS, "allowed_lateness": 5}, "Give within="),
        ({**KEYS, "max_ahead": 5}, "Give within= and both timestamps"),
    ],
)
def test_options_that_cannot_work_are_refused_with_the_fix(options, fix):
    def pipeline(b, context):
        if "left_key" in options:
            node = b.add_join(b.add_source([]), b.add_source([]), **options)
        else:
            b.connect(b.add_source([]), node := b.add_aggregate(**options))
        b.connect(node, b.add_sink(print))

    with pytest.raises(PipelineValidationError, match=fix):
        run(pipeline)


@pytest.mark.parametrize("zone", [None, UTC])
def test_a_window_ends_where_the_calendar_does(zone):
    first, last = (each.replace(tzinfo=zone) for each in (datetime.min, datetime.max))

    early, late = Outcome([at(first, last)], windows(timedelta(days=7))).outputs

    assert (early.start, early.value, late.end, late.value) == (first, [first], last, [last])
