"""Sends HTTP requests, only to the configured origin and with a limit on the size of a reply."""

from __future__ import annotations

import functools
import gzip
import io
import ssl
import zlib
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import TYPE_CHECKING, Any, Self
from urllib.parse import unquote_plus

from npipeline import ConfigurationError
from npipeline._text import kind_of
from npipeline.connectors._errors import ConnectorError, import_extra
from npipeline.connectors._http.errors import (
    IN_OUR_REQUEST,
    ReplyError,
    clean_library_logs,
    origin_of,
    place_of,
    redacted_url,
    reword,
    status_error,
)
from npipeline.extend import wait_to_request

if TYPE_CHECKING:
    import httpx

_MAX_REDIRECTS = 10
_REDIRECTS_THAT_KEEP_THE_BODY = (307, 308)


def checked_client(client: httpx.AsyncClient | None) -> httpx.AsyncClient | None:
    library = import_extra("httpx", "http", "An HTTP connector")
    if client is not None and not isinstance(client, library.AsyncClient):
        raise ConfigurationError(f"client must be an httpx.AsyncClient, not {kind_of(client)}.")
    return client


def open_client(given: httpx.AsyncClient | None) -> AbstractAsyncContextManager[httpx.AsyncClient]:
    """Return a context manager for the user's client, which it leaves open, or for a new one."""
    import httpx

    clean_library_logs()
    if given is not None:
        return nullcontext(given)
    return httpx.AsyncClient(
        verify=_default_tls(),
        timeout=httpx.Timeout(30, connect=5),
        limits=httpx.Limits(max_connections=None),  # the node's concurrency is the limit
    )


class ClientHolder:
    """The base of the item nodes, which keep one client open for all their calls."""

    def __init__(self, client: httpx.AsyncClient | None) -> None:
        self._given = checked_client(client)
        self._entries: list[tuple[AbstractAsyncContextManager[Any], httpx.AsyncClient]] = []

    async def __aenter__(self) -> Self:
        manager = open_client(self._given)
        self._entries.append((manager, await manager.__aenter__()))
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._entries.pop()[0].__aexit__(None, None, None)

    def _client(self, name: str, method: str) -> httpx.AsyncClient:
        if not self._entries:
            raise ConnectorError(
                f"This {name} is not open. Pass it to {method}() itself, or call it inside "
                "`async with`."
            )
        return self._entries[0][1]  # If several nodes share this object, that client closes last.


class Endpoint:
    """Sends the requests of one source or sink to its URL, with the user's client if there is one."""

    def __init__(
        self,
        url: str | httpx.URL,
        client: httpx.AsyncClient | None,
        params: Mapping[str, Any] | None = None,
    ) -> None:
        self._given = checked_client(client)
        self.url = with_params(_absolute(url, client), params or {})
        self._added_by_auth: dict[str, None] = {}
        """These are the names of the query parameters that the client's `auth` has added so far."""

    @property
    def target(self) -> str:
        """The URL that a checkpoint compares. It omits credentials, which may change during a job."""
        return str(self.url.copy_with(userinfo=b""))

    def with_client_params(self, url: httpx.URL) -> httpx.URL:
        """Add the client's query parameters to `url`. httpx would replace the URL's query with them."""
        params = self._given.params if self._given is not None else None
        if not params:
            return url
        return with_params(url, {k: params.get_list(k) for k in params if k not in url.params})

    def follow(self, request: httpx.Request, link: str) -> httpx.URL:
        """Resolve a link from the reply to `request`. Raise `ReplyError` if it has another origin."""
        import httpx

        try:
            url = request.url.join(link)
        except (httpx.InvalidURL, ValueError):
            raise ReplyError(f"{place_of(request)}: the reply's link is not a URL.") from None
        if origin_of(url) == f"http://{self.url.netloc.decode('ascii')}" and url.port is None:
            # A server behind a proxy that ends TLS often writes http:// in its own links.
            url = url.copy_with(scheme=self.url.scheme)
        if origin_of(url) != origin_of(self.url):
            raise ReplyError(
                f"{place_of(request)}: the reply points to {redacted_url(url)}, which is another origin, "
                "so the credentials are not sent there. If the service has moved, use its new URL."
            )
        url = with_params(url, self._added_by_auth)  # The link may repeat an expired token.
        return url.copy_with(userinfo=self.url.userinfo, fragment=None)

    async def send(
        self,
        client: httpx.AsyncClient,
        method: str,
        url: httpx.URL,
        *,
        limit: int,
        content: bytes | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> httpx.Response:
        """Follow any redirects and return the 2xx reply, or raise `httpx.HTTPStatusError`.

        If a body is unreadable or over `limit` bytes, only a successful GET raises an error for
        that. Any other reply is given an empty body.
        """
        for _ in range(_MAX_REDIRECTS + 1):
            await wait_to_request()
            request = client.build_request(method, url, content=content, headers=headers)
            request.url = url = self.with_client_params(url)
            request.headers["Accept-Encoding"] = "gzip"
            if request.headers.get("Accept", "*/*") == "*/*":
                request.headers["Accept"] = "application/json"
            response = await _exchange(client, request, limit)
            added = (name for name in response.request.url.params if name not in url.params)
            self._added_by_auth.update(dict.fromkeys(added))
            if response.is_success:
                return response
            may_follow = method == "GET" or response.status_code in _REDIRECTS_THAT_KEEP_THE_BODY
            if not (response.has_redirect_location and may_follow):
                raise status_error(response)
            url = self.follow(request, response.headers["Location"])
        raise ReplyError(
            f"{place_of(request)}: over {_MAX_REDIRECTS} redirects in a row. Check the URL, and "
            "the credentials."
        )


def with_params(url: httpx.URL, params: Mapping[str, Any]) -> httpx.URL:
    """Return `url` with `params` set. None removes a parameter. The others keep their spelling."""
    import httpx

    if not params:
        return url
    fields = [field for field in fields_of(url) if name_of(field) not in params]
    given = {name: value for name, value in params.items() if value is not None}
    return with_fields(url, [*fields, str(httpx.QueryParams(given))])


def fields_of(url: httpx.URL) -> list[str]:
    """Return each `name=value` of the query, without decoding it."""
    return [field for field in url.query.decode("ascii").split("&") if field]


def with_fields(url: httpx.URL, fields: list[str]) -> httpx.URL:
    return url.copy_with(query="&".join(filter(None, fields)).encode("ascii") or None)


def name_of(field: str) -> str:
    return unquote_plus(field.partition("=")[0])


def _absolute(given: str | httpx.URL, client: httpx.AsyncClient | None) -> httpx.URL:
    import httpx

    try:
        url = httpx.URL(given)
    except (httpx.InvalidURL, TypeError):  # its message may quote a part of the password
        raise ConfigurationError(
            "url is not a valid URL. Check its host and port, and percent-encode any password."
        ) from None
    if client is not None and url.is_relative_url:
        url = client.build_request("GET", url).url.copy_with(query=url.query or None)
    if url.scheme not in ("http", "https") or not url.host or (url.port or 0) > 65535:
        raise ConfigurationError(
            "url must start with http:// or https:// and a host, or be a path under the base_url "
            "of client=. A port is at most 65535."
        )
    return url.copy_with(fragment=None)


@functools.cache
def _default_tls() -> ssl.SSLContext:
    """Return a shared TLS context, because loading certificates takes longer than most requests."""
    import httpx

    return httpx.create_ssl_context()


async def _exchange(
    client: httpx.AsyncClient, request: httpx.Request, limit: int
) -> httpx.Response:
    """Send one request, and return a copy of the reply that holds the decompressed body."""
    import httpx

    token = IN_OUR_REQUEST.set(True)
    try:
        response = await client.send(request, stream=True, follow_redirects=False)
        try:
            body = await _body_of(response, limit)
        except (ReplyError, httpx.RequestError):
            if request.method == "GET" and response.is_success:
                raise
            body = b""  # The status already tells whether the request succeeded.
        finally:
            await response.aclose()
    except httpx.RequestError as error:
        reword(error, request)
        raise
    finally:
        IN_OUR_REQUEST.reset(token)
    headers = response.headers.copy()
    for name in ("Content-Encoding", "Content-Length", "Transfer-Encoding"):
        headers.pop(name, None)
    copy = httpx.Response(
        response.status_code, headers=headers, content=body, request=response.request
    )
    copy.next_request = response.next_request
    return copy


async def _body_of(response: httpx.Response, limit: int) -> bytes:
    if response.is_stream_consumed:  # A mock transport or a client hook has read it.
        body = response.content
    else:
        # httpx's own decoders have no limit, and one small chunk can grow to gigabytes.
        raw = bytearray()
        async for chunk in response.aiter_raw():
            raw += chunk
            if len(raw) > limit:
                break
        body = bytes(raw) if len(raw) > limit else _decoded(response, bytes(raw), limit + 1)
    if len(body) > limit:
        raise ReplyError(
            f"{place_of(response.request)}: the reply is larger than {limit:,} bytes. Ask for "
            "smaller pages, or raise max_reply_size=."
        )
    return body


def _decoded(response: httpx.Response, raw: bytes, most: int) -> bytes:
    coding = response.headers.get("Content-Encoding", "").strip().lower()
    if not raw or coding in ("", "identity"):
        return raw
    place = place_of(response.request)
    try:
        if coding in ("gzip", "x-gzip"):
            return gzip.GzipFile(fileobj=io.BytesIO(raw)).read(most)
        if coding == "deflate":
            return zlib.decompressobj().decompress(raw, most)
    except (OSError, EOFError, zlib.error):
        raise ReplyError(f"{place}: the reply's {coding} data is damaged. Run again.") from None
    raise ReplyError(f"{place}: the reply has a Content-Encoding that was not asked for.")
