"""Defines the sink that produces messages to a Kafka topic."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self
from uuid import UUID

from npipeline import ConfigurationError, PipelineContext
from npipeline._text import kind_of
from npipeline.connectors._errors import ConnectorError, InvalidValue
from npipeline.connectors._kafka.cluster import Cluster, KafkaConnection, explain, require_topic
from npipeline.connectors._messages import BrokerError, BrokerSink, Message
from npipeline.connectors._rows import rows_of

_POLL_SECONDS = 0.1
_DEFAULT_MAX_BYTES = 1_000_000
_RECORD_OVERHEAD = 36  # librdkafka adds this many bytes to the size of each message.
_DEFAULTS = {
    "linger.ms": 0,  # Each call waits for its delivery, so lingering would gather no more messages.
    "message.timeout.ms": 30_000,
    "partitioner": "murmur2_random",  # This sends a key to the partition that Java's producer would.
}
_REFUSED_MESSAGE = ("MSG_SIZE_TOO_LARGE", "INVALID_RECORD")


class KafkaSink(BrokerSink):
    """Produces a value, a `Message` with its key and headers, or a list of them, in order.

    Bytes are sent as they are, and anything else as JSON. A `Message` with a key and the value None
    is a tombstone. A message that is too large or cannot be encoded raises `RowError`, and nothing of
    its batch is sent. If the cluster accepts only a part of a batch, the call raises `BrokerError`.

    A call runs in a thread, and returns once the cluster has confirmed all of its messages. If that
    takes over 30 s, it raises `BrokerUnavailableError`. Some messages may have arrived by then, so a
    policy's retry can send them twice.

    Args:
        servers: The brokers' addresses, as `"host:9092,other:9092"` or as a list.
        topic: The topic's name. It must exist, unless the cluster creates topics by itself.
        key: A function that returns the key of a value or `Message`: bytes, text, a whole number or None.
            A key goes to the partition that Kafka's Java producer chooses for it.
        config: librdkafka's settings, such as those for a login.
        dumps: A function that encodes each value as bytes or text, in place of JSON.
    """

    def __init__(
        self,
        servers: str | Sequence[str],
        topic: str,
        *,
        key: Callable[[Any], Any] | None = None,
        config: Mapping[str, Any] | None = None,
        dumps: Callable[[Any], bytes | str] | None = None,
    ) -> None:
        self._cluster = Cluster(servers, config, {"delivery.report.only.error": False})
        self._topic = require_topic(topic)
        if key is not None and not callable(key):
            raise ConfigurationError(
                f"key must be a function, such as lambda order: order['id'], not {key!r}."
            )
        self._key = key
        self._settings = self._with_defaults(self._cluster.config)
        self._max_bytes = int(self._settings.get("message.max.bytes", _DEFAULT_MAX_BYTES))
        super().__init__(f"{self._cluster.name}, topic {topic!r}", dumps)
        self._polling = threading.Lock()

    @staticmethod
    def _with_defaults(config: dict[str, Any]) -> dict[str, Any]:
        acks = str(config.get("acks", config.get("request.required.acks", "all")))
        if acks == "0":
            raise ConfigurationError(
                "With acks=0 in config=, nothing says that the cluster has a message. Remove it."
            )
        # Without idempotence, the client's own retries could repeat and reorder messages.
        # The defaults come first, so that `config` overrides them even if it uses an alias.
        return {**_DEFAULTS, "enable.idempotence": acks in ("all", "-1"), **config}

    def __enter__(self) -> Self:
        connection = KafkaConnection(self._cluster, "Producer", self._settings)
        try:
            connection.partitions_of(self._topic, _is_cancelled)
        except BaseException:
            _close(connection)
            raise
        self._clients.append(connection)
        return self

    def __exit__(self, *_: object) -> None:
        _close(self._clients.pop())

    def _send(self, client: KafkaConnection, records: list[dict[str, Any]]) -> None:
        kafka = self._cluster.library
        try:
            reports = self._produce(client.client, records)
        except kafka.KafkaException as raised:
            raise explain(self._place, raised.args[0]) from raised
        errors = [each for each in reports if each is not None]
        for error in errors:
            if error.name() not in _REFUSED_MESSAGE:
                raise explain(self._place, error) from kafka.KafkaException(error)
        if not errors:
            return
        problem = f"the topic refused a message ({errors[0].str()}). Check its settings."
        if len(errors) == len(records):
            raise InvalidValue(problem).at(self._place)
        raise BrokerError(
            f"{self._place}: {problem} It took {len(records) - len(errors)} of the batch's "
            f"{len(records)} messages, which a retry would send twice. Set message.max.bytes in "
            "config= to the topic's limit, to have a large message refused before any is sent."
        )

    def _produce(self, producer: Any, records: list[dict[str, Any]]) -> list[Any]:
        """Send the records, and return an error or None for each, in no particular order."""
        reports: list[Any] = []

        def report(error: Any, _: object) -> None:
            reports.append(error)

        def wait() -> None:
            if _is_cancelled():
                raise ConnectorError(f"{self._place}: the run ended before the cluster answered.")
            with self._polling:  # One thread's poll delivers the reports of all concurrent calls.
                if len(reports) < len(records):
                    producer.poll(_POLL_SECONDS)

        sent = 0
        while sent < len(records):
            try:
                producer.produce(topic=self._topic, **records[sent], on_delivery=report)
                sent += 1
            except BufferError:
                wait()
            except self._cluster.library.KafkaException as raised:
                reports.extend([raised.args[0]] * (len(records) - sent))
                break
        while len(reports) < len(records):
            wait()
        return reports

    def _to_record(self, item: Any) -> dict[str, Any]:
        message = item if isinstance(item, Message) else Message(item)
        key = _as_bytes("a key", message.key if self._key is None else self._key(item))
        is_tombstone = message is item and message.value is None and key is not None
        value = None if is_tombstone else self._encode(message.value)
        headers = [
            (_header_name(name), _as_bytes("a header", each))
            for name, values in message.headers.items()
            for each in rows_of(values)
        ]
        size = len(key or b"") + len(value or b"") + _RECORD_OVERHEAD
        size += sum(len(name.encode()) + len(each or b"") for name, each in headers)
        if size > self._max_bytes:
            raise InvalidValue(
                f"a message of {size:,} bytes is over the limit of {self._max_bytes:,}. Make it "
                "smaller, or raise message.max.bytes in config= and on the topic."
            )
        return {"value": value, "key": key, "headers": headers}


def _header_name(name: object) -> str:
    """Check a header's name early, as the client would refuse it after sending a part of the batch."""
    if not isinstance(name, str) or not name.isprintable():
        raise InvalidValue("the name of a header must be printable text. Rename it in a transform.")
    return name


def _as_bytes(what: str, value: Any) -> bytes | None:
    if value is None or isinstance(value, bytes):
        return value
    if isinstance(value, str | int | UUID):
        return str(value).encode("utf-8", "backslashreplace")
    raise InvalidValue(f"{kind_of(value)} cannot be {what}. Use bytes, text or a whole number.")


def _is_cancelled() -> bool:
    context = PipelineContext.current()
    return context is not None and context.cancellation_token.cancelled


def _close(connection: KafkaConnection) -> None:
    """Discard what a failed call left unsent, and close the client by deleting our reference to it."""
    connection.client.purge()
    connection.client.poll(0)
    del connection.client
