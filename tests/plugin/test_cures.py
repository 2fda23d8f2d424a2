"""The sweep suggests `once=` and the options of `SqlSink` only where they mend the trial."""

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
