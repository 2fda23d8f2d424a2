"""CSV and JSON jobs that crash at any row, and go on from their checkpoint."""

import json
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from decimal import Decimal

import pytest

from npipeline import (
    Checkpoint,
    CheckpointError,
    InMemoryDeadLetterSink,
    NPipelineError,
    PipelineContext,
    PipelineExecutionError,
    PipelineRunner,
    Position,
    ResiliencePolicyBuilder,
)
from npipeline.connectors import (
    CsvSink,
    CsvSource,
    JsonLinesSink,
    JsonLinesSource,
    JsonSink,
    JsonSource,
    RowError,
)
from npipeline.extend import Job
from npipeline.extend.checkpoints import MemoryStore

SET_ASIDE = ResiliencePolicyBuilder().on(RowError).dead_letter().build()


class Crash(BaseException):
    pass


@dataclass
class Sale:
    name: str
    price: Decimal
    day: date


def run_job(store, source, sink, *, crash_at=None, letters=None):
    """Crashes when this run meets its row number `crash_at`."""
    seen = []

    def count(row):
        seen.append(row)
        if len(seen) == crash_at:
            raise Crash
        return row

    def job(builder, context):
        builder.connect(
            builder.add_source(source, "read", policy=SET_ASIDE if letters else None),
            builder.add_transform(count),
            builder.add_sink(sink, "save"),
        )

    checkpoint = Checkpoint(store, name="job", every_items=1)
    PipelineRunner().run(job, PipelineContext(checkpoint=checkpoint, dead_letter_sink=letters))
    return seen


async def read_on(source, state, count=None):
    """The next rows, with bad ones as text, and the state after them as a store would return it."""
    await source.join_job(Job("job", "id", "read", state is not None, False), state)
    stream, rows = source.open_stream(PipelineContext()), []
    for row in stream:
        rows.append(f"{row.item} {row.error}" if hasattr(row, "error") else row)
        if len(rows) == count:
            break
    state = json.loads(json.dumps(source.snapshot()))
    stream.close()
    return rows, state


SALES = (
    "sep=;\nSales ü\n\nName;Price;Day;\n"
    "Zoë;1,50 €;02/04/2026;\n\n"
    '"two\nlines";1.234;15/04/2026;\n'
    '"open;3;2026-01-01;\n'
    "b;$4;03/04/2026;\n"
    "§;5 €;05/04/2026;x\n"
    "short"
)
LINES = '{"a": "ü"}\n\n oops\n{"a": "§"}\n[]'
ARRAY = '{"x": ["ü"],\n"r": [{"a": "ü"},\n 7, {"a":\n"§"},\n8],\n"y": 1}'
FILES = {
    "typed csv": (SALES, lambda path, **options: CsvSource(path, Sale, **options), 6),
    "csv": (SALES, lambda path, **options: CsvSource(path, header_line=4, **options), 6),
    "lines": (LINES, JsonLinesSource, 4),
    "array": (ARRAY, lambda path, **options: JsonSource(path, records="r", **options), 4),
}


@pytest.mark.parametrize("kind", FILES)
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
async def test_a_source_goes_on_after_every_row(kind, end, encoding, save):
    content, make, count = FILES[kind]
    path = save(content.replace("\n", end).encode(encoding))
    options = {"encoding": "cp1252"} if encoding == "cp1252" else {}
    expected, _ = await read_on(make(path, **options), None)
    assert len(expected) == count
    state = None
    for row in [*expected, None]:
        rows, state = await read_on(make(path, **options), state, 1)
        assert rows == ([row] if row else [])


@pytest.mark.parametrize("source", [CsvSource, JsonLinesSource, JsonSource])
async def test_the_place_is_right_far_into_a_file(source, save):
    rows = [{"n": str(number), "text": "é🙂" * 30} for number in range(1000)]
    lines = [json.dumps(row, ensure_ascii=False) for row in rows]
    content = {
        CsvSource: "n,text\r\n" + "".join(f"{row['n']},{row['text']}\r\n" for row in rows),
        JsonLinesSource: "\r\n".join(lines),
        JsonSource: "[" + ",\r\n".join(lines) + "]",
    }[source]
    path = save(content)
    _, state = await read_on(source(path), None, 900)
    assert (await read_on(source(path), state))[0] == rows[900:]


@pytest.mark.parametrize(("last", "added"), [("", "\r\n"), ("\r", "\n"), ("\r", ""), ("\n", "")])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
async def test_rows_added_after_the_last_have_the_right_line(last, added, encoding, save):
    _, state = await read_on(CsvSource(save(f"a,b\n1,2{last}".encode(encoding))), None)
    path = save(f"a,b\n1,2{last}{added}bad\n".encode(encoding))
    (bad,), _ = await read_on(CsvSource(path), state)
    assert "line 3:" in bad


@pytest.mark.parametrize("content", ["a,c\n1,2", "a,b\n9,2", "a,b\n1,23", "a,b\n"])
async def test_a_change_in_what_was_read_is_refused(content, save):
    _, state = await read_on(CsvSource(save("a,b\n1,2")), None)
    with pytest.raises(CheckpointError, match="has changed"):
        await read_on(CsvSource(save(content)), state)


async def test_a_resume_within_the_first_rows_can_still_settle_the_dates(save):
    path = save("name,price,day\na,1,2026-01-01\nb,1,02/04/2026\nc,1,15/04/2026\n")
    _, state = await read_on(CsvSource(path, Sale), None, 1)
    rows, _ = await read_on(CsvSource(path, Sale), state)
    assert [row.day.day for row in rows] == [2, 15]


async def test_what_later_rows_taught_survives_a_resume(save):
    path = save("name,price,day\na,1,2026-01-01\nb,$1,15/04/2026\nc,1,02/04/2026\nd,€1,2026-01-01")
    _, state = await read_on(CsvSource(path, Sale), None, 2)
    (row, bad), _ = await read_on(CsvSource(path, Sale), state)
    assert row.day == date(2026, 4, 2)
    assert "the currency is €" in bad


def test_another_list_cannot_be_resumed(save):
    store, path = MemoryStore(), save(ARRAY)
    with pytest.raises(Crash):
        run_job(store, JsonSource(path, object, records="r"), id, crash_at=3)
    with pytest.raises(CheckpointError, match="'read'"):
        run_job(store, JsonSource(path, object, records="x"), id)


def test_an_encoding_with_shift_states_is_refused(save):
    with pytest.raises(NPipelineError, match="iso2022_jp cannot be read from the middle"):
        run_job(MemoryStore(), CsvSource(save("a\n1\n"), encoding="iso2022_jp"), id)


@pytest.mark.parametrize(
    ("content", "options"), [("Zoë", {}), ("Zoë".encode("cp1252"), {"encoding": "cp1252"})]
)
def test_a_failed_job_goes_on_once_the_row_or_the_option_is_mended(
    content, options, save, tmp_path
):
    store, out = MemoryStore(), tmp_path / "out.csv"
    with pytest.raises(PipelineExecutionError, match="line 4"):
        run_job(store, CsvSource(save(b"a\n1\n2\nZo\xeb\n")), CsvSink(out))
    path = save(b"a\n1\n2\n" + (content if options else content.encode()) + b"\n4\n")
    seen = run_job(store, CsvSource(path, **options), CsvSink(out))
    assert {"a": "1"} not in seen
    assert out.read_text("utf-8").split() == ["a", "1", "2", "Zoë", "4"]


ROWS = [{}, {"a": "1"}, {"b": "ü", "a": "2"}, {"c": "x\ny"}, {"a": "5"}]
SINKS = {
    "csv": CsvSink,
    "csv with columns": lambda path: CsvSink(path, columns=["c", "b", "a"], encoding="utf-16"),
    "lines": JsonLinesSink,
    "array": JsonSink,
}


@pytest.mark.parametrize("kind", SINKS)
@pytest.mark.parametrize("crash_at", [1, 2, 4])
def test_a_job_that_keeps_crashing_writes_the_same_file(kind, crash_at, run, save, tmp_path):
    run(ROWS, SINKS[kind](tmp_path / "expected"))
    path = save("oops\n" + "".join(json.dumps(row) + "\n" for row in ROWS) + "oops")
    store, letters, crashes = MemoryStore(), InMemoryDeadLetterSink(), 0
    for planned in (crash_at, 2, 2, None):
        with suppress(Crash):
            sink = SINKS[kind](tmp_path / "out")
            run_job(store, JsonLinesSource(path), sink, crash_at=planned, letters=letters)
            break
        crashes += 1
    assert crashes >= 2
    assert (tmp_path / "out").read_bytes() == (tmp_path / "expected").read_bytes()
    assert [letter.item["line"] for letter in letters.letters] == [1, 7]


@pytest.mark.parametrize("options", [{"delimiter": ";"}, {"columns": ["a", "b", "c", "d"]}])
def test_a_draft_is_not_continued_in_another_form(options, tmp_path):
    store, path, columns = MemoryStore(), tmp_path / "out", {"columns": ["a", "b", "c"]}
    with pytest.raises(Crash):
        run_job(store, ROWS, CsvSink(path, **columns), crash_at=4)
    with pytest.raises(CheckpointError, match="was begun with other columns, or another"):
        run_job(store, ROWS, CsvSink(path, **columns | options))


@pytest.mark.parametrize(("sink", "source"), [(CsvSink, CsvSource), (JsonSink, JsonSource)])
def test_each_part_is_a_whole_file(sink, source, read, tmp_path):
    store, rows = MemoryStore(), [{"a": str(number)} for number in range(5)]
    with pytest.raises(Crash):
        run_job(store, rows, sink(tmp_path / "{part}.out"), crash_at=4)
    assert list(tmp_path.glob("*.out"))
    run_job(store, rows, sink(tmp_path / "{part}.out"))
    assert [row for part in sorted(tmp_path.glob("*.out")) for row in read(source(part))] == rows


def feed(*rows):
    def source(*, position):
        yield from rows
        yield Position((position or 0) + 1)

    return source


@pytest.mark.parametrize(
    ("sink", "old", "new", "encoding"),
    [
        (CsvSink, "b,'=c,a\r\n1,2,3\r\n", "5,,4\r\n", "utf-8"),
        (CsvSink, "\ufeffa,b\n1,2", "\r\n4,5\r\n", "utf-8"),
        (CsvSink, "\ufeffa,b\r\n", "4,5\r\n", "utf-16-be"),
        (JsonLinesSink, '{"a": 1}\n', '{"a": 4, "b": 5}\n', "utf-8"),
        (JsonLinesSink, '{"a": 1}', '\n{"a": 4, "b": 5}\n', "utf-8"),
    ],
)
def test_the_next_job_adds_to_the_file_in_its_form(sink, old, new, encoding, tmp_path):
    store, path = MemoryStore(), tmp_path / "out"
    run_job(store, feed(), sink(path))
    path.write_bytes(old.encode(encoding))
    run_job(store, feed({"a": 4, "b": 5}), sink(path))
    assert path.read_bytes().decode(encoding) == old + new


def test_a_job_with_no_rows_leaves_nothing_before_the_header(tmp_path):
    store, path = MemoryStore(), tmp_path / "out"
    for rows in ([], [{"a": 1}], [], [{"a": 2}]):
        run_job(store, feed(*rows), CsvSink(path, encoding="utf-8-sig"))
    assert path.read_bytes() == "a\r\n1\r\n2\r\n".encode("utf-8-sig")


@pytest.mark.parametrize(
    ("sink", "old", "message"),
    [
        (lambda path: CsvSink(path, columns=["a"]), b"b\n1\n", "no column 'a'"),
        (CsvSink, b"a,a\n", "no readable header"),
        (JsonLinesSink, "{}\n".encode("utf-16"), "not JSON Lines in UTF-8"),
        (JsonLinesSink, b'[\n{"a": 1}\n]\n', "not JSON Lines in UTF-8"),
    ],
)
def test_a_file_that_rows_do_not_fit_is_left_alone(sink, old, message, tmp_path):
    store, path = MemoryStore(), tmp_path / "out"
    run_job(store, feed(), sink(path))
    path.write_bytes(old)
    with pytest.raises(CheckpointError, match=message):
        run_job(store, feed({"a": 1}), sink(path))
    assert path.read_bytes() == old
