"""`create=`, `newer_by=` and `delete_when=` keep a table in step with its source."""

import enum
import json
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from typing import Any, Literal, NamedTuple
from uuid import UUID

import pydantic
import pytest
import sqlalchemy as sa

from npipeline import ConfigurationError, InMemoryDeadLetterSink, ResiliencePolicyBuilder
from npipeline.connectors import JSON_NULL, MissingFileError, RowError, SqlSink, SqlSource

SPLIT = ResiliencePolicyBuilder().on(RowError).split(then="dead_letter").build()
NOON = datetime(2026, 3, 4, 12, 0, 0, 123456)


def columns(db, table="t"):
    return {each["name"]: each for each in sa.inspect(db.engine).get_columns(table)}


def save(db, rows, table="t", **options):
    with SqlSink(db.url, table, **options) as sink:
        sink(rows)


def names(db):
    return {row["id"]: row["name"] for row in db.do("SELECT * FROM t")}


def test_a_table_is_made_from_the_first_rows(any_driver):
    db, first = any_driver, {"id": 2**40, "n": 10, "zip": "007", "at": NOON, "tags": ["a"]}
    save(db, [first | {"later": None}], create=True, upsert_on="id")
    save(db, [{"id": 1, "n": 10.5}, {"id": 2, "n": 0.1 + 0.2}], create=True, upsert_on="id")
    rows = db.do("SELECT * FROM t ORDER BY id")
    assert [Decimal(str(row["n"])) for row in rows] == [10.5, Decimal(repr(0.1 + 0.2)), 10]
    assert list(rows[2]) == list(first)
    assert (rows[2]["id"], rows[2]["zip"], str(rows[2]["at"])) == (2**40, "007", str(NOON))
    assert json.loads(str(rows[2]["tags"]).replace("'", '"')) == ["a"]
    assert isinstance(columns(db)["id"]["type"], sa.BigInteger)
    assert sa.inspect(db.engine).get_pk_constraint("t")["constrained_columns"] == ["id"]


class Plan(enum.Enum):
    FREE = "free"


@dataclass
class Customer:
    id: UUID
    visits: int | None
    plan: Plan | None
    level: Literal[1, 2] | None
    score: float
    paid: Decimal | int
    active: bool
    born: date
    seen: datetime
    opens: time
    photo: bytes
    tags: list[str] | None
    anything: Any


def test_a_table_is_made_from_the_rows_class(db, read):
    times = (NOON.date(), NOON, NOON.time())
    first = Customer(UUID(int=1), None, None, None, 0.1, 3, True, *times, b"\0\xff", None, None)
    save(db, first, create=True, upsert_on="id")
    types = {name: each["type"] for name, each in columns(db).items()}
    assert list(types) == list(vars(first))[:-1]
    assert all(isinstance(types[name], sa.BigInteger) for name in ("visits", "level"))
    changes = {"plan": Plan.FREE, "paid": Decimal("1.5"), "tags": ["é"], "anything": "x"}
    second = Customer(**vars(first) | changes)
    save(db, second, create=True, upsert_on="id")
    assert read(SqlSource(db.url, table="t", row_type=Customer)) == [second]


def test_models_and_named_tuples_are_classes_too(sqlite):
    class Model(pydantic.BaseModel):
        a: int | None = None

    class Pair(NamedTuple):
        b: str | None
        c: int | str

    save(sqlite, [Model(), Pair(None, 1), {"d": JSON_NULL}], create=True)
    types = [str(each["type"]) for each in columns(sqlite).values()]
    assert types == ["BIGINT", "TEXT", "NUMERIC", "JSON"]


def test_a_time_with_a_zone_keeps_its_instant(db):
    moment = NOON.replace(tzinfo=timezone(timedelta(hours=2)))
    save(db, {"at": moment}, create=True)
    stored = datetime.fromisoformat(str(db.do("SELECT at FROM t")[0]["at"]))
    assert stored.replace(tzinfo=stored.tzinfo or UTC) == moment
    assert bool(stored.tzinfo) == (db.kind == "postgresql")


def test_text_keys_are_compared_exactly(db):
    keys = ["a", "A", "á", "a ", "😀", "😁"]
    save(db, [{"k": key, "j": "x"} for key in keys], create=True, upsert_on=["k", "j"])
    assert sorted(row["k"] for row in db.do("SELECT k FROM t")) == sorted(keys)


def test_a_new_field_adds_a_nullable_column_and_changes_no_other(db):
    save(db, [{"id": 1}, {"id": 2, "plan": "pro"}, {"id": 3, "plan": None}], "people", create=True)
    after = columns(db, "people")
    assert after.pop("plan")["nullable"]
    assert [(each["name"], str(each["type"])) for each in after.values()] == [
        ("id", "INTEGER"),
        ("name", "VARCHAR(20)"),
    ]
    assert [row["plan"] for row in db.do("SELECT * FROM people ORDER BY id")] == [None, "pro", None]


def test_text_stays_text_in_a_column_that_was_made_for_json(db):
    values = [{"id": "c1"}, "c2", "007", "12", "null", "", 12]
    save(db, [{"id": n, "v": v} for n, v in enumerate([*values, "[1]"])], create=True)
    stored = [row["v"] for row in db.do("SELECT v FROM t ORDER BY id")]
    if db.engine.name != "postgresql":
        stored = [json.loads(str(each)) for each in stored]
    assert stored == [*values, [1]]


def test_names_are_quoted_and_never_changed(any_driver, read):
    odd = ["Order", "a b", 'x"; DROP TABLE people; --', "`q`", "50%", "a:b", "é" * 31, "%s"]
    for some in (odd[:4], odd):
        rows = [{"id": n} | dict.fromkeys(some, "v") for n in (1, 2)]
        save(any_driver, rows, "My table", create=True, upsert_on="id")
    assert read(SqlSource(any_driver.url, table="My table")) == rows


@pytest.mark.parametrize(
    ("bad", "problem"),
    [
        ({"": 1}, "1 to 63 bytes"),
        ({"é" * 32: 1}, "1 to 63 bytes"),
        ({"N": 1}, "only in case"),
        ({"x": 1, "X": 2}, "only in case"),
        ({7: 1}, "not text"),
        ({"a\0": 1}, "does not allow"),
        ({"n": "n/a"}, "holds numbers"),
        ({"id": "1.5"}, "not a whole number"),
        ({"id": None}, "needs a value"),
        ({"x": object()}, "no column type"),
        ({f"c{n}": n for n in range(100)}, "at most 100 columns"),
    ],
)
def test_a_refused_row_adds_no_column(bad, problem, db, run):
    rows = [{"id": 1, "n": 1}, {"id": 2, "n": "2.5"}, {"id": 3}, {"id": 4, "new": 1} | bad]
    letters, sink = InMemoryDeadLetterSink(), SqlSink(db.url, "t", create=True, upsert_on="id")
    run(rows, sink, batch=2, policy=SPLIT, letters=letters)
    (letter,) = letters.letters
    assert problem in str(letter.error)
    assert (list(columns(db)), len(db.do("SELECT * FROM t"))) == (["id", "n"], 3)


def test_the_limit_of_new_columns_is_for_each_run(sqlite, run):
    def fields(start, stop):
        return {f"c{n}": n for n in range(start, stop)}

    sink = SqlSink(sqlite.url, "t", create=True)
    with pytest.raises(RowError, match="'c220': a run adds at most 100"):
        run([fields(0, 120), fields(120, 180), fields(180, 220), fields(220, 221)], sink)
    run([fields(220, 221)], sink)
    assert len(columns(sqlite)) == 221


def test_what_one_database_cannot_hold_is_a_bad_row(mariadb, postgres):
    with pytest.raises(RowError, match="30 digits after the point"):
        save(mariadb, {"n": 1e-40}, create=True)
    with pytest.raises(RowError, match="does not allow"):
        save(mariadb, {"n ": 1}, create=True)
    with pytest.raises(RowError, match="reserved"):
        save(postgres, {"xmin": 1}, create=True)


def test_a_sqlite_file_is_made_but_no_folder(tmp_path, run, read):
    run([{"id": 1}], SqlSink(tmp_path / "new.db", "t", create=True))
    assert read(SqlSource(tmp_path / "new.db", table="t")) == [{"id": 1}]
    with pytest.raises(MissingFileError, match="no folder"):
        run([{"id": 1}], SqlSink(tmp_path / "a" / "new.db", "t", create=True))
    with pytest.raises(RowError, match="no field has a value"):
        run([{"id": None}], SqlSink(tmp_path / "new.db", "u", create=True))


def test_concurrent_calls_add_each_column_once(db, run):
    rows = [{"id": n, f"c{n % 5}": n} for n in range(20)]
    run(rows, SqlSink(db.url, "t", create=True, upsert_on="id"), concurrency=4)
    stored = db.do("SELECT * FROM t ORDER BY id")
    assert [{k: v for k, v in row.items() if v is not None} for row in stored] == rows


def test_another_process_may_add_the_column_first(postgres):
    engine = sa.create_engine(postgres.url, poolclass=sa.NullPool)

    @sa.event.listens_for(engine, "before_cursor_execute")
    def get_there_first(connection, cursor, statement, *_):
        if statement.startswith("ALTER"):
            postgres.do(statement)

    with SqlSink(engine, "people", create=True) as sink:
        sink({"id": 1, "plan": "pro"})
    assert postgres.do("SELECT plan FROM people") == [{"plan": "pro"}]


def test_a_source_of_the_same_table_does_not_block_a_new_column(postgres, run):
    postgres.do("INSERT INTO people (id) SELECT generate_series(1, 3000)")
    url = postgres.url.update_query_dict({"options": "-clock_timeout=2000"})
    source = SqlSource(url, "SELECT id FROM people", batch_size=10)
    sink = SqlSink(url, "people", create=True, upsert_on="id")
    run(source, sink, via=lambda row: row | {"plan": "pro"}, batch=100)
    assert postgres.do("SELECT count(plan) AS n FROM people") == [{"n": 3000}]


def test_a_failed_batch_stores_no_row_though_it_added_a_column(db):
    with pytest.raises(sa.exc.IntegrityError):
        save(db, [{"id": 1}, {"id": 2, "plan": "pro"}, {"id": 1}], "people", create=True)
    assert db.do("SELECT plan FROM people") == []


def test_a_change_does_not_commit_the_callers_transaction(mariadb):
    with mariadb.engine.connect() as connection, connection.begin():
        sink = SqlSink(connection, "people", create=True)
        with sink, pytest.raises(ConfigurationError, match="would commit"):
            sink({"id": 1, "plan": "pro"})


@pytest.mark.parametrize("other_key", ["", "UNIQUE"])
@pytest.mark.parametrize("size", [1, 10])
def test_a_lower_version_does_not_replace_a_row(size, other_key, any_driver, run):
    db = any_driver
    db.do(f"CREATE TABLE t (id INT PRIMARY KEY, v INT, name VARCHAR(9) {other_key})")
    db.do("INSERT INTO t VALUES (1, 10, 'stored'), (2, NULL, 'null'), (3, 5, 'tied')")
    rows = [(1, "9", "late"), (2, -1, "any"), (3, 5, "last"), (4, 2, "new"), (4, 1, "old")]
    rows = [dict(zip(("id", "v", "name"), row, strict=True)) for row in rows]
    run(rows, SqlSink(db.url, "t", upsert_on="id", newer_by="v"), batch=size)
    assert names(db) == {1: "stored", 2: "any", 3: "last", 4: "new"}
    if other_key:
        with pytest.raises(sa.exc.IntegrityError):
            save(db, {"id": 9, "v": 1, "name": "new"}, upsert_on="id", newer_by="v")


def test_times_are_compared_as_instants(db):
    def offer(name, at):
        save(db, {"id": 1, "name": name, "at": at}, create=True, upsert_on="id", newer_by="at")
        return names(db)[1]

    assert offer("first", NOON.replace(tzinfo=UTC)) == "first"
    assert offer("earlier", "2026-03-04T13:00:00+02:00") == "first"
    assert offer("a microsecond earlier", "2026-03-04T12:00:00.123455Z") == "first"
    assert offer("later", "2026-03-04T08:00:00-05:00") == "later"
    assert offer("earlier", "2026-03-04T12:30:00Z") == "later"


@pytest.mark.parametrize("version", [{}, {"v": None}, {"v": float("nan")}, {"v": "new"}])
def test_a_row_needs_a_version(version, db):
    db.do("CREATE TABLE t (id INT PRIMARY KEY, v FLOAT)")
    with pytest.raises(RowError, match="column 'v'"):
        save(db, {"id": 1} | version, upsert_on="id", newer_by="v")


def test_newer_by_needs_a_column_of_numbers_or_times(db):
    for name in ("name", "missing"):
        with pytest.raises(ConfigurationError, match="no column of numbers or times"):
            save(db, [], "people", upsert_on="id", newer_by=name)
    with pytest.raises(RowError, match="newer_by needs numbers or times"):
        save(db, {"id": 1, "v": "2026"}, create=True, upsert_on="id", newer_by="v")
    save(db, {"id": 1, "v": 1}, "people", create=True, upsert_on="id", newer_by="v")
    assert "t" not in sa.inspect(db.engine).get_table_names()


def is_gone(row):
    return row.get("gone")


def test_a_row_deletes_its_key_in_its_turn(any_driver):
    options = {"create": True, "upsert_on": "id", "delete_when": is_gone}
    gone = [{"id": n, "gone": True, "": object()} for n in range(5)]
    save(any_driver, gone, **options)
    rows = [{"id": n, "name": "a"} for n in (1, 2, 3)]
    save(any_driver, [*rows, gone[1], gone[2], gone[4], {"id": 2, "name": "back"}], **options)
    assert (names(any_driver), list(columns(any_driver))) == ({2: "back", 3: "a"}, ["id", "name"])
    with pytest.raises(RowError, match="needs a value"):
        save(any_driver, {"gone": True}, **options)


def test_a_deletion_finds_a_table_that_was_made_since_the_sink_opened(sqlite):
    with SqlSink(sqlite.url, "t", create=True, upsert_on="id", delete_when=is_gone) as sink:
        save(sqlite, {"id": 1, "name": "a"}, create=True, upsert_on="id")
        sink({"id": 1, "gone": True})
    assert names(sqlite) == {}


def test_a_deletion_matches_the_key_that_an_upsert_would(db):
    moment = "DATETIME" if db.kind == "sqlite" else "TIMESTAMP"
    db.do(f"CREATE TABLE t (id VARCHAR(9), at {moment} NOT NULL, name TEXT, PRIMARY KEY (id, at))")
    db.do("INSERT INTO t VALUES ('1', '2026-03-04T12:00:00', 'a'), ('01', '2026-03-04 12:00', 'b')")
    row = {"id": 1, "at": NOON.replace(microsecond=0), "gone": True}
    save(db, row, upsert_on=["id", "at"], delete_when=is_gone)
    assert names(db) == {"01": "b"}


async def is_gone_later(row):
    return False


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"newer_by": "v"}, "Pass upsert_on="),
        ({"delete_when": bool}, "Pass upsert_on="),
        ({"upsert_on": "id", "newer_by": "v", "delete_when": bool}, "`deleted` column"),
        ({"upsert_on": "id", "newer_by": "v", "replace": True}, "exclude each other"),
        ({"upsert_on": "id", "delete_when": bool, "replace": True}, "exclude each other"),
        ({"upsert_on": "id", "newer_by": "id"}, "not in upsert_on"),
        ({"upsert_on": "id", "delete_when": "gone"}, "sync function"),
        ({"upsert_on": "id", "delete_when": is_gone_later}, "sync function"),
        ({"upsert_on": "id", "delete_when": lambda row: is_gone_later(row)}, "is async"),
        ({"create": True, "table": "t" * 64}, "1 to 63 bytes"),
        ({"create": True, "table": sa.Table("t", sa.MetaData())}, "takes a table's name"),
        ({"replace": True}, r"add_sink\(\) itself"),
    ],
)
def test_mistakes_in_the_options_are_named(options, problem, sqlite):
    with pytest.raises(ConfigurationError, match=problem):
        save(sqlite, {"id": 1}, **{"table": "people"} | options)
