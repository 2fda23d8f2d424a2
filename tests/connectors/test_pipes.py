"""A quiet or a full pipe holds up no other node, and no stop, failure or cancellation."""

import asyncio
import os

import pytest

from npipeline import PipelineContext, PipelineExecutionError, PipelineRunner
from npipeline import connectors as c


@pytest.fixture
def pipe():
    """Its two ends."""
    reading, writing = os.pipe()
    with open(reading, "rb") as out, open(writing, "wb", buffering=0) as into:
        yield out, into


@pytest.fixture
def fifo(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    return tmp_path / "fifo"


def start(source, sink, context=None):
    def define(builder, context):
        builder.connect(builder.add_source(source), builder.add_sink(sink))

    return asyncio.ensure_future(PipelineRunner().run_async(define, context))


async def soon(awaitable):
    return await asyncio.wait_for(awaitable, 20)


async def test_rows_go_on_as_they_come(pipe):
    (out, into), rows = pipe, asyncio.Queue()
    running = start(c.JsonLinesSource(out), rows.put_nowait)
    for number in range(3):
        into.write(b'{"n": %d}\n' % number)
        assert await soon(rows.get()) == {"n": number}
    into.close()
    assert not (await soon(running)).stopped


@pytest.mark.parametrize("name", ["Csv", "JsonLines", "Json", "Parquet"])
@pytest.mark.parametrize("is_named", [False, True])
async def test_a_stop_ends_the_wait_for_an_idle_pipe(name, is_named, pipe, fifo, save):
    opened, context, path = asyncio.Event(), PipelineContext(), save("old")

    class Source(getattr(c, f"{name}Source")):
        async def open_stream(self, context):
            asyncio.get_running_loop().call_soon(opened.set)
            async for row in super().open_stream(context):
                yield row

    running = start(Source(fifo if is_named else pipe[0]), c.CsvSink(path), context)
    await soon(opened.wait())
    context.request_stop()
    assert (await soon(running)).stopped
    assert path.read_text() == "old"


def test_a_failure_does_not_wait_for_the_pipe(pipe, run):
    out, into = pipe
    into.write(b'{"n": 0}\n')
    with pytest.raises(ZeroDivisionError):
        run(c.JsonLinesSource(out), lambda row: 1 / row["n"])


async def test_a_named_pipe_joins_two_runs_on_one_loop(fifo):
    rows, received = [{"text": "x" * 1000}] * 300, []  # more than a pipe holds
    await soon(
        asyncio.gather(start(rows, c.JsonSink(fifo)), start(c.JsonSource(fifo), received.append))
    )
    assert received == rows


async def test_a_full_pipe_can_be_cancelled(pipe):
    out, into = pipe
    running = start([{"text": "x" * 1_000_000}], c.JsonLinesSink(into))
    assert await soon(asyncio.to_thread(out.read, 2)) == b'{"'
    running.cancel()
    with pytest.raises(asyncio.CancelledError):
        await soon(running)


async def test_a_stop_ends_the_wait_for_a_reader(fifo):
    context = PipelineContext()

    class Sink(c.JsonLinesSink):
        async def __aenter__(self):
            asyncio.get_running_loop().call_soon(context.request_stop)
            return await super().__aenter__()

    with pytest.raises(PipelineExecutionError, match="had no reader"):
        await soon(start([{}], Sink(fifo), context))
