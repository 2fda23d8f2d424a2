"""Patches that last for a run. Runs that overlap share one, and the last to end removes it.

No patch knows which run made it: each finds the calling run through a context variable.
"""

from __future__ import annotations

import asyncio
import contextvars
import functools
import threading
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from npipeline.extend import Work, current_work
from pytest_npipeline._errors import InjectedCrash
from pytest_npipeline.adapters import INTERCEPTOR

_ABSENT = object()
_THREAD_WORK: contextvars.ContextVar[Work | None] = contextvars.ContextVar("work", default=None)


@dataclass
class _Shared:
    stack: ExitStack = field(default_factory=ExitStack)
    users: int = 0


_shared: dict[Hashable, _Shared] = {}
_lock = threading.RLock()


@contextmanager
def shared_patch(
    key: Hashable, make: Callable[[], AbstractContextManager[object]]
) -> Iterator[None]:
    """Hold the patch that `make` gives, unless one with this key is held already."""
    with _lock:
        if key not in _shared:
            patch = _Shared()
            patch.stack.enter_context(make())
            _shared[key] = patch
        patch = _shared[key]
        patch.users += 1
    try:
        yield
    finally:
        with _lock:
            patch.users -= 1
            if not patch.users:
                _shared.pop(key).stack.close()


def is_patched(key: Hashable) -> bool:
    return key in _shared


@contextmanager
def replaced(owner: Any, name: str, replacement: object) -> Iterator[None]:
    """Set an attribute of a class, a module or an instance, past any `__setattr__` of its own."""
    setter: Any = type if isinstance(owner, type) else object
    earlier = vars(owner).get(name, _ABSENT)
    setter.__setattr__(owner, name, replacement)
    try:
        yield
    finally:
        if vars(owner).get(name) is replacement:  # or else the run has set it itself
            if earlier is _ABSENT:
                setter.__delattr__(owner, name)
            else:
                setter.__setattr__(owner, name, earlier)


def work_of_caller() -> Work | None:
    """`current_work()`, also in a thread that a node started without copying its context."""
    return current_work() or _THREAD_WORK.get()


@contextmanager
def following_threads() -> Iterator[None]:
    """Make the threads and pool jobs that a run starts part of that run."""
    real_start, real_submit = threading.Thread.start, ThreadPoolExecutor.submit

    def start(thread: threading.Thread) -> None:
        if INTERCEPTOR.get() is not None:
            vars(thread)["run"] = _as_part_of_run(_ending_quietly(thread.run))
        real_start(thread)

    def submit(pool: ThreadPoolExecutor, job: Any, /, *args: Any, **kwargs: Any) -> Future[Any]:
        if INTERCEPTOR.get() is None:
            return real_submit(pool, job, *args, **kwargs)
        job = _as_part_of_run(job)
        with outside_the_run():  # a worker that starts now will serve others too
            return real_submit(pool, job, *args, **kwargs)

    with (
        replaced(threading.Thread, "start", start),
        replaced(ThreadPoolExecutor, "submit", submit),
    ):
        yield


@contextmanager
def following_tasks(
    loop: asyncio.AbstractEventLoop, note: Callable[[asyncio.Future[Any]], object]
) -> Iterator[None]:
    """Pass each task that is made on this loop to `note`, in the context of its maker."""
    earlier = loop.get_task_factory()

    def factory(loop: Any, coroutine: Any, **options: Any) -> Any:
        if earlier is None:
            task: Any = asyncio.Task(coroutine, loop=loop, **options)
        else:
            task = earlier(loop, coroutine, **options)
        note(task)
        return task

    loop.set_task_factory(factory)
    try:
        yield
    finally:
        loop.set_task_factory(earlier)


class Setting:
    """Sets a context variable for a block. Unlike a `contextmanager`, it lets frozen errors pass."""

    def __init__(self, variable: contextvars.ContextVar[Any], value: object) -> None:
        self._variable = variable
        self._value = value

    def __enter__(self) -> None:
        self._token = self._variable.set(self._value)

    def __exit__(self, *error: object) -> None:
        # A coroutine that is closed by the garbage collector is in another context by then.
        with suppress(ValueError):
            self._variable.reset(self._token)


def outside_the_run() -> Setting:
    """No call made in this block is intercepted."""
    return Setting(INTERCEPTOR, None)


def _as_part_of_run(function: Callable[..., Any]) -> Callable[..., Any]:
    # Only these two variables go along: in production the thread would see none of the user's.
    interceptor, work = INTERCEPTOR.get(), work_of_caller()

    def in_thread(*args: Any, **kwargs: Any) -> Any:
        with Setting(INTERCEPTOR, interceptor), Setting(_THREAD_WORK, work):
            return function(*args, **kwargs)

    return in_thread


def _ending_quietly(run: Callable[[], None]) -> Callable[[], None]:
    @functools.wraps(run)
    def quiet() -> None:
        with suppress(InjectedCrash):
            run()

    return quiet
