"""Defines the sink that sends each item as one JSON request."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar
from uuid import UUID

from npipeline import ConfigurationError
from npipeline._text import kind_of
from npipeline.connectors._errors import InvalidValue
from npipeline.connectors._http.endpoint import ClientHolder, Endpoint
from npipeline.connectors._http.errors import redacted_url
from npipeline.connectors._json import to_json
from npipeline.extend import Participant, require_choice

if TYPE_CHECKING:
    import httpx

T = TypeVar("T")

_METHODS = ("POST", "PUT", "PATCH", "DELETE")
_HEADER_VALUE = re.compile(r"[!-~](?:[ -~]*[!-~])?")
_LARGEST_KEPT_REPLY = 1 << 20


class HttpSink(ClientHolder, Participant):
    """Sends each item as the JSON body of one request, and returns once the status is 2xx.

    A list goes as one array. It returns the item, so it can also be a transform, with more nodes
    after it. It never retries: give it a policy with `when(is_transient)`.

    Any other status raises `httpx.HTTPStatusError`, whose `response` holds the reply, and a failed
    connection one of httpx's transport errors. An item that has no JSON form or no key is a
    `RowError`, and is not sent. Only a 307 or 308 to the same origin is followed. A cancelled
    request may still take effect. No message holds a header's value, user info, a query or a token
    in the path.

    Args:
        url: Absolute, or a path under the client's `base_url`.
        method: "POST", "PUT", "PATCH" or "DELETE".
        idempotency_key: Gives an item's `Idempotency-Key` header: text, an int or a UUID, the same
            whenever that item comes again. With it, the node counts as `idempotent`.
        client: An `httpx.AsyncClient`, for authentication, timeouts, proxies and TLS. It is left
            open.
        dumps: Replaces the JSON encoder of one item. It returns text or bytes.
    """

    def __init__(
        self,
        url: str | httpx.URL,
        *,
        method: str = "POST",
        idempotency_key: Callable[[Any], str | int | UUID] | None = None,
        client: httpx.AsyncClient | None = None,
        dumps: Callable[[Any], str | bytes] | None = None,
    ) -> None:
        super().__init__(client)
        self._endpoint = Endpoint(url, client)
        self._method = str(method).upper()
        require_choice("method", self._method, _METHODS)
        if idempotency_key is not None and not callable(idempotency_key):
            raise ConfigurationError(
                "idempotency_key must be a function of the item, such as lambda order: order.id."
            )
        self._key_of, self._dumps = idempotency_key, dumps
        self.idempotent = idempotency_key is not None

    def __repr__(self) -> str:
        return f"HttpSink({redacted_url(self._endpoint.url)!r})"

    async def __call__(self, item: T) -> T:
        client = self._client("HttpSink", "add_sink")
        url, headers = self._endpoint.url, {"Content-Type": "application/json"}
        try:
            content = to_json(
                item, self._dumps, "Convert the value in a transform, or pass dumps=."
            )
            if self._key_of is not None:
                headers["Idempotency-Key"] = _as_header(self._key_of(item))
        except InvalidValue as invalid:
            raise invalid.at(f"{self._method} {redacted_url(url)}") from None
        await self._endpoint.send(
            client, self._method, url, limit=_LARGEST_KEPT_REPLY, content=content, headers=headers
        )
        return item

    def checkpoint_target(self) -> str:
        return f"{self._method} {self._endpoint.target}"


def _as_header(key: object) -> str:
    # With str() of anything, all the items that lack a key would share the key "None".
    if isinstance(key, bool) or not isinstance(key, str | int | UUID):
        raise InvalidValue(f"idempotency_key= gave {kind_of(key)}. Give text, an int or a UUID.")
    if not _HEADER_VALUE.fullmatch(text := str(key)):
        raise InvalidValue(
            "idempotency_key= gave text that is empty or cannot be a header. Give printable ASCII "
            "with no space at either end, such as a digest of that text."
        )
    return text
