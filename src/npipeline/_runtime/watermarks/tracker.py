"""Moves the watermarks of a node whose items arrive mixed or out of order.

Each item on its way to the node has a `Hold`, in the queue of the partition that it came from. A partition
keeps the watermarks back until it has ended or is idle, and has no holds left. Only the node's own task
moves the watermarks, between two items. Other tasks record what happened, and wake it.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Container, Hashable, Iterator
from typing import Literal, TypeAlias

from npipeline._graph.specs import NodeSpec, PipelineGraph
from npipeline._operators.event_time import EventTime, Timeline
from npipeline._runtime.core.activity import JobState
from npipeline._runtime.core.holds import Hold, InputPartition
from npipeline._runtime.core.tickets import Ticket
from npipeline._runtime.watermarks.feeds import Feed, Throttle
from npipeline._runtime.watermarks.paths import PathFinder, Paths, regroups

Place: TypeAlias = tuple[str, Literal["inbox", "state"]]
"""A node's id, and whether a checkpoint found items in that node's inbox or in its state."""

# If a check for idleness comes this late, something blocked the event loop. The sources could not read
# either, so they get this long to catch up before they count as idle.
_GRACE_SECONDS = 0.05


class PartitionsError(Exception):
    """A source's `partitions()` raised an error, which is the `__cause__` of this one."""


class WatermarkTracker:
    """Tracks the partitions that feed one node. No watermark passes one that may still bring an item."""

    def __init__(self, paths: Paths, feeds: list[Feed], now: Callable[[], float]) -> None:
        self.on_path: Container[str] = paths.on_path
        self.is_by_value = False
        self.wake: Callable[[], None] = lambda: None
        self.has_news = True
        """Whether `catch_up` has something to do."""
        self._now = now
        self._time: EventTime | None = None
        self._timeout = math.inf
        self._open_edges = {
            feeder: {spec.id for spec in specs} for feeder, specs in paths.origins.items()
        }
        # The key None stands for a whole feed, until that feed has named its partitions.
        self._partitions: dict[Feed, dict[Hashable, InputPartition]] = {
            feed: {None: InputPartition((feed.id, None), now())} for feed in feeds
        }
        self._restored = InputPartition(("", None), now())
        """This stands for the items that a checkpoint found on the way. They come before all others."""
        self._cleared: list[InputPartition] = []
        self._unlisted: set[Feed] = set()
        """The feeds that have given an item since they were last asked for their partitions."""
        self._partitions_changed = True
        self._review_at = math.inf
        self._was_kept_waiting = False
        self._idle_since: float | None = None
        self._idle_until = math.inf
        self._seen_idle_at = 0.0
        for feed in feeds:
            feed.followers.append(self)

    def attach(self, time: EventTime | None, wake: Callable[[], None]) -> None:
        """Start tracking. Call this after the node has restored its saved state."""
        self._time, self.wake = time, wake
        self.is_by_value = time is not None and time.is_by_value
        if time is not None and time.idle_timeout is not None:
            self._timeout = time.idle_timeout
            self._review_at = self._now() + self._timeout

    def add_hold(self, feed: Feed, name: Hashable, ticket: Ticket) -> None:
        partitions = self._partitions.get(feed)
        if partitions is None:
            return
        partition = partitions.get(name)
        if partition is None:
            partition = partitions[name] = InputPartition((feed.id, name), 0)
            self._partitions_changed = True
        elif partition.is_idle:
            partition.is_idle = False
            self.note_change()
        if feed.partitioned is not None:
            self._unlisted.add(feed)
        partition.active_at = self._now()
        if self._idle_since is not None:
            self.note_change()
        hold = Hold(self, partition, ticket)
        partition.holds.append(hold)
        ticket.holds += (hold,)

    def expect_restored(self, place: Place) -> None:
        """Hold the watermarks back until `hold_restored` gets the items that were saved at this node."""
        if not self._restored.holds:
            self._restored.holds.append(Hold(self, self._restored, place))
        self._restored.holds[0].holders.add(place)

    def hold_restored(self, place: Place, tickets: list[Ticket]) -> None:
        for hold in self._restored.holds:
            if place in hold.holders:
                hold.holders.update(tickets)
                for ticket in tickets:
                    ticket.holds += (hold,)
                hold.drop(place)

    def note_clear(self, partition: InputPartition) -> None:
        self._cleared.append(partition)
        self.has_news = True
        self.wake()

    def note_change(self) -> None:
        self._partitions_changed = self.has_news = True
        if self._idle_since is not None:
            self._idle_until = min(self._idle_until, self._now())
        self.wake()

    def drop_stranded(self) -> None:
        for partition in (self._restored, *self._each_partition()):
            for hold in partition.holds:
                hold.drop_stranded()

    def arrive(self, ticket: Ticket, timeline: Timeline, position: int) -> None:
        """Record the time of an item that has arrived. Call this before its ticket drops its holds."""
        timeline.latest = max(timeline.latest, position)
        for hold in ticket.holds:
            if hold.destination is self:
                hold.note(timeline, position)

    def end_edge(self, feeder: str) -> None:
        """Note that an edge into the node has really ended, perhaps before its sources have."""
        self._open_edges.pop(feeder, None)
        for feed in tuple(self._partitions):
            if not any(feed.id in origins for origins in self._open_edges.values()):
                del self._partitions[feed]
                self.note_change()

    def quiet_since(self) -> float | None:
        """Return since when every feed has been waiting, or None if any item is on its way or unread."""
        if self._restored.holds or any(partition.holds for partition in self._each_partition()):
            return None
        since = -math.inf
        for feed in self._partitions:
            if not feed.has_ended:
                waiting = feed.quiet_since()
                is_partitioned = feed.partitioned is not None
                if waiting is None or (is_partitioned and any(_backlogs(feed).values())):
                    return None
                since = max(since, waiting)
        return since

    @property
    def deadline(self) -> float:
        """The time at which `check_idleness` must next be called."""
        if self._idle_since is None or self._time is None:
            return self._review_at
        return self._idle_since + self._time.seconds_until_due()

    def catch_up(self) -> None:
        """Move the watermarks as far as the holds allow. The operator may emit as a result."""
        time, self.has_news = self._time, False
        if self._idle_since is not None and self._idle_until < math.inf:
            self._end_idleness(self._idle_until)
        while self._unlisted:
            self._list_partitions(self._unlisted.pop())
        self._follow_partitions()
        while self._cleared:
            partition = self._cleared.pop()
            holds = partition.holds
            while holds and not holds[0].holders:
                hold = holds.popleft()
                if time is not None and hold.counts and partition is not self._restored:
                    for timeline, position in hold.times.items():
                        time.note(partition.key, timeline, position)
            if not holds and (partition.has_ended or partition is self._restored):
                self._partitions_changed = True
        self._follow_partitions()

    def check_idleness(self, now: float) -> None:
        """Find the idle partitions. While all are idle, let event time advance with the clock."""
        if self._idle_since is None and now < self._review_at:
            return
        is_late = self._idle_since is None and now > self._review_at + _GRACE_SECONDS
        self._was_kept_waiting = is_late and not self._was_kept_waiting
        if self._was_kept_waiting:
            self._review_at = now + _GRACE_SECONDS
            return
        self._unlisted.update(feed for feed in self._partitions if feed.partitioned is not None)
        self.catch_up()
        all_are_idle = self._review(now)
        self._follow_partitions()
        assert self._time is not None
        if self._idle_since is None:
            if all_are_idle:
                self._idle_since = now
                self._time.begin_idleness()
        elif all_are_idle:
            self._time.go_on(now - self._idle_since)
        else:  # a backlog has appeared, and it may be as old as the last check
            self._end_idleness(self._seen_idle_at)
        self._seen_idle_at = now

    def _review(self, now: float) -> bool:
        """Mark the idle partitions, plan the next check, and return whether all feeds are idle."""
        self._review_at = now + self._timeout
        all_are_idle = not self._restored.holds
        for feed, partitions in self._partitions.items():
            has_waited = self._has_lasted(feed.quiet_since(), now)
            all_are_idle &= feed.has_ended or has_waited
            are_silent = [
                self._has_lasted(partition.active_at, now) for partition in partitions.values()
            ]
            # A partition can be idle while its source is busy with the others.
            is_working = has_waited or (len(partitions) > 1 and not all(are_silent))
            for partition, is_silent in zip(partitions.values(), are_silent, strict=True):
                is_idle = is_silent and is_working
                self._partitions_changed |= is_idle != partition.is_idle
                partition.is_idle = is_idle
                all_are_idle &= not _holds_back(partition)
        return all_are_idle and not all(feed.has_ended for feed in self._partitions)

    def _has_lasted(self, since: float | None, now: float) -> bool:
        """Whether the idle timeout has passed since `since`. If not, plan a check for when it will."""
        if since is None:
            return False
        if since + self._timeout > now:
            self._review_at = min(self._review_at, since + self._timeout)
            return False
        return True

    def _end_idleness(self, moment: float) -> None:
        assert self._time is not None
        assert self._idle_since is not None
        self._time.end_idleness(moment - self._idle_since)
        self._idle_since, self._idle_until = None, math.inf
        self._review_at = self._now()

    def _list_partitions(self, feed: Feed) -> None:
        partitions = self._partitions.get(feed)
        if partitions is None or feed.has_ended:
            return
        listed = _backlogs(feed)
        for name in listed.keys() - partitions.keys():
            partitions[name] = InputPartition((feed.id, name), self._now())
            self._partitions_changed = True
        for name, partition in partitions.items():
            has_ended = name not in listed and (name is not None or bool(listed))
            self._partitions_changed |= has_ended != partition.has_ended
            partition.has_ended = has_ended
            if listed.get(name):
                self._partitions_changed |= partition.is_idle
                partition.active_at, partition.is_idle = self._now(), False

    def _follow_partitions(self) -> None:
        if not self._partitions_changed:
            return
        self._partitions_changed = False
        holding = []
        for feed, partitions in self._partitions.items():
            for partition in partitions.values():
                partition.has_ended |= feed.has_ended
                if _holds_back(partition):
                    holding.append(partition.key)
        if self._restored.holds:
            holding.append(self._restored.key)
        if self._time is not None:
            self._time.follow(holding)

    def _each_partition(self) -> Iterator[InputPartition]:
        return (
            partition
            for partitions in self._partitions.values()
            for partition in partitions.values()
        )


def _holds_back(partition: InputPartition) -> bool:
    return bool(partition.holds) or not (partition.has_ended or partition.is_idle)


def _backlogs(feed: Feed) -> dict[Hashable, bool]:
    try:
        return dict(feed.partitioned.partitions())
    except Exception as error:
        raise PartitionsError(feed.id) from error


class Watermarks:
    """The trackers, feeds and throttles of a run, by node id. Most graphs have none.

    A run with a tracker must use tickets, because the tickets carry the holds.
    """

    def __init__(
        self, graph: PipelineGraph, now: Callable[[], float], job_state: JobState | None = None
    ) -> None:
        self.path_finder = PathFinder(graph)
        self.feeds: dict[str, Feed] = {}
        self.trackers: dict[str, WatermarkTracker] = {}
        self.throttles: dict[str, list[Throttle]] = {}
        self._now = now
        self._job_state = job_state
        self._specs = {spec.id: spec for spec in graph.walk()}
        for node_id, paths in self.path_finder.by_node.items():
            origins = list(paths.all_origins.values())
            if paths.method == "holds":
                feeds = [self._feed(origin) for origin in origins]
                self.trackers[node_id] = tracker = WatermarkTracker(paths, feeds, now)
                for node_on_path in paths.on_path if job_state is not None else ():
                    for place in self._restored_places(node_on_path):
                        tracker.expect_restored(place)
            time = self._specs[node_id].target.time
            if paths.obstacle is None and time is not None and time.watermark_by is None:
                self.throttles[node_id] = self._throttles(self._specs[node_id], origins)

    def hold_restored(self, place: Place, tickets: list[Ticket]) -> None:
        for tracker in self.trackers.values():
            tracker.hold_restored(place, tickets)

    def drop_stranded(self) -> None:
        """Release the holds of items that were sent to a node which has stopped reading."""
        for tracker in self.trackers.values():
            tracker.drop_stranded()

    def _restored_places(self, node_id: str) -> Iterator[Place]:
        assert self._job_state is not None
        if self._job_state.waiting.get(node_id):
            yield node_id, "inbox"
        spec = self._specs[node_id]
        holds_inputs = spec.operator is not None and not regroups(spec)
        if holds_inputs and self._job_state.resumed.get(node_id):
            yield node_id, "state"

    def _feed(self, spec: NodeSpec) -> Feed:
        if spec.id not in self.feeds:
            self.feeds[spec.id] = feed = Feed(spec, self._now)
            resumed = {} if self._job_state is None else self._job_state.resumed
            around = self.path_finder.composites_around(spec.id)
            feed.has_ended = any(resumed.get(each.id, {}).get("ended") for each in (spec, *around))
        return self.feeds[spec.id]

    def _throttles(self, spec: NodeSpec, origins: list[NodeSpec]) -> list[Throttle]:
        if len(origins) < 2:
            return []
        behind = {origin.id: self.path_finder.sources_behind(origin) for origin in origins}
        shares = Counter(source for sources in behind.values() for source in sources)
        throttles = []
        for origin, sources in behind.items():
            feeds = [self._feed(self._specs[each]) for each in sources if shares[each] == 1]
            for feed in feeds:
                feed.can_be_paused = True
            throttles.append(Throttle(origin, feeds, spec.max_state_items))
        return throttles
