"""Runs the model test on many seeds, across the cores: python tests/runtime/soak.py COUNT

Each failure is shrunk, and printed as a line for `FOUND` in test_model.py.
"""

import argparse
import gc
import logging
import os
import signal
import sys
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from schedules import Schedule, check

CHUNK = 250
HANG_SECONDS = 60


def give_up(*_):
    raise KeyboardInterrupt("the schedule hangs")


def failure_of(schedule):
    """What went wrong, None if nothing did, or False if the schedule was too big to run."""
    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(HANG_SECONDS)
    try:
        return None if check(schedule) else False
    except BaseException as error:
        line = traceback.extract_tb(error.__traceback__)[-1]
        return f"{type(error).__name__} at {os.path.basename(line.filename)}:{line.lineno} {error}"
    finally:
        signal.alarm(0)


def shrunk(schedule):
    for name, least in (("nodes", 1), ("items", 1), ("moment", 0)):
        for value in range(least, getattr(schedule, name)):
            if failure_of(smaller := schedule._replace(**{name: value})):
                schedule = smaller
                break
    return schedule


def start_worker():
    logging.disable()
    gc.freeze()
    gc.set_threshold(20_000)


def run_chunk(seeds, kind):
    counts, failures = Counter(), []
    for seed in seeds:
        schedule = Schedule.drawn(seed)
        schedule = schedule._replace(kind=kind or schedule.kind)
        failure = failure_of(schedule)
        counts["too big" if failure is False else schedule.kind] += 1
        if failure:
            schedule = shrunk(schedule)
            failures.append(f"{schedule!r},  # {(failure_of(schedule) or failure)[:160]!r}")
    return counts, failures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    parser.add_argument("--kind", help="only schedules of this kind")
    options = parser.parse_args()
    seeds = range(options.start, options.start + options.count)
    chunks = [seeds[start : start + CHUNK] for start in range(0, len(seeds), CHUNK)]
    totals, failed, started = Counter(), 0, time.monotonic()
    with ProcessPoolExecutor(options.workers, initializer=start_worker) as pool:
        for counts, failures in pool.map(run_chunk, chunks, [options.kind] * len(chunks)):
            totals += counts
            failed += len(failures)
            for line in failures:
                print(line, flush=True)
            if totals.total() % 10_000 == 0:
                print(f"{totals.total():,} drawn, {failed} failed", file=sys.stderr, flush=True)
    skipped = totals.pop("too big", 0)
    print(f"{totals.total():,} schedules in {time.monotonic() - started:.0f} s: {dict(totals)}")
    print(f"{failed:,} failed; {skipped:,} more were too big to run")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
