"""What a sweep watches without being told, and what it says about the things that it cannot see."""

import multiprocessing
import re
import sqlite3
import weakref
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing

import pytest
from explored_shop import pipeline_of
from test_marker import QUIET

from pytest_npipeline import PipelineTestHarness

HEADER = """
import asyncio, contextlib, enum, logging, logging.handlers, multiprocessing, os, socket, sqlite3
import subprocess, sys, threading, types
from unittest import mock
import httpx, pytest
from npipeline import *

explore = pytest.mark.explore(sample=1, crashes=False)

class Store:
    def __init__(self):
        self.rows = {}
    def put(self, key):
        self.rows[key] = True
    def __setitem__(self, key, value):
        self.rows[key] = value

def job(sink, items=(1,), **options):
    return lambda b, c: b.connect(b.add_source(list(items)), b.add_sink(sink, "save", **options))

def swallowing(function, errors=Exception):
    def save(item):
        with contextlib.suppress(errors):
            function(item)
    return save

def client(paths):
    def server(request):
        paths.add(request.url.path)
        return httpx.Response(200, json=[1])
    return httpx.Client(transport=httpx.MockTransport(server), base_url="http://api.example")

@pytest.fixture
def address():
    with socket.create_server(("127.0.0.1", 0), backlog=128) as server:
        yield server.getsockname()
"""

FOUND = """
GLOBAL = Store()

def put_global(item):
    GLOBAL.put(item)

@explore
def test_variable(pipeline_harness):
    store = Store()
    pipeline_harness(job(swallowing(lambda i: store.put(i)))).run()
    assert store.rows

@explore
def test_global(pipeline_harness):
    globals()["GLOBAL"].rows.clear()
    pipeline_harness(job(swallowing(put_global))).run()
    assert globals()["GLOBAL"].rows

@explore
def test_parameter(pipeline_harness):
    def define(b, c):
        job(swallowing(lambda i: c.parameters["all"].store.put(i)))(b, c)
    harness = pipeline_harness(define).with_parameter("all", types.SimpleNamespace(store=Store()))
    assert harness.run().context.parameters["all"].store.rows

@explore
def test_mock(pipeline_harness):
    mail = mock.Mock()
    pipeline_harness(job(swallowing(lambda i: mail.send(i)))).run()
    mail.send.assert_called()

@explore
def test_returned_mock(pipeline_harness):
    Mail = mock.Mock()
    def send(item):
        mail = Mail()
        swallowing(mail.send)(item)
    pipeline_harness(job(send)).run()
    Mail.return_value.send.assert_called()

@pytest.mark.parametrize("make", [Store, mock.MagicMock])
@explore
def test_set_item(pipeline_harness, make):
    store = make()
    def save(item):
        with contextlib.suppress(Exception):
            store[item] = 1
    pipeline_harness(job(save)).run()
    assert store.rows if make is Store else store.__setitem__.called

class Pool:
    def __init__(self):
        self.rows = {}
    def connect(self):
        made = Store()
        made.rows = self.rows
        return made

@explore
def test_returned_object(pipeline_harness):
    pool = Pool()
    save = lambda i: swallowing(pool.connect().put)(i)
    pipeline_harness(job(save)).with_dependency(pool, "pool").run()
    assert pool.rows

class Worker:
    def __init__(self, store):
        self.store = store
    def save(self, item):
        swallowing(self.store.put)(item)

@explore
def test_worker(pipeline_harness):
    worker = Worker(Store())
    pipeline_harness(lambda b, c: job(worker.save)(b, c)).run()
    assert worker.store.rows

class Api:
    def __init__(self, http):
        self.http = http
    def put(self, path):
        self.http.put(path)

@pytest.mark.parametrize("how", ["client", "wrapper", "unnamed"])
@explore
def test_status(pipeline_harness, how):
    paths = set()
    api = client(paths) if how == "client" else Api(client(paths))
    harness = pipeline_harness(job(lambda i: api.put(f"/{i}")))
    (harness if how == "unnamed" else harness.with_dependency(api, "api")).run()
    assert paths

@explore
def test_caught(pipeline_harness):
    store = Store()
    pipeline_harness(job(swallowing(lambda i: store.put(i), TimeoutError))).run()
    assert store.rows

@pytest.mark.parametrize("error", [httpx.PoolTimeout, httpx.ProxyError])
@explore
def test_caught_by_client(pipeline_harness, error):
    paths = set()
    api = client(paths)
    def save(item):
        try:
            api.put("/1").raise_for_status()
        except (KeyError, error):
            pass
    pipeline_harness(job(save)).run()
    assert paths

def table():
    db = sqlite3.connect(":memory:", isolation_level=None)
    db.execute("create table t(i primary key)")
    return contextlib.closing(db)

@explore
def test_refusal_loses_the_rest(pipeline_harness):
    with table() as db:
        def save(batch):
            with contextlib.suppress(sqlite3.IntegrityError):
                for i in batch:
                    db.execute("insert or ignore into t values (?)", [i])
        pipeline_harness(job(save, [[1, 2]])).run()
        assert db.execute("select count(*) from t").fetchone() == (2,)

@explore
def test_define(pipeline_harness):
    api, store = client(set()), Store()
    def define(b, c):
        try:
            ids = api.get("/ids").raise_for_status().json()
        except httpx.HTTPError:
            ids = []
        job(lambda i: store.put(i), ids)(b, c)
    pipeline_harness(define).run()
    assert store.rows

def test_check(pipeline_harness):
    store = Store()
    harness = pipeline_harness(job(swallowing(lambda i: store.put(i))))
    harness.explore(before_each=store.rows.clear, check=lambda _: bool(store.rows)).should_be_safe()
"""

PASSING = """
@pytest.mark.explore
def test_watched(pipeline_harness):
    api, store = client(set()), Store()
    def define(b, c):
        read = b.add_source(api.get("/ids").raise_for_status().json() + [2])
        b.connect(read, b.add_transform(str, "parse"), b.add_sink(lambda i: store.put(i)))
    result = pipeline_harness(define).run()
    assert sorted(store.rows) == ["1", "2"] and result.nodes["parse"].received

class Order:
    def key(self):
        return 1

class Color(enum.Enum):
    RED = 1
    def key(self):
        return 1

class Key:
    def __call__(self, order):
        return order.key() * Color.RED.key()

@explore
def test_no_fakes(pipeline_harness):
    store, orders, key = Store(), [Order()], Key()
    store.helper = Order()
    def save(item):
        store.put(item * store.helper.key())
    def define(b, c):
        b.connect(b.add_source(orders), b.add_transform(key, "key"), b.add_sink(save))
    pipeline_harness(define).with_dependency(store).run()
    assert store.rows

@explore
def test_spared(pipeline_harness):
    store = Store()
    save = swallowing(lambda i: store.put(i), (ConnectionError, TimeoutError))
    pipeline_harness(job(save)).with_dependency(store, errors=[]).run()
    assert store.rows

@explore
def test_caught_but_not_transient(pipeline_harness):
    store = Store()
    with contextlib.suppress(TimeoutError):
        def save(item):
            with contextlib.suppress(KeyError):
                store.put(item)
    pipeline_harness(job(save)).run()
    assert store.rows

@explore
def test_duplicate_key(pipeline_harness):
    with contextlib.closing(sqlite3.connect(":memory:", isolation_level=None)) as db:
        db.execute("create table t(i primary key)")
        save = swallowing(lambda i: db.execute("insert into t values (?)", [i]), sqlite3.IntegrityError)
        pipeline_harness(job(save)).run()
        assert db.execute("select count(*) from t").fetchone() == (1,)

class Remote:
    def __init__(self, address):
        self.address = address
    def send(self, item):
        socket.create_connection(self.address).close()

@explore
def test_not_counted(pipeline_harness, address, tmp_path, monkeypatch):
    store, remote, log = Store(), Remote(address), logging.Logger("job")
    (tmp_path / "dials.py").write_text(f"import socket\\nsocket.create_connection({address}).close()")
    monkeypatch.syspath_prepend(tmp_path)
    log.addHandler(handler := logging.handlers.SocketHandler(*address))
    def save(item):
        log.error("saving")
        sys.modules.pop("dials", None), __import__("dials")
        remote.send(item)
        store.put(item)
    with contextlib.closing(handler):
        pipeline_harness(job(save, blocking=True)).run()
    assert store.rows

@pytest.mark.explore(allow="unseen", sample=1, crashes=False)
def test_allowed(pipeline_harness, address):
    store = Store()
    pipeline_harness(job(lambda i: (socket.create_connection(address).close(), store.put(i)))).run()
    assert store.rows

@pytest.mark.inject_fault("Store.put", call=0, error=TimeoutError)
def test_by_hand_in_define(pipeline_harness):
    store, other = Store(), mock.Mock()
    result = pipeline_harness(lambda b, c: (other(), store.put(1))).run().should_fail(TimeoutError)
    assert [(call.name, call.node_id) for call in result.calls] == [("Store.put", "define")]
    with pytest.raises(AssertionError, match="before it had any node"):
        result.output
"""

UNSEEN = """
def sweep(pipeline_harness, use, **options):
    store = Store()
    async def save_later(item):
        await use()
        store.put(item)
    save = save_later if use.__name__ == "dial" else lambda i: (use(), store.put(i))
    pipeline_harness(job(save, **options)).run().should_be_successful()
    assert store.rows

@explore
def test_connect(pipeline_harness, address):
    sweep(pipeline_harness, lambda: socket.create_connection(address).close())

@explore
def test_earlier_socket(pipeline_harness, address):
    with socket.create_connection(address) as sock:
        sweep(pipeline_harness, lambda: sock.sendall(b"x"), blocking=True)

@explore
def test_stream(pipeline_harness, address):
    async def dial():
        _, writer = await asyncio.open_connection(*address)
        writer.close()
        await writer.wait_closed()
    sweep(pipeline_harness, dial)

@explore
def test_subprocess(pipeline_harness):
    sweep(pipeline_harness, lambda: subprocess.run("exit", shell=True))

@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@explore
def test_fork(pipeline_harness):
    if not hasattr(os, "fork"):
        pytest.fail("used a fork")
    sweep(pipeline_harness, lambda: os.waitpid(os.fork() or os._exit(0), 0))

@pytest.mark.parametrize("blocking", [False, True])
@explore
def test_c_driver(pipeline_harness, blocking):
    import MySQLdb
    sweep(pipeline_harness, lambda: MySQLdb.connect(), blocking=blocking)

@explore
def test_old_client(pipeline_harness, monkeypatch):
    monkeypatch.setattr(httpx, "__version__", "0.1")
    api = client(set())
    sweep(pipeline_harness, lambda: api.get("/"))

@explore
def test_unused_clients_pass(pipeline_harness, monkeypatch):
    import MySQLdb
    monkeypatch.setattr(httpx, "__version__", "0.1")
    sweep(pipeline_harness, lambda: None)

@explore
def test_never_judged(pipeline_harness):
    store = Store()
    result = pipeline_harness(job(lambda i: store.put(i))).run()
    if len(result.calls) > 1:
        pytest.skip()
    assert store.rows

def test_explore(pipeline_harness, address):
    assert pipeline_harness(job(lambda i: socket.create_connection(address).close())).explore()
"""


@pytest.fixture
def reports(pytester, monkeypatch):
    """Run the tests in a source, and return each one's failure, or None if it passed."""
    import httpx  # noqa: F401  (pytester would forget it, and the adapter would keep the old one)

    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")

    def run(source):
        pytester.makepyfile(test_it=HEADER + source, MySQLdb="def connect(): pass")
        calls = pytester.inline_run(*QUIET).getreports("pytest_runtest_logreport")
        return {
            report.nodeid.partition("::test_")[2]: report.longreprtext or None
            for report in calls
            if report.when == "call"
        }

    return run


def test_a_swallowed_error_is_found_however_the_job_reaches_the_service(reports):
    markers = {
        "variable": '"Store.put", call=0, error=ConnectionError',
        "global": '"Store.put"',
        "parameter": '"Store.put"',
        "mock": '"mail.send"',
        "returned_mock": '"Mail.send"',
        "set_item[Store]": '"Store.__setitem__"',
        "set_item[MagicMock]": '"store.__setitem__"',
        "returned_object": '"pool.connect.put"',
        "worker": '"Store.put"',
        "status[client]": "status=",
        "status[wrapper]": "status=",
        "status[unnamed]": "status=",
        "caught": "error=TimeoutError",
        "caught_by_client[PoolTimeout]": "PoolTimeout",
        "caught_by_client[ProxyError]": "ProxyError",
        "refusal_loses_the_rest": "IntegrityError",
        "define": '"http.GET"',
        "check": '"Store.put"',
    }
    found = reports(FOUND)
    assert list(found) == list(markers)
    for name, marker in markers.items():
        assert re.search(rf"inject_fault\(.*{re.escape(marker)}", found[name] or ""), name
    assert "with_dependency(obj, errors=[]) spares it" in found["variable"]
    assert "spares" not in found["returned_object"]
    assert "watched: http (1 call)\n" in found["status[unnamed]"]


def test_correct_jobs_pass_and_say_what_was_watched(reports, capsys):
    found = reports(PASSING)
    assert len(found) == PASSING.count("def test_")
    assert not any(found.values()), found
    sweeps = capsys.readouterr().out.partition("= sweeps =")[2].split("test_it.py::test_")[1:]
    lines = {each.partition(":")[0]: each for each in sweeps}
    assert "watched: http (1 call), Store (2)\n    no watched call in: parse\n" in lines["watched"]
    assert "watched: Store (1 call)\n" in lines["no_fakes"]
    assert "found, and allowed: unseen" in lines["allowed"]
    assert "caught a refusal of its input by design" in lines["duplicate_key"]


def test_what_no_fault_can_reach_is_unseen(reports):
    expected = {
        "connect": r"'save' used a socket to 127\.0\.0\.1:\d+.*with_dependency.*create_connection",
        "earlier_socket": r"used a socket to 127.*test_it\.py:\d+: .*sock\.sendall",
        "stream": r"used a socket to 127.*open_connection",
        "subprocess": r"1 finding .*used a subprocess.*subprocess\.run",
        "fork": r"used a fork",
        "c_driver[False]": r"used MySQLdb, which opens its sockets in C.*MySQLdb\.connect\(\)",
        "c_driver[True]": r"used MySQLdb",
        "old_client": r"httpx 0\.1 is installed.*api\.get",
        "never_judged": r"no trial of Store\.put in 'save' could be judged.*skipped itself",
        "explore": r"assert ExplorationReport",
    }
    found = reports(UNSEEN)
    assert found.pop("unused_clients_pass") is None
    assert list(found) == list(expected)
    for name, pattern in expected.items():
        assert re.search(pattern, found[name] or "", re.DOTALL), (name, found[name])


def test_the_search_for_fakes_leaves_a_dead_proxy_alone():
    class Store:
        def put(self, key):
            return proxy

    store, proxy = Store(), weakref.proxy(Store())
    harness = PipelineTestHarness(pipeline_of(lambda key: store.put(key) is None, [1]))
    harness.with_fault("Store.put", error=TimeoutError).run().should_fail(TimeoutError)


def test_a_class_that_calls_a_client_library_is_no_fake():
    class Table:
        def put(self, key):
            with closing(sqlite3.connect(":memory:")) as db:
                db.execute("select 1")

    table = Table()
    harness = PipelineTestHarness(pipeline_of(lambda key: table.put(key), [1]))
    report = harness.explore(nodes=["pay"], check=lambda result: result.output == [1])
    assert report.watched == ["watched: sql (1 call)"]


@pytest.mark.slow
def test_the_engines_executors_are_not_unseen():
    def define(builder, context):
        work = builder.add_transform(abs, executor=pool)
        builder.connect(builder.add_source([1], "read"), work, builder.add_sink(str))

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        harness = PipelineTestHarness(define).with_real_executors()
        assert not harness.explore(nodes=["read"], stall_timeout=60).findings


def test_a_kafka_client_from_before_the_run_is_unseen():
    producer = pytest.importorskip("confluent_kafka").Producer(
        {"log_level": 0}
    )  # It has no broker.
    harness = PipelineTestHarness(pipeline_of(lambda key: producer.produce("orders", b""), [1]))
    [finding] = harness.explore().findings
    producer.purge()
    assert "used a confluent_kafka client that was made before the run" in str(finding)
