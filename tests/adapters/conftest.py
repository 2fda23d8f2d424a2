# pytester forgets the modules that a test imported, and a second import would make second classes.
import importlib

from pytest_npipeline._interception.adapters import ADAPTERS

for adapter in ADAPTERS:
    importlib.import_module(f"pytest_npipeline._interception.adapters.for_{adapter.module}")
for dialect in ("psycopg", "asyncpg"):
    importlib.import_module(f"sqlalchemy.dialects.postgresql.{dialect}")
importlib.import_module("sqlalchemy.ext.asyncio")
