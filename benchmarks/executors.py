"""What two workers gain on a CPU-bound composite, and how many items a second the driver can pass."""

import multiprocessing
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from timing import compare

from npipeline import PipelineRunner

sys.path.append(str(Path(__file__).parent.parent / "tests" / "executors"))
from loopback_cluster import cluster


def crunch(number):
    return sum(step * step % 7 for step in range(number, number + 40_000))


def run(function, count, executor=None):
    def child(builder, context):
        steps = builder.add_transform(function), builder.add_transform(abs)
        builder.connect(builder.add_composite_input(), *steps, builder.add_composite_output())

    def pipeline(builder, context):
        work = (
            builder.add_composite(child, executor=executor)
            if function is crunch
            else builder.add_transform(function, executor=executor)
        )
        builder.connect(builder.add_source(range(count)), work, builder.add_sink(output.append))

    output = []
    PipelineRunner().run(pipeline)
    return output


if __name__ == "__main__":
    with (
        ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool,
        tempfile.TemporaryDirectory() as folder,
        cluster(2, folder) as (client, _),
    ):
        executors = {"two processes": pool, "two Dask workers": client.get_executor()}
        for executor in executors.values():
            run(crunch, 10, executor)  # the workers import the engine
        times = compare(
            "A CPU-bound composite, 1,200 items",
            {
                name: lambda executor=executor: run(crunch, 1200, executor)
                for name, executor in {"inline": None, **executors}.items()
            },
            clock=time.perf_counter,
        )
        for name, executor in executors.items():
            start = time.process_time()
            run(abs, 100_000, executor)
            limit = 100_000 / (time.process_time() - start)
            print(
                f"  {name}: {times['inline'] / times[name]:.2f} times as fast as inline; "
                f"the driver passes {limit:,.0f} items per second of its CPU"
            )
