"""What holds for every pipeline: streaming, isolation, limits and errors."""

import collections
import enum
import itertools
import pickle
import re
import tracemalloc
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from npipeline import PipelineExecutionError, PipelineRunner
from npipeline.documents import (
    DocumentDefinitionError,
    DocumentError,
    DocumentEvaluationError,
    DocumentPipeline,
    PipelineRegistry,
    aggregate,
    aggregate_async,
    loads,
    supported,
)


def evaluate(expression, **document):
    return aggregate([document], [{"$project": {"r": expression}}])[0].get("r")


def nest(depth, wrap=lambda inner: {"a": inner}, value=1):
    for _ in range(depth):
        value = wrap(value)
    return value


def test_limit_ends_an_endless_input_and_evaluates_nothing_past_it():
    endless = ({"n": n} for n in itertools.count())
    stages = [{"$set": {"r": {"$divide": [6, {"$subtract": [3, "$n"]}]}}}, {"$limit": 3}]
    assert [d["r"] for d in aggregate(endless, stages)] == [2, 3, 6]


def test_streaming_stages_hold_constant_memory():
    stages = [
        {"$match": {"n": {"$gte": 0}}},
        {"$set": {"a": [1, 2]}},
        {"$unwind": "$a"},
        {"$skip": 1},
        {"$subPipeline": [{"parallel": [{"pipeline": []}, {"pipeline": []}], "merge": "zip"}]},
    ]

    def peak(count):
        def define(builder, context):
            builder.connect(
                builder.add_source({"n": n, "text": f"{n:5000}"} for n in range(count)),
                builder.add_composite(DocumentPipeline(stages)),
                builder.add_sink(lambda document: None),
            )

        tracemalloc.start()
        try:
            PipelineRunner().run(define)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(2400) < 1.5 * peak(600)


def test_outputs_share_nothing_with_inputs_stages_or_each_other():
    documents, others = [{"a": [1, 2], "b": []}], [{"c": []}]
    stages = [
        {"$set": {"d": {"$literal": []}, "e": "$$e"}},
        {"$lookup": {"from": "o", "pipeline": [], "as": "o"}},
        {"$unwind": "$a"},
    ]
    first, second = aggregate(documents, stages, globals={"e": []}, collections={"o": others})
    for array in (first["b"], first["d"], first["e"], first["o"][0]["c"]):
        array.append("changed")
    assert second == {"a": 2, "b": [], "d": [], "e": [], "o": [{"c": []}]}
    assert (documents, others) == ([{"a": [1, 2], "b": []}], [{"c": []}])


def test_now_is_the_engines_clock_and_stands_still(pipeline_harness):
    start = datetime(2030, 1, 2, 3, 4, 5, tzinfo=UTC)
    step = {"pipeline": [{"$set": {"b": {"$year": "$$NOW"}}}], "perDocument": True}
    pipeline = DocumentPipeline([{"$set": {"a": "$$NOW"}}, {"$subPipeline": [step]}])
    test = pipeline_harness(pipeline).with_input([{}, {}]).with_frozen_time(start)
    result = test.with_fault("$set", error=None, delay=60).run()
    result.should_output([{"a": start, "b": 2030}] * 2)


async def test_aggregate_on_a_running_loop():
    async def documents():
        yield {"a": 0}

    assert await aggregate_async(documents(), [{"$count": "n"}]) == [{"n": 1}]
    with pytest.raises(DocumentEvaluationError, match="divisor is zero"):
        await aggregate_async(documents(), [{"$set": {"r": {"$mod": [1, "$a"]}}}])


def test_an_error_of_the_source_is_the_engines():
    with pytest.raises(PipelineExecutionError) as caught:
        aggregate((1 / 0 for _ in "x"), [])
    assert type(caught.value.__cause__) is ZeroDivisionError


def test_names_and_values_stay_text():
    text = "'); raise SystemExit #\"{0}%s\\\n"
    stages = [{"$match": {text: text}}, {"$group": {"_id": f"${text}", text: {"$push": "$$g"}}}]
    result = aggregate([{text: text}], stages, globals={"g": "$secret"})
    assert result == [{"_id": text, text: ["$secret"]}]


def test_python_values_are_read_as_their_plain_kin():
    class Size(enum.IntEnum):
        SMALL = 1

    class Real(float):
        pass

    value = (Size.SMALL, enum.StrEnum("Colour", "red").red, Real(2.5), collections.OrderedDict(b=1))
    [result] = aggregate([{"a": value}], [{"$match": {"a.b": 1, "a": "red"}}])
    assert [type(item) for item in result["a"]] == [int, str, float, dict]
    assert type(evaluate({"$toLong": 1})) is int


def test_a_date_with_no_zone_is_in_utc_and_passes_through_unchanged():
    naive = datetime(2024, 1, 1, 12, 0, 0, 123456)
    aware = datetime(2024, 1, 1, 13, 0, 0, 123000, timezone(timedelta(hours=1)))
    assert aggregate([{"d": naive}], [{"$match": {"d": aware}}]) == [{"d": naive}]


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ([], "must be a dict, not list"),
        ({"a": [{"b": Decimal(1)}]}, r"the Decimal at a\[0\]\.b"),
        ({"a": 2**63}, "the int at a"),
        ({"a": 10**5000}, "the int at a"),
        ({1: 1}, "field name 1"),
        (nest(101), "more than 100 levels"),
        (nest(5000), "more than 100 levels"),
    ],
    ids=range(7),
)
def test_what_is_not_a_document_is_refused(document, message):
    with pytest.raises(DocumentEvaluationError, match=message):
        aggregate([document], [{"$count": "n"}])


def test_nesting_up_to_the_limit_works_and_past_it_is_refused():
    assert aggregate([nest(100)], [{"$sort": {"a": 1}}]) == [nest(100)]
    assert evaluate(nest(97, lambda inner: {"$abs": inner})) == 1
    loop = []
    loop.append(loop)
    for expression in (nest(101, lambda inner: {"$abs": inner}), loop):
        with pytest.raises(DocumentDefinitionError, match="more than 100 levels"):
            evaluate(expression)
    for depth, wrap in ((101, lambda value: value), (5000, lambda value: {"$eq": [value, 1]})):
        grown = {"$reduce": {"input": {"$range": [0, depth]}, "initialValue": 1, "in": ["$$value"]}}
        with pytest.raises(DocumentEvaluationError, match="more than 100 levels"):
            evaluate(wrap(grown))


def chain(length, calls=1, **options):
    registry = PipelineRegistry()
    registry.register("c0", [{"$count": "n"}])
    for n in range(1, length):
        registry.register(f"c{n}", [{"$subPipeline": [{"ref": f"c{n - 1}", **options}] * calls}])
    return [{"$subPipeline": [f"c{length - 1}"]}], registry


def test_children_nest_and_multiply_only_so_far():
    assert aggregate([{}], *chain(60)) == aggregate([{}], *chain(20, onError="skip")) == [{"n": 1}]
    with pytest.raises(DocumentDefinitionError, match="more than 60 levels"):
        DocumentPipeline(*chain(200))
    with pytest.raises(DocumentDefinitionError, match="over 10,000 stages"):
        DocumentPipeline(*chain(50, calls=2))


@pytest.mark.parametrize("end", [[], [{"$limit": 1}]])
def test_a_long_pipeline(end):
    stages = [{"$set": {"n": [{"$add": ["$n", 1]}]}}, {"$unwind": "$n"}] * 600
    assert aggregate([{"n": 0}], stages + end) == [{"n": 600}]


def doubling(start, operator):
    step = {operator: ["$$value", "$$value"]}
    return {"$reduce": {"input": {"$range": [0, 99]}, "initialValue": start, "in": step}}


@pytest.mark.parametrize(
    "expression",
    [
        {"$range": [0, 2_000_000_000]},
        doubling("x", "$concat"),
        doubling([1], "$concatArrays"),
        {"$map": {"input": "$many", "in": "$many"}},
        {"$replaceAll": {"input": "x" * 5000, "find": "x", "replacement": "y" * 5000}},
    ],
    ids=range(5),
)
def test_values_past_the_stated_size_are_refused(expression):
    with pytest.raises(DocumentEvaluationError, match="the limit is"):
        evaluate(expression, many=[0] * 5000)


def over(count, body):
    return {"$map": {"input": {"$range": [0, count]}, "in": body}}


def fold(count, body):
    return {"$reduce": {"input": {"$range": [0, count]}, "initialValue": [], "in": body}}


@pytest.fixture
def small_limit(monkeypatch):
    """To reach the true one takes seconds."""
    monkeypatch.setattr("npipeline.documents._limits.MAX_VALUES", 1000)


@pytest.mark.parametrize(
    "expression",
    [
        over(20, over(20, over(20, 1))),
        over(1001, 1),
        over(20, {"a": {"$range": [0, 100]}}),
        over(20, {"$concat": ["x" * 5000, "y"]}),
        fold(100, {"$concatArrays": ["$$value", [{"$range": [0, 20]}]]}),
        fold(7, {"$cond": [{"$eq": ["$$this", 6]}, {"$range": [0, 2000]}, []]}),
        fold(12, ["$$value", "$$value"]),
    ],
    ids=range(7),
)
def test_values_count_at_all_depths_even_if_they_are_never_put_out(small_limit, expression):
    with pytest.raises(DocumentEvaluationError, match="the limit is 1,000,") as caught:
        evaluate({"$size": expression})
    assert caught.value.path == f"stages[0].$project.r.$size.{next(iter(expression))}"
    assert evaluate({"$size": over(1000, 1)}) == 1000


@pytest.mark.parametrize(
    "stages",
    [
        [{"$set": {"a.b": {"$range": [0, 100]}}}],
        [*[{"$set": {"a": ["$a", "$a"]}}] * 10, {"$group": {"_id": "$a"}}],
    ],
)
def test_stages_cannot_multiply_a_value_past_the_limit(small_limit, stages):
    with pytest.raises(DocumentEvaluationError, match="the limit is 1,000,"):
        aggregate([{"a": [{}] * 20}], [*stages, {"$count": "n"}])


@pytest.mark.parametrize("wrap", [lambda v: [v], lambda v: [{"a": v}], lambda v: {"a": [v]}])
def test_arrays_count_as_levels(wrap):
    depth = 98 if wrap(1) == [1] else 49
    assert aggregate([{"a": nest(depth, wrap, [1])}], [{"$count": "n"}]) == [{"n": 1}]
    with pytest.raises(DocumentEvaluationError, match="more than 100 levels"):
        aggregate([{"a": nest(depth, wrap, [[1]])}], [{"$count": "n"}])


@pytest.mark.parametrize("end", [[], [{"$sort": {"n": 1}}]])
def test_a_list_is_read_whole_and_in_order(end):
    documents = [{"n": n} for n in range(1000)]
    assert aggregate(documents, end) == documents


@pytest.mark.parametrize(
    "stage",
    [
        {"$sort": {"n": 1}},
        {"$group": {"_id": "$n"}},
        {"$group": {"_id": None, "all": {"$push": "$n"}}},
        {"$group": {"_id": None, "all": {"$addToSet": "$n"}}},
        {"$facet": {"all": []}},
        {"$subPipeline": [{"pipeline": [], "onError": "skip"}]},
        {"$subPipeline": [{"parallel": [{"pipeline": []}, {"pipeline": []}]}]},
    ],
)
def test_a_blocking_stage_refuses_an_endless_input(stage):
    endless = ({"n": n} for n in itertools.count())
    with pytest.raises(DocumentEvaluationError, match=r"more than 50 .* max_state_items="):
        aggregate(endless, [stage, {"$count": "n"}], max_state_items=50)


def test_only_what_is_held_counts_towards_the_limit():
    top = {"$topN": {"n": 2, "sortBy": {"a": -1}, "output": "$a"}}
    stages = [{"$unwind": "$a"}, {"$group": {"_id": None, "top": top}}]
    result = aggregate([{"a": list(range(500))}], stages, max_state_items=10)
    assert result == [{"_id": None, "top": [499, 498]}]


@pytest.mark.parametrize("end", [[], [{"$sort": {"a": 1}}], [{"$limit": 9}]])
def test_a_run_time_error_names_the_stage_and_the_document(end):
    documents = [{"_id": 1, "a": 1}, {"_id": 2, "a": "x", "card": "4111"}]
    with pytest.raises(DocumentEvaluationError) as caught:
        aggregate(documents, [{"$match": {}}, {"$set": {"b": {"$abs": "$a"}}}, *end])
    assert not isinstance(caught.value.__context__, PipelineExecutionError)  # its cause is this one
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.path, error.document) == ("stages[1].$set.b.$abs", documents[1])
    assert re.fullmatch(r"stages\[1\].* is string\..*\{'_id': 2, \.\.\.\}", str(error))


@pytest.mark.parametrize(
    ("stage", "path", "nearest"),
    [
        ({"$sortt": {}}, "stages[0]", "$sort"),
        ({"$set": {"a": [{"$toupper": 1}]}}, "stages[0].$set.a[0]", "$toUpper"),
        ({"$match": {"a": {"$exist": 1}}}, "stages[0].$match.a", "$exists"),
        ({"$group": {"_id": 1, "a": {"$average": 1}}}, "stages[0].$group.a", "$avg"),
        ({"$unwind": {"paht": "$a"}}, "stages[0].$unwind", "path"),
    ],
)
def test_an_unknown_name_is_refused_with_the_nearest(stage, path, nearest):
    with pytest.raises(
        DocumentDefinitionError, match=re.escape(f"nearest is {nearest}.")
    ) as caught:
        DocumentPipeline([stage])
    assert caught.value.path == path


@pytest.mark.parametrize(
    "expression",
    [
        {"$regexMatch": {"input": "a", "regex": r"\p{L}"}},
        {"$regexMatch": {"input": "a", "regex": r"[é\W]"}},
        {"$regexMatch": {"input": "a", "regex": "[[:graph:]]"}},
        {"$convert": {"input": "1", "to": "decimal", "onError": 0}},
        {"$convert": {"input": 1e17, "to": "date", "onError": 0}},
        {"$dateFromString": {"dateString": "05.01.2024", "onError": 0}},
        {"$dateFromString": {"dateString": "0000-01-01", "onError": 0}},
        {"$dateFromString": {"dateString": "2024 9", "format": "%Y %j", "onError": 0}},
        {"$dateFromString": {"dateString": "1 1 1 EST", "format": "%Y %m %d %z", "onError": 0}},
        {"$hour": {"date": {"$date": "9999-12-31T23:00:00Z"}, "timezone": "+05"}},
    ],
    ids=str,
)
def test_what_mongodb_computes_and_we_cannot_is_an_error_even_with_on_error(expression):
    with pytest.raises(DocumentError) as caught:
        evaluate(expression)
    assert caught.value.__cause__ is None


def test_nin_is_also_an_operator():
    assert evaluate([{"$nin": [1, [True]]}, {"$nin": [1, [1.0]]}]) == [True, False]


@pytest.mark.parametrize(
    ("options", "path"),
    [
        ({"documents": {"a": 1}}, "documents"),
        ({"stages": {"$limit": 1}}, "stages"),
        ({"registry": {}}, "registry"),
        ({"globals": {"NOW": 1}}, "globals"),
        ({"collections": []}, "collections"),
        ({"collections": {"o": {}}}, "collections.o"),
        ({"collections": {"o": [{}, 1]}}, "collections.o[1]"),
        ({"plugins": object()}, "plugins"),
        ({"max_state_items": 0}, "max_state_items"),
    ],
)
def test_bad_options(options, path):
    with pytest.raises(DocumentDefinitionError) as caught:
        aggregate(**{"documents": [], "stages": [], **options})
    assert caught.value.path == path


def test_the_manual_lists_exactly_what_is_supported():
    page = (Path(__file__).parents[2] / "docs/reference/documents.md").read_text(encoding="utf-8")
    table = page.partition("## What is supported")[2].partition("\n## ")[0]
    listed = collections.defaultdict(list)
    for kind, names in re.findall(r"^\| ([A-Z][a-z ]+)(?::.*?)? \| (`.*) \|$", table, re.M):
        listed[kind.lower()] += re.findall(r"`(\$\w+)`", names)
    assert {kind: sorted(names) for kind, names in listed.items()} == supported()


LINES = (Path(__file__).parent / "data" / "mongodb-cases.jsonl").read_bytes().splitlines()
STEP = {"pipeline": [], "globals": {"g": "$a"}, "input": "$d", "onError": "skip"}
SEEDS = [case for case in map(loads, LINES) if case["tier"] == "core" and "output" in case] + [
    {"input": [{"d": {}}], "pipeline": [{"$subPipeline": [{"parallel": [STEP], "merge": "zip"}]}]}
] * 40
NAMES = st.sampled_from(["a", "_id", "", "a.0", "input", *itertools.chain(*supported().values())])
JUNK = st.recursive(
    st.none()
    | st.booleans()
    | st.sampled_from(
        [0, -1, 2**31, 2**63 - 1, -(2**63), "$", "$$", "$a", "$$ROOT", "%", "(", "\0"]
    )
    | st.floats()
    | st.text(max_size=3)
    | st.datetimes(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=2),
    max_leaves=4,
)


def damaged(value, data):
    """`value` with one part, at any depth, replaced or renamed."""
    if not isinstance(value, dict | list) or not value or not data.draw(st.integers(0, 7)):
        return data.draw(JUNK)
    copy = value.copy()
    at = data.draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    if isinstance(value, dict) and data.draw(st.integers(0, 7)) == 7:
        copy[data.draw(NAMES)] = copy.pop(at)
    else:
        copy[at] = damaged(value[at], data)
    return copy


@settings(
    max_examples=500,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
@given(st.sampled_from(range(len(SEEDS))), st.data())
def test_malformed_stages_raise_only_our_own_error(index, data):
    case = SEEDS[index]
    documents = (
        [damaged(case["input"][0], data)] if data.draw(st.booleans()) and case["input"] else []
    )
    stages = case["pipeline"] if documents else damaged(case["pipeline"], data)
    try:
        outcome = aggregate(documents or case["input"], stages, collections=case.get("collections"))
    except DocumentError as error:
        outcome = error.__cause__ or []  # a cause would be a crash that was wrapped
    assert isinstance(outcome, list), repr(outcome)
