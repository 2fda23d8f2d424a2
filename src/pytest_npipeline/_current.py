"""Keeps track of the running session and test. This module imports nothing else of npipeline."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

if TYPE_CHECKING:
    from pathlib import Path

    import pytest

_T = TypeVar("_T")

FAULT_MARKER = "inject_fault"
EXPLORE_MARKER = "explore"
DEFAULT_SEED = 0


class SessionOptions(NamedTuple):
    """The options that the command line and the ini file set for this session."""

    seed: int = DEFAULT_SEED
    shows_coverage: bool = False
    fail_under: float | None = None
    page: Path | None = None
    is_exhaustive: bool = False

    @property
    def measures_coverage(self) -> bool:
        return self.shows_coverage or self.page is not None


class CurrentTest:
    """A pytest item while it runs. A sweep or a rerun may execute its body many times.

    Other modules keep their state here. `lasting` lasts for all executions of the item, and `state`
    for the present one. Both stay empty for a test that does not use the plugin.
    """

    def __init__(self, item: pytest.Item) -> None:
        self.item = item
        self.in_call = False
        self.in_wide_fixture = False
        self.is_being_swept = False
        self.is_debugged = False
        self.has_failed_subtest = False
        self.timeout: BaseException | None = None
        """What pytest-timeout raised. It is kept here because a trial may swallow it."""
        self.job_path: tuple[str, ...] | None = None
        """If the marker names a plain job: the folders, or the file, of that job's package."""
        self.lasting = StateByType()
        self.state = StateByType()


class StateByType:
    """Holds at most one object of each type."""

    def __init__(self) -> None:
        self._objects: dict[type, Any] = {}

    def __bool__(self) -> bool:
        return bool(self._objects)

    def find(self, cls: type[_T]) -> _T | None:
        return self._objects.get(cls)

    def forget(self, cls: type) -> None:
        self._objects.pop(cls, None)

    def get(self, cls: type[_T], make: Callable[[], _T] | None = None) -> _T:
        """Return the object of this type, and make it first if there is none."""
        if cls not in self._objects:
            self._objects[cls] = (make or cls)()
        found: _T = self._objects[cls]
        return found


# These are stacks because pytester runs tests inside a test. They are not context variables,
# because plugins for async tests run the tests in contexts and threads of their own.
_running: list[CurrentTest] = []
_sessions: list[SessionOptions] = []


def current_test() -> CurrentTest | None:
    return _running[-1] if _running else None


def has_plain_job() -> bool:
    """Return whether the running test's marker names a plain job, and so has no harness to advise on."""
    return (test := current_test()) is not None and test.job_path is not None


def session_options() -> SessionOptions:
    return _sessions[-1] if _sessions else SessionOptions()


def session_seed() -> int:
    return session_options().seed


def begin_session(config: pytest.Config, options: SessionOptions) -> None:
    _sessions.append(options)
    config.add_cleanup(_sessions.pop)  # type: ignore[arg-type]


@contextmanager
def running(item: pytest.Item) -> Iterator[None]:
    _running.append(CurrentTest(item))
    try:
        yield
    finally:
        _running.pop()
