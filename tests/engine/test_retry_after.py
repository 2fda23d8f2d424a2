"""`Backoff.retry_after`, on the real errors of three HTTP clients."""

from datetime import UTC, datetime

import aiohttp
import httpx
import multidict
import pytest
import requests
from engine_kit import Flaky, SkippingClock, on, output, step

from npipeline import Backoff, ConfigurationError, RateLimit, hookimpl


class Noon(SkippingClock):
    def now(self):
        return datetime(2030, 1, 1, 12, tzinfo=UTC)


def from_httpx(headers):
    request = httpx.Request("GET", "http://127.0.0.1/")
    response = httpx.Response(429, headers=headers, request=request)
    return httpx.HTTPStatusError("busy", request=request, response=response)


def from_requests(headers):
    response = requests.Response()
    response.status_code = 429
    response.headers.update(headers)
    return requests.HTTPError(response=response)


def from_aiohttp(headers):
    view = multidict.CIMultiDictProxy(multidict.CIMultiDict(headers))
    return aiohttp.ClientResponseError(None, (), status=429, headers=view)


def decision(error, backoff):
    class Listener:
        @hookimpl
        def npipeline_decision(self, decision):
            self.heard = decision.delay, decision.holds_back

    listener, policy = Listener(), on(Exception).retry(1, backoff).build()
    assert output([1], step(Flaky(error), policy=policy), plugins=[listener], clock=Noon()) == [1]
    return listener.heard


@pytest.mark.parametrize("make", [from_httpx, from_requests, from_aiohttp])
@pytest.mark.parametrize(
    ("header", "seconds"),
    [
        *[("120", 120), ("0", 0), ("1.5", 1.5), ("9" * 400, 3600)],
        ("Tue, 01 Jan 2030 12:01:30 GMT", 90),
        ("Tuesday, 01-Jan-30 12:01:30 GMT", 90),
        ("Tue Jan  1 12:01:30 2030", 90),
        ("Tue, 01 Jan 2030 11:00:00 GMT", 0),
    ],
    ids=lambda value: str(value)[:30],
)
def test_it_waits_as_the_response_says(make, header, seconds):
    assert decision(make({"retry-AFTER": header}), Backoff.retry_after(7)) == (seconds, True)


@pytest.mark.parametrize(
    "error",
    [
        *(
            from_httpx({"Retry-After": text})
            for text in ("", "-5", "nan", "soon", "1 Jan 99999 1:1")
        ),
        *(make({}) for make in (from_httpx, from_requests, from_aiohttp)),
        httpx.ConnectError("refused"),
        requests.ConnectionError(),
    ],
    ids=lambda error: type(error).__name__,
)
def test_without_a_usable_header_it_waits_otherwise_and_holds_nobody_back(error):
    assert decision(error, Backoff.retry_after(7)) == (7, False)


@pytest.mark.parametrize("otherwise", [Backoff.linear(3), lambda failure: 3 * failure.attempt])
def test_otherwise_is_any_backoff(otherwise):
    assert decision(OSError(), Backoff.retry_after(otherwise, max_delay=1)) == (3, False)


def test_the_longest_wait_in_a_group_or_a_cause_counts_up_to_max_delay():
    wrapped = RuntimeError()
    wrapped.__cause__ = from_httpx({"Retry-After": "50"})
    errors = ExceptionGroup("tasks", [from_httpx({"Retry-After": "2"}), OSError(), wrapped])

    assert decision(errors, Backoff.retry_after()) == (50, True)
    assert decision(errors, Backoff.retry_after(max_delay=10)) == (10, True)


@pytest.mark.parametrize(
    ("mistake", "text"),
    [
        (lambda: Backoff.retry_after("soon"), "otherwise must be seconds"),
        (lambda: Backoff.retry_after(max_delay=-1), "max_delay must be seconds"),
        (lambda: on(OSError).retry(1, Backoff.retry_after), "Call it"),
    ],
)
def test_a_mistake_is_refused_at_once(mistake, text):
    with pytest.raises(ConfigurationError, match=text):
        mistake()


def test_a_rate_limit_that_is_held_back_starts_nothing_until_the_longest_hold_ends():
    limit, clock = RateLimit(1), SkippingClock()
    limit.hold_back(clock, 30)
    limit.hold_back(clock, 5)

    assert (limit.try_start(clock), limit.try_start(SkippingClock())) == (30, None)
    clock.time = 30
    assert limit.try_start(clock) is None
