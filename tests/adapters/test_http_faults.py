"""Compares each HTTP client's injected faults with real ones, and tests the faults that last."""

import io
import socket
import urllib.error
from unittest import mock

import httpx
import pytest
import requests
import responses
import urllib3
from adapter_kit import calls_of, error_of, harness_for, outcome
from http_kit import BODY, CLIENTS, SYNC_CLIENTS, send

from npipeline import ConfigurationError, ResiliencePolicyBuilder
from npipeline.connectors import is_transient
from pytest_npipeline import PipelineTestHarness

each_client = pytest.mark.parametrize("client", CLIENTS)
TOKEN = {"Authorization": "Bearer one"}


def failure_of(work, *target, **fault):
    """Return the class of the error, the classes of its arguments, and whether it is transient."""

    async def describe():
        error = await error_of(work)
        return error and (type(error), [*map(type, error.args)], is_transient(error)), "ended"

    return outcome(describe, *target, **fault)[0]


async def status_of(*arguments, **options):
    return (await send(*arguments, **options))[0]


@each_client
def test_a_request_is_one_call(client, server):
    assert calls_of(lambda: status_of(client, "GET", server.url)) == ["http.GET"]


@each_client
def test_a_refusal_is_what_a_closed_port_gives(client, server):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        real = failure_of(lambda: send(client, "POST", url))
    assert failure_of(lambda: send(client, "POST", server.url), "http") == real
    assert real[2]
    assert server.received == []


@pytest.mark.parametrize("client", SYNC_CLIENTS)
@pytest.mark.parametrize("path", ["silent", "hang-up"])
def test_a_lost_reply_is_what_a_silent_or_closed_connection_gives(client, path, server):
    timeout = 0.2 if path == "silent" else 20
    real = failure_of(lambda: send(client, "POST", f"{server.url}/{path}", timeout=timeout))
    # A timeout is the default error, and a closed connection is asked for by its class.
    fault = {"phase": "after"} if path == "silent" else {"phase": "after", "error": real[0]}
    assert failure_of(lambda: send(client, "POST", f"{server.url}/ours"), "http", **fault) == real
    assert real[2]
    assert "/ours" in server.received


@each_client
@pytest.mark.parametrize(("status", "phase"), [(429, "before"), (500, "after")])
def test_a_status_is_a_whole_reply(client, server, status, phase):
    async def work():
        code, headers, body = await send(client, "POST", server.url)
        return code, headers["Content-Type"], b"injected" in body

    assert outcome(work, "http", status=status, phase=phase) == (status, "application/json", True)
    assert len(server.received) == (phase == "after")


@each_client
def test_a_status_uses_up_a_body_that_is_a_stream(client, server):
    async def work():
        body = io.BytesIO(b"row")
        return await status_of(client, "PUT", server.url, body=body), body.read()

    assert outcome(work, "http", status=503) == (503, b"")


@each_client
@pytest.mark.parametrize("framing", ["length", "chunked", "gzip"])
@pytest.mark.parametrize("streams", [False, True])
def test_a_cut_body_is_what_a_cut_connection_gives(client, framing, streams, server):
    def attempt(path, *target, **fault):
        chunks, url = [] if streams else None, f"{server.url}/{framing}/{path}"
        failure = failure_of(lambda: send(client, "GET", url, chunks=chunks), *target, **fault)
        return failure, b"".join(chunks or [])

    real, (failure, received) = attempt("cut"), attempt("whole", "http", failure="cut_body")
    assert failure == real[0]
    if client != "aiohttp":  # What aiohttp gives before the error depends on timing.
        assert received == real[1]
    if streams and framing != "gzip":
        assert received == BODY[:20]
    is_silent = client == "urllib" and streams and framing != "chunked"
    assert failure is None if is_silent else failure[2]


@each_client
def test_an_empty_body_is_not_cut(client, server):
    async def work():
        await send(client, "GET", f"{server.url}/empty")
        await error_of(lambda: send(client, "GET", server.url))

    result = harness_for(work).with_fault("http", failure="cut_body").run()
    assert [call.injected for call in result.calls] == [False, True]


def test_the_body_of_a_mock_is_cut_too():
    client = httpx.Client(transport=httpx.MockTransport(lambda _: httpx.Response(200, text="ab")))
    failure = failure_of(lambda: client.get("http://127.0.0.1"), "http", failure="cut_body")
    assert failure[0] is httpx.RemoteProtocolError
    with responses.RequestsMock() as replies:
        replies.get("http://127.0.0.1", body="ab")
        failure = failure_of(lambda: requests.get("http://127.0.0.1"), "http", failure="cut_body")
    assert failure[0] is requests.exceptions.ChunkedEncodingError


@pytest.mark.parametrize(
    "fault",
    [
        {},
        {"phase": "after"},
        {"status": 503},
        {"status": 500, "phase": "after"},
        {"failure": "cut_body"},
    ],
)
@pytest.mark.parametrize("preloads", [False, True])
def test_urllib3_retries_a_fault_and_keeps_its_only_connection(server, fault, preloads):
    retries = urllib3.Retry(1, status_forcelist=[500, 503])
    options = {"preload_content": preloads, "pool_timeout": 0.1, "timeout": 20, "retries": retries}

    async def work():
        with urllib3.HTTPConnectionPool("127.0.0.1", server.server_port, block=True) as pool:
            error = await error_of(lambda: pool.request("GET", "/", **options).data)
            return error is None, pool.request("GET", "/", **options).data

    is_retried = preloads or "failure" not in fault
    assert outcome(work, "http", **fault) == (is_retried, BODY)


def test_the_waits_between_urllib3s_retries_take_no_real_time(server):
    def work():
        with urllib3.PoolManager(retries=urllib3.Retry(3, backoff_factor=50)) as pools:
            return pools.request("GET", server.url).status

    with mock.patch("time.sleep") as sleep:
        result = harness_for(work).with_fault("http", times=2).run().should_be_successful()
    assert mock.call(100) not in sleep.call_args_list
    assert [call.time for call in result.calls] == [0, 0, 100]


@pytest.mark.parametrize(
    ("path", "error"), [("silent", "ReadTimeout"), ("hang-up", "ConnectionError")]
)
@pytest.mark.parametrize("method", ["GET", "POST"])
def test_requests_ends_its_retries_as_after_real_faults(server, method, path, error):
    def work(url, timeout):
        with requests.Session() as session:
            session.trust_env = False
            session.mount("http://", requests.adapters.HTTPAdapter(max_retries=1))
            session.request(method, url, timeout=timeout)

    real = failure_of(lambda: work(f"{server.url}/{path}", 0.2 if path == "silent" else 20))
    fault = {"error": getattr(requests, error), "phase": "after", "times": None}
    assert failure_of(lambda: work(server.url, 20), "http", **fault) == real


def test_requests_rewinds_a_file_for_its_own_retry():
    def work():
        with requests.Session() as session:
            retries = urllib3.Retry(1, status_forcelist=[503])
            session.mount("http://", requests.adapters.HTTPAdapter(max_retries=retries))
            return session.put("http://127.0.0.1", data=io.BytesIO(b"row")).text

    with responses.RequestsMock() as replies:
        replies.add_callback("PUT", "http://127.0.0.1", lambda request: (200, {}, request.body))
        assert outcome(work, "http", status=503) == "row"


def test_urllibs_own_error_for_a_status_can_be_asked_for(server):
    work = lambda: status_of("urllib", "GET", server.url)  # noqa: E731
    assert outcome(work, "http", error=urllib.error.HTTPError) == 503


@each_client
def test_credentials_stay_expired_until_the_job_logs_in_again(client, server):
    steps = [
        ("/login", {}, 200),
        ("/a", TOKEN, 200),
        ("/b", TOKEN, 401),
        ("/a", TOKEN, 401),
        ("/b", {"Authorization": "Bearer two"}, 200),
        ("/other", {}, 200),
        ("/other", {}, 200),
        ("/b", TOKEN, 401),
        ("/login", {}, 200),
        ("/b", TOKEN, 200),
    ]

    async def work():
        return [
            await status_of(client, "GET", server.url + path, headers=h) for path, h, _ in steps
        ]

    statuses = outcome(work, "http.GET", call=2, failure="expired_credentials")
    assert statuses == [status for *_, status in steps]
    assert len(server.received) == statuses.count(200)


def test_a_password_does_not_expire(server):
    async def work():
        basic = {"Authorization": "Basic YTpi"}
        return [await status_of("httpx", "GET", server.url, headers=h) for h in (basic, TOKEN)]

    assert outcome(work, "http", failure="expired_credentials") == [200, 401]


def report_of(save, **options):
    def job(builder, context):
        builder.connect(builder.add_source([1, 2]), builder.add_sink(save, "save", **options))

    return PipelineTestHarness(job)


@pytest.mark.parametrize("checks", [False, True])
def test_a_sweep_finds_a_job_that_ignores_a_401(checks):
    saved = set()

    def shop(request):
        saved.add(request.url.path)
        return httpx.Response(204)

    client = httpx.Client(transport=httpx.MockTransport(shop), headers=TOKEN)

    def save(number):
        status = client.put(f"http://127.0.0.1/{number}").status_code
        if status >= 429 or (checks and status >= 400):
            raise ConnectionError(status)

    report = report_of(save).explore(
        before_each=saved.clear, check=lambda _: len(saved) == 2, rerun=True
    )
    markers = ['@pytest.mark.inject_fault("http.PUT", call=0, failure="expired_credentials")']
    assert [finding.marker for finding in report.findings] == ([] if checks else markers)
    assert checks or "log in again" in report.findings[0].cure


@pytest.mark.parametrize("checks", [False, True])
def test_a_sweep_finds_a_download_that_is_silently_short(server, checks):
    saved = {}

    async def save(number):
        chunks = []
        status, headers, _ = await send("urllib", "GET", server.url, chunks=chunks)
        if status != 200 or (checks and len(b"".join(chunks)) != int(headers["Content-Length"])):
            raise ConnectionError
        saved[number] = b"".join(chunks)

    harness = report_of(save, policy=ResiliencePolicyBuilder().on_any().retry(1).build())
    report = harness.explore(before_each=saved.clear, check=lambda _: saved == {1: BODY, 2: BODY})
    assert [each.faults[0].failure for each in report.findings] == ([] if checks else ["cut_body"])


@each_client
@pytest.mark.parametrize("timeout", [None, 20])
def test_a_sync_request_with_no_read_timeout_is_a_finding(client, server, timeout):
    harness = harness_for(lambda: status_of(client, "GET", f"{server.url}/empty", timeout=timeout))
    findings = harness.explore(nodes=["work"], sample=1).findings
    is_found = timeout is None and client in SYNC_CLIENTS
    assert [each.kind for each in findings].count("timeout") == is_found


def test_one_finding_lists_the_lines_with_no_timeout_but_not_a_librarys_own():
    library = {"requests": requests}
    exec(compile("def fetch(url): requests.get(url)", "<library>", "exec"), library)

    def save(number):
        requests.get("http://127.0.0.1")
        requests.get("http://127.0.0.1", timeout=(3, None))
        requests.get("http://127.0.0.1", timeout=(None, 3))
        library["fetch"]("http://127.0.0.1")

    with responses.RequestsMock() as replies:
        replies.get("http://127.0.0.1")
        report = report_of(save, idempotent=True).explore(sample=1)
    [finding] = report.findings
    assert [line.partition(": ")[2] for line in finding.message.splitlines()[1:]] == [
        'requests.get("http://127.0.0.1")',
        'requests.get("http://127.0.0.1", timeout=(3, None))',
    ]
    assert report.findings_beyond(["timeout"]) == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"failure": "cut"}, "failure must be one of 'cut_body'"),
        ({"failure": "cut_body", "status": 500}, "status= and failure= exclude each other"),
        ({"failure": "full_disk", "phase": "after"}, "remove phase="),
    ],
)
def test_a_failure_that_cannot_work_is_refused(options, message):
    with pytest.raises(ConfigurationError, match=message):
        harness_for(print).with_fault("http", **options)
