"""Collects what one test's runs report. The data travels on the test's reports, so xdist passes it on."""

from __future__ import annotations

import json
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

from pytest_npipeline._current import CurrentTest, SessionOptions, session_options
from pytest_npipeline._reporting.coverage import Coverage
from pytest_npipeline._reporting.session import ATTRIBUTE

if TYPE_CHECKING:
    import pytest

# The last timelines are kept, because Hypothesis ends on its smallest failing example.
_MOST_TIMELINES = 3
_MOST_MESSAGE = 4000
_MOST_FINDINGS = 20

_MakeTimeline: TypeAlias = Callable[[int], dict[str, Any]]


class ReportJournal:
    """Collects data over all the executions of a test. Runs in a sweep do not keep their timelines."""

    def __init__(self, test: CurrentTest, options: SessionOptions) -> None:
        self._test = test
        self._sweep: list[str] = []
        self._findings: list[dict[str, Any]] = []
        self._options = options
        self._runs = self._faults = 0
        self._skipped = 0.0
        self.coverage = Coverage()
        self._own_runs = 0
        self._last_runs: deque[tuple[int, _MakeTimeline]] = deque(maxlen=_MOST_TIMELINES)
        self._last_seed = options.seed

    def add_run(self, faults: int, skipped: float, seed: int) -> None:
        """Count a run, the faults that fired in it, and the seconds of virtual time that it skipped."""
        self._runs += 1
        self._faults += faults
        self._skipped += skipped
        self._last_seed = seed

    def add_timeline(self, make: _MakeTimeline) -> None:
        """Keep a run for the report page. `make(number)` is called only if the test fails."""
        if self._options.page is not None and not self._test.is_being_swept:
            self._own_runs += 1
            self._last_runs.append((self._own_runs, make))

    def add_sweep(self, summary: list[str]) -> None:
        self._sweep = summary
        # The run as written passed, so its timeline says nothing about a finding.
        self._own_runs = 0
        self._last_runs.clear()

    def add_findings(self, findings: list[dict[str, Any]]) -> None:
        self._findings += findings

    def attach(self, report: pytest.TestReport) -> None:
        """Attach to a report all that has happened since the last report."""
        if report.failed:
            self._print_seed(report)
        elif not self._runs:
            return
        entry: dict[str, Any] = {
            "runs": self._runs,
            "faults": self._faults,
            "skipped": self._skipped,
            "sweep": self._sweep,
            "coverage": self.coverage.to_json(),
        }
        if report.failed and self._options.page is not None:
            crash = getattr(report.longrepr, "reprcrash", None)
            message = report.longreprtext if crash is None else crash.message
            entry["failure"] = {
                "test": report.nodeid,
                "when": report.when,
                "message": message[:_MOST_MESSAGE] + "..." * (len(message) > _MOST_MESSAGE),
                "findings": self._findings[:_MOST_FINDINGS],
                "runs": self._own_runs,
                "timelines": [make(number) for number, make in self._last_runs],
            }
        # It is sent as JSON, because xdist cannot send an enum, or every Python string.
        setattr(report, ATTRIBUTE, json.dumps(entry))
        self._runs, self._faults, self._skipped, self.coverage = 0, 0, 0.0, Coverage()
        self._sweep, self._findings = [], []

    def _print_seed(self, report: pytest.TestReport) -> None:
        text = f"Repeat with --npipeline-seed={self._options.seed}"
        if self._last_seed != self._options.seed:
            text += f" (the last run had its own seed: with_seed({self._last_seed}))"
        # A section of the traceback is shown even under --show-capture=no, so we prefer that.
        if add_section := getattr(report.longrepr, "addsection", None):
            add_section("npipeline", text)
        else:
            report.sections.append(("npipeline", text))


def journal_of(test: CurrentTest) -> ReportJournal:
    return test.lasting.get(ReportJournal, lambda: ReportJournal(test, session_options()))
