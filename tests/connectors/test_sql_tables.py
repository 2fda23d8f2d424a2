import sys
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum

import pytest
import sqlalchemy as sa

from npipeline import Backoff, ConfigurationError, InMemoryDeadLetterSink, ResiliencePolicyBuilder
from npipeline.connectors import (
    ConnectorError,
    MissingDependencyError,
    MissingFileError,
    RowError,
    SqlSink,
    SqlSource,
)

AT_ONCE = Backoff.fixed(0)
ROWS = [{"id": number, "name": f"n{number}"} for number in range(20)]
ALL = "SELECT * FROM people ORDER BY id"


@dataclass
class Person:
    id: int
    name: str


@pytest.mark.parametrize("options", [{}, {"batch": 7}, {"batch": 2, "concurrency": 4}])
def test_rows_and_batches_are_saved_and_read_back(options, db, run, read):
    people = [Person(**row) for row in ROWS]
    run(people[::-1], SqlSink(db.url, "people"), **options)
    assert read(SqlSource(db.url, ALL, batch_size=3)) == ROWS
    assert read(SqlSource(db.engine, row_type=Person, table="people")) == people


def test_text_never_becomes_sql(db, run, read):
    text = "x'); DROP TABLE people; -- :name %s"
    column = 'c"d :e 5% ?'
    quoted = '`c"d :e 5% ?`' if db.kind == "mysql" else '"c""d :e 5% ?"'
    table = "`a; b`" if db.kind == "mysql" else '"a; b"'
    db.do(f"CREATE TABLE {table} ({quoted} TEXT)")
    run([{column: text}, {column: "other"}], SqlSink(db.url, "a; b"))
    query = f"SELECT * FROM {table} WHERE {quoted} = :text"
    assert read(SqlSource(db.url, query, parameters={"text": text})) == [{column: text}]


def test_rows_of_one_batch_may_have_different_columns(db, run):
    run([[{"id": 1}, {"id": 2, "name": "b"}], []], SqlSink(db.url, "people"))
    assert db.do(ALL) == [{"id": 1, "name": "nobody"}, {"id": 2, "name": "b"}]


def test_a_batch_is_one_transaction(db, run):
    with pytest.raises(sa.exc.IntegrityError):
        run([ROWS[:2], [ROWS[2], {"id": 3}, ROWS[0]]], SqlSink(db.url, "people"))
    assert db.do(ALL) == ROWS[:2]


def test_an_upsert_updates_the_given_columns_and_the_last_row_wins(db, run):
    changes = [{"id": 0, "name": "a"}, {"id": 0, "name": "b"}, {"id": 1}]
    run([ROWS[:2], changes], SqlSink(db.url, "people", upsert_on="id"))
    assert db.do(ALL) == [{"id": 0, "name": "b"}, ROWS[1]]


def test_split_keeps_the_good_rows_of_a_bad_batch(db, run):
    bad, letters = [{"id": 3, "name": "again"}, {"id": 99, "nmae": "x"}], InMemoryDeadLetterSink()
    policy = ResiliencePolicyBuilder().on(sa.exc.IntegrityError, RowError)
    policy = policy.split(then="dead_letter").build()
    rows = ROWS[:9] + bad + ROWS[9:]
    run(rows, SqlSink(db.url, "people"), batch=16, policy=policy, letters=letters)
    assert db.do(ALL) == ROWS
    assert [letter.item for letter in letters.letters] == [[row] for row in bad]
    assert "table 'people', column 'nmae'" in str(letters.letters[1].error)


def test_an_upsert_is_safe_to_retry_after_a_lost_reply(db, pipeline_harness):
    def define(builder, context):
        policy = ResiliencePolicyBuilder().on(ConnectionError).retry(1).build()
        sink = builder.add_sink(SqlSink(db.url, "people", upsert_on=["id"]), "save", policy=policy)
        builder.connect(builder.add_source(ROWS), builder.add_batch(5), sink)

    harness = pipeline_harness(define).with_fault("save", error=ConnectionError, phase="after")
    harness.run().should_be_successful().should_have_retried("save", 1)
    assert db.do(ALL) == ROWS


def test_one_database_can_be_read_and_written_in_one_run(db, run):
    run([ROWS], SqlSink(db.url, "people"))
    source = SqlSource(db.url, table="people", batch_size=2)
    run(source, SqlSink(db.url, "people"), via=lambda row: {"id": row["id"] + 100})
    assert len(db.do(ALL)) == 40


def test_values_keep_their_meaning(db, run, read):
    class Colour(Enum):
        RED = "red"

    @dataclass
    class Stored:
        day: date
        at: datetime
        exact: str
        colour: str
        extra: dict
        opens: time

    moment = "DATETIME" if db.kind == "mysql" else "TIMESTAMP"
    db.do(
        f"CREATE TABLE t (day DATE, at {moment}, exact TEXT, colour TEXT, extra JSON, opens TIME)"
    )
    day, east = date(2026, 3, 4), timezone(timedelta(hours=2))
    row = {"day": day, "exact": Decimal("0.10"), "colour": Colour.RED, "extra": {"on": day}}
    moments = [datetime(2026, 3, 4, 12, tzinfo=east), datetime(2026, 3, 4, 10)]
    run([{**row, "at": at, "opens": time(9)} for at in moments], SqlSink(db.url, "t"))
    stored = Stored(day, moments[1], "0.10", "red", {"on": "2026-03-04"}, time(9))
    assert read(SqlSource(db.url, row_type=Stored, table="t")) == [stored] * 2


@pytest.mark.parametrize(
    "row", [{"n": 1.5}, {"day": "03/04/2026"}, {"day": datetime(2026, 3, 4, 12)}]
)
def test_the_database_gets_no_chance_to_round_or_guess(row, db, run):
    db.do("CREATE TABLE t (n INTEGER, day DATE)")
    with pytest.raises(RowError, match=f"table 't', column '{next(iter(row))}'"):
        run([{"n": Decimal("2.0"), "day": "2026-03-04"}, row], SqlSink(db.url, "t"))
    assert [(row["n"], str(row["day"])) for row in db.do("SELECT * FROM t")] == [(2, "2026-03-04")]


def test_sqlalchemy_tables_and_statements_are_taken(db, run, read):
    colour = Enum("Colour", {"RED": "r"})
    table = sa.Table("t", sa.MetaData(), sa.Column("c", sa.Enum(colour)))
    table.create(db.engine)
    run([{"c": colour.RED}], SqlSink(db.engine, table))
    assert read(SqlSource(db.engine, sa.select(table))) == [{"c": colour.RED}]


def test_a_bad_row_is_dead_lettered_without_the_password(db, sift):
    db.do("INSERT INTO people VALUES (1, NULL), (2, 'b')")
    rows, (letter,) = sift(SqlSource(db.url, ALL, Person))
    assert rows == [Person(2, "b")]
    assert (letter.item["row"], letter.item["raw"]) == (1, {"id": 1, "name": None})
    assert (db.engine.url.password or "no password") not in f"{letter.item} {letter.error}"


def test_mistakes_are_named(db, run, read):
    with pytest.raises(ConnectorError, match=r"no table 'peeple', only \['people'\]"):
        run(ROWS, SqlSink(db.url, "peeple"))
    with pytest.raises(ConfigurationError, match=r"upsert_on names \['key'\]"):
        run(ROWS, SqlSink(db.url, "people", upsert_on="key"))
    with pytest.raises(RowError, match="column 'id': upsert_on needs a value"):
        run([{"name": "a"}], SqlSink(db.url, "people", upsert_on="id"))
    with pytest.raises(ConnectorError, match="duplicate columns"):
        read(SqlSource(db.url, "SELECT id, name AS id FROM people"))


def test_a_path_is_a_sqlite_file_that_must_exist(sqlite, run, read, tmp_path):
    run(ROWS[:1], SqlSink(tmp_path / "test.db", "people"))
    assert sqlite.do(ALL) == ROWS[:1]
    with pytest.raises(MissingFileError, match=r"typo\.db"):
        read(SqlSource(tmp_path / "typo.db", ALL))
    with pytest.raises(MissingFileError, match="pass create=True"):
        run(ROWS, SqlSink(tmp_path / "typo.db", "people"))
    assert not (tmp_path / "typo.db").exists()


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: SqlSource("a.db"), "either a query or table="),
        (lambda: SqlSource("a.db", "people"), "table='people'"),
        (lambda: SqlSource(object(), ALL), "not a object"),
        (lambda: SqlSource("nope://user:secret@/a", ALL), "^(?!.*secret).*database URL"),
    ],
)
def test_a_wrong_argument_is_refused_at_once(misuse, message):
    with pytest.raises(ConfigurationError, match=message):
        misuse()


def test_a_sink_that_is_not_open_says_so():
    with pytest.raises(ConnectorError, match="not open"):
        SqlSink("a.db", "people")(ROWS)


def test_a_missing_driver_is_named(read, monkeypatch):
    monkeypatch.setitem(sys.modules, "pysqlcipher3", None)
    monkeypatch.setitem(sys.modules, "sqlcipher3", None)
    with pytest.raises(MissingDependencyError, match="needs the driver pysqlcipher3"):
        read(SqlSource("sqlite+pysqlcipher://", ALL))


@pytest.mark.parametrize("action", ["retry", "restart"])
def test_a_connection_killed_in_mid_batch_loses_and_repeats_nothing(action, postgres, run):
    # A sequence is not rolled back, so the server kills the connection once: at the 13th row.
    postgres.do("""
        ALTER TABLE people DROP CONSTRAINT people_pkey;
        CREATE SEQUENCE seen;
        CREATE FUNCTION die() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            IF nextval('seen') = 13 THEN PERFORM pg_terminate_backend(pg_backend_pid()); END IF;
            RETURN NEW;
        END $$;
        CREATE TRIGGER die AFTER INSERT ON people FOR EACH ROW EXECUTE FUNCTION die()
    """)
    rule = ResiliencePolicyBuilder().on(sa.exc.OperationalError)
    policy = getattr(rule, action)(1, backoff=AT_ONCE).build()
    report = run(ROWS, SqlSink(postgres.url, "people"), batch=5, policy=policy)
    assert report.nodes["save"].retries + report.nodes["save"].restarts == 1
    assert postgres.do(ALL) == ROWS


def test_a_source_streams_and_survives_a_killed_connection(postgres, run):
    def kill_at_the_fifth(row):
        if row["id"] == 5:
            postgres.do("""
                SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity
                WHERE usename = current_user AND pid <> pg_backend_pid()
            """)
        return row

    run([ROWS], SqlSink(postgres.url, "people"))
    rows, source = [], SqlSource(postgres.url, table="people", batch_size=2)
    policy = ResiliencePolicyBuilder().on(sa.exc.OperationalError).restart(1, backoff=AT_ONCE)
    report = run(source, rows.append, via=kill_at_the_fifth, source_policy=policy.build())
    assert report.nodes["read"].restarts == 1  # none, had the whole result been fetched at once
    assert rows == ROWS


def test_postgres_keeps_zones_and_decimals(postgres, run, read):
    postgres.do("CREATE TABLE t (at TIMESTAMPTZ, amount NUMERIC)")
    row = {"at": datetime(2026, 3, 4, tzinfo=UTC), "amount": Decimal("0.12345678901234567890")}
    run([row], SqlSink(postgres.url, "t"))
    assert read(SqlSource(postgres.url, table="t")) == [row]
