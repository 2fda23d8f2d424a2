"""`on_settled`, `request_stop()` and lineage."""

import asyncio
import itertools
import threading

import pytest
from runtime_kit import (
    Collect,
    Failing,
    Resource,
    SourceResource,
    discard,
    for_ever,
    head,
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
    CompositeContextConfiguration,
    FailedItem,
    Fate,
    InMemoryDeadLetterSink,
    PipelineContext,
    StateLimitError,
)

RESTART = on(OSError).restart(1, backoff=10).build()


class Acks(list):
    def __call__(self, item, fate):
        self.append((item, fate, now()))

    @property
    def fates(self):
        return {item: fate for item, fate, _ in self}


def test_each_item_is_acknowledged_with_its_fate():
    acks, policy = Acks(), on(KeyError).skip().on(ValueError).dead_letter().build()
    pipeline = line(
        [0, 1, 2, 3, 4, FailedItem(5, ValueError())],
        step("filter", lambda n: n != 1),
        step("transform", Failing(2, error=KeyError).check),
        step("composite", sub_pipeline(step("transform", Failing(3, error=ValueError).check))),
        step("flat_map", lambda n: [] if n == 4 else [n]),
        sink=discard,
        on_settled=acks,
    )

    run(pipeline, resilience_policy=policy, dead_letter_sink=InMemoryDeadLetterSink())

    fates = ["saved", "filtered", "skipped", "dead_lettered", "filtered", "dead_lettered"]
    assert [ack[:2] for ack in acks] == list(enumerate(fates))


def test_an_item_waits_for_all_its_parts_across_batches_and_branches():
    acks = Acks()

    def pipeline(b, context):
        source = b.add_source([3, 1], on_settled=acks)
        b.connect(source, b.add_sink(slow(1)))
        b.connect(source, b.add_flat_map(range), b.add_batch(2), b.add_sink(slow(10)))

    run(pipeline)

    assert sorted(acks) == [(1, "saved", 20), (3, "saved", 20)]


def test_after_a_split_only_the_bad_element_is_dead_lettered():
    acks = Acks()
    pipeline = line(
        range(4), step("batch", 4), sink=lambda b: [1 / (n - 2) for n in b], on_settled=acks
    )
    policy = on(ZeroDivisionError).split(then="dead_letter").build()

    run(pipeline, resilience_policy=policy, dead_letter_sink=InMemoryDeadLetterSink())

    assert acks.fates == {0: "saved", 1: "saved", 2: "dead_lettered", 3: "saved"}


def test_the_items_of_a_batch_that_a_node_has_replaced_share_their_fate():
    acks = Acks()
    pipeline = line(
        range(2),
        step("batch", 2),
        step("transform", sorted),
        sink=lambda batch: [1 / n for n in batch],
        on_settled=acks,
    )

    run(pipeline, resilience_policy=on(ZeroDivisionError).split(then="skip").build())

    assert acks.fates == {0: "skipped", 1: "skipped"}


def test_a_restartable_child_settles_every_item_through_a_full_edge():
    acks, child = Acks(), sub_pipeline(step("transform", Failing(90).check), whole_stream=True)

    run(line(range(200), step("composite", child, policy=RESTART), sink=slow(1), on_settled=acks))

    assert [ack[:2] for ack in acks] == [(n, "saved") for n in range(200)]


def test_an_item_is_acknowledged_when_its_window_is_saved():
    acks = Acks()
    fold = step("aggregate", initial=0, accumulate=max, window=10, timestamp=lambda n: n)

    run(line([1, 2, 11], fold, sink=slow(5), on_settled=acks))

    assert acks == [(1, "saved", 5), (2, "saved", 5), (11, "saved", 10)]


@pytest.mark.parametrize(
    ("middle", "times"),
    [
        (step("stream_transform", pass_on), [2, 2]),
        (step("composite", sub_pipeline(whole_stream=True), policy=RESTART), [2, 2]),
        (step("composite", sub_pipeline(whole_stream=True)), [1, 2]),
    ],
)
def test_past_a_stream_node_items_settle_when_it_ends(middle, times):
    acks = Acks()

    run(line([0, 1], middle, sink=slow(1), on_settled=acks))

    assert acks == [(0, "saved", times[0]), (1, "saved", times[1])]


@pytest.mark.parametrize("nested", [False, True])
def test_a_stream_sink_that_commits_on_exit_is_exited_before_the_acknowledgements(nested):
    log = []

    class Committing(Collect, Resource):
        def __init__(self):
            Collect.__init__(self)
            Resource.__init__(self, log, "sink")

    def child(b, context):
        b.connect(first := b.add_composite_input(), b.add_composite_output())
        b.connect(first, b.add_sink(Committing()))

    source = SourceResource(log, "source", lambda: [1])
    middle, sink = ([step("composite", child)], discard) if nested else ([], Committing())
    run(line(source, *middle, sink=sink, on_settled=lambda item, fate: log.append(fate)))

    assert log == ["enter sink", "enter source", "exit sink", "saved", "exit source"]


def test_a_childs_stream_sink_that_got_nothing_has_not_saved_the_item():
    def child(b, context):
        b.connect(b.add_composite_input(), kept := b.add_filter(bool), b.add_composite_output())
        b.connect(kept, b.add_sink(Collect()))

    acks = Acks()
    run(line([0, 1], step("composite", child), sink=discard, on_settled=acks))

    assert acks.fates == {0: "filtered", 1: "saved"}


def test_a_failed_run_acknowledges_only_what_was_finished():
    acks, records = Acks(), []
    pipeline = line(range(3), step("batch", 1), sink=Failing([1]).check, on_settled=acks)

    run_failing(pipeline, OSError, "sink", lineage_sink=records.append)

    assert acks.fates == {0: "saved"}
    assert [record.fate for record in records] == ["saved", "unfinished", "unfinished"]


@pytest.mark.parametrize(
    "first_two",
    [
        step("stream_transform", head(2)),
        step("composite", sub_pipeline(step("stream_transform", head(2)), whole_stream=True)),
        step(
            "composite",
            sub_pipeline(step("stream_transform", head(2)), whole_stream=True),
            policy=RESTART,
        ),
    ],
)
def test_items_that_a_consumer_left_are_not_acknowledged(first_two):
    acks = Acks()

    run(line(range(10), first_two, sink=discard, on_settled=acks))

    assert acks.fates == {0: "saved", 1: "saved"}


def test_a_source_whose_consumer_stops_during_its_restart_is_opened_to_acknowledge():
    log = []

    def read():
        yield 0
        raise OSError

    pipeline = line(
        SourceResource(log, "source", read),
        step("stream_transform", head(1)),
        step("batch", 5),
        sink=slow(1),
        on_settled=lambda item, fate: log.append(fate),
        on_restart="resume",
        policy=RESTART,
    )
    run(pipeline)

    assert log == ["enter source", "exit source", "enter source", "saved", "exit source"]


def test_an_acknowledgement_waits_for_a_restart_of_its_source():
    acks, items = Acks(), [1, 0]

    def read():
        yield items.pop()
        if items:
            raise OSError

    source = SourceResource([], "source", read)
    options = {"on_settled": acks, "on_restart": "resume", "policy": RESTART}
    run(line(source, step("batch", 1), sink=slow(1), **options))

    assert acks == [(0, "saved", 10), (1, "saved", 11)]


def test_an_error_in_on_settled_fails_the_run_past_every_policy():
    pipeline = line([0], sink=discard, on_settled=lambda item, fate: 1 / item)
    policy = on(Exception).skip().build()

    run_failing(pipeline, ZeroDivisionError, "source", resilience_policy=policy)


def test_what_waits_to_settle_is_capped():
    def pipeline(*middle):
        return line(range(100), *middle, sink=discard, on_settled=Acks(), max_state_items=10)

    assert run(pipeline()).nodes["sink"].emitted == 100
    run_failing(pipeline(step("stream_transform", pass_on)), StateLimitError, "source")


def test_a_stop_flushes_a_half_full_batch_and_the_source_stays_open_for_its_acknowledgements():
    log, context = [], PipelineContext()

    async def queue():
        try:
            yield 1
            yield 2
            asyncio.get_running_loop().call_later(5, context.request_stop)
            await for_ever()
        finally:
            log.append("disconnect")

    async def acknowledge(item, fate, context):
        await asyncio.sleep(1)
        log.append(item)

    report = run(line(queue, step("batch", 4), sink=log.append, on_settled=acknowledge), context)

    assert log == [[1, 2], 1, 2, "disconnect"]
    assert report.stopped


@pytest.mark.parametrize("turns", range(6))
@pytest.mark.parametrize("on_settled", [None, lambda item, fate: None])
def test_an_item_taken_from_a_queue_just_as_the_run_stops_is_delivered(turns, on_settled):
    context, taken, saved = PipelineContext(), [], []

    async def queue():
        for n in itertools.count():
            if n == turns:
                context.request_stop()
            taken.append(n)
            yield n

    run(line(queue, sink=saved.append, on_settled=on_settled), context)

    assert saved == taken == list(range(turns + 1))


def test_a_stop_interrupts_a_source_that_waits():
    async def idle(context):
        yield 1
        asyncio.get_running_loop().call_later(5, context.request_stop)
        await for_ever()

    saved = []

    assert run(line(idle, step("batch", 2), sink=saved.append)).duration == 5
    assert saved == [[1]]


@pytest.mark.parametrize("lineage", [None, discard])
def test_a_stop_from_a_child_ends_a_sync_source_after_the_item_in_hand(lineage):
    saved, endless = [], itertools.count()

    def watch(n, context):
        if n == 1000:
            context.request_stop()
        return n

    child = step("composite", sub_pipeline(step("transform", watch)))
    run(line(endless, child, sink=saved.append), lineage_sink=lineage)

    assert (saved, next(endless)) == (list(range(1001)), 1001)


def test_a_stop_from_another_thread_loses_nothing():
    context, saved, endless = PipelineContext(), [], itertools.count()
    thread = threading.Thread(target=context.request_stop)

    def save(batch):
        if not saved:
            thread.start()
        saved.extend(batch)

    run(line(endless, step("batch", 7), sink=save), context)
    thread.join()

    assert saved == list(range(next(endless)))


def test_a_stop_ends_the_restarts_of_a_source_that_cannot_be_opened():
    class Broker(SourceResource):
        async def __aenter__(self):
            if self.log:
                raise OSError

    def read():
        yield 1
        asyncio.get_running_loop().call_later(25, context.request_stop)
        raise OSError

    context, policy = PipelineContext(), on(OSError).restart(99, backoff=10).build()
    pipeline = line(Broker([], "", read), sink=discard, on_restart="resume", policy=policy)

    report = run(pipeline, context)

    assert (report.stopped, report.duration) == (True, 25)


def test_a_stop_before_the_run_reads_nothing_and_does_not_reach_the_next_run():
    context, pipeline = PipelineContext(), line([1], sink=discard)
    context.request_stop()

    reports = [run(pipeline, context), run(pipeline, context)]

    assert [(r.stopped, r.nodes["sink"].received) for r in reports] == [(True, 0), (False, 1)]


def test_a_stop_does_not_cut_short_a_source_inside_a_child_that_runs_per_item():
    def child(b, context):
        b.connect(b.add_composite_input(), b.add_sink(lambda _, context: context.request_stop()))
        b.connect(b.add_source(range(3)), b.add_composite_output())

    saved = []
    run(line(range(5), step("composite", child), sink=saved.append))

    assert saved == [0, 1, 2]


@pytest.mark.parametrize("inherits", [True, False])
def test_lineage_gives_each_source_item_its_path_and_fate(inherits):
    class Sink(list):
        async def handle(self, record, context):
            self.append(record)

    records, configuration = Sink(), CompositeContextConfiguration(inherit_lineage_sink=inherits)
    child = sub_pipeline(step("filter", str.islower, "lower"))
    composite = step("composite", child, "c", context_configuration=configuration)

    report = run(line(["A", "b"], composite, step("batch", 2), sink=discard), lineage_sink=records)

    inner = ("c::input", "c::lower", "c::output") if inherits else ()
    assert [(r.source_id, r.index, r.item, r.fate, r.path) for r in records] == [
        ("source", 0, "A", "filtered", ("source", "c", *inner[:2])),
        ("source", 1, "b", "saved", ("source", "c", *inner, "batch", "sink")),
    ]
    assert {record.run_id for record in records} == {report.run_id}


def test_a_lineage_sink_that_fails_fails_the_run():
    run_failing(line([1], sink=discard), TypeError, "source", lineage_sink=len)


@pytest.mark.parametrize("lineage", [None, id])
@pytest.mark.parametrize("parts", [["dead", "skip"], ["skip", "dead"]])
def test_an_item_with_a_dead_lettered_part_and_a_skipped_one_is_dead_lettered(parts, lineage):
    def save(part):
        raise KeyError if part == "dead" else ValueError

    def pipeline(b, context):
        policy = on(KeyError).dead_letter().on(ValueError).skip().build()
        b.connect(
            b.add_source([parts], on_settled=lambda item, fate: fates.append(fate)),
            b.add_flat_map(list),
            b.add_sink(save, policy=policy),
        )

    fates = []
    run(pipeline, dead_letter_sink=InMemoryDeadLetterSink(), lineage_sink=lineage)
    assert fates == [Fate.DEAD_LETTERED]
