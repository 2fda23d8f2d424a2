"""A table in each database, and one way to drive every SQL client."""

import os
import sqlite3
import uuid
from contextlib import asynccontextmanager, contextmanager, nullcontext
from types import SimpleNamespace

import asyncpg
import psycopg
import psycopg2
import pymysql
import pytest
import sqlalchemy
from adapter_kit import Proxy, done
from sqlalchemy.ext.asyncio import create_async_engine

SERVER_DRIVERS = [
    "psycopg",
    "async psycopg",
    "psycopg2",
    "asyncpg",
    "pymysql",
    "sqlalchemy+psycopg",
    "sqlalchemy+psycopg_async",
    "sqlalchemy+psycopg2",
    "sqlalchemy+asyncpg",
    "sqlalchemy+pymysql",
]
DRIVERS = [*SERVER_DRIVERS, "sqlite3", "sqlalchemy+pysqlite"]


class Table:
    """A new table. Clients reach it at `url`, which leads through `proxy` if it is on a server."""

    def __init__(self, connection, url, proxy):
        self.name = f"t{uuid.uuid4().hex}"
        url = url.set(drivername=url.get_backend_name(), port=proxy and proxy.port)
        self.url = url.render_as_string(hide_password=False)
        self.proxy = proxy
        self.select = f"SELECT id FROM {self.name} ORDER BY id"
        self.execute = connection.exec_driver_sql
        self.execute(f"CREATE TABLE {self.name} (id int PRIMARY KEY)")

    def insert(self, number):
        return f"INSERT INTO {self.name} VALUES ({number})"

    def kill_writers(self):
        self.execute(
            "SELECT pg_terminate_backend(pid, 5000) FROM pg_locks WHERE relation = %s::regclass",
            (self.name,),
        )

    def take_rows(self):
        """Return the committed rows, and delete them."""
        return sorted(self.execute(f"DELETE FROM {self.name} RETURNING id").scalars())


@contextmanager
def table_for(driver, folder):
    server = "mariadb" if "mysql" in driver else "postgres"
    address = os.environ.get(f"NPIPELINE_TEST_{server.upper()}_URL")
    if "sqlite" in driver:
        address = f"sqlite:///{folder}/shop.db"
    elif address is None:
        pytest.skip(f"needs a server: run pytest under .ci/with-{server}")
    url = sqlalchemy.make_url(address)
    engine = sqlalchemy.create_engine(
        url, poolclass=sqlalchemy.NullPool, isolation_level="AUTOCOMMIT"
    )
    with engine.connect() as connection:
        with Proxy(url.port) if url.port else nullcontext() as proxy:
            yield (table := Table(connection, url, proxy))
        table.execute(f"DROP TABLE {table.name}")


def engine_for(driver, url):
    create = (
        create_async_engine if "async" in driver or "aio" in driver else sqlalchemy.create_engine
    )
    return create(url.replace(":", driver.removeprefix("sqlalchemy") + ":", 1))


@asynccontextmanager
async def connected(driver, url, begin=True):
    """Give a new connection. asyncpg needs `begin`, as it starts no transaction by itself."""
    parts, closers = sqlalchemy.make_url(url), []

    def through_a_cursor(text):
        (cursor := connection.cursor()).execute(text)
        return cursor

    if driver == "asyncpg":
        connection = await asyncpg.connect(url)
        client = SimpleNamespace(is_broken=connection.is_closed)
        client.execute = lambda text: connection.fetch(text)
        client.commit = lambda: connection.execute("COMMIT")
        client.rollback = lambda: connection.execute("ROLLBACK")
        if begin:
            await (transaction := connection.transaction()).start()
            client.commit = transaction.commit
    else:
        if driver.startswith("sqlalchemy"):
            engine = engine_for(driver, url)
            connection, closers = await done(engine.connect()), [engine.dispose]
            execute, is_broken = connection.exec_driver_sql, lambda: connection.invalidated
        elif driver == "psycopg2":
            connection = psycopg2.connect(url)
            execute, is_broken = through_a_cursor, lambda: connection.closed
        elif driver == "pymysql":
            connection = pymysql.connect(**parts.translate_connect_args(username="user"))
            execute, is_broken = through_a_cursor, lambda: not connection.open
        elif driver == "sqlite3":
            connection = sqlite3.connect(parts.database)
            execute, is_broken = through_a_cursor, lambda: False
        else:
            kind = psycopg.Connection if driver == "psycopg" else psycopg.AsyncConnection
            connection = await done(kind.connect(url))
            execute, is_broken = connection.execute, lambda: connection.broken
        client = SimpleNamespace(execute=execute, is_broken=is_broken)
        # These look the method up at each call, since one that was bound before a run is not watched.
        client.commit, client.rollback = lambda: connection.commit(), lambda: connection.rollback()
    client.connection = connection
    try:
        yield client
    finally:
        for close in [connection.close, *closers]:
            await done(close())


async def rows_seen_by(client, table):
    reply = await done(client.execute(table.select))
    return [row[0] for row in (reply if isinstance(reply, list) else await done(reply.fetchall()))]
