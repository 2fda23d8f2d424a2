"""A call is slow or a backoff is long, and the world moves on meanwhile."""

import asyncio
import time
from contextlib import nullcontext

import httpx
import pytest
from gallery_kit import RETRY, AsyncTable, Table, for_each, http_client, retry_on


@pytest.mark.explore
def test_a_lost_update(pipeline_harness, fixed):
    """Two workers read the same list, and the slower one writes over the other's tag."""
    store = AsyncTable()

    def tagging(builder, context):
        lock = asyncio.Lock()

        async def add(tag):
            async with lock if fixed else nullcontext():
                await store.put("tags", await store.get("tags", set()) | {tag})

        sink = builder.add_sink(add, concurrency=2, policy=RETRY)
        builder.connect(builder.add_source(["new", "sale"]), sink)

    pipeline_harness(tagging).with_dependency(store).run().should_lose_nothing()
    assert store.rows["tags"] == {"new", "sale"}


class Profiles:
    def __init__(self):
        self.version, self.city = 0, None

    async def update(self, version, city, *, if_newer):
        if version > self.version or not if_newer:
            self.version, self.city = version, city


@pytest.mark.explore
def test_a_retry_is_overtaken(pipeline_harness, fixed):
    """The older change waits out its backoff, and then lands on top of the newer one."""
    profiles = Profiles()

    async def apply(change):
        await profiles.update(*change, if_newer=fixed)

    job = for_each([(1, "Oslo"), (2, "Rome")], apply, concurrency=2, policy=RETRY)
    pipeline_harness(job).with_dependency(profiles).run().should_lose_nothing()
    assert profiles.city == "Rome"


@pytest.mark.explore
def test_a_token_expires_during_backoff(pipeline_harness, fixed):
    """The token is fetched once, and lasts a minute. The retries take longer."""
    saved = set()

    def api(request):
        if request.url.path == "/token":
            return httpx.Response(200, text=str(time.time() + 60))
        if float(request.headers["Authorization"]) < time.time():
            return httpx.Response(401)
        saved.add(request.url.path)
        return httpx.Response(204)

    client = http_client(api)

    def sync(builder, context):
        token = None

        def push(name):
            nonlocal token
            if token is None or (fixed and float(token) < time.time() + 5):
                token = client.post("/token").raise_for_status().text
            client.put(f"/{name}", headers={"Authorization": token}).raise_for_status()

        policy = retry_on(httpx.TransportError, backoff=45)
        builder.connect(builder.add_source(["a", "b"]), builder.add_sink(push, policy=policy))

    pipeline_harness(sync).with_frozen_time("2030-01-01").run().should_lose_nothing()
    assert saved == {"/a", "/b"}


class LeaseLostError(Exception):
    pass


class Tasks:
    def __init__(self):
        self.leased_until, self.done = {}, set()

    def lease(self, task):
        self.leased_until[task] = time.time() + 30
        return task

    def complete(self, task):
        if self.leased_until[task] < time.time():
            raise LeaseLostError(task)
        self.done.add(task)


@pytest.mark.explore
def test_a_lease_expires_during_backoff(pipeline_harness, fixed):
    """The lease is taken by an earlier node, so no retry renews it."""
    tasks = Tasks()

    def finish(task):
        if fixed:
            tasks.lease(task)
        tasks.complete(task)

    def worker(builder, context):
        builder.connect(
            builder.add_source([1, 2]),
            builder.add_transform(tasks.lease, policy=RETRY),
            builder.add_sink(finish, policy=retry_on(ConnectionError, times=3, backoff=20)),
        )

    harness = pipeline_harness(worker).with_dependency(tasks).with_frozen_time("2030-01-01")
    harness.run().should_lose_nothing()
    assert tasks.done == {1, 2}


@pytest.mark.explore
def test_an_error_leaves_a_lock_held(pipeline_harness, fixed):
    """The retry waits for the lock that its first attempt took."""
    table = AsyncTable()

    def load(builder, context):
        lock = asyncio.Lock()

        async def save(row):
            if fixed:
                async with lock:
                    await table.put(row)
            else:
                await lock.acquire()
                await table.put(row)
                lock.release()

        builder.connect(builder.add_source([1, 2]), builder.add_sink(save, policy=RETRY))

    pipeline_harness(load).with_dependency(table).run().should_lose_nothing()
    assert sorted(table.rows) == [1, 2]


@pytest.mark.explore
def test_a_backoff_reads_a_header_that_is_not_there(pipeline_harness, fixed):
    """A 429 has Retry-After. A 500 has none, and the rule itself raises."""
    client = http_client(lambda request: httpx.Response(200, json=request.url.path))
    pages = Table()

    def wait(failure):
        headers = failure.error.response.headers
        return float(headers.get("Retry-After", 1) if fixed else headers["Retry-After"])

    def fetch(page):
        pages.put(client.get(page).raise_for_status().json())

    job = for_each(["/1", "/2"], fetch, policy=retry_on(httpx.HTTPStatusError, backoff=wait))
    pipeline_harness(job).run().should_lose_nothing()
    assert sorted(pages.rows) == ["/1", "/2"]
