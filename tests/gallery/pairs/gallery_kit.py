"""What several of the gallery's pipelines and tests have in common."""

from dataclasses import dataclass, field

import httpx
import sqlalchemy as sa

from npipeline import ResiliencePolicyBuilder


def retry_on(*errors, times=2, **options):
    return ResiliencePolicyBuilder().on(*errors).retry(times, **options).build()


RETRY = retry_on(ConnectionError)
RETRY_HTTP = retry_on(httpx.TransportError, httpx.HTTPStatusError)
RETRY_SQL = retry_on(sa.exc.OperationalError)


def for_each(items, action, **options):
    """The pipeline that hands `items` to the sink `action`, which takes the options."""

    def job(builder, context):
        builder.connect(builder.add_source(items, "read"), builder.add_sink(action, **options))

    return job


def http_client(handler, kind=httpx.Client):
    return kind(transport=httpx.MockTransport(handler), base_url="https://api.example")


def execute(engine, *statements):
    with engine.begin() as connection:
        for statement in statements:
            connection.exec_driver_sql(statement)


def column(engine, query):
    with engine.connect() as connection:
        return connection.exec_driver_sql(query).scalars().all()


class Table:
    """A store whose writes are harmless to repeat."""

    def __init__(self, rows=()):
        self.rows = dict(rows)

    def get(self, key, default=None):
        return self.rows.get(key, default)

    def put(self, key, value=True):
        self.rows[key] = value


class AsyncTable:
    def __init__(self, rows=()):
        self.rows = dict(rows)

    async def get(self, key, default=None):
        return self.rows.get(key, default)

    async def put(self, key, value=True):
        self.rows[key] = value


@dataclass(slots=True)
class Labels:
    """A shop that sells one shipping label for each key, and one more for each call without."""

    bought: dict = field(default_factory=dict)

    def buy(self, parcel, key=None):
        self.bought[key or len(self.bought)] = parcel
        return parcel
