"""Entering, exiting and restarting nodes."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from npipeline._graph.code import Resource
from npipeline._runtime.attempt import Attempt, Call, Subject, watched
from npipeline._runtime.closing import outwait
from npipeline._runtime.failure import blame
from npipeline._runtime.node import Node
from npipeline._runtime.recovery import resolve
from npipeline._watching import NO_ITEM, Phase


class Holding:
    """A context manager that is exited once per entry, and cannot swallow the run's error."""

    def __init__(self, resource: Resource | None) -> None:
        self._resource: Any = resource
        self.entered = False

    async def enter(self) -> None:
        if hasattr(type(self._resource), "__aenter__"):
            await self._resource.__aenter__()
        elif self._resource is not None:
            self._resource.__enter__()
        self.entered = True

    async def exit(self, error: BaseException | None) -> None:
        if not self.entered:
            return
        self.entered = False
        details = (None, None, None) if error is None else (type(error), error, error.__traceback__)
        if hasattr(type(self._resource), "__aenter__"):
            await self._resource.__aexit__(*details)
        elif self._resource is not None:
            self._resource.__exit__(*details)


class Lifecycle:
    """A node's open state; for a composite, that of all its nodes too."""

    def __init__(self, node: Node, resource: Resource | None) -> None:
        self._node = node
        self._holding = Holding(resource)
        self.holds_resources = any(inner.spec.has_lifecycle for inner in node.subtree())
        self.matters = self.holds_resources or any(inner.watchers for inner in node.subtree())
        """Whether anyone would notice it being opened or closed."""
        self.started = False
        self.generation = 0
        self.opened = asyncio.Event()
        self._changing = asyncio.Lock()
        self._users = 0
        self._unused = asyncio.Event()

    async def start(self) -> None:
        """Open the node, under its policy."""
        node = self._node
        if not self.started:
            self.started = True
            node.announce("npipeline_node_started", node_id=node.id, context=node.run.context)
        attempt = self._attempt(self.ensure_open, "open")
        attempt.subject = Subject.OPENING
        await resolve(attempt)

    async def ensure_open(self, attempt: Attempt) -> None:
        """Wait for any restart to end, and open the node if one has closed it."""
        async with self._changing:
            attempt.generation = self.generation
            if self.opened.is_set():
                return
            if not self._holding.entered:
                enter = watched(self._node, lambda _: self._holding.enter())
                await enter(self._attempt(enter, "open"))
            for child in reversed(self._node.children):
                await child.life.start()
            self.opened.set()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Hold off restarts."""
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            if not self._users:
                self._unused.set()

    async def restart(self, generation: int, delay: float) -> None:
        """Close the node and wait. The next attempt opens it, so an error there reaches the policy."""
        node = self._node
        if not self.matters:
            node.restarts += 1
            await node.run.clock.sleep(delay)
            return
        async with self._changing:
            if generation != self.generation:
                return  # another call met the same trouble, and has restarted the node since
            self.opened.clear()
            while self._users:
                self._unused.clear()
                await self._unused.wait()
            self.generation += 1
            node.restarts += 1
            closing = list(closing_order([node]))
            for inner in closing:
                inner.life.opened.clear()
            for inner in closing:
                await inner.life._close_fully()
            await node.run.clock.sleep(delay)

    async def _close_fully(self) -> None:
        """A timeout or an error elsewhere must not interrupt a node that is saving its work."""

        async def close() -> BaseException | None:
            try:
                await self.close(None)
            except BaseException as error:  # as a value, since SystemExit would stop the loop
                return error
            return None

        if self._holding.entered:
            closing = asyncio.create_task(close(), name=f"npipeline {self._node.id}")
            cancelled = await outwait(closing, lambda: self._node.run.forced)
            if error := closing.result() or cancelled:
                raise error

    async def close(self, error: BaseException | None) -> None:
        """Exit this node alone. A failure is final: what the node had buffered may be lost."""
        if not self._holding.entered:
            return
        leave = watched(self._node, lambda _: self._holding.exit(error))
        try:
            try:
                await leave(self._attempt(leave, "close"))
            except BaseException as closing_error:
                await self._holding.exit(error or closing_error)  # a watcher may have raised first
                raise
        except Exception as closing_error:
            note = "It was being closed, and may hold unsaved work, so no policy applies."
            raise blame(self._node, closing_error, note) from None

    def _attempt(self, call: Call, phase: Phase) -> Attempt:
        attempt = Attempt(self._node, call, self._node.run.context, NO_ITEM)
        attempt.phase = phase
        return attempt


def closing_order(nodes: list[Node]) -> Iterator[Node]:
    """Upstream first, the reverse of opening, so that a sink commits only if all before it closed."""
    for node in nodes:
        yield from closing_order(node.children)
        yield node


def gated(node: Node, call: Call) -> Call:
    """`call`, made only while the node is open."""

    async def gated_call(attempt: Attempt) -> Any:
        await node.life.ensure_open(attempt)
        with node.life.in_use():
            return await call(attempt)

    return gated_call
