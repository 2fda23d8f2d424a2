import socket
from contextlib import closing

import confluent_kafka
import pytest
from adapter_kit import calls_of, outcome
from confluent_kafka import KafkaError, KafkaException, TopicPartition

QUIET = {"log_level": 0, "enable.metrics.push": False}


@pytest.fixture
def cluster():
    """The settings that reach a mock cluster, which lives as long as its producer."""
    owner = confluent_kafka.Producer({"test.mock.num.brokers": 1, **QUIET})
    [broker] = owner.list_topics("orders", timeout=20).brokers.values()
    yield {"bootstrap.servers": f"{broker.host}:{broker.port}", **QUIET}
    owner.close()


def consumer_of(cluster, **settings):
    settings |= {"group.id": "shop", "enable.auto.commit": False}
    return closing(confluent_kafka.Consumer(cluster | settings))


def publish(settings):
    reports = []
    producer = confluent_kafka.Producer(settings)
    producer.produce("orders", "1", partition=0, on_delivery=lambda *report: reports.append(report))
    waiting = len(producer) > 0, len(reports)
    producer.flush(20)
    producer.close()
    [(error, message)] = reports
    return waiting, error and error.code(), message.topic(), message.value()


@pytest.fixture(scope="module")
def undelivered():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        return publish({"bootstrap.servers": address, "message.timeout.ms": 50, **QUIET})


@pytest.mark.parametrize(("phase", "stored"), [("before", 0), ("after", 1)])
def test_a_failed_delivery_is_reported_as_a_real_one_is(cluster, undelivered, phase, stored):
    assert outcome(lambda: publish(cluster), "kafka.produce", phase=phase) == undelivered
    with consumer_of(cluster) as consumer:
        assert consumer.get_watermark_offsets(TopicPartition("orders", 0), 20) == (0, stored)


@pytest.mark.parametrize(("phase", "is_stored"), [("before", False), ("after", True)])
def test_a_commit_that_waits_raises(cluster, phase, is_stored):
    def work():
        with consumer_of(cluster) as consumer:
            with pytest.raises(KafkaException) as raised:
                consumer.commit(offsets=[TopicPartition("orders", 0, 7)], asynchronous=False)
            [stored] = consumer.committed([TopicPartition("orders", 0)], 20)
            return raised.value.args[0].code(), stored.offset == 7

    assert outcome(work, "kafka.commit", phase=phase) == (KafkaError.REQUEST_TIMED_OUT, is_stored)


def test_a_commit_that_does_not_wait_tells_its_callback(cluster):
    def work():
        codes = []
        with consumer_of(
            cluster, on_commit=lambda error, _: codes.append(error.code())
        ) as consumer:
            consumer.commit(offsets=[TopicPartition("orders", 0, 7)])
            consumer.poll(0)
        return codes

    assert outcome(work, "kafka.commit") == [KafkaError.REQUEST_TIMED_OUT]


def test_the_package_is_left_as_it_was_found(cluster):
    real = confluent_kafka.Producer
    older = real(cluster)
    assert calls_of(lambda: publish(cluster)) == ["kafka.produce"]
    assert outcome(lambda: isinstance(older, confluent_kafka.Producer))
    assert confluent_kafka.Producer is real
    older.close()
