"""File sources that are given a folder."""

import gzip
import io
import json
import os
import zipfile
from contextlib import nullcontext
from dataclasses import dataclass
from datetime import date
from decimal import Decimal

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pydantic
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from typing_extensions import TypedDict

from npipeline import (
    Backoff,
    Checkpoint,
    CheckpointError,
    ConfigurationError,
    JsonLinesDeadLetterSink,
    PipelineContext,
    PipelineExecutionError,
    PipelineRunner,
    ResiliencePolicyBuilder,
)
from npipeline import connectors as c
from npipeline.extend.checkpoints import MemoryStore

FORMATS = ["Csv", "JsonLines", "Json", "Parquet"]


def encoded(format, rows):
    if format == "Csv":
        return "".join(",".join(cells) + "\n" for cells in [rows[0], *map(dict.values, rows)])
    if format == "Parquet":
        pq.write_table(pa.Table.from_pylist(rows), file := io.BytesIO())
        return file.getvalue()
    return json.dumps(rows) if format == "Json" else "".join(json.dumps(x) + "\n" for x in rows)


class Folder:
    def __init__(self, url, format="JsonLines"):
        self.url, self.format = url, format
        self.files, self.path = fsspec.url_to_fs(url)

    def put(self, path, *rows):
        rows = [row if isinstance(row, dict) else {"id": str(row)} for row in rows]
        data = encoded(self.format, rows)
        self.files.makedirs(f"{self.path}/{path}".rpartition("/")[0], exist_ok=True)
        self.files.pipe_file(f"{self.path}/{path}", data.encode() if type(data) is str else data)

    def source(self, row_type=None, path="", **options):
        return getattr(c, f"{self.format}Source")(self.url + path, row_type, **options)


@pytest.fixture(params=["", "memory://"])
def folder(request, tmp_path):
    yield Folder(f"{request.param}{tmp_path}/in")
    MemoryFileSystem.store.clear()
    MemoryFileSystem.pseudo_dirs[:] = [""]


@pytest.fixture(params=FORMATS)
def any_format(request, folder):
    folder.format = request.param
    return folder


def ids(rows):
    return [int(row["id"]) for row in rows]


def test_files_are_read_in_order_of_path_without_the_hidden_ones(any_format, read):
    for number, path in [(4, "z"), (3, "m/n/a"), (1, "a[1]"), (2, "m/b")]:
        any_format.put(path, number)
    for path in ["_SUCCESS", ".a.crc", "_logs/a", "m/.tmp/a", "a.partial-1f0c9a2e.csv"]:
        any_format.put(path, 99)
    assert ids(read(any_format.source())) == [1, 2, 3, 4]
    assert ids(read(any_format.source(path="/"))) == [1, 2, 3, 4]


def test_a_pattern_matches_the_names_of_files_at_any_depth(any_format, read):
    for number, path in enumerate(["a.x", "b.x/c.txt", "d/e.x", "_f.x"]):
        any_format.put(path, number)
    assert ids(read(any_format.source(pattern="*.x"))) == [0, 2]


def test_each_file_has_its_own_header_and_compression(read, tmp_path):
    (tmp_path / "a.csv").write_text("id,name\n1,ann")
    (tmp_path / "b.csv.gz").write_bytes(gzip.compress("\ufeffname;id\r\nbob;2\r\n".encode()))
    assert read(c.CsvSource(tmp_path)) == [{"id": "1", "name": "ann"}, {"id": "2", "name": "bob"}]


def test_a_bad_row_names_its_own_file(folder, sift):
    folder.put("a", 1)
    folder.put("day=2/b", 2, "x")
    rows, [letter] = sift(folder.source(pydantic.create_model("Row", id=int)))
    assert [row.id for row in rows] == [1, 2]
    assert (letter.item["file"], letter.item["line"]) == (f"{folder.url}/day=2/b", 2)


def test_a_folder_in_an_archive(sift, tmp_path):
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.writestr("rows/a", '{"id": 1}\nbad\n')
        archive.writestr("rows/b", '{"id": 2}\n')
    for inside in ["rows", ""]:
        rows, [letter] = sift(c.JsonLinesSource(f"zip://{inside}::{tmp_path}/all.zip"))
        assert ids(rows) == [1, 2]
        assert letter.item["file"].endswith(f"rows/a::{tmp_path}/all.zip")


def test_a_dataset_that_pyarrow_partitioned(read, run, tmp_path):
    table = pa.table(
        {
            "id": pa.array([1, 2, 3], pa.int8()),
            "city": ["São Paulo/Sul=1%", None, "a+b"],
            "year": [2025, 2026, 2026],
        }
    )
    pq.write_to_dataset(table, tmp_path / "in", partition_cols=["year", "city"])
    expected = [row | {"year": str(row["year"])} for row in table.to_pylist()]
    assert read(c.ParquetSource(tmp_path / "in")) == expected

    run(c.ParquetSource(tmp_path / "in"), c.ParquetSink(tmp_path / "out"))
    assert pq.read_schema(tmp_path / "out").field("id").type == pa.int8()


@dataclass
class Sale:
    id: Decimal
    day: date
    shop: int | None


class StrictSale(pydantic.BaseModel, extra="forbid", strict=True):
    id: str
    day: date = pydantic.Field(alias="Day")


def test_partition_fields_are_converted_for_a_row_type(any_format, read):
    any_format.put("day=2026-01-02/other=x/shop=7/a", 1)
    any_format.put("day=2026-01-03/shop=__HIVE_DEFAULT_PARTITION__/a", 2)
    assert read(any_format.source(Sale)) == [
        Sale(Decimal(1), date(2026, 1, 2), 7),
        Sale(Decimal(2), date(2026, 1, 3), None),
    ]
    assert [sale.day.day for sale in read(any_format.source(StrictSale))] == [2, 3]


def test_a_model_that_allows_extras_gets_every_partition_field(any_format, read):
    class Open(pydantic.BaseModel, extra="allow"):
        id: int

    any_format.put("day=1/a", 5)
    assert read(any_format.source(Open))[0].model_dump() == {"id": 5, "day": "1"}


def test_a_field_in_the_file_wins(any_format, read):
    any_format.put("day=2026-01-02/shop=7/a", {"id": "1", "day": "2026-05-05"})
    assert read(any_format.source()) == [{"id": "1", "day": "2026-05-05", "shop": "7"}]
    assert read(any_format.source(Sale)) == [Sale(Decimal(1), date(2026, 5, 5), 7)]


def test_an_empty_cell_is_not_filled_from_the_path(folder, read):
    folder.format = "Csv"
    folder.put("day=2026-01-02/shop=7/a", {"id": "1", "day": ""})
    with pytest.raises(c.RowError, match="'day': the cell has no value"):
        read(folder.source(Sale))


@pytest.mark.parametrize(
    ("path", "fields"), [("/day=2026-01-02/shop=7/a=b", {}), ("/day=2026-01-02", {"shop": "7"})]
)
def test_the_given_path_adds_only_fields_that_are_asked_for(any_format, read, path, fields):
    any_format.put("day=2026-01-02/shop=7/a=b", 1)
    assert read(any_format.source(path=path)) == [{"id": "1", **fields}]
    assert read(any_format.source(Sale, path)) == [Sale(Decimal(1), date(2026, 1, 2), 7)]


def test_json_row_types_that_are_no_row_classes(folder, read):
    folder.put("day=1/a", 5)
    folder.files.pipe_file(f"{folder.path}/day=1/b", b"7\n")
    assert read(folder.source(object)) == [{"id": "5", "day": "1"}, 7]
    assert read(folder.source(TypedDict("Day", {"day": int}), "/day=1/a")) == [{"day": 1}]


def test_our_own_parts_are_read_back(run, read, tmp_path):
    for number in range(3):
        run([{"id": number}], c.JsonLinesSink(tmp_path / "events-{part}.jsonl"))
    assert ids(read(c.JsonLinesSource(tmp_path))) == [0, 1, 2]


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        (["_SUCCESS"], {}, "is a folder with no file to read"),
        (["a"], {"pattern": "*.csv"}, r"no file to read .*'\*.csv'"),
        (["a"], {"pattern": "*", "path": "/a"}, "There is no folder"),
        (["a", "_temporary/0/a"], {}, "has _temporary in it"),
        (["a", "z/_delta_log/0.json"], {"pattern": "a"}, "has z/_delta_log in it"),
    ],
)
def test_refused_folders(folder, run, files, options, message):
    for path in files:
        folder.put(path, 1)
    rows = []
    with pytest.raises(c.ConnectorError, match=message):
        run(folder.source(**options), rows.append)
    assert rows == []


def test_a_pattern_must_be_text():
    with pytest.raises(ConfigurationError, match="pattern must be text"):
        c.CsvSource("in", pattern=["*.csv"])


@pytest.mark.parametrize("name", ["out.jsonl", "sub/out.jsonl", "out-{part}.jsonl"])
def test_a_folder_must_not_get_a_file_that_it_would_then_read(folder, run, name):
    folder.put("sub/in.txt", 1)
    with pytest.raises(c.ConnectorError, match=r"This run writes .*out.*\.jsonl"):
        run(folder.source(), c.JsonLinesSink(f"{folder.url}/{name}"))
    assert len(folder.files.find(folder.path)) == 1

    for path in [f"{folder.url}/_out", f"{folder.url}-out"]:
        run(folder.source(), c.JsonLinesSink(path))
    run(folder.source(pattern="*.txt"), c.JsonLinesSink(f"{folder.url}/{name}"))
    assert len(folder.files.find(folder.path)) == 3


def test_nor_the_dead_letters_or_the_checkpoint_store(run, tmp_path):
    (tmp_path / "a").write_text('{"id": 1}')
    source = c.JsonLinesSource(tmp_path)
    with pytest.raises(PipelineExecutionError, match=r"This run writes .*job\.db"):
        run_job(tmp_path / "job.db", source, tmp_path / "_out")
    with pytest.raises(c.ConnectorError, match=r"This run writes .*rejects"):
        run(source, [].append, letters=JsonLinesDeadLetterSink(tmp_path / "rejects"))


def test_symbolic_links(read, run, tmp_path):
    folder, elsewhere = Folder(f"{tmp_path}/in"), Folder(f"{tmp_path}/elsewhere")
    folder.put("a", 1)
    elsewhere.put("b", 2)
    os.mkfifo(tmp_path / "in" / "pipe")
    (tmp_path / "in" / "link").symlink_to(elsewhere.path)
    assert ids(read(folder.source())) == [1, 2]
    with pytest.raises(c.ConnectorError, match="This run writes"):
        run(folder.source(), c.JsonLinesSink(tmp_path / "elsewhere" / "b"))

    (tmp_path / "elsewhere" / "back").symlink_to(tmp_path / "nowhere")
    with pytest.raises(c.MissingFileError, match="link/back"):
        read(folder.source())
    (tmp_path / "nowhere").symlink_to(folder.path)
    with pytest.raises(c.ConnectorError, match="links to a folder that it is in"):
        read(folder.source())


def run_job(store, source, out, fail_at=None, policy=None):
    """Return the ids that passed through this run."""
    seen = []

    def watch(row):
        if int(row["id"]) == fail_at:
            raise KeyError("boom")
        seen.append(row)
        return row

    def job(builder, context):
        builder.connect(
            builder.add_source(source, "read", policy=policy),
            builder.add_transform(watch),
            builder.add_sink(c.JsonLinesSink(out), "save"),
        )

    context = PipelineContext(checkpoint=store and Checkpoint(store, every_items=1))
    with pytest.raises(PipelineExecutionError, match="boom") if fail_at else nullcontext():
        PipelineRunner().run(job, context)
    return ids(seen)


def fill(folder):
    for day in range(3):
        folder.put(f"day={day}/a", 2 * day, 2 * day + 1)


def test_a_resume_reads_the_jobs_own_list_and_the_next_job_a_new_one(any_format, read, tmp_path):
    store, out = MemoryStore(), tmp_path / "out"
    fill(any_format)
    assert run_job(store, any_format.source(), out, fail_at=1) == [0]
    any_format.put("day=0/0", 10)
    any_format.put("day=9/a", 11)
    for fail_at in [2, 3, 4, 5, None]:
        assert run_job(store, any_format.source(), out, fail_at) == [(fail_at or 6) - 1]
    assert read(c.JsonLinesSource(out)) == [{"id": str(n), "day": str(n // 2)} for n in range(6)]
    assert run_job(store, any_format.source(), out) == [10, *range(6), 11]


@pytest.mark.parametrize("store", [None, MemoryStore()], ids=["plain", "checkpoint"])
def test_each_run_of_one_source_object_lists_again(folder, tmp_path, store):
    source = folder.source()
    folder.put("b", 2)
    assert run_job(store, source, tmp_path / "out") == [2]
    folder.put("a", 1)
    assert run_job(store, source, tmp_path / "out") == [1, 2]


def test_a_resume_is_refused_if_a_file_has_changed_or_is_gone(any_format, tmp_path):
    store, out = MemoryStore(), tmp_path / "out"
    fill(any_format)
    run_job(store, any_format.source(), out, fail_at=3)

    any_format.put("day=0/a", 0, 7)
    with pytest.raises(CheckpointError, match="day=0/a has changed"):
        run_job(store, any_format.source(), out)
    fill(any_format)
    any_format.files.rm_file(f"{any_format.path}/day=2/a")
    with pytest.raises(CheckpointError, match="day=2/a was in the folder, and is gone"):
        run_job(store, any_format.source(), out)
    any_format.put("day=2/a", 8)
    with pytest.raises(CheckpointError, match="'read'"):
        run_job(store, any_format.source(pattern="b"), out)
    assert run_job(store, any_format.source(), out) == [3, 8]


@pytest.mark.parametrize("has_checkpoint", [False, True])
def test_a_restart_reads_the_same_list(folder, tmp_path, has_checkpoint):
    fill(folder)
    failures = [OSError("flaky")]

    class Flaky(c.JsonLinesSource):
        def _read_rows(self, file, position):
            yield from super()._read_rows(file, position)
            if "day=1" in self._storage.name and failures:
                folder.put("day=0/0", 10)
                raise failures.pop()

    policy = ResiliencePolicyBuilder().on(OSError).restart(1, backoff=Backoff.fixed(0)).build()
    store = MemoryStore() if has_checkpoint else None
    assert run_job(store, Flaky(folder.url), tmp_path / "out", policy=policy) == [*range(6)]
    assert not failures
