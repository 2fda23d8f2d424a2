"""The test that is running. Imports nothing heavy, since the idle plugin uses it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pytest

    from pytest_npipeline._verdict import FaultTally

MARKER = "inject_fault"
DEFAULT_SEED = 0


class CurrentTest:
    def __init__(self, item: pytest.Item) -> None:
        self.item = item
        self.in_call = False

    @cached_property
    def tally(self) -> FaultTally:
        """Raises `ConfigurationError` for a marker that is written wrongly."""
        from pytest_npipeline._verdict import FaultTally

        # pytest lists the closest marker first; people read from the top.
        return FaultTally(reversed(list(self.item.iter_markers(MARKER))))

    @property
    def has_faults(self) -> bool:
        return "tally" in vars(self) or self.item.get_closest_marker(MARKER) is not None


# A stack, since pytester runs tests inside a test. Not a context variable: plugins for async tests
# run them in contexts and threads of their own.
_running: list[CurrentTest] = []


def current_test() -> CurrentTest | None:
    return _running[-1] if _running else None


def session_seed() -> int:
    return DEFAULT_SEED


@contextmanager
def running(item: pytest.Item) -> Iterator[None]:
    _running.append(CurrentTest(item))
    try:
        yield
    finally:
        _running.pop()
