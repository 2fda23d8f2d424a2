"""Times contenders side by side."""

import os
import platform
import time

ROUNDS = 9
# A contender that has used this much time gets no further rounds.
BUDGET_SECONDS = 4


def best_times(contenders, rounds=ROUNDS, clock=time.process_time):
    """The shortest time of each, in turns so that a noisy moment hits all. Their outputs must agree.

    No garbage is collected before a timing, since that would leave the caches cold.
    """
    times = {name: [] for name in contenders}
    expected = None
    for _ in range(rounds):
        for name, work in contenders.items():
            if sum(times[name]) < BUDGET_SECONDS:
                start = clock()
                output = work()
                times[name].append(clock() - start)
                expected = output if expected is None else expected
                if output != expected:
                    raise SystemExit(f"{name} gave another output than {next(iter(contenders))}")
    return {name: min(seconds) for name, seconds in times.items()}


def compare(title, contenders, rounds=ROUNDS, **options):
    """Prints each time, and its ratio to the first contender's."""
    times = best_times(contenders, rounds, **options)
    baseline = next(iter(times.values()))
    print(f"\n{title}")
    for name, seconds in times.items():
        print(f"  {name:<28}{seconds * 1000:>10.2f} ms{seconds / baseline:>9.2f}x", flush=True)
    return times


def print_machine():
    machine = f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores"
    print(f"Python {platform.python_version()}, {machine}")
