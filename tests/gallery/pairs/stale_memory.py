"""An attempt changes the node's own memory, and the next attempt finds it changed."""

import io

import httpx
import pytest
from gallery_kit import RETRY, RETRY_HTTP, Table, for_each, http_client


class BulkStore:
    def __init__(self):
        self.rows = set()

    def write(self, rows):
        self.rows.update(rows)


@pytest.mark.explore
def test_a_buffer_is_cleared_before_the_write(pipeline_harness, fixed):
    """The retry brings back the last row, but not those that were buffered with it."""
    store = BulkStore()

    class Writer:
        def __enter__(self):
            self.buffer = []
            return self

        def __call__(self, row):
            self.buffer.append(row)
            if len(self.buffer) >= 2:
                self.flush()

        def flush(self):
            rows = self.buffer
            if not fixed:
                self.buffer = []
            store.write(rows)
            self.buffer = []

        def __exit__(self, *error):
            self.flush()

    job = for_each([1, 2, 3], Writer(), policy=RETRY)
    pipeline_harness(job).with_dependency(store).run().should_lose_nothing()
    assert store.rows == {1, 2, 3}


@pytest.mark.explore
def test_an_item_is_marked_seen_before_the_write(pipeline_harness, fixed):
    """The retry is taken for a duplicate."""
    table = Table()

    def load(builder, context):
        seen = set()

        def save_once(event):
            if event in seen:
                return
            if not fixed:
                seen.add(event)
            table.put(event)
            seen.add(event)

        builder.connect(builder.add_source([1, 2, 1]), builder.add_sink(save_once, policy=RETRY))

    pipeline_harness(load).with_dependency(table).run().should_lose_nothing()
    assert sorted(table.rows) == [1, 2]


@pytest.mark.explore
def test_an_upload_is_retried_from_a_spent_stream(pipeline_harness, fixed):
    """The first attempt read the body to its end, so the second stores an empty object."""
    objects = {}

    def bucket(request):
        objects[request.url.path] = request.read()
        return httpx.Response(200)

    client = http_client(bucket)

    def upload(name):
        body = io.BytesIO(name.encode())
        for last in (False, True):
            if fixed:
                body.seek(0)
            try:
                client.put(f"/{name}", content=body.read()).raise_for_status()
                return
            except httpx.TransportError:
                if last:
                    raise

    pipeline_harness(for_each(["a", "b"], upload, policy=RETRY_HTTP)).run().should_lose_nothing()
    assert objects == {"/a": b"a", "/b": b"b"}


@pytest.mark.explore
def test_a_running_total_is_raised_before_the_write(pipeline_harness, fixed):
    """Each attempt adds the amount again."""
    statement = Table()

    def balances(builder, context):
        balance = 0

        def post(amount):
            nonlocal balance
            after = balance + amount
            if not fixed:
                balance = after
            statement.put(amount, after)
            balance = after

        builder.connect(builder.add_source([10, 5]), builder.add_sink(post, policy=RETRY))

    pipeline_harness(balances).with_dependency(statement).run().should_lose_nothing()
    assert statement.rows == {10: 10, 5: 15}
