"""Runs the real OpenAI and Anthropic SDKs on a mock transport and on a local server."""

import httpx2
import pytest
from adapter_kit import calls_of, done, error_of, harness_for, outcome

from npipeline.connectors import is_transient

# Older versions use httpx. They are all that the lowest versions of our dependencies allow.
anthropic = pytest.importorskip("anthropic", minversion="2")
openai = pytest.importorskip("openai", minversion="3")

each_sdk = pytest.mark.parametrize(
    "client_class",
    [openai.OpenAI, openai.AsyncOpenAI, anthropic.Anthropic, anthropic.AsyncAnthropic],
)


def sdk_of(client_class):
    return openai if "OpenAI" in client_class.__name__ else anthropic


async def ask(client_class, url="http://127.0.0.1", received=None, **options):
    """Return the error of one request. With a `received` list, it goes to a mock transport."""
    transport = None
    if received is not None:
        transport = httpx2.MockTransport(
            lambda r: received.append(r) or httpx2.Response(200, json={})
        )
    is_async = client_class.__name__.startswith("Async")
    http = (httpx2.AsyncClient if is_async else httpx2.Client)(
        transport=transport, trust_env=False, verify=False
    )
    client = client_class(api_key="dummy", base_url=url, http_client=http, **options)
    api = client.chat.completions if sdk_of(client_class) is openai else client.messages
    error = await error_of(lambda: api.create(model="m", messages=[], max_tokens=1))
    await done(client.close())
    return type(error), error is not None and is_transient(error)


@each_sdk
def test_a_request_is_one_call(client_class):
    assert calls_of(lambda: ask(client_class, received=[])) == ["http.POST"]


@each_sdk
def test_the_sdk_retries_a_lost_reply_and_its_waits_are_skipped(client_class):
    received = []
    harness = harness_for(lambda: ask(client_class, received=received))
    result = harness.with_fault("http", phase="after", times=2).run()
    assert (result.output, len(received)) == ([(type(None), False)], 3)
    assert result.calls[-1].time > 1


@each_sdk
@pytest.mark.parametrize(
    ("path", "fault"),
    [
        ("hang-up", {"error": httpx2.RemoteProtocolError, "phase": "after"}),
        ("cut", {"failure": "cut_body"}),
        ("429", {"status": 429}),
        ("503", {"status": 503}),
    ],
)
def test_a_fault_gives_the_error_of_the_real_failure(client_class, server, path, fault):
    real = outcome(lambda: ask(client_class, f"{server.url}/{path}", max_retries=0))
    assert outcome(lambda: ask(client_class, server.url, max_retries=0), "http", **fault) == real
    assert real[1]


@each_sdk
@pytest.mark.parametrize(
    ("name", "passes"),
    [
        ("RateLimitError", True),
        ("InternalServerError", True),
        ("APITimeoutError", True),
        ("APIConnectionError", True),
        ("BadRequestError", False),
    ],
)
def test_the_sdks_own_error_comes_once_its_retries_have_run_out(client_class, name, passes):
    error, work = getattr(sdk_of(client_class), name), lambda: ask(client_class, received=[])
    assert outcome(work, "http", error=error, times=3) == (error, passes)
    assert outcome(work, "http", error=error)[0] is (type(None) if passes else error)
