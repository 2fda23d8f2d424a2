"""A load is whole or it fails. The replies are model-written, in the shapes that these APIs use."""

import httpx
import pytest

from npipeline import ConfigurationError
from npipeline.connectors import HttpSource, Pages, ReplyError

ONE, TWO = [{"id": 1}], [{"id": 2}]
TOKENS = Pages.cursor("meta.next", "after")
# Each has records=, paginate=, the replies, and what the second request must ask for.
APIS = {
    "salesforce": (
        "records",
        Pages.next_url("nextRecordsUrl"),
        [
            {"totalSize": 2, "done": False, "nextRecordsUrl": "/query/01g-1", "records": ONE},
            {"totalSize": 2, "done": True, "records": TWO},
        ],
        "/query/01g-1",
    ),
    "jira search": (
        "issues",
        Pages.cursor("nextPageToken", "nextPageToken"),
        [{"issues": ONE, "nextPageToken": "Ch", "isLast": False}, {"issues": TWO, "isLast": True}],
        "/?nextPageToken=Ch",
    ),
    "jira boards": (
        "values",
        Pages.offset("startAt", "maxResults", 50),
        [
            {"startAt": at, "maxResults": 1, "total": 2, "isLast": at > 0, "values": values}
            for at, values in enumerate([ONE, TWO, []])
        ],
        "/?maxResults=50&startAt=1",
    ),
    "airtable": (
        "records",
        Pages.cursor("offset", "offset"),
        [{"records": ONE, "offset": "itr1/rec1"}, {"records": TWO}],
        "/?offset=itr1%2Frec1",
    ),
    "zendesk": (
        "tickets",
        Pages.next_url("links.next"),
        [
            {"tickets": ONE, "meta": {"has_more": True}, "links": {"next": "/t?page%5Bafter%5D=a"}},
            {
                "tickets": TWO,
                "meta": {"has_more": False},
                "links": {"next": "/t?page%5Bafter%5D=b"},
            },
            {"tickets": [], "meta": {"has_more": False}, "links": {"next": None}},
        ],
        "/t?page%5Bafter%5D=a",
    ),
    "hubspot": (
        "results",
        Pages.cursor("paging.next.after", "after"),
        [{"results": ONE, "paging": {"next": {"after": "2"}}}, {"results": TWO}],
        "/?after=2",
    ),
    "slack": (
        "members",
        Pages.cursor("response_metadata.next_cursor", "cursor"),
        [
            {"ok": True, "members": ONE, "response_metadata": {"next_cursor": "dX"}},
            {"ok": True, "members": TWO, "response_metadata": {"next_cursor": ""}},
        ],
        "/?cursor=dX",
    ),
    "microsoft graph": (
        "value",
        Pages.next_url("@odata.nextLink"),
        [{"value": ONE, "@odata.nextLink": "/users?$skiptoken=a"}, {"value": TWO}],
        "/users?$skiptoken=a",
    ),
}


@pytest.mark.parametrize("api", APIS)
def test_an_api_is_read_whole(server, run, api):
    records, pages, replies, second = APIS[api]
    server.replies(*replies)
    result = run(HttpSource(server.url, records=records, paginate=pages))
    assert (result.items, result.error, server.targets[1]) == (ONE + TWO, None, second)


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("pages", [None, Pages.cursor("mistyped", "after")])
def test_an_api_is_refused_without_the_right_paging(server, run, api, pages):
    records, _, replies, _ = APIS[api]
    server.replies(*replies)

    result = run(HttpSource(server.url, records=records, paginate=pages))

    assert isinstance(result.error, ReplyError)
    assert result.items == []
    assert ("Correct the path" if pages else f"the keys {list(replies[0])}") in str(result.error)


def test_an_offset_that_is_a_number_does_not_mean_more(server, run):
    server.replies({"data": ONE, "offset": 100})
    assert run(HttpSource(server.url, records="data", paginate=TOKENS)).items == ONE


@pytest.mark.parametrize(
    ("reply", "sign"),
    [
        ((200, ONE, {"X-Next-Page": "hunter2"}), "the headers ['x-next-page']"),
        ((200, ONE, {"X-WP-Total": "2"}), "the headers ['x-wp-total']"),
        ((200, [], {"Cursor": "hunter2"}), "the headers ['cursor']"),
        ((206, ONE), "the status 206"),
        (b"null", "is null"),
    ],
)
def test_a_bare_list_with_a_sign_of_more_is_refused(server, run, reply, sign):
    server.replies(reply)
    message = str(run(HttpSource(server.url)).error)
    assert sign in message
    assert "Pages.single()" in message
    assert "hunter2" not in message


def test_what_needs_no_paginate(server, run):
    link = {"Link": "</b>; rel=next", "X-Total": "2"}
    server.replies(ONE, (204, b"", {"X-Total": "0"}), (200, {"data": ONE}, link), {"data": TWO})
    results = [run(HttpSource(server.url, records=path)) for path in (None, "data", "data")]
    assert [(r.items, r.error) for r in results] == [(ONE, None), ([], None), (ONE + TWO, None)]


def test_single_asks_for_one_page(server, run):
    server.replies((200, {"data": ONE, "has_more": True}, {"Link": "</b>; rel=next"}))
    result = run(HttpSource(server.url, records="data", paginate=Pages.single()))
    assert (result.items, result.error, len(server.requests)) == (ONE, None, 1)


def test_numbered_pages_need_their_start():
    with pytest.raises(ConfigurationError, match="start=0 or start=1"):
        Pages.numbered("page")


@pytest.mark.parametrize("last", [{}, {"meta": {}}, {"meta": None}, {"meta": {"next": None}}])
def test_a_later_page_may_leave_out_its_list(server, run, last):
    server.replies(
        {"data": ONE, "meta": {"next": "a"}},
        {"meta": {"next": "b"}},
        {"data": TWO, "meta": {"next": "c"}},
        last,
    )
    result = run(HttpSource(server.url, records="data", paginate=TOKENS))
    assert (result.items, result.error) == (ONE + TWO, None)


@pytest.mark.parametrize("pages", [TOKENS, Pages.numbered("p", start=1)])
@pytest.mark.parametrize(
    "reply",
    [
        {"ok": False, "error": "ratelimited"},
        {"message": "Try later", "meta": {"next": None}},
        {"meta": {"next": None, "code": 500}},
        {"meta": "down"},
        {"data": None, "errors": [{"message": "Throttled"}]},
        b'"down"',
    ],
)
def test_an_error_with_the_status_200_is_not_the_end(server, run, pages, reply):
    server.replies({"data": ONE, "meta": {"next": "a"}}, reply)
    error = run(HttpSource(server.url, records="data", paginate=pages)).error
    assert "has no list at 'data'" in str(error)


def test_the_first_page_may_not_leave_out_its_list(server, run):
    server.replies({})
    assert isinstance(
        run(HttpSource(server.url, records="data", paginate=TOKENS)).error, ReplyError
    )


@pytest.mark.parametrize(
    ("origin", "link", "is_followed"),
    [
        ("https://api.example", "http://api.example", True),
        ("https://api.example:443", "http://API.example:80", True),
        ("https://api.example", "http://api.example:8080", False),
        ("https://api.example:8443", "http://api.example", False),
        ("https://api.example:8443", "http://api.example:8443", False),
        ("https://api.example", "http://other.example", False),
    ],
)
def test_an_http_link_is_followed_over_https(run, origin, link, is_followed):
    sent = []

    def api(request):
        sent.append(str(request.url))
        headers = {} if sent[1:] else {"Link": f"<{link}/b?p=2>; rel=next"}
        return httpx.Response(200, json=TWO if sent[1:] else ONE, headers=headers)

    result = run(HttpSource(origin, client=httpx.AsyncClient(transport=httpx.MockTransport(api))))

    assert sent[1:] == (["https://api.example/b?p=2"] if is_followed else [])
    assert result.items == ONE + TWO if is_followed else "another origin" in str(result.error)


def test_a_403_is_a_rate_limit_only_with_retry_after(server, run):
    limited = 403, b"", {"Retry-After": "60"}
    server.replies(limited, ONE, (403, b""), limited)

    waited, refused = run(HttpSource(server.url)), run(HttpSource(server.url))

    assert (waited.items, waited.waits, refused.waits) == (ONE, [60], [])
    assert "Check the credentials" in str(refused.error)
    assert "rate limit" in str(run(HttpSource(server.url, retries=0)).error)
