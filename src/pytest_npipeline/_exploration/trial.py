"""The runs that a sweep or a property makes."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Callable
from dataclasses import replace

from pytest_npipeline._errors import ExplorationError
from pytest_npipeline._exploration.outputs import sinks_of
from pytest_npipeline._faults import Fault
from pytest_npipeline._result import PipelineTestResult
from pytest_npipeline._run import FinishedRun, run, seed_of
from pytest_npipeline._setup import Setup

__tracebackhide__ = True

# Thousands of intended failures would bury a test's own log.
_SILENT = logging.Logger("npipeline.generated", logging.CRITICAL + 1)


def reset_fakes(before_each: Callable[[], object] | None) -> None:
    if before_each is not None and inspect.iscoroutine(pending := before_each()):
        pending.close()
        raise ExplorationError(
            "before_each= is async, so it would never run. Make it a sync function."
        )


class Trial:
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
        self.runs = 0
        self._before_each = before_each
        self._stall_timeout = stall_timeout

    def run(self, *faults: Fault, plugin: object = None) -> FinishedRun:
        setup = replace(self.setup, faults=faults)
        return self.run_as(
            setup if plugin is None else replace(setup, plugins=(*setup.plugins, plugin))
        )

    def run_as(self, setup: Setup) -> FinishedRun:
        reset_fakes(self._before_each)
        self.runs += 1
        return run(setup, self._stall_timeout)

    def run_without_faults(self) -> FinishedRun:
        finished = self.run()
        if finished.error is not None:
            raise ExplorationError(
                "The pipeline fails with no fault injected, so there is nothing to compare with. "
                f"{finished.error}\n\n{PipelineTestResult(finished).describe()}"
            )
        if not any(record.outputs for record in sinks_of(finished)):
            raise ExplorationError(
                "With no fault injected, no item reaches a sink, so a sweep would show nothing. Give "
                "the pipeline input that gets through, and reset fakes with before_each=."
            )
        return finished
