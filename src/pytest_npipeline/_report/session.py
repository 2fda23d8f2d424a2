"""Adds up the tests' journals, in the process that owns the terminal. The idle plugin imports this."""

from __future__ import annotations

import json
from collections.abc import Generator
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pytest

from pytest_npipeline._current import Options
from pytest_npipeline._report.options import WORKER_SEED
from pytest_npipeline._support.counting import counted

if TYPE_CHECKING:
    from pathlib import Path

    from _pytest.terminal import TerminalReporter

    from pytest_npipeline._coverage.model import Coverage

ATTRIBUTE = "npipeline_journal"
_MOST_FAILURES = 100
_UNITS = ((86_400, "days"), (3600, "h"), (60, "min"))


class SessionReport:
    def __init__(self, config: pytest.Config, options: Options) -> None:
        self._options = options
        self._folder = str(config.invocation_params.dir)
        self._runs = self._faults = self._failed = 0
        self._skipped = 0.0
        self._failures: list[dict[str, Any]] = []
        self._sweeps: dict[str, list[str]] = {}
        self._runs_tests = False
        self._table: list[str] = []
        self._notes: list[str] = []
        self._problems: list[str] = []

    @cached_property
    def _coverage(self) -> Coverage:
        from pytest_npipeline._coverage.model import Coverage

        return Coverage()

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput[WORKER_SEED] = str(self._options.seed)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        # Listing tests or fixtures neither fails the gate nor replaces the page.
        self._runs_tests = not any(
            session.config.getoption(name, False) for name in ("collectonly", "setuponly")
        )
        return (yield)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        # Taken off, since pytest keeps every report to the end.
        text = vars(report).pop(ATTRIBUTE, None)
        if text is None:
            return
        entry = json.loads(text)
        self._runs += entry["runs"]
        self._faults += entry["faults"]
        self._skipped += entry["skipped"]
        self._coverage.merge_json(entry["coverage"])
        if entry["sweep"]:
            self._sweeps[report.nodeid] = entry["sweep"]
        if "failure" in entry:
            self._failed += 1
            if len(self._failures) < _MOST_FAILURES:
                self._failures.append(entry["failure"])

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if not self._runs_tests:
            return
        if self._options.shows_coverage:
            self._judge_coverage()
        if self._options.page is not None:
            self._write_page(self._options.page)
        if self._problems and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: TerminalReporter) -> None:
        if self._table:
            terminalreporter.section("recovery coverage")
            terminalreporter.line("\n".join([*self._table, ""]))
        if self._sweeps:
            terminalreporter.section("sweeps")
            for test, (counts, *details) in sorted(self._sweeps.items()):
                terminalreporter.line("\n    ".join([f"{test}: {counts}", *details]))
        if self._runs:
            terminalreporter.line(f"npipeline: {self._summary()}")
        for note in self._notes:
            terminalreporter.line(f"npipeline: {note}")
        for problem in self._problems:
            terminalreporter.line(f"npipeline: FAILED. {problem}", red=True, bold=True)

    def _judge_coverage(self) -> None:
        from pytest_npipeline._coverage.table import shortfall, table

        pipelines, least = self._coverage.pipelines(), self._options.fail_under
        self._table = list(table(pipelines, self._folder))
        if least is not None and (problem := shortfall(pipelines, least)):
            self._problems.append(problem)

    def _write_page(self, path: Path) -> None:
        from pytest_npipeline._report.page import page

        html = page(
            self._summary(),
            self._coverage.pipelines(),
            self._sweeps,
            self._failures,
            self._failed,
            self._folder,
        )
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(html, encoding="utf-8", errors="backslashreplace")
        except OSError as error:
            self._problems.append(
                f"The report was not written: {error}. Give --npipeline-report another file."
            )
        else:
            self._notes.append(f"report written to {path}")

    def _summary(self) -> str:
        return (
            f"{counted(self._runs, 'run')}, {counted(self._faults, 'fault')} fired, "
            f"{_duration(self._skipped)} of virtual time skipped, seed {self._options.seed}"
        )


def _duration(seconds: float) -> str:
    for size, unit in _UNITS:
        if seconds >= 2 * size:
            return f"{seconds / size:,.1f} {unit}"
    return f"{seconds:.3g} s"
