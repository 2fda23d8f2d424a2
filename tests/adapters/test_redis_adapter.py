import os
import uuid
from urllib.parse import urlsplit

import pytest
import redis
import redis.asyncio
from adapter_kit import Proxy, calls_of, done, error_of, outcome
from redis.backoff import ConstantBackoff

each_client = pytest.mark.parametrize("module", [redis, redis.asyncio], ids=["sync", "async"])


class Counter:
    """A new key in Redis, reached through a proxy."""

    def __init__(self, direct, proxy, password):
        self.key, self.proxy = uuid.uuid4().hex, proxy
        self._direct = direct
        self._options = {"host": "127.0.0.1", "port": proxy.port, "password": password}

    def take(self):
        return int(self._direct.getdel(self.key) or 0)

    def story(self, module, how, retries=0, cause=lambda: None, delay=0):
        """Adds 1 after `cause()`, and notes the error and whether the client still works."""

        async def add(client):
            if how == "command":
                cause()
                return await done(client.incr(self.key))
            pipeline = client.pipeline(transaction=how != "pipeline")
            if how == "watch":
                await done(pipeline.watch(self.key))
                pipeline.multi()
            cause()
            return await done(pipeline.incr(self.key).execute())

        async def work():
            retry = module.retry.Retry(ConstantBackoff(delay), retries)
            # Before version 6, redis-py retries only the errors that are listed.
            errors = [redis.ConnectionError]
            client = module.Redis(**self._options, retry=retry, retry_on_error=errors)
            await done(client.ping())
            error = await error_of(lambda: add(client))
            works = await done(client.ping())
            await done(getattr(client, "aclose", client.close)())
            return type(error), str(error), works

        return work


@pytest.fixture
def counter():
    url = os.environ.get("NPIPELINE_TEST_REDIS_URL")
    if url is None:
        pytest.skip("needs Redis: run under .ci/with-redis")
    with redis.Redis.from_url(url) as direct, Proxy(urlsplit(url).port) as proxy:
        yield Counter(direct, proxy, urlsplit(url).password)


@each_client
@pytest.mark.parametrize("phase", ["before", "after"])
@pytest.mark.parametrize("retries", [0, 1])
@pytest.mark.parametrize(
    ("how", "method"),
    [("command", "INCRBY"), ("pipeline", "PIPELINE"), ("transaction", "MULTI"), ("watch", "MULTI")],
)
def test_a_fault_is_what_a_cut_connection_gives(counter, module, how, method, retries, phase):
    real = outcome(counter.story(module, how, retries, lambda: counter.proxy.cut_next(phase)))
    count = counter.take()
    assert count == (phase == "after") + (retries and how != "watch")
    assert outcome(counter.story(module, how, retries), f"redis.{method}", phase=phase) == real
    assert counter.take() == count


@each_client
def test_commands_are_calls_and_the_handshake_is_not(counter, module):
    calls = calls_of(counter.story(module, "watch"))
    assert calls == ["redis.PING", "redis.WATCH", "redis.MULTI", "redis.PING"]


@each_client
def test_the_clients_own_backoff_is_skipped(counter, module):
    outcome(counter.story(module, "command", retries=1, delay=3600), "redis.INCRBY")
    assert counter.take() == 1
