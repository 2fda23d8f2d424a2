"""What release 0.2.0 left behind, when it was killed or had finished, goes on with each row once.

Never write `release-0.2.0.zip` again to make a change pass: users have such stores.
"""

import csv
import gzip
import hashlib
import json
import os
import sqlite3
import zipfile
from contextlib import closing
from pathlib import Path

import pyarrow.parquet
import pytest
from released_jobs import HISTORIES, Run, fill_input, sql

from npipeline import SqlDeadLetterSink, read_dead_letters
from npipeline.extend.checkpoints import list_runs

ARCHIVE = Path(__file__).with_name("release-0.2.0.zip")


@pytest.fixture
def job(request, tmp_path, monkeypatch):
    """Unpacks one folder of the archive, makes it the current one, and gives its job's run."""
    with zipfile.ZipFile(ARCHIVE) as archive:
        names = [name for name in archive.namelist() if name.startswith(f"{request.param}/")]
        archive.extractall(tmp_path, names)
    monkeypatch.chdir(tmp_path / request.param)
    move_targets_here()
    return Run(request.param.partition("-")[0])


def move_targets_here():
    """A record has digests of absolute paths. Give it those that 0.2.0 would have made here."""
    with closing(sqlite3.connect("jobs.db")) as store, store:
        [(data,)] = store.execute("SELECT data FROM npipeline_checkpoints")
        record = json.loads(data.partition(b"\n")[2])
        for node_id, target in json.loads(Path("targets.json").read_text()).items():
            if "<folder>" in target:
                text = f"[{record['salt']!a},{target.replace('<folder>', os.getcwd())!a}]"
                record["nodes"][node_id]["target"] = hashlib.sha256(text.encode()).hexdigest()
        body = json.dumps(record).encode()
        head = json.dumps({"version": 1, "sha256": hashlib.sha256(body).hexdigest()}).encode()
        store.execute("UPDATE npipeline_checkpoints SET data = ?", [head + b"\n" + body])


def histories(*prefixes):
    names = [name for name in HISTORIES if name.startswith(prefixes)]
    return pytest.mark.parametrize("job", names, indirect=True)


def good(end):
    return [n for n in range(end) if n % 10 != 7]


def numbers(rows):
    return [int(row["n"]) for row in rows]


def in_lines(pattern, read=Path.read_bytes):
    paths = sorted(Path().glob(pattern))
    return numbers(json.loads(line) for path in paths for line in read(path).splitlines())


def in_table():
    return [n for (n,) in sql("SELECT n FROM output ORDER BY n")]


def rejected(letters="rejects.jsonl"):
    return numbers(letter.item for letter in read_dead_letters(letters))


@histories("files")
def test_drafts_parts_and_deliveries_are_completed(job):
    [(end,)] = sql("SELECT count(*) FROM input")
    assert list(Path().glob(".npipeline-*.draft"))
    assert sql("SELECT name FROM sqlite_master WHERE name = 'npipeline_deliveries'")

    assert job().resumed.nodes["read"].emitted > 0

    assert numbers(csv.DictReader(Path("out.csv").read_text().splitlines())) == good(end)
    assert in_lines("out.jsonl.gz", lambda path: gzip.decompress(path.read_bytes())) == good(end)
    assert numbers(json.loads(Path("out.json").read_text())) == good(end)
    assert numbers(pyarrow.parquet.read_table("out.parquet").to_pylist()) == good(end)
    assert in_lines("part-*") == in_table() == good(end)
    assert rejected() == [7, 17, 27, 37]


@histories("state")
def test_joins_and_windows_go_on_from_their_state(job):
    assert 0 < job().resumed.nodes["read"].emitted < 40

    for name in ("join", "time_join", "windows"):
        assert sorted(in_lines(f"{name}.jsonl")) == good(40)
    assert rejected(SqlDeadLetterSink("shop.db", "rejects")) == [7, 17, 27, 37]


@histories("http", "sql")
def test_a_cursor_goes_on_and_carries_over(job, request):
    assert list_runs("jobs.db") == []
    fill_input(40)
    report = job()

    assert (report.resumed is not None) == request.node.callspec.id.endswith("killed")
    assert 0 < report.nodes["check"].received < 40
    assert in_lines("out.jsonl") == in_table() == good(40)

    fill_input(50)  # row 40 has the same cursor value as row 39
    job()
    assert in_lines("out.jsonl") == in_table() == good(50)
    assert rejected() == [7, 17, 27, 37, 47]
    assert [run.status for run in list_runs("jobs.db")] == ["succeeded"] * 2
