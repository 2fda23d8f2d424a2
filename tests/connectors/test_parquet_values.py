"""A value arrives as it was stored, or its row is refused. pyarrow is the reference."""

import copy
import pickle
import random
import subprocess
import sys
from dataclasses import InitVar, dataclass
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal

import attrs
import pyarrow as pa
import pyarrow.parquet as pq
import pydantic
import pytest

from npipeline.connectors import CsvSink, ParquetSink, ParquetSource, RecordTooLargeError, RowError

DAY = 86_400
LEAVES = {
    pa.bool_(): lambda rng: rng.random() < 0.5,
    pa.int8(): lambda rng: rng.randrange(-128, 128),
    pa.uint64(): lambda rng: rng.getrandbits(64),
    pa.float32(): lambda rng: rng.choice([rng.random(), float("inf"), -0.0]),
    pa.float64(): lambda rng: rng.uniform(-1e300, 1e300),
    pa.string(): lambda rng: "".join(rng.choices("a\0é\n😀", k=rng.randrange(4))),
    pa.large_string(): lambda rng: str(rng.random()),
    pa.binary(): lambda rng: rng.randbytes(rng.randrange(4)),
    pa.binary(2): lambda rng: rng.randbytes(2),
    pa.decimal128(7, 2): lambda rng: Decimal(rng.randrange(-9999, 9999)).scaleb(-2),
    pa.decimal256(60, 30): lambda rng: Decimal(f"{rng.getrandbits(150)}e-30"),
    pa.date32(): lambda rng: rng.randrange(-700_000, 2_900_000),
    pa.time32("ms"): lambda rng: rng.randrange(DAY * 10**3),
    pa.time64("ns"): lambda rng: rng.randrange(DAY * 10**9),
    pa.timestamp("ms"): lambda rng: rng.randrange(-(10**13), 10**14),
    pa.timestamp("us", "+05:30"): lambda rng: rng.randrange(-(10**16), 10**17),
    pa.timestamp("ns"): lambda rng: rng.randrange(-(2**63), 2**63),
    pa.timestamp("ns", "Europe/Berlin"): lambda rng: rng.randrange(2**61),
    pa.duration("ns"): lambda rng: rng.randrange(-(2**63), 2**63),
    pa.duration("s"): lambda rng: rng.randrange(-(10**9), 10**9),
}


def draw_type(rng, depth=2):
    """An Arrow type, and a function that draws its values."""
    shape = rng.choice(["leaf", "leaf", "list", "struct", "map"]) if depth else "leaf"
    if shape == "leaf":
        kind, leaf = rng.choice([*LEAVES.items()])
        return kind, lambda: None if rng.random() < 0.2 else leaf(rng)
    inner, value = draw_type(rng, depth - 1)
    key, spell = rng.choice([(pa.string(), str), (pa.int32(), int)])
    kind, draw = {
        "list": (pa.list_(inner), lambda: [value() for _ in range(rng.randrange(3))]),
        "struct": (pa.struct({"a": inner, "b": inner}), lambda: {"a": value(), "b": value()}),
        "map": (
            pa.map_(key, inner),
            lambda: [(spell(n), value()) for n in range(rng.randrange(3))],
        ),
    }[shape]
    return kind, lambda: None if rng.random() < 0.2 else draw()


@pytest.fixture
def original(tmp_path):
    return tmp_path / "in.parquet"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "out.parquet"


@pytest.mark.parametrize("seed", range(25))
@pytest.mark.usefixtures("short_sample")
def test_an_untyped_copy_keeps_every_type_and_value(seed, run, original, path):
    rng = random.Random(seed)
    columns = [draw_type(rng) for _ in range(8)]
    arrays = [pa.array([draw() for _ in range(12)], kind) for kind, draw in columns]
    pq.write_table(pa.table(arrays, names=[*"abcdefgh"]), original, row_group_size=5)
    run(
        ParquetSource(original, batch_size=3), ParquetSink(path, row_group_size=rng.choice([1, 99]))
    )
    assert pq.read_table(path).equals(pq.read_table(original))


@pytest.mark.parametrize("seed", range(10))
def test_rows_keep_their_values_with_no_source_to_give_the_types(seed, run, read, original, path):
    rng = random.Random(seed)
    kinds = [kind for kind in LEAVES if kind not in (pa.uint64(), pa.decimal256(60, 30))]
    table = pa.table({str(k): pa.array([LEAVES[k](rng) for _ in range(5)], k) for k in kinds})
    pq.write_table(table, original)
    run(read(ParquetSource(original)), ParquetSink(path))
    assert pq.read_table(path).cast(table.schema).equals(table)


def test_columns_that_a_copy_keeps_as_they_are(run, original, path):
    table = pa.table(
        {
            "category": pa.array(["a", None, "a"]).dictionary_encode(),
            "key": pa.array([b"0123456789abcdef", None, None], pa.uuid()),
            "pair": pa.array([[1, 2]] * 3, pa.list_(pa.int16(), 2)),
            "nothing": pa.nulls(3, pa.int16()),
        }
    ).append_column(pa.field("required", pa.int8(), nullable=False), pa.array([1, 2, 3], pa.int8()))
    for content in (table, table.slice(0, 0)):
        pq.write_table(content, original)
        run(ParquetSource(original), ParquetSink(path))
        assert pq.read_table(path).equals(pq.read_table(original))


@pytest.mark.parametrize("group_size", [1, 99])
@pytest.mark.parametrize("name", ["out.parquet", "out.parquet.gz"])
@pytest.mark.usefixtures("short_sample")
def test_a_sources_type_never_narrows_what_a_transform_makes(
    group_size, name, run, read, original, tmp_path
):
    def grow(row):
        return {"n": row["n"] ** 9, "f": row["f"] + (row["n"] - 1) / 10, "s": len(row["s"])}

    fields = {"n": pa.int8(), "f": pa.float32(), "s": pa.string()}
    rows = [{"n": n, "f": 0.5, "s": "abc"} for n in (1, 1, 9, 1)]
    pq.write_table(pa.Table.from_pylist(rows, pa.schema(fields)), original)
    run(ParquetSource(original), ParquetSink(tmp_path / name, row_group_size=group_size), via=grow)
    assert read(ParquetSource(tmp_path / name)) == [grow(row) for row in rows]
    assert len([*tmp_path.iterdir()]) == 2


def test_int96_keeps_both_its_range_and_its_nanoseconds(read, original):
    far = [datetime(9999, 12, 31), datetime(1, 1, 1), datetime(1970, 1, 1), None]
    fine = pa.array([1, -1, 1_700_000_000_123_456_789, None], pa.timestamp("ns"))
    table = pa.table({"far": far, "fine": fine, "in": [{"n": 7, "at": [day]} for day in far]})
    pq.write_table(table, original, use_deprecated_int96_timestamps=True, store_schema=False)
    rows = read(ParquetSource(original, batch_size=3))
    assert [row["far"] for row in rows] == far
    assert [row["in"] for row in rows] == table["in"].to_pylist()
    assert [row["fine"].isoformat() for row in rows[:3]] == [
        "1970-01-01T00:00:00.000000001",
        "1969-12-31T23:59:59.999999999",
        "2023-11-14T22:13:20.123456789",
    ]


WITHOUT_PANDAS = """
import sys

class Missing:
    def find_spec(self, name, *_):
        if name == "pandas":
            raise ModuleNotFoundError(name)

sys.meta_path.insert(0, Missing())
from npipeline import PipelineRunner
from npipeline.connectors import ParquetSource

PipelineRunner().run(lambda b, _: b.connect(b.add_source(ParquetSource(sys.argv[1])), b.add_sink(print)))
"""


@pytest.fixture
def fine_times(original):
    kinds = [pa.timestamp("ns", "UTC"), pa.time64("ns"), pa.duration("ns")]
    arrays = [pa.array([1000, 1001, 1002], kind) for kind in kinds]
    pq.write_table(pa.table(arrays, names=["at", "time", "span"]), original)
    return original


def test_values_do_not_depend_on_pandas(read, fine_times):
    pytest.importorskip("pandas")
    printed = subprocess.check_output([sys.executable, "-c", WITHOUT_PANDAS, fine_times], text=True)
    rows = read(ParquetSource(fine_times))
    assert printed.splitlines() == [*map(str, rows)]
    assert type(rows[0]["at"]) is datetime


def test_nanoseconds_count_and_survive_copies(read, fine_times):
    rows = read(ParquetSource(fine_times))
    for name in rows[0]:
        values = [row[name] for row in rows]
        assert len({*values}) == 3
        assert values[0] < values[1] < values[2]
        assert copy.deepcopy(values) == pickle.loads(pickle.dumps(values)) == values
    at = rows[1]["at"]
    assert (
        at.astimezone(UTC).replace(year=1971).isoformat() == "1971-01-01T00:00:00.000001001+00:00"
    )
    assert (str(rows[1]["time"]), str(rows[1]["span"])) == (
        "00:00:00.000001001",
        "P0DT0.000001001S",
    )


@pytest.mark.usefixtures("short_sample")
def test_nanoseconds_are_never_cut_to_fit(run, read, fine_times, path):
    pandas = pytest.importorskip("pandas")
    fine = {"at": pandas.Timestamp(1001, tz="UTC"), "span": pandas.Timedelta(1001)}
    run([fine], ParquetSink(path))
    assert pq.read_table(path).equals(pq.read_table(fine_times, columns=[*fine]).slice(1, 1))
    coarse, fine, _ = read(ParquetSource(fine_times))
    for name in coarse:
        with pytest.raises(RowError, match=f"row 2, column '{name}'"):
            run([{name: coarse[name]}, {name: fine[name]}], ParquetSink(path, row_group_size=1))


@dataclass
class OnlyId:
    id: int


@pytest.mark.parametrize(
    ("odd", "problem"),
    [
        (pa.array([0, 2**62, 0], pa.timestamp("us")), "outside the range"),
        (pa.array([[0], [2**30], [0]], pa.list_(pa.date32())), "outside the range"),
        (pa.array([0, DAY * 10**6, 0]).view(pa.time64("us")), "outside the range"),
        (pa.array([b"a", b"\xff", b"b"]).view(pa.string()), "not UTF-8"),
        (pa.array([[], [("k", 1), ("k", 2)], []], pa.map_(pa.string(), pa.int8())), "key twice"),
    ],
)
def test_one_odd_value_is_one_bad_row(odd, problem, sift, read, original):
    pq.write_table(pa.table({"id": [1, 2, 3], "odd": odd}), original)
    rows, (letter,) = sift(ParquetSource(original))
    assert [row["id"] for row in rows] == [1, 3]
    assert letter.item == {"file": str(original), "row": 2, "raw": {"id": 2, "odd": None}}
    assert "row 2, column 'odd'" in str(letter.error)
    assert problem in str(letter.error)
    assert read(ParquetSource(original, OnlyId)) == [OnlyId(1), OnlyId(2), OnlyId(3)]


class Aliased(pydantic.BaseModel):
    n: int = pydantic.Field(0, validation_alias=pydantic.AliasPath("in", "n"))


class Extra(pydantic.BaseModel, extra="allow"):
    @property
    def n(self):
        return self.model_extra["in"]["n"]


class Validated(pydantic.BaseModel):
    n: int

    @pydantic.model_validator(mode="before")
    @classmethod
    def unpack(cls, data):
        return data["in"]


@dataclass
class Computed:
    id: InitVar[int] = 0

    def __post_init__(self, id):
        self.n = id


@attrs.define
class Private:
    _id: int = 0
    n = property(lambda self: self._id)


@dataclass
class Unrelated:
    n: int = 7


@pytest.mark.parametrize("row_type", [Aliased, Extra, Validated, Computed, Private, Unrelated])
def test_every_column_that_a_row_type_can_use_is_read(row_type, read, original):
    pq.write_table(pa.table({"id": [7], "in": [{"n": 7}]}), original)
    assert [row.n for row in read(ParquetSource(original, row_type))] == [7]


def test_columns_that_nobody_asked_for_refuse_nothing(read, original):
    pq.write_table(pa.table([[1], ["x" * 999], [3]], names=["id", "a", "a"]), original)
    assert read(ParquetSource(original, OnlyId, max_record_size=100)) == [OnlyId(1)]


def test_a_record_past_the_limit_ends_the_stream_after_the_rows_before_it(run, original):
    pq.write_table(pa.table({"v": ["x" * 90] * 3 + ["x" * 101, "x"]}), original)
    rows = []
    with pytest.raises(RecordTooLargeError, match=r"row 4: .* 100 bytes.*max_record_size="):
        run(ParquetSource(original, max_record_size=100), rows.append)
    assert len(rows) == 3


def test_a_huge_record_is_refused_before_it_is_decoded(read, original):
    table = pa.table({"v": [b"x" * 20_000_000]})
    pq.write_table(table, original, compression="zstd", write_page_checksum=True)
    content = bytearray(original.read_bytes())
    content[100:110] = bytes(10)  # decoding would meet this damage first
    original.write_bytes(content)
    with pytest.raises(RecordTooLargeError, match="row 1"):
        read(ParquetSource(original, max_record_size=1000))


@pytest.mark.parametrize("shape", ["text", "list", "struct", "map"])
def test_a_long_value_that_every_row_repeats_is_not_decoded_all_at_once(shape, run, original):
    column, offsets = pa.DictionaryArray.from_arrays([0] * 64, ["x" * 2**20]), [*range(65)]
    column = {
        "text": column,
        "list": pa.ListArray.from_arrays(offsets, column),
        "struct": pa.StructArray.from_arrays([column], ["in"]),
        "map": pa.MapArray.from_arrays(offsets, ["k"] * 64, column),
    }[shape]
    table = pa.table({"n": [1] * 64, "v": column})
    pq.write_table(table, original, store_schema=False, dictionary_pagesize_limit=2**30)
    before, held = pa.total_allocated_bytes(), []
    run(ParquetSource(original), lambda row: held.append(pa.total_allocated_bytes() - before))
    assert len(held) == 64
    assert max(held) < 48 * 2**20


@pytest.mark.parametrize(
    "wrap",
    [
        lambda times: pa.array([[1, 2]], pa.list_view(times.type)),
        lambda times: pa.array([[1, 2]], pa.large_list_view(times.type)),
        lambda times: pa.opaque(pa.list_(times.type), "pair", "test").wrap_array(
            pa.array([[1, 2]], pa.list_(times.type))
        ),
    ],
)
def test_nanoseconds_in_views_and_extension_types_are_read_as_elsewhere(wrap, run, read, tmp_path):
    times = pa.array([1, 2], pa.timestamp("ns"))
    pq.write_table(pa.table({"v": wrap(times)}), tmp_path / "in")
    (row,) = read(ParquetSource(tmp_path / "in"))
    assert [repr(each) for each in row["v"]] == [
        f"<NanoDatetime 1970-01-01 00:00:00.00000000{digit}>" for digit in (1, 2)
    ]
    run(ParquetSource(tmp_path / "in"), ParquetSink(tmp_path / "out"))
    assert pq.read_table(tmp_path / "out") == pq.read_table(tmp_path / "in")


def test_a_tensor_column_is_copied(run, tmp_path):
    kind = pa.fixed_shape_tensor(pa.int8(), [1, 2], permutation=[1, 0])
    tensors = kind.wrap_array(pa.array([[1, 2]], kind.storage_type))
    pq.write_table(pa.table({"v": tensors}), tmp_path / "in")
    run(ParquetSource(tmp_path / "in"), ParquetSink(tmp_path / "out"))
    assert pq.read_table(tmp_path / "out") == pq.read_table(tmp_path / "in")


def test_keys_that_differ_by_a_nanosecond_stay_apart_as_text(run, tmp_path):
    pairs = pa.array([[(1, "a"), (2, "b")]], pa.map_(pa.timestamp("ns"), pa.string()))
    pq.write_table(pa.table({"v": pairs}), tmp_path / "in")
    run(ParquetSource(tmp_path / "in"), CsvSink(tmp_path / "out"))
    assert '001"": ""a"", ""1970-01-01T00:00:00.000000002' in (tmp_path / "out").read_text()


@pytest.mark.parametrize(
    "odd",
    [
        datetime(2026, 1, 2),
        datetime(2026, 1, 2, tzinfo=timezone(timedelta(microseconds=5))),
        datetime.min.replace(tzinfo=timezone(timedelta(hours=1))),
        datetime.max.replace(tzinfo=timezone(timedelta(hours=-1))),
    ],
)
def test_one_time_that_would_change_is_found_among_others(odd, run, tmp_path):
    usual = [datetime(2026, 1, day, tzinfo=UTC) for day in (1, 3)]
    same_zone = [odd.replace(year=2026, month=1, day=2)] if odd.year != 2026 else []
    rows = [{"at": at} for at in (usual[0], None, odd, *same_zone, usual[1])]
    with pytest.raises(RowError, match="row 3, column 'at'"):
        run(rows, ParquetSink(tmp_path / "out.parquet"))
