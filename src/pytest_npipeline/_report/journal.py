"""What one test's runs leave behind. It rides on the test's reports, and so survives xdist."""

from __future__ import annotations

import json
from collections import deque
from typing import TYPE_CHECKING, Any

from pytest_npipeline._coverage.model import Coverage
from pytest_npipeline._coverage.observing import observe
from pytest_npipeline._report.session import ATTRIBUTE
from pytest_npipeline._report.timelines import timeline_of

if TYPE_CHECKING:
    import pytest

    from pytest_npipeline._report.options import Options
    from pytest_npipeline._run import FinishedRun
    from pytest_npipeline._setup import Setup

# The last ones, since Hypothesis ends on its smallest failing example.
_MOST_TIMELINES = 3
_MOST_MESSAGE = 4000


class Journal:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._runs = self._faults = 0
        self._skipped = 0.0
        self._coverage = Coverage()
        self._own_runs = 0
        self._last_runs: deque[tuple[int, FinishedRun]] = deque(maxlen=_MOST_TIMELINES)
        self._last_seed = options.seed

    def add(self, setup: Setup, run: FinishedRun, skipped: float) -> None:
        self._runs += 1
        self._faults += sum(armed.fired for armed in run.recording.injector.armed)
        self._skipped += skipped
        self._last_seed = run.seed
        if self._options.measures_coverage:
            observe(run, self._coverage)
        if self._options.page is not None and not setup.generated:
            self._own_runs += 1
            self._last_runs.append((self._own_runs, run))

    def attach(self, report: pytest.TestReport) -> None:
        """Hand over what has happened since the last report."""
        if report.failed:
            self._print_seed(report)
        elif not self._runs:
            return
        entry: dict[str, Any] = {
            "runs": self._runs,
            "faults": self._faults,
            "skipped": self._skipped,
            "coverage": self._coverage.to_json(),
        }
        if report.failed and self._options.page is not None:
            crash = getattr(report.longrepr, "reprcrash", None)
            message = report.longreprtext if crash is None else crash.message
            entry["failure"] = {
                "test": report.nodeid,
                "when": report.when,
                "message": message[:_MOST_MESSAGE] + "..." * (len(message) > _MOST_MESSAGE),
                "runs": self._own_runs,
                "timelines": [timeline_of(run, number) for number, run in self._last_runs],
            }
        # As text, since xdist cannot send every Python string, nor an enum.
        setattr(report, ATTRIBUTE, json.dumps(entry))
        self._runs, self._faults, self._skipped, self._coverage = 0, 0, 0.0, Coverage()

    def _print_seed(self, report: pytest.TestReport) -> None:
        text = f"Repeat with --npipeline-seed={self._options.seed}"
        if self._last_seed != self._options.seed:
            text += f" (the last run had its own seed: with_seed({self._last_seed}))"
        # A section of the traceback, where there is one, shows even under --show-capture=no.
        if add_section := getattr(report.longrepr, "addsection", None):
            add_section("npipeline", text)
        else:
            report.sections.append(("npipeline", text))
