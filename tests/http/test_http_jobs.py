import json

import httpx
import pytest

from npipeline import CheckpointError, ResiliencePolicyBuilder, StateLimitError
from npipeline.connectors import HttpSink, HttpSource, Pages, is_transient
from npipeline.extend.checkpoints import list_jobs

NUMBERED = Pages.numbered("p", start=1)


def changes(server, records, **options):
    """A source, and a server that gives it one record on each page and ignores `since`."""
    server.answer = lambda request: records[int(request.query["p"]) - 1 :][:1]
    return HttpSource(server.url, paginate=NUMBERED, cursor=("at", "since"), **options)


def test_without_a_cursor_each_job_starts_at_the_first_page(server, run, store):
    server.answer = lambda request: [{"id": 1}] if request.query["p"] == "1" else []
    source = HttpSource(server.url, paginate=NUMBERED)
    assert [run(source, checkpoint=store).items for _ in "12"] == [[{"id": 1}]] * 2


@pytest.mark.parametrize(
    ("low", "high", "higher"),
    [
        (9, 10, 10.5),
        ("9", "10", "11"),
        ("2026-03-14T10:00:00Z", "2026-03-14T10:00:00.5Z", "2026-03-14T09:00:00-02:00"),
        ("2026-03-14", "2026-03-15", "2026-03-15 00:00:01"),
        ("evt_9", "evt_10", "evt_11"),
        ("65a1f0c2e4b0a1b2c3d4e5f6", "660000001234567890123456", "66000001e4b0a1b2c3d4e5f8"),
        ("650000001234567890123456", "65a1f0c2e4b0a1b2c3d4e5f6", "660000001234567890123456"),
        ("1299", "12e4", "1300"),  # as a number, the second would be the highest
        ("99", "FF", "100"),
        ("20260314a1030", "20260315b0900", "20260315c0800"),  # Python can read these as times
        ("0123456Z", "01234570", "0123457K"),
    ],
)
def test_a_job_gives_only_what_is_new_or_changed(server, run, store, low, high, higher):
    records = [{"id": 1, "at": high}, {"id": 2, "at": low}, {"id": 3, "at": high}]
    source = changes(server, records, params={"since": "start"})

    def job():
        result = run(source, checkpoint=store)
        assert (result.error, result.letters) == (None, [])
        return [row["id"] for row in result.items], server.requests[-1].query["since"]

    assert job() == ([1, 2, 3], "start")
    records[0] = {"at": high, "id": 1}
    assert job() == ([], str(high))
    records[2]["name"] = "changed"
    records.append({"id": 4, "at": high})
    assert job() == ([3, 4], str(high))
    records.insert(0, {"id": 5, "at": higher})
    assert job() == ([5], str(high))
    assert job() == ([], str(higher))


def test_equal_records_are_counted_across_a_resume(server, run, store):
    same, other = {"at": 1}, {"at": 1, "id": 2}
    source = changes(server, [same])
    run(source, checkpoint=store)
    server.replies([same, other], (404, b""), [same], [])

    failed, resumed = run(source, checkpoint=store), run(source, checkpoint=store)

    assert failed.items + resumed.items == [other, same]


def test_a_failed_job_does_not_move_the_parameter(server, run, store):
    source = changes(server, [{"at": 1}])
    run(source, checkpoint=store)
    server.replies([{"at": 9}], (404, b""), [{"at": 5}], [])

    failed, resumed = run(source, checkpoint=store), run(source, checkpoint=store)
    run(source, checkpoint=store)

    assert failed.items + resumed.items == [{"at": 9}, {"at": 5}]
    assert server.targets[-3:] == ["/?since=1&p=2", "/?since=1&p=3", "/?since=9&p=1"]


@pytest.mark.parametrize("bad", [{}, {"at": None}, {"at": "14/03/2026"}, {"at": "x"}, {"at": []}])
def test_a_record_that_cannot_be_ordered_is_one_row_error(server, run, store, bad):
    result = run(changes(server, [{"at": 1}, bad, {"at": 2}]), checkpoint=store)
    assert result.items == [{"at": 1}, {"at": 2}]
    assert [letter.error.column for letter in result.letters] == ["at"]


def test_a_json_number_with_an_exponent_is_no_hex_id(server, run, store):
    source = changes(server, [])
    server.replies(b'[{"at": 999}, {"at": 1e3}]', [])
    run(source, checkpoint=store)
    run(source, checkpoint=store)
    assert server.requests[-1].query["since"] == "1e3"


def test_a_word_among_numbers_does_not_become_the_cursor(server, run, store):
    records = [{"at": "123456789"}, {"at": "undefined"}, {"at": "123456790"}]
    assert run(changes(server, records), checkpoint=store).items == records[::2]


@pytest.mark.parametrize(
    ("pages", "saved"),
    [
        (None, '["link", "", "", 0, "", 0]'),
        (Pages.link(), '["link", "", "", 0, "", 0]'),
        (Pages.single(), '["link", "", "", 0, "", 0]'),
        (NUMBERED, '["numbered", "", "p", 1, "", 0]'),
    ],
)
def test_the_target_is_spelled_as_in_saved_checkpoints(pages, saved):
    url = "http://127.0.0.1/Xq7Lm2Rv9Tz4Kb8Wn3Yc6Hd1?a=1"
    assert HttpSource(url, paginate=pages).checkpoint_target() == f'["{url}", null, {saved}, null]'


def test_too_many_records_at_one_value(server, run, store):
    records = [{"id": n, "at": 1} for n in range(3)]
    assert run(changes(server, records, max_state_items=2)).items == records

    failed = run(changes(server, records, max_state_items=2), checkpoint=store)
    resumed = run(changes(server, records, max_state_items=3), checkpoint=store)

    assert isinstance(failed.error, StateLimitError)
    assert failed.items + resumed.items == records


def test_a_position_is_not_used_for_another_url(server, run, store):
    run(changes(server, [{"at": 1}]), checkpoint=store)
    with pytest.raises(CheckpointError, match="URL has changed"):
        run(changes(server, [], params={"country": "PL"}), checkpoint=store)


def test_a_checkpoint_holds_no_secret_that_a_link_echoes(run, store, tmp_path):
    sent = []

    def api(request):
        sent.append(request.url)
        if "page" not in request.url.params:
            link = request.url.copy_with(path="/more").copy_add_param("page", "2")
            return httpx.Response(200, json=[{"id": 1}], headers={"Link": f"<{link}>; rel=next"})
        return httpx.Response(200, json=[{"id": 2}]) if sent[2:] else httpx.Response(401)

    def source(secret):
        def sign(request):
            request.url = request.url.copy_set_param("token", secret)
            return request

        client = httpx.AsyncClient(
            transport=httpx.MockTransport(api), params={"key": secret}, auth=sign
        )
        return HttpSource(f"http://me:{secret}@127.0.0.1/hunter2?own=hunter2", client=client)

    failed = run(source("hunter2"), checkpoint=store)
    assert list_jobs(store.store)[0].positions["read"]["page"] == 2
    assert not any(b"hunter2" in file.read_bytes() for file in tmp_path.iterdir())
    resumed = run(source("renewed"), checkpoint=store)

    assert failed.items + resumed.items == [{"id": 1}, {"id": 2}]
    assert (
        sent[-1] == "http://me:renewed@127.0.0.1/more?own=hunter2&key=renewed&page=2&token=renewed"
    )


def forwarding(url, client=None):
    retry = ResiliencePolicyBuilder().when(is_transient).retry(1).build()

    def forward(builder, context):
        options = {"paginate": NUMBERED, "cursor": ("id", "since"), "retries": 1, "client": client}
        sink = HttpSink(url, idempotency_key=lambda row: row["id"], client=client)
        builder.connect(
            builder.add_source(HttpSource(url, **options), "read"),
            builder.add_sink(sink, "send", policy=retry),
        )

    return forward


@pytest.mark.slow
@pytest.mark.explore
def test_no_fault_or_crash_loses_or_repeats_a_record(pipeline_harness):
    records, saved = [{"id": 1}, {"id": 2}, {"id": 3}], {}

    def api(request):
        if request.method == "POST":
            saved.setdefault(request.headers["Idempotency-Key"], json.loads(request.content))
            return httpx.Response(201)
        wanted = [row for row in records if row["id"] >= int(request.url.params.get("since", 0))]
        return httpx.Response(200, json=wanted[2 * int(request.url.params["p"]) - 2 :][:2])

    client = httpx.AsyncClient(transport=httpx.MockTransport(api))
    harness = pipeline_harness(forwarding("http://127.0.0.1", client)).with_checkpoint()
    harness.run().should_be_successful()
    records.append({"id": 4})
    assert list(saved.values()) == records[:3]
    saved.clear()
    harness.run().should_be_successful()
    assert list(saved.values()) == records[3:]


def test_both_can_be_mocked_with_plain_values(server, pipeline_harness):
    harness = pipeline_harness(forwarding(server.url)).with_checkpoint()
    result = harness.with_input([{"id": 1}], "read").with_mock_sinks().run()
    assert result.should_be_successful().inputs_of("send") == [{"id": 1}]
    assert server.requests == []
