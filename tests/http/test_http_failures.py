import logging
import subprocess
import sys
import traceback
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import httpx
import pytest

from npipeline import ResiliencePolicyBuilder
from npipeline.connectors import HttpSink, HttpSource, Pages, ReplyError, is_transient

SECRET = "hunter2"


def status_error(status):
    return httpx.HTTPStatusError("", request=None, response=httpx.Response(status))


def test_what_is_transient():
    statuses = [status for status in range(300, 700) if is_transient(status_error(status))]
    assert statuses == [408, 429, 500, *range(502, 600)]
    assert all(map(is_transient, [httpx.ConnectError(""), httpx.RemoteProtocolError("")]))
    lasting = [httpx.LocalProtocolError(""), httpx.UnsupportedProtocol(""), ValueError()]
    assert not any(map(is_transient, lasting))


def test_httpx_is_loaded_only_when_it_is_needed():
    code = (
        "import sys; sys.modules['httpx'] = None\n"
        "from npipeline.connectors import *\n"
        "print(is_transient(OSError()), Pages.link().kind); HttpSink('http://127.0.0.1')"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "False link\n"
    assert "npipeline[http]" in done.stderr


def test_each_page_is_retried_as_the_server_asks(server, run):
    later = format_datetime(datetime.now(UTC) + timedelta(seconds=600), usegmt=True)
    server.replies(
        (429, b"", {"Retry-After": "7"}),
        (503, b"", {"Retry-After": later}),
        (429, b"", {"Retry-After": "999999"}),
        [{"id": 1}],
        (429, b"", {"Retry-After": "soon"}),
        (None, b""),
        (None, b'HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\n[{"id": 9}]'),
        [],
    )

    result = run(HttpSource(server.url, paginate=Pages.numbered("p", start=1), retries=3))

    assert (result.items, result.error) == ([{"id": 1}], None)
    assert result.waits == [7, pytest.approx(600, abs=60), 3600, 0.25, 0.5, 1]


def test_its_waits_take_virtual_time(server, pipeline_harness):
    server.replies((429, b"", {"Retry-After": "900"}), [{"id": 1}])

    def load(builder, context):
        builder.connect(builder.add_source(HttpSource(server.url)), builder.add_sink(print))

    assert pipeline_harness(load).run().should_be_successful().duration >= 900


def test_a_restart_goes_on_at_the_page(server, run):
    server.replies([{"id": 1}], (500, b""), [{"id": 2}], [])
    restart = ResiliencePolicyBuilder().when(is_transient).restart(1).build()

    result = run(
        HttpSource(server.url, paginate=Pages.numbered("p", start=1), retries=0), policy=restart
    )

    assert result.items == [{"id": 1}, {"id": 2}]
    assert server.targets == ["/?p=1", "/?p=2", "/?p=2", "/?p=3"]


@pytest.fixture
def told(caplog):
    """Checks all that a failed run has said, at every level of every log."""
    caplog.set_level(logging.DEBUG)

    def told(result):
        text = caplog.text + "".join(traceback.format_exception(result.failure))
        assert SECRET not in text
        return str(result.error)

    return told


def with_secrets(port):
    return f"http://{SECRET}:{SECRET}@127.0.0.1:{port}/a?key={SECRET}&{SECRET}"


@pytest.fixture(params=["source", "sink"])
def call(request, run):
    def call(url, **options):
        if request.param == "source":
            return run(HttpSource(url, **options))
        return run([{"id": 1}], HttpSink(url, **options))

    return call


def test_a_wrong_address(closed_port, call, told):
    result = call(with_secrets(closed_port))
    assert isinstance(result.error, httpx.ConnectError)
    assert f"http://127.0.0.1:{closed_port}/a?...: cannot connect" in told(result)
    assert result.waits in ([], [0.25, 0.5, 1, 2, 4])


def test_a_refused_login_is_not_tried_again(server, call, told, caplog):
    server.replies((401, {"bad key": SECRET}, {"Set-Cookie": f"session={SECRET}"}))

    result = call(with_secrets(server.server_port))

    assert "401 Unauthorized. The server refused the login" in told(result)
    assert result.error.response.json() == {"bad key": SECRET}
    assert [request.headers["Authorization"][:5] for request in server.requests] == ["Basic"]
    assert f'{server.url}/a?... "HTTP/1.1 401' in caplog.text


def test_other_requests_are_logged_as_ever(server, call, caplog):
    server.replies([])
    call(server.url)
    with caplog.at_level(logging.INFO):
        httpx.get(f"{server.url}/?mine=1")
    assert "?mine=1" in caplog.text


def test_a_token_with_a_line_break(server, call, told):
    headers = {"Authorization": f"Bearer {SECRET}\n"}
    client = httpx.AsyncClient(headers=headers, verify=False)
    assert "line break" in told(call(server.url, client=client))


def test_a_reply_that_is_not_http(server, call, told):
    server.replies((None, f"ERROR {SECRET}\r\n\r\n".encode()))
    assert "no whole reply came (illegal status line)" in told(call(server.url))


@pytest.mark.parametrize("origin", ["http://127.0.0.1:{other}", "https://127.0.0.1:{own}"])
@pytest.mark.parametrize(("status", "header"), [(200, "Link"), (307, "Location")])
def test_nothing_is_sent_to_another_origin(run, told, origin, status, header):
    link = f"{origin.format(own=1, other=2)}/b?key={SECRET}"
    headers, sent = {header: f"<{link}>; rel=next" if status == 200 else link}, []
    reply = httpx.MockTransport(
        lambda r: sent.append(r) or httpx.Response(status, headers=headers, json=[])
    )
    client = httpx.AsyncClient(transport=reply, follow_redirects=True)

    result = run(HttpSource("http://127.0.0.1:1", client=client))

    assert isinstance(result.error, ReplyError)
    assert "another origin" in told(result)
    assert len(sent) == 1


def test_a_stop_ends_a_wait(server, pipeline_harness):
    server.replies((429, b"", {"Retry-After": "900"}))

    async def stopping(context):
        await context.clock.sleep(100)
        context.request_stop()
        yield "stopped"

    def load(builder, context):
        builder.connect(builder.add_source(HttpSource(server.url)), builder.add_sink(print))
        builder.connect(builder.add_source(stopping), builder.add_sink(repr))

    assert 100 <= pipeline_harness(load).run().should_be_successful().duration < 900
