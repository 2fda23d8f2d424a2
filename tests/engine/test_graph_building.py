"""Names, what counts as a node, the resolver, and the built graph."""

import enum
import functools
import re
from dataclasses import dataclass
from unittest.mock import AsyncMock, MagicMock, Mock

import pytest
from engine_kit import discard, identity, line, nest, on, output, problems, run, step, sub

from npipeline import (
    CompositeNaming,
    ConfigurationError,
    InMemoryDeadLetterSink,
    NodeKind,
    PipelineBuilder,
    PipelineContext,
    PipelineDefinition,
    PipelineRunner,
    PipelineValidationError,
    SinkNode,
    SourceNode,
    StreamTransformNode,
    TransformNode,
    Window,
)


class Double(TransformNode):
    def transform(self, item, context):
        return item * 2


class AsyncDouble(TransformNode):
    async def transform(self, item, context):
        return item * 2


class CallableDouble:
    async def __call__(self, item):
        return item * 2


class Scale(TransformNode):
    def __init__(self, factor):
        self.factor = factor

    def transform(self, item, context):
        return item * self.factor


async def double(item):
    return item * 2


def times(factor, item):
    return factor * item


class Numbers(SourceNode):
    async def open_stream(self, context):
        yield 1
        yield 2


async def fetch_numbers():
    return [1, 2]


def ids(definition):
    return [node.id for node in PipelineRunner().build(definition).walk()]


@pytest.mark.parametrize(
    ("node", "name"),
    [
        (double, "double"),
        (Double, "Double"),
        (Double(), "Double"),
        (functools.partial(times, 2), "times"),
        (str.upper, "upper"),
        (lambda item: item, "transform"),
    ],
)
def test_a_name_is_derived_from_the_node(node, name):
    assert ids(line([], step(node, None))) == ["read", name, "save"]


def test_derived_names_are_made_unique_and_give_way_to_chosen_ones():
    derived = step(double, None)

    found = ids(line([], derived, derived, step(identity, "double"), derived))

    assert found == ["read", "double_3", "double_2", "double", "double_4", "save"]


def test_a_pipeline_is_named_after_its_class_or_function():
    class Orders(PipelineDefinition):
        def define(self, builder, context):
            line([])(builder, context)

    class Renamed(Orders):
        pipeline_name = "nightly"

    names = [run(given).pipeline_name for given in (Orders, Orders(), line([]), Renamed)]

    assert names == ["Orders", "Orders", "main", "nightly"]


def test_nested_ids_join_and_split():
    assert CompositeNaming.join("", "process", "check") == "process::check"
    assert CompositeNaming.split("process::validate::check") == ("process", "validate", "check")


@pytest.mark.parametrize(
    "node",
    [
        *(double, Double, Double(), AsyncDouble, CallableDouble, CallableDouble()),
        functools.partial(times, 2),
        functools.partial(double),
        lambda item: double(item),
        (2).__mul__,
        *(mock(side_effect=lambda item: item * 2) for mock in (Mock, MagicMock, AsyncMock)),
    ],
)
def test_what_counts_as_a_transform(node):
    assert output([1, 2], step(node)) == [2, 4]


def test_a_class_that_is_no_node_class_is_a_function_of_the_item():
    @dataclass
    class Box:
        value: int

    assert output(["7"], step(int, "parse"), step(Box)) == [Box(7)]


@pytest.mark.parametrize(
    "make",
    [
        lambda: [1, 2],
        lambda: range(1, 3),
        lambda: iter([1, 2]),
        lambda: lambda: [1, 2],
        lambda: lambda context: context.parameters["numbers"],
        lambda: fetch_numbers,
        lambda: Numbers,
        lambda: Numbers(),
        lambda: Numbers().open_stream(None),
        lambda: enum.IntEnum("Level", "LOW HIGH"),
        lambda: Mock(return_value=[1, 2]),
    ],
)
def test_what_counts_as_a_source(make):
    assert output(make(), parameters={"numbers": [1, 2]}) == [1, 2]


def test_stream_node_classes_read_the_whole_stream():
    class Total(StreamTransformNode):
        async def transform_stream(self, items, context):
            yield sum([item async for item in items])

    class Keep(SinkNode):
        async def consume(self, items, context):
            context.items["kept"] = [item async for item in items]

    context = PipelineContext()

    run(line([1, 2], lambda builder: builder.add_stream_transform(Total), sink=Keep), context)

    assert context.items == {"kept": [3]}


class OptionalContext(TransformNode):
    def transform(self, item, context=None):
        return context


class NoContext(TransformNode):
    def transform(self, item):
        return None


@pytest.mark.parametrize(
    ("node", "gets_it"),
    [
        (lambda item, context: context, True),
        (lambda item, any_name: any_name, True),
        (lambda item, *, context: context, True),
        (OptionalContext, True),
        (NoContext, False),
        (lambda item, scale=None: scale, False),
        (lambda item, context=None: context, False),
        (lambda item, *rest: rest or None, False),
        (functools.partial(lambda item, rate: None, rate=2), False),
    ],
)
def test_a_callable_gets_the_context_only_for_a_required_parameter(node, gets_it):
    context = PipelineContext()

    assert output([1], step(node), context=context) == [context if gets_it else None]


def test_the_resolver_builds_definitions_and_nodes_once_per_run():
    saved, asked = [], []

    class Child(PipelineDefinition):
        def __init__(self, node):
            self.node = node

        def define(self, builder, context):
            sub(step(self.node))(builder, context)

    def resolver(cls):
        asked.append(cls)
        return {Child: Child(Scale), Scale: Scale(10)}[cls]

    PipelineRunner(resolver).run(line([1, 2], nest(Child), step(str), sink=saved.append))

    assert (saved, asked) == (["10", "20"], [Child, Scale])


@pytest.mark.parametrize("resolver", [{}.__getitem__, {}.get])
def test_a_class_that_the_resolver_lacks_is_refused_unless_it_may_fall_back(resolver):
    saved = []
    definition = line([1], step(Double), sink=saved.append)

    [problem] = problems(definition, PipelineRunner(resolver))
    PipelineRunner(resolver, fallback_to_parameterless=True).run(definition)

    assert "the resolver does not know Double" in problem
    assert saved == [2]


def test_a_class_with_arguments_needs_a_resolver():
    [problem] = problems(line([], step(Scale)))

    assert "Scale cannot be built without arguments" in problem


@pytest.mark.parametrize(
    ("misuse", "text"),
    [
        (lambda: PipelineRunner(resolver={}), "pass its __getitem__"),
        (lambda: PipelineRunner(plugins=object()), "plugins=[the_plugin]"),
        (lambda: PipelineRunner().run(line([]), {"a": 1}), "PipelineContext(parameters=...)"),
        (lambda: Window.sliding(1, 2), "items would fall in gaps"),
        (lambda: Window.sliding(86_400, 1), "Use a longer step"),
        (lambda: Window.tumbling(1e-9), "a microsecond or more"),
    ],
)
def test_misuse_is_explained(misuse, text):
    with pytest.raises(ConfigurationError, match=re.escape(text)):
        misuse()


async def test_run_inside_an_event_loop_points_to_run_async():
    with pytest.raises(ConfigurationError, match="run_async"):
        PipelineRunner().run(line([]))


def test_build_gives_the_graph_at_every_level_and_opens_nothing():
    builder, source = PipelineBuilder("orders"), Mock()
    line(source, nest(sub(nest(sub(step(double)), "inner")), "outer"))(builder, None)

    graph = builder.build()

    assert graph.name == "orders"
    assert [(node.id, node.kind, node.idempotent) for node in graph.nodes] == [
        ("read", NodeKind.SOURCE, True),
        ("outer", NodeKind.COMPOSITE, True),
        ("save", NodeKind.SINK, False),
    ]
    assert [(e.source, e.target) for e in graph.edges] == [("read", "outer"), ("outer", "save")]
    inner = graph.child_graphs["outer"].child_graphs["outer::inner"]
    assert [node.id for node in inner.nodes] == [
        f"outer::inner::{name}" for name in ("input", "step", "output")
    ]
    source.assert_not_called()


def test_build_raises_for_an_invalid_graph():
    with pytest.raises(PipelineValidationError, match="There is no source"):
        PipelineBuilder().build()


def test_build_leaves_the_context_as_it_was():
    builder, context = PipelineBuilder(), PipelineContext()
    line([])(builder, context)
    builder.set_resilience_policy(on(ValueError).skip().build())
    builder.set_dead_letter_sink(InMemoryDeadLetterSink())

    builder.build(context)

    assert context.execution_configuration.resilience_policy is None
    assert context.dead_letter_sink is None


def test_mermaid_shows_shapes_branches_and_subgraphs():
    def is_big(item):
        return item > 9

    def define(b, _):
        route, child = b.add_route(), b.add_composite(sub(), "child")
        b.connect(b.add_source([], "read"), route)
        b.connect_when(route, child, is_big)
        join = b.add_join(child, b.add_source([], "rates"), left_key=identity, right_key=identity)
        save = b.add_sink(discard, "save")
        b.connect(join, save)
        b.connect_otherwise(route, save)

    assert PipelineRunner().build(define).to_mermaid().splitlines() == [
        "flowchart LR",
        '    n0{"route"}',
        '    subgraph n1["child"]',
        '        n2["child::input"]',
        '        n3["child::output"]',
        "        n2 --> n3",
        "    end",
        '    n4(["read"])',
        '    n5(["rates"])',
        '    n6[["join"]]',
        '    n7[("save")]',
        "    n4 --> n0",
        '    n0 -->|"is_big"| n1',
        '    n1 -->|"left"| n6',
        '    n5 -->|"right"| n6',
        "    n6 --> n7",
        '    n0 -->|"otherwise"| n7',
    ]


@pytest.mark.parametrize(
    ("name", "label"),
    [
        ('a"] --> b["', "a#34;#93; --#62; b#91;#34;"),
        ("<b>x</b>", "#60;b#62;x#60;/b#62;"),
        ("a\nend", "a#10;end"),
        ("%% #35;", "#37;#37; #35;35#59;"),
        ("`*x*`", "#96;#42;x#42;#96;"),
        ("__call__", "#95;#95;call#95;#95;"),
        ("- 1. read", "#45; 1#46; read"),
        ("direction TB", "direction#32;TB"),
        ("prüfe_größe v1.2", "prüfe_größe v1.2"),
    ],
)
def test_a_name_stays_text_in_mermaid(name, label):
    chart = PipelineRunner().build(line([], step(identity, name))).to_mermaid()

    assert chart.splitlines()[2] == f'    n1["{label}"]'
