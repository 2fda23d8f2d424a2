"""Ways in which a test could pass although its run had failed, or had done what the test forbids."""

from types import SimpleNamespace
from unittest.mock import Mock, create_autospec

import pytest
from explored_shop import RETRY, Gateway, pipeline_of
from hypothesis import strategies as st

from npipeline import ConfigurationError
from pytest_npipeline import PipelineTestHarness, check_isolation

FAILING = PipelineTestHarness(pipeline_of(lambda order: 1 / 0))


def test_a_result_is_true_only_if_the_run_ended_as_the_test_said():
    assert PipelineTestHarness(pipeline_of(str)).run()
    assert not FAILING.run()
    assert FAILING.run().should_fail(ZeroDivisionError)


def test_a_harness_that_was_not_run_is_not_true():
    with pytest.raises(ConfigurationError, match=r"Call its run\(\)"):
        assert FAILING


@pytest.mark.parametrize(
    "read",
    [
        lambda result: result.output,
        lambda result: result.outputs_of("pay"),
        lambda result: result.inputs_of("pay"),
        lambda result: result.dead_letters,
        lambda result: result.should_have_retried("pay", times=0),
    ],
)
def test_a_failed_run_is_read_only_after_the_test_has_looked_at_the_failure(read):
    result = FAILING.run()
    with pytest.raises(AssertionError, match=r"call should_fail\(\) first.*division by zero"):
        read(result)
    assert not result.success
    read(result)


def mailing(builder, context):
    def send(item, context):
        context.parameters["services"].mail.send(item)
        item.charge(1)

    builder.connect(
        builder.add_composite_input(), builder.add_transform(send), builder.add_composite_output()
    )


def test_a_mock_is_never_copied():
    mail, item = Mock(), create_autospec(Gateway, instance=True)
    harness = PipelineTestHarness(mailing).with_parameter("services", SimpleNamespace(mail=mail))
    harness.with_input([item]).run().should_be_successful()
    mail.send.assert_called_once_with(item)
    item.charge.assert_called_once_with(1)
    assert not hasattr(Mock, "__deepcopy__")


def test_a_call_to_a_mock_does_not_break_isolation():
    services = SimpleNamespace(mail=Mock())
    inputs = st.builds(Gateway)
    check_isolation(mailing, inputs, {"services": services}, max_examples=2)
    assert services.mail.send.called


class Download:
    def read(self):
        return b"body"

    def __getstate__(self):
        return {"body": self.read()}


def test_copying_for_the_record_does_not_count_as_a_call():
    harness = PipelineTestHarness(pipeline_of(lambda order: Download().read(), [1], policy=RETRY))
    result = harness.with_dependency(f"{__name__}.Download.read").run().should_be_successful()
    assert [call.name for call in result.calls] == ["read"]


def test_a_report_is_true_only_if_its_findings_are_allowed():
    report = PipelineTestHarness(pipeline_of(str, [1], policy=RETRY)).explore()
    assert [finding.kind for finding in report.findings] == ["repeated"]
    assert not report
    assert report.should_be_safe(allow="repeated")
    assert PipelineTestHarness(pipeline_of(str, [1], policy=RETRY, idempotent=True)).explore()
