"""This is pytest's entry point. It adds the options, the fixture and the markers.

It imports the engine, and the rest of the plugin, only for a test that uses them.
"""

from __future__ import annotations

import signal
from collections.abc import Callable, Generator, Iterable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, TypeVar

import pytest

from pytest_npipeline._current import (
    EXPLORE_MARKER,
    FAULT_MARKER,
    CurrentTest,
    StateByType,
    begin_session,
    current_test,
    running,
)
from pytest_npipeline._reporting.session import SessionReport, add_options, read_options

if TYPE_CHECKING:
    from npipeline import Definition
    from pytest_npipeline._harness.harness import PipelineTestHarness
    from pytest_npipeline._sweep.marker import ExploredTest
    from pytest_npipeline.adapters import Adapter

_T = TypeVar("_T")


class _HookSpecs:
    """The hooks that this plugin adds to pytest."""

    @staticmethod
    def pytest_npipeline_adapters() -> Iterable[Adapter]:
        """Return adapters for more client libraries. It is called for every run, so keep it quick."""
        return ()


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    pluginmanager.add_hookspecs(_HookSpecs)


def pytest_addoption(parser: pytest.Parser) -> None:
    add_options(parser)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        f"{FAULT_MARKER}(node_id, error=InjectedFault, times=1, after=0, item=None, when=None, "
        "during=None, probability=1, delay=0, phase='before', expect=None, call=None, status=None, "
        "reply=False, failure=None, value=None, crash=False, drop=False, run=None): inject a fault, "
        "at a node or a call, into the runs of the pipeline_harness fixture.",
    )
    config.addinivalue_line(
        "markers",
        f"{EXPLORE_MARKER}(rerun=True, replay=True, crashes=True, only=None, allow=(), "
        "max_trials=2000, sample=None, errors=None, job=None, watch=None, recover=None, "
        "invariant=None): run the test again for every fault that its job can meet. The job is a "
        "pipeline, or the function that job= names.",
    )
    options = read_options(config)
    begin_session(config, options)
    if not hasattr(config, "workerinput"):  # An xdist worker only sends its reports.
        config.pluginmanager.register(SessionReport(config, options), "npipeline-session")


# The fixture is session-scoped and has no state, because Hypothesis refuses function-scoped ones.
@pytest.fixture(scope="session")
def pipeline_harness() -> Callable[[Definition], PipelineTestHarness]:
    """`pipeline_harness(definition)` gives a harness whose runs get the running test's markers."""
    from pytest_npipeline._harness.harness import PipelineTestHarness

    return lambda definition: PipelineTestHarness(definition, use_markers=True)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, object, object]:
    with running(item):
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup() -> Generator[None, None, None]:
    """Give each execution new state, whether it is a trial or a new attempt by pytest-rerunfailures."""
    __tracebackhide__ = True
    test = current_test()
    if test is None:
        return (yield)
    test.state, test.has_failed_subtest = StateByType(), False
    if test.item.get_closest_marker(EXPLORE_MARKER) is not None:
        _begin_explored(test)
    return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_fixture_setup(fixturedef: pytest.FixtureDef[Any]) -> Generator[None, object, object]:
    __tracebackhide__ = True
    test = current_test()
    if test is None or fixturedef.scope == "function" or test.in_wide_fixture:
        return (yield)
    test.in_wide_fixture = True
    try:
        return (yield)
    finally:
        test.in_wide_fixture = False


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call() -> Generator[None, None, None]:
    __tracebackhide__ = True
    test = current_test()
    if test is None:  # Another plugin is running the test outside the usual protocol.
        return (yield)
    _check_markers(test)
    explored = _explored(test)
    test.in_call = True
    try:
        with ExitStack() as stack:
            if explored is not None:
                _failing_on_misuse(lambda: stack.enter_context(explored.passing_time()))
                _failing_on_misuse(lambda: _enter_plain_job(test, explored, stack))
            yield
    except AssertionError as error:
        problems = [] if explored is None else explored.hidden_problems_of_pasted_trial()
        for complaint in [*_complaints(test), *problems]:
            error.add_note(complaint)
        raise
    except pytest.skip.Exception:
        if explored is not None:
            explored.judge_pasted_trial()
        raise
    finally:
        test.in_call = False
    if complaints := _complaints(test):
        pytest.fail("\n".join(complaints), pytrace=False)
    if explored is not None:
        explored.judge_pasted_trial()
    return None


# This wrapper is the outermost, so that it sees the report after xfail has changed it.
@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(
    call: pytest.CallInfo[None],
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    test = current_test()
    if test is not None and test.in_call:
        _note_subtest(test, call)
    if test is None or test.is_being_swept:
        return (yield)
    if call.when == "call" and not (test.in_call or test.has_failed_subtest):
        _follow_up(test, call)
    report = yield
    if test.lasting:
        from pytest_npipeline._reporting.journal import ReportJournal

        if (journal := test.lasting.find(ReportJournal)) is not None:
            journal.attach(report)
    return report


@pytest.hookimpl(wrapper=True, optionalhook=True)
def pytest_timeout_set_timer(item: pytest.Item) -> Generator[None, object, object]:
    """Note when pytest-timeout's alarm fails an explored test, so that this ends its sweep."""
    result = yield
    handler: Any = signal.getsignal(signal.SIGALRM) if hasattr(signal, "SIGALRM") else None
    is_its_alarm = getattr(handler, "__module__", None) == "pytest_timeout"

    def on_alarm(*arguments: object) -> None:
        __tracebackhide__ = True
        try:
            handler(*arguments)
        except pytest.fail.Exception as failure:
            if (test := current_test()) is not None:
                test.timeout = failure
            raise

    if is_its_alarm and item.get_closest_marker(EXPLORE_MARKER) is not None:
        signal.signal(signal.SIGALRM, on_alarm)
    return result


@pytest.hookimpl(wrapper=True)
def pytest_assertrepr_compare(
    op: str, left: object, right: object
) -> Generator[None, list[list[str]], list[list[str]]]:
    """In a trial, say where two long values differ, because a finding leaves out pytest's diff."""
    answers = yield
    test = current_test()
    if test is not None and test.is_being_swept and op == "==" and answers and answers[0]:
        from pytest_npipeline._sweep.job import with_place_of_difference

        answers[0] = with_place_of_difference(answers[0], left, right)
    return answers


def pytest_enter_pdb() -> None:
    if (test := current_test()) is not None:
        test.is_debugged = True


def _note_subtest(test: CurrentTest, call: pytest.CallInfo[None]) -> None:
    """Record a subtest's failure. In a trial, raise it, so that it becomes the trial's failure."""
    error = None if call.excinfo is None else call.excinfo.value
    if error is None or isinstance(error, pytest.skip.Exception | pytest.xfail.Exception):
        return
    if test.is_being_swept:
        raise error
    test.has_failed_subtest = True


def _begin_explored(test: CurrentTest) -> None:
    from npipeline import ConfigurationError
    from pytest_npipeline._sweep.marker import ExploredTest

    if not test.is_being_swept:
        test.lasting.forget(ExploredTest)
        test.timeout = None
    try:
        test.lasting.get(ExploredTest, lambda: ExploredTest(test)).begin_execution()
    except ConfigurationError:
        # The call reports the mistake, so that the test fails and is not counted as an error.
        return


def _explored(test: CurrentTest) -> ExploredTest | None:
    if test.item.get_closest_marker(EXPLORE_MARKER) is None:
        return None
    from pytest_npipeline._sweep.marker import ExploredTest

    return _failing_on_misuse(lambda: test.lasting.get(ExploredTest, lambda: ExploredTest(test)))


def _enter_plain_job(test: CurrentTest, explored: ExploredTest, stack: ExitStack) -> None:
    if explored.plain_job is not None:
        from pytest_npipeline._plain_jobs.marker import MarkedJob

        stack.enter_context(MarkedJob(test, explored.plain_job).active())


def _follow_up(test: CurrentTest, call: pytest.CallInfo[None]) -> None:
    if test.item.get_closest_marker(EXPLORE_MARKER) is not None:
        from pytest_npipeline._sweep.marker import ExploredTest

        if (explored := test.lasting.find(ExploredTest)) is not None:
            explored.follow_up(call)


def _check_markers(test: CurrentTest) -> None:
    if test.item.get_closest_marker(FAULT_MARKER) is not None:
        from pytest_npipeline._sweep.tally import tally_of

        _failing_on_misuse(lambda: tally_of(test))


def _failing_on_misuse(read_markers: Callable[[], _T]) -> _T:
    from npipeline import ConfigurationError

    try:
        return read_markers()
    except ConfigurationError as error:
        raise pytest.fail.Exception(str(error), pytrace=False) from None


def _complaints(test: CurrentTest) -> list[str]:
    """Return the complaints about faults that did not fire. In a trial they need not fire."""
    if not test.state or test.is_being_swept:
        return []
    from pytest_npipeline._sweep.tally import tally_of

    return list(tally_of(test).complaints())
