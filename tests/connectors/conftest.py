import os
from uuid import uuid4

import pytest
import sqlalchemy as sa

from npipeline import (
    InMemoryDeadLetterSink,
    PipelineContext,
    PipelineExecutionError,
    PipelineRunner,
    ResiliencePolicyBuilder,
)


@pytest.fixture(scope="session")
def run():
    """Connects a source to a sink, through `via` if given. Raises the node's own error."""

    def run(source, sink, *, via=None, letters=None, source_policy=None, batch=None, **options):
        def define(builder, context):
            nodes = [builder.add_source(source, "read", policy=source_policy)]
            nodes += [builder.add_transform(via, "via")] if via else []
            nodes += [builder.add_batch(batch)] if batch else []
            builder.connect(*nodes, builder.add_sink(sink, "save", **options))

        try:
            return PipelineRunner().run(define, PipelineContext(dead_letter_sink=letters))
        except PipelineExecutionError as error:
            raise error.__cause__ from None

    return run


@pytest.fixture(scope="session")
def read(run):
    def read(source):
        rows = []
        run(source, rows.append)
        return rows

    return read


@pytest.fixture(scope="session")
def sift(run):
    """The good rows, and the dead letters of the bad ones."""

    def sift(source):
        rows, sink = [], InMemoryDeadLetterSink()
        policy = ResiliencePolicyBuilder().on_any().dead_letter().build()
        run(source, rows.append, letters=sink, source_policy=policy)
        return rows, list(sink.letters)

    return sift


@pytest.fixture
def save(tmp_path):
    def save(content, name="in.csv"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


@pytest.fixture
def short_sample(monkeypatch):
    """Lets a Parquet sink's first row group settle its types, so a few rows reach what follows."""
    monkeypatch.setattr("npipeline.connectors._parquet.writer._SAMPLE_ROWS", 1)


class Database:
    """An empty database but for the table `people`, with a way in that bypasses the connectors."""

    def __init__(self, url):
        self.url = sa.make_url(url)
        self.kind = self.url.get_backend_name()
        self.engine = sa.create_engine(url, poolclass=sa.NullPool)
        self.do("CREATE TABLE people (id INTEGER PRIMARY KEY, name VARCHAR(20) DEFAULT 'nobody')")

    def do(self, sql, *values):
        """Runs SQL on the plain driver, with `?` for each value."""
        with self.engine.begin() as connection:
            cursor = connection.connection.cursor()
            if values:
                cursor.execute(sql if self.kind == "sqlite" else sql.replace("?", "%s"), values)
            else:
                cursor.execute(sql)
            names = [column[0] for column in cursor.description or ()]
            rows = (
                [dict(zip(names, row, strict=True)) for row in cursor.fetchall()] if names else None
            )
            connection.connection.commit()
            cursor.close()
            return rows


def temporary_database(variable, script, create, drop, driver=None):
    if not (url := os.environ.get(variable)):
        pytest.skip(f"needs a server: run {script} pytest tests/connectors")
    url, name = sa.make_url(url), f"test_{uuid4().hex}"
    admin = sa.create_engine(url, poolclass=sa.NullPool, isolation_level="AUTOCOMMIT")
    with admin.connect() as connection:
        for statement in create:
            connection.exec_driver_sql(statement.format(name))
        if url.get_backend_name() == "mysql":
            url = url.set(database=name)
        else:  # a role of its own, whose search path starts with the schema of its name
            url = url.set(drivername=f"postgresql+{driver}", username=name, password=f"{name}!")
        try:
            yield Database(url)
        finally:
            for statement in drop:
                connection.exec_driver_sql(statement.format(name))


def postgres_through(driver):
    create = [
        "CREATE ROLE {0} LOGIN PASSWORD '{0}!'",
        "CREATE SCHEMA AUTHORIZATION {0}",
    ]
    drop = ["DROP SCHEMA {0} CASCADE", "DROP ROLE {0}"]
    variable = "NPIPELINE_TEST_POSTGRES_URL"
    return temporary_database(variable, ".ci/with-postgres", create, drop, driver)


@pytest.fixture
def sqlite(tmp_path):
    return Database(f"sqlite:///{tmp_path}/test.db")


@pytest.fixture
def postgres():
    yield from postgres_through("psycopg")


@pytest.fixture
def psycopg2():
    yield from postgres_through("psycopg2")


@pytest.fixture
def pg8000():
    yield from postgres_through("pg8000")


@pytest.fixture
def mariadb():
    variable = "NPIPELINE_TEST_MARIADB_URL"
    create, drop = ["CREATE DATABASE {}"], ["DROP DATABASE {}"]
    yield from temporary_database(variable, ".ci/with-mariadb", create, drop)


@pytest.fixture(params=["sqlite", "postgres", "mariadb"])
def db(request):
    """Each database."""
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["postgres", "psycopg2", "pg8000"])
def any_postgres(request):
    """PostgreSQL, through each driver."""
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["sqlite", "postgres", "psycopg2", "pg8000", "mariadb"])
def any_driver(request):
    """Each database, through each driver."""
    return request.getfixturevalue(request.param)
