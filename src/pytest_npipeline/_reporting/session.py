"""Reads the session's options, and adds up the tests' journals in the process that has the terminal.

pytest imports this module at every start, so it imports the rest of the plugin only when needed.
"""

from __future__ import annotations

import json
import random
from collections.abc import Generator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from pytest_npipeline._current import DEFAULT_SEED, SessionOptions

if TYPE_CHECKING:
    from pathlib import Path

    from _pytest.terminal import TerminalReporter

    from pytest_npipeline._reporting.coverage import Coverage

ATTRIBUTE = "npipeline_journal"
_MOST_FAILURES = 100
_UNITS = ((86_400, "days"), (3600, "h"), (60, "min"))


class SessionReport:
    def __init__(self, config: pytest.Config, options: SessionOptions) -> None:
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
        from pytest_npipeline._reporting.coverage import Coverage

        return Coverage()

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput[WORKER_SEED] = str(self._options.seed)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        # A session that only lists tests or fixtures must not fail on coverage, or replace the page.
        self._runs_tests = not any(
            session.config.getoption(name, False) for name in ("collectonly", "setuponly")
        )
        return (yield)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        # The entry is removed, because pytest keeps every report until the end.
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
        from pytest_npipeline._reporting.coverage import shortfall, table

        pipelines, least = self._coverage.pipelines(), self._options.fail_under
        self._table = list(table(pipelines, self._folder))
        if least is not None and (problem := shortfall(pipelines, least)):
            self._problems.append(problem)

    def _write_page(self, path: Path) -> None:
        from pytest_npipeline._reporting.page import page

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
        from npipeline._text import counted

        return (
            f"{counted(self._runs, 'run')}, {counted(self._faults, 'fault')} fired, "
            f"{_duration(self._skipped)} of virtual time skipped, seed {self._options.seed}"
        )


def _duration(seconds: float) -> str:
    for size, unit in _UNITS:
        if seconds >= 2 * size:
            return f"{seconds / size:,.1f} {unit}"
    return f"{seconds:.3g} s"


WORKER_SEED = "npipeline_seed"


def add_options(parser: pytest.Parser) -> None:
    group = parser.getgroup("npipeline", "pipeline fault injection")

    def add(flag: str, text: str, ini_type: Any, **details: Any) -> None:
        group.addoption(flag, default=None, help=text.replace("%", "%%"), **details)
        parser.addini(flag.lstrip("-").replace("-", "_"), text, type=ini_type, default=None)

    add(
        "--npipeline-cov",
        "Show recovery coverage: the nodes, policy rules and circuit breakers that no test exercised.",
        "bool",
        action="store_true",
    )
    add(
        "--npipeline-cov-fail-under",
        "Show recovery coverage, and fail if its total is under N percent.",
        "float" if pytest.version_tuple >= (8, 4) else "string",
        metavar="N",
    )
    group.addoption(
        "--no-npipeline-cov",
        action="store_true",
        help="Turn off the recovery coverage table and its gate, wherever they were set.",
    )
    add(
        "--npipeline-report",
        "Write an HTML report with each pipeline's graph, and each failed test's findings or timeline.",
        "string",
        metavar="FILE.html",
    )
    add(
        "--npipeline-exhaustive",
        "Make the explore marker try every call of every line, whatever its sample= and max_trials=.",
        "bool",
        action="store_true",
    )
    add(
        "--npipeline-seed",
        f"The seed of jitter, random faults and a sweep's samples: a whole number, or 'random'. "
        f"Default: {DEFAULT_SEED}.",
        "string",
        metavar="SEED",
    )


def read_options(config: pytest.Config) -> SessionOptions:
    is_off = config.getoption("no_npipeline_cov")
    fail_under = None if is_off else _fail_under(config)
    is_asked = bool(_value(config, "npipeline_cov")) or fail_under is not None
    is_exhaustive = bool(_value(config, "npipeline_exhaustive"))
    return SessionOptions(
        _seed(config), is_asked and not is_off, fail_under, _page(config), is_exhaustive
    )


def _value(config: pytest.Config, name: str) -> Any:
    """Return an option's value from the command line, or else from the ini file."""
    given = config.getoption(name)
    try:
        return config.getini(name) if given is None else given
    except (
        TypeError,
        ValueError,
        pytest.UsageError,
    ) as error:  # The class of the error depends on pytest's version.
        raise pytest.UsageError(f"Mend the ini option {name}: {error}") from None


def _refusal(config: pytest.Config, name: str, wanted: str) -> pytest.UsageError:
    is_ini = config.getoption(name) is None
    place = f"The ini option {name}" if is_ini else f"--{name.replace('_', '-')}"
    return pytest.UsageError(f"{place} takes {wanted}, not {_value(config, name)!r}.")


def _seed(config: pytest.Config) -> int:
    if WORKER_SEED in getattr(config, "workerinput", ()):
        return int(config.workerinput[WORKER_SEED])  # type: ignore[attr-defined]
    text = _value(config, "npipeline_seed")
    if text is None:
        return DEFAULT_SEED
    if text.lower() == "random":
        return random.SystemRandom().randrange(2**32)
    try:
        return int(text)
    except ValueError:
        raise _refusal(config, "npipeline_seed", "a whole number or 'random'") from None


def _fail_under(config: pytest.Config) -> float | None:
    value = _value(config, "npipeline_cov_fail_under")
    if value is None:
        return None
    try:
        if 0 <= float(value) <= 100:
            return float(value)
    except ValueError:
        pass
    raise _refusal(config, "npipeline_cov_fail_under", "a number from 0 to 100")


def _page(config: pytest.Config) -> Path | None:
    name = _value(config, "npipeline_report")
    if not name:
        return None
    is_ini = config.getoption("npipeline_report") is None
    path = (config.rootpath if is_ini else config.invocation_params.dir) / Path(name).expanduser()
    # If the user forgot the value, pytest takes the next argument. That may be a test file, which
    # must not be overwritten.
    if path.suffix.lower() not in (".html", ".htm"):
        raise _refusal(config, "npipeline_report", "the name of a file that ends in .html")
    return path
