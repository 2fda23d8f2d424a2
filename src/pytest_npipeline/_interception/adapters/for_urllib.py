"""Watches `urllib.request` below its handlers for redirects, authentication and error statuses."""

from __future__ import annotations

import socket
from collections.abc import Iterator, Sequence
from http.client import HTTPResponse, RemoteDisconnected
from typing import Any
from urllib.error import HTTPError, URLError
from urllib.request import AbstractHTTPHandler, Request

from pytest_npipeline._error_parts import refused
from pytest_npipeline._interception.adapters import http
from pytest_npipeline._interception.adapters.patching import Method, Patch
from pytest_npipeline.adapters import CallPhase, intercept


class _UrllibRequest(http.HttpRequest):
    def __init__(self, request: Request) -> None:
        headers, body = dict(request.header_items()), http.fixed_body(request.data)
        super().__init__(request, request.get_method(), request.full_url, headers, body)
        self._request = request
        if not isinstance(timeout := request.timeout, int | float | None):
            timeout = socket.getdefaulttimeout()
        if timeout is None:
            self.note_no_timeout()

    def status_and_length(self, reply: HTTPResponse) -> tuple[int, object]:
        return reply.status, reply.length

    def errors(self, phase: CallPhase) -> Sequence[type[Exception]]:
        # urllib wraps only the errors that come while it sends the request.
        return [URLError] if phase == "before" else [TimeoutError, RemoteDisconnected]

    def rare_errors(self, phase: CallPhase) -> Sequence[type[Exception]]:
        return [] if phase == "before" else [ConnectionResetError]

    def status_for(self, error_type: type[BaseException]) -> int | None:
        return 503 if error_type is HTTPError else None

    def make_error(self, error_type: type[BaseException], phase: CallPhase) -> BaseException | None:
        errors = (URLError(refused()), TimeoutError("timed out"), http.disconnected())
        return next((error for error in errors if type(error) is error_type), None)

    def disrupt(self, error: BaseException, phase: CallPhase, reply: Any) -> None:
        if reply is not None:
            reply.close()

    def reply_with(self, status: int, reply: Any) -> HTTPResponse:
        if reply is None:
            http.use_up(self._request.data)
        else:
            reply.close()
        return self._opened(http.status_reply(self.method, status))

    def cut(self, reply: HTTPResponse) -> HTTPResponse:
        with reply:
            cut = http.cut_reply(self.method, reply.status, reply.getheaders(), reply.read())
        return self._opened(cut)

    def _opened(self, reply: HTTPResponse) -> HTTPResponse:
        vars(reply).update(url=self._request.get_full_url(), msg=reply.reason)
        return reply


def _watch(real: Method) -> Method:
    def do_open(self: object, http_class: Any, req: Request, **options: Any) -> Any:
        return intercept(_UrllibRequest(req), lambda: real(self, http_class, req, **options))

    return do_open


def patches() -> Iterator[Patch]:
    yield AbstractHTTPHandler, "do_open", _watch
