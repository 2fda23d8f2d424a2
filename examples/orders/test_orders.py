"""Testing a composed pipeline, step by step. Run it with `pytest -v`."""

from decimal import Decimal
from pathlib import Path
from unittest.mock import Mock

import pytest
from geo_service import REGIONS, SessionExpired, UnknownAddress
from hypothesis import strategies as st
from orders import EnrichedOrder, Enrichment, Order, Orders, Pricing, main

from npipeline import CircuitOpenError, CompositeContextKeys, read_dead_letters
from pytest_npipeline import check_isolation

ORDERS = [Order("001", "N1", Decimal("100.00")), Order("002", "S2", Decimal("40.00"))]
ENRICHED = [
    EnrichedOrder("001", "north", Decimal("100.00"), Decimal("20.00")),
    EnrichedOrder("002", "south", Decimal("40.00"), Decimal("4.00")),
]


class FakeGeo:
    """A service that always works. Its failures are injected below, not written here."""

    logins = 0

    async def log_in(self):
        self.logins += 1

    async def log_out(self):
        pass

    async def region_of(self, postcode):
        return REGIONS[postcode]


@pytest.fixture
def geo():
    return FakeGeo()


@pytest.fixture
def orders(pipeline_harness, geo):
    """The whole pipeline on two orders. No file is read or written."""
    paths = {"input": "in.csv", "output": "out.csv", "rejects": "rejects.jsonl"}
    return (
        pipeline_harness(Orders)
        .with_parameters({**paths, "geo": geo})
        .with_shared(geo)  # a sub-pipeline would otherwise get a copy
        .with_input(ORDERS)
        .with_mock_sinks()
    )


# 1. Test each pipeline on its own.


def test_the_sub_pipeline_alone(pipeline_harness, geo):
    harness = pipeline_harness(Enrichment).with_parameter("geo", geo)

    result = harness.with_parameter(CompositeContextKeys.INPUT_ITEM, ORDERS[0]).run()

    result.should_be_successful().should_output(ENRICHED[:1])


def test_the_parent_with_its_sub_pipeline_mocked(orders, geo):
    enrich = Mock(side_effect=ENRICHED)

    orders.with_mock_composite("enrich", enrich).run().should_output(ENRICHED)

    enrich.assert_called_with(ORDERS[1])
    assert geo.logins == 0


def test_both_together(orders):
    result = orders.run().should_have_no_errors().should_output(ENRICHED)

    assert result.outputs_of("enrich::geo") == [(ORDERS[0], "north"), (ORDERS[1], "south")]


def test_a_bad_row_is_set_aside_and_the_rest_go_on(pipeline_harness, geo, tmp_path):
    source, output = tmp_path / "in.csv", tmp_path / "out.csv"
    source.write_text("order_id,postcode,total\n007,N1,a lot\n002,S2,40.00\n")
    parameters = {"input": source, "output": output, "rejects": tmp_path / "rejects", "geo": geo}

    result = pipeline_harness(Orders).with_parameters(parameters).run()

    result.should_output(ENRICHED[1:]).should_have_dead_lettered("read", times=1)
    assert output.read_text().splitlines()[1:] == ["002,south,40.00,4.00"]


# 2. Break one node with a marker. The test fails if the fault never fires, or misses `expect`.


@pytest.mark.inject_fault("enrich::geo", error=ConnectionError, times=2, expect="retry")
def test_a_dropped_connection_is_retried(orders):
    orders.run().should_output(ENRICHED).should_have_retried("enrich::geo", times=2)


@pytest.mark.inject_fault("enrich::geo", error=None, delay=3600, expect="retry")
def test_a_call_that_hangs_is_timed_out_and_retried(orders):
    result = orders.run().should_lose_nothing()

    assert 5 <= result.duration <= 6  # virtual seconds: the timeout, then some backoff


@pytest.mark.inject_fault("enrich::geo", error=SessionExpired, item=1, expect="restart")
def test_an_expired_session_restarts_the_node(orders, geo):
    orders.run().should_output(ENRICHED)

    assert geo.logins == 2


@pytest.mark.inject_fault(
    "enrich::geo", error=ConnectionError, times=None, during=(0, 45), expect="circuit_open"
)
def test_the_breaker_waits_out_an_outage(orders):
    result = orders.run().should_lose_nothing().should_have_opened_circuit("enrich::geo", times=1)

    assert result.duration >= 60


@pytest.mark.inject_fault("enrich::geo", error=TimeoutError, times=None, expect="circuit_open")
def test_an_outage_that_never_ends_fails_the_run_instead_of_rejecting_every_order(orders):
    result = orders.with_input(ORDERS * 50).run().should_fail(CircuitOpenError, "enrich::geo")

    assert len(result.dead_letters) < 5


@pytest.mark.inject_fault("enrich::geo", error=UnknownAddress, item=0, expect="dead_letter")
def test_an_unknown_address_is_set_aside_and_the_rest_go_on(orders):
    result = orders.run().should_output(ENRICHED[1:])

    [letter] = result.dead_letters
    assert letter.item == ORDERS[0]
    assert (letter.origin_node_id, letter.decision_node_id) == ("enrich::geo", "enrich")


@pytest.mark.inject_fault("enrich::price::tax", error=KeyError, expect="fail")
def test_a_bug_fails_the_run(orders):
    orders.run().should_fail(KeyError, "enrich::price::tax")


# 3. Let the harness look for the failures that nobody wrote a test for.


def test_no_single_fault_loses_repeats_or_changes_an_order(orders):
    orders.explore().should_be_safe().should_survive("enrich::geo")


def test_one_order_never_affects_the_next():
    check_isolation(
        Pricing, st.tuples(st.sampled_from(ORDERS), st.sampled_from(["north", "south"]))
    )


# 4. Run it once for real: CSV in, HTTP on this computer, CSV and dead letters out.


def test_the_script(tmp_path, capsys):
    output, rejects = tmp_path / "enriched.csv", tmp_path / "rejects.jsonl"

    main(Path(__file__).with_name("orders.csv"), output, rejects)

    assert "3 orders" in capsys.readouterr().out
    assert output.read_text().splitlines()[:2] == [
        "order_id,region,total,tax",
        "001,north,100.00,20.00",
    ]
    assert [letter.origin_node_id for letter in read_dead_letters(rejects)] == [
        "enrich::geo",
        "read",
    ]
