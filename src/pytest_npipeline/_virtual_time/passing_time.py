"""Adds the time that an explored test skips to the clocks that its code reads.

The clocks keep ticking. The standard library and npipeline itself keep the real monotonic clock
and the real `time.sleep`, because they use those to wait for real work.
"""

from __future__ import annotations

import functools
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from types import BuiltinFunctionType, FrameType, ModuleType
from typing import Any

from npipeline import ConfigurationError
from pytest_npipeline._current import current_test
from pytest_npipeline._patching import is_in_a_run, replaced
from pytest_npipeline._support.objects import is_library_file
from pytest_npipeline.adapters import INTERCEPTOR

_KEEP_REAL_TIME = frozenset([*sys.stdlib_module_names, "npipeline", "pytest_npipeline"])
# A skipped sleep still lasts this long, so that a loop of them lets other threads run.
_LEAST_SLEEP_SECONDS = 0.001
# With no baseline, any line may be polling, so each one really sleeps for this long in all.
_POLLING_SECONDS = 2.0

_active: list[PassingTime] = []
_real: dict[str, Any] = {}


class PassingTime:
    """The skipped time of one execution of a test.

    With `skips_sleeps`, the job's `time.sleep` is skipped except on the `polling` lines, which are
    the `slept` of a baseline, or None if there is no baseline.
    """

    def __init__(self, *, skips_sleeps: bool, polling: Collection[Hashable] | None) -> None:
        self.skipped = 0.0
        self.slept: defaultdict[Hashable, float] = defaultdict(float)
        """The seconds for which each of the job's lines has asked to sleep."""
        self._skips_sleeps = skips_sleeps
        self._polling = polling
        self._thread = threading.current_thread()
        self._shift_date: Callable[[float], object] = lambda seconds: None
        self._lock = threading.RLock()

    @contextmanager
    def active(self) -> Iterator[None]:
        with ExitStack() as stack:
            self._take_over_the_date(stack)
            for module, name in _importers(current_test(), len(sys.modules)):
                # A test that has put in its own `sleep` or clock keeps it.
                if _is_real(function := vars(module).get(name)):
                    _real[name] = function
                    stack.enter_context(replaced(module, name, _REPLACEMENTS[name]))
            _active.append(self)
            stack.callback(_active.pop)
            yield

    def skip(self, seconds: float) -> None:
        with self._lock:
            self.skipped += seconds
            self._shift_date(seconds)

    def skipped_for(self, caller: FrameType) -> float:
        """Return the seconds to add to the monotonic clock for this caller."""
        if not self.skipped or _keeps_real_time(caller):
            return 0.0
        return self.skipped if threading.current_thread() is self._thread or is_in_a_run() else 0.0

    def shorten_sleep(self, seconds: float, caller: FrameType) -> float:
        """Skip what may be skipped of a sleep, and return the rest."""
        if seconds <= 0 or not is_in_a_run() or _keeps_real_time(caller):
            return seconds
        line = _line_of(caller)
        earlier, self.slept[line] = self.slept[line], self.slept[line] + seconds
        if not self._skips_sleeps or line in (self._polling or ()):
            return seconds
        allowed = _POLLING_SECONDS - earlier if self._polling is None else 0
        rest = min(seconds, max(allowed, _LEAST_SLEEP_SECONDS))
        self.skip(seconds - rest)
        return rest

    def _take_over_the_date(self, stack: ExitStack) -> None:
        try:
            import time_machine
        except ImportError:
            raise ConfigurationError(
                "The explore marker needs time-machine: pip install time-machine"
            ) from None
        if time_machine.escape_hatch.is_travelling() or not _is_real(time.time):
            return  # A fixture has set the date, and it stays as that has set it.
        self._shift_date = stack.enter_context(time_machine.travel(time.time())).shift
        time.time()  # time-machine's clock starts to tick when it is first read.


def skip_time(seconds: float) -> None:
    """Add skipped time to the clocks, if an explored test is running."""
    if _active:
        _active[-1].skip(seconds)


def skipped_seconds() -> float:
    """Return the time that has been skipped in this execution of an explored test."""
    return _active[-1].skipped if _active else 0.0


def _monotonic() -> float:
    now: float = _real["monotonic"]()
    return now + _active[-1].skipped_for(sys._getframe(1)) if _active else now


def _monotonic_ns() -> int:
    now: int = _real["monotonic_ns"]()
    return now + int(1e9 * _active[-1].skipped_for(sys._getframe(1))) if _active else now


def _sleep(seconds: float, /) -> None:
    rest = _active[-1].shorten_sleep(seconds, sys._getframe(1)) if _active else seconds
    # The interceptor of a plain job has a `wait` that a crash ends.
    if rest >= 0 and (wait := getattr(INTERCEPTOR.get(), "wait", None)) is not None:
        wait(_real["sleep"], rest)
    else:
        _real["sleep"](rest)


_REPLACEMENTS = {"monotonic": _monotonic, "monotonic_ns": _monotonic_ns, "sleep": _sleep}


def _is_real(function: object) -> bool:
    return isinstance(function, BuiltinFunctionType) and function.__self__ is time


@functools.lru_cache(maxsize=1)
def _importers(test: object, module_count: int) -> list[tuple[ModuleType, str]]:
    """Return the places that may hold one of the functions, as after `from time import sleep`.

    The arguments only tell the cache when to search again.
    """
    modules = [
        module
        for name, module in list(sys.modules.items())
        if type(module) is ModuleType and name.partition(".")[0] not in _KEEP_REAL_TIME
    ]
    return [
        (each, name) for each in (time, *modules) for name in _REPLACEMENTS if name in vars(each)
    ]


def _keeps_real_time(caller: FrameType) -> bool:
    return caller.f_globals.get("__name__", "").partition(".")[0] in _KEEP_REAL_TIME


def _line_of(caller: FrameType) -> Hashable:
    """Return the line that sleeps and, if that is a library's, the user's line that led to it."""
    user = caller
    while is_library_file(user.f_code.co_filename) and user.f_back is not None:
        user = user.f_back
    return tuple((frame.f_code.co_filename, frame.f_lineno) for frame in (caller, user))
