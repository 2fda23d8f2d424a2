"""The plugins that turn a pipeline into its replay.

One source takes the place of the pipeline's own. It sends out each letter's item in a parcel, and
at each level a route hands the parcel to its node, or to the composite that holds that node.
"""

from __future__ import annotations

import asyncio
import functools
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from dataclasses import dataclass, replace
from typing import Any

from npipeline._context.context import PipelineContext
from npipeline._dead_letters.plan import Level, is_inside
from npipeline._dead_letters.sinks import JournalWriter, LetterStore
from npipeline._graph.code import as_resource
from npipeline._graph.specs import Edge, NodeKind, NodeSpec, PipelineDraft
from npipeline._naming import CompositeNaming
from npipeline._plugins import hookimpl
from npipeline._report import Fate, RunReport
from npipeline._resilience.decisions import DeadLetter, DeadLetterSink
from npipeline._resilience.policy import ResiliencePolicyBuilder
from npipeline._storage.classes import KnownClasses

SOURCE_ID = "(dead letters)"
"""The id of the source that gives a replay its letters."""
_HELPER = "(replay)"
# The pipeline's default policy must not skip a letter because the file could not be read.
_FAIL = ResiliencePolicyBuilder().on_any().fail().build()


@dataclass(frozen=True, slots=True)
class Parcel:
    letter_id: str
    node_id: str
    item: Any


def without_helpers(report: RunReport) -> RunReport:
    """The report of a replay's run, less the nodes that only take letters to their place."""
    nodes = {
        node_id: counts
        for node_id, counts in report.nodes.items()
        if not CompositeNaming.split(node_id)[-1].startswith(_HELPER)
    }
    return replace(report, nodes=nodes)


class DefaultSink:
    """Gives a dead-letter sink to a pipeline that has none."""

    def __init__(self, sink: DeadLetterSink) -> None:
        self._sink = sink

    @hookimpl
    def npipeline_rewrite(self, draft: PipelineDraft) -> None:
        if not draft.composite_id and draft.dead_letter_sink is None:
            draft.dead_letter_sink = self._sink


class Rewrite:
    def __init__(
        self,
        levels: Mapping[str, Level],
        parcels: Callable[[], AsyncIterator[Parcel]],
        on_settled: Callable[[Parcel, Fate], Awaitable[None]],
    ) -> None:
        self._levels = levels
        self._source = NodeSpec(
            id=SOURCE_ID,
            kind=NodeKind.SOURCE,
            target=parcels,
            on_settled=on_settled,
            policy=_FAIL,
            internal=True,
        )
        self._sinks: dict[int, _Unpacking] = {}

    @hookimpl(trylast=True)
    def npipeline_rewrite(self, draft: PipelineDraft) -> None:
        sink = draft.dead_letter_sink
        if self._levels[""].carriers and sink is not None and not isinstance(sink, _Unpacking):
            draft.dead_letter_sink = self._sinks.setdefault(id(sink), _Unpacking(sink))
        if (level := self._levels.get(draft.composite_id)) is not None:
            self._cut_down(draft, level)

    def _cut_down(self, draft: PipelineDraft, level: Level) -> None:
        by_kind = {node.kind: node for node in draft.nodes.values()}
        start = by_kind.get(NodeKind.COMPOSITE_INPUT, self._source)
        kept = {name: node for name, node in draft.nodes.items() if name in level.keep}
        draft.nodes = {start.id: start} | kept
        draft.edges = [edge for edge in draft.edges if edge.source in level.keep]

        def add(name: str, kind: NodeKind, target: object = None) -> str:
            node_id = CompositeNaming.join(draft.composite_id, f"{_HELPER} {name}")
            draft.nodes[node_id] = NodeSpec(
                id=node_id, kind=kind, target=target, policy=_FAIL, internal=True
            )
            return node_id

        route = start.id
        if level.targets or level.carriers:
            route = add("route", NodeKind.ROUTE)
            if level.fed:
                others = add("others", NodeKind.TRANSFORM, _unchanged)
                draft.edges = [
                    replace(edge, source=others) if edge.source == start.id else edge
                    for edge in draft.edges
                ]
                draft.edges.append(Edge(route, others, otherwise=True))
            draft.edges.append(Edge(start.id, route))
        for number, target in enumerate(level.targets):
            unpack = add(str(number), NodeKind.TRANSFORM, _unpacked)
            draft.edges += [Edge(route, unpack, functools.partial(_is_for, target))]
            draft.edges += [Edge(unpack, target)]
        for carrier in level.carriers:
            draft.edges.append(Edge(route, carrier, functools.partial(_goes_into, carrier)))

        end = by_kind.get(NodeKind.COMPOSITE_OUTPUT)
        if end is not None and end.id not in kept:
            # The letters end at a sink in here, but a sub-pipeline must have a connected output.
            draft.nodes[end.id] = end
            draft.edges.append(Edge(route, end.id, _never))


def _is_for(node_id: str, item: Any) -> bool:
    return type(item) is Parcel and item.node_id == node_id


def _goes_into(composite_id: str, item: Any) -> bool:
    return type(item) is Parcel and is_inside(item.node_id, composite_id)


def _never(item: Any) -> bool:
    return False


def _unpacked(parcel: Parcel) -> Any:
    return parcel.item


def _unchanged(item: Any) -> Any:
    return item


class _Unpacking:
    """When a composite dead-letters a parcel, the new letter is for the same node as the old."""

    def __init__(self, sink: DeadLetterSink) -> None:
        self._sink = sink
        self._entered = AsyncExitStack()

    async def __aenter__(self) -> None:
        resource = as_resource(self._sink)
        if isinstance(resource, AbstractAsyncContextManager):
            await self._entered.enter_async_context(resource)
        elif resource is not None:
            self._entered.enter_context(resource)

    async def __aexit__(self, *details: Any) -> None:
        await self._entered.__aexit__(*details)

    def handle(self, letter: DeadLetter, context: PipelineContext) -> object:
        if type(letter.item) is Parcel:
            letter = replace(letter, item=letter.item.item, decision_node_id=letter.item.node_id)
        return self._sink.handle(letter, context)


class ReplayFeed:
    """A letter is in the journal before a node with effects gets it, and again once it settles."""

    def __init__(
        self,
        store: LetterStore,
        journal: JournalWriter,
        letter_ids: Collection[str],
        known: KnownClasses,
    ) -> None:
        self.fates = Counter({Fate.UNFINISHED: len(letter_ids)})
        self._store = store
        self._journal = journal
        self._letter_ids = letter_ids
        self._known = known
        self._sent: list[str] = []
        self._begun: dict[str, set[str]] = {}
        self._unnoted: dict[str, Exception] = {}
        self._writing = asyncio.Lock()

    async def parcels(self) -> AsyncIterator[Parcel]:
        parcels = self._read()
        while parcel := await self._store._from_loop(next, parcels, None):
            self._sent.append(parcel.letter_id)
            yield parcel

    def _read(self) -> Iterator[Parcel]:
        # Letters that fail again may be added to this very store, under new ids.
        for record in self._store._records(warn=False):
            if record.id in self._letter_ids:
                yield Parcel(record.id, record.letter.decision_node_id, record.item(self._known))

    async def note_call(self, index: int, node_id: str) -> None:
        letter_id = self._sent[index]
        async with self._writing:
            begun = self._begun.setdefault(letter_id, set())
            if node_id in begun:
                return
            try:
                await self._store._from_loop(self._journal.begin, letter_id, node_id)
            except Exception as error:
                self._unnoted[letter_id] = error
                raise
            begun.add(node_id)
            self._unnoted.pop(letter_id, None)

    async def on_settled(self, parcel: Parcel, fate: Fate) -> None:
        if fate is Fate.SKIPPED and parcel.letter_id in self._unnoted:
            # The node's policy took the journal's error for the node's own. The letter must stay.
            raise self._unnoted[parcel.letter_id]
        async with self._writing:
            await self._store._from_loop(self._journal.settle, parcel.letter_id, fate)
        self._begun.pop(parcel.letter_id, None)
        self.fates[Fate.UNFINISHED] -= 1
        self.fates[fate] += 1
