"""Redis Streams after a kill, a trim, a failover or a full server."""

import asyncio
import shutil
import subprocess
import time
import traceback
from contextlib import ExitStack, closing, suppress

import pytest
import redis
from broker_helpers import Proxy, Stream, closed_port, line, read, run, running, until, values

from npipeline import (
    Backoff,
    Checkpoint,
    InMemoryDeadLetterSink,
    PipelineContext,
    PipelineExecutionError,
    ResiliencePolicyBuilder,
)
from npipeline.connectors import BrokerUnavailableError, JsonLinesSink, RedisStreamSink, RowError

SET_ASIDE = ResiliencePolicyBuilder().on(RowError).dead_letter().build()


def drain(stream, **options):
    """Return the values that one run reads, and the texts of its dead letters."""
    letters = InMemoryDeadLetterSink()
    messages = read(stream.source(claim_after=0, **options), policy=SET_ASIDE, letters=letters)
    return values(messages), [str(letter.error) for letter in letters.letters]


def trim(stream, length=0):
    stream.client.xtrim(stream.name, maxlen=length, approximate=False)


def consumers(stream):
    return [each["name"].decode() for each in stream.client.xinfo_consumers(stream.name, "g")]


@pytest.fixture
def no_farewell(monkeypatch):
    """A run that fails then leaves its entries as a killed one does."""
    monkeypatch.setattr("npipeline.connectors._redis.session.RedisSession._release", lambda _: None)


class TestUnderACheckpoint:
    @pytest.fixture
    def job(self, tmp_path):
        def context(**options):
            return PipelineContext(checkpoint=Checkpoint(tmp_path / "job.db", **options))

        return context

    def test_a_killed_job_goes_on_with_its_own_entries_in_order(self, stream, job, no_farewell):
        stream.send(range(100))
        with pytest.raises(PipelineExecutionError, match="ZeroDivisionError"):
            run(line(stream.source(), lambda message: 1 / (message.value - 50)), job())

        assert values(read(stream.source(), job())) == list(range(100))
        assert stream.pending() == []

    def test_a_finished_job_leaves_the_group(self, stream, job):
        stream.send([1])

        assert values(read(stream.source(), job())) == [1]
        assert consumers(stream) == []

    @pytest.mark.parametrize("every_items", [4, None])
    def test_entries_that_a_checkpoint_covers_do_not_come_again(
        self, stream, job, no_farewell, every_items
    ):
        stream.send(range(10))
        totals = []

        def total(builder):
            return builder.add_aggregate(
                "total", key=lambda _: 0, initial=0, accumulate=lambda n, _: n + 1
            )

        def attempt(on_settled):
            pipeline = line(stream.source(), totals.append, total, on_settled=on_settled)
            run(pipeline, job(every_items=every_items))

        with pytest.raises(PipelineExecutionError, match="ZeroDivisionError"):
            attempt(lambda message, fate: 1 / 0)  # between the save and the acknowledgements
        attempt(lambda message, fate: None)

        assert ([result[-1] for result in totals], stream.pending()) == ([10], [])

    def test_a_job_says_what_it_leaves_to_other_consumers(self, stream, job, caplog):
        stream.send(range(3))
        stream.client.xgroup_create(stream.name, "g", "0")
        stream.client.xreadgroup("g", "other", {stream.name: ">"}, count=2)

        assert values(read(stream.source(), job())) == [2]
        assert "ends without 2 entries that other consumers hold" in caplog.text

    @pytest.mark.parametrize("way", ["direct", "file", "timed batch", "retry"])
    @pytest.mark.parametrize("max_deliveries", [1, 2])
    def test_the_neighbours_of_a_poison_entry_wait_for_no_checkpoint_and_get_no_blame(
        self, stream, job, no_farewell, tmp_path, way, max_deliveries
    ):
        stream.send(range(8))
        letters = InMemoryDeadLetterSink()

        async def check(message):
            await asyncio.sleep(0)
            return 1 / (message.value - 5)

        retry = ResiliencePolicyBuilder().on(ZeroDivisionError).retry(1, Backoff.fixed(0.02))
        options = {"policy": retry.build(), "concurrency": 2} if way == "retry" else {}
        middle = [lambda b: b.add_transform(check, **options)]
        if way == "timed batch":
            middle[:0] = lambda b: b.add_batch(9, max_wait=0.01), lambda b: b.add_unbatch()
        sink = JsonLinesSink(tmp_path / "out.jsonl") if way == "file" else id
        source = stream.source(max_deliveries=max_deliveries)
        pipeline = line(source, sink, *middle, policy=SET_ASIDE, letters=letters)

        for _ in range(max_deliveries):
            with pytest.raises(PipelineExecutionError, match="ZeroDivisionError"):
                run(pipeline, job(every=3600))
        report = run(pipeline, job(every=3600))

        assert [letter.item.value for letter in letters.letters] == [5]
        assert (report.nodes["check"].emitted, stream.pending()) == (7, [])


class TestTrimming:
    def test_a_pending_entry_is_reported_until_a_policy_has_taken_the_report(self, stream):
        ids = stream.send([1, 2, 3])
        stream.client.xgroup_create(stream.name, "g", "0")
        stream.client.xreadgroup("g", "dead", {stream.name: ">"})
        trim(stream, 1)

        with pytest.raises(PipelineExecutionError, match=f"{ids[0]}: it was deleted"):
            read(stream.source(claim_after=0))
        saved, errors = drain(stream)

        assert (saved, len(errors), stream.pending()) == ([3], 2, [])

    def test_entries_that_a_worker_holds_stay_pending_through_renewal_and_release(self, stream):
        stream.send([1, 2])

        def trim_and_fail(message):
            trim(stream)
            time.sleep(0.1)  # in which the worker renews its claims
            raise RuntimeError

        with pytest.raises(PipelineExecutionError, match="RuntimeError"):
            run(line(stream.source(claim_after=0.04), trim_and_fail))

        assert len(drain(stream)[1]) == 2

    @pytest.mark.parametrize("kept", [[], [4, 5]])
    def test_entries_that_were_never_read_are_counted_and_reported_once(self, stream, kept):
        [last] = stream.send([0])
        assert drain(stream) == ([0], [])
        stream.send([1, 2, 3, *kept])
        trim(stream, len(kept))

        with pytest.raises(PipelineExecutionError, match=f"3 of the entries after {last} were"):
            read(stream.source())
        saved, [error] = drain(stream)

        assert (saved, "3 of the entries" in error) == (kept, True)
        stream.send([6])
        trim(stream, 1)
        assert drain(stream) == ([6], [])

    def test_a_worker_that_falls_behind_accounts_for_every_entry(self, stream):
        stream.send(range(100))
        saved, letters = [], InMemoryDeadLetterSink()

        def save(message):
            saved.append(message.value)
            trim(stream, 30 if message.value < 70 else 5)

        run(line(stream.source(), save, policy=SET_ASIDE, letters=letters))

        counts = [int(letter.item.id.split(":")[1]) for letter in letters.letters]
        assert (len(counts), len(saved) + sum(counts)) == (2, 100)

    def test_what_was_removed_before_the_group_or_after_its_reading_is_no_loss(self, stream):
        stream.send(range(50))
        trim(stream, 30)

        def save(message):
            stream.client.xtrim(stream.name, minid=message.id, approximate=False)
            stream.client.xdel(stream.name, message.id)

        assert run(line(stream.source(), save)).nodes["save"].emitted == 30
        stream.send([1])
        assert drain(stream) == ([1], [])

    def test_a_group_with_no_counter_reports_that_entries_may_be_lost(self, stream):
        stream.client.xgroup_create(stream.name, "g", "0", mkstream=True)
        stream.send(range(3))
        trim(stream, 1)

        saved, [error] = drain(stream)

        assert (saved, "may have been trimmed" in error) == ([2], True)


@pytest.fixture
def start_server(tmp_path):
    """Starts a Redis for one test, which may reconfigure it. Gives its stream and its port."""
    if shutil.which("redis-server") is None:
        pytest.skip("needs redis-server")

    def answers(client):
        with suppress(redis.ConnectionError):
            return client.ping()

    def start():
        port = closed_port()
        command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
        command += ["--repl-diskless-sync-delay", "0", "--dbfilename", f"{port}.rdb"]
        server = subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.DEVNULL)
        stack.enter_context(server)
        stack.callback(server.kill)
        url = f"redis://127.0.0.1:{port}"
        client = stack.enter_context(redis.Redis.from_url(url, protocol=2))
        until(lambda: answers(client))
        return Stream(url, client, "s"), port

    with ExitStack() as stack:
        yield start


def test_a_full_server_can_be_drained(start_server):
    stream, _ = start_server()
    stream.send([0])
    drain(stream)
    stream.send(range(1, 4))
    trim(stream, 2)
    stream.client.config_set("maxmemory", 1)

    saved, errors = drain(stream)

    assert (saved, len(errors), stream.pending()) == ([2, 3], 1, [])


@pytest.mark.parametrize("item", ["secret", ["secret", "secret"]])
def test_a_sink_reaches_the_new_primary_and_shows_no_payload(start_server, item):
    (old, old_port), (new, new_port) = start_server(), start_server()

    with (
        closing(Proxy("127.0.0.1", old_port)) as proxy,
        RedisStreamSink(f"redis://127.0.0.1:{proxy.port}", "s") as sink,
    ):
        proxy.target = "127.0.0.1", new_port
        old.client.replicaof(*proxy.target)
        with pytest.raises(BrokerUnavailableError) as raised:
            sink(item)
        sink(1)

    assert "secret" not in "".join(traceback.format_exception(raised.value))
    assert (raised.value.__context__, new.payloads()) == (None, [b"1"])


@pytest.mark.slow
def test_a_source_goes_on_at_the_new_primary_and_sees_no_false_loss(start_server):
    (old, old_port), (new, new_port) = start_server(), start_server()
    new.client.replicaof("127.0.0.1", old_port)
    until(lambda: new.client.info("replication")["master_link_status"] == "up")
    old.send([1, 2])
    seen = []

    with closing(Proxy("127.0.0.1", old_port)) as proxy:
        source = old.source(until_end=False, address=f"redis://127.0.0.1:{proxy.port}")
        with running(line(source, seen.append)) as outcome:
            until(lambda: new.client.exists("s") and new.acknowledged() == 2)
            new.client.replicaof("no", "one")
            new.send([3])
            trim(new, 1)
            proxy.target = "127.0.0.1", new_port
            old.client.replicaof(*proxy.target)
            until(lambda: outcome or len(seen) == 3)

    assert (values(seen), outcome[0].stopped) == ([1, 2, 3], True)
