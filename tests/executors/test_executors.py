import asyncio
import contextlib
import functools
import itertools
import multiprocessing
import os
import signal
import threading
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass

import pytest
from loopback_cluster import cluster
from remote_nodes import Rejected, die_once_at, square_but_not_sevens

from npipeline import (
    CancellationToken,
    CircuitBreakerOptions,
    CompositeContextConfiguration,
    CompositeContextKeys,
    ExecutorError,
    InMemoryDeadLetterSink,
    PipelineCancelledError,
    PipelineContext,
    PipelineExecutionError,
    PipelineRunner,
    PipelineValidationError,
    ResiliencePolicyBuilder,
    SinkNode,
)

SET_ASIDE = ResiliencePolicyBuilder().on_any().dead_letter().build()
INHERIT = CompositeContextConfiguration.INHERIT_ALL


def process_pool():
    return ProcessPoolExecutor(2, multiprocessing.get_context("spawn"))


@pytest.fixture(scope="module")
def processes():
    with process_pool() as pool:
        yield pool


@pytest.fixture(scope="module")
def dask(tmp_path_factory):
    with cluster(2, tmp_path_factory.mktemp("dask")) as (client, _):
        yield client.get_executor()


@pytest.fixture
def thread():
    """Values are sent to it as to any executor, and coverage can see it work."""
    with ThreadPoolExecutor(1) as pool:
        yield pool


@pytest.fixture(params=["thread", "processes", "dask"])
def executor(request):
    return request.getfixturevalue(request.param)


def run(source, add, on_settled=None, **context_options):
    """source -> the node that `add` gives -> a list. Returns the list, the letters and the report."""
    output, letters = [], InMemoryDeadLetterSink()

    def pipeline(builder, context):
        read = builder.add_source(source, "read", on_settled=on_settled)
        builder.connect(read, add(builder), builder.add_sink(output.append, "save"))

    context = PipelineContext(dead_letter_sink=letters, **context_options)
    return output, letters.letters, PipelineRunner().run(pipeline, context)


def transform(function, **options):
    return lambda builder: builder.add_transform(function, "work", **options)


def composite(*adders, **options):
    def child(builder, context):
        steps = [add(builder) for add in adders]
        builder.connect(builder.add_composite_input(), *steps, builder.add_composite_output())

    return lambda builder: builder.add_composite(child, "child", **options)


def test_order_policies_and_counts_are_as_in_a_local_run(executor):
    def outcome(**options):
        retry = ResiliencePolicyBuilder().on(Rejected)
        policy = retry.retry(1, lambda failure: failure.error.retry_after, "dead_letter").build()
        output, letters, report = run(
            range(300), transform(square_but_not_sevens, policy=policy, **options)
        )
        return (
            output,
            sorted((each.item, str(each.error), each.retry_count) for each in letters),
            report.nodes,
        )

    assert outcome(executor=executor) == outcome()


def test_a_whole_composite_behaves_as_in_a_local_run(executor):
    def scale(number, context):
        context.parameters["seen"].append(number)
        parent = context.properties[CompositeContextKeys.PARENT_NODE_ID]
        return number * context.parameters["factor"], len(context.parameters["seen"]), parent

    def outcome(**options):
        child = composite(
            lambda b: b.add_flat_map(lambda n: [n, n + 1]),
            lambda b: b.add_filter(lambda n: n % 5),
            transform(square_but_not_sevens, policy=SET_ASIDE),
            lambda b: b.add_transform(lambda n: n + 0 * (1 // (n - 64)), "fails_for_eight"),
            lambda b: b.add_transform(scale),
            policy=SET_ASIDE,
            context_configuration=INHERIT,
            **options,
        )
        fates, lineage, parameters = {}, [], {"factor": 2, "seen": [], "pool": executor}
        output, letters, report = run(
            range(40), child, fates.__setitem__, parameters=parameters, lineage_sink=lineage.append
        )
        assert parameters["seen"] == []
        places = sorted((each.item, each.origin_node_id, each.decision_node_id) for each in letters)
        return (
            output,
            places,
            report.nodes,
            fates,
            {record.index: record.path for record in lineage},
        )

    assert outcome(executor=executor) == outcome()


def test_equal_chunks_all_run(executor, tmp_path):
    def note(item):
        with (tmp_path / "calls").open("a") as file:
            file.write(item)

    run(["x"] * 50, transform(note, executor=executor))
    assert (tmp_path / "calls").read_text() == "x" * 50


def test_the_work_is_done_elsewhere_and_errors_show_the_workers_lines(processes):
    output, _, _ = run([1], transform(lambda item: os.getpid(), executor=processes))
    assert output != [os.getpid()]
    with pytest.raises(PipelineExecutionError, match="'child::work' failed: Rejected") as raised:
        run([7], composite(transform(square_but_not_sevens), executor=processes))
    assert "in square_but_not_sevens" in raised.value.__cause__.__notes__[0]


def test_local_classes_and_shared_objects_come_back_as_themselves(executor):
    @dataclass
    class Row:
        table: dict

    table = {"big": True}
    output, _, _ = run(
        [Row(table)], transform(lambda row: Row(row.table), executor=executor), shared=[table]
    )
    assert output == [Row(table)]
    assert output[0].table is table


def test_chunks_grow_and_a_bounded_number_is_in_flight(thread):
    class Counting(Executor):
        def __init__(self):
            self.futures, self.most = [], 0

        def submit(self, *arguments):
            self.most = max(self.most, 1 + sum(not future.done() for future in self.futures))
            self.futures.append(thread.submit(*arguments))
            return self.futures[-1]

    counting = Counting()
    output, _, _ = run(range(2000), transform(abs, executor=counting, concurrency=3))
    assert output == list(range(2000))
    assert counting.most <= 3
    assert len(counting.futures) < 500


def test_an_item_or_result_that_cannot_travel_fails_alone(thread):
    def lock_for_two(item):
        return threading.Lock() if item == 2 else item

    output, letters, _ = run(
        [1, 2, threading.Lock(), 4], transform(lock_for_two, executor=thread, policy=SET_ASIDE)
    )
    assert output == [1, 4]
    assert sorted(str(letter.error)[:25] for letter in letters) == [
        "Its result cannot be sent",
        "The item cannot be sent t",
    ]


def test_errors_keep_their_type_and_what_can_travel(thread):
    class Refused(OSError):
        def __init__(self):
            super().__init__(111, "refused")

    def fail(kind):
        raise [Refused(), FileNotFoundError(2, "gone", "a.txt"), KeyError(threading.Lock())][kind]

    _, letters, _ = run(range(3), transform(fail, executor=thread, policy=SET_ASIDE, concurrency=1))
    refused, gone, key = (letter.error for letter in letters)
    assert (type(refused), refused.errno, gone.filename, type(key)) == (
        Refused,
        111,
        "a.txt",
        KeyError,
    )


def test_what_cannot_be_sent_is_refused_by_name_before_the_first_item(thread):
    lock, read = threading.Lock(), []
    items = (read.append(number) for number in range(3))
    with pytest.raises(
        PipelineValidationError, match="Node 'child::work' cannot be sent to a worker"
    ):
        run(items, composite(transform(lambda item: lock), executor=thread))
    with pytest.raises(PipelineValidationError, match=r"'work' would see items\['lock'\]"):
        run(items, transform(lambda item, context: item, executor=thread), items={"lock": lock})
    assert read == []


def test_a_node_that_a_worker_cannot_load_fails_before_the_first_item(thread):
    class Unloadable:
        def __call__(self, item):
            return item

        def __reduce__(self):
            return __import__, ("only_on_the_driver",)

    with pytest.raises(
        PipelineExecutionError, match=r"'work' failed.*could not load it.*only_on_the"
    ) as raised:
        run([1], transform(Unloadable(), executor=thread, policy=SET_ASIDE))
    assert raised.value.report.nodes["read"].received == 0


def test_options_that_cannot_work_with_an_executor_are_refused(thread):
    class Whole(SinkNode):
        async def consume(self, items, context):
            pass

    def pipeline(builder, context):
        nested = composite(transform(abs, executor=thread), executor=thread)(builder)
        wrong = builder.add_transform(abs, executor="processes")
        builder.connect(
            builder.add_source([1]), nested, wrong, builder.add_sink(Whole, executor=thread)
        )

    with pytest.raises(PipelineValidationError) as raised:
        PipelineRunner().run(pipeline)
    for text in ("cannot have an executor too", "instance of Executor", "reads the whole stream"):
        assert text in str(raised.value)


def test_a_sink_that_would_fill_a_copy_of_a_list_is_refused(thread):
    def pipeline(builder, context):
        builder.connect(builder.add_source([1]), builder.add_sink([].append, executor=thread))

    with pytest.raises(PipelineValidationError, match="would fill a copy of its list"):
        PipelineRunner().run(pipeline)


def test_a_node_is_entered_on_the_worker_and_closed_before_its_items_settle(thread, tmp_path):
    class Buffered:
        def __enter__(self):
            self.file = (tmp_path / "saved").open("a")

        def __exit__(self, *error):
            self.file.close()

        def __call__(self, item):
            self.file.write(item)

    def pipeline(builder, context):
        on_disk = lambda item, fate: settled.append(item in (tmp_path / "saved").read_text())  # noqa: E731
        read = builder.add_source(list("abcdef"), on_settled=on_disk)
        builder.connect(read, builder.add_sink(Buffered, executor=thread))

    settled = []
    PipelineRunner().run(pipeline)
    assert settled == [True] * 6


def test_a_failure_to_close_on_the_worker_passes_every_policy(thread):
    class Unflushable(contextlib.AbstractContextManager):
        def __exit__(self, *error):
            raise OSError("disk full")

        def __call__(self, item):
            return item

    with pytest.raises(PipelineExecutionError, match="'child::work' failed: OSError: disk full"):
        run([1, 2], composite(transform(Unflushable), executor=thread, policy=SET_ASIDE))


def test_a_breaker_in_a_child_lasts_from_chunk_to_chunk(thread):
    breaker = CircuitBreakerOptions(failure_threshold=3, when_open="reject")
    child = composite(
        transform(lambda item: 1 / 0, circuit_breaker=breaker), executor=thread, policy=SET_ASIDE
    )
    _, letters, report = run(range(20), child)
    assert sum(isinstance(letter.error, ZeroDivisionError) for letter in letters) == 3
    assert report.nodes["child::work"].circuit_opens == 1


def test_a_timeout_runs_on_the_worker(thread):
    async def hang_on_two(item):
        return await asyncio.Event().wait() if item == 2 else item

    output, letters, _ = run(
        [1, 2, 3], transform(hang_on_two, executor=thread, timeout=0.01, policy=SET_ASIDE)
    )
    assert (output, [type(letter.error) for letter in letters]) == ([1, 3], [TimeoutError])


def test_a_worker_reads_the_context_and_a_write_is_never_lost_silently(thread):
    def reads_define_time_context(builder, context):
        work = builder.add_transform(lambda item: context.parameters["k"], executor=thread)
        builder.connect(builder.add_source([1]), work, builder.add_sink(output.append))

    output = []
    PipelineRunner().run(reads_define_time_context, PipelineContext({"k": 5}))
    assert output == [5]
    with pytest.raises(PipelineExecutionError, match="wrote to its context"):
        run([1], transform(lambda item, context: context.items.update(n=1), executor=thread))
    with pytest.raises(PipelineExecutionError, match="state_manager stays with the driver"):
        run(
            [1],
            transform(lambda item, context: context.state_manager.get(1), executor=thread),
            state_manager={},
        )


def test_a_worker_can_stop_or_cancel_the_run(thread):
    stopping = transform(lambda item, context: context.request_stop(), executor=thread)
    output, _, report = run(itertools.count(), stopping)
    assert report.stopped
    assert len(output) == report.nodes["read"].emitted
    cancelling = transform(lambda item, context: context.cancellation_token.cancel())
    with pytest.raises(PipelineCancelledError):
        run(itertools.count(), composite(cancelling, executor=thread))


def test_cancellation_withdraws_the_chunks_that_wait(thread):
    token, waiting = CancellationToken(), []

    class Stuck(Executor):
        def submit(self, function, chunk):
            if not chunk.items:
                return thread.submit(function, chunk)
            waiting.append(Future())
            token.cancel()
            return waiting[-1]

    with pytest.raises(PipelineCancelledError):
        run(range(100), transform(abs, executor=Stuck()), cancellation_token=token)
    assert {future.cancelled() for future in waiting} == {True}


def test_a_pool_that_breaks_after_chunks_were_withdrawn_shuts_down_cleanly(monkeypatch):
    token, futures, crashes = CancellationToken(), [], []
    monkeypatch.setattr(threading, "excepthook", crashes.append)

    class Breaking(ProcessPoolExecutor):
        def submit(self, function, chunk):
            futures.append(super().submit(function, chunk))
            if len(futures) == 8:
                # Once the pool's queue is full, it no longer clears cancelled futures away.
                while not futures[3].running():
                    super().submit(int)
                futures[-1].add_done_callback(self.kill_workers)
                token.cancel()
            return futures[-1]

        def kill_workers(self, future):
            for worker in self._processes.values():
                worker.kill()

    with Breaking(1, multiprocessing.get_context("spawn")) as pool:
        stuck = transform(lambda item: signal.pause(), executor=pool, concurrency=8)
        with pytest.raises(PipelineCancelledError):
            run(range(100), stuck, cancellation_token=token)

    assert futures[7].cancelled()
    assert crashes == []


def test_a_broken_process_pool_is_a_clear_failure_past_every_policy(tmp_path):
    work = functools.partial(die_once_at, tmp_path / "died", 20)
    with (
        process_pool() as pool,
        pytest.raises(PipelineExecutionError, match="BrokenProcessPool") as raised,
    ):
        run(range(100), transform(work, executor=pool, policy=SET_ASIDE))
    assert isinstance(raised.value.__cause__, ExecutorError)
    assert raised.value.report.nodes["work"].dead_lettered == 0


def test_every_item_is_delivered_once_when_a_dask_worker_is_killed(tmp_path):
    work = transform(functools.partial(die_once_at, tmp_path / "died", 300))
    with cluster(2, tmp_path) as (client, workers):
        output, _, report = run(range(1000), composite(work, executor=client.get_executor()))
        assert [worker.poll() for worker in workers].count(-9) == 1
    assert output == list(range(1000))
    assert report.nodes["child::work"].emitted == 1000


def test_the_harness_runs_executors_in_process_unless_asked(pipeline_harness, processes):
    def pipeline(builder, context):
        retry = ResiliencePolicyBuilder().on_any().retry(1, 3600).build()
        child = composite(transform(lambda item: os.getpid(), policy=retry), executor=processes)
        builder.connect(builder.add_source([1]), child(builder), builder.add_sink(print))

    harness = pipeline_harness(pipeline).with_mock_sinks()
    result = harness.with_fault("child::work", expect="retry").run().should_output([os.getpid()])
    assert result.duration == 3600
    assert harness.with_real_executors().run().should_lose_nothing().output != [os.getpid()]
    harness.with_real_executors().with_mock_composite(
        "child", lambda item: os.getpid()
    ).run().should_output([os.getpid()])
