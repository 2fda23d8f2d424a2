"""What holds for every file format: storage, atomic writes, restarts."""

import asyncio
import bz2
import errno
import gzip
import io
import lzma
import os
import re
import signal
import stat
import subprocess
import sys
import zipfile

import fsspec
import pyarrow as pa
import pytest

from npipeline import (
    Backoff,
    ConfigurationError,
    PipelineCancelledError,
    PipelineContext,
    PipelineExecutionError,
    PipelineRunner,
    PipelineValidationError,
    ResiliencePolicyBuilder,
)
from npipeline import connectors as c

ROWS = [{"id": str(number)} for number in range(5)]
FORMATS = ["Csv", "JsonLines", "Json", "Parquet"]


@pytest.fixture(params=FORMATS)
def format_name(request):
    return request.param


@pytest.fixture
def source(format_name):
    return getattr(c, f"{format_name}Source")


@pytest.fixture
def sink(format_name):
    return getattr(c, f"{format_name}Sink")


@pytest.fixture
def memory():
    filesystem = fsspec.filesystem("memory")
    yield filesystem
    filesystem.store.clear()


def fail_at_the_last(row):
    if row == ROWS[-1]:
        raise KeyError("boom")
    return row


@pytest.mark.parametrize("template", ["{}/a [1]", "{}/a.GZ", "file://{}/a", "memory://[d]/a*.gz"])
def test_rows_read_back_from_paths_and_urls(template, source, sink, run, read, tmp_path, memory):
    target = template.format(tmp_path)
    run([{"old": "1"}], sink(target))
    run(ROWS, sink(target), batch=2)
    assert read(source(target)) == ROWS
    assert len([*tmp_path.iterdir(), *memory.store]) == 1


def test_no_rows_replace_the_old_file_with_a_valid_one(source, sink, run, read, save):
    path = save("old")
    run([], sink(path))
    assert read(source(path)) == []


UNPACKERS = {
    "gz": gzip.decompress,
    "bz2": bz2.decompress,
    "xz": lzma.decompress,
    "zst": lambda data: pa.input_stream(pa.py_buffer(data), compression="zstd").read(),
    "zip": lambda data: zipfile.ZipFile(io.BytesIO(data)).read("a"),
}


@pytest.mark.parametrize("ending", UNPACKERS)
def test_the_name_decides_the_compression_and_damage_is_noticed(ending, run, read, save, tmp_path):
    path = tmp_path / f"a.{ending}"
    run([], c.JsonLinesSink(path))
    assert read(c.JsonLinesSource(path)) == []
    run(ROWS[:1], c.CsvSink(path))
    packed = path.read_bytes()
    assert UNPACKERS[ending](packed) == b"id\r\n0\r\n"
    assert read(c.CsvSource(path)) == ROWS[:1]
    for content in (packed[:-5], b"id\n0\n", b""):
        with pytest.raises(c.FileFormatError, match=rf"b\.{ending} is cut short, damaged or not"):
            read(c.CsvSource(save(content, f"b.{ending}")))


def test_a_codec_that_is_not_installed_is_never_taken_for_plain_text(monkeypatch):
    monkeypatch.delitem(fsspec.utils.compressions, "zst")
    with pytest.raises(c.MissingDependencyError, match=r"backports\.zstd"):
        c.CsvSink("a.csv.zst")


def test_an_archive_of_several_files_is_not_read_in_part(read, tmp_path):
    with zipfile.ZipFile(path := tmp_path / "all.zip", "w") as archive:
        archive.writestr("a.csv", "id\n0\n")
        archive.writestr("__MACOSX/._a.csv", "noise")
    assert read(c.CsvSource(path)) == ROWS[:1]
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("b.csv", "id\n1\n")
    with pytest.raises(c.FileFormatError, match="holds 2 files") as caught:
        read(c.CsvSource(path))
    assert read(c.CsvSource(str(caught.value).split()[-1].rstrip("."))) == ROWS[:1]


def test_a_failed_run_leaves_the_old_file_and_no_draft(sink, run, save, memory):
    path = save("old")
    memory.pipe("/d/out", b"old")
    for target in (path, "memory://d/out"):
        with pytest.raises(KeyError):
            run(ROWS, sink(target), via=fail_at_the_last)
    assert [file.read_text() for file in path.parent.iterdir()] == ["old"]
    assert memory.cat("/d", recursive=True, on_error="omit") == {"/d/out": b"old"}


def test_a_cancelled_run_leaves_the_old_file(run, save):
    def cancel(row, context):
        context.cancellation_token.cancel()
        return row

    path = save("old")
    with pytest.raises(PipelineCancelledError):
        run(ROWS, c.CsvSink(path), via=cancel)
    assert [file.read_text() for file in path.parent.iterdir()] == ["old"]


KILLED_RUN = """
import os, signal, sys
from npipeline import PipelineRunner, connectors as c

def rows():
    for number in range(45_000):
        yield {"id": os.urandom(16).hex()}
    os.kill(os.getpid(), signal.SIGKILL)

def define(builder, context):
    source = builder.add_source(rows)
    for name in sys.argv[1:]:
        builder.connect(source, builder.add_sink(getattr(c, name + "Sink")(name)))

PipelineRunner().run(define)
"""


@pytest.mark.slow
def test_kill_9_in_mid_write_leaves_the_old_files_whole(run, read, save, tmp_path):
    paths = [save("old", name) for name in FORMATS]
    killed = subprocess.run([sys.executable, "-c", KILLED_RUN, *FORMATS], cwd=tmp_path, timeout=60)
    assert killed.returncode == -signal.SIGKILL
    assert [path.read_text() for path in paths] == ["old"] * 4
    assert [draft.stat().st_size > 0 for draft in tmp_path.glob(".npipeline-*.tmp")] == [True] * 4
    run(ROWS, c.CsvSink(paths[0]))
    assert read(c.CsvSource(paths[0])) == ROWS


@pytest.mark.parametrize("order", [1, -1])
def test_a_row_that_one_sink_refuses_leaves_the_other_sinks_file_too(order, save):
    paths = save("old", "a"), save("old", "b")

    def define(builder, context):
        rows = builder.add_source([{"a": 1}, {"a": "x"}])
        for sink in [c.CsvSink(paths[0]), c.ParquetSink(paths[1])][::order]:
            builder.connect(rows, builder.add_sink(sink))

    with pytest.raises(PipelineExecutionError):
        PipelineRunner().run(define)
    assert [path.read_text() for path in paths] == ["old", "old"]


@pytest.mark.parametrize("failing", [0, 1])
def test_a_full_disk_replaces_no_file(failing, save, tmp_path, monkeypatch):
    paths, synced, sync = (save("old", "a"), save("old", "b")), [], os.fsync

    def fill_up(descriptor):
        if stat.S_ISREG(os.fstat(descriptor).st_mode):
            synced.append(descriptor)
            if len(synced) > failing:
                raise OSError(errno.ENOSPC, "No space left on device")
        sync(descriptor)

    def define(builder, context):
        rows = builder.add_source(ROWS)
        for sink in (c.JsonSink(paths[0]), c.ParquetSink(paths[1])):
            builder.connect(rows, builder.add_sink(sink))

    monkeypatch.setattr(os, "fsync", fill_up)
    with pytest.raises(PipelineExecutionError, match="No space left"):
        PipelineRunner().run(define)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old", "old"]


def test_a_file_can_be_rewritten_in_place(source, sink, run, read, tmp_path):
    path = tmp_path / "data"
    run(ROWS, sink(path))
    run(source(path), sink(path), via=lambda row: {"id": row["id"] + "!"})
    assert read(source(path)) == [{"id": f"{number}!"} for number in range(5)]


def consume_and_stop(sink, rows, acknowledged, nested=False):
    async def endless(context):
        for row in rows:
            yield row
        context.request_stop()
        await asyncio.Event().wait()

    def child(builder, context):
        items = builder.add_composite_input()
        builder.connect(items, builder.add_sink(sink))
        builder.connect(items, builder.add_composite_output())

    def define(builder, context):
        builder.connect(
            builder.add_source(endless, on_settled=lambda row, fate: acknowledged.append(row)),
            *([builder.add_composite(child)] if nested else []),
            builder.add_sink(len if nested else sink),
        )

    assert PipelineRunner().run(define).stopped


@pytest.mark.parametrize(("scheme", "nested"), [("", False), ("", True), ("memory://", False)])
def test_stopped_runs_keep_all_that_they_saved_and_never_take_the_real_name(
    scheme, nested, source, sink, read, tmp_path, memory, caplog
):
    folder, acknowledged = f"{scheme}{tmp_path}", []
    for rows in (ROWS[:2], ROWS[2:4], ROWS[4:]):
        consume_and_stop(sink(f"{folder}/out.x.gz"), rows, acknowledged, nested)

    names = re.findall(r"beside it, in (out\.partial-\w+\.x\.gz)", caplog.text)
    assert [row for name in names for row in read(source(f"{folder}/{name}"))] == ROWS
    assert acknowledged == ROWS
    assert len([*tmp_path.iterdir(), *memory.store]) == 3


def test_a_stopped_run_keeps_the_file_of_a_child_that_never_ran(save):
    path = save("old")

    def child(builder, context):
        first = builder.add_composite_input()
        builder.connect(first, builder.add_composite_output())
        builder.connect(first, builder.add_sink(c.CsvSink(path)))

    def define(builder, context):
        builder.connect(
            builder.add_source(ROWS), builder.add_composite(child), builder.add_sink(id)
        )
        context.request_stop()

    PipelineRunner().run(define)
    assert path.read_text() == "old"
    assert PipelineContext.current() is None


def test_a_stop_after_the_end_of_the_input_replaces_the_file(read, save):
    path = save("old")

    def stop(rows, context):
        context.request_stop()
        return rows

    def define(b, context):
        b.connect(
            b.add_source(ROWS), b.add_batch(99), b.add_transform(stop), b.add_sink(c.CsvSink(path))
        )

    PipelineRunner().run(define)
    assert read(c.CsvSource(path)) == ROWS


def test_a_run_that_stops_before_its_first_row_keeps_its_input(save):
    path = save("id\n1\n")
    path.chmod(0o600)

    def define(builder, context):
        builder.connect(builder.add_source(c.CsvSource(path)), builder.add_sink(c.CsvSink(path)))
        context.request_stop()

    assert PipelineRunner().run(define).stopped
    assert path.read_text() == "id\n1\n"
    assert [stat.S_IMODE(file.stat().st_mode) for file in path.parent.iterdir()] == [0o600] * 2


def test_input_that_was_left_unread_is_never_replaced(run, read, save):
    content = "id\n" + "1\n" * 50_000
    path = save(content)
    source = c.CsvSource(path)

    async def first(rows):
        yield await anext(rows)

    def define(builder, context):
        builder.connect(
            builder.add_source(source),
            builder.add_stream_transform(first),
            builder.add_sink(c.CsvSink(f"file://{path}")),
        )

    with pytest.raises(PipelineExecutionError, match="also this run's input"):
        PipelineRunner().run(define)
    assert path.read_text() == content
    run(ROWS, c.CsvSink(path))
    assert read(source) == ROWS


def test_two_sinks_cannot_share_a_file(tmp_path):
    def define(builder, context):
        rows = builder.add_source(ROWS)
        builder.connect(rows, builder.add_sink(c.CsvSink(tmp_path / "a")))
        builder.connect(rows, builder.add_sink(c.CsvSink(f"{tmp_path}/./a")))

    with pytest.raises(PipelineExecutionError, match="Two sinks"):
        PipelineRunner().run(define)
    assert list(tmp_path.iterdir()) == []


def test_a_sink_in_a_sub_pipeline_collects_every_childs_rows(source, sink, read, tmp_path):
    def child(builder, context):
        rows = builder.add_composite_input()
        builder.connect(rows, builder.add_sink(sink(tmp_path / "out")))
        builder.connect(rows, builder.add_composite_output())

    PipelineRunner().run(
        lambda b, _: b.connect(b.add_source(ROWS), b.add_composite(child), b.add_sink(len))
    )
    assert read(source(tmp_path / "out")) == ROWS


@pytest.mark.parametrize("action", ["retry", "skip"])
def test_a_failed_attempt_of_a_composite_leaves_no_rows(action, source, sink, read, tmp_path):
    failures = [OSError()]

    async def flaky(row):
        await asyncio.sleep(0)  # the sink's turn
        if row == ROWS[2] and failures:
            raise failures.pop()
        return row

    def child(builder, context):
        rows = builder.add_composite_input()
        builder.connect(rows, builder.add_sink(sink(tmp_path / "out")))
        builder.connect(rows, builder.add_transform(flaky), builder.add_composite_output())

    rule = ResiliencePolicyBuilder().on(OSError)
    rule = rule.skip() if action == "skip" else rule.retry(1, backoff=Backoff.fixed(0))

    def define(b, context):
        b.connect(b.add_source(ROWS), b.add_composite(child, policy=rule.build()), b.add_sink(len))

    PipelineRunner().run(define)
    assert read(source(tmp_path / "out")) == (ROWS[:2] + ROWS[3:] if action == "skip" else ROWS)
    assert len([*tmp_path.iterdir()]) == 1


def test_a_child_with_many_rows_does_not_hold_them_in_memory(read, tmp_path):
    class Row(dict):
        alive = most = 0

        def __init__(self, *arguments):
            super().__init__(*arguments)
            Row.alive += 1
            Row.most = max(Row.most, Row.alive)

        def __del__(self):
            Row.alive -= 1

        def __reduce__(self):
            return dict, (dict(self),)

    async def expand(counts):
        async for count in counts:
            for n in range(count):
                yield Row({"n": n})

    def child(builder, context):
        counts, rows = builder.add_composite_input(), builder.add_stream_transform(expand)
        builder.connect(counts, rows, builder.add_sink(c.JsonLinesSink(tmp_path / "out")))
        builder.connect(counts, builder.add_composite_output())

    def define(b, context):
        policy = ResiliencePolicyBuilder().on(OSError).retry(1).build()
        b.connect(b.add_source([25_000]), b.add_composite(child, policy=policy), b.add_sink(id))

    PipelineRunner().run(define)
    assert read(c.JsonLinesSource(tmp_path / "out")) == [{"n": n} for n in range(25_000)]
    assert Row.most < 15_000


def test_without_a_checkpoint_each_run_adds_one_part(source, sink, run, read, tmp_path):
    for rows in (ROWS[:2], [], ROWS[2:]):
        run(rows, sink(tmp_path / "out-{part}.x"))
    assert [read(source(part)) for part in sorted(tmp_path.iterdir())] == [ROWS[:2], ROWS[2:]]
    with pytest.raises(ConfigurationError, match="not in a folder's"):
        sink(tmp_path / "{part}" / "out")


def test_a_restarted_source_delivers_each_row_once(source, sink, run, tmp_path, pipeline_harness):
    run(ROWS, sink(tmp_path / "in"))
    policy = ResiliencePolicyBuilder().on(OSError).restart(1).build()

    def define(builder, context):
        rows = builder.add_source(source(tmp_path / "in"), "read", policy=policy)
        builder.connect(rows, builder.add_sink(len))

    result = pipeline_harness(define).with_fault("read", error=OSError, after=3).run()
    result.should_have_restarted("read", 1).should_output(ROWS)


def test_an_open_file_stays_open_and_is_read_once(source, sink, run, read):
    file = io.BytesIO()
    run(ROWS, sink(file))
    file.seek(0)
    rows = source(file)
    assert read(rows) == ROWS
    assert not file.closed
    with pytest.raises(c.ConnectorError, match="only once"):
        read(rows)
    restart = ResiliencePolicyBuilder().on(OSError).restart(1, backoff=Backoff.fixed(0)).build()
    with pytest.raises(PipelineValidationError, match="NP9002"):
        run(source(file), len, source_policy=restart)


def test_a_link_and_the_permissions_survive(run, save, tmp_path):
    path, link = save("old"), tmp_path / "link"
    path.chmod(0o640)
    link.symlink_to(path)
    run(ROWS[:1], c.CsvSink(link))
    assert link.is_symlink()
    assert (path.read_text(), stat.S_IMODE(path.stat().st_mode)) == ("id\n0\n", 0o640)


def test_a_named_pipe_is_written_to_and_not_replaced(run, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with open(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as other_end:
        run(ROWS[:1], c.CsvSink(tmp_path / "pipe"))
        assert other_end.read() == b"id\r\n0\r\n"


def test_a_wrong_place_is_named(run, read, tmp_path, monkeypatch):
    with pytest.raises(c.MissingFileError, match=r"no file .*nope\.csv"):
        read(c.CsvSource(tmp_path / "nope.csv"))
    with pytest.raises(c.MissingFileError, match="create the folder"):
        run(ROWS, c.CsvSink(tmp_path / "nope" / "a"))
    with pytest.raises(c.ConnectorError, match="is a folder"):
        run(ROWS, c.CsvSink(tmp_path))
    with pytest.raises(ConfigurationError, match="path is empty"):
        c.CsvSink("")
    with pytest.raises(ConfigurationError, match="binary file"):
        c.CsvSink(io.StringIO())
    with pytest.raises(ConfigurationError, match="nope://a"):
        c.CsvSink("nope://a")
    monkeypatch.setattr(os, "access", lambda *_: False)  # root may write anywhere
    with pytest.raises(c.ConnectorError, match="read-only"):
        run(ROWS, c.CsvSink(tmp_path / "a"))


def test_messages_leave_out_a_urls_secrets(read):
    with pytest.raises(c.MissingFileError) as caught:
        read(c.CsvSource("memory://user:secret@d/a.csv?token=secret"))
    assert str(caught.value) == "There is no file memory://d/a.csv. Check the path."


@pytest.mark.parametrize(
    ("module", "extra", "use"),
    [
        ("pyarrow.parquet", "parquet", lambda: c.ParquetSink("a")),
        ("sqlalchemy", "sql", lambda: c.SqlSink("a.db", "t")),
    ],
)
def test_a_missing_extra_is_named_with_its_command(module, extra, use, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(c.MissingDependencyError, match=rf'pip install "\.\[{extra}\]"'):
        use()


def test_importing_the_package_loads_no_heavy_library():
    code = "import sys, npipeline.connectors; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"pyarrow", "sqlalchemy", "fsspec", "pydantic", "attrs"}.isdisjoint(loaded)
