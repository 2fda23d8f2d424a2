"""A large batch goes to PostgreSQL by COPY, and is stored or refused exactly as by INSERT."""

import itertools
import logging
import os
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from uuid import UUID

import attrs
import pydantic
import pytest
import sqlalchemy as sa

from npipeline import (
    InMemoryDeadLetterSink,
    PipelineContext,
    PipelineRunner,
    ResiliencePolicyBuilder,
)
from npipeline.connectors import RowError, SqlSink

FEWEST_ROWS = "npipeline.connectors._sql.bulk.FEWEST_ROWS"


@pytest.fixture
def engine(postgres):
    """An engine whose list `copies` has each COPY that the server completed."""
    options = {"options": "-ctimezone=Europe/Berlin"}
    engine = sa.create_engine(postgres.url, connect_args=options)
    engine.copies = []

    @sa.event.listens_for(engine, "after_cursor_execute")
    def note(connection, cursor, statement, *_):
        engine.copies += [statement] * statement.startswith("COPY")

    yield engine
    engine.dispose()


@pytest.fixture
def both_ways(engine, monkeypatch):
    """Writes the batches to the table `t` without COPY and with it, and requires one outcome.

    It returns the stored rows as text, each batch's error, and how many COPYs were made.
    """

    def outcome(fewest, setup, batches, options):
        monkeypatch.setattr(FEWEST_ROWS, fewest)
        errors = []
        with engine.connect() as connection:
            connection.connection.driver_connection.execute(setup)
            connection.begin()
            with SqlSink(connection, "t", **options) as sink:
                for batch in batches:
                    try:
                        errors.append(sink(batch))
                    except (sa.exc.DBAPIError, RowError) as error:
                        errors.append((type(error), str(error)))
            return connection.scalars(sa.text("SELECT t::text FROM t ORDER BY 1")).all(), errors

    def both_ways(setup, *batches, **options):
        engine.copies.clear()
        inserted = outcome(10**9, setup, batches, options)
        assert not engine.copies
        assert outcome(2, setup, batches, options) == inserted
        return *inserted, len(engine.copies)

    return both_ways


TEXTS = ["", " 7 ", "1.005", "t", "abc  ", "\\N", "\\.", "a\tb\r\nc\\", "é%s", "\0", "\ud800", "{}"]
NUMBERS = [0, 1, -(2**15) - 1, 2**53 + 1, 10**30, True, 0.1 + 0.2, 2.0, -0.0, 1e300, float("nan")]
NUMBERS += [1 + 2**-24, *map(Decimal, ["1.005", "1E+2", "-0.00", "NaN", "Infinity", "1E-30"])]
TIMES = [
    datetime(2026, 10, 25, 2, 30, 0, 999_999),
    datetime(2026, 3, 29, 2, 30),
    datetime(1, 1, 1, tzinfo=UTC),
    datetime(2026, 1, 1, tzinfo=timezone(timedelta(hours=5, seconds=7))),
    datetime(2026, 1, 1, tzinfo=timezone(timedelta(hours=23))),
    *(date(33, 4, 5), time(23, 59, 59, 999_999), timedelta(hours=1), "2026-03-14", "infinity"),
]
OTHERS = [None, UUID(int=5), b"\0\\\n", {"a": "\\\n"}, [1, None], ["a\tb"]]
COLUMN_TYPES = [
    *("smallint", "bigint", "numeric", "numeric(5, 2)", "real", "double precision", "boolean"),
    *("text", "varchar(3)", "char(3)", "date", "time(0)", "timestamp(3)", "timestamptz"),
    *("uuid", "bytea", "json", "jsonb", "integer[]", "varchar(3)[]", "mood"),
]


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"upsert_on": "id"}], ids=["append", "upsert"])
@pytest.mark.parametrize("column", COLUMN_TYPES)
def test_each_value_is_stored_or_refused_as_by_insert(column, options, both_ways):
    setup = f"CREATE TYPE mood AS ENUM ('t'); CREATE TABLE t (id int PRIMARY KEY, v {column})"
    batches = [
        [{"id": 2 * n, "v": value}, {"id": 2 * n + 1, "v": None}]
        for n, value in enumerate([*TEXTS, *NUMBERS, *TIMES, *OTHERS])
    ]
    rows, errors, copies = both_ways(setup, *batches, **options)
    assert len(rows) > 2
    assert any(errors)
    assert copies > 1


PLAIN = "CREATE TABLE t (id int PRIMARY KEY, v int)"
ROWS = [{"id": 2, "v": 1}, {"id": 1, "v": 1}]
COUNT = "CREATE FUNCTION seen() RETURNS bigint STABLE LANGUAGE plpgsql AS "
COUNT += "'BEGIN RETURN (SELECT count(*) FROM t); END'"
DIFFERENT_UNDER_COPY = {
    "view": "CREATE TABLE u (id int PRIMARY KEY, v int); CREATE VIEW t AS SELECT * FROM u",
    "rule": f"{PLAIN}; CREATE RULE r AS ON INSERT TO t WHERE new.id = 1 DO INSTEAD NOTHING",
    "row security": f"{PLAIN}; ALTER TABLE t ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY; "
    "CREATE POLICY p ON t USING (true)",
    "identity": "CREATE TABLE t (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, v int)",
    "generated": "CREATE TABLE t (id int PRIMARY KEY, v int GENERATED ALWAYS AS (id) STORED)",
    "domain": f"{PLAIN}; CREATE DOMAIN d AS int NOT NULL; ALTER TABLE t ADD w d",
    "own foreign key": "CREATE TABLE t (id int PRIMARY KEY, v int REFERENCES t)",
    "deferrable": "CREATE TABLE t (id int PRIMARY KEY, v int, UNIQUE (id, v) DEFERRABLE)",
    "default": f"{PLAIN}; {COUNT}; ALTER TABLE t ADD w int DEFAULT seen()",
    "check": f"{PLAIN}; {COUNT}; ALTER TABLE t ADD CHECK (seen() < 1)",
    "trigger": f"{PLAIN}; CREATE FUNCTION f() RETURNS trigger LANGUAGE plpgsql AS "
    "'BEGIN UPDATE t SET v = v + 1; RETURN NULL; END'; "
    "CREATE TRIGGER g AFTER INSERT ON t EXECUTE FUNCTION f()",
    "partitions": f"{PLAIN} PARTITION BY RANGE (id); CREATE TABLE p PARTITION OF t DEFAULT",
}


@pytest.mark.parametrize("options", [{}, {"upsert_on": "id"}], ids=["append", "upsert"])
@pytest.mark.parametrize("table", DIFFERENT_UNDER_COPY)
def test_insert_is_kept_where_copy_could_differ(table, options, both_ways):
    assert both_ways(DIFFERENT_UNDER_COPY[table], ROWS, **options)[2] == 0


def test_an_upsert_cannot_swap_values_that_another_table_refers_to(both_ways):
    setup = """CREATE TABLE t (id int PRIMARY KEY, v int UNIQUE); INSERT INTO t VALUES (1, 1);
        CREATE TABLE child (v int REFERENCES t (v)); INSERT INTO child VALUES (1)"""
    _, errors, _ = both_ways(setup, [{"id": 1, "v": 2}, {"id": 2, "v": 1}], upsert_on="id")
    assert errors[0][0] is sa.exc.IntegrityError


@pytest.mark.parametrize("options", [{}, {"upsert_on": "V%:x"}], ids=["append", "upsert"])
def test_columns_that_are_left_out_are_filled_in_the_order_of_the_rows(options, both_ways):
    setup = """CREATE TABLE t (a serial, b int GENERATED ALWAYS AS IDENTITY, c text DEFAULT 'c',
        d int GENERATED ALWAYS AS ("V%:x" * 2) STORED, "V%:x" int UNIQUE)"""
    outcome = both_ways(setup, [{"V%:x": 9}, {"V%:x": 3}], **options)
    assert outcome == (["(1,1,c,18,9)", "(2,2,c,6,3)"], [None], 1)


@pytest.mark.slow
def test_a_batch_that_outlasts_the_statement_timeout_is_inserted(engine, postgres):
    postgres.do("ALTER TABLE people ADD slow text DEFAULT pg_sleep(0.005)")
    with engine.connect() as connection, SqlSink(connection, "people") as sink:
        connection.exec_driver_sql("SET statement_timeout = 900")
        sink(people(200))
        assert connection.scalar(sa.text("SELECT count(*) FROM people")) == 200
    assert not engine.copies


def test_the_error_is_that_of_the_first_bad_row(both_ways):
    duplicate = [{"id": 1, "v": "a"}] * 2
    setup = "CREATE TABLE t (id int PRIMARY KEY, v varchar(1))"
    _, errors, _ = both_ways(setup, *([*duplicate, {"id": 2, "v": bad}] for bad in ("ab", "é" * 9)))
    assert [error for error, _ in errors] == [sa.exc.IntegrityError] * 2


@pytest.mark.parametrize("again", [1, "01"])
def test_the_last_row_of_a_key_wins(again, both_ways):
    rows, *_ = both_ways(PLAIN, [{"id": 1, "v": 1}, {"id": again, "v": 2}], upsert_on="id")
    assert rows == ["(1,2)"]


def test_a_repeated_key_uses_up_no_more_serial_numbers(both_ways):
    batch = [{"id": 1, "v": 1}, {"id": 1, "v": 2}]
    assert both_ways(f"{PLAIN}; ALTER TABLE t ADD n serial", batch, upsert_on="id")[0] == [
        "(1,2,1)"
    ]


def test_newer_by_delete_when_and_create_apply(both_ways):
    later = [{"id": 1, "v": 0}, {"id": 2, "v": 5}]
    outcome = both_ways(PLAIN, ROWS, later, upsert_on="id", newer_by="v")
    assert outcome == (["(1,1)", "(2,5)"], [None, None], 2)
    mixed = [*ROWS, {"id": 1}, {"id": 3, "v": 3}, {"id": 4, "v": 4}]
    outcome = both_ways(PLAIN, mixed, upsert_on="id", delete_when=lambda row: "v" not in row)
    assert outcome == (["(2,1)", "(3,3)", "(4,4)"], [None], 2)
    wider = [{"id": 1, "w": 0.1 + 0.2}, {"id": 2, "w": 1}]
    outcome = both_ways("SELECT", ROWS, wider, upsert_on="id", create=True)
    assert outcome == (["(1,1,0.30000000000000004)", "(2,1,1)"], [None, None], 2)


@dataclass
class Pair:
    id: object
    v: object


@dataclass
class Triple(Pair):
    w: object


@attrs.define
class Private:
    id: int
    _v: int


class Hiding(pydantic.BaseModel):
    id: int
    v: int = pydantic.Field(exclude=True)


BATCHES = {
    "dataclass": ([Pair(1, 2), Pair(2, Decimal(3))], ["(1,2,9)", "(2,3,9)"]),
    "subclass": ([Pair(1, 2), Triple(2, 3, 4)], ["(1,2,9)", "(2,3,4)"]),
    "attrs": ([Private(1, 2), Private(2, 3)], ["(1,2,9)", "(2,3,9)"]),
    "model": ([Hiding(id=1, v=2), Hiding(id=2, v=3)], ["(1,,9)", "(2,,9)"]),
    "other order": ([{"id": 1, "v": 2}, {"v": 3, "id": 2}], ["(1,2,9)", "(2,3,9)"]),
    "more keys": ([{"id": 1}, {"id": 2, "v": 3}], ["(1,,9)", "(2,3,9)"]),
    "unknown column": ([{"id": 1, "x": 2}, {"id": 2, "x": 3}], []),
    "no key": ([{"v": 2}, {"v": 3}], []),
    "null key": ([Pair(1, 2), Pair(None, 3)], []),
    "two bad values": ([Pair(1, 2.5), Pair(2.5, 3)], []),
}


@pytest.mark.parametrize("name", BATCHES)
def test_a_large_batch_is_taken_apart_as_each_row_is(name, both_ways):
    batch, stored = BATCHES[name]
    setup = "CREATE TABLE t (id int UNIQUE, v int, w int DEFAULT 9)"
    rows, errors, _ = both_ways(setup, batch, upsert_on="id")
    assert rows == stored
    assert any(errors) == (not stored)


def people(count):
    return [{"id": number, "name": "x"} for number in range(count)]


def test_a_column_that_loses_its_zone_still_gets_the_instant(engine, postgres):
    postgres.do("CREATE TABLE t (v timestamptz)")
    with SqlSink(engine, "t") as sink:
        postgres.do("ALTER TABLE t ALTER v TYPE timestamp")
        sink([{"v": datetime(2026, 1, 1, tzinfo=UTC)}] * 200)
    assert postgres.do("SELECT DISTINCT v FROM t") == [{"v": datetime(2026, 1, 1, 1)}]


def test_sqlalchemy_still_applies_a_tables_defaults_and_a_schema_map(engine, postgres):
    columns = sa.Column("id", sa.Integer), sa.Column("name", sa.Text, default="ours")
    with SqlSink(engine, sa.Table("people", sa.MetaData(), *columns)) as sink:
        sink([{"id": number} for number in range(200)])
    assert postgres.do("SELECT DISTINCT name FROM people") == [{"name": "ours"}]
    postgres.do("DELETE FROM people")
    with engine.connect() as connection, SqlSink(connection, "people") as sink:
        connection.exec_driver_sql("CREATE TEMP TABLE people (id int, name text)")
        connection.execution_options(schema_translate_map={None: postgres.url.username})
        sink(people(200))
        connection.commit()
    assert len(postgres.do("SELECT id FROM people")) == 200


def test_an_upsert_leaves_no_temporary_table(engine):
    with SqlSink(engine, "people", upsert_on="id") as sink:
        sink(people(199))
        assert not engine.copies
        sink(people(200))
        assert engine.copies
    with engine.connect() as connection:
        assert sa.inspect(connection).get_temp_table_names() == []


@pytest.mark.parametrize("obstacle", ["two phases", "event trigger", "no right"])
def test_an_upsert_uses_insert_where_a_temporary_table_may_fail(obstacle, postgres):
    """The server's owner makes each change in a transaction that is rolled back."""
    owner = sa.make_url(os.environ["NPIPELINE_TEST_POSTGRES_URL"])
    changes = {
        "two phases": "SELECT",
        "event trigger": "CREATE FUNCTION f() RETURNS event_trigger LANGUAGE plpgsql AS "
        "'BEGIN END'; CREATE EVENT TRIGGER g ON ddl_command_start EXECUTE FUNCTION f()",
        "no right": f"REVOKE TEMPORARY ON DATABASE {owner.database} FROM PUBLIC",
    }
    statements = []
    with sa.create_engine(owner, poolclass=sa.NullPool).connect() as connection:
        connection.begin_twophase() if obstacle == "two phases" else connection.begin()
        role = postgres.url.username
        connection.exec_driver_sql(
            f"SET search_path = {role}; {changes[obstacle]}; SET ROLE {role}"
        )
        sa.event.listen(connection, "before_cursor_execute", lambda *a: statements.append(a[2]))
        with SqlSink(connection, "people", upsert_on="id") as sink:
            sink(people(200))
        assert connection.scalar(sa.text("SELECT count(*) FROM people")) == 200
    assert not any(statement.startswith(("CREATE", "COPY")) for statement in statements)


def test_a_lock_timeout_is_not_tried_again(engine, postgres):
    with engine.connect() as connection, SqlSink(connection, "people") as sink:
        connection.exec_driver_sql("SET lock_timeout = 1")
        with postgres.engine.begin() as other:
            other.exec_driver_sql("LOCK people")
            statements = []
            sa.event.listen(connection, "before_cursor_execute", lambda *a: statements.append(a[2]))
            with pytest.raises(sa.exc.OperationalError, match="lock timeout"):
                sink(people(200))
    assert not any(statement.startswith("INSERT") for statement in statements)


@pytest.mark.parametrize("options", [{}, {"upsert_on": "id"}, {"replace": True}], ids=str)
def test_a_checkpointed_job_sets_aside_only_the_bad_row(options, engine, postgres, tmp_path):
    rows, letters = people(800), InMemoryDeadLetterSink()
    rows[7]["name"] = "x" * 21
    policy = ResiliencePolicyBuilder().on(sa.exc.DataError).split(then="dead_letter").build()

    def load(builder, context):
        sink = builder.add_sink(SqlSink(engine, "people", **options), policy=policy)
        builder.connect(builder.add_source(rows), builder.add_batch(400), sink)

    context = PipelineContext(checkpoint=tmp_path / "job.db", dead_letter_sink=letters)
    PipelineRunner().run(load, context)
    assert postgres.do("SELECT * FROM people ORDER BY id") == rows[:7] + rows[8:]
    assert len(letters.letters) == 1
    assert engine.copies


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"upsert_on": "id"}], ids=["append", "upsert"])
@pytest.mark.explore(rerun=True, only=["sql.execute", "sql.commit"])
def test_no_fault_loses_or_repeats_a_copied_row(options, engine, postgres, pipeline_harness):
    def load(builder, context):
        sink = builder.add_sink(SqlSink(engine, "people", **options), "save")
        builder.connect(builder.add_source([people(200)], "read"), sink)

    pipeline_harness(load).with_checkpoint().run().should_be_successful()
    assert postgres.do("SELECT * FROM people ORDER BY id") == people(200)
    assert engine.copies


@pytest.mark.parametrize("error", [sa.exc.OperationalError, sa.exc.DataError])
def test_a_fault_at_a_copy_reaches_the_policy(error, engine, postgres, pipeline_harness):
    def load(builder, context):
        policy = ResiliencePolicyBuilder().on(error).skip().build()
        sink = builder.add_sink(SqlSink(engine, "people"), "save", policy=policy)
        builder.connect(builder.add_source(people(400), "read"), builder.add_batch(200), sink)

    def is_first_copy(call):
        statement, rows = call.args
        return statement.startswith("COPY") and rows[0] == (0, "x")

    harness = pipeline_harness(load).with_fault("sql.execute", when=is_first_copy, error=error)
    harness.run().should_be_successful()
    assert postgres.do("SELECT * FROM people ORDER BY id") == people(400)[200:]


@pytest.mark.parametrize(("pause", "batch", "warnings"), [(0, None, 1), (9, None, 0), (0, 1, 0)])
def test_a_job_that_waits_for_single_rows_is_told_of_add_batch(
    pause, batch, warnings, sqlite, run, caplog, monkeypatch
):
    """On this clock, a call takes 5 seconds, and the next begins `pause` seconds later."""
    times = itertools.accumulate(itertools.cycle([pause, 5]))
    fake = type("time", (), {"perf_counter": staticmethod(times.__next__)})
    monkeypatch.setattr("npipeline.connectors._sql.sink.time", fake)
    monkeypatch.setattr("npipeline.connectors._sql.sink._SINGLE_ROWS_WATCHED", 10)
    with caplog.at_level(logging.WARNING):
        run(people(30), SqlSink(sqlite.url, "people"), batch=batch)
    assert caplog.text.count("add_batch(1000)") == warnings
