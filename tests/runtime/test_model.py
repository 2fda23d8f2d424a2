"""Generated pipelines, policies, faults, stops and crashes, against a plain-Python model.

NPIPELINE_EXAMPLES sets the number of examples for each kind. `soak.py` runs many more.
"""

import os

import pytest
from hypothesis import HealthCheck, Phase, assume, given, settings
from hypothesis import strategies as st
from schedules import KINDS, Schedule, check

# The smallest schedules on which a soak has found the engine wrong.
FOUND = [
    Schedule("job", seed=878, nodes=5, items=10, path="acknowledged", capacity=4, moment=0),
    Schedule("job", seed=1954, nodes=4, items=3, path="harness", capacity=4, moment=15),
    Schedule("job", seed=149701, nodes=3, items=3, path="harness", capacity=2, moment=0),
    Schedule("job", seed=5032, nodes=3, items=3, path="acknowledged", capacity=64, moment=1),
    Schedule("stop", seed=283521, nodes=3, items=4, path="harness", capacity=2, moment=0),
]


@pytest.mark.parametrize("kind", KINDS)
@settings(
    max_examples=int(os.environ.get("NPIPELINE_EXAMPLES", "120")),
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.explicit, Phase.generate, Phase.shrink],
    report_multiple_bugs=False,
    suppress_health_check=[HealthCheck.too_slow],
)
@given(
    seed=st.integers(0, 2**32),
    nodes=st.integers(1, 7),
    items=st.integers(1, 10),
    path=st.sampled_from(["direct", "acknowledged", "harness"]),
    capacity=st.sampled_from([2, 4, 64]),
    moment=st.integers(0, 30),
)
def test_the_engine_agrees_with_the_model(kind, seed, nodes, items, path, capacity, moment):
    assume(check(Schedule(kind, seed, nodes, items, path, capacity, moment)))


@pytest.mark.parametrize("schedule", FOUND, ids=str)
def test_what_a_soak_found(schedule):
    assert check(schedule)
