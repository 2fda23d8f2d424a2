"""The plugin's sweep can judge a job that reads and writes real tables under a checkpoint."""

import pytest

from npipeline.connectors import SqlSink, SqlSource


@pytest.mark.explore(only=["sql.commit"])
def test_no_fault_at_a_commit_loses_or_repeats_a_row(sqlite, pipeline_harness):
    sqlite.do("INSERT INTO people (id) VALUES (1), (2)")
    sqlite.do("CREATE TABLE copies (id INTEGER, name TEXT)")

    def copy(builder, context):
        builder.connect(
            builder.add_source(SqlSource(sqlite.url, table="people", cursor="id"), "read"),
            builder.add_sink(SqlSink(sqlite.url, "copies"), "save"),
        )

    pipeline_harness(copy).with_checkpoint().run().should_be_successful()
    assert sqlite.do("SELECT id FROM copies ORDER BY id") == [{"id": 1}, {"id": 2}]


FOLLOWING = [
    {"replace": True},
    {"create": True, "upsert_on": "id", "newer_by": "version"},
    {"create": True, "upsert_on": "id", "delete_when": lambda row: row["id"] == 3},
]


@pytest.mark.slow
@pytest.mark.parametrize("has_checkpoint", [False, True])
@pytest.mark.parametrize("options", FOLLOWING, ids=lambda options: list(options)[-1])
@pytest.mark.explore(rerun=True)
def test_no_fault_spoils_a_table_that_follows_its_source(
    options, has_checkpoint, sqlite, pipeline_harness
):
    sqlite.do("CREATE TABLE copies (id INTEGER PRIMARY KEY, version INTEGER)")
    rows = [{"id": 1, "version": 1}, {"id": 2, "version": 1}]
    rows[1] |= {"name": "new"} if "create" in options else {}

    def copy(builder, context):
        sink = SqlSink(sqlite.url, "copies", **options)
        builder.connect(builder.add_source(rows, "read"), builder.add_sink(sink, "save"))

    harness = pipeline_harness(copy)
    (harness.with_checkpoint() if has_checkpoint else harness).run().should_be_successful()
    assert sqlite.do("SELECT id FROM copies ORDER BY id") == [{"id": 1}, {"id": 2}]


@pytest.mark.parametrize("is_mocked", [False, True])
def test_rows_of_a_failed_replacement_are_no_repeats(is_mocked, sqlite, pipeline_harness):
    def copy(builder, context):
        builder.connect(
            builder.add_source([{"id": 1}, {"id": 2}], "read"),
            builder.add_sink(SqlSink(sqlite.url, "people", replace=True), "save"),
        )

    harness = pipeline_harness(copy)
    (harness.with_mock_sinks() if is_mocked else harness).explore(rerun=True).should_be_safe()
