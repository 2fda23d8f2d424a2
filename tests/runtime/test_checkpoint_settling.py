"""Acknowledgements and lineage under a checkpoint."""

import asyncio
import itertools
import json

import pytest
from job_kit import Crash, Job
from runtime_kit import discard, line, now, on, pass_on, step

from npipeline import Fate, PipelineExecutionError, Position
from npipeline.connectors import JsonLinesSink


class Broker:
    """Gives the messages that were not acknowledged, one a second."""

    def __init__(self, count):
        self.pending, self.acknowledged_at = list(range(count)), {}

    def add_to(self, b):
        return b.add_source(self.read, "read", on_settled=self.settle, on_restart="resume")

    async def read(self):
        for message in tuple(self.pending):
            await asyncio.sleep(1)
            yield message

    def settle(self, message, fate):
        self.pending.remove(message)
        self.acknowledged_at[message] = now()


def add_file(b, last, path):
    b.connect(last, b.add_transform(lambda n: {"n": n}), b.add_sink(JsonLinesSink(path), "file"))


def numbers_in(path):
    return [json.loads(text)["n"] for text in path.read_text().splitlines()]


@pytest.mark.parametrize("behind", ["item sink", "file sink", "window", "join"])
def test_an_item_is_acknowledged_by_the_checkpoint_that_covers_it(behind, tmp_path):
    broker = Broker(4)

    def define(b, context):
        last = broker.add_to(b)
        if behind == "file sink":
            return add_file(b, last, tmp_path / "out.jsonl")
        if behind == "window":
            options = {"initial": 0, "accumulate": max, "window": 100, "timestamp": int}
            b.connect(last, last := b.add_aggregate("most", **options))
        elif behind == "join":
            last = b.add_join(b.add_source([9], "few"), last, "join", left_key=int, right_key=int)
        return b.connect(last, b.add_sink(discard))

    Job(define, every=2.5).run()
    assert broker.acknowledged_at == {0: 2.5, 1: 2.5, 2: 4, 3: 4}


def test_nothing_is_acknowledged_if_the_checkpoint_is_not_saved():
    broker = Broker(3)
    job = Job(lambda b, _: b.connect(broker.add_to(b), b.add_sink(discard)), every_items=2)
    job.crash("save", 2)
    assert broker.pending == [0, 1, 2]


def test_nothing_is_acknowledged_if_a_sink_fails_to_close():
    class Unsaved(list):
        __call__ = list.append

        def __enter__(self):
            pass

        def __exit__(self, *details):
            raise OSError

    broker = Broker(3)
    job = Job(lambda b, _: b.connect(broker.add_to(b), b.add_sink(Unsaved(), "save")), every=60)
    with pytest.raises(PipelineExecutionError):
        job.run()
    assert broker.pending == [0, 1, 2]


def test_a_crash_in_the_last_acknowledgements_leaves_no_message_for_a_new_job(tmp_path):
    broker, path = Broker(3), tmp_path / "out.jsonl"
    job = Job(lambda b, _: add_file(b, broker.add_to(b), path), every_items=2)
    job.crash("acknowledge", 2)
    broker.pending.append(3)
    assert job.run().resumed is not None
    assert (numbers_in(path), broker.pending) == ([0, 1, 2, 2, 3], [])


def test_a_message_never_passes_by_a_node_that_has_seen_the_end_of_its_input():
    broker, plain, streamed = Broker(2), [], []

    def define(b, context):
        b.connect(source := broker.add_to(b), b.add_sink(plain.append, "plain"))
        stream = b.add_stream_transform(pass_on, stateless=True)
        b.connect(source, stream, b.add_sink(streamed.append, "streamed"))

    job = Job(define, every=60)
    job.crash("done", 1)
    broker.pending.append(2)
    job.run()
    assert (plain, streamed, broker.pending) == ([0, 1], [0, 1], [2])
    job.run()
    assert (plain, streamed, broker.pending) == ([0, 1, 2], [0, 1, 2], [])


def pages(*, position):
    for number in range(position or 0, 5):
        yield from (number, Position(number + 1))


@pytest.mark.parametrize("source", [range(5), pages], ids=["replay", "position"])
def test_an_item_that_is_not_read_again_is_still_acknowledged(source):
    for step_name, count in itertools.product(["acknowledge", "done"], [1, 2, 3]):
        settled = []
        options = {"on_settled": lambda item, fate, into=settled: into.append(item)}
        job = Job(line(source, sink=discard, **options), every_items=2)
        job.crash(step_name, count)
        job.run()
        assert settled == [0, 1, 2, 3, 4]


def test_acknowledgements_that_cannot_be_stored_are_warned_of(caplog):
    def settle(item, fate):
        if not caplog.messages:
            raise Crash

    def source(*, position):
        yield from [] if position else (item for item in (iter([]), Position(1)))

    job = Job(line(source, sink=discard, on_settled=settle))
    job.crash()
    job.run()
    assert "on_settled may never hear of some" in caplog.messages[-1]


def test_an_item_whose_acknowledgement_fails_is_unfinished_in_the_lineage():
    def settle(item, fate):
        if item == 1:
            raise ConnectionError

    records = []
    job = Job(line(range(3), sink=discard, on_settled=settle), every=60)
    with pytest.raises(PipelineExecutionError):
        job.run(lineage_sink=records.append)
    assert [(each.item, each.fate) for each in records] == [
        (0, Fate.SAVED),
        (1, Fate.UNFINISHED),
        (2, Fate.UNFINISHED),
    ]


def test_lineage_waits_for_the_fate_of_an_item_that_lies_in_a_batch():
    def define(b, context):
        reject = b.add_sink(lambda batch: 1 / 0, "sink", policy=on(Exception).skip().build())
        b.connect(b.add_source(range(3), "source"), b.add_batch(3, "batch"), reject)

    records = []
    Job(define, every_items=1).run(lineage_sink=records.append)
    assert [(each.fate, each.path[-1]) for each in records] == [(Fate.SKIPPED, "sink")] * 3


def test_lineage_into_a_file_holds_no_more_than_the_source_allows(tmp_path):
    def define(b, context):
        add_file(b, b.add_source(range(100), "read", max_state_items=10), tmp_path / "out.jsonl")

    records = []
    Job(define).run(lineage_sink=records.append)
    assert [(each.item, each.fate, each.path[-1]) for each in records] == [
        (n, Fate.SAVED, "file") for n in range(100)
    ]


def test_lineage_does_not_hold_up_a_batch_that_is_larger_than_that():
    batches, records = [], []
    job = Job(line(range(30), step("batch", 30, "all"), sink=batches.append, max_state_items=10))
    job.run(lineage_sink=records.append)
    assert (batches, len(records)) == ([list(range(30))], 30)
