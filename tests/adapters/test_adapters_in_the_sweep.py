"""Each adapter under the marker: the sweep finds a bug through it, and none once that is mended."""

import os
import subprocess
import sys

import pytest

PRELUDE = """
import os, uuid
import pytest
from npipeline import ResiliencePolicyBuilder

RETRY = ResiliencePolicyBuilder().on_any().retry(1).build()
each_version = pytest.mark.parametrize("mended", [False, True], ids=["buggy", "mended"])

def run(pipeline_harness, save):
    def job(builder, context):
        builder.connect(builder.add_source([1]), builder.add_sink(save, "save", policy=RETRY))

    pipeline_harness(job).run().should_be_successful()
"""

HTTP = """
import http.server, threading
import {library}

@pytest.fixture(scope="module")
def server():
    class Gateway(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            server.charges.add(self.headers.get("Idempotency-Key", uuid.uuid4()))
            self.send_response(204)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Gateway) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()

@each_version
@pytest.mark.explore
def test_it(pipeline_harness, server, mended):
    server.charges, url = set(), f"http://127.0.0.1:{{server.server_port}}"

    async def save(n):
        headers = {{"Idempotency-Key": str(n)}} if mended else {{}}
        {code}

    run(pipeline_harness, save)
    assert len(server.charges) == 1
"""

SQL = """
import asyncpg, psycopg, sqlalchemy
from sqlalchemy import orm
from sqlalchemy.ext.asyncio import create_async_engine

URL = os.environ["NPIPELINE_TEST_POSTGRES_URL"]
PLAIN_URL = URL.replace("+psycopg", "")

@pytest.fixture(scope="module")
def engine():
    yield (engine := sqlalchemy.create_engine(URL))
    engine.dispose()

@pytest.fixture
def connection():
    with psycopg.connect(PLAIN_URL) as connection:
        yield connection

@pytest.fixture
def table(engine):
    name = "t" + uuid.uuid4().hex
    with engine.begin() as connection:
        connection.exec_driver_sql(f"CREATE TABLE {{name}} (id int)")
    yield name
    with engine.begin() as connection:
        connection.exec_driver_sql(f"DROP TABLE {{name}}")

@each_version
@pytest.mark.explore
def test_it(pipeline_harness, engine, table, mended, {fixtures}):
    sql = f"INSERT INTO {{table}} SELECT 1"
    sql += f" WHERE NOT EXISTS (SELECT FROM {{table}})" if mended else ""

    async def save(n):
        {code}

    run(pipeline_harness, save)
    with engine.connect() as reader:
        assert reader.exec_driver_sql(f"SELECT id FROM {{table}}").all() == [(1,)]
"""

REDIS = """
import redis, redis.asyncio

URL = os.environ["NPIPELINE_TEST_REDIS_URL"]

@each_version
@pytest.mark.explore
def test_it(pipeline_harness, mended):
    key = uuid.uuid4().hex
    command = ("SET", key, 1) if mended else ("INCR", key)

    async def save(n):
        {code}

    run(pipeline_harness, save)
    with redis.Redis.from_url(URL) as reader:
        assert reader.getdel(key) == b"1"
"""

FILES = """
@each_version
@pytest.mark.explore
def test_it(pipeline_harness, tmp_path, mended):
    path = tmp_path / "report"

    def save(n):
        if not path.exists():
            (draft := tmp_path / "draft" if mended else path).write_text("whole")
            draft.replace(path)

    run(pipeline_harness, save)
    assert path.read_text() == "whole"
"""

KAFKA = """
import confluent_kafka

@pytest.fixture(scope="module")
def settings():
    owner = confluent_kafka.Producer({{"test.mock.num.brokers": 1, "enable.metrics.push": False}})
    [broker] = owner.list_topics(timeout=20).brokers.values()
    yield {{"bootstrap.servers": f"{{broker.host}}:{{broker.port}}", "enable.metrics.push": False}}

@each_version
@pytest.mark.explore
def test_it(pipeline_harness, settings, mended):
    delivered = []

    def save(n):
        producer, errors = confluent_kafka.Producer(settings), []
        producer.produce("orders", "1", on_delivery=lambda error, _: errors.append(error))
        producer.flush(20)
        producer.close()
        if mended and errors[0]:
            raise confluent_kafka.KafkaException(errors[0])
        delivered.append(errors[0] is None)

    run(pipeline_harness, save)
    assert any(delivered)
"""


def case(name, template, call, *lines, needs=None, **fields):
    source = template.format(code="\n        ".join(lines), **{"fixtures": ""} | fields)
    variable = f"NPIPELINE_TEST_{needs}_URL"
    skip = pytest.mark.skipif(needs is not None and variable not in os.environ, reason=variable)
    return pytest.param(source, call, id=name, marks=skip)


CASES = [
    case(
        "httpx",
        HTTP,
        "http.POST",
        "async with httpx.AsyncClient(verify=False, trust_env=False) as client:",
        "    (await client.post(url, headers=headers)).raise_for_status()",
        library="httpx",
    ),
    case(
        "requests",
        HTTP,
        "http.POST",
        "with requests.Session() as session:",
        "    session.trust_env = False",
        "    session.post(url, headers=headers, timeout=20).raise_for_status()",
        library="requests",
    ),
    case(
        "urllib3",
        HTTP,
        "http.POST",
        "with urllib3.PoolManager(timeout=20) as pools:",
        "    assert pools.request('POST', url, headers=headers).status == 204",
        library="urllib3",
    ),
    case(
        "urllib",
        HTTP,
        "http.POST",
        "opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))",
        "try:",
        "    opener.open(urllib.request.Request(url, b'', headers), timeout=20).close()",
        "except urllib.error.HTTPError as error:",
        "    with error:  # it holds the open reply",
        "        raise",
        library="urllib.request",
    ),
    case("files", FILES, "file.write"),
    case(
        "aiohttp",
        HTTP,
        "http.POST",
        "async with aiohttp.ClientSession(raise_for_status=True) as session:",
        "    await session.post(url, headers=headers)",
        library="aiohttp",
    ),
    case(
        "sqlalchemy",
        SQL,
        "sql.commit",
        "with orm.Session(engine) as session, session.begin():",
        "    session.execute(sqlalchemy.text(sql))",
        needs="POSTGRES",
    ),
    case(
        "async sqlalchemy",
        SQL,
        "sql.commit",
        "own = create_async_engine(URL.replace('psycopg', 'asyncpg'), poolclass=sqlalchemy.NullPool)",
        "async with own.begin() as writer:",
        "    await writer.exec_driver_sql(sql)",
        needs="POSTGRES",
    ),
    case(
        "a fixture's psycopg connection",
        SQL,
        "sql.commit",
        "with connection.transaction():",
        "    connection.execute(sql)",
        needs="POSTGRES",
        fixtures="connection",
    ),
    case(
        "async psycopg",
        SQL,
        "sql.commit",
        "async with await psycopg.AsyncConnection.connect(PLAIN_URL) as writer:",
        "    await writer.execute(sql)",
        needs="POSTGRES",
    ),
    case(
        "asyncpg",
        SQL,
        "sql.commit",
        "async with asyncpg.create_pool(PLAIN_URL, min_size=1) as pool:",
        "    async with pool.acquire() as writer, writer.transaction():",
        "        await writer.execute(sql)",
        needs="POSTGRES",
    ),
    case(
        "redis",
        REDIS,
        "redis.INCR",
        "with redis.Redis.from_url(URL) as client:",
        "    client.execute_command(*command)",
        needs="REDIS",
    ),
    case(
        "async redis",
        REDIS,
        "redis.INCR",
        "async with redis.asyncio.Redis.from_url(URL) as client:",
        "    await client.execute_command(*command)",
        needs="REDIS",
    ),
    case("kafka", KAFKA, "kafka.produce"),
]


@pytest.mark.parametrize(("source", "call"), CASES)
def test_the_sweep_finds_the_bug_and_passes_the_cure(pytester, source, call):
    pytester.makepyfile(PRELUDE + source)
    result = pytester.runpytest("-Werror", "-p", "no:asyncio", "-rf")
    result.assert_outcomes(failed=1, passed=1)
    result.stdout.fnmatch_lines([f'*inject_fault("{call}"*', "FAILED *buggy*"])


def test_a_run_imports_no_client_library():
    script = """
import sys
before = set(sys.modules)  # coverage loads sqlite3
from pytest_npipeline import PipelineTestHarness
PipelineTestHarness(lambda b, context: b.connect(b.add_source([1]), b.add_sink(id))).run()
print(*set(sys.modules) - before)
"""
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "pytest_npipeline._interception.adapters" in modules
    libraries = "httpx requests aiohttp sqlalchemy psycopg asyncpg redis confluent_kafka botocore"
    libraries += " django psycopg2 pymysql sqlite3 httpx2 urllib3 aiobotocore openai anthropic"
    assert set(modules).isdisjoint(libraries.split())


def test_a_library_that_a_node_imports_is_watched():
    script = """
import importlib, sys
from pytest_npipeline import PipelineTestHarness

def save(module):
    importlib.import_module(module)
    if module == "sqlite3":
        sys.modules[module].connect(":memory:").execute("SELECT 1").connection.close()

modules, finders = ["sqlite3", "sqlalchemy.orm", "django.db.models", "pymysql"], list(sys.meta_path)
job = lambda b, context: b.connect(b.add_source(modules), b.add_sink(save))
calls = PipelineTestHarness(job).run().should_be_successful().calls
assert [call.name for call in calls] == ["sql.execute"]
assert type(sys.modules["sqlite3"].__loader__).__name__ == "SourceFileLoader"
assert sys.meta_path == finders
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.slow
def test_http_and_aws_clients_that_a_node_imports_are_watched(server):
    script = f"""
from pytest_npipeline import PipelineTestHarness

def save(url):
    import aiobotocore.session, botocore.config, botocore.session, httpx2, urllib.request, urllib3
    urllib.request.build_opener(urllib.request.ProxyHandler({{}})).open(url).close()
    urllib3.request("PUT", url)
    httpx2.post(url, trust_env=False)
    config = botocore.config.Config(proxies={{}}, signature_version=botocore.UNSIGNED)
    s3 = botocore.session.Session().create_client("s3", "us-east-1", endpoint_url=url, config=config)
    s3.get_object(Bucket="bucket", Key="key")

job = lambda b, context: b.connect(b.add_source([{server.url!r}]), b.add_sink(save))
print(*(call.name for call in PipelineTestHarness(job).run().should_be_successful().calls))
"""
    environment = os.environ | {"AWS_EC2_METADATA_DISABLED": "true"}
    names = subprocess.check_output([sys.executable, "-c", script], text=True, env=environment)
    assert names.split() == ["http.GET", "http.PUT", "http.POST", "s3.GetObject"]
