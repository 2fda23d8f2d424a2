import itertools
import threading
from unittest.mock import AsyncMock, MagicMock, Mock

import pytest
from plugin_pipelines import around, child, double, double_async, line, on_any, parent, retrying

from npipeline import (
    CancellationToken,
    CompositeContextConfiguration,
    CompositeContextKeys,
    ConfigurationError,
    InMemoryDeadLetterSink,
    PipelineCancelledError,
    PipelineDefinition,
    PipelineValidationError,
    ResiliencePolicyBuilder,
    SinkNode,
    SourceNode,
    TransformNode,
    UnknownNodeError,
    hookimpl,
)
from pytest_npipeline import PipelineTestHarness

INPUT_ITEM = CompositeContextKeys.INPUT_ITEM


class Unbuildable(PipelineDefinition):
    def define(self, builder, context):
        raise RuntimeError("needs production credentials")


class NeedsClient(TransformNode):
    def __init__(self, factor):
        self.factor = factor

    def transform(self, item, context):
        return item * self.factor


def test_with_methods_leave_the_harness_unchanged(pipeline_harness):
    harness = pipeline_harness(line())
    harness.with_input([10]).run().should_output([20])
    harness.run().should_output([2, 4, 6])


def test_each_run_has_new_mappings_that_hold_the_given_values(pipeline_harness):
    log = []

    def work(item, context):
        context.items["seen"] = context.items.get("seen", 0) + 1
        context.parameters["log"].append((context.items["user"], context.properties["mode"]))

    harness = (
        pipeline_harness(line(work, [1]))
        .with_parameter("log", log)
        .with_context_item("user", "u")
        .with_property("mode", "m")
    )
    assert [harness.run().context.items["seen"] for _ in range(2)] == [1, 1]
    assert log == [("u", "m"), ("u", "m")]


def test_each_run_has_its_own_copy_of_the_input(pipeline_harness):
    def tag(row):
        row["tags"].append("seen")
        return row

    rows = [{"tags": []}]
    harness = pipeline_harness(line(tag)).with_input(iter(rows))
    for _ in range(2):
        result = harness.run().should_output([{"tags": ["seen"]}])
        assert result.inputs_of("work") == result.outputs_of("read") == [{"tags": []}]
    assert rows == [{"tags": []}]


@pytest.mark.parametrize("items", ["abc", {"id": 1}, 5, itertools.count()])
def test_input_that_is_no_list_of_items_is_refused(pipeline_harness, items):
    with pytest.raises(ConfigurationError, match="with_input"):
        pipeline_harness(line()).with_input(items)


def test_input_must_name_one_of_several_sources(pipeline_harness):
    def pipeline(builder, context):
        save = builder.add_sink(print, "save")
        builder.connect(builder.add_source([1], "a"), save)
        builder.connect(builder.add_source([2], "b"), save)

    harness = pipeline_harness(pipeline).with_mock_sinks()
    harness.with_input([9], node="b").run().should_output([9, 1], ordered=False)
    with pytest.raises(ConfigurationError, match="several sources: 'a', 'b'"):
        harness.with_input([9]).run()
    with pytest.raises(ConfigurationError, match="'save' is a sink"):
        harness.with_input([9], node="save").run()


def test_a_sub_pipeline_alone_has_short_ids_and_sees_the_harness_data(pipeline_harness):
    def scale(item, context):
        context.items["last"] = item
        return item * context.parameters["factor"]

    harness = pipeline_harness(child(scale)).with_parameter("factor", 3)
    harness.with_parameter(INPUT_ITEM, 5).run().should_be_successful().should_output([15])
    result = harness.with_input([1, 2], node="input").run().should_output([3, 6], sink="output")
    assert list(result.nodes) == ["input", "work", "output"]
    assert [context.items for context in result.child_contexts()] == [{"last": 1}, {"last": 2}]
    assert result.context.items == {}


def test_none_can_be_a_sub_pipelines_item(pipeline_harness):
    pipeline_harness(child(repr)).with_parameter(INPUT_ITEM, None).run().should_output(["None"])


def test_a_sub_pipeline_alone_gets_a_dead_letter_sink_as_from_a_parent(pipeline_harness):
    harness = pipeline_harness(child(lambda n: 1 / n, policy=on_any().dead_letter().build()))
    result = harness.with_input([0, 1]).run().should_output([1.0])
    assert [(letter.item, letter.decision_node_id) for letter in result.dead_letters] == [
        (0, "work")
    ]


def test_a_sub_pipeline_needs_exactly_one_input(pipeline_harness):
    with pytest.raises(ConfigurationError, match="was given 0 inputs"):
        pipeline_harness(child()).run()
    with pytest.raises(ConfigurationError, match="was given 2 inputs"):
        pipeline_harness(child()).with_input([1]).with_parameter(INPUT_ITEM, 1).run()
    with pytest.raises(ConfigurationError, match="INPUT_ITEM feeds a sub-pipeline"):
        pipeline_harness(line()).with_parameter(INPUT_ITEM, 1).run()


@pytest.mark.parametrize("mock_class", [Mock, MagicMock, AsyncMock])
def test_a_mocked_composite_is_never_built(pipeline_harness, mock_class):
    mock = mock_class(return_value="mocked")
    harness = pipeline_harness(parent(Unbuildable, [7], timeout=1))
    harness.with_mock_composite("enrich", mock).run().should_output(["mocked"])
    mock.assert_called_once_with(7)
    with pytest.raises(PipelineValidationError, match="production credentials"):
        harness.run()


def test_a_mocked_composite_keeps_its_options(pipeline_harness):
    mock = Mock(side_effect=[OSError, "second try"])
    harness = pipeline_harness(parent(Unbuildable, [1], policy=retrying()))
    result = harness.with_mock_composite("enrich", mock).run()
    result.should_output(["second try"]).should_have_retried("enrich", 1)


def test_a_composite_can_be_mocked_by_a_definition_or_a_function_of_the_context(pipeline_harness):
    class Negate(PipelineDefinition):
        def define(self, builder, context):
            child(lambda number: -number)(builder, context)

    harness = pipeline_harness(parent(Unbuildable, [1], concurrency=2)).with_parameter("k", 5)
    for replacement, expected in [
        (Negate, -1),
        (Negate(), -1),
        (child(), 2),
        (lambda item, context: context.parameters["k"], 5),
        (str, "1"),
        ({1: "one"}.pop, "one"),
    ]:
        harness.with_mock_composite("enrich", replacement).run().should_output([expected])


def test_mocks_reach_any_depth(pipeline_harness):
    harness = pipeline_harness(parent(around(child(NeedsClient))))
    harness.with_mock_node("enrich::inner::work", str).run().should_output(["1", "2", "3"])
    harness.with_mock_composite("enrich::inner", double).run().should_output([2, 4, 6])


def test_a_sync_mock_fits_a_node_with_a_timeout_and_stays_off_threads(pipeline_harness):
    harness = pipeline_harness(line(double_async, [1], timeout=1, concurrency=4))
    result = harness.with_mock_node("work", lambda item: threading.current_thread().name).run()
    result.should_output([threading.current_thread().name])


def test_the_last_replacement_of_a_node_wins(pipeline_harness):
    harness = pipeline_harness(line()).with_input([1], "read").with_mock_node("read", lambda: [5])
    harness.run().should_output([10])


def test_a_mocked_source_restarts_as_the_real_one_would(pipeline_harness):
    class Pages(SourceNode):
        on_restart = "replay"

        def open_stream(self, context):
            raise AssertionError

    def pipeline(builder, context):
        source = builder.add_source(Pages, "read", policy=on_any().restart(1).build())
        builder.connect(source, builder.add_sink(print))

    harness = pipeline_harness(pipeline).with_mock_sinks().with_fault("read", after=1)
    harness.with_mock_node("read", lambda: iter([1, 2])).run().should_output([1, 2])


def test_operators_are_mocked_as_stream_transforms(pipeline_harness):
    async def count(items):
        yield len([item async for item in items])

    def pipeline(builder, context):
        left, right = builder.add_source([1, 2]), builder.add_source([3])
        join, route = builder.add_join(left, right, left_key=id, right_key=id), builder.add_route()
        builder.connect(join, builder.add_batch(2), builder.add_unbatch(), route)
        builder.connect_otherwise(route, builder.add_sink(lambda item: None))

    harness = pipeline_harness(pipeline).with_mock_node("join", count)
    harness.with_mock_node("unbatch", lambda batch: batch * 2).run().should_output([3, 3])
    with pytest.raises(ConfigurationError, match="no code to mock"):
        harness.with_mock_node("route", count).run()


def test_mock_sinks_touch_no_real_sink_at_any_depth(pipeline_harness):
    real_letters, touched = InMemoryDeadLetterSink(), []

    class RealFile(SinkNode):
        def __init__(self, path):
            raise AssertionError

        async def consume(self, items, context):
            raise AssertionError

    def audited(builder, context):
        builder.set_dead_letter_sink(real_letters)
        invert = builder.add_transform(lambda n: 1 / n, policy=on_any().dead_letter().build())
        builder.connect(builder.add_composite_input(), invert, builder.add_composite_output())
        builder.connect(invert, builder.add_sink(touched.append, "audit"))

    def pipeline(builder, context):
        enrich = builder.add_composite(audited, "enrich")
        builder.connect(builder.add_source([0, 2]), enrich, builder.add_sink(RealFile))

    result = pipeline_harness(pipeline).with_mock_sinks().run().should_output([0.5])
    assert result.outputs_of("enrich::audit") == [0.5]
    assert [letter.item for letter in result.dead_letters] == [0]
    assert touched == real_letters.letters == []


def test_a_service_is_used_for_its_class(pipeline_harness):
    harness = pipeline_harness(line(NeedsClient))
    harness.with_service(NeedsClient, NeedsClient(10)).run().should_output([10, 20, 30])
    with pytest.raises(PipelineValidationError, match="with_service"):
        harness.run()


def test_a_shared_fake_is_not_copied_into_children(pipeline_harness):
    calls = []
    definition = parent(
        child(lambda item, context: context.parameters["calls"].append(item)),
        context_configuration=CompositeContextConfiguration.INHERIT_ALL,
    )
    harness = pipeline_harness(definition).with_parameter("calls", calls)
    harness.run().should_be_successful()
    assert calls == []
    harness.with_shared(calls).run().should_be_successful()
    assert calls == [1, 2, 3]


def test_plugins_and_context_options_are_passed_on(pipeline_harness):
    class Names(list):
        @hookimpl
        def npipeline_run_started(self, graph):
            self.append(graph.name)

    names, token = Names(), CancellationToken()
    harness = pipeline_harness(line(lambda item: token.cancel())).with_plugin(names)
    harness.with_context(cancellation_token=token).run().should_fail(PipelineCancelledError)
    assert names == ["pipeline"]
    with pytest.raises(ConfigurationError, match="not parameters"):
        harness.with_context(parameters={})


@pytest.mark.parametrize(
    ("change", "hint"),
    [
        (lambda h: h.with_mock_composite("enrcih", double), "Did you mean 'enrich'"),
        (lambda h: h.with_mock_node("work", double), "Did you mean 'enrich::work'"),
        (lambda h: h.with_input([1], node="zzz"), "Use one of: 'read', 'enrich'"),
        (lambda h: h.with_fault("enrich::wrok"), "Did you mean 'enrich::work'"),
        (
            lambda h: h.with_mock_composite("enrich", double).with_fault("enrich::work"),
            "'enrich' is mocked",
        ),
    ],
)
def test_an_unknown_id_raises_from_run_with_the_nearest_ids(pipeline_harness, change, hint):
    harness = change(pipeline_harness(parent(child())))
    with pytest.raises(UnknownNodeError, match=hint):
        harness.run()


def test_only_a_composite_is_mocked_as_one(pipeline_harness):
    with pytest.raises(ConfigurationError, match="'work' is a transform"):
        pipeline_harness(line()).with_mock_composite("work", double).run()


def test_the_harness_sees_into_a_child_that_inherits_no_observer(pipeline_harness):
    hidden = CompositeContextConfiguration(inherit_execution_observer=False)
    definition = parent(child(policy=retrying()), context_configuration=hidden)
    result = pipeline_harness(definition).with_fault("enrich::work", expect="retry").run()
    assert len(result.node_errors) == 1


@pytest.mark.inject_fault("work")
def test_the_plain_harness_ignores_markers(pipeline_harness):
    PipelineTestHarness(line()).run().should_be_successful()
    pipeline_harness(line()).without_faults().run().should_be_successful()
    pipeline_harness(line()).run().should_fail()


def test_exit_requests_are_not_results(pipeline_harness):
    harness = pipeline_harness(line(policy=ResiliencePolicyBuilder().on_any().skip().build()))
    with pytest.raises(SystemExit):
        harness.with_fault("work", error=SystemExit).run()


async def test_run_inside_a_loop_points_to_run_async(pipeline_harness):
    with pytest.raises(ConfigurationError, match="run_async"):
        pipeline_harness(line()).run()
