"""Kills a checkpointed job at seeded moments, and compares its outputs with an undisturbed run's.

The job reads a CSV with bad and late rows, sums it in windows, writes Parquet and JSON Lines, and
appends to a PostgreSQL table, whose constraint rejects some rows. It also replaces the rows of a
second table, which must have all of its old rows or all of its new ones after each kill. Each sum
first passes a call with `once=`, and a kill may repeat only as many of those as its concurrency.
The job gets SIGKILL again and again until it finishes; then the next job begins. Jobs take turns
between the two kinds of store.

Usage: .ci/with-postgres python benchmarks/kills.py [KILLS [SEED [ROWS]]]   (200, 0 and 20000)
"""

import asyncio
import itertools
import logging
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
import uuid
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pyarrow.parquet as pq
import sqlalchemy as sa

from npipeline import (
    Checkpoint,
    JsonLinesDeadLetterSink,
    LateItemError,
    PipelineContext,
    PipelineRunner,
    ResiliencePolicyBuilder,
    read_dead_letters,
)
from npipeline.connectors import CsvSource, JsonLinesSink, ParquetSink, RowError, SqlSink
from npipeline.extend.checkpoints import list_jobs

# Each run is forked from a process that has these loaded, so that the kills hit the job itself.
# PyArrow imports pandas, if that is installed, as it writes its first row.
LIBRARIES = ["npipeline.connectors", "pyarrow.parquet", "pandas", "psycopg"]
LIBRARIES += ["sqlalchemy.dialects.postgresql", "npipeline._checkpoints.job"]
TABLE = "CREATE TABLE totals (shop text, start bigint, cents bigint CHECK (cents % 499 <> 0))"
BATCH = 250  # This is enough for COPY. The halves of a rejected batch go by INSERT.
CONCURRENCY = 16
OLD_ROWS = [("closed", 0, 0)]
REPLACED_TABLE = "CREATE TABLE latest (shop, start, cents) AS VALUES ('closed', 0, 0)"


@dataclass
class Sale:
    shop: str
    second: int
    cents: int


def generate(path, rows):
    rng = random.Random(0)
    with path.open("w", encoding="utf-8") as file:
        file.write("shop,second,cents\n")
        for number in range(rows):
            second = number // 10 - (100 if rng.random() < 0.002 else 0)
            cents = "free" if rng.random() < 0.002 else rng.randrange(10_000)
            file.write(f"shop {rng.randrange(20)},{second},{cents}\n")


def run_job(source, folder, url, store, began):
    def on(error):
        return ResiliencePolicyBuilder().on(error)

    async def paid_call(window):
        with (folder / "calls.log").open("a", encoding="utf-8") as log:
            log.write(f"{window.key} {window.start}\n")
        await asyncio.sleep(0.001)
        return {"shop": window.key, "start": int(window.start), "cents": window.value}

    def totals(builder, context):
        once = store and (lambda window: (window.key, window.start))
        rows = builder.add_transform(paid_call, "call", concurrency=CONCURRENCY, once=once)
        builder.connect(
            builder.add_source(
                CsvSource(source, Sale), "read", policy=on(RowError).dead_letter().build()
            ),
            builder.add_aggregate(
                "sum",
                key=lambda sale: sale.shop,
                initial=0,
                accumulate=lambda cents, sale: cents + sale.cents,
                window=10,
                timestamp=lambda sale: sale.second,
                policy=on(LateItemError).dead_letter().build(),
            ),
            rows,
        )
        builder.connect(rows, builder.add_sink(ParquetSink(folder / "totals.parquet"), "parquet"))
        builder.connect(rows, builder.add_sink(JsonLinesSink(folder / "totals.jsonl"), "json"))
        rejects = on(sa.exc.IntegrityError).split(then="dead_letter").build()
        insert = builder.add_sink(SqlSink(url, "totals"), "insert", policy=rejects, concurrency=2)
        batches = builder.add_batch(BATCH, "batch")
        builder.connect(rows, batches, insert)
        replace = builder.add_sink(SqlSink(url, "latest", replace=True), "replace", concurrency=2)
        builder.connect(batches, replace)

    logging.disable(logging.WARNING)
    # With a name, a job that is killed between its end and its exit is not done a second time.
    checkpoint = store and Checkpoint(store, every=0.05, job="totals")
    letters = JsonLinesDeadLetterSink(folder / "letters.jsonl")
    began.set()
    PipelineRunner().run(totals, PipelineContext(checkpoint=checkpoint, dead_letter_sink=letters))


@contextmanager
def new_place(server):
    """An empty folder, and the URL of a schema that has only the two tables."""
    schema = f"kills_{uuid.uuid4().hex}"
    url = sa.make_url(server).update_query_dict({"options": f"-csearch_path={schema}"})
    url = url.render_as_string(hide_password=False)
    execute(url, f"CREATE SCHEMA {schema}", TABLE, REPLACED_TABLE)
    try:
        with tempfile.TemporaryDirectory() as folder:
            yield Path(folder), url
    finally:
        execute(url, f"DROP SCHEMA {schema} CASCADE")


def execute(url, *statements):
    with sa.create_engine(url, poolclass=sa.NullPool).begin() as connection:
        result = [connection.execute(sa.text(statement)) for statement in statements][-1]
        return [tuple(row) for row in result] if result.returns_rows else None


def replaced_rows(url):
    return sorted(execute(url, "SELECT * FROM latest"))


def calls_in(folder):
    return Counter((folder / "calls.log").read_bytes().splitlines())


def outputs(folder, url):
    letters = read_dead_letters(folder / "letters.jsonl")
    return {
        "Parquet rows": pq.read_table(folder / "totals.parquet").to_pylist(),
        "JSON lines": (folder / "totals.jsonl").read_bytes().splitlines(),
        "inserted rows": sorted(execute(url, "SELECT * FROM totals")),
        "replaced rows": replaced_rows(url),
        "distinct calls": sorted(calls_in(folder)),
        "dead letters": sorted((each.decision_node_id, repr(each.item)) for each in letters),
        "files": sorted(path.name for path in folder.iterdir() if "store.db" not in path.name),
    }


def run_process(*arguments, kill_after=None):
    """Returns the seconds that the run took, or None if it was killed."""
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(LIBRARIES)
    began = processes.Event()
    process = processes.Process(target=run_job, args=(*arguments, began))
    process.start()
    while process.is_alive() and not began.wait(0.1):
        pass
    started = time.perf_counter()
    process.join(kill_after)
    process.kill()
    process.join()
    if process.exitcode not in (0, -signal.SIGKILL):
        sys.exit(f"A run failed, with the exit code {process.exitcode}.")
    return None if process.exitcode else time.perf_counter() - started


def main(kills=200, seed=0, rows=20_000):
    server = os.environ.get("NPIPELINE_TEST_POSTGRES_URL") or sys.exit(__doc__)
    rng, phases, jobs, repeats = random.Random(seed), Counter(), 0, 0
    with tempfile.TemporaryDirectory() as inputs:
        generate(source := Path(inputs, "sales.csv"), rows)
        with new_place(server) as place:
            seconds = run_process(source, *place, None)
            expected = outputs(*place)
        print(", ".join(f"{len(found):,} {name}" for name, found in expected.items()), flush=True)
        while phases.total() < kills:
            jobs += 1
            with new_place(server) as (folder, url):
                store = folder / "store.db" if jobs % 2 else url
                for earlier_runs in itertools.count():
                    moment = rng.uniform(0, seconds) if phases.total() < kills else None
                    if (took := run_process(source, folder, url, store, kill_after=moment)) is None:
                        phases[phase := phase_in(store)] += 1
                        new = expected["replaced rows"]
                        allowed = {"finished": [new], "publishing": [OLD_ROWS, new]}
                        if replaced_rows(url) not in allowed.get(phase, [OLD_ROWS]):
                            sys.exit(f"A kill of job {jobs} left the replaced table half done.")
                        continue
                    if not earlier_runs:  # the machine is quicker than it was
                        seconds = took
                    break
                found, calls = outputs(folder, url), calls_in(folder)
            if (repeated := calls.total() - len(calls)) > CONCURRENCY * earlier_runs:
                sys.exit(f"Job {jobs} repeated {repeated} calls after {earlier_runs} kills.")
            repeats += repeated
            if wrong := [name for name in expected if found[name] != expected[name]]:
                sys.exit(f"Job {jobs} differs in its {' and '.join(wrong)}.")
            if jobs % 10 == 0:
                print(f"  {phases.total()} kills so far", flush=True)
    print(f"{phases.total()} kills in {jobs} jobs. Every output equals the undisturbed run's.")
    print(f"A kill repeated {repeats / kills:.1f} calls on average, of at most {CONCURRENCY}.")
    print("A kill left the job: " + ", ".join(f"{name} {n}" for name, n in phases.most_common()))


def phase_in(store):
    exists = not isinstance(store, Path) or store.exists()
    return next((job.phase for job in (list_jobs(store) if exists else ())), "not begun")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
