"""What one run needs in order to keep event time. For most graphs that is nothing."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator

from npipeline._graph.settings import OperatorSettings
from npipeline._graph.specs import NodeSpec, PipelineGraph
from npipeline._runtime.core.progress import Progress
from npipeline._runtime.timing.alignment import Leash
from npipeline._runtime.timing.approaches import Approaches, regroups
from npipeline._runtime.timing.feeds import Feed
from npipeline._runtime.timing.frontier import Frontier, Place
from npipeline._runtime.tracking.tickets import Ticket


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
        self._specs = {spec.id: spec for spec in graph.walk()} if self.approaches.by_node else {}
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
        holds_inputs = isinstance(spec.target, OperatorSettings) and not regroups(spec)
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
