"""A run that has ended, and what can be read off it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from npipeline import DeadLetter, PipelineExecutionError, PipelineGraph, RunReport
from pytest_npipeline._errors import InjectedCrash, PipelineHangError
from pytest_npipeline._faults import Fault
from pytest_npipeline._setup import Setup
from pytest_npipeline._support.ids import is_within
from pytest_npipeline._virtual_time.driving import Ending
from pytest_npipeline._watching.call import Call
from pytest_npipeline._watching.injection import ArmedFault, Strike
from pytest_npipeline._watching.operations import DEAD_LETTERS, EngineOperation
from pytest_npipeline._watching.recording import Recording


@dataclass(eq=False)
class FinishedRun:
    """`drafting` has the sinks that keep only what was committed, as the shipped file sinks do."""

    setup: Setup
    recording: Recording
    ending: Ending
    graph: PipelineGraph
    report: RunReport
    error: BaseException | None
    all_calls: list[Call]
    leaked_tasks: list[str]
    mocked: frozenset[str]
    drafting: frozenset[str]
    seed: int

    @property
    def calls(self) -> list[Call]:
        """Without those of the engine's own that made watched calls, which stand in their place."""
        return [call for call in self.all_calls if not call.details.is_delegated]

    @property
    def listed_calls(self) -> list[Call]:
        """Without the steps of a checkpoint that write nothing, too, unless a fault struck there."""
        return [
            call
            for call in self.calls
            if call.injected or getattr(call.details.operation, "can_fail", True)
        ]

    @property
    def crashed(self) -> bool:
        return isinstance(self.error, InjectedCrash)

    @property
    def is_replay(self) -> bool:
        return self.setup.replay is not None

    @property
    def failed_node_ids(self) -> tuple[str, ...]:
        if isinstance(self.error, PipelineExecutionError):
            return (self.error.node_id,)
        if self.crashed:
            strikes = self.recording.injector.strikes
            return tuple(strike.node_id for strike in strikes if strike.fault.crash)[:1]
        return self.error.node_ids if isinstance(self.error, PipelineHangError) else ()

    def calls_within(self, node_id: str) -> list[Call]:
        """The calls that can fail which a node's own code made, or that of the nodes inside it."""
        return [
            call
            for call in self.all_calls
            if is_within(call.node_id, node_id)
            and call.details.purpose in ("item", "read", "open", "close")
            and not call.details.operation.reliable
        ]

    def armed(self, fault: Fault) -> ArmedFault:
        return next(armed for armed in self.recording.injector.armed if armed.fault is fault)

    def strikes_of(self, faults: Iterable[Fault]) -> list[Strike]:
        wanted = set(map(id, faults))
        return [each for each in self.recording.injector.strikes if id(each.fault) in wanted]

    def is_caused_by(self, error: BaseException, faults: Iterable[Fault]) -> bool:
        """Whether one of the faults raised it, or struck the attempt that did."""
        culprits = {id(armed.fault) for armed in self.recording.injector.culprits(error)}
        return not culprits.isdisjoint(map(id, faults))

    def stored_letters(self) -> list[DeadLetter]:
        """The dead letters, less any whose write a fault defeated without the run being told."""
        lost = {
            id(call.args[0])
            for call in self.all_calls
            if isinstance(operation := call.details.operation, EngineOperation)
            and call.dependency == DEAD_LETTERS
            and operation.was_defeated
        }
        return [letter for letter in self.recording.dead_letters if id(letter) not in lost]
