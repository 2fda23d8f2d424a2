"""Peak memory for a short and a long stream, with a slow sink, concurrency and restart policies.

Usage: python benchmarks/memory.py [COUNT ...]

Each count runs in a process of its own, since a process's peak never goes down.
"""

import asyncio
import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor

from npipeline import PipelineRunner, ResiliencePolicyBuilder

RESTART = ResiliencePolicyBuilder().on(ConnectionError).restart(2, backoff=0).build()
FAILS_EVERY = 100_000


class Service:
    """Loses its connection now and then."""

    def __init__(self):
        self.calls = 0

    def __enter__(self):
        pass

    def __exit__(self, *_):
        pass

    async def __call__(self, item):
        self.calls += 1
        if self.calls % FAILS_EVERY == 0:
            raise ConnectionError
        if self.calls % 16 == 0:
            await asyncio.sleep(0)  # so that items finish out of order
        return item


async def slow_save(item):
    if item["id"] % 1000 == 0:
        await asyncio.sleep(0.005)


def measure(count):
    failed = False

    def read():
        nonlocal failed
        for number in range(count):
            if number == count // 100 and not failed:
                failed = True
                raise ConnectionError
            yield {"id": number, "text": f"item {number}"}

    def pipeline(builder, context):
        builder.connect(
            builder.add_source(read, "read", on_restart="replay", policy=RESTART),
            builder.add_transform(Service(), "call", concurrency=8, policy=RESTART),
            builder.add_sink(slow_save, "save"),
        )

    nodes = PipelineRunner().run(pipeline).nodes
    if nodes["save"].emitted != count:
        raise SystemExit(f"Saved {nodes['save'].emitted:,} of {count:,} items.")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    mebibytes = peak / (2**20 if sys.platform == "darwin" else 2**10)
    return mebibytes, sum(node.restarts for node in nodes.values()), time.process_time()


def main():
    print(f"{'items':>12} {'peak RSS':>12} {'restarts':>9} {'CPU':>9}")
    for count in map(int, sys.argv[1:] or [1_000_000, 10_000_000]):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            peak, restarts, seconds = pool.submit(measure, count).result()
        print(f"{count:>12,} {peak:>8.1f} MiB {restarts:>9} {seconds:>7.1f} s", flush=True)


if __name__ == "__main__":
    main()
