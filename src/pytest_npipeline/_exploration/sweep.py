"""Tries every single fault in turn, and groups what goes wrong by its cause."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from npipeline import ConfigurationError
from pytest_npipeline._error_making import ErrorLike
from pytest_npipeline._errors import ExplorationError, PipelineHangError
from pytest_npipeline._exploration.oracle import Oracle, Symptom
from pytest_npipeline._exploration.progress import progress
from pytest_npipeline._exploration.report import ExplorationReport, Finding
from pytest_npipeline._exploration.targets import Target, targets_of
from pytest_npipeline._exploration.trial import Trial
from pytest_npipeline._faults import Fault
from pytest_npipeline._mocks import WRAPPER_IDS
from pytest_npipeline._rendering import brief_error
from pytest_npipeline._result import PipelineTestResult
from pytest_npipeline._run import FinishedRun
from pytest_npipeline._time.loop import NOTHING_CAN_WAKE_IT

__tracebackhide__ = True


def sweep(
    trial: Trial,
    errors: Iterable[ErrorLike] | None,
    nodes: Iterable[str] | None,
    sample: int | None,
    check: Callable[[PipelineTestResult], object] | None,
    normalize: Callable[[Any], Any] | None,
) -> ExplorationReport:
    if sample is not None and (type(sample) is not int or sample < 1):
        raise ConfigurationError(
            f"sample must be a whole number from 1, or None for all, not {sample!r}."
        )
    oracle = Oracle(trial, check, normalize)
    targets = targets_of(oracle.baseline, errors, nodes)
    plans = [
        (target, list(_faults(target, target.sampled_items(sample, trial.seed))))
        for target in targets
    ]
    state = _Sweep(trial, oracle, made_up_errors=errors is None)
    done, exhaustive = 0, sample is None or all(target.item_count <= sample for target in targets)
    with progress(sum(len(faults) for _, faults in plans)) as show:
        for target, faults in plans:
            for fault in faults:
                show(done := done + 1, target.node.id)
                if not state.try_fault(target, fault):
                    exhaustive = False
                    break
    return state.report(exhaustive, [target.node.id for target in targets if not target.item_count])


def _faults(target: Target, items: list[int]) -> Iterator[Fault]:
    """The faults that fire once."""
    node = target.node
    for error in target.errors:
        for item in items:
            yield Fault(node.id, error, item=item, must_fire=False)
            yield Fault(node.id, error, item=item, phase="after", must_fire=False)
        if node.has_lifecycle:
            yield Fault(node.id, error, phase="open", must_fire=False)
            yield Fault(node.id, error, phase="close", must_fire=False)


class _Sweep:
    def __init__(self, trial: Trial, oracle: Oracle, *, made_up_errors: bool) -> None:
        self._trial = trial
        self._oracle = oracle
        self._made_up_errors = made_up_errors
        self._findings: dict[tuple[frozenset[str], str, Hashable], Finding] = {}
        ids = [node.id for node in oracle.baseline.graph.walk() if node.id not in WRAPPER_IDS]
        self._survival: dict[str, Fault | bool] = dict.fromkeys(ids, False)

    def try_fault(self, target: Target, fault: Fault) -> bool:
        """False after a stall, since each further one at this node would cost as much real time."""
        run = self._run(fault)
        [armed] = run.recording.injector.armed
        # Only faults on items count: no policy can skip or dead-letter an opening or a closing.
        on_item = fault.phase in ("before", "after")
        counts = armed.fired and on_item and fault.error and target.should_survive(fault.error)
        if counts and not isinstance(self._survival[fault.node_id], Fault):
            self._survival[fault.node_id] = run.error is None or fault
        # If the item got no second attempt, a fault on every attempt is the run just made.
        if fault.phase == "before" and armed.eligible > 1 and not _stalled(run):
            run = self._run(replace(fault, times=None))
        return not _stalled(run)

    def report(self, exhaustive: bool, unreached: list[str]) -> ExplorationReport:
        findings = self._findings.items()
        return ExplorationReport(
            runs=self._trial.runs,
            exhaustive=exhaustive,
            findings=[finding for (causes, _, _), finding in findings if not causes],
            unprotected=[
                node_id for node_id, outcome in self._survival.items() if isinstance(outcome, Fault)
            ],
            unreached=unreached,
            _consequences=[
                (causes, finding)
                for (causes, kind, cause), finding in findings
                if causes and (frozenset(), kind, cause) not in self._findings
            ],
            _survival=self._survival,
        )

    def _run(self, fault: Fault) -> FinishedRun:
        run = self._trial.run(fault)
        self._refuse_if_policy_choked(run, fault)
        causes: frozenset[str] = frozenset()
        for symptom in self._oracle.symptoms(run, fault):
            self._note(symptom, causes - {symptom.kind}, fault)
            causes |= {symptom.kind}
        if leak := self._oracle.leak(run, fault):
            self._note(leak, frozenset(), fault)
        return run

    def _note(self, symptom: Symptom, causes: frozenset[str], fault: Fault) -> None:
        key = (causes, symptom.kind, symptom.cause)
        finding = Finding(
            symptom.kind, symptom.node_id, (replace(fault, must_fire=True),), symptom.message
        )
        if known := self._findings.get(key):
            finding = replace(min(known, finding, key=_size), runs=known.runs + 1)
        self._findings[key] = finding

    def _refuse_if_policy_choked(self, run: FinishedRun, fault: Fault) -> None:
        cause = run.error and run.error.__cause__
        if not self._made_up_errors or cause is None:
            return
        if any(
            frame.f_code.co_name == "decide" for frame, _ in traceback.walk_tb(cause.__traceback__)
        ):
            raise ExplorationError(
                f"A policy raised {brief_error(cause)} on the error of "
                f"{fault!r}, which the harness made "
                "up. If it needs real attributes, pass errors=[lambda: "
                "TheError(...)]; otherwise mend the policy."
            ) from cause


def _size(finding: Finding) -> tuple[bool, bool, int]:
    [fault] = finding.faults
    return fault.times is None, fault.phase != "before", fault.item or 0


def _stalled(run: FinishedRun) -> bool:
    return isinstance(run.error, PipelineHangError) and NOTHING_CAN_WAKE_IT not in str(run.error)
