"""Prints how far a long sweep has come, even while pytest captures the output."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import pytest

from pytest_npipeline._current import current_test
from pytest_npipeline._virtual_time.activity import real_seconds

QUIET_SECONDS = 1.0
_REFRESH_SECONDS = 0.1
# A log keeps every line, so each wait for the next one is twice as long, up to the second number.
FIRST_LOG_SECONDS = 5.0
_LONGEST_LOG_SECONDS = 60.0
_ERASE_TO_END = "\x1b[K"


def print_now(config: pytest.Config, text: str) -> None:
    """Print text at once, although a test is running."""
    capture = config.pluginmanager.get_plugin("capturemanager")
    with capture.global_and_fixture_disabled() if capture else nullcontext():
        # xdist discards the standard output of its workers.
        stream = sys.stderr if hasattr(config, "workerinput") else sys.stdout
        print(text, end="", file=stream, flush=True)


@contextmanager
def progress() -> Iterator[Callable[[int, int, str], None]]:
    """Yield `show(done, total, place)`, which updates a counter on a terminal, or adds to a log."""
    if (test := current_test()) is None:
        yield lambda done, total, place: None
        return
    item = test.item
    terminal = item.config.pluginmanager.get_plugin("terminalreporter")
    is_terminal = terminal is not None and bool(terminal.isatty)
    wait = QUIET_SECONDS if is_terminal else FIRST_LOG_SECONDS
    due, is_shown = real_seconds() + wait, False

    def overwrite(text: str) -> None:
        # Line wrapping is off meanwhile, so that the saved cursor position stays true.
        print_now(item.config, f"\x1b7\x1b[?7l{text}{_ERASE_TO_END}\x1b[?7h\x1b8")

    def show(done: int, total: int, place: str) -> None:
        nonlocal due, wait, is_shown
        if real_seconds() < due:
            return
        text = f"exploring {done}/{total}, at {place!r}"
        if is_terminal:
            wait, is_shown = _REFRESH_SECONDS, True
            overwrite(f" {text}")
        else:
            wait = min(2 * wait, _LONGEST_LOG_SECONDS)
            print_now(item.config, f"\n{item.nodeid}: {text} ")
        due = real_seconds() + wait

    try:
        yield show
    finally:
        if is_shown:
            overwrite("")
