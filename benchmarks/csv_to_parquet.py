"""Converts a generated CSV to Parquet through typed rows, and prints the memory on the way.

Usage: python benchmarks/csv_to_parquet.py [MEGABYTES]   (1000 by default; needs npipeline[parquet])
"""

import random
import resource
import sys
import tempfile
import time
from dataclasses import dataclass
from datetime import date, timedelta
from decimal import Decimal
from pathlib import Path

import pyarrow.compute as pc
import pyarrow.parquet as pq

from npipeline import PipelineRunner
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


def convert(source, target, rows):
    marks = {rows * percent // 100 - 1: percent for percent in (1, 10, 25, 50, 75, 100)}

    def watch(order):
        if order.order_id in marks:
            print(f"{marks[order.order_id]:>3}% read: peak memory {peak_megabytes():.0f} MB")
        return order

    def pipeline(builder, context):
        builder.connect(
            builder.add_source(CsvSource(source, Order)),
            builder.add_transform(watch),
            builder.add_sink(ParquetSink(target)),
        )

    started = time.process_time()
    PipelineRunner().run(pipeline)
    return time.process_time() - started


def main(megabytes=1000):
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "orders.csv"), Path(folder, "orders.parquet")
        rows, total = generate(source, int(megabytes) * 10**6)
        print(f"{source.stat().st_size / 1e6:,.0f} MB of CSV, {rows:,} rows")
        print(f"before the run: peak memory {peak_megabytes():.0f} MB")
        seconds = convert(source, target, rows)
        print(f"after the run: peak memory {peak_megabytes():.0f} MB")
        print(f"{seconds:.0f} s of CPU, {rows / seconds:,.0f} rows/s")
        with pq.ParquetFile(target) as file:
            batches = file.iter_batches(columns=["amount"])
            found = file.metadata.num_rows, sum(pc.sum(batch[0]).as_py() for batch in batches)
        if found != (rows, total):
            sys.exit(f"The Parquet file has {found} for rows and amounts, not {(rows, total)}.")
        print(f"{target.stat().st_size / 1e6:,.0f} MB of Parquet; row count and total match")


if __name__ == "__main__":
    main(*sys.argv[1:])
