"""How cost grows with nodes and items, and what importing and the idle plugin cost."""

import os
import subprocess
import sys

from peers import increment, ours
from timing import best_times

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
    print(f"\nimport npipeline: {milliseconds(IMPORT):.0f} ms")
    without, idle = milliseconds(PYTEST), milliseconds(PYTEST, "-p", "npipeline")
    print(
        f"pytest's start: {without:.1f} ms, and {idle - without:.1f} ms more with the idle plugin"
    )
