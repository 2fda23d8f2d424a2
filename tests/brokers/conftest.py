"""A stream on a real Redis, and a topic on librdkafka's mock cluster, behind one interface.

NPIPELINE_TEST_KAFKA_SERVERS points the Kafka tests at a real cluster instead, and
NPIPELINE_TEST_KAFKA_CONFIG (JSON) gives its login. They make and delete topics and groups of their own.
"""

import json
import logging
import os
from uuid import uuid4

import confluent_kafka
import pytest
import redis
from broker_helpers import Stream, Topic
from confluent_kafka.admin import AdminClient, NewTopic

QUIET = {"logger": logging.getLogger("tests.kafka")}


@pytest.fixture
def stream():
    url = os.environ.get("NPIPELINE_TEST_REDIS_URL")
    if not url:
        pytest.skip("needs a server: run pytest under .ci/with-redis")
    with redis.Redis.from_url(url, protocol=2) as client:
        yield (made := Stream(url, client, f"test-{uuid4().hex}"))
        client.delete(made.name)


@pytest.fixture(scope="session")
def cluster():
    """The servers, the clients' settings, and a producer."""
    if servers := os.environ.get("NPIPELINE_TEST_KAFKA_SERVERS"):
        config = json.loads(os.environ.get("NPIPELINE_TEST_KAFKA_CONFIG", "{}"))
        producer = confluent_kafka.Producer({"bootstrap.servers": servers, **config, **QUIET})
        return servers, config, producer
    mock = {"test.mock.num.brokers": 3, "enable.metrics.push": False, "linger.ms": 0}
    producer = confluent_kafka.Producer(mock | QUIET)
    brokers = producer.list_topics(timeout=10).brokers.values()
    return ",".join(f"{broker.host}:{broker.port}" for broker in brokers), None, producer


@pytest.fixture
def topic(cluster):
    """It has four partitions."""
    servers, config, producer = cluster
    name = f"test-{uuid4().hex}"
    if config is None:
        producer.list_topics(name, timeout=10)  # which makes it
        yield Topic(servers, {}, producer, name, is_mock=True)
        return
    admin = AdminClient({"bootstrap.servers": servers, **config})
    admin.create_topics([NewTopic(name, 4)])[name].result(30)
    yield Topic(servers, config, producer, name, is_mock=False)
    admin.delete_topics([name])[name].result(30)


@pytest.fixture(params=["stream", "topic"])
def broker(request):
    return request.getfixturevalue(request.param)
