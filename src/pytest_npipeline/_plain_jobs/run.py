"""Makes one call of a plain job, with its faults, and ends what it leaves behind when it fails."""

from __future__ import annotations

import asyncio
import os
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import pytest

from pytest_npipeline._current import current_test, session_seed
from pytest_npipeline._errors import InjectedCrash, PipelineHangError
from pytest_npipeline._faults import Fault
from pytest_npipeline._interception.dependencies import Dependency
from pytest_npipeline._interception.injection import Injector
from pytest_npipeline._interception.patches import all_adapters, intercepting
from pytest_npipeline._interception.stack import call_job, is_users
from pytest_npipeline._interception.unseen import UnseenUses
from pytest_npipeline._interception.watcher import Callers
from pytest_npipeline._patching import is_in_a_run, shared_patch
from pytest_npipeline._plain_jobs.waiting import JobWatcher, patched_waits, pause
from pytest_npipeline._support.awaiting import awaited
from pytest_npipeline._sweep.job import JobRun
from pytest_npipeline._virtual_time.activity import Activity, ItemLimit, StallTimer, real_seconds
from pytest_npipeline._virtual_time.clocks import RunClock
from pytest_npipeline._virtual_time.driving import Blocked, Ending, let_tasks_finish, watchdog
from pytest_npipeline._virtual_time.passing_time import skipped_seconds

__tracebackhide__ = True

_T = TypeVar("_T")

# A trial may make this many more calls than the baseline run. Later calls do not count as progress, so an
# endless retry is reported as a hang.
_MOST_FURTHER_CALLS = 2000
_DEEPEST_COPY = 6


class ReturnedFailure(Exception):
    """A job that returns 0 with no fault has returned another integer."""


@dataclass(eq=False, kw_only=True)
class PlainRun(JobRun):
    """One call of a plain job. `raised` is what the call raised, even if that means success."""

    returned: Any = None
    raised: BaseException | None = None
    has_left_threads: bool = False


class _JobCallers(Callers):
    def copy(self, arguments: _T) -> _T:
        copied: _T = _copied(arguments, _DEEPEST_COPY)
        return copied


def _copied(value: Any, depth: int) -> Any:
    if depth and type(value) is dict:
        return {key: _copied(member, depth - 1) for key, member in list(value.items())}
    if depth and type(value) in (list, tuple, set):
        return type(value)(_copied(member, depth - 1) for member in list(value))
    return value


class LiveRun:
    """A call of a job that is about to be made. Make it with `run` or `run_async`, once.

    `baseline` is the same call's run with no fault, if that is known. In a trial, a run that
    fails is ended as its process would be.
    """

    def __init__(
        self,
        call: Callable[[], Any],
        faults: Sequence[Fault],
        dependencies: Sequence[Dependency],
        stall_timeout: float,
        baseline: PlainRun | None,
        *,
        is_in_trial: bool,
    ) -> None:
        self._call = call
        self._baseline = baseline
        self._is_in_trial = is_in_trial
        self._injector = Injector(faults, session_seed(), RunClock())
        self._watcher = JobWatcher(self._injector, dependencies, _JobCallers(), self._on_hang)
        self._injector.on_crash = self._watcher.cancel_tasks
        if not is_in_trial:
            self._watcher.unseen = UnseenUses(all_adapters(), lambda: "")
        self._activity = Activity(ItemLimit())
        self._stall = StallTimer(self._activity, stall_timeout)
        self._is_async = False
        self._hang_reason: str | None = None
        self._is_stalled = False
        self._returned: Any = None
        self._raised: BaseException | None = None
        self._leaked_tasks: list[str] = []
        self._has_crashed = False

    def run(self) -> PlainRun:
        with self._patched():
            with self._calling():
                self._returned = call_job(self._call)
            if self._ends_its_process():
                for _ in self._waiting_for_exit():
                    pause()
                self._watcher.abandon_now()
                for _ in self._ending_threads():
                    pause()
        return self._finished()

    async def run_async(self) -> PlainRun:
        self._is_async = True

        async def work() -> None:
            with self._calling():
                self._returned = await awaited(self._call())

        with self._patched():
            with self._watcher.using(asyncio.get_running_loop()):
                self._watcher.follow(task := asyncio.create_task(work()))
                await task
            await let_tasks_finish()
            if self._ends_its_process():
                await self._end_tasks()
                for _ in self._waiting_for_exit():
                    await asyncio.to_thread(pause)
                await self._watcher.abandon()
                for _ in self._ending_threads():
                    await asyncio.to_thread(pause)
            left = (task.get_coro() for task in self._watcher.tasks)  # type: ignore[attr-defined]
            self._leaked_tasks = sorted(getattr(each, "__qualname__", "") for each in left)
        return self._finished()

    @contextmanager
    def _patched(self) -> Iterator[None]:
        skipped = skipped_seconds()
        with intercepting(self._watcher), shared_patch("waits", patched_waits):
            yield
        self._injector.clock.skipped = skipped_seconds() - skipped

    def _calling(self) -> ExitStack:
        """Return the context manager for the call itself, which keeps the error that ends it."""
        stack = ExitStack()
        stack.push(self._keep_error)
        stack.enter_context(watchdog(self._stall.interval, self._is_blocked))
        stack.enter_context(self._watcher.active())
        return stack

    def _keep_error(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        self._raised, self._has_crashed = error, self._injector.crash is not None
        if isinstance(error, KeyboardInterrupt | pytest.exit.Exception):
            return False
        if error is not None and error is getattr(current_test(), "timeout", None):
            return False
        was_stopped = self._has_crashed or self._hang_reason is not None
        return was_stopped or not (self._is_async and isinstance(error, asyncio.CancelledError))

    def _is_blocked(self) -> bool:
        expected = 0 if self._baseline is None else len(self._baseline.all_calls)
        count = len(self._watcher.calls)
        self._activity.progress = (
            min(count, expected + _MOST_FURTHER_CALLS) if self._is_in_trial else count
        )
        if not self._stall.expired():
            return False
        self._is_stalled = True
        self._hang_reason = self._hang_reason or (
            f"the job has made no progress for {self._stall.timeout:g} real seconds. Look for an "
            "endless retry or wait."
        )
        # An error that is raised outside the job's tasks would end the test's own loop.
        if self._is_async and not is_in_a_run():
            self._watcher.cancel_tasks()
            return False
        return True

    def _on_hang(self, reason: str) -> None:
        self._hang_reason = self._hang_reason or reason
        if not self._is_async:
            raise Blocked
        self._watcher.cancel_tasks()

    def _error(self) -> BaseException | None:
        if self._has_crashed:
            return self._injector.crash
        if self._hang_reason is not None:
            return PipelineHangError(self._hang_reason, _last_line(self._raised))
        if self._raised is not None:
            return None if _is_successful_exit(self._raised) else self._raised
        expected = None if self._baseline is None else self._baseline.returned
        if is_integer(expected) and expected == 0 and is_integer(self._returned) and self._returned:
            return ReturnedFailure(f"The job returned {self._returned}.")
        return None

    def _ends_its_process(self) -> bool:
        return self._is_in_trial and self._error() is not None

    async def _end_tasks(self) -> None:
        loop = asyncio.get_running_loop()
        self._watcher.cancel_tasks()
        if tasks := [task for task in self._watcher.tasks if task.get_loop() is loop]:
            await asyncio.wait(tasks, timeout=self._stall.timeout)

    def _waiting_for_exit(self) -> Iterator[None]:
        """Yield while the process would wait for its threads. After a crash, they all must end first."""
        if self._has_crashed:
            yield from self._while(self._watcher.running_threads)
        elif self._hang_reason is None and not (self._baseline and self._baseline.has_left_threads):
            yield from self._while(self._threads_that_keep_the_process)
            if self._threads_that_keep_the_process():
                self._is_stalled = True
                self._hang_reason = (
                    "the job has failed, but a thread that it started goes on, so its process "
                    "would never exit."
                )
                self._raised = None

    def _ending_threads(self) -> Iterator[None]:
        """End the threads that a failed run has left, as a crash does, and yield until they are gone."""
        if not self._has_crashed and self._watcher.running_threads():
            self._injector.crash = InjectedCrash("The job has failed, and its process has ended.")
            yield from self._while(self._watcher.running_threads)

    def _threads_that_keep_the_process(self) -> list[object]:
        running = self._watcher.running_threads()
        return [
            each for each in running if not (isinstance(each, threading.Thread) and each.daemon)
        ]

    def _while(self, condition: Callable[[], object]) -> Iterator[None]:
        # If the run has already waited for the whole timeout, its threads get only a moment more.
        deadline = real_seconds() + (
            self._stall.interval if self._is_stalled else self._stall.timeout
        )
        while condition() and real_seconds() < deadline:
            yield

    def _finished(self) -> PlainRun:
        watcher, error = self._watcher, self._error()
        if self._injector.misuse is not None:
            raise self._injector.misuse
        hang = error if isinstance(error, PipelineHangError) else None
        return PlainRun(
            injector=self._injector,
            all_calls=watcher.calls,
            ending=Ending(error, hang, stalled=self._is_stalled and hang is not None),
            error=error,
            leaked_tasks=self._leaked_tasks if error is None else [],
            dependency_names=[each.name for each in watcher.dependencies if each.is_named],
            unseen=[] if watcher.unseen is None else list(watcher.unseen.found),
            seed=session_seed(),
            returned=self._returned,
            raised=error if hang is not None or self._has_crashed else self._raised,
            has_left_threads=bool(self._threads_that_keep_the_process()),
        )


def is_integer(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)


def _is_successful_exit(error: BaseException) -> bool:
    if isinstance(error, SystemExit):
        return error.code in (None, 0)
    # click and Typer raise this inside a command, and turn it into `SystemExit` further out.
    is_clicks = any(cls.__name__ == "Exit" for cls in type(error).__mro__)
    return is_clicks and getattr(error, "exit_code", None) == 0


def _last_line(error: BaseException | None) -> tuple[str, ...]:
    """Return the job's line at which the error was raised, if there is one."""
    frames = traceback.walk_tb((error and error.__traceback__) or None)
    lines = [(frame.f_code.co_filename, line) for frame, line in frames if is_users(frame)]
    return tuple(map(short_line, lines[-1:]))


def short_line(line: tuple[str, int]) -> str:
    return f"{os.path.basename(line[0])}:{line[1]}"
