import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from npipeline import (
    ConfigurationError,
    DeadLetterFileError,
    JsonLinesDeadLetterSink,
    PipelineExecutionError,
    PipelineRunner,
    ResiliencePolicyBuilder,
    read_dead_letters,
)


def reject_all(path, items, on_settled=None):
    def rejecting(builder, context):
        policy = ResiliencePolicyBuilder().on_any().dead_letter().build()
        builder.set_dead_letter_sink(JsonLinesDeadLetterSink(path))
        builder.connect(
            builder.add_source(items, on_settled=on_settled),
            builder.add_sink(lambda item: 1 / 0, "save", policy=policy),
        )

    return PipelineRunner().run(rejecting)


def stored(path):
    return [letter.item for letter in read_dead_letters(path)]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "rejects.jsonl"


def test_a_letter_is_synced_before_its_item_settles(path, monkeypatch):
    events, fsync = [], os.fsync

    def watched_fsync(descriptor):
        fsync(descriptor)
        is_file = os.path.samestat(os.fstat(descriptor), path.stat())
        events.append(stored(path) if is_file else "folder")

    monkeypatch.setattr(os, "fsync", watched_fsync)
    reject_all(path, ["a", "b"], lambda item, fate: events.append(f"{item} {fate}"))

    assert events == [["a"], "folder", "a dead_lettered", ["a", "b"], "b dead_lettered"]


def test_an_item_that_cannot_be_stored_fails_the_run_and_stays_unsettled(path):
    settled = []
    with pytest.raises(PipelineExecutionError, match="could not be read back"):
        reject_all(path, [1, object()], lambda item, fate: settled.append(item))
    assert settled == stored(path) == [1]


def test_a_tear_at_any_byte_costs_no_other_letter(path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    torn = ["törn\0\udcff", False, None, -1.5e-30]
    reject_all(path, ["first", torn])
    whole = path.read_bytes()

    for end in range(whole.index(b"\n") + 1, len(whole)):
        path.write_bytes(whole[:end])
        before = ["first", torn] if end == len(whole) - 1 else ["first"]
        assert stored(path) == before
        reject_all(path, ["later"])
        assert stored(path) == [*before, "later"]


@pytest.mark.parametrize("tear", [b'{"version":1,"i', b'{"version":1,"i\t', b"\0\0\0"])
def test_a_torn_first_line_is_reported_and_passed_over(path, caplog, tear):
    path.write_bytes(tear)
    reject_all(path, ["later"])
    assert stored(path) == ["later"]
    assert "line 1: passed over" in caplog.text


KILLED = """
import os, resource, signal, sys
from test_letter_durability import reject_all

def on_settled(item, fate):
    print(item, flush=True)
    if item == 2:  # The next write ends after 100 bytes, and the process is killed there.
        limit = os.path.getsize(sys.argv[1]) + 100
        signal.signal(signal.SIGXFSZ, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))

reject_all(sys.argv[1], range(10), on_settled)
"""


def test_kill_9_in_mid_line_keeps_every_settled_letter_and_every_later_one(path):
    killed = subprocess.run(
        [sys.executable, "-c", KILLED, path], cwd=os.path.dirname(__file__), capture_output=True
    )
    assert killed.returncode == -signal.SIGKILL
    assert killed.stdout.split() == [b"0", b"1", b"2"]
    assert not path.read_bytes().endswith(b"\n")

    reject_all(path, [3, 4])

    assert stored(path) == [0, 1, 2, 3, 4]


def test_a_line_damaged_later_is_an_error_not_a_tear(path):
    reject_all(path, ["a", "b", "c"])
    path.write_text(path.read_text().replace('"b"', '"b'))
    with pytest.raises(DeadLetterFileError, match=r"line 2: it is not a line of JSON.*column"):
        stored(path)


@pytest.mark.parametrize(
    ("old", "new"), [(b"\n", b"\r"), (b'"item":"b"', b'"item" "bbbbbbb"'), (b'"b"', b'"\xe9"')]
)
def test_damage_is_an_error_in_a_last_line_without_a_newline_too(path, old, new):
    reject_all(path, ["a", "b"])
    path.write_bytes(path.read_bytes().replace(old, new).rstrip())
    with pytest.raises(DeadLetterFileError, match="not a line of JSON"):
        stored(path)


def test_a_file_that_an_editor_saved_reads_the_same(path):
    reject_all(path, ["a", "b"])
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n\r\n").rstrip())
    reject_all(path, ["c"])
    assert stored(path) == ["a", "b", "c"]


def test_runs_can_share_a_file(path):
    batches = [[f"{run} {n} {'x' * 20_000}" for n in range(10)] for run in range(4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(reject_all, [path] * 4, batches))
    assert sorted(stored(path)) == [item for batch in batches for item in batch]


def test_a_file_that_is_moved_during_a_run_is_started_anew(path):
    reject_all(path, ["a", "b"], lambda item, fate: path.rename(path.with_name(item)))
    assert (stored(path.with_name("a")), stored(path.with_name("b"))) == (["a"], ["b"])


def test_a_clean_run_leaves_an_empty_file_in_a_new_folder(tmp_path):
    reject_all(tmp_path / "new" / "rejects.jsonl", [])
    assert stored(tmp_path / "new" / "rejects.jsonl") == []


@pytest.mark.parametrize("content", [b"id,total\n1,2\n", b"id", b'{"id": 1}\n', b"\xff\xfe{\0"])
def test_another_kind_of_file_is_left_alone(path, content):
    path.write_bytes(content)
    with pytest.raises(PipelineExecutionError, match="holds something else"):
        reject_all(path, [1])
    assert path.read_bytes() == content


def test_a_path_that_cannot_keep_letters_fails_before_the_first_item(path):
    path.touch()
    with pytest.raises(PipelineExecutionError, match="not a regular file"):
        reject_all(path.parent, [])
    with pytest.raises(PipelineExecutionError, match="Cannot write dead letters to"):
        reject_all(path / "below", [])
    with pytest.raises(ConfigurationError, match="needs a local path"):
        JsonLinesDeadLetterSink("memory://rejects.jsonl")


def test_a_missing_file_or_a_pipe_is_not_taken_for_an_empty_file(path):
    with pytest.raises(DeadLetterFileError, match="No such file"):
        stored(path)
    reading, writing = os.pipe()
    with open(reading), open(writing, "w"), pytest.raises(DeadLetterFileError, match="a pipe"):
        stored(f"/dev/fd/{reading}")
