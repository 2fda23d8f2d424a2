"""A stream node that returns before the end of its input, after a position that carries over."""

import json

import pytest

from npipeline import (
    Checkpoint,
    CheckpointError,
    PipelineContext,
    PipelineRunner,
    Position,
    SinkNode,
    hookimpl,
)
from npipeline.connectors import JsonLinesSink, JsonLinesSource
from npipeline.extend.checkpoints import MemoryStore


class Crash(BaseException):
    pass


class Load:
    """Reads `rows` from its position, through a node that returns after the row `limit`."""

    def __init__(self, connect):
        self.store, self.rows, self.limit, self.connect = MemoryStore(), [1], None, connect

    def read(self, *, position):
        for index in range(position or 0, len(self.rows)):
            yield {"n": self.rows[index]}
            yield Position(index + 1)

    async def head(self, items):
        async for item in items:
            yield item
            if item["n"] == self.limit:
                return

    def add_head(self, b):
        return b.add_stream_transform(self.head, "head", stateless=True)

    def run(self, *plugins):
        context = PipelineContext(checkpoint=Checkpoint(self.store, "load", every_items=1))
        PipelineRunner(plugins=plugins).run(
            lambda b, _: self.connect(b, b.add_source(self.read), self), context
        )


def numbers_in(folder):
    lines = [line for path in sorted(folder.glob("out*")) for line in path.read_text().splitlines()]
    return [json.loads(line)["n"] for line in lines]


def in_line(b, source, load, sink):
    b.connect(source, load.add_head(b), sink)


def beside(b, source, load, sink):
    b.connect(source, load.add_head(b), b.add_sink(id, idempotent=True))
    b.connect(source, sink)


def in_a_child(b, source, load, sink):
    def child(b, context):
        start = b.add_composite_input(whole_stream=True)
        b.connect(start, load.add_head(b), b.add_composite_output())

    b.connect(source, b.add_composite(child), sink)


@pytest.mark.parametrize("name", ["out.jsonl", "out-{part}.jsonl"])
@pytest.mark.parametrize("wire", [in_line, beside, in_a_child])
def test_the_run_fails_and_the_mended_job_publishes_each_row_once(wire, name, tmp_path):
    load = Load(lambda b, *rest: wire(b, *rest, b.add_sink(JsonLinesSink(tmp_path / name), "save")))
    load.run()
    load.rows, load.limit = [1, 2, 3, 4, 5], 3
    for _ in range(2):
        with pytest.raises(
            CheckpointError, match=r"head' failed.*give 'save' the same items again"
        ):
            load.run()
    load.limit = None
    load.run()
    load.run()
    assert numbers_in(tmp_path) == [1, 2, 3, 4, 5]


def test_a_stream_sink_that_returns_early_fails_the_run_too():
    class First(SinkNode):
        async def consume(self, items, context):
            async for item in items:
                if item["n"] == 2:
                    return

    load = Load(lambda b, source, _: b.connect(source, b.add_sink(First(), stateless=True)))
    load.run()
    load.rows = [1, 2, 3, 4]
    with pytest.raises(CheckpointError, match="returned before the end of its input"):
        load.run()


class CrashBeforeFinish:
    @hookimpl
    def npipeline_checkpoint_step(self, step):
        if step == "finish":
            raise Crash


@pytest.mark.parametrize("crashes", [False, True])
def test_a_first_job_finishes_and_the_next_is_refused(crashes, tmp_path):
    options = {}

    def connect(b, *rest):
        in_line(b, *rest, b.add_sink(JsonLinesSink(tmp_path / "out-{part}"), "save", **options))

    load = Load(connect)
    load.rows, load.limit = [1, 2, 3, 4], 2
    if crashes:
        with pytest.raises(Crash):
            load.run(CrashBeforeFinish())
    load.run()
    with pytest.raises(CheckpointError, match="'save' would get the last job's items again"):
        load.run()
    assert numbers_in(tmp_path) == [1, 2]
    options["idempotent"] = True
    load.run()
    assert numbers_in(tmp_path) == [1, 2, 1, 2]


def test_a_file_that_each_job_replaces_gets_no_row_twice(tmp_path):
    load = Load(lambda b, *rest: in_line(b, *rest, b.add_sink(JsonLinesSink(tmp_path / "out"))))
    load.rows, load.limit = [1, 2, 3, 4], 2
    for _ in range(2):
        load.run()
        assert numbers_in(tmp_path) == [1, 2]


def test_a_source_that_starts_over_in_each_job_may_be_left_unread(tmp_path):
    (tmp_path / "in").write_text("".join(f'{{"n": {n}}}\n' for n in range(9)))
    load, saved = Load(None), []
    load.limit = 1

    def job(b, context):
        in_line(b, b.add_source(JsonLinesSource(tmp_path / "in")), load, b.add_sink(saved.append))

    PipelineRunner().run(job, PipelineContext(checkpoint=Checkpoint(MemoryStore(), every_items=1)))
    assert saved == [{"n": 0}, {"n": 1}]


@pytest.mark.parametrize("crashes", [False, True])
def test_idempotent_sinks_get_the_unread_items_in_the_next_job(crashes, caplog):
    saved, crash = [], [Crash()] if crashes else []

    def other():
        yield from range(9)
        if crash and load.limit == 2:
            raise crash.pop()

    def connect(b, source, load):
        in_line(b, source, load, b.add_sink(lambda row: saved.append(row["n"]), idempotent=True))
        b.connect(b.add_source(other, on_restart="replay"), b.add_sink(id))

    load = Load(connect)
    load.run()
    load.rows, load.limit = [1, 2, 3, 4], 2
    if crashes:
        with pytest.raises(Crash):
            load.run()
    load.run()
    assert saved == [1, 2]
    assert "from where this one began" in caplog.text
    load.limit = None
    load.run()
    assert saved == [1, 2, 2, 3, 4]
