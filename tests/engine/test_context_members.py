import datetime
import itertools
import logging
import re
import threading
import types
from unittest.mock import AsyncMock, Mock

import pytest
from engine_kit import failure, identity, line, nest, on, output, refusing, run, step, sub

from npipeline import (
    CancellationToken,
    CircuitBreakerOptions,
    Clock,
    CompositeContextConfiguration,
    ConfigurationError,
    InMemoryDeadLetterSink,
    NodeExecutionStatus,
    OptimizationProfile,
    PipelineCancelledError,
    PipelineContext,
    PipelineRunner,
    RateLimit,
    StatefulNode,
    TransformNode,
    UnknownNodeError,
)


class WhoAmI(TransformNode):
    def transform(self, item, context):
        return context.node_environment.get_node_id(self)


class Total(TransformNode, StatefulNode):
    def transform(self, item, context):
        return item


def test_an_empty_context_has_working_defaults():
    context = PipelineContext()

    assert (context.parameters, context.items, context.properties) == ({}, {}, {})
    assert context.observability.logger is logging.getLogger("npipeline")
    assert context.observability.tracer is context.observability.progress() is None
    assert context.execution_configuration.optimization_profile is OptimizationProfile.DEFAULT
    assert context.lineage.sink is context.dead_letter_sink is context.state_manager is None
    assert not context.cancellation_token.cancelled
    assert context.clock.now().tzinfo is datetime.UTC


def test_the_mappings_are_the_users_own_and_the_engine_writes_to_none():
    given = {"parameters": {"a": 1}, "items": {}, "properties": {}}
    count = step(lambda item, context: context.items.update(seen=item), "count")
    child = nest(
        sub(step(refusing(1), policy=on(ValueError).retry(1, then="skip").build())),
        context_configuration=CompositeContextConfiguration.INHERIT_ALL,
    )

    run(line([1, 2], child, count), **given)

    assert given == {"parameters": {"a": 1}, "items": {"seen": 2}, "properties": {}}


def test_a_read_only_mapping_becomes_a_dict():
    context = PipelineContext(types.MappingProxyType({"a": 1}))

    context.parameters["b"] = 2

    assert context.parameters == {"a": 1, "b": 2}


def test_threads_can_write_to_a_mapping_that_children_are_copying():
    def write(item, context):
        context.items[item] = [item]
        return item

    context = PipelineContext()
    child = nest(
        sub(step(lambda item, context: context.items[item])),
        context_configuration=CompositeContextConfiguration.INHERIT_ALL,
    )

    found = output(range(200), step(write, concurrency=4), child, context=context)

    assert found == [[n] for n in range(200)]
    assert len(context.items) == 200


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"parameters": ["a"]}, "parameters= takes a dict, not a list"),
        ({"shared": object()}, "shared=[the_object]"),
        ({"shared": {"big": "table"}}, "shared=[the_object]"),
        ({"optimization_profile": "fast"}, "optimization_profile must be one of"),
        ({"cancellation_token": threading.Event()}, "an instance of CancellationToken"),
        ({"logger": "app"}, "logging.getLogger(name)"),
        ({"tracer": True}, "get_tracer(name)"),
        ({"lineage_sink": []}, "a function of the record"),
    ],
)
def test_a_wrong_argument_is_refused(options, text):
    with pytest.raises(ConfigurationError, match=re.escape(text)):
        PipelineContext(**options)


def test_each_run_has_a_new_identity():
    class Noon(Clock):
        def now(self):
            return datetime.datetime(2030, 1, 1, 12, tzinfo=datetime.UTC)

    context, clock, identities = PipelineContext(), Noon(), []
    for _ in range(2):
        report = run(line([]), context, clock=clock)
        identities.append(context.run_identity)

    first, second = identities
    assert (second.run_id, second.pipeline_name) == (report.run_id, "main")
    assert second.start_time == clock.now()
    assert len({first.run_id, first.pipeline_id, second.run_id, second.pipeline_id}) == 4
    assert context.clock is clock


async def test_a_context_serves_one_run_at_a_time():
    async def run_again(item, context):
        with pytest.raises(ConfigurationError, match="its own PipelineContext"):
            await PipelineRunner().run_async(line([]), context)

    definition = line([1], step(run_again), nest(sub(step(run_again))))

    assert (await PipelineRunner().run_async(definition)).nodes["save"].received == 1


def test_services_reach_every_depth_as_they_are():
    given = {
        "state_manager": {"offset": 1},
        "stateful_registry": Mock(),
        "dead_letter_sink": InMemoryDeadLetterSink(),
        "cancellation_token": CancellationToken(),
    }
    logger = logging.getLogger("app")
    get_context = step(lambda item, context: context)

    [child] = output([1], nest(sub(nest(sub(get_context)))), logger=logger, **given)

    assert all(getattr(child, name) is service for name, service in given.items())
    assert child.observability.logger is logger


def test_a_service_assigned_to_the_root_lasts_but_one_set_by_a_builder_does_not():
    def define(builder, context):
        builder.set_dead_letter_sink(InMemoryDeadLetterSink())
        line([])(builder, context)

    context = PipelineContext()
    run(define, context)
    context.state_manager = "assigned"
    run(line([]), context)

    assert (context.state_manager, context.dead_letter_sink) == ("assigned", None)


def test_resilience_options_give_what_is_in_force_for_a_node():
    async def call(item):
        return item

    own, default = on(OSError).retry(1).build(), on(OSError).skip().build()
    breaker, limit = CircuitBreakerOptions(), RateLimit(5)
    options = {"circuit_breaker": breaker, "timeout": datetime.timedelta(minutes=1)}
    context = PipelineContext(resilience_policy=default)
    with pytest.raises(UnknownNodeError, match="known once the run has started"):
        context.execution_configuration.resilience_options("save")

    run(line([], nest(sub(step(call, policy=own, rate_limit=limit, **options)))), context)

    configuration = context.execution_configuration
    found = configuration.resilience_options("child::step")
    assert (found.policy, found.circuit_breaker, found.rate_limit) == (own, breaker, limit)
    assert (found.timeout, found.max_materialized_items) == (60, 10_000)
    assert configuration.resilience_options("save").policy is configuration.resilience_policy
    assert configuration.resilience_policy is default
    with pytest.raises(UnknownNodeError, match="Did you mean 'child::step'"):
        configuration.resilience_options("step")


def test_a_node_can_ask_for_its_full_id():
    assert output([1], nest(sub(step(WhoAmI, "me")))) == ["child::me"]


def test_an_instance_used_twice_has_no_id():
    node, context = WhoAmI(), PipelineContext()

    error = failure(line([1], step(node, "a"), step(node, "b")), context)

    assert "is used as 'a' and 'b'" in str(error)
    assert context.node_environment.try_get_node_id(node) is None


def test_a_node_driven_by_hand_is_registered_by_hand():
    node, context = WhoAmI(), PipelineContext()
    with pytest.raises(UnknownNodeError, match=r"call register_node\(\) first"):
        node.transform(1, context)

    for _ in range(2):
        context.node_environment.register_node("mine", node)

    assert node.transform(1, context) == "mine"
    assert context.node_environment.get_node_status("mine") is NodeExecutionStatus.PENDING


def test_statuses_are_pending_until_a_node_finishes():
    context = PipelineContext()
    look = step(lambda item, context: context.node_environment.node_statuses())

    assert output([1], look, context=context) == [{}]

    environment = context.node_environment
    assert environment.node_statuses() == dict.fromkeys(["read", "step", "save"], "completed")
    with pytest.raises(UnknownNodeError, match="Use one of: 'read', 'step', 'save'"):
        environment.get_node_status("xyz")


def test_a_failure_marks_the_node_and_its_composites_and_cancels_the_rest():
    context = PipelineContext()

    failure(line([1], nest(sub(step(refusing(1))))), context)

    status = context.node_environment.get_node_status
    assert status("child::step") is status("child") is NodeExecutionStatus.FAILED
    assert status("save") is NodeExecutionStatus.CANCELLED


def test_progress_gives_the_running_counts():
    look = step(lambda item, context: context.observability.progress().nodes["read"].received)

    assert output(["a", "b"], look) == [1, 2]


def test_the_token_cancels_the_run_from_a_child():
    def cancel(item, context):
        context.cancellation_token.raise_if_cancelled()
        context.cancellation_token.cancel()
        context.cancellation_token.raise_if_cancelled()

    skip_all = on(Exception).skip().build()

    with pytest.raises(PipelineCancelledError) as caught:
        run(line(itertools.count(), nest(sub(step(cancel, policy=skip_all)), policy=skip_all)))

    assert {node.skipped for node in caught.value.report.nodes.values()} == {0}


def test_a_token_tells_each_listener_once():
    token, heard = CancellationToken(), []
    with token.listening(lambda: heard.append("gone")):
        pass

    with token.listening(lambda: heard.append("early")):
        token.cancel()
        token.cancel()
    with token.listening(lambda: heard.append("late")):
        assert heard == ["early", "late"]


def test_a_stop_ends_one_run_and_not_the_next():
    def stop(item, context):
        context.request_stop()
        return context.stop_requested

    context = PipelineContext()

    assert output(itertools.count(), step(stop), context=context) == [True]
    assert output([1, 2], context=context) == [1, 2]


@pytest.mark.parametrize("mock_class", [Mock, AsyncMock])
def test_marked_nodes_are_registered_once_at_any_depth(mock_class):
    registry, total = mock_class(), Total()

    run(line([1, 2], step(WhoAmI), nest(sub(step(total)))), stateful_registry=registry)

    registry.register.assert_called_once_with("child::step", total)


def test_a_registry_that_refuses_fails_the_run_before_any_item():
    registry, source = Mock(**{"register.side_effect": KeyError("taken")}), Mock()
    skip_all = on(Exception).skip().build()

    error = failure(line(source, step(Total, policy=skip_all)), stateful_registry=registry)

    assert (error.node_id, type(error.__cause__)) == ("step", KeyError)
    source.assert_not_called()


def test_a_stateful_node_runs_without_a_registry():
    assert output([1], step(Total), step(identity, "next")) == [1]


async def test_the_system_clock_waits_and_times_out_on_the_loop():
    clock = Clock()

    with pytest.raises(TimeoutError):
        async with clock.timeout(0):
            await clock.sleep(60)
