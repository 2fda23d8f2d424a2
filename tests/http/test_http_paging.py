"""Paging by the last record or a header, `until=`, and the parsing of a page."""

import json

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from npipeline import ConfigurationError, PipelineContext
from npipeline.connectors import HttpSource, Pages, ReplyError

ONE, TWO = [{"id": 1}], [{"id": 2}]
AFTER, HEADER = Pages.after("id", "after"), Pages.header("X-Next", "after")


def is_done(body):
    return body["left"] == 0


def test_after_sends_the_last_records_field_with_all_its_digits(server, run):
    server.replies(b'[{"k": {"id": "a b"}}, {"k": {"id": 1.10}}]', [{"k": {"id": "c/d"}}], [])
    result = run(HttpSource(server.url, paginate=Pages.after("k.id", "after"), params={"n": 2}))
    assert (len(result.items), result.error) == (3, None)
    assert server.targets == ["/?n=2", "/?n=2&after=1.10", "/?n=2&after=c%2Fd"]


@pytest.mark.parametrize("last", [{}, {"id": None}, {"id": ""}, {"id": True}, {"id": [1]}, 7])
def test_a_last_record_without_the_field_is_not_the_end(server, run, last):
    server.replies([*ONE, last])
    result = run(HttpSource(server.url, paginate=AFTER))
    assert (result.items, type(result.error)) == ([], ReplyError)
    assert "no text or number at 'id'" in str(result.error)


@pytest.mark.parametrize("pages", [AFTER, Pages.header("id", "after")])
def test_a_field_or_header_is_no_path_that_excuses_a_missing_list(server, run, pages):
    server.replies((200, {"data": ONE}, {"id": "1"}), {"id": "error-17"})
    error = run(HttpSource(server.url, records="data", paginate=pages)).error
    assert "has no list at 'data'" in str(error)


@pytest.mark.parametrize("end", [{}, {"X-Next": ""}])
def test_a_header_names_the_next_page(server, run, end):
    server.replies((200, ONE, {"x-next": "2"}), (200, [], {"X-NEXT": "a=b"}), (200, TWO, end))
    result = run(HttpSource(server.url, paginate=HEADER))
    assert (result.items, result.error) == (ONE + TWO, None)
    assert server.targets == ["/", "/?after=2", "/?after=a%3Db"]


EVERY_WAY = {
    "link": Pages.link,
    "next_url": lambda **until: Pages.next_url("url", **until),
    "cursor": lambda **until: Pages.cursor("next", "at", **until),
    "header": lambda **until: Pages.header("X-Next", "at", **until),
    "after": lambda **until: Pages.after("id", "at", **until),
    "numbered": lambda **until: Pages.numbered("at", start=0, **until),
    "offset": lambda **until: Pages.offset("at", "size", 1, **until),
}
every_way = pytest.mark.parametrize("way", EVERY_WAY.values(), ids=EVERY_WAY)


def endless(request):
    """Name a next page in every way, also on the third page, which has nothing left after it."""
    n = int(request.url.params.get("at", 0)) + 1
    body = {"data": [{"id": n}], "left": 3 - n, "next": n, "url": f"/?at={n}"}
    return httpx.Response(
        200, json=body, headers={"Link": f"</?at={n}>; rel=next", "X-Next": f"{n}"}
    )


def source_of(api, pages):
    client = httpx.AsyncClient(transport=httpx.MockTransport(api))
    return HttpSource("http://127.0.0.1/", records="data", paginate=pages, client=client)


@every_way
def test_until_ends_the_load_and_a_resume_goes_on_at_the_page(run, store, way):
    asked = []

    def api(request):
        asked.append(request.url.params.get("at", "0"))
        return httpx.Response(404) if len(asked) in (2, 4, 6) else endless(request)

    runs = [run(source_of(api, way(until=is_done)), checkpoint=store) for _ in range(3)]

    assert [result.items for result in runs] == [[{"id": n}] for n in (1, 2, 3)]
    assert (asked, runs[-1].error) == (["0", "1", "1", "2", "2"], None)


@every_way
def test_until_is_no_part_of_the_target(way):
    with_it, without = source_of(endless, way(until=is_done)), source_of(endless, way())
    assert with_it.checkpoint_target() == without.checkpoint_target()


@pytest.mark.parametrize("way", [*EVERY_WAY.values(), Pages.single])
def test_until_that_is_false_needs_a_next_page(server, run, way):
    server.replies({"data": [], "left": 1})
    error = run(HttpSource(server.url, records="data", paginate=way(until=is_done))).error
    assert isinstance(error, ReplyError)
    assert "until= is false for page 1" in str(error)


def test_an_error_in_until_shows_no_value(server, run):
    server.replies({"data": ONE, "left": "hunter2"})
    pages = Pages.after("id", "at", until=lambda body: int(body["left"]))
    result = run(HttpSource(server.url, records="data", paginate=pages))
    assert (result.items, type(result.error.__cause__)) == ([], ValueError)
    assert "until= raised ValueError for page 1" in str(result.error)
    assert "hunter2" not in str(result.error)


def test_until_gets_none_for_a_204_but_not_for_the_first_reply(server, run):
    bodies = []
    pages = Pages.after("id", "at", until=lambda body: bodies.append(body) or body is None)
    server.replies((204, b""), ONE, (204, b""))
    results = [run(HttpSource(server.url, paginate=pages)) for _ in "12"]
    assert [(result.items, result.error) for result in results] == [([], None), (ONE, None)]
    assert bodies == [ONE, None]


def test_until_must_be_a_sync_function(run):
    async def never(body):
        return False

    assert "not async def" in str(run(source_of(endless, Pages.link(until=never))).error)
    with pytest.raises(ConfigurationError, match="until must be a function"):
        Pages.link(until="has_more")


@pytest.mark.slow
@pytest.mark.explore
@pytest.mark.parametrize("way", ["after", "header"])
def test_no_fault_or_crash_loses_a_page(pipeline_harness, way):
    saved = set()

    def load(builder, context):
        source = source_of(endless, EVERY_WAY[way](until=is_done))
        save = builder.add_sink(lambda row: saved.add(row["id"]), "save", idempotent=True)
        builder.connect(builder.add_source(source, "read"), save)

    pipeline_harness(load).with_checkpoint().run().should_be_successful()
    assert saved == {1, 2, 3}


PAGE = ' {"a": {"r": 1, "r": [{"x": [1]} , 2.50,"]"], "e": {}}, "z": [ ]}\n'


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(st.integers(0, len(PAGE)), st.integers(0, 2), st.sampled_from(["", *' ,:[]{}"1']))
async def test_a_damaged_page_is_judged_as_the_json_module_judges_it(at, cut, added):
    text = PAGE[:at] + added + PAGE[at + cut :]
    client = httpx.AsyncClient(
        transport=httpx.MockTransport(lambda _: httpx.Response(200, text=text))
    )
    source = HttpSource(
        "http://127.0.0.1", object, records="a.r", paginate=Pages.single(), client=client
    )
    try:
        expected = json.loads(text).get("a", {}).get("r", "has no list")
    except json.JSONDecodeError:
        expected = "is not JSON"
    stream = source.open_stream(PipelineContext())
    if isinstance(expected, list):
        assert [row async for row in stream][:-1] == expected
    else:
        with pytest.raises(ReplyError, match=expected if isinstance(expected, str) else "no list"):
            await anext(stream)
