"""Encodings, quotes and headers of CSV files, and round trips against the csv module."""

import codecs
import csv
import io
from dataclasses import dataclass, make_dataclass

import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from npipeline import ConfigurationError
from npipeline.connectors import CsvSink, CsvSource, FileFormatError, RowError

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=80)


@dataclass
class Note:
    id: int
    text: str


@pytest.mark.parametrize("real", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("said", ["utf-8", "cp1252", "utf-16"])
def test_a_byte_order_mark_decides_the_encoding(real, said, read, save):
    path = save("\ufeffid\ttext\r\n1\tZoë 🙂\r\n".encode(real))
    assert read(CsvSource(path, encoding=said)) == [{"id": "1", "text": "Zoë 🙂"}]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32", "cp1252", "shift_jis"])
def test_an_encoding_reads_back(encoding, run, read, tmp_path):
    rows = [Note(1, "§"), Note(2, "b")]
    run(rows, CsvSink(tmp_path / "a.csv", encoding=encoding))
    assert (tmp_path / "a.csv").read_bytes() == "id,text\r\n1,§\r\n2,b\r\n".encode(encoding)
    assert read(CsvSource(tmp_path / "a.csv", Note, encoding=encoding)) == rows


def test_a_bad_byte_is_named_by_the_encoding_that_the_mark_gave(sift, save):
    _, (letter,) = sift(CsvSource(save(codecs.BOM_UTF8 + b"a\n\xe9\n"), encoding="cp1252"))
    assert "not UTF-8" in str(letter.error)


STRAY = 'id\ttext\n1\t"so it began\n2\tplain\n\n3\tshelf 12"\n4\tlast\n'


@pytest.mark.parametrize("row_type", [None, Note])
def test_rows_between_stray_quotes_are_one_bad_row(row_type, sift, save):
    rows, (letter,) = sift(CsvSource(save(STRAY), row_type))
    assert len(rows) == 1
    assert letter.item["raw"] == '1\t"so it began\n2\tplain\n\n3\tshelf 12"'
    assert "line 2: a quoted cell runs on to line 5" in str(letter.error)
    assert "quote=None" in str(letter.error)


def test_quote_says_what_stray_quotes_are(read, save):
    texts = [row.text for row in read(CsvSource(save(STRAY), Note, quote=None))]
    assert texts == ['"so it began', "plain", 'shelf 12"', "last"]
    assert [row.id for row in read(CsvSource(save(STRAY), Note, quote='"'))] == [1, 4]


def test_a_stray_quote_in_the_header_stops_the_file(read, save):
    with pytest.raises(FileFormatError, match=r"line 1: .*quote=None"):
        read(CsvSource(save('id\t"text\n1\t12"\n2\tx\n')))


@pytest.mark.parametrize("text", ["two\nlines", "code:\n\tindented\nend", "a\nb\tc"])
def test_a_real_cell_of_several_lines_reads_back(text, run, read, tmp_path):
    run([Note(1, text)], CsvSink(tmp_path / "a.tsv", delimiter="\t"))
    assert read(CsvSource(tmp_path / "a.tsv", Note)) == [Note(1, text)]


@pytest.mark.parametrize(
    ("content", "options", "text"),
    [
        ("id,text\n1,' a;b,''c'''\n", {"quote": "'"}, " a;b,'c'"),
        ('id,text\n1," say \\"hi\\" "\n', {"escape": "\\"}, ' say "hi" '),
        ('x,id,text\n"\\",",1," a "\n', {"escape": "\\"}, " a "),
        ("id|text\n1|a\\|b\\\nc\n", {"quote": None, "escape": "\\"}, "a|b\nc"),
    ],
)
def test_other_quotes_and_escapes(content, options, text, read, save):
    assert read(CsvSource(save(content), Note, **options)) == [Note(1, text)]


@pytest.mark.parametrize("connector", [CsvSource, CsvSink])
@pytest.mark.parametrize(
    "options", [{"quote": ""}, {"escape": "\\\\"}, {"escape": '"'}, {"delimiter": '"'}]
)
def test_marks_must_be_distinct_characters(connector, options):
    with pytest.raises(ConfigurationError, match=f"{next(iter(options))} must be one character"):
        connector("a.csv", **options)


@pytest.mark.parametrize("row", [{"a": "x,y"}, {"a": "x\ny"}, {"a": None}])
def test_without_quotes_a_row_that_would_change_is_refused(row, run):
    with pytest.raises(RowError, match=r"row 1.*quote="):
        run([row], CsvSink(io.BytesIO(), quote=None))


@pytest.mark.parametrize(
    "title",
    [
        "Pupils,,\n",
        ",Pupils,\n",
        ",,Pupils\n",
        "Exported,today,\n",
        "Pupils,,\nby region,,\n,,\n",
        "# Pupils\n# by region\n",
    ],
)
def test_a_title_is_never_the_header_of_an_untyped_file(title, read, save):
    path = save(title + "Region,Year,Pupils\nNorth,2025,10\nSouth,2025,12\n")
    with pytest.raises(FileFormatError, match=r"line 1: .*title.*header_line="):
        read(CsvSource(path))
    rows = read(CsvSource(path, header_line=title.count("\n") + 1))
    assert rows[0] == {"Region": "North", "Year": "2025", "Pupils": "10"}


def test_a_sparse_header_can_be_insisted_on(read, save):
    rows = read(CsvSource(save(",,n\na,b,1\n"), header_line=1))
    assert rows == [{"column_1": "a", "column_2": "b", "n": "1"}]


@pytest.mark.parametrize(
    "content",
    [
        b"id,x,text,x\n1,p,a,q\n",
        b",id,,text,,\n0,1,p,a,q,r\n",
        b"column_2,,id,text\np,q,1,a\n",
        b"ID,Text,text,id\n9,no,a,1\n",
        b"id,text,Stra\xdfe\n1,a,K\xf6ln\n",
    ],
)
def test_columns_that_nobody_asked_for_refuse_nothing(content, read, save):
    assert read(CsvSource(save(content), Note)) == [Note(1, "a")]


def test_text_pushed_under_an_unnamed_end_is_still_a_bad_row(sift, save):
    rows, (letter,) = sift(CsvSource(save("id,text,\n1,a\n2,Lee, Jo\n3,c\n"), Note))
    assert ([row.id for row in rows], letter.item["line"]) == ([1, 3], 3)


@pytest.mark.parametrize(
    ("content", "fields", "message"),
    [
        (b"ID,Id\n1,2\n", [("id", int)], "column 2: the header 'Id' is a duplicate"),
        (b"A B\n1\n", [("ab", int), ("a_b", int)], "'A B' could mean 'ab' or 'a_b'"),
        (b"id,gr\xf6\xdfe\n1,2\n", [("id", int), ("größe", int, 0)], "column 2: .*not UTF-8"),
    ],
)
def test_a_header_that_leaves_a_field_in_doubt_is_refused(content, fields, message, read, save):
    with pytest.raises(FileFormatError, match=message):
        read(CsvSource(save(content), make_dataclass("Row", fields)))


def test_a_model_that_keeps_extras_asks_for_every_column(read, save):
    class Open(pydantic.BaseModel, extra="allow"):
        id: int

    with pytest.raises(FileFormatError, match=r"column 3: .*duplicate"):
        read(CsvSource(save("id,x,x\n1,2,3\n"), Open))


def test_an_untyped_sink_has_the_columns_of_all_its_first_rows(run, tmp_path):
    rows = [{}, {"id": 1}, {"note": "x", "id": 2}, {"id": None}]
    run(rows, CsvSink(tmp_path / "a.csv"))
    assert (tmp_path / "a.csv").read_bytes() == b'id,note\r\n"",""\r\n1,\r\n2,x\r\n"",""\r\n'
    run([{}], CsvSink(tmp_path / "a.csv"))
    assert (tmp_path / "a.csv").read_bytes() == b"\r\n\r\n"


def test_the_columns_are_fixed_by_row_20000(run):
    file, early = io.BytesIO(), [{"a": 1}] * 19_999
    run([early, {"b": 2}, {"b": 3}], CsvSink(file))
    assert file.getvalue() == b"a,b\r\n" + b"1,\r\n" * 19_999 + b",2\r\n,3\r\n"
    with pytest.raises(RowError, match=r"row 20001, column 'b': .*columns="):
        run([early, {"a": 1}, {"b": 2}], CsvSink(io.BytesIO()))


def test_a_column_that_cannot_be_encoded_is_refused_at_once():
    with pytest.raises(ConfigurationError, match="cannot be written as ascii"):
        CsvSink("a.csv", columns=["é"], encoding="ascii")


tables = st.lists(
    st.tuples(st.text("\"'\\,;\t|\r\n é🙂\u2028=a", max_size=5), st.sampled_from("xy")), max_size=4
).map(lambda rows: [{"a": text, "b": last} for text, last in rows])
dialects = st.fixed_dictionaries(
    {"delimiter": st.sampled_from(",;\t|"), "encoding": st.sampled_from(["utf-8", "utf-16"])}
).flatmap(
    lambda base: st.sampled_from([('"', None), ("'", None), ('"', "\\"), (None, "\\")]).map(
        lambda marks: base | {"quote": marks[0], "escape": marks[1]}
    )
)


def for_the_csv_module(dialect):
    quoting = csv.QUOTE_MINIMAL if dialect["quote"] else csv.QUOTE_NONE
    marks = {"quotechar": dialect["quote"], "escapechar": dialect["escape"]}
    return {"delimiter": dialect["delimiter"], "quoting": quoting, **marks}


@seeded
@given(tables, dialects)
def test_what_the_csv_module_writes_is_read(read, rows, dialect):
    out = io.StringIO()
    writer = csv.DictWriter(out, ["a", "b"], **for_the_csv_module(dialect))
    writer.writeheader()
    writer.writerows(rows)
    file = io.BytesIO(out.getvalue().encode(dialect["encoding"]))
    assert read(CsvSource(file, unescape_formulas=False, **dialect)) == rows


@seeded
@given(tables, dialects)
def test_what_is_written_is_read_by_the_csv_module_and_the_source(run, read, rows, dialect):
    file = io.BytesIO()
    run(rows, CsvSink(file, escape_formulas=False, **dialect))
    text = io.StringIO(file.getvalue().decode(dialect["encoding"]), newline="")
    assert list(csv.DictReader(text, **for_the_csv_module(dialect))) == rows
    assert read(CsvSource(io.BytesIO(file.getvalue()), unescape_formulas=False, **dialect)) == rows
