"""Decides how a virtual loop may skip ahead although real work could be under way.

The loop cannot tell a socket that is about to answer from one that is merely open. So it asks who
waits: a call that is awake may be waiting for that socket, and one that sleeps is not. No skip
brings the timeout of a call that is awake any nearer.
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

# These wait for other tasks, through a future of their own. Which function does so depends on the Python.
_JOINS: tuple[Any, ...] = (
    asyncio.wait_for,
    asyncio.shield,
    asyncio.tasks._wait,  # type: ignore[attr-defined]
    getattr(asyncio.TaskGroup, "_aexit", asyncio.TaskGroup.__aexit__),
)
# Those of `asyncio.timeout`, and of `wait` and Python 3.11's `wait_for`.
_TIMEOUT_CALLBACKS = ("_on_timeout", "_release_waiter")
_TIMER_OWNER: contextvars.ContextVar[Wait] = contextvars.ContextVar("npipeline_timer_owner")


class Skip(NamedTuple):
    """From the real moment `allowed_from`, time may skip to `to`, if `held` are put off as far."""

    allowed_from: float
    to: float = math.inf
    held: Iterable[_Timer] = ()


def timer_context() -> contextvars.Context:
    """The context for a new timer, which remembers who set it."""
    context = contextvars.copy_context()
    context.run(_TIMER_OWNER.set, Wait(asyncio.current_task()))
    return context


def nearest_deadline(timers: Iterable[_Timer]) -> float | None:
    """When the first of the timeouts expires that were set for the caller's own work."""
    work = current_work()
    deadlines = (
        timer.when()
        for timer in timers
        if getattr(timer._callback, "__name__", None) in _TIMEOUT_CALLBACKS
        and (owner := timer._context.get(_TIMER_OWNER)) is not None
        and owner.work is work
    )
    return None if work is None else min(filter(math.isfinite, deadlines), default=None)


class Waits:
    """The loop's pending futures whose meaning is known from the function that made them."""

    def __init__(self, activity: Activity) -> None:
        self.jobs: _Waits = {}
        self._sleeps: _Waits = {}
        self._turns: _Waits = {}
        self._joins: _Waits = {}
        self._parents: dict[asyncio.Task[Any], asyncio.Task[Any] | None] = {}
        self._activity = activity
        self._by_maker: dict[CodeType, _Waits] = {
            asyncio.wrap_future.__code__: self.jobs,  # every executor's jobs pass through it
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

    def next_skip(self, timers: Iterable[_Timer], last_skip: float) -> Skip:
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
        held, free = self._sorted(timers, bool(working))
        if not free or (working and not held_up):
            return Skip(math.inf)
        timer = min(free)
        sleep = next((self._sleeps[a] for a in timer._args if self._is_sleep(a)), None)
        # An item that is held up may keep others waiting, for a lock or a connection. A timer
        # beside the work, such as `max_wait`, is skipped only if the work seems to have stopped.
        is_for_an_item = bool(held_up) and (sleep is None or sleep in held_up)
        held_up_since = min((wait.began for wait in held_up), default=0.0)

        def patience_for(wait: Wait, seconds: float) -> float:
            if is_for_an_item:
                return held_up_since + seconds
            return max(
                wait.began + activity.idle_after, 0 if held_up else last_skip + LISTEN_SECONDS
            )

        moments = [
            max(patience_for(wait, OVERTAKING_SECONDS), wait.began + OVERTAKING_SECONDS)
            for wait in [*working, *jobs]
        ]
        for call in calls:
            own_sleeps = [wait for wait in sleeps if wait.is_part_of(call)]
            if call.source is not None and not own_sleeps:
                moments.append(patience_for(call, LISTEN_SECONDS))
            elif own_sleeps and call not in working and not (call.source and held_up):
                moments.append(_after_listening(call, own_sleeps))
        return Skip(max(moments, default=0.0), timer.when(), held)

    def _sorted(self, timers: Iterable[_Timer], is_working: bool) -> tuple[list[Any], list[Any]]:
        """The timers that may be timeouts of real work, and the others."""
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
        """Whether a task or future waits for nothing but sleeps, its own or those of other tasks."""
        if isinstance(waited, asyncio.Task):
            return self._is_asleep(waited._fut_waiter)  # type: ignore[attr-defined]
        if waited in self._turns:
            # The one who has the turn is not known. It may be any that sleeps.
            return any(map(self._activity.holds_up_an_item, self._sleeps.values()))
        if isinstance(waited, asyncio.Future) and waited in self._joins:
            parent = self._joins[waited].task
            parts = [task for task, its_parent in self._parents.items() if its_parent is parent]
        else:
            parts = [part for part in getattr(waited, "_children", ()) if not part.done()]  # gather
        return all(map(self._is_asleep, parts)) if parts else self._is_sleep(waited)


def _after_listening(call: Wait, own_sleeps: list[Wait]) -> float:
    """A call that sleeps again and again may be polling, so real work gets longer each time."""
    if call.last_sleep not in own_sleeps:
        call.sleeps, call.last_sleep = call.sleeps + 1, own_sleeps[-1]
    return own_sleeps[-1].began + LISTEN_SECONDS * 2.0 ** min(call.sleeps - 1, 16)
