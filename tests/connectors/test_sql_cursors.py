"""A cursor reads each row once: with ties, through restarts, and for every type that it accepts."""

import pickle
from datetime import datetime

import pytest
import sqlalchemy as sa

from npipeline import (
    Backoff,
    Checkpoint,
    ConfigurationError,
    PipelineContext,
    PipelineExecutionError,
    PipelineRunner,
    ResiliencePolicyBuilder,
)
from npipeline.connectors import ConnectorError, SqlSource
from npipeline.extend import Job
from npipeline.extend.checkpoints import MemoryStore

RESTART = ResiliencePolicyBuilder().on(sa.exc.OperationalError).restart(3, Backoff.fixed(0)).build()


class Nights:
    """Runs a source again and again with one store, and gives the ids that each run read."""

    def __init__(self):
        self.checkpoint = Checkpoint(MemoryStore(), name="job")

    def __call__(self, source, stop_at=None, **options):
        ids = []

        def save(row, context):
            ids.append(row["id"])
            if len(ids) == stop_at:
                context.request_stop()

        def define(builder, context):
            read = builder.add_source(source, "read", **options)
            builder.connect(read, builder.add_sink(save, "save", idempotent=True))

        try:
            PipelineRunner().run(define, PipelineContext(checkpoint=self.checkpoint))
        except PipelineExecutionError as error:
            raise error.__cause__ from None
        return ids


@pytest.fixture
def night():
    return Nights()


@pytest.fixture
def most_keys(monkeypatch):
    return lambda most: monkeypatch.setattr("npipeline.connectors._sql.cursors.MOST_KEYS", most)


def add(db, cursor, *ids):
    db.do("CREATE TABLE IF NOT EXISTS t (id INT PRIMARY KEY, c INT NOT NULL)")
    db.do("INSERT INTO t VALUES " + ", ".join(f"({each}, {cursor})" for each in ids))
    return SqlSource(db.url, table="t", cursor="c", batch_size=2)


async def read_from(source, state, most=None):
    """Reads from a saved position. Gives the ids, and the position after them."""
    source.join_job(Job("job", "1", "read", False, True), state)
    ids, stream = [], source.open_stream(PipelineContext())
    async for row in stream:
        ids.append(row["id"])
        if len(ids) == most:
            await stream.aclose()
    return ids, source.snapshot()


def test_a_later_row_with_the_saved_cursor_is_read_once(db, night):
    assert night(add(db, 1, 50, 70)) == [50, 70]
    assert night(add(db, 1, 10)) == [10]
    assert night(add(db, 1, 60, 5)) == [5, 60]
    add(db, 1, 1)
    assert night(add(db, 2, 3)) == [1, 3]
    assert night(add(db, 2, 2)) == [2]
    assert night(add(db, 0, 99)) == []


@pytest.mark.parametrize("most", [2, 3, 4, 5, 6, 100])
async def test_a_reading_may_end_after_any_row_however_many_keys_fit(most, sqlite, most_keys):
    most_keys(most)
    _, state = await read_from(add(sqlite, 1, 20, 40), None)
    add(sqlite, 1, 10, 11, 30, 50)
    source, ids = add(sqlite, 2, 1), []
    for _ in range(6):
        some, state = await read_from(source, state, most=1)
        ids += some
        assert len(state["keys"]) <= most * 12
    assert ids == [10, 11, 30, 50, 1]


def test_past_the_limit_a_job_goes_on_after_the_key_and_warns(sqlite, night, most_keys, caplog):
    most_keys(3)
    assert night(add(sqlite, 1, 10, 20, 30)) == [10, 20, 30]
    assert caplog.messages == []
    source = add(sqlite, 1, 5)
    assert night(source) == [5]
    assert source.snapshot()["keys"] == b""
    assert "more than 3 rows have the last value of the cursor 'c'" in caplog.text
    assert night(add(sqlite, 1, 1, 40)) == [40]
    caplog.clear()
    assert night(add(sqlite, 2, 8)) == [8]
    assert night(add(sqlite, 2, 7)) == [7]
    assert caplog.messages == []


@pytest.mark.parametrize(("saved_key", "new"), [(20, [30]), (30, [])])
async def test_a_position_of_0_2_0_counts_the_rows_up_to_its_key(saved_key, new, db):
    ids, state = await read_from(add(db, 1, 10, 20, 30), {"after": (1, saved_key)})
    assert ids == new
    assert (await read_from(add(db, 1, 5), state))[0] == [5]


async def test_the_digest_of_a_key_never_changes(sqlite):
    _, state = await read_from(
        SqlSource(sqlite.url, "SELECT 1 c, 'é' id", cursor="c", key="id"), {}
    )
    assert state["keys"].hex() == "9a738feac87efbbf5084cf1b"


@pytest.mark.parametrize("spellings", ["aA", "eé", ("a", "a ")])
def test_cursors_that_only_the_collation_calls_equal_are_ties(spellings, mariadb, night):
    mariadb.do("CREATE TABLE t (id INT PRIMARY KEY, c VARCHAR(9) COLLATE utf8mb4_general_ci)")
    mariadb.do("INSERT INTO t VALUES (1, ?), (2, ?)", *spellings)
    source = SqlSource(mariadb.url, table="t", cursor="c")
    assert [night(source), night(source)] == [[1, 2], []]


def cut_once(db, at, then):
    """An engine whose connection is lost just before the row number `at` is fetched."""
    engine, count = sa.create_engine(db.url, poolclass=sa.NullPool), []

    def fetch(cursor, row):
        if len(row) > 2 and cursor.description[-1][0] == "npipeline_where":
            count.append(row)
            if len(count) == at:
                cursor.close()
                then()
                raise engine.dialect.dbapi.OperationalError("the connection was lost")
        return row

    sa.event.listen(engine, "connect", lambda driver, _: setattr(driver, "row_factory", fetch))
    return engine


@pytest.mark.parametrize("options", [{}, {"timeout": 60}])
@pytest.mark.parametrize("lag", [None, 5])
def test_a_restart_goes_on_from_the_cursor_though_rows_have_changed(lag, options, sqlite):
    add(sqlite, 1, *range(10, 20))
    sqlite.do("PRAGMA journal_mode = WAL")

    def change():
        sqlite.do("DELETE FROM t WHERE id = 10")
        sqlite.do("UPDATE t SET c = 2 WHERE id = 11")

    source = SqlSource(cut_once(sqlite, 7, change), table="t", cursor="c", batch_size=2, lag=lag)
    rows = []

    def define(builder, context):
        read = builder.add_source(source, "read", policy=RESTART, **options)
        builder.connect(read, builder.add_sink(rows.append))

    assert PipelineRunner().run(define).nodes["read"].restarts == 1
    assert [row["id"] for row in rows] == [*range(10, 20), 11]


def test_a_source_that_is_told_to_replay_starts_over(sqlite, night):
    add(sqlite, 1, *range(10))
    source = SqlSource(cut_once(sqlite, 7, list), table="t", cursor="c", batch_size=2)
    assert night(source, policy=RESTART, on_restart="replay") == list(range(10))


def test_each_node_that_shares_a_source_reads_all_rows(sqlite):
    source, rows = add(sqlite, 1, 1, 2), []

    def define(builder, context):
        for name in "ab":
            builder.connect(builder.add_source(source, name), builder.add_sink(rows.append))

    context = PipelineContext()
    for _ in range(2):
        PipelineRunner().run(define, context)
    assert sorted(row["id"] for row in rows) == [1] * 4 + [2] * 4


@pytest.mark.parametrize("concurrency", [1, 3])
def test_each_child_of_a_composite_reads_all_rows(concurrency, sqlite):
    source, rows = add(sqlite, 1, 1, 2), []

    def child(builder, context):
        builder.connect(builder.add_composite_input(), builder.add_composite_output())
        builder.connect(builder.add_source(source), builder.add_sink(rows.append))

    def define(builder, context):
        each = builder.add_composite(child, concurrency=concurrency)
        builder.connect(builder.add_source(range(3)), each, builder.add_sink(lambda _: None))

    PipelineRunner().run(define)
    assert sorted(row["id"] for row in rows) == [1, 1, 1, 2, 2, 2]


def test_a_source_that_has_been_used_can_be_sent_to_a_worker(sqlite, read):
    cloudpickle, source = pytest.importorskip("cloudpickle"), add(sqlite, 1, 1, 2)
    assert read(source) == read(pickle.loads(cloudpickle.dumps(source)))


# Each type, with rising values as SQL.
POSTGRES_TYPES = [
    ("interval", "'359 days'", "'1 year'", "'362 days'"),
    ("int[]", "'{1,2}'", "'{1,10}'", "'{2}'"),
    ("jsonb", "'null'", """'"a"'""", "'1.5'"),
    ("int4range", "'[1,3)'", "'[1,20)'", "'[2,3)'"),
    ("time", "'01:00'", "'23:00'", "'24:00'"),
    ("timestamptz", "'0044-03-15 BC'", "'2026-01-01'", "'infinity'"),
    ("numeric", "1", "1.5", "'NaN'"),
    ("float8", "0.3", "0.30000000000000004", "1"),
    ("real", "0.1", "16777216", "16777218"),
    ("bytea", r"'\x00'", r"'\x01'", r"'\xff'"),
    ("mood", "'sad'", "'ok'", "'glad'"),
]
MARIADB_TYPES = [
    ("FLOAT", "0.1", "1.2345671", "1.2345674"),
    ("FLOAT(7, 2)", "0.1", "0.7", "12345.67"),
    ("DOUBLE(9, 2)", "0.1", "0.7", "1234567.89"),
    ("BIT(16)", "2", "49", "300"),
    ("TIME(6)", "'-01:10:00'", "'-00:30:00'", "'100:00:00.5'"),
    ("TIMESTAMP(6) NULL", "0", "'1970-01-01 02:00:01'", "'2026-01-01 00:00:00.000001'"),
    ("DATETIME", "0", "'2026-01-01'", "'2026-01-02'"),
    ("VARBINARY(4)", "x'00'", "x'7f'", "x'ff'"),
]


async def assert_read_once_each(db, column_type, values, name):
    """The column is the cursor, or the first of the key. Each reading ends after one row."""
    db.do("DROP TABLE IF EXISTS t")
    db.do(f"CREATE TABLE t (id INT, one INT DEFAULT 1, c {column_type})")
    rows = (f"({n}, {values[n // 2]})" for n in reversed(range(2 * len(values))))
    db.do(f"INSERT INTO t (id, c) VALUES {', '.join(rows)}")
    order = (
        {"cursor": "c", "key": "id"} if name == "cursor" else {"cursor": "one", "key": ["c", "id"]}
    )
    source, state, ids = SqlSource(db.engine, "SELECT * FROM t", **order), None, []
    for _ in range(2 * len(values) + 1):
        some, state = await read_from(source, state, most=1)
        ids += some
    assert ids == list(range(2 * len(values))), column_type


@pytest.mark.slow
async def test_postgres_types_as_a_cursor(any_postgres):
    db = any_postgres
    db.do("CREATE TYPE mood AS ENUM ('sad', 'ok', 'glad')")
    db.do("ALTER ROLE current_user SET extra_float_digits = 0")
    db.engine = sa.create_engine(db.url)
    for column_type, *values in POSTGRES_TYPES:
        await assert_read_once_each(db, column_type, values, "cursor")
    db.engine.dispose()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cursor", "key"])
async def test_mariadb_types_as_a_cursor_or_key(name, mariadb, most_keys):
    enums = [
        ("ENUM('us', 'eu', 'apac')", "'us'", "'eu'", "'apac'"),
        ("SET('b', 'a')", "1", "2", "3"),
    ]
    if name == "key":
        most_keys(0)  # so that the keys are compared
    for column_type, *values in MARIADB_TYPES + enums * (name == "key"):
        await assert_read_once_each(mariadb, column_type, values, name)


def in_berlin(mariadb):
    mariadb.do("CREATE TABLE t (id INT PRIMARY KEY, c TIMESTAMP NOT NULL, INDEX (c))")
    return mariadb.url.update_query_dict({"init_command": "SET time_zone = 'Europe/Berlin'"})


def add_half_hour(mariadb, n):
    """Berlin's clocks go back between the rows 2 and 3."""
    at = f"TIMESTAMP '2026-10-24 23:30:00' + INTERVAL {n * 30} MINUTE"
    mariadb.do(f"SET STATEMENT time_zone = '+00:00' FOR INSERT INTO t VALUES ({n}, {at})")


@pytest.mark.parametrize(
    "what", [{"table": "t"}, {"query": "SELECT DISTINCT * FROM t", "key": "id"}]
)
@pytest.mark.parametrize("lag", [None, 1800])
def test_a_timestamp_in_the_hour_that_comes_twice(what, lag, mariadb, night):
    source = SqlSource(in_berlin(mariadb), cursor="c", lag=lag, **what)
    for n in range(6):
        add_half_hour(mariadb, n)
        assert night(source) == list(range(max(0, n - 2) if lag else n, n + 1))
    assert Nights()(source) == list(range(6))


async def test_mariadb_positions_of_0_2_0_resume(mariadb):
    url = in_berlin(mariadb)
    for n in range(6):
        add_half_hour(mariadb, n)
    saved = {"after": (datetime(2026, 10, 25, 1, 30), 0)}
    assert (await read_from(SqlSource(url, table="t", cursor="c"), saved))[0] == [1, 2, 3, 4, 5]
    mariadb.do("CREATE TABLE u (id INT, c FLOAT, region ENUM('us', 'eu', 'apac'))")
    mariadb.do("INSERT INTO u VALUES (1, 0.1, 'us'), (2, 0.1, 'eu'), (3, 0.1, 'apac')")
    source = SqlSource(url, table="u", cursor="c", key="region")
    assert (await read_from(source, {"after": (0.1, "eu")}))[0] == [3]


def test_mariadb_cursors_that_cannot_be_ordered_are_refused(mariadb, read):
    mariadb.do("CREATE TABLE t (id INT PRIMARY KEY, e ENUM('b', 'a'), p POINT, long_text TEXT)")
    mariadb.do("INSERT INTO t VALUES (1, 'a', NULL, ?), (2, 'b', NULL, ?)", "x" * 300, "x" * 301)
    with pytest.raises(ConfigurationError, match="'e', an ENUM or a SET"):
        read(SqlSource(mariadb.url, table="t", cursor="e"))
    with pytest.raises(ConfigurationError, match="'p', whose type has no reliable order"):
        read(SqlSource(mariadb.url, table="t", cursor="id", key="p"))
    with pytest.raises(ConnectorError, match="'long_text' differ only after 255 characters"):
        read(SqlSource(mariadb.url, table="t", cursor="long_text"))


@pytest.mark.parametrize(
    ("first", "later", "problem"),
    [
        ("2026-03-14T10:00:00", "2026-03-14 11:00:00", "several spellings or zones"),
        ("2026-10-25 02:50:00+02:00", "2026-10-25 02:10:00+01:00", "several spellings or zones"),
        (5, "", "values of several types"),
    ],
)
def test_sqlite_cursors_that_do_not_sort_by_age_are_refused(first, later, problem, sqlite, night):
    sqlite.do("CREATE TABLE t (id INT PRIMARY KEY, c)")
    sqlite.do("INSERT INTO t VALUES (1, ?)", first)
    source = SqlSource(sqlite.url, table="t", cursor="c")
    assert [night(source), night(source)] == [[1], []]
    sqlite.do("DELETE FROM t")
    sqlite.do("INSERT INTO t VALUES (2, ?)", later)
    with pytest.raises(ConnectorError, match=f"the cursor 'c' has .*{problem}"):
        night(source)


def test_lag_on_numbers_that_are_text_misses_no_new_row(sqlite, night):
    sqlite.do("CREATE TABLE t (id INT PRIMARY KEY, c TEXT)")
    source = SqlSource(sqlite.url, table="t", cursor="c", lag=1)
    for n, cursor in enumerate(["10.5", "10.6"]):
        sqlite.do("INSERT INTO t VALUES (?, ?)", n, cursor)
        assert n in night(source)
