"""Makes a pipeline a job that a sweep can run, rerun and replay."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import Any

from npipeline import Checkpoint, CircuitOpenError, DeadLetter, ReplayRefusedError
from npipeline.extend import NodeKind, NodeSpec, NodeWatcher, Provenance, hookimpl
from npipeline.extend.checkpoints import MemoryStore
from pytest_npipeline._faults import Fault
from pytest_npipeline._harness.outcome import PipelineOutcome, PipelineRun, dead_letter_contents
from pytest_npipeline._harness.result import PipelineTestResult
from pytest_npipeline._harness.run import run, run_async
from pytest_npipeline._harness.setup import WRAPPER_ID, ReplayRequest, Setup
from pytest_npipeline._harness.sweeping.planning import PipelinePlanner
from pytest_npipeline._interception.patches import is_transient
from pytest_npipeline._support.comparing import Bag
from pytest_npipeline._sweep.fake_state import DataSnapshot, is_plain_container, members_of
from pytest_npipeline._sweep.job import Recovery, SweptJob
from pytest_npipeline._sweep.planning import Choice
from pytest_npipeline._sweep.trial import JobStart

__tracebackhide__ = True


class _StartingData(NodeWatcher):
    """An engine plugin that saves the data which a rerun, as a new process, would make anew.

    That is the plain context items, and the rows that a source takes from a parameter. The rest of
    the parameters stand for the outside world.
    """

    def __init__(self, setup: Setup) -> None:
        parameters = list(setup.parameters.values())
        self._in_parameters: dict[int, object] = {}
        waiting = list(parameters)
        while waiting:
            if id(value := waiting.pop()) not in self._in_parameters:
                self._in_parameters[id(value)] = value
                waiting += members_of(value) if is_plain_container(value) else ()
        self._outside = [*setup.references, *parameters]
        self._items, self._rows = DataSnapshot(self._outside), DataSnapshot(setup.references)
        self._items.add(list(setup.items.values()))

    @hookimpl
    def npipeline_watch_node(self, node: NodeSpec) -> NodeWatcher | None:
        return self if node.kind is NodeKind.SOURCE and self._in_parameters else None

    def emitted(self, item: Any, provenance: Provenance | None) -> None:
        if id(item) in self._in_parameters:
            self._rows.add(item, with_objects=True)
            return
        # The item may be a page of rows, or a shallow copy of one.
        for member in members_of(item):
            if id(member) in self._in_parameters and all(
                member is not each for each in self._outside
            ):
                self._rows.add(member, with_objects=True)

    def restore(self) -> None:
        self._items.restore()
        self._rows.restore()


class PipelineJob(SweptJob[PipelineOutcome]):
    """A harness's pipeline as a job. After the reruns, it replays the dead letters."""

    def __init__(self, setup: Setup, stall_timeout: float, *, is_async: bool = False) -> None:
        super().__init__(setup.dependencies, setup.invariants, is_async=is_async)
        self._setup = setup
        self._stall_timeout = stall_timeout
        self._starting_data: _StartingData | None = None

    def new_outcome(
        self, faults: tuple[Fault, ...] | None, baseline: PipelineOutcome | None
    ) -> PipelineOutcome:
        return PipelineOutcome(faults, baseline)

    def planner(
        self, baseline: PipelineOutcome, choice: Choice, number: int | None
    ) -> PipelinePlanner:
        return PipelinePlanner(baseline.first, choice, number)

    def describe(self, outcome: PipelineOutcome) -> str:
        return PipelineTestResult(outcome).describe()

    async def run(self, outcome: PipelineOutcome, recovery: Recovery) -> PipelineRun:
        if not outcome.runs:  # The reruns and the replay share these results with the first run.
            self._setup = replace(self._setup, results_in=Checkpoint(MemoryStore()))
        setup = self._setup
        if outcome.runs:
            setup = _later(setup, outcome)
        elif outcome.faults is not None:
            faults = (*outcome.faults, *setup.faults)
            setup = replace(setup, faults=faults, is_in_trial=True, may_be_replayed=recovery.replay)
            if recovery.rerun and (setup.parameters or setup.items):
                self._starting_data = _StartingData(setup)
        if self._starting_data is not None:
            self._starting_data.restore()
            setup = replace(setup, plugins=(*setup.plugins, self._starting_data))
        return await self._run(setup)

    async def recover(self, outcome: PipelineOutcome, recovery: Recovery) -> None:
        if not recovery.replay:
            return
        setup = self._setup
        dead_letters, first = _dead_letters_caused(outcome), outcome.first
        nodes = first.recording.nodes
        if not dead_letters:
            return
        if WRAPPER_ID in nodes:
            outcome.refusal = "a sub-pipeline that runs alone cannot be replayed into"
            return
        if any(nodes[each.decision_node_id].spec.kind is NodeKind.SOURCE for each in dead_letters):
            outcome.refusal = "a source's dead letters hold no items, so they cannot be replayed"
            return
        # A mocked sink is always allowed, because it has no earlier output that a replay could replace.
        mocked_sinks = [
            id_ for id_ in sorted(first.mocked) if nodes[id_].spec.kind is NodeKind.SINK
        ]
        copies = [
            replace(each, item=first.recording.context.copy(each.item)) for each in dead_letters
        ]
        replaying = replace(
            _later(setup, outcome),
            replay=ReplayRequest(copies, (*recovery.allow, *mocked_sinks)),
            faults=(),
            checkpointing=None,
            results_in=first.recording.context.checkpoint or setup.results_in,
            context_options={**setup.context_options, "checkpoint": None},
        )
        try:
            await self.add_run(outcome, await self._run(replaying))
        except ReplayRefusedError as refusal:
            problem = str(refusal).partition("\n  - ")[2].partition("\n")[0] or str(refusal)
            outcome.refusal = problem.partition(" If that does no harm")[0]
        else:
            outcome.replayed = dead_letters

    async def _run(self, setup: Setup) -> PipelineRun:
        if self.is_async:
            return await run_async(setup, self._stall_timeout)
        return run(setup, self._stall_timeout)


async def run_for_test(
    setup: Setup, stall_timeout: float | None, *, is_async: bool
) -> PipelineOutcome:
    """Make the run that a test asked for, with its markers' faults, or as a part of its trial."""
    start = JobStart(uses_markers=setup.uses_markers)
    setup = replace(setup, faults=start.faults_with(setup.faults))
    # Each plan that Hypothesis draws starts with an empty checkpoint store.
    if setup.checkpointing is not None and not all(fault.must_fire for fault in setup.faults):
        setup = replace(setup, checkpointing=setup.checkpointing.anew())
    seconds = start.stall_timeout if stall_timeout is None else stall_timeout
    outcome: PipelineOutcome = await start.run(PipelineJob(setup, seconds, is_async=is_async))
    return outcome


def _later(setup: Setup, outcome: PipelineOutcome) -> Setup:
    """Return the setup of a trial's next run. Frozen time goes on from where the last run left it."""
    frozen_at = None if setup.frozen_at is None else outcome.last.recording.clock.now()
    return replace(setup, frozen_at=frozen_at, is_in_trial=True)


def _dead_letters_caused(outcome: PipelineOutcome) -> list[DeadLetter]:
    """Return the dead letters of the faulted run that would not exist without the fault."""
    first: PipelineRun = outcome.first
    if outcome.baseline is not None:
        baseline = Bag(map(dead_letter_contents, outcome.baseline.dead_letters()))
        stored = first.stored_dead_letters()
        new = [each for each in stored if not baseline.take(dead_letter_contents(each))]
        # A bad item may hold an id that is new in each execution, such as its broker's.
        unmatched = Counter(contents[:2] for contents in baseline.rest())
        caused = []
        for each in new:
            failure = dead_letter_contents(each)[:2]
            if unmatched[failure] and not first.is_caused_by(each.error, outcome.faults or ()):
                unmatched[failure] -= 1
            else:
                caused.append(each)
        return caused
    # A pasted trial has no baseline to compare with, so each dead letter's error decides.
    return [
        dead_letter
        for dead_letter in first.stored_dead_letters()
        if first.is_caused_by(dead_letter.error, outcome.faults or ())
        or isinstance(dead_letter.error, CircuitOpenError)
        or is_transient(dead_letter.error)
    ]
