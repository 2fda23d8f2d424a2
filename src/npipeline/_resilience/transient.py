"""Tells the errors of network clients that pass with time from those that do not.

This module imports no client library. It knows their classes by name.
"""

from __future__ import annotations

import errno
import traceback
from typing import Any

_HTTPX = ("httpx", "httpx2")
_MODEL_SDKS = ("openai", "anthropic")

# Each name is a package and a class. The most specific class of an error decides.
_IS_TRANSIENT = {
    **{f"{package}.TransportError": True for package in _HTTPX},
    **{f"{package}.UnsupportedProtocol": False for package in _HTTPX},
    **{f"{package}.LocalProtocolError": False for package in _HTTPX},
    **{f"{package}.APIConnectionError": True for package in _MODEL_SDKS},
    "requests.ConnectionError": True,
    "requests.Timeout": True,
    "requests.ChunkedEncodingError": True,
    "requests.RetryError": True,
    "aiohttp.ClientConnectionError": True,
    "aiohttp.ClientPayloadError": True,
    "urllib3.MaxRetryError": True,
    "urllib3.ProtocolError": True,
    "urllib3.ProxyError": True,
    "urllib3.SSLError": True,
    "urllib3.TimeoutError": True,
    "botocore.ConnectionError": True,
    "botocore.HTTPClientError": True,
    "botocore.IncompleteReadError": True,
    "urllib.ContentTooShortError": True,
    "http.BadStatusLine": True,
    "http.IncompleteRead": True,
    "smtplib.SMTPConnectError": True,
    "smtplib.SMTPServerDisconnected": True,
}
# These modules let the built-in errors of a socket through.
_PLAIN_SOCKET_USERS = ("urllib.request", "http.client", "smtplib", "aiohttp.")
_UNREACHABLE = (errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTDOWN, errno.EHOSTUNREACH)
# Most AWS services send these with the status 400.
_AWS_CODES = ("Throttl", "ThroughputExceeded", "RequestLimitExceeded", "RequestTimeout")


def is_transient(error: BaseException) -> bool:
    """Return whether the same request may succeed later. Pass this to a policy's `when()`.

    It knows the errors of httpx, httpx2, requests, aiohttp, urllib3, `urllib`, botocore, `smtplib`,
    and the OpenAI and Anthropic SDKs. It is true for a network error, for the statuses 408, 429 and
    5xx other than 501, for a 403 with `Retry-After`, for AWS's throttling, and for SMTP's 4xx. It
    is false for a request that the client refuses to send, and for every other library's errors.
    """
    for cls in type(error).__mro__:
        name = f"{cls.__module__.partition('.')[0]}.{cls.__name__}"
        if (answer := _IS_TRANSIENT.get(name, _judge_details(name, error))) is not None:
            return answer
    return _is_network_error(error) and any(
        frame.f_globals.get("__name__", "").startswith(_PLAIN_SOCKET_USERS)
        for frame, _ in traceback.walk_tb(error.__traceback__)
    )


def _judge_details(class_name: str, error: Any) -> bool | None:
    """Return the answer for a class whose instances differ, or None for any other class."""
    match class_name.split("."):
        case [_, "HTTPStatusError" | "APIStatusError"] | ["requests", "HTTPError"]:
            if class_name.startswith((*_HTTPX, *_MODEL_SDKS, "requests.")):
                reply = error.response
                return reply is not None and _may_pass(reply.status_code, reply.headers)
        case ["aiohttp", "ClientResponseError"] | ["urllib", "HTTPError"]:
            return _may_pass(error.status, error.headers)
        case ["urllib", "URLError"]:
            return _is_network_error(error.reason)
        case ["botocore", "ClientError"]:
            code = str(error.response.get("Error", {}).get("Code"))
            status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
            return _may_pass(status, None) or any(part in code for part in _AWS_CODES)
        case ["smtplib", "SMTPResponseException"]:
            return error.smtp_code in range(400, 500)
        case ["smtplib", "SMTPRecipientsRefused"]:
            return {code // 100 for code, _ in error.recipients.values()} == {4}
    return None


def _may_pass(status: int, headers: Any) -> bool:
    is_rate_limit = status == 429 or (status == 403 and "Retry-After" in (headers or ()))
    return is_rate_limit or status == 408 or (status in range(500, 600) and status != 501)


def _is_network_error(error: object) -> bool:
    return isinstance(error, OSError) and (
        isinstance(error, ConnectionError | TimeoutError)
        or error.errno in _UNREACHABLE
        or type(error).__name__ in ("gaierror", "SSLEOFError")
    )
