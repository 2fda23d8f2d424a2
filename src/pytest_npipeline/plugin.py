"""pytest's entry point: options, fixture, marker, and the judging of faults. Imports the rest late."""

from __future__ import annotations

from collections.abc import Callable, Generator
from typing import TYPE_CHECKING

import pytest

from pytest_npipeline._current import MARKER, CurrentTest, begin_session, current_test, running
from pytest_npipeline._report.options import add_options, read_options
from pytest_npipeline._report.session import SessionReport

if TYPE_CHECKING:
    from npipeline import Definition
    from pytest_npipeline._harness import PipelineTestHarness


def pytest_addoption(parser: pytest.Parser) -> None:
    add_options(parser)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        f"{MARKER}(node_id, error=InjectedFault, times=1, after=0, item=None, when=None, "
        "during=None, probability=1, delay=0, phase='before', expect=None): inject a fault into "
        "the runs of the pipeline_harness fixture.",
    )
    options = read_options(config)
    begin_session(config, options)
    if not hasattr(config, "workerinput"):  # an xdist worker only sends its reports
        config.pluginmanager.register(SessionReport(config, options), "npipeline-session")


# Session-scoped and stateless, since Hypothesis refuses function-scoped fixtures.
@pytest.fixture(scope="session")
def pipeline_harness() -> Callable[[Definition], PipelineTestHarness]:
    """`pipeline_harness(definition)` gives a harness whose runs get the running test's markers."""
    from pytest_npipeline._harness import PipelineTestHarness

    return lambda definition: PipelineTestHarness(definition, use_markers=True)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, object, object]:
    with running(item):
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call() -> Generator[None, None, None]:
    __tracebackhide__ = True
    test = current_test()
    if test is None:  # another plugin runs the test outside the usual protocol
        return (yield)
    test.in_call = True
    if test.has_faults:
        _check_markers(test)
    try:
        yield
    except AssertionError as error:
        for complaint in _complaints(test):
            error.add_note(complaint)
        raise
    finally:
        test.in_call = False
    if complaints := _complaints(test):
        pytest.fail("\n".join(complaints), pytrace=False)
    return None


@pytest.hookimpl(wrapper=True, tryfirst=True)  # outermost, so that xfail has had its say
def pytest_runtest_makereport() -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    test = current_test()
    if test is not None and test.has_runs:
        test.journal.attach(report)
    return report


def pytest_enter_pdb() -> None:
    if (test := current_test()) is not None:
        test.is_debugged = True


def _check_markers(test: CurrentTest) -> None:
    from npipeline import ConfigurationError

    try:
        test.tally  # noqa: B018  (reading it parses the markers)
    except ConfigurationError as error:
        raise pytest.fail.Exception(str(error), pytrace=False) from None


def _complaints(test: CurrentTest) -> list[str]:
    return list(test.tally.complaints()) if test.has_faults else []
