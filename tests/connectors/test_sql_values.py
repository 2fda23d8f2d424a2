"""A value arrives as it was stored, or its row is refused. The plain driver is the judge."""

import json
import random
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from uuid import UUID

import pytest
import sqlalchemy as sa
from sqlalchemy.dialects import postgresql

from npipeline import ConfigurationError, InMemoryDeadLetterSink, ResiliencePolicyBuilder
from npipeline.connectors import RowError, SqlSink, SqlSource

BAD_ROW = (sa.exc.IntegrityError, sa.exc.DataError, RowError)
PIECES = ["", "a", "NULL", " ", ",", '"', "'", "\\", "{", "}", "%s", ":x", "é", "😀", "\n", "12"]


def text(r):
    return "".join(r.choices(PIECES, k=r.randrange(5)))


def document(r, depth=0):
    scalars = [text(r), "12", '{"a": 1}', r.randrange(-99, 99), r.random(), True]
    if depth == 2 or r.random() < 0.5:
        return r.choice(scalars + [None] * depth)
    members = [document(r, depth + 1) for _ in range(r.randrange(3))]
    return r.choice([members, {text(r): member for member in members}])


def moment(r):
    later = timedelta(seconds=r.randrange(10**9), microseconds=r.choice([0, r.randrange(10**6)]))
    return datetime(2001, 1, 1) + later


def number(r):
    return r.choice([r.random() * 10 ** r.randrange(-15, 15), r.randrange(-(2**63), 2**63)])


def array(member):
    def quoted(value):
        return '"' + str(value).replace("\\", "\\\\").replace('"', '\\"') + '"'

    return lambda r: f"{{{','.join(r.choice(['NULL', quoted(member(r))]) for _ in range(3))}}}"


def span(r):
    return r.choice(["empty", "(,)", f"[{r.randrange(9)},)", f"({r.randrange(9)},20]"])


# Each type, with a maker of what a plain INSERT is given for it.
COMMON = {
    "TEXT": text,
    "BIGINT": lambda r: r.randrange(-(2**63), 2**63),
    "DOUBLE PRECISION": lambda r: float(number(r)),
    "DATE": lambda r: str(moment(r).date()),
    "BOOLEAN": lambda r: r.random() < 0.5,
    "JSON": lambda r: json.dumps(document(r), ensure_ascii=False),
    "UUID": lambda r: str(UUID(int=r.getrandbits(128) | 1 << 79 | 1 << 63, version=4)),
}
TYPES = {
    "sqlite": {
        "NUMERIC": number,
        "DECIMAL(10, 2)": number,
        "DATETIME": lambda r: r.choice([str(moment(r)), f"{moment(r).isoformat()}Z", 1700000000]),
        "TIME": lambda r: str(moment(r).time()),
        "BLOB": lambda r: r.randbytes(5),
        "": lambda r: r.choice([text(r), number(r), r.randbytes(2)]),
    },
    "postgresql": {
        "NUMERIC": lambda r: r.choice([f"{r.getrandbits(99)}e-{r.randrange(30)}", "NaN"]),
        "JSONB": lambda r: json.dumps(document(r)),
        "TIMESTAMP": moment,
        "TIMESTAMPTZ": lambda r: f"{moment(r)}+05:30",
        "TIME": lambda r: str(moment(r).time()),
        "INTERVAL": lambda r: f"{r.randrange(99)} days {r.randrange(9999)}.5 seconds",
        "BYTEA": lambda r: r.randbytes(5),
        "BIT(3)": lambda r: f"{r.randrange(8):03b}",
        "INET": lambda r: f"10.0.0.{r.randrange(255)}",
        "XML": lambda r: f"<a>{r.randrange(9)}</a>",
        "MOOD": lambda r: r.choice(["sad", "ok"]),
        "SHORT": lambda r: text(r)[:3],
        "TEXT[]": array(text),
        "MOOD[]": array(lambda r: "ok"),
        "UUID[]": array(COMMON["UUID"]),
        "TIMESTAMP[]": array(moment),
        "BYTEA[]": array(lambda r: "\\x" + r.randbytes(2).hex()),
        "JSONB[]": array(lambda r: json.dumps(r.choice(["12", {"a": [text(r)]}]))),
        "INTEGER[][]": lambda r: f"{{{{1,{r.randrange(9)}}},{{NULL,4}}}}",
        "INT4RANGE": span,
        "NUMRANGE": span,
        "DATERANGE": lambda r: f"[{moment(r).date()},)",
        "INT8MULTIRANGE": lambda r: r.choice(["{}", "{[1,3),[7,9)}"]),
    },
    "mysql": {
        "DECIMAL(65, 30)": lambda r: f"{r.getrandbits(99)}e-{r.randrange(30)}",
        "BIGINT UNSIGNED": lambda r: r.getrandbits(64),
        "DATETIME(6)": moment,
        "TIMESTAMP(6) NULL": moment,
        "TIME(6)": lambda r: f"{r.randrange(-800, 800)}:{r.randrange(30)}:00.{r.randrange(99)}",
        "YEAR": lambda r: r.randrange(1950, 2100),
        "BLOB": lambda r: r.randbytes(5),
        "BIT(3)": lambda r: r.randrange(8),
        "ENUM('sad', 'ok')": lambda r: r.choice(["sad", "ok"]),
        "SET('a', 'b')": lambda r: r.choice(["", "a", "a,b"]),
        "INET6": lambda r: f"::{r.randrange(1, 99)}",
    },
}


def comparable(rows):
    """NaN equals itself here, and 1 does not equal 1.0 or True."""

    def spelled(value):
        if isinstance(value, list):
            return [spelled(member) for member in value]
        return repr(bytes(value) if isinstance(value, memoryview) else value)

    return [{name: spelled(value) for name, value in row.items()} for row in rows]


def test_any_table_reads_as_the_driver_reads_it_and_copies_exactly(any_driver, run, read):
    db, r = any_driver, random.Random(11)
    if db.kind == "postgresql":
        db.do("CREATE TYPE mood AS ENUM ('sad', 'ok'); CREATE DOMAIN short AS varchar(3)")
    types = COMMON | TYPES[db.kind]
    columns = ", ".join(f"c{n} {name}" for n, name in enumerate(types))
    for table in "ab":
        db.do(f"CREATE TABLE {table} (id INTEGER PRIMARY KEY, {columns})")
    rows = [
        [n, *(make(r) if r.random() < 0.9 else None for make in types.values())] for n in range(30)
    ]
    marks = ", ".join([f"({', '.join('?' * len(rows[0]))})"] * len(rows))
    db.do(f"INSERT INTO a VALUES {marks}", *(value for row in rows for value in row))

    expected = comparable(db.do("SELECT * FROM a ORDER BY id"))
    assert comparable(read(SqlSource(db.url, table="a"))) == expected
    assert comparable(read(SqlSource(db.url, "SELECT * FROM a ORDER BY id"))) == expected

    cast = "CAST(c{0} AS text) AS c{0}" if db.kind == "postgresql" else "c{0}"
    stored = "SELECT " + ", ".join(map(cast.format, range(len(types)))) + " FROM {} ORDER BY id"
    for upsert_on in (None, "id"):
        run(SqlSource(db.url, table="a"), SqlSink(db.url, "b", upsert_on=upsert_on), batch=25)
        assert comparable(db.do(stored.format("b"))) == comparable(db.do(stored.format("a")))


@pytest.fixture
def sort_out(run):
    """Writes the rows as one batch, under the documented policy. Gives those that were set aside."""

    def sort_out(rows, sink):
        letters = InMemoryDeadLetterSink()
        policy = ResiliencePolicyBuilder().on(*BAD_ROW).split(then="dead_letter").build()
        run([rows], sink, policy=policy, letters=letters)
        return [letter.item[0] for letter in letters.letters]

    return sort_out


def table_of(db, cases):
    """Creates `t`, with a column for each case. Gives the good rows and the bad ones."""
    db.do(f"CREATE TABLE t ({', '.join(f'c{n} {case[0]}' for n, case in enumerate(cases))})")
    good = [{f"c{n}": case[1]} for n, case in enumerate(cases)]
    return good, [{f"c{n}": value} for n, case in enumerate(cases) for value in case[2:]]


@pytest.mark.parametrize("declared", [False, True])
def test_postgres_cuts_nothing(declared, any_postgres, sort_out):
    db = any_postgres
    db.do("CREATE DOMAIN short AS varchar(3); CREATE DOMAIN count AS integer CHECK (VALUE > 0)")
    db.do("CREATE DOMAIN day AS date")
    cases = [
        ("varchar(3)", "abc", "abcd", "a\0", "\ud800", ["a"]),
        ("varchar(3)[]", ["abc"], ["abcd"], 5),
        ("bit(3)", "101", "1011", "1"),
        ("integer[]", [1, 2.0], [1.5], [2**31], [[1], [1.5]]),
        ("short", "abc", "abcd"),
        ("count", 1, 0, 1.5),
        ("day", "2026-03-04", "03/04/2026", datetime(2026, 3, 4, 12)),
        ("int4range", postgresql.Range(1, 5), [1, 5]),
        ("time", timedelta(hours=6), timedelta(hours=30), time(6, tzinfo=UTC)),
        ("jsonb", {"a": 1}, {"a": float("nan")}),
    ]
    good, bad = table_of(db, cases)
    table = sa.Table("t", sa.MetaData(), autoload_with=db.engine) if declared else "t"
    assert sort_out(good + bad, SqlSink(db.url, table)) == bad
    stored = db.do("SELECT concat(c0, c1, c2, c3, c4, c5, c6, c7, c8, c9) AS v FROM t")
    expected = 'abc|{abc}|101|{1,2}|abc|1|2026-03-04|[1,5)|06:00:00|{"a": 1}'
    assert "|".join(row["v"] for row in stored) == expected


def test_mariadb_cuts_nothing_even_in_a_lax_session(mariadb, sort_out):
    cases = [
        ("varchar(3)", "abc", "abcd", ["a"], {"a": 1}),
        ("tinyint", 1, 300, "x"),
        ("double", 1.5, float("nan")),
        ("int CHECK (c3 > 0)", 1, 0),
        ("json", "[1]", "not json"),
        ("time", time(6), time(6, tzinfo=UTC), "x", datetime(2026, 3, 4)),
        ("enum('a')", "a", "b"),
    ]
    good, bad = table_of(mariadb, cases)
    lax = mariadb.url.update_query_dict({"init_command": "SET sql_mode = ''"})
    assert sort_out(good + bad, SqlSink(lax, "t")) == bad
    assert len(mariadb.do("SELECT * FROM t")) == len(good)


def test_sqlite_refuses_what_it_cannot_hold(sqlite, sort_out):
    cases = [("INTEGER", 1, 2**63), ("REAL", 1.5, float("nan")), ("TEXT", "a", "\ud800", [1], 1j)]
    good, bad = table_of(sqlite, cases)
    assert sort_out(good + bad, SqlSink(sqlite.url, "t")) == bad


@pytest.mark.parametrize("declared", [False, True])
def test_none_in_a_json_column_is_null(declared, db, run):
    db.do("CREATE TABLE t (j JSON)")
    table = sa.Table("t", sa.MetaData(), sa.Column("j", sa.JSON)) if declared else "t"
    run([[{"j": None}, {"j": [None]}, {"j": True}]], SqlSink(db.url, table))
    stored = db.do("SELECT CAST(j AS char(9)) AS j FROM t")
    assert [row["j"] and row["j"].strip() for row in stored] == [None, "[null]", "true"]


def test_json_goes_from_one_database_to_another_as_a_document(sqlite, postgres, run):
    for db in (sqlite, postgres):
        db.do("CREATE TABLE t (j JSON, yes BOOLEAN)")
    sqlite.do("""INSERT INTO t VALUES ('{"a": 1}', 1)""")
    run(SqlSource(sqlite.url, table="t"), SqlSink(postgres.url, "t"))
    assert postgres.do("SELECT * FROM t") == [{"j": {"a": 1}, "yes": True}]


def test_a_time_that_python_lacks_comes_as_text(postgres, run, read):
    postgres.do("CREATE TABLE a (at TIMESTAMP, day DATE); CREATE TABLE b (LIKE a)")
    postgres.do("INSERT INTO a VALUES ('infinity', '2026-03-04')")
    run(SqlSource(postgres.url, table="a"), SqlSink(postgres.url, "b"))
    assert read(SqlSource(postgres.url, table="b")) == [{"at": "infinity", "day": date(2026, 3, 4)}]


@pytest.mark.parametrize("zone", ["+05:00", "Europe/Berlin"])
def test_an_aware_time_is_the_same_instant_in_mariadb(zone, mariadb, run):
    mariadb.do("CREATE TABLE t (id INT PRIMARY KEY, at TIMESTAMP NULL)")
    url = mariadb.url.update_query_dict({"init_command": f"SET time_zone = '{zone}'"})
    # Through the night on which Berlin's 02:30 comes twice.
    start = datetime(2025, 10, 25, 23, 30, tzinfo=UTC).astimezone(timezone(timedelta(hours=-3)))
    moments = [start + timedelta(hours=n) for n in range(4)]
    rows = [{"id": n, "at": at} for n, at in enumerate([*moments, datetime(2025, 1, 1)])]
    run([rows], SqlSink(url, "t"))
    *aware, local = [row["s"] for row in mariadb.do("SELECT UNIX_TIMESTAMP(at) AS s FROM t")]
    assert aware == [at.timestamp() for at in moments]
    assert local == datetime(2025, 1, 1, tzinfo=UTC).timestamp() - 3600 * (5 if "5" in zone else 1)


def test_sqlite_takes_uuids_and_decimals(sqlite, run):
    sqlite.do("CREATE TABLE t (u UUID, n NUMERIC)")
    run([{"u": UUID(int=1), "n": Decimal(9007199254740993)}], SqlSink(sqlite.url, "t"))
    assert sqlite.do("SELECT * FROM t") == [{"u": str(UUID(int=1)), "n": 9007199254740993}]


@pytest.mark.parametrize(
    "stored", ["2026-03-04 10:00:00", "2026-03-04 10:00:00.000000", "2026-03-04T10:00:00Z"]
)
@pytest.mark.parametrize("given", [datetime(2026, 3, 4, 10), "2026-03-04T12:00+02:00"])
def test_a_sqlite_time_is_one_key_in_any_spelling(stored, given, sqlite, run):
    sqlite.do("CREATE TABLE t (shop INT, at DATETIME, n INT, PRIMARY KEY (shop, at))")
    sqlite.do("INSERT INTO t VALUES (1, ?, 0)", stored)
    rows = [{"shop": shop, "at": given, "n": 1} for shop in (1, 2)]
    run([rows], SqlSink(sqlite.url, "t", upsert_on=["shop", "at"]))
    expected = [{"shop": 1, "at": stored, "n": 1}, {"shop": 2, "at": str(given), "n": 1}]
    assert sqlite.do("SELECT * FROM t") == expected


def test_a_key_twice_in_a_batch_keeps_the_last_row(any_driver, run):
    rows = [{"id": 1, "name": "a"}, {"id": 2, "name": "b"}, {"id": "1", "name": "c"}]
    run([rows, [{"id": 2}, {"id": 2}]], SqlSink(any_driver.url, "people", upsert_on="id"))
    assert any_driver.do("SELECT name FROM people ORDER BY id") == [{"name": "c"}, {"name": "b"}]


def test_an_upsert_never_updates_the_row_of_another_key(db, sort_out):
    db.do("CREATE TABLE t (id INT PRIMARY KEY, email VARCHAR(9) UNIQUE, n INT)")
    rows = [
        {"id": 1, "email": "a", "n": 1},
        {"id": 2, "email": "a", "n": 2},
        {"id": 1, "email": "b", "n": 3},
    ]
    assert sort_out([*rows, rows[2], {"id": 1}], SqlSink(db.url, "t", upsert_on="id")) == [rows[1]]
    assert db.do("SELECT * FROM t") == [rows[2]]


def test_an_upsert_on_a_business_key_keeps_the_generated_one(mariadb, run):
    mariadb.do("CREATE TABLE t (id INT AUTO_INCREMENT PRIMARY KEY, sku VARCHAR(9) UNIQUE, n INT)")
    run([[{"sku": "a", "n": 1}, {"sku": "a", "n": 2}]], SqlSink(mariadb.url, "t", upsert_on="sku"))
    assert mariadb.do("SELECT * FROM t") == [{"id": 1, "sku": "a", "n": 2}]
    with pytest.raises(ConfigurationError, match=r"table 't': .* not a primary key or unique"):
        run([{"n": 1}], SqlSink(mariadb.url, "t", upsert_on="n"))


def test_a_batch_is_one_transaction_on_an_engine_that_autocommits(any_driver, run):
    engine = sa.create_engine(any_driver.url, isolation_level="AUTOCOMMIT", poolclass=sa.NullPool)
    with suppress(sa.exc.IntegrityError):
        run([[{"id": 1}], [{"id": 2}, {"id": 1, "name": "a"}]], SqlSink(engine, "people"))
    assert any_driver.do("SELECT id FROM people") == [{"id": 1}]


def test_a_colon_in_a_literal_or_comment_is_no_parameter(any_driver, read):
    query = """SELECT '{"n":1}' AS a, 'it''s :v::w: 5%' AS b, /* :x ' */ :v AS c; -- :y"""
    expected = {"a": '{"n":1}', "b": "it's :v::w: 5%", "c": "v"}
    assert read(SqlSource(any_driver.url, query, parameters={"v": "v"})) == [expected]


def test_each_database_has_its_own_literals(postgres, mariadb, read):
    query = r"SELECT $t$ ':a $t$ AS a, E'\' :b' AS b, '\' AS c, :n::int AS n, (ARRAY[7])[:1] AS s"
    expected = {"a": " ':a ", "b": "' :b", "c": "\\", "n": 1, "s": [7]}
    assert read(SqlSource(postgres.url, query, parameters={"n": "1"})) == [expected]
    query = r"""SELECT '\' :a' AS a, " :b" AS ` :c`, :n AS n # :d"""
    expected = {"a": "' :a", ":c": " :b", "n": 1}
    assert read(SqlSource(mariadb.url, query, parameters={"n": 1})) == [expected]


def test_a_list_in_an_array_of_json_is_one_value(any_postgres, run):
    any_postgres.do("CREATE TABLE t (v jsonb[])")
    run([{"v": [[1, 2], [3, 4]]}, {"v": ["a", [1]]}], SqlSink(any_postgres.url, "t"))
    seconds = any_postgres.do("SELECT v[2]::text AS v FROM t")
    assert seconds == [{"v": "[3, 4]"}, {"v": "[1]"}]


@pytest.mark.parametrize("driver", ["postgres", "psycopg2"])
def test_a_value_of_the_wrong_type_is_set_aside(driver, request, run):
    db, letters = request.getfixturevalue(driver), InMemoryDeadLetterSink()
    policy = ResiliencePolicyBuilder().on(*BAD_ROW).split(then="dead_letter").build()
    run([[{"id": 2}, {"id": True}]], SqlSink(db.url, "people"), policy=policy, letters=letters)
    assert db.do("SELECT id FROM people") == [{"id": 2}]
    assert ['"id" is of type integer' in str(each.error) for each in letters.letters] == [True]
