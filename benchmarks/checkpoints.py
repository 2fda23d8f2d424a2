"""What checkpoints cost: memory with lineage into a file sink, and speed beside Bytewax's recovery.

Each run has a process of its own. For file formats and resuming, see csv_to_parquet.py.

Usage: python benchmarks/checkpoints.py [ITEMS]   (1000000 by default; lineage also gets 3 times that)
"""

import importlib.util
import json
import sys
import tempfile
import time
from collections import Counter
from datetime import timedelta
from pathlib import Path

from csv_to_parquet import in_a_new_process, peak_megabytes
from timing import print_machine

from npipeline import Checkpoint, Fate, PipelineContext, PipelineRunner, Position
from npipeline.connectors import JsonLinesSink

PAGE = 1000
KEYS = 1000
SECONDS_BETWEEN_CHECKPOINTS = 1
ROUNDS = 3


def with_lineage(count, folder):
    """Returns the seconds, the peak megabytes, and the size of the store."""
    fates, target, store = Counter(), Path(folder, "rows.jsonl"), Path(folder, "store.db")

    def pipeline(builder, context):
        builder.connect(
            builder.add_source(range(count), "read"),
            builder.add_transform(lambda number: {"id": number}),
            builder.add_sink(JsonLinesSink(target), "save"),
        )

    def note(record):
        fates[record.fate] += 1

    started = time.perf_counter()
    PipelineRunner().run(pipeline, PipelineContext(checkpoint=store, lineage_sink=note))
    seconds = time.perf_counter() - started
    with target.open("rb") as file:
        if fates != {Fate.SAVED: count} or sum(1 for _ in file) != count:
            sys.exit(f"Of {count:,} items, the file or the lineage misses some: {fates}")
    return seconds, peak_megabytes(), store.stat().st_size


def event(number):
    return {"key": str(number % KEYS), "value": number}


def with_npipeline(count, folder, recovers):
    """Reads pages, keeps a running sum per key, and writes each sum as a JSON line."""

    def read(*, position):
        for start in range(position or 0, count, PAGE):
            yield from map(event, range(start, min(count, start + PAGE)))
            yield Position(start + PAGE)

    class RunningSum:
        def __init__(self):
            self.sums = {}

        def __call__(self, item):
            self.sums[item["key"]] = total = self.sums.get(item["key"], 0) + item["value"]
            return {"key": item["key"], "sum": total}

        def snapshot(self):
            return self.sums

        def restore(self, sums):
            self.sums = sums

    def pipeline(builder, context):
        builder.connect(
            builder.add_source(read, "read"),
            builder.add_transform(RunningSum(), "sum"),
            builder.add_sink(JsonLinesSink(Path(folder, "sums.jsonl")), "save"),
        )

    checkpoint = Checkpoint(Path(folder, "store.db"), every=SECONDS_BETWEEN_CHECKPOINTS)
    started = time.perf_counter()
    PipelineRunner().run(pipeline, PipelineContext(checkpoint=checkpoint if recovers else None))
    return time.perf_counter() - started


def with_bytewax(count, folder, recovers):
    from bytewax import inputs, operators, recovery, testing
    from bytewax.connectors.files import FileSink
    from bytewax.dataflow import Dataflow

    class Pages(inputs.StatefulSourcePartition):
        def __init__(self, position):
            self.position = position or 0

        def next_batch(self):
            if (start := self.position) >= count:
                raise StopIteration
            self.position += PAGE
            return list(map(event, range(start, min(count, start + PAGE))))

        def snapshot(self):
            return self.position

    class Read(inputs.FixedPartitionedSource):
        def list_parts(self):
            return ["all"]

        def build_part(self, step_id, for_part, resume_state):
            return Pages(resume_state)

    def running_sum(total, item):
        total = (total or 0) + item["value"]
        return total, json.dumps({"key": item["key"], "sum": total})

    flow = Dataflow("benchmark")
    keyed = operators.key_on("key", operators.input("read", flow, Read()), lambda item: item["key"])
    sums = operators.stateful_map("sum", keyed, running_sum)
    operators.output("save", sums, FileSink(Path(folder, "sums.jsonl")))
    config = None
    if recovers:
        recovery.init_db_dir(Path(folder), 1)
        config = recovery.RecoveryConfig(Path(folder))
    interval = timedelta(seconds=SECONDS_BETWEEN_CHECKPOINTS)
    started = time.perf_counter()
    testing.run_main(flow, epoch_interval=interval, recovery_config=config)
    return time.perf_counter() - started


def checked_seconds(contender, count, recovers):
    with tempfile.TemporaryDirectory() as folder:
        seconds = in_a_new_process(contender, count, folder, recovers)
        last, lines = {}, 0
        with Path(folder, "sums.jsonl").open("rb") as file:
            for row in map(json.loads, file):
                last[row["key"]], lines = row["sum"], lines + 1
    if (lines, sum(last.values())) != (count, sum(range(count))):
        sys.exit(f"{contender.__name__} gave wrong sums.")
    return seconds


def main(count=1_000_000):
    print_machine()
    print("\nLineage into a JSON Lines file, with a checkpoint")
    for items in (count // 10, count, count * 3):
        with tempfile.TemporaryDirectory() as folder:
            seconds, megabytes, stored = in_a_new_process(with_lineage, items, folder)
        print(
            f"  {items:>10,} items{seconds:>7.1f} s  peak memory {megabytes:.0f} MB  "
            f"store {stored / 1e3:.0f} kB",
            flush=True,
        )
    print(f"\n{count:,} events, a running sum over {KEYS:,} keys, into a JSON Lines file")
    contenders = {"npipeline": with_npipeline}
    if importlib.util.find_spec("bytewax"):
        contenders["Bytewax"] = with_bytewax
    else:
        print("  Bytewax is not installed, so it is left out.")
    for name, contender in contenders.items():
        for recovers, label in ((False, "plain"), (True, "with a checkpoint each second")):
            seconds = min(checked_seconds(contender, count, recovers) for _ in range(ROUNDS))
            print(
                f"  {f'{name}, {label}':<44}{count / seconds:>10,.0f} events a second", flush=True
            )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
