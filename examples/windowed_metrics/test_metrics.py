import pytest
from metrics import SAMPLE, at, metrics, traffic

from npipeline import LateItemError


@pytest.fixture
def harness(pipeline_harness):
    return lambda *calls: (
        pipeline_harness(metrics).with_parameters(traffic(*calls)).with_mock_sinks()
    )


def test_each_minute_has_its_own_figures(harness):
    result = harness(*SAMPLE).run().should_lose_nothing()

    result.should_output(
        [("/pay", 7, at(0), at(60)), ("/pay", 1, at(60), at(120))], sink="save_slowest"
    )
    result.should_output([("/pay", 1, at(0), at(60))], sink="save_errors")


def test_a_call_that_is_a_little_late_still_counts(harness):
    result = harness(*SAMPLE, ("/pay", 10, 50, 200)).run().should_lose_nothing()

    assert result.outputs_of("slowest")[0].value == 40


def test_a_call_that_is_too_late_is_set_aside(harness):
    result = harness(*SAMPLE, ("/pay", 95, 96, 200), ("/pay", 10, 50, 200)).run()

    [letter] = result.should_be_successful().dead_letters
    assert (type(letter.error), letter.item["at"]) == (LateItemError, at(50))
    assert result.outputs_of("slowest")[0].value == 7


def test_no_single_fault_does_harm(harness):
    harness(*SAMPLE).explore().should_be_safe()
