import asyncio
import threading
import time
import traceback
from dataclasses import dataclass
from uuid import uuid4

import pytest
from broker_helpers import behind_proxy, line, read, run, running, until, values

from npipeline import (
    Backoff,
    ConfigurationError,
    InMemoryDeadLetterSink,
    PipelineContext,
    PipelineExecutionError,
    ResiliencePolicyBuilder,
)
from npipeline.connectors import (
    BrokerError,
    BrokerUnavailableError,
    Message,
    RedisStreamSink,
    RedisStreamSource,
    RowError,
)

SET_ASIDE = ResiliencePolicyBuilder().on(RowError).dead_letter().build()


def taken_by(stream, consumer, count=None):
    """As a worker leaves them when it is killed."""
    stream.client.xgroup_create(stream.name, "g", "0")
    stream.client.xreadgroup("g", consumer, {stream.name: ">"}, count=count)


def test_a_message_has_its_id_its_time_and_any_other_fields(stream):
    stream.client.xadd(stream.name, {"value": "1", "trace": "a"}, id="1500-3")

    [message] = read(stream.source())

    assert message == Message(
        1, None, {"trace": b"a"}, timestamp=1.5, stream=stream.name, id="1500-3"
    )


def test_an_entry_with_no_field_value_is_the_dict_of_its_fields(stream):
    @dataclass
    class Order:
        id: int
        name: str

    stream.client.xadd(stream.name, {"id": "7", "name": "é"})
    assert values(read(stream.source())) == [{"id": "7", "name": "é"}]

    for fields in {"id": "8", "name": "a"}, {"id": "x", "name": "a"}, {"id": b"\xff"}:
        stream.client.xadd(stream.name, fields)
    letters = InMemoryDeadLetterSink()

    assert values(read(stream.source(Order), policy=SET_ASIDE, letters=letters)) == [Order(8, "a")]
    assert [letter.item.headers["id"] for letter in letters.letters] == [b"x", b"\xff"]
    assert "are not UTF-8 text" in str(letters.letters[1].error)


def test_a_named_worker_reads_its_own_pending_messages_first(stream):
    stream.send(range(1200))
    taken_by(stream, "me", 1100)

    assert values(read(stream.source(consumer="me"))) == list(range(1200))
    assert stream.pending() == []


def test_the_messages_of_another_worker_are_claimed_only_once_idle(stream):
    ids = stream.send(range(4))
    taken_by(stream, "other", 3)
    stream.client.xclaim(stream.name, "g", "other", 0, ids[1:2], idle=61_000)

    assert values(read(stream.source())) == [1, 3]
    assert values(read(stream.source(claim_after=0))) == [0, 2]
    assert [each["name"] for each in stream.client.xinfo_consumers(stream.name, "g")] == [b"other"]


def test_a_worker_that_blocks_the_loop_keeps_its_messages(stream):
    stream.send([1, 2])
    began, may_end = threading.Event(), threading.Event()

    def slow(message):
        began.set()
        may_end.wait()

    with running(line(stream.source(claim_after=1), slow)):
        try:
            began.wait()
            time.sleep(1.1)  # Redis measures idleness on its own clock
            stolen = read(stream.source(claim_after=1))
            deliveries = [each["times_delivered"] for each in stream.pending()]
        finally:
            may_end.set()

    assert (stolen, deliveries) == ([], [1, 1])


def test_a_worker_does_not_claim_what_it_holds(stream):
    stream.send(range(30))
    batches = []

    run(line(stream.source(claim_after=0), batches.append, lambda b: b.add_batch(100)))

    assert list(map(values, batches)) == [list(range(30))]


def test_a_message_on_its_last_delivery_is_alone(stream):
    stream.send(range(6))
    taken_by(stream, "dead", 3)
    unacknowledged = {}

    async def save(message):
        await asyncio.sleep(0.01)
        mine = [each for each in stream.pending() if each["consumer"] == b"me"]
        unacknowledged[message.value] = len(mine)

    source = stream.source(consumer="me", claim_after=0, max_deliveries=2)
    run(line(source, save, sink_options={"concurrency": 4}))

    assert list(unacknowledged)[:3] == [0, 1, 2]
    assert [unacknowledged[value] for value in range(4)] == [1, 1, 1, 3]


@pytest.mark.parametrize("max_deliveries", [1, 3])
def test_a_message_that_ends_every_run_is_set_aside_and_its_neighbours_are_not(
    stream, max_deliveries
):
    stream.send([1, "poison", 3])
    letters, saved = InMemoryDeadLetterSink(), []
    source = stream.source(max_deliveries=max_deliveries)
    pipeline = line(source, lambda m: saved.append(m.value + 0), policy=SET_ASIDE, letters=letters)

    for _ in range(max_deliveries):
        with pytest.raises(PipelineExecutionError, match="TypeError"):
            run(pipeline)
    run(pipeline)

    [letter] = letters.letters
    assert (saved, letter.item.value, stream.pending()) == ([1, 3], "poison", [])
    assert f"delivered {max_deliveries} times" in str(letter.error)


def test_no_more_than_max_in_flight_are_unacknowledged(stream):
    stream.send(range(40))
    pending = []

    run(line(stream.source(), lambda _: pending.append(len(stream.pending())), max_in_flight=3))

    assert (len(pending), max(pending)) == (40, 3)


def test_what_is_read_past_the_end_is_handed_back(stream):
    stream.send(range(15))
    seen = []

    def save(message):
        seen.append(message.value)
        if message.value == 0:  # another worker takes the rest, and more arrive
            [[_, taken]] = stream.client.xreadgroup("g", "other", {stream.name: ">"})
            stream.client.xack(stream.name, "g", *dict(taken))
            stream.send(["a", "b"])

    run(line(stream.source(), save))

    assert seen == list(range(10))
    assert values(read(stream.source(max_deliveries=1))) == ["a", "b"]


def test_messages_whose_reply_was_lost_are_read_again(stream):
    stream.send(sent := [-1, "lost", *range(500)])

    with behind_proxy(stream) as (url, [proxy]):
        proxy.loses_reply_with = b'"lost"'
        messages = read(RedisStreamSource(url, stream.name, "g", until_end=True))

    assert (values(messages), proxy.loses_reply_with) == (sent, None)


def test_a_restart_after_a_long_outage_repeats_nothing(stream, monkeypatch):
    monkeypatch.setattr("npipeline.connectors._redis.session._RECONNECTIONS", 1)
    stream.send(range(3))
    batches = []

    with behind_proxy(stream) as (url, [proxy]):

        def cut(message):
            if message.value == 2:
                proxy.is_down = True
                proxy.cut()
            return True

        def mend(error):
            proxy.is_down = False
            return isinstance(error, ConnectionError)

        policy = ResiliencePolicyBuilder().when(mend).restart(1, Backoff.fixed(0)).build()
        source = RedisStreamSource(url, stream.name, "g", until_end=True)
        middle = (lambda b: b.add_filter(cut), lambda b: b.add_batch(2))
        report = run(line(source, batches.append, *middle, policy=policy, max_in_flight=3))

    assert list(map(values, batches)) == [[0, 1], [2]]
    assert (report.nodes["read"].restarts, stream.pending()) == (1, [])


def test_a_stop_says_so_if_it_cannot_acknowledge(stream):
    stream.send([1])
    context = PipelineContext()

    with behind_proxy(stream) as (url, [proxy]):

        def save(message):
            proxy.is_down = True
            proxy.cut()
            context.request_stop()

        with pytest.raises(PipelineExecutionError, match="could not be acknowledged"):
            run(line(RedisStreamSource(url, stream.name, "g"), save), context)

    assert len(stream.pending()) == 1


def test_a_sink_leaves_a_lost_reply_to_the_policy(stream):
    with behind_proxy(stream) as (url, [proxy]), RedisStreamSink(url, stream.name) as sink:
        proxy.loses_reply_with = b"-"
        with pytest.raises(BrokerUnavailableError):
            sink(1)
        sink(2)

    assert stream.payloads() == [b"1", b"2"]


def test_a_missing_stream_is_an_error_unless_the_source_can_wait_for_it(stream, caplog):
    with pytest.raises(PipelineExecutionError, match=f"{stream.name}': there is no such stream"):
        read(stream.source())
    assert not stream.client.exists(stream.name)

    with running(line(stream.source(until_end=False), id)) as outcome:
        until(lambda: stream.client.exists(stream.name))
        stream.send([1])
        until(stream.acknowledged)
        stream.client.delete(stream.name)
        until(lambda: outcome)

    assert "no such stream yet" in caplog.text
    assert "was deleted while it was being read" in str(outcome[0])


def test_a_key_of_another_type_is_named_and_the_payload_is_not(stream):
    with stream.sink() as sink:
        stream.client.set(stream.name, "text")
        batch = ["secret"] * 2
        with pytest.raises(BrokerError, match="holds something else") as raised:
            sink(batch)

    assert "secret" not in "".join(traceback.format_exception(raised.value))
    for pipeline in line(stream.source(), print), line([], stream.sink()):
        with pytest.raises(PipelineExecutionError, match="holds something else"):
            run(pipeline)


@pytest.mark.parametrize("is_source", [True, False])
def test_a_refused_login_is_final_and_shows_no_password(stream, is_source):
    password, options = uuid4().hex, stream.client.connection_pool.connection_kwargs
    url = f"redis://nobody:{password}@{options['host']}:{options['port']}"
    ends = (
        (RedisStreamSource(url, "s", "g"), print) if is_source else ([], RedisStreamSink(url, "s"))
    )

    with pytest.raises(PipelineExecutionError, match="the login was refused") as raised:
        run(line(*ends))

    assert type(raised.value.__cause__) is BrokerError
    assert password not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize(
    "url",
    [
        "127.0.0.1:6379",
        None,
        *(f"redis://:{start}@127.0.0.1" for start in ("pass/x", "77/x", "77#", "77?x")),
    ],
)
def test_a_bad_url_is_refused_without_being_shown(url):
    with pytest.raises(ConfigurationError, match="url must look like") as raised:
        RedisStreamSink(url, "s")

    assert raised.value.__context__ is None


@pytest.mark.parametrize(
    "option",
    [{"claim_after": -1}, {"claim_after": float("inf")}, {"max_deliveries": 0}, {"consumer": ""}],
)
def test_a_bad_option_is_named(option):
    with pytest.raises(ConfigurationError, match=next(iter(option))):
        RedisStreamSource("redis://127.0.0.1", "s", "g", **option)
