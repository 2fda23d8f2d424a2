"""`HttpSource.each`, and how it and the source pace and count their requests."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import SimpleNamespace

import httpx
import pytest

from npipeline import (
    ConfigurationError,
    InMemoryDeadLetterSink,
    PipelineContext,
    PipelineRunner,
    PipelineValidationError,
    RateLimit,
    ResiliencePolicyBuilder,
)
from npipeline.connectors import HttpSource, Pages, RowError

NUMBERED = Pages.numbered("p", start=1)
DEAD_LETTER = ResiliencePolicyBuilder().on_any().dead_letter().build()


@dataclass
class Line:
    id: str


def lines(request):
    """Give each order two pages of one line."""
    order, page = request.url.path.strip("/"), int(request.url.params["p"])
    return httpx.Response(200, json=[{"id": f"{order}{page}"}] if page < 3 else [])


def client_of(api, base_url="https://shop.example"):
    return httpx.AsyncClient(base_url=base_url, transport=httpx.MockTransport(api))


def each(api=lines, url_of="/{}".format, **options):
    return HttpSource.each(url_of, Line, paginate=NUMBERED, client=client_of(api), **options)


def expanding(node, items, saved, **options):
    def define(builder, context):
        builder.set_dead_letter_sink(InMemoryDeadLetterSink())
        builder.connect(
            builder.add_source(list(items), "orders"),
            builder.add_flat_map(node, "lines", **options),
            builder.add_sink(lambda line: saved.append(line.id), "save", idempotent=True),
        )

    return define


@pytest.fixture
def expand(pipeline_harness):
    def expand(node, items="ab", **options):
        saved = []
        result = pipeline_harness(expanding(node, items, saved, **options)).run()
        return SimpleNamespace(saved=saved, result=result, letters=result.dead_letters)

    return expand


def test_each_item_gives_all_its_pages_in_order(expand):
    async def slow_first(request):
        assert request.url.params["n"] == "1"
        await asyncio.sleep(request.url.path == "/a")
        return lines(request)

    assert expand(each(slow_first, params={"n": 1}), concurrency=2).saved == [
        "a1",
        "a2",
        "b1",
        "b2",
    ]


def test_it_makes_its_own_client(server, expand):
    server.answer = lambda request: [{"id": request.path}]
    assert expand(HttpSource.each(f"{server.url}/{{}}".format, Line)).saved == ["/a", "/b"]


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ({"status_code": 404}, "404 Not Found"),
        ({"status_code": 200, "json": [{"id": None}]}, "page 2, record 1, column 'id'"),
        ({"status_code": 200, "json": {"error": "down"}}, "is not a list"),
    ],
)
def test_an_error_on_a_later_page_fails_that_item_whole(expand, caplog, reply, message):
    def api(request):
        is_bad = request.url.path == "/hunter" and request.url.params["p"] == "2"
        return httpx.Response(**reply) if is_bad else lines(request)

    caplog.set_level("INFO")
    done = expand(each(api), ["hunter", "b"], policy=DEAD_LETTER)

    assert (done.saved, [letter.item for letter in done.letters]) == (["b1", "b2"], ["hunter"])
    assert message in str(done.letters[0].error)
    assert "GET https://shop.example/..." in str(done.letters[0].error)
    assert "hunter" not in caplog.text + str(done.letters[0].error)


def test_a_first_page_is_not_taken_for_all(expand):
    client = client_of(lambda _: httpx.Response(200, json={"data": [], "more": 1}))
    done = expand(HttpSource.each(str, records="data", client=client), policy=DEAD_LETTER)
    assert "may be only the first page" in str(done.letters[0].error)


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("https://other.example/a", "is not at https://shop.example"),
        ("http://shop.example/a", "is not at https://shop.example"),
        ("https://shop.example:444/a", "is not at https://shop.example"),
        ("ftp://shop.example/a", "must start with http"),
        ("", "gave empty text"),
        (None, "gave None"),
    ],
)
def test_a_url_that_cannot_be_used_is_a_bad_item(expand, url, message):
    sent = []
    node = each(lambda request: sent.append(request.url.path) or lines(request), lambda url: url)

    done = expand(node, [url, "https://shop.example/b"], policy=DEAD_LETTER)

    assert (done.saved, set(sent)) == (["b1", "b2"], {"/b"})
    assert isinstance(done.letters[0].error, RowError)
    assert message in str(done.letters[0].error)


def test_without_a_base_url_any_origin_is_read(expand):
    node = HttpSource.each(str, Line, paginate=NUMBERED, client=client_of(lines, ""))
    assert expand(node, ["http://a.example/a", "http://b.example/b"]).saved[1:3] == ["a2", "b1"]


class Timed:
    """An API that notes the time of each request, and answers some of them with `failures`."""

    def __init__(self, failures=()):
        self.times, self.failures = [], dict(failures)

    def __call__(self, request):
        self.times.append(PipelineContext.current().clock.monotonic())
        return self.failures.get(len(self.times)) or lines(request)

    @property
    def seconds(self):
        return [round(time - self.times[0], 2) for time in self.times]


def reading(api, **options):
    def define(builder, context):
        source = HttpSource("/a", paginate=NUMBERED, client=client_of(api))
        builder.connect(builder.add_source(source, "read", **options), builder.add_sink(id))

    return define


@pytest.mark.parametrize("timeout", [None, 1])
def test_a_sources_rate_limit_paces_requests_and_not_records(pipeline_harness, timeout):
    many = httpx.Response(200, json=[{"id": n} for n in range(50)])
    moved = httpx.Response(307, headers={"Location": "/a?p=2"})
    api = Timed({1: many, 2: httpx.Response(503), 3: moved})

    result = pipeline_harness(reading(api, rate_limit=RateLimit(1, 10), timeout=timeout)).run()

    result.should_be_successful().should_have_retried("read", times=1)
    assert api.seconds == [0, 10, 20, 30, 40]


@pytest.mark.parametrize("timeout", [None, 1])
def test_a_flat_maps_rate_limit_paces_requests_and_not_items(expand, timeout):
    api = Timed({3: httpx.Response(503)})

    done = expand(each(api), rate_limit=RateLimit(1, 10), concurrency=2, timeout=timeout)

    done.result.should_be_successful().should_have_retried("lines", times=1)
    assert (done.saved, api.seconds) == (["a1", "a2", "b1", "b2"], [0, 10, 20, 30, 40, 50, 60])


def test_the_timeout_goes_on_after_each_turn(expand):
    async def slow(request):
        await asyncio.sleep(0.4)
        return lines(request)

    done = expand(each(slow), "a", rate_limit=RateLimit(1, 10), timeout=1, policy=DEAD_LETTER)
    assert isinstance(done.letters[0].error, TimeoutError)


def test_a_turn_is_outside_the_timeout_on_the_real_clock():
    saved = []
    PipelineRunner().run(expanding(each(), "a", saved, rate_limit=RateLimit(1, 0.001), timeout=60))
    assert saved == ["a1", "a2"]


def test_retry_after_holds_back_the_other_items(expand):
    api = Timed({1: httpx.Response(429, headers={"Retry-After": "60"})})
    done = expand(each(api), concurrency=2)
    done.result.should_have_retried("lines", times=1)
    assert api.seconds == [0] + [60] * 6


def test_a_stop_saves_an_item_that_waits_between_two_pages(tmp_path):
    saved, asked = [], []

    def api(request):
        asked.append(request.url.path)
        if len(asked) != 5:
            return lines(request)
        PipelineContext.current().request_stop()
        return httpx.Response(429, headers={"Retry-After": "3600"})

    def run():
        node = each(api, lambda order: order.pop("path"))
        define = expanding(node, [{"path": "/a"}, {"path": "/b"}], saved)
        return PipelineRunner().run(define, PipelineContext(checkpoint=tmp_path / "jobs.db"))

    assert (run().stopped, saved) == (True, ["a1", "a2"])
    assert (run().stopped, saved) == (False, ["a1", "a2", "b1", "b2"])


def test_a_rate_limit_is_refused_on_an_executor():
    with ThreadPoolExecutor(1) as pool:
        define = expanding(each(), "a", [], executor=pool, rate_limit=RateLimit(1))
        with pytest.raises(PipelineValidationError, match="cannot pace the requests"):
            PipelineRunner().run(define)


def test_bad_options():
    with pytest.raises(ConfigurationError, match="takes a function"):
        HttpSource.each("/lines")
    with pytest.raises(TypeError, match="cursor"):
        HttpSource.each(str, cursor=("at", "since"))


@pytest.mark.slow
@pytest.mark.explore
@pytest.mark.parametrize("policy", [None, ResiliencePolicyBuilder().on_any().restart(1).build()])
def test_no_fault_or_crash_loses_a_record(pipeline_harness, policy):
    saved = []
    options = {"concurrency": 2, "rate_limit": RateLimit(1), "policy": policy}
    define = expanding(each(retries=1), "ab", saved, **options)
    pipeline_harness(define).with_checkpoint().run().should_be_successful()
    assert set(saved) == {"a1", "a2", "b1", "b2"}
