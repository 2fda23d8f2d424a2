"""Under a checkpoint, a SqlSource goes on where it was, and a SqlSink stores each row once."""

import contextvars
import itertools
import random
import threading
from contextlib import suppress
from datetime import datetime, timedelta

import pytest
import sqlalchemy as sa

from npipeline import (
    Backoff,
    Checkpoint,
    CheckpointError,
    ConfigurationError,
    InMemoryDeadLetterSink,
    PipelineContext,
    PipelineExecutionError,
    PipelineRunner,
    ResiliencePolicyBuilder,
    hookimpl,
)
from npipeline.connectors import ConnectorError, RowError, SqlSink, SqlSource
from npipeline.extend.checkpoints import MemoryStore, list_jobs

POLICY = (
    ResiliencePolicyBuilder()
    .on(sa.exc.OperationalError)
    .retry(20, backoff=Backoff.fixed(0))
    .on(sa.exc.IntegrityError, RowError)
    .split(then="dead_letter")
    .build()
)
REJECT = ResiliencePolicyBuilder().on(RowError).dead_letter().build()
NOON = datetime(2026, 3, 4, 12)


class Crash(BaseException):
    pass


class CrashAt:
    """Ends the run just before one step of its checkpoints."""

    def __init__(self, number):
        self.steps_left = number

    @hookimpl
    def npipeline_checkpoint_step(self):
        self.steps_left -= 1
        if self.steps_left == -1:
            raise Crash


class Jobs:
    """Runs one pipeline again and again, with one store."""

    def __init__(self, every_items=2):
        self.checkpoint = Checkpoint(MemoryStore(), name="job", every_items=every_items)
        self.letters = InMemoryDeadLetterSink()

    def run(self, source, sink, *, crash_at=None, batch=None, source_policy=None, **options):
        def define(builder, context):
            nodes = [builder.add_source(source, "read", policy=source_policy)]
            nodes += [builder.add_batch(batch, "batch")] if batch else []
            builder.connect(*nodes, builder.add_sink(sink, "save", **options))

        context = PipelineContext(checkpoint=self.checkpoint, dead_letter_sink=self.letters)
        plugins = [] if crash_at is None else [CrashAt(crash_at)]
        return PipelineRunner(plugins=plugins).run(define, context)

    def ids(self, source, **options):
        rows = []
        self.run(source, rows.append, **options)
        return [row["id"] for row in rows]


def stored(db):
    return sorted(row["n"] for row in db.do("SELECT n FROM t"))


def ledger_size(db):
    return len(db.do("SELECT * FROM npipeline_deliveries"))


@pytest.fixture
def engine(db):
    """A pooled engine for `db`, which has a table `t` that takes the same row twice."""
    db.do("CREATE TABLE t (n INT CHECK (n >= 0))")
    engine = sa.create_engine(db.url)
    yield engine
    engine.dispose()


def after_commits(engine, action):
    """Calls `action` where the reply to a commit would arrive."""
    commit = engine.dialect.do_commit

    def commit_and_act(connection):
        commit(connection)
        action()

    engine.dialect.do_commit = commit_and_act


def test_a_crash_at_any_step_stores_each_row_once(sqlite):
    sqlite.do("CREATE TABLE t (n INT CHECK (n >= 0))")
    engine, numbers = sa.create_engine(sqlite.url), [1, 1, -1, 2, 3]
    sa.event.listen(engine, "connect", lambda driver, _: driver.execute("PRAGMA synchronous = 0"))
    rows = [{"n": n} for n in numbers]
    for step in itertools.count():
        jobs, options = Jobs(), {"batch": 3, "policy": POLICY}
        try:
            jobs.run(rows, SqlSink(engine, "t"), crash_at=step, **options)
            break
        except Crash:
            if is_unfinished(jobs):
                jobs.run(rows, SqlSink(engine, "t"), **options)
        assert (stored(sqlite), ledger_size(sqlite)) == ([1, 1, 2, 3], 0), step
        sqlite.do("DELETE FROM t")
    assert step > 10
    engine.dispose()


def is_unfinished(jobs):
    return [job.phase for job in list_jobs(jobs.checkpoint.store)] != ["finished"]


def test_crashes_and_lost_replies_around_split_batches(db, engine):
    r = random.Random(3)
    numbers = [r.choice([-1, 5, 5, n, n, n]) for n in range(40)]
    jobs, troubles = Jobs(every_items=7), []

    def trouble():
        troubles.append(r.choices([None, "crash", "lost reply"], [6, 1, 2])[0])
        if troubles[-1] == "crash":
            raise Crash
        if troubles[-1]:
            raise engine.dialect.dbapi.OperationalError(2013, "the connection was lost")

    after_commits(engine, trouble)
    while is_unfinished(jobs):
        with suppress(Crash, PipelineExecutionError):
            options = {"batch": 5, "policy": POLICY, "concurrency": 3}
            jobs.run([{"n": n} for n in numbers], SqlSink(engine, "t"), **options)
        assert len(troubles) < 2000
    assert {"crash", "lost reply"} <= set(troubles)
    assert stored(db) == sorted(n for n in numbers if n >= 0)
    assert ledger_size(db) == 0


def test_a_killed_connection_loses_and_repeats_nothing(any_postgres):
    db = any_postgres
    db.do("""
        CREATE TABLE t (n INT); CREATE SEQUENCE seen;
        CREATE FUNCTION die() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            IF nextval('seen') IN (3, 9) THEN PERFORM pg_terminate_backend(pg_backend_pid()); END IF;
            RETURN NEW;
        END $$;
        CREATE CONSTRAINT TRIGGER die AFTER INSERT ON t INITIALLY DEFERRED
        FOR EACH ROW EXECUTE FUNCTION die()
    """)
    rows = [{"n": n} for n in range(10)]
    report = Jobs().run(rows, SqlSink(db.url, "t"), batch=4, policy=POLICY)
    assert (report.nodes["save"].retries, stored(db)) == (2, list(range(10)))


def test_the_ledger_does_not_grow_with_the_job(db, engine):
    sizes = []
    after_commits(
        engine, lambda: sizes.append(ledger_size(db)) if len(sizes) % 9 else sizes.append(0)
    )
    Jobs(every_items=3).run([{"n": n} for n in range(30)], SqlSink(engine, "t"))
    assert stored(db) == list(range(30))
    assert 2 <= max(sizes) <= 10


def test_a_run_that_was_paused_past_its_job_stores_nothing(db, engine):
    calls = []

    class Recording(SqlSink):
        def __call__(self, item):
            calls.append(contextvars.copy_context())
            super().__call__(item)
            if item["n"] == 9:
                with pytest.raises(CheckpointError, match="taken this job over"):
                    calls[0].run(super().__call__, {"n": 0})

    sink = Recording(engine, "t")
    Jobs().run([{"n": n} for n in range(10)], sink)
    with sink, pytest.raises(CheckpointError, match="lost its lock"):
        calls[-1].run(sink, {"n": 9})
    assert (stored(db), ledger_size(db)) == (list(range(10)), 0)


def test_a_second_try_waits_for_a_commit_that_is_still_under_way(db, engine):
    began, commit = threading.Event(), engine.dialect.do_commit

    class Impatient(SqlSink):
        def __call__(self, item):
            context, write = contextvars.copy_context(), super().__call__
            again = threading.Thread(target=context.run, args=(write, item))

            def commit_late(connection):
                engine.dialect.do_commit = commit
                sa.event.listen(engine, "before_cursor_execute", lambda *_: began.set())
                again.start()
                if db.kind != "sqlite":  # there, it queues before its first statement
                    began.wait()
                commit(connection)

            engine.dialect.do_commit = commit_late
            write(item)
            again.join()

    Jobs().run([{"n": 1}], Impatient(engine, "t"))
    assert stored(db) == [1]


def test_one_sink_at_two_nodes_is_refused(sqlite):
    def define(builder, context):
        source, sink = builder.add_source([{"id": 1}]), SqlSink(sqlite.url, "people")
        for name in "ab":
            builder.connect(source, builder.add_sink(sink, name))

    with pytest.raises(CheckpointError, match="same SqlSink"):
        PipelineRunner().run(define, PipelineContext(checkpoint=MemoryStore()))


def test_an_upsert_or_a_run_without_a_checkpoint_makes_no_table(sqlite, run):
    Jobs().run([{"id": 1}], SqlSink(sqlite.url, "people", upsert_on="id"))
    run([{"id": 2}], SqlSink(sqlite.url, "people"))
    assert sa.inspect(sqlite.engine).get_table_names() == ["people"]


def test_what_could_not_keep_the_promise_is_refused(postgres, mariadb):
    mariadb.do("CREATE TABLE t (n INT) ENGINE = MyISAM")
    with pytest.raises(PipelineExecutionError, match="MyISAM, which has no transactions"):
        Jobs().run([{"n": 1}], SqlSink(mariadb.url, "t"))
    postgres.do(f"REVOKE CREATE ON SCHEMA {postgres.url.username} FROM current_user")
    with pytest.raises(PipelineExecutionError, match="CREATE TABLE npipeline_deliveries"):
        Jobs().run([{"id": 1}], SqlSink(postgres.url, "people"))


def test_a_job_is_not_resumed_into_another_table(sqlite):
    sqlite.do("CREATE TABLE t (id INT)")
    jobs, rows = Jobs(), [{"id": n} for n in range(20)]
    with pytest.raises(Crash):
        jobs.run(rows, SqlSink(sqlite.url, "people"), crash_at=20)
    with pytest.raises(CheckpointError, match="save"):
        jobs.run(rows, SqlSink(sqlite.url, "t"))


def events(db, *rows):
    """Adds rows of (id, minutes after noon) to the table `events`."""
    moment = {"mysql": "DATETIME(6)", "postgresql": "TIMESTAMPTZ"}.get(db.kind, "DATETIME")
    db.do(f"CREATE TABLE IF NOT EXISTS events (id INT PRIMARY KEY, at {moment})")
    for key, minutes in rows:
        at = None if minutes is None else str(NOON + timedelta(minutes=minutes))
        db.do("INSERT INTO events VALUES (?, ?)", key, at)


@pytest.mark.parametrize("given", ["table", "text", "statement"])
def test_the_next_job_reads_the_new_rows_from_the_saved_cursor_on(given, db):
    events(db, (5, 1), (4, 0), (3, 1))
    table = sa.Table("events", sa.MetaData(), autoload_with=db.engine)
    what = {
        "table": {"table": "events"},
        "text": {"query": "SELECT * FROM events WHERE id > :n; -- all", "parameters": {"n": 0}},
        "statement": {"query": sa.select(table).where(table.c.id > 0)},
    }[given]
    jobs = Jobs()
    source = SqlSource(db.url, **what, cursor="at", key=None if given == "table" else "id")
    assert jobs.ids(source) == [4, 3, 5]
    assert jobs.ids(source) == []
    events(db, (1, 1), (6, 1), (2, 2), (7, 0))
    assert jobs.ids(source) == [1, 6, 2]
    assert jobs.ids(source) == []
    assert Jobs().ids(source) == [4, 7, 1, 3, 5, 6, 2]


def test_without_a_checkpoint_each_run_reads_all(any_driver, read):
    events(any_driver, (1, 1), (2, 0))
    source = SqlSource(any_driver.url, table="events", cursor="at")
    plain = any_driver.do("SELECT * FROM events ORDER BY at")
    assert read(source) == read(source) == plain


def test_a_crashed_copy_goes_on_though_the_table_has_changed(db, engine):
    events(db, *((n, n // 4) for n in range(12)), (20, None))
    jobs, r = Jobs(), random.Random(14)
    source = SqlSource(engine, "SELECT id AS n, at FROM events", cursor="at", key="n", batch_size=3)
    db.do("ALTER TABLE t ADD at TEXT")
    crashes = 0
    while is_unfinished(jobs):
        try:
            jobs.run(source, SqlSink(engine, "t"), crash_at=r.randrange(25), source_policy=REJECT)
        except Crash:
            crashes += 1
            if crashes > 1 and stored(db):  # a replay would now skip another row in its place
                db.do("DELETE FROM events WHERE id = 0")
    assert crashes > 2
    assert stored(db) == list(range(12))


@pytest.mark.parametrize("lag", [timedelta(minutes=2), 120])
def test_lag_finds_a_row_that_was_committed_late(lag, db):
    events(db, (1, 0), (2, 9), (3, 10))
    jobs, source = Jobs(), SqlSource(db.url, table="events", cursor="at", lag=lag)
    assert jobs.ids(source, idempotent=True) == [1, 2, 3]
    events(db, (4, 8), (5, 7))
    db.do("DELETE FROM events WHERE id = 3")
    for _ in range(2):  # the saved place does not slide back to the last row that is left
        assert jobs.ids(source, idempotent=True) == [4, 2]


def test_lag_needs_an_idempotent_sink(sqlite):
    sqlite.do("INSERT INTO people (id) VALUES (1), (5), (6)")
    jobs, source = Jobs(), SqlSource(sqlite.url, table="people", cursor="id", lag=1)
    with pytest.raises(CheckpointError, match="idempotent"):
        jobs.run(source, SqlSink(sqlite.url, "people"))
    for count in (3, 2):
        report = jobs.run(source, SqlSink(sqlite.url, "people", upsert_on="id"))
        assert report.nodes["save"].received == count


def test_a_null_cursor_is_a_bad_row_in_every_job(db):
    events(db, (1, 0), (2, None))
    jobs, source = Jobs(), SqlSource(db.url, table="events", cursor="at")
    assert jobs.ids(source, source_policy=REJECT) == [1]
    events(db, (3, None), (4, 1))
    assert jobs.ids(source, source_policy=REJECT) == [4]
    assert [letter.item["raw"]["id"] for letter in jobs.letters.letters] == [2, 2, 3]
    assert "column 'at': the cursor is NULL" in str(jobs.letters.letters[0].error)


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("real", [0.1, 0.7]),
        ("uuid", ["0" * 32, "f" * 32]),
        ("numeric", ["0.1", "0.10000000000000000001"]),
    ],
)
def test_a_saved_cursor_equals_its_row(column, values, any_postgres):
    db, jobs = any_postgres, Jobs()
    db.do(f"CREATE TABLE t (id INT, c {column})")
    for number, value in enumerate(values):
        db.do("INSERT INTO t VALUES (?, ?)", number, value)
        assert jobs.ids(SqlSource(db.url, table="t", cursor="c")) == [number]


@pytest.mark.parametrize(("key", "problem"), [(None, "two rows are the same"), ("k", "has no key")])
def test_rows_that_a_resume_could_not_tell_apart_are_not_delivered(key, problem, sqlite, run):
    query, rows = "SELECT 1 AS c, NULL AS k UNION ALL SELECT 1, 2", []
    with pytest.raises(ConnectorError, match=f"{problem}.* Pass key="):
        run(SqlSource(sqlite.url, query, cursor="c", key=key), rows.append)
    assert rows == []


def test_a_saved_place_belongs_to_its_query(sqlite):
    events(sqlite, (1, 0))
    jobs = Jobs()

    def source(shop):
        query = "SELECT * FROM events WHERE id = :shop"
        return SqlSource(sqlite.url, query, parameters={"shop": shop}, cursor="at", key="id")

    assert jobs.ids(source(1)) == [1]
    with pytest.raises(CheckpointError, match="reset"):
        jobs.ids(source(2))


def test_mistakes_with_a_cursor_are_named(sqlite, read):
    with pytest.raises(ConfigurationError, match="Pass cursor= too"):
        SqlSource(sqlite.url, table="people", key="id")
    with pytest.raises(ConfigurationError, match="lag= cannot be subtracted"):
        read(SqlSource(sqlite.url, "SELECT 1 AS id", cursor="id", lag=timedelta(1)))
    with pytest.raises(ConfigurationError, match="lag must be"):
        SqlSource(sqlite.url, table="people", cursor="id", lag=-1)
    with pytest.raises(ConfigurationError, match=r"names \['at'\]. Choose from \['id', 'name'\]"):
        read(SqlSource(sqlite.url, table="people", cursor="at"))
