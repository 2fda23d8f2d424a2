"""One table, saved in the ways that people and spreadsheets save it."""

import csv
import io
from dataclasses import dataclass
from datetime import date
from decimal import Decimal

import pytest

from npipeline import ConfigurationError
from npipeline.connectors import CsvSource, FileFormatError, RecordTooLargeError, RowError


@dataclass
class Order:
    order_id: int
    customer: str
    code: str
    amount: Decimal
    placed: date


@dataclass
class Note:
    name: str = "?"
    text: str = "?"


ORDERS = [
    Order(1, "Zoë", "007", Decimal("1234.50"), date(2026, 3, 14)),
    Order(2, "Lee, Jo", "010", Decimal("-5.25"), date(2026, 12, 25)),
]
HEADER = "order_id,customer,code,amount,placed\n"
FIRST = "1,Zoë,007,1234.50,2026-03-14\n"
SECOND = '2,"Lee, Jo",010,-5.25,2026-12-25\n'
CLEAN = HEADER + FIRST + SECOND


def resaved(change=list, **dialect):
    out = io.StringIO()
    csv.writer(out, **dialect).writerows(map(change, csv.reader(io.StringIO(CLEAN))))
    return out.getvalue()


SEMICOLONS = resaved(delimiter=";")
SAME_TEXT = {
    "clean": CLEAN,
    "bom": "\ufeff" + CLEAN,
    "bom before a quote": "\ufeff" + resaved(quoting=csv.QUOTE_ALL),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "semicolons": SEMICOLONS,
    "tabs": resaved(delimiter="\t"),
    "bars": resaved(delimiter="|"),
    "declared delimiter": "sep=^\n" + resaved(delimiter="^"),
    "empty rows": '\n"",""\n' + HEADER + "\n" + FIRST + "  \n,,,,\n" + SECOND + "\n\n",
    "many empty rows first": "\n" * 250 + CLEAN,
    "empty last column": resaved(lambda row: [*row, ""]),
    "spaces after commas": CLEAN.replace(",", ", ").replace("Lee,  ", "Lee, "),
    "columns reversed": resaved(lambda row: row[::-1]),
}
SAME_VALUES = {
    "title": "Orders, March\n\n" + CLEAN,
    "padded title": "Orders;;;;\n;;;;\n" + SEMICOLONS,
    "title with an open quote": '"Orders\n' + CLEAN,
    "title that names a field": "Customer,All\nExported,today\n" + CLEAN,
    "headers as words": "Order ID, CUSTOMER ,Code,Amount,Placed\n" + FIRST + SECOND,
    "camel case": CLEAN.replace("order_id", "orderId"),
    "unknown columns": resaved(lambda row: ["", *row, "amount %"]),
    "padded values": CLEAN.replace("Zoë", " Zoë ").replace("1234.50", " 1234.50 "),
    "decimal commas": SEMICOLONS.replace(".", ","),
    "thousands points": SEMICOLONS.replace(".", ",").replace("1234", "1.234"),
    "day first": CLEAN.replace("2026-03-14", "14/03/2026").replace("2026-12-25", "25.12.2026"),
    "month names": CLEAN.replace("2026-03-14", '"March 14, 2026"'),
}


@pytest.mark.parametrize("variant", SAME_TEXT | SAME_VALUES)
def test_a_typed_file_reads_the_same(variant, read, save):
    assert read(CsvSource(save((SAME_TEXT | SAME_VALUES)[variant]), Order)) == ORDERS


@pytest.mark.parametrize("variant", SAME_TEXT)
def test_untyped_cells_stay_text(variant, read, save):
    assert read(CsvSource(save(SAME_TEXT[variant]))) == list(csv.DictReader(io.StringIO(CLEAN)))


@pytest.mark.parametrize(
    ("content", "row_type", "message"),
    [
        ("a,b,a\n1,2,3\n", None, r"line 1, column 3: .*duplicate of that in column 1.*columns="),
        ("T\n" + HEADER[:-1] + ",order_id\n", Order, r"line 2, column 6: .*duplicate.*columns="),
        (CLEAN.replace("amount", "amout"), Order, r"line 1: .*no column for 'amount'.*'amout'"),
        (FIRST + SECOND, Order, r"line 1: .*no column for 'order_id'.*columns="),
        ("a,b\n1,2\n", Note, r"no column for 'name', 'text'"),
        ("a,b;c\n1,2;3\n", None, r"line 1: the delimiter could be ',' or ';'.*delimiter="),
        ("Orders\n" + SEMICOLONS, None, r"line 1: .*title.*header_line="),
        ('a,"b\n1,2\n', None, r"line 1: a quote"),
        ("a,bé\n".encode("cp1252"), None, r"line 1, column 2: .*not UTF-8.*encoding="),
        (CLEAN.encode("utf-16-le"), Order, r"line 1: .*not UTF-8.*encoding="),
        (b"PK\x03\x04\x14\0\xff", Order, r"line 1: .*workbook, save it as CSV"),
        ("", Order, r"line 1: the file is empty"),
    ],
)
def test_an_unclear_header_stops_the_file(content, row_type, message, sift, save):
    with pytest.raises(FileFormatError, match=message) as caught:
        sift(CsvSource(save(content), row_type))
    assert "in.csv" in str(caught.value)


@pytest.mark.parametrize(
    ("content", "options", "row"),
    [
        ("a,a\n1,2\n", {"columns": ["x", "y"], "header_line": 1}, {"x": "1", "y": "2"}),
        ("1;2\n", {"columns": ["x", "y"]}, {"x": "1", "y": "2"}),
        ("a,b;c\n1,2;3\n", {"delimiter": ";"}, {"a,b": "1,2", "c": "3"}),
        ("Name;Sum, net\nx;1\n", {}, {"Name": "x", "Sum, net": "1"}),
        ("Title\n" * 150 + "a;b\n1;2\n", {"header_line": 151}, {"a": "1", "b": "2"}),
        ("a\né\n".encode("cp1252"), {"encoding": "cp1252"}, {"a": "é"}),
        ("a\né\n".encode("utf-16"), {"encoding": "utf-16"}, {"a": "é"}),
        (",a\n0, x \n", {}, {"column_1": "0", "a": " x "}),
    ],
)
def test_options_settle_the_layout(content, options, row, read, save):
    assert read(CsvSource(save(content), **options)) == [row]


def test_options_that_do_not_fit_the_file_are_named(read, save):
    with pytest.raises(FileFormatError, match="line 9: the file is empty here"):
        read(CsvSource(save(CLEAN), header_line=9))
    with pytest.raises(FileFormatError, match="encoding="):
        read(CsvSource(save(b"\xff\xfea\x00\n"), encoding="utf-16"))


@pytest.mark.parametrize("content", [HEADER, "\n", "sep=;\n"])
def test_a_file_may_have_no_rows(content, read, save):
    assert read(CsvSource(save(content), Order)) == []


def test_one_field_name_in_a_title_is_not_the_header(read, save):
    assert read(CsvSource(save("Name\nname,text\na,b\n"), Note)) == [Note("a", "b")]


def test_a_bad_row_fails_the_run_by_default(read, save):
    path = save("Order ID,customer,code,amount,placed\n" + FIRST + SECOND.replace("2,", "x,", 1))
    with pytest.raises(RowError, match=r"in\.csv, line 3, column 'Order ID': the cell") as caught:
        read(CsvSource(path, Order))
    assert (caught.value.line, caught.value.column) == (3, "Order ID")


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        (b"3,Al,1,oops,2026-01-01", "column 'amount': the cell is not a number"),
        (b'3,"A\nl",1,,2026-01-01', "column 'amount': the cell has no value"),
        (b"3,Al,1,2", "expected 5 cells.*found 4"),
        (b"3,Al,1,2,5,2026-01-01", "expected 5 cells.*found 6"),
        (b"3,Al,1,2,2026-01-01,", "expected 5 cells.*found 6"),
        (b'3,"Al"x,1,2,2026-01-01', "a quote is out of place"),
        (b'3,"Al,1,2,2026-01-01', "a quote is out of place or never closed"),
        (b"3,Ren\xe9,1,2,2026-01-01", "column 'customer': .*not UTF-8.*encoding="),
    ],
)
def test_a_bad_row_is_dead_lettered_and_the_rest_go_on(raw, message, sift, save):
    path = save(f"Title\n{HEADER}\n".encode() + raw + f"\n{FIRST}{SECOND}last\n".encode())
    rows, (letter, last) = sift(CsvSource(path, Order))
    assert rows == ORDERS
    assert letter.item == {
        "file": str(path),
        "line": 4,
        "raw": raw.decode(errors="backslashreplace"),
    }
    assert last.item["line"] == 7 + raw.count(b"\n")
    with pytest.raises(RowError, match=f"line 4.*{message}"):
        raise letter.error


def test_open_quotes_cannot_make_it_read_the_file_again_and_again(sift, save):
    with pytest.raises(FileFormatError, match="line 3: a quote"):
        sift(CsvSource(save("a,b\n" + 'x","y\n' * 50)))


@pytest.mark.parametrize(
    ("start", "filler", "line"), [(b"", b"x", 1), (b"a\n1\n", b"x", 3), (b'a\n"', b"x\n", 2)]
)
def test_an_oversized_record_is_refused_without_reading_on(start, filler, line, sift):
    file = io.BytesIO(start + filler * 1_000_000)
    with pytest.raises(RecordTooLargeError, match=f"line {line}: .*1,000 .*max_record_size="):
        sift(CsvSource(file, max_record_size=1000))
    assert file.tell() < 100_000


def test_a_cell_may_be_longer_than_the_csv_modules_default_limit(read, save):
    assert read(CsvSource(save("a\n" + "x" * 200_000))) == [{"a": "x" * 200_000}]


@pytest.mark.parametrize(
    "options",
    [
        {"delimiter": "\\t"},
        {"decimal": ";"},
        {"encoding": "ansi-ish"},
        {"header_line": 0},
        {"columns": "ab"},
        {"columns": ["a", "a"]},
        {"max_record_size": -1},
        {"row_type": int},
    ],
)
def test_a_wrong_option_is_refused_at_once(options):
    with pytest.raises(ConfigurationError, match=next(iter(options))):
        CsvSource("in.csv", **options)
