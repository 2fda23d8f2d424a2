"""Runs one job again and again in virtual time, with a store in memory."""

import pytest
from runtime_kit import run

from npipeline import Checkpoint, PipelineContext, hookimpl
from npipeline.extend import Participant
from npipeline.extend.checkpoints import MemoryStore


class Crash(BaseException):
    """Ends a run as a kill does: no checkpoint follows it."""


class Job:
    """`steps` lists `(time, step)` for the latest run."""

    def __init__(self, define, **options):
        self.define, self.store, self.options = define, MemoryStore(), options

    def run(self, crash_at=None, **context_options):
        """`crash_at` is `(step, n)`: crash just before that step's nth time."""
        self.crash_at, self.steps = crash_at, []
        checkpoint = Checkpoint(self.store, "job", **self.options)
        self.context = PipelineContext(checkpoint=checkpoint, **context_options)
        return run(self.define, self.context, plugins=[self])

    def crash(self, *crash_at, **context_options):
        with pytest.raises(Crash):
            self.run(crash_at or None, **context_options)

    def times_of(self, wanted):
        return [time for time, step in self.steps if step == wanted]

    @hookimpl
    def npipeline_checkpoint_step(self, step):
        self.steps.append((self.context.clock.monotonic(), step))
        if self.crash_at == (step, len(self.times_of(step))):
            raise Crash


def crash_on(*items):
    """A transform that crashes once on each of these."""
    left = list(items)

    def crashing(item):
        if item in left:
            left.remove(item)
            raise Crash
        return item

    return crashing


class Once:
    """`sink()` makes a sink that saves each item once, in `items`, when the job finishes."""

    items = None

    def sink(self):
        return _Draft(self)


class _Draft(Participant):
    def __init__(self, target):
        self.target = target

    def join_job(self, job, state):
        self.draft = list(state or [])

    def __call__(self, item):
        self.draft.append(item)

    def snapshot(self):
        return self.draft

    def commit(self, finished):
        if finished:
            self.target.items = self.draft
