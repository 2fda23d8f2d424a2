"""Every problem that building a graph can report."""

import pytest
from engine_kit import (
    Drain,
    discard,
    identity,
    line,
    nest,
    on,
    output,
    passing,
    problems,
    run,
    step,
    sub,
)

from npipeline import (
    CircuitBreakerOptions,
    CompositeContextConfiguration,
    InMemoryDeadLetterSink,
    PipelineBuilder,
    PipelineDefinition,
    PipelineRunner,
    PipelineValidationError,
    RateLimit,
    ResiliencePolicyBuilder,
)

RESTART = on(OSError).restart(1).build()
RETRY = on(OSError).retry(1).build()


def generator(item):
    yield item


def only_problem(definition, **options):
    [problem] = problems(definition, **options)
    return problem


def with_source(source, **options):
    return lambda b, _: b.connect(b.add_source(source, "x", **options), b.add_sink(discard))


def with_sink(sink, **options):
    return lambda b, _: b.connect(b.add_source([]), b.add_sink(sink, "x", **options))


def with_node(method, *arguments, **options):
    return line([], lambda builder: getattr(builder, method)(*arguments, name="x", **options))


def with_transform(node=identity, **options):
    return with_node("add_transform", node, **options)


def with_stream(node=passing, **options):
    return with_node("add_stream_transform", node, **options)


def with_aggregate(**options):
    return with_node("add_aggregate", **{"initial": 0, "accumulate": max, **options})


def with_join(**options):
    def define(b, _):
        keys = {"left_key": identity, "right_key": identity, **options}
        b.connect(b.add_join(b.add_source([]), b.add_source([]), "x", **keys), b.add_sink(discard))

    return define


def with_side_branch(add_source, add_sink, whole_stream, **options):
    def child(b, context):
        sub(whole_stream=whole_stream)(b, context)
        b.connect(add_source(b), add_sink(b))

    return with_node("add_composite", child, **options)


def empty_source(b):
    return b.add_source([])


def item_sink(b):
    return b.add_sink(discard)


NODE_PROBLEMS = [
    (with_transform(polcy=RETRY), "no option polcy=. Did you mean policy=?"),
    (with_source([], concurrency=1), "a source has no option concurrency=. It takes"),
    (with_transform(timeout=0), "timeout must be seconds or a timedelta, above zero"),
    (with_transform(timeout="5"), "timeout must be seconds"),
    (with_transform(timeout=5), "cannot interrupt a sync call"),
    (with_transform(timeout=5, concurrency=2), "cannot interrupt a sync call"),
    (with_transform(concurrency=0), "concurrency must be a whole number, 1 or more"),
    (with_transform(concurrency=True), "concurrency must be a whole number"),
    (with_transform(ordered="no"), "ordered must be an instance of bool"),
    (with_transform(rate_limit=10), "an instance of RateLimit, not 10"),
    (with_transform(circuit_breaker=CircuitBreakerOptions), "instance of CircuitBreakerOptions"),
    (with_source(list, on_restart="again"), "one of 'replay', 'resume', not 'again'"),
    (with_source([], on_settled=identity), "on_settled: identity(item) cannot be called with 2"),
    (with_source("orders.csv"), "use a connector such as CsvSource"),
    (with_source({"a": 1}), "only its keys"),
    (with_source(5), "a source is an iterable"),
    (with_transform(None), "a transform is a callable or an object with transform(), not None"),
    (with_transform(Drain()), "It has consume(), which belongs to another add_ method"),
    (with_transform(lambda a, b, c: a), "functools.partial"),
    (with_transform(lambda: 1), "cannot be called with 1 argument,"),
    (with_transform(generator), "Use add_flat_map()"),
    (with_sink(passing), "it is a generator, whose body would never run as a sink"),
    (with_stream(generator), "it is a sync generator"),
    (with_sink(Drain, concurrency=2), "concurrency= is for nodes that are called once per item"),
    (with_sink(Drain, rate_limit=RateLimit(1)), "rate_limit= is for nodes"),
    (with_node("add_composite", sub(whole_stream=True), timeout=1), "timeout= is for nodes"),
    (with_node("add_batch", 0), "size must be a whole number"),
    (with_node("add_batch", 2, max_wait=-1), "max_wait must be seconds"),
    (with_join(how="cross"), "how must be one of"),
    (with_join(left_key="id"), "left_key: a value of type str is not callable"),
    (with_join(right_key=None), "right_key: None is not callable"),
    (with_aggregate(accumulate=None), "accumulate: None is not callable"),
    (with_aggregate(window=60), "window= and timestamp= go together"),
    (with_aggregate(window=0, timestamp=identity), "size must be seconds"),
    (with_transform(policy=on(OSError).skip()), "end a ResiliencePolicyBuilder with .build()"),
    (with_transform(policy=on(OSError).dead_letter().build()), "there is no dead-letter sink"),
    (with_transform(policy=on(OSError).retry(1, then="dead_letter").build()), "no dead-letter"),
    (
        with_transform(policy=ResiliencePolicyBuilder().on_any().skip().on(OSError).fail().build()),
        "the rule on(OSError).fail() comes after on_any()",
    ),
    (with_source([], policy=on(OSError).split().build()), "needs a node that takes one item"),
    (with_sink(Drain, policy=RETRY), "can only restart or fail"),
    (with_source(list, policy=RETRY), "on(OSError).retry(1) can never help"),
    (with_stream(policy=RETRY), "can only restart or fail. Use restart()"),
]
RESTART_PROBLEMS = [
    (with_transform(policy=on(OSError).restart(0).build()), "restart(0) has no attempts"),
    (with_source(iter([]), policy=RESTART, on_restart="replay"), "can be read only once"),
    (with_source(list, policy=RESTART), 'Pass on_restart="replay"'),
    (with_source({1}, policy=RESTART), 'Pass on_restart="replay"'),
    (with_sink(Drain, policy=RESTART), "would save its items again"),
    (with_stream(policy=RESTART, max_materialized_items=0), "no replay buffer"),
    (with_node("add_batch", 2, policy=RESTART), "a batch has nothing to open again"),
    (
        with_side_branch(empty_source, lambda b: b.add_sink(Drain), True, policy=RESTART),
        "its stream sink 'x::Drain' would start over",
    ),
    (
        with_side_branch(lambda b: b.add_source(list), item_sink, True, policy=RESTART),
        "its source 'x::list' cannot be replayed",
    ),
]


@pytest.mark.parametrize(("definition", "text"), NODE_PROBLEMS, ids=[t for _, t in NODE_PROBLEMS])
def test_a_problem_names_the_node_and_the_fix(definition, text):
    problem = only_problem(definition)

    assert problem.startswith("Node 'x': ")
    assert text in problem


@pytest.mark.parametrize(("definition", "text"), RESTART_PROBLEMS)
def test_a_restart_that_cannot_work_is_refused(definition, text):
    problem = only_problem(definition)

    assert problem.startswith("Node 'x': NP9002: ")
    assert text in problem


@pytest.mark.parametrize(
    "definition",
    [
        with_source([1], policy=RESTART),
        with_source(range(1), policy=RESTART),
        with_source(list, policy=RESTART, on_restart="resume"),
        with_source(list, policy=on(OSError).retry(1, then="skip").build()),
        with_stream(policy=RESTART),
        with_side_branch(empty_source, item_sink, True, policy=RESTART),
        with_side_branch(empty_source, lambda b: b.add_sink(Drain), False, policy=RESTART),
    ],
)
def test_a_policy_that_can_work_is_accepted(definition):
    assert "x" in [node.id for node in PipelineRunner().build(definition).nodes]


def test_a_default_policy_is_not_refused_where_a_rule_cannot_work():
    assert output(iter([1]), resilience_policy=RESTART) == [1]


def test_a_broken_default_policy_is_reported_once():
    policy = on(OSError).dead_letter().build()

    problem = only_problem(line([], step(identity)), resilience_policy=policy)

    assert problem.startswith("The default policy of 'main': it dead-letters, but there is no")


def test_a_dead_letter_sink_must_be_an_instance():
    problem = only_problem(line([]), dead_letter_sink=InMemoryDeadLetterSink)

    assert "is not an object with handle(letter, context)" in problem


def test_one_error_lists_the_problems_of_every_level_before_any_item_is_read():
    read = []

    def messy(b, _):
        source = b.add_source(lambda: read.append(1) or [1], "twin")
        b.connect(source, b.add_composite(sub(step(None)), "child"), b.add_sink(discard, "twin"))
        b.add_transform(identity, "stray")

    with pytest.raises(PipelineValidationError) as caught:
        run(messy)

    assert read == []
    duplicate, nested, unfed, unread = caught.value.problems
    assert "'twin': the name is a duplicate" in duplicate
    assert duplicate.count(__file__) == 2
    assert nested.startswith("Node 'child::step'")
    assert "'stray': it is dangling: nothing feeds it" in unfed
    assert "'stray': it is dangling: its output goes nowhere" in unread
    assert str(caught.value).startswith(f"Pipeline 'messy' is invalid:\n  - {duplicate}\n  - ")


def test_an_empty_pipeline_lacks_a_source_and_a_sink():
    assert problems(lambda builder, context: None) == (
        "There is no source. Add one with add_source().",
        "There is no sink. Add one with add_sink().",
    )


def second_otherwise(b, n):
    route = b.add_route("route")
    b.connect(n.a, route)
    b.connect_otherwise(route, n.b)
    b.connect_otherwise(route, n.sink)


def third_join_input(b, n):
    join = b.add_join(n.source, n.a, left_key=identity, right_key=identity)
    b.connect(n.b, join, n.sink)


@pytest.mark.parametrize(
    ("spoil", "text"),
    [
        (lambda b, n: b.connect(n.b, n.a), "There is a cycle: a -> b -> a"),
        (lambda b, n: b.connect(n.a, n.a), "There is a cycle: a -> a"),
        (lambda b, n: b.connect(n.a, n.b), "connected to 'b' 2 times, which would repeat items"),
        (lambda b, n: b.connect(b.add_source([]), n.source), "a source takes no input"),
        (lambda b, n: b.connect(n.sink, b.add_sink(discard)), "a sink has no output"),
        (lambda b, n: b.connect([n.a, n.b]), "two handles or more, as separate arguments"),
        (lambda b, n: b.connect(n.a, "b"), "is not a node of this builder"),
        (lambda b, n: b.connect(PipelineBuilder().add_route("a"), n.b), "<route 'a'>, connected"),
        (lambda b, n: b.connect_when(n.a, n.sink, bool), "start at a route"),
        (lambda b, n: b.connect(n.a, b.add_route(), n.b), "a route's edges need a condition"),
        (second_otherwise, "at most one connect_otherwise()"),
        (third_join_input, "a join reads only the two nodes"),
        (lambda b, n: b.connect(n.a, b.add_composite_output()), "has 0 and 1"),
    ],
)
def test_a_wrong_shape_is_explained(spoil, text):
    def define(b, _):
        class Nodes:
            source, sink = b.add_source([]), b.add_sink(discard)

        Nodes.a, Nodes.b = (b.add_transform(identity, name) for name in "ab")
        b.connect(Nodes.source, Nodes.a, Nodes.b, Nodes.sink)
        spoil(b, Nodes)

    assert text in only_problem(define)


@pytest.mark.parametrize("name", ["", "a::b", ":a", "a:", 5])
def test_a_name_that_would_confuse_ids_is_refused(name):
    assert "cannot be a node's name" in only_problem(line([], step(identity, name)))


@pytest.mark.parametrize(
    ("source", "options", "text"),
    [
        (iter([]), {}, "an iterator can be read once"),
        ([], {"on_settled": lambda item, fate: None}, "on_settled= cannot work"),
    ],
)
def test_a_source_in_a_per_item_child_must_be_repeatable(source, options, text):
    definition = with_side_branch(lambda b: b.add_source(source, **options), item_sink, False)

    assert text in only_problem(definition)


def test_a_composite_needs_one_input_and_one_output():
    assert "Composite 'child': a sub-pipeline has one" in only_problem(line([], nest(line([]))))


def test_a_sub_pipeline_cannot_run_alone():
    with pytest.raises(PipelineValidationError, match="test it alone with pipeline_harness"):
        run(sub())


def test_a_composite_that_contains_itself_is_refused():
    class Ping(PipelineDefinition):
        def define(self, builder, context):
            sub(nest(sub(nest(Ping, "again")), "pong"))(builder, context)

    problem = only_problem(line([], nest(Ping, "ping")))

    assert "'ping::pong::again': the composite Ping contains itself" in problem


def test_endless_branching_is_refused_at_once():
    class Hydra(PipelineDefinition):
        def define(self, builder, context):
            sub(nest(Hydra(), "left"), nest(Hydra(), "right"))(builder, context)

    assert "nested over 64 deep" in only_problem(line([], nest(Hydra())))


def test_composites_nest_64_deep_and_no_deeper():
    definition = sub(step(lambda item: item + 1))
    for _ in range(63):
        definition = sub(nest(definition, policy=RETRY))

    assert output([1], nest(definition)) == [2]
    assert "nested over 64 deep" in only_problem(line([], nest(sub(nest(definition)))))


async def async_define(builder, context):
    pass


def needs_parameter(builder, context):
    context.parameters["path"]


@pytest.mark.parametrize(
    ("definition", "text"),
    [
        (async_define, "define is async"),
        ("Orders", "a definition is a PipelineDefinition"),
        (lambda builder: None, "building it raised TypeError"),
        (needs_parameter, "KeyError: 'path'. If that is a parameter, give it a value."),
        (line([], nest(needs_parameter)), "inherit_parent_parameters=True"),
    ],
)
def test_a_definition_that_cannot_be_called_is_explained(definition, text):
    assert text in only_problem(definition)


def test_an_error_in_define_keeps_its_traceback():
    with pytest.raises(PipelineValidationError) as caught:
        run(needs_parameter)

    assert isinstance(caught.value.__cause__, KeyError)


def test_a_child_that_does_not_inherit_the_sink_cannot_dead_letter():
    child = sub(step(identity, policy=on(OSError).dead_letter().build()))
    alone = CompositeContextConfiguration(inherit_dead_letter_sink=False)
    definition = line([], nest(child, context_configuration=alone))

    problem = only_problem(definition, dead_letter_sink=InMemoryDeadLetterSink())

    assert "inherit_dead_letter_sink=True" in problem
