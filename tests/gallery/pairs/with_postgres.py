"""Handlers that go on with a PostgreSQL connection after an error."""

import os
from contextlib import closing
from uuid import uuid4

import psycopg
import pytest
from gallery_kit import for_each


@pytest.fixture
def url():
    return os.environ["NPIPELINE_TEST_POSTGRES_URL"].replace("+psycopg", "")


@pytest.fixture
def reader(url):
    with psycopg.connect(url, autocommit=True) as reader:
        yield reader


@pytest.fixture
def table(reader):
    reader.execute(f"CREATE TABLE {(name := f't{uuid4().hex}')} (id int PRIMARY KEY)")
    yield name
    reader.execute(f"DROP TABLE {name}")


@pytest.mark.explore(only="sql.execute", crashes=False)
def test_skipping_a_row_rolls_back_those_before_it(pipeline_harness, url, reader, table, fixed):
    """Only an error that keeps the connection shows it: https://github.com/drt-hub/drt/issues/1136"""
    rejected = set()

    def load(rows):
        with closing(psycopg.connect(url)) as db:
            for row in rows:
                try:
                    db.execute(f"INSERT INTO {table} VALUES (%s) ON CONFLICT DO NOTHING", [row])
                except psycopg.Error:
                    db.rollback()
                    rejected.add(row)
                if fixed:
                    db.commit()
            db.commit()

    pipeline_harness(for_each([(1, 2, 3)], load)).run().should_be_successful()
    assert {row for (row,) in reader.execute(f"SELECT id FROM {table}")} | rejected == {1, 2, 3}
