import sqlite3
from contextlib import closing

import pytest
from customers_api import CustomersApi, RateLimited, serving
from ingestion import ingestion, sample_customers

from npipeline import read_dead_letters


class FakeApi:
    def __init__(self, count):
        self.customers = sample_customers(count)

    async def page(self, number):
        return self.customers[3 * number : 3 * number + 3]

    async def score(self, customer_id):
        return 1


@pytest.fixture
def harness(pipeline_harness, tmp_path):
    paths = {"database": tmp_path / "customers.db", "rejects": tmp_path / "rejects.jsonl"}
    return pipeline_harness(ingestion).with_parameters(paths)


def with_fake(harness, count):
    api = FakeApi(count)
    return harness.with_parameter("api", api).with_shared(api).with_mock_sinks()


def test_against_a_real_server_one_bad_row_costs_one_dead_letter(harness, tmp_path):
    with serving(sample_customers(520), retry_after=600) as port:
        result = harness.with_parameter("api", CustomersApi(port)).run()

    result.should_lose_nothing(allow_dead_letters=True)
    result.should_have_restarted("read", 1).should_have_retried("enrich::score", 1)
    assert result.duration >= 600
    assert [len(batch) for batch in result.inputs_of("save")] == [500, 20]
    with closing(sqlite3.connect(tmp_path / "customers.db")) as database:
        saved = [row[0] for row in database.execute("SELECT id FROM customers ORDER BY id")]
    assert saved == [n for n in range(520) if n != 7]
    [letter] = read_dead_letters(tmp_path / "rejects.jsonl")
    assert letter.item == [{"id": 7, "email": None, "score": 7}]


def test_scoring_keeps_to_its_rate_limit(harness):
    assert with_fake(harness, 601).run().should_lose_nothing().duration == 3


@pytest.mark.inject_fault("read", error=RateLimited(120), item=4, expect="restart")
def test_reading_waits_as_long_as_it_is_told_and_carries_on(harness):
    result = with_fake(harness, 7).run()

    assert [customer["id"] for customer in result.outputs_of("read")] == list(range(7))
    assert result.duration == 120


def test_no_single_fault_does_harm(harness):
    with_fake(harness, 5).explore().should_be_safe().should_survive("read", "enrich::score", "save")
