"""What a request is, whichever HTTP client sends it."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from http.client import responses
from types import MappingProxyType
from typing import Any
from urllib.parse import urlsplit

from pytest_npipeline.adapters import Operation

BODY = b'{"error": "injected fault"}'


class HttpRequest(Operation):
    """A fault's `when=` gets the URL as `args[0]`, and the client's object as `kwargs["request"]`.

    `body` is None if it is a stream, which cannot be looked at without using it up.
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
        if self.method in ("POST", "PATCH") and body is not None:
            names = [name for name in headers if name.lower().endswith("idempotency-key")]
            if names:
                self.keyed_write = ((self.method, url, body), str(headers[names[0]]))
            else:
                self.repeat_key = (self.method, url, body)

    def describe(self) -> str:
        host = self.url.netloc.rpartition("@")[2]
        # A field with no "=" is all value.
        fields = (field.partition("=") for field in self.url.query.split("&") if field)
        query = "&".join(f"{name}=..." if equals else "..." for name, equals, _ in fields)
        return f"{host}{self.url.path}?{query}" if query else f"{host}{self.url.path}"


def headers_for(status: int) -> dict[str, str]:
    """The headers of an injected reply, whose content is `BODY`."""
    headers = {"Content-Type": "application/json", "Content-Length": str(len(BODY))}
    return headers | {"Retry-After": "1"} if status == 429 else headers


def reason_for(status: int) -> str:
    return responses.get(status, "Unknown")


def is_transient_status(status: int) -> bool:
    return status == 429 or status >= 500
