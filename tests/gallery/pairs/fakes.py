"""Bugs that are met through each sort of stand-in: mocks, namespaces, functions and an ORM."""

import asyncio
import contextlib
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import AsyncMock, Mock, create_autospec

import pytest
from gallery_kit import (
    RETRY,
    RETRY_SQL,
    Labels,
    Table,
    column,
    execute,
    for_each,
    retry_on,
)
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from npipeline import (
    InMemoryDeadLetterSink,
    ResiliencePolicyBuilder,
)


class TestWithMocks:
    def setup_method(self):
        self.mailer, self.api = Mock(), AsyncMock()

    @pytest.mark.explore
    def test_a_notice_is_sent_from_finally(self, pipeline_harness, fixed):
        """Customers hear that the export is ready, although it failed."""
        exports = Table()

        def export(customer):
            if fixed:
                exports.put(customer)
                self.mailer.send(customer)
                return
            try:
                exports.put(customer)
            finally:
                self.mailer.send(customer)

        def notified():
            return {call.args[0] for call in self.mailer.send.call_args_list}

        harness = pipeline_harness(for_each(["ann", "bob"], export)).with_dependency(exports)
        harness = harness.with_dependency(self.mailer, "mailer")
        harness.with_invariant(lambda: notified() <= set(exports.rows)).run()
        assert notified() == {"ann", "bob"}

    @pytest.mark.explore
    async def test_gather_returns_the_exceptions(self, pipeline_harness, fixed):
        """Nobody looks at the list that the errors are in."""

        async def push(batch):
            replies = await asyncio.gather(*map(self.api.put, batch), return_exceptions=True)
            for reply in replies if fixed else ():
                if isinstance(reply, BaseException):
                    raise reply

        harness = pipeline_harness(for_each([[1, 2], [3]], push, policy=RETRY))
        result = await harness.with_dependency(self.api, "api").run_async()
        result.should_lose_nothing()
        assert {call.args[0] for call in self.api.put.await_args_list} == {1, 2, 3}

    @pytest.mark.explore
    def test_a_nested_client_error_is_swallowed(self, pipeline_harness, fixed):
        """The client's methods hang off its resources, as in many SDKs."""

        def text(phone):
            with contextlib.suppress(*([] if fixed else [ConnectionError])):
                self.mailer.messages.create(to=phone)

        harness = pipeline_harness(for_each(["555-01", "555-02"], text, policy=RETRY))
        harness.with_dependency(self.mailer, "sms").run().should_lose_nothing()
        self.mailer.messages.create.assert_any_call(to="555-01")
        self.mailer.messages.create.assert_any_call(to="555-02")


@pytest.mark.explore
def test_an_sdk_fake_with_resources(pipeline_harness, fixed):
    """`client.labels.buy` is retried with no key."""

    class Client:
        def __init__(self):
            self.labels = Labels()

    client = Client()

    def ship(parcel):
        client.labels.buy(parcel, parcel if fixed else None)

    harness = pipeline_harness(for_each(["p1", "p2"], ship, policy=RETRY))
    harness.with_dependency(client).run().should_lose_nothing()
    assert sorted(client.labels.bought.values()) == ["p1", "p2"]


@pytest.mark.explore
def test_futures_are_never_asked_for_their_results(pipeline_harness, fixed):
    """An error in a worker thread stays in its future."""
    store = create_autospec(Table, instance=True)

    def upload(batch):
        with ThreadPoolExecutor(1) as pool:
            futures = [pool.submit(store.put, name) for name in batch]
        for future in futures if fixed else ():
            future.result()

    harness = pipeline_harness(for_each([["a", "b"]], upload, policy=RETRY))
    harness.with_dependency(store, "store").run().should_lose_nothing()
    assert {call.args[0] for call in store.put.call_args_list} == {"a", "b"}


class Ledger:
    """Its transactions are objects of their own."""

    def __init__(self):
        self.entries = {}

    @contextlib.contextmanager
    def transaction(self):
        transaction = Table()
        yield transaction
        self.entries.update(transaction.rows)


@pytest.mark.explore
def test_a_transfer_takes_two_transactions(pipeline_harness, fixed):
    """Money leaves one account and never reaches the other."""
    ledger = Ledger()

    def transfer(number):
        entries = [((number, "from"), -5), ((number, "to"), 5)]
        for group in [entries] if fixed else [entries[:1], entries[1:]]:
            with ledger.transaction() as transaction:
                for entry in group:
                    transaction.put(*entry)

    harness = pipeline_harness(for_each([1, 2], transfer)).with_dependency(ledger)
    harness.with_invariant(lambda: sum(ledger.entries.values()) == 0).run().should_be_successful()
    assert len(ledger.entries) == 4


class Connection(sqlite3.Connection):
    """Unlike those of its base, its methods can be watched."""


@pytest.fixture
def connection():
    with contextlib.closing(sqlite3.connect(":memory:", factory=Connection)) as connection:
        connection.execute("CREATE TABLE hits (page UNIQUE, count)")
        yield connection


@pytest.mark.explore
def test_an_upsert_that_adds(pipeline_harness, connection, fixed):
    """The statement has ON CONFLICT, and is still not safe to repeat."""
    count = "excluded.count" if fixed else "count + excluded.count"

    def save(row):
        connection.execute(
            f"INSERT INTO hits VALUES (?, ?) ON CONFLICT DO UPDATE SET count = {count}", row
        )
        connection.commit()

    job = for_each([("/", 3), ("/faq", 1)], save, policy=retry_on(sqlite3.OperationalError))
    harness = pipeline_harness(job).with_dependency(connection, on_disconnect=connection.rollback)
    harness.run().should_lose_nothing()
    assert connection.execute("SELECT * FROM hits").fetchall() == [("/", 3), ("/faq", 1)]


class Base(DeclarativeBase):
    pass


class Reminder(Base):
    __tablename__ = "reminders"
    id: Mapped[int] = mapped_column(primary_key=True)
    sent: Mapped[bool] = mapped_column(default=False)


@pytest.mark.explore
def test_a_row_is_marked_sent_before_it_is_sent(pipeline_harness, engine, fixed):
    """The ORM commits the flag first, so the next run does not select the row."""
    Base.metadata.create_all(engine)
    execute(engine, "INSERT INTO reminders VALUES (1, 0), (2, 0)")
    phones = Table()

    def remind(number):
        if fixed:
            phones.put(number)
        with Session(engine) as session, session.begin():
            session.get(Reminder, number).sent = True
        if not fixed:
            phones.put(number)

    job = for_each(
        lambda: column(engine, "SELECT id FROM reminders WHERE NOT sent"), remind, policy=RETRY_SQL
    )
    pipeline_harness(job).with_dependency(phones, "phones").run().should_be_successful()
    assert sorted(phones.rows) == [1, 2]


def send_invoice(number, sent):
    sent.append(number)


@pytest.mark.explore(rerun=False)
def test_a_replayed_letter_repeats_the_first_half(pipeline_harness, fixed):
    """The invoice was sent before the item was dead-lettered, and the replay sends it again."""
    sent, books = [], Table()

    def send(number):
        send_invoice(number, sent)
        return number

    def invoicing(builder, context):
        builder.set_dead_letter_sink(InMemoryDeadLetterSink())
        park = ResiliencePolicyBuilder().on(ConnectionError).dead_letter().build()
        if fixed:
            steps = [builder.add_transform(send), builder.add_sink(books.put, policy=park)]
        else:
            steps = [builder.add_sink(lambda number: books.put(send(number)), policy=park)]
        builder.connect(builder.add_source([1, 2]), *steps)

    harness = pipeline_harness(invoicing).with_dependency(books)
    harness.with_dependency(f"{__name__}.send_invoice", errors=[ConnectionRefusedError]).run()
    assert sorted(sent) == [1, 2]


@pytest.mark.explore
def test_a_callable_fake(pipeline_harness, fixed):
    """The dependency is a plain `Mock` function, whose error is swallowed."""
    notify = Mock()

    def alert(host):
        with contextlib.suppress(*([] if fixed else [OSError])):
            notify(host)

    harness = pipeline_harness(for_each(["db", "web"], alert, policy=RETRY))
    harness.with_dependency(notify, "notify").run().should_lose_nothing()
    assert {call.args[0] for call in notify.call_args_list} == {"db", "web"}
