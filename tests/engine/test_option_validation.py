"""The options of workers and services, and what a checkpoint refuses."""

import pickle
from concurrent.futures import Executor
from contextlib import contextmanager, nullcontext

import pytest
from engine_kit import Drain, discard, identity, line, nest, on, passing, problems, step, sub

from npipeline import (
    CheckpointError,
    PipelineContext,
    PipelineRunner,
    PipelineValidationError,
    RateLimit,
    SinkNode,
    SourceNode,
    TransformNode,
)
from npipeline.extend import Participant

POOL = Executor()


async def fetch(item):
    return item


async def messages():
    yield 1


def rows():
    yield 1


def pages(*, position):
    return []


def acknowledge(item, fate):
    pass


class Feed:
    def __aiter__(self):
        return messages()


class Blocking(TransformNode):
    blocking = True

    def transform(self, item, context):
        return item


class AsyncAfterAll(Blocking):
    async def transform(self, item, context):
        return item


class Forgetful:
    def __call__(self, item):
        return item

    def snapshot(self):
        return 0


class Counting(Forgetful):
    def restore(self, state):
        pass


class CountingSource(Counting, SourceNode):
    def open_stream(self, context):
        return []


class CountingSink(Counting, Drain):
    pass


class Shipped(Participant, SinkNode):
    async def consume(self, items, context):
        pass


class Pipe(Shipped):
    def checkpoint_obstacle(self):
        return "it is a pipe. Use a file."

    def handle(self, letter, context):
        pass


class Deferring(Participant):
    defers_writes = True

    def __call__(self, item):
        pass


def source(node, name="x", **options):
    return lambda b, _: b.connect(b.add_source(node, name, **options), b.add_sink(discard))


def sink(node, **options):
    return lambda b, _: b.connect(b.add_source([]), b.add_sink(node, "x", **options))


def transform(node=identity, **options):
    return line([], step(node, "x", **options))


def stream(**options):
    return lambda builder: builder.add_stream_transform(passing, "x", **options)


def besides(definition, *actions):
    def define(builder, context):
        definition(builder, context)
        for action in actions:
            action(builder)

    return define


def in_child(definition, whole_stream=False, **options):
    child = besides(sub(whole_stream=whole_stream), lambda builder: definition(builder, None))
    return line([], nest(child, **options))


def resource(manager, name="client"):
    return lambda builder: builder.add_resource(manager, name)


def budget(**options):
    return besides(line([]), lambda builder: builder.set_error_budget(**options))


def two_sinks(node):
    def define(b, _):
        start = b.add_source([])
        b.connect(start, b.add_sink(node))
        b.connect(start, b.add_sink(node))

    return define


def batch(builder):
    return builder.add_batch(2)


REFUSED = [
    (transform(fetch, blocking=True), "blocking=True is for sync code"),
    (source(messages, blocking=True), "give what blocks to asyncio.to_thread()"),
    (source(Feed(), blocking=True), "this node is async"),
    (sink(Drain, blocking=True), "Remove the option, and give"),
    (transform(blocking=True, timeout=1), "cannot go with timeout="),
    (transform(blocking=True, concurrency=2), "means one thread"),
    (transform(blocking=True, executor=POOL), "cannot go with executor="),
    (line([], nest(sub(), blocking=True)), "Put it on the nodes in this composite"),
    (transform(Blocking, timeout=1), "cannot interrupt a sync call"),
    (transform(order_by="id", concurrency=2), "order_by: a value of type str is not callable"),
    (transform(order_by=fetch, concurrency=2), "Make it sync"),
    (sink(Drain, order_by=identity), "order_by= is for nodes that are called once per item"),
    (source([], max_in_flight=0), "max_in_flight must be a whole number, 1 or more"),
    (in_child(source([], max_in_flight=1)), "max_in_flight= cannot work in a sub-pipeline"),
    (source([], timeout=1), "cannot interrupt a sync read"),
    (source(rows, timeout=1), "Make the source an async generator"),
    (source([], rate_limit=5), "an instance of RateLimit"),
    (source(pages, on_restart="replay"), "Remove on_restart="),
    (sink(discard, stateless=True), "stateless=True is for nodes that read a whole stream"),
    (transform(stateless=True), "has no option stateless="),
    (besides(line([]), resource({})), "Wrap it in contextlib.nullcontext()"),
    (besides(line([]), resource(contextmanager(rows))), "Call it first"),
    (besides(line([]), resource("client", nullcontext())), "and then a name"),
    (besides(line([]), *[resource(nullcontext())] * 2), "already a resource 'client'"),
    (
        line([], nest(besides(sub(), resource(nullcontext())), executor=POOL)),
        "the resource 'client' would stay with the driver",
    ),
    (budget(), "Give count=, rate= or both"),
    (budget(count=-1), "count must be a whole number, 0 or more"),
    (budget(rate=5), "such as 0.05 for 5%"),
    (budget(rate=float("nan")), "rate must be a share"),
    (budget(rate=0.1, min_items=0), "min_items must be"),
]
ACCEPTED = [
    transform(blocking=True, concurrency=1),
    transform(order_by=identity, concurrency=2),
    source(rows, blocking=True, rate_limit=RateLimit(1), max_in_flight=1),
    *(source(node, timeout=1) for node in (messages, Feed(), lambda: messages(), CountingSource)),
    source(pages, on_restart="resume"),
    source([], on_settled=acknowledge, policy=on(OSError).retry(1).build()),
    sink(Drain, stateless=True),
    besides(in_child(besides(line([]), resource(nullcontext()))), resource(nullcontext())),
    budget(count=0, rate=0),
]
NOT_RESUMABLE = [
    (source(rows), "it does not say how to go on"),
    (source(rows, on_restart="resume"), "yield Position(value)"),
    (source(iter([]), on_restart="replay"), "can be read only once"),
    (line([], stream()), "or pass stateless=True"),
    (sink(Drain), "snapshot() and restore(state)"),
    (in_child(sink(Drain), whole_stream=True), "Node 'child::x'"),
    (sink(Pipe), "it is a pipe. Use a file."),
    (
        besides(line([], nest(sub(whole_stream=True))), lambda b: b.set_dead_letter_sink(Pipe())),
        "The dead-letter sink",
    ),
    (transform(Forgetful), "no restore(state)"),
    (transform(Counting, executor=POOL), "each worker has a copy"),
    (sink(Deferring, executor=POOL), "a number that only the driver knows"),
    (line([], batch, batch), "Node 'batch_2'"),
    (line([], batch, step(identity, "batch")), "Give it a name"),
    (line([], *[step(Counting, None)] * 2), "Node 'Counting_2'"),
    (two_sinks(Shipped), "Node 'Shipped_2'"),
    (besides(source([], None), lambda b: source([], None)(b, None)), "Node 'source_2'"),
    (line([], *[nest(sub(batch, whole_stream=True), None)] * 2), "Node 'sub_pipeline_2'"),
]
RESUMABLE = [
    *(source(node) for node in ([], range(3), pages, CountingSource)),
    source(rows, on_restart="replay"),
    source(messages, on_settled=acknowledge),
    line([], stream(stateless=True)),
    *(sink(node) for node in (CountingSink, Shipped, Deferring)),
    transform(executor=POOL),
    line([], *[step(identity, None)] * 2),
    two_sinks(discard),
    line([], *[nest(sub(batch, batch, stream(), step(Forgetful)), None)] * 2),
    in_child(source(rows)),
]


def build(definition, **options):
    return PipelineRunner().build(definition, PipelineContext(**options))


@pytest.mark.parametrize(("definition", "text"), REFUSED, ids=[text for _, text in REFUSED])
def test_an_option_that_cannot_work_is_refused_with_its_fix(definition, text):
    [problem] = problems(definition)

    assert text in problem


@pytest.mark.parametrize("definition", ACCEPTED)
def test_options_that_can_work_are_accepted(definition):
    assert build(definition).nodes


@pytest.mark.parametrize(
    ("definition", "blocking"),
    [
        (transform(Blocking), True),
        (transform(Blocking, blocking=False), False),
        (transform(Blocking, concurrency=2), False),
        (transform(Blocking, executor=POOL), False),
        (transform(AsyncAfterAll, timeout=1), False),
    ],
)
def test_a_class_that_blocks_by_default_gives_way_to_other_options(definition, blocking):
    assert build(definition).nodes[1].blocking is blocking


@pytest.mark.parametrize(("definition", "text"), NOT_RESUMABLE, ids=[t for _, t in NOT_RESUMABLE])
def test_what_could_not_be_resumed_is_refused_only_under_a_checkpoint(definition, text, tmp_path):
    assert build(definition).nodes

    with pytest.raises(CheckpointError) as caught:
        build(definition, checkpoint=tmp_path / "job.db")

    [problem] = pickle.loads(pickle.dumps(caught.value)).problems
    assert text in problem
    assert isinstance(caught.value, PipelineValidationError)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("definition", RESUMABLE)
def test_what_can_be_resumed_is_accepted(definition, tmp_path):
    assert build(definition, checkpoint=tmp_path / "job.db").nodes


def test_another_mistake_under_a_checkpoint_is_no_checkpoint_error(tmp_path):
    with pytest.raises(PipelineValidationError) as caught:
        build(transform(None), checkpoint=tmp_path / "job.db")

    assert not isinstance(caught.value, CheckpointError)
