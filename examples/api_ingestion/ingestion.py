"""A nightly load: keeps a table in step with the customers of a paged API.

For each night from 1 to 3, start the stand-in with `python customers_api.py 1`, and give:

    npipeline run ingestion.py:nightly --checkpoint nightly.db --job night-1

Night 1 makes the table and loads 300 customers. One profile is broken, and is set aside.
Night 2 brings a new field, `country`. The API refuses the token half-way, and the run fails.
Night 3 first finishes night 2, which adds the column. Then it removes a customer who was deleted.

Then see how the nights went, and load the profile that was set aside:

    npipeline runs nightly.db
    npipeline dead-letters replay customers.db ingestion.py:nightly --table rejects

Kill it at any moment, and the same command goes on. For PostgreSQL, give --checkpoint and
-p database= a URL such as postgresql+psycopg://user@host/name. It needs the extras `http` and `sql`.
"""

import httpx
import sqlalchemy as sa

from npipeline import Backoff, RateLimit, ResiliencePolicyBuilder, SqlDeadLetterSink
from npipeline.connectors import HttpSource, Pages, RowError, SqlSink, is_transient

RETRY = ResiliencePolicyBuilder().when(is_transient).retry(3, backoff=Backoff.retry_after()).build()
SET_ASIDE = ResiliencePolicyBuilder().on(httpx.HTTPError).dead_letter().build()
BAD_RECORDS = ResiliencePolicyBuilder().on(RowError).dead_letter().build()
RECONNECT = ResiliencePolicyBuilder().on(sa.exc.OperationalError).retry(3).build()


async def fetch_profile(change, context):
    # The row is the customer as of now, so a late replay undoes no newer change.
    reply = await context.resources["crm"].get(f"/customers/{change['id']}")
    return reply.raise_for_status().json()


def enrichment(builder, context):
    builder.connect(
        builder.add_composite_input(),
        builder.add_transform(fetch_profile, "profile", policy=RETRY, rate_limit=RateLimit(200)),
        builder.add_transform(lambda row: {**row, "pays": row.get("plan") == "pro"}, "classify"),
        builder.add_composite_output(),
    )


def nightly(builder, context):
    database = context.parameters.get("database", "sqlite:///customers.db")
    crm = httpx.AsyncClient(
        base_url=context.parameters.get("api", "http://127.0.0.1:8765"),
        transport=context.parameters.get("transport"),
    )
    changes = HttpSource(
        "/customers",
        records="data",
        paginate=Pages.after("change", "after", until=lambda body: not body["has_more"]),
        cursor=("updated_at", "since"),
        client=crm,
    )
    table = SqlSink(
        database, "customers", upsert_on="id", create=True, delete_when=lambda row: "deleted" in row
    )
    builder.add_resource(crm, "crm")
    builder.set_dead_letter_sink(SqlDeadLetterSink(database, "rejects"))
    builder.connect(
        builder.add_source(changes, "read", policy=BAD_RECORDS),
        builder.add_composite(enrichment, "enrich", concurrency=8, policy=SET_ASIDE),
        builder.add_batch(100),
        builder.add_sink(table, "save", policy=RECONNECT),
    )
