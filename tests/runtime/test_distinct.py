"""`add_distinct`, with each part of the engine and the harness that must know about operators."""

import asyncio
import math
import operator

import pytest
from job_kit import Job, Once, crash_on
from runtime_kit import line, now, on, run, run_failing

from npipeline import (
    CheckpointError,
    Fate,
    JsonLinesDeadLetterSink,
    PipelineContext,
    PipelineExecutionError,
    PipelineRunner,
    PipelineValidationError,
    Position,
    ReplayRefusedError,
    StateLimitError,
    replay_dead_letters,
)

WORDS = ["a1", "b1", "a2", "c1", "b2", "d1", "a3"]
FIRSTS = ["a1", "b1", "c1", "d1"]


def letter(word):
    return word[0]


def distinct(key=letter, **options):
    return lambda builder: builder.add_distinct(key, **options)


def transform(function, name="step", **options):
    return lambda builder: builder.add_transform(function, name, **options)


async def letter_later(word, context):
    await asyncio.sleep(1)
    return word[0]


@pytest.mark.parametrize("key", [letter, letter_later])
def test_the_first_item_of_each_key_passes(key):
    saved = []
    counts = run(line(WORDS, distinct(key), sink=saved.append)).nodes["distinct"]
    assert (saved, counts.received, counts.emitted, counts.filtered) == (FIRSTS, 7, 4, 3)


def test_without_a_key_an_item_is_its_own_and_one_that_cannot_be_meets_the_policy():
    saved, items = [], [1, None, {"id": 1}, 1, math.nan, None, (2, math.nan), 2]
    skipping = distinct(None, policy=on(TypeError, ValueError).skip().build())
    assert run(line(items, skipping, sink=saved.append)).nodes["distinct"].skipped == 3
    assert saved == [1, None, 2]
    error = run_failing(line(items, distinct(None), sink=print), TypeError, "distinct")
    assert "a dict that cannot be hashed. Give key=" in str(error)


def test_the_keys_are_limited():
    run(line(WORDS, distinct(max_state_items=4), sink=len))
    run_failing(line(WORDS, distinct(max_state_items=3), sink=len), StateLimitError, "distinct")


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (distinct("id"), "key: .* is not callable"),
        (distinct(kee=letter), "a distinct has no option kee=. Did you mean key="),
    ],
)
def test_validation_names_its_mistakes(node, message):
    with pytest.raises(PipelineValidationError, match=f"Node 'distinct': {message}"):
        run(line(WORDS, node, sink=len))


async def slowly(word):
    await asyncio.sleep(10)
    return word


@pytest.mark.parametrize("word", WORDS[2:])
def test_a_resume_remembers_the_keys(word):
    once, steps = Once(), [transform(slowly), transform(crash_on(word), "crash"), distinct()]
    job = Job(lambda b, context: line(WORDS, *steps, sink=once.sink())(b, context), every=1)
    job.crash()
    assert job.steps
    job.run()
    assert once.items == FIRSTS


def test_it_cannot_be_added_to_an_unfinished_job():
    steps = [transform(slowly), transform(crash_on("c1"), "crash")]
    job = Job(lambda b, context: line(WORDS, *steps, sink=len)(b, context), every=1)
    job.crash()
    steps.append(distinct())
    with pytest.raises(CheckpointError, match="The distinct 'distinct' was added"):
        job.run()


def test_a_second_job_that_would_pass_old_keys_again_is_refused():
    def source(*, position):
        yield from (f"a{position or 0}", Position((position or 0) + 1))

    saved = []
    job = Job(line(source, distinct(), sink=saved.append))
    job.run()
    with pytest.raises(CheckpointError, match="pass again the keys that earlier jobs passed"):
        job.run()
    assert saved == ["a0"]


@pytest.mark.parametrize("is_before", [True, False])
def test_a_replay_delivers_no_duplicate(tmp_path, is_before):
    saved, broken, path = [], {"a1"}, tmp_path / "dead.jsonl"

    def check(word):
        if word in broken:
            raise ValueError("down")
        return word

    steps = [transform(check, policy=on(ValueError).dead_letter().build()), distinct()]
    pipeline = line(WORDS, *(steps if is_before else steps[::-1]), sink=saved.append)
    PipelineRunner().run(pipeline, PipelineContext(dead_letter_sink=JsonLinesDeadLetterSink(path)))
    broken.clear()
    if is_before:
        with pytest.raises(ReplayRefusedError, match=r"'distinct' .* could pass a duplicate"):
            replay_dead_letters(pipeline, path)
    else:
        replay_dead_letters(pipeline, path)
    assert sorted(map(letter, saved)) == ["a", "b", "c", "d"]


def test_an_item_is_acknowledged_once_it_is_saved_or_filtered():
    fates = {}

    def save(word):
        if word == "d1":
            raise OSError("down")

    pipeline = line(WORDS[:6], distinct(), sink=save, on_settled=fates.__setitem__, max_in_flight=1)
    with pytest.raises(PipelineExecutionError):
        run(pipeline)
    assert fates == dict.fromkeys(FIRSTS[:3], Fate.SAVED) | dict.fromkeys(
        ["a2", "b2"], Fate.FILTERED
    )


@pytest.mark.parametrize("idle_timeout", [None, 100])
def test_a_later_window_closes_while_the_input_goes_on(idle_timeout):
    async def times():
        for time in (1, 1, 2, 11, 11, 21):
            yield time
            await asyncio.sleep(1)

    def count(builder):
        folding = {"initial": 0, "accumulate": lambda total, _: total + 1}
        return builder.add_aggregate(window=10, timestamp=int, idle_timeout=idle_timeout, **folding)

    saved = []
    run(line(times, distinct(None), count, sink=lambda each: saved.append((now(), each.value))))
    assert saved == [(3, 2), (5, 1), (6, 1)]


def test_a_later_window_waits_for_the_slowest_source():
    async def slow():
        await asyncio.sleep(5)
        yield 2

    def pipeline(builder, context):
        unique = builder.add_distinct()
        builder.connect(builder.add_source([1, 1, 25]), unique)
        total = builder.add_aggregate(window=10, timestamp=int, initial=0, accumulate=operator.add)
        builder.connect(builder.add_source(slow), unique, total, builder.add_sink(saved.append))

    saved = []
    run(pipeline)
    assert [window.value for window in saved] == [3, 25]


def test_it_is_mocked_as_a_stream_transform(pipeline_harness):
    async def last(items):
        yield [item async for item in items][-1]

    harness = pipeline_harness(line(WORDS, distinct(max_state_items=9), sink=len))
    harness.run().should_output(FIRSTS)
    harness.with_mock_node("distinct", last).run().should_output(["a3"])


def test_the_sweep_accepts_a_later_item_in_the_place_of_a_dead_letter(pipeline_harness):
    policy = on(ConnectionError).dead_letter().build()
    steps = [transform(str, policy=policy), distinct(policy=policy)]
    harness = pipeline_harness(line(WORDS, *steps, sink=len)).with_mock_sinks()
    assert not harness.explore().findings


def test_the_sweep_injects_faults_into_its_key(pipeline_harness):
    skipping = distinct(policy=on(ConnectionError).skip().build())
    exploration = pipeline_harness(line(WORDS, skipping, sink=len)).with_mock_sinks().explore()
    assert ("lost", "distinct") in {(each.kind, each.node_id) for each in exploration.findings}
