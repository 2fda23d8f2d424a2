"""Bugs that need a real Redis. Run pytest under `.ci/with-redis`."""

import os
from uuid import uuid4

import pytest
import redis
from gallery_kit import RETRY, Table, for_each, retry_on


@pytest.fixture
def cache():
    url = os.environ["NPIPELINE_TEST_REDIS_URL"]
    with redis.Redis.from_url(url, decode_responses=True) as client:
        yield client


@pytest.fixture
def prefix(cache):
    """The start of this test's Redis keys."""
    prefix = f"gallery:{uuid4().hex}:"
    yield prefix
    for key in cache.scan_iter(f"{prefix}*"):
        cache.delete(key)


@pytest.mark.explore
def test_a_counter_is_incremented_again(pipeline_harness, cache, prefix, fixed):
    """INCR is not safe to repeat, as adding to a set is."""

    def count(visit):
        if fixed:
            cache.sadd(f"{prefix}visits", visit)
        else:
            cache.incr(f"{prefix}visits")

    job = for_each(["v1", "v2"], count, policy=retry_on(redis.ConnectionError))
    pipeline_harness(job).run().should_be_successful()
    assert int((cache.scard if fixed else cache.get)(f"{prefix}visits")) == 2


@pytest.mark.explore
def test_a_job_is_popped_before_it_is_done(pipeline_harness, cache, prefix, fixed):
    """LPOP takes the only copy of the job."""
    cache.rpush(f"{prefix}todo", "j1", "j2")

    def jobs():
        if fixed:
            yield from cache.lrange(f"{prefix}todo", 0, -1)
        else:
            yield from iter(lambda: cache.lpop(f"{prefix}todo"), None)

    def work(job):
        cache.sadd(f"{prefix}done", job)
        if fixed:
            cache.lrem(f"{prefix}todo", 1, job)

    pipeline_harness(for_each(jobs, work)).run().should_be_successful()
    assert cache.smembers(f"{prefix}done") == {"j1", "j2"}


@pytest.mark.explore
def test_a_duplicate_guard_in_redis_is_set_first(pipeline_harness, cache, prefix, fixed):
    """SET NX claims the event, and nothing gives the claim back when the work fails."""
    table = Table()

    def handle(event):
        if fixed:
            if not cache.exists(prefix + event):
                table.put(event)
                cache.set(prefix + event, 1)
        elif cache.set(prefix + event, 1, nx=True):
            table.put(event)

    job = for_each(["e1", "e2"], handle, policy=RETRY)
    pipeline_harness(job).with_dependency(table).run().should_lose_nothing()
    assert sorted(table.rows) == ["e1", "e2"]
