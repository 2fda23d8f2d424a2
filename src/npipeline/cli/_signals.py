"""The first Ctrl-C or SIGTERM stops a run, the second cancels it, and the third kills the process."""

from __future__ import annotations

import asyncio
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
    """A plugin. Before the run has started there is nothing to finish, and a signal ends it at once."""

    def __init__(self, notify: Callable[[str], None]) -> None:
        self.first: int | None = None
        self._notify = notify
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
        if self.first is not None:
            return
        self.first = number
        # `timeout` and some launchers send one signal twice: to the process, and to its group.
        time.sleep(_ECHO_SECONDS)
        self._handle(self._cancel, *_SIGNALS)
        self._context.request_stop()
        self._notify("Stopping: finishing the items already read. Ctrl-C again cancels.")

    def _cancel(self, number: int, frame: object) -> None:
        self._handle(signal.SIG_DFL, *_SIGNALS)
        self._context.cancellation_token.cancel()
        self._notify("Cancelling. Ctrl-C again kills the process.")
        if sys.platform != "win32" and not self._loop.is_closed():
            # If the event loop gets no turn in this time, a sync node is blocking it.
            self._handle(_break_out, signal.SIGALRM)
            signal.setitimer(signal.ITIMER_REAL, _GRACE_SECONDS)
            self._loop.call_soon_threadsafe(self._stand_down)

    def _stand_down(self) -> None:
        if sys.platform != "win32" and signal.SIGALRM in self._replaced:
            signal.setitimer(signal.ITIMER_REAL, 0)


def _break_out(number: int, frame: object) -> None:
    raise asyncio.CancelledError
