"""A transaction that the test opened before the run survives every fault, and is never committed.

In each test, row 0 is the test's own, and the job writes rows 1 and 2.
"""

import asyncio
from contextlib import AsyncExitStack, contextmanager, suppress

import pytest
from adapter_kit import done, error_of, harness_for
from sql_kit import DRIVERS, connected, engine_for, rows_seen_by
from sqlalchemy import exc, orm, text
from sqlalchemy.ext.asyncio import async_sessionmaker

from npipeline import PipelineExecutionError

# The fault, and the rows that are left if the job rolls back and gives up at its first error.
FAULTS = [
    pytest.param({}, [0, 1, 2], id="none"),
    pytest.param({"target": "sql.execute", "call": 0}, [0], id="first write"),
    pytest.param({"target": "sql.execute", "call": 1}, [0, 1], id="second write"),
    pytest.param({"target": "sql.commit", "call": 1}, [0, 1], id="commit"),
    pytest.param({"target": "sql.commit", "call": 1, "phase": "after"}, [0, 1, 2], id="lost reply"),
    pytest.param({"target": "sql.commit", "call": 1, "crash": True}, [0, 1], id="crash"),
]
each_fault = pytest.mark.parametrize(("fault", "rows"), FAULTS)
TWO_TRANSACTIONS = ["execute", "commit", "execute", "commit"]


def harness_with(work, fault):
    options = dict(fault)
    return (
        harness_for(work).with_fault(options.pop("target"), **options)
        if fault
        else harness_for(work)
    )


def check(result, fault):
    if not fault:
        assert [call.method for call in result.should_be_successful().calls] == TWO_TRANSACTIONS
    elif not fault.get("crash"):
        assert isinstance(result.error, PipelineExecutionError)
    assert result.success == (not fault)


@pytest.mark.parametrize("driver", DRIVERS)
@pytest.mark.parametrize("style", ["commit", "savepoint"])
async def test_on_a_plain_connection(driver, style, table):
    begin, end, undo = "SAVEPOINT job", "RELEASE SAVEPOINT job", "ROLLBACK TO SAVEPOINT job"

    async def work():
        for number in (1, 2):
            if style == "savepoint" or driver == "asyncpg":
                await done(client.execute(begin if style == "savepoint" else "BEGIN"))
            try:
                await done(client.execute(table.insert(number)))
                await done(client.commit() if style == "commit" else client.execute(end))
            except Exception:
                await done(client.rollback() if style == "commit" else client.execute(undo))
                raise

    async with connected(driver, table.url, begin=False) as client:
        if driver == "asyncpg":
            await client.execute("BEGIN")
        await done(client.execute(table.insert(0)))
        for fault, rows in (each.values for each in FAULTS):
            check(await harness_with(work, fault).run_async(), fault)
            assert await rows_seen_by(client, table) == rows, fault
            await done(client.execute(f"DELETE FROM {table.name} WHERE id > 0"))
        await done(client.rollback())
    assert table.take_rows() == []


@pytest.mark.parametrize("driver", ["psycopg", "async psycopg", "asyncpg"])
@each_fault
async def test_in_a_drivers_transaction_blocks(driver, table, fault, rows):
    async def enter(stack):
        block = client.connection.transaction()
        await done(
            (stack.enter_context if driver == "psycopg" else stack.enter_async_context)(block)
        )

    async def work():
        for number in (1, 2):
            async with AsyncExitStack() as stack:
                await enter(stack)
                with suppress(KeyError):  # an inner block that rolls back is no commit
                    async with AsyncExitStack() as inner:
                        await enter(inner)
                        raise KeyError
                await done(client.execute(table.insert(number)))

    async with connected(driver, table.url, begin=False) as client:
        with suppress(KeyError):
            async with AsyncExitStack() as stack:
                await enter(stack)
                await done(client.execute(table.insert(0)))
                check(await harness_with(work, fault).run_async(), fault)
                assert await rows_seen_by(client, table) == rows
                raise KeyError
    assert table.take_rows() == []


@contextmanager
def rolled_back(driver, table):
    engine = engine_for(driver, table.url)
    with engine.connect() as connection:
        transaction = connection.begin()
        yield connection
        assert transaction.is_active
        transaction.rollback()
    engine.dispose()
    assert table.take_rows() == []


SYNC_ENGINES = ["sqlalchemy+psycopg", "sqlalchemy+pymysql", "sqlalchemy+pysqlite"]


@pytest.mark.parametrize("driver", SYNC_ENGINES)
@pytest.mark.parametrize("mode", ["create_savepoint", "conditional_savepoint"])
@pytest.mark.parametrize("sessions", ["begin", "commit", "shared"])
def test_under_sqlalchemys_recipe(driver, table, mode, sessions):
    def save(session, number):
        session.execute(text(table.insert(number)))

    def work():
        for number in (1, 2):
            if sessions == "begin":
                with new_session.begin() as session:
                    save(session, number)
                continue
            with new_session() if sessions == "commit" else shared as session:
                save(session, number)
                session.commit()

    with rolled_back(driver, table) as connection:
        new_session = orm.sessionmaker(connection, join_transaction_mode=mode)
        connection.execute(text(table.insert(0)))
        with new_session() as shared:
            for fault, rows in (each.values for each in FAULTS):
                if sessions == "shared":
                    shared.connection()  # its savepoint is then older than the run
                check(harness_with(work, fault).run(), fault)
                assert connection.scalars(text(table.select)).all() == rows, fault
                connection.execute(text(f"DELETE FROM {table.name} WHERE id > 0"))


@pytest.mark.parametrize("driver", SYNC_ENGINES)
def test_a_transaction_that_is_still_empty_is_not_committed(driver, table):
    def work():
        connection.execute(text(table.insert(1)))
        connection.commit()

    with rolled_back(driver, table) as connection:
        harness_for(work).run().should_be_successful()
        assert connection.scalars(text(table.select)).all() == [1]


@pytest.mark.parametrize("driver", SYNC_ENGINES)
@each_fault
def test_in_a_session_that_is_bound_to_an_engine(driver, table, fault, rows):
    def work():
        for number in (1, 2):
            try:
                session.execute(text(table.insert(number)))
                session.commit()
            except exc.DBAPIError:
                session.rollback()
                raise

    engine = engine_for(driver, table.url)
    with orm.Session(engine) as session:
        session.execute(text(table.insert(0)))
        check(harness_with(work, fault).run(), fault)
        assert session.scalars(text(table.select)).all() == rows
    assert engine.pool.checkedout() == 0
    engine.dispose()
    assert table.take_rows() == []


@pytest.mark.parametrize("driver", [each for each in DRIVERS if each != "asyncpg"])
async def test_the_job_really_commits_a_transaction_that_a_read_left_open(driver, table):
    async def work():
        await done(client.execute(table.insert(1)))
        await done(client.commit())

    async with connected(driver, table.url) as client:
        assert await rows_seen_by(client, table) == []
        (await harness_for(work).run_async()).should_be_successful()
    assert table.take_rows() == [1]


@pytest.mark.parametrize("driver", ["psycopg2", "pymysql", "sqlalchemy+psycopg"])
async def test_a_job_cannot_commit_the_rest_of_a_transaction_that_it_lost(driver, table):
    async def work():
        client.execute(table.insert(1))
        await error_of(lambda: client.execute(table.insert(2)))
        return [
            await error_of(step) for step in (lambda: client.execute("SELECT 1"), client.commit)
        ]

    async with connected(driver, table.url) as client:
        client.execute(table.insert(0))
        result = await harness_for(work).with_fault("sql.execute", call=1).run_async()
        assert all(result.output[0])
        assert await rows_seen_by(client, table) == [0]


@pytest.mark.parametrize("driver", ["psycopg2"])
async def test_a_commit_after_a_refused_statement_is_a_rollback(driver, table):
    async def work():
        client.execute(table.insert(1))
        await error_of(lambda: client.execute(table.insert(1)))
        client.commit()

    async with connected(driver, table.url) as client:
        client.execute(table.insert(0))
        (await harness_for(work).run_async()).should_be_successful()
        assert await rows_seen_by(client, table) == [0]


@pytest.mark.parametrize("driver", ["sqlite3"])
async def test_a_named_dependency_does_not_commit_it_either(driver, table):
    class Orders:
        def save(self):
            client.connection.executescript(table.insert(1))
            client.commit()

    orders = Orders()
    async with connected(driver, table.url) as client:
        client.execute(table.insert(0))
        result = await harness_for(lambda: orders.save()).with_dependency(orders).run_async()
        assert [call.method for call in result.calls] == ["save"]
        assert await rows_seen_by(client, table) == [0, 1]
    assert table.take_rows() == []


@pytest.mark.parametrize(
    "driver", ["sqlalchemy+asyncpg", "sqlalchemy+psycopg_async", "sqlalchemy+aiosqlite"]
)
async def test_under_the_recipe_with_async_sessions(driver, table):
    class Row(orm.declarative_base()):
        __tablename__ = table.name
        id: orm.Mapped[int] = orm.mapped_column(primary_key=True)

    async def work():
        for number in (1, 2):
            async with new_session() as session:
                session.add(Row(id=number))
                await session.commit()

    engine = engine_for(driver, table.url)
    async with engine.connect() as connection:
        await connection.begin()
        new_session = async_sessionmaker(connection, join_transaction_mode="create_savepoint")
        await connection.execute(text(table.insert(0)))
        for fault, rows in (each.values for each in FAULTS):
            check(await harness_with(work, fault).run_async(), fault)
            assert (await connection.scalars(text(table.select))).all() == rows, fault
            await connection.execute(text(f"DELETE FROM {table.name} WHERE id > 0"))
    await engine.dispose()
    assert table.take_rows() == []


@pytest.mark.parametrize("driver", ["sqlalchemy+asyncpg", "sqlalchemy+psycopg_async"])
async def test_a_crash_that_cancels_a_rollback_does_not_end_it(driver, table):
    async def work():
        async with client.connection.begin_nested():
            await client.execute(table.insert(1))
            await client.execute(table.insert(2))

    async with connected(driver, table.url) as client:
        await client.execute(table.insert(0))
        result = await harness_for(work).with_fault("sql.execute", call=1, crash=True).run_async()
        assert not result.success
        assert await rows_seen_by(client, table) == [0]


@pytest.mark.parametrize("driver", ["sqlalchemy+psycopg"])
def test_closing_a_session_after_an_error_rolls_back_as_in_production(driver, table):
    def work():
        for number in (1, 2):
            with suppress(exc.OperationalError), orm.Session(connection) as session:
                session.execute(text(table.insert(number)))
                session.commit()

    with rolled_back(driver, table) as connection:
        harness_for(work).with_fault("sql.execute", call=0).run().should_be_successful()
        assert connection.scalars(text(table.select)).all() == [2]


@pytest.mark.parametrize("driver", ["async psycopg", "asyncpg", "sqlalchemy+asyncpg"])
async def test_a_query_that_is_cancelled_does_not_end_it(driver, table):
    async def work():
        await client.execute(table.insert(1))
        query = asyncio.ensure_future(client.execute(table.select))
        await asyncio.sleep(0)
        query.cancel()
        await asyncio.wait([query])
        return query.cancelled()

    async with connected(driver, table.url) as client:
        await client.execute(table.insert(0))
        assert (await harness_for(work).run_async()).output == [True]
        assert await rows_seen_by(client, table) == [0, 1]
