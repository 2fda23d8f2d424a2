"""Converts a generated CSV to Parquet through typed rows, with and without a checkpoint.

It prints time and peak memory at a tenth of the size and at the whole, the size of the store, and
how soon a job that was stopped at 90% gives its first new row. Each run has a process of its own.

Usage: python benchmarks/csv_to_parquet.py [MEGABYTES]   (1000 by default; needs npipeline[parquet])
"""

import multiprocessing
import random
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from datetime import date, timedelta
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

import pyarrow.compute as pc
import pyarrow.parquet as pq

from npipeline import PipelineContext, PipelineRunner
from npipeline.connectors import CsvSource, ParquetSink

WORDS = ["leave", "at", "the", "door", "fragile", "gift", "wrap", "call", "before", "delivery"]


@dataclass
class Order:
    order_id: int
    customer: str
    zip_code: str
    amount: Decimal
    quantity: int
    placed: date
    paid: bool
    note: str


def generate(path, size):
    """Writes `size` bytes or a little more. Returns the row count and the sum of the amounts."""
    rng = random.Random(0)
    notes = [" ".join(rng.choices(WORDS, k=8)) for _ in range(1000)]
    days = [date(2026, 1, 1) + timedelta(offset) for offset in range(365)]
    rows = cents = 0
    with path.open("w", encoding="utf-8") as file:
        written = file.write("Order ID,Customer,Zip Code,Amount,Quantity,Placed,Paid,Note\n")
        while written < size:
            amount = rng.randrange(100_000)
            written += file.write(
                f'{rows},"Customer, {rng.randrange(10**6)}",{rows % 10**5:05},{amount / 100:.2f},'
                f"{rows % 9 + 1},{days[rows % 365]},{rows % 3 > 0},{rng.choice(notes)}\n"
            )
            rows, cents = rows + 1, cents + amount
    return rows, Decimal(cents) / 100


def peak_megabytes():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


class Measures(NamedTuple):
    seconds: float
    cpu_seconds: float
    first_row_seconds: float
    megabytes: float


def convert(source, target, store=None, stop_at=None):
    first_row_at = None

    def watch(order):
        nonlocal first_row_at
        first_row_at = first_row_at or time.perf_counter()
        if order.order_id == stop_at:
            context.request_stop()
        return order

    def pipeline(builder, context):
        builder.connect(
            builder.add_source(CsvSource(source, Order), "read"),
            builder.add_transform(watch),
            builder.add_sink(ParquetSink(target), "save"),
        )

    context = PipelineContext(checkpoint=store)
    started, cpu_started = time.perf_counter(), time.process_time()
    PipelineRunner().run(pipeline, context)
    seconds, cpu_seconds = time.perf_counter() - started, time.process_time() - cpu_started
    return Measures(seconds, cpu_seconds, (first_row_at or started) - started, peak_megabytes())


def in_a_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def rows_and_total(path):
    with pq.ParquetFile(path) as file:
        batches = file.iter_batches(columns=["amount"])
        return file.metadata.num_rows, sum(pc.sum(batch[0]).as_py() for batch in batches)


def measure(folder, size):
    source, target = Path(folder, "orders.csv"), Path(folder, "orders.parquet")
    expected = rows, _ = generate(source, size)
    print(f"{source.stat().st_size / 1e6:,.0f} MB of CSV, {rows:,} rows")

    def run_to_the_end(label, store=None):
        run = in_a_new_process(convert, source, target, store)
        if (found := in_a_new_process(rows_and_total, target)) != expected:
            sys.exit(f"{label}: the Parquet file has {found} for rows and amounts, not {expected}.")
        target.unlink()
        print(
            f"  {label}: {run.seconds:.1f} s, {run.cpu_seconds:.1f} s of CPU, peak memory "
            f"{run.megabytes:.0f} MB; row count and total match"
        )
        return run

    plain = run_to_the_end("plain")
    print(f"    {rows / plain.cpu_seconds:,.0f} rows per second of CPU")
    store = Path(folder, "whole.db")
    checkpointed = run_to_the_end("with a checkpoint", store)
    stored = sum(file.stat().st_size for file in Path(folder).glob("whole.db*"))
    print(f"    {checkpointed.seconds / plain.seconds - 1:+.1%} time; store {stored / 1e3:,.0f} kB")
    store = Path(folder, "resumed.db")
    in_a_new_process(convert, source, target, store, rows * 9 // 10)
    resumed = run_to_the_end("resumed at 90%", store)
    print(f"    first new row after {resumed.first_row_seconds:.2f} s")


def main(megabytes=1000):
    for size in (int(megabytes) * 10**5, int(megabytes) * 10**6):
        with tempfile.TemporaryDirectory() as folder:
            measure(folder, size)


if __name__ == "__main__":
    main(*sys.argv[1:])
