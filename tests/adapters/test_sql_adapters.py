import os
import sqlite3
import uuid
from contextlib import AsyncExitStack, asynccontextmanager

import asyncpg
import psycopg
import pytest
import sqlalchemy
from adapter_kit import Proxy, calls_of, done, error_of, harness_for, outcome
from sqlalchemy import exc, orm, text
from sqlalchemy.ext.asyncio import create_async_engine

DRIVERS = [
    "psycopg",
    "async psycopg",
    "asyncpg",
    "sqlalchemy+psycopg",
    "sqlalchemy+psycopg_async",
    "sqlalchemy+asyncpg",
]
each_driver = pytest.mark.parametrize("driver", DRIVERS)


class Table:
    """A new table in PostgreSQL, reached through a proxy."""

    def __init__(self, connection, url, proxy):
        self.name = f"t{uuid.uuid4().hex}"
        self.url = url.set(port=proxy.port).render_as_string(hide_password=False)
        self.proxy = proxy
        self._connection = connection
        connection.execute(f"CREATE TABLE {self.name} (id int PRIMARY KEY)")

    def insert(self, number):
        return f"INSERT INTO {self.name} VALUES ({number})"

    def kill_writers(self):
        self._connection.execute(
            "SELECT pg_terminate_backend(pid, 5000) FROM pg_locks WHERE relation = %s::regclass",
            [self.name],
        )

    def take_rows(self):
        return sorted(
            n for (n,) in self._connection.execute(f"DELETE FROM {self.name} RETURNING id")
        )


@pytest.fixture
def table():
    address = os.environ.get("NPIPELINE_TEST_POSTGRES_URL")
    if address is None:
        pytest.skip("needs PostgreSQL: run under .ci/with-postgres")
    url = sqlalchemy.make_url(address).set(drivername="postgresql")
    with psycopg.connect(url.render_as_string(hide_password=False), autocommit=True) as connection:
        with Proxy(url.port) as proxy:
            yield (table := Table(connection, url, proxy))
        connection.execute(f"DROP TABLE {table.name}")


class Client:
    """One open transaction, in the words of each library."""

    def __init__(self, execute, commit, is_broken):
        self.execute, self.commit, self.is_broken = execute, commit, is_broken


@asynccontextmanager
async def connected(driver, url):
    if driver == "asyncpg":
        connection = await asyncpg.connect(url)
        await (transaction := connection.transaction()).start()
        client = Client(connection.execute, transaction.commit, connection.is_closed)
        closers = [connection.close]
    elif driver.startswith("sqlalchemy"):
        create = create_async_engine if "async" in driver else sqlalchemy.create_engine
        engine = create(url.replace("postgresql", driver.replace("sqlalchemy", "postgresql")))
        connection = await done(engine.connect())
        client = Client(
            connection.exec_driver_sql, connection.commit, lambda: connection.invalidated
        )
        closers = [connection.close, engine.dispose]
    else:
        kind = psycopg.Connection if driver == "psycopg" else psycopg.AsyncConnection
        connection = await done(kind.connect(url))
        client = Client(connection.execute, connection.commit, lambda: connection.broken)
        closers = [connection.close]
    try:
        yield client
    finally:
        for close in closers:
            await done(close())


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
            return type(error), flag, is_broken, type(next_error)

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


@each_driver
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
