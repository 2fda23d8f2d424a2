"""The encoding, on what operators and nodes keep as their state."""

import datetime as dt
import ipaddress
import json
import os
import subprocess
import sys
from collections import Counter, defaultdict, deque
from dataclasses import dataclass
from decimal import Decimal
from zoneinfo import ZoneInfo

import pandas as pd
import pg8000.types
import psycopg.types.range
import psycopg2.extras
import pytest

from npipeline import CompositeContextConfiguration, GroupResult, Location, WindowResult
from npipeline.extend.codec import CodecError, decode, digest, encode


class Wide(int):
    __slots__ = ()


class Quoted(str):
    __slots__ = ()


class Noted(str):
    __slots__ = ("note",)


class Labelled(int):
    pass


def round_trip(value):
    return decode(json.loads(json.dumps(encode(value))))


@pytest.mark.parametrize(
    "value",
    [
        {("eu", dt.date(2026, 1, 1)): {Decimal("1.10")}, (None, 2**64): deque([b"a"], 3)},
        defaultdict(Counter, a=Counter(b=2)),
        defaultdict(deque, a=deque([(1, 2.5)])),
        [GroupResult("a", [1]), WindowResult("a", 1, 0, 60), WindowResult("a", 1, 0, 60, True)],
        [2**63, -(2**63), True, 1.0],
    ],
)
def test_state_comes_back_with_its_types(value):
    assert repr(round_trip(value)) == repr(value)


def test_a_subclass_of_int_or_str_is_kept_only_if_it_can_hold_nothing_more():
    for value in (Wide(5), Wide(2**3000), Quoted("a")):
        assert (type(round_trip(value)), round_trip(value)) == (type(value), value)
    for value in (Labelled(5), Noted("a"), pd.NaT):
        with pytest.raises(CodecError, match="could not be read back"):
            encode(value)


@pytest.mark.parametrize(
    "value",
    [
        psycopg.types.range.Range(Decimal(1), None, "(]"),
        psycopg.types.range.Int4Range(empty=True),
        psycopg2.extras.DateRange(dt.date(2026, 1, 1), dt.date(2026, 2, 1)),
        pg8000.types.Range(1, 2),
        pg8000.types.Range(is_empty=True),
        pd.Timestamp("2026-10-25T00:30:00.000000001Z").tz_convert(ZoneInfo("Europe/Berlin")),
        pd.Timestamp("2026-01-31T09:30:00.123456789"),
        pd.Timedelta(-1),
        ipaddress.ip_network("127.0.0.0/8"),
        ipaddress.ip_interface("::1/64"),
    ],
)
def test_what_a_database_or_a_frame_gives_comes_back(value):
    assert (type(round_trip(value)), round_trip(value)) == (type(value), value)


def test_a_class_made_in_a_function_is_found_and_the_newest_wins():
    def make():
        @dataclass
        class Total:
            cents: int

        return Total

    old, new = make(), make()
    assert round_trip(old(5)) == new(5)


def test_what_is_encoded_does_not_change_with_the_value():
    state = {"rows": [1], "names": {"a": 1}}
    encoded = encode(state)
    state["rows"].append(2)
    state["names"]["b"] = 2
    assert encoded == {"rows": [1], "names": {"a": 1}}


@pytest.mark.parametrize(
    ("value", "place"),
    [
        ({("a", 1): [0, print]}, r"value\[\('a', 1\)\]\[1\] is"),
        ({print: 1}, r"value.keys\(\)\[0\]"),
    ],
)
def test_an_error_names_the_key(value, place):
    with pytest.raises(CodecError, match=place):
        encode(value)


def test_a_digest_is_the_same_in_every_process_and_tells_values_apart():
    code = "from npipeline.extend.codec import digest; print(digest({'k': set('abcdefgh')}))"
    other = subprocess.check_output(
        [sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": "7"}, text=True
    )
    assert other.strip() == digest({"k": set("hgfedcba")})
    values = [1, 1.0, True, "1", [1], (1,), {1}, [1, 2], [2, 1], {1: 2}, {2: 1}, "a,b", ["a", "b"]]
    assert len(set(map(digest, values))) == len(values)


@pytest.mark.parametrize(
    ("value", "old_module"),
    [
        (Location("job.py", 3), "_location"),
        (CompositeContextConfiguration.INHERIT_ALL, "_context.configuration"),
    ],
)
def test_a_class_of_ours_is_found_in_the_module_that_an_earlier_release_named(value, old_module):
    stored = encode(value) | {"class": f"npipeline.{old_module}:{type(value).__name__}"}
    assert decode(stored) == value
    with pytest.raises(CodecError, match="no such class"):
        decode(stored | {"class": f"other:{type(value).__name__}"})


@dataclass
class Sale:
    number: object
    amount: object
    at: object


@dataclass(slots=True)
class Refund:
    number: object


def unusual_rows():
    noted, unset = Sale(1, 2, 3), Sale(1, 2, 3)
    noted.note = "kept"
    del unset.amount
    folded = dt.datetime(2026, 10, 25, 2, 30, fold=1)
    zoned = dt.datetime(2026, 1, 1, tzinfo=ZoneInfo("Europe/Berlin"))
    values = [None, -(2**3000), float("inf"), folded, zoned, dt.date(2026, 1, 1), [{"$type": 1}]]
    return [noted, unset, Refund(1), {"number": 1}, *(Sale(each, each, each) for each in values)]


@pytest.mark.parametrize("last", unusual_rows(), ids=range(11))
def test_a_batch_is_encoded_as_its_rows_are(last):
    usual = Sale(7, Decimal("1.50"), dt.datetime(2026, 3, 14, tzinfo=dt.UTC))
    for rows in ([usual] * 50 + [last], [last] * 50):
        assert json.dumps(encode(rows)) == json.dumps([encode(row) for row in rows])


def test_an_error_in_a_batch_names_the_row_and_the_field():
    with pytest.raises(CodecError) as caught:
        encode([Sale(1, 2, 3)] * 50 + [Sale(1, object(), 3)])
    assert "[50].amount" in caught.value.describe("rows")
