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


class Waits:
    """The loop's pending futures whose meaning is known from the function that made them."""

    def __init__(self, activity: Activity) -> None:
        self.jobs: _Waits = {}
        self.sleeps: _Waits = {}
        self._turns: _Waits = {}
        self._activity = activity
        self._by_maker: dict[CodeType, _Waits] = {
            asyncio.wrap_future.__code__: self.jobs,  # every executor's jobs pass through it
            asyncio.sleep.__code__: self.sleeps,
            asyncio.Lock.acquire.__code__: self._turns,
            asyncio.Semaphore.acquire.__code__: self._turns,
        }

    def note(self, future: asyncio.Future[Any], maker: CodeType) -> None:
        waits = self._by_maker.get(maker)
        if waits is None:
            return
        waits[future] = wait = Wait()
        future.add_done_callback(waits.pop)
        if waits is self.sleeps:
            for call in self._activity.calls():
                call.sleeps += _is_part_of(wait, call)

    def skippable_from(self, sleep: Wait | None, last_skip: float) -> float:
        """The real moment from which the next timer may be skipped. `sleep` is its sleep, if any."""
        activity = self._activity
        calls = activity.calls()
        jobs = [job for job in self.jobs.values() if job.source is None]
        held_up = [wait for wait in self.sleeps.values() if activity.holds_up_an_item(wait)]
        if self._has_working_call([call for call in calls if call.source is None], bool(jobs)):
            return math.inf
        moments = [job.began + activity.idle_after for job in jobs]
        for call in calls:
            own_sleep = next((s for s in self.sleeps.values() if _is_part_of(s, call)), None)
            if own_sleep is not None:
                # A call that sleeps again and again may be polling, so it gets longer each time.
                if call.source is None or not held_up:
                    moments.append(own_sleep.began + LISTEN_SECONDS * 2 ** min(call.sleeps - 1, 16))
            elif call.source is not None:
                if not held_up:
                    moments += [call.began + activity.idle_after, last_skip + LISTEN_SECONDS]
                elif sleep is None or sleep in held_up:
                    moments.append(min(wait.began for wait in held_up) + LISTEN_SECONDS)
                else:
                    moments.append(call.began + activity.idle_after)
        return max(moments, default=0.0)

    def _has_working_call(self, calls: list[Wait], has_jobs: bool) -> bool:
        sleepers = {sleep.task for sleep in self.sleeps.values()}
        awake = {call.task for call in calls} - sleepers
        if any(call.task in sleepers for call in calls):
            awake -= {turn.task for turn in self._turns.values()}  # the sleeper may hold the lock
        return bool(awake or (calls and has_jobs))


def _is_part_of(sleep: Wait, call: Wait) -> bool:
    # A source that acknowledges is read in a task of its own.
    return sleep.task is call.task or (call.source is not None and sleep.source == call.source)
