"""How cost grows with nodes and items, and what importing and the idle plugin cost."""

import os
import subprocess
import sys

from peers import increment, ours
from timing import best_times

IMPORT = (
    "import time; start = time.perf_counter(); import npipeline; print(time.perf_counter() - start)"
)
# pytest's own start varies by more than the plugin costs, so the plugin's parts are timed inside it.
IDLE_PLUGIN = """
import time, pytest

class Timer:
    seconds = 0.0

    def pytest_addoption(self, pluginmanager):
        start = time.perf_counter()
        pluginmanager.import_plugin("pytest_npipeline.plugin")
        self.seconds += time.perf_counter() - start
        self.ours = pluginmanager.get_plugin("pytest_npipeline.plugin")

    def pytest_sessionstart(self, session):
        start = time.perf_counter()
        self.ours.pytest_configure(session.config)
        print(self.seconds + time.perf_counter() - start)
        pytest.exit("timed")

pytest.main(["-s", "-c", __import__("os").devnull, "-p", "no:cacheprovider"], plugins=[Timer()])
"""


def seconds_printed_by(code):
    environment = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-c", code]
    runs = (
        subprocess.run(command, env=environment, capture_output=True, text=True) for _ in range(7)
    )
    return min(float(run.stdout.split()[0]) for run in runs)


if __name__ == "__main__":
    print("\nCost per item and node")
    for nodes in (10, 100):
        for items in (20_000, 200_000):
            [seconds] = best_times(
                {"ours": lambda n=nodes, i=items: ours(range(i), [increment] * n)}
            ).values()
            print(f"  {nodes:>4} nodes, {items:>8,} items: {seconds / items / nodes * 1e9:.0f} ns")
    print(f"\nimport npipeline: {seconds_printed_by(IMPORT) * 1000:.0f} ms")
    print(f"the idle plugin at pytest's start: {seconds_printed_by(IDLE_PLUGIN) * 1000:.1f} ms")
