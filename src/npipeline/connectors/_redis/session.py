"""Runs one consumer of a Redis stream in a thread, which reads, acknowledges and claims entries.

An entry is pending from its delivery until its acknowledgement, and Redis never delivers it again by
itself. So the thread claims its own pending entries after each connection, and those of other consumers
once they have been idle for `claim_after`. It reads only when the source asks, and acknowledges before
each read, so a crash repeats only one read and the items in flight.
"""

from __future__ import annotations

import json
import math
import os
import socket
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from uuid import uuid4

from npipeline import PipelineContext
from npipeline.connectors._messages import MAX_UNACKED, TICK_SECONDS, BrokerError, BrokerSession
from npipeline.connectors._redis.server import CLAIM, GAP_PREFIX, READ, RedisServer

_FIRST_READ = 10
_LARGEST_READ = MAX_UNACKED // 2
_SECONDS_CAUGHT_UP = 1.0
_RECONNECTIONS = 12
_RECONNECTIONS_WHILE_CLOSING = 3
_RELEASED_TO = "npipeline-released"
_LONG_IDLE_MS = 365 * 24 * 3600 * 1000


class StreamEntry(NamedTuple):
    id: str
    fields: dict[bytes, bytes] | None
    """This is None if the entry was deleted while pending, or if `id` names a gap (see `GAP_PREFIX`)."""
    earlier_deliveries: int


@dataclass
class GroupMember:
    """Holds one run's membership of a consumer group, which survives a restart of the source.

    The event loop and the session's thread both change its sets of ids.
    """

    server: RedisServer
    stream: str
    group: str
    consumer: str | None
    """This is the name that the user chose, or an unfinished job's name. None means a temporary name."""
    claim_after: float
    max_deliveries: int | None
    until_end: bool
    max_in_flight: int | None
    can_wait_for_items: bool
    is_checkpointed: bool
    in_flight: set[str] = field(default_factory=set)
    settled: set[str] = field(default_factory=set)
    """These entries are finished but unacknowledged. An id is added here before it leaves `in_flight`."""
    last_ids: list[tuple[int, int]] | None = None
    """With `until_end`, these are the ids of the stream's last entries when the run started."""
    end: tuple[int, int] | None = None
    """With `until_end`, this is the last id that the stream had then issued, even if its entry is gone."""
    is_waiting_for_items: bool = False


def _parse_id(entry_id: str) -> tuple[int, int]:
    milliseconds, _, sequence = entry_id.partition("-")
    return int(milliseconds), int(sequence)


def _entry_ids(ids: set[str]) -> list[str]:
    return [each for each in ids if not each.startswith(GAP_PREFIX)]


def _parse_entry(reply: list[Any], earlier_deliveries: int) -> StreamEntry:
    entry_id, flat = reply
    fields = dict(zip(flat[::2], flat[1::2], strict=True))
    return StreamEntry(entry_id.decode(), fields, earlier_deliveries)


class RedisSession(BrokerSession):
    def __init__(self, member: GroupMember, place: str, context: PipelineContext) -> None:
        super().__init__(place, context)
        self.entries: deque[StreamEntry] = deque()
        self.has_ended = False
        self.asks_if_at_rest = False
        """The thread sets this to ask the source to update `is_at_rest`."""
        self.is_at_rest = False
        """This is true if every emitted item is finished, or only waits for more input or a checkpoint."""
        self._ask_at = 0.0
        self._caught_up_at = -math.inf
        self._member = member
        # A restart gets a new name too, because the previous session may still be deleting its own.
        self._name = member.consumer or f"{socket.gethostname()}-{os.getpid()}-{uuid4().hex[:8]}"
        self._group_key = member.stream, member.group
        self._client = member.server.client()
        self._has_joined = False
        self._not_emitted: dict[str, StreamEntry] = {}
        """These entries were read but not emitted. They include any that lie past the end of the run."""
        self._read_size, self._read_at = _FIRST_READ, math.inf
        self._was_full = False
        self._read_up_to = (0, 0)
        self._own_may_be_pending = True
        self._claim_at = self._renew_at = 0.0
        self._claim_from: dict[str | None, str] = {}
        """This maps a consumer (None for all) to the id at which the search of pending entries resumes."""
        self._gap_idle_ms = 0
        self._has_looked_for_last_gap = False
        self._last_try_id: str | None = None
        """This entry is on its last allowed delivery. It runs alone, so that a crash blames no other."""

    @property
    def has_backlog(self) -> bool:
        """Return whether unread entries may exist. Only a recent empty read shows that there are none."""
        return time.monotonic() - self._caught_up_at > _SECONDS_CAUGHT_UP

    def emit(self) -> StreamEntry:
        entry = self.entries.popleft()
        self._member.in_flight.add(entry.id)
        del self._not_emitted[entry.id]
        self.is_at_rest, self._ask_at = False, 0.0
        return entry

    def _work(self) -> None:
        try:
            self._join_group()
            while not self._closing.is_set():
                self.wake_thread.clear()
                if not self._with_reconnection(self._step):
                    self.wake_thread.wait(min(TICK_SECONDS, self._renewal_interval))
        except self._member.server.library.RedisError as error:
            if not self._closing.is_set():  # While closing, only an error in `_finish` matters.
                explained = self._member.server.explain(self.place, error)
                raise explained from explained.__cause__

    def _finish(self) -> None:
        try:
            self._with_reconnection(self._acknowledge)
        except self._member.server.library.RedisError as error:
            raise self._unacknowledged(str(error).rstrip(".")) from error

    def _disconnect(self) -> None:
        try:
            if self._has_joined:
                self._release()
        except self._member.server.library.RedisError:
            message = "%s: could not hand back unfinished messages. Any will wait for claim_after"
            self.logger.info(message, self.place)
        finally:
            self._client.close()

    def owes_acknowledgements(self) -> bool:
        return bool(self._member.settled)

    def _with_reconnection(self, action: Any) -> Any:
        server, failures = self._member.server, 0

        def after_failure(error: Exception) -> None:
            nonlocal failures
            failures += 1
            is_late = self._closing.is_set() and failures > _RECONNECTIONS_WHILE_CLOSING
            if is_late or not server.is_transient(error):
                raise error
            if failures == 1:
                self.logger.warning("%s: reconnecting after %s", self.place, type(error).__name__)
            self._client.connection_pool.disconnect()  # After a failover, it may lead to a replica.
            self._own_may_be_pending = True  # The reply to a read may have been lost.
            self._claim_from.clear()
            self._gap_idle_ms, self._caught_up_at = 0, -math.inf

        redis = server.library
        backoff = redis.backoff.ExponentialBackoff(cap=1, base=0.025)
        retry = redis.retry.Retry(backoff, _RECONNECTIONS, (redis.RedisError,))
        return retry.call_with_retry(action, after_failure)

    def _join_group(self) -> None:
        member, client = self._member, self._client
        if not client.exists(member.stream):
            if member.until_end:
                raise BrokerError(f"{self.place}: there is no such stream. Check its name.")
            self.logger.warning("%s: there is no such stream yet, so it was made", self.place)
            self._create_group(0)
        elif member.group not in self._groups():  # A full server refuses even a needless CREATE.
            info = client.xinfo_stream(member.stream)
            self._create_group(info["entries-added"] - info["length"])
        if member.until_end:
            if member.last_ids is None:
                last = client.xrevrange(member.stream, count=_LARGEST_READ)
                info = client.xinfo_stream(member.stream)
                member.end = _parse_id(info["last-generated-id"].decode())
                member.last_ids = [_parse_id(entry_id.decode()) for entry_id, _ in last]
            self._read_up_to = _parse_id(self._groups()[member.group]["last-delivered-id"].decode())
        self._renew_at = time.monotonic() + (0 if member.in_flight else self._renewal_interval)
        self._has_joined = True

    def _groups(self) -> dict[str, Any]:
        groups = self._client.xinfo_groups(self._member.stream)
        return {group["name"].decode(errors="replace"): group for group in groups}

    def _create_group(self, removed: int) -> None:
        """Create the group. The `removed` entries were trimmed before it existed, and count as read."""
        try:
            self._client.xgroup_create(*self._group_key, "0", mkstream=True, entries_read=removed)
        except self._member.server.library.ResponseError as error:
            if not str(error).startswith("BUSYGROUP"):
                raise

    def _step(self) -> bool:
        """Acknowledge, renew claims and read once. Return False if the thread should now wait."""
        self._acknowledge()
        self._renew_claims()
        if not self.needs_messages or self.has_ended or self._waits_for_last_try():
            return False
        self._member.is_waiting_for_items = False
        entries = self._next_entries()
        self._was_full = len(entries) == self._read_size
        if entries:
            self._not_emitted.update((entry.id, entry) for entry in entries)
            self.needs_messages, self._caught_up_at = False, -math.inf
            self.entries.extend(entries)
        if entries or self.has_ended:
            self._wake_source()
        return not self._member.is_waiting_for_items

    def _waits_for_last_try(self) -> bool:
        """Return whether reading must wait, because an entry on its last delivery is still running."""
        member, alone = self._member, self._last_try_id
        if alone is None:
            return False
        if self._must_wait_for(lambda: alone in member.in_flight or alone in member.settled):
            return True
        if self.is_at_rest and alone in member.in_flight:
            # It only waits for a checkpoint. We reset its count, so a later crash is not blamed on it.
            self._xclaim([alone], self._name, 0, "RETRYCOUNT", "0", "JUSTID")
        self._last_try_id = None
        return False

    def _must_wait_for(self, is_unfinished: Callable[[], bool]) -> bool:
        """Return whether to wait for unfinished items. We never wait for those that need more input."""
        member = self._member
        member.is_waiting_for_items = True  # We set it first, so an item that settles now wakes us.
        if self.is_at_rest or not (member.can_wait_for_items and is_unfinished()):
            member.is_waiting_for_items = False
        elif member.is_checkpointed and time.monotonic() >= self._ask_at:
            self.asks_if_at_rest, self._ask_at = True, time.monotonic() + TICK_SECONDS
            self._wake_source()
        return member.is_waiting_for_items

    def _acknowledge(self) -> None:
        settled = self._member.settled
        if done := set(settled):
            ids = _entry_ids(done)
            for start in range(0, len(ids), MAX_UNACKED):
                self._client.xack(*self._group_key, *ids[start : start + MAX_UNACKED])
            for gap in done.difference(ids):
                self._client.xgroup_delconsumer(*self._group_key, gap)
            settled.difference_update(done)

    @property
    def _renewal_interval(self) -> float:
        return max(self._member.claim_after / 4, 0.01) if self._member.claim_after else math.inf

    def _holds(self, entry_id: str) -> bool:
        member = self._member
        # We look in the order in which the other thread moves an id, so that we cannot miss one.
        return (
            entry_id in self._not_emitted
            or entry_id in member.in_flight
            or entry_id in member.settled
        )

    def _renew_claims(self) -> None:
        """Reset the idle time of our entries, so that nobody claims them. JUSTID counts no delivery."""
        if time.monotonic() >= self._renew_at:
            held = {*list(self._not_emitted), *list(self._member.in_flight)}
            self._xclaim(_entry_ids(held), self._name, 0, "JUSTID")
            self._renew_at = time.monotonic() + self._renewal_interval

    def _xclaim(
        self, ids: list[str], consumer: str, idle: int, *options: str
    ) -> tuple[list[Any], set[str]]:
        """Claim entries. Return XCLAIM's replies, and the ids of deleted entries, which are not claimed."""
        claimed: list[Any] = []
        deleted: set[str] = set()
        for start in range(0, len(ids), MAX_UNACKED):
            batch = ids[start : start + MAX_UNACKED]
            arguments = consumer, idle, json.dumps(options), *batch
            reply = self._client.eval(CLAIM, 1, *self._group_key, *arguments)
            claimed += reply[0]
            deleted.update(entry_id.decode() for entry_id in reply[1])
        return claimed, deleted

    def _next_entries(self) -> list[StreamEntry]:
        member = self._member
        count = self._next_read_size()
        if self._own_may_be_pending:
            if (entries := self._claim(count, 0, self._name)) is not None:
                return entries
            self._own_may_be_pending = False
        unread = self._count_unread()
        if unread == 0 or time.monotonic() >= self._claim_at:
            if (entries := self._claim(count, int(member.claim_after * 1000), None)) is not None:
                return entries
            if gaps := self._unreported_gaps():
                return gaps
            self._claim_at = time.monotonic() + min(max(member.claim_after / 2, TICK_SECONDS), 1)
        if unread != 0:
            return self._read(min(count, unread or count))
        if not self._has_looked_for_last_gap:  # The stream may have been trimmed to nothing.
            gaps, self._has_looked_for_last_gap = self._read(0), True
            return gaps
        self._warn_of_others()
        self.has_ended = True
        return []

    def _unreported_gaps(self) -> list[StreamEntry]:
        """Return recorded gaps: all after a connection, and later only those idle for `claim_after`."""
        gaps = [
            StreamEntry(name, None, 0)
            for each in self._client.xinfo_consumers(*self._group_key)
            if (name := each["name"].decode(errors="replace")).startswith(GAP_PREFIX)
            and each["idle"] >= self._gap_idle_ms
            and not self._holds(name)
        ]
        self._gap_idle_ms = int(self._member.claim_after * 1000)
        return gaps

    def _warn_of_others(self) -> None:
        """Warn if a checkpointed job ends without the entries that other consumers hold."""
        if not self._member.is_checkpointed:
            return
        consumers = self._client.xpending(*self._group_key)["consumers"]
        others = (each for each in consumers if each["name"] != self._name.encode())
        if count := sum(each["pending"] for each in others):
            self.logger.warning(
                "%s: this job ends without %d entries that other consumers hold. If those have "
                "died, a later job takes the entries over, after claim_after",
                self.place,
                count,
            )

    def _next_read_size(self) -> int:
        """Size the next read to about `TICK_SECONDS` of work, so that workers share slow work evenly."""
        member, now = self._member, time.monotonic()
        if self._was_full and now - self._read_at < TICK_SECONDS / 2:
            self._read_size = min(self._read_size * 2, _LARGEST_READ)
        elif now - self._read_at > TICK_SECONDS * 3:
            self._read_size = max(self._read_size // 2, 1)
        self._read_at = now
        if member.max_in_flight is None:
            return self._read_size
        held = len(member.in_flight) + len(member.settled)
        return max(1, min(self._read_size, member.max_in_flight - held))

    def _count_unread(self) -> int | None:
        """Return how many unread entries precede the end, up to one full read, or None if there is no end."""
        last_ids = self._member.last_ids
        return None if last_ids is None else sum(each > self._read_up_to for each in last_ids)

    def _is_past_end(self, entry_id: str) -> bool:
        end = self._member.end
        return end is not None and _parse_id(entry_id) > end

    def _read(self, count: int) -> list[StreamEntry]:
        member = self._member
        is_last_try = member.max_deliveries == 1
        arguments = self._name, min(count, 1) if is_last_try else count, GAP_PREFIX
        found, last_id, gap = self._client.eval(READ, 1, *self._group_key, *arguments)
        entries = [_parse_entry(each, 0) for each in found]
        if member.last_ids:
            has_more = bool(entries) or not count
            self._read_up_to = _parse_id(last_id.decode()) if has_more else member.last_ids[0]
        while entries and self._is_past_end(entries[-1].id):
            late = entries.pop()
            self._not_emitted[late.id] = late
        if is_last_try and entries:
            self._last_try_id = entries[0].id
        if gap is not None:
            return [StreamEntry(gap.decode(), None, 0), *entries]
        if not (entries or member.until_end):
            self._caught_up_at = time.monotonic()
            wait = min(TICK_SECONDS, self._renewal_interval)  # A Lua script cannot block.
            self._client.xread({member.stream: last_id}, count=1, block=int(wait * 1000))
        return entries

    def _pending(self, start: str, idle: int, consumer: str | None) -> Iterator[tuple[str, int]]:
        """Yield the id and the delivery count of each pending entry, oldest first."""
        size = _FIRST_READ
        while True:
            page = self._client.xpending_range(
                *self._group_key, start, "+", size, consumername=consumer, idle=idle or None
            )
            yield from ((each["message_id"].decode(), each["times_delivered"]) for each in page)
            if len(page) < size:
                return
            start, size = f"({page[-1]['message_id'].decode()}", _LARGEST_READ

    def _claim(self, count: int, idle: int, consumer: str | None) -> list[StreamEntry] | None:
        """Claim pending entries. Return None if there are none, or an empty list to be called again."""
        member = self._member
        chosen: dict[str, int] = {}
        start = self._claim_from.get(consumer, "-")
        for entry_id, deliveries in self._pending(start, idle, consumer):
            if self._holds(entry_id) or self._is_past_end(entry_id):
                continue
            if deliveries + 1 == member.max_deliveries:
                if not chosen:
                    if self._must_wait_for(lambda: bool(member.in_flight or member.settled)):
                        return []
                    chosen[entry_id], self._last_try_id = deliveries, entry_id
                break
            chosen[entry_id] = deliveries
            if len(chosen) == count:
                break
        if not chosen:
            return [] if self._claim_from.pop(consumer, None) else None
        claimed, deleted = self._xclaim(list(chosen), self._name, idle)
        self._claim_from[consumer] = list(chosen)[-1]
        entries = [_parse_entry(each, chosen[each[0].decode()]) for each in claimed]
        entries += [StreamEntry(entry_id, None, chosen[entry_id]) for entry_id in deleted]
        return sorted(entries, key=lambda entry: _parse_id(entry.id))

    def _release(self) -> None:
        """Release our pending entries, so that any worker can claim them at once.

        An entry that was read but never emitted does not count as delivered.
        """
        lasting_name, deleted = self._member.consumer, set[str]()
        by_count: dict[int, list[str]] = {}
        for entry_id, deliveries in self._pending("-", 0, self._name):
            by_count.setdefault(deliveries - (entry_id in self._not_emitted), []).append(entry_id)
        for count, ids in by_count.items():
            options = "IDLE", str(_LONG_IDLE_MS), "RETRYCOUNT", str(count), "JUSTID"
            deleted |= self._xclaim(ids, lasting_name or _RELEASED_TO, 0, *options)[1]
        if lasting_name is None and not deleted:  # Deleting a consumer drops its pending entries.
            self._client.xgroup_delconsumer(*self._group_key, self._name)
