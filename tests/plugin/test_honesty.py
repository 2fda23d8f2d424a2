"""The harness passes nothing that is wrong, and finds nothing that is right."""

import contextlib
import dataclasses
import decimal
import functools
import json
import math
from unittest import mock

import httpx
import numpy
import pandas
import pyarrow
import pytest
from explored_shop import RETRY, SET_ASIDE, on, pipeline_of
from hypothesis import strategies as st
from plugin_pipelines import child, line, on_any, parent, retrying

import npipeline
from npipeline import (
    ConfigurationError,
    InMemoryDeadLetterSink,
    JsonLinesDeadLetterSink,
    OptimizationProfile,
    ResiliencePolicyBuilder,
    SourceNode,
)
from npipeline.extend import Participant, hookimpl
from pytest_npipeline import ExplorationError, PipelineTestHarness, SharedItemError, check_isolation


def found(definition, **options):
    report = PipelineTestHarness(definition).explore(**options)
    return [(finding.kind, finding.node_id) for finding in report.findings]


def test_a_stop_loses_the_rest_unless_it_is_allowed(pipeline_harness):
    result = pipeline_harness(line(lambda n, context: context.request_stop(), range(999))).run()
    with pytest.raises(AssertionError, match="allow_stop=True"):
        result.should_lose_nothing()
    result.should_lose_nothing(allow_stop=True)


def resuming(items, moves_on_first, **options):
    def job(builder, context):
        done = [0]

        def read():
            while done[0] < len(items):
                done[0] += moves_on_first
                yield items[done[0] - moves_on_first]
                done[0] += not moves_on_first

        restart = {"policy": on_any().restart(3).build(), "on_restart": "resume"}
        pipeline_of(id, read, restart, **options)(builder, context)

    return job


def test_an_item_that_a_resumed_source_gives_again_is_a_repeat(pipeline_harness):
    def run(*arguments):
        return pipeline_harness(resuming(*arguments)).with_fault("read", after=2).run()

    with pytest.raises(AssertionError, match="twice for 1, which 'read' gave again"):
        run([0, 1, 2], False).should_repeat_nothing()
    run([0, 1, 2, 0], True).should_repeat_nothing()
    run([7, 7, 7, 8], True).should_repeat_nothing()


def test_a_divergence_names_the_item_and_an_idempotent_sink_bears_repeats():
    [finding] = PipelineTestHarness(resuming([4, 5], False)).explore(nodes="read").findings
    assert "In what 'pay' took, 4 is doubled" in finding.message
    assert found(resuming([4, 5], False, idempotent=True), nodes="read") == []


@pytest.mark.parametrize("answer", [0, "", [], numpy.False_])
def test_any_false_answer_of_a_check_fails(answer):
    with pytest.raises(ExplorationError, match="check returned"):
        found(line(), check=lambda result: answer)


@pytest.mark.parametrize(
    "answer", [lambda: (x for x in [False]), lambda: numpy.array([True, False])]
)
def test_an_answer_that_is_neither_true_nor_false_is_refused(answer):
    with pytest.raises(ExplorationError, match=r"check gave a .* return"):
        found(line(), check=lambda result: answer())


def test_a_failed_check_shows_the_line_that_failed():
    def helper(result):
        assert len(result.output) == 3

    report = (
        PipelineTestHarness(line(policy=SET_ASIDE))
        .with_mock_sinks()
        .explore(check=lambda r: helper(r))
    )
    assert (
        f"test_honesty.py:{helper.__code__.co_firstlineno + 1}: assert 2 == 3"
        in report.findings[0].message
    )


def test_a_rule_that_never_fired_needs_an_error():
    policy = ResiliencePolicyBuilder().when(lambda error: error.args == (503,)).retry(1).build()
    harness = PipelineTestHarness(line(policy=policy))
    with pytest.raises(AssertionError, match=r"never fired.*errors=\[lambda"):
        harness.explore().should_be_safe()
    harness.explore(errors=[lambda: OSError(503)]).should_be_safe()


@pytest.mark.parametrize(
    ("policy", "kinds"),
    [
        (on(json.JSONDecodeError).skip(), []),
        (on(KeyError).retry(1, then="skip"), ["lost"]),
        (on(TimeoutError).skip(), ["lost"]),
        (on(httpx.ReadTimeout).skip(), ["lost"]),
        (on(Exception).skip(), ["lost"]),
        (ResiliencePolicyBuilder().when(lambda error: True).skip(), ["lost"]),
    ],
)
def test_only_the_skip_of_a_named_bad_item_is_by_design(policy, kinds):
    assert [kind for kind, _ in found(line(policy=policy.build()))] == kinds


@pytest.mark.parametrize(
    ("policy", "repeats"),
    [
        (on(ConnectionRefusedError).retry(1), False),
        (on(ConnectionError).retry(1), True),
        (on(KeyError).dead_letter(), False),
        (on(ConnectionError).dead_letter(), True),
    ],
)
def test_only_an_error_that_can_follow_the_work_repeats_it(policy, repeats):
    assert found(pipeline_of(id, policy=policy.build())) == [("repeated", "pay")] * repeats


def test_a_repeat_of_the_run_without_faults_is_no_finding():
    def job(builder, context):
        failed = set()

        def flaky(item):
            if item not in failed:
                failed.add(item)
                raise ConnectionError

        def inner(builder, context):
            email = builder.add_transform(abs, "email", idempotent=False)
            steps = [builder.add_composite_input(), email, builder.add_transform(flaky)]
            builder.connect(*steps, builder.add_composite_output())

        parent(inner, policy=RETRY)(builder, context)

    assert found(job, nodes="save") == []


def test_a_sweep_fails_the_opening_and_the_closing():
    class Session(contextlib.nullcontext):
        def __call__(self, item):
            pass

    faults = []

    class Spy:
        @hookimpl
        def npipeline_run_finished(self, report, error):
            faults.append((report.nodes["pay"].received, report.nodes["pay"].emitted, bool(error)))

    PipelineTestHarness(pipeline_of(Session, [1])).with_plugin(Spy()).explore(nodes="pay")
    assert faults[-2:] == [(0, 0, True), (1, 1, True)]


@pytest.mark.parametrize("real", ["file", "small"])
def test_a_mocked_dead_letter_sink_refuses_what_the_real_one_would(
    pipeline_harness, tmp_path, real
):
    sink = JsonLinesDeadLetterSink(tmp_path / "l") if real == "file" else InMemoryDeadLetterSink(1)
    job = pipeline_of(id, [1, object()], letters=sink, policy=on_any().dead_letter().build())
    result = pipeline_harness(job).with_mock_sinks().with_fault("pay", times=2).run().should_fail()
    assert ([letter.item for letter in result.dead_letters], list(tmp_path.iterdir())) == ([1], [])


def stamp(order):
    order["lines"].append("fee")
    return order


def broadcasting(node):
    def job(builder, context):
        read = builder.add_source([{"lines": []}], "read")
        builder.connect(read, builder.add_sink(id, "archive"))
        builder.connect(read, builder.add_transform(dict), builder.add_sink(node, "work"))

    return job


def test_high_throughput_fails_a_node_that_changes_what_others_also_get(pipeline_harness):
    def fast(job):
        return pipeline_harness(job).with_context(
            optimization_profile=OptimizationProfile.HIGH_THROUGHPUT
        )

    assert "other branches of 'read'" in str(
        fast(broadcasting(stamp)).run().should_fail(SharedItemError).error
    )
    fast(broadcasting(lambda order: order.update(own=1))).run().should_be_successful()
    pipeline_harness(broadcasting(stamp)).run().should_be_successful()
    retried = fast(line(stamp, policy=retrying())).with_input([{"lines": []}])
    retried.run().should_be_successful()
    retried.with_fault("work", phase="after").run().should_fail(SharedItemError)
    assert [finding.kind for finding in retried.explore().findings] == ["error"]


@dataclasses.dataclass
class Reading:
    values: object


@pytest.mark.parametrize(
    "make",
    [
        lambda n: numpy.array([n, math.nan]),
        lambda n: pandas.DataFrame({"a": [n, math.nan]}),
        lambda n: pandas.Series([n, None]),
        lambda n: pyarrow.table({"a": [float(n), math.nan]}),
        lambda n: {"n": n, "mean": float("nan"), "total": decimal.Decimal("NaN")},
        lambda n: Reading(numpy.arange(n + 1)),
    ],
)
def test_arrays_frames_and_nan_compare(pipeline_harness, make):
    harness = pipeline_harness(line(make, [1, 2], policy=RETRY))
    result = harness.run().should_output([make(1), make(2)])
    result.should_output([make(2), make(1)], ordered=False)
    for wrong in ([make(2), make(1)], [make(1), make(3)]):
        with pytest.raises(AssertionError, match="is not what was expected"):
            result.should_output(wrong)
    harness.explore(nodes="work").should_be_safe()


def test_isolation_accepts_a_shared_client_but_not_a_change_beside_it():
    with httpx.Client(transport=httpx.MockTransport(lambda request: httpx.Response(200))) as client:
        service = {"client": client, "seen": []}

        def check(node):
            check_isolation(
                child(node), st.integers(), {"service": service}, shared=[service], max_examples=3
            )

        check(lambda n: client.get("https://rates.test").status_code)
        with pytest.raises(AssertionError, match="was changed"):
            check(service["seen"].append)


def negating(pipeline: "npipeline.PipelineBuilder", ctx):
    child(lambda n: -n)(pipeline, ctx)


@pytest.mark.parametrize(
    "replacement",
    [
        negating,
        child(lambda n: -n),
        functools.partial(negating),
        lambda b, context: -b,
        lambda builder, context: -builder,
        mock.Mock(side_effect=lambda n: -n),
    ],
)
def test_a_mock_and_a_definition_are_told_apart(pipeline_harness, replacement):
    harness = pipeline_harness(parent(child())).with_mock_composite("enrich", replacement)
    harness.run().should_output([-1, -2, -3])


@pytest.mark.parametrize("options", [{}, {"policy": on_any().skip().build()}])
@pytest.mark.parametrize(
    "replacement",
    [lambda builder, context: negating(builder, context), lambda p, c: negating(p, c)],
)
def test_a_definition_with_no_annotation_is_refused(pipeline_harness, replacement, options):
    harness = pipeline_harness(parent(child(), **options)).with_mock_composite(
        "enrich", replacement
    )
    with pytest.raises(ConfigurationError, match=r"mock\(builder: PipelineBuilder, context\)"):
        harness.run()


def test_a_resource_is_replaced_at_any_depth(pipeline_harness):
    real = mock.MagicMock()

    def job(builder, context):
        builder.add_resource(real, "rate")
        parent(child(lambda n, context: n * context.resources["rate"]))(builder, context)

    pipeline_harness(job).with_mock_resource("rate", 10).run().should_output([10, 20, 30])
    real.__enter__.assert_not_called()
    alone = pipeline_harness(child(lambda n, context: context.resources["rate"])).with_input([1])
    alone.with_mock_resource("rate", 10).run().should_output([10])
    with pytest.raises(ConfigurationError, match="resources are: 'rate'"):
        pipeline_harness(job).with_mock_resource("rates", 10).run()


@pytest.mark.parametrize("is_explicit", [False, True])
def test_a_mocked_source_acknowledges_nothing_to_its_broker(pipeline_harness, is_explicit):
    class Consumer(SourceNode, Participant):
        def __init__(self):
            self.acknowledged = []

        def open_stream(self, context):
            return [1]

        def on_settled(self, item, fate):
            self.acknowledged.append(item)

    consumer = Consumer()
    options = {"on_settled": consumer.on_settled} if is_explicit else {}
    harness = pipeline_harness(pipeline_of(id, consumer, options))
    harness.with_input([9]).with_checkpoint().run().should_output([9])
    assert [call.name for call in harness.run().calls] == ["read.on_settled"]
    assert consumer.acknowledged == [1]


def test_a_later_run_of_a_harness_resumes_from_its_checkpoint(pipeline_harness):
    harness = pipeline_harness(pipeline_of(id)).with_checkpoint()
    assert harness.with_fault("pay", item=2, crash=True).run().should_fail().output == [1, 2]
    harness.run().should_output([3])
    harness.run().should_output([1, 2, 3])
    with pytest.raises(ConfigurationError, match="every_items"):
        harness.with_checkpoint(0)
