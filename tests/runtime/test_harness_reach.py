"""The harness's mocks, faults, recording and virtual time, on each kind of node."""

import asyncio

import pytest
from runtime_kit import Collect, discard, line, on, pass_on, step, sub_pipeline

from npipeline import RateLimit, SinkNode
from pytest_npipeline import InjectedFault

ITEMS = [(1,), (2,), (3,)]


KINDS = {
    "transform": (step("transform", sum, "node"), [1, 2, 3]),
    "concurrent": (step("transform", sum, "node", concurrency=2), [1, 2, 3]),
    "filter": (step("filter", bool, "node"), ITEMS),
    "flat_map": (step("flat_map", list, "node"), [1, 2, 3]),
    "unbatch": (step("unbatch", "node"), [1, 2, 3]),
    "batch": (step("batch", 2, "node"), [ITEMS[:2], ITEMS[2:]]),
    "route": (step("route", "node"), ITEMS),
    "join": (None, [(item, None) for item in ITEMS]),
    "aggregate": (step("aggregate", "node", initial=(), accumulate=max), [(None, (3,))]),
    "composite": (step("composite", sub_pipeline(), "node"), ITEMS),
    "stream_transform": (step("stream_transform", pass_on, "node"), ITEMS),
    "whole": (step("composite", sub_pipeline(whole_stream=True), "node"), ITEMS),
}
RECOVER = {
    "retry": on(InjectedFault).retry(1, backoff=3600).build(),
    "restart": on(InjectedFault).restart(1, backoff=3600).build(),
}


def pipeline_with(kind, nested, policy=None):
    def level(b, first, last):
        b.set_resilience_policy(policy)
        if kind == "join":
            keys = {"left_key": tuple, "right_key": tuple}
            node = b.add_join(first, b.add_source([]), "node", how="left", **keys)
        else:
            b.connect(first, node := KINDS[kind][0](b))
        (b.connect_otherwise if kind == "route" else b.connect)(node, last)

    def child(b, context):
        level(b, b.add_composite_input(whole_stream=True), b.add_composite_output())

    def root(b, context):
        level(b, b.add_source(ITEMS), b.add_sink(discard))

    return line(ITEMS, step("composite", child, "child"), sink=discard) if nested else root


@pytest.fixture(params=["node", "child::node"])
def node_id(request):
    return request.param


@pytest.mark.parametrize("phase", ["before", "after"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_fault_is_recovered_in_virtual_time_and_recorded(pipeline_harness, kind, node_id, phase):
    action, output = "restart" if kind in ("stream_transform", "whole") else "retry", KINDS[kind][1]
    harness = pipeline_harness(pipeline_with(kind, "::" in node_id, RECOVER[action]))

    result = harness.with_fault(node_id, item=1, phase=phase, expect=action).run()

    result.should_output(output).should_lose_nothing()
    assert (result.inputs_of(node_id), result.outputs_of(node_id)) == (ITEMS, output)
    assert 3600 <= result.duration < 3660


@pytest.mark.parametrize("kind", KINDS)
def test_a_fault_with_no_policy_fails_the_run_at_its_node(pipeline_harness, kind, node_id):
    harness = pipeline_harness(pipeline_with(kind, "::" in node_id))

    harness.with_fault(node_id, item=1).run().should_fail(InjectedFault, node=node_id)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "route"])
def test_a_node_can_be_mocked(pipeline_harness, kind, node_id):
    async def stream(items):
        async for _ in items:
            yield "mock"

    mock, output = {
        "filter": (lambda item: item == (2,), [(2,)]),
        "flat_map": (lambda item: ["mock"], ["mock"] * 3),
        "unbatch": (lambda item: ["mock"], ["mock"] * 3),
    }.get(kind, (lambda item: "mock", ["mock"] * 3))
    if kind in ("batch", "join", "aggregate", "stream_transform"):
        mock = stream
    harness = pipeline_harness(pipeline_with(kind, "::" in node_id))

    harness.with_mock_node(node_id, mock).run().should_output(output)


@pytest.mark.parametrize("phase", ["before", "after"])
@pytest.mark.parametrize("on_restart", ["replay", "resume"])
def test_a_fault_restarts_a_source(pipeline_harness, on_restart, phase):
    cursor = iter(ITEMS)
    source = (lambda: ITEMS) if on_restart == "replay" else (lambda: (item for item in cursor))
    pipeline = line(source, sink=discard, on_restart=on_restart, policy=RECOVER["restart"])

    result = pipeline_harness(pipeline).with_fault("source", item=1, phase=phase).run()

    result.should_output(ITEMS).should_have_restarted("source", 1)


def test_a_batch_goes_on_without_an_item_that_a_fault_skipped(pipeline_harness):
    harness = pipeline_harness(pipeline_with("batch", False, on(InjectedFault).skip().build()))

    harness.with_fault("node", item=1).run().should_output([[(1,), (3,)]])


def test_a_list_replays_although_later_nodes_changed_its_items(pipeline_harness):
    mark = step("transform", lambda item: item.append("seen") or item)
    harness = pipeline_harness(line([], mark, sink=discard, policy=RECOVER["restart"]))

    result = harness.with_input([[1], [2]]).with_fault("source", item=1).run()

    result.should_output([[1, "seen"], [2, "seen"]])


def test_a_stream_sink_that_swallows_a_fault_still_fails_the_run(pipeline_harness):
    class Careless(Collect):
        async def consume(self, items, context):
            try:
                await super().consume(items, context)
            except InjectedFault:
                await anext(items)

    result = pipeline_harness(line(ITEMS, sink=Careless())).with_fault("sink", item=1).run()

    result.should_fail(InjectedFault, node="sink").should_output(ITEMS[:1])


def test_latency_repeats_no_item_for_a_node_that_reads_from_several_tasks(pipeline_harness):
    saved = []

    class Workers(SinkNode):
        async def consume(self, items, context):
            async def work():
                async for item in items:
                    saved.append(item)

            await asyncio.gather(work(), work())

    harness = pipeline_harness(line(ITEMS, sink=Workers()))
    harness.with_fault("sink", error=None, delay=1, times=None).run().should_output(ITEMS)

    assert saved == ITEMS


@pytest.mark.parametrize("on_callers_loop", [False, True])
def test_rate_limits_and_max_wait_take_virtual_time(pipeline_harness, on_callers_loop):
    limited = step("transform", sum, rate_limit=RateLimit(2, per=3600))
    harness = pipeline_harness(line(ITEMS, limited, step("batch", 9, max_wait=60), sink=discard))

    result = asyncio.run(harness.run_async()) if on_callers_loop else harness.run()

    result.should_output([[1, 2], [3]])
    assert result.duration == pytest.approx(3600, abs=30)
