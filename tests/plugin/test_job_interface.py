"""Interception and the sweep work on a job that is not a pipeline."""

import ast
from pathlib import Path

import pytest

import pytest_npipeline
from pytest_npipeline import InjectedCrash
from pytest_npipeline._interception.dependencies import Dependency
from pytest_npipeline._interception.injection import Injector
from pytest_npipeline._interception.patches import intercepting
from pytest_npipeline._interception.watcher import Callers, CallWatcher
from pytest_npipeline._support.awaiting import finish_now
from pytest_npipeline._sweep.job import JobOutcome, JobRun, Problem, Recovery, SweptJob
from pytest_npipeline._sweep.planning import Choice, Planner
from pytest_npipeline._sweep.sweep import Sweep, Verdict
from pytest_npipeline._virtual_time.clocks import RunClock
from pytest_npipeline._virtual_time.driving import Ending

NAMES_THAT_ARE_NOT_ABOUT_PIPELINES = {
    *("ConfigurationError", "NPipelineError", "UnknownNodeError"),
    *("NO_ITEM", "is_transient", "require_count", "require_instance", "to_seconds"),
}


class Gateway:
    def __init__(self):
        self.charged = []

    def charge(self, order):
        self.charged.append(order)


class Billing(SweptJob):
    def __init__(self):
        self.gateway = Gateway()
        super().__init__([Dependency.of(self.gateway, "gateway", None, (), (), None, None)])

    def new_outcome(self, faults, baseline):
        return JobOutcome(faults, baseline)

    def planner(self, baseline, choice, number):
        return Planner(baseline.first, choice, number)

    async def run(self, outcome, recovery):
        injector = Injector(() if outcome.runs else outcome.faults or (), 0, RunClock())
        watcher, error = CallWatcher(injector, self.dependencies, Callers("billing")), None
        try:
            with intercepting(watcher), watcher.active():
                for order in (1, 2):
                    self.gateway.charge(order)
        except (ConnectionError, InjectedCrash) as raised:
            error = raised
        return JobRun(
            injector=injector,
            all_calls=watcher.calls,
            ending=Ending(),
            error=error,
            leaked_tasks=[],
            dependency_names=["gateway"],
            seed=0,
        )


def test_a_function_is_swept_with_no_pipeline_around_it():
    def judge(faults):
        job = Billing()
        outcome = finish_now(job.run_trial(faults, Recovery(rerun=True), baseline))
        is_right = job.gateway.charged == [1, 2]
        return Verdict(outcome, [] if is_right else [Problem("rerun", 0, "Charged twice.")], None)

    baseline = finish_now(Billing().run_once())
    sweep = Sweep([Billing().planner(baseline, Choice(crashes=True), None)], judge, 0)
    sweep.try_sample(None)

    [finding] = sweep.report().findings
    assert finding.node_id == "billing"
    assert finding.summary == (
        "gateway.charge failed after an earlier gateway.charge had succeeded, the run failed, "
        "and the job was run again"
    )
    assert [row.action for row in finding.steps] == [
        *("gateway.charge(1)", "gateway.charge(2)"),
        *("-- rerun --", "gateway.charge(1)", "gateway.charge(2)"),
    ]


@pytest.mark.parametrize("folder", ["_interception", "_sweep"])
def test_it_imports_nothing_about_pipelines_from_the_engine(folder):
    """import-linter cannot check this, because the engine exports all its names from one module."""
    imported = {
        name.name
        for path in (Path(pytest_npipeline.__file__).parent / folder).glob("*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.ImportFrom) and node.module in ("npipeline", "npipeline.extend")
        for name in node.names
    }
    assert imported
    assert imported <= NAMES_THAT_ARE_NOT_ABOUT_PIPELINES
