# Loaded now, or pytester would forget them, and load them again for each run inside this process.
import npipeline._dead_letters.feed
import npipeline._dead_letters.plan
import npipeline._dead_letters.repeats  # noqa: F401
import pytest_npipeline._harness
import pytest_npipeline._marker.explored  # noqa: F401
