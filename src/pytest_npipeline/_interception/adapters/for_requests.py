"""Watches requests at its transport adapters, below redirects, hooks and authentication.

Mocking libraries replace the adapter, so a fault is injected there and never reaches urllib3. This
module therefore applies the adapter's `max_retries` to it.
"""

from __future__ import annotations

import http.client
import io
from collections.abc import Iterator, Sequence
from typing import Any

import requests
import urllib3
from requests.adapters import BaseAdapter, HTTPAdapter
from urllib3 import exceptions as causes
from urllib3.util.request import set_file_position

from pytest_npipeline._error_making import instance_of
from pytest_npipeline._interception.adapters.for_urllib3 import (
    attempt_error,
    response_of,
    without_encoding,
)
from pytest_npipeline._interception.adapters.http import (
    Headers,
    HttpRequest,
    cut_reply,
    fixed_body,
    status_reply,
    use_up,
)
from pytest_npipeline._interception.adapters.patching import Method, Patch, implementations
from pytest_npipeline.adapters import CallPhase, intercept


class _RequestsRequest(HttpRequest):
    cause: Exception | None = None
    """The error that urllib3 would have met, if the fault is one that it can retry."""
    status: int | None = None
    """The injected status, if there is one."""

    def __init__(self, adapter: Any, request: Any) -> None:
        body = fixed_body(request.body)
        super().__init__(request, request.method, request.url, request.headers, body)
        self._adapter = adapter
        self._request = request

    @property
    def pool(self) -> Any:
        return urllib3.HTTPConnectionPool(self.url.hostname or "localhost", self.url.port)

    def status_and_length(self, reply: requests.Response) -> tuple[int, object]:
        if reply._content is not False or reply.raw is None:
            return reply.status_code, len(reply.content or b"")
        if isinstance(stream := getattr(reply.raw, "_fp", reply.raw), io.BytesIO):
            return reply.status_code, 0 if stream.closed else len(stream.getvalue())
        return reply.status_code, reply.headers.get("Content-Length")

    def errors(self, phase: CallPhase) -> Sequence[type[Exception]]:
        if phase == "before":
            return [requests.ConnectionError]
        return [requests.ReadTimeout, requests.ConnectionError]

    def rare_errors(self, phase: CallPhase) -> Sequence[type[Exception]]:
        if phase == "before":
            return [requests.ConnectTimeout]
        return [requests.exceptions.ChunkedEncodingError]

    def make_error(self, error_type: type[BaseException], phase: CallPhase) -> BaseException | None:
        if not issubclass(error_type, requests.RequestException):
            return None
        broken = causes.NewConnectionError if phase == "before" else causes.ProtocolError
        cause_types: dict[type, type] = {
            requests.ConnectTimeout: causes.ConnectTimeoutError,
            requests.ReadTimeout: causes.ReadTimeoutError,
            requests.Timeout: causes.ReadTimeoutError,
            requests.ConnectionError: broken,
        }
        if error_type not in cause_types:
            return instance_of(error_type, "injected fault", request=self._request)
        pool = self.pool
        self.cause = attempt_error(cause_types[error_type], pool, pool, self.url.path)
        if isinstance(self.cause, causes.ConnectTimeoutError):
            gave_up = causes.MaxRetryError(pool, self.url.path, self.cause)
            return error_type(gave_up, request=self._request)
        return error_type(self.cause, request=self._request)

    def disrupt(self, error: BaseException, phase: CallPhase, reply: Any) -> None:
        _close(reply)

    def reply_with(self, status: int, reply: Any) -> requests.Response:
        if reply is None:
            use_up(self._request.body)
        _close(reply)
        self.status = status
        return self._received(status_reply(self.method, status))

    def cut(self, reply: requests.Response) -> requests.Response:
        headers: Headers = reply.headers.items()
        if reply._content is False and isinstance(reply.raw, urllib3.HTTPResponse):
            body = reply.raw.read(decode_content=False)
        else:
            body, headers = reply.content, without_encoding(headers)
        _close(reply)
        return self._received(cut_reply(self.method, reply.status_code, headers, body))

    def _received(self, reply: http.client.HTTPResponse) -> requests.Response:
        raw = response_of(reply, self.method)
        return HTTPAdapter.build_response(self._adapter, self._request, raw)


def _close(reply: requests.Response | None) -> None:
    if reply is not None and reply.raw is not None:
        reply.close()


def _lacks_timeout(adapter: object, stream: object = None, timeout: Any = None, *_: Any) -> bool:
    # A mock adapter may have replaced one of the job's own, which would have added a timeout.
    is_mock = not isinstance(adapter, HTTPAdapter)
    if is_mock and any("send" in vars(cls) for cls in HTTPAdapter.__subclasses__()):
        return False
    return timeout is None or (isinstance(timeout, tuple) and timeout[-1] is None)


def _watch(real: Method) -> Method:
    def send(self: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        retries = getattr(self, "max_retries", None) or urllib3.Retry(0, read=False)
        position = None
        while True:
            position = set_file_position(request.body, position)
            call = _RequestsRequest(self, request)
            if _lacks_timeout(self, *(args if args[1:] else (None, kwargs.get("timeout")))):
                call.note_no_timeout()
            try:
                reply = intercept(call, lambda: real(self, request, *args, **kwargs))
            except requests.RequestException as error:
                if call.cause is None:
                    raise
                retries = _after_error(retries, call, error)
                continue
            has_delay = "Retry-After" in reply.headers
            if call.status is None or not retries.is_retry(call.method, call.status, has_delay):
                return reply
            try:
                retries = retries.increment(call.method, call.url.path, reply.raw, _pool=call.pool)
            except causes.MaxRetryError as gave_up:
                if not retries.raise_on_status:
                    return reply
                raise requests.exceptions.RetryError(gave_up, request=request) from gave_up

    return send


def _after_error(
    retries: urllib3.Retry, call: _RequestsRequest, error: requests.RequestException
) -> Any:
    """Return the retries that are left, or raise what requests raises when there are none."""
    try:
        return retries.increment(call.method, call.url.path, error=call.cause, _pool=call.pool)
    except causes.MaxRetryError as gave_up:
        if not isinstance(call.cause, causes.ConnectTimeoutError):
            # Even a read timeout becomes this error, once it has used up the retries.
            raise requests.ConnectionError(gave_up, request=error.request) from error
    except causes.HTTPError:
        pass
    raise error


def patches() -> Iterator[Patch]:
    for adapter in implementations(BaseAdapter, "send"):
        yield adapter, "send", _watch
