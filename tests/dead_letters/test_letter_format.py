import dataclasses
import datetime as dt
import functools
import ipaddress
import json
import subprocess
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePosixPath, PureWindowsPath
from types import SimpleNamespace
from uuid import UUID
from zoneinfo import ZoneInfo

import pydantic
import pytest
from freezegun import freeze_time
from hypothesis import given, settings
from hypothesis import strategies as st
from letter_models import Access, Address, Customer, Order, Point, Price, Status

from npipeline import (
    DeadLetter,
    DeadLetterFileError,
    JsonLinesDeadLetterSink,
    PipelineContext,
    RecordedError,
    read_dead_letters,
)

SAMPLE = Path(__file__).with_name("version-1.jsonl")
WHEN = dt.datetime(2026, 1, 31, 9, 30, tzinfo=dt.UTC)

# The items of the sample file, in its order. Add new kinds to a new file, never to this one.
VERSION_1_ITEMS = [
    None,
    {"text": "Zoë \u2028 \n \udcff", "yes": True, "numbers": [1, 1.0, -0.0, 2**70]},
    {"$type": "decimal", "value": "not one"},
    {1: "one", (2, 3): "pair", None: "none"},
    [float("nan"), float("inf"), float("-inf"), -(2**3000), 1 + 2j, Fraction(1, 3)],
    [Decimal("19.90"), Decimal("NaN"), b"\x00\xff", bytearray(b"ab"), UUID(int=7)],
    [dt.date(2026, 1, 31), dt.time(9, 30, 1, 5), dt.timedelta(-1, 2, 3), WHEN],
    dt.datetime(2026, 1, 31, 9, 30),
    dt.datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Berlin")),
    [(1, (2,)), {1}, frozenset({2}), deque([1], maxlen=2), SimpleNamespace(a=(1,))],
    [OrderedDict(b=1, a=2), Counter("aab"), defaultdict(list, a=[1]), defaultdict(None, a=1)],
    [Path("a/b"), PurePosixPath("/a"), PureWindowsPath("C:/a")],
    [ipaddress.ip_address("127.0.0.1"), ipaddress.ip_address("::1")],
    [Status.OPEN, Access.READ | Access.WRITE, Point(1, 2)],
    Order("007", Decimal("1.50"), [Point(0)]),
    Price(2),
    Customer("Ada", [dt.date(2026, 1, 1)]),
    Address(postCode="1011", floor=3),
]


def store(path, *items):
    sink = JsonLinesDeadLetterSink(path)
    for item in items:
        letter = DeadLetter(item, KeyError("geo"), "enrich::geo", "enrich", 3, "run-1", WHEN)
        sink.handle(letter, PipelineContext())


@pytest.fixture
def path(tmp_path):
    return tmp_path / "rejects.jsonl"


def items(path, **options):
    return [letter.item for letter in read_dead_letters(path, **options)]


def store_json(path, item):
    store(path, None)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"item": item}) + "\n")


def test_the_version_1_sample_opens_whole():
    letters = list(read_dead_letters(SAMPLE))

    assert [repr(letter.item) for letter in letters] == list(map(repr, VERSION_1_ITEMS))
    for letter in letters:
        assert repr(letter.error) == """RecordedError('KeyError', 'builtins', "'geo'")"""
        assert (letter.origin_node_id, letter.decision_node_id) == ("enrich::geo", "enrich")
        assert (letter.retry_count, letter.run_id, letter.timestamp) == (3, "run-1", WHEN)


def test_the_writer_still_writes_version_1(path):
    store(path, *VERSION_1_ITEMS)

    def without_ids(file):
        return [json.loads(line) | {"id": ""} for line in file.read_bytes().splitlines()]

    assert without_ids(path) == without_ids(SAMPLE)


keys = st.none() | st.booleans() | st.integers() | st.text() | st.just("$type") | st.binary()
leaves = (
    keys
    | st.floats()
    | st.decimals()
    | st.uuids()
    | st.dates()
    | st.times()
    | st.timedeltas()
    | st.datetimes(timezones=st.sampled_from([None, dt.UTC, ZoneInfo("America/New_York")]))
)
trees = st.recursive(
    leaves,
    lambda inner: (
        st.lists(inner)
        | st.tuples(inner, inner)
        | st.dictionaries(keys, inner)
        | st.builds(Order, inner, inner)
    ),
    max_leaves=10,
)


@settings(derandomize=True, database=None, deadline=None, max_examples=40)
@given(st.lists(trees, min_size=3, max_size=6))
def test_any_mix_comes_back_with_its_types(tmp_path_factory, item):
    path = tmp_path_factory.mktemp("letters") / "rejects.jsonl"
    store(path, item)
    assert repr(items(path)) == repr([item])


def test_constructors_do_not_run_a_second_time(path):
    store(path, Price(2))
    [price] = items(path)
    assert vars(price) == {"cents": 200, "currency": "EUR"}


def test_a_model_keeps_what_was_set_and_its_private_attributes(path):
    address, numbers = Address(postCode="1011", floor=3), pydantic.RootModel[list[int]]([1])
    address._checked = True
    store(path, address, numbers)

    restored = items(path, types=[type(numbers)])

    assert restored == [address, numbers]
    assert restored[0].model_dump(exclude_unset=True) == {"post_code": "1011", "floor": 3}


def test_a_cached_property_is_not_part_of_the_item(path):
    @dataclasses.dataclass
    class Lazy:
        n: int
        stream = functools.cached_property(lambda self: iter(()))

    item = Lazy(1)
    assert list(item.stream) == []
    store(path, item)
    assert items(path, types=[Lazy]) == [item]


def test_a_frozen_clocks_dates_are_stored(path):
    with freeze_time("2026-01-31"):
        store(path, [dt.datetime.now(), dt.date.today()])
    assert repr(items(path)) == repr([[dt.datetime(2026, 1, 31), dt.date(2026, 1, 31)]])


class Text(str):
    pass


class Finer(dt.datetime):
    def __eq__(self, other):
        return False


@dataclasses.dataclass
class Finalized:
    def __del__(self):
        pass


def looped():
    loop = []
    loop += [loop, loop]
    return loop


@pytest.mark.parametrize(
    ("item", "message"),
    [
        ({"rows": [1, Order("1", object())]}, r"item\['rows'\]\[1\].total is a builtins.object"),
        (Text("a"), "item is a .*Text"),
        (Finer(2026, 1, 1), "item is a .*Finer"),
        (Finalized(), "item is a .*Finalized"),
        (defaultdict(lambda: 1), "factory is code"),
        (looped(), "contains itself, or is nested over 100 deep"),
    ],
)
def test_an_item_that_would_not_come_back_is_refused(path, item, message):
    with pytest.raises(DeadLetterFileError, match=f"'enrich' cannot be stored.*{message}"):
        store(path, item)
    assert not path.exists()


def test_whatever_depth_is_written_can_be_read(path):
    item = 0
    for _ in range(100):
        item = {1: item}
    store(path, item)
    assert items(path) == [item]
    with pytest.raises(DeadLetterFileError, match="nested over 100 deep"):
        store(path, [item])


def test_a_huge_letter_is_refused_both_ways(path):
    with pytest.raises(DeadLetterFileError, match="over 64 MiB"):
        store(path, "x" * 2**26)
    path.write_bytes(b"x" * (2**26 + 9))
    with pytest.raises(DeadLetterFileError, match="line 1: it is over 64 MiB"):
        items(path)


def test_reading_imports_nothing(path, tmp_path, monkeypatch):
    (tmp_path / "not_imported_yet.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    item = {"$type": "dataclass", "class": "not_imported_yet:Thing", "fields": {}}
    store_json(path, item)

    with pytest.raises(DeadLetterFileError, match=r"line 1: .* pass types=\[Thing\]"):
        items(path)
    assert items(path, raw=True) == [item]


@pytest.mark.parametrize("name", ["builtins:print", "builtins:dict", "letter_models:Status"])
def test_a_name_is_used_only_if_it_is_a_class_of_the_stated_kind(path, name):
    store_json(path, {"$type": "dataclass", "class": name, "fields": {}})
    with pytest.raises(DeadLetterFileError, match="no such class is loaded"):
        items(path)


@pytest.mark.parametrize(
    ("kind", "fields", "expected"),
    [
        ("dataclass", {"id": "1", "total": 2}, Order("1", 2)),
        ("namedtuple", {"x": 1}, Point(1)),
        ("attrs", {"_name": "Ada"}, Customer("Ada")),
        ("pydantic", {"post_code": "1"}, Address(postCode="1")),
    ],
)
def test_a_class_that_moved_and_gained_fields_gets_their_defaults(path, kind, fields, expected):
    cls = type(expected)
    store_json(path, {"$type": kind, "class": f"old:{cls.__name__}", "fields": fields})
    assert [repr(item) for item in items(path, types=[cls])] == [repr(expected)]


def order(**fields):
    return {"$type": "dataclass", "class": "letter_models:Order", "fields": fields}


@pytest.mark.parametrize(
    ("item", "message"),
    [
        (order(id="1"), "item lacks the field 'total' of Order"),
        (order(id="1", total=1, old=2), "item has the field 'old', which Order no longer has"),
        ([{"$type": "date", "value": "31/01"}], r"item\[0\] is not a valid date"),
        ({"$type": "pickle"}, "item has the unknown .type 'pickle'"),
        (json.loads("[" * 150 + "]" * 150), "item.* is nested over 100 deep"),
    ],
)
def test_an_item_that_cannot_be_restored_names_its_place(path, item, message):
    store_json(path, item)
    with pytest.raises(DeadLetterFileError, match=f"rejects.jsonl, line 1: {message}"):
        items(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "version 2 of the format.*Upgrade"),
        ({"retry_count": "3"}, "no valid 'retry_count'"),
        ({"timestamp": "yesterday"}, "'yesterday' is not in ISO 8601"),
    ],
)
def test_a_line_that_is_not_a_version_1_letter_is_refused(path, change, message):
    store(path, 1)
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(DeadLetterFileError, match=message):
        items(path)


def test_a_letter_that_was_read_can_be_written_again(path):
    JsonLinesDeadLetterSink(path).handle(next(read_dead_letters(SAMPLE)), PipelineContext())
    [letter] = read_dead_letters(path)
    assert isinstance(letter.error, RecordedError)
    assert letter.error.type_name == "KeyError"


def test_importing_the_package_loads_neither_the_format_nor_the_command():
    code = "import npipeline, sys; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"click", "rich", "zoneinfo", "fractions"} & set(loaded)
