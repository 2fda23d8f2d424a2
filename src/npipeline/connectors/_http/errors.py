"""Words HTTP errors, and keeps secrets out of messages and httpx's logs."""

from __future__ import annotations

import logging
import re
from contextvars import ContextVar
from typing import TYPE_CHECKING

from npipeline._text import without_secrets
from npipeline.connectors._errors import ConnectorError

if TYPE_CHECKING:
    import httpx

IN_OUR_REQUEST: ContextVar[bool] = ContextVar("npipeline.http", default=False)
"""This is true during a connector's request. Only the logs of those requests are redacted."""

PATH_IS_DATA: ContextVar[bool] = ContextVar("npipeline.http.path", default=False)
"""This is true while a URL that was made from an item is read, since no message may show an item."""

_LOGS_WITH_HEADERS = ("httpcore.http11", "httpcore.http2", "httpcore.proxy", "hpack.hpack")


def redacted_url(url: httpx.URL) -> str:
    """Return `url` without its user info, its query and any token in its path."""
    if PATH_IS_DATA.get():
        return f"{origin_of(url)}/..."
    path = url.raw_path.partition(b"?")[0].decode("ascii")
    return without_secrets(f"{origin_of(url)}{path}{'?...' if url.query else ''}")


def origin_of(url: httpx.URL) -> str:
    """Return the scheme, host and port. httpx has already normalised the port and the case."""
    return f"{url.scheme}://{url.netloc.decode('ascii')}"


def clean_library_logs() -> None:
    """Add our filters to the loggers of httpx and its libraries. A second call changes nothing."""
    logging.getLogger("httpx").addFilter(_hide_url)
    for name in _LOGS_WITH_HEADERS:
        logging.getLogger(name).addFilter(_is_for_another_request)


def _hide_url(record: logging.LogRecord) -> bool:
    if IN_OUR_REQUEST.get() and isinstance(record.args, tuple):
        import httpx

        record.args = tuple(redacted_url(x) if isinstance(x, httpx.URL) else x for x in record.args)
    return True


def _is_for_another_request(record: logging.LogRecord) -> bool:
    return not IN_OUR_REQUEST.get()


_CREDENTIALS = "Check the credentials: the client's auth= or headers=."
_ADVICE = {
    401: f"The server refused the login. {_CREDENTIALS}",
    403: f"The server refused access. {_CREDENTIALS}",
    404: "Check the URL.",
    407: "The proxy refused the login. Check the credentials in the client's proxy=.",
}
_QUOTED_BYTES = re.compile(r":? ?(?:bytearray\()?\bb['\"].*", re.DOTALL)


class ReplyError(ConnectorError):
    """A reply is too large, is not a page of records, repeats a page, or links to another origin."""


def place_of(request: httpx.Request) -> str:
    return f"{request.method} {redacted_url(request.url)}"


def status_error(response: httpx.Response) -> httpx.HTTPStatusError:
    """Return the error that `raise_for_status` would raise, but with a redacted URL."""
    import httpx

    status, request = response.status_code, response.request
    advice = _ADVICE.get(status, "")
    if status == 403 and "Retry-After" in response.headers:
        advice = "It has Retry-After, so it is a rate limit."
    if response.next_request is not None:
        advice = (
            f"It points to {redacted_url(response.next_request.url)}, and following it would drop the "
            "body. If the item belongs there, use that URL."
        )
    name = f"{status} {httpx.codes.get_reason_phrase(status)}".strip()
    message = f"{place_of(request)}: {name}. {advice}".strip()
    return httpx.HTTPStatusError(message, request=request, response=response)


def reword(error: httpx.RequestError, request: httpx.Request) -> None:
    """Rewrite the message of `error`, which is often empty, to name the request and a fix."""
    import httpx

    # A protocol error quotes the bytes at fault, such as a token that ends in a line break.
    detail, quotes = _QUOTED_BYTES.subn("", str(error))
    if quotes:
        error.__cause__ = error.__context__ = None
    if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout):
        problem, fix = "cannot connect", " Check the address, and that the server is up."
    elif isinstance(error, httpx.TimeoutException):
        problem, fix = "timed out", " If the server is just slow, raise the client's timeout=."
    elif isinstance(error, httpx.LocalProtocolError):
        problem, fix = "cannot be sent", " Check the client's headers for a line break or space."
    else:
        problem, fix = "no whole reply came", ""
    detail = f" ({detail.rstrip('.')})" if detail and detail != problem else ""
    error.args = (f"{place_of(request)}: {problem}{detail}.{fix}",)
