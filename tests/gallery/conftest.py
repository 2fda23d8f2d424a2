# pytester forgets the modules that a test imported, and would load these again for every inner run.
import httpx  # noqa: F401
import psycopg  # noqa: F401
import responses  # noqa: F401
import sqlalchemy.dialects.sqlite
import sqlalchemy.orm  # noqa: F401

import pytest_npipeline._harness.harness
import pytest_npipeline._sweep.marker  # noqa: F401
