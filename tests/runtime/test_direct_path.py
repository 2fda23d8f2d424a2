"""The shortcuts that a run takes when nothing watches it must not show."""

import asyncio
import gc
import weakref

import pytest

from npipeline import (
    CompositeContextKeys,
    NodeWatcher,
    PipelineContext,
    PipelineExecutionError,
    PipelineRunner,
    ResiliencePolicyBuilder,
    hookimpl,
)

SKIP = ResiliencePolicyBuilder().on_any().skip().build()


def run(source, step, context=None, plugins=()):
    output = []

    def pipeline(builder, context):
        builder.connect(
            builder.add_source(source, "read"), step(builder), builder.add_sink(output.append)
        )

    return output, PipelineRunner(plugins=plugins).run(pipeline, context)


def child_of(function, whole_stream=False, **options):
    def child(builder, context):
        first = builder.add_composite_input(whole_stream=whole_stream)
        builder.connect(
            first, builder.add_transform(function, "step"), builder.add_composite_output()
        )

    return lambda builder: builder.add_composite(child, "child", **options)


def fetched(number):
    return asyncio.sleep(0, number * 10)


def cached_or_fetched(number):
    if number == 1:
        return number * 10
    return fetched(number)


@pytest.mark.parametrize(
    "function",
    [
        cached_or_fetched,
        lambda n: fetched(n) if n > 1 else n * 10,
        lambda n: (n > 1 and fetched(n)) or n * 10,
        lambda n: [fetched(n)][0],
    ],
)
def test_a_sync_function_may_return_a_coroutine_for_some_items(function):
    assert run([1, 2, 1], lambda b: b.add_transform(function))[0] == [10, 20, 10]


def test_a_sink_is_awaited_when_an_operator_gives_the_coroutine():
    class Mailbox(list):
        async def __lshift__(self, item):
            self.append(item)

    def pipeline(builder, context):
        builder.connect(builder.add_source([1, 2]), builder.add_sink(lambda item: mailbox << item))

    mailbox = Mailbox()
    PipelineRunner().run(pipeline)
    assert mailbox == [1, 2]


@pytest.mark.parametrize("kind", [range, lambda n: list(range(n)), lambda n: iter(range(n))])
def test_a_stop_or_an_error_deep_in_a_sequence_is_exact(kind):
    def stop_at(number, context):
        if number == 700:
            context.request_stop()
        return number

    output, report = run(kind(2000), lambda b: b.add_transform(stop_at))
    assert (output, report.nodes["read"].emitted) == (list(range(701)), 701)
    with pytest.raises(PipelineExecutionError) as raised:
        run(kind(2000), lambda b: b.add_transform(lambda n: 1 / (n - 700), "work"))
    work = raised.value.report.nodes["work"]
    assert (work.received, work.emitted) == (701, 700)


def test_a_list_loses_nothing_when_its_loop_is_interrupted_for_another_reason():
    def branching(builder, context):
        first, last = builder.add_composite_input(), builder.add_composite_output()
        builder.connect(first, builder.add_transform(lambda n: n + 0 // (n % 50)), last)
        builder.connect(first, builder.add_sink(id))

    output, report = run(list(range(600)), lambda b: b.add_composite(branching, policy=SKIP))
    assert output == [number for number in range(600) if number % 50]
    assert report.nodes["read"].emitted == 600


@pytest.mark.parametrize("whole_stream", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"lineage_sink": id}, {"optimization_profile": "high_throughput"}]
)
def test_a_child_cannot_change_its_parents_mappings_through_its_item(whole_stream, options):
    def tag(order):
        order["tags"].append("seen")
        return order

    context = PipelineContext({"orders": [{"tags": []}]}, **options)
    output, _ = run(context.parameters["orders"], child_of(tag, whole_stream), context)
    assert (output, context.parameters) == ([{"tags": ["seen"]}], {"orders": [{"tags": []}]})


def test_a_child_gets_the_item_itself_when_the_parents_mappings_cannot_hold_it(tmp_path):
    item, table = {}, {}
    context = PipelineContext({"path": tmp_path, "limit": 5, "table": table}, shared=[table])
    assert run([item], child_of(lambda row: row), context)[0][0] is item


def test_a_policy_in_a_child_gets_the_childs_context():
    class Noting:
        def decide(self, failure):
            seen.append(failure.context.properties[CompositeContextKeys.PARENT_NODE_ID])
            return SKIP.decide(failure)

    def child(builder, context):
        step = builder.add_transform(lambda n: 1 / n, policy=Noting())
        builder.connect(builder.add_composite_input(), step, builder.add_composite_output())

    seen = []
    run([0], lambda b: b.add_composite(child, "child"))
    assert seen == ["child"]


def test_an_error_that_cannot_be_printed_still_reaches_its_policy():
    class Mute(Exception):
        def __str__(self):
            raise RuntimeError

    def fail(item):
        raise Mute

    assert (
        run([1], lambda b: b.add_transform(fail, "work", policy=SKIP))[1].nodes["work"].skipped == 1
    )


@pytest.mark.parametrize("place", ["started", "received", "emitted"])
def test_no_policy_absorbs_a_plugins_error_in_a_child(place):
    def fail_at(here):
        if here == place:
            raise OSError("broken plugin")

    class Broken(NodeWatcher):
        @hookimpl
        def npipeline_watch_node(self, node):
            return self if node.id == "child::step" else None

        @hookimpl
        def npipeline_node_started(self, node_id):
            fail_at(node_id == "child::step" and "started")

        def received(self, item, provenance):
            fail_at("received")

        def emitted(self, item, provenance):
            fail_at("emitted")

    policy = ResiliencePolicyBuilder().on_any().retry(1, 0, then="skip").build()
    with pytest.raises(PipelineExecutionError, match="broken plugin\nA plugin raised this"):
        run([1], child_of(abs, policy=policy), plugins=[Broken()])


def test_a_finished_run_is_freed_at_once_and_its_context_keeps_the_report():
    def pipeline(builder, context):
        builder.connect(builder.add_source([1]), builder.add_sink(id))

    context, definition = PipelineContext(), weakref.ref(pipeline)
    gc.disable()
    try:
        report = PipelineRunner().run(pipeline, context)
        del pipeline
        assert definition() is None
    finally:
        gc.enable()
    assert context.observability.progress() == report


def test_several_watchers_nest_around_an_attempt():
    heard = []

    class Watcher(NodeWatcher):
        def __init__(self, name):
            self.name = name

        @hookimpl
        def npipeline_watch_node(self, node):
            return self if node.id == "step" else None

        async def before(self, attempt):
            if (self.name, attempt.item) == ("inner", 2):
                raise KeyError
            heard.append((attempt.item, self.name, "before"))

        async def after(self, attempt, error):
            heard.append((attempt.item, self.name, type(error)))
            if (self.name, attempt.item) == ("inner", 1):
                raise OSError

    plugins = [Watcher("inner"), Watcher("outer")]
    output, _ = run([1, 2, 3], lambda b: b.add_transform(abs, "step", policy=SKIP), None, plugins)

    assert output == [3]
    assert [event[1:] for event in heard if event[0] in (1, 2)] == [
        *[("outer", "before"), ("inner", "before"), ("inner", type(None)), ("outer", OSError)],
        *[("outer", "before"), ("outer", KeyError)],
    ]
