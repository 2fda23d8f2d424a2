"""Speed and peak memory of `once=` at `concurrency=64`, for a small and a large number of keys.

Usage: python benchmarks/once.py [KEYS ...]   (100000 and 1000000)

The store is a SQLite file. The call itself takes no time, so the figures are the most that the
store allows. A first job makes every call, and a second one reuses every result. Each number of
keys runs in a process of its own, since a process's peak never goes down.
"""

import asyncio
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from npipeline import PipelineContext, PipelineRunner


async def ask(number):
    await asyncio.sleep(0)
    return {"id": number, "answer": f"the answer to question {number}"}


def run_job(keys, store, *, reused):
    """Return the items per second of wall time, and per second of CPU time."""
    total = 0

    def add_up(row):
        nonlocal total
        total += row["id"]

    def pipeline(builder, context):
        builder.connect(
            builder.add_source(range(keys), "read"),
            builder.add_transform(ask, "ask", concurrency=64, once=lambda number: number),
            builder.add_sink(add_up, "save"),
        )

    wall, cpu = time.perf_counter(), time.process_time()
    counts = PipelineRunner().run(pipeline, PipelineContext(checkpoint=store)).nodes["ask"]
    if (counts.reused, total) != (reused, sum(range(keys))):
        raise SystemExit(f"The job reused {counts.reused:,} results, and its sum is {total:,}.")
    return keys / (time.perf_counter() - wall), keys / (time.process_time() - cpu)


def measure(keys):
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder, "store.db")
        calls, reuses = run_job(keys, store, reused=0), run_job(keys, store, reused=keys)
        size = store.stat().st_size
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    mebibytes = peak / (2**20 if sys.platform == "darwin" else 2**10)
    return (
        f"{keys:>9,} keys: {calls[0]:,.0f} calls/s ({calls[1]:,.0f} per CPU second), "
        f"{reuses[0]:,.0f} reuses/s ({reuses[1]:,.0f} per CPU second), "
        f"peak {mebibytes:.0f} MiB, store {size / 1e6:.0f} MB"
    )


def main(counts):
    for keys in counts:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            figures = process.submit(measure, keys).result()
        print(f"{figures}, load {os.getloadavg()[0]:.1f}", flush=True)


if __name__ == "__main__":
    main([int(count) for count in sys.argv[1:]] or [100_000, 1_000_000])
