"""Keeps a worker's sync code in the thread that the executor gave it, with no event loop there.

Such code may call `asyncio.run`, set an alarm or ask Dask for its worker, as in any other task.
"""

from __future__ import annotations

import asyncio
import queue
from collections.abc import Callable, Coroutine
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextvars import copy_context
from typing import Any, TypeVar

T = TypeVar("T")


class _Home(Executor):
    """Runs its jobs one at a time, in the thread that takes them from `jobs`."""

    def __init__(self) -> None:
        self.jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()

    def submit(self, function: Callable[..., T], /, *arguments: Any, **keywords: Any) -> Future[T]:
        future: Future[T] = Future()

        def job() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function(*arguments, **keywords))
                except BaseException as error:
                    future.set_exception(error)

        self.jobs.put(job)
        return future


def run_beside(main: Callable[[Executor], Coroutine[Any, Any, T]]) -> T:
    """Run `main(home)` on a loop in another thread, while this one does what is submitted to `home`."""
    home = _Home()

    def run_loop() -> T:
        try:
            with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
                return runner.run(main(home))
        finally:
            home.jobs.put(None)

    with ThreadPoolExecutor(1, "npipeline worker") as other:
        result = other.submit(copy_context().run, run_loop)
        while (job := home.jobs.get()) is not None:
            job()
        return result.result()
