"""A consumer with acknowledgement beside a hand-written loop, and the gain from a second worker.

Kafka is librdkafka's mock cluster. Redis is measured under `.ci/with-redis`.
"""

import json
import logging
import multiprocessing
import os
import sys
import time
from contextlib import closing
from uuid import uuid4

import confluent_kafka
import redis
from timing import print_machine

from npipeline import PipelineContext, PipelineRunner
from npipeline.connectors import KafkaSource, RedisStreamSource

MESSAGES = int(sys.argv[1]) if sys.argv[1:] else 40_000
ROUNDS = 3
BATCH = 500
ORDER = {"customer": "C-1042", "amount": 1999, "currency": "EUR", "paid": True}
KAFKA = {"group.protocol": "consumer", "fetch.wait.max.ms": 10, "log_level": 2}


def payloads(count):
    return [json.dumps({"id": number, **ORDER}) for number in range(count)]


class Redis:
    def __init__(self, url):
        self.url = url

    def fill(self, name, count):
        with redis.Redis.from_url(self.url) as client, client.pipeline(False) as commands:
            for payload in payloads(count):
                commands.xadd(name, {"value": payload})
            commands.expire(name, 600).execute()

    def source(self, name, group, until_end=True):
        return RedisStreamSource(self.url, name, group, until_end=until_end)

    def by_hand(self, name, group, save):
        with redis.Redis.from_url(self.url, protocol=2) as client:
            client.xgroup_create(name, group, "0")
            while reply := client.xreadgroup(group, "worker", {name: ">"}, count=BATCH):
                entries = reply[0][1]
                for _, fields in entries:
                    save(json.loads(fields[b"value"]))
                client.xack(name, group, *(entry_id for entry_id, _ in entries))


class Kafka:
    def __init__(self, servers):
        self.config = {"bootstrap.servers": servers, "log_level": 2}

    def fill(self, name, count):
        producer = confluent_kafka.Producer(self.config)
        for number, payload in enumerate(payloads(count)):
            producer.produce(name, payload, partition=number % 4)
        producer.flush()

    def source(self, name, group, until_end=True):
        servers = self.config["bootstrap.servers"]
        return KafkaSource(servers, name, group, config=KAFKA, until_end=until_end)

    def by_hand(self, name, group, save):
        """It too commits each message only after it is saved, and waits for the commit."""
        settings = {"group.id": group, "auto.offset.reset": "earliest", "enable.auto.commit": False}
        with closing(confluent_kafka.Consumer(self.config | KAFKA | settings)) as consumer:
            consumer.subscribe([name])
            left = MESSAGES
            while left:
                records = consumer.consume(min(BATCH, left), 1)
                for record in records:
                    if record.error():
                        raise confluent_kafka.KafkaException(record.error())
                    save(json.loads(record.value()))
                if records:
                    consumer.commit(asynchronous=False)
                left -= len(records)


def consume(source, save, context=None):
    def pipeline(builder, context):
        sink = builder.add_sink(lambda message: save(message.value))
        builder.connect(builder.add_source(source), sink)

    PipelineRunner().run(pipeline, context)


def rate(consumer):
    """Messages a second, from the first one saved to the last acknowledgement."""
    ids, began = [], []

    def save(order):
        if not ids:
            began.append(time.perf_counter())
        ids.append(order["id"])

    consumer(uuid4().hex, save)
    seconds = time.perf_counter() - began[0]
    if sorted(ids) != list(range(MESSAGES)):
        raise SystemExit("a message was lost or repeated")
    return MESSAGES / seconds


def compare_with_a_loop(broker):
    broker.fill(name := uuid4().hex, MESSAGES)
    contenders = (
        lambda group, save: broker.by_hand(name, group, save),
        lambda group, save: consume(broker.source(name, group), save),
    )
    rounds = [[rate(each) for each in contenders] for _ in range(ROUNDS)]
    by_hand, ours = map(max, zip(*rounds, strict=True))
    print(f"  hand-written loop {by_hand:>10,.0f} messages/s")
    print(f"  npipeline         {ours:>10,.0f} messages/s, {ours / by_hand:.2f} of that")


def worker(broker, name, counts, index):
    def save(order):
        until = time.thread_time() + 0.001
        while time.thread_time() < until:
            pass
        counts[index] += 1

    consume(broker.source(name, name, until_end=False), save, PipelineContext())


def rate_of_workers(broker, number):
    """Over one second in which all of them are at work, on messages that take 1 ms of CPU."""
    spawn = multiprocessing.get_context("spawn")
    broker.fill(name := uuid4().hex, 40_000)
    counts = spawn.Array("q", number, lock=False)
    workers = [spawn.Process(target=worker, args=(broker, name, counts, n)) for n in range(number)]
    for process in workers:
        process.start()
    try:
        while not all(counts):
            if not all(process.is_alive() for process in workers):
                raise SystemExit("a worker failed")
            time.sleep(0.05)
        before, began = sum(counts), time.perf_counter()
        time.sleep(1)
        return (sum(counts) - before) / (time.perf_counter() - began)
    finally:
        for process in workers:
            process.kill()
            process.join()


def measure(title, broker):
    print(f"\n{title}, {MESSAGES:,} messages", flush=True)
    compare_with_a_loop(broker)
    one, two = (rate_of_workers(broker, number) for number in (1, 2))
    print(f"  at 1 ms a message: one worker {one:,.0f}/s, two {two:,.0f}/s, {two / one:.2f}x")


if __name__ == "__main__":
    print_machine()
    logging.disable(logging.WARNING)
    mock = {"test.mock.num.brokers": 3, "enable.metrics.push": False, "log_level": 2}
    cluster = confluent_kafka.Producer(mock)
    brokers = cluster.list_topics(timeout=10).brokers.values()
    measure("Kafka", Kafka(",".join(f"{each.host}:{each.port}" for each in brokers)))
    if url := os.environ.get("NPIPELINE_TEST_REDIS_URL"):
        measure("Redis", Redis(url))
    else:
        print("\nRedis: run this under .ci/with-redis")
