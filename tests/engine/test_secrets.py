"""The secrets of a URL reach no message, traceback, log or stored dead letter."""

import dataclasses
import json
import logging
import pickle
import traceback
import urllib.error
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import httpx
import pytest
import redis
from engine_kit import Flaky, failure, line, on, run, step

from npipeline import (
    JsonLinesDeadLetterSink,
    PipelineExecutionError,
    PipelineRunner,
    PipelineValidationError,
    SqlDeadLetterSink,
    hookimpl,
    read_dead_letters,
)
from npipeline._text import without_secrets
from npipeline.connectors import HttpSink
from npipeline.extend import describe_error

SECRET, TOKEN = "hunter2", "Xq7Lm2Rv9Tz4Kb8Wn3Yc6Hd1"
URL = f"https://ada:{SECRET}@api.example/hooks/{TOKEN}?key={SECRET}"
SHOWN = "https://api.example/hooks/...?..."


def assert_clean(text):
    assert SHOWN in text
    assert SECRET not in text
    assert TOKEN not in text


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        (
            "'401' for url 'https://ada:secret@api.example/v1?key=secret&q=it's'\nMore",
            "'401' for url 'https://api.example/v1?...'\nMore",
        ),
        ("Not Found for url: http://h/a?token=secret", "Not Found for url: http://h/a?..."),
        (f"with url: /{TOKEN}?secret (Caused by X)", "with url: /...?... (Caused by X)"),
        ("404, url='http://h/a?token=secret'", "404, url='http://h/a?...'"),
        ("http://h/Users('a')?secret: down", "http://h/Users('a')?...: down"),
        ("['http://h/?secret', 'http://secret@h']", "['http://h/?...', 'http://h']"),
        ("'/a?q=a b&key=secret'", "'/a?q=... b&key=...'"),
        ("http://h/#access_token=secret", "http://h/#access_token=..."),
        ("DRIVER=x;PWD=secret", "DRIVER=x;PWD=..."),
        ("redis://:secret@h:6379/0", "redis://h:6379/0"),
        ("mysql://a@b.org:it's@h/db?to=a@b&c=secret", "mysql://h/db?..."),
        *[(f"mysql://a:se{each}cr/et@h/db", "mysql://h/db") for each in "/?#@:'"],
        ("/tmp/postgresql:/me:secret@h/db", "/tmp/postgresql:/h/db"),
        ("simplecache::s3://id:secret@bucket/a", "simplecache::s3://bucket/a"),
        (f"POST https://h/services/T0/{TOKEN}: 500.", "POST https://h/services/T0/...: 500."),
        ("https://h/bot123456:ABC-DEF1234ghIkl-zyx57W2v1u/send", "https://h/.../send"),
        ("https://h/5bf66975-d4c7-4bf5-bcc8-b8d8a82ea278/fail", "https://h/.../fail"),
        ("wss://h/v3/qwertzuiopasdfghjklyxcvbnm", "wss://h/v3/..."),
    ],
)
def test_what_is_left_out(message, shown):
    assert without_secrets(message) == without_secrets(shown) == shown
    assert describe_error(OSError(message)) == describe_error(OSError(shown))
    assert "secret" not in json.loads(without_secrets(json.dumps([message, message + '"'])))[0]


@pytest.mark.parametrize(
    "message",
    [
        "Is http://h/a up? Ask ada@example.org",
        "http://h:8080/users/ada@example.org",
        "http://[::1]:80/users/ada@example.org",
        "https://a-very-long-host-x7k2m9q4z8w1.example/customer_subscription_history/12345",
        "https://h/v2/listAllCustomerSubscriptions/orders-2026-03-14T10:00:00Z.csv.gz",
        f"s3://bucket/part-{TOKEN}.parquet and /tmp/{TOKEN}",
    ],
)
def test_what_stays(message):
    assert without_secrets(message) == message


@pytest.mark.parametrize("payload", [SECRET, f"a) {SECRET}"])
def test_redis_py_shows_no_payload(payload):
    error = redis.ReadOnlyError("You can't write against a read only replica.")
    redis.Redis().pipeline().annotate_exception(error, 2, ("XADD", "out", "*", "value", payload))
    assert SECRET in str(error)

    failed = failure(line([1], step(Flaky(error))))

    assert SECRET not in "".join(traceback.format_exception(failed))
    assert "Command # 2 of pipeline caused error: You can't write" in str(failed)


def test_a_command_that_redis_echoes_is_left_out():
    error = redis.ResponseError(f"unknown command 'AUTH', with args beginning with: '{SECRET}' ")
    assert describe_error(error) == "ResponseError: unknown command 'AUTH'"


class ClientError(Exception):
    """Like aiohttp's errors, it makes its message from an attribute."""

    url = URL

    def __str__(self):
        return f"500, url={self.url!r}"


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    url: str


def linked(name):
    error = RuntimeError("the call failed")
    setattr(error, name, ValueError(URL))
    ValueError.__setattr__(getattr(error, name), "__context__", error)  # a loop
    return error


def noted():
    error = RuntimeError()
    error.add_note(f"While calling {URL}")
    return error


@pytest.mark.parametrize(
    "make",
    [
        lambda: ValueError(URL),
        lambda: KeyError(httpx.URL(URL)),
        lambda: OSError(ValueError(URL)),
        lambda: FileNotFoundError(2, "No such file", URL),
        lambda: ImportError(URL),
        lambda: urllib.error.URLError(URL),
        lambda: ExceptionGroup(URL, [ExceptionGroup("inner", [ValueError(URL)])]),
        lambda: linked("__cause__"),
        lambda: linked("__context__"),
        lambda: Frozen(URL),
        ClientError,
        noted,
    ],
)
def test_a_traceback_shows_no_secret(make, caplog):
    error = make()
    cls = type(error)

    failed = failure(line([1], step(Flaky(error))))
    logging.getLogger("app").error("The run failed", exc_info=failed)

    assert_clean(caplog.text)
    assert f"{cls.__name__}" in caplog.text
    assert failed.__cause__ is error
    assert isinstance(error, cls)


def test_a_plugin_that_logs_the_end_of_a_run(caplog):
    class Alerts:
        @hookimpl
        def npipeline_run_finished(self, error):
            logging.getLogger("app").error("The run failed", exc_info=error)

    with pytest.raises(PipelineExecutionError):
        PipelineRunner(plugins=[Alerts()]).run(line([1], step(call)))
    assert_clean(caplog.text)


def test_a_cleaned_error_keeps_its_attributes_and_can_be_pickled():
    error = failure(line([1], step(Flaky(ClientError())))).__cause__
    assert error.url == URL
    assert type(pickle.loads(pickle.dumps(error))) is ClientError


def test_a_policy_gets_the_whole_error():
    seen = []
    policy = on(KeyError).skip().when(lambda error: seen.append(str(error))).skip().build()
    failure(line([1], step(Flaky(ValueError(URL)), policy=policy)))
    assert seen == [URL]


def call(item):
    client = httpx.Client(transport=httpx.MockTransport(lambda request: httpx.Response(500)))
    client.get(URL).raise_for_status()


def fail(item):
    raise RuntimeError("the call failed") from ValueError(URL)


@pytest.mark.slow
def test_an_error_from_another_process():
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        failed = failure(line([1], step(fail, executor=pool)))
    assert_clean("".join(traceback.format_exception(failed)))


@pytest.mark.parametrize("method", ["run", "build"])
def test_an_error_in_a_definition(method):
    with pytest.raises(PipelineValidationError) as raised:
        getattr(PipelineRunner(), method)(lambda builder, context: call(1))
    assert_clean("".join(traceback.format_exception(raised.value)))
    assert_clean(raised.value.problems[0])


def test_httpxs_log_of_a_webhook(caplog):
    caplog.set_level(logging.DEBUG)
    client = httpx.AsyncClient(transport=httpx.MockTransport(lambda request: httpx.Response(500)))
    sink = HttpSink(URL, client=client)

    failed = failure(line([1], step(sink)))

    assert f"HTTP Request: POST {SHOWN}" in caplog.text
    for text in (caplog.text, str(failed), repr(sink)):
        assert_clean(text)


@pytest.mark.parametrize("kind", ["file", "table"])
def test_a_stored_dead_letter_keeps_its_item_but_no_secret_of_its_error(tmp_path, kind):
    path = tmp_path / "letters"
    letters = JsonLinesDeadLetterSink(path) if kind == "file" else SqlDeadLetterSink(path, "bad")

    def define(builder, context):
        builder.set_dead_letter_sink(letters)
        sink = builder.add_sink(call, policy=on(Exception).dead_letter().build())
        builder.connect(builder.add_source(["http://h/?page=2"]), sink)

    run(define)

    [letter] = read_dead_letters(letters)
    assert letter.item == "http://h/?page=2"
    assert_clean(str(letter.error))
    assert SECRET.encode() not in path.read_bytes()
