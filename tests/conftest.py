import os
from contextlib import contextmanager
from uuid import uuid4

import pytest
import sqlalchemy as sa

# pytester forgets the modules that a test imported, and a second import would make second classes.
import npipeline.connectors
import npipeline.documents  # noqa: F401


@contextmanager
def own_schema(server, drop):
    """The URL of a server that `.ci/with-SERVER` started, and a new schema in it."""
    url = os.environ.get(f"NPIPELINE_TEST_{server.upper()}_URL")
    if not url:
        pytest.skip(f"needs a server: run pytest under .ci/with-{server}")
    schema = f"test_{uuid4().hex}"
    engine = sa.create_engine(url, poolclass=sa.NullPool, isolation_level="AUTOCOMMIT")
    with engine.connect() as connection:
        connection.exec_driver_sql(f"CREATE SCHEMA {schema}")
        yield sa.make_url(url), schema
        connection.exec_driver_sql(drop.format(schema))


@pytest.fixture
def postgres_url():
    """An empty PostgreSQL schema. Its sessions share an `application_name`."""
    with own_schema("postgres", "DROP SCHEMA {} CASCADE") as (url, schema):
        options = {"options": f"-csearch_path={schema}", "application_name": schema}
        yield url.update_query_dict(options).render_as_string(hide_password=False)


@pytest.fixture
def mariadb_url():
    """An empty MariaDB database."""
    with own_schema("mariadb", "DROP SCHEMA {}") as (url, schema):
        yield url.set(database=schema).render_as_string(hide_password=False)


@pytest.fixture
def pytester(pytester, monkeypatch):
    """Caches no bytecode, which would go stale if a file were rewritten at one size within a second."""
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.setenv("PYTEST_ADDOPTS", "-p no:django")  # its fixtures would run in every trial
    return pytester
