"""Starting tasks, waiting for work that cannot be interrupted, and calling code in threads."""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import Awaitable, Callable
from concurrent.futures import Executor
from typing import Any, TypeVar

T = TypeVar("T")


def start_task(work: Callable[[], Awaitable[T]], name: str) -> asyncio.Task[T]:
    """A task that begins only after the caller has gone on, under an eager task factory too."""
    created = False

    async def begin() -> T:
        if not created:
            await asyncio.sleep(0)
        return await work()

    task = asyncio.create_task(begin(), name=f"npipeline {name}")
    created = True
    return task


async def error_of(work: Awaitable[object]) -> BaseException | None:
    """What `work` raised, as a value: a task that raises `SystemExit` would stop the whole loop."""
    try:
        await work
    except BaseException as error:
        return error
    return None


async def outwait(
    work: asyncio.Future[Any], may_interrupt: Callable[[], bool] = lambda: False
) -> asyncio.CancelledError | None:
    """Wait for `work` even if cancelled. Returns the cancellation, for the caller to raise."""
    cancelled = None
    while not work.done():
        try:
            await asyncio.wait([work])
        except asyncio.CancelledError as error:
            cancelled = error
            if may_interrupt():
                work.cancel()
    return cancelled


async def in_thread(threads: Executor, function: Callable[..., T], *arguments: Any) -> T:
    """Call `function` in one of `threads`. A cancellation waits for it, since nothing can stop it."""

    def work() -> tuple[Any, BaseException | None]:
        # Errors come back as values: asyncio replaces some of them, and refuses StopIteration.
        try:
            return function(*arguments), None
        except BaseException as error:
            return None, error

    job = asyncio.get_running_loop().run_in_executor(threads, contextvars.copy_context().run, work)
    if cancelled := await outwait(job):
        raise cancelled
    result: T
    result, error = job.result()
    if error is not None:
        raise error
    return result
