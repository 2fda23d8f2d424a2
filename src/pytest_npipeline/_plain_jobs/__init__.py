"""Sweeps a plain job, which is a function that `@pytest.mark.explore(job=...)` names."""
