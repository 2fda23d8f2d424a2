"""Cells into typed fields, and back."""

import csv
import io
from dataclasses import dataclass, field, make_dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum, IntEnum
from typing import Annotated, Literal, NamedTuple, NewType
from uuid import UUID

import attrs
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typing_extensions import TypeAliasType

from npipeline import ConfigurationError
from npipeline.connectors import CsvSink, CsvSource, RowError

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)


class Size(IntEnum):
    SMALL = 1


class Sign(Enum):
    MINUS = "-x"
    NONE = ""


@pytest.fixture
def cells(read):
    def cells(hint, *texts, delimiter=";", **options):
        content = f"id{delimiter}value\n" + "".join(f'1{delimiter}"{text}"\n' for text in texts)
        row_type = make_dataclass("Row", [("id", int), ("value", hint)])
        source = CsvSource(io.BytesIO(content.encode()), row_type, **options)
        return [row.value for row in read(source)]

    return cells


@pytest.mark.parametrize(
    ("hint", "text", "value"),
    [
        (str, "007", "007"),
        (str, "", ""),
        (str | None, "", ""),
        (int | str, "007", "007"),
        (int | None, " ", None),
        (int, "-12", -12),
        (int, "12.0", 12),
        (int, "1,234,567", 1234567),
        (int, "1\u202f234", 1234),
        (int, "1.2e3", 1200),
        (float, "12,5", 12.5),
        (float, "0,125", 0.125),
        (float, ".5", 0.5),
        (float, "\u22121.5E-3", -0.0015),
        (float, "-inf", float("-inf")),
        (Decimal, "1,234.50", Decimal("1234.50")),
        (Decimal, "1'234.5", Decimal("1234.5")),
        (Annotated[float, "kg"] | None, "1,5", 1.5),
        (NewType("Price", float), "1,5", 1.5),
        (TypeAliasType("Price", float), "1,5", 1.5),
        (bool, "TRUE", True),
        (bool, "no", False),
        (Size, "1", Size.SMALL),
        (Literal[1, 2], "2", 2),
        (date, "2026/3/4", date(2026, 3, 4)),
        (date, "20260304", date(2026, 3, 4)),
        (date, "3/14/2026", date(2026, 3, 14)),
        (date, "04.04.2026", date(2026, 4, 4)),
        (date, "4-SEPT-2026", date(2026, 9, 4)),
        (date, "Mar 4th, 2026", date(2026, 3, 4)),
        (date, "2026-03-04 00:00:00", date(2026, 3, 4)),
        (pydantic.PastDate, "14/03/1999", date(1999, 3, 14)),
        (datetime, "3/14/2026 12:05 AM", datetime(2026, 3, 14, 0, 5)),
        (datetime, "2026-03-04 9:05:01 UTC", datetime(2026, 3, 4, 9, 5, 1, tzinfo=UTC)),
        (time, "1:30 pm", time(13, 30)),
    ],
)
def test_an_unambiguous_spelling_is_read(hint, text, value, cells):
    (found,) = cells(hint, text)
    assert (found, type(found)) == (value, type(value))


@pytest.mark.parametrize(
    ("hint", "text", "options", "message"),
    [
        (date, "03/04/2026", {}, "ambiguous.*day_first=True.*day_first=False"),
        (date, "14/03/26", {}, "not a date.*date_format="),
        (date, "03/14/2026", {"day_first": True}, "not a date with day_first=True"),
        (date, "14/03/2026", {"date_format": "%m/%d/%Y"}, "not a date with date_format"),
        (date, "2026-02-30", {}, "not a date"),
        (date, "March 2026", {}, "not a date"),
        (date, "2026-03-04 10:00", {}, "zero time"),
        (datetime, "46095", {}, "not a date"),
        (datetime, "2026-03-04 10:00 EST", {}, "not a date"),
        (time, "13:00 pm", {}, "not a time"),
        (float, "1,234", {}, "ambiguous.*decimal='.' or decimal=','"),
        (float, "1,234", {"delimiter": ","}, "ambiguous"),
        (float, "1.234", {}, "ambiguous"),
        (int, "1.000", {"delimiter": ","}, "ambiguous"),
        (float, "1.5", {"decimal": ","}, "not a number with decimal=','"),
        (float, "1,23,4", {}, "not a number"),
        (float, "1_0", {}, "not a number"),
        (float, "n/a", {}, "null_values="),
        (int, "1,5", {}, "does not fit"),
        (int, "1.23457E+15", {}, "lost its last digits"),
        (list[str], "a b", {}, "not JSON"),
        (Size, "7", {}, "does not fit"),
    ],
)
def test_a_doubtful_value_is_named_with_its_place_and_fix(hint, text, options, message, cells):
    with pytest.raises(RowError, match=f"line 2, column 'value': .*{message}"):
        cells(hint, text, **options)


@pytest.mark.parametrize(
    ("hint", "text", "options", "value"),
    [
        (date, "03/04/2026", {"day_first": True}, date(2026, 4, 3)),
        (date, "03/04/2026", {"day_first": False}, date(2026, 3, 4)),
        (date, "03/04/26", {"date_format": "%d/%m/%y"}, date(2026, 4, 3)),
        (float, "1,234", {"decimal": "."}, 1234),
        (float, "1,234", {"decimal": ","}, 1.234),
        (float, "1.234", {"delimiter": ","}, 1.234),
        (float | None, "n/a", {"null_values": "n/a"}, None),
    ],
)
def test_an_option_settles_it(hint, text, options, value, cells):
    assert cells(hint, text, **options) == [value]


def test_other_rows_decide_whether_a_point_can_be_trusted(cells):
    assert cells(float, "1.234", "2.5") == [1.234, 2.5]
    with pytest.raises(RowError, match=r"line 2.*ambiguous"):
        cells(float, "1.234", "2,5", delimiter=",")


@attrs.define
class Part:
    _weight: float
    tags: list[str] = attrs.field(converter=lambda text: text.split("+"))
    count: int = 1


def test_attrs_rows_use_converters_and_defaults(read, save):
    assert read(CsvSource(save("Weight;Tags;Count\n1,5;a+b;\n"), Part)) == [Part(1.5, "a+b")]


def test_pydantic_rows_use_aliases_validators_and_extras(sift, save):
    class Item(pydantic.BaseModel, extra="allow", strict=True):
        number: int = pydantic.Field(alias="Item No", gt=0)
        price: Decimal

        @pydantic.field_validator("price", mode="before")
        @classmethod
        def without_currency(cls, text):
            return text.removeprefix("$")

    rows, (letter,) = sift(CsvSource(save("item no,price,x\n1,$2.50,y\n0,$1,z\n"), Item))
    assert [row.model_dump() for row in rows] == [{"number": 1, "price": Decimal("2.5"), "x": "y"}]
    assert "line 3, column 'item no': the value does not fit" in str(letter.error)


def test_any_error_from_the_classes_own_checks_is_one_bad_row(sift, save):
    @dataclass
    class Ratio:
        n: int

        def __post_init__(self):
            self.inverse = 1 / self.n

    rows, (letter,) = sift(CsvSource(save("n\n0\n2\n"), Ratio))
    assert rows == [Ratio(2)]
    assert isinstance(letter.error.__cause__, ZeroDivisionError)


@pytest.mark.parametrize(("hint", "message"), [("Nowhere", "Nowhere"), (io.BytesIO, "pydantic")])
def test_an_unusable_row_type_is_refused_at_once(hint, message):
    with pytest.raises(ConfigurationError, match=message):
        CsvSource("in.csv", make_dataclass("Row", [("value", hint)]))


@pytest.fixture(scope="session")
def written(run):
    def written(rows, *arguments, **options):
        file = io.BytesIO()
        run(rows, CsvSink(file, *arguments, **options))
        return file.getvalue()

    return written


def as_a_spreadsheet_sees(content):
    return list(csv.reader(io.StringIO(content.decode(), newline="")))


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", "\r=1", " =1", "'=1"])
def test_a_formula_is_written_as_text(text, written, read):
    content = written([{text: text}])
    assert as_a_spreadsheet_sees(content) == [["'" + text], ["'" + text]]
    assert read(CsvSource(io.BytesIO(content))) == [{text: text}]


def test_numbers_stay_numbers(written):
    values = [-5, -1.5e-9, Decimal("-2.50"), "-7", "-7,5"]
    cells = as_a_spreadsheet_sees(written([{"n": value} for value in values]))
    assert cells[1:] == [["-5"], ["-1.5e-09"], ["-2.50"], ["-7"], ["-7,5"]]


def test_escaping_can_be_turned_off_on_both_sides(written, read):
    content = written([{"=a": "=1", "b": "'=1"}], escape_formulas=False)
    assert content == b"=a,b\r\n=1,'=1\r\n"
    source = CsvSource(io.BytesIO(content), unescape_formulas=False)
    assert read(source) == [{"=a": "=1", "b": "'=1"}]


awkward = st.text("'\"=+-@,;|\t\r\n \0\ufeff\u00a0é1.a", max_size=5)


@seeded
@given(
    st.data(),
    st.lists(
        awkward.filter(lambda name: name and "\0" not in name), min_size=1, max_size=3, unique=True
    ),
)
def test_any_text_reads_back(written, read, data, names):
    rows = data.draw(st.lists(st.fixed_dictionaries(dict.fromkeys(names, awkward)), max_size=3))
    content = written(rows, delimiter=data.draw(st.sampled_from(",;\t")))
    assert read(CsvSource(io.BytesIO(content))) == rows


@dataclass
class Point:
    x: int
    when: date


@dataclass
class Everything:
    text: str
    note: str | None
    whole: int | None
    real: float
    money: Decimal
    flag: bool
    day: date
    moment: datetime
    clock: time
    span: timedelta
    key: UUID
    size: Size
    sign: Sign
    point: Point
    tags: list[str] = field(default_factory=list)


@seeded
@given(
    st.lists(
        st.builds(
            Everything,
            text=awkward,
            note=st.none() | st.just("") | awkward,
            real=st.floats(allow_nan=False),
            money=st.decimals(-(10**6), 10**6, places=3),
            moment=st.datetimes(timezones=st.sampled_from([None, UTC])),
            span=st.timedeltas(timedelta(-999), timedelta(999)),
            tags=st.lists(awkward, max_size=2),
        ),
        max_size=2,
    ),
    st.sampled_from(",;\t|"),
)
def test_typed_rows_read_back(written, read, rows, delimiter):
    assert read(CsvSource(io.BytesIO(written(rows, delimiter=delimiter)), Everything)) == rows


@dataclass
class Notes:
    a: str | None
    b: str | None


def test_empty_text_and_none_stay_apart(written, read):
    rows = [Notes("", None), Notes(None, ""), Notes(None, None), Notes('", ""', None)]
    assert read(CsvSource(io.BytesIO(written(rows)), Notes)) == rows
    assert written([{"a": "1", "b": ""}]) == b"a,b\r\n1,\r\n"


@pytest.mark.parametrize(
    ("content", "row"),
    [
        (b'"a","b"\n"x",""\n', Notes("x", None)),
        (b'a, b\n5" disk, ""\n', Notes('5" disk', "")),
        (b'a,b\n"x ",x \n', Notes("x ", "x")),
    ],
)
def test_quotes_count_for_their_own_cell_only(content, row, read):
    assert read(CsvSource(io.BytesIO(content), Notes)) == [row]


@pytest.mark.parametrize("number", [1.234, Decimal("-123.456")])
def test_three_decimals_read_back_with_any_delimiter(number, written, read):
    row_type = make_dataclass("Row", [("name", str), ("number", type(number))])
    rows = [row_type("a", number)]
    assert read(CsvSource(io.BytesIO(written(rows, delimiter=";")), row_type)) == rows


def test_every_kind_of_row_is_written(written):
    class Model(pydantic.BaseModel):
        x: int
        hidden: int = pydantic.Field(0, exclude=True)

    class Pair(NamedTuple):
        x: int

    rows = [Model(x=1), Pair(2), attrs.make_class("Row", ["x"])(3), {}]
    assert written(rows, Model) == b'x\r\n1\r\n2\r\n3\r\n""\r\n'


def test_known_columns_give_a_header_even_with_no_rows(written):
    assert written([], Point) == b"x,when\r\n"
    assert written([{"b": 1}], columns=["a", "b"]) == b"a,b\r\n,1\r\n"


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (
            [{"a": 1}, {"a": 1, "b": 2}],
            {"columns": ["a"]},
            "row 2, column 'b': .*not one of .*columns=",
        ),
        (["text"], {}, "row 1: .*str is not a row"),
        ([{1: 2}], {}, "cannot name the columns"),
        ([{"a": object()}], {}, "column 'a': .*no form as text"),
        ([{"a": "é"}], {"encoding": "ascii"}, "row 1: a character cannot be written as ascii"),
        ([{"a": 1}, {"é": 1}], {"encoding": "ascii"}, "row 2: a character cannot be written"),
    ],
)
def test_what_cannot_be_written_is_an_error(rows, options, message, written):
    with pytest.raises(RowError, match=message):
        written(rows, **options)


@pytest.mark.parametrize(
    ("hint", "text"),
    [
        (datetime, "2026-03-14 10.30"),
        (datetime, "2026-03-14+02:00"),
        (datetime, "14.03.2026 10:30.5"),
        (time, "10:30.5"),
    ],
)
def test_a_time_that_python_would_misread_is_refused(hint, text, cells):
    with pytest.raises(RowError, match=r"line 2, column 'value': .* is not a"):
        cells(hint, text)


def test_dotted_times_are_read_with_a_date_format(cells):
    moments = cells(datetime, "2026-03-14 10.30", date_format="%Y-%m-%d %H.%M")
    assert moments == [datetime(2026, 3, 14, 10, 30)]


@pytest.mark.parametrize(
    "text",
    [
        *("($300.00)", "$(300.00)", "$ (300.00)", "( 300 )", "(300,00 €)", "(300,00) €"),
        *("- $300.00", "- 300", "$ -300", "\u2013300", "300.00-", "300,00- €", "300,00 €-"),
    ],
)
def test_a_negative_amount_is_read_as_banks_write_it(text, cells):
    assert cells(Decimal, text, "+ 5") == [-300, 5]


@pytest.mark.parametrize("text", ["(-5)", "-(5)", "-5-", "(5", "5)", "()", "5,-", "5,- €", "5 CR"])
def test_an_amount_with_a_doubtful_sign_is_refused(text, cells):
    with pytest.raises(RowError, match="not a number"):
        cells(Decimal, text)


@pytest.mark.parametrize(
    ("doubtful", "other", "delimiter", "value"),
    [
        ("1,234", "2.5", ",", 1234),
        ("1,234", "2,5", ";", 1.234),
        ("1,234", "1,000,000", ";", 1234),
        ("1.234", "2,5", ";", 1234),
        ("1.234", "1.402,55", ",", 1234),
        ("(1.234 €)", "2,50 €", ",", -1234),
    ],
)
def test_another_number_settles_the_decimal_mark(doubtful, other, delimiter, value, cells):
    assert cells(float, doubtful, other, delimiter=delimiter)[0] == value


def test_another_column_settles_the_mark_of_a_whole_number(read, save):
    row_type = make_dataclass("Row", [("views", int), ("spent", Decimal)])
    (row,) = read(CsvSource(save('views,spent\n"7,250",19.90\n'), row_type))
    assert row.views == 7250


def test_a_file_that_shows_both_marks_settles_neither(cells):
    with pytest.raises(RowError, match=r"line 2.*ambiguous"):
        cells(float, "1,234", "2.5", "2,5")


@pytest.mark.parametrize("gap", ["\t", " ", " \t\u00a0"])
def test_white_space_after_a_closing_quote_is_ignored(gap, read, save):
    text = f'"a"{gap},b\n"x"" ,\n"" ,y"{gap},"z "{gap}\n5" ,"w"{gap}'
    assert read(CsvSource(save(text), delimiter=",")) == [
        {"a": 'x" ,\n" ,y', "b": "z "},
        {"a": '5" ', "b": "w"},
    ]


@seeded
@given(st.lists(st.lists(st.text('a" ,\t\n'), min_size=2, max_size=2), max_size=4))
def test_white_space_inside_quotes_is_kept(read, rows):
    lines = [",".join('"' + cell.replace('"', '""') + '"\t' for cell in row) for row in rows]
    source = CsvSource(io.BytesIO("\n".join(["a,b", *lines]).encode()), delimiter=",")
    assert [list(row.values()) for row in read(source)] == rows
