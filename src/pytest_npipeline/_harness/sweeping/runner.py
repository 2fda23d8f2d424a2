"""Makes the runs of `explore()` and of the properties, each from the same starting point."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Callable
from dataclasses import replace

from pytest_npipeline._errors import ExplorationError
from pytest_npipeline._faults import Fault
from pytest_npipeline._harness.outcome import Job
from pytest_npipeline._harness.result import PipelineTestResult
from pytest_npipeline._harness.run import seed_of
from pytest_npipeline._harness.setup import Setup
from pytest_npipeline._harness.sweeping.comparison import sinks_of
from pytest_npipeline._harness.sweeping.job import Operator, Remedies
from pytest_npipeline._support.awaiting import finish_now
from pytest_npipeline._support.text import redact
from pytest_npipeline._sweep.fake_state import Snapshot

__tracebackhide__ = True

# Thousands of intended failures would bury a test's own log.
_SILENT = logging.Logger("npipeline.generated", logging.CRITICAL + 1)


class Rig:
    """Runs a harness's pipeline without the harness's own faults."""

    def __init__(
        self,
        setup: Setup,
        before_each: Callable[[], object] | None = None,
        stall_timeout: float = 30,
    ) -> None:
        options = {"logger": _SILENT, **setup.context_options}
        self.setup = replace(
            setup, faults=(), uses_markers=False, generated=True, context_options=options
        )
        self.seed = seed_of(setup)
        self.runs_without_faults = 0
        self.fakes = Snapshot(setup.dependencies)
        self._before_each = before_each
        self._operator = Operator(stall_timeout)

    def reset(self) -> None:
        """Put the named fakes back as they were, and call `before_each`."""
        self.fakes.restore()
        if self._before_each is not None and inspect.iscoroutine(pending := self._before_each()):
            pending.close()
            raise ExplorationError(
                "before_each= is async, so it would never run. Make it a sync function."
            )

    def run(self, setup: Setup) -> Job:
        """Unlike the other runs, this one does not reset anything first."""
        self.runs_without_faults += 1
        return finish_now(self._operator.run_once(_with_new_store(setup)))

    def run_with_plugin(self, plugin: object) -> Job:
        self.reset()
        return self.run(replace(self.setup, plugins=(*self.setup.plugins, plugin)))

    def run_trial(self, faults: tuple[Fault, ...], remedies: Remedies, usual: Job) -> Job:
        self.reset()
        setup = _with_new_store(self.setup)
        return finish_now(self._operator.run_trial(setup, faults, remedies, usual))

    def run_without_faults(self) -> Job:
        """Raises `ExplorationError` if the run gives nothing to compare others with."""
        self.reset()
        job = self.run(self.setup)
        if job.broken_invariant is not None:
            raise job.broken_invariant
        if job.last.error is not None:
            raise ExplorationError(
                "The pipeline fails with no fault injected, so there is nothing to compare with. "
                f"{redact(str(job.last.error))}\n\n{PipelineTestResult(job).describe()}"
            )
        if not any(record.outputs for record in sinks_of(job.last)):
            raise ExplorationError(
                "With no fault injected, no item reaches a sink, so a sweep would show nothing. Give "
                "the pipeline input that gets through, and reset fakes with before_each=."
            )
        return job


def _with_new_store(setup: Setup) -> Setup:
    if setup.checkpointing is None:
        return setup
    return replace(setup, checkpointing=setup.checkpointing.anew())
