"""Executes a pytest item again, with new function-scoped fixtures.

All use of pytest's private names is in this module. It works between the item's call and the report
of that call. So any plugin that drives the item sees one test, with one setup, one call and one
teardown.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

import pytest
from _pytest.junitxml import xml_key

from pytest_npipeline._patching import replaced

_ENDING_THE_SESSION = (KeyboardInterrupt, pytest.exit.Exception)
# These options belong to syrupy, pytest-snapshot and pytest-regressions.
_SNAPSHOT_UPDATES = ("update_snapshots", "snapshot_update", "force_regen", "regen_all")


class ExecutionErrors(NamedTuple):
    """The errors that the test, and the teardown of its fixtures, raised in one execution."""

    error: BaseException | None
    teardown_error: BaseException | None


class Repeater:
    """Runs a pytest item again after its call phase. Each execution ends with the item's teardown."""

    def __init__(self, item: Any, first_call: pytest.CallInfo[None]) -> None:
        self._item = item
        self._first_call = first_call
        self.has_failed_first = first_call.excinfo is not None
        self._sections = len(item._report_sections)
        self._properties = len(item.user_properties)

    def end_first_execution(self) -> BaseException | None:
        self._item.ihook.pytest_runtest_makereport(item=self._item, call=self._first_call)
        return self._tear_down()

    @contextmanager
    def leaving_no_trace(self) -> Iterator[None]:
        """Keep the subtests, warnings, JUnit properties and snapshots of a block out of the reports."""
        config = self._item.config
        plugins, name = config.pluginmanager, "pytest_runtest_logreport"
        calls_nobody = plugins.subset_hook_caller(name, plugins.get_plugins())
        records = [
            getattr(config.stash.get(xml_key, None), "global_properties", []),
            getattr(getattr(config, "_syrupy", None), "_assertions", []),
        ]
        lengths = list(map(len, records))
        try:
            # The filters still apply, so a warning that is an error fails its trial.
            with replaced(config.hook, name, calls_nobody), warnings.catch_warnings(record=True):
                # The garbage collector may finalize any test's leftovers during any trial.
                warnings.simplefilter("ignore", pytest.PytestUnraisableExceptionWarning)
                yield
        finally:
            for record, length in zip(records, lengths, strict=True):
                del record[length:]

    def execute(self) -> ExecutionErrors:
        self._renew()
        error = self._phase("setup") or self._phase("call")
        return ExecutionErrors(error, self._tear_down())

    def prepare_for_teardown(self) -> None:
        """Run a setup that makes no fixture, because plugins expect one before the final teardown."""
        self._renew()
        self._item.setup = lambda: None
        try:
            self._phase("setup")
        finally:
            del self._item.setup
        self._item.instance  # noqa: B018  (a unittest item deletes its instance when torn down)

    def _renew(self) -> None:
        item = self._item
        item._initrequest()
        if item.cls is not None:
            vars(item).pop("_instance", None)
            item._obj = None

    def _tear_down(self) -> BaseException | None:
        # With the parent as the next item, only the item's own fixtures end.
        error = self._phase("teardown", nextitem=self._item.parent)
        del self._item._report_sections[self._sections :]
        del self._item.user_properties[self._properties :]
        return error

    def _phase(
        self, when: Literal["setup", "call", "teardown"], **arguments: Any
    ) -> BaseException | None:
        hooks = self._item.ihook
        run = functools.partial(
            getattr(hooks, f"pytest_runtest_{when}"), item=self._item, **arguments
        )
        call = pytest.CallInfo.from_call(run, when, reraise=_ENDING_THE_SESSION)
        # Fixtures such as tmp_path wait for a report. They get a passing one, because a failure's
        # report is slow to make.
        passed = pytest.CallInfo.from_call(lambda: None, when)
        hooks.pytest_runtest_makereport(item=self._item, call=passed)
        # pytest puts a unittest's failure into the second of these.
        failure = call.excinfo or passed.excinfo
        return None if failure is None else failure.value


def has_hidden_failure(item: pytest.Item) -> bool:
    """Return whether a unittest method failed.

    pytest keeps that on the item until it makes the report.
    """
    return bool(getattr(item, "_excinfo", None))


def updates_snapshots(config: pytest.Config) -> bool:
    """Return whether a snapshot plugin saves what a test gives it, in place of comparing it."""
    inline = set(str(config.getoption("inline_snapshot", None)).split(","))
    is_inline = not inline.isdisjoint({"create", "fix", "trim", "update", "review"})
    return is_inline or any(config.getoption(name, False) for name in _SNAPSHOT_UPDATES)


def replace_result(call: pytest.CallInfo[None], action: Any) -> None:
    """Run `action` as part of the test's call, so that the call gets its error and its duration."""
    more = pytest.CallInfo.from_call(action, "call", reraise=_ENDING_THE_SESSION)
    call.excinfo, call.stop = more.excinfo or call.excinfo, more.stop
    call.duration += more.duration
