"""Trouble at every step of a job that has all the shipped sinks: the outputs are as without it."""

import itertools
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import sqlalchemy as sa

from npipeline import (
    Checkpoint,
    JsonLinesDeadLetterSink,
    PipelineContext,
    PipelineExecutionError,
    PipelineRunner,
    ResiliencePolicyBuilder,
    SqlDeadLetterSink,
    hookimpl,
    read_dead_letters,
)
from npipeline.connectors import CsvSink, CsvSource, JsonLinesSink, ParquetSink, RowError, SqlSink
from npipeline.extend.checkpoints import MemoryStore

pytestmark = pytest.mark.slow

# The source rejects "x", and the table rejects 4. Equal rows and equal letters must all stay.
INPUT = "n\n1\n1\nx\n4\nx\n2\n4\n"
NUMBERS = [1, 1, 4, 2, 4]


@dataclass
class Row:
    n: int


class Crash(BaseException):
    pass


def crash():
    raise Crash


class Job:
    def __init__(self, folder, url=None, store=None):
        """With a `url`, the dead letters are in that database too."""
        folder.mkdir()
        (folder / "in.csv").write_text(INPUT)
        self.folder, self.store = folder, store or MemoryStore()
        self.url = url or f"sqlite:///{folder / 'rows.db'}"
        self.letters = SqlDeadLetterSink(url, "letters") if url else None
        self.letters = self.letters or JsonLinesDeadLetterSink(folder / "letters.jsonl")
        self.execute(
            *(f"DROP TABLE IF EXISTS {name}" for name in ("numbers", "letters")),
            "CREATE TABLE numbers (n integer CHECK (n <> 4))",
        )

    def execute(self, *statements):
        with sa.create_engine(self.url, poolclass=sa.NullPool).begin() as connection:
            result = [connection.exec_driver_sql(statement) for statement in statements][-1]
            return result.scalars().all() if result.returns_rows else None

    def define(self, b, context):
        folder, on = self.folder, ResiliencePolicyBuilder().on
        read = b.add_source(
            CsvSource(folder / "in.csv", Row), "read", policy=on(RowError).dead_letter().build()
        )
        b.connect(read, b.add_sink(CsvSink(folder / "out.csv"), "csv"))
        b.connect(read, b.add_sink(JsonLinesSink(folder / "part-{part}.jsonl"), "parts"))
        b.connect(read, b.add_sink(ParquetSink(folder / "out.parquet"), "parquet"))
        split = ResiliencePolicyBuilder().on(sa.exc.IntegrityError).split("dead_letter").build()
        insert = b.add_sink(SqlSink(self.url, "numbers"), "insert", policy=split)
        b.connect(read, b.add_batch(3, "batch"), insert)

    def run(self, at=None, trouble=crash):
        """Calls `trouble` just before the step number `at`. Lists the steps in `steps`."""
        self.at, self.trouble, self.steps = at, trouble, []
        checkpoint = Checkpoint(self.store, self.folder.name, 3600, every_items=4, job="tonight")
        context = PipelineContext(checkpoint=checkpoint, dead_letter_sink=self.letters)
        PipelineRunner(plugins=[self]).run(self.define, context)

    @hookimpl
    def npipeline_checkpoint_step(self, step, node_id):
        self.steps.append((step, node_id))
        if len(self.steps) - 1 == self.at:
            self.trouble()

    def finish_and_check(self):
        self.run()
        folder = self.folder
        parts = sorted(folder.glob("part-*.jsonl"))
        assert (folder / "out.csv").read_text().split() == ["n", *map(str, NUMBERS)]
        assert [
            int(row[5:-1]) for part in parts for row in part.read_text().splitlines()
        ] == NUMBERS
        assert pq.read_table(folder / "out.parquet")["n"].to_pylist() == NUMBERS
        assert self.execute("SELECT n FROM numbers ORDER BY n") == [1, 1, 2]
        deciders = sorted(letter.decision_node_id for letter in read_dead_letters(self.letters))
        assert deciders == ["insert", "insert", "read", "read"]
        known = {"in.csv", "out.csv", "out.parquet", "letters.jsonl", "rows.db"}
        assert {path.name for path in set(folder.iterdir()) - set(parts)} <= known


@pytest.fixture
def new_job(tmp_path):
    numbers = itertools.count()
    return lambda **options: Job(tmp_path / f"job{next(numbers)}", **options)


@pytest.fixture
def steps(new_job):
    """Those of a run that nothing disturbs."""
    job = new_job()
    job.finish_and_check()
    assert {step for step, _ in job.steps} == {"snapshot", "save", "commit", "finish", "done"}
    return job.steps


def test_a_crash_at_each_step_of_the_checkpoints_and_the_publishing(new_job, steps):
    for at in range(len(steps)):
        job = new_job()
        with pytest.raises(Crash):
            job.run(at)
        job.finish_and_check()


@pytest.mark.parametrize("phase", ["running", "publishing"])
def test_a_crash_at_each_step_of_a_resume(new_job, steps, phase):
    commits = [at for at, step in enumerate(steps) if step == ("commit", "parts")]
    for at in itertools.count():
        job = new_job()
        with pytest.raises(Crash):
            job.run(commits[0 if phase == "running" else -1])
        with pytest.raises(Crash):
            job.run(at)
        has_resumed = job.steps[-1][0] in ("done", "finish")
        job.finish_and_check()
        if has_resumed:
            break


@contextmanager
def disk_that_fills(size):
    """Gives a function, after which no file can be written past `size` bytes."""
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        yield lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def turning_points(steps):
    """The first step of each kind in a row, and the commit of the dead letters."""
    return [
        at
        for at, (step, node_id) in enumerate(steps[: steps.index(("finish", "")) + 1])
        if at == 0 or step != steps[at - 1][0] or (step, node_id) == ("commit", "<dead letters>")
    ]


@pytest.mark.parametrize("size", [5, 1500], ids=["nothing fits", "a write is torn"])
def test_a_disk_that_fills_fails_the_run_and_spoils_nothing(new_job, steps, tmp_path, size):
    for at in turning_points(steps):
        job = new_job(store=tmp_path / "store.db")
        with pytest.raises(PipelineExecutionError), disk_that_fills(size) as fill:
            job.run(at, fill)
        job.finish_and_check()


def test_a_lost_connection_to_the_store_the_table_and_the_letters(new_job, steps, postgres_url):
    def disconnect():
        job.execute(
            "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE application_name = "
            "current_setting('application_name') AND pid <> pg_backend_pid()"
        )

    for at in turning_points(steps):
        job = new_job(url=postgres_url, store=postgres_url)
        with pytest.raises(PipelineExecutionError):
            job.run(at, disconnect)
        job.finish_and_check()


@pytest.mark.usefixtures("postgres_url")
def test_real_kills():
    script = Path(__file__).parents[2] / "benchmarks" / "kills.py"
    command = [sys.executable, script, "4", "0", "5000"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert result.returncode == 0, result.stderr
    assert "4 kills" in result.stdout
