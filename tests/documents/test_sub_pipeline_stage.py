import asyncio
import itertools
import logging
from unittest.mock import Mock

import pytest

from npipeline import PipelineRunner
from npipeline.documents import (
    DocumentDefinitionError,
    DocumentEvaluationError,
    DocumentPipeline,
    PipelineRegistry,
    aggregate,
)

DOCS = [{"_id": 1, "n": 2, "t": "a"}, {"_id": 2, "n": 0, "t": "b"}, {"_id": 3, "n": 5, "t": "a"}]
INVERTED = [{"_id": 1, "r": 5.0}, {"_id": 3, "r": 2.0}]
REGISTRY = PipelineRegistry.load(
    {
        "pipelines": [
            {"name": "geo", "stages": [{"$project": {"geo": "US"}}]},
            {"name": "invert", "stages": [{"$project": {"r": {"$divide": [10, "$n"]}}}]},
            {"name": "tag", "stages": [{"$project": {"tag": "$$TAG"}}]},
            {"name": "count", "stages": [{"$count": "n"}]},
            {"name": "outer", "stages": [{"$subPipeline": ["tag"]}]},
        ]
    }
)


def run(*steps, documents=DOCS, **options):
    return aggregate(documents, [{"$subPipeline": list(steps)}], REGISTRY, **options)


@pytest.fixture
def harness(pipeline_harness):
    def make(*steps):
        pipeline = DocumentPipeline([{"$subPipeline": list(steps)}], REGISTRY)
        return pipeline_harness(pipeline).with_input(DOCS)

    return make


def test_steps_run_in_order():
    assert run({"pipeline": [{"$match": {"t": "a"}}]}, "invert", {"ref": "count"}) == [{"n": 2}]
    assert run() == DOCS


def test_a_child_may_be_used_twice():
    assert run("count", "count", {"ref": "count"}) == [{"n": 1}]


@pytest.mark.parametrize("name", ["TAG", "$$TAG"])
@pytest.mark.parametrize("child", ["tag", "outer"])
def test_globals_reach_children_at_any_depth(name, child):
    assert [d["tag"] for d in run({"ref": child, "globals": {name: "$t"}})] == ["a", "b", "a"]
    assert [d["tag"] for d in run({"ref": child, "globals": {name: "x"}})] == ["x", "x", "x"]


def test_globals_shadow_outer_ones_only_within_their_step():
    inner = {"ref": "tag", "globals": {"TAG": {"$concat": ["$$TAG", "!"]}}}
    inline = {"pipeline": [{"$set": {"own": "$$TAG"}}], "globals": {"TAG": "own"}}
    after = {"pipeline": [{"$set": {"after": "$$TAG"}}, {"$limit": 1}]}
    assert run(inner, inline, after, globals={"$$TAG": "top"}) == [
        {"_id": 1, "tag": "top!", "own": "own", "after": "top"}
    ]


def test_variables_are_checked_where_the_child_is_used():
    with pytest.raises(DocumentDefinitionError, match=r"\$\$TAG is not defined") as caught:
        DocumentPipeline([{"$subPipeline": ["geo", "tag"]}], REGISTRY)
    assert caught.value.path == "stages[0].$subPipeline[1] > tag[0].$project.tag"


@pytest.mark.parametrize(
    ("options", "counts"),
    [
        ({}, [3]),
        ({"globals": {"x": 1}}, [3]),
        ({"globals": {"x": {"$let": {"vars": {"y": "$$NOW"}, "in": "$$y"}}}}, [3]),
        ({"globals": {"x": "$t"}}, [1, 1, 1]),
        ({"globals": {"x": {"$getField": "t"}}}, [1, 1, 1]),
        ({"perDocument": True}, [1, 1, 1]),
        ({"input": ["$$ROOT", "$$ROOT"]}, [2, 2, 2]),
        ({"input": ["$$ROOT", "$$ROOT"], "perDocument": False}, [6]),
        ({"input": [{}, {}]}, [2]),
        ({"input": {"a": 1}, "perDocument": True}, [1, 1, 1]),
        ({"globals": {"x": {"$type": "$t"}}, "perDocument": False}, [3]),
    ],
)
@pytest.mark.parametrize("child", [{"ref": "count"}, {"pipeline": [{"$count": "n"}]}])
@pytest.mark.parametrize("on_error", ["bubble", "skip"])
def test_a_child_runs_per_document_only_if_it_must(options, counts, child, on_error):
    assert [d["n"] for d in run({**child, **options, "onError": on_error})] == counts


def test_one_run_cannot_serve_documents_whose_globals_differ():
    with pytest.raises(DocumentEvaluationError, match=r"\$\$TAG differs.*'_id': 2"):
        run({"ref": "tag", "globals": {"TAG": "$t"}, "perDocument": False})


def test_with_no_document_a_global_that_needs_one_is_missing():
    body = [{"$facet": {"all": []}}, {"$project": {"a": "$$a", "b": "$$b"}}]
    step = {"pipeline": body, "globals": {"a": {"$size": "$x"}, "b": 1}, "perDocument": False}
    assert run(step, documents=[]) == [{"b": 1}]


def test_bad_input_or_globals_name_their_place():
    with pytest.raises(DocumentEvaluationError, match=r"\[0\]\.input: .* a document, but is int"):
        run({"ref": "geo", "input": "$n"})
    with pytest.raises(DocumentEvaluationError, match=r"globals\.TAG\.\$divide: .*'_id': 2"):
        run({"ref": "tag", "globals": {"TAG": {"$divide": [1, "$n"]}}})


def test_merges():
    positive = {"pipeline": [{"$match": {"n": {"$gt": 0}}}, {"$project": {"n": 1}}]}
    geo = [{"_id": n, "geo": "US"} for n in (1, 2, 3)]
    kept = [{"_id": 1, "n": 2}, {"_id": 3, "n": 5}]
    assert run({"parallel": ["geo", positive]}) == geo + kept
    assert run({"parallel": [positive, "geo"], "merge": "facet"}) == [
        {"branch0": kept, "branch1": geo}
    ]
    later = {"pipeline": [{"$project": {"geo": "$t"}}]}
    assert run({"parallel": ["geo", later], "merge": "zip"})[1] == {"_id": 2, "geo": "b"}
    with pytest.raises(DocumentEvaluationError, match="branch0 gave 3, branch1 gave 2"):
        run({"parallel": ["geo", positive], "merge": "zip"})


def test_merging_is_over_the_stream_for_a_branch_that_runs_per_document():
    result = run({"parallel": [{"ref": "tag", "globals": {"TAG": "$t"}}, "count"]})
    assert [d.get("tag", d.get("n")) for d in result] == ["a", "b", "a", 3]


@pytest.mark.parametrize("merge", ["concat", "zip"])
def test_a_limit_after_branches_ends_an_endless_input(merge):
    stages = [{"$subPipeline": [{"parallel": ["geo", "geo"], "merge": merge}]}, {"$limit": 200}]
    endless = ({"_id": n} for n in itertools.count())
    assert [d["_id"] for d in aggregate(endless, stages, REGISTRY)] == list(range(200))


def test_an_error_bubbles_with_the_path_through_the_child():
    with pytest.raises(DocumentEvaluationError) as caught:
        run("invert")
    assert caught.value.path == "stages[0].$subPipeline[0] > invert[0].$project.r.$divide"
    assert caught.value.document == DOCS[1]


def test_a_skipped_step_passes_its_input_on_and_leaves_no_partial_output():
    assert run({"ref": "invert", "onError": "skip"}) == DOCS
    each = {"ref": "invert", "onError": "skip", "perDocument": True}
    assert run(each) == [INVERTED[0], DOCS[1], INVERTED[1]]
    half_done = {"ref": "invert", "onError": "skip", "input": [{"n": 1}, {"n": "$n"}]}
    assert run(half_done) == [{"r": 10}, {"r": 5}, DOCS[1], {"r": 10}, {"r": 2}]


def test_a_step_that_succeeds_with_no_output_is_not_skipped():
    step = {"pipeline": [{"$match": {"n": 9}}], "onError": "skip"}
    assert run(step) == run({**step, "perDocument": True}) == []


def test_a_skipped_branch_contributes_nothing():
    whole = {"ref": "invert", "onError": "skip"}
    each = {**whole, "perDocument": True}
    assert run({"parallel": [whole, "count"]}) == [{"n": 3}]
    assert run({"parallel": [each, "count"]}) == [*INVERTED, {"n": 3}]
    assert run({"parallel": [whole], "merge": "facet"}) == [{"branch0": []}]
    assert run({"parallel": [whole, "geo"], "merge": "zip"}) == run("geo")
    assert run({"parallel": [each], "merge": "zip"}) == INVERTED
    zipped = run({"parallel": [each, "geo"], "merge": "zip"})
    assert [(d["_id"], d.get("r")) for d in zipped] == [(1, 5), (2, None), (3, 2)]


def test_zip_refuses_a_gap_of_unknown_width():
    # Each branch loses two lines to one skip, so their lengths agree while their lines do not.
    orders = [{"lines": [{"n": 0, "m": 1}] * 2}, {"lines": [{"n": 1, "m": 0}] * 2}]
    other = [{"$project": {"s": {"$divide": [1, "$m"]}}}]
    options = {"input": "$lines", "onError": "skip"}
    branches = [{"ref": "invert", **options}, {"pipeline": other, **options}]
    step = {"parallel": branches, "merge": "zip"}
    with pytest.raises(DocumentEvaluationError, match="cannot keep the branches in step"):
        run(step, documents=orders)
    assert run(step, documents=[{"lines": [{"n": 1, "m": 1}] * 2}]) == [{"r": 10, "s": 1}] * 2


def test_options_apply_to_a_parallel_step_as_a_whole():
    step = {"parallel": ["invert", "tag"], "merge": "zip", "globals": {"TAG": "$t"}}
    assert run({**step, "onError": "skip"})[:2] == [{"_id": 1, "r": 5, "tag": "a"}, DOCS[1]]


def test_a_sub_pipeline_works_inside_facet_and_lookup():
    inner = [{"$subPipeline": ["count"]}]
    assert aggregate(DOCS, [{"$facet": {"c": inner}}], REGISTRY) == [{"c": [{"n": 3}]}]
    lookup = {"from": "o", "pipeline": inner, "as": "c"}
    assert aggregate([{}], [{"$lookup": lookup}], REGISTRY, collections={"o": DOCS}) == [
        {"c": [{"n": 3}]}
    ]


@pytest.mark.parametrize(
    ("options", "node"), [({"perDocument": True}, "invert"), ({}, "invert.attempt")]
)
def test_skips_are_counted_and_logged(harness, caplog, options, node):
    with caplog.at_level(logging.WARNING, "npipeline"):
        result = harness({"ref": "invert", "onError": "skip", **options}).run()
    result.should_be_successful()
    assert {name: n.skipped for name, n in result.nodes.items() if n.skipped} == {node: 1}
    assert [r.decision for r in caplog.records] == ["skip"]
    assert "the divisor is zero" in caplog.text


WAYS = [
    {},
    {"onError": "skip"},
    {"globals": {"x": "$t"}},
    {"globals": {"x": "$t"}, "onError": "skip"},
    {"input": "$$ROOT"},
    {"input": "$$ROOT", "onError": "skip"},
]


@pytest.mark.parametrize("options", WAYS)
@pytest.mark.parametrize("in_branch", [False, True])
def test_a_mock_gets_documents_under_the_childs_name(harness, options, in_branch):
    step, mock = {"ref": "invert", **options}, Mock(side_effect=lambda d: {"id": d["_id"]})
    test = harness({"parallel": [step]} if in_branch else step)
    result = test.with_mock_composite("invert", mock).run()
    result.should_be_successful().should_output([{"id": 1}, {"id": 2}, {"id": 3}])
    assert [call.args for call in mock.call_args_list] == [(d,) for d in DOCS]


@pytest.mark.parametrize("options", WAYS)
def test_a_fault_reaches_a_child_by_its_name(harness, options):
    test = harness({"ref": "geo", **options})
    if "onError" in options:
        result = test.with_fault("geo", item=1, expect="skip").run().should_be_successful()
        assert result.output[1] == DOCS[1]
        assert (result.output == DOCS) == (len(options) == 1)
    else:
        test.with_fault("geo", error=TimeoutError, item=1).run().should_fail(TimeoutError, "geo")


def test_nested_children_have_joined_ids(harness):
    test = harness({"ref": "outer", "globals": {"TAG": "$t"}})
    test.with_mock_composite("outer::tag", lambda d: {}).run().should_output([{}, {}, {}])


@pytest.mark.parametrize("per_document", [False, True])
def test_a_mock_cannot_change_the_stages_or_the_globals(pipeline_harness, per_document):
    def careless(document):
        document["a"].append(1)
        document["b"].append(1)
        return document

    step = {"ref": "geo", "perDocument": per_document}
    stages = [{"$set": {"a": "$$a", "b": {"$literal": []}}}, {"$subPipeline": [step]}]
    test = pipeline_harness(DocumentPipeline(stages, REGISTRY, {"a": []})).with_input([{}, {}])
    test.with_mock_composite("geo", careless).run().should_output([{"a": [1], "b": [1]}] * 2)


@pytest.mark.parametrize("per_document", [False, True])
def test_a_skip_passes_on_no_change_by_the_mock_that_failed(harness, per_document):
    def half_done(document):
        document["changed"] = True
        raise TimeoutError

    test = harness({"ref": "geo", "onError": "skip", "perDocument": per_document})
    test.with_mock_composite("geo", half_done).run().should_output(DOCS)


def test_a_long_stays_long_in_a_child():
    registry = PipelineRegistry()
    registry.register("type", [{"$project": {"n": {"$type": "$n"}}}])
    stages = [{"$set": {"n": {"$toLong": 1}}}, {"$subPipeline": ["type"]}]
    assert aggregate([{}], stages, registry) == [{"n": "long"}]


def test_coverage_keeps_pipelines_apart_that_differ_only_within_a_stage(pytester):
    pytester.makepyfile("""
        from npipeline.documents import DocumentPipeline

        def test_it(pipeline_harness):
            for divisor in (0, 1):
                stage = {"$set": {"r": {"$divide": [1, divisor]}}}
                step = {"pipeline": [stage], "onError": "skip", "perDocument": True}
                pipeline = DocumentPipeline([{"$subPipeline": [{"parallel": [step]}]}])
                pipeline_harness(pipeline).with_input([{}]).run()
    """)
    output = pytester.runpytest("--npipeline-cov", "-p", "no:asyncio").stdout.str()
    assert output.count("$pipeline: Skip decides") == 1  # the second never skipped
    assert output.count("\n$pipeline at stages[0].$subPipeline[0].parallel[0] ") == 2
    assert ".py:" not in output


def test_what_a_mock_returns_is_checked(harness):
    result = harness("geo").with_mock_composite("geo", lambda d: 5).run()
    result.should_fail(DocumentEvaluationError)


def test_branches_are_concurrent_and_isolated(harness):
    async def slow_and_careless(document):
        document["seen"] = document.get("seen", 0) + 1
        await asyncio.sleep(10)
        return document

    result = (
        harness({"parallel": ["geo", "invert"]})
        .with_mock_composite("geo", slow_and_careless)
        .with_mock_composite("invert", slow_and_careless)
        .run()
    )
    assert [d["seen"] for d in result.output] == [1] * 6
    assert result.duration == pytest.approx(30)


def test_a_document_passed_on_after_a_skip_is_not_acknowledged_before_it_is_saved():
    events = []
    step = {"ref": "invert", "onError": "skip", "perDocument": True}
    PipelineRunner().run(
        lambda builder, context: builder.connect(
            builder.add_source(DOCS, on_settled=lambda d, fate: events.append(("ack", d["_id"]))),
            builder.add_composite(DocumentPipeline([{"$subPipeline": [step]}], REGISTRY)),
            builder.add_sink(lambda d: events.append(("save", d["_id"]))),
        )
    )
    assert len(events) == 6
    assert events.index(("save", 2)) < events.index(("ack", 2))


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ("goe", "no pipeline named 'goe'.* nearest is geo"),
        ("geo@3", "geo@3 is not registered. Use one of: geo"),
        ({}, "exactly one of"),
        ({"ref": "geo", "pipeline": []}, "exactly one of"),
        ({"ref": "geo", "merge": "zip"}, "merge belongs beside parallel"),
        ({"ref": "geo", "version": 2}, 'Write it like "name@2"'),
        ({"$limit": 1}, "not a step.* put stages in"),
        ([{"$limit": 1}], "not a step.* put stages in"),
        ({"ref": "geo", "onerror": "skip"}, "nearest is onError"),
        ({"ref": "geo", "onError": "ignore"}, "bubble or skip"),
        ({"ref": "geo", "perDocument": 1}, "true or false"),
        ({"ref": "geo", "globals": {"ROOT": 1}}, "cannot name a variable"),
        ({"ref": "geo", "globals": {"a": 1, "$$a": 2}}, "each name once"),
        ({"parallel": []}, "not empty"),
        ({"parallel": ["geo"], "merge": "union"}, "concat or zip or facet"),
    ],
)
def test_malformed_steps(step, message):
    with pytest.raises(DocumentDefinitionError, match=message):
        DocumentPipeline([{"$subPipeline": [step]}], REGISTRY)
