"""Provides Hypothesis strategies for testing pipelines."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any

from hypothesis import strategies as st

from npipeline import CompositeContextConfiguration
from pytest_npipeline._error_making import ErrorLike
from pytest_npipeline._faults import Fault
from pytest_npipeline._harness.harness import PipelineTestHarness
from pytest_npipeline._harness.sweeping.planning import NodeChoice, PipelinePlanner
from pytest_npipeline._harness.sweeping.runner import RepeatableRunner
from pytest_npipeline._sweep.planning import Site

__all__ = ["composite_configurations", "context_data", "fault_plans"]

_KEYS = st.text("abcdefgh", min_size=1, max_size=3)
_LEAVES = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | st.text("az é0", max_size=5)
)


def context_data(max_leaves: int = 8) -> st.SearchStrategy[dict[str, Any]]:
    """Draw mappings for a context, with nested lists, dicts, sets and tuples. Each equals its copy."""
    values = st.recursive(
        _LEAVES | st.sets(st.integers(), max_size=3),
        lambda inner: (
            st.lists(inner, max_size=3)
            | st.dictionaries(_KEYS, inner, max_size=3)
            | st.tuples(inner, inner)
        ),
        max_leaves=max_leaves,
    )
    return st.dictionaries(_KEYS, values, max_size=4)


def composite_configurations() -> st.SearchStrategy[CompositeContextConfiguration]:
    """Draw any combination of the inheritance options. It shrinks towards the default."""
    options = {
        option.name: st.sampled_from([option.default, not option.default])
        for option in dataclasses.fields(CompositeContextConfiguration)
    }
    return st.builds(CompositeContextConfiguration, **options)


def fault_plans(
    harness: PipelineTestHarness,
    *,
    errors: Iterable[ErrorLike] | None = None,
    nodes: Iterable[str] | None = None,
    max_faults: int = 4,
) -> st.SearchStrategy[tuple[Fault, ...]]:
    """Draw plans for `with_faults`, made of timeouts and the faults that `explore()` tries one by one.

    Before its first draw it runs the pipeline once, to learn its nodes and calls. A plan shrinks to
    the fewest faults, and a test does not fail if one of them never fires. Each draw restores the
    named fakes to their state before that first run.
    """

    def plans() -> st.SearchStrategy[tuple[Fault, ...]]:
        runner = RepeatableRunner(harness._setup)
        try:
            baseline = runner.run_without_faults().first
        finally:
            runner.fakes.restore()
        choice = NodeChoice.of(errors, nodes)
        timeouts: dict[object, float | None] = {
            node.id: node.timeout for node in baseline.graph.walk()
        }
        sites = PipelinePlanner(baseline, choice).sites()
        faults = [each for site in sites for each in _faults_at(site, timeouts.get(site.key))]

        def begin_example(plan: list[Fault]) -> tuple[Fault, ...]:
            runner.fakes.restore()
            return tuple(plan)

        return st.lists(st.one_of(faults), max_size=max_faults).map(begin_example)

    return st.deferred(plans)


def _faults_at(site: Site, timeout: float | None) -> Iterable[st.SearchStrategy[Fault]]:
    """Yield strategies for the faults at one place.

    `timeout` is set if that is a node which has a timeout.
    """
    indexes, times = st.integers(0, max(0, site.count - 1)), st.sampled_from([1, 2, 3, None])
    if site.faults_at(0):
        once = indexes.flatmap(lambda index: st.sampled_from(site.faults_at(index)))
        yield st.builds(dataclasses.replace, once, times=times)
    if timeout is not None:
        too_slow = Fault(site.node_id, None, delay=2 * timeout, must_fire=False)
        yield st.builds(dataclasses.replace, st.just(too_slow), item=indexes, times=times)
    if site.lifecycle_faults:
        yield st.sampled_from(site.lifecycle_faults)
