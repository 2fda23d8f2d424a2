"""Each SQL adapter's injected faults, compared with real ones on a real server."""

import io
import sqlite3
from contextlib import AsyncExitStack, closing

import asyncpg
import psycopg
import psycopg2
import psycopg2.extras
import pymysql
import pytest
import sqlalchemy
from adapter_kit import calls_of, done, error_of, harness_for, outcome
from sql_kit import SERVER_DRIVERS, connected
from sqlalchemy import exc, orm, text

from pytest_npipeline._interception.adapters import ADAPTERS

each_driver = pytest.mark.parametrize("driver", SERVER_DRIVERS)


def story(driver, table, step, cause=lambda: None):
    """Writes 1 and 2 and commits. `cause` runs before one step; its error and what follows are noted."""

    async def work():
        async with connected(driver, table.url) as client:
            await done(client.execute(table.insert(1)))
            if step == "commit":
                await done(client.execute(table.insert(2)))
            second = table.insert(1 if cause() == "conflict" else 2)
            error = await error_of(
                client.commit if step == "commit" else lambda: client.execute(second)
            )
            is_broken = client.is_broken()
            next_error = await error_of(lambda: client.execute("SELECT 1"))
            flag = getattr(error, "connection_invalidated", None)
            source = getattr(error, "orig", error)
            code = source.args[0] if source and "mysql" in driver else None
            return type(error), flag, code, is_broken, type(next_error)

    return work


@each_driver
@pytest.mark.parametrize(
    ("step", "call", "phase", "rows"),
    [("execute", 1, "before", []), ("commit", 0, "before", []), ("commit", 0, "after", [1, 2])],
)
def test_a_fault_is_what_a_cut_connection_gives(driver, table, step, call, phase, rows):
    real = outcome(story(driver, table, step, lambda: table.proxy.cut_next(phase)))
    assert table.take_rows() == rows
    assert outcome(story(driver, table, step), f"sql.{step}", call=call, phase=phase) == real
    assert table.take_rows() == rows


@pytest.mark.parametrize("driver", [each for each in SERVER_DRIVERS if "mysql" not in each])
def test_a_fault_leaves_what_a_killed_backend_leaves(driver, table):
    real = outcome(story(driver, table, "commit", table.kill_writers))
    assert table.take_rows() == []
    assert outcome(story(driver, table, "commit"), "sql.commit", call=0, error=real[0]) == real
    assert table.take_rows() == []


@each_driver
def test_a_refused_statement_spoils_the_transaction_as_a_real_one_does(driver, table):
    real = outcome(story(driver, table, "execute", lambda: "conflict"))
    assert outcome(story(driver, table, "execute"), "sql.execute", call=1, error=real[0]) == real


@each_driver
def test_only_statements_and_commits_are_calls(driver, table):
    calls = calls_of(story(driver, table, "commit"))
    assert calls == ["sql.execute", "sql.execute", "sql.commit", "sql.execute"]


@each_driver
def test_a_crash_loses_the_open_transaction(driver, table):
    async def work():
        async with connected(driver, table.url) as client:
            try:
                await done(client.execute(table.insert(1)))
                await done(client.execute(table.insert(2)))
            finally:
                await done(client.commit())

    assert not harness_for(work).with_fault("sql.execute", call=1, crash=True).run().success
    assert table.take_rows() == []


@pytest.mark.parametrize("kind", [psycopg.Connection, psycopg.AsyncConnection])
@pytest.mark.parametrize("block", ["transaction", "copy"])
@pytest.mark.parametrize(("phase", "rows"), [("before", []), ("after", [1])])
def test_the_end_of_a_psycopg_block_is_a_call(table, kind, block, phase, rows):
    async def write(connection):
        async with AsyncExitStack() as stack:
            enter = stack.enter_context if kind is psycopg.Connection else stack.enter_async_context
            if block == "copy":
                copy = await done(enter(connection.cursor().copy(f"COPY {table.name} FROM STDIN")))
                await done(copy.write_row([1]))
            else:
                await done(enter(connection.transaction()))
                await done(connection.execute(table.insert(1)))

    async def work():
        connection = await done(kind.connect(table.url, autocommit=True))
        return type(await error_of(lambda: write(connection))), connection.broken

    target = "sql.execute" if block == "copy" else "sql.commit"
    assert outcome(work, target, phase=phase) == (psycopg.OperationalError, True)
    assert table.take_rows() == rows


def test_an_asyncpg_pool_replaces_a_broken_connection(table):
    async def work():
        async with asyncpg.create_pool(table.url, min_size=1, max_size=1) as pool:
            error = await error_of(lambda: pool.execute(table.insert(1)))
            async with pool.acquire() as connection:
                await (await connection.prepare(table.insert(2))).fetch()
            return type(error)

    assert outcome(work, "sql.execute") is asyncpg.ConnectionDoesNotExistError
    assert table.take_rows() == [2]


@pytest.mark.parametrize("driver", [each for each in SERVER_DRIVERS if "alchemy" not in each])
class TestAConnectionThatTheTestMade:
    async def test_it_stays_usable_after_a_fault(self, driver, table):
        async with connected(driver, table.url, begin=False) as client:

            async def work():
                error = await error_of(lambda: client.execute(table.insert(1)))
                await done(client.execute(table.insert(2)))
                return error is not None

            result = await harness_for(work).with_fault("sql.execute", call=0).run_async()
            assert result.output == [True]
            await done(client.execute("COMMIT"))
        assert table.take_rows() == [2]

    async def test_it_does_not_hide_that_a_transaction_was_lost(self, driver, table):
        async with connected(driver, table.url, begin=False) as client:

            async def work():
                if driver == "asyncpg":
                    await client.execute("BEGIN")
                await done(client.execute(table.insert(1)))
                errors = [await error_of(lambda: client.execute(table.insert(2))) for _ in "ab"]
                await done(client.execute("ROLLBACK"))
                await done(client.execute(table.insert(3)))
                await done(client.execute("COMMIT"))
                return [type(error) for error in errors]

            result = await harness_for(work).with_fault("sql.execute", call=1).run_async()
        [(injected, second)] = result.output
        assert injected is second is not type(None)
        assert table.take_rows() == [3]


def test_psycopg2s_blocks_helpers_and_cursor_classes_are_watched(table):
    connect = psycopg2.connect  # bound before the run

    def work():
        factory = psycopg2.extras.RealDictCursor
        with closing(connect(table.url, cursor_factory=factory)) as connection, connection:
            cursor = connection.cursor()
            psycopg2.extras.execute_values(cursor, f"INSERT INTO {table.name} VALUES %s", [[1]])
            cursor.executemany(f"INSERT INTO {table.name} VALUES (%s)", [[2], [3]])
            cursor.copy_from(io.StringIO("4"), table.name)
            cursor.copy_expert(f"COPY {table.name} FROM STDIN", io.StringIO("5"))
            cursor.callproc("now")
            cursor.execute(psycopg2.sql.SQL("SELECT 1"))

    assert calls_of(work) == [*["sql.execute"] * 6, "sql.commit"]
    assert table.take_rows() == [1, 2, 3, 4, 5]


def test_a_connection_that_the_job_drops_gives_up_its_locks(table):
    def work():
        for _ in range(2):
            connection = psycopg2.connect(table.url, options="-clock_timeout=5s")
            connection.cursor().execute(table.insert(1))
            del connection

    result = harness_for(work).run().should_be_successful()
    table.execute("SET lock_timeout = '5s'")
    table.execute(table.insert(1))
    assert len(result.calls) == 2


@pytest.mark.parametrize("driver", ["psycopg2"])
def test_a_psycopg2_error_has_its_real_code(driver, table):
    async def work():
        async with connected(driver, table.url) as client:
            client.execute(table.insert(1))
            return (await error_of(lambda: client.execute(table.insert(1)))).pgcode

    injected = outcome(work, "sql.execute", call=1, error=psycopg2.errors.UniqueViolation)
    assert injected == outcome(work) == "23505"


@pytest.mark.parametrize(
    ("error", "passes"),
    [
        (sqlite3.OperationalError("database is locked"), True),
        (sqlite3.OperationalError("no such table: t"), False),
        (psycopg2.OperationalError("server closed the connection"), True),
        (psycopg2.InterfaceError("connection already closed"), True),
        (psycopg2.errors.UniqueViolation(), False),
        (pymysql.OperationalError(2013, "Lost connection"), True),
        (pymysql.OperationalError(1213, "Deadlock"), True),
        (pymysql.OperationalError(1054, "Unknown column"), False),
        (exc.OperationalError("", (), sqlite3.OperationalError("database is locked")), True),
        (exc.OperationalError("", (), sqlite3.OperationalError("no such table: t")), False),
    ],
    ids=str,
)
def test_which_errors_are_transient(error, passes):
    assert any(adapter.is_transient(error) for adapter in ADAPTERS) is passes


@pytest.mark.parametrize("error", [sqlite3.OperationalError, pymysql.OperationalError])
def test_a_drivers_error_that_is_injected_into_a_node_is_transient(error):
    injected = harness_for(lambda: None).with_fault("work", error=error).run().error.__cause__
    assert any(adapter.is_transient(injected) for adapter in ADAPTERS)


@pytest.fixture(params=["file", "memory"])
def engine(request, tmp_path):
    name = f"/{tmp_path}/shop.db" if request.param == "file" else ""
    engine = sqlalchemy.create_engine(f"sqlite://{name}", connect_args={"timeout": 0})
    with engine.begin() as connection:
        connection.execute(text("CREATE TABLE orders (id int)"))
        connection.execute(text("INSERT INTO orders VALUES (0), (0), (0)"))
    yield engine
    engine.dispose()


def new_orders(engine):
    with engine.connect() as connection:
        return connection.scalars(text("SELECT id FROM orders WHERE id > 0")).all()


@pytest.mark.parametrize("phase", ["before", "after"])
def test_sqlite_loses_its_transaction_and_keeps_no_lock(engine, phase):
    async def work():
        with orm.Session(engine) as session:
            session.execute(text("INSERT INTO orders VALUES (1)"))
            error = await error_of(lambda: session.execute(text("SELECT * FROM orders")))
            next_error = await error_of(session.commit)
            session.rollback()
            session.execute(text("INSERT INTO orders VALUES (2)"))
            session.commit()
            return type(error), type(error.orig), type(next_error)

    seen = outcome(work, "sql.execute", call=1, phase=phase)
    assert seen == (exc.OperationalError, sqlite3.OperationalError, exc.PendingRollbackError)
    assert new_orders(engine) == [2]


def test_a_crash_leaves_the_tests_own_session_usable_and_empty(engine):
    with orm.Session(engine) as session:

        def work():
            session.execute(text("INSERT INTO orders VALUES (1)"))
            session.commit()

        assert not harness_for(work).with_fault("sql.commit", crash=True).run().success
        outcome(work)
    assert new_orders(engine) == [1]


def test_no_value_is_printed(engine):
    def work():
        with engine.begin() as connection:
            connection.execute(text("SELECT 's3cret', :value"), {"value": "s3cret"})

    described = str(harness_for(work).run().calls)
    assert "SELECT '...', ?" in described
    assert "s3cret" not in described
