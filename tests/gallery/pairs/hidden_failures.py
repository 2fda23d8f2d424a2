"""A call fails, and the job carries on as if it had not."""

import asyncio
import contextlib
import functools
import logging

import httpx
import pytest
import requests
import responses
from gallery_kit import RETRY, RETRY_HTTP, AsyncTable, Table, for_each, http_client, retry_on

from npipeline import InMemoryDeadLetterSink, ResiliencePolicyBuilder

log = logging.getLogger(__name__)


@pytest.mark.explore
def test_an_error_is_logged_and_swallowed(pipeline_harness, fixed):
    """The node catches the error that its retry rule was written for."""
    index = Table()

    def publish(document):
        try:
            index.put(document)
        except Exception:
            log.warning("could not index %s", document)
            if fixed:
                raise

    job = for_each(["a", "b"], publish, policy=RETRY)
    pipeline_harness(job).with_dependency(index, "index").run().should_lose_nothing()
    assert sorted(index.rows) == ["a", "b"]


@pytest.mark.explore
def test_the_status_is_never_read(pipeline_harness, fixed):
    """httpx raises nothing for a 503."""
    contacts = set()

    def crm(request):
        contacts.add(request.url.path)
        return httpx.Response(204)

    client = http_client(crm)

    def push(name):
        reply = client.put(f"/{name}")
        if fixed:
            reply.raise_for_status()

    pipeline_harness(for_each(["ann", "bob"], push, policy=RETRY_HTTP)).run().should_lose_nothing()
    assert contacts == {"/ann", "/bob"}


@pytest.mark.explore
@responses.activate
def test_a_failed_page_looks_like_the_last(pipeline_harness, fixed):
    """The loop ends at the first reply that is not OK."""
    responses.get("https://api.example/1", json={"rows": ["a"], "next": "https://api.example/2"})
    responses.get("https://api.example/2", json={"rows": ["b"], "next": None})
    saved = set()

    def rows():
        url = "https://api.example/1"
        while url:
            reply = requests.get(url, timeout=5)
            if fixed:
                reply.raise_for_status()
            if not reply.ok:
                break
            yield from reply.json()["rows"]
            url = reply.json()["next"]

    pipeline_harness(for_each(rows, saved.add)).run().should_be_successful()
    assert saved == {"a", "b"}


class Stream:
    def __init__(self):
        self.records = set()

    def put_records(self, records):
        self.records.update(records)
        return {"failed": 0}


@pytest.mark.explore
def test_a_failure_inside_an_ok_reply(pipeline_harness, fixed):
    """A bulk API counts the records that it throttled, in a reply that nobody reads."""
    stream = Stream()

    def send(batch):
        reply = stream.put_records(batch)
        if fixed and reply["failed"]:
            raise ConnectionError("throttled")

    def forward(builder, context):
        source, batches = builder.add_source([1, 2, 3]), builder.add_batch(2)
        builder.connect(source, batches, builder.add_sink(send, policy=RETRY))

    throttled = {"put_records": lambda records: {"failed": len(records)}}
    pipeline_harness(forward).with_dependency(stream, replies=throttled).run().should_lose_nothing()
    assert stream.records == {1, 2, 3}


@pytest.mark.explore
def test_a_failure_is_cached(pipeline_harness, fixed):
    """The fallback for one failed look-up is remembered for every later order."""
    rates, totals = Table({"PLN": 4}), Table()

    def pricing(builder, context):
        @functools.cache
        def rate(currency):
            try:
                return rates.get(currency)
            except ConnectionError:
                if fixed:
                    raise
                return None

        def convert(amount):
            if rate("PLN") is None:
                raise ConnectionError("no rate yet")
            totals.put(amount, amount * rate("PLN"))

        policy = retry_on(ConnectionError, then="fail" if fixed else "skip")
        builder.connect(builder.add_source([1, 2]), builder.add_sink(convert, policy=policy))

    pipeline_harness(pricing).with_dependency(rates, "rates").run().should_be_successful()
    assert totals.rows == {1: 4, 2: 8}


@pytest.mark.explore
def test_an_item_is_skipped_when_its_retries_run_out(pipeline_harness, fixed):
    """An outage that outlasts the retries leaves no trace of the item."""
    table = Table()

    def load(builder, context):
        builder.set_dead_letter_sink(InMemoryDeadLetterSink())
        policy = retry_on(ConnectionError, then="dead_letter" if fixed else "skip")
        builder.connect(builder.add_source([1, 2]), builder.add_sink(table.put, policy=policy))

    pipeline_harness(load).with_dependency(table).run().should_be_successful()
    assert sorted(table.rows) == [1, 2]


@pytest.mark.explore
def test_a_retry_loop_falls_off_its_end(pipeline_harness, fixed):
    """After the last attempt the loop just ends, and the node returns."""
    table = AsyncTable()

    async def save(row):
        for attempt in range(4):
            try:
                return await table.put(row)
            except ConnectionError:
                if fixed and attempt == 3:
                    raise
                await asyncio.sleep(2**attempt)
        return None

    pipeline_harness(for_each([1, 2], save)).with_dependency(table).run().should_lose_nothing()
    assert sorted(table.rows) == [1, 2]


@pytest.mark.explore
def test_a_failed_dead_letter_write_goes_unnoticed(pipeline_harness, fixed):
    """The dead-letter sink is written never to raise, so the item is nowhere."""
    table, parked = Table(), Table()

    class Parking:
        def handle(self, letter, context):
            with contextlib.nullcontext() if fixed else contextlib.suppress(ConnectionError):
                parked.put(letter.item)

    def load(builder, context):
        builder.set_dead_letter_sink(Parking())
        policy = retry_on(ConnectionError, times=1, then="dead_letter")
        builder.connect(builder.add_source([1, 2]), builder.add_sink(table.put, policy=policy))

    harness = pipeline_harness(load).with_dependency(table).with_dependency(parked, "parked")
    harness.run().should_be_successful()
    assert {*table.rows, *parked.rows} == {1, 2}


class Warehouse:
    def __init__(self):
        self.held = []

    def hold(self, order):
        self.held.append(order)

    def free(self, order):
        self.held.remove(order)


@pytest.mark.explore(crashes=False)
def test_a_compensation_fails_unnoticed(pipeline_harness, fixed):
    """Shipping fails, freeing the stock fails too, and the retry holds the stock again."""
    warehouse, shipments = Warehouse(), Table()

    def free(order):
        for _ in range(5 if fixed else 1):
            with contextlib.suppress(ConnectionError):
                return warehouse.free(order)
        return None

    def fulfil(order):
        warehouse.hold(order)
        try:
            shipments.put(order)
        except ConnectionError:
            free(order)
            raise

    harness = pipeline_harness(for_each([1], fulfil, policy=RETRY)).with_dependency(shipments)
    harness.with_dependency(warehouse, errors=[ConnectionRefusedError]).run().should_be_successful()
    assert warehouse.held == [1]


@pytest.mark.explore(crashes=False)
def test_a_predicate_skips_timeouts(pipeline_harness, fixed):
    """The rule names no error, and takes a slow service for a bad item."""
    table = Table()
    rule = ResiliencePolicyBuilder().when(lambda error: isinstance(error, TimeoutError))
    policy = (rule.retry(1) if fixed else rule.skip()).build()

    job = for_each([1, 2], lambda row: table.put(row), policy=policy)
    pipeline_harness(job).with_dependency(table).run().should_be_successful()
    assert sorted(table.rows) == [1, 2]
