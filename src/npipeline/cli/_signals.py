"""The first Ctrl-C or SIGTERM stops a run, the second cancels it, and the third kills the process."""

from __future__ import annotations

import asyncio
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable
from typing import Any

from npipeline import PipelineContext, hookimpl

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_GRACE_SECONDS = 0.5
_ECHO_SECONDS = 0.05


class Signals:
    """A plugin that handles signals from the start of the run until `restore()`.

    Before the run there is nothing to finish, so a signal ends the command at once. `first` is the
    number of the first signal, if one came.
    """

    def __init__(self, notify: Callable[[str], None]) -> None:
        self.first: int | None = None
        self._notify = notify
        self._process_id = os.getpid()
        self._replaced: dict[int, Any] = {}

    @hookimpl
    def npipeline_run_started(self, context: PipelineContext) -> None:
        self._context, self._loop = context, asyncio.get_running_loop()
        self._handle(self._stop, *_SIGNALS)

    def restore(self) -> None:
        self._stand_down()
        for number, handler in self._replaced.items():
            signal.signal(number, handler)

    def _handle(self, handler: Any, *numbers: int) -> None:
        for number in numbers:
            self._replaced.setdefault(number, signal.signal(number, handler))

    def _stop(self, number: int, frame: object) -> None:
        if os.getpid() != self._process_id:
            _in_forked_worker(number)
            return
        if self.first is not None:
            return
        self.first = number
        # At once: the same Ctrl-C ends a producer, whose end must not pass for that of the input.
        self._context.request_stop()
        # `timeout` and some launchers send one signal twice: to the process, and to its group.
        time.sleep(_ECHO_SECONDS)
        self._handle(self._cancel, *_SIGNALS)
        self._notify("Stopping: finishing the items already read. Ctrl-C again cancels.")

    def _cancel(self, number: int, frame: object) -> None:
        if os.getpid() != self._process_id:
            _in_forked_worker(number)
            return
        self._handle(signal.SIG_DFL, *_SIGNALS)
        self._context.cancellation_token.cancel()
        _kill_workers()
        self._notify("Cancelling. Ctrl-C again kills the process.")
        if sys.platform != "win32" and not self._loop.is_closed():
            # If the event loop gets no turn in this time, a sync node is blocking it.
            self._handle(_break_out, signal.SIGALRM)
            signal.setitimer(signal.ITIMER_REAL, _GRACE_SECONDS)
            self._loop.call_soon_threadsafe(self._stand_down)

    def _stand_down(self) -> None:
        if sys.platform != "win32" and signal.SIGALRM in self._replaced:
            signal.setitimer(signal.ITIMER_REAL, 0)


def _in_forked_worker(number: int) -> None:
    """A worker that was forked has inherited the handlers. It ignores Ctrl-C, and obeys SIGTERM."""
    if number != signal.SIGINT:
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)


def _kill_workers() -> None:
    """They ignore Ctrl-C, so they would hold up a cancelled run, and outlive a killed one."""
    for worker in multiprocessing.active_children():
        worker.kill()


def _break_out(number: int, frame: object) -> None:
    raise asyncio.CancelledError
