# pytester forgets the modules that a test imported, and a second import would make second classes.
import importlib

import pytest
from http_kit import serving
from sql_kit import table_for

from pytest_npipeline._interception.adapters import ADAPTERS

for adapter in ADAPTERS:
    importlib.import_module(adapter.module)
    adapter.unsupported()  # which loads the adapter
for dialect in ("psycopg", "asyncpg"):
    importlib.import_module(f"sqlalchemy.dialects.postgresql.{dialect}")
importlib.import_module("sqlalchemy.ext.asyncio")


@pytest.fixture
def server():
    """A local HTTP server. `http_kit.Handler` says how a path chooses its reply."""
    with serving() as server:
        yield server


@pytest.fixture
def table(request, tmp_path):
    """A new table in the database of the test's `driver` parameter, or else in PostgreSQL."""
    parameters = request.node.callspec.params if hasattr(request.node, "callspec") else {}
    with table_for(parameters.get("driver", "psycopg"), tmp_path) as table:
        yield table
