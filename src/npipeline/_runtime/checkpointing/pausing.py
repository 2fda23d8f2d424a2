"""Decides when a checkpoint is due, and keeps every item still while one is taken.

The sources pause first. The items under way move on until each is finished, is part of a node's state, or
waits behind a backoff. So a checkpoint seldom has to store an item. If that takes too long, we close a
*gate*: every task stops after its current item, and the checkpoint stores the items that are queued.
"""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Awaitable, Callable
from typing import Protocol

from npipeline._runtime.core.activity import resting
from npipeline._runtime.core.pacing import ANY_STRIDE
from npipeline._runtime.core.tasks import start_task
from npipeline._runtime.nodes.run import Run
from npipeline._storage.checkpoint import Checkpoint

# A timed checkpoint waits for this share of the interval for the queues to empty.
_SHARE_FOR_DRAINING = 0.1


class Taker(Protocol):
    """The object that takes the checkpoint once no item is moving."""

    def can_store_queues(self) -> bool: ...

    def counts(self) -> object: ...

    async def take(self, *, is_last: bool) -> None: ...

    async def acknowledge(self) -> None: ...


class Pauser:
    """Pauses the run for each checkpoint, and always lets it go on again, even after an error."""

    def __init__(self, checkpoint: Checkpoint, run: Run, taker: Taker) -> None:
        assert run.job_state is not None
        assert run.activity is not None
        self._checkpoint = checkpoint
        self._run = run
        self._taker = taker
        self._job_state = run.job_state
        self._activity = run.activity
        self._items_since = 0
        self._sources_may_go = asyncio.Event()
        self._sources_may_go.set()
        self._is_over = False
        self._counts: object = None
        run.pacer.source_hooks.append(self._hold_source)

    async def keep_taking(self, abandon_flow: Callable[[], None]) -> None:
        """Take checkpoints until `end` is called. An idle run takes none.

        A stop does not wait for a backoff to end. Once a checkpoint holds the waiting items, `abandon_flow`
        is called to cancel the run's tasks.
        """
        run, requested, every = self._run, self._job_state.requested, self._checkpoint.every
        run.on_stop.add(requested.set)
        while not self._is_over:
            patience = every
            if not requested.is_set():
                await _first_of(self._activity.moved.wait, requested.wait)
            if not requested.is_set() and not run.stop.cancelled:
                await _first_of(functools.partial(run.clock.sleep, every), requested.wait)
                patience = every if requested.is_set() else every * _SHARE_FOR_DRAINING
            if not self._is_over and await self._pause_and_take(patience, abandon_flow):
                await self._taker.acknowledge()

    def end(self) -> None:
        self._is_over = True
        self._job_state.requested.set()

    async def _hold_source(self, items: int) -> int:
        """Count a source's latest `items`, wait out any checkpoint, and return how many more it may give."""
        self._items_since += items
        every = self._checkpoint.every_items
        if every is not None and self._items_since >= every:
            self._sources_may_go.clear()
            self._job_state.requested.set()
        if not self._sources_may_go.is_set():
            await resting(self._sources_may_go.wait(), is_timed=True)
        self._activity.moved.set()
        return ANY_STRIDE if every is None else every - self._items_since

    async def _pause_and_take(self, patience: float, abandon_flow: Callable[[], None]) -> bool:
        """Pause the run, try to take a checkpoint, and return whether one was taken."""
        run, activity, job_state = self._run, self._activity, self._job_state
        self._sources_may_go.clear()
        run.pacer.interrupt()
        try:
            await self._bring_to_rest(patience)
            job_state.requested.clear()
            activity.moved.clear()
            self._items_since = 0
            left = job_state.left_for_resume
            if (
                self._is_over
                or any(objects() for objects in job_state.objections.values())
                or (left and not self._taker.can_store_queues())
            ):
                if left:
                    job_state.must_drain.set()
                return False
            activity.freeze()
            is_last = run.stop.cancelled and activity.parked > left
            if left and not is_last:
                # Sinks first finish their items, for which they may need this checkpoint. So we take
                # checkpoints until no count changes between two of them.
                before, self._counts = self._counts, self._taker.counts()
                is_last = before == self._counts
                job_state.requested.set()
            await self._taker.take(is_last=is_last)
            if is_last:
                activity.is_abandoned = self._is_over = run.stopped_early = True
                abandon_flow()
            return True
        finally:
            activity.thaw()
            activity.open_gate()
            self._sources_may_go.set()

    async def _bring_to_rest(self, patience: float) -> None:
        """Wait until no item moves. This returns at that very moment, with no further await."""
        run, activity = self._run, self._activity

        async def close_gate_in_time() -> None:
            await run.clock.sleep(patience)
            activity.close_gate()
            run.pacer.interrupt()

        await _first_of(self._until_at_rest, close_gate_in_time)
        await self._until_at_rest()
        if activity.is_gate_closed and not self._taker.can_store_queues():
            activity.open_gate()
            await self._until_at_rest()

    async def _until_at_rest(self) -> None:
        """Wait until every task is waiting, and no stream node is in the middle of an item."""
        while True:
            await self._activity.until_still()
            task_states = [
                task_state for task_state in self._activity.task_states if task_state.in_mid_step
            ]
            if not task_states:
                return
            for task_state in task_states:
                task_state.hurry()


async def _first_of(*waits: Callable[[], Awaitable[object]]) -> None:
    tasks = [start_task(wait, "checkpoint") for wait in waits]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
