"""The job's record of its progress runs ahead of its work, or behind it."""

import asyncio

import httpx
import pytest
from gallery_kit import RETRY, AsyncTable, Table, for_each, http_client

from npipeline import Position, ResiliencePolicyBuilder


class Feed:
    def __init__(self, *rows):
        self.rows = list(rows)

    def page(self, offset):
        return self.rows[offset : offset + 2]


@pytest.mark.explore
def test_a_cursor_is_saved_before_its_page(pipeline_harness, fixed):
    """The reader saves the cursor as it fetches, while the rows are still on their way."""
    feed, state, table = Feed("a", "b", "c"), Table(), Table()

    def pages():
        offset = state.get("offset", 0)
        while rows := feed.page(offset):
            offset += len(rows)
            if not fixed:
                state.put("offset", offset)
            yield offset, rows

    def load(page):
        offset, rows = page
        for row in rows:
            table.put(row)
        if fixed:
            state.put("offset", offset)

    harness = pipeline_harness(for_each(pages, load, policy=RETRY)).with_dependency(feed)
    harness.with_dependency(state, "state").with_dependency(table).run().should_be_successful()
    assert sorted(table.rows) == ["a", "b", "c"]


class Queue:
    """A message that was received and not deleted comes back when its consumer goes away."""

    def __init__(self, *messages):
        self.visible, self.in_flight = list(messages), []

    def receive(self):
        if not self.visible:
            return None
        self.in_flight.append(self.visible.pop(0))
        return self.in_flight[-1]

    def delete(self, message):
        if message in self.in_flight:
            self.in_flight.remove(message)

    def redeliver(self):
        self.visible[:0], self.in_flight = self.in_flight, []


@pytest.mark.explore
def test_a_message_is_deleted_on_receipt(pipeline_harness, fixed):
    """The queue forgets the message before anything has stored it."""
    queue, table = Queue("m1", "m2"), Table()

    def messages():
        while message := queue.receive():
            if not fixed:
                queue.delete(message)
            yield message

    def consumer(builder, context):
        settled = (lambda message, fate: queue.delete(message)) if fixed else None
        builder.connect(
            builder.add_source(messages, on_settled=settled),
            builder.add_sink(table.put, policy=RETRY),
        )

    harness = pipeline_harness(consumer).with_dependency(queue, on_disconnect=queue.redeliver)
    harness.with_dependency(table).run().should_be_successful()
    assert sorted(table.rows) == ["m1", "m2"]


class Partition:
    def __init__(self, length):
        self.length, self.committed = length, 0

    async def read(self):
        for offset in range(self.committed, self.length):
            yield offset

    async def commit(self, offset):
        self.committed = max(self.committed, offset)


@pytest.mark.explore
def test_a_commit_past_a_gap(pipeline_harness, fixed):
    """Workers commit their own offsets, which also covers an earlier one that is unfinished."""
    partition, table = Partition(3), AsyncTable()

    def consumer(builder, context):
        done, start = set(), partition.committed

        async def handle(offset):
            await table.put(offset)
            done.add(offset)
            first_gap = min(set(range(start, partition.length + 1)) - done)
            await partition.commit(first_gap if fixed else offset + 1)

        builder.connect(
            builder.add_source(partition.read),
            builder.add_sink(handle, concurrency=3, policy=RETRY),
        )

    harness = pipeline_harness(consumer).with_dependency(partition).with_dependency(table)
    harness.run().should_be_successful()
    assert sorted(table.rows) == [0, 1, 2]


@pytest.mark.explore
def test_a_bookmark_falls_between_equal_timestamps(pipeline_harness, fixed):
    """The next run asks for rows after the bookmark, and misses the rest of that second."""
    changes, state, table = [(10, "a"), (20, "b"), (20, "c")], Table(), Table()

    def changed():
        since = state.get("since", 0)
        return [row for row in changes if row[0] > since or (fixed and row[0] == since)]

    def copy(row):
        table.put(row[1])
        state.put("since", row[0])

    harness = pipeline_harness(for_each(changed, copy)).with_dependency(state, "state")
    harness.with_dependency(table).run().should_be_successful()
    assert sorted(table.rows) == ["a", "b", "c"]


@pytest.mark.explore
def test_a_watermark_moves_however_the_run_ends(pipeline_harness, fixed):
    """`__exit__` records the sync as done without looking at the error."""
    state, table = Table(), Table()

    class Copier:
        def __enter__(self):
            return self

        def __call__(self, day):
            table.put(day)

        def __exit__(self, kind, error, traceback):
            if not fixed or error is None:
                state.put("synced_to", 3)

    job = for_each(lambda: range(state.get("synced_to", 0), 3), Copier())
    harness = pipeline_harness(job).with_dependency(state, "state").with_dependency(table)
    harness.run().should_be_successful()
    assert sorted(table.rows) == [0, 1, 2]


@pytest.mark.explore(rerun=False)
def test_a_restarted_reader_begins_at_the_first_page(pipeline_harness, fixed):
    """The source says that it resumes, but its page number is a local variable."""
    client = http_client(
        lambda request: httpx.Response(200, json=[["a"], ["b"], []][int(request.url.params["p"])])
    )

    def export(builder, context):
        next_page = 0

        def rows():
            nonlocal next_page
            page = next_page if fixed else 0
            while found := client.get("/rows", params={"p": page}).raise_for_status().json():
                next_page = page = page + 1
                yield from found

        reconnect = ResiliencePolicyBuilder().on(httpx.HTTPError).restart(2).build()
        source = builder.add_source(rows, on_restart="resume", policy=reconnect)
        builder.connect(source, builder.add_sink(print))

    pipeline_harness(export).with_mock_sinks().run().should_output(["a", "b"])


@pytest.mark.explore
def test_a_position_is_yielded_too_early(pipeline_harness, fixed):
    """The checkpoint says that a page is done before its rows have been given."""
    feed, table = Feed("a", "b", "c"), Table()

    async def rows(*, position):
        offset = position or 0
        while page := feed.page(offset):
            offset += len(page)
            if not fixed:
                yield Position(offset)
            for row in page:
                await asyncio.sleep(0)
                yield row
            if fixed:
                yield Position(offset)

    harness = pipeline_harness(for_each(rows, lambda row: table.put(row))).with_checkpoint()
    harness.with_dependency(table).run().should_be_successful()
    assert sorted(table.rows) == ["a", "b", "c"]


class Numberer:
    def __init__(self):
        self.last = 0

    def __call__(self, order):
        self.last += 1
        return order, self.last

    def snapshot(self):
        return self.last

    def restore(self, state):
        self.last = state


@pytest.mark.explore
def test_state_in_a_closure_under_a_checkpoint(pipeline_harness, fixed):
    """The source resumes where it was, and the invoice numbers start again from 1."""
    invoices = {}

    def invoicing(builder, context):
        last = 0

        def number(order):
            nonlocal last
            last += 1
            return order, last

        builder.connect(
            builder.add_source(["a", "b", "c"], "orders"),
            builder.add_transform(Numberer() if fixed else number, "number"),
            builder.add_sink(lambda invoice: invoices.update([invoice]), "save"),
        )

    pipeline_harness(invoicing).with_checkpoint().run().should_be_successful()
    assert invoices == {"a": 1, "b": 2, "c": 3}
