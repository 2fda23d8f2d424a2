import asyncio

import pytest
from metrics import SAMPLE, at, metrics, traffic

from npipeline import EarlyItemError


@pytest.fixture
def harness(pipeline_harness):
    return lambda parameters: (
        pipeline_harness(metrics).with_parameters(parameters).with_mock_sinks()
    )


def test_each_minute_has_its_own_figures(harness):
    result = harness(traffic(*SAMPLE)).run().should_lose_nothing()

    result.should_output(
        [("/pay", 7, at(0), at(60)), ("/pay", 1, at(60), at(120))], sink="save_slowest"
    )
    result.should_output([("/pay", 1, at(0), at(60))], sink="save_errors")


def test_a_pause_of_half_a_minute_ends_a_visit(harness):
    result = harness(traffic(*SAMPLE)).run()

    assert [(visit.key, visit.value) for visit in result.outputs_of("visits")] == [
        ("bob", 1),
        ("ada", 2),
        ("ada", 1),
    ]


def test_a_request_with_no_response_is_an_error(harness):
    result = harness(traffic(*SAMPLE, ("bob", "/cart", 75, None, None))).run()

    assert result.outputs_of("errors")[-1] == ("/cart", 1, at(60), at(120))


def test_a_request_from_the_future_is_set_aside(harness):
    result = harness(traffic(("eve", "/pay", 10**10, None, None), *SAMPLE)).run()

    [letter] = result.should_be_successful().dead_letters
    assert (type(letter.error), letter.item["user"]) == (EarlyItemError, "eve")
    assert len(result.outputs_of("visits")) == 3


def test_the_last_minute_is_reported_though_traffic_has_ceased(harness):
    def then_silent(items):
        async def source(context):
            for item in items:
                yield item
            await asyncio.sleep(600)
            context.request_stop()

        return source

    parameters = traffic(*SAMPLE)
    parameters |= {name: then_silent(parameters[name]) for name in ("requests", "responses")}

    last = harness(parameters).run().outputs_of("slowest")[-1]

    assert (last.start, last.partial) == (at(60), False)


def test_no_single_fault_does_harm(harness):
    harness(traffic(*SAMPLE)).explore().should_be_safe()
