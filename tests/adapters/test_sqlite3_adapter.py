import sqlite3
import sys
import threading
from contextlib import closing
from sqlite3 import connect

import pytest
from adapter_kit import calls_of, error_of, harness_for, outcome

from npipeline import Checkpoint
from pytest_npipeline import PipelineTestHarness

INSERT = "INSERT INTO orders VALUES (1)"


@pytest.fixture
def path(tmp_path):
    with closing(connect(tmp_path / "shop.db")) as connection:
        connection.execute("CREATE TABLE orders (id int UNIQUE)")
    return tmp_path / "shop.db"


@pytest.fixture
def db(path):
    with closing(connect(path, timeout=0)) as connection:
        yield connection


def committed(path):
    with closing(connect(path, timeout=0)) as connection:
        connection.execute("BEGIN EXCLUSIVE")  # which fails if a lock was left behind
        return [n for (n,) in connection.execute("SELECT id FROM orders")]


def details(error):
    return type(error), str(error).partition(":")[0], error.sqlite_errorcode, error.sqlite_errorname


@pytest.mark.parametrize("step", ["execute", "commit"])
def test_a_fault_is_what_a_real_lock_gives(path, db, step):
    def story(lock):
        async def work():
            with closing(connect(path, isolation_level=None)) as other:
                if step == "commit":
                    db.execute(INSERT)
                if lock:
                    other.execute("BEGIN EXCLUSIVE" if step == "execute" else "BEGIN")
                    other.execute("SELECT * FROM orders").fetchall()
                error = await error_of(
                    db.commit if step == "commit" else lambda: db.execute(INSERT)
                )
            db.commit()  # a commit that met a lock can be tried again
            return details(error), db.execute("DELETE FROM orders").rowcount, db.commit()

        return work

    assert outcome(story(False), f"sql.{step}", call=0) == outcome(story(True))


def test_a_refusal_is_what_a_real_conflict_gives(db):
    async def work():
        db.execute(INSERT)
        return details(await error_of(lambda: db.execute(INSERT))), db.in_transaction, db.rollback()

    assert outcome(work, "sql.execute", call=1, error=sqlite3.IntegrityError) == outcome(work)


def test_every_way_to_execute_and_commit_is_one_call(db):
    class Cursor(sqlite3.Cursor):
        def execute(self, text):
            return super().execute(text)

    def work():
        db.execute("PRAGMA foreign_keys = ON")
        with db:
            db.executemany("INSERT INTO orders VALUES (?)", [(1,), (2,)])
        db.cursor(Cursor).execute("DELETE FROM orders")
        db.commit()
        db.commit()  # there is nothing to commit
        db.execute("SAVEPOINT a")
        db.cursor().execute(INSERT)
        db.execute("RELEASE a")
        db.executescript("-- all of them\nBEGIN; DELETE FROM orders WHERE id != ';'; COMMIT;")

    assert calls_of(work) == ["sql.execute", "sql.commit"] * 4


def test_a_script_can_fail_half_way(path, db):
    script = f"{INSERT}; INSERT INTO orders VALUES (2)"
    assert not harness_for(lambda: db.executescript(script)).with_fault("sql", call=1).run().success
    assert committed(path) == [1]


@pytest.mark.parametrize("target", ["sql.execute", "sql.commit"])
def test_a_with_block_rolls_back_after_a_fault(path, db, target):
    def work():
        with db:
            db.execute(INSERT)

    assert not harness_for(work).with_fault(target, phase="before").run().success
    assert not db.in_transaction
    assert committed(path) == []


@pytest.mark.parametrize("in_a_thread", [False, True])
def test_a_crash_drops_the_transaction_of_a_connection_that_is_still_open(path, db, in_a_thread):
    kept = []

    def write():
        kept.append(connect(path))
        kept[0].execute(INSERT)

    def work():
        if in_a_thread:
            (thread := threading.Thread(target=write)).start()
            thread.join()
        else:
            write()
        db.execute("SELECT 1")

    assert not harness_for(work).with_fault("sql.execute", call=1, crash=True).run().success
    assert committed(path) == []
    if not in_a_thread:
        kept[0].close()


def test_the_checkpoint_store_is_not_watched(tmp_path):
    def job(builder, context):
        builder.connect(builder.add_source([1, 2]), builder.add_sink(print))

    checkpoint = Checkpoint(tmp_path / "job.db", every_items=1)
    result = PipelineTestHarness(job).with_context(checkpoint=checkpoint).run()
    assert "sql" not in {call.dependency for call in result.should_be_successful().calls}
    assert (tmp_path / "job.db").stat().st_size


def test_the_classes_are_left_as_they_were(db):
    before = dict(vars(sqlite3.Connection)), dict(vars(sqlite3.Cursor))
    assert calls_of(lambda: db.execute("SELECT 1").fetchone()) == ["sql.execute"]
    assert (vars(sqlite3.Connection), vars(sqlite3.Cursor)) == before


@pytest.mark.skipif(sys.version_info < (3, 12), reason="autocommit= is new in Python 3.12")
@pytest.mark.parametrize(("autocommit", "rows"), [(True, [1, 2]), (False, [1])])
def test_a_crash_in_each_autocommit_mode(path, autocommit, rows):
    def work():
        for number in (1, 2):
            with db:
                db.execute("INSERT INTO orders VALUES (?)", [number])
        db.execute("SELECT 1")

    with closing(connect(path, autocommit=autocommit)) as db:
        target, call = ("sql.execute", 2) if autocommit else ("sql.commit", 1)
        assert not harness_for(work).with_fault(target, call=call, crash=True).run().success
        assert db.in_transaction is not autocommit
    assert committed(path) == rows


@pytest.mark.parametrize("closes", [True, False])
@pytest.mark.parametrize(
    "fault", [{"call": 0, "phase": "after"}, {"call": 1}], ids=["in the query", "after it"]
)
def test_a_query_with_unread_rows_holds_no_lock_after_a_crash(path, db, closes, fault):
    db.executescript("INSERT INTO orders VALUES (1), (2), (3)")
    kept = db.cursor()

    def work(_):
        connection = connect(path) if closes else db
        try:
            cursor = connection.cursor() if closes else kept
            cursor.execute("SELECT id FROM orders")
            connection.execute("SELECT 1")
        finally:
            if closes:
                connection.close()

    def job(builder, context):
        builder.connect(builder.add_source([1]), builder.add_sink(work))

    result = PipelineTestHarness(job).with_fault("sql.execute", crash=True, **fault).run()
    assert not result.success
    assert committed(path) == [1, 2, 3]
    assert kept.execute("SELECT 1").fetchall() == [(1,)]
