"""The sink that adds entries to a Redis stream."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

from npipeline.connectors._errors import ConnectorError, InvalidValue
from npipeline.connectors._messages import Message, encoder, require_name
from npipeline.connectors._redis.server import Server
from npipeline.connectors._rows import rows_of
from npipeline.extend import Participant


class RedisStreamSink(Participant):
    """Adds a value, a `Message`'s value, or a list of them in one transaction, to a stream.

    An entry has one field, `value`: bytes as they are, anything else as JSON. A value with no JSON
    form is a `RowError`, and nothing of its batch is sent. A call returns once Redis has the
    entries. It runs in a thread and is not repeated: after a `BrokerUnavailableError` they may be
    there or not, so a policy's retry can add them twice.

    Args:
        url: Such as `redis://:password@host:6379/0`. Its query can hold redis-py's options.
        stream: The key. Redis makes the stream if it is missing.
        dumps: Encodes each value as bytes or text, in place of JSON.
    """

    blocking = True
    idempotent = False

    def __init__(
        self, url: str, stream: str, *, dumps: Callable[[Any], bytes | str] | None = None
    ) -> None:
        self._encode = encoder(dumps)
        self._server = Server(url)
        self._stream = require_name("stream", stream)
        self._place = f"{self._server.name}, stream {stream!r}"
        self._clients: list[Any] = []

    def __enter__(self) -> Self:
        client = self._server.client()
        try:
            client.xlen(self._stream)  # so that a wrong address or key fails before any item moves
        except self._server.library.RedisError as error:
            client.close()
            explained = self._server.explain(self._place, error)
            raise explained from explained.__cause__
        self._clients.append(client)
        return self

    def __exit__(self, *_: object) -> None:
        self._clients.pop().close()

    def __call__(self, item: Any) -> None:
        if not self._clients:
            raise ConnectorError(
                "This RedisStreamSink is not open. Pass it to add_sink() itself, or call it inside "
                "`with`."
            )
        try:
            values = (each.value if isinstance(each, Message) else each for each in rows_of(item))
            payloads = list(map(self._encode, values))
        except InvalidValue as invalid:
            raise invalid.at(self._place) from None
        client, is_batch = self._clients[0], len(payloads) > 1
        commands = client.pipeline() if is_batch else client
        try:
            for payload in payloads:
                commands.xadd(self._stream, {"value": payload})
            if is_batch:
                commands.execute()
            return
        except self._server.library.RedisError as error:
            explained = self._server.explain(self._place, error)
        # After a failover, the open connections lead to a replica.
        client.connection_pool.disconnect(inuse_connections=False)
        raise explained  # outside the handler, so that its context does not hold a payload

    def checkpoint_target(self) -> str:
        return self._place
