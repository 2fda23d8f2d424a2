"""Whether a node is open, and who is using it. `restarting` and `opening` change this state."""

from __future__ import annotations

import asyncio
import functools
import math
from concurrent.futures import Executor
from typing import Any

from npipeline._graph.code import Resource
from npipeline._runtime.core.tasks import in_thread


class Entered:
    """A context manager that is exited once per entry, and cannot swallow the run's error."""

    def __init__(self, resource: Resource | None, thread: Executor | None = None) -> None:
        self.resource: Any = resource
        self.is_entered = False
        self._thread = thread

    async def enter(self) -> Any:
        if hasattr(type(self.resource), "__aenter__"):
            value = await self.resource.__aenter__()
            self.is_entered = True
            return value
        if self._thread is None or self.resource is None:
            return self._enter_now()
        return await in_thread(self._thread, self._enter_now)

    async def exit(self, error: BaseException | None) -> None:
        if not self.is_entered:
            return
        self.is_entered = False
        details = (None, None, None) if error is None else (type(error), error, error.__traceback__)
        if hasattr(type(self.resource), "__aenter__"):
            await self.resource.__aexit__(*details)
        elif self.resource is not None and self._thread is not None:
            await in_thread(self._thread, self.resource.__exit__, *details)
        elif self.resource is not None:
            self.resource.__exit__(*details)

    def _enter_now(self) -> Any:
        value = None if self.resource is None else self.resource.__enter__()
        self.is_entered = True  # here, since a cancellation may hide the result of a thread
        return value


class Life:
    """A node's open state; for a composite, that of all its nodes too.

    As a context manager it marks a call under way, which a restart waits for.
    """

    def __init__(self, entered: Entered, *, holds_resources: bool, is_watched: bool) -> None:
        self.entered = entered
        self.holds_resources = holds_resources
        self.is_watched = is_watched
        self.started = False
        self.is_open = False
        self.generation = 0
        """How often it has been restarted."""
        self.paused_until = -math.inf
        """When a service that asked for a pause may be called again."""
        self.changing = asyncio.Lock()
        """Held while the node opens or restarts."""
        self._users = 0

    @property
    def matters(self) -> bool:
        """Whether anyone would notice the node being opened or closed."""
        return self.holds_resources or self.is_watched

    @functools.cached_property
    def _unused(self) -> asyncio.Event:
        return asyncio.Event()

    def __enter__(self) -> None:
        self._users += 1

    def __exit__(self, *details: object) -> None:
        self._users -= 1
        if not self._users:
            self._unused.set()

    async def until_unused(self) -> None:
        while self._users:
            self._unused.clear()
            await self._unused.wait()
