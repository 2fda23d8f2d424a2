"""The sweep suggests a cure only where it would mend the trial."""

import os

import pytest
from test_marker import findings, one_test, run  # noqa: F401

# ruff: noqa: F811


def cures(result):
    """The output on one line, since a cure is wrapped."""
    assert findings(result)
    return " ".join(result.stdout.str().split())


ASKING = """
    def job(builder, context):
        builder.connect(
            builder.add_source([1, 2], "read"),
            {before}
            builder.add_transform(lambda n: gateway.charge(n) and n, "ask", {options}),
            builder.add_sink(lambda n: ledger.rows.update(a=n), "save"),
        )

    pipeline_harness(job).with_dependency(gateway, "gateway").run()
    assert len(gateway.charges) == 2
"""


def test_once_is_suggested_for_a_paid_call_that_a_rerun_repeats_and_it_mends_that(run):
    marker = "only='save', crashes=False, allow='blind'"
    result = run(one_test(ASKING.format(before="", options=""), marker))
    assert "Give 'ask' once=, and the job a checkpoint, so that" in cures(result)
    run(one_test(ASKING.format(before="", options="once=str"), marker)).assert_outcomes(passed=1)


@pytest.mark.parametrize(
    ("before", "options", "only"),
    [("builder.add_batch(1),", "", "save"), ("", "policy=RETRY", "gateway")],
    ids=["after a batch", "a lost reply"],
)
def test_once_is_not_suggested_where_it_is_refused_or_would_not_help(run, before, options, only):
    body = ASKING.format(before=before, options=options)
    text = cures(run(one_test(body, f"only={only!r}, crashes=False, allow='blind'")))
    assert "took effect twice" in text
    assert "once=" not in text


@pytest.mark.parametrize("has_checkpoint", [True, False])
def test_once_is_suggested_for_a_sink_only_under_a_checkpoint(run, has_checkpoint):
    body = f"""
        harness = pipeline_harness(pipeline_of(lambda n: gateway.charge(n), [1, 2]))
        harness = harness.with_checkpoint() if {has_checkpoint} else harness
        harness.with_dependency(gateway, "gateway").run()
        assert gateway.charges == [1, 2]
    """
    only = "checkpoint" if has_checkpoint else "read"
    text = cures(run(one_test(body, f"only={only!r}")))
    assert ("Give 'pay' once=, so that" in text) == has_checkpoint
    assert "and the job a checkpoint" not in text


TABLE = """
    import contextlib, sqlite3
    from npipeline.connectors import SqlSink

    def sql(statement):
        with contextlib.closing(sqlite3.connect(tmp_path / "db")) as db, db:
            return db.execute(statement).fetchall()

    sql("CREATE TABLE stock (id INTEGER PRIMARY KEY, version INTEGER)")
    sql("CREATE TABLE other (id)")
"""


def replaying(second_id, options, assertion):
    body = f"""
    def job(builder, context):
        builder.set_dead_letter_sink(InMemoryDeadLetterSink())
        builder.connect(
            builder.add_source([dict(id=1, version=1), dict(id={second_id}, version=2)]),
            builder.add_transform(lambda r: gateway.charge(r["version"]) and r, policy=SET_ASIDE),
            builder.add_sink(SqlSink(tmp_path / "db", "stock", upsert_on="id", {options}), "save"),
        )

    pipeline_harness(job).with_dependency(gateway, "gateway", refusals=[ConnectionError]).run()
    assert {assertion}
    """
    return one_test(TABLE + body, "only='gateway', crashes=False, allow='blind'", ", tmp_path")


def test_newer_by_is_suggested_only_if_a_late_row_has_replaced_a_newer_one(run):
    newest = "sql('SELECT version FROM stock') == [(2,)]"
    assert "Give the SqlSink of 'save' newer_by=" in cures(run(replaying(1, "", newest)))
    run(replaying(1, "newer_by='version'", newest)).assert_outcomes(passed=1)
    assert "newer_by=" not in cures(run(replaying(2, "", "gateway.charges == [1, 2]")))


def reloading(statement, options=""):
    body = f"""
    sql("INSERT INTO stock VALUES (9, 1)")

    def rows():
        sql({statement!r})
        yield dict(id=1, version=gateway.charge(1, key=1) and 2)

    sink = SqlSink(tmp_path / "db", "stock", {options})
    harness = pipeline_harness(pipeline_of(sink, rows)).with_dependency(gateway, "gateway")
    harness.with_invariant(lambda: sql("SELECT * FROM stock")).run()
    """
    return one_test(TABLE + body, "only='gateway', crashes=False, allow='blind'", ", tmp_path")


def test_replace_is_suggested_only_if_the_job_empties_the_table_of_its_sink(run):
    assert "Give the SqlSink of 'pay' replace=True" in cures(run(reloading("DELETE FROM stock")))
    run(reloading("DELETE FROM other", "replace=True")).assert_outcomes(passed=1)
    assert "replace=True" not in cures(run(reloading("DELETE FROM stock WHERE id > 5")))


FILES = """
    import json
    path = tmp_path / "done.json"
    path.write_text("[]")

    def pay(order):
        done = json.loads(path.read_text())
        with open(path, "w") as file:
            file.write(json.dumps(sorted({*done, order})))
            file.flush()

    pipeline_harness(pipeline_of(pay, [1])).run()
    assert json.loads(path.read_text()) == [1]
"""


def test_a_torn_json_file_is_one_fault_and_no_used_up_fixture(run):
    text = cures(run(one_test(FILES, "only='file.write'", ", tmp_path")))
    assert "JSONDecodeError: Expecting value" in text
    assert "used up" not in text
    assert "then the disk filled up" not in text
    assert "file.open had succeeded" not in text


HTTP = """
    import httpx

    def answer(request):
        return httpx.Response(404 if request.method == "GET" else 204)

    api = httpx.AsyncClient(transport=httpx.MockTransport(answer), base_url="http://127.0.0.1")
    sent = []
"""


def test_an_error_that_is_swallowed_after_retries_is_called_swallowed(run):
    body = """
    async def pay(order):
        await api.get("/")
        for part in "ab":
            for _ in range(3):
                try:
                    (await api.post("/", content=part)).raise_for_status()
                except httpx.HTTPError:
                    continue
                sent.append(part)
                break

    pipeline_harness(pipeline_of(pay, [1])).run()
    assert sent == ["a", "b"]
    """
    text = cures(run(one_test(HTTP + body, "only='http.POST', crashes=False")))
    assert "http.POST failed 3 times, and no policy heard of it" in text  # The GET got a 404.


def test_an_endless_retry_with_an_expired_token_is_told_to_log_in(run):
    body = """
    async def pay(order):
        for _ in range(20):
            reply = await api.put("/", headers={"Authorization": "Bearer a"})
            if reply.status_code != 401:
                return sent.append(reply.raise_for_status())
        await asyncio.Event().wait()

    pipeline_harness(pipeline_of(pay, [1])).run()
    assert sent
    """
    text = cures(run(one_test(HTTP + body, "only='http', crashes=False")))
    assert "answered 401 20 times, and the run got stuck" in text
    assert "Usual cure: After a 401, log in again" in text


def test_a_hang_after_a_full_disk_gets_no_cure_for_a_torn_file(run):
    body = """
    async def pay(order):
        try:
            (tmp_path / "a").write_text("whole")
        except OSError:
            await asyncio.Event().wait()

    pipeline_harness(pipeline_of(pay, [1])).run()
    """
    text = cures(run(one_test(body, "only='file.write', allow='blind'", ", tmp_path")))
    assert "torn, in 1 trial" in text
    assert "os.replace" not in text


@pytest.mark.skipif("NPIPELINE_TEST_REDIS_URL" not in os.environ, reason="needs a server")
def test_a_consumer_that_never_reads_its_pending_messages_is_told_to(run):
    body = """
    import os, uuid, redis, redis.backoff, redis.retry
    url, retry = os.environ["NPIPELINE_TEST_REDIS_URL"], redis.retry.Retry(redis.backoff.NoBackoff(), 1)
    with redis.Redis.from_url(url, retry=retry, retry_on_error=[redis.ConnectionError]) as client:
        client.xgroup_create(stream := uuid.uuid4().hex, "g", mkstream=True)
        client.expire(stream, 600)
        client.xadd(stream, {"n": 1})

        def messages():
            while reply := client.xreadgroup("g", "worker", {stream: ">"}):
                yield from reply[0][1]

        pipeline_harness(pipeline_of(lambda m: client.xack(stream, "g", m[0]), messages)).run()
        pending = client.xpending(stream, "g")["pending"]
        client.delete(stream)
    assert pending == 0
    """
    text = cures(run(one_test(body, "allow='blind'")))
    assert text.count("Usual cure: A message that was read") == text.count("Usual cure") > 0
