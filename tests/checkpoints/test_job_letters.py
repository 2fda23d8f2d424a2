"""Dead letters under a checkpoint: each once, and replayed only after the job."""

import asyncio
import itertools

import pytest

from npipeline import (
    Checkpoint,
    CheckpointError,
    InMemoryDeadLetterSink,
    JsonLinesDeadLetterSink,
    PipelineContext,
    PipelineExecutionError,
    PipelineRunner,
    RecordedError,
    ReplayRefusedError,
    ResiliencePolicyBuilder,
    SqlDeadLetterSink,
    hookimpl,
    read_dead_letters,
    replay_dead_letters,
)
from npipeline.extend.checkpoints import MemoryStore, list_jobs

REJECT = ResiliencePolicyBuilder().on(ValueError).dead_letter().build()


class Crash(BaseException):
    pass


class CrashAt:
    """Ends the run just before a checkpoint's step, once `when(step)` is true."""

    def __init__(self, when):
        self.when = when

    @hookimpl
    def npipeline_checkpoint_step(self, step):
        if self.when(step):
            raise Crash


class Job:
    def __init__(self, letters, items=("a", "1", "a"), nested=False):
        self.letters, self.items, self.nested = letters, list(items), nested
        self.store, self.saved, self.parse = MemoryStore(), [], int

    def define(self, builder, context):
        def parse(builder):
            return builder.add_transform(lambda text: self.parse(text), "parse", policy=REJECT)

        def child(builder, context):
            builder.set_dead_letter_sink(self.letters)
            builder.connect(
                builder.add_composite_input(), parse(builder), builder.add_composite_output()
            )

        step = builder.add_composite(child, "child") if self.nested else parse(builder)
        builder.connect(builder.add_source(self.items), step, builder.add_sink(self.saved.append))

    def context(self, every_items=1):
        checkpoint = Checkpoint(self.store, every_items=every_items)
        letters = None if self.nested else self.letters
        return PipelineContext(dead_letter_sink=letters, checkpoint=checkpoint)

    def run(self, *plugins, **options):
        return PipelineRunner(plugins=plugins).run(self.define, self.context(**options))

    def stored(self):
        in_memory = isinstance(self.letters, InMemoryDeadLetterSink)
        return [
            each.item
            for each in (self.letters.letters if in_memory else read_dead_letters(self.letters))
        ]


SINKS = {
    "file": JsonLinesDeadLetterSink,
    "table": lambda path: SqlDeadLetterSink(path, "rejects"),
    "memory": lambda path: InMemoryDeadLetterSink(),
}


@pytest.mark.parametrize(("kind", "nested"), [*((kind, False) for kind in SINKS), ("file", True)])
def test_a_crash_at_any_step_neither_loses_nor_repeats_a_letter(tmp_path, kind, nested):
    for number in itertools.count():
        job, steps = Job(SINKS[kind](tmp_path / str(number)), nested=nested), itertools.count()
        try:
            job.run(CrashAt(lambda step, steps=steps, number=number: next(steps) == number))
        except Crash:
            if not any(each.phase == "finished" for each in list_jobs(job.store)):
                job.run()
            assert job.stored() == ["a", "a"], number
        else:
            break
    assert number > 6


@pytest.mark.parametrize("kind", SINKS)
def test_a_letter_that_no_checkpoint_holds_is_not_written(tmp_path, kind):
    job = Job(SINKS[kind](tmp_path / "letters"), ["a", None])
    with pytest.raises(PipelineExecutionError):
        job.run(every_items=100)
    assert job.stored() == []


def crash_with_a_saved_letter(job):
    def is_saved(step):
        return step == "commit" and b"ValueError" in job.store.records().get("define", b"")

    with pytest.raises(Crash):
        job.run(CrashAt(is_saved))


def test_a_new_sink_in_memory_gets_the_letters_that_the_checkpoint_holds():
    job = Job(InMemoryDeadLetterSink())
    crash_with_a_saved_letter(job)
    job.letters = InMemoryDeadLetterSink()
    job.run()
    assert job.stored() == ["a", "a"]
    assert [type(each.error) for each in job.letters.letters] == [RecordedError, ValueError]


def test_a_new_sink_in_memory_does_not_get_what_the_old_one_has():
    job = Job(InMemoryDeadLetterSink(), ["a", None])
    with pytest.raises(PipelineExecutionError):
        job.run()
    assert job.stored() == ["a"]
    job.letters, job.parse = InMemoryDeadLetterSink(), str
    job.run()
    assert job.stored() == []


def test_held_letters_count_towards_the_capacity():
    with pytest.raises(PipelineExecutionError, match="already holds 1 dead letters"):
        Job(InMemoryDeadLetterSink(1)).run(every_items=100)


def test_saved_letters_need_a_sink_that_takes_them(tmp_path):
    class Own:
        def handle(self, letter, context):
            pass

    job = Job(JsonLinesDeadLetterSink(tmp_path / "letters"))
    crash_with_a_saved_letter(job)
    job.letters = Own()
    with pytest.raises(CheckpointError, match="holds dead letters"):
        job.run()


def test_a_childs_saved_letters_are_not_dropped_when_its_sink_becomes_the_roots(tmp_path):
    job = Job(JsonLinesDeadLetterSink(tmp_path / "letters"), nested=True)
    crash_with_a_saved_letter(job)
    context = job.context()
    context.dead_letter_sink = job.letters
    with pytest.raises(CheckpointError, match="holds dead letters of 'child'"):
        PipelineRunner().run(job.define, context)


async def test_runs_with_and_without_a_checkpoint_can_share_a_sink(tmp_path):
    sink = JsonLinesDeadLetterSink(tmp_path / "letters")
    held, plain, is_held, may_fail = (
        Job(sink, "ab"),
        Job(sink, "c"),
        asyncio.Event(),
        asyncio.Event(),
    )

    async def pause():
        is_held.set()
        await may_fail.wait()
        raise OSError

    held.parse = lambda text: pause() if text == "b" else int(text)
    running = asyncio.create_task(PipelineRunner().run_async(held.define, held.context(100)))
    await is_held.wait()
    await PipelineRunner().run_async(plain.define, PipelineContext(dead_letter_sink=sink))
    may_fail.set()
    with pytest.raises(PipelineExecutionError):
        await running
    assert plain.stored() == ["c"]


def test_a_context_that_had_a_checkpoint_holds_back_no_later_letter(tmp_path):
    job = Job(JsonLinesDeadLetterSink(tmp_path / "letters"), "a")
    context = job.context()
    PipelineRunner().run(job.define, context)
    replay_dead_letters(job.define, job.letters, context)
    assert job.stored() == ["a", "a"]


def test_a_replay_waits_for_the_end_of_the_job_and_saves_no_checkpoint(tmp_path):
    job = Job(JsonLinesDeadLetterSink(tmp_path / "letters"), ["a", None, "a"])
    with pytest.raises(PipelineExecutionError):
        job.run()
    with pytest.raises(ReplayRefusedError, match=r"job of 'define' .* is unfinished"):
        replay_dead_letters(job.define, job.letters, job.context())

    job.parse = lambda text: int(text or 0)
    job.run()
    job.parse, context, before = len, job.context(), job.store.records()
    replay_dead_letters(job.define, job.letters, context)

    assert job.saved == [
        0,
        1,
        1,
    ]  # equal letters of one job are no copies, though two runs wrote them
    assert job.store.records() == before
    assert context.checkpoint.store is job.store
