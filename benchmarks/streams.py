"""Session windows and a join in time, on a stream that is far too long to hold.

Usage: python benchmarks/streams.py [EVENTS]

Each row runs in a process of its own, since a process's peak memory never goes down. Memory is
flat if the peak after a tenth of the events is about the peak at the end. "Unsettled" is the most
events that were ever read and not yet acknowledged. Bytewax is measured if it is installed. It has
no join by distance in time, so its row joins in session windows, which here gives the same pairs.
Its watermarks are per key, and close the windows of a key that never comes back only as the wall
clock goes on, so its state grows with its speed. It gets at most a million events.
"""

import importlib.util
import multiprocessing
import operator
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from datetime import UTC, datetime, timedelta

from timing import print_machine

from npipeline import PipelineRunner, Window

START = datetime(2026, 1, 1, tzinfo=UTC)
TICK = timedelta(milliseconds=10)
GAP = timedelta(seconds=5)
USERS, VISIT = 100, 10
MOST_FOR_BYTEWAX = 1_000_000
KEY, TIME = operator.itemgetter(0), operator.itemgetter(1)


def clicks(count):
    """A hundred users at a time click ten times each, and never come back."""
    for n in range(count):
        yield str(n // (USERS * VISIT) * USERS + n % USERS), START + n * TICK


def calls(count, delay):
    for n in range(count):
        yield str(n), START + n * TICK + delay


def sides(count):
    return calls(count // 2, timedelta(0)), calls(count // 2, timedelta(seconds=1))


def peak_megabytes():
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (1 << 20 if sys.platform == "darwin" else 1 << 10)


class Tally:
    def __init__(self, outputs):
        self.outputs = self.read = self.acknowledged = self.most_unsettled = 0
        self.early_peak = None
        self._tenth = max(1, outputs // 10)

    def save(self, output):
        self.outputs += 1
        if self.outputs == self._tenth:
            self.early_peak = peak_megabytes()

    def source(self, builder, name, events, acknowledges):
        if not acknowledges:
            return builder.add_source(events, name)
        return builder.add_source(self._counted(events), name, on_settled=self._acknowledge)

    def _counted(self, events):
        for event in events:
            self.read += 1
            yield event

    def _acknowledge(self, event, fate):
        self.most_unsettled = max(self.most_unsettled, self.read - self.acknowledged)
        self.acknowledged += 1


def npipeline(work, count, tally, acknowledges=False):
    def pipeline(builder, context):
        if work == "sessions":
            last = builder.add_aggregate(
                key=KEY,
                timestamp=TIME,
                window=Window.session(GAP),
                initial=0,
                accumulate=lambda total, _: total + 1,
                merge=operator.add,
            )
            builder.connect(tally.source(builder, "clicks", clicks(count), acknowledges), last)
        else:
            requests, responses = sides(count)
            last = builder.add_join(
                tally.source(builder, "requests", requests, acknowledges),
                tally.source(builder, "responses", responses, acknowledges),
                left_key=KEY,
                right_key=KEY,
                within=GAP,
                left_timestamp=TIME,
                right_timestamp=TIME,
            )
        builder.connect(last, builder.add_sink(tally.save))

    PipelineRunner().run(pipeline)


def acknowledging(work, count, tally):
    npipeline(work, count, tally, acknowledges=True)
    if tally.acknowledged != count:
        raise SystemExit(f"{tally.acknowledged:,} of {count:,} events were acknowledged")


def bytewax(work, count, tally):
    from bytewax import operators as op
    from bytewax.dataflow import Dataflow
    from bytewax.operators import windowing
    from bytewax.testing import TestingSource, run_main

    flow = Dataflow("streams")

    def keyed(name, events):
        # Its events are then (key, time), as here. Large batches are its quickest setting.
        return op.input(name, flow, TestingSource(events, batch_size=1000))

    clock = windowing.EventClock(lambda at: at, wait_for_system_duration=timedelta(seconds=0.05))
    sessions = windowing.SessionWindower(GAP)
    if work == "sessions":
        source = keyed("clicks", clicks(count))
        add_one = lambda total, _: total + 1  # noqa: E731
        out = windowing.fold_window("fold", source, clock, sessions, int, add_one, operator.add)
    else:
        requests, responses = sides(count)
        sources = keyed("requests", requests), keyed("responses", responses)
        out = windowing.join_window("join", clock, sessions, *sources, emit_mode="complete")
    op.inspect("save", out.down, lambda _, output: tally.save(output))
    run_main(flow)


def measure(contender, work, count):
    expected = count // VISIT if work == "sessions" else count // 2
    tally, start = Tally(expected), time.process_time()
    contender(work, count, tally)
    seconds = time.process_time() - start
    if tally.outputs != expected:
        raise SystemExit(f"{contender.__name__} gave {tally.outputs:,} outputs, not {expected:,}")
    return count / seconds, tally.early_peak, peak_megabytes(), tally.most_unsettled


def main():
    count = int(sys.argv[1]) if len(sys.argv) > 1 else 10_000_000
    count = max(1, count // (USERS * VISIT)) * USERS * VISIT
    contenders = {"npipeline": npipeline, "npipeline, acknowledging": acknowledging}
    if importlib.util.find_spec("bytewax"):
        contenders["Bytewax"] = bytewax
    print_machine()
    for work in ("sessions", "join"):
        title = f"{work}, {count:,} events"
        print(f"\n{title:<30}{'events/s':>10}{'MB at 10%':>11}{'MB at end':>11}{'unsettled':>11}")
        for name, contender in contenders.items():
            own = min(count, MOST_FOR_BYTEWAX) if contender is bytewax else count
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                rate, early, peak, unsettled = pool.submit(measure, contender, work, own).result()
            row = f"  {name:<28}{rate:>10,.0f}{early:>11.0f}{peak:>11.0f}"
            print(f"{row}{unsettled:>11,}" if unsettled else row, flush=True)


if __name__ == "__main__":
    main()
