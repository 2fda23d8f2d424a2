"""Watches urllib3 at each attempt, below its retries and redirects.

A request of requests or botocore is already a call when it gets here, so it is not counted again.
"""

from __future__ import annotations

import http.client
import socket
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import urllib3
from urllib3 import exceptions

from pytest_npipeline._error_parts import refused
from pytest_npipeline._interception.adapters.http import (
    Headers,
    HttpRequest,
    cut_reply,
    disconnected,
    fixed_body,
    status_reply,
    use_up,
)
from pytest_npipeline._interception.adapters.patching import Method, Patch, is_watched
from pytest_npipeline._interception.adapters.waits import skipping_waits
from pytest_npipeline.adapters import CallPhase, intercept

_READING_OPTIONS = ("preload_content", "decode_content", "enforce_content_length")


class _Urllib3Request(HttpRequest):
    def __init__(self, pool: Any, connection: Any, method: str, path: str, options: Any) -> None:
        host = f"[{pool.host}]" if ":" in pool.host else pool.host
        port = "" if pool.port in (None, connection.default_port) else f":{pool.port}"
        url = f"{pool.scheme}://{host}{port}{path}" if path.startswith("/") else path
        headers, self._body = options.get("headers") or {}, options.get("body")
        request = SimpleNamespace(method=method, url=url, headers=headers, body=self._body)
        super().__init__(request, method, url, headers, fixed_body(self._body))
        self._pool, self._connection, self._path, self._options = pool, connection, path, options
        timeout = pool._get_timeout(options.get("timeout", urllib3.Timeout.DEFAULT_TIMEOUT))
        read = timeout._read
        if read is urllib3.Timeout.DEFAULT_TIMEOUT:
            read = socket.getdefaulttimeout()
        if read is None and timeout.total is None:
            self.note_no_timeout()

    def status_and_length(self, reply: urllib3.HTTPResponse) -> tuple[int, object]:
        return reply.status, reply.headers.get("Content-Length")

    def errors(self, phase: CallPhase) -> Sequence[type[Exception]]:
        if phase == "before":
            return [exceptions.NewConnectionError]
        return [exceptions.ReadTimeoutError, exceptions.ProtocolError]

    def rare_errors(self, phase: CallPhase) -> Sequence[type[Exception]]:
        return [exceptions.ConnectTimeoutError] if phase == "before" else []

    def make_error(self, error_type: type[BaseException], phase: CallPhase) -> BaseException | None:
        if error_type is exceptions.MaxRetryError:  # urllib3 raises this when its retries run out.
            error_type = self.errors(phase)[0]
        return attempt_error(error_type, self._pool, self._connection, self._path)

    def disrupt(self, error: BaseException, phase: CallPhase, reply: Any) -> None:
        if reply is not None:
            reply.close()

    def reply_with(self, status: int, reply: Any) -> urllib3.HTTPResponse:
        if reply is None:
            use_up(self._body)
        else:
            reply.close()
        return self._received(status_reply(self.method, status))

    def cut(self, reply: urllib3.HTTPResponse) -> urllib3.HTTPResponse:
        reply._connection = None  # The new reply returns the connection to the pool.
        headers: Headers = reply.headers.items()
        if self._options.get("preload_content", True):
            body = reply.data
            headers = without_encoding(headers) if reply.decode_content else headers
        else:
            body = reply.read(decode_content=False)
        return self._received(cut_reply(self.method, reply.status, headers, body))

    def _received(self, reply: http.client.HTTPResponse) -> urllib3.HTTPResponse:
        options = self._options
        return response_of(
            reply,
            self.method,
            request_url=self._path,
            retries=options.get("retries"),
            pool=self._pool,
            connection=options.get("response_conn"),
            **{name: options.get(name, True) for name in _READING_OPTIONS},
        )


def attempt_error(error_type: type, pool: Any, connection: Any, path: str) -> Exception | None:
    """Return the error of this class as one attempt of urllib3 raises it, or None for another class."""
    errors = (
        exceptions.NewConnectionError(
            connection, f"Failed to establish a new connection: {refused()}"
        ),
        exceptions.ConnectTimeoutError(connection, f"Connection to {pool.host} timed out."),
        exceptions.ReadTimeoutError(pool, path, "Read timed out."),
        exceptions.ProtocolError("Connection aborted.", disconnected()),
    )
    return next((error for error in errors if type(error) is error_type), None)


def without_encoding(headers: Headers) -> Headers:
    """Return the headers for a body that has already been decompressed."""
    return [header for header in headers if header[0].lower() != "content-encoding"]


def response_of(
    reply: http.client.HTTPResponse, method: str, **options: Any
) -> urllib3.HTTPResponse:
    """Wrap the standard library's reply as urllib3 does. By default its body is not read or decoded."""
    return urllib3.HTTPResponse(
        reply,
        urllib3.HTTPHeaderDict(reply.getheaders()),
        reply.status,
        version=reply.version,
        reason=reply.reason,
        original_response=reply,
        request_method=method,
        **{"preload_content": False, "decode_content": False, **options},
    )


def _watch(real: Method) -> Method:
    def make_request(self: Any, conn: Any, method: str, url: str, **options: Any) -> Any:
        if not is_watched():
            return real(self, conn, method, url, **options)
        request = _Urllib3Request(self, conn, method, url, options)
        return intercept(request, lambda: real(self, conn, method, url, **options))

    return make_request


def patches() -> Iterator[Patch]:
    yield urllib3.HTTPConnectionPool, "_make_request", _watch
    yield from skipping_waits("urllib3.util.retry")
