import io
import traceback
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from enum import Enum
from uuid import UUID

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from npipeline import ConfigurationError
from npipeline.connectors import FileFormatError, ParquetSink, ParquetSource, RowError


class Colour(Enum):
    RED = "red"


@dataclass
class Point:
    x: int


@dataclass
class Reading:
    key: UUID
    colour: Colour
    amount: Decimal | None
    day: date | None
    seen: datetime | None
    points: list[Point]
    counts: dict[str, int]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "out.parquet"


def test_a_class_gives_the_types_whatever_the_first_rows_hold(run, read, path):
    rows = [
        Reading(UUID(int=1), Colour.RED, None, None, None, [], {}),
        Reading(
            UUID(int=2),
            Colour.RED,
            Decimal("12345.678"),
            date(2026, 3, 4),
            datetime(2026, 3, 4, 5, 6),
            [Point(1)],
            {"a": 1},
        ),
    ]
    run(rows, ParquetSink(path, row_group_size=1))
    assert pq.read_metadata(path).num_row_groups == 2
    assert pq.read_schema(path).field("day").type == pa.date32()
    assert read(ParquetSource(path, Reading)) == rows


@pytest.mark.usefixtures("short_sample")
def test_inferred_types_leave_room_for_later_rows(run, read, path):
    east = timezone(timedelta(hours=2))
    rows = [
        {"n": 1.5, "in": {"d": [Decimal("1.5")]}, "t": datetime(2026, 1, 1, tzinfo=east)},
        {"n": 2, "in": {"d": [Decimal("1000.125")]}, "t": datetime(2026, 1, 1, tzinfo=UTC)},
    ]
    run(rows, ParquetSink(path, row_group_size=1))
    assert read(ParquetSource(path)) == rows


@pytest.mark.parametrize("group_size", [1, 100])
@pytest.mark.parametrize(
    ("first", "second"),
    [
        (1, "x"),
        (1, 2**70),
        (0.5, 2**53 + 1),
        ("x", b"x"),
        (date(2026, 1, 1), datetime(2026, 1, 1, 12)),
        (datetime(2026, 1, 1), datetime(2026, 1, 1, tzinfo=UTC)),
        (Decimal(1), Decimal(1) / 3),
        (["a"], "abc"),
    ],
)
@pytest.mark.usefixtures("short_sample")
def test_a_value_is_never_changed_to_fit(first, second, group_size, run, path):
    with pytest.raises(RowError, match=r"row \d, column 'v': .*schema="):
        run([{"v": first}, {"v": second}], ParquetSink(path, row_group_size=group_size))
    assert not path.exists()


@pytest.mark.parametrize(("first", "later"), [(1, 1.5), ({"a": 1}, {"a": 1, "b": 2}), (None, 1)])
def test_a_later_row_group_cannot_lose_data_to_the_first_ones_types(first, later, run, path):
    with pytest.raises(RowError, match="row 20001, column 'v'"):
        run([[{"v": first}] * 20_000, {"v": later}], ParquetSink(path))


def test_the_first_rows_give_the_columns(run, read, path):
    rows = [{}, {"a": 1}, {"b": "x"}, {"b": "y", "a": 2}, {"a": 3, "c": 4}]
    run(rows, ParquetSink(path))
    assert read(ParquetSource(path)) == [dict.fromkeys("abc") | row for row in rows]
    with pytest.raises(RowError, match="row 1, column 'a'"):
        run(rows[1:], ParquetSink(path, Point))


def test_small_row_groups_do_not_settle_the_columns_sooner(run, path):
    early = [{"a": 1}] * 19_999
    run([early, {"a": 1.5, "b": "x"}, {"a": 2}], ParquetSink(path, row_group_size=5000))
    assert pq.read_table(path).slice(19_999).to_pydict() == {"a": [1.5, 2], "b": ["x", None]}
    assert pq.read_metadata(path).num_row_groups == 5
    with pytest.raises(RowError, match="row 20001, column 'b'"):
        run([early, {"a": 1}, {"b": "x"}], ParquetSink(path, row_group_size=5000))


def test_very_large_rows_are_not_held_beyond_their_row_group(run, path):
    rows = [{"a": {"nested": [bytes(17 * 2**20)]}} for _ in range(2)]
    with pytest.raises(RowError, match="row 3, column 'b'"):
        run([*rows, {"b": 1}], ParquetSink(path, row_group_size=1))


def test_rows_with_no_columns_keep_their_number(run, read, path, tmp_path):
    run([{}, {}], ParquetSink(path))
    run(ParquetSource(path), ParquetSink(tmp_path / "copy"))
    assert read(ParquetSource(tmp_path / "copy")) == [{}, {}]
    run([{"empty": None}], ParquetSink(path))
    assert read(ParquetSource(path)) == [{"empty": None}]


@pytest.mark.parametrize(
    "values",
    [[{}, {}], [[{}], []], [{"in": {}}], [{1: "a"}, {2: "b"}], [{f"k{n}": n} for n in range(1001)]],
)
def test_dicts_that_are_no_records_become_maps(values, run, read, path):
    rows = [{"v": value} for value in values]
    run(rows, ParquetSink(path))
    assert read(ParquetSource(path)) == rows


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{1: 1}], "named by an int"),
        ([{"a": None}, {"a": object()}], "row 2, column 'a': an object has no Parquet type"),
        ([{f"k{n}": 1} for n in range(1002)], "more than 1,000 columns"),
    ],
)
def test_rows_that_make_no_table_are_refused(rows, message, run, path):
    with pytest.raises(RowError, match=message):
        run(rows, ParquetSink(path))


def test_numpy_numbers_are_numbers(run, read, path):
    numpy = pytest.importorskip("numpy")
    run([{"n": numpy.int32(1), "v": numpy.array([0.5, 2])}], ParquetSink(path))
    assert read(ParquetSource(path)) == [{"n": 1, "v": [0.5, 2.0]}]


def test_a_message_shows_no_value(run, path):
    for rows in ([{"v": 1}, {"v": "4111"}], [{"v": {"a": [1]}}, {"v": {"a": ["4111"]}}]):
        with pytest.raises(RowError) as caught:
            run(rows, ParquetSink(path))
        assert "4111" not in "".join(traceback.format_exception(caught.value, limit=0))


def test_a_nested_value_that_the_schema_requires_cannot_be_missing(run, path):
    schema = pa.schema({"v": pa.struct([pa.field("a", pa.int64(), nullable=False)])})
    with pytest.raises(RowError, match="row 3, column 'v'"):
        run([{"v": {"a": 1}}, {"v": None}, {"v": {}}], ParquetSink(path, schema=schema))


def test_a_schema_is_kept_to(run, path):
    schema = pa.schema([pa.field("a", pa.int8(), nullable=False), ("b", pa.float32())])
    run([{"a": 1}, {"a": 2, "b": 0.1}], ParquetSink(path, schema=schema, compression="zstd"))
    assert pq.read_schema(path) == schema
    with pytest.raises(RowError, match="column 'a': None"):
        run([{"b": 1.0}], ParquetSink(path, schema=schema))


def test_no_rows_still_give_the_columns(run, path):
    run([], ParquetSink(path, Point))
    assert pq.read_schema(path) == pa.schema({"x": pa.int64()})


def test_a_bad_row_is_dead_lettered_with_its_number(sift, path):
    pq.write_table(pa.table({"x": [1, None, 3]}), path)
    rows, (letter,) = sift(ParquetSource(path, Point, batch_size=1))
    assert rows == [Point(1), Point(3)]
    assert letter.item == {"file": str(path), "row": 2, "raw": {"x": None}}


def test_a_damaged_file_is_refused(run, read, path):
    run([{"a": "some text"}], ParquetSink(path, compression="none"))
    whole = path.read_bytes()
    for content in (b"a,b\n1,2\n", whole[:-9], whole.replace(b"some text", b"some next", 1)):
        with pytest.raises(FileFormatError, match="cannot be read as Parquet"):
            read(ParquetSource(io.BytesIO(content)))


def test_duplicate_columns_are_refused(read, path):
    pq.write_table(pa.table([[1], [2]], names=["a", "a"]), path)
    with pytest.raises(FileFormatError, match="duplicate columns"):
        read(ParquetSource(path))


def test_the_storages_own_error_reaches_the_policy(read):
    class Flaky(io.BytesIO):
        def read(self, *_):
            raise ConnectionResetError

    with pytest.raises(ConnectionResetError):
        read(ParquetSource(Flaky(b"x" * 100)))


@pytest.mark.parametrize("options", [{"schema": {"a": int}}, {"compression": "zip"}])
def test_a_wrong_option_is_refused_at_once(options):
    with pytest.raises(ConfigurationError, match=next(iter(options))):
        ParquetSink("out.parquet", **options)
