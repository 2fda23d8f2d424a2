"""Holds what the adapters of HTTP clients share: a request's description, and made-up replies."""

from __future__ import annotations

import io
import sys
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from http.client import HTTPResponse, RemoteDisconnected, responses
from types import MappingProxyType, SimpleNamespace
from typing import Any, TypeAlias
from urllib.parse import urlsplit

from pytest_npipeline._interception.stack import frames_of_task, is_users, module_of
from pytest_npipeline.adapters import Failure, Operation

Headers: TypeAlias = Iterable[tuple[str, str]]

BODY = b'{"error": "injected fault"}'
_FRAMING_HEADERS = ("content-length", "transfer-encoding")
_CLIENT_PACKAGES = (
    *("httpx", "httpx2", "requests", "requests_mock", "responses", "urllib", "urllib3"),
    *("contextlib", "unittest", "pytest_npipeline"),
)


class HttpRequest(Operation):
    """One request. A fault's `when=` gets its URL as `args[0]`, and `kwargs["request"]`.

    `body` is None if it is a stream, which cannot be read without using it up. A subclass gives
    `status_and_length`, `reply_with` and `cut`.
    """

    statuses = MappingProxyType({429: "before", 503: "before", 500: "after"})

    def __init__(
        self,
        request: object,
        method: str,
        url: str,
        headers: Mapping[str, Any],
        body: Hashable | None,
    ) -> None:
        super().__init__("http", method.upper(), (url,), {"request": request})
        self.url = urlsplit(url)
        self._has_body = False
        values = {_text(name).lower(): _text(value) for name, value in headers.items()}
        # A password does not expire.
        if not values.get("authorization", "").lower().startswith(("basic ", "digest ")):
            self.credentials = values.get("authorization") or None
        if self.method in ("POST", "PATCH") and body is not None:
            keys = [value for name, value in values.items() if name.endswith("idempotency-key")]
            if keys:
                self.keyed_write = ((self.method, url, body), keys[0])
            else:
                self.repeat_key = (self.method, url, body)

    def status_and_length(self, reply: Any) -> tuple[int, object]:
        """Return a real reply's status, and the length of its body or None if that is not known."""
        raise NotImplementedError

    def cut(self, reply: Any) -> Any:
        """Return a reply like the real one, whose body breaks off half way."""
        raise NotImplementedError

    def note_no_timeout(self) -> None:
        """Record that the request has no read timeout, unless a library has made it for itself."""
        for frame in frames_of_task(sys._getframe(1)):
            if module_of(frame).partition(".")[0] not in _CLIENT_PACKAGES:
                self.lacks_timeout = is_users(frame)
                return

    def describe(self) -> str:
        host = self.url.netloc.rpartition("@")[2]
        # A field with no "=" may be a secret, so it is hidden like a value.
        fields = (field.partition("=") for field in self.url.query.split("&") if field)
        query = "&".join(f"{name}=..." if equals else "..." for name, equals, _ in fields)
        return f"{host}{self.url.path}?{query}" if query else f"{host}{self.url.path}"

    def describe_reply(self, reply: Any) -> str:
        status, length = self.status_and_length(reply)
        has_none = self.method == "HEAD" or status in (101, 204, 304) or str(length) == "0"
        self._has_body = not has_none
        return str(status)

    def failures(self) -> Sequence[Failure]:
        cut: list[Failure] = ["cut_body"] if self._has_body else []
        return [*cut, "expired_credentials"] if self.credentials else cut

    def fail(self, failure: Failure, reply: Any) -> Any:
        return self.cut(reply) if failure == "cut_body" else self.reply_with(401, None)


def _text(value: object) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)


def fixed_body(body: object) -> Hashable | None:
    """Return the content of a request's body, or None if it is a stream."""
    if isinstance(body, bytearray | memoryview):
        return bytes(body)
    return (body or b"") if isinstance(body, bytes | str | None) else None


def use_up(body: Any) -> None:
    """Read a request's body to its end if it is a stream, as sending it would."""
    if hasattr(body, "read"):
        while body.read(io.DEFAULT_BUFFER_SIZE):
            pass
    elif fixed_body(body) is None:
        with suppress(TypeError):  # A buffer, such as a ctypes structure, may not be iterable.
            for _ in body:
                pass


def headers_for(status: int) -> dict[str, str]:
    """Return the headers of an injected reply, whose content is `BODY`."""
    headers = {"Content-Type": "application/json", "Content-Length": str(len(BODY))}
    return headers | {"Retry-After": "1"} if status == 429 else headers


def reason_for(status: int) -> str:
    return responses.get(status, "Unknown")


def disconnected() -> RemoteDisconnected:
    return RemoteDisconnected("Remote end closed connection without response")


def first_half(body: bytes) -> bytes:
    return body[: len(body) // 2]


def status_reply(method: str, status: int) -> HTTPResponse:
    """Return the standard library's reply for an injected status."""
    return _received(method, status, headers_for(status).items(), BODY)


def cut_reply(method: str, status: int, headers: Headers, body: bytes) -> HTTPResponse:
    """Return the standard library's reply for a connection that closes half way through `body`.

    A test's server often gives no length, and then no client could notice the cut. A real server
    gives one, so this reply always does.
    """
    headers, half = list(headers), first_half(body)
    kept = [header for header in headers if header[0].lower() not in _FRAMING_HEADERS]
    if half and any(name.lower() == "transfer-encoding" for name, _ in headers):
        chunk = b"%x\r\n%b\r\n" % (len(half), half)
        return _received(method, status, [*kept, ("Transfer-Encoding", "chunked")], chunk)
    return _received(method, status, [*kept, ("Content-Length", str(len(body)))], half)


def _received(method: str, status: int, headers: Headers, rest: bytes) -> HTTPResponse:
    lines = [f"HTTP/1.1 {status} {reason_for(status)}", *(f"{k}: {v}" for k, v in headers), "", ""]
    data = "\r\n".join(lines).encode("latin-1", "replace") + rest
    connection: Any = SimpleNamespace(makefile=lambda mode: io.BufferedReader(io.BytesIO(data)))
    reply = HTTPResponse(connection, method=method)
    reply.begin()
    return reply
