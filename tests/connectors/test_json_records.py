"""Lists under a key, a model's own JSON settings, and the digits of numbers."""

import io
import json
import tracemalloc
from dataclasses import dataclass, make_dataclass
from datetime import date, datetime, timedelta
from decimal import Decimal
from typing import Annotated, Any, NamedTuple

import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from npipeline import ConfigurationError, PipelineContext
from npipeline.connectors import (
    CsvSink,
    FileFormatError,
    JsonLinesSink,
    JsonLinesSource,
    JsonSink,
    JsonSource,
    RowError,
)

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=40)
NAN = float("nan")
PAGE = """{
 "items": [{"id": 0}], "meta": {"note": "\\"items\\": [", "data": {"items": []}},
 "data": {"tags": [[1], 2], "it\\u0065ms": [
  {"id": 1},
  2
 ], "next": null},
 "a.b": [{"id": 3}]
}"""


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_records_under_keys_keep_their_lines(end, sift, save):
    rows, (letter,) = sift(JsonSource(save(PAGE.replace("\n", end)), records="data.items"))
    assert (rows, letter.item["line"]) == ([{"id": 1}], 5)


def test_a_key_with_a_dot_is_given_in_a_list(read, save):
    assert read(JsonSource(save(PAGE), records=["a.b"])) == [{"id": 3}]


@pytest.mark.parametrize("records", [None, "results", "data.results", "data.next", "data"])
def test_the_error_names_the_keys_that_hold_lists(records, read, save):
    with pytest.raises(FileFormatError, match=r"records='data\.items' or records=\['a\.b'\]"):
        read(JsonSource(save(PAGE), records=records))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"r": [{}], "r": [{}]}', "'r' appears twice"),
        ('{"r": [{}], "next": "ab', "unterminated string"),
        ('{"r": [{}]', "expecting ',' or '}'"),
        ('{"r": [{}]}\n{"r": []}', "line 2: .*more after"),
        ('{"x" 1}', "expecting ':'"),
        ("{r: []}", "expecting a key"),
        ('{"r": null}', "no list under 'r'. No key"),
        ("[{}]", "Leave records= out"),
        ('{"x":' * 100_000, "nested too deeply"),
    ],
    ids=range(9),
)
def test_a_fault_around_the_list_is_noticed(content, message, sift, save):
    with pytest.raises(FileFormatError, match=message):
        sift(JsonSource(save(content), records="r"))


@pytest.mark.parametrize("records", ["", "a..b", 3, [1]])
def test_records_must_be_keys(records):
    with pytest.raises(ConfigurationError, match="records must be"):
        JsonSource("a.json", records=records)


def test_neither_the_list_nor_its_neighbours_are_held(save):
    many = [{"text": "x" * 2000}] * 2000
    path = save(json.dumps({"before": {"all": many}, "r": many, "after": many}))
    rows = JsonSource(path, records="r").open_stream(PipelineContext())
    tracemalloc.start()
    try:
        assert sum(1 for _ in rows) == 2000
        assert tracemalloc.get_traced_memory()[1] < 2_000_000
    finally:
        tracemalloc.stop()


class Strict(pydantic.BaseModel, strict=True):
    count: int
    day: date
    pair: tuple[int, int]
    price: Decimal


STRICT = '{"count": 12, "day": "2026-03-14", "pair": [1, 2], "price": 19.90}'


@pytest.mark.parametrize("loads", [None, json.loads])
def test_a_strict_model_reads_json_as_pydantic_does(loads, sift, save):
    path = save(STRICT + "\n" + STRICT.replace("12", '"12"'))
    rows, (letter,) = sift(JsonLinesSource(path, Strict, loads=loads))
    assert rows == [Strict.model_validate_json(STRICT)]
    assert letter.error.column == "count"


def test_a_strict_model_takes_what_a_parser_has_made(read, save):
    values = {"count": 1, "day": date(2026, 3, 14), "pair": (1, 2), "price": Decimal(1)}
    assert read(JsonLinesSource(save("x"), Strict, loads=lambda _: values)) == [Strict(**values)]


class Blob(
    pydantic.BaseModel,
    ser_json_bytes="base64",
    val_json_bytes="base64",
    ser_json_timedelta="float",
    ser_json_inf_nan="strings",
):
    data: bytes
    span: timedelta
    ratio: float
    day: Annotated[date, pydantic.PlainSerializer(lambda day: f"{day}T00:00", when_used="json")]
    note: str | None = None


BLOB = Blob(data=b"\xff\x00", span=timedelta(seconds=90), ratio=float("inf"), day=date(2026, 3, 4))


@pytest.mark.parametrize(
    ("source", "sink"), [(JsonLinesSource, JsonLinesSink), (JsonSource, JsonSink)]
)
@pytest.mark.parametrize("nested", [False, True])
def test_a_models_json_settings_hold_both_ways(source, sink, nested, run, read, tmp_path):
    own = json.loads(BLOB.model_dump_json())
    row, row_type = ({"b": BLOB}, dict[str, Blob]) if nested else (BLOB, Blob)
    run([row], sink(tmp_path / "out"))
    assert read(source(tmp_path / "out")) == [{"b": own} if nested else own]
    assert read(source(tmp_path / "out", row_type)) == [row]


def test_a_row_is_written_as_the_json_module_writes_it(run):
    row = {"z": [1.5, 1e300, 2**70, (True, None)], "a": 'é"\n\0', 1: {}, None: [], 2.5: ""}
    run([row], JsonLinesSink(file := io.BytesIO()))
    assert file.getvalue().decode() == json.dumps(row, ensure_ascii=False) + "\n"
    row["itself"] = row
    with pytest.raises(RowError, match="Circular reference"):
        run([row], JsonLinesSink(io.BytesIO()))


@pytest.mark.parametrize("value", [NAN, [{"x": NAN}]])
def test_nan_in_a_model_is_not_turned_into_null(value, run):
    class Reading(pydantic.BaseModel):
        value: float | Any

    with pytest.raises(RowError, match="cannot be written as JSON"):
        run([Reading(value=value)], JsonLinesSink(io.BytesIO()))


def test_a_models_own_model_dump_still_decides(run):
    class User(pydantic.BaseModel):
        name: str
        password: str

        def model_dump(self):
            return super().model_dump(exclude={"password"})

    run([User(name="a", password="b")], JsonLinesSink(file := io.BytesIO()))
    assert json.loads(file.getvalue()) == {"name": "a"}


def test_what_a_model_cannot_write_is_a_row_error(run):
    class Box(pydantic.BaseModel):
        value: Any

    with pytest.raises(RowError, match="row 1: "):
        run([Box(value=object())], JsonLinesSink(io.BytesIO()))


@dataclass
class Cost:
    amount: Decimal


class Pair(NamedTuple):
    ratio: Any
    amount: Decimal


class Tree(pydantic.BaseModel):
    amount: Decimal = pydantic.Field(validation_alias=pydantic.AliasPath("sums", 0))
    child: "Tree | None" = None


class Renamed(pydantic.BaseModel):
    amount: Decimal

    @pydantic.model_validator(mode="before")
    @classmethod
    def rename(cls, data):
        return {"amount": data["sum"]}


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    ("hint", "text"),
    [
        (Decimal, "19.90"),
        (Decimal | None, "19.90"),
        (int | Decimal, "19.90"),
        (list[Decimal], "[1, 19.90]"),
        (tuple[float, Decimal], "[19.9, 19.90]"),
        (dict[str, Decimal], '{"a": 19.90}'),
        (Cost, '{"amount": 19.90}'),
        (list[Cost] | str, '[{"amount": 19.90}]'),
        (Pair, "[19.9, 19.90]"),
        (Tree, '{"sums": [1], "child": {"sums": [19.90]}}'),
    ],
)
def test_a_decimal_keeps_its_digits_wherever_it_is(hint, text, strict, read, save):
    fields = [("value", hint), ("id", pydantic.StrictInt if strict else int)]
    path = save(f'{{"id": 1, "value": {text}}}')
    (row,) = read(JsonLinesSource(path, make_dataclass("Row", fields)))
    assert "Decimal('19.90')" in repr(row)


def test_digits_pass_a_validator_and_a_choice_of_text(read, save):
    row_type = make_dataclass("Row", [("a", Renamed), ("b", Decimal | str)])
    (row,) = read(JsonLinesSource(save('{"a": {"sum": 19.90}, "b": 1.50}'), row_type))
    assert (repr(row.a.amount), repr(row.b)) == ("Decimal('19.90')", "Decimal('1.50')")


def test_numbers_stay_plain_floats_beside_a_decimal(read, save):
    @dataclass
    class Event:
        price: Decimal
        extra: dict
        other: object

    path = save('{"price": 19.90, "extra": {"price": 52.520008000000002}, "other": 19.90}')
    (row,) = read(JsonLinesSource(path, Event))
    assert (type(row.extra["price"]), type(row.other), row.other) == (float, float, 19.9)


@pytest.mark.parametrize("sink", [CsvSink, JsonLinesSink])
def test_nanoseconds_are_written(sink, run):
    class Stamp(datetime):
        nanosecond = 9

        def isoformat(self):
            return super().isoformat() + "009"

    run([{"at": Stamp(2026, 3, 4, microsecond=1)}], sink(file := io.BytesIO()))
    assert b"2026-03-04T00:00:00.000001009" in file.getvalue()


values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text('"\\\r\n\u2028\0é🙂[{', max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ar"), inner),
    max_leaves=4,
)
records = st.lists(st.dictionaries(st.sampled_from("ar"), values), max_size=3)


@seeded
@given(
    records, values, st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]), st.sampled_from([None, 1])
)
def test_what_the_json_module_writes_is_read(read, rows, other, encoding, indent):
    page = json.dumps({"a": other, "r": rows, "z": other}, indent=indent, ensure_ascii=False)
    lines = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    assert repr(read(JsonSource(io.BytesIO(page.encode(encoding)), records="r"))) == repr(rows)
    assert repr(read(JsonLinesSource(io.BytesIO(lines.encode(encoding)), object))) == repr(rows)


@seeded
@given(records)
def test_what_is_written_is_read_by_the_json_module(run, rows):
    run(rows, JsonSink(array := io.BytesIO()))
    run(rows, JsonLinesSink(lines := io.BytesIO()))
    assert repr(json.loads(array.getvalue())) == repr(rows)
    assert repr([json.loads(line) for line in lines.getvalue().splitlines()]) == repr(rows)


def test_a_number_beyond_a_floats_range_is_a_bad_row(sift, read, save):
    lines = ['{"n": 1e400}', '{"n": [-2.5E-400, 1]}', '{"n": 0e999}', '{"n": "1e400 "}']
    path = save("\n".join(lines))
    rows, letters = sift(JsonLinesSource(path))
    assert rows == [{"n": 0.0}, {"n": "1e400 "}]
    assert ["range of a float" in str(letter.error) for letter in letters] == [True, True]
    exact = make_dataclass("Exact", [("n", Decimal)])
    assert read(JsonLinesSource(save(lines[0]), exact)) == [exact(Decimal("1e400"))]


@pytest.mark.parametrize(
    "value",
    ['"\\ud800"', "[" * 300 + "]" * 300, "9" * 400, "NaN", "-0.0", "1E+099", "5e-324", "0.1e-05"],
    ids=lambda value: value[:8],
)
def test_unusual_values_are_read_as_the_json_module_reads_them(value, read, save):
    line = f' {{"n": {value}}}\t'
    assert repr(read(JsonLinesSource(save(line)))) == repr([json.loads(line)])
