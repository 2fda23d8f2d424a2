"""A dlt pipeline merges two rows into PostgreSQL."""

import os
import uuid

import dlt
import psycopg
import pytest

URL = os.environ.get("NPIPELINE_TEST_POSTGRES_URL", "").replace("+psycopg", "")

pytestmark = pytest.mark.skipif(not URL, reason="Run this under .ci/with-postgres.")


def load(schema, folder):
    destination = dlt.destinations.postgres(URL)
    pipeline = dlt.pipeline("shop", str(folder), destination=destination, dataset_name=schema)
    rows = [{"id": 1}, {"id": 2}]
    pipeline.run(rows, table_name="items", write_disposition="merge", primary_key="id")


@pytest.fixture
def schema():
    name = f"shop_{uuid.uuid4().hex}"
    yield name
    with psycopg.connect(URL) as connection:
        connection.execute(f"drop schema if exists {name}, {name}_staging cascade")


# `only=` saves time. Without it, crashes just after a commit show the same fault.
@pytest.mark.xfail(
    raises=pytest.fail.Exception, reason="every rerun fails after a lost COMMIT reply"
)
@pytest.mark.explore(job=load, only="sql.commit")
def test_every_row_is_loaded_once(schema, tmp_path, monkeypatch):
    monkeypatch.setenv("DLT_DATA_DIR", str(tmp_path))

    load(schema, tmp_path)

    with psycopg.connect(URL) as connection:
        saved = connection.execute(f"select id from {schema}.items order by id").fetchall()
    assert saved == [(1,), (2,)]
