"""Charges the payments of a Redis stream over HTTP, and keeps a ledger. Run as many as you like.

python payments_worker.py [REDIS_URL]      (SIGTERM or Ctrl-C stops it)

It needs the extras `redis`, `http` and `sql`. It brings up a fake gateway, adds a few payments to
the stream, and writes ledger.db and rejects.jsonl in the current folder.
"""

import signal
import sqlite3
import sys
import threading
from contextlib import closing
from dataclasses import dataclass
from uuid import uuid4

import httpx
from payment_gateway import Gateway
from sqlalchemy.exc import OperationalError

from npipeline import (
    Backoff,
    JsonLinesDeadLetterSink,
    PipelineCancelledError,
    PipelineContext,
    PipelineRunner,
    ResiliencePolicyBuilder,
)
from npipeline.connectors import (
    BrokerError,
    HttpSink,
    RedisStreamSink,
    RedisStreamSource,
    RowError,
    SqlSink,
    is_transient,
)

GRACE_SECONDS = 2


@dataclass
class Payment:
    id: str
    cents: int


def is_declined(error):
    return isinstance(error, httpx.HTTPStatusError) and error.response.status_code == 402


def payments(builder, context):
    """A payment can come twice. The key keeps it to one charge, and the upsert to one row."""
    settings = context.parameters
    stream = RedisStreamSource(
        settings["redis"], settings["stream"], "chargers", Payment, **settings.get("reading", {})
    )
    gateway = HttpSink(settings["gateway"], idempotency_key=lambda payment: payment.id)
    ledger = SqlSink(settings["ledger"], "ledger", upsert_on="id")

    reading = ResiliencePolicyBuilder().on(RowError).dead_letter().on(ConnectionError).restart(10)
    charging = ResiliencePolicyBuilder().when(is_declined).dead_letter()
    charging = charging.when(is_transient).retry(4, Backoff.retry_after())
    writing = ResiliencePolicyBuilder().on(OperationalError).retry(3)

    builder.set_dead_letter_sink(JsonLinesDeadLetterSink(settings["rejects"]))
    builder.connect(
        builder.add_source(stream, "read", policy=reading.build(), max_in_flight=100),
        builder.add_transform(lambda message: message.value, "open"),
        builder.add_transform(gateway, "charge", policy=charging.build(), concurrency=8),
        builder.add_sink(ledger, "record", policy=writing.build()),
    )


def create_ledger(path):
    with closing(sqlite3.connect(path)) as database:
        database.execute("CREATE TABLE IF NOT EXISTS ledger (id TEXT PRIMARY KEY, cents INTEGER)")


def stop_on_signals(context):
    """Finish the payments in hand, but give up on a slow one: it stays in the stream."""

    def stop(*_):
        context.request_stop()
        timer = threading.Timer(GRACE_SECONDS, context.cancellation_token.cancel)
        timer.daemon = True
        timer.start()

    signal.signal(signal.SIGTERM, stop)
    signal.signal(signal.SIGINT, stop)


def main(url="redis://127.0.0.1:6379", stream="payments"):
    try:
        with RedisStreamSink(url, stream) as add:
            add([Payment(uuid4().hex, cents) for cents in (500, 1250, 99)])
    except BrokerError as error:
        sys.exit(f"{error}\nThis example needs Redis. Start redis-server, or pass the URL of one.")
    create_ledger("ledger.db")
    with Gateway(on_charge=lambda payment: print(f"charged {payment}", flush=True)) as gateway:
        places = {"redis": url, "stream": stream, "gateway": gateway.url}
        context = PipelineContext({**places, "ledger": "ledger.db", "rejects": "rejects.jsonl"})
        stop_on_signals(context)
        try:
            report = PipelineRunner().run(payments, context)
        except PipelineCancelledError as error:
            report = error.report
    print(f"stopped, after recording {report.nodes['record'].emitted} payments")


if __name__ == "__main__":
    main(*sys.argv[1:])
