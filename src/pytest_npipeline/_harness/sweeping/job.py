"""Runs a job as an operator would: after a fault, rerun what failed, and replay the dead letters."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import pytest

from npipeline import CircuitOpenError, ConfigurationError, DeadLetter, ReplayRefusedError
from npipeline.extend import NodeKind
from pytest_npipeline._errors import PipelineHangError
from pytest_npipeline._faults import Fault
from pytest_npipeline._harness.outcome import FinishedRun, Job, letter_contents
from pytest_npipeline._harness.run import run, run_async
from pytest_npipeline._harness.setup import WRAPPER_ID, Replay, Setup
from pytest_npipeline._interception.patches import is_transient
from pytest_npipeline._support.awaiting import awaited
from pytest_npipeline._support.comparing import Bag
from pytest_npipeline._support.text import brief, relative

__tracebackhide__ = True

MOST_RERUNS = 3


@dataclass(frozen=True)
class Remedies:
    """What is done after a fault. `allow` is given to the replay."""

    rerun: bool = False
    replay: bool = False
    allow: tuple[str, ...] = ()

    @classmethod
    def of(cls, rerun: object, replay: Any) -> Remedies:
        """From the arguments of a sweep, where `replay` may be a list of node ids."""
        ids = [replay] if isinstance(replay, str) else replay
        is_list = isinstance(ids, list | tuple | set) and all(isinstance(id_, str) for id_ in ids)
        if not isinstance(rerun, bool) or not (is_list or isinstance(replay, bool)):
            raise ConfigurationError(
                "rerun is True or False, and replay is that or a list of node ids; not "
                f"rerun={rerun!r} and replay={replay!r}."
            )
        return cls(rerun, is_list or replay, tuple(ids) if is_list else ())


@dataclass(frozen=True)
class Operator:
    """Its coroutines wait for nothing unless `is_async`, so that `finish_now` can run them."""

    stall_timeout: float
    is_async: bool = False

    async def run_once(self, setup: Setup) -> Job:
        job = Job([])
        await self._run(job, setup)
        return job

    async def run_trial(
        self, setup: Setup, faults: tuple[Fault, ...], remedies: Remedies, usual: Job | None
    ) -> Job:
        """Run with `faults` added, and then apply the remedies without them."""
        job, setup = Job([], faults, usual), replace(setup, is_in_trial=True)
        await self._run(
            job, replace(setup, faults=(*faults, *setup.faults), may_be_replayed=remedies.replay)
        )
        if not job.was_struck:
            return job
        while remedies.rerun and _can_be_rerun(job):
            await self._run(job, _later(setup, job))
        if remedies.replay and job.last.error is None and job.broken_invariant is None:
            await self._replay(job, setup, remedies.allow)
        return job

    async def _replay(self, job: Job, setup: Setup, allow: tuple[str, ...]) -> None:
        letters, first = _letters_caused(job), job.first
        nodes = first.recording.nodes
        if not letters:
            return
        if WRAPPER_ID in nodes:
            job.refusal = "a sub-pipeline that runs alone cannot be replayed into"
            return
        if any(nodes[each.decision_node_id].spec.kind is NodeKind.SOURCE for each in letters):
            job.refusal = "a source's letters hold no items, so they cannot be replayed"
            return
        # A mock has no earlier output that it could replace.
        mocked_sinks = [
            id_ for id_ in sorted(first.mocked) if nodes[id_].spec.kind is NodeKind.SINK
        ]
        copies = [replace(each, item=first.recording.context.copy(each.item)) for each in letters]
        replaying = replace(
            _later(setup, job),
            replay=Replay(copies, (*allow, *mocked_sinks)),
            faults=(),
            checkpointing=None,
            context_options={**setup.context_options, "checkpoint": None},
        )
        try:
            await self._run(job, replaying)
        except ReplayRefusedError as refusal:
            problem = str(refusal).partition("\n  - ")[2].partition("\n")[0] or str(refusal)
            job.refusal = problem.partition(" If that does no harm")[0]
        else:
            job.replayed = letters

    async def _run(self, job: Job, setup: Setup) -> None:
        if self.is_async:
            job.runs.append(await run_async(setup, self.stall_timeout))
        else:
            job.runs.append(run(setup, self.stall_timeout))
        for dependency in setup.dependencies if job.last.error is not None else ():
            if dependency.on_disconnect is not None:
                await self._call(dependency.on_disconnect)
        try:
            for invariant in setup.invariants:
                require_truth(await self._call(invariant), invariant, "The invariant")
        except (Exception, pytest.fail.Exception) as error:
            job.broken_invariant = error

    async def _call(self, function: Callable[[], object]) -> object:
        result = function()
        if inspect.iscoroutine(result) and not self.is_async:
            with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
                return runner.run(result)
        return await awaited(result)


def require_truth(answer: Any, function: Callable[..., object], role: str) -> None:
    """A user's check may assert, or may answer. Any false answer but None is a failure."""
    if inspect.isgenerator(answer) or inspect.isasyncgen(answer):
        raise ConfigurationError(
            f"{role} gave a generator, whose body would never run. Assert, or return all(...)."
        )
    try:
        holds = answer is None or bool(answer)
    except (TypeError, ValueError):
        raise ConfigurationError(
            f"{role} gave a {type(answer).__name__}, which is neither true nor false. Assert, or "
            "return its all()."
        ) from None
    if not holds:
        code = getattr(function, "__code__", None)
        place = f" (at {relative(code.co_filename)}:{code.co_firstlineno})" if code else ""
        raise AssertionError(f"{role} returned {brief(answer)}.{place}")


def _can_be_rerun(job: Job) -> bool:
    has_failed = job.last.error is not None and not isinstance(job.last.error, PipelineHangError)
    return has_failed and job.broken_invariant is None and len(job.runs) <= MOST_RERUNS


def _later(setup: Setup, job: Job) -> Setup:
    """Frozen time goes on from where the last run left it."""
    if setup.frozen_at is None:
        return setup
    return replace(setup, frozen_at=job.last.recording.clock.now())


def _letters_caused(job: Job) -> list[DeadLetter]:
    """The letters of the struck run that would not be there without the fault."""
    first: FinishedRun = job.first
    if job.usual is not None:
        usual = Bag(map(letter_contents, job.usual.dead_letters()))
        return [each for each in first.stored_letters() if not usual.take(letter_contents(each))]
    # A trial that runs alone has nothing to compare with, and goes by each letter's error.
    return [
        letter
        for letter in first.stored_letters()
        if first.is_caused_by(letter.error, job.faults or ())
        or isinstance(letter.error, CircuitOpenError)
        or is_transient(letter.error)
    ]
