"""Names a request's URL in messages, and keeps its secrets and headers out of httpx's logs."""

from __future__ import annotations

import logging
from contextvars import ContextVar
from typing import TYPE_CHECKING

from npipeline._text import without_secrets

if TYPE_CHECKING:
    import httpx

IN_OUR_REQUEST: ContextVar[bool] = ContextVar("npipeline.http", default=False)
"""While this is set, the libraries' logs are cleaned. The program's other requests are left alone."""

_LOGS_WITH_HEADERS = ("httpcore.http11", "httpcore.http2", "httpcore.proxy", "hpack.hpack")


def shown(url: httpx.URL) -> str:
    """`url` as a message may show it."""
    path = url.raw_path.partition(b"?")[0].decode("ascii")
    return without_secrets(f"{origin_of(url)}{path}{'?...' if url.query else ''}")


def origin_of(url: httpx.URL) -> str:
    """The scheme, host and port. httpx has already dropped a default port and lowered the case."""
    return f"{url.scheme}://{url.netloc.decode('ascii')}"


def clean_library_logs() -> None:
    """Calling it again changes nothing."""
    logging.getLogger("httpx").addFilter(_hide_url)
    for name in _LOGS_WITH_HEADERS:
        logging.getLogger(name).addFilter(_is_for_another_request)


def _hide_url(record: logging.LogRecord) -> bool:
    if IN_OUR_REQUEST.get() and isinstance(record.args, tuple):
        import httpx

        record.args = tuple(shown(x) if isinstance(x, httpx.URL) else x for x in record.args)
    return True


def _is_for_another_request(record: logging.LogRecord) -> bool:
    return not IN_OUR_REQUEST.get()
