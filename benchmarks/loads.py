"""Runs four real loads beside a hand-written loop, dlt and petl, and checks that the outputs are equal.

A figure is the client's CPU time. Each contender has a process of its own, in which it first runs the
job on a few rows, so that no import is timed. The API is served by this process, on 127.0.0.1.

Usage: .ci/with-postgres python benchmarks/loads.py [ROWS] [--jobs ...] [--peers ...] [--rounds N]
"""

import argparse
import csv
import gzip
import json
import multiprocessing
import os
import random
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, fields
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qs, urlsplit
from uuid import uuid4

import httpx
import psycopg
import pyarrow as pa
import pyarrow.parquet as pq
import sqlalchemy as sa
from timing import print_machine

from npipeline import PipelineContext, PipelineRunner, connectors

BATCH = 1000
WARM_UP_ROWS = 200
WORDS = ["leave", "at", "the", "door", "fragile", "gift", "wrap", "call", "before", "café"]


@dataclass
class Order:
    id: int
    customer_id: int
    quantity: int
    email: str
    status: str
    note: str
    amount: Decimal
    tax: Decimal
    placed: datetime
    updated: datetime


TYPES = {field.name: field.type for field in fields(Order)}
NAMES = ", ".join(TYPES)
PARSERS = {int: int, str: str, Decimal: Decimal, datetime: datetime.fromisoformat}
SQL_TYPES = {int: "bigint", str: "text", Decimal: "numeric(12, 2)", datetime: "timestamptz"}
COLUMNS = ", ".join(f"{name} {SQL_TYPES[cls]}" for name, cls in TYPES.items())
ARROW_TYPES = {
    int: pa.int64(),
    str: pa.string(),
    Decimal: pa.decimal128(12, 2),
    datetime: pa.timestamp("us", "UTC"),
}
UPSERT = "INSERT INTO orders SELECT * FROM incoming ON CONFLICT (id) DO UPDATE SET " + ", ".join(
    f"{name} = excluded.{name}" for name in list(TYPES)[1:]
)


class Setting(NamedTuple):
    """Where one run finds its input, and puts its output."""

    server: str
    schema: str
    api: str
    inputs: Path
    rows: int
    output: Path | None = None

    def url(self, driver):
        url = sa.make_url(self.server).set(drivername=driver)
        url = url.update_query_dict({"options": f"-csearch_path={self.schema}"})
        return url.render_as_string(hide_password=False)

    def connect(self):
        return psycopg.connect(self.url("postgresql"))

    def file(self, suffix):
        return self.inputs / f"{self.rows}.{suffix}"

    @property
    def table(self):
        return f"source_{self.rows}"


def generate(count):
    rng, start = random.Random(0), datetime(2026, 1, 1, tzinfo=UTC)
    for number in range(count):
        placed, cents = start + timedelta(seconds=rng.randrange(10**7)), rng.randrange(10**6)
        yield (
            *(number, rng.randrange(10**6), rng.randrange(1, 10)),
            *(f"user{rng.randrange(10**6)}@example.com", rng.choice(["new", "paid", "sent"])),
            " ".join(rng.choices(WORDS, k=6)),
            *(Decimal(cents).scaleb(-2), Decimal(cents // 5).scaleb(-2)),
            *(placed, placed + timedelta(microseconds=rng.randrange(10**11))),
        )


def as_record(row):
    """Return the row as an API gives it: decimals and times are text."""
    texts = (value.isoformat() if type(value) is datetime else value for value in row)
    return {
        name: str(value) if type(value) is Decimal else value
        for name, value in zip(TYPES, texts, strict=True)
    }


def typed(record):
    return {name: PARSERS[cls](record[name]) for name, cls in TYPES.items()}


def transform(record):
    return record | {"status": record["status"].upper()}


def pages(setting):
    with httpx.Client(trust_env=False) as client:
        for number in range(1, sys.maxsize):
            reply = client.get(setting.api, params={"rows": setting.rows, "page": number})
            if not (records := reply.raise_for_status().json()["data"]):
                return
            yield records


def parsed(values):
    number, customer, quantity, email, status, note, amount, tax, placed, updated = values
    return (
        *(int(number), int(customer), int(quantity), email, status, note),
        *(Decimal(amount), Decimal(tax)),
        *(datetime.fromisoformat(placed), datetime.fromisoformat(updated)),
    )


def copy_into(connection, table, rows):
    with connection.cursor().copy(f"COPY {table} FROM STDIN") as copy:
        for row in rows:
            copy.write_row(row)


def with_a_loop(job, setting):
    if job == "jsonl":
        with (
            setting.file("jsonl").open(encoding="utf-8") as lines,
            (setting.output / "out.jsonl").open("w", encoding="utf-8") as file,
        ):
            for line in lines:
                file.write(json.dumps(transform(json.loads(line))) + "\n")
        return
    with setting.connect() as connection:
        if job == "api":
            connection.execute("CREATE TEMP TABLE incoming (LIKE orders) ON COMMIT DELETE ROWS")
            for page in pages(setting):
                copy_into(connection, "incoming", (parsed(record.values()) for record in page))
                connection.execute(UPSERT)
                connection.commit()
        elif job == "csv":
            with setting.file("csv").open(newline="", encoding="utf-8") as file:
                next(rows := csv.reader(file))
                copy_into(connection, "orders", map(parsed, rows))
        else:
            schema = pa.schema({name: ARROW_TYPES[cls] for name, cls in TYPES.items()})
            with (
                connection.cursor("rows") as cursor,
                pq.ParquetWriter(setting.output / "out.parquet", schema) as writer,
            ):
                cursor.execute(f"SELECT * FROM {setting.table} ORDER BY id")
                while rows := cursor.fetchmany(20_000):
                    writer.write_table(pa.table(list(zip(*rows, strict=True)), schema=schema))


def with_npipeline(job, setting):
    url = setting.url("postgresql+psycopg")

    def define(builder, context):
        if job == "api":
            client = httpx.AsyncClient(trust_env=False)
            builder.add_resource(client, "api")
            source = connectors.HttpSource(
                *(setting.api, Order),
                records="data",
                params={"rows": setting.rows},
                paginate=connectors.Pages.numbered("page", start=1),
                client=client,
            )
            steps, sink = (
                [builder.add_batch(BATCH)],
                connectors.SqlSink(url, "orders", upsert_on="id"),
            )
        elif job == "csv":
            source = connectors.CsvSource(setting.file("csv"), Order)
            steps, sink = [builder.add_batch(BATCH)], connectors.SqlSink(url, "orders")
        elif job == "parquet":
            source = connectors.SqlSource(url, table=setting.table)
            steps, sink = [], connectors.ParquetSink(setting.output / "out.parquet")
        else:
            source = connectors.JsonLinesSource(setting.file("jsonl"))
            steps = [builder.add_transform(transform)]
            sink = connectors.JsonLinesSink(setting.output / "out.jsonl")
        builder.connect(builder.add_source(source, "read"), *steps, builder.add_sink(sink, "save"))

    store = setting.output / "checkpoint.db" if job in ("api", "csv") else None
    PipelineRunner().run(define, PipelineContext(checkpoint=store))


def with_dlt(job, setting, is_tuned=False):
    """Tuned, dlt gets lists of rows, keeps large buffers, compresses nothing, and loads with COPY."""
    os.environ["RUNTIME__DLTHUB_TELEMETRY"] = "false"
    os.environ["RUNTIME__LOG_LEVEL"] = "ERROR"
    os.environ["DLT_DATA_DIR"] = os.environ["DLT_PROJECT_DIR"] = str(setting.inputs / "dlt")
    if is_tuned:
        os.environ["DATA_WRITER__BUFFER_MAX_ITEMS"] = "20000"
        os.environ["DATA_WRITER__DISABLE_COMPRESSION"] = "true"
    import dlt
    from dlt.sources.sql_database import sql_table

    def read():
        if job == "api":
            yield from (typed(record) for page in pages(setting) for record in page)
            return
        with setting.file(job).open(newline="", encoding="utf-8") as file:
            if job == "csv":
                yield from map(typed, csv.DictReader(file))
            else:
                yield from map(transform, map(json.loads, file))

    def in_lists(rows):
        while batch := [row for _, row in zip(range(BATCH), rows, strict=False)]:
            yield batch

    if job == "parquet":
        data = sql_table(setting.url("postgresql+psycopg"), setting.table)
    else:
        data = dlt.resource(in_lists(read()) if is_tuned else read(), name="loaded")
    if job == "api":
        data.apply_hints(primary_key="id", write_disposition="merge")
    if job in ("api", "csv"):
        destination = dlt.destinations.postgres(setting.url("postgresql"))
        file_format = "csv" if is_tuned else None
    else:
        destination, file_format = dlt.destinations.filesystem(str(setting.output)), job
    with tempfile.TemporaryDirectory() as folder:
        pipeline = dlt.pipeline(
            "loads", folder, destination=destination, dataset_name=setting.schema
        )
        pipeline.run(data, table_name="loaded", loader_file_format=file_format)


def with_tuned_dlt(job, setting):
    with_dlt(job, setting, is_tuned=True)


def with_petl(job, setting):
    import petl

    if job == "jsonl":
        table = petl.fromjson(str(setting.file("jsonl")), header=list(TYPES), lines=True)
        table.convert("status", str.upper).tojson(str(setting.output / "out.jsonl"), lines=True)
        return
    parsers = {name: PARSERS[cls] for name, cls in TYPES.items() if cls is not str}
    with setting.connect() as connection:
        if job == "api":  # petl has no upsert.
            records = (record for page in pages(setting) for record in page)
            connection.execute("CREATE TEMP TABLE incoming (LIKE orders)")
            petl.fromdicts(records, list(TYPES)).convert(parsers).appenddb(connection, "incoming")
            connection.execute(UPSERT)
        elif job == "csv":
            table = petl.fromcsv(str(setting.file("csv")), encoding="utf-8")
            table.convert(parsers).appenddb(connection, "orders")
        else:  # petl cannot write Parquet, so pyarrow writes its columns.
            table = petl.fromdb(connection, f"SELECT * FROM {setting.table} ORDER BY id")
            pq.write_table(pa.table(table.columns()), setting.output / "out.parquet")


JOBS = {
    "api": "paged API to a PostgreSQL upsert, with a row type and a checkpoint",
    "parquet": "PostgreSQL table to Parquet",
    "csv": "typed CSV to a PostgreSQL append, with a checkpoint",
    "jsonl": "JSON Lines through one transform",
}
OURS = {"loop": with_a_loop, "npipeline": with_npipeline}
PEERS = {"dlt": with_dlt, "dlt-tuned": with_tuned_dlt, "petl": with_petl}


def output_of(job, name, setting):
    """Return the rows that a run wrote, without the columns and tables that dlt adds."""
    is_dlt = name.startswith("dlt")
    if job in ("api", "csv"):
        with setting.connect() as connection:
            query = f"SELECT {NAMES} FROM {'loaded' if is_dlt else 'orders'}"
            return sorted(connection.execute(query))
    records = []
    for path in (
        setting.output / setting.schema / "loaded" if is_dlt else setting.output
    ).iterdir():
        if job == "parquet":
            records += pq.read_table(path).to_pylist()
        else:
            with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as lines:
                records += (typed(json.loads(line)) for line in lines)
    return sorted(tuple(record[name] for name in TYPES) for record in records)


def cpu_seconds():
    return time.process_time() + os.times().children_user + os.times().children_system


def measure(job, name, setting, rounds):
    """Return the contender's best CPU time. This runs in a new process."""
    times = []
    for rows in [WARM_UP_ROWS, *[setting.rows] * rounds]:
        with tempfile.TemporaryDirectory() as folder:
            this = setting._replace(rows=rows, output=Path(folder))
            empty_the_tables(this)
            started = cpu_seconds()
            (OURS | PEERS)[name](job, this)
            times.append(cpu_seconds() - started)
            expected = generate(rows)
            if job == "jsonl":
                expected = ((*row[:4], row[4].upper(), *row[5:]) for row in expected)
            if output_of(job, name, this) != list(expected):
                raise SystemExit(f"{name} gave a wrong output in the job {job}")
    return min(times[1:])


def empty_the_tables(setting):
    with setting.connect() as connection:
        connection.execute(f"DROP SCHEMA IF EXISTS {setting.schema}_staging CASCADE")
        connection.execute(
            "DROP TABLE IF EXISTS orders, loaded, _dlt_loads, _dlt_version, _dlt_pipeline_state"
        )
        connection.execute(f"CREATE TABLE orders ({COLUMNS}, PRIMARY KEY (id))")


def write_inputs(setting, replies):
    rows = list(generate(setting.rows))
    records = list(map(as_record, rows))
    with setting.file("csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([TYPES, *(record.values() for record in records)])
    with setting.file("jsonl").open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
    for page, start in enumerate(range(0, len(rows), BATCH), 1):
        replies[setting.rows, page] = json.dumps({"data": records[start : start + BATCH]}).encode()
    with setting.connect() as connection:
        connection.execute(f"CREATE TABLE {setting.table} ({COLUMNS}, PRIMARY KEY (id))")
        copy_into(connection, setting.table, rows)


@contextmanager
def prepared(server, rows):
    """Yield a `Setting` whose files, tables and API exist until the block ends."""
    replies = {}

    class Api(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            query = parse_qs(urlsplit(self.path).query)
            body = replies.get((int(query["rows"][0]), int(query["page"][0])), b'{"data": []}')
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with tempfile.TemporaryDirectory() as folder, ThreadingHTTPServer(("127.0.0.1", 0), Api) as api:
        threading.Thread(target=api.serve_forever, daemon=True).start()
        address, schema = f"http://127.0.0.1:{api.server_port}/orders", f"loads_{uuid4().hex}"
        setting = Setting(server, schema, address, Path(folder), rows)
        with setting.connect() as connection:
            connection.execute(f"CREATE SCHEMA {schema}")
        try:
            for count in {WARM_UP_ROWS, rows}:
                write_inputs(setting._replace(rows=count), replies)
            yield setting
        finally:
            api.shutdown()
            with setting.connect() as connection:
                connection.execute(f"DROP SCHEMA IF EXISTS {schema}, {schema}_staging CASCADE")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("rows", nargs="?", type=int, default=100_000)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    server = os.environ.get("NPIPELINE_TEST_POSTGRES_URL") or sys.exit(__doc__)
    print_machine()
    with prepared(server, options.rows) as setting:
        for job in options.jobs:
            print(f"\n{JOBS[job]}, {options.rows:,} rows")
            times = {}
            for name in [*OURS, *options.peers]:
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    times[name] = pool.submit(measure, job, name, setting, options.rounds).result()
                ratio = times[name] / times["loop"]
                print(f"  {name:<12}{times[name]:>8.2f} s{ratio:>8.2f}x", flush=True)


if __name__ == "__main__":
    main()
