"""Defines the source that reads Kafka topics, in a consumer group or alone under a checkpoint."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from operator import methodcaller
from typing import Any

from npipeline import ConfigurationError, FailedItem, Fate, PipelineContext
from npipeline.connectors._errors import InvalidValue, require_name
from npipeline.connectors._kafka.cluster import Cluster, require_topic
from npipeline.connectors._kafka.session import (
    KafkaSession,
    Key,
    Offsets,
    PartitionProgress,
    Subscription,
)
from npipeline.connectors._messages import MAX_UNACKED, GroupSource, Message, decoder
from npipeline.extend import Job, NodeSpec

# If a header's name is not UTF-8, confluent-kafka returns a corrupt list with an exception set. Python's
# optimised method call misses that exception, and the list then crashes the process. This call raises it.
_headers_of = methodcaller("headers")


class KafkaSource(GroupSource[KafkaSession]):
    """Reads topics and emits each record as a `Message`, in order within each partition.

    Workers with the same `group` share the partitions, and delivery is at least once: an offset is
    committed when the pipeline has finished with every message before it. Reading waits while 1,000
    finished messages are uncommitted. With `max_in_flight=n` on the node, it waits while `n` messages
    are uncommitted, finished or not. Losing a partition that feeds a join or an aggregate fails the run.

    Under a checkpoint the source reads all partitions and resumes from the saved offsets, so each
    message counts once. It still commits the group's offsets, for monitoring.

    A message that cannot be decoded is a `RowError` for the node's policy, and a tombstone has the
    value None. A missing topic, a refused login or an offset that retention has removed raises
    `BrokerError`. Once the client has reached the cluster, it reconnects by itself.

    Args:
        servers: The brokers' addresses, as `"host:9092,other:9092"` or as a list.
        topics: A topic's name, or a list of names.
        group: The consumer group. A new one starts at the earliest message.
        row_type: A class that each value is validated against and converted to.
        config: librdkafka's settings, such as those for a login. `auto.offset.reset` says only
            where a new group starts.
        loads: A function that decodes a message's bytes, in place of JSON.
        until_end: If true, the source ends after the messages that existed when the run started.
    """

    resumes = True

    def __init__(
        self,
        servers: str | Sequence[str],
        topics: str | Sequence[str],
        group: str,
        row_type: Any = None,
        *,
        config: Mapping[str, Any] | None = None,
        loads: Callable[[bytes], Any] | None = None,
        until_end: bool = False,
    ) -> None:
        super().__init__()
        fixed = {
            "group.id": require_name("group", group),
            "enable.auto.commit": False,
            "enable.partition.eof": True,
        }
        self._cluster = Cluster(servers, config, fixed)
        self._topics = sorted(
            set(map(require_topic, [topics] if isinstance(topics, str) else topics))
        )
        if not self._topics:
            raise ConfigurationError("topics is empty. Name at least one.")
        self._until_end = until_end
        self._decode = decoder(row_type, loads)
        self._place = f"{self._cluster.name}, group {group!r}"
        self._is_waiting_for_commit = False
        self._stateful_node: str | None = None
        self.join_job(None, None)

    def note_place(self, node: NodeSpec, downstream: Sequence[NodeSpec]) -> None:
        super().note_place(node, downstream)
        stateful = (
            each.id for each in downstream if each.operator and each.operator.needs_all_input
        )
        self._stateful_node = next(stateful, None)

    def checkpoint_target(self) -> str:
        return f"{self._cluster.name}, topics {self._topics}"

    def join_job(self, job: Job | None, state: Any) -> None:
        state = state or {}
        start = self._cluster.config.get("auto.offset.reset")
        self._subscription = Subscription(
            self._cluster,
            self._topics,
            self._until_end,
            starts_at_latest=start in ("latest", "largest", "end"),
            stateful_node=self._stateful_node if job is None else None,
            positions=None if job is None else _from_rows(state.get("offsets", ())),
            is_resumed=job is not None and job.resumed,
            ends=_from_rows(state["ends"]) if self._until_end and "ends" in state else None,
        )
        self._snapshot: Offsets = {}

    def snapshot(self) -> Any:
        subscription = self._subscription
        self._snapshot = dict(subscription.positions or {})
        state = {"offsets": _as_rows(self._snapshot)}
        return state if subscription.ends is None else state | {"ends": _as_rows(subscription.ends)}

    def commit(self, finished: bool) -> None:
        self._subscription.checkpointed = self._snapshot

    def carry_over(self, state: Any) -> Any:
        return state and {"offsets": state["offsets"]}

    def partition_of(self, message: Message) -> tuple[str | None, int | None]:
        """Return the message's topic and partition number. Each such pair has its own watermark."""
        return message.topic, message.partition

    def partitions(self) -> dict[Key, bool]:
        """Map each partition being read to whether it may have unread messages, and so is not idle."""
        if (session := self._session) is None:
            return {}
        return {
            key: each.has_backlog or session.may_be_down
            for key, each in session.assigned.items()
            if not each.has_ended
        }

    def on_settled(self, message: Message, fate: Fate) -> None:
        """Let the message's offset be committed, once those before it have settled too."""
        session = self._session
        partitions: Any = self._subscription.previous if session is None else session.assigned
        if (partition := partitions.get((message.topic, message.partition))) is not None:
            partition.settle(message.offset)
            if self._is_waiting_for_commit and session is not None:
                session.ask_for_commit()

    async def __aexit__(self, error_type: Any, *_: object) -> None:
        subscription = self._subscription
        if self._session is not None and self._session.assigned:
            subscription.previous = self._session.assigned
        await super().__aexit__(error_type)
        partitions = list(subscription.previous.values())
        # This only records the error. `open_stream` raises it if the source is restarted in this run.
        subscription.note_loss(self._place, partitions, "a restart has given up")

    async def open_stream(self, context: PipelineContext) -> AsyncIterator[Message | FailedItem]:
        subscription = self._subscription
        if subscription.lost is not None:
            raise subscription.lost
        session = await self._begin(context)
        positions, room = subscription.positions, 0
        while True:
            while not session.fetched:
                if self._has_ended(session):
                    return
                session.needs_messages = True
                await session.until_changed()
            session.needs_messages = False
            session.raise_if_failed()
            assigned, records = session.fetched.popleft()
            session.wake_thread.set()
            # At this rate we would reach the limit on uncommitted messages before the next timed commit.
            if len(records) > MAX_UNACKED // 4:
                session.ask_for_commit()
            for record in records:
                key, offset = (record.topic(), record.partition()), record.offset()
                partition = assigned.get(key)
                if partition is None or partition.has_ended:
                    continue
                end = partition.end
                if record.error() is not None or (end is not None and offset >= end):
                    reached = offset if end is None else min(offset, end)
                    if positions is not None:
                        positions[key] = partition.position = max(positions[key], reached)
                    elif not partition.is_revoked and subscription.lost is None:
                        partition.skip_gap(reached)
                    partition.is_caught_up, partition.has_ended = True, end is not None
                    continue
                if room <= 0 and positions is None:
                    room = await self._wait_for_room(session)
                if partition.is_revoked or subscription.lost is not None:
                    continue
                if positions is None:
                    room -= 1
                    partition.emit(offset)
                else:
                    positions[key] = offset + 1
                    partition.is_caught_up = False
                yield self._to_item(record, key, offset)
                if offset + 1 == end:
                    partition.has_ended = True

    def _new_session(self, context: PipelineContext) -> KafkaSession:
        return KafkaSession(self._subscription, self._place, context)

    def _has_ended(self, session: KafkaSession) -> bool:
        if self._subscription.lost is not None:
            raise self._subscription.lost
        partitions = session.assigned.values()
        return session.others_have_finished or (
            bool(partitions) and all(each.has_ended for each in partitions)
        )

    async def _wait_for_room(self, session: KafkaSession) -> int:
        """Wait until the uncommitted messages are under their limit. Return how many more may be emitted."""
        cap = self._max_in_flight or MAX_UNACKED
        try:
            while (room := cap - sum(map(self._count_uncommitted, session.assigned.values()))) <= 0:
                self._is_waiting_for_commit = True
                session.ask_for_commit()
                await session.until_changed()
        finally:
            self._is_waiting_for_commit = False
        return room

    def _count_uncommitted(self, partition: PartitionProgress) -> int:
        """Return how many of the partition's uncommitted messages count towards the limit."""
        if self._downstream_holds_items:
            return partition.settled[0] - partition.committed
        uncommitted = partition.emitted - partition.committed
        return uncommitted if self._max_in_flight else uncommitted - len(partition.unsettled)

    def _to_item(self, record: Any, key: Key, offset: int) -> Message | FailedItem:
        value, problem = record.value(), None
        try:
            value = None if value is None else self._decode(value)
        except InvalidValue as invalid:
            problem = invalid
        try:
            pairs = _headers_of(record)
        except (UnicodeDecodeError, SystemError):
            pairs, value = None, record.value()
            problem = InvalidValue("the name of a header is not UTF-8 text. Mend its producer.")
        headers = _group_headers(pairs) if pairs else {}
        kind, milliseconds = record.timestamp()
        timestamp = milliseconds / 1000 if kind else None
        message = Message(value, record.key(), headers, key[0], key[1], offset, timestamp)
        if problem is None:
            return message
        place = f"{self._cluster.name}, topic {key[0]!r}, partition {key[1]}, offset {offset}"
        return FailedItem(message, problem.at(place))


def _group_headers(pairs: list[tuple[str, bytes | None]]) -> dict[str, Any]:
    grouped: dict[str, list[bytes | None]] = {}
    for name, value in pairs:
        grouped.setdefault(name, []).append(value)
    return {name: values if values[1:] else values[0] for name, values in grouped.items()}


def _as_rows(offsets: Offsets) -> list[list[Any]]:
    return [[*key, offset] for key, offset in sorted(offsets.items())]


def _from_rows(rows: Any) -> Offsets:
    return {(topic, number): offset for topic, number, offset in rows}
