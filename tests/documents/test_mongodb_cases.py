"""Results recorded from MongoDB. `data/README.md` describes the files."""

import copy
import math
from pathlib import Path

import pytest

from npipeline.documents import (
    DocumentDefinitionError,
    DocumentError,
    DocumentPipeline,
    aggregate,
    loads,
)


def read(name):
    lines = (Path(__file__).parent / "data" / name).read_bytes().splitlines()
    return [loads(line) for line in lines]


CASES = read("mongodb-cases.jsonl")
CORE = [case for case in CASES if case["tier"] == "core"]
EXTENDED = [case for case in CASES if case["tier"] == "extended"]


def same(a, b):
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(same(a[name], b[name]) for name in a)
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(same, a, b))
    if {type(a), type(b)} in ({float}, {int, float}):
        return math.isclose(a, b, rel_tol=1e-9) or (math.isnan(a) and math.isnan(b))
    return type(a) is type(b) and a == b


def same_in_any_order(actual, expected):
    left = list(expected)
    for document in actual:
        index = next((n for n, other in enumerate(left) if same(document, other)), None)
        if index is None:
            return False
        del left[index]
    return not left


def check(case):
    given = [case["input"], case["pipeline"], case.get("collections")]
    before = copy.deepcopy(given)
    if "error" in case:
        with pytest.raises(DocumentError) as caught:
            aggregate(given[0], given[1], collections=given[2])
        assert caught.value.__cause__ is None, "a deliberate refusal, not a crash"
    else:
        actual = aggregate(given[0], given[1], collections=given[2])
        agree = same if case["ordered"] else same_in_any_order
        assert agree(actual, case["output"]), (actual, case["output"])
    assert same(given, before)


def test_every_core_case_is_there():
    assert len(CORE) == 837


@pytest.mark.parametrize("case", CORE, ids=lambda case: case["id"])
def test_core_case(case):
    check(case)


@pytest.mark.parametrize("case", read("generated-cases.jsonl"), ids=lambda case: case["id"])
def test_generated_case(case):
    check(case)


def test_the_extended_tier_is_refused_by_name_when_built():
    names = r"\$(setWindowFields|densify|fill|bucketAuto|dateAdd|dateDiff|dateTrunc)"
    assert EXTENDED
    for case in EXTENDED:
        with pytest.raises(DocumentDefinitionError, match=f"'{names}' is not supported. The near"):
            DocumentPipeline(case["pipeline"])
