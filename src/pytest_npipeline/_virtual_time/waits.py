"""Decides how far a virtual loop may skip ahead while real work could be under way.

The loop cannot tell a socket that is about to answer from one that is merely open, so it looks at
who is waiting. A call that is awake may be waiting for that socket, but a sleeping call is not. No
skip brings the timeout of a call that is awake any nearer.
"""

from __future__ import annotations

import asyncio
import contextvars
import math
from collections.abc import Iterable
from types import CodeType
from typing import Any, NamedTuple, TypeAlias

from npipeline.extend import current_work
from pytest_npipeline._virtual_time.activity import (
    LISTEN_SECONDS,
    OVERTAKING_SECONDS,
    Activity,
    Wait,
)

_Waits: TypeAlias = dict[asyncio.Future[Any], Wait]
_Timer: TypeAlias = Any
"""An `asyncio.TimerHandle`, whose private fields are read."""

# These functions wait for other tasks through a future of their own. The list covers several
# versions of Python.
_JOINS: tuple[Any, ...] = (
    asyncio.wait_for,
    asyncio.shield,
    asyncio.tasks._wait,  # type: ignore[attr-defined]
    getattr(asyncio.TaskGroup, "_aexit", asyncio.TaskGroup.__aexit__),
)
# These are the timer callbacks of `asyncio.timeout`, and of `wait` and Python 3.11's `wait_for`.
_TIMEOUT_CALLBACKS = ("_on_timeout", "_release_waiter")
_TIMER_OWNER: contextvars.ContextVar[Wait] = contextvars.ContextVar("npipeline_timer_owner")


class TimeSkip(NamedTuple):
    """From the real time `allowed_from`, the clock may skip to `to`, if the `held` timers move as far."""

    allowed_from: float
    to: float = math.inf
    held: Iterable[_Timer] = ()


def timer_context() -> contextvars.Context:
    """Return the context for a new timer, which records who set the timer."""
    context = contextvars.copy_context()
    context.run(_TIMER_OWNER.set, Wait(asyncio.current_task()))
    return context


def nearest_deadline(timers: Iterable[_Timer]) -> float | None:
    """Return the time of the earliest timeout that was set for the caller's own work."""
    work, task = current_work(), asyncio.current_task()
    deadlines = (
        timer.when()
        for timer in timers
        if getattr(timer._callback, "__name__", None) in _TIMEOUT_CALLBACKS
        and (owner := timer._context.get(_TIMER_OWNER)) is not None
        and (owner.task is task if work is None else owner.work is work)
    )
    return min(filter(math.isfinite, deadlines), default=None)


class Waits:
    """Tracks the loop's pending futures whose meaning is known from the function that made them."""

    def __init__(self, activity: Activity) -> None:
        self.jobs: _Waits = {}
        self._sleeps: _Waits = {}
        self._turns: _Waits = {}
        self._joins: _Waits = {}
        self._parents: dict[asyncio.Task[Any], asyncio.Task[Any] | None] = {}
        self._activity = activity
        self._by_maker: dict[CodeType, _Waits] = {
            # The jobs of every executor pass through `wrap_future`.
            asyncio.wrap_future.__code__: self.jobs,
            asyncio.sleep.__code__: self._sleeps,
            asyncio.Lock.acquire.__code__: self._turns,
            asyncio.Semaphore.acquire.__code__: self._turns,
            **{join.__code__: self._joins for join in _JOINS},
        }

    def note_task(self, task: asyncio.Task[Any]) -> None:
        self._parents[task] = asyncio.current_task(task.get_loop())
        task.add_done_callback(self._parents.pop)

    def note_future(self, future: asyncio.Future[Any], maker: CodeType) -> None:
        if (waits := self._by_maker.get(maker)) is not None:
            waits[future] = Wait(asyncio.current_task(future.get_loop()))
            future.add_done_callback(waits.pop)

    def next_skip(self, timers: Iterable[_Timer], last_skip: float) -> TimeSkip:
        activity, sleeps = self._activity, list(self._sleeps.values())
        calls = activity.calls()
        jobs = [job for job in self.jobs.values() if job.source is None]
        working = [
            call
            for call in calls
            if call.source is None
            and (not self._is_asleep(call.task) or any(job.is_part_of(call) for job in jobs))
        ]
        held_up = [
            sleep
            for sleep in sleeps
            if activity.holds_up_an_item(sleep) and not any(map(sleep.is_part_of, working))
        ]
        held, free = self._split_timers(timers, bool(working))
        if not free or (working and not held_up):
            return TimeSkip(math.inf)
        timer = min(free)
        sleep = next((self._sleeps[a] for a in timer._args if self._is_sleep(a)), None)
        # A delayed item may keep others waiting, for a lock or a connection. Any other timer, such
        # as `max_wait`, is skipped only if the real work seems to have stopped.
        is_for_an_item = bool(held_up) and (sleep is None or sleep in held_up)
        held_up_since = min((wait.began for wait in held_up), default=0.0)

        def allowed_after(wait: Wait, seconds: float) -> float:
            if is_for_an_item:
                return held_up_since + seconds
            return max(
                wait.began + activity.idle_after, 0 if held_up else last_skip + LISTEN_SECONDS
            )

        moments = [
            max(allowed_after(wait, OVERTAKING_SECONDS), wait.began + OVERTAKING_SECONDS)
            for wait in [*working, *jobs]
        ]
        for call in calls:
            own_sleeps = [wait for wait in sleeps if wait.is_part_of(call)]
            if call.source is not None and not own_sleeps:
                moments.append(allowed_after(call, LISTEN_SECONDS))
            elif own_sleeps and call not in working and not (call.source and held_up):
                moments.append(_after_listening(call, own_sleeps))
        return TimeSkip(max(moments, default=0.0), timer.when(), held)

    def _split_timers(
        self, timers: Iterable[_Timer], is_working: bool
    ) -> tuple[list[Any], list[Any]]:
        """Return the timers that may be timeouts of real work, and then the other timers."""
        sleeping_sources = {sleep.source for sleep in self._sleeps.values()}
        held: list[_Timer] = []
        free: list[_Timer] = []
        for timer in timers:
            if not timer.cancelled():
                owner = timer._context.get(_TIMER_OWNER)
                is_read = owner is not None and owner.source not in (None, *sleeping_sources)
                is_awake = is_working and (owner is None or not self._is_asleep(owner.task))
                (held if is_read or is_awake else free).append(timer)
        return held, free

    def _is_sleep(self, value: object) -> bool:
        return isinstance(value, asyncio.Future) and value in self._sleeps

    def _is_asleep(self, waited: object) -> bool:
        """Return whether a task or future waits only for sleeps, its own or those of other tasks."""
        if isinstance(waited, asyncio.Task):
            return self._is_asleep(waited._fut_waiter)  # type: ignore[attr-defined]
        if waited in self._turns:
            # We do not know who holds the lock or semaphore, so it may be any task that sleeps.
            return any(map(self._activity.holds_up_an_item, self._sleeps.values()))
        if isinstance(waited, asyncio.Future) and waited in self._joins:
            parent = self._joins[waited].task
            parts = [task for task, its_parent in self._parents.items() if its_parent is parent]
        else:
            # The future of `gather` has these.
            parts = [part for part in getattr(waited, "_children", ()) if not part.done()]
        return all(map(self._is_asleep, parts)) if parts else self._is_sleep(waited)


def _after_listening(call: Wait, own_sleeps: list[Wait]) -> float:
    """Return the real time from which a call's sleep may be skipped.

    A call that sleeps again and again may be polling, so the real work gets longer each time.
    """
    if call.last_sleep not in own_sleeps:
        call.sleeps, call.last_sleep = call.sleeps + 1, own_sleeps[-1]
    return own_sleeps[-1].began + LISTEN_SECONDS * 2.0 ** min(call.sleeps - 1, 16)
