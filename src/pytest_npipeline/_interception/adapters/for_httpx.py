"""Watches httpx and its fork httpx2 at their transports.

That is below redirects, authentication, transports that retry, and the retries of an SDK.
"""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any

from pytest_npipeline._error_making import instance_of
from pytest_npipeline._error_parts import MODEL_SDKS, refused, status_of_sdk_error
from pytest_npipeline._interception.adapters.http import BODY, HttpRequest, first_half, headers_for
from pytest_npipeline._interception.adapters.patching import Method, Patch, implementations
from pytest_npipeline._interception.adapters.waits import skipping_waits
from pytest_npipeline.adapters import CallPhase, Failure, intercept, intercept_async

_END_OF_EVENT = re.compile(rb"\r?\n\r?\n")
_MESSAGES = {
    "ConnectError": str(refused()),
    "ConnectTimeout": "timed out",
    "ReadTimeout": "timed out",
    "RemoteProtocolError": "Server disconnected without sending a response.",
}


class _HttpxRequest(HttpRequest):
    def __init__(self, httpx: Any, request: Any) -> None:
        body = b"".join(request.stream) if isinstance(request.stream, httpx.ByteStream) else None
        super().__init__(request, request.method, str(request.url), request.headers, body)
        self._httpx = httpx
        self._request = request
        self._is_event_stream = False

    def describe_reply(self, reply: Any) -> str:
        is_events = reply.headers.get("Content-Type", "").startswith("text/event-stream")
        self._is_event_stream = is_events and "Content-Encoding" not in reply.headers
        return super().describe_reply(reply)

    def failures(self) -> Sequence[Failure]:
        ended: list[Failure] = ["ended_stream"] if self._is_event_stream else []
        return [*super().failures(), *ended]

    def fail(self, failure: Failure, reply: Any) -> Any:
        if failure == "ended_stream":
            return self.cut(reply, ends_cleanly=True)
        return super().fail(failure, reply)

    def status_and_length(self, reply: Any) -> tuple[int, object]:
        body = self._body_in_memory(reply)
        return reply.status_code, reply.headers.get("Content-Length") if body is None else len(body)

    def errors(self, phase: CallPhase) -> Sequence[type[Exception]]:
        if phase == "before":
            return [self._httpx.ConnectError]
        return [self._httpx.ReadTimeout, self._httpx.RemoteProtocolError]

    def rare_errors(self, phase: CallPhase) -> Sequence[type[Exception]]:
        httpx = self._httpx
        if phase == "before":
            return [httpx.ConnectTimeout, httpx.PoolTimeout, httpx.WriteTimeout, httpx.WriteError]
        return [httpx.ReadError]

    def status_for(self, error_type: type[BaseException]) -> int | None:
        return status_of_sdk_error(error_type)

    def make_error(self, error_type: type[BaseException], phase: CallPhase) -> BaseException | None:
        if error_type.__module__.partition(".")[0] in MODEL_SDKS:
            # The SDK makes its own error from the transport's, once its retries have run out.
            causes = {
                ("APITimeoutError", "before"): self._httpx.ConnectTimeout,
                ("APITimeoutError", "after"): self._httpx.ReadTimeout,
                ("APIConnectionError", "before"): self._httpx.ConnectError,
                ("APIConnectionError", "after"): self._httpx.RemoteProtocolError,
            }
            error_type = causes.get((error_type.__name__, phase), error_type)
        if not issubclass(error_type, self._httpx.HTTPError):
            return None
        message = _MESSAGES.get(error_type.__name__, "injected fault")
        return instance_of(error_type, message, request=self._request)

    def disrupt(self, error: BaseException, phase: CallPhase, reply: Any) -> object:
        return None if reply is None or reply.is_closed else reply.close()

    def reply_with(self, status: int, reply: Any) -> Any:
        if reply is None:
            for _ in self._request.stream:
                pass
        elif not reply.is_closed:
            reply.close()
        return self._status_reply(status)

    def cut(self, reply: Any, *, ends_cleanly: bool = False) -> Any:
        if (body := self._body_in_memory(reply)) is None:
            body = b"".join(reply.iter_raw())
        return self._cut_reply(reply, body, ends_cleanly)

    def _body_in_memory(self, reply: Any) -> bytes | None:
        if isinstance(reply.stream, self._httpx.ByteStream):
            return b"".join(reply.stream)
        return getattr(reply, "_content", None)

    def _status_reply(self, status: int) -> Any:
        stream = self._httpx.ByteStream(BODY)
        return self._httpx.Response(status, headers=headers_for(status), stream=stream)

    def _cut_reply(self, reply: Any, body: bytes, ends_cleanly: bool) -> Any:
        if ends_cleanly:
            # A gateway that loses its upstream passes on whole events, and then ends the reply.
            ends = [0, *(each.end() for each in _END_OF_EVENT.finditer(body))]
            stream = self._httpx.ByteStream(body[: ends[(len(ends) - 1) // 2]])
        else:
            stream = _cut_stream_class(self._httpx)(body)
        return self._httpx.Response(
            reply.status_code, headers=reply.headers, stream=stream, extensions=reply.extensions
        )


class _AsyncHttpxRequest(_HttpxRequest):
    async def disrupt(self, error: BaseException, phase: CallPhase, reply: Any) -> None:
        if reply is not None and not reply.is_closed:
            await reply.aclose()

    async def reply_with(self, status: int, reply: Any) -> Any:
        if reply is None:
            async for _ in self._request.stream:
                pass
        elif not reply.is_closed:
            await reply.aclose()
        return self._status_reply(status)

    async def cut(self, reply: Any, *, ends_cleanly: bool = False) -> Any:
        if (body := self._body_in_memory(reply)) is None:
            body = b"".join([chunk async for chunk in reply.aiter_raw()])
        return self._cut_reply(reply, body, ends_cleanly)


@functools.cache
def _cut_stream_class(httpx: Any) -> Any:
    class CutStream(httpx.SyncByteStream, httpx.AsyncByteStream):  # type: ignore[misc]
        def __init__(self, body: bytes) -> None:
            self._body = body

        def __iter__(self) -> Iterator[bytes]:
            yield (half := first_half(self._body))
            if self._body:
                raise httpx.RemoteProtocolError(
                    "peer closed connection without sending complete message body "
                    f"(received {len(half)} bytes, expected {len(self._body)})"
                )

        async def __aiter__(self) -> AsyncIterator[bytes]:
            for chunk in self:
                yield chunk

    return CutStream


def _holds_inner_transport(httpx: Any, transport: object) -> bool:
    """Return whether a transport holds another transport.

    The outer one may retry or cache, so we watch only the inner one.
    """
    return any(
        isinstance(part, httpx.BaseTransport | httpx.AsyncBaseTransport)
        for value in getattr(transport, "__dict__", {}).values()
        for part in (value if isinstance(value, list | tuple) else [value])
    )


def _watch(httpx: Any, real: Method) -> Method:
    def handle_request(self: object, request: Any) -> Any:
        if _holds_inner_transport(httpx, self):
            return real(self, request)
        call = _HttpxRequest(httpx, request)
        # Only a client sets "timeout". A request without that entry is not reported as lacking one.
        if request.extensions.get("timeout", {}).get("read", 0) is None:
            call.note_no_timeout()
        return intercept(call, lambda: real(self, request))

    return handle_request


def _watch_async(httpx: Any, real: Method) -> Method:
    async def handle_async_request(self: object, request: Any) -> Any:
        if _holds_inner_transport(httpx, self):
            return await real(self, request)
        return await intercept_async(
            _AsyncHttpxRequest(httpx, request), lambda: real(self, request)
        )

    return handle_async_request


def patches(package: str = "httpx") -> Iterator[Patch]:
    httpx = sys.modules[package]
    for base, name, wrap in [
        (httpx.BaseTransport, "handle_request", _watch),
        (httpx.AsyncBaseTransport, "handle_async_request", _watch_async),
    ]:
        for transport in implementations(base, name):
            yield transport, name, functools.partial(wrap, httpx)
    yield from skipping_waits(*(f"{sdk}._base_client" for sdk in MODEL_SDKS))
