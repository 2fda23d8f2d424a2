"""The SQL connectors on a `Connection` of the caller's."""

import pytest
import sqlalchemy as sa

from npipeline import Checkpoint, ConfigurationError, PipelineRunner, ResiliencePolicyBuilder
from npipeline.connectors import SqlSink, SqlSource
from pytest_npipeline import PipelineTestHarness


@pytest.fixture(params=["sqlite", "postgres", "mariadb"])
def engine(request, tmp_path):
    is_file = request.param == "sqlite"
    url = (
        f"sqlite:///{tmp_path}/x.db" if is_file else request.getfixturevalue(f"{request.param}_url")
    )
    engine = sa.create_engine(url)
    with engine.begin() as connection:
        connection.exec_driver_sql("CREATE TABLE old (id int PRIMARY KEY)")
        connection.exec_driver_sql("CREATE TABLE new (id int PRIMARY KEY CHECK (id <> 2))")
        connection.exec_driver_sql("INSERT INTO old VALUES (1), (2), (3)")
    yield engine
    engine.dispose()


@pytest.fixture
def connection(engine):
    with engine.connect() as connection:
        yield connection


def copying(connection, **options):
    policy = ResiliencePolicyBuilder().on(sa.exc.IntegrityError).skip().build()

    def job(builder, context):
        builder.connect(
            builder.add_source(SqlSource(connection, table="old", batch_size=1)),
            builder.add_sink(SqlSink(connection, "new", **options), policy=policy),
        )

    return job


def ids(connection):
    return connection.scalars(sa.text("SELECT id FROM new ORDER BY id")).all()


def committed(engine):
    with engine.connect() as connection:
        return ids(connection)


def test_rows_are_written_inside_the_callers_transaction(engine, connection):
    with connection.begin() as transaction:
        PipelineRunner().run(copying(connection))
        assert ids(connection) == [1, 3]
        transaction.rollback()
    assert committed(engine) == []


def test_with_no_transaction_open_each_row_is_committed(engine, connection):
    PipelineRunner().run(copying(connection))
    assert not connection.in_transaction()
    assert committed(engine) == [1, 3]


@pytest.mark.parametrize("fault", [{"phase": "before"}, {"phase": "after"}, {"crash": True}])
def test_the_transaction_survives_a_fault_and_a_resume(engine, connection, fault):
    transaction = connection.begin()
    connection.exec_driver_sql("INSERT INTO old VALUES (4)")
    harness = PipelineTestHarness(copying(connection, upsert_on="id")).with_checkpoint()
    assert not harness.with_fault("sql.commit", call=1, **fault).run().success
    harness.run().should_be_successful()
    assert ids(connection) == [1, 3, 4]
    transaction.rollback()
    assert committed(engine) == []


def test_a_lasting_checkpoint_refuses_an_open_transaction(connection, tmp_path):
    connection.begin()
    harness = PipelineTestHarness(copying(connection, upsert_on="id"))
    result = harness.with_context(checkpoint=Checkpoint(tmp_path / "job.db")).run()
    assert "may yet be rolled back" in str(result.error)
    assert ids(connection) == []


def test_the_table_of_deliveries_does_not_commit_the_transaction(engine, connection):
    connection.exec_driver_sql("INSERT INTO new VALUES (0)")
    result = PipelineTestHarness(copying(connection)).with_checkpoint().run()
    if engine.dialect.name in ("mysql", "mariadb"):
        assert "would commit" in str(result.error)
    else:
        assert ids(connection) == [0, 1, 3]
    connection.rollback()
    assert committed(engine) == []


def test_a_connection_that_autocommits_is_refused(connection):
    with pytest.raises(ConfigurationError, match="autocommit"):
        SqlSink(connection.execution_options(isolation_level="AUTOCOMMIT"), "new")


@pytest.mark.parametrize("engine", ["sqlite"], indirect=True)
def test_a_batch_is_whole_even_if_sqlite3_begins_no_transaction(engine, connection):
    connection.connection.dbapi_connection.isolation_level = None
    with SqlSink(connection, "new") as sink, pytest.raises(sa.exc.IntegrityError):
        sink([{"id": 1}, {"id": 2}])
    assert committed(engine) == []
