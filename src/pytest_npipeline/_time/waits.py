"""Decides when a virtual loop may skip to its next timer although real work could be under way.

The loop cannot tell a socket that is about to answer from one that is merely open. So it asks who
waits: a call that is awake may be waiting for that socket, and one that sleeps is not.
"""

from __future__ import annotations

import asyncio
import math
from types import CodeType
from typing import Any, TypeAlias

from pytest_npipeline._time.activity import LISTEN_SECONDS, Activity, Wait

_Waits: TypeAlias = dict[asyncio.Future[Any], Wait]
# These wait for other tasks, through a future of their own. Which function does so depends on the Python.
_JOINS: tuple[Any, ...] = (
    asyncio.wait_for,
    asyncio.shield,
    asyncio.tasks._wait,  # type: ignore[attr-defined]
    getattr(asyncio.TaskGroup, "_aexit", asyncio.TaskGroup.__aexit__),
)


class Waits:
    """The loop's pending futures whose meaning is known from the function that made them."""

    def __init__(self, activity: Activity) -> None:
        self.jobs: _Waits = {}
        self.sleeps: _Waits = {}
        self._turns: _Waits = {}
        self._joins: _Waits = {}
        self._parents: dict[asyncio.Task[Any], asyncio.Task[Any] | None] = {}
        self._activity = activity
        self._by_maker: dict[CodeType, _Waits] = {
            asyncio.wrap_future.__code__: self.jobs,  # every executor's jobs pass through it
            asyncio.sleep.__code__: self.sleeps,
            asyncio.Lock.acquire.__code__: self._turns,
            asyncio.Semaphore.acquire.__code__: self._turns,
            **{join.__code__: self._joins for join in _JOINS},
        }

    def note_task(self, task: asyncio.Task[Any]) -> None:
        self._parents[task] = asyncio.current_task()
        task.add_done_callback(self._parents.pop)

    def note(self, future: asyncio.Future[Any], maker: CodeType) -> None:
        waits = self._by_maker.get(maker)
        if waits is None:
            return
        waits[future] = Wait()
        future.add_done_callback(waits.pop)

    def skippable_from(self, sleep: Wait | None, last_skip: float) -> float:
        """The real moment from which the next timer may be skipped. `sleep` is its sleep, if any."""
        activity = self._activity
        calls = activity.calls()
        jobs = [job for job in self.jobs.values() if job.source is None]
        held_up = [wait for wait in self.sleeps.values() if activity.holds_up_an_item(wait)]
        moments = [job.began + activity.idle_after for job in jobs]
        for call in calls:
            own_sleeps = [wait for wait in self.sleeps.values() if wait.is_part_of(call)]
            # A call that sleeps again and again may be polling, so it gets longer each time.
            if own_sleeps and call.last_sleep not in own_sleeps:
                call.sleeps, call.last_sleep = call.sleeps + 1, own_sleeps[-1]
            listening = LISTEN_SECONDS * 2 ** min(call.sleeps - 1, 16)
            if call.source is None:
                if jobs or not self._is_asleep(call.task):
                    return math.inf
                moments += [wait.began + listening for wait in own_sleeps]
            elif own_sleeps:
                moments += [] if held_up else [wait.began + listening for wait in own_sleeps]
            elif not held_up:
                moments += [call.began + activity.idle_after, last_skip + LISTEN_SECONDS]
            elif sleep is None or sleep in held_up:
                moments.append(min(wait.began for wait in held_up) + LISTEN_SECONDS)
            else:
                moments.append(call.began + activity.idle_after)
        return max(moments, default=0.0)

    def _is_asleep(self, waited: object) -> bool:
        """Whether a task or future waits for nothing but sleeps, its own or those of other tasks."""
        if isinstance(waited, asyncio.Task):
            return self._is_asleep(waited._fut_waiter)  # type: ignore[attr-defined]
        if waited in self._turns:
            # The one who has the turn is not known. It may be any that sleeps.
            return any(map(self._activity.holds_up_an_item, self.sleeps.values()))
        if isinstance(waited, asyncio.Future) and waited in self._joins:
            parent = self._joins[waited].task
            parts = [task for task, its_parent in self._parents.items() if its_parent is parent]
        else:
            parts = [part for part in getattr(waited, "_children", ()) if not part.done()]  # gather
        return all(map(self._is_asleep, parts)) if parts else waited in self.sleeps
