import json
from dataclasses import dataclass
from decimal import Decimal

import httpx
import pytest

from npipeline import (
    Backoff,
    ConfigurationError,
    JsonLinesDeadLetterSink,
    ResiliencePolicyBuilder,
)
from npipeline.connectors import ConnectorError, HttpSink, RowError, is_transient

RETRY = ResiliencePolicyBuilder().when(is_transient).retry(2, backoff=Backoff.retry_after()).build()


@dataclass
class Order:
    id: int
    total: Decimal


def test_it_sends_json_with_the_same_key_in_each_attempt(server, run):
    server.replies((429, b"", {"Retry-After": "9"}), (204, b""))
    sink = HttpSink(server.url, method="put", idempotency_key=lambda order: order.id)

    result = run([Order(7, Decimal("19.90"))], sink, sink_policy=RETRY)

    assert (result.error, result.waits[0]) == (None, 9)
    sent = [(r.method, r.headers["Idempotency-Key"], json.loads(r.body)) for r in server.requests]
    assert sent == [("PUT", "7", {"id": 7, "total": "19.90"})] * 2
    assert server.requests[0].headers["Content-Type"] == "application/json"


def test_only_a_key_makes_it_idempotent():
    assert HttpSink("http://127.0.0.1", idempotency_key=str).idempotent
    assert not HttpSink("http://127.0.0.1").idempotent


@pytest.mark.parametrize("key", [None, True, "", "a\r\nX-Admin: 1", "é", " a", (1, 2)])
def test_an_item_with_no_usable_key_is_not_sent(server, run, key):
    error = run([1], HttpSink(server.url, idempotency_key=lambda item: key)).error
    assert isinstance(error, RowError)
    assert server.requests == []


@pytest.mark.parametrize("item", [{"total": float("nan")}, {"file": object()}])
def test_an_item_that_is_not_json_is_not_sent(server, run, item):
    assert isinstance(run([item], HttpSink(server.url)).error, RowError)
    assert server.requests == []


@pytest.mark.parametrize("status", [301, 302, 303, 307, 308])
def test_a_redirect_never_turns_the_item_into_a_get(server, run, status):
    server.replies((status, b"", {"Location": "/new"}), (201, b""))

    error = run([[1, 2]], HttpSink(server.url)).error

    sent = [(request.method, request.body) for request in server.requests]
    assert sent == [("POST", b"[1, 2]")] * (2 if status > 303 else 1)
    assert error is None if status > 303 else "would drop the body" in str(error)


def test_an_accepted_item_is_not_sent_again_for_a_broken_body(server, run):
    server.replies((None, b"HTTP/1.1 201 Created\r\nContent-Length: 99\r\n\r\n{"))
    assert run([1], HttpSink(server.url), sink_policy=RETRY).error is None
    assert len(server.requests) == 1


def test_a_dead_letter_holds_no_secret(server, pipeline_harness, tmp_path):
    server.replies((422, b"hunter2"))
    url = f"http://me:hunter2@127.0.0.1:{server.server_port}/a?key=hunter2"
    reject = ResiliencePolicyBuilder().on(httpx.HTTPStatusError).dead_letter().build()

    def post(builder, context):
        builder.set_dead_letter_sink(JsonLinesDeadLetterSink(tmp_path / "letters.jsonl"))
        builder.connect(builder.add_source([1]), builder.add_sink(HttpSink(url), policy=reject))

    pipeline_harness(post).run()
    letters = (tmp_path / "letters.jsonl").read_text()
    assert "/a?...: 422" in letters
    assert "hunter2" not in letters + repr(HttpSink(url))


async def test_by_hand_it_must_be_open_and_gives_the_item_back(server):
    server.replies((201, b""))
    sink = HttpSink(server.url)
    async with sink:
        assert await sink({"id": 1}) == {"id": 1}
    with pytest.raises(ConnectorError, match="not open"):
        await sink({"id": 2})


@pytest.mark.parametrize("options", [{"method": "GET"}, {"idempotency_key": "id"}])
def test_bad_options(options):
    with pytest.raises(ConfigurationError, match=next(iter(options))):
        HttpSink("http://127.0.0.1", **options)


@pytest.mark.parametrize("body", ['"é"', '"é"'.encode()])
def test_dumps_makes_the_body(server, run, body):
    server.replies((204, b""))
    assert run([object()], HttpSink(server.url, dumps=lambda item: body)).error is None
    assert [request.body for request in server.requests] == ['"é"'.encode()]


def test_an_item_that_dumps_refuses_is_not_sent(server, run):
    error = run([{"total": Decimal(1)}], HttpSink(server.url, dumps=json.dumps)).error
    assert isinstance(error, RowError)
    assert server.requests == []
