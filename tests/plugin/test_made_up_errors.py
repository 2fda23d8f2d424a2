import inspect

import aiohttp
import botocore.exceptions
import confluent_kafka
import httpx
import pydantic
import pytest
import requests
import sqlalchemy.exc
from plugin_pipelines import line


@pytest.fixture
def made_up(pipeline_harness):
    def make(error_type):
        result = pipeline_harness(line(items=[1])).with_fault("work", error=error_type).run()
        [error] = result.should_fail(error_type).node_errors
        return error

    return make


class ApiError(Exception):
    def __init__(self, response: httpx.Response, retry_after):
        self.response, self.retry_after = response, retry_after


class Declined(requests.HTTPError):
    def __init__(self, reason):
        super().__init__(reason)


@pytest.mark.parametrize(
    ("error_type", "read", "expected"),
    [
        (httpx.HTTPStatusError, lambda e: e.response.status_code, 503),
        (httpx.HTTPStatusError, lambda e: e.response.headers["retry-after"], "1"),
        (httpx.ReadTimeout, lambda e: e.request.method, "GET"),
        (httpx.HTTPError, lambda e: e.request.method, "GET"),
        (requests.HTTPError, lambda e: (e.response.status_code, e.response.json()), (503, {})),
        (requests.ConnectionError, lambda e: (e.request.method, e.response), ("GET", None)),
        (requests.JSONDecodeError, lambda e: e.lineno, 1),
        (aiohttp.ClientResponseError, lambda e: (e.status, e.headers["retry-after"]), (503, "1")),
        (aiohttp.ClientResponseError, lambda e: e.request_info.method, "GET"),
        (aiohttp.ClientConnectorError, lambda e: type(e.os_error), ConnectionRefusedError),
        (
            botocore.exceptions.ClientError,
            lambda e: e.response["Error"]["Code"],
            "ServiceUnavailable",
        ),
        (botocore.exceptions.ReadTimeoutError, lambda e: "https://" in str(e), True),
        (pydantic.ValidationError, lambda e: e.errors()[0]["loc"], ("value",)),
        (sqlalchemy.exc.OperationalError, lambda e: isinstance(e.orig, Exception), True),
        (confluent_kafka.KafkaException, lambda e: e.args[0].name(), "_TRANSPORT"),
        (UnicodeDecodeError, lambda e: e.object[e.start : e.end], b"\xff"),
        (UnicodeEncodeError, lambda e: e.encoding, "ascii"),
        (ApiError, lambda e: (e.response.status_code, e.retry_after), (503, 1)),
        (Declined, lambda e: "work" in str(e), True),
    ],
)
def test_a_made_up_error_has_real_attributes(made_up, error_type, read, expected):
    assert read(made_up(error_type)) == expected


def test_an_error_class_of_a_botocore_client_has_its_own_code(made_up):
    no_such_key = type("NoSuchKey", (botocore.exceptions.ClientError,), {})
    assert made_up(no_such_key).response["Error"]["Code"] == "NoSuchKey"


@pytest.mark.parametrize("module", [httpx, requests.exceptions, aiohttp, botocore.exceptions])
def test_every_error_of_a_library_can_be_made_and_printed(made_up, module):
    for name, cls in vars(module).items():
        if inspect.isclass(cls) and issubclass(cls, Exception):
            error = made_up(cls)
            assert name in repr(error) or str(error)
            assert isinstance(str(error), str)
