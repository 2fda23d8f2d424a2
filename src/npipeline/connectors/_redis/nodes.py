"""Defines the source that reads a Redis stream in a consumer group, and the sink that adds to one."""

from __future__ import annotations

import math
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from datetime import timedelta
from typing import Any, Self

from npipeline import ConfigurationError, FailedItem, Fate, PipelineContext
from npipeline.connectors._errors import InvalidValue, require_name
from npipeline.connectors._messages import BrokerSink, GroupSource, Message, decoder
from npipeline.connectors._redis.server import GAP_PREFIX, RedisServer
from npipeline.connectors._redis.session import GroupMember, RedisSession, StreamEntry
from npipeline.extend import Job, require_count, to_seconds


class RedisStreamSource(GroupSource[RedisSession]):
    """Emits a stream's entries as `Message`s, and acknowledges each when the pipeline has finished it.

    Delivery is at least once, also under a checkpoint. Workers with the same `group` share the
    entries, and a new group starts at the first entry. If an entry has no field `value`, the message's
    value is a dict of its fields, as text. An entry that cannot be decoded, or was trimmed before the
    group had finished it, is a `RowError` for the node's policy.

    The source tries to restore a lost connection for about ten seconds. After that, or if the first
    connection fails, it raises `BrokerUnavailableError`, and a policy can restart it.

    Args:
        url: A URL such as `redis://:password@host:6379/0`. Its query can hold redis-py's options.
        stream: The stream's key. A missing stream is created, or with `until_end` raises `BrokerError`.
        group: The consumer group, which is created if it is missing.
        row_type: A class that each value is validated against and converted to.
        consumer: This worker's name in the group. The default is unique to the run, or under a
            checkpoint to the job. A worker that reuses a name first reads what that name left pending.
        claim_after: The seconds after which a dead worker's entries are taken over. A living worker
            keeps its own, however long they take.
        max_deliveries: How often an entry may be delivered before it becomes a `RowError`, so that it
            cannot crash workers for ever. On its last delivery, an entry is processed alone.
        loads: A function that decodes the bytes of the field `value`, in place of JSON.
        until_end: If true, the source ends after the entries that existed when the run started. It
            does not wait for those that other workers still hold.
    """

    def __init__(
        self,
        url: str,
        stream: str,
        group: str,
        row_type: Any = None,
        *,
        consumer: str | None = None,
        claim_after: float | timedelta = 60,
        max_deliveries: int | None = None,
        loads: Callable[[bytes], Any] | None = None,
        until_end: bool = False,
    ) -> None:
        super().__init__()
        self._server = RedisServer(url)
        self._stream, self._group = require_name("stream", stream), require_name("group", group)
        self._consumer = None if consumer is None else require_name("consumer", consumer)
        self._claim_after = to_seconds(claim_after, "claim_after")
        if math.isinf(self._claim_after):
            raise ConfigurationError(
                "claim_after must be finite, or a dead worker's messages are lost."
            )
        if max_deliveries is not None:
            require_count("max_deliveries", max_deliveries)
        self._max_deliveries, self._until_end = max_deliveries, until_end
        self._decode = decoder(row_type, loads)
        self._decode_fields = decoder(row_type, _as_text)
        self._is_at_rest: Callable[[], Awaitable[bool]] | None = None
        self._place = f"{self._server.name}, stream {stream!r}"
        self._member = self._new_member(None)

    def checkpoint_target(self) -> str:
        return f"{self._place}, group {self._group!r}"

    def join_job(self, job: Job | None, state: Any) -> None:
        self._member = self._new_member(job)
        self._member.settled.update((state or "").split())

    def note_rest_check(self, is_at_rest: Callable[[], Awaitable[bool]]) -> None:
        self._is_at_rest = is_at_rest

    def snapshot_covered(self, items: Sequence[Message]) -> str | None:
        """Return the ids for a checkpoint to save. A resume acknowledges them, and does not emit them."""
        return " ".join([*(str(each.id) for each in items), *list(self._member.settled)]) or None

    def commit(self, finished: bool) -> None:
        if finished:  # The session then deletes the job's consumer name from the group.
            self._member.consumer = self._consumer

    def partition_of(self, message: Message) -> None:
        """Return None, because a stream has only one partition, and so one watermark."""

    def partitions(self) -> dict[None, bool]:
        """Report whether entries may be unread. A source that cannot reach its server is not idle."""
        return {None: self._session is None or self._session.has_backlog}

    async def __aexit__(self, error_type: Any, *_: object) -> None:
        context = PipelineContext.current()
        is_unread = self._session is None and self._closed_session is None
        if is_unread and self._member.settled and context is not None:
            # A resume does not read a source that had ended, but must send its acknowledgements.
            self._session = self._new_session(context)
        await super().__aexit__(error_type)

    async def open_stream(self, context: PipelineContext) -> AsyncIterator[Message | FailedItem]:
        session = await self._begin(context)
        entries = session.entries
        while True:
            while entries:
                yield self._to_item(session.emit())
            session.needs_messages = True
            while not (entries or session.has_ended):
                if session.asks_if_at_rest and self._is_at_rest is not None:
                    session.is_at_rest = await self._is_at_rest()
                    session.asks_if_at_rest = False
                await session.until_changed()
            if not entries:
                return

    def on_settled(self, message: Message, fate: Fate) -> None:
        """Queue the entry's acknowledgement. The session sends it soon, and before the node closes."""
        member, entry_id = self._member, message.id
        if entry_id in member.in_flight:
            member.settled.add(entry_id)
            member.in_flight.remove(entry_id)
            if member.is_waiting_for_items and self._session is not None:
                self._session.wake_thread.set()

    def _new_session(self, context: PipelineContext) -> RedisSession:
        return RedisSession(self._member, self._place, context)

    def _new_member(self, job: Job | None) -> GroupMember:
        jobs_name = None if job is None else f"job-{job.id}-{job.node_id}"
        return GroupMember(
            self._server,
            self._stream,
            self._group,
            self._consumer or jobs_name,
            claim_after=self._claim_after,
            max_deliveries=self._max_deliveries,
            until_end=self._until_end,
            max_in_flight=self._max_in_flight,
            # A checkpoint settles the items that nodes hold, so waiting for them cannot hang.
            can_wait_for_items=job is not None or not self._downstream_holds_items,
            is_checkpointed=job is not None,
        )

    def _to_item(self, entry: StreamEntry) -> Message | FailedItem:
        entry_id, fields, deliveries = entry
        if entry_id.startswith(GAP_PREFIX):
            return self._report_gap(entry_id)
        value = None if fields is None else fields.pop(b"value", None)
        problem = None
        if fields is None:
            problem = InvalidValue(
                "it was deleted before any worker had finished it. Trim the stream less eagerly."
            )
        else:
            try:
                if value is None:
                    value, fields = self._decode_fields(fields), None
                else:
                    value = self._decode(value)
            except InvalidValue as invalid:
                problem = invalid
        if deliveries and problem is None and deliveries >= (self._max_deliveries or math.inf):
            problem = InvalidValue(
                f"it was delivered {deliveries} times and never finished, and max_deliveries is "
                f"{self._max_deliveries}. It may be what ends its worker: dead-letter it."
            )
        headers = {k.decode(errors="backslashreplace"): v for k, v in (fields or {}).items()}
        timestamp = int(entry_id.partition("-")[0]) / 1000
        message = Message(value, None, headers, None, None, None, timestamp, self._stream, entry_id)
        if problem is None:
            return message
        return FailedItem(message, problem.at(f"{self._place}, entry {entry_id}"))

    def _report_gap(self, name: str) -> FailedItem:
        count, after, _ = name.removeprefix(GAP_PREFIX).split(":")
        what = f"{count} of the entries after {after} were trimmed or deleted"
        if not count:
            what = f"entries after {after} may have been trimmed or deleted"
        problem = InvalidValue(
            f"{what} before the group {self._group!r} had read them. Trim the stream less eagerly. "
            "To go on without them, have the source's policy skip or dead-letter this RowError."
        )
        return FailedItem(Message(None, stream=self._stream, id=name), problem.at(self._place))


def _as_text(fields: dict[bytes, bytes]) -> dict[str, str]:
    try:
        return {name.decode(): value.decode() for name, value in fields.items()}
    except UnicodeDecodeError:
        raise InvalidValue(
            "it has no field 'value', and its other fields are not UTF-8 text. Have the producer "
            "put a binary payload in 'value'."
        ) from None


class RedisStreamSink(BrokerSink):
    """Adds a value, a `Message`'s value, or a list of them in one transaction, to a stream.

    Each entry has one field, `value`. Bytes are stored as they are, and anything else as JSON. A value
    that cannot be encoded raises `RowError`, and nothing of its batch is sent. A call runs in a thread,
    and returns once Redis has the entries. The sink never retries. After a `BrokerUnavailableError`
    the entries may or may not be there, so a policy's retry can add them twice.

    Args:
        url: A URL such as `redis://:password@host:6379/0`. Its query can hold redis-py's options.
        stream: The stream's key. Redis creates the stream if it is missing.
        dumps: A function that encodes each value as bytes or text, in place of JSON.
    """

    def __init__(
        self, url: str, stream: str, *, dumps: Callable[[Any], bytes | str] | None = None
    ) -> None:
        self._server = RedisServer(url)
        self._stream = require_name("stream", stream)
        super().__init__(f"{self._server.name}, stream {stream!r}", dumps)

    def __enter__(self) -> Self:
        client = self._server.client()
        try:
            client.xlen(self._stream)  # A wrong address or key fails here, before any item is read.
        except self._server.library.RedisError as error:
            client.close()
            explained = self._server.explain(self._place, error)
            raise explained from explained.__cause__
        self._clients.append(client)
        return self

    def __exit__(self, *_: object) -> None:
        self._clients.pop().close()

    def _to_record(self, item: Any) -> bytes:
        return self._encode(item.value if isinstance(item, Message) else item)

    def _send(self, client: Any, records: list[bytes]) -> None:
        is_batch = len(records) > 1
        commands = client.pipeline() if is_batch else client
        try:
            for payload in records:
                commands.xadd(self._stream, {"value": payload})
            if is_batch:
                commands.execute()
            return
        except self._server.library.RedisError as error:
            explained = self._server.explain(self._place, error)
        # After a failover, the open connections lead to a replica.
        client.connection_pool.disconnect(inuse_connections=False)
        raise explained  # Inside `except`, its `__context__` would be an error that quotes the payload.
