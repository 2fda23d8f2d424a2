import dataclasses

import pytest
from engine_kit import Flaky, failure, identity, line, nest, on, output, refusing, run, step, sub

from npipeline import (
    CompositeContextConfiguration,
    CompositeContextKeys,
    ConfigurationError,
    InMemoryDeadLetterSink,
    PipelineContext,
    hookimpl,
)

INHERIT_ALL = CompositeContextConfiguration.INHERIT_ALL
MAPPINGS = ("parameters", "items", "properties")
get_context = step(lambda item, context: context)


def configured(definition, name="child", **options):
    return nest(definition, name, context_configuration=CompositeContextConfiguration(**options))


def flat_map(function):
    return lambda builder: builder.add_flat_map(function)


def test_a_child_puts_out_none_one_or_many_items():
    assert output([0, 1, 3], nest(sub(flat_map(lambda n: [n] * n)))) == [1, 3, 3, 3]


def test_define_runs_once_with_the_inherited_data_in_a_context_of_its_own():
    defined = []

    def child(builder, context):
        defined.append(dict(context.parameters))
        context.items["from define"] = True
        sub(step(lambda item, context: dict(context.items)))(builder, context)

    composite = nest(child, context_configuration=INHERIT_ALL)

    assert output([1, 2], composite, parameters={"region": "eu"}) == [{}, {}]
    assert defined == [{"region": "eu"}]


def test_a_childs_nodes_are_made_and_opened_once():
    events = []

    class Connection:
        def __init__(self):
            events.append("made")

        def __enter__(self):
            events.append("opened")

        def __exit__(self, *error):
            events.append("closed")

        def __call__(self, item):
            events.append(item)

    run(line([1, 2], nest(sub(nest(sub(step(Connection)))))))

    assert events == ["made", "opened", 1, 2, "closed"]


def test_batches_are_per_child():
    child = sub(flat_map(range), lambda builder: builder.add_batch(2))

    assert output([3, 1], nest(child)) == [[0, 1], [2], [0]]


def test_a_whole_stream_child_has_one_context_for_all_items():
    first, second = output([1, 2], nest(sub(get_context, whole_stream=True)))

    assert first is second


def test_the_item_itself_reaches_the_child():
    item = {"id": 1}

    assert output([item], nest(sub(step(identity))))[0] is item


def test_retrying_a_composite_repeats_neither_outputs_nor_drops():
    sink, saved = InMemoryDeadLetterSink(), []
    child = sub(
        flat_map(lambda item: ["good", "bad", "dull", "last"]),
        step(refusing("bad"), "check", policy=on(ValueError).dead_letter().build()),
        step(refusing("dull"), "trim", policy=on(ValueError).skip().build()),
        step(Flaky(None, OSError)),
    )
    definition = line([1], nest(child, policy=on(OSError).retry(1).build()), sink=saved.append)

    nodes = run(definition, dead_letter_sink=sink).nodes

    assert saved == ["good", "last"]
    assert [(x.item, x.decision_node_id) for x in sink.letters] == [("bad", "child::check")]
    assert (nodes["child"].retries, nodes["child::trim"].skipped) == (1, 1)


def test_a_childs_error_reaches_the_composites_policy_as_it_was_raised():
    error, sink = KeyError("id"), InMemoryDeadLetterSink()
    inner = nest(sub(step(str, "text"), step(Flaky(error), "check")), "validate")
    outer = nest(sub(inner), "process", policy=on(KeyError).dead_letter().build())

    assert output([1, 2], outer, dead_letter_sink=sink) == ["2"]

    [letter] = sink.letters
    assert (letter.item, letter.error) == (1, error)
    assert letter.origin_node_id == "process::validate::check"
    assert letter.decision_node_id == "process"


def test_an_unhandled_error_names_the_innermost_node():
    error = failure(line([1], nest(sub(nest(sub(step(refusing(1))), "inner")))))

    assert (error.node_id, type(error.__cause__)) == ("child::inner::step", ValueError)


def test_the_default_policy_applies_to_the_composite_and_not_inside_it():
    definition = line([1], nest(sub(step(Flaky(OSError)))))

    nodes = run(definition, resilience_policy=on(OSError).retry(1).build()).nodes

    assert (nodes["child"].retries, nodes["child::step"].retries) == (1, 0)


def test_a_childs_default_policy_and_sink_stay_inside_it():
    own, parents = InMemoryDeadLetterSink(), InMemoryDeadLetterSink()

    def child(builder, context):
        builder.set_resilience_policy(on(ValueError).dead_letter().build())
        builder.set_dead_letter_sink(own)
        sub(step(refusing(1)))(builder, context)

    error = failure(line([1, 2], nest(child), step(refusing(2))), dead_letter_sink=parents)

    assert error.node_id == "step"
    assert ([letter.item for letter in own.letters], parents.letters) == ([1], [])


def test_a_sink_inherited_as_a_parameter_gets_the_letters():
    sink = InMemoryDeadLetterSink()

    def child(builder, context):
        builder.set_dead_letter_sink(context.parameters["rejects"])
        sub(step(refusing(1), policy=on(ValueError).dead_letter().build()))(builder, context)

    run(line([1], nest(child, context_configuration=INHERIT_ALL)), parameters={"rejects": sink})

    assert [letter.item for letter in sink.letters] == [1]


def test_the_presets_are_frozen_and_differ_in_the_three_mappings():
    default = CompositeContextConfiguration.DEFAULT

    assert dataclasses.astuple(default) == (False, False, False, True, True, True, True)
    assert all(dataclasses.astuple(INHERIT_ALL))
    with pytest.raises(dataclasses.FrozenInstanceError):
        default.inherit_parent_items = True
    with pytest.raises(ConfigurationError, match="inherit_parent_items must be"):
        CompositeContextConfiguration(inherit_parent_items="no")


@pytest.mark.parametrize("inherited", MAPPINGS)
def test_each_mapping_is_inherited_on_its_own(inherited):
    composite = configured(sub(get_context), **{f"inherit_parent_{inherited}": True})

    [child] = output([1], composite, **{name: {"key": name} for name in MAPPINGS})

    assert [name for name in MAPPINGS if "key" in getattr(child, name)] == [inherited]


def test_a_level_that_inherits_nothing_passes_nothing_on():
    inner = nest(sub(get_context), context_configuration=INHERIT_ALL)

    [grandchild] = output([1], nest(sub(inner)), parameters={"secret": 1})

    assert grandchild.parameters == {}


def test_a_child_has_the_data_as_it_was_when_the_child_was_made():
    root = PipelineContext(items={"seen": []})

    def read_late(item, context):
        root.items["seen"].append(item)
        return context.items["seen"]

    composite = nest(sub(step(read_late)), context_configuration=INHERIT_ALL)

    assert output([1, 2], composite, context=root) == [[], [1]]


def test_an_object_in_two_mappings_is_one_object_in_the_child():
    value, composite = [], nest(sub(get_context), context_configuration=INHERIT_ALL)

    [child] = output([1], composite, parameters={"a": value}, items={"b": value})

    assert child.parameters["a"] is child.items["b"] is not value


def test_a_service_assigned_in_a_child_is_not_seen_by_the_next():
    def swap(item, context):
        found, context.state_manager = context.state_manager, item
        return found, context.state_manager

    assert output([1, 2], nest(sub(step(swap))), state_manager="root") == [("root", 1), ("root", 2)]


@pytest.mark.parametrize("configuration", [CompositeContextConfiguration.DEFAULT, INHERIT_ALL])
def test_correlation_keys_name_the_direct_parent(configuration):
    root = PipelineContext()
    pair = step(lambda child, context: (child, context))
    inner = nest(sub(pair), "inner", context_configuration=configuration)
    outer = nest(sub(get_context, inner), "outer", context_configuration=configuration)

    [(child, grandchild)] = output([1], outer, context=root)

    for context, parent, node_id in [(child, root, "outer"), (grandchild, child, "outer::inner")]:
        assert context.properties == {
            CompositeContextKeys.PARENT_NODE_ID: node_id,
            CompositeContextKeys.PARENT_PIPELINE_ID: parent.run_identity.pipeline_id,
            CompositeContextKeys.PARENT_PIPELINE_NAME: parent.run_identity.pipeline_name,
        }


@pytest.mark.parametrize("inherits", [True, False])
def test_inherit_run_identity(inherits):
    root = PipelineContext()

    children = output(
        [1, 2], configured(sub(get_context), inherit_run_identity=inherits), context=root
    )

    identities = [context.run_identity for context in (root, *children)]
    assert len({identity.run_id for identity in identities}) == (1 if inherits else 3)
    assert len({identity.pipeline_id for identity in identities}) == 3
    assert identities[1].pipeline_name == "sub_pipeline"
    assert (identities[1].start_time is identities[0].start_time) == inherits


@pytest.mark.parametrize("inherits", [True, False])
def test_inherit_lineage_sink(inherits):
    records = []
    composite = configured(sub(get_context), inherit_lineage_sink=inherits)

    [child] = output([1], composite, lineage_sink=records.append)

    assert (child.lineage.sink is not None) == inherits
    assert ("child::step" in records[0].path) == inherits
    assert "child" in records[0].path


@pytest.mark.parametrize("inherits", [True, False])
def test_inherit_dead_letter_sink(inherits):
    sink = InMemoryDeadLetterSink()
    composite = configured(sub(get_context), inherit_dead_letter_sink=inherits)

    [child] = output([1], composite, dead_letter_sink=sink)

    assert child.dead_letter_sink is (sink if inherits else None)


@pytest.mark.parametrize("insists", [True, False])
@pytest.mark.parametrize("inherits", [True, False])
def test_inherit_execution_observer(inherits, insists):
    heard = []

    class Listener:
        observes_isolated_children = insists

        @hookimpl
        def npipeline_node_started(self, node_id):
            heard.append(node_id)

        @hookimpl
        def npipeline_decision(self, failure):
            heard.append(failure.node_id)

    child = sub(step(Flaky(OSError), policy=on(OSError).retry(1).build()))

    run(line([1], configured(child, inherit_execution_observer=inherits)), plugins=[Listener()])

    assert heard.count("child") == 1
    assert heard.count("child::step") == (2 if inherits or insists else 0)
