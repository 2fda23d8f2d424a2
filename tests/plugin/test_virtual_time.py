import asyncio
import datetime
import http.server
import itertools
import queue
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from zoneinfo import ZoneInfo

import pytest
import time_machine
from freezegun import freeze_time
from plugin_pipelines import child, double_async, line, on_any, parent, retrying

from npipeline import (
    CircuitBreakerOptions,
    ConfigurationError,
    RateLimit,
    ResilienceDecision,
    ResiliencePolicy,
)
from pytest_npipeline import PipelineHangError

HOUR = 3600


def work_for_a_moment(result=None):
    """Real work, long enough for the loop to fall idle meanwhile."""
    threading.Event().wait(0.03)
    return result


@pytest.fixture
def port():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            work_for_a_moment()
            self.send_response(204)
            self.end_headers()

        def log_message(self, *arguments):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield server.server_port
        server.shutdown()
        thread.join()


@pytest.mark.parametrize("wait", [HOUR, 10 * 365 * 24 * HOUR])
def test_backoff_takes_no_real_time(pipeline_harness, wait):
    harness = pipeline_harness(line(policy=retrying(delay=wait))).with_fault("work", times=2)
    assert harness.run(stall_timeout=5).should_output([2, 4, 6]).duration == 2 * wait


def test_a_nodes_own_sleeps_are_virtual_and_overlap(pipeline_harness):
    async def slow(item):
        await asyncio.sleep(HOUR)

    assert pipeline_harness(line(slow, range(6), concurrency=3)).run().duration == 2 * HOUR


def test_the_same_seed_gives_the_same_run(pipeline_harness):
    definition = line(double_async, range(9), policy=on_any().retry(9).build(), concurrency=3)
    harness = pipeline_harness(definition).with_fault("work", probability=0.5, times=None)

    def story(harness):
        return [(event.time, event.kind, event.item) for event in harness.run().timeline]

    assert story(harness) == story(harness) != story(harness.with_seed(1))


async def status_of(port):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(b"GET / HTTP/1.0\r\n\r\n")
    status = (await reader.read()).split()[1]
    writer.close()
    await writer.wait_closed()
    return status


def test_a_real_http_call_meets_no_false_timeout(pipeline_harness, port):
    harness = pipeline_harness(line(status_of, [port], timeout=20, policy=retrying(delay=HOUR)))
    result = harness.with_fault("work").run().should_output([b"204"]).should_have_retried("work", 1)
    assert result.duration > HOUR


def test_an_open_socket_does_not_hold_time_during_backoff(pipeline_harness):
    class Listening:
        async def __aenter__(self):
            self.server = await asyncio.start_server(print, "127.0.0.1", 0)

        async def __aexit__(self, *error):
            self.server.close()
            await self.server.wait_closed()

        def __call__(self, item):
            return item

    definition = parent(child(Listening, policy=retrying(delay=HOUR)))
    result = (
        pipeline_harness(definition).with_fault("enrich::work", delay=HOUR).run(stall_timeout=5)
    )
    result.should_output([1, 2, 3])


@pytest.mark.parametrize("how", ["to_thread", "own_thread", "older_pool"])
def test_waiting_on_a_thread_meets_no_false_timeout(pipeline_harness, how):
    async def to_thread(item):
        return await asyncio.to_thread(work_for_a_moment, item)

    async def own_thread(item):
        loop = asyncio.get_running_loop()
        reply = loop.create_future()
        threading.Thread(
            target=lambda: loop.call_soon_threadsafe(reply.set_result, work_for_a_moment(item))
        ).start()
        return await reply

    async def older_pool(item):
        return await asyncio.wrap_future(pool.submit(work_for_a_moment, item))

    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        pipeline_harness(line(locals()[how], [1], timeout=20)).run().should_output([1])


def test_an_older_thread_may_still_wake_a_run(pipeline_harness):
    requests = queue.SimpleQueue()
    server = threading.Thread(target=lambda: work_for_a_moment(requests.get())())
    server.start()

    async def ask(item):
        loop, answered = asyncio.get_running_loop(), asyncio.Event()
        requests.put(lambda: loop.call_soon_threadsafe(answered.set))
        return await answered.wait()

    pipeline_harness(line(ask, [1])).run().should_output([True])
    server.join()


def test_a_thread_that_answers_as_the_loop_falls_idle_is_heard(pipeline_harness, monkeypatch):
    async def ask(item):
        loop = asyncio.get_running_loop()
        reply = loop.create_future()

        def answer_and_list_threads():
            monkeypatch.undo()
            thread = threading.Thread(target=loop.call_soon_threadsafe, args=(reply.set_result, 1))
            thread.start()
            thread.join()
            return threading.enumerate()

        monkeypatch.setattr(threading, "enumerate", answer_and_list_threads)
        return await reply

    result = pipeline_harness(line(ask, [1], timeout=HOUR)).run()
    assert result.should_output([1]).duration == 0


def test_a_node_may_handle_a_signal_on_the_loop(pipeline_harness):
    async def signalled(item):
        loop, heard = asyncio.get_running_loop(), asyncio.Event()
        loop.add_signal_handler(signal.SIGUSR1, heard.set)
        signal.raise_signal(signal.SIGUSR1)
        return await heard.wait()

    pipeline_harness(line(signalled, [1])).run().should_output([True])


async def wait_for_ever(item):
    await asyncio.Event().wait()


def test_a_run_that_nothing_can_wake_fails_at_once_and_names_the_node(pipeline_harness):
    result = pipeline_harness(parent(child(wait_for_ever))).run(stall_timeout=HOUR)
    result.should_fail(PipelineHangError, "enrich::work")
    assert "await asyncio.Event().wait()" in result.describe()
    with pytest.raises(AssertionError, match=r"it hung\. The run is stuck in 'enrich::work'"):
        result.should_fail()


def test_a_hang_names_every_stuck_node_downstream_first(pipeline_harness):
    async def read():
        yield 1
        await wait_for_ever(None)

    result = pipeline_harness(line(wait_for_ever, read, concurrency=2)).run()
    assert result.error.node_ids == ("work", "read")


def test_a_run_without_progress_fails(pipeline_harness):
    async def poll(item):
        while True:
            await asyncio.sleep(1)

    result = pipeline_harness(line(poll)).run(stall_timeout=0.2)
    assert "stuck in 'work': no item has moved for 0.2 real seconds" in str(result.error)


def test_time_for_which_the_process_stood_still_is_no_stall(pipeline_harness, monkeypatch):
    async def meets_a_long_garbage_collection(item):
        await asyncio.sleep(0)
        # Where freezegun is imported, the harness reads the real clock through it.
        monkeypatch.setattr("freezegun.api.real_monotonic", lambda: time.monotonic() + HOUR)
        await asyncio.sleep(0)
        return item

    pipeline_harness(line(meets_a_long_garbage_collection, [1])).run().should_output([1])


def test_a_node_that_ignores_cancellation_cannot_hang_the_test(pipeline_harness):
    async def stubborn(item):
        for _ in range(2):
            try:
                await asyncio.Event().wait()
            except asyncio.CancelledError:
                continue

    pipeline_harness(line(stubborn)).run().should_fail(PipelineHangError, "work")


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs signals")
def test_a_blocked_sync_call_fails_and_another_alarm_survives(pipeline_harness):
    lock = threading.Lock()

    def never_releases(item):
        lock.acquire()

    handler = signal.signal(signal.SIGALRM, print)
    earlier = signal.setitimer(signal.ITIMER_REAL, HOUR)
    try:
        result = pipeline_harness(line(never_releases)).run(stall_timeout=0.2)
        assert signal.getsignal(signal.SIGALRM) is print
        assert signal.getitimer(signal.ITIMER_REAL)[0] > HOUR / 2
    finally:
        signal.setitimer(signal.ITIMER_REAL, *earlier)
        signal.signal(signal.SIGALRM, handler)
    result.should_fail(PipelineHangError, "work")
    assert "lock.acquire()" in result.describe()


def test_the_harness_runs_off_the_main_thread(pipeline_harness):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(pipeline_harness(line()).run).result().should_output([2, 4, 6])


def stamp(item, context):
    assert context.clock.now().timestamp() == time.time()
    return datetime.datetime.now().isoformat()


def test_frozen_time_follows_the_virtual_clock(pipeline_harness):
    harness = pipeline_harness(line(stamp, [1, 2], policy=retrying(delay=HOUR)))
    result = harness.with_frozen_time("2030-01-01").with_fault("work", item=1).run()
    result.should_output(["2030-01-01T00:00:00", "2030-01-01T01:00:00"])
    assert datetime.datetime.now().isoformat() != "2030-01-01T01:00:00"
    with pytest.raises(ConfigurationError, match="takes a datetime or text"):
        harness.with_frozen_time("soon").run()


def test_a_users_own_freeze_hangs_nothing(pipeline_harness):
    async def sleepy(item):
        await asyncio.sleep(HOUR)
        return await asyncio.to_thread(work_for_a_moment, item)

    with freeze_time("2030-01-01"):
        result = pipeline_harness(line(sleepy, [1], timeout=2 * HOUR)).run()
        real = pipeline_harness(line(policy=retrying(delay=0.001))).with_real_time()
        real.with_fault("work").run().should_be_successful()
    assert result.should_output([1]).context.run_identity.start_time.year == 2030


def test_real_time_skips_nothing(pipeline_harness):
    harness = pipeline_harness(line(policy=retrying(delay=HOUR))).with_fault("work")
    harness.with_real_time().run(stall_timeout=0.2).should_fail(PipelineHangError)


async def test_run_async_uses_the_callers_loop_and_skips_the_engines_waits(pipeline_harness):
    async def which_loop(item):
        return id(asyncio.get_running_loop())

    definition = line(
        which_loop,
        policy=retrying(delay=10),
        circuit_breaker=CircuitBreakerOptions(1, open_duration=100),
        rate_limit=RateLimit(3, per=HOUR),
    )
    result = await pipeline_harness(definition).with_fault("work").run_async()
    result.should_output([id(asyncio.get_running_loop())] * 3)
    assert result.duration == HOUR


async def test_in_run_async_a_delay_meets_the_timeout_and_backoff_meets_none(pipeline_harness):
    async def call(item):
        return await asyncio.to_thread(work_for_a_moment, item)

    harness = pipeline_harness(line(call, timeout=20, concurrency=3, policy=retrying(delay=HOUR)))
    harness = harness.with_fault("work", error=None, delay=21, item=0, expect="retry")
    result = await harness.with_fault("work", error=None, delay=2, item=1).run_async()
    result.should_output([1, 2, 3]).should_have_retried("work", 1)


async def test_run_async_with_frozen_time(pipeline_harness):
    harness = pipeline_harness(line(stamp, [1], policy=retrying(delay=HOUR))).with_fault("work")
    result = await harness.with_frozen_time(datetime.date(2030, 1, 1)).run_async()
    result.should_output(["2030-01-01T01:00:00"])


async def test_run_async_ends_a_stall_and_passes_cancellation_on(pipeline_harness):
    harness = pipeline_harness(line(wait_for_ever))
    (await harness.run_async(stall_timeout=0.2)).should_fail(PipelineHangError, "work")
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(harness.run_async(), 0.01)
    assert asyncio.all_tasks() == {asyncio.current_task()}


def run_by(how, harness, **options):
    return harness.run(**options) if how == "run" else asyncio.run(harness.run_async(**options))


either_way = pytest.mark.parametrize("how", ["run", "run_async"])


@either_way
@pytest.mark.parametrize("slow_node", ["read", "work"])
def test_real_work_does_not_cut_a_batch_short(pipeline_harness, how, slow_node):
    async def pass_on(node, number):
        return await asyncio.to_thread(work_for_a_moment, number) if node == slow_node else number

    async def read():
        for number in range(3):
            yield await pass_on("read", number)

    def job(b, context):
        work = b.add_transform(partial(pass_on, "work"), "work")
        b.connect(b.add_source(read), work, b.add_batch(10, max_wait=60), b.add_sink(id))

    run_by(how, pipeline_harness(job)).should_output([[0, 1, 2]])


@contextmanager
def silent_socket():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.setblocking(False)
        yield ours


async def one_message_then_silence():
    with silent_socket() as connection:
        yield 1
        await asyncio.get_running_loop().sock_recv(connection, 1)


async def one_message_then_polling():
    yield 1
    while True:
        await asyncio.to_thread(threading.Event().wait, 0.002)


@either_way
@pytest.mark.parametrize("receive", [one_message_then_silence, one_message_then_polling])
@pytest.mark.parametrize("acknowledges", [{}, {"on_settled": lambda item, fate: None}])
def test_an_idle_source_does_not_make_backoff_real(pipeline_harness, how, receive, acknowledges):
    def job(b, context):
        stop = b.add_sink(
            lambda _: context.request_stop(), "save", concurrency=4, policy=retrying(delay=HOUR)
        )
        b.connect(b.add_source(receive, **acknowledges), stop)

    result = run_by(how, pipeline_harness(job).with_fault("save", times=2), stall_timeout=5)
    assert result.should_output([1]).duration >= 2 * HOUR


@either_way
def test_an_idle_source_lets_a_batch_fall_due(pipeline_harness, how):
    def job(b, context):
        stop = b.add_sink(lambda _: context.request_stop())
        b.connect(b.add_source(one_message_then_silence), b.add_batch(9, max_wait=HOUR), stop)

    assert run_by(how, pipeline_harness(job), stall_timeout=1).should_output([[1]]).duration >= HOUR


@either_way
def test_skipped_backoff_does_not_run_out_the_timeout_of_a_real_read(pipeline_harness, how):
    retried = threading.Event()

    async def read():
        yield 1
        async with asyncio.timeout(20):
            await asyncio.to_thread(retried.wait, 20)
        yield 2

    def job(b, context):
        save = b.add_sink(
            lambda _: retried.set(), "save", concurrency=2, policy=retrying(delay=HOUR)
        )
        b.connect(b.add_source(read), save)

    run_by(how, pipeline_harness(job).with_fault("save")).should_output([1, 2])


@either_way
def test_real_work_in_an_async_policy_meets_no_false_timeout(pipeline_harness, how, port):
    class AsksAServer(ResiliencePolicy):
        async def decide(self, failure):
            async with asyncio.timeout(20):
                await status_of(port)
            return ResilienceDecision.retry(0)

    harness = pipeline_harness(parent(child(policy=AsksAServer()), [1], timeout=20))
    run_by(how, harness.with_fault("enrich::work")).should_output([2])


def test_blocking_nodes_meet_no_false_timeout(pipeline_harness):
    options = {"blocking": True, "policy": retrying(delay=HOUR)}

    def job(b, context):
        b.connect(
            b.add_source(lambda: map(work_for_a_moment, [1, 2]), blocking=True),
            b.add_composite(child(work_for_a_moment, **options), "enrich", timeout=2 * HOUR),
            b.add_batch(10, max_wait=2 * HOUR),
            b.add_sink(id),
        )

    result = pipeline_harness(job).with_fault("enrich::work").run(stall_timeout=5)
    result.should_output([[1, 2]]).should_have_retried("enrich::work", 1)


class KeepsASocket:
    """As a client with a pooled connection does."""

    async def __aenter__(self):
        self.lock = asyncio.Lock()
        self.server = await asyncio.start_server(print, "127.0.0.1", 0)

    async def __aexit__(self, *error):
        self.server.close()
        await self.server.wait_closed()

    async def __call__(self, item):
        async with self.lock:
            await asyncio.sleep(HOUR)
        return item


def test_an_open_socket_does_not_make_a_nodes_own_sleep_real(pipeline_harness):
    result = pipeline_harness(line(KeepsASocket, concurrency=3)).run(stall_timeout=5)
    assert result.should_output([1, 2, 3]).duration == pytest.approx(3 * HOUR, abs=5)
    pipeline_harness(line(KeepsASocket, timeout=60)).run(stall_timeout=5).should_fail(TimeoutError)


async def in_a_group(work):
    async with asyncio.TaskGroup() as group:
        group.create_task(work)


WAYS_TO_WAIT = [
    lambda work: asyncio.wait_for(work, 2 * HOUR),
    lambda work: asyncio.gather(work, asyncio.sleep(1)),
    lambda work: asyncio.wait([asyncio.create_task(work)]),
    asyncio.create_task,
    asyncio.shield,
    in_a_group,
]


@pytest.mark.parametrize("wait", WAYS_TO_WAIT)
def test_a_nodes_tasks_may_sleep_or_really_work(pipeline_harness, port, wait):
    class Sleeps(KeepsASocket):
        async def __call__(self, item):
            await wait(asyncio.sleep(HOUR))

    async def works(item):
        await asyncio.gather(wait(status_of(port)), asyncio.sleep(0.001))

    assert pipeline_harness(line(Sleeps, [1])).run(stall_timeout=5).duration >= HOUR
    pipeline_harness(line(works, [1], timeout=20)).run().should_be_successful()


def test_a_task_that_has_ended_does_not_make_a_later_sleep_real(pipeline_harness):
    class Sleeps(KeepsASocket):
        async def __call__(self, item):
            await (ended := asyncio.create_task(asyncio.sleep(0)))
            await asyncio.wait([ended, asyncio.create_task(asyncio.sleep(HOUR))])

    assert pipeline_harness(line(Sleeps, [1])).run(stall_timeout=5).duration >= HOUR


async def test_run_async_skips_an_engine_wait_in_a_nodes_own_task(pipeline_harness):
    async def waits(item, context):
        await asyncio.create_task(context.clock.sleep(HOUR))

    result = await pipeline_harness(line(waits, [1])).run_async(stall_timeout=5)
    assert result.should_be_successful().duration >= HOUR


@either_way
def test_real_work_may_wait_for_an_item_that_sleeps(pipeline_harness, how):
    unlocked = threading.Event()

    async def write(item, context):
        if item == 1:
            await context.clock.sleep(HOUR / 2)
            return unlocked.set()
        return await asyncio.wait_for(asyncio.to_thread(unlocked.wait, 20), 20)

    harness = pipeline_harness(line(write, [1, 2], concurrency=2, timeout=HOUR))
    run_by(how, harness, stall_timeout=5).should_output([None, True])


@either_way
def test_real_work_may_wait_for_an_item_in_backoff(pipeline_harness, how):
    unlocked, attempts = threading.Event(), itertools.count()

    async def write(item):
        if item == 2:
            return await asyncio.to_thread(unlocked.wait, 20)
        if next(attempts) == 0:
            raise ConnectionError
        return unlocked.set()

    harness = pipeline_harness(line(write, [1, 2], concurrency=2, policy=retrying(delay=HOUR)))
    run_by(how, harness, stall_timeout=5).should_output([None, True])


def test_a_node_that_polls_a_thread_meets_no_false_timeout(pipeline_harness):
    async def poll(item):
        thread = threading.Thread(target=threading.Event().wait, args=(0.3,))
        thread.start()
        while thread.is_alive():
            await asyncio.sleep(1)

    pipeline_harness(line(poll, [1], timeout=10)).run().should_be_successful()


def test_a_stream_node_may_read_its_input_from_several_tasks(pipeline_harness):
    async def save(items):
        async def worker():
            async for _ in items:
                await asyncio.wait_for(asyncio.to_thread(work_for_a_moment), 20)

        await asyncio.gather(worker(), worker(), worker())
        yield "done"

    def job(b, context):
        b.connect(b.add_source(range(5)), b.add_stream_transform(save), b.add_sink(id))

    pipeline_harness(job).run().should_output(["done"])


@either_way
def test_an_endless_source_ends_at_the_limit_with_advice(pipeline_harness, how):
    endless = pipeline_harness(line(items=itertools.count, policy=retrying())).with_max_items(50)
    result = run_by(how, endless).should_fail(PipelineHangError, "read")
    assert "more than 50 items" in str(result.error)
    assert "with_input()" in str(result.error)
    run_by(how, endless.with_input(range(50))).should_be_successful()
    run_by(how, endless.with_input(range(51))).should_fail(PipelineHangError, "read")


def test_the_default_limits_bound_items_and_memory(pipeline_harness, monkeypatch):
    monkeypatch.setattr("pytest_npipeline._virtual_time.activity.MAX_ITEMS", 500)
    harness = pipeline_harness(line(items=itertools.count))
    assert "more than 500 items" in str(harness.run().error)
    harness.with_input(range(600)).run().should_be_successful()

    peaks = itertools.count(step=2**28)
    monkeypatch.setattr("pytest_npipeline._virtual_time.activity._peak_memory", peaks.__next__)
    assert "more than 1 GiB" in str(harness.run().error)
    harness.with_max_items(600).with_input(range(600)).run().should_be_successful()


@pytest.mark.parametrize(
    "start",
    [
        "2030-01-01 12:00",
        "2030-01-01T13:00+01:00",
        datetime.datetime(2030, 1, 1, 12),
        datetime.datetime(2030, 1, 1, 21, tzinfo=ZoneInfo("Asia/Tokyo")),
    ],
)
def test_frozen_time_reads_the_same_in_every_zone(pipeline_harness, start):
    with time_machine.travel(datetime.datetime.now(ZoneInfo("America/Lima"))):
        result = pipeline_harness(line(stamp, [1])).with_frozen_time(start).run()
        assert time.timezone == 5 * HOUR
    result.should_output(["2030-01-01T12:00:00"])


def test_frozen_time_leaves_classes_and_the_monotonic_clock_alone(pipeline_harness):
    before, real_type = time.monotonic(), datetime.datetime

    def look(item):
        return (
            datetime.datetime is real_type,
            real_type.now().year,
            time.monotonic() - before < HOUR,
        )

    harness = pipeline_harness(line(look, [1])).with_frozen_time("2030-01-01")
    harness.run().should_output([(True, 2030, True)])


@either_way
def test_frozen_time_inside_a_users_own_freeze(pipeline_harness, how):
    harness = pipeline_harness(line(stamp, [1], policy=retrying(delay=HOUR))).with_fault("work")
    with freeze_time("2020-01-01"):
        run_by(how, harness.with_frozen_time("2030-01-01")).should_output(["2030-01-01T01:00:00"])
        assert datetime.datetime.now().year == 2020


def test_a_users_own_freeze_does_not_hide_a_stall_from_run_async(pipeline_harness):
    with freeze_time("2030-01-01"):
        result = run_by("run_async", pipeline_harness(line(wait_for_ever)), stall_timeout=0.2)
    result.should_fail(PipelineHangError, "work")
