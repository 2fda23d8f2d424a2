"""Pipelines that would blow up are refused. Without its limit, each of these would not end."""

from unittest.mock import Mock

import pytest
import regex

from npipeline.documents import DocumentDefinitionError, DocumentEvaluationError, aggregate
from npipeline.documents._regex import compile_regex

MILLION = {"$range": [0, 1_000_000]}
BACKTRACKS = {"input": "a" * 60 + "!", "regex": "^(a|a)*$"}


def evaluate(expression, document=None, **options):
    return aggregate([document or {}], [{"$project": {"r": expression}}], **options)[0]["r"]


@pytest.mark.parametrize(
    "expression",
    [
        {"$map": {"input": MILLION, "in": {"$size": MILLION}}},
        {"$filter": {"input": "$many", "cond": {"$in": [-1, "$many"]}}},
        {"$reduce": {"input": "$many", "initialValue": 0, "in": {"$sum": "$many"}}},
        {"$map": {"input": [1], "in": {"$filter": {"input": MILLION, "cond": False}}}},
        {"$regexMatch": BACKTRACKS},
        {"$regexFind": BACKTRACKS},
        {"$regexFindAll": {"input": "$text", "regex": "."}},
    ],
    ids=range(7),
)
def test_an_operator_gets_only_so_much_time(expression):
    document = {"many": list(range(50_000)), "text": "a" * 4_000_000}
    with pytest.raises(DocumentEvaluationError, match=r"limit is 0\.02 s.*time_limit=") as caught:
        evaluate(expression, document, time_limit=0.02)
    assert caught.value.path == f"stages[0].$project.r.{next(iter(expression))}"


@pytest.mark.parametrize("wrap", [lambda test: test, lambda test: {"$elemMatch": test}])
def test_the_elements_of_an_array_share_a_querys_time(wrap):
    stages = [{"$match": {"s": wrap({"$regex": BACKTRACKS["regex"]})}}]
    with pytest.raises(DocumentEvaluationError, match="takes too long"):
        aggregate([{"s": ["a" * 12 + "!"] * 200_000}], stages, time_limit=0.05)


@pytest.fixture
def cost(monkeypatch):
    """Makes each look at the processor's clock cost `cost.seconds`, and nothing else cost any."""

    class Clock:
        now = seconds = 0

        def thread_time(self):
            self.now += self.seconds
            return self.now

    monkeypatch.setattr("npipeline.documents._limits.time", clock := Clock())
    return clock


def test_one_pass_over_an_array_may_be_long_but_a_loop_in_a_loop_may_not(cost):
    cost.seconds = 4e-6
    one_pass = {"$size": {"$map": {"input": {"$range": [0, 5000]}, "in": 1}}}
    assert evaluate(one_pass, time_limit=0.001) == 5000
    with pytest.raises(DocumentEvaluationError, match="takes too long"):
        evaluate({"$map": {"input": [1], "in": one_pass}}, time_limit=0.001)


def test_each_document_has_the_whole_time_even_after_a_refusal(cost):
    cost.seconds = 0.1
    step = {"pipeline": [{"$set": {"a": {"$map": {"input": "$a", "in": 1}}}}]}
    stages = [{"$subPipeline": [{**step, "perDocument": True, "onError": "skip"}]}]
    documents = [{"a": [0] * length} for length in (7, 7, 20, 7)]
    assert [sum(output["a"]) for output in aggregate(documents, stages)] == [7, 7, 0, 7]


@pytest.mark.parametrize("limit", [0, -1, "1", None])
def test_a_bad_time_limit(limit):
    with pytest.raises(DocumentDefinitionError, match=r"^time_limit: "):
        aggregate([], [], time_limit=limit)


def test_a_search_that_timed_out_while_the_process_stood_still_is_tried_again(monkeypatch):
    search = Mock(side_effect=[TimeoutError, regex.search("", "")])
    monkeypatch.setattr(regex, "compile", lambda *_, **__: Mock(search=search))
    compile_regex.cache_clear()
    try:
        assert evaluate({"$regexMatch": {"input": "a", "regex": "a"}}) is True
    finally:
        compile_regex.cache_clear()


def test_the_classic_pattern_that_backtracks_gets_its_answer():
    documents = [{"s": "a" * 40 + "!"}, {"s": "a b"}]
    assert aggregate(documents, [{"$match": {"s": {"$regex": r"^(\w+\s?)*$"}}}]) == documents[1:]


@pytest.mark.parametrize(
    "pattern", ["((a{999}){999}){999}", "(?x)(a{999}) {999}", "a" * 100_001], ids=range(3)
)
def test_a_pattern_that_is_vast_when_written_out(pattern):
    with pytest.raises(DocumentEvaluationError, match="limit is 100,000 characters"):
        evaluate({"$regexMatch": {"input": "", "regex": "$p"}}, {"p": pattern})


@pytest.mark.parametrize(
    ("pattern", "options", "text", "found"),
    [
        ("a{e<=1}", "", "b a{e<=1}", "a{e<=1}"),
        ("a{1, 2}", "x", "aa{1,2}", "a{1,2}"),
        ("a\xa0b", "x", "ab a\xa0b", "a\xa0b"),
        (r"é\w+", "i", "Éaé", "Éa"),
        (r"é[\W]", "", "éaéé", "éé"),
        (r"\bé?\d", "", "٣ é1", "1"),
    ],
)
def test_patterns_keep_pcres_meaning_where_the_library_has_another(pattern, options, text, found):
    match = evaluate({"$regexFind": {"input": text, "regex": pattern, "options": options}})
    assert match["match"] == found


def doubled(times, expression):
    """`expression`, in which `$$x` is an array of two arrays of two..."""
    for _ in range(times):
        expression = {"$let": {"vars": {"x": ["$$x", "$$x"]}, "in": expression}}
    return {"$let": {"vars": {"x": 1}, "in": expression}}


def many_of(element):
    twice = {"$concatArrays": ["$$y", "$$y"]}
    expression = "$$y"
    for _ in range(19):
        expression = {"$let": {"vars": {"y": twice}, "in": expression}}
    return {"$let": {"vars": {"y": [element]}, "in": expression}}


DOUBLING = {"$replaceWith": {"a": "$$ROOT", "b": "$$ROOT"}}
WIDE = many_of({"$range": [0, 5000]})


@pytest.mark.parametrize(
    "stages",
    [
        [*[DOUBLING] * 60, {"$group": {"_id": "$$ROOT"}}],
        [*[DOUBLING] * 21, {"$group": {"_id": "$$ROOT"}}],
        [*[{"$set": {"a": [{"a": "$a"}, {"a": "$a"}]}}] * 40, {"$match": {".".join("a" * 41): 0}}],
        [{"$group": {"_id": 1, "a": {"$first": "$$ROOT"}, "b": {"$first": "$$ROOT"}}}] * 60,
        *(
            [{"$project": {"r": expression}}]
            for expression in (
                doubled(40, "$$x"),
                doubled(40, {"$eq": ["$$x", 1]}),
                doubled(40, {"$toString": "$$x"}),
                {"$in": [1, WIDE]},
                {"$indexOfArray": [WIDE, 1]},
                {"$max": WIDE},
                {"$setUnion": [WIDE]},
                {"$setIntersection": [WIDE]},
                {"$setDifference": [WIDE, []]},
                {"$setEquals": [WIDE, []]},
                {"$sortArray": {"input": WIDE, "sortBy": 1}},
                {"$size": {"$zip": {"inputs": [many_of(1)] * 10}}},
                {"$size": {"$split": [{"$concat": ["," * 10**6] * 6}, ","]}},
                {"$size": [[MILLION] * 100]},
                {"$regexFindAll": {"input": "a" * 10**6, "regex": "(?s)(?=(.{0,9000}))"}},
            )
        ),
        [{"$set": {"a": MILLION, **dict.fromkeys("bcdefghijklm", 0)}}, {"$unwind": "$a"}],
    ],
    ids=range(20),
)
def test_a_value_that_is_small_in_the_stages_and_vast_in_use(stages):
    with pytest.raises(DocumentEvaluationError, match=r"the limit is [0-9,]{6}"):
        aggregate([{"a": 1}], stages, time_limit=600)


def test_large_values_below_the_limits_come_through():
    row = list(range(300))
    stages = [{"$set": {"m": {"$map": {"input": "$row", "in": "$row"}}}}, {"$group": {"_id": "$m"}}]
    assert aggregate([{"row": row}], stages) == [{"_id": [row] * 300}]


def with_large_arrays(stages):
    """Runs `stages` on 50 documents that each have an array of their own, of 1,000 values."""
    documents = [{"n": n, "a": list(range(1000))} for n in range(50)]
    return aggregate(documents, [*stages, {"$count": "n"}], max_state_items=1000)


@pytest.fixture
def little_room(monkeypatch):
    monkeypatch.setattr("npipeline.documents._limits.MAX_HELD_VALUES", 20_000)


@pytest.mark.usefixtures("little_room")
@pytest.mark.parametrize(
    "stage",
    [
        {"$sort": {"n": 1}},
        {"$facet": {"all": [{"$match": {}}]}},
        {"$group": {"_id": None, "all": {"$push": "$a"}}},
        {"$group": {"_id": None, "all": {"$addToSet": "$$ROOT"}}},
        {"$group": {"_id": None, "all": {"$topN": {"n": 40, "sortBy": {"n": 1}, "output": "$a"}}}},
        {"$group": {"_id": "$n", "one": {"$last": "$a"}}},
        {"$group": {"_id": "$$ROOT"}},
    ],
    ids=str,
)
def test_a_stage_holds_only_so_many_values_in_large_arrays(stage):
    with pytest.raises(DocumentEvaluationError, match=r"limit is 20,000\..*max_state_items="):
        with_large_arrays([stage])


@pytest.mark.usefixtures("little_room")
def test_long_text_counts_as_many_values_and_the_limit_can_be_raised():
    documents, stages = [{"s": str(n) * 200_000} for n in range(5)], [{"$sort": {"s": 1}}]
    with pytest.raises(DocumentEvaluationError, match="limit is 20,000"):
        aggregate(documents, stages, max_state_items=1000)
    assert aggregate(documents, stages, max_state_items=2000) == documents


@pytest.mark.usefixtures("little_room")
@pytest.mark.parametrize(
    ("stages", "count"),
    [
        ([{"$limit": 1}, {"$set": {"b": "$a"}}, {"$unwind": "$a"}, {"$sort": {"a": 1}}], 1000),
        ([{"$group": {"_id": None, "one": {"$last": "$a"}}}], 1),
        ([{"$group": {"_id": None, "one": {"$top": {"sortBy": {"n": -1}, "output": "$a"}}}}], 1),
    ],
    ids=["shared", "last", "top"],
)
def test_a_large_array_that_is_shared_or_replaced_counts_once(stages, count):
    assert with_large_arrays(stages) == [{"n": count}]


@pytest.mark.usefixtures("little_room")
def test_a_zip_does_not_count_the_arrays_that_it_has_passed_on():
    branch = {"pipeline": [{"$project": {"a": {"$range": [0, 101]}}}]}
    stages = [{"$subPipeline": [{"parallel": [branch, branch], "merge": "zip"}]}, {"$count": "n"}]
    assert aggregate([{}] * 3000, stages, max_state_items=1000) == [{"n": 3000}]
