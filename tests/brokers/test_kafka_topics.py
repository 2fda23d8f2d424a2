import asyncio
import operator
import threading
import time
from contextlib import ExitStack

import pytest
from broker_helpers import behind_proxy, line, read, run, running, until, values
from confluent_kafka import Consumer, KafkaError, KafkaException, Producer

from npipeline import (
    Backoff,
    Checkpoint,
    CheckpointError,
    ConfigurationError,
    InMemoryDeadLetterSink,
    PipelineContext,
    PipelineExecutionError,
    ResiliencePolicyBuilder,
)
from npipeline.connectors import (
    BrokerError,
    BrokerUnavailableError,
    KafkaSink,
    KafkaSource,
    Message,
    RowError,
)
from npipeline.connectors._kafka.cluster import Cluster, KafkaConnection, explain
from npipeline.connectors._kafka.session import PartitionProgress
from npipeline.extend.checkpoints import list_jobs


def total(builder):
    return builder.add_aggregate(
        "total",
        key=lambda message: 0,
        initial=0,
        accumulate=lambda sum, message: sum + message.value,
    )


def spread(topic, numbers):
    for partition in range(4):
        topic.send(numbers[partition::4], partition)


def needs_mock(topic):
    if not topic.is_mock:
        pytest.skip("rests on the mock cluster's settings")


def test_a_message_goes_through_a_sink_and_a_source_whole(topic):
    headers = {"trace": b"a", "hop": [b"1", None]}

    run(line([[Message({"id": 1}, "k", headers), Message(None, b"k")]], topic.sink()))

    first, tombstone = read(topic.source())
    assert (first.value, first.key, first.headers) == ({"id": 1}, b"k", headers)
    assert (first.topic, first.offset, tombstone.offset) == (topic.name, 0, 1)
    assert first.timestamp == pytest.approx(time.time(), abs=600)
    assert (tombstone.value, tombstone.partition) == (None, first.partition)
    assert topic.payloads() == [b'{"id": 1}', None]


def test_concurrent_batches_keep_each_keys_order_through_a_small_queue(topic):
    batches = [[{"user": user, "n": n} for n in range(30)] for user in range(4)]
    sink = topic.sink({"queue.buffering.max.messages": 7}, key=operator.itemgetter("user"))

    run(line(batches, sink, sink_options={"concurrency": 4}))

    messages = read(topic.source())
    assert [[m.value for m in messages if m.key == b"%d" % user] for user in range(4)] == batches


@pytest.mark.parametrize(
    ("bad", "problem"),
    [
        (Message("x" * 2000), "over the limit of 1,000"),
        (Message(1, 0.5), "cannot be a key"),
        (Message(1, headers={"\udcff": b""}), "name of a header"),
    ],
)
def test_a_sink_refuses_a_batch_before_it_sends_any_of_it(topic, bad, problem):
    with topic.sink({"message.max.bytes": 1000}) as sink, pytest.raises(RowError, match=problem):
        sink([1, bad])

    assert topic.payloads() == []


def test_a_sink_raises_if_the_cluster_never_has_the_message(topic):
    needs_mock(topic)
    with (
        behind_proxy(topic) as (servers, proxies),
        KafkaSink(servers, topic.name, config={"message.timeout.ms": 100}) as sink,
    ):
        for proxy in proxies:
            proxy.is_down = True
            proxy.cut()
        with pytest.raises(BrokerUnavailableError, match="timed out"):
            sink(1)


def test_a_key_goes_to_the_partition_that_java_chooses(topic):
    messages = [Message(1, key=f"customer-{n}") for n in range(20)]
    for config in None, {"partitioner": "murmur2"}:
        with topic.sink(config) as sink:
            sink(messages)

    assert len({(record.key(), record.partition()) for record in topic.records()}) == 20


def test_a_refusal_is_a_row_error_only_if_nothing_was_sent(topic, monkeypatch):
    # The sink's own check then passes a message that the client refuses.
    monkeypatch.setattr("npipeline.connectors._kafka.sink._RECORD_OVERHEAD", -10_000)

    with topic.sink({"message.max.bytes": 1000}) as sink:
        with pytest.raises(RowError, match="refused a message"):
            sink(["x" * 2000, 1])
        with pytest.raises(BrokerError, match="took 1 of the batch's 2 messages"):
            sink([2, "x" * 2000])

    assert topic.payloads() == [b"2"]


def test_a_topic_that_is_being_created_is_waited_for(topic):
    needs_mock(topic)
    topic.name += "-new"
    creation = threading.Timer(0.3, topic.producer.list_topics, [topic.name, 10])
    creation.start()

    with topic.sink({"allow.auto.create.topics": False}) as sink:
        sink(1)

    creation.join()
    assert topic.payloads() == [b"1"]


def test_a_header_name_that_is_not_text_is_one_bad_message(topic):
    needs_mock(topic)
    topic.send([2] * 100)  # so that Python has optimised the code that reads headers
    topic.send([1], headers={"odd-name": b"x", "other": b"y"})
    topic.send([2])
    letters = InMemoryDeadLetterSink()
    policy = ResiliencePolicyBuilder().on(RowError).dead_letter().build()

    with behind_proxy(topic, lambda data: data.replace(b"odd-name", b"odd\xffname")) as (at, _):
        assert values(read(topic.source(address=at), policy=policy, letters=letters)) == [2] * 101

    assert [letter.item.value for letter in letters.letters] == [b"1"]


@pytest.mark.parametrize(
    ("text", "is_refusal"),
    [
        ("SASL PLAIN mechanism handshake failed: Local: Broker transport failure", False),
        ("SASL authentication error: SaslAuthenticateRequest failed: Local: Timed out", False),
        ("SASL authentication error: Invalid username or password", True),
    ],
)
def test_a_dropped_handshake_is_not_a_refused_login(text, is_refusal):
    """The mock cluster has no SASL, so these are librdkafka's reports as text."""
    connection = KafkaConnection(Cluster("127.0.0.1", None, {}), "Producer", {})
    connection._on_error(error := KafkaError(KafkaError._AUTHENTICATION, text))

    if is_refusal:
        with pytest.raises(BrokerError, match="the login was refused"):
            connection.raise_if_refused("here")
    else:
        connection.raise_if_refused("here")
        assert isinstance(explain("here", error), BrokerUnavailableError)


@pytest.mark.parametrize("has_checkpoint", [False, True])
def test_the_saved_offset_passes_the_marker_of_a_transaction(topic, has_checkpoint, tmp_path):
    settings = {"bootstrap.servers": topic.servers, "transactional.id": topic.name}
    producer = Producer(topic.config | settings)
    producer.init_transactions(20)
    producer.begin_transaction()
    producer.produce(topic.name, b"1", partition=0)
    producer.commit_transaction(20)
    with topic.consumer() as consumer:
        if consumer.get_watermark_offsets(topic.places()[0], 20)[1] != 2:
            pytest.skip("this version of the mock cluster writes no marker")
    context = PipelineContext(checkpoint=tmp_path / "job.db" if has_checkpoint else None)

    assert values(read(topic.source(), context)) == [1]
    assert topic.committed() == [2, 0, 0, 0]


@pytest.mark.parametrize("has_checkpoint", [False, True])
def test_a_first_message_that_failed_comes_again_with_latest(topic, has_checkpoint, tmp_path):
    topic.send(["old"])
    config = {**topic.quick, "auto.offset.reset": "latest"}
    store = tmp_path / "job.db" if has_checkpoint else None
    source = topic.source(until_end=False, config=config)

    with running(line(source, lambda _: 1 / 0), PipelineContext(checkpoint=store)) as outcome:
        until(source.partitions)
        topic.send(["new"])
        until(lambda: outcome)

    assert values(read(topic.source(config=config), PipelineContext(checkpoint=store))) == ["new"]


def test_a_job_reads_nothing_if_its_latest_start_cannot_be_committed(topic, monkeypatch, tmp_path):
    """If such a run failed before its first checkpoint, the resume would skip what it had read."""

    class RefusesCommits(Consumer):
        def commit(self, **_):
            raise KafkaException(KafkaError(KafkaError.UNKNOWN_MEMBER_ID))

    monkeypatch.setattr("confluent_kafka.Consumer", RefusesCommits)
    source = topic.source(config={**topic.quick, "auto.offset.reset": "latest"})

    with pytest.raises(PipelineExecutionError, match="starting offsets could not be committed"):
        read(source, PipelineContext(checkpoint=tmp_path / "job.db"))


def test_a_missing_topic_is_named(topic, monkeypatch):
    monkeypatch.setattr("npipeline.connectors._kafka.cluster._SECONDS_FOR_A_NEW_TOPIC", 0)
    config = {**topic.config, "allow.auto.create.topics": False}
    source = KafkaSource(topic.servers, [topic.name, "misspelt"], "g", config=topic.config)

    for pipeline in (
        line(source, print),
        line([], KafkaSink(topic.servers, "misspelt", config=config)),
    ):
        with pytest.raises(
            PipelineExecutionError, match="topic 'misspelt': there is no such topic"
        ):
            run(pipeline)


def test_a_refused_login_is_final_and_shows_no_password(topic, caplog):
    needs_mock(topic)
    config = {"security.protocol": "SASL_PLAINTEXT", "sasl.mechanism": "PLAIN"}
    config |= {"sasl.username": "ann", "sasl.password": "hunter2"}

    with pytest.raises(PipelineExecutionError, match="the login was refused") as raised:
        read(topic.source(config=config))

    assert type(raised.value.__cause__) is BrokerError
    assert "hunter2" not in str(raised.value) + caplog.text


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda: KafkaSource("ann:secret@127.0.0.1", "t", "g"), "A login goes in config="),
        (lambda: KafkaSource("127.0.0.1", "a,b", "g"), "several topics as a list"),
        (lambda: KafkaSource("127.0.0.1", [], "g"), "topics is empty"),
        (
            lambda: KafkaSource("127.0.0.1", "t", "g", config={"enable.auto.commit": "true"}),
            "auto.commit",
        ),
        (lambda: KafkaSink("127.0.0.1", "t", config={"acks": 0}), "acks=0"),
        (lambda: KafkaSink("127.0.0.1", "t", key="id"), "key must be a function"),
        (lambda: KafkaSink("127.0.0.1", "t", config={"lingr.ms": 1}).__enter__(), "lingr.ms"),
    ],
)
def test_a_bad_setting_is_refused(make, problem):
    with pytest.raises(ConfigurationError, match=problem) as raised:
        make()

    assert "secret" not in str(raised.value)


def test_the_commit_stops_at_the_first_unsettled_offset_across_gaps():
    """The mock cluster cannot make gaps, which come of compaction and transactions."""
    partition, marks = PartitionProgress(("t", 0), None), []
    for offset in (3, 7, 8, 20):
        partition.emit(offset)

    for offset in (7, 3, 3, 20, 8):
        partition.settle(offset)
        marks.append(partition.settled)

    assert marks == [(0, -1), (2, 8), (2, 8), (2, 8), (4, 21)]


@pytest.mark.parametrize(("options", "cap"), [({"max_in_flight": 20}, 20), ({}, 1000)])
def test_a_slow_message_holds_back_the_commit_and_then_the_source(topic, options, cap):
    topic.send(range(cap + 100))
    saved, may_end = [], threading.Event()

    async def save(message):
        while message.value == 5 and not may_end.is_set():
            await asyncio.sleep(0.01)
        saved.append(message.value)

    sink_options = {"concurrency": 2, "ordered": False}
    with running(line(topic.source(), save, sink_options=sink_options, **options)) as outcome:
        try:
            until(lambda: len(saved) >= cap + 4 and topic.acknowledged())
            time.sleep(0.2)  # in which it would have read on
            at_the_cap = len(saved), topic.committed()
        finally:
            may_end.set()
        until(lambda: outcome)

    assert at_the_cap[1] == [5, 0, 0, 0]
    assert at_the_cap[0] == cap + 4 if options else at_the_cap[0] < cap + 100
    assert sorted(saved) == list(range(cap + 100))
    assert topic.committed() == [cap + 100, 0, 0, 0]


@pytest.mark.slow
def test_a_worker_stays_in_its_group_while_it_is_held_up(topic, caplog):
    topic.send(range(2000))
    saved = []

    def save(message):
        if not saved:
            time.sleep(2.5)  # the client looks at its interval on the real clock, once a second
        saved.append(message.value)

    limits = {"max.poll.interval.ms": 1000} if topic.is_mock else {}
    run(line(topic.source(config=topic.quick | limits), save))

    assert saved == list(range(2000))
    assert "poll interval" not in caplog.text


def test_latest_says_only_where_a_new_group_starts(topic):
    topic.send([1])

    assert read(topic.source(config={**topic.quick, "auto.offset.reset": "latest"})) == []


def test_an_offset_that_retention_has_removed_fails_the_run(topic):
    needs_mock(topic)
    topic.send([1])
    read(topic.source())
    topic.send([b"x" * 900_000] * 8)  # the mock keeps 5 MB

    with pytest.raises(PipelineExecutionError, match=r"partition 0 .* Retention has removed"):
        read(topic.source(config={**topic.quick, "auto.offset.reset": "earliest"}))


def test_partitions_are_known_with_their_backlog_until_they_end(topic):
    topic.send([1, 2], partition=3)
    for until_end in (False, True):
        source, seen, context = topic.source(until_end=until_end), [], PipelineContext()
        keys = [(topic.name, number) for number in range(4)]

        def note(message, source=source, seen=seen):
            seen.append(source.partitions()[source.partition_of(message)])

        with running(line(source, note), context) as outcome:
            if until_end:
                until(lambda outcome=outcome: outcome)
            else:
                until(
                    lambda source=source, keys=keys: (
                        source.partitions() == dict.fromkeys(keys, False)
                    )
                )

        assert (seen, source.partitions()) == ([True, True], {})
        topic.send([3, 4], partition=3)


def test_a_window_waits_for_the_slowest_partition(topic):
    for partition in (0, 1):
        topic.send(range(30), partition)
    windows = []

    def count(builder):
        return builder.add_aggregate(
            initial=0, accumulate=lambda n, _: n + 1, window=10, timestamp=lambda m: m.value
        )

    run(line(topic.source(), windows.append, count))

    assert [window.value for window in windows] == [20, 20, 20]


@pytest.mark.slow
def test_a_revoke_commits_what_has_settled(topic, monkeypatch):
    monkeypatch.setattr("npipeline.connectors._kafka.session.TICK_SECONDS", 3600)
    spread(topic, range(8))
    seen = []

    with running(line(topic.source(until_end=False), seen.append)):
        until(lambda: len(seen) == 8)
        with topic.consumer() as joiner:
            joiner.subscribe([topic.name])
            until(lambda: [joiner.poll(0.01)] and joiner.assignment())
            committed = topic.committed()

            assert {committed[place.partition] for place in joiner.assignment()} == {2}


@pytest.mark.slow
def test_a_revoke_says_how_many_messages_may_repeat(topic, caplog):
    spread(topic, range(8))
    seen = []
    note = lambda builder: builder.add_filter(lambda m: seen.append(m) or True)  # noqa: E731
    hold = lambda builder: builder.add_batch(100)  # noqa: E731

    with running(line(topic.source(until_end=False), len, note, hold)):
        until(lambda: len(seen) == 8)
        with topic.consumer() as joiner:
            joiner.subscribe([topic.name])
            until(lambda: [joiner.poll(0.01)] and joiner.assignment())

            assert ("may repeat: 4" if topic.is_mock else "may repeat: 8") in caplog.text


@pytest.mark.slow
def test_losing_a_partition_that_feeds_an_aggregate_fails_the_run_past_any_restart(topic):
    spread(topic, range(8))
    seen = []
    policy = ResiliencePolicyBuilder().on(Exception).restart(2, Backoff.fixed(0)).build()
    note = lambda builder: builder.add_filter(lambda m: seen.append(m) or True)  # noqa: E731

    with running(line(topic.source(until_end=False), print, note, total, policy=policy)) as outcome:
        until(lambda: len(seen) == 8)
        with topic.consumer() as joiner:
            joiner.subscribe([topic.name])
            until(lambda: [joiner.poll(0.01)] and outcome)

    assert "what 'total' holds of it cannot follow" in str(outcome[0])
    assert (len(seen), topic.acknowledged()) == (8, 0)


def test_a_restart_that_would_count_messages_twice_fails_the_run(topic):
    topic.send([1])
    policy = ResiliencePolicyBuilder().on(TimeoutError).restart(100, Backoff.fixed(0)).build()

    with pytest.raises(PipelineExecutionError, match="a restart has given up partition 0"):
        run(line(topic.source(until_end=False), print, total, policy=policy, timeout=0.5))


@pytest.mark.slow
def test_a_worker_without_a_partition_ends_once_the_others_have_read_all(topic):
    needs_mock(topic)
    sources, seen = [topic.source(until_end=False) for _ in range(4)], []

    with ExitStack() as stack:
        for source in sources:
            stack.enter_context(running(line(source, seen.append)))
        until(lambda: all(len(source.partitions()) == 1 for source in sources))
        spread(topic, range(8))

        assert read(topic.source()) == []
        assert sorted(values(seen)) == list(range(8))
        assert all(source.partitions() for source in sources)


class TestUnderACheckpoint:
    @pytest.fixture
    def job(self, tmp_path):
        return lambda: PipelineContext(checkpoint=Checkpoint(tmp_path / "job.db", every_items=3))

    def test_each_message_counts_once_whatever_the_group_has_committed(self, topic, job):
        spread(topic, range(1, 21))
        totals, seen, context = [], [], job()

        def stop_or_fail(message):
            seen.append(message.value)
            if len(seen) == 5:
                context.request_stop()
            return 1 / (len(seen) != 13)

        pipeline = line(topic.source(), totals.append, lambda b: b.add_filter(stop_or_fail), total)
        assert run(pipeline, context).stopped
        assert topic.acknowledged() == len(seen)
        topic.send([1000])  # after the job's start, so past its end
        with pytest.raises(PipelineExecutionError, match="ZeroDivisionError"):
            run(pipeline, job())
        with topic.consumer() as consumer:
            consumer.commit(offsets=topic.places(5), asynchronous=False)
        run(pipeline, job())

        assert [result[-1] for result in totals] == [210]
        assert topic.committed() == [5] * 4

    def test_the_next_job_goes_on_and_another_topic_is_refused(self, topic, job):
        topic.send([1, 2])
        assert values(read(topic.source(), job())) == [1, 2]
        topic.send([3], partition=2)
        assert values(read(topic.source(), job())) == [3]

        with pytest.raises(CheckpointError):
            read(KafkaSource(topic.servers, "other", topic.name), job())

    def test_a_message_that_comes_after_a_stop_is_left_for_the_resume(self, topic, job):
        spread(topic, range(4))
        seen, context = [], job()

        async def save(message):
            seen.append(message.value)
            if len(seen) == 4:
                await asyncio.sleep(0.05)
                context.request_stop()
                spread(topic, range(4, 12))
                await asyncio.sleep(0.3)  # in which the read that waits gets them

        pipeline = line(topic.source(until_end=False), save, sink_options={"concurrency": 2})
        run(pipeline, context)
        [summary] = list_jobs(context.checkpoint.store)

        assert "skip" not in str(summary.positions)
        assert sorted(seen + values(read(topic.source(), job()))) == list(range(12))
