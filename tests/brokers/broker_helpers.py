import json
import logging
import socket
import threading
import time
from contextlib import closing, contextmanager, suppress

import confluent_kafka
from confluent_kafka import TopicPartition

from npipeline import PipelineContext, PipelineRunner
from npipeline.connectors import KafkaSink, KafkaSource, RedisStreamSink, RedisStreamSource

PATIENCE = 30


def payload(value):
    return value if isinstance(value, bytes | None) else json.dumps(value).encode()


class Stream:
    def __init__(self, url, client, name):
        self.url, self.client, self.name = url, client, name

    def source(self, row_type=None, *, until_end=True, address=None, **options):
        return RedisStreamSource(
            address or self.url, self.name, "g", row_type, until_end=until_end, **options
        )

    def sink(self, **options):
        return RedisStreamSink(self.url, self.name, **options)

    def send(self, values):
        commands = self.client.pipeline()
        for value in values:
            commands.xadd(self.name, {"value": payload(value)})
        return [entry_id.decode() for entry_id in commands.execute()]

    def payloads(self):
        return [fields[b"value"] for _, fields in self.client.xrange(self.name)]

    def pending(self):
        return self.client.xpending_range(self.name, "g", "-", "+", 10_000)

    def acknowledged(self):
        groups = self.client.xinfo_groups(self.name)
        if not groups:
            return 0
        return (
            len(self.client.xrange(self.name, "-", groups[0]["last-delivered-id"]))
            - groups[0]["pending"]
        )


class Topic:
    def __init__(self, servers, config, producer, name, is_mock):
        self.servers, self.producer, self.name, self.is_mock = servers, producer, name, is_mock
        self.config = config
        self.classic = {**config, "fetch.wait.max.ms": 10}
        # On the mock, a classic group takes three seconds to form.
        self.quick = {**self.classic, "group.protocol": "consumer"} if is_mock else self.classic

    def source(self, row_type=None, *, until_end=True, config=None, address=None, **options):
        config = self.quick if config is None else config
        return KafkaSource(
            address or self.servers,
            self.name,
            self.name,
            row_type,
            config=config,
            until_end=until_end,
            **options,
        )

    def sink(self, config=None, **options):
        # Without idempotence it starts half a second sooner.
        config = {**self.config, "enable.idempotence": False, **(config or {})}
        return KafkaSink(self.servers, self.name, config=config, **options)

    def send(self, values, partition=0, **parts):
        for value in values:
            self.producer.produce(self.name, payload(value), partition=partition, **parts)
        assert self.producer.flush(PATIENCE) == 0

    def consumer(self, **config):
        settings = {"bootstrap.servers": self.servers, "group.id": self.name, **config}
        quiet = {"logger": logging.getLogger("tests.kafka"), "enable.auto.commit": False}
        return closing(confluent_kafka.Consumer(self.quick | quiet | settings))

    def places(self, offset=confluent_kafka.OFFSET_INVALID):
        return [TopicPartition(self.name, number, offset) for number in range(4)]

    def records(self):
        with self.consumer(**{"enable.partition.eof": True}) as consumer:
            consumer.list_topics(self.name, PATIENCE)  # or the first fetch waits for a timer
            consumer.assign(self.places(confluent_kafka.OFFSET_BEGINNING))
            found, ends = [], 0
            while ends < 4:
                record = consumer.poll(PATIENCE)
                ends += bool(record.error())
                found += [] if record.error() else [record]
            return found

    def payloads(self):
        return [record.value() for record in self.records()]

    def committed(self):
        with self.consumer() as consumer:
            return [max(each.offset, 0) for each in consumer.committed(self.places(), PATIENCE)]

    def acknowledged(self):
        return sum(self.committed())


def line(source, sink, *middle, letters=None, sink_options=None, **source_options):
    """A pipeline. Each of `middle` adds a node to the builder."""

    def pipeline(builder, context):
        if letters is not None:
            builder.set_dead_letter_sink(letters)
        builder.connect(
            builder.add_source(source, "read", **source_options),
            *(add(builder) for add in middle),
            builder.add_sink(sink, "save", **(sink_options or {})),
        )

    return pipeline


def run(pipeline, context=None):
    """It is cancelled if it hangs."""
    context = context or PipelineContext()
    timer = threading.Timer(PATIENCE, context.cancellation_token.cancel)
    timer.start()
    try:
        return PipelineRunner().run(pipeline, context)
    finally:
        timer.cancel()


def read(source, context=None, **options):
    messages = []
    run(line(source, messages.append, **options), context)
    return messages


def values(messages):
    return [message.value for message in messages]


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return result


@contextmanager
def running(pipeline, context=None):
    """Runs it in a thread, and stops it at the end. Gives a list for its report or its error."""
    context, outcome = context or PipelineContext(), []

    def work():
        try:
            outcome.append(run(pipeline, context))
        except Exception as error:
            outcome.append(error)

    thread = threading.Thread(target=work)
    thread.start()
    try:
        yield outcome
    finally:
        context.request_stop()
        thread.join()


def closed_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class Proxy:
    """Forwards TCP to one address, and can cut its connections, lose a reply or refuse new ones."""

    def __init__(self, host, port, rewrite=lambda reply: reply):
        self.is_down = False
        self.loses_reply_with = None
        self.target, self._rewrite, self._sockets = (host, port), rewrite, []
        self._server = socket.create_server(("127.0.0.1", 0))
        self.port = self._server.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        for each in list(self._sockets):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def close(self):
        self.is_down = True
        self._server.shutdown(socket.SHUT_RDWR)
        self._server.close()
        self.cut()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._server.accept()
                if self.is_down:
                    client.close()
                    continue
                server = socket.create_connection(self.target)
                self._sockets += [client, server]
                for ends in (client, server, False), (server, client, True):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._copy, args=ends, daemon=True).start()

    def _copy(self, source, target, is_reply):
        with source, suppress(OSError):
            while data := source.recv(1 << 20):
                if is_reply and self.loses_reply_with and self.loses_reply_with in data:
                    self.loses_reply_with = None
                    break
                target.sendall(self._rewrite(data) if is_reply else data)
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)


@contextmanager
def behind_proxy(broker, change=lambda reply: reply):
    """Gives the address to use in place of the broker's, and the proxies."""
    if isinstance(broker, Stream):
        options = broker.client.connection_pool.connection_kwargs
        with closing(Proxy(options["host"], options["port"])) as proxy:
            address = f"{options['host']}:{options['port']}"
            yield broker.url.replace(address, f"127.0.0.1:{proxy.port}"), [proxy]
        return
    proxies = {}

    def rewrite(reply):
        """Kafka's replies name the brokers, and clients go on to those addresses."""
        for port, proxy in proxies.items():
            reply = reply.replace(*(b"127.0.0.1" + p.to_bytes(4) for p in (port, proxy.port)))
        return change(reply)

    for server in broker.servers.split(","):
        port = int(server.rpartition(":")[2])
        proxies[port] = Proxy("127.0.0.1", port, rewrite)
    try:
        yield (
            ",".join(f"127.0.0.1:{each.port}" for each in proxies.values()),
            list(proxies.values()),
        )
    finally:
        for proxy in proxies.values():
            proxy.close()
