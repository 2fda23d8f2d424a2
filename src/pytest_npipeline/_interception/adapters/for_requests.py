"""Watches requests at its transport adapters, below redirects, hooks and authentication."""

from __future__ import annotations

import io
from collections.abc import Iterator, Sequence
from http.client import RemoteDisconnected
from typing import Any

import requests
import urllib3
from requests.adapters import BaseAdapter, HTTPAdapter
from urllib3 import exceptions as causes

from pytest_npipeline._error_making import instance_of
from pytest_npipeline._error_parts import refused
from pytest_npipeline._interception.adapters.http import (
    BODY,
    HttpRequest,
    headers_for,
    is_transient_status,
    reason_for,
)
from pytest_npipeline._interception.adapters.patching import Method, Patch, implementations
from pytest_npipeline.adapters import CallPhase, intercept

_CUT_BODY = requests.exceptions.ChunkedEncodingError


class _Request(HttpRequest):
    cause: Exception | None = None
    """What urllib3 would have met, if the fault is one that it can retry."""
    status: int | None = None
    """The injected status, if any."""

    def __init__(self, adapter: Any, request: Any) -> None:
        body = request.body or b""
        body = body if isinstance(body, bytes | str) else None
        super().__init__(request, request.method, request.url, request.headers, body)
        self._adapter = adapter
        self._request = request

    def describe_reply(self, reply: requests.Response) -> str:
        return str(reply.status_code)

    def errors(self, phase: CallPhase) -> Sequence[type[Exception]]:
        if phase == "before":
            return [requests.ConnectionError]
        return [requests.ReadTimeout, requests.ConnectionError]

    def rare_errors(self, phase: CallPhase) -> Sequence[type[Exception]]:
        return [requests.ConnectTimeout] if phase == "before" else [_CUT_BODY]

    def make_error(self, error_type: type[BaseException], phase: CallPhase) -> BaseException | None:
        if not issubclass(error_type, requests.RequestException):
            return None
        pool: Any = urllib3.HTTPConnectionPool(self.url.hostname or "localhost", self.url.port)
        if error_type is requests.ConnectTimeout:
            self.cause = causes.ConnectTimeoutError(pool, "Connection timed out.")
        elif error_type in (requests.ReadTimeout, requests.Timeout):
            self.cause = causes.ReadTimeoutError(pool, self.url.path, "Read timed out.")
        elif error_type is not requests.ConnectionError:
            return instance_of(error_type, "injected fault", request=self._request)
        elif phase == "before":
            message = f"Failed to establish a new connection: {refused()}"
            self.cause = causes.NewConnectionError(pool, message)
        else:
            cut = RemoteDisconnected("Remote end closed connection without response")
            self.cause = causes.ProtocolError("Connection aborted.", cut)
        if isinstance(self.cause, causes.ConnectTimeoutError):
            gave_up = causes.MaxRetryError(pool, self.url.path, self.cause)
            return error_type(gave_up, request=self._request)
        return error_type(self.cause, request=self._request)

    def disrupt(self, error: BaseException, phase: CallPhase, reply: Any) -> None:
        _close(reply)

    def reply_with(self, status: int, reply: Any) -> requests.Response:
        _close(reply)
        self.status = status
        raw = urllib3.HTTPResponse(
            io.BytesIO(BODY),
            headers_for(status),
            status,
            reason=reason_for(status),
            preload_content=False,
        )
        return HTTPAdapter.build_response(self._adapter, self._request, raw)


def _close(reply: requests.Response | None) -> None:
    if reply is not None and reply.raw is not None:
        reply.close()


def _watch(real: Method) -> Method:
    def send(self: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        # An injected fault never reaches urllib3, so `max_retries` is applied to it here.
        retries = getattr(self, "max_retries", None) or urllib3.Retry(0, read=False)
        while True:
            call = _Request(self, request)
            try:
                reply = intercept(call, lambda: real(self, request, *args, **kwargs))
            except requests.RequestException:
                if call.cause is None or not (retries := _after_error(retries, call)):
                    raise
                continue
            has_delay = "Retry-After" in reply.headers
            if call.status is None or not retries.is_retry(call.method, call.status, has_delay):
                return reply
            try:
                retries = retries.increment(call.method, call.url.path, reply.raw)
            except causes.MaxRetryError as gave_up:
                if not retries.raise_on_status:
                    return reply
                raise requests.exceptions.RetryError(gave_up, request=request) from gave_up

    return send


def _after_error(retries: urllib3.Retry, call: _Request) -> Any:
    """The retries that are left, or None if this error gets none."""
    try:
        return retries.increment(call.method, call.url.path, error=call.cause)
    except causes.HTTPError:
        return None


def patches() -> Iterator[Patch]:
    for adapter in implementations(BaseAdapter, "send"):
        yield adapter, "send", _watch


def is_transient(error: BaseException) -> bool:
    if isinstance(error, requests.HTTPError):
        return error.response is not None and is_transient_status(error.response.status_code)
    gave_up = requests.exceptions.RetryError
    return isinstance(error, requests.ConnectionError | requests.Timeout | _CUT_BODY | gave_up)
