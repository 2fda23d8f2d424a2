"""Installs the patches of a run: on client libraries, dependencies, threads and tasks."""

from __future__ import annotations

import asyncio
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any

from npipeline.extend import is_transient as is_transient_for_a_policy
from pytest_npipeline._current import current_test
from pytest_npipeline._errors import InjectedCrash, chain
from pytest_npipeline._interception.adapters import ADAPTERS
from pytest_npipeline._interception.call import NamedOperation
from pytest_npipeline._interception.discovery import FakeRules
from pytest_npipeline._interception.fakes import watching, watching_part
from pytest_npipeline._interception.unseen import noticing
from pytest_npipeline._interception.watcher import CallWatcher
from pytest_npipeline._patching import Setting, outside_the_run, replaced, shared_patch
from pytest_npipeline.adapters import INTERCEPTOR, Adapter


def all_adapters() -> list[Adapter]:
    """Return the built-in adapters, and those of the running test's plugins and `conftest.py` files."""
    test = current_test()
    answers = [] if test is None else test.item.ihook.pytest_npipeline_adapters()
    return [*ADAPTERS, *(adapter for answer in answers for adapter in answer)]


def adapters_in_use() -> list[Adapter]:
    return [adapter for adapter in all_adapters() if sys.modules.get(adapter.module) is not None]


def is_transient(error: BaseException) -> bool:
    """Return whether the error, or one that it was raised from, says that a service was unreachable."""
    adapters = adapters_in_use()
    return any(
        isinstance(link, ConnectionError | TimeoutError)
        or is_transient_for_a_policy(link)
        or any(adapter.is_transient(link) for adapter in adapters)
        for link in chain(error)
    )


@contextmanager
def intercepting(watcher: CallWatcher) -> Iterator[None]:
    """Patch threads, the client libraries and the watcher's dependencies for one run.

    Only the calls made under `watcher.active()` are intercepted. A library that the run imports is
    patched as soon as that import ends.
    """
    with ExitStack() as patches:

        def patch(adapter: Adapter) -> None:
            if not watcher.is_over:
                key = (adapter.module, adapter.dependency)
                patches.enter_context(shared_patch(key, adapter.patch))

        patches.callback(setattr, watcher, "is_over", True)
        patches.enter_context(shared_patch("threads", _following_threads))
        for adapter in adapters_in_use():
            patch(adapter)
        sys.meta_path.insert(0, finder := _PatchOnImport(all_adapters(), patch))
        patches.callback(_remove_finder, finder)
        for dependency in watcher.dependencies:
            patches.enter_context(watching(dependency, watcher.dependencies))
        if watcher.dependencies:
            _watch_around_dependencies(watcher, patches)
        if watcher.unseen is not None:
            patches.enter_context(noticing(watcher.unseen))
        yield


def _watch_around_dependencies(watcher: CallWatcher, patches: ExitStack) -> None:
    """Watch the fakes that a dependency returns, and the calls inside one that is not a fake itself."""
    named = [each for each in watcher.dependencies if each.is_named]
    rules = FakeRules(all_adapters(), named)
    watched = {id(each.subject): each.subject for each in watcher.dependencies}

    def watch_reply(operation: NamedOperation, reply: object) -> None:
        if id(reply) not in watched and not watcher.is_over and rules.is_tests_own(reply):
            watched[id(reply)] = reply
            path = "" if operation.method == operation.dependency else operation.method
            patches.enter_context(watching_part(reply, operation.named, path))

    watcher.on_reply = watch_reply
    # These calls are watched if the test does not name the object, so naming it must not hide them.
    watcher.wrappers = {each for each in named if not rules.is_fake(each.target)}


class _PatchOnImport:
    """A finder that lets the other finders load a client library, and then has it patched."""

    def __init__(self, adapters: list[Adapter], patch: Callable[[Adapter], None]) -> None:
        self._adapters = adapters
        self._patch = patch

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        adapters = [adapter for adapter in self._adapters if adapter.module == name]
        if not adapters or self not in sys.meta_path:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (each.find_spec(name, path, target) for each in later)), None)
        if spec is None or (loader := spec.loader) is None:
            return spec

        def exec_module(module: ModuleType) -> None:
            spec.loader = module.__loader__ = loader
            loader.exec_module(module)
            for adapter in adapters:
                self._patch(adapter)

        stand_in: Any = SimpleNamespace(create_module=loader.create_module, exec_module=exec_module)
        spec.loader = stand_in
        return spec


def _remove_finder(finder: _PatchOnImport) -> None:
    with suppress(ValueError):  # The job may have replaced the list.
        sys.meta_path.remove(finder)


@contextmanager
def _following_threads() -> Iterator[None]:
    """Make the threads and pool jobs that a run starts part of that run."""
    real_start, real_submit = threading.Thread.start, ThreadPoolExecutor.submit

    def start(thread: threading.Thread) -> None:
        if INTERCEPTOR.get() is not None:
            vars(thread)["run"] = _as_part_of_run(_ending_quietly(thread.run))
        if (watcher := CallWatcher.current()) is not None:
            watcher.threads.add(thread)
        real_start(thread)

    def submit(pool: ThreadPoolExecutor, job: Any, /, *args: Any, **kwargs: Any) -> Future[Any]:
        if INTERCEPTOR.get() is None:
            return real_submit(pool, job, *args, **kwargs)
        job = _as_part_of_run(job)
        with outside_the_run():  # A worker thread that starts now will serve other runs too.
            future = real_submit(pool, job, *args, **kwargs)
        if (watcher := CallWatcher.current()) is not None:
            watcher.threads.add(future)
            future.add_done_callback(watcher.threads.discard)
        return future

    with (
        replaced(threading.Thread, "start", start),
        replaced(ThreadPoolExecutor, "submit", submit),
    ):
        yield


@contextmanager
def following_tasks(loop: asyncio.AbstractEventLoop) -> Iterator[None]:
    """Add each task that a run starts on this loop to its watcher's `tasks`, until the task ends."""
    earlier = loop.get_task_factory()

    def factory(loop: Any, coroutine: Any, **options: Any) -> Any:
        if earlier is None:
            task: Any = asyncio.Task(coroutine, loop=loop, **options)
        else:
            task = earlier(loop, coroutine, **options)
        if (watcher := CallWatcher.current()) is not None:
            watcher.follow(task)
        return task

    loop.set_task_factory(factory)
    try:
        yield
    finally:
        loop.set_task_factory(earlier)


def _ending_quietly(run: Callable[[], None]) -> Callable[[], None]:
    @functools.wraps(run)
    def quiet() -> None:
        with suppress(InjectedCrash):
            run()

    return quiet


def _as_part_of_run(function: Callable[..., Any]) -> Callable[..., Any]:
    # The whole context is not copied, because in production the thread would not see the user's
    # context variables.
    watcher = INTERCEPTOR.get()
    owner = CallWatcher.around()
    caller = nullcontext() if owner is None else owner.callers.carry_to_thread()
    unseen = None if owner is None else owner.unseen

    def in_thread(*args: Any, **kwargs: Any) -> Any:
        with (
            Setting(INTERCEPTOR, watcher),
            caller,
            unseen.in_this_thread() if unseen else nullcontext(),
        ):
            return function(*args, **kwargs)

    return in_thread
