"""npipeline beside plain Python and its peers. With `--ours`, the peers are left out."""

import asyncio
import copy
import sys
import time
from collections import deque

from timing import compare, print_machine

from npipeline import PipelineRunner, ResiliencePolicyBuilder

NUMBERS = range(200_000)
RETRY = ResiliencePolicyBuilder().on(TimeoutError).retry(3).build()


def increment(number):
    return number + 1


def double(number):
    return number * 2


def decrease(number):
    return number - 3


async def increment_async(number):
    return number + 1


async def double_async(number):
    return number * 2


async def decrease_async(number):
    return number - 3


def touch(row):
    row["a"] = 1
    return row


async def call(number):
    await asyncio.sleep(0.01)
    return number


STEPS = (increment, double, decrease)
ASYNC_STEPS = (increment_async, double_async, decrease_async)


def definition(items, steps, sink, depth=0, **options):
    def nodes(builder, depth):
        if not depth:
            return [builder.add_transform(step, **options) for step in steps]

        def child(builder, context):
            first, last = builder.add_composite_input(), builder.add_composite_output()
            builder.connect(first, *nodes(builder, depth - 1), last)

        return [builder.add_composite(child)]

    return lambda builder, context: builder.connect(
        builder.add_source(items), *nodes(builder, depth), builder.add_sink(sink)
    )


def ours(items, steps, **options):
    output = []
    PipelineRunner().run(definition(items, steps, output.append, **options))
    return output


def plain_loop(items=NUMBERS, steps=STEPS):
    first, second, third = steps
    output = []
    for item in items:
        output.append(third(second(first(item))))
    return output


def await_loop(items=NUMBERS):
    first, second, third = ASYNC_STEPS
    output = []

    async def loop():
        for item in items:
            output.append(await third(await second(await first(item))))

    asyncio.run(loop())
    return output


def bare_workers(items):
    waiting, output = deque(enumerate(items)), [None] * len(items)

    async def worker():
        while waiting:
            index, item = waiting.popleft()
            output[index] = await call(item)

    async def main():
        await asyncio.gather(*(worker() for _ in range(100)))

    asyncio.run(main())
    return output


def with_streamable(items, steps, **options):
    from streamable import stream

    mapped, output = stream(items), []
    for step in steps:
        mapped = mapped.map(step, **options)
    if steps is STEPS:
        return list(mapped)

    async def collect():
        output.extend([item async for item in mapped])

    asyncio.run(collect())
    return output


def with_bytewax(items=NUMBERS):
    from bytewax import operators, testing
    from bytewax.dataflow import Dataflow

    flow, output = Dataflow("benchmark"), []
    mapped = operators.input("read", flow, testing.TestingSource(items, batch_size=1000))
    for step in STEPS:
        mapped = operators.map(step.__name__, mapped, step)
    operators.output("save", mapped, testing.TestingSink(output))
    testing.run_main(flow)
    return output


def with_reactivex():
    import reactivex
    from reactivex import operators

    output = []
    reactivex.from_iterable(NUMBERS).pipe(*map(operators.map, STEPS)).subscribe(output.append)
    return output


def with_aiostream(steps):
    from aiostream import stream

    mapped, output = stream.iterate(NUMBERS), []
    for step in steps:
        mapped = stream.map(mapped, step, **({} if steps is STEPS else {"task_limit": 1}))

    async def collect():
        async with mapped.stream() as items:
            output.extend([item async for item in items])

    asyncio.run(collect())
    return output


def with_beam(items=NUMBERS):
    import apache_beam as beam
    from apache_beam.runners.portability.fn_api_runner import FnApiRunner

    # Beam pickles its functions, so the sink finds its list again through a module.
    output = sys.modules["timing"].beam_output = []
    # The runner that works inside this process; the default one may download a binary.
    with beam.Pipeline(runner=FnApiRunner()) as pipeline:
        mapped = pipeline | beam.Create([items]) | beam.FlatMap(iter)
        for step in STEPS:
            mapped |= beam.Map(step)
        mapped | beam.Map(save_for_beam)
    return output


def save_for_beam(item):
    sys.modules["timing"].beam_output.append(item)


def with_tenacity():
    import tenacity

    retry = tenacity.retry(
        stop=tenacity.stop_after_attempt(4), retry=tenacity.retry_if_exception_type(TimeoutError)
    )
    return plain_loop(steps=[retry(step) for step in STEPS])


def deepcopy_per_node(step):
    def keeping(row):
        copy.deepcopy(row)
        return step(row)

    return keeping


def main(peers):
    def run(title, contenders, peer_contenders, **options):
        return compare(title, contenders | (peer_contenders if peers else {}), **options)

    print_machine()
    run(
        "Three sync transforms, 200,000 ints",
        {"plain loop": plain_loop, "npipeline": lambda: ours(NUMBERS, STEPS)},
        {
            "streamable": lambda: with_streamable(NUMBERS, STEPS),
            "Bytewax": with_bytewax,
            "reactivex": with_reactivex,
            "Beam": with_beam,
            "aiostream": lambda: with_aiostream(STEPS),
        },
    )
    listed = list(NUMBERS)
    compare(
        "The same, from a list instead of a range",
        {"plain loop": lambda: plain_loop(listed), "npipeline": lambda: ours(listed, STEPS)},
    )
    compare(
        "The same, from a generator",
        {
            "plain loop": lambda: plain_loop(n for n in NUMBERS),
            "npipeline": lambda: ours((n for n in NUMBERS), STEPS),
        },
    )
    run(
        "The same, async",
        {"plain await loop": await_loop, "npipeline": lambda: ours(NUMBERS, ASYNC_STEPS)},
        {"streamable": lambda: with_streamable(NUMBERS, ASYNC_STEPS)},
    )
    run(
        "The same, sync, with a retry policy on each",
        {"plain loop": plain_loop, "npipeline": lambda: ours(NUMBERS, STEPS, policy=RETRY)},
        {"tenacity": with_tenacity},
    )
    times = compare(
        "The same, inside composites",
        {
            "plain loop": plain_loop,
            "one level": lambda: ours(NUMBERS, STEPS, depth=1),
            "four levels": lambda: ours(NUMBERS, STEPS, depth=4),
            "one level, with policies": lambda: ours(NUMBERS, STEPS, depth=1, policy=RETRY),
            "four levels, with policies": lambda: ours(NUMBERS, STEPS, depth=4, policy=RETRY),
        },
    )
    for suffix in ("", ", with policies"):
        per_level = (times[f"four levels{suffix}"] - times[f"one level{suffix}"]) / 3 / len(NUMBERS)
        print(f"  each further level{suffix}: {per_level * 1e6:.2f} µs an item")
    rows = [dict.fromkeys("abcdefghij", number) for number in range(20_000)]
    compare(
        "20,000 ten-key dicts through three nodes with a retry policy",
        {
            "npipeline": lambda: ours(rows, [touch] * 3, policy=RETRY),
            "copy.deepcopy per node": lambda: plain_loop(rows, [deepcopy_per_node(touch)] * 3),
        },
    )
    calls = range(5000)
    run(
        "5,000 calls of 10 ms, 100 at once",
        {
            "bare asyncio workers": lambda: bare_workers(calls),
            "npipeline": lambda: ours(calls, [call], concurrency=100),
        },
        {"streamable": lambda: with_streamable(calls, [call], concurrency=100)},
        clock=time.perf_counter,
    )


if __name__ == "__main__":
    main(peers="--ours" not in sys.argv)
