"""Watches aiohttp's client by adding a middleware inside all the others.

A session's own timeout, `raise_for_status=` and retries therefore act on a fault as on a real one.
"""

from __future__ import annotations

import asyncio
import errno
import inspect
import os
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import aiohttp
from aiohttp.client_proto import ResponseHandler
from multidict import CIMultiDict, CIMultiDictProxy

from pytest_npipeline._error_making import instance_of
from pytest_npipeline._interception.adapters.http import (
    BODY,
    HttpRequest,
    first_half,
    headers_for,
    reason_for,
)
from pytest_npipeline._interception.adapters.patching import Method, Patch
from pytest_npipeline._interception.adapters.waits import is_on_fsspecs_loop
from pytest_npipeline.adapters import CallPhase, intercept_async


class _AiohttpRequest(HttpRequest):
    def __init__(self, request: aiohttp.ClientRequest) -> None:
        payload = request.body
        body = payload.decode("latin-1") if isinstance(payload, aiohttp.BytesPayload) else None
        url = str(request.url)
        super().__init__(request, request.method, url, request.headers, body if payload else "")
        self._request = request
        self.can_be_slow = not is_on_fsspecs_loop()

    def status_and_length(self, reply: aiohttp.ClientResponse) -> tuple[int, object]:
        return reply.status, reply.content_length

    def errors(self, phase: CallPhase) -> Sequence[type[Exception]]:
        if phase == "before":
            return [aiohttp.ClientConnectorError]
        # A session's total timeout raises the built-in error, which is no ClientError.
        return [aiohttp.ServerDisconnectedError, TimeoutError]

    def rare_errors(self, phase: CallPhase) -> Sequence[type[Exception]]:
        if phase == "before":
            return [aiohttp.ConnectionTimeoutError]
        return [aiohttp.SocketTimeoutError, aiohttp.ClientOSError, aiohttp.ClientPayloadError]

    def make_error(self, error_type: type[BaseException], phase: CallPhase) -> BaseException | None:
        if error_type in (aiohttp.ServerDisconnectedError, TimeoutError):
            return error_type()
        if error_type is aiohttp.ClientOSError:
            return error_type(errno.ECONNRESET, os.strerror(errno.ECONNRESET))
        if not issubclass(error_type, aiohttp.ClientError):
            return None
        key, info = self._request.connection_key, self._request.request_info
        return instance_of(error_type, "injected fault", connection_key=key, request_info=info)

    def disrupt(self, error: BaseException, phase: CallPhase, reply: Any) -> None:
        if reply is not None:
            reply.close()

    async def cut(self, reply: aiohttp.ClientResponse) -> aiohttp.ClientResponse:
        await cut_content(reply)
        return reply

    async def reply_with(self, status: int, reply: Any) -> aiohttp.ClientResponse:
        request, loop = self._request, asyncio.get_running_loop()
        if reply is not None:
            reply.close()
        elif isinstance(request.body, aiohttp.Payload):
            nowhere: Any = SimpleNamespace(write=_discard)
            await request.body.write(nowhere)
        known = {
            "method": request.method,
            "url": request.original_url,
            "request_info": request.request_info,
            "traces": [],
            "loop": loop,
            "session": request.session,
            "stream_writer": SimpleNamespace(output_size=0),
        }
        # The constructor is not public, and its parameters differ between versions.
        names = inspect.signature(aiohttp.ClientResponse).parameters
        arguments: dict[str, Any] = {name: known.get(name) for name in names}
        response = request.response_class(**arguments)
        headers = headers_for(status)
        response.version = aiohttp.HttpVersion11
        response.status, response.reason = status, reason_for(status)
        response._headers = CIMultiDictProxy(CIMultiDict(headers))
        response._raw_headers = tuple((k.encode(), v.encode()) for k, v in headers.items())
        response.content = aiohttp.StreamReader(ResponseHandler(loop), len(BODY), loop=loop)
        response.content.feed_data(BODY)
        response.content.feed_eof()
        return response


async def _discard(chunk: bytes) -> None:
    pass


class _CutReader(aiohttp.StreamReader):
    async def _wait(self, func_name: str) -> None:
        raise aiohttp.ClientPayloadError("Response payload is not completed")


async def cut_content(reply: aiohttp.ClientResponse) -> None:
    """Make a reply's body break off half way."""
    body, loop = await reply.content.read(), asyncio.get_running_loop()
    if body:
        reply.content = _CutReader(ResponseHandler(loop), len(body), loop=loop)
        reply.content.feed_data(first_half(body))


async def _middleware(request: aiohttp.ClientRequest, send: Method) -> Any:
    return await intercept_async(_AiohttpRequest(request), lambda: send(request))


def _watch(real: Method) -> Method:
    async def request(self: Any, *args: Any, middlewares: Any = None, **kwargs: Any) -> Any:
        own = (self._middlewares or ()) if middlewares is None else middlewares
        return await real(self, *args, middlewares=(*own, _middleware), **kwargs)

    return request


def patches() -> Iterator[Patch]:
    yield aiohttp.ClientSession, "_request", _watch
