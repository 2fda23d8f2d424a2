"""Runs the bare `PipelineRunner` in virtual time, and checks after each run that nothing outlived it."""

import asyncio
import selectors
import threading

import pytest

from npipeline import (
    Clock,
    InMemoryDeadLetterSink,
    PipelineContext,
    PipelineExecutionError,
    PipelineRunner,
    ResiliencePolicyBuilder,
    SinkNode,
)


class Deadlock(BaseException):
    """No task can run, and no timer or thread can wake one."""


class JumpingLoop(asyncio.SelectorEventLoop):
    """Jumps to its next timer. Time stands still while an executor job runs."""

    def __init__(self):
        self.now, self.jobs = 0.0, set()
        selector = selectors.SelectSelector()
        poll = selector.select

        def select(timeout):
            if timeout == 0:
                return []
            if self.jobs:
                return poll(0.05)
            if timeout is None:
                raise Deadlock
            self.now += timeout
            return []

        selector.select = select
        super().__init__(selector)

    def time(self):
        return self.now

    def run_in_executor(self, *arguments):
        job = super().run_in_executor(*arguments)
        self.jobs.add(job)
        job.add_done_callback(self.jobs.discard)
        return job


def now():
    return asyncio.get_running_loop().time()


class LoopClock(Clock):
    def monotonic(self):
        return now()


def in_virtual_time(coroutine):
    async def checked():
        threads = set(threading.enumerate())
        try:
            return await coroutine
        finally:
            assert asyncio.all_tasks() == {asyncio.current_task()}
            new_threads = set(threading.enumerate()) - threads
            assert [t.name for t in new_threads if t.name.startswith("npipeline")] == []

    loop = JumpingLoop()
    try:
        return loop.run_until_complete(checked())
    finally:
        loop.close()


def run_async(define, context=None, plugins=()):
    return PipelineRunner(clock=LoopClock(), plugins=plugins).run_async(define, context)


def run(define, context=None, plugins=(), **options):
    return in_virtual_time(run_async(define, context or PipelineContext(**options), plugins))


def run_failing(define, cause, node_id, **options):
    with pytest.raises(PipelineExecutionError) as raised:
        run(define, **options)
    assert (type(raised.value.__cause__), raised.value.node_id) == (cause, node_id)
    return raised.value


def on(*errors):
    return ResiliencePolicyBuilder().on(*errors)


def line(source, *middle, sink, **source_options):
    """A definition. Each of `middle` takes the builder, and adds a node."""

    def pipeline(b, context):
        first = b.add_source(source, "source", **source_options)
        b.connect(first, *(add(b) for add in middle), b.add_sink(sink, "sink"))

    return pipeline


def sub_pipeline(*middle, whole_stream=False):
    def child(b, context):
        first = b.add_composite_input(whole_stream=whole_stream)
        b.connect(first, *(add(b) for add in middle), b.add_composite_output())

    return child


def step(kind, *arguments, **options):
    """`step("transform", f, "name")` stands for `builder.add_transform(f, "name")`."""
    return lambda b: getattr(b, f"add_{kind}")(*arguments, **options)


class Place:
    """Runs `define(builder, source)`, which returns its last handle, at the root or in a child."""

    def __init__(self, nesting, tracked):
        self.nesting, self.tracked = nesting, tracked
        self.prefix = "" if nesting == "root" else "child::"
        self.output, self.letters = [], InMemoryDeadLetterSink()

    def run(self, items, define):
        self.report = run(self._pipeline(items, define), **self._options())
        return self.output

    def fail(self, items, define, cause, name):
        return run_failing(
            self._pipeline(items, define), cause, self.prefix + name, **self._options()
        )

    def node(self, name):
        return self.report.nodes[self.prefix + name]

    @property
    def dead(self):
        return [letter.item for letter in self.letters.letters]

    def _options(self):
        lineage = (lambda record: None) if self.tracked else None
        return {"dead_letter_sink": self.letters, "lineage_sink": lineage}

    def _pipeline(self, items, define):
        def child(b, context):
            first = b.add_composite_input(whole_stream=self.nesting == "whole")
            if self.nesting == "item":
                b.connect(first, first := b.add_stream_transform(everything, "everything"))
            b.connect(define(b, first), b.add_composite_output())

        async def everything(_):
            stream = items() if callable(items) else items
            if hasattr(stream, "__aiter__"):
                async for item in stream:
                    yield item
            else:
                for item in stream:
                    yield item

        def pipeline(b, context):
            last = b.add_source([None] if self.nesting == "item" else items, "source")
            if self.nesting == "root":
                last = define(b, last)
            else:
                b.connect(last, last := b.add_composite(child, "child"))
            b.connect(last, b.add_sink(self.output.append, "sink"))

        return pipeline


def chain(*steps):
    """A `define` for `Place` that puts steps in a line."""

    def define(b, source):
        handles = [add(b) for add in steps]
        b.connect(source, *handles)
        return handles[-1]

    return define


@pytest.fixture(
    params=[(nesting, tracked) for nesting in ("root", "whole", "item") for tracked in (0, 1)],
    ids=lambda param: f"{param[0]}-{'tracked' if param[1] else 'direct'}",
)
def place(request):
    return Place(*request.param)


class Failing:
    """`check(item)` raises once for each time that the item was listed."""

    def __init__(self, *items, error=OSError):
        self.left, self.error = list(items), error

    def check(self, item):
        if item in self.left:
            self.left.remove(item)
            raise self.error(item)
        return item


class Resource:
    """An item node that writes its life into `log`."""

    def __init__(self, log, name, work=lambda item: item, closing_takes=0):
        self.log, self.name, self.work, self.closing_takes = log, name, work, closing_takes

    async def __aenter__(self):
        self.log.append(f"enter {self.name}")

    async def __aexit__(self, kind, error, traceback):
        await asyncio.sleep(self.closing_takes)
        self.log.append(f"exit {self.name}" + (f" {kind.__name__}" if kind else ""))

    def __call__(self, item):
        return self.work(item)


class SourceResource(Resource):
    def __call__(self):
        return self.work()


class Collect(SinkNode):
    def __init__(self, limit=None):
        self.items, self.limit = [], limit

    async def consume(self, items, context):
        async for item in items:
            self.items.append(item)
            if len(self.items) == self.limit:
                return


def head(count):
    async def first_items(items):
        for _ in range(count):
            yield await anext(items)

    return first_items


async def pass_on(items):
    async for item in items:
        yield item


def discard(item):
    pass


def slow(seconds, work=lambda item: item):
    async def slow_node(item):
        await asyncio.sleep(seconds)
        return work(item)

    return slow_node


async def for_ever(*_):
    await asyncio.Event().wait()
