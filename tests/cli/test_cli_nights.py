"""The history of runs, and the night after one that failed."""

import json
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from uuid import uuid4

# pytester forgets what a test imports, and a second import of psycopg makes second error classes.
import psycopg  # noqa: F401
import pytest
import sqlalchemy as sa

from npipeline import Checkpoint, CheckpointError, PipelineContext, PipelineRunner
from npipeline.extend.checkpoints import list_runs

JOBS = """
import os, signal
from pathlib import Path
from npipeline import *
from npipeline.connectors import JsonLinesSource, SqlSink, SqlSource

def check(row, context):
    trouble = Path("trouble").read_text() if Path("trouble").exists() else ""
    if row["n"] == 2:
        if trouble == "fail":
            raise OSError("no answer from https://me:hunter2@127.0.0.1/x")
        if trouble == "kill":
            os._exit(9)
        if trouble == "stop":
            context.request_stop()
        if trouble == "cancel":
            context.cancellation_token.cancel()
    return row

def job(*sinks, source=None):
    def load(builder, context):
        name = context.checkpoint.job
        rows = source or [{"job": name, "n": n} for n in range(1, 5)]
        checked = builder.add_transform(check, idempotent=True)
        builder.connect(builder.add_source(rows, "read"), checked)
        for number, sink in enumerate(sinks):
            builder.connect(checked, builder.add_sink(sink(name), f"save{number}", idempotent=True))
    return load

def printing(name):
    return lambda row: print(row["job"], row["n"])

def table(name):
    return SqlSink("sqlite:///shop.db", name, create=True, replace=True)

Load, Replace = job(printing), job(lambda name: table("sales"))
Mixed, OwnTables = job(lambda name: table("sales"), printing), job(table)
File = job(printing, source=JsonLinesSource("in.jsonl"))
All, Some = (
    job(printing, source=SqlSource("sqlite:///shop.db", query, cursor="n", key="n"))
    for query in ("SELECT * FROM rows", "SELECT * FROM rows WHERE n > 1")
)

class LateSignal:
    @hookimpl
    def npipeline_run_finished(self):
        signal.raise_signal(signal.SIGTERM)
"""


@pytest.fixture(autouse=True)
def _jobs(pytester):
    pytester.makepyfile(jobs=JOBS)


@pytest.fixture(params=["sqlite", "postgres"])
def store(request):
    return "jobs.db" if request.param == "sqlite" else request.getfixturevalue("postgres_url")


@pytest.fixture
def night(npipeline):
    def run(job, options="", *, trouble="", target="Load", store="jobs.db"):
        Path("trouble").write_text(trouble)
        named = f"--job {job}" if job else ""
        return npipeline(f"run jobs.py:{target} --checkpoint '{store}' {named} {options}")

    return run


def outcomes(store="jobs.db"):
    return [(run.job, run.status) for run in list_runs(store)]


def query(statement, database="shop.db"):
    with closing(sqlite3.connect(database)) as connection, connection:
        return connection.execute(statement).fetchall()


def test_the_history_has_each_outcome_and_outlives_a_reset(npipeline, night, store):
    for trouble in ("cancel", "fail", "stop", ""):
        night("mon", "--every 600", trouble=trouble, store=store)
    night("mon", "--name other", store=store)
    npipeline(f"checkpoint reset '{store}' load")
    night("tue", store=store)

    runs = json.loads(npipeline(f"runs '{store}' --json").stdout)["runs"]
    lines = npipeline(f"runs '{store}'").stdout.splitlines()[2:]

    expected = [["load", "mon", status] for status in ("cancelled", "failed", "stopped")]
    expected += [["load", "mon", "succeeded"], ["other", "mon", "succeeded"]]
    expected += [["load", "tue", "succeeded"]]
    assert [[run["name"], run["job"], run["status"]] for run in runs] == expected
    assert [line.split()[:2] + line.split()[4:5] for line in lines] == expected
    assert all(run["started_at"] <= run["ended_at"] for run in runs)
    assert "OSError: no answer" in lines[1]


def test_a_run_has_the_error_and_nodes_of_its_report_without_secrets(npipeline, night, store):
    report = json.loads(night("mon", "--json", trouble="fail", store=store).stdout)
    [run] = json.loads(npipeline(f"runs '{store}' --json").stdout)["runs"]
    [job] = json.loads(npipeline(f"checkpoint show '{store}' --json").stdout)["jobs"]
    shown = npipeline(f"checkpoint show '{store}'").stdout

    assert [run[key] for key in ("status", "error", "nodes")] == [
        report[key] for key in ("status", "error", "nodes")
    ]
    assert job["last_error"] == run["error"]
    assert "the last run ended with: Node 'check' failed: OSError: no answer" in shown
    assert "hunter2" not in repr(list_runs(store)) + shown
    night("mon", store=store)
    assert "last run" not in npipeline(f"checkpoint show '{store}'").stdout


def test_a_killed_run_is_running_until_the_next_run_of_its_name(npipeline, night, store):
    Path("trouble").write_text("kill")
    command = [sys.executable, "-m", "npipeline", "run", "jobs.py:Load", "--checkpoint", store]
    assert subprocess.run([*command, "--job", "mon"], capture_output=True).returncode == 9
    night("x", "--name other", store=store)
    assert outcomes(store)[0] == ("mon", "running")

    night(None, store=store)

    assert outcomes(store) == [("mon", "killed"), ("x", "succeeded"), ("mon", "succeeded")]
    assert list_runs(store)[0].ended_at is None
    assert "killed" in npipeline(f"runs '{store}'").stdout


def test_a_refused_run_and_a_job_that_had_finished_are_no_runs(night):
    Path("in.jsonl").write_text('{"job": "a", "n": 2}\n' * 5000)
    night("mon", trouble="stop", target="File")
    assert night("mon", "-p new=1", target="File").exit_code == 2
    Path("in.jsonl").write_text('{"job": "b", "n": 1}\n' * 5000)
    assert night("mon", target="File").exit_code == 2
    for _ in range(2):
        night("tue", "--name other")
    assert outcomes() == [("mon", "stopped"), ("tue", "succeeded")]


def test_each_name_keeps_its_last_hundred_runs(night):
    night("other", "--name other")
    night("first")
    copies = "WITH RECURSIVE n(i) AS (SELECT 2 UNION SELECT i + 1 FROM n WHERE i < 100)"
    columns = "name, i, 'copy', started_at, ended_at, status, error, nodes"
    query(
        f"{copies} INSERT INTO npipeline_runs SELECT {columns} FROM n, npipeline_runs WHERE job = 'first'",
        "jobs.db",
    )
    night("last")
    assert [job for job, _ in outcomes()] == ["other", *["copy"] * 99, "last"]


def test_a_store_with_no_history_has_no_runs(npipeline, store):
    with Checkpoint(store).store.lock("load"):  # as release 0.2.0 leaves it
        pass
    assert npipeline(f"runs '{store}'").stdout == "No runs.\n"
    assert npipeline("runs missing.db").exit_code == 2


@pytest.mark.parametrize(
    "damage",
    ["ALTER TABLE npipeline_runs DROP COLUMN nodes", "UPDATE npipeline_runs SET error = '{'"],
)
def test_a_damaged_history_blocks_no_job(npipeline, night, damage):
    night("mon")
    query(damage, "jobs.db")
    result = night("tue")
    assert (result.exit_code, "cannot be recorded" in result.stderr) == (0, "ALTER" in damage)
    assert "finished job 'tue'" in npipeline("checkpoint show jobs.db").stdout
    assert npipeline("runs jobs.db").exit_code == 2


def test_a_user_who_may_not_create_tables_gets_a_warning(npipeline, night, postgres_url):
    with Checkpoint(postgres_url).store.lock("load"):
        pass
    url, role = sa.make_url(postgres_url), f"role_{uuid4().hex}"
    limited = url.update_query_dict({"options": f"{url.query['options']} -crole={role}"})
    limited = limited.render_as_string(hide_password=False)
    engine = sa.create_engine(url, poolclass=sa.NullPool, isolation_level="AUTOCOMMIT")
    with engine.connect() as admin:
        admin.exec_driver_sql(f"CREATE ROLE {role}")
        try:
            admin.exec_driver_sql(
                f"GRANT USAGE ON SCHEMA {url.query['application_name']} TO {role}"
            )
            admin.exec_driver_sql(f"GRANT ALL ON npipeline_checkpoints TO {role}")
            first = night("mon", store=limited)
            shown = npipeline(f"checkpoint show '{limited}'")
            night("tue", store=postgres_url)
            admin.exec_driver_sql(f"GRANT ALL ON npipeline_runs TO {role}")
            later = night("wed", store=limited)
        finally:
            admin.exec_driver_sql(f"DROP OWNED BY {role}; DROP ROLE {role}")

    assert (first.exit_code, first.stderr.count("cannot be recorded")) == (0, 1)
    assert "npipeline_checkpoints" not in first.stderr
    assert "again" not in first.stderr
    assert ("finished job 'mon'" in shown.stdout, shown.stderr, later.stderr) == (True, "", "")
    assert outcomes(postgres_url) == [("tue", "succeeded"), ("wed", "succeeded")]


@pytest.mark.parametrize("old", ["mon", None])
def test_the_failed_night_is_finished_first_under_its_own_name(night, old):
    night(old, trouble="fail")
    result = night("tue", "--json")

    report = json.loads(result.stdout)
    printed = [line for line in result.stderr.splitlines() if line[-1].isdigit()]
    assert printed == [f"{job} {n}" for job in (old, "tue") for n in (1, 2, 3, 4)]
    assert (result.exit_code, report["status"], report["resumed"]) == (0, "succeeded", None)
    assert outcomes() == [(old, "failed"), (old, "succeeded"), ("tue", "succeeded")]


@pytest.mark.parametrize(
    ("trouble", "status", "code"), [("fail", "failed", 1), ("stop", "stopped", 0)]
)
def test_the_new_job_does_not_begin_until_the_old_has_finished(night, trouble, status, code):
    night("mon", trouble="fail")
    result = night("tue", "--json", trouble=trouble)
    assert (result.exit_code, json.loads(result.stdout)["status"]) == (code, status)
    assert "The job 'tue' has not begun, since the job 'mon' had to finish first." in result.stderr
    assert outcomes() == [("mon", "failed"), ("mon", status)]


def test_a_signal_at_the_end_of_the_old_job_is_no_success(night):
    night("mon", trouble="fail")
    assert night("tue", "--plugin jobs.py:LateSignal").exit_code == 143
    assert outcomes() == [("mon", "failed"), ("mon", "succeeded")]


def test_a_refused_resume_names_the_old_job_and_its_parameters(night):
    night("mon", "-p day=first -p same=1", trouble="fail")
    result = night("tue", "-p day=second -p same=1")

    assert (result.exit_code, result.stdout) == (2, "")
    for part in ("unfinished job 'mon'", "parameter 'day' has another value", "with --job mon"):
        assert part in result.stderr
    assert "'same'" not in result.stderr


@pytest.mark.parametrize("target", ["Load", "Replace"])
def test_the_runner_still_refuses(night, target):
    night("mon", trouble="fail", target=target)
    context = PipelineContext(checkpoint=Checkpoint("jobs.db", job="tue"))
    with pytest.raises(CheckpointError, match="run it as the job 'mon'"):
        PipelineRunner().run(getattr(sys.modules["jobs"], target), context)


def test_a_job_that_only_replaces_tables_is_dropped(night):
    night("sun", target="Replace")
    night("mon", "-p day=1", trouble="stop", target="Replace")
    assert len(query("SELECT name FROM sqlite_master WHERE name LIKE 'npipeline_staging%'")) == 1

    result = night("tue", "-p day=2", target="Replace")

    assert (result.exit_code, "job 'mon' of 'load' in jobs.db is dropped" in result.stderr) == (
        0,
        1,
    )
    assert outcomes() == [("sun", "succeeded"), ("mon", "stopped"), ("tue", "succeeded")]
    assert query("SELECT job, count(*) FROM sales GROUP BY job") == [("tue", 4)]
    assert query("SELECT name FROM sqlite_master WHERE name LIKE 'npipeline_staging%'") == []
    assert "already finished" in night("sun", target="Replace").stderr


@pytest.mark.parametrize("target", ["Mixed", "OwnTables"])
def test_it_is_resumed_if_the_new_job_would_not_do_all_its_work(night, target):
    night("mon", trouble="fail", target=target)
    night("tue", target=target)
    assert outcomes() == [("mon", "failed"), ("mon", "succeeded"), ("tue", "succeeded")]


@pytest.mark.parametrize("trouble", ["", "fail"], ids=["finished", "unfinished"])
def test_a_changed_query_suggests_a_backfill_before_a_reset(night, trouble):
    query("CREATE TABLE rows AS SELECT 'a' AS job, 2 AS n")
    night(None, trouble=trouble, target="All")

    said = night(None, target="Some").stderr

    assert said.index("For a backfill, give this run another --name") < said.index("reset")
    assert night(None, "--name backfill", target="Some").stdout == "a 2\n"
