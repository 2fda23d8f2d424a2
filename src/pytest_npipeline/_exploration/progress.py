"""A counter on the terminal while a long sweep runs."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from pytest_npipeline._current import current_test
from pytest_npipeline._virtual_time.activity import real_seconds

QUIET_SECONDS = 1.0
_REFRESH_SECONDS = 0.1
_ERASE_TO_END = "\x1b[K"


@contextmanager
def progress() -> Iterator[Callable[[int, int, str], None]]:
    """Gives `show(done, total, place)`. The text goes after pytest's own, and is erased at the end."""
    test = current_test()
    plugins = None if test is None else test.item.config.pluginmanager
    terminal = plugins and plugins.get_plugin("terminalreporter")
    if plugins is None or terminal is None or not terminal.isatty:
        yield lambda done, total, place: None
        return
    capture = plugins.get_plugin("capturemanager")
    next_refresh, is_shown = real_seconds() + QUIET_SECONDS, False

    def write(text: str) -> None:
        with capture.global_and_fixture_disabled() if capture else nullcontext():
            # Line wrapping is off meanwhile, so that the saved cursor position stays true.
            print(
                f"\x1b7\x1b[?7l{text}{_ERASE_TO_END}\x1b[?7h\x1b8",
                end="",
                file=sys.__stdout__,
                flush=True,
            )

    def show(done: int, total: int, place: str) -> None:
        nonlocal next_refresh, is_shown
        if real_seconds() >= next_refresh:
            next_refresh, is_shown = real_seconds() + _REFRESH_SECONDS, True
            write(f" exploring {done}/{total}, at {place!r}")

    try:
        yield show
    finally:
        if is_shown:
            write("")
