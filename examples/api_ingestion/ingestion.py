"""A nightly load: copies the customers that have changed from a paged API into a table.

    python ingestion.py                     300 customers; one profile fails, and is set aside
    python ingestion.py --day 2             only the two that are new or changed
    python ingestion.py --day 2 --replay    the one that was set aside

Kill it at any moment, and the same command goes on. The rows and the dead letters are in
customers.db, and the checkpoint in nightly.db. For PostgreSQL, give --database and --checkpoint a
URL such as postgresql+psycopg://user@host/name. It needs the extras `http` and `sql`, and starts a
stand-in for the API by itself.
"""

import argparse

import httpx
import sqlalchemy as sa
from customers_api import crm_on, serving

from npipeline import (
    Backoff,
    Checkpoint,
    PipelineContext,
    PipelineRunner,
    RateLimit,
    ResiliencePolicyBuilder,
    SqlDeadLetterSink,
    replay_dead_letters,
)
from npipeline.connectors import HttpSource, Pages, RowError, SqlSink, is_transient

RETRY = ResiliencePolicyBuilder().when(is_transient).retry(3, backoff=Backoff.retry_after()).build()
SET_ASIDE = ResiliencePolicyBuilder().on(httpx.HTTPError).dead_letter().build()
BAD_RECORDS = ResiliencePolicyBuilder().on(RowError).dead_letter().build()
RECONNECT = ResiliencePolicyBuilder().on(sa.exc.OperationalError).retry(3).build()


async def fetch_profile(change, context):
    # The row is the customer as of now, so a letter that is replayed late undoes no newer change.
    reply = await context.resources["crm"].get(f"/customers/{change['id']}")
    return reply.raise_for_status().json()


def enrichment(builder, context):
    builder.connect(
        builder.add_composite_input(),
        builder.add_transform(fetch_profile, "profile", policy=RETRY, rate_limit=RateLimit(200)),
        builder.add_transform(lambda row: {**row, "pays": row["plan"] != "free"}, "classify"),
        builder.add_composite_output(),
    )


def nightly(builder, context):
    database = context.parameters["database"]
    crm = httpx.AsyncClient(base_url=context.parameters["api"])
    changes = HttpSource(
        "/customers",
        records="data",
        paginate=Pages.link(),
        cursor=("updated_at", "since"),
        client=crm,
    )
    builder.add_resource(crm, "crm")
    builder.set_dead_letter_sink(SqlDeadLetterSink(database, "rejects"))
    builder.connect(
        builder.add_source(changes, "read", policy=BAD_RECORDS),
        builder.add_composite(enrichment, "enrich", concurrency=8, policy=SET_ASIDE),
        builder.add_batch(100),
        builder.add_sink(SqlSink(database, "customers", upsert_on="id"), "save", policy=RECONNECT),
    )


def create_table(database):
    with sa.create_engine(database, poolclass=sa.NullPool).begin() as connection:
        connection.exec_driver_sql(
            "CREATE TABLE IF NOT EXISTS customers "
            "(id INTEGER PRIMARY KEY, email TEXT, plan TEXT, pays BOOLEAN, updated_at TEXT)"
        )


def main(arguments=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--database", default="sqlite:///customers.db", help="a SQLAlchemy URL")
    parser.add_argument("--checkpoint", default="nightly.db", help="a path or a URL")
    parser.add_argument("--day", type=int, choices=[1, 2], default=1, help="for the stand-in")
    parser.add_argument(
        "--port", type=int, default=8765, help="the stand-in's, the same in each run"
    )
    parser.add_argument("--replay", action="store_true", help="replay the dead letters")
    options = parser.parse_args(arguments)
    database = options.database
    create_table(database)
    with serving(crm_on(options.day), options.port) as api:
        parameters = {"api": api, "database": database}
        context = PipelineContext(parameters, checkpoint=Checkpoint(options.checkpoint, every=0.5))
        if options.replay:
            report = replay_dead_letters(
                nightly, SqlDeadLetterSink(database, "rejects"), context
            ).run
        else:
            report = PipelineRunner().run(nightly, context)
    if report is None:
        print("Nothing to replay")
    else:
        enrich = report.nodes["enrich"]
        print(f"{enrich.emitted} saved, {enrich.dead_lettered} set aside")


if __name__ == "__main__":
    main()
