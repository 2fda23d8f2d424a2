"""A run that skipped or dead-lettered every row leaves the old file as it was."""

import json
import subprocess
import sys
from contextlib import suppress
from itertools import count

import pytest

from npipeline import (
    Checkpoint,
    FailedItem,
    JsonLinesDeadLetterSink,
    PipelineContext,
    PipelineExecutionError,
    PipelineRunner,
    ResiliencePolicyBuilder,
    hookimpl,
    read_dead_letters,
)
from npipeline.connectors import CsvSink, JsonLinesSink, JsonSink, ParquetSink
from npipeline.extend.checkpoints import MemoryStore

OLD = b"yesterday's rows"
SKIP = ResiliencePolicyBuilder().on_any().skip().build()
REJECT = ResiliencePolicyBuilder().on_any().dead_letter().build()
SPLIT = ResiliencePolicyBuilder().on_any().split(then="skip").build()


class Crash(BaseException):
    pass


@pytest.fixture
def out(tmp_path):
    path = tmp_path / "out" / "rows"
    path.parent.mkdir()
    path.write_bytes(OLD)
    return path


@pytest.fixture(params=["no checkpoint", "checkpoint"])
def run(request, tmp_path):
    def run(define):
        store = Checkpoint(tmp_path / "jobs.db", every_items=2)
        context = PipelineContext(checkpoint=store if request.param == "checkpoint" else None)
        return PipelineRunner().run(lambda b, _: define(b), context)

    return run


def assert_untouched(out):
    assert [(path.name, path.read_bytes()) for path in out.parent.iterdir()] == [("rows", OLD)]


def fail(item):
    raise ValueError


def source(b, rows=range(5), name="read"):
    return b.add_source([{"n": n} for n in rows], name)


def other(b):
    return source(b, name="other")


def drop_all(b):
    return b.add_transform(fail, policy=SKIP)


def drop_first(b):
    return b.add_transform(lambda row: row if row["n"] else fail(row), policy=SKIP)


def drop_first_or_give_nothing(b):
    return b.add_flat_map(lambda row: [] if row["n"] else fail(row), policy=SKIP)


def copy(b):
    return b.add_transform(dict)


def total(b):
    async def count_rows(rows):
        yield {"n": len([row async for row in rows])}

    return b.add_stream_transform(count_rows, stateless=True)


def child(step, whole_stream=False, **options):
    def define(b, context):
        start = b.add_composite_input(whole_stream=whole_stream)
        b.connect(start, step(b), b.add_composite_output())

    return lambda b: b.add_composite(define, **options)


def line(*steps, start=source):
    def add(b):
        last = start(b)
        for step in steps:
            b.connect(last, last := step(b))
        return last

    return add


def joined(left, right, how="inner"):
    keys = dict.fromkeys(["left_key", "right_key"], lambda row: row["n"])
    return line(
        lambda b: b.add_transform(lambda pair: pair[0]),
        start=lambda b: b.add_join(left(b), right(b), how=how, **keys),
    )


def merged(*branches):
    def add(b):
        last = b.add_transform(dict)
        for branch in branches:
            b.connect(branch(b), last)
        return last

    return add


def unreadable(b):
    return b.add_source([FailedItem("x", ValueError())] * 3, "unreadable", policy=SKIP)


async def fail_each(items):
    async for item in items:
        yield FailedItem(item, ValueError())


ALL_DROPPED = {
    "at the source": unreadable,
    "in a transform": line(drop_all),
    "in two steps": line(drop_first, drop_all, lambda b: b.add_batch(2)),
    "in a filter": line(lambda b: b.add_filter(fail, policy=SKIP)),
    "after a filter": line(lambda b: b.add_filter(lambda row: row["n"]), drop_all),
    "in a flat map": line(lambda b: b.add_flat_map(fail, policy=SKIP)),
    "in a stream": line(lambda b: b.add_stream_transform(fail_each, policy=SKIP, stateless=True)),
    "after a split": line(lambda b: b.add_batch(2), lambda b: b.add_transform(fail, policy=SPLIT)),
    "before a total": line(drop_all, total, child(copy)),
    "in a child": line(child(drop_all)),
    "in a whole-stream child": line(child(drop_all, whole_stream=True)),
    "by a composite": line(child(lambda b: b.add_transform(fail), policy=SKIP)),
    "on one side of a join": joined(other, line(drop_all)),
    "beside an empty source": merged(unreadable, lambda b: source(b, [])),
}
REAL_RESULTS = {
    "an empty source": (lambda b: source(b, []), []),
    "a filter": (line(lambda b: b.add_filter(lambda row: False)), []),
    "one bad row and a filter": (line(drop_first, lambda b: b.add_filter(lambda row: False)), []),
    "one bad row in a filter": (
        line(lambda b: b.add_filter(lambda row: 1 / row["n"] < 0, policy=SKIP)),
        [],
    ),
    "one bad row in a flat map": (line(drop_first_or_give_nothing), []),
    "the same in a child": (line(child(drop_first_or_give_nothing)), []),
    "the same in a whole-stream child": (line(child(drop_first_or_give_nothing, True)), []),
    "the same after a child": (line(child(copy), drop_first_or_give_nothing), []),
    "the same after a whole-stream child": (
        line(child(copy, True), drop_first_or_give_nothing),
        [],
    ),
    "one bad row": (line(drop_first), [1, 2, 3, 4]),
    "a left join": (joined(other, line(drop_all), "left"), [0, 1, 2, 3, 4]),
    "a good source beside a bad one": (merged(unreadable, source), [0, 1, 2, 3, 4]),
}


@pytest.mark.parametrize("where", ALL_DROPPED)
def test_the_old_file_stays_wherever_the_rows_were_dropped(run, out, where, caplog):
    run(lambda b: b.connect(ALL_DROPPED[where](b), b.add_sink(JsonLinesSink(out))))
    assert_untouched(out)
    assert f"{out} was left as it was" in caplog.text


@pytest.mark.parametrize("why", REAL_RESULTS)
def test_a_real_result_replaces_the_file_even_if_it_is_empty(run, out, why):
    rows, expected = REAL_RESULTS[why]
    run(lambda b: b.connect(rows(b), b.add_sink(JsonLinesSink(out))))
    assert sorted(json.loads(text)["n"] for text in out.read_text().splitlines()) == expected


@pytest.mark.parametrize("sink", [CsvSink, JsonSink, JsonLinesSink, ParquetSink])
def test_every_file_sink_keeps_its_file_and_the_dead_letters_are_written(run, out, sink, tmp_path):
    def define(b):
        b.set_dead_letter_sink(JsonLinesDeadLetterSink(tmp_path / "rejects.jsonl"))
        b.connect(source(b), b.add_transform(fail, policy=REJECT), b.add_sink(sink(out)))

    run(define)
    assert_untouched(out)
    assert len(list(read_dead_letters(tmp_path / "rejects.jsonl"))) == 5


@pytest.mark.parametrize("per_document", [False, True])
def test_documents_that_a_skipping_step_passes_on_are_written(out, per_document, tmp_path):
    step = {"pipeline": [{"$set": {"r": {"$abs": "a"}}}], "onError": "skip"}
    stages, rows = tmp_path / "stages.json", tmp_path / "in.jsonl"
    stages.write_text(json.dumps([{"$subPipeline": [step | {"perDocument": per_document}]}]))
    rows.write_text('{"n": 1}\n')
    out = out.rename(out.with_suffix(".jsonl"))
    words = ["run", stages, "--input", rows, "--output", out]
    subprocess.run([sys.executable, "-m", "npipeline", *words], check=True, capture_output=True)
    assert json.loads(out.read_text()) == {"n": 1}


def test_each_sink_is_judged_by_its_own_rows(run, out, tmp_path):
    (good := tmp_path / "other").write_bytes(OLD)

    def define(b):
        b.connect(start := source(b), drop_all(b), b.add_sink(JsonLinesSink(out), "bad"))
        b.connect(start, b.add_sink(JsonLinesSink(good), "good"))

    run(define)
    assert_untouched(out)
    assert len(good.read_text().splitlines()) == 5


def test_a_file_that_is_missing_is_still_made(run, tmp_path):
    run(lambda b: b.connect(source(b), drop_all(b), b.add_sink(JsonSink(tmp_path / "new.json"))))
    assert json.loads((tmp_path / "new.json").read_text()) == []


@pytest.mark.parametrize("good_from", [5, 4])
@pytest.mark.parametrize("splits", [False, True])
def test_a_sink_in_a_composite_keeps_its_file_only_if_every_attempt_was_dropped(
    run, out, good_from, splits
):
    def check(item):
        return item if all(row["n"] >= good_from for row in item) else fail(item)

    def save(b, context):
        start = b.add_composite_input()
        b.connect(start, b.add_sink(JsonLinesSink(out)))
        nothing = b.add_flat_map(lambda item: [])
        b.connect(start, b.add_transform(check), nothing, b.add_composite_output())

    def define(b):
        composite = b.add_composite(save, policy=SPLIT if splits else SKIP)
        b.connect(source(b), b.add_batch(5 if splits else 1), composite, b.add_sink(id))

    run(define)
    assert out.read_bytes().replace(b" ", b"") == (
        OLD.replace(b" ", b"") if good_from == 5 else b'{"n":4}\n'
    )


@pytest.mark.parametrize("policy", [SKIP, REJECT])
def test_rows_that_the_sink_itself_cannot_write_never_empty_the_file(run, out, policy, tmp_path):
    def define(b):
        b.set_resilience_policy(policy)
        b.set_dead_letter_sink(JsonLinesDeadLetterSink(tmp_path / "rejects.jsonl"))
        b.connect(b.add_source([{"n": object()}] * 3), b.add_sink(JsonLinesSink(out)))

    with pytest.raises(PipelineExecutionError):
        run(define)
    assert out.read_bytes() == OLD


def test_a_row_that_a_resume_tries_again_counts_once(out):
    is_down = True

    def look_up(row, context):
        if is_down:
            context.request_stop()
        raise ConnectionError

    def define(b, context):
        rule = ResiliencePolicyBuilder().on_any().retry(1, backoff=3600 * is_down, then="skip")
        step = b.add_flat_map(look_up, policy=rule.build())
        b.connect(source(b), step, b.add_sink(JsonLinesSink(out)))

    store = MemoryStore()
    assert PipelineRunner().run(define, PipelineContext(checkpoint=store)).stopped
    is_down = False
    report = PipelineRunner().run(define, PipelineContext(checkpoint=store))
    assert report.resumed.nodes["look_up"].received + report.nodes["look_up"].received > 5
    assert_untouched(out)


class CrashAt:
    def __init__(self, step):
        self.left = step

    @hookimpl
    def npipeline_checkpoint_step(self):
        self.left -= 1
        if self.left == 0:
            raise Crash


@pytest.mark.parametrize("first", [0, 1])
def test_a_job_is_judged_as_a_whole_wherever_it_crashes(out, tmp_path, first):
    """With `first`, one row is saved before all the others are dropped."""

    def define(b, context):
        keep = b.add_transform(lambda row: row if row["n"] < first else fail(row), policy=SKIP)
        b.connect(source(b, range(4)), keep, b.add_sink(JsonLinesSink(out)))

    def run(*plugins):
        context = PipelineContext(checkpoint=Checkpoint(store, every_items=2))
        PipelineRunner(plugins=plugins).run(define, context)

    for step in count(1):
        store = MemoryStore()
        out.write_bytes(OLD)
        with suppress(Crash):
            run(CrashAt(step))
            break
        run()
        if first:
            assert json.loads(out.read_text()) == {"n": 0}
        else:
            assert_untouched(out)
    assert step > 8
