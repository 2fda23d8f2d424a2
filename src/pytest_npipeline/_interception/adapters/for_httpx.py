"""Watches httpx at its transports: below redirects, authentication and transports that retry."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import httpx

from pytest_npipeline._error_making import instance_of
from pytest_npipeline._error_parts import refused
from pytest_npipeline._interception.adapters.http import (
    BODY,
    HttpRequest,
    headers_for,
    is_transient_status,
)
from pytest_npipeline._interception.adapters.patching import Method, Patch, implementations
from pytest_npipeline.adapters import CallPhase, intercept, intercept_async

_MESSAGES: dict[type, str] = {
    httpx.ConnectError: str(refused()),
    httpx.ConnectTimeout: "timed out",
    httpx.ReadTimeout: "timed out",
    httpx.RemoteProtocolError: "Server disconnected without sending a response.",
}


class _Request(HttpRequest):
    def __init__(self, request: httpx.Request) -> None:
        body = b"".join(request.stream) if isinstance(request.stream, httpx.ByteStream) else None
        super().__init__(request, request.method, str(request.url), request.headers, body)
        self._request = request

    def describe_reply(self, reply: httpx.Response) -> str:
        return str(reply.status_code)

    def errors(self, phase: CallPhase) -> Sequence[type[Exception]]:
        if phase == "before":
            return [httpx.ConnectError]
        return [httpx.ReadTimeout, httpx.RemoteProtocolError]

    def rare_errors(self, phase: CallPhase) -> Sequence[type[Exception]]:
        if phase == "before":
            return [httpx.ConnectTimeout, httpx.PoolTimeout, httpx.WriteTimeout, httpx.WriteError]
        return [httpx.ReadError]

    def make_error(self, error_type: type[BaseException], phase: CallPhase) -> BaseException | None:
        if not issubclass(error_type, httpx.HTTPError):
            return None
        message = _MESSAGES.get(error_type, "injected fault")
        return instance_of(error_type, message, request=self._request)

    def disrupt(self, error: BaseException, phase: CallPhase, reply: Any) -> object:
        return None if reply is None or reply.is_closed else reply.close()

    def reply_with(self, status: int, reply: Any) -> Any:
        if reply is not None and not reply.is_closed:
            reply.close()
        return _response(status)


class _AsyncRequest(_Request):
    async def disrupt(self, error: BaseException, phase: CallPhase, reply: Any) -> None:
        if reply is not None and not reply.is_closed:
            await reply.aclose()

    async def reply_with(self, status: int, reply: Any) -> httpx.Response:
        if reply is not None and not reply.is_closed:
            await reply.aclose()
        return _response(status)


def _response(status: int) -> httpx.Response:
    return httpx.Response(status, headers=headers_for(status), stream=httpx.ByteStream(BODY))


def _wraps_another(transport: object) -> bool:
    """Such a transport may retry or cache, so the call is made by the one inside it."""
    return any(
        isinstance(part, httpx.BaseTransport | httpx.AsyncBaseTransport)
        for value in getattr(transport, "__dict__", {}).values()
        for part in (value if isinstance(value, list | tuple) else [value])
    )


def _watch(real: Method) -> Method:
    def handle_request(self: object, request: httpx.Request) -> Any:
        if _wraps_another(self):
            return real(self, request)
        return intercept(_Request(request), lambda: real(self, request))

    return handle_request


def _watch_async(real: Method) -> Method:
    async def handle_async_request(self: object, request: httpx.Request) -> Any:
        if _wraps_another(self):
            return await real(self, request)
        return await intercept_async(_AsyncRequest(request), lambda: real(self, request))

    return handle_async_request


def patches() -> Iterator[Patch]:
    for base, name, wrap in [
        (httpx.BaseTransport, "handle_request", _watch),
        (httpx.AsyncBaseTransport, "handle_async_request", _watch_async),
    ]:
        for transport in implementations(base, name):
            yield transport, name, wrap


def is_transient(error: BaseException) -> bool:
    if isinstance(error, httpx.HTTPStatusError):
        return is_transient_status(error.response.status_code)
    is_misuse = isinstance(error, httpx.UnsupportedProtocol | httpx.LocalProtocolError)
    return isinstance(error, httpx.TransportError) and not is_misuse
