"""Skips the real waits between a library's own retries, which an injected fault would cause."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from pytest_npipeline._interception.watcher import CallWatcher
from pytest_npipeline._patching import replaced, shared_patch


def skipping_waits(*module_names: str) -> Iterator[AbstractContextManager[None]]:
    """Yield the patches that skip `time.sleep` and `asyncio.sleep` in those modules that are loaded."""
    for module_name in module_names:
        module = sys.modules.get(module_name)
        for name, stand_in in (("time", _Time), ("asyncio", _Asyncio)):
            if hasattr(module, name):
                patch = partial(replaced, module, name, stand_in(getattr(module, name)))
                yield shared_patch((module_name, name, "sleep"), patch)


def is_on_fsspecs_loop() -> bool:
    """Return whether async code is serving a sync caller, on a loop that keeps real time."""
    loops = getattr(sys.modules.get("fsspec.asyn"), "loop", ())
    return (loop := asyncio._get_running_loop()) is not None and loop in loops


def _is_skipped(seconds: float) -> bool:
    # Before any fault, the library may be waiting for a real server.
    if (watcher := CallWatcher.current()) is None or not watcher.injector.injections:
        return False
    clock = watcher.injector.clock
    clock.skip_to(clock.monotonic() + seconds)
    return True


class _Module:
    def __init__(self, real: Any) -> None:
        self._real = real

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


class _Time(_Module):
    def sleep(self, seconds: float) -> None:
        if not _is_skipped(seconds):
            self._real.sleep(seconds)


class _Asyncio(_Module):
    async def sleep(self, seconds: float) -> None:
        await self._real.sleep(0 if is_on_fsspecs_loop() and _is_skipped(seconds) else seconds)
