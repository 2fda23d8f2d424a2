"""The part of an operator's driver that moves its event time, and passes that on to later nodes."""

from __future__ import annotations

import math
from collections.abc import Sequence

from npipeline._operators.base import Operator, Port
from npipeline._operators.event_time import LaneKey
from npipeline._runtime.core.channel import Channel
from npipeline._runtime.core.failure import NodeFailure, fatal
from npipeline._runtime.core.node import Node
from npipeline._runtime.timing.frontier import PartitionsError


class Timekeeper:
    """For an operator that keeps no time, and feeds none that does, every method does nothing."""

    def __init__(self, node: Node, operator: Operator, ports: Sequence[Port]) -> None:
        timing = node.run.timing
        assert timing is not None
        self._node = node
        self._operator = operator
        self._time = operator.time
        self._approach = approach = timing.approaches.by_node.get(node.id)
        self._leashes = timing.leashes.get(node.id, [])
        self.frontier = timing.frontiers.get(node.id)
        self.feed = timing.feeds.get(node.id)
        """Its outputs, if a later node follows them by stamps."""
        self.lanes: dict[Port, LaneKey] = {}
        """The open ports, if each one's latest item says how far its origin has come."""
        if approach is not None and approach.method == "edges" and self._time is not None:
            self.lanes = {port: (approach.origins[port.feeder][0].id, None) for port in ports}

    def start(self, inbox: Channel) -> None:
        """Once the operator has taken up its saved state."""
        frontier, operator = self.frontier, self._operator
        if frontier is not None:
            frontier.attach(self._time, inbox.changed.set)
            if self.feed is not None:
                self.feed.quiet_since = lambda: None if operator.size else frontier.quiet_since()
        elif self._time is not None:
            self._time.follow(list(self.lanes.values()))
            self._warn_if_blind()

    def end_port(self, port: Port, *, cut_short: bool, is_last: bool) -> None:
        if cut_short or is_last:
            return
        if self.frontier is not None:
            self.frontier.end_edge(port.feeder)
        elif self._time is not None and self.lanes.pop(port, None):
            self._time.follow(list(self.lanes.values()))

    @property
    def deadline(self) -> float:
        deadline = math.inf if self.frontier is None else self.frontier.deadline
        for leash in self._leashes:
            deadline = min(deadline, leash.deadline)
        return deadline

    def catch_up(self) -> None:
        assert self.frontier is not None
        try:
            self.frontier.catch_up()
        except PartitionsError as error:
            raise self._failure(error) from None

    def look_around(self, at_least: float = -math.inf) -> None:
        """Now and then, and at the deadline, which `at_least` then is: a timer can be a little early."""
        if self._time is None or (self.frontier is None and not self._leashes):
            return
        run = self._node.run
        now = max(at_least, run.clock.monotonic())
        if self.frontier is not None:
            try:
                self.frontier.look_around(now)
            except PartitionsError as error:
                raise self._failure(error) from None
        # Where items settle, each one that waits in a group takes room too.
        held = math.inf if run.settles else self._operator.size
        for leash in self._leashes:
            leash.adjust(self._time, held, now)

    def close(self, *, has_ended: bool) -> None:
        for leash in self._leashes:
            leash.let_go()
        if self.feed is not None:
            self.feed.end(cut_short=not has_ended)

    def _warn_if_blind(self) -> None:
        node, approach = self._node, self._approach
        if approach is None or node.plan.per_item:
            return
        assert self._time is not None
        if approach.method == "end" or self._time.idle_timeout is not None:
            effect = "time passes only at the end of its input"
            node.services.logger.warning(
                "Node %r cannot see which items are on their way through %r, since that may be "
                "restarted, so %s. Give the nodes inside that composite their own policies, in "
                "place of its restart.",
                node.id,
                approach.obstacle,
                effect if approach.method == "end" else "idle_timeout= has no effect",
                extra={"node_id": node.id},
            )

    def _failure(self, error: PartitionsError) -> NodeFailure:
        assert isinstance(error.__cause__, Exception)
        note = f"The partitions() of the source {error.args[0]!r} raised this."
        return fatal(self._node.plan, error.__cause__, note, "node")
