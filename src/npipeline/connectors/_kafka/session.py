"""Runs a Kafka consumer in a thread, which does all polling, committing and rebalancing.

The thread keeps polling when the pipeline is slow, with the partitions paused, so that the group does
not expel the worker. A message has settled once the pipeline has finished with it. No offset is
committed past a message that has not settled.
"""

from __future__ import annotations

import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from npipeline import PipelineContext
from npipeline.connectors._kafka.cluster import (
    ANSWER_SECONDS,
    Cluster,
    KafkaConnection,
    explain,
    is_transient,
)
from npipeline.connectors._messages import (
    TICK_SECONDS,
    BrokerError,
    BrokerSession,
    BrokerUnavailableError,
)

_FETCH_SIZE = 500
_POLL_SECONDS = 0.05
# A pause discards what the client has prefetched, so for a short delay we only stop polling.
_SECONDS_BEFORE_PAUSING = 0.5
_SECONDS_BETWEEN_REFRESHES = 30.0
_SECONDS_TO_CHECK = 1.0
_LAST_COMMIT_ATTEMPTS = 4
_REBALANCING = (
    *("REBALANCE_IN_PROGRESS", "ILLEGAL_GENERATION", "UNKNOWN_MEMBER_ID", "_ASSIGNMENT_LOST"),
    *("STALE_MEMBER_EPOCH", "FENCED_MEMBER_EPOCH", "_STATE"),
)


Key: TypeAlias = tuple[str, int]
Offsets: TypeAlias = dict[Key, int]


class PartitionProgress:
    """Tracks how far one assigned partition has been read, settled and committed.

    A partition that is revoked and assigned again gets a new object. Offsets have gaps, so we never
    subtract them to count messages. No lock is needed, because each attribute has one writer.
    """

    def __init__(self, key: Key, end: int | None, committed_offset: int = 0) -> None:
        self.key = key
        self.end = end
        """With `until_end`, reading stops before this offset."""

        # The source writes these, on the event loop.
        self.emitted = 0
        self.position = -1
        """This is the offset after the last emitted message, or after the gap that follows it."""
        self.unsettled: set[int] = set()
        self.has_ended = False
        self.is_caught_up = False
        self.settled = (0, -1)
        """This is the number of messages before the first unsettled one, and the offset to commit."""
        self._from_first_unsettled: deque[int] = deque()

        # The session's thread writes these.
        self.committed = 0
        """This counts the emitted messages whose offsets have been committed."""
        self.committed_offset = committed_offset
        self.high = -1
        """This is the offset at which the partition ended when the client last heard from the broker."""
        self.is_revoked = False

    @property
    def has_backlog(self) -> bool:
        return not self.is_caught_up or self.high > self.position

    def emit(self, offset: int) -> None:
        self.emitted += 1
        self.position = offset + 1
        self.is_caught_up = False
        self.unsettled.add(offset)
        self._from_first_unsettled.append(offset)

    def skip_gap(self, offset: int) -> None:
        """Advance to `offset`, over offsets that hold no message, such as a transaction's marker.

        If we did not commit past a marker, it would look like a lost message once retention removed it.
        """
        self.position = max(self.position, offset)
        if not self._from_first_unsettled:
            self.settled = (self.emitted, self.position)

    def settle(self, offset: int) -> None:
        unsettled, waiting = self.unsettled, self._from_first_unsettled
        unsettled.discard(offset)
        if waiting and waiting[0] == offset:
            waiting.popleft()
            while waiting and waiting[0] not in unsettled:
                waiting.popleft()
            self.settled = (self.emitted - len(waiting), waiting[0] if waiting else self.position)


@dataclass
class Subscription:
    """Holds what one run reads, and the state that must survive a restart of its source."""

    cluster: Cluster
    topics: list[str]
    until_end: bool
    starts_at_latest: bool
    stateful_node: str | None
    """This names a join or aggregate that the messages reach, if no checkpoint saves its state."""
    positions: Offsets | None
    """This has the next offset to read in each partition, or is None if there is no checkpoint."""
    is_resumed: bool
    ends: Offsets | None = None
    lost: BrokerError | None = None
    checkpointed: Offsets = field(default_factory=dict)
    """These are the positions that the last checkpoint saved."""
    previous: dict[Key, PartitionProgress] = field(default_factory=dict)
    """These are the previous session's partitions. The next one commits them before it joins."""

    def note_loss(self, place: str, partitions: list[PartitionProgress], how: str) -> None:
        """Record an error if a join or aggregate has seen messages of these lost partitions.

        Kafka will deliver those messages again, so they would be counted twice.
        """
        used = next((each for each in partitions if each.emitted), None)
        if used is not None and self.stateful_node is not None:
            self.lost = BrokerError(
                f"{place}: {how} partition {used.key[1]} of {used.key[0]!r}, and what "
                f"{self.stateful_node!r} holds of it cannot follow, so messages would be "
                "counted twice. Nothing is lost: run again, as the only worker of the group, and "
                "best with a checkpoint."
            )


class KafkaSession(BrokerSession):
    def __init__(self, subscription: Subscription, place: str, context: PipelineContext) -> None:
        super().__init__(place, context)
        self.fetched: deque[tuple[dict[Key, PartitionProgress], list[Any]]] = deque()
        """This queues batches of records for the source, each with the assignment at its arrival."""
        self.assigned: dict[Key, PartitionProgress] = {}
        """The thread replaces this dict and never changes it, so that the source can read it safely."""
        self.others_have_finished = False
        self._wants_commit = self._commit_failed = self._is_backed_up = False
        self._subscription = subscription
        self._kafka = subscription.cluster.library
        self._connection: KafkaConnection | None = None
        self._consumer: Any = None
        self._paused: set[Key] = set()
        self._uncommitted_starts: Offsets = {}
        """A new group starts at these latest offsets. Each partition is paused until that is committed."""
        self._polled_at = self._committed_at = self._refreshed_at = time.monotonic()
        self._last_committed: Offsets = {}
        self._last_warning = ""

    def ask_for_commit(self) -> None:
        """Ask the thread to commit the settled messages now, without waiting for its timer."""
        if not self._wants_commit and self.owes_acknowledgements():
            self._wants_commit = True
            self.wake_thread.set()

    @property
    def may_be_down(self) -> bool:
        """Return whether a connection has failed, and the brokers have not answered since."""
        return self._connection is None or self._connection.may_be_down

    def _work(self) -> None:
        try:
            self._connect()
            while not self._closing.is_set():
                self.wake_thread.clear()
                self._step()
        except self._kafka.KafkaException as error:
            if not self._closing.is_set():
                raise explain(self.place, error.args[0]) from error
        except BrokerError:
            if not self._closing.is_set():
                raise

    def _finish(self) -> None:
        for attempt in range(_LAST_COMMIT_ATTEMPTS):
            time.sleep(attempt * 0.02)
            error = self._commit(self._owned())
            if error is None or not is_transient(error):
                return
        if self.owes_acknowledgements():
            raise self._unacknowledged(error.str()) from self._kafka.KafkaException(error)

    def _disconnect(self) -> None:
        self.assigned = {}  # Closing revokes the partitions, which must not commit them again.
        if self._consumer is not None:
            self._consumer.close()

    def owes_acknowledgements(self) -> bool:
        return any(each.settled[0] > each.committed for each in self._owned())

    def _owned(self) -> list[PartitionProgress]:
        return list((self.assigned or self._subscription.previous).values())

    def _connect(self) -> None:
        subscription = self._subscription
        cluster = subscription.cluster
        # By default the client would silently skip messages that retention has removed.
        settings = cluster.config | {"auto.offset.reset": "error"}
        self._connection = KafkaConnection(cluster, "Consumer", settings)
        self._consumer = self._connection.client
        if self._closing.is_set():
            return
        self._commit(self._owned())
        subscription.previous = {}
        keys = [
            (topic, number)
            for topic in subscription.topics
            for number in self._connection.partitions_of(topic, self._closing.is_set)
        ]
        if subscription.until_end and subscription.ends is None:
            subscription.ends = {key: self._offset_range(key)[1] for key in keys}
        if subscription.positions is not None:
            self._assign_without_group(keys, subscription.starts_at_latest)
            return
        self._consumer.subscribe(
            subscription.topics,
            on_assign=self._on_assign,
            on_revoke=self._on_revoke,
            on_lost=self._on_lost,
        )

    def _step(self) -> None:
        now = time.monotonic()
        is_due = now - self._committed_at >= TICK_SECONDS
        if is_due or (self._wants_commit and not self._commit_failed):
            self._wants_commit = False
            self._commit_failed = self._commit(list(self.assigned.values())) is not None
            self._refresh_metadata()
            self._committed_at = time.monotonic()
            self._wake_source()
        is_full = len(self.fetched) >= 2
        if is_full and not self._is_backed_up and now - self._polled_at < _SECONDS_BEFORE_PAUSING:
            self.wake_thread.wait(TICK_SECONDS)
            return
        self._is_backed_up = is_full
        to_pause = {key for key, each in self.assigned.items() if is_full or each.has_ended}
        self._pause(to_pause | self._uncommitted_starts.keys())
        self._poll(waits=self.needs_messages and not self.fetched)
        self._polled_at = time.monotonic()

    def _poll(self, *, waits: bool) -> None:
        assert self._connection is not None
        records = self._consumer.consume(_FETCH_SIZE, 0)
        if not records and not waits:
            self.wake_thread.wait(_POLL_SECONDS)
        elif not records and (record := self._consumer.poll(_POLL_SECONDS)) is not None:
            records = [record]
        self._connection.raise_if_refused(self.place)
        if self._subscription.lost is not None:
            raise self._subscription.lost
        if records := [each for each in records if each.error() is None or self._is_end(each)]:
            self.fetched.append((self.assigned, records))
            self._wake_source()

    def _is_end(self, record: Any) -> bool:
        """Return whether an error event advanced the end of a partition. Raise if the error is permanent."""
        error = record.error()
        name = error.name()
        if name == "_PARTITION_EOF":
            return True
        if name in ("_AUTO_OFFSET_RESET", "OFFSET_OUT_OF_RANGE"):
            fix = "move the group's offsets with kafka-consumer-groups --reset-offsets"
            if self._subscription.positions is not None:
                fix = "reset the checkpoint"
            raise BrokerError(
                f"{self.place}: partition {record.partition()} of {record.topic()!r} no longer has "
                f"the next offset to read ({error.str()}). Retention has removed messages that were "
                f"never read, or the topic was made again. To go on without them, {fix}."
            )
        if not is_transient(error) and name not in (*_REBALANCING, "_MAX_POLL_EXCEEDED"):
            raise self._kafka.KafkaException(error)
        self._warn(error.str())
        return False

    def _pause(self, keys: set[Key]) -> None:
        if paused := keys - self._paused:
            self._consumer.pause([self._kafka.TopicPartition(*key) for key in paused])
        if resumed := self._paused - keys:
            self._consumer.resume([self._kafka.TopicPartition(*key) for key in resumed])
        self._paused = keys

    def _commit(self, partitions: list[PartitionProgress]) -> Any:
        """Commit the settled offsets. Return None or a transient error, and raise a permanent one."""
        subscription = self._subscription
        if self._consumer is None:
            return None
        settled = {
            each: each.settled for each in partitions
        }  # The loop may change these meanwhile.
        advanced = {
            each: (count, offset)
            for each, (count, offset) in settled.items()
            if count > each.committed or offset > each.committed_offset
        }
        offsets = self._uncommitted_starts | {each.key: mark[1] for each, mark in advanced.items()}
        if subscription.positions is not None and subscription.checkpointed != self._last_committed:
            offsets = subscription.checkpointed
        if (error := self._send_offsets(offsets)) is None:
            self._last_committed, self._uncommitted_starts = offsets or self._last_committed, {}
            for partition, mark in advanced.items():
                partition.committed, partition.committed_offset = mark
        return error

    def _send_offsets(self, offsets: Offsets) -> Any:
        if not offsets:
            return None
        places = [self._kafka.TopicPartition(*key, offset) for key, offset in offsets.items()]
        try:
            replies = self._consumer.commit(offsets=places, asynchronous=False)
            error = next((each.error for each in replies if each.error is not None), None)
        except self._kafka.KafkaException as raised:
            error = raised.args[0]
        if error is None:
            return None
        if self._subscription.positions is not None:
            self._warn(f"the offsets for monitoring were not committed ({error.str()})")
        elif is_transient(error) or error.name() in _REBALANCING:
            self._warn(f"a commit failed, so some messages may come again ({error.str()})")
        else:
            raise explain(self.place, error) from self._kafka.KafkaException(error)
        return error

    def _refresh_metadata(self) -> None:
        """Update where the partitions end, whether the group has finished, and which partitions exist."""
        subscription = self._subscription
        for key, partition in self.assigned.items():
            if partition.is_caught_up:
                place = self._kafka.TopicPartition(*key)
                partition.high = self._consumer.get_watermark_offsets(place, cached=True)[1]
        waited = time.monotonic() - self._refreshed_at
        try:
            self._check_connection()
            if subscription.ends is not None:
                # A worker with no partition may still get one, so it ends only if the group has.
                if not self.assigned and waited >= 1:
                    self._refreshed_at += waited
                    ends = subscription.ends
                    offsets = self._committed(list(ends))
                    self.others_have_finished = all(max(offsets[k], 0) >= ends[k] for k in ends)
            elif subscription.positions is not None and waited >= _SECONDS_BETWEEN_REFRESHES:
                # Under a checkpoint we are in no group, so we must look for new partitions ourselves.
                self._refreshed_at += waited
                for topic in subscription.topics:
                    found = self._consumer.list_topics(topic, timeout=1).topics[topic]
                    keys = [(topic, number) for number in found.partitions]
                    self._assign_without_group(keys, at_latest=False)
        except self._kafka.KafkaException as error:
            self._warn(error.args[0].str())

    def _check_connection(self) -> None:
        """After a connection has failed, ask each partition's leader where the partition now ends."""
        assert self._connection is not None
        if self._connection.may_be_down:
            for key, partition in self.assigned.items():
                partition.high = self._offset_range(key, _SECONDS_TO_CHECK)[1]
            self._connection.may_be_down = False

    def _assign_without_group(self, keys: list[Key], at_latest: bool) -> None:
        """Start to read these partitions at the checkpoint's positions, without joining the group."""
        positions = self._subscription.positions
        assert positions is not None
        keys = [key for key in keys if key not in self.assigned]
        if at_latest and not positions:  # A partition that is added later is read from its start.
            # The run may fail before its first checkpoint, so we also commit the start to the group.
            kept = self._committed(keys) if self._subscription.is_resumed else {}
            starts = {
                k: kept[k] if kept.get(k, -1) >= 0 else self._offset_range(k)[1] for k in keys
            }
            if starts != kept and (error := self._send_offsets(starts)) is not None:
                raise (BrokerUnavailableError if is_transient(error) else BrokerError)(
                    f"{self.place}: the starting offsets could not be committed ({error.str()}), so "
                    "nothing was read. Run again, in a group that no other worker is using."
                )
            positions.update(starts)
        positions.update({key: self._offset_range(key)[0] for key in keys if key not in positions})
        if keys:
            places = [self._kafka.TopicPartition(*key, positions[key]) for key in keys]
            self._consumer.incremental_assign(places)
            self._add_partitions(dict.fromkeys(keys, 0))

    def _on_assign(self, consumer: Any, places: list[Any]) -> None:
        if self._closing.is_set():
            return
        config, kafka = self._subscription.cluster.config, self._kafka
        keys = [(place.topic, place.partition) for place in places]
        first, offsets = kafka.OFFSET_BEGINNING, self._committed(keys)
        if self._subscription.starts_at_latest:
            # Unless we commit the start, a rerun would skip a message on which this run failed.
            starts = {key: self._offset_range(key)[1] for key in keys if offsets[key] < 0}
            self._uncommitted_starts |= starts
            offsets |= starts
        places = [kafka.TopicPartition(*k, offsets[k] if offsets[k] >= 0 else first) for k in keys]
        is_incremental = config.get("group.protocol") == "consumer" or "cooperative" in str(
            config.get("partition.assignment.strategy")
        )
        (consumer.incremental_assign if is_incremental else consumer.assign)(places)
        consumer.resume(places)  # The client keeps a partition paused across a rebalance.
        self._paused -= set(keys)
        self._pause(self._paused | self._uncommitted_starts.keys())
        self._add_partitions(offsets)

    def _on_revoke(self, consumer: Any, places: list[Any]) -> None:
        dropped = self._drop_partitions(places)
        self._commit(dropped)
        self._warn_of_repeats(dropped)

    def _on_lost(self, consumer: Any, places: list[Any]) -> None:
        self._warn_of_repeats(self._drop_partitions(places))

    def _warn_of_repeats(self, dropped: list[PartitionProgress]) -> None:
        if count := sum(each.emitted - each.committed for each in dropped):
            self.logger.warning(
                "%s: a rebalance has taken this worker's partitions. Messages that may repeat: %d",
                self.place,
                count,
            )

    def _add_partitions(self, committed: Offsets) -> None:
        ends = self._subscription.ends
        added = {
            key: PartitionProgress(key, None if ends is None else ends.get(key, 0), max(offset, 0))
            for key, offset in committed.items()
        }
        self.assigned = self.assigned | added
        self._wake_source()

    def _drop_partitions(self, places: list[Any]) -> list[PartitionProgress]:
        keys = {(place.topic, place.partition) for place in places}
        dropped = [each for key, each in self.assigned.items() if key in keys]
        for partition in dropped:
            partition.is_revoked = True
        self.assigned = {key: each for key, each in self.assigned.items() if key not in keys}
        self._paused -= keys
        for key in keys:
            self._uncommitted_starts.pop(key, None)
        self._subscription.note_loss(self.place, dropped, "the group has moved")
        self._wake_source()
        return dropped

    def _committed(self, keys: list[Key]) -> Offsets:
        """Return the group's committed offsets. An offset is negative if the group has none."""
        places = [self._kafka.TopicPartition(*key) for key in keys]
        replies = self._consumer.committed(places, timeout=ANSWER_SECONDS) if places else []
        for reply in replies:
            if reply.error is not None:
                raise self._kafka.KafkaException(reply.error)
        return {(reply.topic, reply.partition): reply.offset for reply in replies}

    def _offset_range(self, key: Key, seconds: float = ANSWER_SECONDS) -> tuple[int, int]:
        """Return a partition's first offset, and the offset after its last message."""
        place = self._kafka.TopicPartition(*key)
        low, high = self._consumer.get_watermark_offsets(place, timeout=seconds)
        return low, high

    def _warn(self, problem: str) -> None:
        if problem != self._last_warning:
            self._last_warning = problem
            self.logger.warning("%s: %s", self.place, problem)
