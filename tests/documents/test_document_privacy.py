"""Errors are logged, so no value of a document may be in one."""

import logging

import pytest

from npipeline.documents import DocumentError, aggregate, dumps, loads

CARD = "4111111111111111"
DOCUMENT = {"card": f"x{CARD}", "number": int(CARD), "date": f"{CARD[:4]}-02-31"}


@pytest.mark.parametrize("own_id", [{}, {"_id": CARD}, {"_id": int(CARD)}, {"_id": {"c": CARD}}])
def test_a_skipped_document_is_logged_without_its_fields(caplog, own_id):
    failing = [
        {"$abs": "$card"},
        {"$toInt": "$card"},
        {"$toInt": "$number"},
        {"$toDate": "$card"},
        {"$toDate": "$date"},
        {"$range": [0, "$number"]},
        {"$substrBytes": ["a", {"$multiply": ["$number", 1e10]}, 1]},
        {"$convert": {"input": 1, "to": "$card"}},
        {"$year": {"date": "$$NOW", "timezone": "$card"}},
        {"$dateFromString": {"dateString": "$card", "format": "%Y"}},
        {"$dateFromString": {"dateString": {"$concat": ["$date", "T00:00Z"]}, "timezone": "+01"}},
        {"$regexMatch": {"input": "", "regex": {"$concat": ["(", "$card"]}}},
        {"$regexMatch": {"input": "", "regex": "", "options": "$card"}},
    ]
    steps = [
        {"pipeline": [{"$set": {"r": expression}}], "perDocument": True, "onError": "skip"}
        for expression in failing
    ]
    caplog.set_level(logging.DEBUG, "npipeline")

    assert aggregate([DOCUMENT | own_id], [{"$subPipeline": steps}]) == [DOCUMENT | own_id]

    assert caplog.text.count("Decision: skip") == len(failing)
    assert CARD[1:4] not in "".join(caplog.messages)


@pytest.mark.parametrize(
    "fail",
    [
        lambda: loads(f'{{"card": x{CARD}}}'),
        lambda: loads(f'{{"$date": "x{CARD}"}}'),
        lambda: dumps({"_id": int(CARD), "card": CARD, "tags": set()}),
        lambda: aggregate([CARD], []),
    ],
)
def test_what_cannot_be_read_or_written_is_not_quoted(fail):
    with pytest.raises(DocumentError) as caught:
        fail()
    assert CARD[:4] not in str(caught.value)


def test_a_value_in_the_stages_is_quoted():
    with pytest.raises(DocumentError, match="It is 'Mars/Olympus'"):
        aggregate([], [{"$set": {"r": {"$year": {"date": "$d", "timezone": "Mars/Olympus"}}}}])
