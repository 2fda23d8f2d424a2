"""Hypothesis strategies for testing pipelines."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

from hypothesis import strategies as st

from npipeline import CompositeContextConfiguration
from pytest_npipeline._error_making import ErrorLike
from pytest_npipeline._exploration.targets import Target, targets_of
from pytest_npipeline._exploration.trial import Trial
from pytest_npipeline._faults import Fault
from pytest_npipeline._harness import PipelineTestHarness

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
    """Mappings for a context, with nested lists, dicts, sets and tuples. Each equals its own copy."""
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
    """Every combination of the inheritance options. Shrinks towards the default."""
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
    """Plans for `with_faults`, of the faults that `explore()` tries one at a time, and of timeouts.

    Before its first draw it runs the pipeline once, to learn its nodes and items. A plan shrinks to
    the fewest faults, and a test is not failed for one of them that never fires.
    """

    def plans() -> st.SearchStrategy[tuple[Fault, ...]]:
        targets = targets_of(Trial(harness._setup).run_without_faults(), errors, nodes)
        faults = [strategy for target in targets for strategy in _faults_at(target)]
        return st.lists(st.one_of(faults), max_size=max_faults).map(tuple)

    return st.deferred(plans)


def _faults_at(target: Target) -> Iterable[st.SearchStrategy[Fault]]:
    node, errors = target.node, st.sampled_from(target.errors)
    fault = functools.partial(Fault, node.id, must_fire=False)
    items, times = st.integers(0, max(0, target.item_count - 1)), st.sampled_from([1, 2, 3, None])
    yield st.builds(
        fault, error=errors, item=items, times=times, phase=st.sampled_from(["before", "after"])
    )
    if node.timeout is not None:
        yield st.builds(
            fault, error=st.none(), item=items, times=times, delay=st.just(2 * node.timeout)
        )
    if node.has_lifecycle:
        yield st.builds(fault, error=errors, phase=st.sampled_from(["open", "close"]))
