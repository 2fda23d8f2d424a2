"""The generated loop and the general step must agree, since tests take one and production the other."""

import asyncio
import dataclasses
import functools
import logging
import types
from random import Random
from unittest.mock import AsyncMock, MagicMock

import pytest
from runtime_kit import Failing, line, on, run, run_failing, step, sub_pipeline

from npipeline import (
    CircuitBreakerOptions,
    InMemoryDeadLetterSink,
    NodeWatcher,
    PipelineExecutionError,
    ResiliencePolicyBuilder,
    hookimpl,
)
from npipeline.extend import when_committed


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    code: int


class Empty(Exception):
    def __len__(self):
        return 0


class Later:
    def __init__(self, value):
        self.value = value

    def __await__(self):
        return asyncio.sleep(0, self.value).__await__()


class Queue:
    async def __or__(self, number):
        return number + 1

    def __eq__(self, number):
        return Later(number % 2)

    def __getitem__(self, number):
        return Later(number)


@types.coroutine
def generator_based(number):
    yield
    return number + 2


async def raising(error, number):
    if number % 3 == 0:
        raise error
    return number


def sync_raising(error, number):
    if number % 3 == 1:
        raise error
    return number


def in_future(number):
    future = asyncio.get_running_loop().create_future()
    future.set_result(number)
    return future


class Unsure:
    def __bool__(self):
        raise ValueError


def functions():
    queue, errors = Queue(), [Frozen(1), Empty(), OSError(), ExceptionGroup("all", [OSError()])]
    return [
        abs,
        int,
        lambda n: queue | n,
        lambda n: queue == n,
        lambda n: queue[n],
        lambda n: Later(n) if n % 2 else n,
        lambda n: Later(n) if n > 290 else n,
        lambda n: generator_based(n),
        lambda n, context: n + len(context.parameters),
        lambda n, *, context: n,
        in_future,
        AsyncMock(side_effect=lambda n: n),
        MagicMock(side_effect=lambda n: n + 1),
        functools.partial(asyncio.sleep, 0),
        functools.partial(sync_raising, StopIteration()),
        *(functools.partial(raising, error) for error in errors),
        *(functools.partial(sync_raising, error) for error in errors),
    ]


def draw_step(random, depth=0):
    function, options = random.choice(functions()), {}
    rules = ResiliencePolicyBuilder().on(Exception)
    if random.random() < 0.8:
        ending = random.choice(["skip", "dead_letter"])
        options["policy"] = rules.retry(random.randrange(2), backoff=0, then=ending).build()
    if random.random() < 0.2:
        options["circuit_breaker"] = CircuitBreakerOptions(2, 1, max_open_duration=None)
    if random.random() < 0.3:
        options["idempotent"] = False
    kind = random.choice(["transform", "transform", "filter", "flat_map", "composite"])
    if kind == "composite" and depth < 2:
        child = sub_pipeline(*(draw_step(random, depth + 1) for _ in range(2)))
        return step(kind, child, **options)
    if kind == "flat_map":
        function = random.choice(
            [lambda n: [n, n], lambda n: Later([n]), lambda n: iter([n] * (n % 2)), lambda n: n]
        )
    elif kind == "filter" and random.random() < 0.2:
        function = lambda n: Unsure() if n % 5 == 0 else n % 3  # noqa: E731
    return step("transform" if kind == "composite" else kind, function, **options)


class Watching:
    @hookimpl
    def npipeline_watch_node(self):
        return NodeWatcher()


def outcome(seed, **how):
    random, saved, acknowledged, letters = Random(seed), [], [], InMemoryDeadLetterSink(9999)
    middle = [draw_step(random) for _ in range(random.randint(1, 4))]
    items = random.choice([range(8), [3, 1, 2], range(300)])
    options = {"on_settled": lambda *pair: acknowledged.append(pair)} if seed % 2 else {}
    pipeline = line(items, *middle, sink=saved.append, **options)
    try:
        report, error = run(pipeline, dead_letter_sink=letters, logger=QUIET, **how), None
    except PipelineExecutionError as raised:
        report, error = raised.report, (raised.node_id, type(raised.__cause__))
    dead = [(each.item, each.origin_node_id, type(each.error)) for each in letters.letters]
    return saved, acknowledged, dead, error, report.nodes


QUIET = logging.Logger("quiet", logging.CRITICAL)


@pytest.mark.parametrize("first_seed", range(0, 160, 40))
def test_every_path_gives_the_same_outputs_letters_fates_and_counts(first_seed):
    for seed in range(first_seed, first_seed + 40):
        generated = outcome(seed)
        assert outcome(seed, plugins=[Watching()]) == generated, seed
        assert outcome(seed, lineage_sink=id) == generated, seed


@pytest.mark.parametrize("plugins", [[], [Watching()]])
@pytest.mark.parametrize("depth", [1, 2])
def test_a_child_of_one_output_may_drop_its_item_at_any_attempt(plugins, depth):
    check, saved = Failing(2, 3), []
    child = sub_pipeline(step("transform", check.check), step("filter", lambda n: n % 2))
    if depth == 2:
        child = sub_pipeline(step("composite", child))
    composite = step("composite", child, "child", policy=on(OSError).retry(1, backoff=0).build())

    report = run(line(range(1, 6), composite, sink=saved.append), plugins=plugins)

    counts = report.nodes["child"]
    assert (saved, counts.received, counts.emitted, counts.retries) == ([1, 3, 5], 5, 3, 2)


@pytest.mark.parametrize("plugins", [[], [Watching()]])
def test_a_child_whose_work_cannot_be_saved_has_emitted_nothing(plugins):
    async def defer(number, context):
        await when_committed(context, lambda: 1 / 0)

    pipeline = line(
        [1], step("composite", sub_pipeline(step("transform", defer)), "child"), sink=id
    )

    error = run_failing(pipeline, ZeroDivisionError, "child", plugins=plugins)

    assert error.report.nodes["child"].emitted == 0
