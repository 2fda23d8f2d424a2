"""How cost grows with nodes and items, and what importing and the idle plugin cost."""

import os
import subprocess
import sys

from peers import increment, ours
from timing import best_times

from npipeline import PipelineRunner

IMPORT = (
    "import time; start = time.perf_counter(); import npipeline; print(time.perf_counter() - start)"
)
PYTEST = """
import os, sys, tempfile, time, pytest
with tempfile.TemporaryDirectory() as empty:
    start = time.perf_counter()
    pytest.main(["-p", "no:terminal", "-p", "no:cacheprovider", "-c", os.devnull, empty, *sys.argv[1:]])
    print(time.perf_counter() - start)
"""


def many_sources(count):
    def pipeline(builder, context):
        sink = builder.add_sink(id)
        for _ in range(count):
            builder.connect(builder.add_source(range(200)), sink)

    return pipeline


def acknowledged(builder, *middle):
    source = builder.add_source(range(200), on_settled=lambda item, fate: None)
    builder.connect(source, *middle, builder.add_sink(id))


def many_flat_maps(count):
    def pipeline(builder, context):
        acknowledged(builder, *(builder.add_flat_map(lambda item: [item]) for _ in range(count)))

    return pipeline


def many_levels(count):
    def child(depth):
        def level(builder, context):
            inner = builder.add_composite(child(depth - 1)) if depth else builder.add_transform(abs)
            builder.connect(builder.add_composite_input(), inner, builder.add_composite_output())

        return level

    return lambda builder, context: acknowledged(builder, builder.add_composite(child(count - 1)))


def growth(make, count):
    def run(size):
        PipelineRunner().run(make(size))

    small, large = best_times(
        {"small": lambda: run(count // 10), "large": lambda: run(count)}
    ).values()
    return large / small


def milliseconds(code, *arguments):
    """The best of 15 new processes, with bytecode cached and no other plugin."""
    environment = {
        **os.environ,
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTHONDONTWRITEBYTECODE": "",
    }
    command = [sys.executable, "-c", code, *arguments]
    return 1000 * min(float(subprocess.check_output(command, env=environment)) for _ in range(15))


if __name__ == "__main__":
    print("\nCost per item and node")
    for nodes in (10, 100):
        for items in (20_000, 200_000):
            [seconds] = best_times(
                {"ours": lambda n=nodes, i=items: ours(range(i), [increment] * n)}
            ).values()
            print(f"  {nodes:>4} nodes, {items:>8,} items: {seconds / items / nodes * 1e9:.0f} ns")
    print("\nTen times the graph costs")
    print(f"  1,000 sources into one sink: {growth(many_sources, 1000):.1f}x")
    print(f"  300 flat maps, acknowledged: {growth(many_flat_maps, 300):.1f}x")
    print(f"  60 nested levels, acknowledged: {growth(many_levels, 60):.1f}x")
    print(f"\nimport npipeline: {milliseconds(IMPORT):.0f} ms")
    without, idle = milliseconds(PYTEST), milliseconds(PYTEST, "-p", "npipeline")
    print(
        f"pytest's start: {without:.1f} ms, and {idle - without:.1f} ms more with the idle plugin"
    )
