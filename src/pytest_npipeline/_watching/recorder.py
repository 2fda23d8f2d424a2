"""The engine plugin that fills a run's recording, and calls the injector at each attempt."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any

from npipeline import (
    CircuitState,
    DeadLetter,
    Failure,
    LineageRecord,
    PipelineExecutionError,
    PipelineGraph,
    ResilienceDecision,
    RunReport,
)
from npipeline.extend import Attempt, NodeSpec, NodeWatcher, Provenance, hookimpl, to_seconds
from pytest_npipeline._support.per_run import PerRunPlugin
from pytest_npipeline._watching.injection import Strike, fires_after, fires_before
from pytest_npipeline._watching.recording import NodeRecord, Recording


class Recorder(PerRunPlugin):
    observes_isolated_children = True

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        recording.injector.on_strike = self._note_strike

    def release(self) -> None:
        self._recording.injector.on_strike = lambda strike: None  # a thread may outlive the run
        super().release()

    @hookimpl
    def npipeline_watch_node(self, node: NodeSpec) -> NodeWatcher:
        recording = self._recording
        is_checked = recording.injector.armed or recording.sharing is not None
        cls = _CheckedRecord if is_checked else NodeRecord
        record = recording.nodes[node.id] = cls(recording, node)
        return record

    @hookimpl
    def npipeline_run_started(self, graph: PipelineGraph) -> None:
        recording = self._recording
        recording.graph = graph
        for armed in recording.injector.armed:
            is_node = any(node.id == armed.fault.node_id for node in graph.walk())
            armed.strikes_calls = armed.fault.needs_call or not is_node
        if recording.sharing is not None:
            recording.sharing.note_graph(graph)

    @hookimpl
    def npipeline_run_finished(self, report: RunReport, error: BaseException | None) -> None:
        recording = self._recording
        recording.report = report
        cause = None if error is None else error.__cause__
        if cause is not None and isinstance(error, PipelineExecutionError):
            recording.injector.note_end(error.node_id, None, cause)
            recording.injector.credit(cause, "fail")
            if all(cause is not known for known in recording.errors):
                recording.errors.append(cause)

    @hookimpl
    def npipeline_decision(self, failure: Failure, decision: ResilienceDecision) -> None:
        recording = self._recording
        record = recording.nodes[failure.node_id]
        # A composite only passes its child's error on.
        if failure.origin_node_id == failure.node_id:
            recording.errors.append(failure.error)
        if recording.sharing is not None:
            recording.sharing.decided(failure, decision.action)
        if decision.action.value == "restart":
            record.restarted_at.append(len(record.inputs))
        recording.note(
            failure.node_id,
            decision.action.value,
            item=record.item_of(failure),
            attempt=failure.attempt,
            error=failure.error,
            delay=decision.delay,
            rule=decision.rule,
            exhausted=decision.exhausted,
            provenance=failure.provenance,
        )
        recording.injector.note_decision(failure, decision.action.value)

    @hookimpl
    def npipeline_dead_lettered(self, letter: DeadLetter) -> None:
        recording = self._recording
        recording.dead_letters.append(letter)
        recording.injector.credit(letter.error, "dead_letter")

    @hookimpl
    def npipeline_circuit_changed(self, node_id: str, state: CircuitState) -> None:
        recording = self._recording
        recording.note(node_id, f"circuit_{state}")
        failures = recording.nodes[node_id].recent_failures
        if state is CircuitState.OPEN:
            for error in failures:
                recording.injector.credit(error, "circuit_open")
        failures.clear()

    @hookimpl
    def npipeline_item_settled(self, record: LineageRecord) -> None:
        recording = self._recording
        recording.activity.progress += 1
        recording.settled.append(record)

    def _note_strike(self, strike: Strike) -> None:
        recording = self._recording
        record, delay = recording.nodes.get(strike.node_id), to_seconds(strike.fault.delay, "delay")
        attempt = 1 if record is None else record.last_attempt
        recording.note(strike.node_id, "fault", item=strike.item, attempt=attempt, delay=delay)


class _CheckedRecord(NodeRecord):
    """That of a run with faults, or with a check for shared items."""

    sees_empty_phases = True  # a fault or a crash may strike there

    def __init__(self, recording: Recording, spec: NodeSpec) -> None:
        super().__init__(recording, spec)
        self._injector = recording.injector
        self._faults = recording.injector.on_node(spec.id)
        self._sharing = recording.sharing

    def received(self, item: Any, provenance: Provenance | None) -> None:
        super().received(item, provenance)
        if provenance is not None and not self._is_source:
            # By key, so that an item keeps its number when a composite's retry brings it again.
            self.index_of(provenance.key)

    def emitted(self, item: Any, provenance: Provenance | None) -> None:
        if self._sharing is not None:
            self._sharing.emitted(self._id, item, provenance)
        super().emitted(item, provenance)

    async def before(self, attempt: Attempt) -> None:
        self.last_attempt = attempt.number
        # A node is still exited after a crash, to free what it holds.
        if attempt.phase != "close":
            self._injector.raise_if_crashed()
        if self._is_source and attempt.phase == "item":
            self.index_of(attempt.key)
        elif self._sharing is not None:
            self._sharing.began(attempt)
        if self._faults:
            await self._inject(attempt, fires_before)

    async def after(self, attempt: Attempt, error: BaseException | None) -> None:
        # The node may have caught the crash, or raised something else on its way out.
        self._injector.raise_if_crashed()
        self._injector.note_end(self._id, attempt.key, error)
        if self._sharing is not None and not self._is_source:
            self._sharing.ended(attempt)
        await super().after(attempt, error)

    async def _inject_after(self, attempt: Attempt) -> None:
        await self._inject(attempt, fires_after)

    async def _inject(self, attempt: Attempt, fires: Callable[..., bool]) -> None:
        faults = [
            armed
            for armed in self._faults
            if fires(armed.fault, attempt.phase, is_source=self._is_source)
        ]
        item, index = attempt.item, None
        if attempt.phase == "item":
            item, index = self._item_in(attempt), self.index_of(attempt.key)
        try:
            await self._injector.inject(faults, attempt, item, index)
        except BaseException as error:
            self._note_failure(attempt, error)
            raise

    def _note_failure(self, attempt: Attempt, error: BaseException) -> None:
        super()._note_failure(attempt, error)
        if isinstance(error, asyncio.CancelledError):
            self._injector.note_cancelled(self._id, error, attempt)
