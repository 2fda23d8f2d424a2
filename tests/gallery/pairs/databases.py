"""Transactions that cover too little, or are never ended."""

import pytest
import sqlalchemy as sa
from gallery_kit import RETRY, RETRY_SQL, Table, column, execute, for_each, retry_on
from sqlalchemy.orm import Session


@pytest.mark.explore(rerun=False)
def test_half_a_batch_is_saved_and_the_whole_is_retried(pipeline_harness, engine, fixed):
    """Each row has its own commit, and the table has no key."""
    execute(engine, f"CREATE TABLE readings (id {'PRIMARY KEY' if fixed else ''})")

    def save(batch):
        for reading in batch:
            with engine.begin() as db:
                db.execute(sa.text("INSERT OR IGNORE INTO readings VALUES (:id)"), {"id": reading})

    def load(builder, context):
        source, batches = builder.add_source([1, 2]), builder.add_batch(2)
        builder.connect(source, batches, builder.add_sink(save, policy=RETRY_SQL))

    pipeline_harness(load).run().should_lose_nothing()
    assert column(engine, "SELECT id FROM readings ORDER BY id") == [1, 2]


@pytest.mark.explore
def test_two_writes_with_no_transaction(pipeline_harness, engine, fixed):
    """The order is committed without its lines, and the next attempt finds it already there."""
    execute(engine, "CREATE TABLE orders (id PRIMARY KEY)", "CREATE TABLE lines (order_id)")

    def save(order):
        with engine.connect() as db:
            values = {"id": order}
            if db.execute(sa.text("INSERT OR IGNORE INTO orders VALUES (:id)"), values).rowcount:
                if not fixed:
                    db.commit()
                db.execute(sa.text("INSERT INTO lines VALUES (:id)"), values)
                db.commit()

    pipeline_harness(for_each([1, 2], save, policy=RETRY_SQL)).run().should_lose_nothing()
    assert column(engine, "SELECT order_id FROM lines ORDER BY 1") == [1, 2]


@pytest.mark.explore
def test_a_session_is_not_rolled_back(pipeline_harness, engine, fixed):
    """After one error the shared session refuses every statement."""
    execute(engine, "CREATE TABLE users (id PRIMARY KEY)")
    with Session(engine) as session:

        def save(user):
            try:
                session.execute(sa.text("INSERT OR IGNORE INTO users VALUES (:id)"), {"id": user})
                session.commit()
            except sa.exc.OperationalError:
                if fixed:
                    session.rollback()
                raise

        pipeline_harness(for_each([1, 2], save, policy=RETRY_SQL)).run().should_lose_nothing()
    assert column(engine, "SELECT id FROM users ORDER BY id") == [1, 2]


@pytest.mark.explore
def test_a_commit_whose_reply_is_lost_is_applied_again(pipeline_harness, engine, fixed):
    """A transaction makes the deposit atomic, but not safe to repeat."""
    execute(
        engine,
        "CREATE TABLE account (balance)",
        "INSERT INTO account VALUES (0)",
        "CREATE TABLE applied (id PRIMARY KEY)",
    )

    def deposit(payment):
        with engine.begin() as db:
            new = db.execute(sa.text("INSERT OR IGNORE INTO applied VALUES (:id)"), payment)
            if new.rowcount or not fixed:
                db.execute(sa.text("UPDATE account SET balance = balance + :cents"), payment)

    payments = [{"id": 1, "cents": 10}, {"id": 2, "cents": 5}]
    pipeline_harness(for_each(payments, deposit, policy=RETRY_SQL)).run().should_lose_nothing()
    assert column(engine, "SELECT balance FROM account") == [15]


@pytest.mark.explore
def test_truncate_and_then_load(pipeline_harness, engine, fixed):
    """When the load fails, readers are left with an empty table."""
    execute(engine, "CREATE TABLE prices (price)", "INSERT INTO prices VALUES (1), (2)")

    def replace(prices):
        with engine.connect() as db:
            db.execute(sa.text("DELETE FROM prices"))
            if not fixed:
                db.commit()
            db.execute(sa.text("INSERT INTO prices VALUES (:p)"), [{"p": p} for p in prices])
            db.commit()

    def refresh(builder, context):
        source, batches = builder.add_source([3, 4]), builder.add_batch(100)
        builder.connect(source, batches, builder.add_sink(replace))

    def prices():
        return column(engine, "SELECT price FROM prices ORDER BY 1")

    pipeline_harness(refresh).with_invariant(lambda: len(prices()) > 0).run().should_be_successful()
    assert prices() == [3, 4]


@pytest.mark.explore
def test_a_row_is_committed_and_its_event_never_sent(pipeline_harness, engine, fixed):
    """The event is published only for a new row, and after a failure the row is not new."""
    execute(engine, "CREATE TABLE signups (id PRIMARY KEY)")
    events = Table()

    def sign_up(user):
        with engine.begin() as db:
            new = db.execute(sa.text("INSERT OR IGNORE INTO signups VALUES (:id)"), {"id": user})
        if new.rowcount or fixed:
            events.put(user)

    job = for_each([1, 2], sign_up, policy=retry_on(ConnectionError, sa.exc.OperationalError))
    pipeline_harness(job).with_dependency(events, "events").run().should_lose_nothing()
    assert sorted(events.rows) == [1, 2]


class Pool:
    def __init__(self, size):
        self.free, self.size = size, size

    def acquire(self):
        if not self.free:
            raise RuntimeError("the pool is exhausted")
        self.free -= 1

    def release(self):
        self.free += 1

    def reset(self):
        self.free = self.size


@pytest.mark.explore
def test_a_connection_leaks_on_an_error(pipeline_harness, fixed):
    """Each failed attempt keeps a connection, until none is left."""
    pool, table = Pool(2), Table()

    def save(row):
        pool.acquire()
        if fixed:
            try:
                table.put(row)
            finally:
                pool.release()
        else:
            table.put(row)
            pool.release()

    harness = pipeline_harness(for_each([1, 2], save, policy=RETRY)).with_dependency(table)
    harness = harness.with_dependency(pool, reliable=["acquire"], on_disconnect=pool.reset)
    harness.run().should_lose_nothing()
    assert sorted(table.rows) == [1, 2]
