import socket
from contextlib import asynccontextmanager, nullcontext
from functools import partial

import aiohttp
import httpx
import pytest
import requests
import responses
import respx
import urllib3
from adapter_kit import Proxy, calls_of, done, error_of, harness_for, outcome

from npipeline import ResiliencePolicyBuilder


@pytest.fixture(autouse=True)
def json_replies(server):
    server.body = b"{}"


@asynccontextmanager
async def opened(library):
    if library == "httpx":
        with httpx.Client(verify=False, trust_env=False) as client:
            yield client
    elif library == "requests":
        with requests.Session() as client:
            client.trust_env = False
            yield client
    elif library == "async httpx":
        async with httpx.AsyncClient(verify=False, trust_env=False) as client:
            yield client
    else:
        async with aiohttp.ClientSession() as client:
            yield client


async def post(library, url, **options):
    async with opened(library) as client:
        response = await done(client.post(url, json={"id": 1}, **options))
        return response, await done(response.json())


each_library = pytest.mark.parametrize("library", ["httpx", "async httpx", "requests", "aiohttp"])
CUTS = {
    "httpx": httpx.RemoteProtocolError,
    "async httpx": httpx.RemoteProtocolError,
    "requests": requests.ConnectionError,
    "aiohttp": aiohttp.ServerDisconnectedError,
}


def failure_of(library, url, *target, **fault):
    errors = []

    async def work():
        errors.append(await error_of(lambda: post(library, url)))

    outcome(work, *target, **fault)
    return errors[0]


def shape_of(error):
    request = getattr(error, "request", None)
    kinds = [type(argument) for argument in error.args]
    return type(error), kinds, request and request.method, getattr(error, "host", None)


@each_library
def test_a_refusal_is_what_a_closed_port_gives(library, server):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        real = failure_of(library, f"http://127.0.0.1:{closed.getsockname()[1]}")
    assert shape_of(failure_of(library, server.url, "http.POST")) == shape_of(real)
    assert server.received == []


@each_library
def test_a_lost_reply_is_what_a_cut_connection_gives(library, server):
    with Proxy(server.server_port) as proxy:
        proxy.cut_next("after")
        real = failure_of(library, f"http://127.0.0.1:{proxy.port}/real")
    ours = failure_of(library, f"{server.url}/ours", "http", phase="after", error=CUTS[library])
    assert (shape_of(ours), str(ours)) == (shape_of(real), str(real))
    assert server.received == ["/real", "/ours"]


@each_library
@pytest.mark.parametrize(("status", "received"), [(429, 0), (503, 0), (500, 1)])
def test_a_status_is_a_real_response(library, server, status, received):
    async def work():
        response, body = await post(library, f"{server.url}/pay")
        error = await error_of(response.raise_for_status)
        code = error.status if library == "aiohttp" else error.response.status_code
        return code, response.headers.get("retry-after"), list(body), str(response.url)

    delay = "1" if status == 429 else None
    seen = outcome(work, "http", status=status, phase="after" if received else "before")
    assert seen == (status, delay, ["error"], f"{server.url}/pay")
    assert len(server.received) == received


def test_aiohttp_keeps_its_own_middlewares_and_raise_for_status(server):
    seen = []

    async def middleware(request, send):
        seen.append((response := await send(request)).status)
        return response

    async def work():
        async with aiohttp.ClientSession(raise_for_status=True, middlewares=[middleware]) as client:
            return (await error_of(lambda: client.get(server.url))).status

    assert [outcome(work, "http", status=503)] == seen == [503]


def test_a_lost_reply_frees_its_pooled_connection(server):
    limits = {"limits": httpx.Limits(max_connections=1), "timeout": httpx.Timeout(20, pool=0.1)}

    async def work():
        with httpx.Client(verify=False, trust_env=False, **limits) as client:
            await error_of(lambda: client.get(server.url))
            return client.get(server.url).status_code

    assert outcome(work, "http", phase="after") == 200


@pytest.mark.parametrize("library", ["httpx", "async httpx", "requests"])
def test_mocking_libraries_are_watched(library):
    url = "https://shop.invalid/pay"
    with respx.mock(assert_all_called=False) as routes, responses.RequestsMock(False) as replies:
        routes.post(url).respond(json={})
        replies.post(url, json={})
        assert calls_of(lambda: done_with(post(library, url))) == ["http.POST"]
        assert failure_of(library, url, "http") is not None
        assert failure_of(library, url, "http", phase="after") is not None
        assert len(routes.calls) + len(replies.calls) == 2


async def done_with(call):
    await call


class Retrying(httpx.BaseTransport):
    def __init__(self, inner):
        self.inner = inner

    def handle_request(self, request):
        try:
            return self.inner.handle_request(request)
        except httpx.TransportError:
            return self.inner.handle_request(request)


def test_a_fault_meets_a_transport_that_retries():
    received = []
    shop = httpx.MockTransport(lambda request: received.append(request) or httpx.Response(201))
    client = httpx.Client(transport=Retrying(shop))
    status = outcome(lambda: client.post("https://shop.invalid").status_code, "http", phase="after")
    assert (status, len(received)) == (201, 2)


@pytest.mark.parametrize(
    ("method", "fault", "expected", "received"),
    [
        ("POST", {}, 200, 1),
        ("POST", {"phase": "after"}, requests.ReadTimeout, 1),
        ("GET", {"phase": "after"}, 200, 2),
        ("GET", {"status": 503}, 200, 1),
        ("GET", {"status": 503, "times": 2}, requests.exceptions.RetryError, 0),
        ("GET", {"times": 2}, requests.ConnectionError, 0),
    ],
)
def test_a_fault_meets_the_retries_of_urllib3(server, method, fault, expected, received):
    def work():
        with requests.Session() as session:
            session.trust_env = False
            retries = urllib3.Retry(1, status_forcelist=[503])
            session.mount("http://", requests.adapters.HTTPAdapter(max_retries=retries))
            try:
                return session.request(method, server.url).status_code
            except requests.RequestException as error:
                return type(error)

    assert (outcome(work, "http", **fault), len(server.received)) == (expected, received)


@each_library
@pytest.mark.parametrize("headers", [{}, {"Idempotency-Key": "1"}])
def test_a_post_with_no_key_that_arrives_twice_is_a_repeat(library, server, headers):
    retry = ResiliencePolicyBuilder().on_any().retry(1).build()
    harness = harness_for(
        lambda: done_with(post(library, server.url, headers=headers)), policy=retry
    )
    result = harness.with_fault("http", phase="after").run().should_be_successful()
    with nullcontext() if headers else pytest.raises(AssertionError, match="POST"):
        result.should_repeat_nothing()


@pytest.mark.parametrize(("method", "is_repeat"), [("PATCH", True), ("PUT", False)])
def test_a_patch_that_arrives_twice_is_a_repeat_and_a_put_is_not(method, is_repeat):
    client = httpx.Client(transport=httpx.MockTransport(lambda request: httpx.Response(200)))
    retry = ResiliencePolicyBuilder().on_any().retry(1).build()
    harness = harness_for(lambda: client.request(method, "http://127.0.0.1/").text, policy=retry)
    result = harness.with_fault("http", phase="after").run().should_have_retried("work")
    with pytest.raises(AssertionError, match=method) if is_repeat else nullcontext():
        result.should_repeat_nothing()


@each_library
def test_no_secret_is_printed(library, server):
    url = f"http://ann:s3cret@127.0.0.1:{server.server_port}/pay?token=s3cret&s3cret"
    work = partial(post, library, url, headers={"X-Token": "s3cret"})
    result = harness_for(work).with_fault("http").run()
    text = f"{result.calls} {result.node_errors[0]}"
    assert "/pay?token=" in text
    assert "s3cret" not in text
