"""Defines the plugins that turn a pipeline into its replay, and the source that feeds it.

One source takes the place of the pipeline's own. It sends out each dead letter's item in an
envelope, which is addressed to a node. In the pipeline and in each sub-pipeline, an added route
hands the envelope to that node, or to the composite that holds it.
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
from npipeline._dead_letters.plan import ReplayLevel, is_inside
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
"""The id of the source that gives a replay its dead letters."""
_HELPER = "(replay)"
# The pipeline's default policy must not skip an error in a node that the replay added.
_FAIL = ResiliencePolicyBuilder().on_any().fail().build()


@dataclass(frozen=True, slots=True)
class Envelope:
    letter_id: str
    node_id: str
    item: Any


def without_helpers(report: RunReport) -> RunReport:
    """Return a replay's report without the nodes that were added to deliver the envelopes."""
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
    """A plugin that keeps only the nodes that `levels` lists, and adds the source and routes."""

    def __init__(
        self,
        levels: Mapping[str, ReplayLevel],
        envelopes: Callable[[], AsyncIterator[Envelope]],
        on_settled: Callable[[Envelope, Fate], Awaitable[None]],
    ) -> None:
        self._levels = levels
        self._source = NodeSpec(
            id=SOURCE_ID,
            kind=NodeKind.SOURCE,
            target=envelopes,
            on_settled=on_settled,
            policy=_FAIL,
            internal=True,
        )
        self._sinks: dict[int, _UnpackingSink] = {}

    @hookimpl(trylast=True)
    def npipeline_rewrite(self, draft: PipelineDraft) -> None:
        sink = draft.dead_letter_sink
        if (
            self._levels[""].composites
            and sink is not None
            and not isinstance(sink, _UnpackingSink)
        ):
            draft.dead_letter_sink = self._sinks.setdefault(id(sink), _UnpackingSink(sink))
        if (level := self._levels.get(draft.composite_id)) is not None:
            self._cut_down(draft, level)

    def _cut_down(self, draft: PipelineDraft, level: ReplayLevel) -> None:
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
        if level.targets or level.composites:
            route = add("route", NodeKind.ROUTE)
            if level.gets_input:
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
        for composite in level.composites:
            draft.edges.append(Edge(route, composite, functools.partial(_goes_into, composite)))

        end = by_kind.get(NodeKind.COMPOSITE_OUTPUT)
        if end is not None and end.id not in kept:
            # The items end at a sink in here, but a sub-pipeline must have a connected output.
            draft.nodes[end.id] = end
            draft.edges.append(Edge(route, end.id, _never))


def _is_for(node_id: str, item: Any) -> bool:
    return type(item) is Envelope and item.node_id == node_id


def _goes_into(composite_id: str, item: Any) -> bool:
    return type(item) is Envelope and is_inside(item.node_id, composite_id)


def _never(item: Any) -> bool:
    return False


def _unpacked(envelope: Envelope) -> Any:
    return envelope.item


def _unchanged(item: Any) -> Any:
    return item


class _UnpackingSink:
    """Wraps a dead-letter sink, and takes an item out of its envelope before it is stored.

    A composite that fails on an envelope thus leaves a dead letter for the same node as the old
    one.
    """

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
        if type(letter.item) is Envelope:
            letter = replace(letter, item=letter.item.item, decision_node_id=letter.item.node_id)
        return self._sink.handle(letter, context)


class ReplayFeed:
    """Feeds the chosen dead letters to a replay, and keeps the journal.

    The journal gets one entry before a node that may have effects is called with an item, and
    another when the item has met its fate.
    """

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
        self._journal_errors: dict[str, Exception] = {}
        self._writing = asyncio.Lock()

    async def envelopes(self) -> AsyncIterator[Envelope]:
        envelopes = self._read()
        while envelope := await self._store._from_loop(next, envelopes, None):
            self._sent.append(envelope.letter_id)
            yield envelope

    def _read(self) -> Iterator[Envelope]:
        # Items that fail again may be added to this same store, but they get new ids.
        for record in self._store._records(warn=False):
            if record.id in self._letter_ids:
                yield Envelope(record.id, record.letter.decision_node_id, record.item(self._known))

    async def record_call(self, index: int, node_id: str) -> None:
        letter_id = self._sent[index]
        async with self._writing:
            begun = self._begun.setdefault(letter_id, set())
            if node_id in begun:
                return
            try:
                await self._store._from_loop(self._journal.begin, letter_id, node_id)
            except Exception as error:
                self._journal_errors[letter_id] = error
                raise
            begun.add(node_id)
            self._journal_errors.pop(letter_id, None)

    async def on_settled(self, envelope: Envelope, fate: Fate) -> None:
        if fate is Fate.SKIPPED and envelope.letter_id in self._journal_errors:
            # The node's policy skipped an error of the journal, so the item was never tried.
            raise self._journal_errors[envelope.letter_id]
        async with self._writing:
            await self._store._from_loop(self._journal.settle, envelope.letter_id, fate)
        self._begun.pop(envelope.letter_id, None)
        self.fates[Fate.UNFINISHED] -= 1
        self.fates[fate] += 1
