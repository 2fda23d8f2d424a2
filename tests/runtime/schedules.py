"""One schedule of the model test: a generated pipeline, its faults, and how its run is disturbed.

`check(Schedule.drawn(seed))` raises if the engine and the model disagree.
"""

import functools
import logging
import re
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from random import Random
from typing import NamedTuple
from unittest.mock import patch

import pytest
import timed_plans
from generated_plans import Planner, walk
from plan_jobs import Crash, JobWorld
from plan_model import Model, TooBig, Unhandled
from plan_pipeline import Bad, World, define
from runtime_kit import run

from npipeline import (
    Checkpoint,
    CheckpointError,
    LateItemError,
    PipelineCancelledError,
    PipelineExecutionError,
)
from npipeline.extend.checkpoints import list_jobs
from pytest_npipeline import PipelineTestHarness

KINDS = ("line", "graph", "stop", "cancel", "early", "job", "timed")


class Schedule(NamedTuple):
    """A plan comes from one seed, since drawing its hundreds of choices costs more than running it."""

    kind: str
    seed: int
    nodes: int
    items: int
    path: str
    capacity: int
    moment: int

    @classmethod
    def drawn(cls, seed):
        """Most are small: they cost a third as much, and a fault seldom needs many nodes to show."""
        random = Random(seed)
        is_small = random.random() < 0.85
        return cls(
            random.choices(KINDS, weights=[10, 20, 20, 16, 15, 16, 3])[0],
            seed,
            random.randint(1, 3 if is_small else 7),
            random.randint(1, 4 if is_small else 10),
            random.choices(["direct", "acknowledged", "harness"], weights=[9, 9, 2])[0],
            random.choice([2, 4, 64]),
            random.randint(0, 8 if is_small else 30),
        )

    def plan(self):
        options = {"nodes": self.nodes, "items": self.items, "linear": self.kind == "line"}
        return Planner(Random(self.seed), **options).level()


QUIET = logging.Logger("quiet", logging.CRITICAL)


def execute(plan, path, capacity, **disruption):
    """The world after a run, the nodes' reports by name, and the error. Checks what always holds."""
    world, nodes, error = World(acknowledges=path != "direct", **disruption), None, None
    definition = functools.partial(define, world, plan)
    # Narrow edges make a few items meet full queues.
    with patch("npipeline._runtime.core.channel.CAPACITY", capacity):
        if path == "harness":
            result = PipelineTestHarness(definition).with_context(logger=QUIET).run()
            nodes, error = result.nodes, result.error
        else:
            try:
                nodes = run(definition, logger=QUIET).nodes
            except (PipelineExecutionError, PipelineCancelledError) as raised:
                nodes, error = raised.report.nodes, raised
    was_cancelled = isinstance(error, PipelineCancelledError) and world.disruption == "cancel"
    if error and not was_cancelled and not isinstance(error.__cause__, Bad | LateItemError):
        raise error
    assert world.breaches == []
    assert world.open == set()
    return world, {key.rpartition("::")[2]: node for key, node in nodes.items()}, error


def predict(plan):
    model = Model()
    try:
        model.run(plan)
    except Unhandled as unhandled:
        return unhandled
    return model


def in_order_steps(steps):
    """Those whose order is promised: children of different items may overlap."""
    for step in steps:
        yield step
        if step.kind == "whole" or (step.in_order and step.options.get("concurrency", 1) == 1):
            yield from in_order_steps(step.child)


def compare_saved(plan, model, world, may_repeat):
    ordered = {step.name for step in in_order_steps(plan) if step.in_order}
    for step in walk(plan):
        saved, expected = world.saved[step.name], model.saved[step.name]
        if step.name in may_repeat:
            assert Counter(saved) >= Counter(expected), step.name
        elif step.name in ordered:
            assert saved == expected, step.name
        else:
            assert Counter(saved) == Counter(expected), step.name


def compare(plan, model, world, nodes, error):
    if isinstance(model, Unhandled):
        assert error is not None
        assert model.origins.isdisjoint(world.fates)
        return
    assert error is None
    assert world.dead == model.dead
    assert world.fates == (model.fates if world.acknowledges else {})
    compare_saved(plan, model, world, model.repeated)
    for step in walk(plan):
        name, node = step.name, nodes[step.name]
        counts = ["skipped", "dead_lettered"]
        if name not in model.repeated:
            if "batch" not in step.kind:  # its counts are of batches
                counts += ["received", "emitted", "filtered"]
            if step.transient in ("retry", "timeout") and not step.bad and not step.child:
                assert node.retries == world.transients[name], name
        assert {key: getattr(node, key) for key in counts} == {
            key: model.counts[name][key] for key in counts
        }, name
        assert node.status == "completed"


def check(schedule):
    """Returns False, having checked nothing, for a plan that makes too many items."""
    if schedule.kind == "timed":  # windows and joins in event time have a model of their own
        timed_plans.check(schedule.seed)
        return True
    plan, kind = schedule.plan(), schedule.kind
    try:
        model = predict(plan)
    except TooBig:
        return False
    if kind == "job":
        check_job(schedule, plan, model)
    elif kind in ("line", "graph"):
        compare(plan, model, *execute(plan, schedule.path, schedule.capacity))
    else:
        disruption = {"disruption": kind, "moment": schedule.moment}
        world, reports, error = execute(plan, schedule.path, schedule.capacity, **disruption)
        if kind == "cancel" and world.events > schedule.moment:
            assert error is not None
        if kind == "stop" and error is None:
            with suppress(TooBig):
                check_stopped(plan, model, world, reports)
    return True


def check_stopped(plan, whole, world, reports):
    if not any(step.kind in ("join", "aggregate") for step in walk(plan)):
        for step in plan:
            if step.kind == "source":
                step.size = reports[step.name].received
        whole = predict(plan)  # a whole run over what the sources had read
        if not (world.acknowledges and any(node.held_back for node in reports.values())):
            compare(plan, whole, world, reports, None)
            return
        # The stop has ended a backoff. Fewer items are acknowledged, but each with its true fate.
        if not isinstance(whole, Unhandled):
            assert world.fates.items() <= whole.fates.items()
            assert world.dead <= whole.dead
    if isinstance(whole, Unhandled):
        return
    # Nothing is saved that a whole run would not save, or acknowledged before all of it is saved.
    for name in set(world.saved) - whole.repeated:
        assert set(world.saved[name]) <= set(whole.saved[name]), name
    for name, labels in whole.saved.items():
        for label in set(labels) - set(world.saved[name]):
            origins = set(re.findall(r"source\d+:\d+", label))
            assert origins.isdisjoint(world.fates), (name, label)


def check_swapped_joins_are_refused(plan, world, store):
    """Once a join has had an item, its sides cannot change places until the job has finished."""
    counts = next((job.counts for job in list_jobs(world.store) if job.phase == "running"), {})
    for step in plan:
        has_begun = step.name in counts and counts[step.name].received
        if step.kind == "join" and has_begun and len(set(step.inputs)) == 2:
            swapped = [replace(s, inputs=s.inputs[::-1]) if s is step else s for s in plan]
            with pytest.raises(CheckpointError, match=f"side of '{step.name}'"):
                run(functools.partial(define, world, swapped), checkpoint=Checkpoint(store, "job"))


def check_job(schedule, plan, model):
    """Crash or stop the job up to three times. It must end as the model's one whole run does."""
    random = Random(schedule.seed)
    world = JobWorld(plan, random, acknowledges=schedule.path == "acknowledged")
    options = random.choice([{"every_items": 1}, {"every_items": 3}, {"every": 1}, {"every": 4}])
    lineage = id if schedule.path == "harness" else None
    for disruption in [*random.choices(["crash", "crash in checkpoint", "stop"], k=3), None]:
        check_swapped_joins_are_refused(plan, world, world.store)
        world.begin_run(disruption, random.randint(0, schedule.moment))
        try:
            with patch("npipeline._runtime.core.channel.CAPACITY", schedule.capacity):
                report = run(
                    functools.partial(define, world, plan),
                    plugins=[world],
                    checkpoint=Checkpoint(world.store, "job", job="tonight", **options),
                    lineage_sink=lineage,
                    logger=QUIET,
                )
        except Crash:
            continue
        except PipelineExecutionError as error:
            if isinstance(error, CheckpointError) and world.has_lost_lock:
                continue
            if isinstance(model, Unhandled) and isinstance(error.__cause__, Bad | LateItemError):
                return
            raise
        finally:
            assert world.breaches == []
        if not report.stopped:
            break
    assert not isinstance(model, Unhandled)
    assert world.dead == model.dead
    compare_saved(plan, model, world, model.repeated | world.in_children)
    for name in world.totals.keys() - model.repeated:
        assert world.totals[name] == model.counts[name]["emitted"], name
