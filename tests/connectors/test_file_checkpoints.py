"""File sources and sinks under a checkpoint: each row once, whenever the job is interrupted."""

import contextlib
import errno
import io
import itertools
import json
import os
import re
import shutil
import stat
from dataclasses import dataclass
from unittest import mock

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from npipeline import (
    Backoff,
    Checkpoint,
    CheckpointError,
    PipelineContext,
    PipelineExecutionError,
    PipelineRunner,
    PipelineValidationError,
    Position,
    ResiliencePolicyBuilder,
)
from npipeline import connectors as c
from npipeline.extend.checkpoints import MemoryStore, reset_job

ROWS = [{"id": str(number)} for number in range(6)]
FORMATS = ["Csv", "JsonLines", "Json", "Parquet"]


@dataclass
class Row:
    id: str


def source_of(name, *arguments):
    return getattr(c, f"{name}Source")(*arguments)


def sink_of(name, *arguments, **options):
    return getattr(c, f"{name}Sink")(*arguments, **options)


def run_job(store, source, sink, *, fail_at=None, stop_at=None, every=2, policy=None):
    def interrupt(row, context):
        if row == fail_at:
            raise KeyError("boom")
        if row == stop_at:
            context.request_stop()
        return row

    def job(builder, context):
        builder.connect(
            builder.add_source(source, "read", policy=policy),
            builder.add_transform(interrupt),
            builder.add_sink(sink, "save"),
        )

    context = PipelineContext(checkpoint=Checkpoint(store, every_items=every))
    with (
        pytest.raises(PipelineExecutionError, match="boom") if fail_at else contextlib.nullcontext()
    ):
        return PipelineRunner().run(job, context)


def feed(rows):
    """A source whose position carries over to the next job."""

    def source(context, *, position):
        for number in range(position or 0, len(rows)):
            yield rows[number]
            yield Position(number + 1)

    return source


@pytest.fixture
def store():
    return MemoryStore()


@pytest.fixture
def memory():
    yield fsspec.filesystem("memory")
    MemoryFileSystem.store.clear()


@pytest.fixture
def crash_everywhere(tmp_path, monkeypatch, memory):
    """Runs `job` once. Then, for each change that it made to a file, puts back the disk as a
    `kill -9` just before or after would have left it, and yields.
    """
    images = []

    def image():
        local = {file: file.read_bytes() for file in tmp_path.iterdir()}
        return local, {name: file.getvalue() for name, file in memory.store.items()}

    def photographed(function):
        def call(*arguments, **keywords):
            images.append(image())
            result = function(*arguments, **keywords)
            images.append(image())
            return result

        return call

    def crash_everywhere(job):
        images.clear()
        with monkeypatch.context() as patch:
            for name in ("fsync", "replace", "unlink"):
                patch.setattr(os, name, photographed(getattr(os, name)))
            for name in ("_open", "cp_file", "rm_file", "rm"):
                patch.setattr(MemoryFileSystem, name, photographed(getattr(MemoryFileSystem, name)))
            job()
        distinct = [each for each, _ in itertools.groupby(images)]
        assert len(distinct) > 2
        for local, remote in distinct:
            shutil.rmtree(tmp_path)
            tmp_path.mkdir()
            memory.store.clear()
            for file, content in local.items():
                file.write_bytes(content)
            memory.pipe(remote)
            yield

    return crash_everywhere


def leftovers(tmp_path, memory):
    return [name for name in map(str, [*tmp_path.iterdir(), *memory.store]) if ".npipeline" in name]


@pytest.mark.parametrize(
    ("name", "target", "has_failed_before"),
    [
        *((name, "{}/out", False) for name in FORMATS),
        ("Json", "{}/out.bz2", True),
        ("JsonLines", "memory://d/out.gz", False),
        ("Parquet", "memory://d/out", True),
    ],
)
@pytest.mark.usefixtures("short_sample")
def test_a_crash_at_any_step_gives_the_uninterrupted_file(
    name, target, has_failed_before, crash_everywhere, run, tmp_path, memory
):
    def sink(path):
        return sink_of(name, path, **({"row_group_size": 3} if name == "Parquet" else {}))

    def content():
        with fsspec.open(target, compression="infer") as file:
            data = file.read()
        if name != "Parquet":
            return data
        file = pq.ParquetFile(pa.BufferReader(data))
        return [file.read_row_group(index) for index in range(file.num_row_groups)]

    def job(**options):
        run_job(tmp_path / "store.db", ROWS, sink(target), **options)

    target = target.format(tmp_path)
    run(ROWS, sink(target))
    expected = content()
    run([{"old": "1"}], sink(target))
    old = content()
    if has_failed_before:
        job(fail_at=ROWS[5])
    for _ in crash_everywhere(job):
        assert content() in (old, expected)
        job(every=None)
        assert content() == expected
        assert leftovers(tmp_path, memory) == []


@pytest.mark.parametrize(
    ("name", "scheme", "takes_parts_away"),
    [("Csv", "", True), ("Parquet", "", False), ("Json", "memory://", False)],
)
def test_a_crash_at_any_step_gives_each_row_in_one_part(
    name, scheme, takes_parts_away, crash_everywhere, read, tmp_path, memory
):
    filesystem = memory if scheme else fsspec.filesystem("file")

    def job():
        run_job(
            tmp_path / "store.db", feed(ROWS[:4]), sink_of(name, f"{scheme}{tmp_path}/p{{part}}")
        )

    def parts():
        paths = sorted(filesystem.glob(f"{tmp_path}/p*"))
        return {path: read(source_of(name, scheme + path)) for path in paths}

    for _ in crash_everywhere(job):
        before = parts()
        if takes_parts_away:
            for path in before:
                filesystem.rm(path)
        job()
        after = parts()
        assert not (takes_parts_away and before.keys() & after.keys())
        every = before | after
        assert [row for path in sorted(every) for row in every[path]] == ROWS[:4]
        assert all(every.values())
        assert leftovers(tmp_path, memory) == []


@pytest.mark.parametrize(("name", "file"), [("Csv", "out"), ("JsonLines", "out.gz")])
def test_a_carried_position_adds_to_the_file_in_one_step(
    name, file, crash_everywhere, read, tmp_path
):
    def job(count=6):
        run_job(tmp_path / "store.db", feed(ROWS[:count]), sink_of(name, tmp_path / file))

    for count in (0, 2, 2):
        job(count)
    for _ in crash_everywhere(job):
        assert read(source_of(name, tmp_path / file)) in (ROWS[:2], ROWS)
        job()
        assert read(source_of(name, tmp_path / file)) == ROWS


@pytest.mark.parametrize("target", ["out", "out-{part}"])
def test_a_full_disk_at_any_step_loses_nothing(target, read, tmp_path, monkeypatch):
    sync = os.fsync

    def fill_up(descriptor):
        if stat.S_ISREG(os.fstat(descriptor).st_mode) and next(calls) == failing:
            os.ftruncate(descriptor, synced.get(os.fstat(descriptor).st_ino, 0))
            raise OSError(errno.ENOSPC, "No space left on device")
        synced[os.fstat(descriptor).st_ino] = os.fstat(descriptor).st_size
        sync(descriptor)

    monkeypatch.setattr(os, "fsync", fill_up)
    for failing in itertools.count():
        (folder := tmp_path / str(failing)).mkdir()
        store, calls, synced = MemoryStore(), itertools.count(), {}
        try:
            run_job(store, ROWS, c.JsonLinesSink(folder / target))
        except PipelineExecutionError as error:
            cause = error.__cause__
        else:
            break
        assert cause.errno == errno.ENOSPC
        run_job(store, ROWS, c.JsonLinesSink(folder / target))
        assert [
            row for file in sorted(folder.iterdir()) for row in read(c.JsonLinesSource(file))
        ] == ROWS
    assert failing >= 3


@pytest.mark.parametrize("name", FORMATS)
def test_a_stop_keeps_the_draft_and_publishes_nothing(name, store, read, tmp_path):
    assert run_job(store, ROWS, sink_of(name, tmp_path / "out"), stop_at=ROWS[2]).stopped
    assert list(tmp_path.glob("out*")) == []
    run_job(store, ROWS, sink_of(name, tmp_path / "out"))
    assert read(source_of(name, tmp_path / "out")) == ROWS
    assert [file.name for file in tmp_path.iterdir()] == ["out"]


def test_what_an_earlier_run_still_writes_does_not_reach_the_file(store, read, tmp_path):
    run_job(store, ROWS, c.JsonLinesSink(tmp_path / "out"), fail_at=ROWS[3])
    (draft,) = tmp_path.iterdir()
    with draft.open("ab", buffering=0) as still_open:
        run_job(store, ROWS, c.JsonLinesSink(tmp_path / "out"), stop_at=ROWS[4])
        still_open.write(b'{"id": "late"}\n')
    run_job(store, ROWS, c.JsonLinesSink(tmp_path / "out"))
    assert read(c.JsonLinesSource(tmp_path / "out")) == ROWS


@pytest.mark.parametrize("damage", [os.unlink, lambda draft: os.truncate(draft, 3)])
def test_a_damaged_draft_is_refused_until_a_reset(damage, read, tmp_path):
    store, path = tmp_path / "store.db", tmp_path / "out"
    run_job(store, ROWS, c.JsonLinesSink(path), fail_at=ROWS[3])
    damage(*tmp_path.glob(".*.draft"))
    with pytest.raises(CheckpointError, match=r"missing or cut short.*reset"):
        run_job(store, ROWS, c.JsonLinesSink(path))
    reset_job(store, "job")
    run_job(store, ROWS, c.JsonLinesSink(path))
    assert read(c.JsonLinesSource(path)) == ROWS
    assert list(tmp_path.glob(".*")) == []


@pytest.mark.parametrize("target", ["out", "out-{part}"])
def test_a_draft_that_is_lost_just_before_its_rename_is_not_taken_for_published(
    target, store, save, tmp_path
):
    save(b'{"id": "x"}\n', "out")  # as long as the new one
    with mock.patch("os.replace", side_effect=OSError), pytest.raises(PipelineExecutionError):
        run_job(store, ROWS[:1], c.JsonLinesSink(tmp_path / target))
    for draft in tmp_path.glob(".*"):
        draft.unlink()
    with pytest.raises(CheckpointError, match=r"draft .* is missing"):
        run_job(store, ROWS[:1], c.JsonLinesSink(tmp_path / target))


def test_a_part_is_never_overwritten(store, tmp_path):
    (later := tmp_path / "out-9000000000000").write_text("old")
    run_job(store, ROWS[:1], c.CsvSink(tmp_path / "out-{part}"))
    assert [file.name for file in sorted(tmp_path.iterdir())] == [later.name, "out-9000000000001"]


@pytest.mark.parametrize(("name", "scheme"), [("Json", ""), ("Parquet", ""), ("Csv", "memory://")])
def test_other_sinks_never_drop_an_earlier_jobs_rows(name, scheme, store, read, tmp_path, memory):
    first, second = f"{scheme}{tmp_path}/1", f"{scheme}{tmp_path}/2"
    run_job(store, feed(ROWS[:2]), sink_of(name, first))
    with pytest.raises(CheckpointError, match=r"\{part\}.*new path"):
        run_job(store, feed(ROWS), sink_of(name, first))
    run_job(store, feed(ROWS), sink_of(name, second))
    assert read(source_of(name, first)) + read(source_of(name, second)) == ROWS


def test_a_job_with_no_rows_leaves_no_blank_line_above_the_next_ones_header(store, tmp_path):
    def nothing_yet(context, *, position):
        yield Position(0)

    for source in (nothing_yet, feed(ROWS[:1])):
        run_job(store, source, c.CsvSink(tmp_path / "out"))
    assert (tmp_path / "out").read_text() == "id\n0\n"


def test_a_sink_cannot_change_its_layout_in_mid_file(store, tmp_path):
    run_job(store, ROWS, c.CsvSink(tmp_path / "out"), fail_at=ROWS[3])
    with pytest.raises(CheckpointError, match="delimiter=") as caught:
        run_job(store, ROWS, c.CsvSink(tmp_path / "out", delimiter=";"))
    assert not isinstance(caught.value, PipelineExecutionError)


def test_a_file_that_changes_while_it_is_added_to_is_refused(store, tmp_path):
    path = tmp_path / "out"
    run_job(store, feed(ROWS[:1]), c.CsvSink(path))
    run_job(store, feed(ROWS), c.CsvSink(path), fail_at=ROWS[4])
    path.unlink()
    with pytest.raises(CheckpointError, match="has changed since"):
        run_job(store, feed(ROWS), c.CsvSink(path))


def test_an_open_file_gets_each_row_at_least_once(store):
    file = io.BytesIO()
    run_job(store, ROWS, c.JsonLinesSink(file), fail_at=ROWS[3])
    run_job(store, ROWS, c.JsonLinesSink(file))
    rows = [json.loads(line) for line in file.getvalue().splitlines()]
    assert rows in (ROWS, ROWS[:3] + ROWS[2:])


@pytest.mark.parametrize(
    ("source", "sink", "message"),
    [
        (lambda: c.CsvSource(io.BytesIO()), lambda: len, "cannot be read again"),
        (lambda: ROWS, lambda: c.ParquetSink(io.BytesIO()), "Pass a path"),
        (lambda: ROWS, lambda: c.CsvSink("out.zip"), "zip archive"),
    ],
)
def test_what_cannot_be_resumed_is_refused(source, sink, message, store):
    with pytest.raises((PipelineValidationError, CheckpointError), match=message):
        run_job(store, source(), sink())


def test_a_sink_in_a_composite_writes_each_row_once(store, read, tmp_path):
    failures = [KeyError("boom")]

    def child(builder, context):
        rows = builder.add_composite_input()
        builder.connect(rows, builder.add_sink(c.CsvSink(tmp_path / "out"), "save"))
        builder.connect(rows, builder.add_composite_output())

    def fail_once(row):
        if row == ROWS[3] and failures:
            raise failures.pop()

    def job(b, context):
        b.connect(b.add_source(ROWS), b.add_composite(child), b.add_sink(fail_once))

    for outcome in (pytest.raises(PipelineExecutionError), contextlib.nullcontext()):
        with outcome:
            PipelineRunner().run(job, PipelineContext(checkpoint=Checkpoint(store, every_items=2)))
    assert read(c.CsvSource(tmp_path / "out")) == ROWS


@pytest.mark.usefixtures("short_sample")
def test_a_parquet_copy_keeps_its_types_across_resumes(store, tmp_path):
    fields = {"n": pa.int8(), "at": pa.timestamp("ns"), "map": pa.map_(pa.string(), pa.int16())}
    rows = [{"n": n, "at": n + 1, "map": {str(n): n}} for n in range(6)]
    pq.write_table(pa.Table.from_pylist(rows, pa.schema(fields)), tmp_path / "in")

    class Stopping(c.ParquetSource):
        def open_stream(self, context):
            for count, row in enumerate(super().open_stream(context), 1):
                if count == 2:
                    context.request_stop()
                yield row

    runs = 1
    while run_job(
        store, Stopping(tmp_path / "in"), c.ParquetSink(tmp_path / "out", row_group_size=3)
    ).stopped:
        runs += 1
    assert runs > 2
    assert pq.read_table(tmp_path / "out").equals(pq.read_table(tmp_path / "in"))


@pytest.fixture(params=["{}/in", "{}/in.gz", "memory://d/in"])
def place(request, tmp_path, memory):
    return request.param.format(tmp_path)


@pytest.mark.parametrize("name", FORMATS)
def test_a_source_goes_on_and_its_rest_may_change(name, place, store, run):
    rows, mended = [], [*ROWS[:3], {"id": "mended"}, *ROWS]
    run(ROWS, sink_of(name, place))
    run_job(store, source_of(name, place), rows.append, stop_at=ROWS[1], every=1)
    assert len(rows) == 2
    run_job(store, source_of(name, place), rows.append, fail_at=ROWS[3], every=1)
    run(mended, sink_of(name, place))
    run_job(store, source_of(name, place), rows.append)
    assert rows == mended


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("changed", [[{"id": "9"}, *ROWS[1:]], ROWS[:1], None])
def test_a_change_to_what_was_read_is_refused(name, changed, store, run, tmp_path):
    path = tmp_path / "in"
    run(ROWS, sink_of(name, path))
    run_job(store, source_of(name, path), len, fail_at=ROWS[4])
    path.unlink()
    if changed:
        run(changed, sink_of(name, path))
    with pytest.raises(CheckpointError, match=f"{re.escape(str(path))}.*reset"):
        run_job(store, source_of(name, path), len)


def test_a_last_line_that_was_read_half_written_is_noticed(store, save):
    path, rows = save("id\n1\n2"), []
    run_job(store, c.CsvSource(path), rows.append, stop_at={"id": "2"})
    save("id\n1\n23\n")
    with pytest.raises(CheckpointError, match="has changed"):
        run_job(store, c.CsvSource(path), rows.append)
    save("id\n1\n2\n3\n")
    run_job(store, c.CsvSource(path), rows.append)
    assert rows == ROWS[1:4]


def test_a_long_file_resumes_with_right_line_numbers(store, save):
    lines = [json.dumps({"id": number, "text": "é" * 100}) for number in range(2000)]
    path = save("\n".join([*lines, "broken", ""]))
    run_job(store, c.JsonLinesSource(path), len, stop_at=json.loads(lines[1500]), every=700)
    with pytest.raises(PipelineExecutionError, match="line 2001"):
        run_job(store, c.JsonLinesSource(path), len, every=700)


def test_a_parquet_source_may_get_another_row_type(store, tmp_path):
    path, rows = tmp_path / "in", []
    pq.write_table(pa.Table.from_pylist([row | {"n": 1} for row in ROWS]), path, row_group_size=2)
    run_job(store, c.ParquetSource(path, Row), rows.append, stop_at=Row("2"))
    run_job(store, c.ParquetSource(path), rows.append, stop_at={"id": "3", "n": 1})
    run_job(store, c.ParquetSource(path), rows.append)
    assert rows == [Row(**row) for row in ROWS[:3]] + [row | {"n": 1} for row in ROWS[3:]]


def test_a_restart_after_a_resume_repeats_nothing(store, run, tmp_path):
    path, rows, failures = tmp_path / "in", [], [OSError()]
    run(ROWS, c.CsvSink(path))

    class Flaky(c.CsvSource):
        def open_stream(self, context):
            for row in super().open_stream(context):
                yield row
                if row == ROWS[3] and failures:
                    raise failures.pop()

    policy = ResiliencePolicyBuilder().on(OSError).restart(1, backoff=Backoff.fixed(0)).build()
    for stop_at in (ROWS[1], ROWS[4], None):
        run_job(store, Flaky(path), rows.append, stop_at=stop_at, policy=policy, every=1)
    assert (rows, failures) == (ROWS, [])


def test_a_source_that_is_reading_again_stays_at_the_last_row_that_it_delivered(store, save):
    path, rows, passes = save("id\n0\n1\n2\n3\n"), [], itertools.count()

    class Flaky(c.CsvSource):
        def open_stream(self, context):
            number = next(passes)
            for row in super().open_stream(context):
                yield row
                if (number, row) == (0, ROWS[2]):
                    raise OSError
                if number == 1:
                    context.request_stop()
                    return

    policy = ResiliencePolicyBuilder().on(OSError).restart(1, backoff=Backoff.fixed(0)).build()
    for _ in range(2):
        run_job(store, Flaky(path), rows.append, policy=policy)
    assert rows == ROWS[:4]


def test_a_file_that_is_rewritten_in_place_survives_a_crash_after_its_rename(store, read, save):
    path, replace = save("id\n0\n"), os.replace
    rename_then_fail = mock.patch("os.replace", lambda *names: replace(*names) or 1 / 0)
    with rename_then_fail, pytest.raises(PipelineExecutionError):
        run_job(store, c.CsvSource(path), c.JsonSink(path))
    run_job(store, c.CsvSource(path), c.JsonSink(path))
    assert read(c.JsonSource(path)) == ROWS[:1]
