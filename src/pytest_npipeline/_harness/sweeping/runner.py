"""Makes the runs of `explore()`, `fault_plans()` and `check_isolation()` from one starting state."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Callable
from dataclasses import replace

from npipeline._text import without_secrets
from pytest_npipeline._errors import ExplorationError
from pytest_npipeline._faults import Fault
from pytest_npipeline._harness.outcome import PipelineOutcome
from pytest_npipeline._harness.result import PipelineTestResult
from pytest_npipeline._harness.run import seed_of
from pytest_npipeline._harness.setup import Setup
from pytest_npipeline._harness.sweeping.comparison import sinks_of
from pytest_npipeline._harness.sweeping.job import PipelineJob
from pytest_npipeline._support.awaiting import finish_now
from pytest_npipeline._sweep.fake_state import FakeSnapshot
from pytest_npipeline._sweep.job import Recovery

__tracebackhide__ = True

# Thousands of intended failures would bury a test's own log.
_SILENT = logging.Logger("npipeline.generated", logging.CRITICAL + 1)


class RepeatableRunner:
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
        self.fakes = FakeSnapshot(setup.dependencies)
        self._before_each = before_each
        self._stall_timeout = stall_timeout

    def reset(self) -> None:
        """Put the named fakes back as they were, and call `before_each`."""
        self.fakes.restore()
        if self._before_each is not None and inspect.iscoroutine(pending := self._before_each()):
            pending.close()
            raise ExplorationError(
                "before_each= is async, so it would never run. Make it a sync function."
            )

    def run(self, setup: Setup) -> PipelineOutcome:
        """Make one run. Unlike the other methods, this does not reset anything first."""
        self.runs_without_faults += 1
        return finish_now(self._job(setup).run_once())

    def run_with_plugin(self, plugin: object) -> PipelineOutcome:
        self.reset()
        return self.run(replace(self.setup, plugins=(*self.setup.plugins, plugin)))

    def run_trial(
        self, faults: tuple[Fault, ...], recovery: Recovery, baseline: PipelineOutcome
    ) -> PipelineOutcome:
        self.reset()
        return finish_now(self._job(self.setup).run_trial(faults, recovery, baseline))

    def run_without_faults(self) -> PipelineOutcome:
        """Make a baseline run.

        Raise `ExplorationError` if it gives nothing to compare other runs with.
        """
        self.reset()
        outcome = self.run(self.setup)
        if outcome.broken_invariant is not None:
            raise outcome.broken_invariant
        if outcome.last.error is not None:
            raise ExplorationError(
                "The pipeline fails with no fault injected, so there is nothing to compare with. "
                f"{without_secrets(str(outcome.last.error))}\n\n{PipelineTestResult(outcome).describe()}"
            )
        if not any(record.outputs for record in sinks_of(outcome.last)):
            raise ExplorationError(
                "With no fault injected, no item reaches a sink, so a sweep would show nothing. Give "
                "the pipeline input that gets through, and reset fakes with before_each=."
            )
        return outcome

    def _job(self, setup: Setup) -> PipelineJob:
        if setup.checkpointing is not None:
            setup = replace(setup, checkpointing=setup.checkpointing.anew())
        return PipelineJob(setup, self._stall_timeout)
