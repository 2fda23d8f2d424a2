"""The thread that reads a stream for one consumer, acknowledges, claims and keeps its claims.

Redis gives a pending entry to nobody by itself, so this looks for them: its own after each
connection, and those of others that have been idle for `claim_after`. It reads only when the source
asks, and acknowledges before each read, so what a kill repeats is one read and the items in flight.
"""

from __future__ import annotations

import math
import os
import socket
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from uuid import uuid4

from npipeline import PipelineContext
from npipeline.connectors._consuming import MOST_REPEATS, TICK_SECONDS, Session
from npipeline.connectors._messages import BrokerError
from npipeline.connectors._redis.server import Server

_FIRST_READ = 10
_LARGEST_READ = MOST_REPEATS // 2
_RECONNECTIONS = 12
_RECONNECTIONS_WHILE_CLOSING = 3
_RELEASED_TO = "npipeline-released"
_LONG_IDLE_MS = 365 * 24 * 3600 * 1000


class Entry(NamedTuple):
    id: str
    fields: dict[bytes, bytes] | None
    """None if the entry was deleted while it was pending."""
    earlier_deliveries: int


@dataclass
class Member:
    """One run's consumer, which outlasts a restart. The loop and the thread both change its sets."""

    server: Server
    stream: str
    group: str
    consumer: str | None
    claim_after: float
    max_deliveries: int | None
    until_end: bool
    max_in_flight: int | None
    can_wait_for_items: bool
    in_flight: set[str] = field(default_factory=set)
    settled: set[str] = field(default_factory=set)
    """Not yet acknowledged. An id enters this before it leaves `in_flight`."""
    last_ids: list[tuple[int, int]] | None = None
    """With `until_end`: the last entries of the stream, as it was at the start."""
    is_waiting_for_items: bool = False


def _order(entry_id: str) -> tuple[int, int]:
    milliseconds, _, sequence = entry_id.partition("-")
    return int(milliseconds), int(sequence)


class RedisSession(Session):
    def __init__(self, member: Member, place: str, context: PipelineContext) -> None:
        super().__init__(place, context)
        self.entries: deque[Entry] = deque()
        self.has_ended = False
        self._member = member
        # New for a restart too: the session before it may still be deleting its name.
        self._name = member.consumer or f"{socket.gethostname()}-{os.getpid()}-{uuid4().hex[:8]}"
        self._where = member.stream, member.group
        self._client = member.server.client()
        self._has_joined = False
        self._unused: dict[str, Entry] = {}
        """The last read, and all that lay past the end. Those that were given out are removed."""
        self._read_size, self._read_at = _FIRST_READ, math.inf
        self._was_full = False
        self._read_up_to = (0, 0)
        self._own_may_be_pending = True
        self._claim_at = self._renew_at = 0.0
        self._claim_from = "-"
        self._alone: str | None = None

    def give(self) -> Entry:
        entry = self.entries.popleft()
        self._member.in_flight.add(entry.id)
        del self._unused[entry.id]
        return entry

    def _work(self) -> None:
        try:
            self._join_group()
            while not self._closing.is_set():
                self.nudge.clear()
                if not self._reconnecting(self._take_turn):
                    self.nudge.wait(min(TICK_SECONDS, self._renewal_interval))
        except self._member.server.library.RedisError as error:
            if not self._closing.is_set():  # or else `_finish` finds out whether it matters
                explained = self._member.server.explain(self.place, error)
                raise explained from explained.__cause__

    def _finish(self) -> None:
        try:
            self._reconnecting(self._acknowledge)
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

    def _reconnecting(self, action: Any) -> Any:
        server, failures = self._member.server, 0

        def after_failure(error: Exception) -> None:
            nonlocal failures
            failures += 1
            is_late = self._closing.is_set() and failures > _RECONNECTIONS_WHILE_CLOSING
            if is_late or not server.is_passing(error):
                raise error
            if failures == 1:
                self.logger.warning("%s: reconnecting after %s", self.place, type(error).__name__)
            self._client.connection_pool.disconnect()  # after a failover, it leads to a replica
            self._own_may_be_pending = True  # the reply to a read may have been lost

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
        try:
            client.xgroup_create(*self._where, id="0", mkstream=True)
        except member.server.library.ResponseError as error:
            if not str(error).startswith("BUSYGROUP"):
                raise
        if member.until_end:
            if member.last_ids is None:
                last = client.xrevrange(member.stream, count=_LARGEST_READ)
                member.last_ids = [_order(entry_id.decode()) for entry_id, _ in last]
            groups = {group["name"].decode(): group for group in client.xinfo_groups(member.stream)}
            self._read_up_to = _order(groups[member.group]["last-delivered-id"].decode())
        self._renew_at = time.monotonic() + (0 if member.in_flight else self._renewal_interval)
        self._has_joined = True

    def _take_turn(self) -> bool:
        """False if there is nothing to do until the loop has done something."""
        self._acknowledge()
        self._renew()
        if not self.is_wanted or self.has_ended or self._waits_for(self._alone):
            return False
        self._member.is_waiting_for_items = False
        entries = self._next_entries()
        self._was_full = len(entries) == self._read_size
        if entries:
            self._unused.update((entry.id, entry) for entry in entries)
            self.is_wanted = False
            self.entries.extend(entries)
        if entries or self.has_ended:
            self._wake()
        return not self._member.is_waiting_for_items

    def _waits_for(self, entry_id: str | None) -> bool:
        member = self._member
        member.is_waiting_for_items = True  # first, so that a settling item does not miss it
        is_open = entry_id in member.in_flight or entry_id in member.settled
        return is_open and member.can_wait_for_items

    def _acknowledge(self) -> None:
        settled = self._member.settled
        if ids := list(settled):
            for start in range(0, len(ids), MOST_REPEATS):
                self._client.xack(*self._where, *ids[start : start + MOST_REPEATS])
            settled.difference_update(ids)

    @property
    def _renewal_interval(self) -> float:
        return max(self._member.claim_after / 4, 0.01) if self._member.claim_after else math.inf

    def _held(self) -> set[str]:
        # In the order in which an id moves, so that none is missed on its way.
        return {*list(self._unused), *list(self._member.in_flight), *list(self._member.settled)}

    def _renew(self) -> None:
        """Make what this worker holds look busy. With JUSTID, that counts as no delivery."""
        if time.monotonic() >= self._renew_at:
            ids = list(self._held())
            for start in range(0, len(ids), MOST_REPEATS):
                part = ids[start : start + MOST_REPEATS]
                self._client.xclaim(*self._where, self._name, 0, part, justid=True)
            self._renew_at = time.monotonic() + self._renewal_interval

    def _next_entries(self) -> list[Entry]:
        member = self._member
        count = self._room()
        if self._own_may_be_pending:
            if (entries := self._claim(count, 0, self._name)) is not None:
                return entries
            self._own_may_be_pending = False
        unread = self._unread()
        if unread == 0 or time.monotonic() >= self._claim_at:
            if (entries := self._claim(count, int(member.claim_after * 1000), None)) is not None:
                return entries
            self._claim_at = time.monotonic() + min(max(member.claim_after / 2, TICK_SECONDS), 1)
        if unread == 0:
            self.has_ended = True
            return []
        return self._read(min(count, unread or count))

    def _room(self) -> int:
        """A read is sized to last about a tick, so that slow work is spread over the workers."""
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

    def _unread(self) -> int | None:
        """How many entries lie before the end, up to a full read. None if there is no end."""
        last_ids = self._member.last_ids
        return None if last_ids is None else sum(each > self._read_up_to for each in last_ids)

    def _is_past_end(self, entry_id: str) -> bool:
        last_ids = self._member.last_ids
        return last_ids is not None and (not last_ids or _order(entry_id) > last_ids[0])

    def _read(self, count: int) -> list[Entry]:
        member = self._member
        is_alone = member.max_deliveries == 1
        wait = min(TICK_SECONDS, self._renewal_interval)
        reply = self._client.xreadgroup(
            member.group,
            self._name,
            {member.stream: ">"},
            count=1 if is_alone else count,
            block=None if member.until_end else int(wait * 1000),
        )
        found = reply[0][1] if reply else ()
        entries = [Entry(entry_id.decode(), fields, 0) for entry_id, fields in found]
        if member.last_ids is not None:
            self._read_up_to = _order(entries[-1].id) if entries else member.last_ids[0]
            while entries and self._is_past_end(entries[-1].id):
                late = entries.pop()
                self._unused[late.id] = late
        if is_alone and entries:
            self._alone = entries[0].id
        return entries

    def _pending(self, start: str, idle: int, consumer: str | None) -> Iterator[tuple[str, int]]:
        """Ids and delivery counts, oldest first."""
        while True:
            page = self._client.xpending_range(
                *self._where, start, "+", _LARGEST_READ, consumername=consumer, idle=idle or None
            )
            yield from ((each["message_id"].decode(), each["times_delivered"]) for each in page)
            if len(page) < _LARGEST_READ:
                return
            start = f"({page[-1]['message_id'].decode()}"

    def _claim(self, count: int, idle: int, consumer: str | None) -> list[Entry] | None:
        """Take over pending entries. None if there are none to take."""
        member, held = self._member, self._held()
        chosen: dict[str, int] = {}
        start = self._claim_from if consumer is None else "-"
        for entry_id, deliveries in self._pending(start, idle, consumer):
            if entry_id in held or self._is_past_end(entry_id):
                continue
            if deliveries + 1 == member.max_deliveries:
                if not chosen:
                    if self._waits_for(next(iter(held - self._unused.keys()), None)):
                        return []
                    member.is_waiting_for_items = False
                    chosen[entry_id], self._alone = deliveries, entry_id
                break
            chosen[entry_id] = deliveries
            if len(chosen) == count:
                break
        if not chosen:
            self._claim_from = "-"
            return None if start == "-" else []
        reply = self._client.xclaim(*self._where, self._name, idle, list(chosen))
        claimed = {entry_id.decode(): fields for entry_id, fields in reply if entry_id}
        if consumer is None:
            self._claim_from = list(chosen)[-1]
        return [
            Entry(entry_id, claimed.get(entry_id), deliveries)
            for entry_id, deliveries in chosen.items()
            # One that is missing was either deleted, or claimed by another worker first.
            if entry_id in claimed or not self._client.xrange(member.stream, entry_id, entry_id)
        ]

    def _release(self) -> None:
        """Let any worker claim at once what this one leaves. An unused read is no delivery."""
        member, client = self._member, self._client
        owner = member.consumer or _RELEASED_TO
        by_count: dict[int, list[str]] = {}
        for entry_id, deliveries in self._pending("-", 0, self._name):
            by_count.setdefault(deliveries - (entry_id in self._unused), []).append(entry_id)
        for count, ids in by_count.items():
            client.xclaim(*self._where, owner, 0, ids, _LONG_IDLE_MS, retrycount=count, justid=True)
        if member.consumer is None:
            client.xgroup_delconsumer(*self._where, self._name)
