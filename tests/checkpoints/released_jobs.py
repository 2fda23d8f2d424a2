"""Jobs that a release ran and that were killed, for `test_released_stores.py` to resume.

To keep the stores of a release, copy this file to an empty folder whose path may be published, and
run `python released_jobs.py release-VERSION.zip` there with that release installed. Each job works
in the current folder. Change a job only in ways that a user could between two runs.
"""

import datetime as dt
import json
import multiprocessing
import os
import signal
import sqlite3
import sys
import zipfile
from contextlib import chdir, closing
from decimal import Decimal
from pathlib import Path

import httpx

from npipeline import (
    Checkpoint,
    JsonLinesDeadLetterSink,
    PipelineContext,
    PipelineRunner,
    ResiliencePolicyBuilder,
    SqlDeadLetterSink,
    Window,
    hookimpl,
)
from npipeline.connectors import (
    CsvSink,
    CsvSource,
    HttpSource,
    JsonLinesSink,
    JsonSink,
    Pages,
    ParquetSink,
    SqlSink,
    SqlSource,
)

PARAMETERS = {"day": dt.date(2026, 3, 14), "limits": {"most": Decimal("9.5")}, "in": Path("in.csv")}
REJECT = ResiliencePolicyBuilder().on(ValueError).dead_letter().build()
PAGINATION = {
    "numbered": lambda: Pages.numbered("page", start=1),
    "link": Pages.link,
    "token": lambda: Pages.cursor("next", "page"),
}


def sql(statement):
    with closing(sqlite3.connect("shop.db")) as database, database:
        return database.execute(statement).fetchall()


def fill_input(end):
    """Give the input the rows below `end`. Each three of them share a cursor value."""
    sql("CREATE TABLE IF NOT EXISTS input (n INTEGER PRIMARY KEY, at INTEGER NOT NULL)")
    sql("CREATE TABLE IF NOT EXISTS output (n INTEGER)")
    rows = ", ".join(f"({n}, {n // 3})" for n in range(end))
    sql(f"INSERT OR IGNORE INTO input VALUES {rows}")
    Path("in.csv").write_text("n\n" + "".join(f"{n}\n" for n in range(end)))


def api(request):
    page, since = (int(request.url.params.get(*each)) for each in (("page", 1), ("since", 0)))
    rows = [{"n": n, "at": at} for n, at in sql(f"SELECT * FROM input WHERE at >= {since}")]
    following = page + 1 if rows[page * 4 :] else None
    link = f'<{request.url.copy_set_param("page", following)}>; rel="next"'
    body = {"data": rows[(page - 1) * 4 : page * 4], "next": following}
    return httpx.Response(200, json=body, headers={"Link": link} if following else {})


def files(builder, check):
    builder.set_dead_letter_sink(JsonLinesDeadLetterSink("rejects.jsonl"))
    checked = builder.add_transform(check, "check", policy=REJECT)
    builder.connect(builder.add_source(CsvSource("in.csv"), "read"), checked)
    sinks = {
        "csv": CsvSink("out.csv"),
        "gzip": JsonLinesSink("out.jsonl.gz"),
        "json": JsonSink("out.json"),
        "parquet": ParquetSink("out.parquet"),
        "parts": JsonLinesSink("part-{part}.jsonl"),
    }
    for name, sink in sinks.items():
        builder.connect(checked, builder.add_sink(sink, name))
    table = builder.add_sink(SqlSink("shop.db", "output"), "table")
    builder.connect(checked, builder.add_batch(4, name="batch"), table)


def state(builder, check):
    builder.set_dead_letter_sink(SqlDeadLetterSink("shop.db", "rejects"))
    checked = builder.add_transform(check, "check", policy=REJECT)
    builder.connect(builder.add_source([{"n": n} for n in range(40)], "read"), checked)
    number = lambda row: row["n"]  # noqa: E731
    keys = {"left_key": number, "right_key": int}
    times = {"within": 5, "left_timestamp": number, "right_timestamp": float}
    joins = {
        "join": builder.add_join(
            checked, builder.add_source(range(39, -1, -1), "falling"), "join", **keys
        ),
        "time_join": builder.add_join(
            checked, builder.add_source(range(40), "rising"), "time_join", **keys, **times
        ),
    }
    for name, join in joins.items():
        row = builder.add_transform(lambda pair: {"n": pair[1]}, f"{name}_row")
        builder.connect(join, row, builder.add_sink(JsonLinesSink(f"{name}.jsonl"), f"{name}_out"))
    windows = builder.add_aggregate(
        "windows",
        initial=(),
        accumulate=lambda numbers, row: (*numbers, row["n"]),
        window=Window.tumbling(25),
        timestamp=number,
    )
    rows = builder.add_flat_map(lambda window: [{"n": n} for n in window.value], "window_rows")
    builder.connect(checked, windows, rows, builder.add_sink(JsonLinesSink("windows.jsonl"), "out"))


def incremental(make_source):
    def define(builder, check):
        builder.set_dead_letter_sink(JsonLinesDeadLetterSink("rejects.jsonl"))
        checked = builder.add_transform(check, "check", policy=REJECT)
        builder.connect(builder.add_source(make_source(), "read"), checked)
        builder.connect(checked, builder.add_sink(JsonLinesSink("out.jsonl"), "file"))
        builder.connect(checked, builder.add_sink(SqlSink("shop.db", "output"), "table"))

    return define


def http(way):
    return incremental(
        lambda: HttpSource(
            "https://api.example/rows",
            records="data",
            paginate=PAGINATION[way](),
            cursor=("at", "since"),
            client=httpx.AsyncClient(transport=httpx.MockTransport(api)),
        )
    )


INCREMENTAL_JOBS = {
    **{f"http_{way}": http(way) for way in PAGINATION},
    "sql_table": incremental(lambda: SqlSource("shop.db", table="input", cursor="at")),
    "sql_query": incremental(
        lambda: SqlSource(
            "shop.db",
            "SELECT * FROM input WHERE n < :end",
            parameters={"end": 1000},
            cursor="at",
            key="n",
        )
    ),
}
JOBS = {"files": files, "state": state, **INCREMENTAL_JOBS}

# By folder, the runs that the release made: the size of the input, and where the run was killed.
# That is at a row, or just before the nth time that a node (or "", the store) takes a step.
HISTORIES = {
    "files-between_checkpoints": [(40, 13), (40, 26)],
    "files-saved_and_not_committed": [(40, ("commit", "csv", 2))],
    "files-half_published": [(39, ("commit", "json", "last"))],
    "state-between_checkpoints": [(40, 19)],
    **{f"{job}-killed": [(40, 22)] for job in INCREMENTAL_JOBS},
    **{f"{job}-finished": [(20, None)] for job in INCREMENTAL_JOBS},
    **{f"{job}-finished_and_next_killed": [(20, None), (40, 35)] for job in INCREMENTAL_JOBS},
}


class Run:
    def __init__(self, job, kill_at=None):
        self.job, self.kill_at, self.steps = job, kill_at, []

    def __call__(self):
        context = PipelineContext(
            PARAMETERS, checkpoint=Checkpoint("jobs.db", "job", every_items=5)
        )
        return PipelineRunner(plugins=[self]).run(self.define, context)

    def define(self, builder, context):
        JOBS[self.job](builder, self.check)

    def check(self, row):
        n = int(row["n"])
        self.kill_if(n == self.kill_at)
        if n % 10 == 7:
            raise ValueError("refunded")
        return {"n": n}

    def kill_if(self, is_due):
        if is_due:
            os.kill(os.getpid(), signal.SIGKILL)

    @hookimpl
    def npipeline_checkpoint_step(self, step, node_id):
        self.steps.append((step, node_id))
        self.kill_if(self.kill_at == (step, node_id, self.steps.count((step, node_id))))
        if self.kill_at == (step, node_id, "last"):
            self.kill_if(Path("out.csv").exists())


def targets_of(job):
    """What each connector points to, as this release spells it, with the folder left open."""
    graph = PipelineRunner().build(Run(job).define)
    return {
        node.id: node.code.participant.checkpoint_target().replace(os.getcwd(), "<folder>")
        for node in graph.walk()
        if node.code and node.code.participant
    }


def write_archive(path):
    with zipfile.ZipFile(path, "x", zipfile.ZIP_DEFLATED) as archive:
        for name, runs in HISTORIES.items():
            job = name.partition("-")[0]
            os.mkdir(name)
            with chdir(name):
                for end, kill_at in runs:
                    fill_input(end)
                    process = multiprocessing.Process(target=Run(job, kill_at))
                    process.start()
                    process.join()
                    assert process.exitcode == (0 if kill_at is None else -signal.SIGKILL), name
                Path("targets.json").write_text(json.dumps(targets_of(job)))
            for file in sorted(Path(name).iterdir()):
                archive.write(file)


if __name__ == "__main__":
    write_archive(sys.argv[1])
