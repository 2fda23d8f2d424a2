import asyncio
import io
import json
import os
from dataclasses import dataclass
from datetime import date
from decimal import Decimal

import attrs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from npipeline import NPipelineError, PipelineContext, PipelineRunner, documents
from npipeline.connectors import (
    FileFormatError,
    JsonLinesSink,
    JsonLinesSource,
    JsonSink,
    JsonSource,
    RecordTooLargeError,
    RowError,
)

PAIRS = [(JsonLinesSource, JsonLinesSink), (JsonSource, JsonSink)]


@dataclass
class Payment:
    amount: Decimal
    day: date


@attrs.define
class Line:
    count: int


@attrs.define
class Basket:
    lines: list[Line]
    best: Line | None = None


class Trickle(io.BytesIO):
    """Gives a few bytes at a time, so that every token is cut somewhere."""

    def read(self, size):
        return super().read(3)

    read1 = read


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | st.text(max_size=30),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=5,
)


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(st.lists(values, max_size=4), st.sampled_from([None, 2]), st.booleans())
def test_an_array_reads_as_the_json_module_reads_it(read, elements, indent, ascii_only):
    text = json.dumps(elements, indent=indent, ensure_ascii=ascii_only)
    assert read(JsonSource(Trickle(text.encode()), object)) == elements


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_lines_may_have_a_bom_any_line_end_and_gaps(end, read):
    text = f'\ufeff{{"a": "é\u2028"}}{end} {end}{{"a": 2}}'
    assert read(JsonLinesSource(Trickle(text.encode()))) == [{"a": "é\u2028"}, {"a": 2}]


@pytest.mark.parametrize(("source", "sink"), PAIRS)
@pytest.mark.parametrize(
    "row", [Payment(Decimal("0.10"), date(2026, 3, 4)), Basket([Line(1)], Line(2)), {"a": "\ud800"}]
)
def test_rows_read_back(source, sink, row, run, read, tmp_path):
    run([row, row], sink(tmp_path / "out"))
    assert read(source(tmp_path / "out", None if type(row) is dict else type(row))) == [row, row]


def test_a_decimal_field_keeps_every_digit(read, save):
    path = save('{"amount": 0.12345678901234567890123, "day": "2026-03-04"}')
    assert read(JsonLinesSource(path, Payment))[0].amount == Decimal("0.12345678901234567890123")


@pytest.mark.parametrize(("source", "sink"), PAIRS)
def test_loads_and_dumps_get_one_record(source, sink, run, read, tmp_path):
    run([1, 2], sink(tmp_path / "out", dumps=lambda n: b'{"n":%d}' % n))
    rows = read(source(tmp_path / "out", loads=lambda text: {"text": text}))
    assert rows == [{"text": '{"n":1}'}, {"text": '{"n":2}'}]


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        (b'{"a": ', "not JSON"),
        (b"[1]", "not a JSON object"),
        (b'{"a": 1, "a": 2}', "column 'a': this key appears twice"),
        (b'{"a": "\xe9"}', "not UTF-8"),
        (b'{"a": ' + b"9" * 5000 + b"}", "cannot be read"),
        (b"[" * 1_000_000, "nested too deeply"),
    ],
    ids=range(6),
)
def test_a_bad_line_is_dead_lettered_and_the_rest_go_on(raw, message, sift, save):
    path = save(b'{"a": 1}\n\n' + raw + b'\n{"a": 2}\n')
    rows, (letter,) = sift(JsonLinesSource(path))
    assert rows == [{"a": 1}, {"a": 2}]
    text = raw.decode(errors="backslashreplace")
    assert letter.item == {"file": str(path), "line": 3, "raw": text}
    assert message in str(letter.error)


def test_a_bad_element_is_dead_lettered_with_its_first_line(sift, save):
    rows, (letter,) = sift(JsonSource(save('[\n{"count":\n1},\n{\n},\n{"count": 2}]'), Line))
    assert rows == [Line(1), Line(2)]
    assert (letter.item["line"], letter.item["raw"]) == (4, "{\n}")
    assert "column 'count': a value is missing" in str(letter.error)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"a": 1}\n{"a": 2}', "line 1: .*JsonLinesSource"),
        ("", "the file is empty"),
        ('[{"a": 1},\n{"a": 2}', "line 2: .*expecting ',' or ']'"),
        ('[{"a": 1},\n{"a": "x', "line 2: .*unterminated string"),
        ('[{"a":\n\n oops}]', "line 3: .*expecting value"),
        ("[]\n[]", "line 2: .*more after"),
        ("[" * 1_000_000, "nested too deeply"),
        ("[]".encode("utf-16-le"), "encoding="),
    ],
    ids=range(8),
)
def test_a_broken_array_fails_the_run_under_any_policy(content, message, sift, save):
    with pytest.raises(FileFormatError, match=message):
        sift(JsonSource(save(content)))


@pytest.mark.parametrize("source", [JsonLinesSource, JsonSource])
@pytest.mark.parametrize("length", [2000, 5_000_000])
def test_an_oversized_record_is_refused_without_reading_on(source, length, sift):
    file = io.BytesIO(b'[{"a": "' + b"x" * length + b'"}]\n')
    with pytest.raises(RecordTooLargeError, match=r"line 1: .*max_record_size="):
        sift(source(file, max_record_size=1000))
    assert file.tell() < 100_000


@pytest.mark.parametrize(
    ("row", "dumps", "message"),
    [
        ({"a": float("nan")}, None, "cannot be written as JSON"),
        ({"a": object()}, None, "no form as text"),
        ({"a": 1}, lambda row: json.dumps(row, indent=1), "more than one line"),
    ],
)
def test_what_is_not_a_json_line_is_not_written(row, dumps, message, run):
    with pytest.raises(RowError, match=f"row 1: .*{message}"):
        run([row], JsonLinesSink(io.BytesIO(), dumps=dumps))


@pytest.mark.parametrize("stops", [False, True])
async def test_a_quiet_pipe_holds_back_neither_rows_nor_a_stop(stops):
    context, arrived, rows = PipelineContext(), asyncio.Event(), []
    reading, writing = os.pipe()

    def collect(row):
        rows.append(row)
        arrived.set()

    def define(builder, context):
        builder.connect(builder.add_source(JsonLinesSource(source)), builder.add_sink(collect))

    # Not blocking, so that a source which did not wait would fail this test and not hang it.
    os.set_blocking(reading, False)
    with open(reading, "rb") as source, open(writing, "wb", buffering=0) as feeder:
        feeder.write(b'{"a": 1}\n{"a"')
        running = asyncio.create_task(PipelineRunner().run_async(define, context))
        await asyncio.wait_for(arrived.wait(), 10)
        if stops:
            context.request_stop()
        else:
            feeder.write(b": 2}")
            feeder.close()
        report = await running
    assert (report.stopped, rows) == (stops, [{"a": 1}] if stops else [{"a": 1}, {"a": 2}])


def test_an_open_file_gets_each_row_at_once():
    raw, seen = io.BytesIO(), []

    async def rows():
        yield {"a": 1}
        for _ in range(20):
            await asyncio.sleep(0)
        seen.append(raw.getvalue())

    sink = JsonLinesSink(io.BufferedWriter(raw))
    PipelineRunner().run(lambda b, _: b.connect(b.add_source(rows), b.add_sink(sink)))
    assert seen == [b'{"a": 1}\n']


def test_the_errors_of_another_parser_read_like_the_sources_own(sift, save):
    path = save('{}\noops\n{"$date": "x"}\n')
    _, [syntax, date] = sift(JsonLinesSource(path, loads=documents.loads))
    assert "line 2: not JSON: Expecting value at character 1. Put one" in str(syntax.error)
    assert str(date.error).endswith('Write it like "2024-02-29T13:45:30Z".')


@pytest.mark.parametrize("options", [{}, {"row_type": dict[str, int]}, {"max_record_size": 12}])
@pytest.mark.parametrize("text", ['[{"a": 1}, {"a": 2}]', '[\n{"a": 1}\n]', ' [{"a": 1},\n{}]'])
def test_an_array_given_to_the_source_of_lines_names_the_right_source(text, options, read, save):
    with pytest.raises(NPipelineError, match=r"line 1.*use JsonSource"):
        read(JsonLinesSource(save(text, "in.json"), **options))
