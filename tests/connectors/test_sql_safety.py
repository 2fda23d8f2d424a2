"""No row reaches a log or a message, and no database holds up the loop."""

import asyncio
import logging
import pickle
import sqlite3
import threading
import traceback
from contextlib import closing

import pytest
import sqlalchemy as sa

from npipeline import (
    InMemoryDeadLetterSink,
    PipelineExecutionError,
    PipelineRunner,
    ResiliencePolicyBuilder,
)
from npipeline.connectors import RowError, SqlSink, SqlSource

CARD = "4111111111111111"
TRIGGERS = {
    "sqlite": "CREATE TRIGGER no BEFORE INSERT ON people BEGIN SELECT RAISE(ABORT, '{}'); END",
    "postgresql": """
        CREATE FUNCTION no() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            RAISE 'bad %', NEW.name USING ERRCODE = 'check_violation'; END $$;
        CREATE TRIGGER no BEFORE INSERT ON people FOR EACH ROW EXECUTE FUNCTION no()""",
    "mysql": """CREATE TRIGGER no BEFORE INSERT ON people FOR EACH ROW
        SIGNAL SQLSTATE '45000' SET MESSAGE_TEXT = NEW.name""",
}


def failure_of(source, sink):
    """The run's error, and all that Python would print of it."""
    with pytest.raises(PipelineExecutionError) as caught:
        PipelineRunner().run(lambda b, context: b.connect(b.add_source(source), b.add_sink(sink)))
    error = caught.value.__cause__
    shown = [*traceback.format_exception(caught.value), repr(error)]
    return error, "".join([*shown, str(pickle.loads(pickle.dumps(error)))])


def test_a_refused_row_is_in_its_dead_letter_and_nowhere_else(any_driver, run, caplog):
    db, letters = any_driver, InMemoryDeadLetterSink()
    db.do("""CREATE TABLE t (card VARCHAR(40) UNIQUE, n INT CHECK (n >= 0), day DATE, j JSON,
             needed INT DEFAULT 1 NOT NULL)""")
    words = f"{CARD} o'Hara \"Smith"
    bad = [{"card": words}, {"card": CARD, "n": -1}, {"card": CARD, "needed": None}]
    bad += [
        {"day": CARD},
        {"n": float(CARD[:13]) + 0.5},
        {"card": [CARD]},
        {"card": f"{CARD}\ud800"},
    ]
    if db.kind != "sqlite":
        bad += [{"card": words * 3}, {"n": words}, {"n": CARD}, {"n": int(CARD)}, {"j": words}]
    policy = ResiliencePolicyBuilder().on(sa.exc.IntegrityError, sa.exc.DataError, RowError)
    with caplog.at_level(logging.DEBUG):
        batch, policy = [bad[0], *bad], policy.split(then="dead_letter").build()
        run([batch], SqlSink(db.url, "t"), policy=policy, letters=letters)
    assert [letter.item for letter in letters.letters] == [[row] for row in bad]
    assert caplog.text.count("Decision: dead_letter") == len(bad)
    assert [word for word in (CARD[:8], "Hara", "Smith") if word in caplog.text] == []
    assert "card" in str(letters.letters[0].error)


def test_a_failed_run_names_the_cause_but_shows_no_row(any_driver):
    any_driver.do("CREATE TABLE t (card VARCHAR(20) UNIQUE)")
    error, shown = failure_of([[{"card": CARD}] * 2], SqlSink(any_driver.url, "t"))
    assert type(error) is sa.exc.IntegrityError
    assert isinstance(error.orig, any_driver.engine.dialect.dbapi.DatabaseError)
    assert "table 't'" in str(error)
    assert "unique" in str(error).lower() or "Duplicate entry ... for key 'card'" in str(error)
    assert CARD not in shown


def test_a_triggers_own_words_are_only_in_the_drivers_error(db):
    db.do(TRIGGERS[db.kind].replace("{}", "Smith"))
    rows = [{"id": 1, "name": "Smith"}]
    error, shown = failure_of(rows, SqlSink(db.url, "people"))
    assert "Smith" in str(error.orig)
    assert "Smith" not in shown


def test_a_failed_query_shows_no_parameter_or_stored_value(any_driver):
    db = any_driver
    db.do("INSERT INTO people VALUES (1, ?)", CARD)
    query = {
        "sqlite": "SELECT CAST(name || x'ff' AS TEXT) FROM people WHERE name = :card",
        "postgresql": "SELECT name::int FROM people WHERE name = :card",
        "mysql": "SELECT name * :card * 1e300 FROM people",
    }[db.kind]
    error, shown = failure_of(SqlSource(db.url, query, parameters={"card": CARD}), print)
    assert CARD in str(error.orig)
    assert CARD not in shown


def test_a_mistake_in_a_query_is_still_named(any_driver):
    error, _ = failure_of(SqlSource(any_driver.url, "SELECT nmae FROM people"), print)
    assert "nmae" in str(error)


LOCKS = {
    "sqlite": "BEGIN EXCLUSIVE",
    "postgresql": "LOCK TABLE people",
    "mysql": "LOCK TABLES people WRITE",
}


@pytest.mark.parametrize("side", ["source", "sink"])
async def test_the_loop_runs_while_a_table_is_locked(side, db):
    loop, waiting, rows = asyncio.get_running_loop(), asyncio.Event(), []
    engine, loop_thread = (
        sa.create_engine(db.url, poolclass=sa.NullPool),
        threading.current_thread(),
    )
    db.do("INSERT INTO people VALUES (1, 'a')")

    @sa.event.listens_for(engine, "before_cursor_execute")
    def note(*_):
        assert threading.current_thread() is not loop_thread
        loop.call_soon_threadsafe(waiting.set)

    def define(builder, context):
        source = SqlSource(engine, table="people") if side == "source" else [{"id": 2}]
        sink = rows.append if side == "source" else SqlSink(engine, "people")
        builder.connect(builder.add_source(source), builder.add_sink(sink))

    threads = set(threading.enumerate())
    with db.engine.connect() as holder:
        holder.exec_driver_sql(LOCKS[db.kind])
        running = asyncio.create_task(PipelineRunner().run_async(define))
        running.add_done_callback(lambda _: waiting.set())
        await waiting.wait()
    await running
    assert len(rows) + len(db.do("SELECT * FROM people")) == 2
    assert [t for t in set(threading.enumerate()) - threads if t.name.startswith("npipeline")] == []


@pytest.mark.parametrize("tie", ["memory", "one connection", "check_same_thread"])
def test_an_engine_that_is_tied_to_its_thread_works(tie, tmp_path, run, read):
    engine = {
        "memory": lambda: sa.create_engine("sqlite://"),
        "one connection": lambda: sa.create_engine("sqlite://", poolclass=sa.StaticPool),
        "check_same_thread": lambda: sa.create_engine(
            f"sqlite:///{tmp_path}/a.db", connect_args={"check_same_thread": True}
        ),
    }[tie]()
    with engine.begin() as connection:
        connection.exec_driver_sql("CREATE TABLE t (n INT)")
    run([{"n": 1}], SqlSink(engine, "t"))
    assert read(SqlSource(engine, table="t")) == [{"n": 1}]
    engine.dispose()


def test_sinks_of_one_sqlite_file_take_turns(tmp_path):
    with closing(sqlite3.connect(tmp_path / "a.db")) as plain:
        plain.executescript("CREATE TABLE a (n INT); CREATE TABLE b (n INT)")

        def define(builder, context):
            source = builder.add_source([{"n": n} for n in range(30)])
            for table in "ab":  # with no timeout, SQLite fails whoever would have to wait
                sink = SqlSink(f"sqlite:///{tmp_path}/a.db?timeout=0", table)
                builder.connect(source, builder.add_sink(sink, table, concurrency=2))

        PipelineRunner().run(define)
        assert plain.execute("SELECT count(*) FROM a JOIN b USING (n)").fetchone() == (30,)


def test_a_source_that_is_cut_short_frees_its_connection(db, run):
    def fail(row):
        raise KeyError

    run([[{"id": n} for n in range(50)]], SqlSink(db.url, "people"))
    engine = sa.create_engine(db.url)
    with pytest.raises(KeyError):
        run(SqlSource(engine, table="people", batch_size=2), fail)
    assert engine.pool.checkedout() == 0
    engine.dispose()
