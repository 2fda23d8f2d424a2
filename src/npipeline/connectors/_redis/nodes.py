"""The source that reads a Redis stream in a consumer group."""

from __future__ import annotations

import math
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from datetime import timedelta
from typing import Any, Self

from npipeline import ConfigurationError, FailedItem, Fate, PipelineContext
from npipeline.connectors._errors import InvalidValue
from npipeline.connectors._messages import BrokerSink, GroupSource, Message, decoder, require_name
from npipeline.connectors._redis.server import GAP_PREFIX, Server
from npipeline.connectors._redis.session import Entry, Member, RedisSession
from npipeline.extend import Job, require_count, to_seconds


class RedisStreamSource(GroupSource[RedisSession]):
    """Gives a stream's entries as `Message`s, and acknowledges each once it has settled.

    Delivery is at least once, also under a checkpoint. Workers with the same `group` share the
    entries; a new group starts at the first. An entry with no field `value` gives the dict of its
    fields, as text. One that cannot be decoded, or was trimmed before the group had finished it, is
    a `RowError` for the node's policy. A lost connection is made again, for about ten seconds;
    after that, or if the first cannot be made, the stream ends with `BrokerUnavailableError` and
    can be restarted.

    Args:
        url: Such as `redis://:password@host:6379/0`. Its query can hold redis-py's options.
        stream: The key. A missing stream is made, or with `until_end` is a `BrokerError`.
        group: The consumer group, which is made if it is missing.
        row_type: A class to build and check each value as.
        consumer: This worker's name in the group; by default one that is unique to the run, or
            under a checkpoint to the job. A worker with a lasting name takes up what it left
            pending first, without waiting.
        claim_after: Seconds after which the entries of a worker that has died are taken over. A
            living worker keeps its own, however long they take.
        max_deliveries: An entry on its last delivery is processed alone. After that it is a
            `RowError`, so one that kills its worker cannot do so for ever.
        loads: Decodes the bytes of the field `value`, in place of JSON.
        until_end: End after the entries that were there at the start, and can be claimed by then.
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
        self._server = Server(url)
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
        """Save their ids, so that a resume acknowledges these entries and does not read them."""
        return " ".join([*(str(each.id) for each in items), *list(self._member.settled)]) or None

    def commit(self, finished: bool) -> None:
        if finished:  # so the job's name leaves the group
            self._member.consumer = self._consumer

    def partition_of(self, message: Message) -> None:
        """For watermarks: a stream is not partitioned, which they and checkpoints record as None."""

    def partitions(self) -> dict[None, bool]:
        """For watermarks: a source that cannot reach its server has a backlog, and is not idle."""
        return {None: self._session is None or self._session.has_backlog}

    async def __aexit__(self, error_type: Any, *_: object) -> None:
        context = PipelineContext.current()
        is_unread = self._session is None and self._closed_session is None
        if is_unread and self._member.settled and context is not None:
            self._session = self._new_session(context)  # a resume does not read an ended source
        await super().__aexit__(error_type)

    async def open_stream(self, context: PipelineContext) -> AsyncIterator[Message | FailedItem]:
        session = await self._begin(context)
        entries = session.entries
        while True:
            while entries:
                yield self._item(session.give())
            session.is_wanted = True
            while not (entries or session.has_ended):
                if session.asks_if_at_rest and self._is_at_rest is not None:
                    session.is_at_rest = await self._is_at_rest()
                    session.asks_if_at_rest = False
                await session.until_changed()
            if not entries:
                return

    def on_settled(self, message: Message, fate: Fate) -> None:
        """Have the entry acknowledged: in a moment, and before the node closes."""
        member, entry_id = self._member, message.id
        if entry_id in member.in_flight:
            member.settled.add(entry_id)
            member.in_flight.remove(entry_id)
            if member.is_waiting_for_items and self._session is not None:
                self._session.nudge.set()

    def _new_session(self, context: PipelineContext) -> RedisSession:
        return RedisSession(self._member, self._place, context)

    def _new_member(self, job: Job | None) -> Member:
        jobs_name = None if job is None else f"job-{job.id}-{job.node_id}"
        return Member(
            self._server,
            self._stream,
            self._group,
            self._consumer or jobs_name,
            claim_after=self._claim_after,
            max_deliveries=self._max_deliveries,
            until_end=self._until_end,
            max_in_flight=self._max_in_flight,
            # A checkpoint settles whatever a node holds.
            can_wait_for_items=job is not None or not self._may_need_more_to_settle,
            is_checkpointed=job is not None,
        )

    def _item(self, entry: Entry) -> Message | FailedItem:
        entry_id, fields, deliveries = entry
        if entry_id.startswith(GAP_PREFIX):
            return self._gap(entry_id)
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

    def _gap(self, name: str) -> FailedItem:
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

    An entry has one field, `value`: bytes as they are, anything else as JSON. A value with no JSON
    form is a `RowError`, and nothing of its batch is sent. A call returns once Redis has the
    entries. It runs in a thread and is not repeated: after a `BrokerUnavailableError` they may be
    there or not, so a policy's retry can add them twice.

    Args:
        url: Such as `redis://:password@host:6379/0`. Its query can hold redis-py's options.
        stream: The key. Redis makes the stream if it is missing.
        dumps: Encodes each value as bytes or text, in place of JSON.
    """

    def __init__(
        self, url: str, stream: str, *, dumps: Callable[[Any], bytes | str] | None = None
    ) -> None:
        self._server = Server(url)
        self._stream = require_name("stream", stream)
        super().__init__(f"{self._server.name}, stream {stream!r}", dumps)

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
        raise explained  # outside the handler, so that its context does not hold a payload
