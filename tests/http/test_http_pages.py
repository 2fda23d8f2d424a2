import gzip
import json
import tracemalloc
import zlib
from dataclasses import dataclass
from datetime import date
from decimal import Decimal

import httpx
import pytest

from npipeline import ConfigurationError, ResiliencePolicyBuilder
from npipeline.connectors import HttpSource, Pages, ReplyError


def rows(*ids):
    return [{"id": n} for n in ids]


def linked(body, link):
    return 200, body, {"Link": f'<{link}>; rel="next"'}


@pytest.mark.parametrize(
    ("headers", "target"),
    [
        (['</b?x=1>; rel="next"'], "/b?x=1"),
        (["<?page=2>;REL=Next"], "/v1/a?page=2"),
        (['<b>; rel="last next"'], "/v1/b"),
        (['</a>; rel="prev", </b?ids=1,2;3>; title="a, <b>; rel=c"; rel = next'], "/b?ids=1,2;3"),
        (["</a>; rel=prev", "</b?s=a%20b%2B#part>; rel=next"], "/b?s=a%20b%2B"),
        (['</b>; title="rel=next"; rel=prev; rel=next', "</c>; rel=next-archive"], None),
    ],
)
def test_the_link_header(server, run, headers, target):
    server.replies((200, rows(1), [("Link", header) for header in headers]), rows(2))

    result = run(HttpSource(f"{server.url}/v1/a", params={"size": 1}))

    assert server.targets == ["/v1/a?size=1", *filter(None, [target])]
    assert result.items == (rows(1, 2) if target else rows(1))


@pytest.mark.parametrize("end", [{}, {"next": None}, {"next": ""}, {"next": False}])
@pytest.mark.parametrize(
    ("pages", "tokens", "targets"),
    [
        (Pages.next_url("meta.next"), ["/b", "c?p=3"], ["/b", "/c?p=3"]),
        (
            Pages.cursor("meta.next", "after"),
            ["a&b=+", 12345678901234567890],
            ["/a?q=1&after=a%26b%3D%2B", "/a?q=1&after=12345678901234567890"],
        ),
    ],
)
def test_an_empty_page_that_names_another_is_not_the_end(server, run, pages, tokens, targets, end):
    server.replies(
        {"data": {"items": rows(1)}, "meta": {"next": tokens[0]}},
        {"data": {"items": None}, "meta": {"next": tokens[1]}},
        {"data": {"items": rows(2)}, "meta": end},
    )

    result = run(HttpSource(f"{server.url}/a?q=1", records="data.items", paginate=pages))

    assert (result.items, result.error) == (rows(1, 2), None)
    assert server.targets[1:] == targets


@pytest.mark.parametrize("end", [[], (204, b""), b"null"])
@pytest.mark.parametrize(
    ("pages", "queries"),
    [
        (Pages.numbered("p", start=1), ["p=1", "p=2", "p=3"]),
        (Pages.numbered("p", start=0), ["p=0", "p=1", "p=2"]),
        (Pages.offset("at", "n", 5), ["at=0&n=5", "n=5&at=2", "n=5&at=3"]),
    ],
)
def test_counted_pages_end_at_an_empty_one_and_not_a_short_one(server, run, pages, queries, end):
    server.replies(rows(1, 2), rows(3), end)

    result = run(HttpSource(server.url, paginate=pages))

    assert (result.items, result.error) == (rows(1, 2, 3), None)
    assert server.targets == [f"/?{query}" for query in queries]


def test_a_key_may_have_dots(server, run):
    server.replies({"value": rows(1), "@odata.nextLink": "/b"}, {"value": rows(2)})
    source = HttpSource(server.url, records="value", paginate=Pages.next_url("@odata.nextLink"))
    assert run(source).items == rows(1, 2)


def test_wrong_paging_does_not_pass_the_first_page_off_as_all(server, run):
    pages = Pages.cursor("meta.nxet", "after")
    server.replies({"data": rows(1), "meta": {"next_cursor": "abc"}})

    error = run(HttpSource(server.url, records="data", paginate=pages)).error

    assert "'meta.next_cursor' says that there are more pages" in str(error)
    assert run(HttpSource(server.url, records="data", paginate=Pages.link())).items == rows(1)


def test_a_server_that_ignores_the_page_number(server, run):
    server.replies(rows(1, 2))
    result = run(HttpSource(server.url, paginate=Pages.numbered("p", start=1)))
    assert "page 2 has the same records as page 1" in str(result.error)
    assert len(server.requests) == 2


@pytest.mark.parametrize("back_to", [0, 2, 6])
@pytest.mark.parametrize("restarts", [False, True])
def test_links_that_go_round_end_even_with_restarts(server, run, back_to, restarts):
    def answer(request):
        if len(server.requests) > 50:
            return 410, b""  # so that a loop fails the test, and does not hang it
        page = int(request.query["p"])
        return linked([], f"?p={page + 1 if page < 6 else back_to}")

    server.answer = answer
    policy = ResiliencePolicyBuilder().on_any().restart(2).build() if restarts else None

    error = run(HttpSource(f"{server.url}?p=0"), policy=policy).error

    assert isinstance(error, ReplyError)
    assert "the pages repeat" in str(error)
    assert len(server.requests) < 15 if restarts else len(server.requests) == 7


@dataclass
class Price:
    amount: Decimal
    day: date


def test_a_bad_record_is_one_row_error(server, run):
    records = [
        '{"amount": 19.90, "day": "2026-03-14", "note": "]}, \\" :"}',
        '{"amount": "card 4111", "day": "2026-03-14"}',
        "null",
        '{"amount": 1, "amount": 2, "day": "2026-03-14"}',
        '{"amount": %s}' % ("9" * 5000),
        '{"amount": 0.10000000000000000001, "day": "2026-03-15"}',
    ]
    server.replies(f'\ufeff {{"x": [1], "data" :\n[ {" , ".join(records)} ] }}'.encode())

    result = run(HttpSource(server.url, Price, records="data", paginate=Pages.single()))

    assert [str(price.amount) for price in result.items] == ["19.90", "0.10000000000000000001"]
    assert result.items[0].day == date(2026, 3, 14)
    assert [letter.item["raw"] for letter in result.letters] == records[1:-1]
    message = str(result.letters[0].error)
    assert "page 1, record 2, column 'amount'" in message
    assert "4111" not in message


@pytest.mark.parametrize(
    ("reply", "records", "message"),
    [
        (b"", None, "is empty"),
        (b"<html>Sign in", None, "login page"),
        (b'[{"id": 1},', None, "is not JSON"),
        (b'["caf\xe9"]', None, "is not UTF-8"),
        pytest.param(b"[" * 200_000, None, "nested too deeply", id="deep"),
        ({"data": {"items": []}}, None, "It has lists at ['data.items']"),
        ({"error": "hunter2"}, "data", "has no list at 'data'. Its keys are ['error']"),
        (rows(1), "data", "leave records= out"),
        ((200, b"junk", {"Content-Encoding": "gzip"}), None, "gzip data is damaged"),
        ((200, gzip.compress(b"[]", mtime=0)[:-4], {"Content-Encoding": "gzip"}), None, "damaged"),
        ((200, b"junk", {"Content-Encoding": "br"}), None, "was not asked for"),
        (linked([], "http://127.0.0.1:oops"), None, "link is not a URL"),
        ((302, b"", {"Location": "/"}), None, "over 10 redirects"),
    ],
)
def test_a_reply_that_is_no_page(server, run, reply, records, message):
    server.replies(reply)
    error = run(HttpSource(server.url, records=records)).error
    assert isinstance(error, ReplyError)
    assert message in str(error)
    assert "hunter2" not in str(error)


CODINGS = [("identity", bytes), ("gzip", gzip.compress), ("deflate", zlib.compress)]


@pytest.mark.parametrize(("coding", "compress"), CODINGS)
def test_the_size_limit_is_exact(server, run, coding, compress):
    body = json.dumps(rows(*[7] * 100)).encode()
    server.replies((200, compress(body), {"Content-Encoding": coding}))

    assert len(run(HttpSource(server.url, max_reply_size=len(body))).items) == 100
    assert "max_reply_size=" in str(run(HttpSource(server.url, max_reply_size=len(body) - 1)).error)


@pytest.mark.parametrize(("coding", "compress"), CODINGS)
def test_a_huge_reply_is_never_held(server, run, coding, compress):
    server.replies([], (200, compress(b" " * 20_000_000), {"Content-Encoding": coding}))
    source = HttpSource(server.url, max_reply_size=100_000)
    run(source)  # so that imports are not counted
    tracemalloc.start()
    try:
        error, peak = run(source).error, tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert "larger than 100,000 bytes" in str(error)
    assert peak < 5_000_000


def test_a_link_is_relative_to_where_a_redirect_led(server, run):
    server.replies((301, b"", {"Location": "/v2/a"}), linked(rows(1), "b"), rows(2))
    assert run(HttpSource(f"{server.url}/v1/a")).items == rows(1, 2)
    assert server.targets == ["/v1/a", "/v2/a", "/v2/b"]


async def test_the_client_is_used_and_left_open(server, pipeline_harness):
    server.replies(linked(rows(1), "/v1/a?page=2"), rows(2))
    options = {"params": {"key": "k"}, "headers": {"X-Team": "t"}}
    async with httpx.AsyncClient(base_url=f"{server.url}/v1", **options) as client:
        source = HttpSource("/a?q=1", params={"ids": [1, 2], "unset": None}, client=client)

        def load(builder, context):
            builder.connect(builder.add_source(source), builder.add_sink(lambda row: None))

        (await pipeline_harness(load).run_async()).should_be_successful()
        assert not client.is_closed
    assert server.targets == ["/v1/a?q=1&ids=1&ids=2&key=k", "/v1/a?page=2&key=k"]
    assert {request.headers["X-Team"] for request in server.requests} == {"t"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"url": "127.0.0.1/a?key=hunter2"}, "must start with http"),
        ({"url": "http://127.0.0.1:99999"}, "65535"),
        ({"url": "http://me:hunter2/x@127.0.0.1"}, "percent-encode"),
        ({"client": object()}, "httpx.AsyncClient"),
        ({"paginate": Pages.link}, "the result of a method"),
        ({"params": "a=1"}, "must be a dict"),
        ({"records": ""}, "records must be text"),
        ({"cursor": "id"}, "a field and a query parameter"),
        ({"cursor": ("id", "p"), "paginate": Pages.numbered("p", start=1)}, "both set 'p'"),
        ({"retries": -1}, "retries"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ConfigurationError, match=message) as raised:
        HttpSource(**{"url": "http://127.0.0.1", **options})
    assert "hunter2" not in str(raised.value)
