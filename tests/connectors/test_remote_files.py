"""URLs, against an S3 mock and a web server on 127.0.0.1."""

import gzip
import logging
import threading
import traceback
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import aiohttp
import fsspec
import pytest
from fsspec.implementations.memory import MemoryFile, MemoryFileSystem
from moto.server import ThreadedMotoServer

from npipeline import Backoff, Checkpoint, PipelineContext, PipelineRunner, ResiliencePolicyBuilder
from npipeline import connectors as c

ROWS = [{"id": str(number)} for number in range(300)]
CSV = ("id\n" + "".join(f"{row['id']}\n" for row in ROWS)).encode()


@pytest.fixture(scope="module")
def s3_options():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setattr(logging.getLogger("werkzeug"), "disabled", True)
        server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        server.start()
        yield {
            "key": "testing",
            "secret": "testing",
            "endpoint_url": "http://127.0.0.1:{1}".format(*server.get_host_and_port()),
            "client_kwargs": {"region_name": "eu-west-1"},
            "config_kwargs": {"proxies": {}},
        }
        server.stop()
        server._server.server_close()


class Bucket:
    def __init__(self, options):
        self.options, self.name = {"storage_options": options}, uuid.uuid4().hex
        # Another instance than the connectors', as another program would have.
        self._s3 = fsspec.filesystem("s3", **options, use_listings_cache=False)
        self._s3.mkdir(self.name)
        self.url = f"s3://{self.name}"

    def put(self, key, data):
        self._s3.pipe_file(f"{self.name}/{key}", data)

    def contents(self):
        return {key.partition("/")[2]: self._s3.cat_file(key) for key in self._s3.find(self.name)}


@pytest.fixture
def bucket(s3_options):
    return Bucket(s3_options)


@pytest.mark.parametrize("name", ["Csv", "Parquet"])
def test_brackets_are_no_pattern(name, bucket, run, read):
    bucket.put("day1/a1", b"other")
    url = f"{bucket.url}/day[1]/a[1]"
    run(ROWS, getattr(c, f"{name}Sink")(url, **bucket.options))
    assert read(getattr(c, f"{name}Source")(url, **bucket.options)) == ROWS
    assert [*bucket.contents()] == ["day1/a1", "day[1]/a[1]"]


@pytest.mark.parametrize("prefix", ["/day", "/day/", "/new/", ""])
def test_a_prefix_with_only_hidden_files_can_be_neither_read_nor_written(prefix, bucket, run, save):
    bucket.put("day/_SUCCESS", b"")
    url, out = bucket.url + prefix, save("old")
    with pytest.raises(c.MissingFileError, match="is a folder"):
        run(c.JsonLinesSource(url, **bucket.options), c.JsonLinesSink(out))
    with pytest.raises(c.MissingFileError, match="is a folder"):
        run(ROWS, c.JsonLinesSink(url, **bucket.options))
    assert (out.read_text(), [*bucket.contents()]) == ("old", ["day/_SUCCESS"])


@pytest.mark.parametrize("prefix", ["/sales", "/sales/", ""])
def test_a_prefix_is_read_as_a_folder(prefix, bucket, read):
    url = bucket.url + prefix
    for marker in ["sales/", "sales/day=1/", "sales/day=3/"]:  # as a web console makes folders
        bucket.put(marker, b"")
    bucket.put("sales/day=1/a", b'[{"id": 1}]')
    assert read(c.JsonSource(url, **bucket.options)) == [{"id": 1, "day": "1"}]
    bucket.put("sales/day=2/a", b'[{"id": 2}]')
    assert [row["day"] for row in read(c.JsonSource(url, **bucket.options))] == ["1", "2"]


def test_a_failed_upload_leaves_the_old_object_alone(bucket, run):
    bucket.put("out", b"old")
    with pytest.raises(c.RowError):
        run(
            [{"a": "x" * 300_000}, {"a": object()}],
            c.JsonLinesSink(f"{bucket.url}/out", **bucket.options),
        )
    assert bucket.contents() == {"out": b"old"}


def test_a_job_resumes_from_one_object_into_another(bucket, tmp_path):
    bucket.put("in.csv.gz", gzip.compress(CSV))
    seen = []

    def watch(row, context):
        seen.append(row)
        if len(seen) == 150:
            context.request_stop()
        return row

    def job(builder, context):
        builder.connect(
            builder.add_source(c.CsvSource(f"{bucket.url}/in.csv.gz", **bucket.options), "read"),
            builder.add_transform(watch),
            builder.add_sink(c.CsvSink(f"{bucket.url}/[new]/out.csv", **bucket.options), "save"),
        )

    checkpoint = Checkpoint(tmp_path / "store.db", every_items=100)
    reports = [PipelineRunner().run(job, PipelineContext(checkpoint=checkpoint)) for _ in range(2)]
    assert [report.stopped for report in reports] == [True, False]
    assert seen == ROWS
    contents = bucket.contents()
    assert contents.keys() == {"in.csv.gz", "[new]/out.csv"}
    assert contents["[new]/out.csv"] == CSV.replace(b"\n", b"\r\n")


@pytest.mark.parametrize("cache", ["filecache", "simplecache"])
def test_a_cached_url_is_not_the_local_disk(cache, run, read, save, tmp_path):
    path, memory = save("id\ndisk\n"), fsspec.filesystem("memory")
    memory.pipe(str(path), CSV)
    url = f"{cache}::memory://{path}"
    options = {"storage_options": {cache: {"cache_storage": str(tmp_path / "cache")}}}
    try:
        assert read(c.CsvSource(url, **options)) == ROWS
        run(ROWS[:1], c.CsvSink(url, **options))
        if cache == "filecache":  # simplecache never looks again
            assert read(c.CsvSource(url, **options)) == ROWS[:1]
        assert (memory.cat(str(path)), path.read_text()) == (b"id\r\n0\r\n", "id\ndisk\n")
    finally:
        memory.store.clear()


class Site(BaseHTTPRequestHandler):
    def do_GET(self):
        site, body = self.server, self.server.body
        status, span = site.status, self.headers["Range"]
        if status == 200 and span and site.has_ranges:
            first, last = map(int, span.removeprefix("bytes=").split("-"))
            status, body = 206, body[first : last + 1]
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        if "labelled" in self.path:
            self.send_header("Content-Encoding", "gzip")
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: site.hangs_up_at])

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def site():
    with ThreadingHTTPServer(("127.0.0.1", 0), Site) as server:
        server.body, server.status, server.has_ranges, server.hangs_up_at = CSV, 200, True, None
        server.url = f"http://127.0.0.1:{server.server_port}"
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()


@pytest.mark.parametrize("has_ranges", [True, False])
def test_a_download_works_with_or_without_ranges(has_ranges, site, run, read, tmp_path):
    site.has_ranges, options = has_ranges, {"storage_options": {"block_size": 100}}
    site.body = gzip.compress(CSV)
    assert read(c.CsvSource(f"{site.url}/a.csv.gz?sig=1", **options)) == ROWS
    run(ROWS, c.ParquetSink(tmp_path / "a"))
    site.body = (tmp_path / "a").read_bytes()
    assert read(c.ParquetSource(f"{site.url}/a", **options)) == ROWS


@pytest.mark.parametrize("has_ranges", [True, False])
def test_a_broken_download_is_neither_the_end_nor_damage(has_ranges, site, read):
    site.body, site.has_ranges, site.hangs_up_at = gzip.compress(CSV), has_ranges, 50
    with pytest.raises(aiohttp.ClientPayloadError):
        read(c.CsvSource(f"{site.url}/a.gz", storage_options={"block_size": 100}))


@pytest.mark.parametrize("status", [403, 429, 503])
def test_an_http_error_keeps_its_status_and_hides_the_signature(status, site, read):
    site.status = status
    with pytest.raises(aiohttp.ClientResponseError) as caught:
        read(c.CsvSource(f"{site.url}/a.csv?sig=" + "secret"))
    assert caught.value.status == status
    assert "secret" not in repr(caught.value) + "".join(
        traceback.format_exception(caught.value, limit=0)
    )


def test_a_policy_can_wait_out_an_outage(site, run):
    def mend(error):
        site.status = 200
        return error.status == 503

    site.status, rows = 503, []
    rule = ResiliencePolicyBuilder().when(mend)
    policy = rule.restart(1, backoff=Backoff.fixed(0)).build()
    run(c.CsvSource(f"{site.url}/a.csv"), rows.append, source_policy=policy)
    assert rows == ROWS


def test_only_not_found_is_a_missing_file(site, run, read):
    site.status = 404
    with pytest.raises(c.MissingFileError):
        read(c.CsvSource(f"{site.url}/a.csv"))
    with pytest.raises(c.ConnectorError, match="can only be read"):
        run(ROWS, c.CsvSink(f"{site.url}/a.csv"))


@pytest.mark.parametrize("name", ["Csv", "JsonLines", "Json", "Parquet"])
def test_no_call_to_a_remote_store_is_made_on_the_event_loop(name, run, read, monkeypatch):
    threads = {}

    def watch(cls, method):
        real = getattr(cls, method)

        def watched(*arguments, **keywords):
            threads.setdefault(method, set()).add(threading.current_thread())
            return real(*arguments, **keywords)

        monkeypatch.setattr(cls, method, watched)

    for method in ("info", "_open", "cp_file"):
        watch(MemoryFileSystem, method)
    for method in ("read1", "write"):
        watch(MemoryFile, method)
    try:
        run(ROWS, getattr(c, f"{name}Sink")("memory://d/a"))
        assert read(getattr(c, f"{name}Source")("memory://d/a")) == ROWS
    finally:
        MemoryFileSystem.store.clear()
    assert len(threads) == 5
    assert threading.current_thread() not in set().union(*threads.values())


@pytest.mark.parametrize("path", ["labelled.csv.gz", "labelled.csv", "a.gz#top", "a.gz?id=a::b"])
def test_a_download_is_unpacked_once_however_its_url_ends(path, site, read):
    site.body = gzip.compress(CSV)
    assert read(c.CsvSource(f"{site.url}/{path}")) == ROWS
