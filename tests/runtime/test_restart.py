"""Restart with replay, `split()`, and items that a source reports as bad."""

import asyncio
import itertools
from collections import OrderedDict, deque
from dataclasses import dataclass, field
from decimal import Decimal

import pytest
from runtime_kit import (
    Failing,
    Resource,
    SourceResource,
    chain,
    discard,
    line,
    on,
    run,
    run_failing,
    slow,
    step,
    sub_pipeline,
)

from npipeline import (
    FailedItem,
    InMemoryDeadLetterSink,
    MaterializationLimitError,
    NestingLimitError,
    NodeWatcher,
    PipelineExecutionError,
    ReplayDivergedError,
    ResilienceDecision,
    hookimpl,
)

RESTART = on(OSError).restart(2, backoff=0).build()


def test_an_item_node_is_exited_cleanly_and_runs_the_failed_item_again(place):
    log, failing = [], Failing(1)
    node = Resource(log, "node", lambda n: log.append(n) or failing.check(n))

    assert place.run(range(3), chain(step("transform", node, "node", policy=RESTART))) == [0, 1, 2]
    assert log == ["enter node", 0, 1, "exit node", "enter node", 1, 2, "exit node"]
    assert place.node("node").restarts == 1


def test_restarts_are_counted_since_the_last_progress(place):
    def define(*items):
        return chain(step("transform", Failing(*items).check, "node", policy=RESTART))

    assert place.run(range(2), define(0, 0, 1, 1)) == [0, 1]
    assert "gave up after 3 attempts" in str(place.fail([0], define(0, 0, 0), OSError, "node"))


def test_calls_in_flight_finish_first_and_one_restart_serves_all_that_failed(place):
    log, failing = [], Failing(1, 2)

    class Service(Resource):
        async def __call__(self, n):
            await asyncio.sleep(n)
            log.append(failing.check(n))
            return n

    define = chain(step("transform", Service(log, "node"), concurrency=3, policy=RESTART))

    assert place.run([1, 2, 5], define) == [1, 2, 5]
    assert log == ["enter node", 5, "exit node", "enter node", 1, 2, "exit node"]


@pytest.mark.parametrize("restarted", ["node", "composite"])
def test_a_restart_in_a_concurrent_composite_closes_nothing_that_a_sibling_uses(place, restarted):
    log, failing = [], Failing(1)
    node = Resource(log, "node", lambda n: slow(n, lambda n: log.append(failing.check(n)) or n)(n))
    child = sub_pipeline(step("transform", node, policy=RESTART if restarted == "node" else None))
    policy = RESTART if restarted == "composite" else None

    assert place.run([1, 5], chain(step("composite", child, concurrency=2, policy=policy))) == [
        1,
        5,
    ]
    assert log == ["enter node", 5, "exit node", "enter node", 1, "exit node"]


def test_children_take_turns_at_a_stream_node_that_may_restart(place):
    log, failing = [], Failing(1)

    class Stream(Resource):
        async def transform_stream(self, items):
            async for n in items:
                await asyncio.sleep(n)
                log.append(failing.check(n))
                yield n

    child = sub_pipeline(step("stream_transform", Stream(log, "node"), policy=RESTART))

    assert place.run([1, 5], chain(step("composite", child, concurrency=2))) == [1, 5]
    assert log == ["enter node", "exit node", "enter node", 1, 5, "exit node"]


def test_a_timeout_does_not_interrupt_the_exit_of_a_restart():
    log, saved = [], []
    node = Resource(log, "node", Failing(0).check, closing_takes=10)
    child = sub_pipeline(step("transform", node, policy=RESTART))
    options = {"timeout": 5, "policy": on(TimeoutError).retry(1).build()}

    run(line([0], step("composite", child, **options), sink=saved.append))

    assert (log, saved) == (["enter node", "exit node"] * 2, [0])


class CannotFlush(Resource):
    async def __aexit__(self, *_):
        await asyncio.sleep(5)
        if not self.log.count("failed"):
            self.log.append("failed")
            raise PermissionError


def test_a_failed_exit_in_a_restart_is_not_hidden_by_an_error_that_the_composite_skips():
    def child(b, context):
        first = b.add_composite_input()
        b.connect(first, b.add_sink(CannotFlush([], "", Failing(0).check), "save", policy=RESTART))
        b.connect(first, b.add_transform(slow(1, lambda n: 1 / n)), b.add_composite_output())

    composite = step("composite", child, "child", policy=on(Exception).skip().build())

    run_failing(line([0], composite, sink=discard), PermissionError, "child::save")


def from_source(source, **options):
    """A `define` that ignores its input, and reads `source` instead."""

    def define(b, unused):
        b.connect(unused, b.add_sink(discard))
        return b.add_source(source, "read", **{"policy": RESTART, **options})

    return define


def passes(*attempts):
    """A source that gives the next list each time, and fails at the end of all but the last."""
    left = list(attempts)

    def read():
        yield from left.pop(0)
        if left:
            raise OSError

    return read


@pytest.mark.parametrize(
    ("on_restart", "attempts"),
    [
        ("replay", [[1, 2], [1], [1, 2, 3], [], [1, 2, 3, 4]]),
        ("resume", [[1, 2], [], [3], [], [4]]),
    ],
)
def test_a_restarted_source_delivers_each_item_once(place, on_restart, attempts):
    log = []
    source = SourceResource(log, "source", passes(*attempts))

    assert place.run([], from_source(source, on_restart=on_restart)) == [1, 2, 3, 4]
    assert log == ["enter source", "exit source"] * 5
    assert (place.node("read").received, place.node("read").restarts) == (4, 4)


def test_replaying_old_items_is_not_progress(place):
    define = from_source(passes([1], [1], [1], [1, 2]), on_restart="replay")

    place.fail([], define, OSError, "read")


@pytest.mark.parametrize(("second", "how"), [([2, 1, 3], "differ"), ([1], "ended after 1")])
def test_a_replay_that_differs_or_is_shorter_fails_before_it_delivers(place, second, how):
    define = from_source(passes([1, 2], second), on_restart="replay")

    assert how in str(place.fail([], define, ReplayDivergedError, "read"))
    assert 3 not in place.output


@dataclass
class Row:
    value: object
    fetched_at: object = field(default_factory=itertools.count().__next__, compare=False)


class Plain:
    def __init__(self, value):
        self.value = value


def cyclic(value):
    result = [value]
    result.append(result)
    return result


@pytest.mark.parametrize(
    "make",
    [
        *(int, str, float, Decimal, Row, Plain, cyclic),
        lambda n: {"a": [n]},
        lambda n: {n},
        lambda n: OrderedDict(a=n),
        lambda n: deque([n]),
        lambda n: memoryview(str(n).encode()),
        lambda n: (n, lambda: None),
    ],
)
def test_a_replay_is_compared_by_contents(make):
    def replaying(second):
        source = passes([make(-1)], [make(second)])
        return line(source, sink=discard, policy=RESTART, on_restart="replay")

    assert run(replaying(-1)).nodes["sink"].received == 1
    run_failing(replaying(-2), ReplayDivergedError, "source")


def test_a_shared_object_is_the_same_in_a_replay_whatever_became_of_it():
    table = []
    source = passes([[table]], [[table]])
    pipeline = line(source, sink=lambda x: x[0].append(1), policy=RESTART, on_restart="replay")

    assert run(pipeline, shared=[table]).nodes["source"].restarts == 1


def test_an_item_too_deep_to_compare_is_refused():
    item = []
    for _ in range(100_000):
        item = [item]
    pipeline = line(lambda: [item], sink=discard, policy=RESTART, on_restart="replay")

    run_failing(pipeline, NestingLimitError, "source")


def test_a_source_that_gives_its_dead_generator_again_does_not_end_quietly():
    generator = passes([1], [2])()
    pipeline = line(lambda: generator, sink=discard, policy=RESTART, on_restart="resume")

    run_failing(pipeline, ReplayDivergedError, "source")


@pytest.mark.parametrize("stream", ["text", 5])
def test_a_source_must_give_items(stream):
    run_failing(line(lambda: stream, sink=discard), TypeError, "source")


def test_a_default_policy_cannot_skip_past_a_source_that_has_raised():
    policy = on(OSError).skip().build()

    run_failing(line(passes([1], [2]), sink=discard), OSError, "source", resilience_policy=policy)


@pytest.mark.parametrize("source", [[0, 1, 2], lambda: [0, 1, 2]])
@pytest.mark.parametrize(
    "middle", [(), (step("stream_transform", lambda items: items, policy=RESTART),)]
)
def test_a_plugins_error_downstream_never_restarts_a_node_upstream(source, middle):
    class Broken(NodeWatcher):
        failing = Failing(1)

        def received(self, item, provenance):
            self.failing.check(item)

        @hookimpl
        def npipeline_watch_node(self, node):
            return self if node.id == "sink" else None

    saved = []
    pipeline = line(source, *middle, sink=saved.append, policy=RESTART, on_restart="replay")

    with pytest.raises(PipelineExecutionError, match="OSError"):
        run(pipeline, plugins=[Broken()])
    assert saved == [0]


def stream_node(kind, work, **options):
    """`work(item, number of the pass)` as a stream transform, or inside a whole-stream child."""
    count = itertools.count(1)

    async def stream(items):
        number = next(count)
        async for item in items:
            await asyncio.sleep(1)
            yield work(item, number)

    if kind == "composite":
        stream = sub_pipeline(step("stream_transform", stream), whole_stream=True)
    return chain(step(kind, stream, "node", policy=RESTART, **options))


STREAM_KINDS = pytest.mark.parametrize("kind", ["stream_transform", "composite"])


@STREAM_KINDS
def test_a_stream_node_gets_its_input_again_as_it_arrived(place, kind):
    failing = Failing(1, 3, 3, 4)

    def work(item, _):
        item.append("seen")
        failing.check(item[0])
        return item

    assert place.run([[n] for n in range(5)], stream_node(kind, work)) == [
        [n, "seen"] for n in range(5)
    ]
    assert (place.node("node").received, place.node("node").restarts) == (5, 4)


@STREAM_KINDS
def test_a_stream_node_whose_replay_differs_fails(place, kind):
    failing = Failing(2)
    define = stream_node(kind, lambda n, number: (failing.check(n), number))

    place.fail(range(4), define, ReplayDivergedError, "node")


@STREAM_KINDS
def test_outgrowing_the_replay_buffer_matters_only_to_a_later_restart(place, kind):
    def define(*items):
        failing = Failing(*items)
        return stream_node(kind, lambda n, _: failing.check(n), max_materialized_items=3)

    assert place.run(range(9), define()) == list(range(9))
    error = place.fail(range(9), define(3), MaterializationLimitError, "node")
    assert isinstance(error.__cause__.__cause__, OSError)


@pytest.mark.parametrize(("whole_stream", "limit"), [(False, 9), (True, 9), (True, 1)])
def test_a_restarted_composite_dead_letters_once(place, whole_stream, limit):
    child = sub_pipeline(
        step("flat_map", lambda n: [0, n]),
        step("transform", lambda n: 6 // n, policy=on(ZeroDivisionError).dead_letter().build()),
        step("transform", Failing(*[3] * (limit > 1)).check),
        whole_stream=whole_stream,
    )
    define = chain(step("composite", child, policy=RESTART, max_materialized_items=limit))

    assert (place.run([1, 2, 3], define), place.dead) == ([6, 3, 2], [0, 0, 0])


def test_an_upstream_error_does_not_reach_a_stream_nodes_policy_or_look_like_the_end():
    ended = []

    async def stream(items):
        async for item in items:
            yield item
        ended.append(True)

    pipeline = line(
        passes([1], []), step("stream_transform", stream, "s", policy=RESTART), sink=discard
    )

    report = run_failing(pipeline, OSError, "source").report
    assert (ended, report.nodes["s"].restarts, report.nodes["s"].status) == ([], 0, "cancelled")


def test_a_source_reports_a_bad_item_and_carries_on(place):
    source = [1, FailedItem("two", ValueError()), 3]

    assert place.run([], from_source(source, policy=on(ValueError).dead_letter().build())) == [1, 3]
    node = place.node("read")
    assert (place.dead, node.received, node.emitted, node.dead_lettered) == (["two"], 3, 2, 1)


@pytest.mark.parametrize("policy", [None, RESTART])
def test_a_bad_item_that_no_rule_drops_fails_the_run(place, policy):
    place.fail([], from_source([FailedItem(1, OSError())], policy=policy), OSError, "read")


def test_a_bad_item_is_not_reported_again_in_a_replay(place):
    bad = FailedItem("bad", ValueError())
    policy = on(OSError).restart(1).on(ValueError).dead_letter().build()
    define = from_source(passes([bad], [bad, 1]), on_restart="replay", policy=policy)

    assert (place.run([], define), place.dead) == ([1], ["bad"])


def refuse_negatives(batch):
    batch.reverse()
    if min(batch) < 0:
        raise ValueError
    return batch[::-1]


SPLIT = on(ValueError).split(then="dead_letter").build()


@pytest.mark.parametrize("kind", ["transform", "composite"])
@pytest.mark.parametrize("concurrency", [1, 2])
def test_split_isolates_bad_elements_and_keeps_the_order(place, kind, concurrency):
    node = refuse_negatives
    if kind == "composite":
        node = sub_pipeline(step("transform", node))
    define = chain(
        step("batch", 5), step(kind, node, policy=SPLIT, concurrency=concurrency), step("unbatch")
    )

    assert place.run([0, -1, 2, 3, -4, 5], define) == [0, 2, 3, 5]
    assert place.dead == [[-1], [-4]]


def test_one_bad_row_in_500_costs_one_dead_letter_and_few_calls():
    calls, saved, letters = [], [], InMemoryDeadLetterSink()

    def save(batch):
        calls.append(len(batch))
        saved.extend(refuse_negatives(batch))

    rows = [-n if n == 321 else n for n in range(500)]
    pipeline = line(rows, step("batch", 500), sink=save)
    run(pipeline, resilience_policy=SPLIT, dead_letter_sink=letters)

    assert saved == [n for n in range(500) if n != 321]
    assert [letter.item for letter in letters.letters] == [[-321]]
    assert len(calls) <= 19


def test_a_custom_policy_that_retries_a_finished_stream_fails_the_run():
    class AlwaysRetry:
        def decide(self, failure):
            return ResilienceDecision.retry()

    pipeline = line(passes([1], [2]), sink=discard, policy=AlwaysRetry())

    assert "only restart or fail" in str(run_failing(pipeline, OSError, "source"))
