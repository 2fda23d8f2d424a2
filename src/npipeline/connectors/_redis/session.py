"""The thread that reads a stream for one consumer, acknowledges, claims and keeps its claims.

Redis gives a pending entry to nobody by itself, so this looks for them: its own after each
connection, and those of others that have been idle for `claim_after`. It reads only when the source
asks, and acknowledges before each read, so what a kill repeats is one read and the items in flight.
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
from npipeline.connectors._messages import MOST_REPEATS, TICK_SECONDS, BrokerError, Session
from npipeline.connectors._redis.server import CLAIM, GAP_PREFIX, READ, Server

_FIRST_READ = 10
_LARGEST_READ = MOST_REPEATS // 2
_SECONDS_CAUGHT_UP = 1.0
_RECONNECTIONS = 12
_RECONNECTIONS_WHILE_CLOSING = 3
_RELEASED_TO = "npipeline-released"
_LONG_IDLE_MS = 365 * 24 * 3600 * 1000


class Entry(NamedTuple):
    id: str
    fields: dict[bytes, bytes] | None
    """None if the entry was deleted while it was pending, or if `id` names a gap."""
    earlier_deliveries: int


@dataclass
class Member:
    """One run's consumer, which outlasts a restart. The loop and the thread both change its sets."""

    server: Server
    stream: str
    group: str
    consumer: str | None
    """A name that outlasts the run: the user's, or the job's until that has finished."""
    claim_after: float
    max_deliveries: int | None
    until_end: bool
    max_in_flight: int | None
    can_wait_for_items: bool
    is_checkpointed: bool
    in_flight: set[str] = field(default_factory=set)
    settled: set[str] = field(default_factory=set)
    """Not yet acknowledged. An id enters this before it leaves `in_flight`."""
    last_ids: list[tuple[int, int]] | None = None
    """With `until_end`: the last entries of the stream, as it was at the start."""
    end: tuple[int, int] | None = None
    """With `until_end`: the last id that the stream had given out, even if that entry is gone."""
    is_waiting_for_items: bool = False


def _order(entry_id: str) -> tuple[int, int]:
    milliseconds, _, sequence = entry_id.partition("-")
    return int(milliseconds), int(sequence)


def _entry_ids(ids: set[str]) -> list[str]:
    return [each for each in ids if not each.startswith(GAP_PREFIX)]


def _entry(reply: list[Any], earlier_deliveries: int) -> Entry:
    entry_id, flat = reply
    fields = dict(zip(flat[::2], flat[1::2], strict=True))
    return Entry(entry_id.decode(), fields, earlier_deliveries)


class RedisSession(Session):
    def __init__(self, member: Member, place: str, context: PipelineContext) -> None:
        super().__init__(place, context)
        self.entries: deque[Entry] = deque()
        self.has_ended = False
        self.asks_if_at_rest = False
        """Whether the loop should find out `is_at_rest`."""
        self.is_at_rest = False
        """Whether all that was given has gone as far as it can before the next checkpoint."""
        self._ask_at = 0.0
        self._caught_up_at = -math.inf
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
        self._claim_from: dict[str | None, str] = {}
        """Where the search goes on: in this consumer's pending entries, and in those of all."""
        self._gap_idle_ms = 0
        self._has_looked_for_last_gap = False
        self._alone: str | None = None

    @property
    def has_backlog(self) -> bool:
        """Whether entries may be waiting. Only a recent empty read says that none is."""
        return time.monotonic() - self._caught_up_at > _SECONDS_CAUGHT_UP

    def give(self) -> Entry:
        entry = self.entries.popleft()
        self._member.in_flight.add(entry.id)
        del self._unused[entry.id]
        self.is_at_rest, self._ask_at = False, 0.0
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
        elif member.group not in self._groups():  # a full server refuses even a needless CREATE
            info = client.xinfo_stream(member.stream)
            self._create_group(info["entries-added"] - info["length"])
        if member.until_end:
            if member.last_ids is None:
                last = client.xrevrange(member.stream, count=_LARGEST_READ)
                info = client.xinfo_stream(member.stream)
                member.end = _order(info["last-generated-id"].decode())
                member.last_ids = [_order(entry_id.decode()) for entry_id, _ in last]
            self._read_up_to = _order(self._groups()[member.group]["last-delivered-id"].decode())
        self._renew_at = time.monotonic() + (0 if member.in_flight else self._renewal_interval)
        self._has_joined = True

    def _groups(self) -> dict[str, Any]:
        groups = self._client.xinfo_groups(self._member.stream)
        return {group["name"].decode(errors="replace"): group for group in groups}

    def _create_group(self, removed: int) -> None:
        """The entries that were `removed` before the group existed are no loss to it."""
        try:
            self._client.xgroup_create(*self._where, "0", mkstream=True, entries_read=removed)
        except self._member.server.library.ResponseError as error:
            if not str(error).startswith("BUSYGROUP"):
                raise

    def _take_turn(self) -> bool:
        """False if there is nothing to do until the loop has done something."""
        self._acknowledge()
        self._renew()
        if not self.is_wanted or self.has_ended or self._waits_for_alone():
            return False
        self._member.is_waiting_for_items = False
        entries = self._next_entries()
        self._was_full = len(entries) == self._read_size
        if entries:
            self._unused.update((entry.id, entry) for entry in entries)
            self.is_wanted, self._caught_up_at = False, -math.inf
            self.entries.extend(entries)
        if entries or self.has_ended:
            self._wake()
        return not self._member.is_waiting_for_items

    def _waits_for_alone(self) -> bool:
        """Whether an entry on its last delivery may still end the worker."""
        member, alone = self._member, self._alone
        if alone is None:
            return False
        if self._waits_while(lambda: alone in member.in_flight or alone in member.settled):
            return True
        if self.is_at_rest and alone in member.in_flight:
            # It waits only for a checkpoint, and must not be blamed if a later entry kills us first.
            self._xclaim([alone], self._name, 0, "RETRYCOUNT", "0", "JUSTID")
        self._alone = None
        return False

    def _waits_while(self, is_unfinished: Callable[[], bool]) -> bool:
        member = self._member
        member.is_waiting_for_items = True  # first, so that a settling item does not miss it
        if self.is_at_rest or not (member.can_wait_for_items and is_unfinished()):
            member.is_waiting_for_items = False
        elif member.is_checkpointed and time.monotonic() >= self._ask_at:
            self.asks_if_at_rest, self._ask_at = True, time.monotonic() + TICK_SECONDS
            self._wake()
        return member.is_waiting_for_items

    def _acknowledge(self) -> None:
        settled = self._member.settled
        if done := set(settled):
            ids = _entry_ids(done)
            for start in range(0, len(ids), MOST_REPEATS):
                self._client.xack(*self._where, *ids[start : start + MOST_REPEATS])
            for gap in done.difference(ids):
                self._client.xgroup_delconsumer(*self._where, gap)
            settled.difference_update(done)

    @property
    def _renewal_interval(self) -> float:
        return max(self._member.claim_after / 4, 0.01) if self._member.claim_after else math.inf

    def _holds(self, entry_id: str) -> bool:
        member = self._member
        # In the order in which an id moves, so that none is missed on its way.
        return (
            entry_id in self._unused or entry_id in member.in_flight or entry_id in member.settled
        )

    def _renew(self) -> None:
        """Make what this worker holds look busy. With JUSTID, that counts as no delivery."""
        if time.monotonic() >= self._renew_at:
            held = {*list(self._unused), *list(self._member.in_flight)}
            self._xclaim(_entry_ids(held), self._name, 0, "JUSTID")
            self._renew_at = time.monotonic() + self._renewal_interval

    def _xclaim(
        self, ids: list[str], consumer: str, idle: int, *options: str
    ) -> tuple[list[Any], set[str]]:
        """Return XCLAIM's replies, and the ids of the deleted entries, which stay as they were."""
        claimed: list[Any] = []
        deleted: set[str] = set()
        for start in range(0, len(ids), MOST_REPEATS):
            arguments = consumer, idle, json.dumps(options), *ids[start : start + MOST_REPEATS]
            reply = self._client.eval(CLAIM, 1, *self._where, *arguments)
            claimed += reply[0]
            deleted.update(entry_id.decode() for entry_id in reply[1])
        return claimed, deleted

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
            if gaps := self._unreported_gaps():
                return gaps
            self._claim_at = time.monotonic() + min(max(member.claim_after / 2, TICK_SECONDS), 1)
        if unread != 0:
            return self._read(min(count, unread or count))
        if not self._has_looked_for_last_gap:  # the stream may have been trimmed to nothing
            gaps, self._has_looked_for_last_gap = self._read(0), True
            return gaps
        self._warn_of_others()
        self.has_ended = True
        return []

    def _unreported_gaps(self) -> list[Entry]:
        """Return all gaps after a connection, and later those whose finder seems to have died."""
        gaps = [
            Entry(name, None, 0)
            for each in self._client.xinfo_consumers(*self._where)
            if (name := each["name"].decode(errors="replace")).startswith(GAP_PREFIX)
            and each["idle"] >= self._gap_idle_ms
            and not self._holds(name)
        ]
        self._gap_idle_ms = int(self._member.claim_after * 1000)
        return gaps

    def _warn_of_others(self) -> None:
        """A job's result looks complete, so it says what it has left out."""
        if not self._member.is_checkpointed:
            return
        consumers = self._client.xpending(*self._where)["consumers"]
        others = (each for each in consumers if each["name"] != self._name.encode())
        if count := sum(each["pending"] for each in others):
            self.logger.warning(
                "%s: this job ends without %d entries that other consumers hold. If those have "
                "died, a later job takes the entries over, after claim_after",
                self.place,
                count,
            )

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
        end = self._member.end
        return end is not None and _order(entry_id) > end

    def _read(self, count: int) -> list[Entry]:
        member = self._member
        is_alone = member.max_deliveries == 1
        arguments = self._name, min(count, 1) if is_alone else count, GAP_PREFIX
        found, last_id, gap = self._client.eval(READ, 1, *self._where, *arguments)
        entries = [_entry(each, 0) for each in found]
        if member.last_ids:
            has_more = bool(entries) or not count
            self._read_up_to = _order(last_id.decode()) if has_more else member.last_ids[0]
        while entries and self._is_past_end(entries[-1].id):
            late = entries.pop()
            self._unused[late.id] = late
        if is_alone and entries:
            self._alone = entries[0].id
        if gap is not None:
            return [Entry(gap.decode(), None, 0), *entries]
        if not (entries or member.until_end):
            self._caught_up_at = time.monotonic()
            wait = min(TICK_SECONDS, self._renewal_interval)  # which a script cannot do
            self._client.xread({member.stream: last_id}, count=1, block=int(wait * 1000))
        return entries

    def _pending(self, start: str, idle: int, consumer: str | None) -> Iterator[tuple[str, int]]:
        """Ids and delivery counts, oldest first."""
        size = _FIRST_READ
        while True:
            page = self._client.xpending_range(
                *self._where, start, "+", size, consumername=consumer, idle=idle or None
            )
            yield from ((each["message_id"].decode(), each["times_delivered"]) for each in page)
            if len(page) < size:
                return
            start, size = f"({page[-1]['message_id'].decode()}", _LARGEST_READ

    def _claim(self, count: int, idle: int, consumer: str | None) -> list[Entry] | None:
        """Take over pending entries. None if there are none to take."""
        member = self._member
        chosen: dict[str, int] = {}
        for entry_id, deliveries in self._pending(
            self._claim_from.get(consumer, "-"), idle, consumer
        ):
            if self._holds(entry_id) or self._is_past_end(entry_id):
                continue
            if deliveries + 1 == member.max_deliveries:
                if not chosen:
                    if self._waits_while(lambda: bool(member.in_flight or member.settled)):
                        return []
                    chosen[entry_id], self._alone = deliveries, entry_id
                break
            chosen[entry_id] = deliveries
            if len(chosen) == count:
                break
        if not chosen:
            return [] if self._claim_from.pop(consumer, None) else None
        claimed, deleted = self._xclaim(list(chosen), self._name, idle)
        self._claim_from[consumer] = list(chosen)[-1]
        entries = [_entry(each, chosen[each[0].decode()]) for each in claimed]
        entries += [Entry(entry_id, None, chosen[entry_id]) for entry_id in deleted]
        return sorted(entries, key=lambda entry: _order(entry.id))

    def _release(self) -> None:
        """Let any worker claim at once what this one leaves. An unused read is no delivery."""
        lasting_name, deleted = self._member.consumer, set[str]()
        by_count: dict[int, list[str]] = {}
        for entry_id, deliveries in self._pending("-", 0, self._name):
            by_count.setdefault(deliveries - (entry_id in self._unused), []).append(entry_id)
        for count, ids in by_count.items():
            options = "IDLE", str(_LONG_IDLE_MS), "RETRYCOUNT", str(count), "JUSTID"
            deleted |= self._xclaim(ids, lasting_name or _RELEASED_TO, 0, *options)[1]
        if lasting_name is None and not deleted:  # its pending entries would go with it
            self._client.xgroup_delconsumer(*self._where, self._name)
