"""Tests the calls on files, a crash with open files, and a full disk beside a real one."""

import bz2
import contextvars
import errno
import gzip
import importlib
import inspect
import logging
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from contextlib import closing, suppress
from pathlib import Path
from unittest import mock

import pytest
from adapter_kit import calls_of, harness_for, outcome

from npipeline import JsonLinesDeadLetterSink, ResiliencePolicyBuilder
from npipeline.connectors import JsonLinesSink
from pytest_npipeline import PipelineTestHarness


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def crashed(work, target, **fault):
    result = harness_for(work).with_fault(target, crash=True, **fault).run()
    assert not result.success


def test_a_write_is_a_buffer_that_reaches_the_system():
    def work():
        with open("a", "w") as file:
            file.write("one")
            file.write("two")
            file.flush()
            file.write("three")
        os.replace("a", "b")
        Path("b").rename("c")
        Path("c").read_text()
        Path("c").unlink()

    assert list(map(str, harness_for(work).run().calls)) == [
        *("file.open(a)", "file.write(a)", "file.write(a)"),
        *("file.replace(a, b)", "file.replace(b, c)", "file.remove(c)"),
    ]


def write_to(file):
    with file:
        file.write(b"row")


WRITERS = {
    "pathlib": lambda: Path("a").write_text("row"),
    "unbuffered": lambda: write_to(open("a", "wb", 0)),  # noqa: SIM115
    "update": lambda: write_to(open("source", "r+b")),  # noqa: SIM115
    "descriptor": lambda: write_to(os.fdopen(os.open("a", os.O_WRONLY | os.O_CREAT), "wb")),
    "tempfile": lambda: write_to(tempfile.NamedTemporaryFile(dir=".")),  # noqa: SIM115
    "gzip": lambda: write_to(gzip.open("a", "wb")),  # noqa: SIM115
    "bz2": lambda: write_to(bz2.open("a", "wb")),  # noqa: SIM115
    "tarfile": lambda: tarfile.open("a", "w").close(),
    "zipfile": lambda: zipfile.ZipFile("a", "w").close(),
    "shutil": lambda: shutil.copyfile("source", "a"),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_each_way_to_write_is_watched(writer):
    Path("source").write_text("row")
    assert calls_of(WRITERS[writer])[:2] == ["file.open", "file.write"]


def test_logs_imports_devices_and_mocks_are_not_watched(monkeypatch):
    Path("writes_at_import.py").write_text("with open('cache', 'w') as file: file.write('a')")
    monkeypatch.syspath_prepend(".")

    def work():
        with closing(logging.FileHandler("log")) as handler:
            handler.emit(logging.makeLogRecord({"msg": "hello"}))
        importlib.import_module("writes_at_import")
        del sys.modules["writes_at_import"]
        Path(os.devnull).write_text("a")

    assert calls_of(work) == []
    assert (Path("log").read_text(), Path("cache").read_text()) == ("hello\n", "a")
    with mock.patch("builtins.open", mock.mock_open()) as fake:
        harness_for(lambda: write_to(open("a", "wb"))).run().should_be_successful()  # noqa: SIM115
    fake().write.assert_called_once_with(b"row")


def test_the_engines_own_files_are_not_watched():
    def job(builder, context):
        builder.set_dead_letter_sink(JsonLinesDeadLetterSink("rejects.jsonl"))
        policy = ResiliencePolicyBuilder().on_any().dead_letter().build()
        builder.connect(
            builder.add_source([0, 1]),
            builder.add_transform(lambda number: {"inverse": 1 / number}, policy=policy),
            builder.add_sink(JsonLinesSink("rows.jsonl")),
        )

    result = PipelineTestHarness(job).run().should_be_successful()
    assert [call.name for call in result.calls] == ["dead_letters.handle"]
    assert Path("rows.jsonl").read_text()


def lose_the_buffer(die):
    with open("closed by with", "w") as first:
        second = open("closed by a finalizer", "w")  # noqa: SIM115
        for file in (first, second):
            file.write("flushed")
            file.flush()
            file.write("buffered")
        try:
            die()
        finally:
            contextvars.Context().run(second.flush)  # A finalizer may run outside the job's tasks.
            first.truncate(0)


def in_child(function, call):
    code = f"import contextvars, os, resource\n{inspect.getsource(function)}\n{call}"
    return subprocess.run([sys.executable, "-B", "-c", code], capture_output=True, text=True).stdout


def contents():
    return {path.name: path.read_text() for path in Path().iterdir()}


def test_a_crash_loses_what_a_real_one_loses():
    in_child(lose_the_buffer, "lose_the_buffer(lambda: os._exit(1))")
    real = contents()
    crashed(lambda: lose_the_buffer(lambda: os.remove("anything")), "file.remove")
    assert contents() == real
    assert set(real.values()) == {"flushed"}


@pytest.mark.parametrize("phase", ["before", "after"])
def test_a_crash_removes_what_tempfile_made_and_nothing_else(phase):
    kept = tempfile.mkdtemp(dir=".")

    def work():
        os.close(tempfile.mkstemp(dir=".")[0])
        with tempfile.TemporaryDirectory(dir=".") as folder:
            Path(folder, "a").write_text("row")
            write_to(file := tempfile.NamedTemporaryFile(dir=".", delete=False))  # noqa: SIM115
            os.replace(file.name, "done")

    crashed(work, "file.replace", phase=phase)
    assert set(os.listdir()) == {os.path.basename(kept), *["done"] * (phase == "after")}


def test_a_run_that_does_not_crash_keeps_its_temporary_files():
    assert os.path.isdir(outcome(lambda: tempfile.mkdtemp(dir=".")))


def fill_the_disk():
    file, steps = open("a", "w"), []  # noqa: SIM115
    for step in (lambda: file.write("12345678"), file.flush, lambda: file.write("9"), file.close):
        try:
            step()
            steps.append("ok")
        except OSError:
            steps.append("failed")
    with open("a") as result:
        return str([*steps, file.closed, result.read()])


def test_a_full_disk_is_what_a_real_limit_gives():
    limit = "resource.setrlimit(resource.RLIMIT_FSIZE, (4, 4))"
    real = in_child(fill_the_disk, f"{limit}; print(fill_the_disk(), end='')")
    assert real == str(["ok", "failed", "ok", "failed", True, "1234"])
    assert outcome(fill_the_disk, "file.write", failure="full_disk") == real


def test_a_full_disk_spares_the_file_that_is_opened_next():
    def work():
        with pytest.raises(OSError, match="No space") as caught:
            Path("a").write_text("1234")
        Path("b").write_text("1234")
        return caught.value.errno

    assert outcome(work, "file", call=1, failure="full_disk") == errno.ENOSPC
    assert contents() == {"a": "12", "b": "1234"}


@pytest.mark.parametrize(
    ("call", "code"), [("open", errno.ENOSPC), ("replace", errno.ENOSPC), ("remove", errno.EIO)]
)
def test_an_error_has_its_number_and_its_path(call, code):
    def work():
        Path("a").write_text("row")
        os.replace(src="a", dst="a")
        os.remove("a")

    [error] = harness_for(work).with_fault(f"file.{call}").run().node_errors
    assert (error.errno, error.filename) == (code, "a")


def sweep(save, check):
    def job(builder, context):
        builder.connect(
            builder.add_source(["a", "b"]), builder.add_sink(save, "save", idempotent=True)
        )

    def clear():
        for path in Path().iterdir():
            path.unlink()

    return PipelineTestHarness(job).explore(before_each=clear, check=check, rerun=True)


@pytest.mark.parametrize("is_atomic", [False, True])
def test_a_sweep_finds_half_a_file_that_a_rerun_takes_for_whole(is_atomic):
    def save(name):
        if not os.path.exists(name):
            Path("draft" if is_atomic else name).write_text("whole")
            if is_atomic:
                os.replace("draft", name)

    report = sweep(save, lambda result: contents() == {"a": "whole", "b": "whole"})
    assert {each.kind for each in report.findings} == (set() if is_atomic else {"torn", "check"})
    for finding in report.findings_beyond(["check"]):
        assert 'failure="full_disk"' in finding.marker
        assert "os.replace" in finding.cure


def test_a_node_that_only_writes_files_also_gets_faults_around_its_code():
    def save(name):
        with suppress(OSError):
            Path(name).write_text("row")

    assert "save" in sweep(save, lambda result: True).unprotected


def test_a_failed_run_flushes_its_files_before_the_rerun():
    opened = []

    def save(name):
        opened.append(open("rows", "a"))  # noqa: SIM115
        opened[-1].write(name)
        Path("marker").write_text("")

    def job(builder, context):
        builder.connect(builder.add_source(["a"]), builder.add_sink(save, "save"))

    sizes = []
    harness = PipelineTestHarness(job).with_invariant(lambda: sizes.append(contents().get("rows")))
    harness.explore(before_each=lambda: Path("rows").unlink(missing_ok=True), rerun=True)
    for file in opened:
        file.close()
    assert "a" in sizes
