import itertools

import pytest
from consumer import Broker, consumer, parse


@pytest.fixture
def broker():
    return Broker(map(str, itertools.count()))


@pytest.fixture
def harness(pipeline_harness, broker):
    parameters = {"broker": broker, "save": print, "rejects": "rejects.jsonl"}
    return pipeline_harness(consumer).with_parameters(parameters).with_mock_sinks()


def stopping_after(last_id, harness):
    def parse_then_stop(message, context):
        if message["id"] == last_id:
            context.request_stop()
        return parse(message)

    return harness.with_mock_node("parse", parse_then_stop)


def test_stopping_saves_and_acknowledges_the_batch_that_is_half_full(harness, broker):
    result = stopping_after(14, harness).run()

    result.should_lose_nothing(allow_stop=True)
    result.should_output([list(range(10)), list(range(10, 15))])
    assert broker.unacknowledged == set()


@pytest.mark.inject_fault("save", item=1, expect="fail")
def test_a_batch_that_was_not_saved_is_not_acknowledged(harness, broker):
    harness.run().should_fail(node="save")

    assert broker.unacknowledged == set(range(10, 20))


@pytest.mark.inject_fault("parse", error=ValueError, item=1, expect="dead_letter")
def test_a_message_that_is_set_aside_is_acknowledged(harness, broker):
    stopping_after(2, harness).run().should_output([[0, 2]])

    assert broker.unacknowledged == set()


@pytest.mark.inject_fault("receive", error=ConnectionError, item=3, delay=60, expect="restart")
def test_a_batch_does_not_wait_for_a_connection_that_is_down(harness, broker):
    stopping_after(4, harness).run().should_output([[0, 1, 2], [3, 4]])

    assert broker.unacknowledged == set()


def test_no_single_fault_does_harm(harness, broker):
    def refill():
        broker.__init__(map(str, range(12)))

    def all_acknowledged(result):
        assert broker.unacknowledged == set()
        assert sum(map(len, result.output)) + len(result.dead_letters) == 12

    harness.explore(before_each=refill, check=all_acknowledged, sample=4).should_be_safe()
