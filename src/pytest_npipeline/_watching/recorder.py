"""The engine plugin that fills a run's recording, and calls the injector at each attempt."""

from __future__ import annotations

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
from npipeline.extend import NodeSpec, NodeWatcher, hookimpl, to_seconds
from pytest_npipeline._watching.injection import Strike
from pytest_npipeline._watching.recording import NodeRecord, Recording


class Recorder:
    observes_isolated_children = True

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        recording.injector.on_strike = self._note_strike

    @hookimpl
    def npipeline_watch_node(self, node: NodeSpec) -> NodeWatcher:
        record = self._recording.nodes[node.id] = NodeRecord(self._recording, node)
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
