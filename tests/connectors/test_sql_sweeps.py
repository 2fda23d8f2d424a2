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
