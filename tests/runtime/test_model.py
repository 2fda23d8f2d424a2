"""Generated pipelines, policies and faults, against a plain-Python model.

NPIPELINE_EXAMPLES sets the number of examples for each property.
"""

import functools
import logging
import os
from collections import Counter
from random import Random
from unittest.mock import patch

import pytest
from generated_plans import Planner, walk
from hypothesis import HealthCheck, Phase, event, given, reject, settings
from hypothesis import strategies as st
from plan_model import Model, TooBig, Unhandled
from plan_pipeline import Bad, World, define
from runtime_kit import run

from npipeline import LateItemError, PipelineCancelledError, PipelineExecutionError
from pytest_npipeline import PipelineTestHarness

seeded = settings(
    max_examples=int(os.environ.get("NPIPELINE_EXAMPLES", "150")),
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.explicit, Phase.generate, Phase.shrink],
    report_multiple_bugs=False,
    suppress_health_check=[HealthCheck.too_slow],
)
# A plan comes from one seed, since drawing its hundreds of choices costs more than running it.
choices = {
    "seed": st.integers(0, 2**32),
    "nodes": st.integers(1, 7),
    "items": st.integers(1, 10),
    "path": st.sampled_from(["direct", "acknowledged", "harness"]),
    "capacity": st.sampled_from([2, 4, 64]),
}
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
    except TooBig:
        reject()
    return model


def in_order_steps(steps):
    """Those whose order is promised: children of different items may overlap."""
    for step in steps:
        yield step
        if step.kind == "whole" or (step.in_order and step.options.get("concurrency", 1) == 1):
            yield from in_order_steps(step.child)


def compare(plan, model, world, nodes, error):
    if isinstance(model, Unhandled):
        assert error is not None
        assert model.origins.isdisjoint(world.fates)
        return
    assert error is None
    assert world.dead == model.dead
    assert world.fates == (model.fates if world.acknowledges else {})
    ordered = {step.name for step in in_order_steps(plan) if step.in_order}
    for step in walk(plan):
        name, node = step.name, nodes[step.name]
        saved, expected = world.saved[name], model.saved[name]
        counts = ["skipped", "dead_lettered"]
        if name in model.repeated:
            assert Counter(saved) >= Counter(expected), name
        else:
            assert saved == expected if name in ordered else Counter(saved) == Counter(expected)
            if "batch" not in step.kind:  # its counts are of batches
                counts += ["received", "emitted", "filtered"]
            if step.transient in ("retry", "timeout") and not step.bad and not step.child:
                assert node.retries == world.transients[name], name
        assert {key: getattr(node, key) for key in counts} == {
            key: model.counts[name][key] for key in counts
        }, name
        assert node.status == "completed"


@pytest.mark.parametrize("shape", ["graph", "line"])
@seeded
@given(**choices)
def test_every_item_meets_the_fate_that_the_model_gives_it(
    shape, seed, nodes, items, path, capacity
):
    plan = Planner(Random(seed), nodes=nodes, items=items, linear=shape == "line").level()
    model = predict(plan)
    event("fails" if isinstance(model, Unhandled) else "succeeds")
    event(path)
    compare(plan, model, *execute(plan, path, capacity))


@seeded
@given(
    **choices,
    disruption=st.sampled_from(["stop", "cancel", "early"]),
    moment=st.integers(0, 30),
)
def test_a_run_that_is_cut_short_ends_cleanly(
    seed, nodes, items, capacity, path, disruption, moment
):
    plan = Planner(Random(seed), nodes=nodes, items=items, linear=False).level()
    predict(plan)
    world, reports, error = execute(plan, path, capacity, disruption=disruption, moment=moment)
    if disruption == "cancel" and world.events > moment:
        assert error is not None
    holds_back = any(step.kind in ("join", "aggregate") for step in walk(plan))
    if disruption == "stop" and error is None and not holds_back:
        # A stopped run is a whole run over what the sources had read.
        for step in plan:
            if step.kind == "source":
                step.size = reports[step.name].received
        compare(plan, predict(plan), world, reports, error)
