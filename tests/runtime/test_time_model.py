"""Windows and joins in time give what a batch computation over the same events gives."""

import pytest
from timed_plans import check


@pytest.mark.parametrize("seed", range(120))
def test_a_generated_pipeline_agrees_with_the_batch_computation(seed):
    check(seed)
