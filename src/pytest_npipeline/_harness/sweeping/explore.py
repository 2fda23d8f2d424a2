"""Implements `harness.explore()`, a sweep that compares each trial with a baseline run."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from npipeline import ConfigurationError
from pytest_npipeline._current import current_test
from pytest_npipeline._harness.result import PipelineTestResult
from pytest_npipeline._harness.sweeping.judge import BaselineJudge
from pytest_npipeline._harness.sweeping.planning import PipelinePlanner
from pytest_npipeline._harness.sweeping.runner import RepeatableRunner
from pytest_npipeline._reporting.journal import journal_of
from pytest_npipeline._sweep.findings import ExplorationReport
from pytest_npipeline._sweep.job import Recovery
from pytest_npipeline._sweep.planning import Choice
from pytest_npipeline._sweep.sweep import Sweep

__tracebackhide__ = True


def explore(
    runner: RepeatableRunner,
    choice: Choice,
    recovery: Recovery,
    sample: int | None,
    check: Callable[[PipelineTestResult], object] | None,
    normalize: Callable[[Any], Any] | None,
) -> ExplorationReport:
    """Sweep the pipeline and return the report. The named fakes are restored afterwards."""
    if sample is not None and (type(sample) is not int or sample < 1):
        raise ConfigurationError(
            f"sample must be a whole number from 1, or None for all, not {sample!r}."
        )
    try:
        judge = BaselineJudge(
            runner, recovery, check, normalize, made_up_errors=choice.errors is None
        )
        sweep = Sweep([PipelinePlanner(judge.baseline, choice)], judge.judge, runner.seed)
        sweep.try_sample(sample)
        if check is not None:
            sweep.check_for_blindness(judge.notices, "check")
        report = sweep.report(runner.runs_without_faults)
    finally:
        runner.fakes.restore()
    if (test := current_test()) is not None:
        journal_of(test).add_findings([finding.to_json() for finding in report.findings])
    return report
