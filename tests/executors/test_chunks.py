"""Items travel in chunks and classes by value, and neither may change what a run does."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from npipeline import (
    CircuitBreakerOptions,
    InMemoryDeadLetterSink,
    PipelineContext,
    PipelineExecutionError,
    PipelineRunner,
    PipelineValidationError,
    RateLimit,
    ResiliencePolicyBuilder,
    SinkNode,
    TransformNode,
)

SET_ASIDE = ResiliencePolicyBuilder().on_any().dead_letter().build()


class Recording(ThreadPoolExecutor):
    """Notes each chunk's length, and how many of its items the worker ran."""

    def __init__(self):
        super().__init__(1)
        self.sent, self.ran, self.replies = [], [], []

    def submit(self, function, chunk):
        def run_chunk():
            reply = function(chunk)
            if reply is not None and chunk.items:
                self.sent.append(len(chunk.items))
                self.ran.append(len(reply.results))
                self.replies += [packed for packed, _ in reply.results]
            return reply

        return super().submit(run_chunk)


@pytest.fixture
def pool():
    with Recording() as executor:
        yield executor


@pytest.fixture
def worker_time(monkeypatch):
    """What a worker sizes its chunks by moves only when a node calls `time.sleep`."""
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    monkeypatch.setattr(time, "sleep", lambda seconds: now.__setitem__(0, now[0] + seconds))


def run(source, add):
    output, letters = [], InMemoryDeadLetterSink(10_000)

    def pipeline(builder, context):
        builder.connect(builder.add_source(source), add(builder), builder.add_sink(output.append))

    PipelineRunner().run(pipeline, PipelineContext(dead_letter_sink=letters))
    return output, letters.letters


def transform(function, **options):
    return lambda builder: builder.add_transform(function, "work", **options)


def composite(add, **options):
    def child(builder, context):
        builder.connect(builder.add_composite_input(), add(builder), builder.add_composite_output())

    return lambda builder: builder.add_composite(child, "child", **options)


def either(in_composite, node, **options):
    return composite(transform(node), **options) if in_composite else transform(node, **options)


class Resource(contextlib.AbstractContextManager):
    def __exit__(self, *error):
        pass

    def __call__(self, item):
        return item


def test_a_stream_sink_that_each_chunk_would_open_anew_is_refused(pool):
    class File(SinkNode, Resource):
        async def consume(self, items, context):
            pass

    def child(builder, context):
        first = builder.add_composite_input()
        builder.connect(first, builder.add_composite_output())
        builder.connect(first, builder.add_sink(File, "audit"))

    with pytest.raises(PipelineValidationError, match=r"'child::audit'.*Move the sink"):
        run([1], lambda builder: builder.add_composite(child, "child", executor=pool))


@pytest.mark.parametrize("in_composite", [False, True])
def test_no_item_is_dropped_because_its_node_cannot_be_opened(pool, in_composite):
    class Unreachable(Resource):
        def __enter__(self):
            raise ConnectionError("down")

    with pytest.raises(PipelineExecutionError, match=r"down\n.*failed to open"):
        run(range(5), either(in_composite, Unreachable, executor=pool, policy=SET_ASIDE))


def test_opening_is_retried_and_then_the_items_own_error_can_drop_it(pool):
    class Late(Resource):
        entries = 0

        def __enter__(self):
            self.entries += 1
            if self.entries == 1:
                raise ConnectionError

        def __call__(self, item):
            raise ValueError

    policy = ResiliencePolicyBuilder().on(ConnectionError).retry(1, 0).on_any().dead_letter()
    _, [letter] = run([1], transform(Late, executor=pool, policy=policy.build()))
    assert type(letter.error) is ValueError


@pytest.mark.parametrize("in_composite", [False, True])
def test_one_restart_gives_an_item_a_new_session(pool, worker_time, in_composite):
    class Session(Resource):
        def __enter__(self):
            self.calls_left = 1

        def __call__(self, item):
            self.calls_left -= 1
            if self.calls_left < 0:
                raise PermissionError
            return item

    policy = ResiliencePolicyBuilder().on_any().restart(1, 0).build()
    output, _ = run(range(60), either(in_composite, Session, executor=pool, policy=policy))
    assert output == list(range(60))
    assert max(pool.ran) == 2 < max(pool.sent)


@pytest.mark.parametrize("in_composite", [False, True])
def test_an_open_breaker_spares_the_items_as_in_a_local_run(pool, in_composite):
    def down_from_200(item):
        if item >= 200:
            raise ConnectionError
        return item

    breaker = CircuitBreakerOptions(failure_threshold=3, when_open="reject")
    work = transform(
        down_from_200, executor=pool, concurrency=2, circuit_breaker=breaker, policy=SET_ASIDE
    )
    _, letters = run(range(400), composite(work, concurrency=50) if in_composite else work)
    assert sum(type(letter.error) is ConnectionError for letter in letters) in (3, 4)


def test_rate_limited_calls_do_not_gather_into_a_burst(pool):
    run(range(100), transform(abs, executor=pool, rate_limit=RateLimit(1000)))
    assert pool.sent == [1] * 100


@pytest.mark.parametrize("big", ["item", "result"])
def test_big_values_travel_in_small_chunks(pool, worker_time, big):
    text = "x" * 300_000
    source, work = ([text] * 500, len) if big == "item" else (range(500), lambda item: text)
    output, _ = run(source, transform(work, executor=pool))
    assert len(output) == 500
    assert max(pool.sent) <= 12  # three fit, and a reply doubles that until its results are seen


def test_a_chunk_whose_items_turn_slow_is_handed_back_and_each_runs_once(pool, worker_time):
    class Slowing:
        calls = 0

        def __call__(self, item):
            time.sleep(item >= 500)
            self.calls += 1
            return item, self.calls

    output, _ = run(range(600), transform(Slowing, executor=pool))
    assert [item for item, _ in output] == list(range(600))
    assert max(calls for _, calls in output) == 600
    assert pool.ran[-99:] == [1] * 99
    assert sum(pool.sent) > 600


def test_a_node_that_is_slow_to_open_still_gets_many_items_at_a_time(pool, worker_time):
    class Connection(Resource):
        def __enter__(self):
            time.sleep(1)

    run(range(500), transform(Connection, executor=pool))
    assert len(pool.sent) < 50


def test_sending_a_class_leaves_the_drivers_own_untouched(pool):
    saved = []

    class Row:
        def save(self):
            saved.append(self)

    [row], _ = run([Row()], transform(lambda row: row, executor=pool))
    row.save()
    assert saved == [row]


def test_a_nodes_methods_share_their_variables_and_results_do_not_carry_their_class(pool):
    from_enter = []

    class Row:
        def __init__(self, entries):
            self.entries = entries

    class Parse(TransformNode, Resource):
        def __enter__(self):
            from_enter.append(1)

        def transform(self, item, context):
            return Row(len(from_enter))

    [row], _ = run([1], transform(Parse, executor=pool))
    assert (type(row), row.entries) == (Row, 1)
    assert b"Row" not in pool.replies[0]


class Job:
    pass


def test_an_error_keeps_its_cause_and_parts_that_lead_back_to_it(pool):
    def fail(item):
        job = Job()
        job.error = error = ValueError(job)
        error.job = job
        raise error from KeyError(item)

    _, [letter] = run([1], transform(fail, executor=pool, policy=SET_ASIDE))
    assert letter.error.job.error is letter.error
    assert repr(letter.error.__cause__) == "KeyError(1)"


def test_an_error_that_cannot_travel_fails_its_item_alone(pool):
    class Stubborn(Exception):
        def __reduce__(self):
            return Stubborn, (threading.Lock(),)

    def fail_for_two(item):
        if item == 2:
            raise Stubborn("no")
        return item

    output, [letter] = run([1, 2, 3], transform(fail_for_two, executor=pool, policy=SET_ASIDE))
    assert output == [1, 3]
    assert str(letter.error).startswith("Stubborn: no cannot be sent from the worker")


def test_a_pool_that_was_shut_down_is_named_as_a_cause(pool):
    pool.shutdown()
    with pytest.raises(PipelineExecutionError, match="executor of 'work' has not been shut down"):
        run([1], transform(abs, executor=pool, policy=SET_ASIDE))
