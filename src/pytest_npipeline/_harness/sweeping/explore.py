"""`harness.explore()`: a sweep that is judged by comparison, and needs no test around it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from npipeline import ConfigurationError
from pytest_npipeline._current import current_test
from pytest_npipeline._harness.result import PipelineTestResult
from pytest_npipeline._harness.sweeping.job import Remedies
from pytest_npipeline._harness.sweeping.judge import Oracle
from pytest_npipeline._harness.sweeping.runner import Rig
from pytest_npipeline._reporting.journal import journal_of
from pytest_npipeline._sweep.findings import ExplorationReport
from pytest_npipeline._sweep.planning import Choice, Planner
from pytest_npipeline._sweep.sweep import Sweep

__tracebackhide__ = True


def explore(
    rig: Rig,
    choice: Choice,
    remedies: Remedies,
    sample: int | None,
    check: Callable[[PipelineTestResult], object] | None,
    normalize: Callable[[Any], Any] | None,
) -> ExplorationReport:
    """Leaves the named fakes as it found them."""
    if sample is not None and (type(sample) is not int or sample < 1):
        raise ConfigurationError(
            f"sample must be a whole number from 1, or None for all, not {sample!r}."
        )
    try:
        oracle = Oracle(rig, remedies, check, normalize, made_up_errors=choice.errors is None)
        sweep = Sweep([Planner(oracle.baseline, choice)], oracle.judge, rig.seed)
        sweep.try_sample(sample)
        if check is not None:
            sweep.check_for_blindness(oracle.notices, "check")
        report = sweep.report(rig.runs_without_faults)
    finally:
        rig.fakes.restore()
    if (test := current_test()) is not None:
        journal_of(test).add_findings([finding.to_json() for finding in report.findings])
    return report
