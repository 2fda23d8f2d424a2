"""What a resumed run finds: nodes' state, `context.items`, sources' places, and the report."""

import asyncio
import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from job_kit import Crash, Job, Once, crash_on
from runtime_kit import Failing, discard, line, on, slow, step, sub_pipeline

from npipeline import (
    Backoff,
    Checkpoint,
    CheckpointError,
    ErrorBudgetError,
    PipelineContext,
    PipelineExecutionError,
    PipelineRunner,
    Position,
    ReplayDivergedError,
    SinkNode,
    hookimpl,
)
from npipeline.extend import NodeWatcher, Participant
from npipeline.extend.checkpoints import MemoryStore

RESTART = on(OSError).restart(3, Backoff.fixed(10)).build()


def stop_on(wanted):
    def stopping(item, context):
        if item == wanted:
            context.request_stop()
        return item

    return stopping


@pytest.fixture(params=[crash_on, stop_on], ids=["crash", "stop"])
def result(request):
    """What a line gives when its first run ends at the item 5. `steps()` makes the nodes anew."""

    def run_twice(steps, source=lambda: range(10), **options):
        once, ends = Once(), step("transform", request.param(5), "ends")

        def define(b, context):
            line(source(), ends, *steps(), sink=once.sink(), **options)(b, context)

        job = Job(define, every_items=2)
        job.crash() if request.param is crash_on else job.run()
        assert once.items is None
        assert job.run().resumed is not None
        return once.items

    return run_twice


class Stateful:
    state = 0

    def snapshot(self):
        return self.state

    def restore(self, state):
        self.state = state


class RunningSum(Stateful):
    def __call__(self, item):
        self.state += item
        return self.state


class Total(Stateful):
    async def __call__(self, items):
        async for item in items:
            self.state += item
        yield self.state


class Cursor(Stateful):
    def __call__(self):
        while self.state < 10:
            self.state += 1
            yield self.state - 1


def summing(**options):
    return step("aggregate", "sum", initial=0, accumulate=lambda a, b: a + b, **options)


VALUE = step("transform", lambda result: result.value, "value")
KEPT = {
    "item node": (
        lambda: [step("transform", RunningSum(), "sum")],
        [0, 1, 3, 6, 10, 15, 21, 28, 36, 45],
    ),
    "stream node": (lambda: [step("stream_transform", Total(), "sum")], [45]),
    "aggregate": (lambda: [summing(), VALUE], [45]),
    "window": (lambda: [summing(window=4, timestamp=lambda n: n), VALUE], [6, 22, 17]),
}


@pytest.mark.parametrize(("steps", "expected"), KEPT.values(), ids=KEPT)
@pytest.mark.parametrize("nested", [False, True], ids=["root", "in a composite"])
def test_a_node_is_as_it_was(result, steps, expected, nested):
    def composite():
        return [step("composite", sub_pipeline(*steps(), whole_stream=True), "child")]

    assert result(composite if nested else steps) == expected


@pytest.mark.parametrize("blocking", [False, True])
def test_a_source_goes_on_from_its_snapshot(result, blocking):
    assert result(list, Cursor, on_restart="resume", blocking=blocking) == list(range(10))


def test_items_on_an_executor_are_neither_lost_nor_repeated():
    once, crashing, checkpoint = Once(), crash_on(7), Checkpoint(MemoryStore(), every_items=3)

    def define(b, context):
        remote = step("transform", abs, executor=pool)
        line(range(10), remote, step("transform", crashing), sink=once.sink())(b, context)

    with ThreadPoolExecutor(2) as pool:
        with pytest.raises(Crash):
            PipelineRunner().run(define, PipelineContext(checkpoint=checkpoint))
        report = PipelineRunner().run(define, PipelineContext(checkpoint=checkpoint))
    assert (report.nodes["source"].emitted, once.items) == (4, list(range(10)))


def test_a_join_keeps_both_sides():
    once, crashing = Once(), crash_on(3)

    def define(b, context):
        left, right = b.add_source(range(6), "left"), b.add_source([5, 3, 1, 7], "right")
        b.connect(left, left := b.add_transform(crashing))
        join = b.add_join(left, right, "join", left_key=int, right_key=int)
        b.connect(join, b.add_transform(tuple), b.add_sink(once.sink(), "save"))

    job = Job(define, every_items=1)
    job.crash()
    job.run()
    assert sorted(once.items) == [(1, 1), (3, 3), (5, 5)]


def test_a_restart_after_a_resume_goes_back_to_the_saved_state():
    once, failing, crashing = Once(), Failing(7), crash_on(5)

    def define(b, context):
        child = sub_pipeline(
            step("transform", RunningSum(), "sum"),
            step("transform", lambda total: failing.check(7 if total == 28 else 0) * 0 + total),
            whole_stream=True,
        )
        composite = step("composite", child, "child", policy=RESTART)
        line(range(10), step("transform", crashing), composite, sink=once.sink())(b, context)

    job = Job(define, every_items=2)
    job.crash()
    assert job.run().nodes["child"].restarts == 1
    assert once.items == KEPT["item node"][1]


@pytest.mark.parametrize("stateless", [False, True])
def test_a_stream_node_that_restarts_counts_no_item_twice(stateless):
    class Flaky(Stateful):
        async def __call__(self, items):
            async for item in items:
                self.state += failing.check(item)
                yield self.state

    failing, saved = Failing(3), []
    flaky = step("stream_transform", Flaky(), "sum", policy=RESTART, stateless=stateless)
    Job(line(range(5), flaky, sink=saved.append)).run()
    assert saved == [0, 1, 3, 6, 10]


def test_saved_items_win_and_references_are_left_out():
    def count(item, context):
        context.items["count"] += 1

    job = Job(line(range(6), step("transform", crash_on(5)), sink=count), every_items=2)
    job.crash(items={"count": 0, "lock": threading.Lock()})
    job.run(items={"count": 100, "lock": "new"})
    assert dict(job.context.items) == {"count": 6, "lock": "new"}


def test_a_container_that_the_definition_took_from_the_items_is_refilled():
    once, crashing = Once(), crash_on(3)

    def define(b, context):
        seen = context.items.setdefault("seen", set())
        is_new = step("filter", lambda item: item not in seen and not seen.add(item))
        line([1, 2, 3, 1, 2], step("transform", crashing), is_new, sink=once.sink())(b, context)

    job = Job(define, every_items=1)
    job.crash()
    job.run()
    assert once.items == [1, 2, 3]


def test_the_items_outlast_a_crash_while_publishing():
    job = Job(line([1], sink=lambda item, context: context.items.update(last=item)))
    job.crash("finish", 1)
    job.run()
    assert dict(job.context.items) == {"last": 1}


class Buffered:
    def __init__(self, saved):
        self.saved, self.held = saved, []

    def __call__(self, item):
        self.held.append(item)

    def flush(self):
        self.saved += self.held
        self.held = []


class BufferedStream(Buffered, SinkNode):
    async def consume(self, items, context):
        async for item in items:
            self.held.append(item)


@pytest.mark.parametrize("ends", [crash_on, stop_on])
@pytest.mark.parametrize("kind", [Buffered, BufferedStream])
def test_a_sink_is_flushed_before_each_checkpoint(kind, ends):
    saved, ending = [], ends(4)

    def define(b, context):
        options = {"stateless": True} if kind is BufferedStream else {}
        source = b.add_source(range(7), "read")
        b.connect(source, b.add_transform(ending), b.add_sink(kind(saved), "save", **options))

    job = Job(define, every_items=2)
    job.crash() if ends is crash_on else job.run()
    job.run()
    assert saved == list(range(7))


def test_a_sink_with_flush_on_an_executor_is_refused():
    def define(b, context):
        b.connect(b.add_source([1]), b.add_sink(Buffered([]), "save", executor=pool))

    with ThreadPoolExecutor(1) as pool, pytest.raises(CheckpointError, match=r"'save'.*flush\(\)"):
        Job(define).run()


def test_a_sink_that_numbers_its_rows_is_refused_in_a_composite_that_restarts():
    class Numbered(Participant):
        defers_writes = True

        def __call__(self, item):
            pass

    def child(b, context):
        first = b.add_composite_input(whole_stream=True)
        b.connect(first, b.add_sink(Numbered(), "insert"))
        b.connect(first, b.add_composite_output())

    job = Job(line([1], step("composite", child, "child", policy=RESTART), sink=discard))
    with pytest.raises(CheckpointError, match="restart of 'child' gives the sink 'child::insert'"):
        job.run()


def test_a_stop_covers_nothing_that_a_sink_then_fails_to_commit():
    saved, failing = [], Failing("commit")

    class Transaction(list):
        def __enter__(self):
            self.clear()

        def __call__(self, item):
            self.append(item)

        def __exit__(self, *details):
            failing.check("commit")
            saved.extend(self)

    job = Job(line(range(4), step("transform", stop_on(1)), sink=Transaction()))
    with pytest.raises(PipelineExecutionError, match="commit"):
        job.run()
    assert job.run().stopped
    job.run()
    assert saved == [0, 1, 2, 3]


def test_the_report_and_the_log_say_what_came_before_and_what_may_repeat(caplog):
    safe = step("transform", crash_on(5), "safe", idempotent=True)
    job = Job(line(range(10), safe, sink=discard), every_items=2)
    job.crash()
    report = job.run()
    assert (report.resumed.nodes["sink"].received, report.nodes["sink"].received) == (4, 6)
    assert report.resumed.may_repeat == ("sink",)
    assert caplog.messages[-1].endswith("since its last checkpoint: 'sink'")
    assert job.run().resumed is None


def test_a_named_job_runs_once(caplog):
    saved = []
    job = Job(line([1], sink=saved.append), job="monday")
    assert [job.run().already_finished for _ in range(2)] == [False, True]
    assert saved == [1]
    assert caplog.messages == ["The job 'monday' has finished before, so it was not run again"]


def test_the_error_budget_counts_over_the_whole_job(caplog):
    caplog.set_level(logging.CRITICAL, "npipeline")
    crashing = crash_on("2")

    def define(b, context):
        b.set_error_budget(count=2)
        parse = step("transform", int, policy=on(ValueError).skip().build())
        line(["a", "b", "2", "c"], step("transform", crashing), parse, sink=discard)(b, context)

    job = Job(define, every_items=1)
    job.crash()
    with pytest.raises(PipelineExecutionError, match="3 items") as raised:
        job.run()
    assert type(raised.value.__cause__) is ErrorBudgetError


def test_a_rate_is_judged_though_no_single_run_reads_enough_items(caplog):
    caplog.set_level(logging.CRITICAL, "npipeline")

    def define(b, context):
        b.set_error_budget(rate=0.5, min_items=10)
        parse = step("transform", int, policy=on(ValueError).skip().build())
        line(list("abcdefghijklmnop"), step("transform", stop_on("h")), parse, sink=discard)(
            b, context
        )

    job = Job(define)
    job.run()
    with pytest.raises(PipelineExecutionError, match="10 of the last 10"):
        job.run()


@pytest.mark.parametrize("second", [[1, 9, 3, 4], [1], range(2, 9)], ids=str)
def test_a_replay_that_differs_fails_before_any_item_moves(second):
    items, saved = [range(1, 5) if type(second) is range else [1, 2, 3, 4]], []
    crashing = step("transform", crash_on(3))
    job = Job(lambda *both: line(items[-1], crashing, sink=saved.append)(*both), every_items=2)
    job.crash()
    items.append(second)
    with pytest.raises(PipelineExecutionError, match=r"cursor=.*reset") as raised:
        job.run()
    assert (type(raised.value.__cause__), saved) == (ReplayDivergedError, [1, 2])


def test_state_that_cannot_be_stored_is_named():
    node = RunningSum()
    node.snapshot = lambda: {"clients": [threading.Lock()]}
    job = Job(line(range(3), step("transform", node, "sum"), sink=discard), every_items=1)
    with pytest.raises(CheckpointError, match=r"'sum'.*\['clients'\]\[0\]"):
        job.run()


def test_a_source_whose_snapshot_is_async_is_told_so():
    class Awaiting(Cursor):
        async def snapshot(self):
            return self.state

    with pytest.raises(CheckpointError, match="not async def"):
        Job(line(Awaiting(), sink=discard, on_restart="resume")).run()


def test_a_stop_saves_the_place_before_a_read_that_it_leaves_waiting():
    once, stops = Once(), [1.5]

    class Messages(Participant):
        resumes = True

        def join_job(self, job, state):
            self.given = state or 0

        async def __call__(self):
            while self.given < 3:
                await asyncio.sleep(1)
                self.given += 1
                yield self.given

        def snapshot(self):
            return self.given

    def define(b, context):
        if stops:
            asyncio.get_running_loop().call_later(stops.pop(), context.request_stop)
        slowly = step("transform", slow(5), concurrency=2)
        options = {"on_restart": "resume", "on_settled": lambda item, fate: None}
        line(Messages(), slowly, sink=once.sink(), **options)(b, context)

    job = Job(define, every=60)
    assert job.run().stopped
    job.run()
    assert once.items == [1, 2, 3]


def test_a_page_may_differ_on_its_second_reading():
    once, pages = Once(), [["a", "b"], ["c", Crash]]

    def read(*, position):
        for number in range(position or 0, len(pages)):
            for item in pages[number]:
                if item is Crash:
                    raise Crash
                yield item
            yield Position(number + 1)

    job = Job(lambda *both: line(read, sink=once.sink())(*both), every_items=1)
    job.crash()
    pages[1] = ["x", "y"]
    job.run()
    assert once.items == ["a", "b", "x", "y"]


def test_a_position_carries_over_to_the_next_job_even_past_an_empty_one():
    rows, saved = [1, 2], []

    def read(*, position):
        for number in range(position or 0, len(rows)):
            yield from (rows[number], Position(number + 1))

    job = Job(line(read, sink=saved.append))
    job.run()
    job.run()
    rows.append(3)
    assert job.run().resumed is None
    assert saved == [1, 2, 3]


class SlowAfterReads(NodeWatcher):
    """Keeps each item between the source and the pipeline while a checkpoint falls due."""

    async def after(self, attempt, error):
        if attempt.phase == "item":
            await asyncio.sleep(7)

    @hookimpl
    def npipeline_watch_node(self, node):
        return self if node.id == "source" else None


@pytest.mark.parametrize("reorders", [False, True])
def test_an_item_that_was_read_but_not_yet_fed_is_not_lost(reorders):
    once, order = Once(), [1, 2, 3, 4]

    class Partitions(Participant):
        resumes = True

        def join_job(self, job, state):
            self.given = list(state or [])

        async def __call__(self):
            for item in [item for item in order if item not in self.given]:
                self.given.append(item)
                yield item

        def snapshot(self):
            return self.given

    class Watched(Job, SlowAfterReads):
        pass

    def define(b, context):
        on_restart = "resume" if reorders else "replay"
        line(Partitions(), sink=once.sink(), on_restart=on_restart)(b, context)

    job = Watched(define, every=8)
    job.crash("done", 1)
    order = order[::-1] if reorders else order
    job.run()
    assert sorted(once.items) == [1, 2, 3, 4]


class HeldRows(Participant):
    defers_writes = True

    def __init__(self):
        self.rows = []

    def __call__(self, item):
        self.rows.append(item)


@pytest.mark.parametrize(("state_size", "fewest", "most"), [(0, 40, 60), (50_000, 6, 15)])
def test_beside_a_large_state_more_rows_wait_for_a_checkpoint(
    state_size, fewest, most, monkeypatch
):
    monkeypatch.setattr("npipeline._runtime.drivers.pool._MOST_ROWS_HELD", 50)
    sink, saves, rows = HeldRows(), [], [f"{number:0100}" for number in range(2500)]

    class Counter:
        @hookimpl
        def npipeline_checkpoint_step(self, step):
            saves.extend([step] * (step == "save"))

    def define(b, context):
        context.items["lookup"] = "x" * state_size
        b.connect(b.add_source(rows), b.add_batch(10), b.add_sink(sink))

    context = PipelineContext(checkpoint=Checkpoint(MemoryStore(), every=3600))
    PipelineRunner(plugins=[Counter()]).run(define, context)
    assert [row for batch in sink.rows for row in batch] == rows
    assert fewest <= len(saves) <= most


@pytest.mark.parametrize("row", ["\ud800", {"\udc80": 1}, [1e300, -0.0, 2**2000, "é\0\n"]])
def test_a_held_row_comes_back_after_a_crash(row):
    class Crashing(HeldRows):
        def __call__(self, item):
            if first.pop():
                raise Crash
            super().__call__(item)

    first, sink = [False, True], Crashing()
    job = Job(line([row], sink=sink))
    job.crash()
    job.run()
    assert repr(sink.rows) == repr([row])


@pytest.mark.parametrize("size", [0, 1, 100, 101, 250])
def test_a_held_batch_comes_back_whole_after_a_crash(size):
    class Crashing(HeldRows):
        def __call__(self, item):
            if not crashes:
                crashes.append(item)
                raise Crash
            super().__call__(item)

    batches = [[{"id": number, "tags": [[number]]} for number in range(size)], [b"last"]]
    crashes, sink = [], Crashing()
    job = Job(line(batches, sink=sink))
    job.crash()
    job.run()
    assert sink.rows == batches


def test_a_held_row_that_cannot_be_stored_is_named_by_its_place():
    job = Job(line([[*range(150), object()]], sink=HeldRows()))
    with pytest.raises(Exception, match=r"items\[0\]\[1\]\[150\] is a builtins.object"):
        job.run()
