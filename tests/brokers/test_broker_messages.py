"""What holds for both brokers."""

import json
import subprocess
import sys
import traceback
from dataclasses import dataclass
from datetime import date
from decimal import Decimal

import pytest
from broker_helpers import behind_proxy, closed_port, line, read, run, running, until, values

from npipeline import (
    Backoff,
    Checkpoint,
    ConfigurationError,
    JsonLinesDeadLetterSink,
    PipelineContext,
    PipelineExecutionError,
    ResiliencePolicyBuilder,
    read_dead_letters,
    replay_dead_letters,
)
from npipeline.connectors import (
    BrokerUnavailableError,
    JsonLinesSink,
    KafkaSink,
    KafkaSource,
    Message,
    RedisStreamSink,
    RedisStreamSource,
    RowError,
)

SET_ASIDE = ResiliencePolicyBuilder().on(ValueError).dead_letter().build()


@dataclass
class Payment:
    id: int
    amount: Decimal
    day: date


def test_any_json_value_comes_in_order_and_only_once(broker):
    sent = [{"id": 1}, [1, 2], "é", 4, *range(1200)]
    broker.send(sent)

    assert values(read(broker.source())) == sent
    assert broker.acknowledged() == len(sent)
    broker.send(["later"])
    assert values(read(broker.source())) == ["later"]
    assert read(broker.source()) == []


def test_a_sink_takes_values_messages_and_batches(broker):
    payment = Payment(1, Decimal("0.10"), date(2030, 1, 2))

    run(line([payment, [Message("a"), b"\xff", None], Message([1, 2]), []], broker.sink()))

    assert sorted(broker.payloads()) == [
        b'"a"',
        b"[1, 2]",
        b"null",
        b'{"id": 1, "amount": "0.10", "day": "2030-01-02"}',
        b"\xff",
    ]


def test_a_batch_with_a_bad_value_sends_nothing_so_that_it_can_be_split(broker):
    split = ResiliencePolicyBuilder().on(RowError).split(then="skip").build()

    report = run(line([[1, 2, float("nan"), 3]], broker.sink(), sink_options={"policy": split}))

    assert sorted(broker.payloads()) == [b"1", b"2", b"3"]
    assert report.nodes["save"].skipped == 1


def test_dumps_encodes_each_value_and_its_error_is_about_one_row(broker):
    with broker.sink(dumps=lambda value: value and f"<{int(value)}>") as sink:
        sink([1, Message("2")])
        with pytest.raises(RowError, match="dumps= raised ValueError") as raised:
            sink([3, "secret"])
        with pytest.raises(RowError, match="must return bytes or text"):
            sink(0)

    assert "secret" not in str(raised.value)
    assert sorted(broker.payloads()) == [b"<1>", b"<2>"]
    with pytest.raises(ConfigurationError, match="dumps must be a function"):
        broker.sink(dumps="json")


@pytest.mark.parametrize("has_batch", [False, True])
def test_on_settled_of_the_users_own_runs_before_the_acknowledgement(broker, has_batch):
    broker.send([1, 2])
    heard = []

    async def hear(message, fate):
        heard.append(1 / (2 - message.value))

    middle = [lambda b: b.add_batch(1)] * has_batch
    with pytest.raises(PipelineExecutionError, match="ZeroDivisionError"):
        run(line(broker.source(), id, *middle, on_settled=hear))

    assert (heard, broker.acknowledged()) == ([1], 1)


def test_on_settled_of_the_users_own_hears_of_what_a_checkpoint_had_covered(broker, tmp_path):
    broker.send([1])
    heard, saved = [], []

    def attempt(hear):
        context = PipelineContext(checkpoint=tmp_path / "job.db")
        run(line(broker.source(), saved.append, on_settled=hear), context)

    with pytest.raises(PipelineExecutionError, match="ZeroDivisionError"):
        attempt(lambda message, fate: 1 / 0)
    attempt(lambda message, fate: heard.append(message))

    assert values(heard) == values(saved) == [1]


@pytest.mark.slow
def test_a_source_that_is_cut_off_has_a_backlog_and_so_is_not_idle(broker):
    if not getattr(broker, "is_mock", True):
        pytest.skip("the proxy knows only the mock cluster's addresses")
    broker.send([1])

    with behind_proxy(broker) as (address, proxies):
        source = broker.source(until_end=False, address=address)

        def backlogs():
            return set(source.partitions().values())

        with running(line(source, id)):
            until(lambda: broker.acknowledged() and backlogs() == {False})
            for is_down in True, False:
                for proxy in proxies:
                    proxy.is_down = is_down
                    proxy.cut()
                until(lambda is_down=is_down: backlogs() == {is_down})


def test_each_bad_message_is_one_letter_with_its_bytes(broker, tmp_path):
    good = b'\xef\xbb\xbf{"id": 1, "amount": 0.10, "day": "2030-01-02"}'
    bad = [b'{"id": "secret"', b"\xff\x00", b"", b'{"id": "secret"}', b"[" * 100_000]
    broker.send([*bad, good])
    path = tmp_path / "letters.jsonl"

    messages = read(broker.source(Payment), policy=SET_ASIDE, letters=JsonLinesDeadLetterSink(path))

    assert values(messages) == [Payment(1, Decimal("0.10"), date(2030, 1, 2))]
    letters = list(read_dead_letters(path))
    assert [letter.item.value for letter in letters] == bad
    assert all(broker.name in str(letter.error) for letter in letters)
    assert not any("secret" in str(letter.error) for letter in letters)
    assert broker.acknowledged() == 6


def test_a_bad_message_with_no_policy_fails_the_run_and_stays(broker):
    broker.send([1, b"{", 3])

    with pytest.raises(
        PipelineExecutionError, match=r"(offset 1|entry \d+-\d+): not JSON"
    ) as raised:
        read(broker.source())

    assert isinstance(raised.value.__cause__, RowError)
    assert values(read(broker.source(loads=bytes))) == [b"{", b"3"]


@pytest.mark.parametrize("text", [b'{"a":1,"a":2}', b'{"a" : 1, "a": 2}', b'[{"a": 1, "a": 2}]'])
def test_a_repeated_key_is_a_bad_message(topic, text):
    topic.send([text])

    with pytest.raises(PipelineExecutionError, match="appears twice"):
        read(topic.source())


def test_an_error_of_loads_is_about_one_message(broker):
    broker.send([b"12", b"secret"])

    with pytest.raises(PipelineExecutionError, match="loads= raised ValueError") as raised:
        read(broker.source(loads=int))

    assert "secret" not in str(raised.value)
    assert broker.acknowledged() == 1


def test_a_message_that_a_node_set_aside_is_replayed_without_the_broker(broker, tmp_path):
    broker.send([{"id": 1}])
    path, saved = tmp_path / "letters.jsonl", []

    def pipeline(sink):
        letters = JsonLinesDeadLetterSink(path)
        return line(broker.source(), sink, letters=letters, sink_options={"policy": SET_ASIDE})

    run(pipeline(lambda message: int("no")))
    broker.send([{"id": 2}])
    replay_dead_letters(pipeline(saved.append), path)

    assert [(type(message), message.value) for message in saved] == [(Message, {"id": 1})]
    assert broker.acknowledged() == 1


def test_the_end_is_where_it_was_at_the_start(broker):
    broker.send(range(25))
    seen = []

    def save(message):
        seen.append(message.value)
        broker.send([100 + message.value])

    run(line(broker.source(), save))

    assert seen == list(range(25))
    assert values(read(broker.source())) == list(range(100, 125))


def test_a_stop_acknowledges_what_is_finished_and_leaves_the_rest_to_the_next_run(broker):
    broker.send(range(8))
    context, seen = PipelineContext(), []

    def save(message):
        seen.append(message.value)
        if message.value == 2:
            context.request_stop()

    assert run(line(broker.source(until_end=False), save), context).stopped
    assert seen + values(read(broker.source())) == list(range(8))


def test_an_idle_source_acknowledges_and_stops(broker):
    broker.send([1])
    batches = []
    pipeline = line(
        broker.source(until_end=False), batches.append, lambda b: b.add_batch(10, max_wait=0.01)
    )

    with running(pipeline) as outcome:
        until(lambda: broker.acknowledged() == 1)
        broker.send([2])
        until(lambda: broker.acknowledged() == 2)

    assert outcome[0].stopped
    assert list(map(values, batches)) == [[1], [2]]


@pytest.mark.parametrize("holder", ["batch", "file"])
def test_a_node_that_holds_a_message_until_the_end_does_not_hang_the_source(
    broker, holder, tmp_path
):
    broker.send(range(1500))
    sink = JsonLinesSink(tmp_path / "out.jsonl") if holder == "file" else len
    middle = [lambda b: b.add_filter(lambda message: message.value == 0)]
    middle += [lambda b: b.add_batch(10)] * (holder == "batch")

    run(line(broker.source(), sink, *middle))

    assert broker.acknowledged() == 1500


def test_messages_behind_a_file_sink_are_acknowledged_at_checkpoints(broker, tmp_path):
    broker.send(range(5))
    sink = JsonLinesSink(tmp_path / "out-{part}.jsonl")
    context = PipelineContext(checkpoint=Checkpoint(tmp_path / "job.db", every=0.02))
    pipeline = line(broker.source(until_end=False), sink)

    with running(pipeline, context) as outcome:
        until(lambda: outcome or broker.acknowledged() == 5)
        rows = [
            row
            for path in sorted(tmp_path.glob("out-*.jsonl"))
            for row in path.read_text().splitlines()
        ]

    assert outcome[0].stopped
    assert [json.loads(row)["value"] for row in rows] == list(range(5))


def test_a_restart_loses_nothing(broker):
    broker.send([1])
    context, seen = PipelineContext(), []

    def save(message):
        seen.append(message.value)
        if message.value == 2:
            context.request_stop()

    def send_another(failure):
        broker.send([2] if seen else [])
        return True

    policy = ResiliencePolicyBuilder().when(send_another).restart(100, Backoff.fixed(0)).build()
    source = broker.source(until_end=False)
    report = run(line(source, save, timeout=0.5, policy=policy), context)

    assert seen == [1, 2]
    assert report.nodes["read"].restarts


@pytest.mark.parametrize(
    "make",
    [
        lambda url, _: line(RedisStreamSource(url, "s", "g"), print),
        lambda url, _: line([1], RedisStreamSink(url, "s")),
        lambda _, kafka: line(KafkaSource(topics="t", group="g", **kafka), print),
        lambda _, kafka: line([1], KafkaSink(topic="t", **kafka)),
    ],
    ids=["RedisStreamSource", "RedisStreamSink", "KafkaSource", "KafkaSink"],
)
def test_a_wrong_address_is_named_and_the_login_is_not(make, caplog, monkeypatch):
    monkeypatch.setattr("npipeline.connectors._kafka.cluster._SECONDS_AFTER_ALL_DOWN", 0)
    address = f"127.0.0.1:{closed_port()}"
    login = {"security.protocol": "SASL_PLAINTEXT", "sasl.mechanism": "PLAIN"}
    login |= {"sasl.username": "ann", "sasl.password": "hunter2"}
    pipeline = make(f"redis://ann:hunter2@{address}", {"servers": address, "config": login})

    with pytest.raises(PipelineExecutionError, match=f"{address}.*refused") as raised:
        run(pipeline)

    assert isinstance(raised.value.__cause__, BrokerUnavailableError)
    assert "hunter2" not in "".join(traceback.format_exception(raised.value)) + caplog.text


def test_a_mocked_source_and_sink_leave_the_broker_alone(broker, pipeline_harness):
    broker.send([1, 2])
    pipeline = line(broker.source(), broker.sink(), max_in_flight=5)

    result = pipeline_harness(pipeline).with_input([1, Message(2)]).with_mock_sinks().run()

    assert result.should_output([1, Message(2)]).calls == []
    assert (broker.acknowledged(), broker.payloads()) == (0, [b"1", b"2"])


def test_the_clients_are_imported_only_by_a_connector():
    code = (
        "import sys; sys.modules['redis'] = sys.modules['confluent_kafka'] = None\n"
        "from npipeline.connectors import KafkaSink\n"
        "from npipeline.connectors import RedisStreamSink\n"
        "for sink in KafkaSink, RedisStreamSink:\n"
        "    try: sink('redis://127.0.0.1', 'name')\n"
        "    except ImportError as error: print(error)"
    )

    output = subprocess.check_output([sys.executable, "-c", code], text=True)

    assert "npipeline[kafka]" in output
    assert "npipeline[redis]" in output
