"""A copy keeps what a driver's value would drop, or refuses the row."""

import copy
import json
import pickle
from dataclasses import dataclass
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Any

import pydantic
import pytest
import sqlalchemy as sa

from npipeline import (
    JsonLinesDeadLetterSink,
    PipelineContext,
    PipelineRunner,
    ResiliencePolicyBuilder,
    read_dead_letters,
)
from npipeline.connectors import (
    JSON_NULL,
    CsvSink,
    JsonLinesSink,
    ParquetSink,
    ParquetSource,
    RowError,
    SqlSink,
    SqlSource,
)
from npipeline.documents import aggregate
from npipeline.extend import fingerprint

DOCUMENT = '{"a": [12345678901234567.89, 1.10, 0.5, null], "b": "1.0"}'
AT_RISK = {
    "jsonb": [DOCUMENT, "null", None, "1e400", "0.10", '"12"'],
    "json": [DOCUMENT, "null", "1E5"],
    "jsonb[]": ['{"null",NULL,1.10,"\\"a\\\\\\\\,\\"","[1.0]"}', "{{1},{2}}", "{}"],
    "interval": ["1 year 2 mons 3 days", "25:00:00", "-01:00:00", "1 day -00:00:01", "2 days"],
    "interval[]": ['{"1 mon",NULL,36:00:00}'],
    "int[]": ["[0:1]={1,2}", "{1}"],
    "timestamp": ["infinity", "-infinity"],
    "date[]": ["{infinity,2026-01-01}"],
    "daterange": ["[2026-01-01,infinity)"],
    "time": ["24:00:00", "10:24:00"],
    "float8": ["0.30000000000000004"],
}


def fill(db, types):
    """Creates the tables `a` and `b`, and gives `a` a row for each value."""
    columns = ", ".join(f"c{n} {name}" for n, name in enumerate(types))
    for table in "ab":
        db.do(f"CREATE TABLE {table} (id INT PRIMARY KEY, {columns})")
    for n, values in enumerate(types.values()):
        for m, value in enumerate(values):
            db.do(f"INSERT INTO a (id, c{n}) VALUES (?, ?)", n * 10 + m, value)


def as_text(db, table):
    return db.do(f"SELECT CAST({table} AS text) AS v FROM {table} ORDER BY id")


@pytest.mark.parametrize("has_checkpoint", [False, True])
def test_a_postgres_copy_is_exact(has_checkpoint, any_postgres, tmp_path):
    db = any_postgres
    fill(db, AT_RISK)
    db.do("ALTER ROLE current_user SET extra_float_digits = 0")

    def define(builder, context):
        source = builder.add_source(SqlSource(db.url, table="a"))
        builder.connect(source, builder.add_batch(99), builder.add_sink(SqlSink(db.url, "b")))

    store = tmp_path / "ck.db" if has_checkpoint else None
    PipelineRunner().run(define, PipelineContext(checkpoint=store))
    db.do("ALTER ROLE current_user RESET extra_float_digits")
    assert as_text(db, "b") == as_text(db, "a")


@pytest.fixture
def odd_row(postgres, read):
    """A row with each of the values that remember more than their built-in type."""
    query = "SELECT 1 id, CAST(:j AS jsonb) j, CAST('null' AS jsonb) n, interval '1 mon' i"
    postgres.do(f"CREATE TABLE a AS {query.replace(':j', repr(DOCUMENT))}; CREATE TABLE b (LIKE a)")
    [row] = read(SqlSource(postgres.url, table="a"))
    return row


def test_such_values_behave_as_the_drivers_do(odd_row):
    plain = {"id": 1, "j": json.loads(DOCUMENT), "n": None, "i": timedelta(30)}
    assert odd_row == plain | {"n": JSON_NULL}
    assert (bool(JSON_NULL), repr(JSON_NULL)) == (False, "JSON_NULL")
    assert type(odd_row["i"] * 2) is timedelta
    assert aggregate([odd_row | {"i": 1}], []) == [plain | {"i": 1}]
    # A resume compares this number with the one that release 0.2.0 saved.
    assert fingerprint(odd_row, {}) == fingerprint(plain, {})


def test_they_survive_a_copy_a_worker_and_a_dead_letter(odd_row, postgres, run, tmp_path):
    policy = ResiliencePolicyBuilder().on_any().dead_letter().build()
    row = pickle.loads(pickle.dumps(copy.deepcopy(PipelineContext().copy(odd_row))))
    path = tmp_path / "dead.jsonl"
    run([row, {}], lambda row: row and 1 / 0, policy=policy, letters=JsonLinesDeadLetterSink(path))
    run([letter.item for letter in read_dead_letters(path)], SqlSink(postgres.url, "b"))
    assert as_text(postgres, "b") == as_text(postgres, "a")


@pytest.mark.parametrize("sink", [JsonLinesSink, CsvSink, ParquetSink])
def test_a_file_gets_the_built_in_values(sink, odd_row, run, read, tmp_path):
    odd_row["f"] = odd_row["j"]["a"][1]
    plain = {"id": 1, "j": json.loads(DOCUMENT), "n": None, "i": timedelta(30), "f": 1.1}
    for name, row in {"odd": odd_row, "plain": plain}.items():
        run([row], sink(tmp_path / name))
    content = (
        (lambda path: read(ParquetSource(path)))
        if sink is ParquetSink
        else type(tmp_path).read_text
    )
    assert content(tmp_path / "odd") == content(tmp_path / "plain")


@dataclass
class Loose:
    id: int
    j: dict
    n: Any
    i: timedelta


class LooseModel(pydantic.BaseModel):
    id: int
    j: dict
    n: Any
    i: timedelta


@pytest.mark.parametrize("row_type", [Loose, LooseModel])
def test_a_copy_through_a_row_type_is_exact(row_type, odd_row, postgres, run):
    run(SqlSource(postgres.url, table="a", row_type=row_type), SqlSink(postgres.url, "b"))
    assert as_text(postgres, "b") == as_text(postgres, "a")


def test_a_typed_field_gets_none_for_the_null_of_json(odd_row, postgres, read):
    @dataclass
    class Typed:
        n: dict | None

    assert read(SqlSource(postgres.url, table="a", row_type=Typed)) == [Typed(None)]


def test_other_databases_get_the_digits_and_refuse_the_months(odd_row, mariadb, sqlite, run, read):
    @dataclass
    class Parsed:
        j: dict

    for db in (mariadb, sqlite):
        db.do("CREATE TABLE t (j JSON, n JSON, i TIME)")
        run([{"j": odd_row["j"], "n": odd_row["n"]}], SqlSink(db.url, "t"))
        run(read(SqlSource(db.url, table="t", row_type=Parsed)), SqlSink(db.url, "t"))
        assert db.do("SELECT j, n FROM t") == [{"j": DOCUMENT, "n": n} for n in ("null", None)]
    with pytest.raises(RowError, match="column 'i': the interval has months"):
        run([{"i": odd_row["i"]}], SqlSink(mariadb.url, "t"))


def test_the_callers_engine_keeps_its_own_way_to_read_json(any_postgres, read):
    query = "SELECT CAST('[1.10]' AS jsonb) AS j, CAST('null' AS jsonb) AS n"
    engine = sa.create_engine(
        any_postgres.url, json_deserializer=lambda text: json.loads(text, parse_float=str)
    )
    assert read(SqlSource(engine, query)) == [{"j": ["1.10"], "n": JSON_NULL}]
    with engine.connect() as connection:
        assert connection.exec_driver_sql(query).one() == (["1.10"], None)
    engine.dispose()


@pytest.mark.parametrize("cursor", [None, "id"])
def test_a_mariadb_table_is_copied_with_all_digits_of_a_float(cursor, mariadb, run, read):
    fill(mariadb, {"FLOAT": [0.1, 1.2345678, 16777216, None]})
    source = SqlSource(mariadb.url, table="a", cursor=cursor)
    assert read(source) == mariadb.do("SELECT * FROM a")
    run(source, SqlSink(mariadb.url, "b"))
    assert mariadb.do("SELECT c0 + 0e0 FROM b") == mariadb.do("SELECT c0 + 0e0 FROM a")


def test_a_mariadb_table_is_copied_through_the_hour_that_comes_twice(mariadb, run):
    for table in "ab":
        mariadb.do(f"CREATE TABLE {table} (id INT PRIMARY KEY, at TIMESTAMP(6), made TIMESTAMP)")
    mariadb.do("""
        SET STATEMENT time_zone = '+00:00' FOR INSERT INTO a SELECT seq,
        TIMESTAMP '2026-10-24 23:30:00.5' + INTERVAL seq * 30 MINUTE, '2026-10-25 00:10:00'
        FROM seq_0_to_6
    """)
    url = mariadb.url.update_query_dict({"init_command": "SET time_zone = 'Europe/Berlin'"})
    run(SqlSource(url, table="a"), SqlSink(url, "b"), batch=9)
    instants = "SELECT id, UNIX_TIMESTAMP(at), UNIX_TIMESTAMP(made) FROM {} ORDER BY id"
    assert mariadb.do(instants.format("b")) == mariadb.do(instants.format("a"))
    # Just before the hour, a time comes only once, so its fold means nothing.
    run([{"id": 9, "at": datetime(2026, 10, 25, 1, 30, 0, 500000, fold=1)}], SqlSink(url, "b"))
    assert len(mariadb.do("SELECT DISTINCT UNIX_TIMESTAMP(at) FROM b WHERE id IN (0, 9)")) == 1


@pytest.mark.parametrize("column", ["NUMERIC", "DECIMAL(30, 2)", "MONEY", "JSON"])
@pytest.mark.parametrize("text", ["12345678901234567.89", "1" + "0" * 20 + "1", "1e400"])
def test_sqlite_refuses_a_number_whose_digits_it_would_drop(column, text, sqlite, run):
    sqlite.do(f"CREATE TABLE t (n {column})")
    for value in [text] if column == "JSON" else [text, Decimal(text)]:
        with pytest.raises(RowError, match="column 'n': SQLite would keep this number as a float"):
            run([{"n": value}], SqlSink(sqlite.url, "t"))


def test_sqlite_takes_a_number_that_it_can_keep(sqlite, run):
    sqlite.do("CREATE TABLE t (n NUMERIC, t TEXT, r REAL)")
    long = Decimal("12345678901234567.89")
    numbers = [Decimal("19.90"), Decimal("9007199254740993.00"), "0.30000000000000004", "n/a"]
    run([[{"n": n, "t": long, "r": long} for n in numbers]], SqlSink(sqlite.url, "t"))
    kept = [19.9, 9007199254740993, 0.1 + 0.2, "n/a"]
    assert sqlite.do("SELECT * FROM t") == [
        {"n": n, "t": str(long), "r": float(long)} for n in kept
    ]
