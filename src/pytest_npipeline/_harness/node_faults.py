"""Injects the faults that are aimed at nodes and items, and not at calls.

A gate is a filter that the harness adds to a graph, to keep some items out of a run.
"""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from typing import Any

from npipeline import ConfigurationError, Failure
from npipeline.extend import (
    Attempt,
    Edge,
    NodeKind,
    NodeSpec,
    NodeWatcher,
    PipelineDraft,
    Provenance,
    hookimpl,
    to_seconds,
)
from pytest_npipeline._errors import chain
from pytest_npipeline._faults import Fault, FaultPhase
from pytest_npipeline._harness.setup import gate_id, is_within
from pytest_npipeline._interception.injection import ArmedFault, Injector


class _Gate(NodeWatcher):
    """A gate is also its own watcher, because only a watcher is told an item's provenance."""

    def __init__(self, stops: Callable[[Any, Hashable], bool]) -> None:
        self._stops = stops
        self._passes = True

    def received(self, item: Any, provenance: Provenance | None) -> None:
        self._passes = not self._stops(item, None if provenance is None else provenance.key)

    def __call__(self, item: Any) -> bool:
        return self._passes


class Gating:
    """The base of the engine plugins that add gates to a pipeline."""

    def __init__(self) -> None:
        self._gates: dict[str, _Gate] = {}

    @hookimpl
    def npipeline_watch_node(self, node: NodeSpec) -> NodeWatcher | None:
        return self._gates.get(node.id)

    def _add_gate(
        self, draft: PipelineDraft, name: str, stops: Callable[[Any, Hashable], bool]
    ) -> str:
        node = NodeSpec(id=gate_id(name), kind=NodeKind.FILTER, target=_Gate(stops), internal=True)
        draft.nodes[node.id], self._gates[node.id] = node, node.target
        return node.id


class Dropping(Gating):
    """Carries out the faults with `drop=True`. A dropped item settles as filtered."""

    def __init__(self, injector: NodeInjector) -> None:
        super().__init__()
        self._injector = injector

    @hookimpl(trylast=True)
    def npipeline_rewrite(self, draft: PipelineDraft) -> None:
        named = {armed.fault.node_id for armed in self._injector.armed if armed.fault.drop}
        for source_id in named & draft.nodes.keys():
            if (kind := draft.nodes[source_id].kind) is not NodeKind.SOURCE:
                raise ConfigurationError(
                    f"drop=True takes a source, and {source_id!r} is a {kind}."
                )
            gate = self._add_gate(draft, source_id, self._dropper(source_id))
            edges = [replace(e, source=gate) if e.source == source_id else e for e in draft.edges]
            draft.edges = [*edges, Edge(source_id, gate)]

    def _dropper(self, source_id: str) -> Callable[[Any, Hashable], bool]:
        indexes = itertools.count()
        return lambda item, key: self._injector.drops(source_id, item, next(indexes))


class NodeInjector(Injector):
    """Adds the faults around a node's code, and follows each fault to a policy's decision."""

    def on_node(self, node_id: str) -> list[ArmedFault]:
        """Return the faults that fire around this node's code."""
        return [
            armed
            for armed in self.armed
            if armed.fault.node_id == node_id and not (armed.fault.needs_call or armed.fault.drop)
        ]

    async def inject(
        self, faults: Iterable[ArmedFault], attempt: Attempt, item: Any, index: int | None
    ) -> None:
        """Fire the faults that are due.

        The first that has an error raises it, and the rest do not fire.
        """
        origins = frozenset() if attempt.provenance is None else attempt.provenance.origins()
        for armed in [armed for armed in faults if self._is_due(armed, item, index)]:
            fault = armed.fault
            self.fire(armed, attempt.node_id, item, origins)
            if delay := to_seconds(fault.delay, "delay"):
                await self.clock.sleep(delay)
            if fault.crash:
                raise self.begin_crash(fault)
            if (error := self.checked(fault, fault.make_error)) is not None:
                self.blame(error, [armed])
                raise error

    def drops(self, source_id: str, item: Any, index: int) -> bool:
        """Return whether a fault with `drop=True` removes this item of a source."""
        for armed in self.armed:
            fault = armed.fault
            if fault.drop and fault.node_id == source_id and self._is_due(armed, item, index):
                self.fire(armed, source_id, item, frozenset())
                return True
        return False

    def note_cancelled(self, node_id: str, error: BaseException, attempt: Attempt) -> None:
        """Blame a cancelled attempt on the faults that delayed its item, as a timeout may have ended it."""
        if attempt.provenance is not None:
            self.blame(error, self._delayers(node_id, attempt.provenance.origins()))

    def note_decision(self, failure: Failure, action: str) -> None:
        self.note_end(failure.node_id, None, failure.error)
        timed_out = isinstance(failure.error, TimeoutError) and any(
            isinstance(link, asyncio.CancelledError) for link in chain(failure.error)
        )
        if timed_out and failure.provenance is not None:
            self.blame(failure.error, self._delayers(failure.node_id, failure.provenance.origins()))
        # A dead letter or a failure is credited later, because a composite's retry may still undo it.
        if action not in ("dead_letter", "fail"):
            self.credit(failure.error, action)

    def _delayers(self, node_id: str, origins: frozenset[tuple[str, int]]) -> list[ArmedFault]:
        delayed = {id(each.fault) for each in self.injections if is_within(each.node_id, node_id)}
        return [
            armed
            for armed in self.armed
            if id(armed.fault) in delayed and not armed.delayed_origins.isdisjoint(origins)
        ]


def fires_before(fault: Fault, phase: str, *, is_source: bool) -> bool:
    """Return whether the fault fires before the node's code runs.

    A source's item is known only once it has been read, so a fault with `when=` fires afterwards.
    """
    if phase == "item":
        return fault.phase == "before" and not (is_source and fault.when is not None)
    return fault.phase == phase == "open"


def fires_after(fault: Fault, phase: str, *, is_source: bool) -> bool:
    phases: tuple[FaultPhase, ...] = ("before", "after") if phase == "item" else ("close",)
    in_phase = fault.phase in phases and phase != "open"
    return in_phase and not fires_before(fault, phase, is_source=is_source)
