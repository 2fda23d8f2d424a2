"""These need a Redis that they may write to, whose URL is in NPIPELINE_TEST_REDIS_URL."""

import json
import os
import socket
import sqlite3
import subprocess
import sys
from contextlib import closing
from uuid import uuid4

import pytest

redis = pytest.importorskip("redis")
pytest.importorskip("httpx")
pytest.importorskip("sqlalchemy")

import payments_worker  # noqa: E402
from payment_gateway import BUSY_CENTS, DECLINED_CENTS, Gateway  # noqa: E402

URL = os.environ.get("NPIPELINE_TEST_REDIS_URL")


class Stream:
    def __init__(self, client):
        self.client, self.name = client, f"payments-{uuid4().hex}"

    def add(self, **payment):
        self.client.xadd(self.name, {"value": json.dumps(payment)})

    def pending(self):
        return self.client.xpending(self.name, "chargers")["pending"]


@pytest.fixture
def stream():
    if not URL:
        pytest.skip("needs a Redis: set NPIPELINE_TEST_REDIS_URL")
    with redis.Redis.from_url(URL) as client:
        yield (made := Stream(client))
        client.delete(made.name)


@pytest.fixture
def gateway():
    with Gateway() as gateway:
        yield gateway


@pytest.fixture
def harness(pipeline_harness, stream, gateway, tmp_path):
    payments_worker.create_ledger(tmp_path / "ledger.db")
    return pipeline_harness(payments_worker.payments).with_parameters(
        {
            "redis": URL,
            "stream": stream.name,
            # End with the stream, and take over at once from a run that has crashed.
            "reading": {"until_end": True, "claim_after": 0},
            "gateway": gateway.url,
            "ledger": tmp_path / "ledger.db",
            "rejects": tmp_path / "rejects.jsonl",
        }
    )


def ledger(folder):
    with closing(sqlite3.connect(folder / "ledger.db")) as database:
        return database.execute("SELECT id, cents FROM ledger ORDER BY cents").fetchall()


@pytest.mark.slow
@pytest.mark.explore(only=["charge", "record"])
def test_a_payment_is_charged_and_recorded_once_whatever_fails(harness, stream, gateway, tmp_path):
    stream.add(id="a", cents=500)

    harness.run().should_be_successful()

    assert list(gateway.charges.values()) == [{"id": "a", "cents": 500}]
    assert (ledger(tmp_path), stream.pending()) == ([("a", 500)], 0)


def test_declined_and_malformed_payments_are_set_aside(harness, stream, tmp_path):
    stream.add(id="a", cents=DECLINED_CENTS)
    stream.add(id="b")
    stream.add(id="c", cents=500)

    result = harness.run().should_be_successful()

    assert sorted(letter.decision_node_id for letter in result.dead_letters) == ["charge", "read"]
    assert (ledger(tmp_path), stream.pending()) == ([("c", 500)], 0)


@pytest.mark.slow
def test_sigterm_ends_it_within_five_seconds_while_a_payment_waits_to_retry(stream, tmp_path):
    stream.add(id="a", cents=1)
    stream.add(id="b", cents=BUSY_CENTS)
    command = [sys.executable, payments_worker.__file__, URL, stream.name]

    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as worker:
        try:
            assert all(worker.stdout.readline().startswith("charged") for _ in range(4))
            worker.terminate()
            assert worker.wait(5) == 0
        finally:
            worker.kill()

    assert ledger(tmp_path)[0] == ("a", 1)
    assert len(ledger(tmp_path)) + stream.pending() == 5


def test_it_says_so_if_redis_is_missing():
    with socket.create_server(("127.0.0.1", 0)) as unused:
        url = f"redis://127.0.0.1:{unused.getsockname()[1]}"

    with pytest.raises(SystemExit, match="Start redis-server"):
        payments_worker.main(url)
