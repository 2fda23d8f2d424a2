"""Entering and exiting nodes, and cancellation in every form."""

import asyncio
import itertools
import threading
from contextlib import suppress

import pytest
from runtime_kit import (
    Collect,
    Failing,
    Resource,
    SourceResource,
    chain,
    discard,
    for_ever,
    in_virtual_time,
    line,
    now,
    on,
    pass_on,
    run,
    run_async,
    run_failing,
    slow,
    step,
    sub_pipeline,
)

from npipeline import (
    CancellationToken,
    InMemoryDeadLetterSink,
    PipelineCancelledError,
    PipelineContext,
    PipelineRunner,
)

HANDLE_ALL = on(Exception).retry(3, backoff=0, then="dead_letter").build()


def three_resources(log, middle=None, items=(1, 2), **options):
    child = sub_pipeline(step("transform", middle or Resource(log, "middle"), "middle", **options))
    source = SourceResource(log, "source", lambda: items)
    return line(source, step("composite", child, "child"), sink=Resource(log, "sink"))


OPENING = ["enter sink", "enter middle", "enter source"]


def exits(error):
    return [f"exit {name} {error}".strip() for name in ("source", "middle", "sink")]


@pytest.mark.parametrize("items", [[], [1, 2]])
def test_nodes_open_once_downstream_first_and_close_upstream_first(items):
    log = []

    run(three_resources(log, items=items))

    assert log == OPENING + exits("")


def test_every_node_is_exited_with_the_error_and_none_can_swallow_it():
    class Swallowing:
        def __enter__(self):
            log.append("enter middle")

        def __exit__(self, kind, *_):
            log.append(f"exit middle {kind.__name__}")
            return True

        def __call__(self, item):
            raise OSError

    log = []

    report = run_failing(three_resources(log, Swallowing()), OSError, "child::middle").report

    assert log == OPENING + exits("OSError")
    statuses = [report.nodes[name].status for name in ("source", "child", "child::middle", "sink")]
    assert statuses == ["cancelled", "failed", "failed", "cancelled"]


class Reluctant(Resource):
    def __init__(self, log, refusals):
        super().__init__(log, "middle")
        self.failing = Failing(*[None] * refusals)

    async def __aenter__(self):
        self.failing.check(None)
        await super().__aenter__()


@pytest.mark.parametrize("policy", [None, on(OSError).skip().build()])
def test_a_node_that_fails_to_open_is_not_exited_but_those_before_it_are(policy):
    log = []

    run_failing(three_resources(log, Reluctant(log, 1), policy=policy), OSError, "child::middle")

    assert log == ["enter sink", "exit sink OSError"]


@pytest.mark.parametrize("action", ["retry", "restart"])
def test_opening_is_under_the_nodes_policy(action):
    log, policy = [], getattr(on(OSError), action)(2, backoff=5).build()

    assert run(three_resources(log, Reluctant(log, 2), policy=policy)).duration == 10
    assert log == OPENING + exits("")


class CannotClose(Resource):
    async def __aexit__(self, *_):
        raise PermissionError


def test_an_error_in_closing_is_past_the_policy_and_later_nodes_see_it():
    log = []
    pipeline = three_resources(log, CannotClose(log, "middle"), policy=on(OSError).retry(3).build())

    run_failing(pipeline, PermissionError, "child::middle")

    assert log == [*OPENING, "exit source", "exit sink PermissionError"]


def test_an_error_in_closing_does_not_replace_the_first_error(caplog):
    pipeline = line([0], step("transform", lambda n: 1 / n, "divide"), sink=CannotClose([], ""))

    report = run_failing(pipeline, ZeroDivisionError, "divide").report

    assert report.nodes["sink"].status == "failed"
    assert "'sink' also failed" in caplog.text


def test_an_error_in_closing_a_sources_generator_fails_the_run():
    def read(context):
        try:
            context.request_stop()
            yield 1
        finally:
            raise PermissionError

    run_failing(line(read, sink=discard), PermissionError, "source")


SHAPES = {
    "line": [step("transform", abs)],
    "flat map": [step("flat_map", lambda n: [n, n])],
    "threads": [step("transform", abs, concurrency=2)],
    "stream": [step("stream_transform", pass_on)],
    "batch": [step("batch", 3)],
    "child": [step("composite", sub_pipeline(step("batch", 1)))],
    "whole": [step("composite", sub_pipeline(whole_stream=True))],
}


@pytest.mark.parametrize("middle", SHAPES.values(), ids=SHAPES)
@pytest.mark.parametrize("lineage", [None, discard], ids=["direct", "tracked"])
def test_a_token_from_another_thread_ends_an_endless_sync_run(middle, lineage):
    token, letters = CancellationToken(), InMemoryDeadLetterSink()
    thread = threading.Thread(target=token.cancel)
    context = PipelineContext(
        cancellation_token=token,
        resilience_policy=HANDLE_ALL,
        dead_letter_sink=letters,
        lineage_sink=lineage,
    )
    pipeline = line(itertools.count(), *middle, sink=lambda _: thread.ident or thread.start())

    with pytest.raises(PipelineCancelledError) as raised:
        in_virtual_time(PipelineRunner().run_async(pipeline, context))
    thread.join()

    nodes = raised.value.report.nodes.values()
    assert {(node.status, node.retries) for node in nodes} == {("cancelled", 0)}
    assert letters.letters == []


@pytest.mark.parametrize("middle", SHAPES.values(), ids=SHAPES)
async def test_cancelling_the_task_ends_an_endless_sync_run(middle):
    pipeline = line(itertools.count(), *middle, sink=lambda _: task.cancelling() or task.cancel())
    before, task = asyncio.all_tasks(), asyncio.create_task(PipelineRunner().run_async(pipeline))

    with pytest.raises(asyncio.CancelledError):
        await task

    assert asyncio.all_tasks() == before


def cancelled_at(seconds, pipeline, how="token", **options):
    """The time at which the run has ended."""
    context = PipelineContext(**options)

    async def main():
        task = asyncio.create_task(run_async(pipeline, context))
        for moment in seconds:
            cancel = context.cancellation_token.cancel if how == "token" else task.cancel
            asyncio.get_running_loop().call_later(moment, cancel)
        with pytest.raises(PipelineCancelledError if how == "token" else asyncio.CancelledError):
            await task
        return now()

    return in_virtual_time(main())


async def swallow(item):
    with suppress(asyncio.CancelledError):
        await for_ever()
    return item


async def translate(item):
    await swallow(item)
    raise OSError


@pytest.mark.parametrize("how", ["token", "task"])
@pytest.mark.parametrize("options", [{}, {"concurrency": 2}, {"timeout": 100}])
@pytest.mark.parametrize("work", [for_ever, swallow, translate, lambda _: 1 / 0])
def test_cancellation_reaches_every_level_and_no_policy(how, options, work):
    class Node(Resource):
        async def __call__(self, item):
            calls.append(item)
            return await work(item)

    log, calls, letters = [], [], InMemoryDeadLetterSink()
    policy = on(Exception).retry(1, backoff=50, then="dead_letter").build()
    pipeline = three_resources(log, Node(log, "middle"), policy=policy, **options)

    assert cancelled_at([5], pipeline, how, dead_letter_sink=letters) == 5
    assert (calls, letters.letters) == ([1], [])
    assert log == OPENING + exits("CancelledError")


def test_a_node_that_swallows_its_cancellation_does_not_then_wait_on_a_full_edge():
    class Stalled(Collect):
        async def consume(self, items, context):
            await for_ever()

    async def work(n):
        return await swallow(n) if n == 63 else n

    assert cancelled_at([5], line(range(99), step("transform", work), sink=Stalled())) == 5


async def swallowing_stream(items):
    async for item in items:
        yield await swallow(item)


@pytest.mark.parametrize(
    "middle",
    [
        step("aggregate", initial=0, accumulate=max, key=swallow),
        step("aggregate", initial=0, accumulate=lambda _, n: swallow(n)),
        step("stream_transform", swallowing_stream),
    ],
)
def test_an_operator_whose_function_swallows_its_cancellation_still_ends(middle):
    async def one_then_silence():
        yield 1
        await for_ever()

    assert cancelled_at([5], line(one_then_silence, middle, sink=discard)) == 5


def test_a_token_cancelled_beforehand_opens_nothing():
    log, token = [], CancellationToken()
    token.cancel()

    with pytest.raises(PipelineCancelledError):
        run(three_resources(log), cancellation_token=token)

    assert log == []


def test_raise_if_cancelled_in_a_node_is_a_cancellation():
    def work(item, context):
        context.cancellation_token.cancel()
        context.cancellation_token.raise_if_cancelled()

    with pytest.raises(PipelineCancelledError) as raised:
        run(line([1], sink=work), resilience_policy=on(Exception).skip().build())

    assert raised.value.report.nodes["sink"].skipped == 0


@pytest.mark.parametrize("restarting", [False, True])
@pytest.mark.parametrize(("moments", "ended", "closed"), [([5], 60, True), ([5, 9], 9, False)])
def test_closing_outlasts_one_cancellation_but_not_two(restarting, moments, ended, closed):
    log, policy = [], on(OSError).restart(1).build()
    sink = Resource(log, "sink", Failing(*[1] * restarting).check, closing_takes=60)

    assert cancelled_at(moments, line([1], sink=sink), "task", resilience_policy=policy) == ended
    assert log == ["enter sink", "exit sink"][: 1 + closed]


def test_a_second_failure_does_not_interrupt_a_nodes_cleanup():
    cleaned = []

    async def careful(item):
        try:
            await asyncio.sleep(item)
            raise OSError
        finally:
            if item > 1:
                await asyncio.sleep(10)
                cleaned.append(item)

    def pipeline(b, context):
        b.connect(b.add_source([1, 99]), b.add_sink(careful, concurrency=2, idempotent=True))
        b.connect(b.add_source([0]), b.add_sink(slow(2, lambda n: 1 / n), "other"))

    run_failing(pipeline, ZeroDivisionError, "other")

    assert cleaned == [99]


def test_a_node_stays_open_until_its_threads_have_returned():
    log, release = [], threading.Event()

    async def main():
        loop = asyncio.get_running_loop()

        async def cancel_twice():
            for _ in range(2):
                task.cancel()
                for _ in range(50):
                    await asyncio.sleep(0)
            release.set()

        def work(item):
            asyncio.run_coroutine_threadsafe(cancel_twice(), loop)
            log.append(release.wait(20))

        node = step("transform", Resource(log, "node", work), concurrency=2)
        task = asyncio.create_task(PipelineRunner().run_async(line([1], node, sink=discard)))
        await asyncio.wait([task])
        return task.cancelled()

    assert asyncio.run(main())
    assert log == ["enter node", True, "exit node CancelledError"]


@pytest.mark.parametrize("interrupt", [KeyboardInterrupt, SystemExit])
@pytest.mark.parametrize("concurrency", [1, 2])
def test_an_interrupt_passes_every_policy_and_closes_every_node(interrupt, concurrency):
    log = []
    middle = Resource(log, "middle", Failing(1, error=interrupt).check)
    pipeline = three_resources(log, middle, policy=HANDLE_ALL, concurrency=concurrency)

    with pytest.raises(interrupt):
        run(pipeline, dead_letter_sink=InMemoryDeadLetterSink())

    assert log == OPENING + exits(interrupt.__name__)


def raise_stray(*_):
    raise asyncio.CancelledError


@pytest.mark.parametrize(
    "middle",
    [
        step("transform", raise_stray, "node", policy=HANDLE_ALL),
        step("aggregate", "node", initial=0, accumulate=raise_stray),
    ],
)
def test_a_stray_cancellation_fails_the_run_rather_than_ends_it_quietly(place, middle):
    error = place.fail([1], chain(middle), asyncio.CancelledError, "node")

    assert "was not cancelled" in str(error)
