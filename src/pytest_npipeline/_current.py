"""The session and the test that are running. Imports nothing heavy, since the idle plugin uses it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pytest

    from pytest_npipeline._report.journal import Journal
    from pytest_npipeline._report.options import Options
    from pytest_npipeline._verdict import FaultTally

MARKER = "inject_fault"
DEFAULT_SEED = 0


class CurrentTest:
    def __init__(self, item: pytest.Item) -> None:
        self.item = item
        self.in_call = False
        self.is_debugged = False

    @cached_property
    def tally(self) -> FaultTally:
        """Raises `ConfigurationError` for a marker that is written wrongly."""
        from pytest_npipeline._verdict import FaultTally

        # pytest lists the closest marker first; people read from the top.
        return FaultTally(reversed(list(self.item.iter_markers(MARKER))))

    @cached_property
    def journal(self) -> Journal:
        from pytest_npipeline._report.journal import Journal

        return Journal(_sessions[-1])

    @property
    def has_runs(self) -> bool:
        return "journal" in vars(self)

    @property
    def has_faults(self) -> bool:
        return "tally" in vars(self) or self.item.get_closest_marker(MARKER) is not None


# Stacks, since pytester runs tests inside a test. Not context variables: plugins for async tests
# run them in contexts and threads of their own.
_running: list[CurrentTest] = []
_sessions: list[Options] = []


def current_test() -> CurrentTest | None:
    return _running[-1] if _running else None


def session_seed() -> int:
    return _sessions[-1].seed if _sessions else DEFAULT_SEED


def begin_session(config: pytest.Config, options: Options) -> None:
    _sessions.append(options)
    config.add_cleanup(_sessions.pop)  # type: ignore[arg-type]


@contextmanager
def running(item: pytest.Item) -> Iterator[None]:
    _running.append(CurrentTest(item))
    try:
        yield
    finally:
        _running.pop()
