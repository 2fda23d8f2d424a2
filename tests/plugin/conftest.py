# Loaded now, or pytester would forget them, and load them again for each run inside this process.
import pytest_npipeline._harness.harness
import pytest_npipeline._interception.adapters.for_sqlalchemy
import pytest_npipeline._sweep.marker  # noqa: F401
