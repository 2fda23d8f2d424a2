"""Copies customers from a paged API into SQLite, with a score for each.

python ingestion.py
"""

import sqlite3

from customers_api import CustomersApi, RateLimited, serving

from npipeline import (
    CompositeContextConfiguration,
    JsonLinesDeadLetterSink,
    PipelineContext,
    PipelineRunner,
    RateLimit,
    ResiliencePolicyBuilder,
    SourceNode,
)


def retry_after(failure):
    return failure.error.retry_after


class Customers(SourceNode):
    """After a restart it carries on with the customer that it had reached."""

    on_restart = "resume"

    def __init__(self, api):
        self.api = api
        self.next_page = 0
        self.unread = []

    async def open_stream(self, context):
        while True:
            while self.unread:
                yield self.unread.pop(0)
            self.unread = await self.api.page(self.next_page)
            self.next_page += 1
            if not self.unread:
                return


class Table:
    """One transaction per batch, so a batch that fails leaves nothing behind."""

    def __init__(self, path):
        self.path = path

    def __enter__(self):
        self.connection = sqlite3.connect(self.path)
        self.connection.execute(
            "CREATE TABLE IF NOT EXISTS customers (id PRIMARY KEY, email NOT NULL, score)"
        )

    def __exit__(self, *error):
        self.connection.close()

    def __call__(self, batch):
        with self.connection:
            self.connection.executemany(
                "INSERT OR REPLACE INTO customers VALUES (:id, :email, :score)", batch
            )


async def add_score(customer, context):
    return {**customer, "score": await context.parameters["api"].score(customer["id"])}


def scoring(builder, context):
    wait = ResiliencePolicyBuilder().on(RateLimited).retry(5, backoff=retry_after).build()
    builder.connect(
        builder.add_composite_input(),
        builder.add_transform(
            add_score, "score", policy=wait, rate_limit=RateLimit(200), timeout=30
        ),
        builder.add_composite_output(),
    )


def ingestion(builder, context):
    resume = ResiliencePolicyBuilder().on(RateLimited).restart(5, backoff=retry_after).build()
    isolate = ResiliencePolicyBuilder().on(sqlite3.IntegrityError).split(then="dead_letter").build()
    with_parameters = CompositeContextConfiguration(inherit_parent_parameters=True)
    builder.set_dead_letter_sink(JsonLinesDeadLetterSink(context.parameters["rejects"]))
    builder.connect(
        builder.add_source(Customers(context.parameters["api"]), "read", policy=resume),
        builder.add_composite(
            scoring, "enrich", concurrency=8, context_configuration=with_parameters
        ),
        builder.add_batch(500),
        builder.add_sink(
            Table(context.parameters["database"]), "save", policy=isolate, idempotent=True
        ),
    )


def sample_customers(count):
    """Customer 7 has no email, which the table refuses."""
    return [{"id": n, "email": None if n == 7 else f"c{n}@example.com"} for n in range(count)]


if __name__ == "__main__":
    with serving(sample_customers(600)) as port:
        parameters = {
            "api": CustomersApi(port),
            "database": "customers.db",
            "rejects": "rejects.jsonl",
        }
        nodes = PipelineRunner().run(ingestion, PipelineContext(parameters)).nodes
    print(f"{nodes['read'].emitted} customers read, {nodes['save'].dead_lettered} set aside")
