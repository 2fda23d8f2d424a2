"""Small pipelines for the engine's tests. They run on the plain runner, fast paths included."""

import asyncio
from random import Random

import pytest

from npipeline import (
    Clock,
    PipelineContext,
    PipelineExecutionError,
    PipelineRunner,
    PipelineValidationError,
    ResiliencePolicyBuilder,
    SinkNode,
)


class SkippingClock(Clock):
    """Notes each wait, and jumps over it."""

    def __init__(self):
        self.time = 0.0
        self.waits = []

    def monotonic(self):
        return self.time

    async def sleep(self, seconds):
        self.waits.append(seconds)
        self.time += seconds
        await asyncio.sleep(0)


def on(*errors):
    return ResiliencePolicyBuilder().on(*errors)


def discard(item):
    pass


def identity(item):
    return item


class Drain(SinkNode):
    async def consume(self, items, context):
        async for _ in items:
            pass


async def passing(items):
    async for item in items:
        yield item


def step(node, name="step", **options):
    return lambda builder: builder.add_transform(node, name, **options)


def nest(definition, name="child", **options):
    return lambda builder: builder.add_composite(definition, name, **options)


def sub(*steps, whole_stream=False):
    def sub_pipeline(builder, context):
        builder.connect(
            builder.add_composite_input(whole_stream=whole_stream),
            *(add(builder) for add in steps),
            builder.add_composite_output(),
        )

    return sub_pipeline


def line(items, *steps, sink=discard):
    def main(builder, context):
        builder.connect(
            builder.add_source(items, "read"),
            *(add(builder) for add in steps),
            builder.add_sink(sink, "save"),
        )

    return main


def run(definition, context=None, *, plugins=(), clock=None, seed=0, **context_options):
    runner = PipelineRunner(plugins=plugins, clock=clock or SkippingClock(), random=Random(seed))
    return runner.run(definition, context or PipelineContext(**context_options))


def output(items, /, *steps, **options):
    saved = []
    run(line(items, *steps, sink=saved.append), **options)
    return saved


def failure(definition, context=None, **options):
    with pytest.raises(PipelineExecutionError) as caught:
        run(definition, context, **options)
    return caught.value


def problems(definition, runner=None, **context_options):
    with pytest.raises(PipelineValidationError) as caught:
        (runner or PipelineRunner()).build(definition, PipelineContext(**context_options))
    return caught.value.problems


class Flaky:
    """Raises each of `errors` in turn, where None passes the item on, and then passes all."""

    def __init__(self, *errors):
        self.errors = list(errors)
        self.calls = []

    def __call__(self, item):
        self.calls.append(item)
        error = self.errors.pop(0) if self.errors else None
        if error is not None:
            raise error
        return item


def refusing(*bad, error=ValueError):
    def refuse(item):
        if item in bad:
            raise error("refused")
        return item

    return refuse
