"""Hands each call that a test makes of its plain job to the test's trial."""

from __future__ import annotations

import functools
import inspect
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import pytest

from npipeline import ConfigurationError
from pytest_npipeline._current import CurrentTest
from pytest_npipeline._interception.dependencies import Dependency
from pytest_npipeline._interception.discovery import FakeRules
from pytest_npipeline._interception.patches import all_adapters
from pytest_npipeline._patching import Setting, is_in_a_run
from pytest_npipeline._plain_jobs import arguments
from pytest_npipeline._plain_jobs.input_files import with_input_files
from pytest_npipeline._plain_jobs.job import PlainJob, PlainOutcome
from pytest_npipeline._plain_jobs.redirection import copy_of, redirected
from pytest_npipeline._support.awaiting import finish_now
from pytest_npipeline._support.objects import reachable
from pytest_npipeline._sweep.fake_state import DataSnapshot
from pytest_npipeline._sweep.marker import JobOptions
from pytest_npipeline._sweep.trial import JobStart

__tracebackhide__ = True

_IS_IN_TRIAL = ContextVar("npipeline_is_in_trial", default=False)
"""This is set from a job's first run to its last, because an invariant may call the job too."""


class MarkedJob:
    """The job that the marker names, during one execution of a test."""

    def __init__(self, test: CurrentTest, options: JobOptions) -> None:
        """Raise `ConfigurationError` if an argument of the marker is wrong."""
        self._test = test
        self._function, self._owner = arguments.find_job(options.job)
        self._real = copy_of(self._function)
        self._watch = arguments.read_watch(options.watch)
        self._recover = arguments.find_hook("recover", options.recover)
        self._invariant = arguments.find_hook("invariant", options.invariant)
        self._was_called = False
        self._verdict: BaseException | None = None
        test.job_path = _installed_path(inspect.unwrap(self._function).__module__ or "")

    @contextmanager
    def active(self) -> Iterator[None]:
        """Return the context manager for the test's body. It fails a test that never calls the job."""
        is_async = inspect.iscoroutinefunction(self._real)
        try:
            with redirected(self._function, self._call_async if is_async else self._call):
                yield
        except (Exception, SystemExit, pytest.fail.Exception):
            if self._verdict is None:
                raise
        # What ended the trial may have been caught on its way out, as by click's `CliRunner`.
        if isinstance(self._verdict, ConfigurationError):
            raise pytest.fail.Exception(str(self._verdict), pytrace=False) from None
        if self._verdict is not None:
            raise self._verdict
        if not self._was_called:
            raise pytest.fail.Exception(
                f"@pytest.mark.explore: the test never called its job, {self._function.__qualname__}. "
                "A call counts only in the test's body and in this process, and not in a fixture. "
                "If the test reloads or runs the job's module, name a function that stays loaded.",
                pytrace=False,
            )

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._is_outermost(args):
            return self._real(*args, **kwargs)
        return finish_now(self._run(args, kwargs)).result()

    async def _call_async(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._is_outermost(args):
            return await self._real(*args, **kwargs)
        return (await self._run(args, kwargs)).result()

    def _is_outermost(self, args: tuple[Any, ...]) -> bool:
        is_of_owner = self._owner is None or (bool(args) and args[0] is self._owner)
        return is_of_owner and not (_IS_IN_TRIAL.get() or is_in_a_run())

    async def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> PlainOutcome:
        self._was_called = True
        try:
            with Setting(_IS_IN_TRIAL, True), ExitStack() as files:
                start = JobStart()
                outcome: PlainOutcome = await start.run(self._job(args, kwargs, start, files))
                return outcome
        except (Exception, pytest.fail.Exception, pytest.skip.Exception) as verdict:
            self._verdict = self._verdict or verdict
            raise

    def _job(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], start: JobStart, files: ExitStack
    ) -> PlainJob:
        instances = args[:1] if args and self._is_method_of(args[0]) else ()
        dependencies = self._dependencies(args, kwargs, instances)

        def save_state() -> DataSnapshot:
            others = [*args[len(instances) :], *kwargs.values(), *(d.target for d in dependencies)]
            worlds = [{id(part): part for part in reachable(each)} for each in others]
            # An argument that refers back to `self` must not keep the data on `self` as it is.
            apart = [world for world in worlds if world.keys().isdisjoint(map(id, instances))]
            snapshot = DataSnapshot([*others, *(p for world in apart for p in world.values())])
            for instance in instances:
                snapshot.add_attributes(instance)
            return snapshot

        own = args if self._owner is None else args[1:]
        return PlainJob(
            self._test,
            with_input_files(functools.partial(self._real, *args, **kwargs), files),
            dependencies,
            save_state,
            arguments.with_arguments("recover", self._recover, own, kwargs),
            arguments.with_arguments("invariant", self._invariant, own, kwargs),
            start.stall_timeout,
        )

    def _is_method_of(self, value: object) -> bool:
        members = (member for cls in type(value).__mro__ for member in vars(cls).values())
        return any(
            member is self._function
            or (inspect.isfunction(member) and vars(member).get("__wrapped__") is self._function)
            for member in members
        )

    def _dependencies(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], instances: tuple[object, ...]
    ) -> list[Dependency]:
        code = self._real.__code__
        names = [*code.co_varnames[: code.co_argcount], *[""] * len(args)]
        roots = [*zip(names, args, strict=False), *kwargs.items(), ("", self._real)]
        fakes = FakeRules(all_adapters(), ()).unnamed_fakes(roots, instances)
        if not self._watch:
            return fakes
        fixtures = getattr(self._test.item, "funcargs", None) or {}
        named = arguments.named_dependencies(self._watch, fixtures, fakes)
        return [*named, *FakeRules(all_adapters(), named).unnamed_fakes(roots, instances)]


def _installed_path(module: str) -> tuple[str, ...]:
    """Return the folders, or the file, of the top-level package that a module is in."""
    package = sys.modules.get(module.partition(".")[0])
    folders = tuple(folder + os.sep for folder in getattr(package, "__path__", ()))
    return folders or tuple(filter(None, [getattr(package, "__file__", None)]))
