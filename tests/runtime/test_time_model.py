"""Windows and joins in time give what a batch computation over the same events gives."""

import pytest
from timed_plans import check

# Seeds that once failed, and fail again without their mend.
FOUND = [191, 921, 1374, 1403, 1632, 2672]


@pytest.mark.parametrize("seed", [*range(120), *FOUND])
def test_a_generated_pipeline_agrees_with_the_batch_computation(seed):
    check(seed)
