"""Moves one node's watermarks by stamps, for items that come mixed or out of their order.

A lane holds the watermarks back until it has ended or is idle, and none of its items is on the way.
Only the node's own task moves them, between two items. Other tasks leave a note, and wake it.

What one run needs in order to keep event time. For most graphs that is nothing.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Container, Hashable, Iterator
from typing import Literal, TypeAlias

from npipeline._graph.specs import NodeSpec, PipelineGraph
from npipeline._operators.event_time import EventTime, Timeline
from npipeline._runtime.core.activity import Progress
from npipeline._runtime.core.stamps import Lane, Stamp
from npipeline._runtime.core.tickets import Ticket
from npipeline._runtime.watermarks.feeds import Feed, Leash
from npipeline._runtime.watermarks.paths import Approach, Approaches, regroups

Place: TypeAlias = tuple[str, Literal["inbox", "state"]]
"""A node's id, and where at that node a checkpoint found items."""

# If a review comes this late, something blocked the event loop. The sources could not read either,
# so they get this long to do it before they are taken for idle.
_GRACE_SECONDS = 0.05


class PartitionsError(Exception):
    """A source's `partitions()` raised its `__cause__`."""


class Frontier:
    """The lanes into one node. Its watermarks never pass a lane that may still bring an item."""

    def __init__(self, approach: Approach, feeds: list[Feed], now: Callable[[], float]) -> None:
        self.way: Container[str] = approach.way
        self.is_by_value = False
        self.wake: Callable[[], None] = lambda: None
        self.has_news = True
        """Whether `catch_up` has something to do."""
        self._now = now
        self._time: EventTime | None = None
        self._timeout = math.inf
        self._open_edges = {
            feeder: {spec.id for spec in specs} for feeder, specs in approach.origins.items()
        }
        # The lane None of a source with partitions stands in for them while it has none.
        self._lanes: dict[Feed, dict[Hashable, Lane]] = {
            feed: {None: Lane((feed.id, None), now())} for feed in feeds
        }
        self._restored = Lane(("", None), now())
        """Items that a checkpoint found on the way. They come before all others."""
        self._cleared: list[Lane] = []
        self._unlisted: set[Feed] = set()
        """Those that have given an item since they were last asked for their partitions."""
        self._lanes_differ = True
        self._review_at = math.inf
        self._was_kept_waiting = False
        self._idle_since: float | None = None
        self._idle_until = math.inf
        self._seen_idle_at = 0.0
        for feed in feeds:
            feed.followers.append(self)

    def attach(self, time: EventTime | None, wake: Callable[[], None]) -> None:
        """Once the node has taken up its saved state."""
        self._time, self.wake = time, wake
        self.is_by_value = time is not None and time.is_by_value
        if time is not None and time.idle_timeout is not None:
            self._timeout = time.idle_timeout
            self._review_at = self._now() + self._timeout

    def stamp(self, feed: Feed, partition: Hashable, ticket: Ticket) -> None:
        lanes = self._lanes.get(feed)
        if lanes is None:
            return
        lane = lanes.get(partition)
        if lane is None:
            lane = lanes[partition] = Lane((feed.id, partition), 0)
            self._lanes_differ = True
        elif lane.is_idle:
            lane.is_idle = False
            self.stir()
        if feed.partitioned is not None:
            self._unlisted.add(feed)
        lane.active_at = self._now()
        if self._idle_since is not None:
            self.stir()
        stamp = Stamp(self, lane, ticket)
        lane.stamps.append(stamp)
        ticket.stamps += (stamp,)

    def expect_restored(self, place: Place) -> None:
        """Let no time pass until `stamp_restored` has been told of the items there."""
        if not self._restored.stamps:
            self._restored.stamps.append(Stamp(self, self._restored, place))
        self._restored.stamps[0].holders.add(place)

    def stamp_restored(self, place: Place, tickets: list[Ticket]) -> None:
        for stamp in self._restored.stamps:
            if place in stamp.holders:
                stamp.holders.update(tickets)
                for ticket in tickets:
                    ticket.stamps += (stamp,)
                stamp.drop(place)

    def note_clear(self, lane: Lane) -> None:
        self._cleared.append(lane)
        self.has_news = True
        self.wake()

    def stir(self) -> None:
        self._lanes_differ = self.has_news = True
        if self._idle_since is not None:
            self._idle_until = min(self._idle_until, self._now())
        self.wake()

    def drop_stranded(self) -> None:
        for lane in (self._restored, *self._each_lane()):
            for stamp in lane.stamps:
                stamp.drop_stranded()

    def arrive(self, ticket: Ticket, timeline: Timeline, position: int) -> None:
        """Before the ticket lets go of its stamps."""
        timeline.latest = max(timeline.latest, position)
        for stamp in ticket.stamps:
            if stamp.destination is self:
                stamp.note(timeline, position)

    def end_edge(self, feeder: str) -> None:
        """An edge into the node has really ended, perhaps before its sources have."""
        self._open_edges.pop(feeder, None)
        for feed in tuple(self._lanes):
            if not any(feed.id in origins for origins in self._open_edges.values()):
                del self._lanes[feed]
                self.stir()

    def quiet_since(self) -> float | None:
        """Since when every feed has been waiting, if nothing is on its way and none has a backlog."""
        if self._restored.stamps or any(lane.stamps for lane in self._each_lane()):
            return None
        since = -math.inf
        for feed in self._lanes:
            if not feed.has_ended:
                waiting = feed.quiet_since()
                is_partitioned = feed.partitioned is not None
                if waiting is None or (is_partitioned and any(_partitions(feed).values())):
                    return None
                since = max(since, waiting)
        return since

    @property
    def deadline(self) -> float:
        """When `look_around` is due."""
        if self._idle_since is None or self._time is None:
            return self._review_at
        return self._idle_since + self._time.seconds_until_due()

    def catch_up(self) -> None:
        """Move the watermarks as far as the stamps allow. The operator may emit."""
        time, self.has_news = self._time, False
        if self._idle_since is not None and self._idle_until < math.inf:
            self._end_idleness(self._idle_until)
        while self._unlisted:
            self._list_partitions(self._unlisted.pop())
        self._follow_lanes()
        while self._cleared:
            lane = self._cleared.pop()
            stamps = lane.stamps
            while stamps and not stamps[0].holders:
                stamp = stamps.popleft()
                if time is not None and stamp.counts and lane is not self._restored:
                    for timeline, position in stamp.times.items():
                        time.note(lane.key, timeline, position)
            if not stamps and (lane.has_ended or lane is self._restored):
                self._lanes_differ = True
        self._follow_lanes()

    def look_around(self, now: float) -> None:
        """See who is idle, and while all are, let event time go on with the clock."""
        if self._idle_since is None and now < self._review_at:
            return
        is_late = self._idle_since is None and now > self._review_at + _GRACE_SECONDS
        self._was_kept_waiting = is_late and not self._was_kept_waiting
        if self._was_kept_waiting:
            self._review_at = now + _GRACE_SECONDS
            return
        self._unlisted.update(feed for feed in self._lanes if feed.partitioned is not None)
        self.catch_up()
        all_are_idle = self._review(now)
        self._follow_lanes()
        assert self._time is not None
        if self._idle_since is None:
            if all_are_idle:
                self._idle_since = now
                self._time.begin_idleness()
        elif all_are_idle:
            self._time.go_on(now - self._idle_since)
        else:  # a backlog has shown up, and it may be as old as the last look
            self._end_idleness(self._seen_idle_at)
        self._seen_idle_at = now

    def _review(self, now: float) -> bool:
        """Mark the idle lanes, and plan the next review. Returns whether all feeds are idle."""
        self._review_at = now + self._timeout
        all_are_idle = not self._restored.stamps
        for feed, lanes in self._lanes.items():
            has_waited = self._has_lasted(feed.quiet_since(), now)
            all_are_idle &= feed.has_ended or has_waited
            are_silent = [self._has_lasted(lane.active_at, now) for lane in lanes.values()]
            # A partition can be idle while its source is busy with the others.
            is_working = has_waited or (len(lanes) > 1 and not all(are_silent))
            for lane, is_silent in zip(lanes.values(), are_silent, strict=True):
                is_idle = is_silent and is_working
                self._lanes_differ |= is_idle != lane.is_idle
                lane.is_idle = is_idle
                all_are_idle &= not _holds_back(lane)
        return all_are_idle and not all(feed.has_ended for feed in self._lanes)

    def _has_lasted(self, since: float | None, now: float) -> bool:
        """Whether the timeout has passed. If it is still to, the next review is no later."""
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
        lanes = self._lanes.get(feed)
        if lanes is None or feed.has_ended:
            return
        listed = _partitions(feed)
        for partition in listed.keys() - lanes.keys():
            lanes[partition] = Lane((feed.id, partition), self._now())
            self._lanes_differ = True
        for partition, lane in lanes.items():
            has_ended = partition not in listed and (partition is not None or bool(listed))
            self._lanes_differ |= has_ended != lane.has_ended
            lane.has_ended = has_ended
            if listed.get(partition):
                self._lanes_differ |= lane.is_idle
                lane.active_at, lane.is_idle = self._now(), False

    def _follow_lanes(self) -> None:
        if not self._lanes_differ:
            return
        self._lanes_differ = False
        holding = []
        for feed, lanes in self._lanes.items():
            for lane in lanes.values():
                lane.has_ended |= feed.has_ended
                if _holds_back(lane):
                    holding.append(lane.key)
        if self._restored.stamps:
            holding.append(self._restored.key)
        if self._time is not None:
            self._time.follow(holding)

    def _each_lane(self) -> Iterator[Lane]:
        return (lane for lanes in self._lanes.values() for lane in lanes.values())


def _holds_back(lane: Lane) -> bool:
    return bool(lane.stamps) or not (lane.has_ended or lane.is_idle)


def _partitions(feed: Feed) -> dict[Hashable, bool]:
    try:
        return dict(feed.partitioned.partitions())
    except Exception as error:
        raise PartitionsError(feed.id) from error


class Timing:
    """All is by node id. A run that has a frontier must be tracked, since tickets carry the stamps."""

    def __init__(
        self, graph: PipelineGraph, now: Callable[[], float], progress: Progress | None = None
    ) -> None:
        self.approaches = Approaches(graph)
        self.feeds: dict[str, Feed] = {}
        self.frontiers: dict[str, Frontier] = {}
        self.leashes: dict[str, list[Leash]] = {}
        self._now = now
        self._progress = progress
        self._specs = {spec.id: spec for spec in graph.walk()}
        for node_id, approach in self.approaches.by_node.items():
            origins = list(approach.all_origins.values())
            if approach.method == "stamps":
                feeds = [self._feed(origin) for origin in origins]
                self.frontiers[node_id] = frontier = Frontier(approach, feeds, now)
                for on_the_way in approach.way if progress is not None else ():
                    for place in self._restored_places(on_the_way):
                        frontier.expect_restored(place)
            time = self._specs[node_id].target.time
            if approach.obstacle is None and time is not None and time.watermark_by is None:
                self.leashes[node_id] = self._leashes(self._specs[node_id], origins)

    def stamp_restored(self, place: Place, tickets: list[Ticket]) -> None:
        for frontier in self.frontiers.values():
            frontier.stamp_restored(place, tickets)

    def drop_stranded(self) -> None:
        """A node has stopped reading, so what was bound for it will never arrive anywhere."""
        for frontier in self.frontiers.values():
            frontier.drop_stranded()

    def _restored_places(self, node_id: str) -> Iterator[Place]:
        assert self._progress is not None
        if self._progress.waiting.get(node_id):
            yield node_id, "inbox"
        spec = self._specs[node_id]
        holds_inputs = spec.operator is not None and not regroups(spec)
        if holds_inputs and self._progress.resumed.get(node_id):
            yield node_id, "state"

    def _feed(self, spec: NodeSpec) -> Feed:
        if spec.id not in self.feeds:
            self.feeds[spec.id] = feed = Feed(spec, self._now)
            resumed = {} if self._progress is None else self._progress.resumed
            around = self.approaches.composites_around(spec.id)
            feed.has_ended = any(resumed.get(each.id, {}).get("ended") for each in (spec, *around))
        return self.feeds[spec.id]

    def _leashes(self, spec: NodeSpec, origins: list[NodeSpec]) -> list[Leash]:
        if len(origins) < 2:
            return []
        behind = {origin.id: self.approaches.sources_behind(origin) for origin in origins}
        shares = Counter(source for sources in behind.values() for source in sources)
        leashes = []
        for origin, sources in behind.items():
            feeds = [self._feed(self._specs[each]) for each in sources if shares[each] == 1]
            for feed in feeds:
                feed.can_be_held = True
            leashes.append(Leash(origin, feeds, spec.max_state_items))
        return leashes
